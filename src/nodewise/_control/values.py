"""Carries values and exceptions from one process to another."""

import contextlib
import io
import pickle
import re
import sys
import traceback
from typing import Any, TypedDict


class _Pickler(pickle.Pickler):
    plain = True

    def reducer_override(self, obj: object) -> Any:  # not called for numbers, text and built-in containers
        self.plain = False
        return NotImplemented


def pack(value: object) -> tuple[bytes, bool]:
    """The pickle, and whether it is so plain that loading it cannot fail."""
    file = io.BytesIO()
    pickler = _Pickler(file, 5)
    try:
        pickler.dump(value)
    except pickle.PicklingError:
        if hasattr(sys.modules["__main__"], "__file__"):
            raise
        import cloudpickle  # classes from a notebook have no name to be found by

        return cloudpickle.dumps(value), False
    return file.getvalue(), pickler.plain


class PackedError(TypedDict):
    rank: int | None
    host: str
    classes: list[tuple[str, str]]  # module and name, of its class and then of the bases
    text: str
    trace: str
    whole: bytes | None
    attributes: dict[str, bytes]


def pack_error(error: BaseException, rank: int | None, host: str) -> PackedError:
    """Never fails, whatever the exception holds."""
    attributes = {name: _try_dumps(value) for name, value in attributes_of(error).items()}
    return {
        "rank": rank,
        "host": host,
        "classes": [(cls.__module__, cls.__qualname__) for cls in type(error).__mro__],
        "text": _try_str(error) or "",
        "trace": trace_of(error),
        "whole": _try_dumps(error),
        "attributes": {name: data for name, data in attributes.items() if data},
    }


def attributes_of(error: BaseException) -> dict[str, object]:
    names = ["errno", "strerror", "filename", "filename2"] if isinstance(error, OSError) else []
    slots = {name: value for name in names if (value := getattr(error, name)) is not None}
    return {**vars(error), **slots, "args": error.args}


def is_peer_gone(error: BaseException | None) -> bool:
    """Whether this is what gloo, NCCL or torch's store raises when a peer has gone: a victim, not a cause."""
    text = f"{type(error).__module__} {_try_str(error)}" if isinstance(error, RuntimeError) else ""
    symptoms = "(closed|reset) by (remote )?peer|Connection was likely closed|Broken pipe|ncclRemoteError"
    return bool(re.search("^torch|gloo|NCCL", text) and re.search(symptoms, text))


def trace_of(error: BaseException) -> str:
    try:
        trace = "".join(traceback.format_exception(error)).rstrip()
    except Exception:
        trace = (
            f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}: {_try_str(error)}"
        )
    return trace if len(trace) <= 40_000 else f"{trace[:20_000]}\n[...]\n{trace[-20_000:]}"


def unpack_error(packed: PackedError) -> BaseException:
    """An exception of the same type and text, with a note on where it came from. Never fails."""
    error = None
    with contextlib.suppress(Exception):
        error = pickle.loads(packed["whole"] or b"")
    # An exception whose __init__ builds its message comes out of pickle garbled, or not at all.
    if not isinstance(error, BaseException) or not _behaves(error, packed["text"]):
        error = _rebuild(packed)
    who = "another process" if packed["rank"] is None else f"rank {packed['rank']}"
    with contextlib.suppress(Exception):  # a frozen dataclass takes no note
        error.add_note(f"Raised by {who} on {packed['host']}:\n{packed['trace']}")
    return error


def _behaves(error: BaseException, text: str) -> bool:
    with contextlib.suppress(Exception):
        # Without its open file, urllib's HTTPError answers a missing attribute with a KeyError.
        return str(error) == text and not hasattr(error, "no_such_attribute")
    return False


def _rebuild(packed: PackedError) -> BaseException:
    # Looking among the live classes also finds those that were defined inside a function.
    classes: list[type[BaseException]] = [BaseException]
    for cls in classes:
        classes += type.__subclasses__(cls)
    known = {(cls.__module__, cls.__qualname__): cls for cls in classes}
    for cls in (known[module, name] for module, name in packed["classes"] if (module, name) in known):
        # The second has the same name, for a class whose own methods need what could not be sent.
        body = {
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__str__": lambda _: packed["text"],
            "__getattr__": BaseException.__getattribute__,
        }
        for arguments, exact in ((None, True), ((packed["text"],), True), (None, False)):
            with contextlib.suppress(Exception):
                chosen: Any = cls if exact else type(cls.__name__, (cls,), body)
                base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
                error: BaseException = base.__new__(chosen)
                for name, data in packed["attributes"].items():
                    with contextlib.suppress(Exception):
                        object.__setattr__(error, name, pickle.loads(data))
                object.__setattr__(error, "args", arguments or error.args)
                if _behaves(error, packed["text"]):
                    return error
    return RuntimeError(packed["text"])


def _try_dumps(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value, 5)
    return None


def _try_str(error: BaseException) -> str | None:
    with contextlib.suppress(Exception):
        return str(error)
    return None
