"""The arguments of `map` and `imap`, checked, and packed for the workers."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from .._errors import BadValue
from .._launch.by_value import by_value
from .messages import Needs, Work
from .text import describe, label

Folder = str | os.PathLike[str]

_LEAST = {"batch_size": 1, "retries": 0, "workers_per_node": 1, "cpus_per_task": 1, "gpus_per_task": 0}
_MOST_WORKERS = 10_000


@dataclass
class Options:
    fn: Callable[..., Any]
    resume: Folder | None
    key: Callable[[Any], Any] | None
    setup: Callable[[], Any] | None
    batch_size: int | None
    retries: int
    task_timeout: float | None
    workers_per_node: int | None
    cpus_per_task: int | None
    gpus_per_task: int
    log_dir: Folder | None
    engine: Any
    progress: bool | None

    def __post_init__(self) -> None:
        for name in "fn", "key", "setup":
            self._check(name, callable(getattr(self, name)), "a function", optional=name != "fn")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            whole = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
            self._check(name, whole, f"a whole number from {least} up", optional=least > 0)
            setattr(self, name, value and int(value))
        self._check(
            "workers_per_node", (self.workers_per_node or 0) <= _MOST_WORKERS, f"at most {_MOST_WORKERS}"
        )
        limit: Any = self.task_timeout
        self._check(
            "task_timeout", isinstance(limit, Real) and float(limit) > 0, "a positive number of seconds"
        )
        for name in "resume", "log_dir":
            value = getattr(self, name)
            named = isinstance(value, str | os.PathLike) and (path := os.fsdecode(value)) and "\0" not in path
            self._check(name, bool(named), "the path of a folder")
            setattr(self, name, value and os.path.abspath(os.path.expanduser(os.fsdecode(value))))
        self._check("progress", isinstance(self.progress, bool), "True, False or None")
        client = getattr(sys.modules.get("distributed"), "Client", ())
        self._check(
            "engine", isinstance(self.engine, client), "a distributed.Client, such as Client(cluster)"
        )
        if self.engine is not None and (self.engine.status != "running" or self.engine.asynchronous):
            raise BadValue(
                "engine= is a closed or asynchronous Client. Give one that is open and synchronous."
            )

    def _check(self, name: str, good: bool, wanted: str, optional: bool = True) -> None:
        value = getattr(self, name)
        if not good and not (optional and value is None):
            shown = repr(value[:100]) if isinstance(value, str) else label(value)
            raise BadValue(f"{name}={shown} cannot be used. Give {wanted}.")

    @property
    def folder(self) -> Path | None:
        return Path(self.resume) if self.resume else None

    @property
    def needs(self) -> Needs:
        return Needs(self.workers_per_node, self.cpus_per_task, self.gpus_per_task)

    def work(self) -> Work:
        return Work(
            self._functions(),
            batched=bool(self.batch_size),
            task_timeout=self.task_timeout and float(self.task_timeout),
            log_dir=os.fspath(self.log_dir) if self.log_dir else None,
            folder=os.getcwd(),
            path=[os.path.abspath(entry) for entry in sys.path],
            argv=list(sys.argv),
            main_classes=main_classes(),
        )

    def _functions(self) -> bytes:
        try:
            return by_value((self.fn, self.setup))
        except Exception as error:
            name = getattr(self.fn, "__qualname__", None) or label(self.fn)
            raise BadValue(
                f"The function {name}{' or its setup' if self.setup else ''} cannot be pickled, so it cannot be "
                f"sent to the workers ({describe(error)}). It may use a variable that holds an open file, a lock "
                "or a connection: make that in setup= instead."
            ) from None


def main_classes() -> frozenset[str]:
    """The classes that the script defines at its top level."""
    names = list(vars(sys.modules["__main__"]).items())
    return frozenset(name for name, value in names if isinstance(value, type) and value.__qualname__ == name)
