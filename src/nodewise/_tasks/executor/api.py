"""`Executor`, and the maps that run on it."""

import atexit
import concurrent.futures
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import psutil  # noqa: F401  (loading it at exit would make Python forget that Ctrl-C ended the script)

from ..._base.arguments import unusable
from ..._base.errors import BadValue, NodewiseError
from ..._base.text import printable
from ..api import is_collective
from ..failures import check_not_importing
from ..links.choose import choose_engine
from ..messages import Engine, Work
from ..options import Options
from ..workers import calls
from .service import Service
from .size import expected_cpus

P = ParamSpec("P")
T = TypeVar("T")

_FOR_WORKERS = "workers_per_node", "cpus_per_task", "gpus_per_task", "mem_per_task", "log_dir"
_OPTIONS = *_FOR_WORKERS, "setup", "retries", "task_timeout", "grace", "progress"


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` that runs its tasks wherever `nw.imap` would.

    A future among a task's arguments, even inside a list, is waited for and replaced by its result. If it failed,
    the task fails with the same exception. `nw.map(..., engine=executor)` uses the same workers.

    Args:
        engine: An `nw.Slurm` or a `distributed.Client`. The default is this machine, or this allocation.
        options: As for `nw.map`: `setup`, `retries`, `task_timeout`, `grace`, `workers_per_node`, `cpus_per_task`,
            `gpus_per_task`, `mem_per_task`, `log_dir` and `progress`.
    """

    __module__ = "nodewise"

    def __init__(self, engine: Any = None, **options: Any) -> None:
        check_not_importing("nw.Executor")
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise BadValue(
                printable(f"nw.Executor has no option {unknown[0]}. It takes {', '.join(_OPTIONS)}.")
            )
        if isinstance(engine, int | Executor):
            raise unusable("engine", engine, "an nw.Slurm or a distributed.Client, or use workers_per_node=")
        if engine is None and is_collective():
            raise NodewiseError(
                "nw.Executor cannot be shared among the ranks of a launched job. Start the script with plain "
                "`python`, or make it in `with nw.alone():` to give this rank workers of its own."
            )
        self._options = Options(calls.call, engine=engine, **{"progress": False, **options})
        self._work = self._options.work()
        self._service = Service(self._options, partial(choose_engine(self._options), self._work))
        _services.add(self._service)
        weakref.finalize(self, self._service.shut_down).atexit = False
        if engine is not None:
            # Dask needs Python's own pools, which refuse work before `atexit` runs. The last to register goes first.
            from concurrent.futures import process, thread  # noqa: F401

            threading._register_atexit(_finish_all)  # type: ignore[attr-defined]

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Run `fn(*args, **kwargs)` in a worker, with the values that they have now."""
        if not callable(fn):
            raise unusable("fn", fn, "a function")
        return self._service.accept(fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers once the submitted tasks are done. Ctrl-C during the wait ends them at once."""
        self._service.shut_down(cancel_futures)
        if wait:
            _wait_for(self._service)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):  # the workers have sessions of their own, so it missed them
            end_now(self)
        self.shutdown()

    def _share(self, options: Options) -> Callable[[Work], Engine]:
        """How a map with these options gets its engine."""
        self._service.check_open()
        for name in _FOR_WORKERS:
            if (value := getattr(options, name)) and value != getattr(self._options, name):
                raise BadValue(f"A map on an executor cannot have its own {name}. Give that to nw.Executor.")
        # What the executor says about tasks holds for a map that says nothing.
        options.retries = options.retries or self._options.retries
        options.task_timeout = options.task_timeout or self._options.task_timeout
        options.grace = self._options.grace if options.grace is None else options.grace
        needs_folder = self._work.needs_folder
        return lambda work: self._service.receive(work._replace(needs_folder=needs_folder))


def end_now(executor: Executor) -> None:
    """End its workers without waiting for their tasks."""
    executor._service.close()


def cpus_of(engine: Any, workers_per_node: int | None) -> int:
    """About how many tasks would run at once on this engine, which may be an executor."""
    if isinstance(engine, Executor):
        engine, workers_per_node = engine._options.engine, engine._options.workers_per_node
    return max(expected_cpus(engine), workers_per_node or 0)


_services: weakref.WeakSet[Service] = weakref.WeakSet()


def _wait_for(service: Service) -> None:
    try:
        service.join()
    except BaseException:
        service.close()
        raise


@atexit.register
def _finish_all() -> None:
    """As Python's own executors do, wait for what was submitted. After Ctrl-C, do not."""
    for service in list(_services):
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            service.close()
        service.shut_down()
        _wait_for(service)
