"""`Executor`, and the maps that run on it."""

import atexit
import concurrent.futures
import functools
import sys
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from ..._base.arguments import unusable
from ..._base.errors import BadValue, NodewiseError
from ..._base.python_internals import before_threads_are_joined
from ..._base.text import printable
from ..failures import check_not_importing
from ..links.choose import choose_engine, is_collective
from ..options import Options
from ..scheduling.scheduler import Scheduler
from ..workers import calls
from .futures import Futures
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
        engine: An `nw.Slurm`, an `nw.Hosts` or a `distributed.Client`. The default is this machine or allocation.
        options: As for `nw.map`: `setup`, `retries`, `task_timeout`, `grace`, `workers_per_node`, `cpus_per_task`,
            `gpus_per_task`, `mem_per_task`, `log_dir` and `progress`.
    """

    __module__ = "nodewise"

    def __init__(self, engine: Any = None, **options: Any) -> None:
        check_not_importing("nw.Executor")
        unknown = [name for name in options if name not in _OPTIONS]
        if unknown:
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
        functions = list(self._options.size_functions)
        if functions:
            raise BadValue(
                f"nw.Executor has no items, so {functions[0]} cannot be a function. Give one value, or use nw.map."
            )
        start = choose_engine(self._options)
        # Neither of these refers to the executor, so that it can be dropped while its tasks finish.
        self._futures = Futures(self._options)
        self._scheduler = Scheduler(start, self._futures.run)
        weakref.finalize(self, self._futures.shut_down).atexit = False
        _unfinished.add(self._futures)
        _finish_at_exit()
        if engine is not None:
            # Dask needs Python's own pools, which refuse work before `atexit` runs. The last to register goes first.
            from concurrent.futures import process, thread  # noqa: F401

            before_threads_are_joined(_finish_all)

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Run `fn(*args, **kwargs)` in a worker, with the values that they have now."""
        if not callable(fn):
            raise unusable("fn", fn, "a function")
        return self._futures.accept(fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers once the submitted tasks are done. Ctrl-C during the wait ends them at once."""
        self._futures.shut_down(cancel_futures)
        if wait:
            _wait_for(self._futures)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):  # the workers have sessions of their own, so it missed them
            end_now(self)
        self.shutdown()


def scheduler_for(executor: Executor, options: Options) -> Scheduler:
    """The scheduler for a map that runs on this executor. The map's options inherit what they leave unsaid."""
    executor._futures.check_open()
    own = executor._options
    for name in _FOR_WORKERS:
        value = getattr(options, name)
        if value and value != getattr(own, name):
            raise BadValue(f"A map on an executor cannot have its own {name}. Give that to nw.Executor.")
    options.retries = options.retries or own.retries
    options.task_timeout = options.task_timeout or own.task_timeout
    if options.grace is None:
        options.grace = own.grace
    options.variables = executor._futures.packer.variables()
    options.executors_setup = own.setup
    return executor._scheduler


def end_now(executor: Executor) -> None:
    """End its workers without waiting for their tasks."""
    executor._futures.run.close()


def cpus_of(engine: Any, workers_per_node: int | None) -> int:
    """About how many tasks would run at once on this engine, which may be an executor."""
    if isinstance(engine, Executor):
        workers_per_node = engine._options.workers_per_node
        engine = engine._options.engine
    return max(expected_cpus(engine), workers_per_node or 0)


_unfinished: weakref.WeakSet[Futures] = weakref.WeakSet()


def _wait_for(futures: Futures) -> None:
    try:
        futures.run.wait()
    except BaseException:
        futures.run.close()
        raise


@functools.cache
def _finish_at_exit() -> None:
    # Ending workers needs psutil. Loading it at exit would make Python forget that Ctrl-C ended the script.
    import psutil  # noqa: F401

    atexit.register(_finish_all)


def _finish_all() -> None:
    """As Python's own executors do, wait for what was submitted. After Ctrl-C, do not."""
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for futures in list(_unfinished):
        if was_interrupted:
            futures.run.close()
        futures.shut_down()
        _wait_for(futures)
