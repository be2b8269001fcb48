"""An exception, carried from one process to another."""

import functools
import json
import pickle
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any

from . import pickling, python_internals
from .debug import note_swallowed, swallow
from .text import clip, printable

Dumps = Callable[[object, Callable[[Any], Any]], bytes]  # such as `pickling.dumps` and `pickling.by_value`

# An exception goes to every rank, and a map keeps one for each failure. So what is beyond these limits is cut.
_LARGEST_PART = 32 << 20  # characters of its message, or bytes of the pickle of an attribute
_KEPT_TEXT = 1 << 20  # of text that is cut
_LONGEST_TRACE = 40_000


@dataclass(frozen=True)
class RemoteError:
    rank: int | None
    host: str
    classes: list[tuple[str, str]]  # module and name, of its class and then of the bases
    text: str
    trace: str
    whole: bytes | None  # the pickle, if it has one
    attributes: dict[str, bytes]  # otherwise, those of them that have
    kind: bytes | None = None  # a class that travels by value has no name to be found by

    @classmethod
    def of(
        cls, error: BaseException, rank: int | None = None, host: str = "", dumps: Dumps = pickling.dumps
    ) -> "RemoteError":
        """Never fails, whatever the exception holds. One that is too large is cut, and keeps its type."""
        pickled = functools.partial(_or_none, lambda value: dumps(value, _reduce_exception))
        parts = _parts_of(error)
        message = _or_none(str, error) or ""
        is_long = len(message) > _LARGEST_PART
        text = clip(message, _KEPT_TEXT) if is_long else message
        is_cut = False
        if is_long or _is_large(error.args):
            is_cut = True
            parts["args"] = tuple(_cut(argument) for argument in error.args[:100])
        # Our own errors carry results, such as those of the tasks that did not fail, which must all arrive.
        is_ours = type(error).__module__.partition(".")[0] == "nodewise"
        attributes = {}
        for name, value in parts.items():
            if name != "args" and not is_ours and _is_large(value):
                is_cut = True
                value = _cut(value)
            data = pickled(value)
            if data:
                attributes[name] = data
        # Its pickle would also hold the exceptions that led to it.
        is_whole = not is_cut and not _is_large((error.__cause__, error.__context__))
        whole = pickled(error) if is_whole else None
        classes = [(base.__module__, base.__qualname__) for base in type(error).__mro__]
        return cls(rank, host, classes, text, trace_of(error), whole, attributes, pickled(type(error)))

    def as_json(self) -> dict[str, Any]:
        """For a process that must not load our pickles. Only small, plain attributes go along."""
        plain = {}
        for name, data in self.attributes.items():
            with swallow(Exception):
                value = pickle.loads(data)
                if len(json.dumps(value)) < 4096:
                    plain[name] = value
        return vars(replace(self, text=self.text[:20_000], whole=None, kind=None)) | {"attributes": plain}

    @classmethod
    def from_json(cls, facts: dict[str, Any]) -> "RemoteError":
        attributes = {name: pickle.dumps(value) for name, value in facts["attributes"].items()}
        known = {name: facts[name] for name in ("rank", "host", "classes", "text", "trace")}
        return cls(**known, whole=None, attributes=attributes)

    def rebuild(self, host: str = "") -> BaseException:
        """An exception of the same type and text, with a note that says where it came from. Never fails."""
        error = _or_none(pickle.loads, self.whole)
        if not self._is_faithful(error):
            error = self._from_parts()
        for link in "__cause__", "__context__":  # the note shows them
            object.__setattr__(error, link, None)
        note_origin(error, self.rank, host or self.host, self.trace)
        return error  # type: ignore[no-any-return]

    def _is_faithful(self, error: object) -> bool:
        with swallow(Exception):
            # Without its open file, urllib's HTTPError answers a missing attribute with a KeyError.
            is_sound = isinstance(error, BaseException) and not hasattr(error, "absent")
            return is_sound and str(error) == self.text
        return False

    def _from_parts(self) -> BaseException:
        # Looking among the live classes also finds those that were defined inside a function.
        live: list[type[BaseException]] = [BaseException]
        for cls in live:
            live += type.__subclasses__(cls)
        known = {(cls.__module__, cls.__qualname__): cls for cls in live}
        named = [known.get((module, name)) for module, name in self.classes]
        for cls in filter(None, [_or_none(pickle.loads, self.kind), *named]):
            tries = [
                functools.partial(self._filled, cls),
                functools.partial(self._filled, cls, arguments=(self.text,)),
                functools.partial(self._stand_in, cls),
            ]
            for make in tries:
                error: BaseException = _or_none(make)
                if self._is_faithful(error):
                    return error
        return RuntimeError(self.text)

    def _filled(self, cls: type, arguments: tuple[object, ...] = ()) -> BaseException:
        """An instance with the attributes that can be loaded here. None of the class's own code runs."""
        builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        error: BaseException = builtin.__new__(cls)
        for name, data in self.attributes.items():
            with swallow(Exception):
                object.__setattr__(error, name, pickle.loads(data))
        object.__setattr__(error, "args", arguments or error.args)
        return error

    def _stand_in(self, cls: type) -> BaseException:
        """An instance of a subclass of the same name, for a class whose methods need what could not be sent."""
        body = {
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__str__": lambda _: self.text,
            "__getattr__": BaseException.__getattribute__,
        }
        return self._filled(type(cls.__name__, (cls,), body))


