"""Pickling of items, results and errors. Workers import this, so what few runs need is imported late."""

import functools
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

from .._base import pickling
from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.pickling import PROTOCOL, by_value

LARGEST_ITEM = 2 << 30  # bytes of its pickle
TOO_LARGE = "larger than the limit of 2 GiB. Write the data to a file, and pass its path."

_PLAIN = {int, float, str, bytes, bool, type(None)}


def item_pickler(
    reduce: Callable[[Any], Any] = lambda _: None, most: int | None = LARGEST_ITEM
) -> Callable[[object], bytes]:
    """For the caller. A script's own classes go by value, but are pickled and rebuilt once, not per item.

    `reduce` is asked about the parts of an item that plain pickle refuses, as in `pickling.dumps`.
    An item beyond `most` bytes raises `pickling.TooLarge`.
    """
    pickled = functools.cache(by_value)
    return _pickler(lambda part: (_rebuild, (pickled(part),)) if _is_main_class(part) else reduce(part), most)


def plain_pickles(items: list[Any]) -> list[bytes] | None:
    """Their pickles, if all are numbers or all are short text."""
    kinds = set(map(type, items))
    if kinds <= {int, float} or (kinds == {str} and max(map(len, items)) < 1000):
        return list(map(pickle.dumps, items))
    return None


def result_pickler(main_classes: frozenset[str]) -> Callable[[object], bytes]:
    """For a worker. The script's classes go by name, so a later run gets instances of its own classes."""

    def by_name(part: Any) -> Any:
        import pkgutil

        has_name = _is_main_class(part) and part.__qualname__.partition(".")[0] in main_classes
        return (pkgutil.resolve_name, (f"__main__:{part.__qualname__}",)) if has_name else None

    return _pickler(by_name)


def _is_main_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == "__main__"


def _pickler(reduce: Callable[[Any], Any], most: int | None = None) -> Callable[[object], bytes]:
    registered: Iterable[str] = getattr(
        sys.modules.get("cloudpickle"), "list_registry_pickle_by_value", tuple
    )()
    unimportable = [name.encode() for name in ("__main__", *registered)]

    def dumps(value: object) -> bytes:
        if type(value) in _PLAIN:
            if most and isinstance(value, str | bytes) and len(value) > most:
                raise pickling.TooLarge
            return pickle.dumps(value, PROTOCOL)
        try:  # ten times quicker, where it gives the same
            with_torch = "torch" in sys.modules
            data = (
                pickling.dumps(value, _reduce_view, most=most) if with_torch else pickling.plain(value, most)
            )
            if not any(name in data for name in unimportable):
                return data
        except pickling.TooLarge:
            raise
        except Exception:
            pass
        return by_value(value, lambda part: reduce(part) or _reduce_view(part), most)

    return dumps


def _reduce_view(value: Any) -> Any:
    """torch pickles one row of a tensor with the storage of all its rows."""
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        with swallow(RuntimeError):  # a sparse tensor has no storage
            if not value.requires_grad and value.untyped_storage().nbytes() > value.nbytes:
                return value.clone().__reduce_ex__(PROTOCOL)
    return None


@functools.cache
def _rebuild(data: bytes) -> Any:
    return pickle.loads(data)


def cannot_load(what: str, error: BaseException) -> NodewiseError:
    from .._base.text import error_line

    return NodewiseError(
        f"a worker cannot load the {what}: {error_line(error)}. Every node must be able to import the modules "
        "that it uses: install them there, or keep them in a folder that all nodes share."
    )


def dump_task_error(
    error: BaseException, dumps: Callable[[object], bytes] | None = None, stack: str = "", output: str = ""
) -> bytes:
    """With the part of its traceback that is the user's, or else `stack`, and with what its task printed last.

    `dumps` is a worker's, for the script's own classes.
    """
    from dataclasses import replace

    from .._base.remote_errors import RemoteError

    below = error.__traceback__ and error.__traceback__.tb_next
    while below and str(below.tb_frame.f_globals.get("__name__")).startswith(f"{__package__}."):
        below = below.tb_next
    BaseException.with_traceback(error, below)
    remote = RemoteError.of(error, dumps=(lambda value, _: dumps(value)) if dumps else pickling.dumps)
    traced = bool(below or error.__cause__ or stack)
    return pickle.dumps((replace(remote, trace=stack or remote.trace), traced, output), PROTOCOL)


def load_task_error(data: bytes, host: str) -> tuple[BaseException, str]:
    """The error, and what its task printed last."""
    remote, traced, output = pickle.loads(data)
    error: BaseException = remote.rebuild(host)
    if not traced:
        vars(error).pop("__notes__", None)
    return error, output
