"""The arguments of `map` and `imap`, checked, and packed for the workers."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._base import variables
from .._base.arguments import is_path, optional_seconds, unusable, user_path, whole_number
from .._base.debug import swallow
from .._base.errors import BadValue
from .._base.own_folders import refuse_foreign
from .._base.text import error_line
from . import asking
from .journal.judging import Rules
from .journal.keys import NoEncoding, encode, function_name
from .journal.tracking import Tracker
from .messages import Needs, Work
from .parcel import Parcel
from .program.packing import pack_work
from .reads import library

Folder = str | os.PathLike[str]

_MOST = {"workers_per_node": 10_000, "batch_size": 10**12}
_ON_CHANGE = "rerun", "keep", "accept", "error"


@dataclass
class Options:
    fn: Callable[..., Any]
    resume: Folder | None = None
    key: Callable[[Any], Any] | None = None
    on_change: str | None = None
    version: Any = None
    ignore: Sequence[str | os.PathLike[str]] | None = None
    redo: Callable[[Any], Any] | None = None
    setup: Callable[[], Any] | None = None
    batch_size: int | None = None
    retries: int = 0
    task_timeout: Any = None  # This and the three that end in `per_task` may be functions of the item.
    grace: float | None = None
    workers_per_node: int | None = None
    cpus_per_task: Any = None
    gpus_per_task: Any = 0
    mem_per_task: Any = None  # in bytes, once it is checked
    log_dir: Folder | None = None
    engine: Any = None
    progress: bool | None = None
    halt: int | None = None  # the number of failures that ends the run; only `nodewise map` sets it
    tracker: Tracker | None = None  # likewise, for what its commands' results depend on
    # `nodewise map` names its command's scripts, which each host must have as they are here.
    scripts: Sequence[Path] = ()
    one_task_each: bool = False  # whether every task gets a new worker; only the Hydra launcher sets it
    variables: tuple[tuple[bytes, bytes | None], ...] = ()  # what an executor's workers may have missed
    executors_setup: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        for name in "fn", "key", "setup", "redo":
            self._check(name, callable(getattr(self, name)), "a function", optional=name != "fn")
        self.retries = whole_number(self.retries, "retries", 0, sys.maxsize)
        for name, most in _MOST.items():
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(getattr(self, name), name, 1, most))
        self.grace = optional_seconds(self.grace, "grace")
        self._check_sizes()
        self._check_changes()
        for name in "resume", "log_dir":
            value = getattr(self, name)
            if value is not None:
                self._check(name, is_path(value), "the path of a folder")
                setattr(self, name, os.path.abspath(user_path(value, name)))
                with swallow(OSError):  # whoever makes the folder reports that
                    refuse_foreign(Path(getattr(self, name)))
        self._check("progress", isinstance(self.progress, bool), "True, False or None")

    def _check_sizes(self) -> None:
        for name in asking.FIELDS:
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "gpus_per_task"):
                setattr(self, name, asking.checked(name, value))

    def _check_changes(self) -> None:
        wanted = '"rerun", "keep", "accept" or "error"'
        self._check("on_change", isinstance(self.on_change, str) and self.on_change in _ON_CHANGE, wanted)
        if self.resume and not self.on_change:
            self.on_change = variables.text(os.environ, "NODEWISE_ON_CHANGE")
            if self.on_change not in (None, *_ON_CHANGE):
                shown = variables.shown(os.environ, "NODEWISE_ON_CHANGE")
                raise BadValue(
                    f"{shown} cannot be used. Set it to rerun, keep, accept or error, or unset it."
                )
        if isinstance(self.ignore, str | os.PathLike):
            self.ignore = [self.ignore]
        are_patterns = isinstance(self.ignore, list | tuple | set) and all(map(is_path, self.ignore))
        self._check("ignore", are_patterns, 'a list of patterns, such as ["*.log", "API_TOKEN"]')
        try:
            encode(self.version)
        except (NoEncoding, RecursionError) as error:
            # Only the part that is at fault is named, since the rest may be settings that are secret.
            part = f"<{error}>" if isinstance(error, NoEncoding) else "<a value that contains itself>"
            raise BadValue(
                f"version={part} cannot be used, alone or inside another value. Give a string, a number, or a "
                "tuple or dict of them."
            ) from None

    def _check(self, name: str, good: bool, wanted: str, optional: bool = True) -> None:
        value = getattr(self, name)
        if not good and not (optional and value is None):
            raise unusable(name, value, wanted)

    @property
    def folder(self) -> Path | None:
        return Path(self.resume) if self.resume else None

    @property
    def rules(self) -> Rules:
        return Rules(
            [os.fspath(pattern) for pattern in self.ignore or ()], self.redo, self.version is not None
        )

    @property
    def needs(self) -> Needs:
        functions = self.size_functions
        return Needs(
            self.workers_per_node,
            None if "cpus_per_task" in functions else self.cpus_per_task,
            1 if "gpus_per_task" in functions else self.gpus_per_task,
            None if "mem_per_task" in functions else self.mem_per_task,
            tuple(asking.FIELDS[name] for name in functions if name != "task_timeout"),
        )

    @property
    def size_functions(self) -> dict[str, Callable[[Any], Any]]:
        return {name: getattr(self, name) for name in asking.FIELDS if callable(getattr(self, name))}

    def work(self, items: Sequence[Any] = ()) -> Work:
        """With the program as it is now. `items` are those that are known so far."""
        if self.resume:
            library.find()  # It is built here, since the other nodes may have no compiler.
        return Work(
            self._functions(items)._replace(variables=self.variables),
            batched=bool(self.batch_size),
            task_timeout=None if callable(self.task_timeout) else self.task_timeout,
            log_dir=os.fspath(self.log_dir) if self.log_dir else None,
            folder=os.getcwd(),
            path=[os.path.abspath(entry) for entry in sys.path],
            argv=list(sys.argv),
            main_classes=main_classes(),
            needs=self.needs,
            grace=self.grace,
            needs_folder=not is_dask_client(self.engine),
            one_task_each=self.one_task_each,
            is_watched=bool(self.resume),
            may_watch=bool(self.resume),
        )

    def _functions(self, items: Sequence[Any]) -> Parcel:
        try:
            return pack_work(self.fn, self.setup, os.fspath(self.resume) if self.resume else None, items)
        except Exception as error:
            name = getattr(self.fn, "__qualname__", None) or function_name(self.fn)
            raise BadValue(
                f"The function {name}{' or its setup' if self.setup else ''} cannot be pickled, so it cannot be "
                f"sent to the workers ({error_line(error)}). It may use a variable that holds an open file, a lock "
                "or a connection: make that in setup= instead."
            ) from None


def is_dask_client(engine: object) -> bool:
    """This does not import Dask: whoever has a client has done that."""
    return isinstance(engine, getattr(sys.modules.get("distributed"), "Client", ()))


def main_classes() -> frozenset[str]:
    """The classes that the script defines at its top level."""
    names = list(vars(sys.modules["__main__"]).items())
    return frozenset(name for name, value in names if isinstance(value, type) and value.__qualname__ == name)