def _parts_of(error: BaseException) -> dict[str, Any]:
    """Its attributes, with those that are not in its `__dict__`."""
    parts = dict(vars(error))
    if isinstance(error, OSError):
        for name in "errno", "strerror", "filename", "filename2":
            if getattr(error, name) is not None:
                parts[name] = getattr(error, name)
    parts["args"] = error.args
    return parts


def _is_large(value: object) -> bool:
    """Whether its pickle would pass the limit. Pickling stops there, so this takes little memory."""
    try:
        try:
            pickling.dumps(value, _reduce_exception, most=_LARGEST_PART)
        except (pickle.PicklingError, AttributeError):  # it holds a class or a function that has no name
            pickling.by_value(value, _reduce_exception, most=_LARGEST_PART)
    except pickling.TooLarge:
        return True
    except Exception as error:
        note_swallowed(error)
    return False


def _cut(value: object) -> object:
    """What travels in place of a part of an exception that is too large."""
    if isinstance(value, str):
        return clip(value, _KEPT_TEXT)
    if isinstance(value, bytes | bytearray) and len(value) > _KEPT_TEXT:
        return value[: _KEPT_TEXT // 2] + b"..." + value[-_KEPT_TEXT // 2 :]
    if isinstance(value, list) and len(value) < 100 and all(isinstance(each, str) for each in value):
        return [clip(each, _LONGEST_TRACE) for each in value]  # such as its notes
    return f"<a {type(value).__name__} that was too large to send>" if _is_large(value) else value


def _reduce_exception(part: object) -> Any:
    """Plain pickle calls an exception's `__init__` with its message, which garbles one that builds its message."""
    from tblib import pickling_support

    if isinstance(part, TracebackType):
        return type(None), ()
    return pickling_support.pickle_exception(part) if isinstance(part, BaseException) else None


class _OriginNote(str):
    """A note that also tells a program which rank raised the exception."""

    rank: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def note_origin(error: BaseException, rank: int | None, host: str, trace: str = "") -> None:
    who = "another process" if rank is None else f"rank {rank}"
    note = _OriginNote(f"Raised by {who} on {host}" + (f":\n{trace}" if trace else "."))
    note.rank = rank
    with swallow(Exception):
        vars(error).setdefault("__notes__", []).append(note)  # a frozen dataclass refuses `add_note`


def origin(error: BaseException | None) -> int | None:
    """The rank that first raised this exception or one that led to it, if a collective call passed it on."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.insert(0, error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for link in chain:
        for note in vars(link).get("__notes__", ()):
            if isinstance(note, _OriginNote) and note.rank is not None:
                return note.rank
    return None


def is_peer_gone(error: BaseException | None) -> bool:
    """Whether this is what gloo, NCCL or torch's store raises when a peer has gone: a victim, not a cause."""
    if not isinstance(error, RuntimeError):
        return False
    text = f"{type(error).__module__} {_or_none(str, error)}"
    symptoms = "(closed|reset) by (remote )?peer|Connection was likely closed|Broken pipe|ncclRemoteError"
    return bool(re.search("^torch|gloo|NCCL", text) and re.search(symptoms, text))


def trace_of(error: BaseException) -> str:
    """Its traceback, as text of a bounded size that is safe to show."""
    try:
        summary = traceback.TracebackException.from_exception(error, compact=True)
        _shorten(summary)
        trace = "".join(summary.format()).rstrip()
    except Exception as problem:
        note_swallowed(problem)
        frames = "".join(traceback.format_tb(error.__traceback__))
        trace = f"{frames}{type(error).__name__}: {_or_none(str, error)}"
    if len(trace) > _LONGEST_TRACE:
        trace = f"{trace[: _LONGEST_TRACE // 2]}\n[...]\n{trace[-_LONGEST_TRACE // 2 :]}"
    return printable(trace, keep="\n\t")


def _shorten(summary: traceback.TracebackException) -> None:
    """Formatting splits each message into lines, which for one of 100 MB can take gigabytes."""
    waiting = [summary]
    while waiting:
        each = waiting.pop()
        python_internals.clip_message(each, lambda message: clip(message, _LONGEST_TRACE))
        notes = getattr(each, "__notes__", None)
        if isinstance(notes, list):
            each.__notes__ = [clip(str(note), 2 * _LONGEST_TRACE) for note in notes]
        waiting += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])


def _or_none(function: Callable[..., Any], *arguments: object) -> Any:
    with swallow(Exception):
        return function(*arguments)
    return None
