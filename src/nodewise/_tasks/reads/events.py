"""What a worker and its children have opened, as the preloaded library or else Python's audit hook has seen it."""

import functools
import mmap
import os
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from ..._base.debug import swallow
from ..._base.libraries import is_library_file

READ = "r"  # If the file was not there, the size is -1.
WRITE = "w"
UPDATE = "u"  # It was opened for writing with its contents kept, so only its stamp can tell whether it was written.
APPEND = "a"
TOUCH = "h"  # Its time was set.
MODULE = "m"  # Python has loaded it as code.
LIST = "d"
FOUND = "y"  # It was only asked whether the file exists.
ASKED = "q"  # The user's own code has asked that, so it can probably do without the file.
SIZED = "z"  # Its size was taken.
TIMED = "j"  # Its time was taken, and perhaps its size.
MISSED = "n"
RENAMED_FROM = "f"  # The next event is RENAMED_TO.
RENAMED_TO = "t"
PROGRAM = "x"
PROGRAM_ON_PATH = "p"  # It has a name in place of a path, and so has the next.
ELSEWHERE = "e"  # This program runs others where we cannot follow.
SHARED_LIBRARY = "l"
INLINE_CODE = "c"  # It has the text that follows `-c` in place of a path.
ARGUMENTS = "v"  # It has the time of a start, and in place of a path the folder, the program's name and its arguments.
SEPARATOR = "\x1f"  # This stands between those.
VARIABLE = "g"  # Native code has looked it up. It has a name in place of a path.
PACKAGE = "k"  # It has a name in place of a path.
PASSED_ON = "nodewise.use"  # The audit event of a map inside a task. It has a kind and a path.

_IMPORTERS = "_frozen_importlib", "importlib", "pkg_resources", "pkgutil", "runpy", "tokenize", "zipimport"
_STARTS = {"subprocess.Popen", "os.posix_spawn", "os.system", "os.spawn", "os.exec"}
_AUDITED = {
    "open",
    "os.listdir",
    "os.scandir",
    "os.rename",
    "os.utime",
    "sqlite3.connect",
    PASSED_ON,
    *_STARTS,
}


class Event(NamedTuple):
    kind: str
    is_own: bool  # whether it was the worker's own process
    size: int
    time: int
    path: str


def event_now(kind: str, path: str) -> Event:
    try:
        about = os.stat(path)
    except (OSError, ValueError):
        return Event(kind, True, -1, 0, path)
    return Event(kind, True, about.st_size, about.st_mtime_ns, path)


class NativeEvents:
    """The log is a file in memory, which begins with one spare byte.

    `notes_checks.value` says whether asking if a file exists is an event. `before_open` hears of Python's own opens.
    """

    sees_all = True

    def __init__(self, preload: str) -> None:
        import ctypes

        self._preload = preload
        self._library = ctypes.CDLL(None)
        self.notes_checks: Any = ctypes.c_int.in_dll(self._library, "nodewise_notes_checks")
        self.before_open: Callable[..., None] | None = None
        self._log = self._library.nodewise_new_log()
        self._path = f"/proc/{os.getpid()}/fd/{self._log}"
        # The first page of a file can be read past its end. So `pending[1]` tells of an event, with no system call.
        os.ftruncate(self._log, 2)
        self.pending: Any = mmap.mmap(self._log, 2, prot=mmap.PROT_READ)
        self.clear()
        os.stat(self._path)
        listener = ctypes.py_object(self._hear)
        ctypes.pythonapi.Py_IncRef(listener)
        ctypes.pythonapi.nodewise_hear_opens(listener)

    def _hear(self, *arguments: Any) -> None:
        if self.before_open:
            self.before_open(*arguments)

    def switch(self, on: bool) -> None:
        self._library.nodewise_watch(self._path.encode() if on else b"")
        # system() and popen() pass on C's environment. `os.environ` stays as the task would have had it.
        for name, value in {"LD_PRELOAD": self._preload, "NODEWISE_WATCH": self._path}.items():
            if on or name in os.environ:
                os.putenv(name, value if on else os.environ[name])
            else:
                os.unsetenv(name)

    def take(self, with_libraries: bool) -> list[Event]:
        if with_libraries:
            self._library.nodewise_note_libraries()
        data = os.pread(self._log, os.fstat(self._log).st_size, 1)
        events = []
        for line in os.fsdecode(data).split("\0")[:-1]:
            size, time, path = line[2:].split(" ", 2)
            events.append(Event(line[0], line[1] == "+", int(size), int(time), path))
        return events

    def clear(self) -> None:
        os.ftruncate(self._log, 1)


