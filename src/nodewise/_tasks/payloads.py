"""Pickling of items, results and errors. Workers import this, so what few runs need is imported late."""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from .._base import pickling
from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.pickling import NUMBERS, PROTOCOL, by_value

LARGEST_ITEM = 2 << 30  # bytes of its pickle
TOO_LARGE = "larger than the limit of 2 GiB. Write the data to a file, and pass its path."

_TEXTS = {str, bytes}


def input_pickler() -> Callable[[object], bytes]:
    """For the results of futures that a call takes. One beyond the limit raises `pickling.TooLarge`."""
    return _pickler(lambda _: None, LARGEST_ITEM)


def result_pickler(main_classes: frozenset[str]) -> Callable[[object], bytes]:
    """For a worker. The script's classes go by name, so a later run gets instances of its own classes."""

    def by_name(part: Any) -> Any:
        import pkgutil

        if not _is_main_class(part) or part.__qualname__.partition(".")[0] not in main_classes:
            return None
        return pkgutil.resolve_name, (f"__main__:{part.__qualname__}",)

    return _pickler(by_name, reduce_tensor=_reduce_on_cpu)


def _reduce_on_cpu(part: Any) -> Any:
    if "torch" not in sys.modules:
        return None
    return _crossing().to_cpu(part) or reduce_view(part)


@functools.cache
def _crossing() -> Any:
    from .._devices import crossing

    return crossing


def _is_main_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == "__main__"


def _pickler(
    reduce: Callable[[Any], Any], most: int | None = None, reduce_tensor: Callable[[Any], Any] | None = None
) -> Callable[[object], bytes]:
    reduce_tensor = reduce_tensor or reduce_view
    unimportable = [name.encode() for name in _modules_that_go_by_value()]

    def dumps(value: object) -> bytes:
        kind = type(value)
        if kind in NUMBERS:
            return pickle.dumps(value, PROTOCOL)
        if kind in _TEXTS:
            if most and len(value) > most:  # type: ignore[arg-type]
                raise pickling.TooLarge
            return pickle.dumps(value, PROTOCOL)
        # Plain pickle is ten times quicker, and gives the same unless it names a module that workers lack.
        data = _plain_pickle(value, reduce_tensor, most)
        if data is not None and not any(name in data for name in unimportable):
            return data
        return by_value(value, lambda part: reduce(part) or reduce_tensor(part), most)

    return dumps


def _modules_that_go_by_value() -> list[str]:
    cloudpickle = sys.modules.get("cloudpickle")
    if cloudpickle is None:
        return ["__main__"]
    return ["__main__", *cloudpickle.list_registry_pickle_by_value()]


def _plain_pickle(value: object, reduce_tensor: Callable[[Any], Any], most: int | None) -> bytes | None:
    try:
        if "torch" in sys.modules:
            return pickling.dumps(value, reduce_tensor, most=most)
        return pickling.plain(value, most)
    except pickling.TooLarge:
        raise
    except Exception:  # If cloudpickle cannot do better, its error is the one to report.
        return None


def reduce_view(value: Any) -> Any:
    """torch pickles one row of a tensor with the storage of all its rows."""
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        with swallow(RuntimeError):  # a sparse tensor has no storage
            if not value.requires_grad and value.untyped_storage().nbytes() > value.nbytes:
                return value.clone().__reduce_ex__(PROTOCOL)
    return None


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
    if dumps:
        remote = RemoteError.of(error, dumps=lambda value, _: dumps(value))
    else:
        remote = RemoteError.of(error, dumps=pickling.dumps)
    traced = bool(below or error.__cause__ or stack)
    return pickle.dumps((replace(remote, trace=stack or remote.trace), traced, output), PROTOCOL)


def load_task_error(data: bytes, host: str) -> tuple[BaseException, str]:
    """The error, and what its task printed last."""
    remote, traced, output = pickle.loads(data)
    error: BaseException = remote.rebuild(host)
    if not traced:
        vars(error).pop("__notes__", None)
    return error, output