class AuditedEvents:
    """Sees only what Python code does in this process."""

    sees_all = False

    def __init__(self) -> None:
        self.pending: Any = bytearray(2)
        self._events: list[Event] = []
        self._is_on = False
        self.notes_checks: Any = SimpleNamespace(value=0)
        self.before_open: Callable[..., None] | None = None
        sys.addaudithook(self._hear)
        self._wrap_stat()

    def _wrap_stat(self) -> None:
        """It has no audit event, and `os.path` and `pathlib` ask it whether a file exists."""
        real = os.stat

        @functools.wraps(real)
        def stat(path: Any, **options: Any) -> os.stat_result:
            if (
                not (self._is_on and self.notes_checks.value)
                or isinstance(path, int)
                or options.get("dir_fd")
            ):
                return real(path, **options)
            try:
                about = real(path, **options)
            except FileNotFoundError:
                self._add([Event(MISSED, True, -1, 0, os.path.abspath(os.fsdecode(path)))])
                raise
            kind = _purpose(sys._getframe(1))
            self._add(
                [Event(kind, True, about.st_size, about.st_mtime_ns, os.path.abspath(os.fsdecode(path)))]
            )
            return about

        stat.__module__ = "os"  # Pickle looks for it there.
        for able in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
            able.add(stat)
        os.stat = stat

    def _add(self, found: list[Event]) -> None:
        self._events += found
        self.pending[1] = 1

    def switch(self, on: bool) -> None:
        self._is_on = on

    def take(self, with_libraries: bool) -> list[Event]:
        return self._events[:]

    def clear(self) -> None:
        self._events.clear()
        self.pending[1] = 0

    def _hear(self, name: str, arguments: tuple[Any, ...]) -> None:
        if name not in _AUDITED or not self._is_on:
            return
        with swallow(Exception):  # It may be a descriptor, or an argument that the call itself will refuse.
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            if not caller.startswith(_IMPORTERS) and not isinstance(arguments[0], int):
                self._add(_audited(name, arguments))
        if name == "open" and self.before_open:
            self.before_open(*arguments)


def _purpose(frame: FrameType) -> str:
    """What the code that has called `os.stat` wants to know, by the function that it called and the names that it uses.

    Libraries take the size and time of every file that they meet, so only their `getsize` counts.
    """
    called = "stat"
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("genericpath", "pathlib")):
        called = frame.f_code.co_name
        frame = frame.f_back
    if called == "getsize":
        return SIZED
    if is_library_file(frame.f_code.co_filename):
        return FOUND
    if called in ("getmtime", "getctime"):
        return TIMED
    if called not in ("stat", "lstat"):
        return ASKED if called in ("exists", "isfile", "is_file") else FOUND
    fields = [name for name in frame.f_code.co_names if name.startswith("st_")]
    takes_time = any(name.startswith(("st_mtime", "st_ctime")) for name in fields)
    return SIZED if fields and not takes_time else TIMED


def _audited(name: str, arguments: tuple[Any, ...]) -> list[Event]:
    if name in _STARTS:
        return [Event(ELSEWHERE, True, 0, 0, "")]
    if name == PASSED_ON:
        return [event_now(*arguments)._replace(is_own=False)]
    path = os.path.abspath(os.fsdecode(arguments[0] or "."))
    if name == "os.rename":
        return [
            event_now(RENAMED_FROM, path),
            event_now(RENAMED_TO, os.path.abspath(os.fsdecode(arguments[1]))),
        ]
    if name != "open":
        return [event_now({"os.utime": TOUCH, "sqlite3.connect": UPDATE}.get(name, LIST), path)]
    flags = arguments[2]
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return [] if os.path.isdir(path) else [event_now(READ, path)]
    if flags & os.O_APPEND:
        return [event_now(APPEND, path)]
    return [event_now(WRITE if flags & os.O_TRUNC else UPDATE, path)]
