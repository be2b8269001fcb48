"""`map` and `imap`, and the choice of where they run."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Literal

from .._base.errors import NodewiseError
from .._collective import session
from .._collective.alone import alone, inside_once
from .._stopping.requeue import requeue
from .executor.api import Executor, scheduler_for
from .failures import Stopped, TasksFailed, check_not_importing
from .journal.results import results
from .links.choose import choose_engine, is_collective
from .options import Folder, Options
from .scheduling import feeder

__all__ = ["TasksFailed", "imap", "is_collective", "map", "results"]

OfItem = Callable[[Any], Any]


def map(
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    resume: Folder | None = None,
    key: Callable[[Any], Any] | None = None,
    on_change: Literal["rerun", "keep", "accept", "error"] | None = None,
    version: Any = None,
    ignore: Sequence[Folder] | None = None,
    redo: Callable[[Any], Any] | None = None,
    setup: Callable[[], Any] | None = None,
    batch_size: int | None = None,
    retries: int = 0,
    task_timeout: float | OfItem | None = None,
    grace: float | None = None,
    workers_per_node: int | None = None,
    cpus_per_task: int | OfItem | None = None,
    gpus_per_task: int | OfItem = 0,
    mem_per_task: str | int | OfItem | None = None,
    log_dir: Folder | None = None,
    engine: Any = None,
    progress: bool | None = None,
) -> list[Any]:
    """Call `fn` on every item, on all the cores at hand, and return the results in order.

    A plain process uses its own CPUs, and an `sbatch` script or `salloc` shell every allocated node. In a
    launched job every rank must call it: they share rank 0's items, and all get the same results or the same
    error. A lost rank raises `RankLost`.

    A task that raises, times out or kills its process costs only itself: the rest finish, and then
    `TasksFailed` is raised. On a stop signal it calls `requeue()` if `resume` is set, and raises otherwise.

    Args:
        resume: A folder in which results are recorded. A later run skips what is there.
        key: Gives the value by which a later run knows an item. The default is the item itself.
        on_change: What to do with recorded results whose code or files have changed: "rerun" them, "keep" them as
            stale, "accept" them as current, or stop with an "error". The default is `NODEWISE_ON_CHANGE`, or else to
            run up to 10 minutes of them again, and to stop if there are more.
        version: A value that stands for the function's code, and for all that it reads besides its item's files.
        ignore: Patterns of files, variables or packages whose changes do not count.
        redo: Is asked about each recorded item. Those for which it returns true run again.
        setup: Runs once in each worker. Tasks are then `fn(state, item)`.
        batch_size: `fn` takes a list of up to this many items, and returns a list.
        retries: How often a task that raised or timed out is tried again.
        task_timeout: The seconds after which a call of `fn` is killed.
        grace: The seconds that running tasks get after a stop signal.
        workers_per_node: The default is as many as fit.
        cpus_per_task: The size of each worker's thread pools.
        gpus_per_task: How many GPUs each worker sees.
        mem_per_task: Such as "8G". A node gets no more workers than its memory holds. This, the two before it and
            `task_timeout` may be functions of the item. Tasks are then packed by what they ask for.
        log_dir: A folder for what tasks print.
        engine: A `Slurm`, a `Hosts`, an `Executor` or a `distributed.Client`, to run on its workers.
        progress: Whether to report on standard error. The default is yes, except inside a task.
    """
    return collect(_options(locals()), items)


def collect(options: Options, items: Iterable[Any]) -> list[Any]:
    where = _where(options)
    with _requeueing(options):
        if is_collective():
            from .links import ranks

            return ranks.collect(options, items, session.current(fallback=options.folder), where)
        return feeder.collect(options, items, where)


def imap(
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    resume: Folder | None = None,
    key: Callable[[Any], Any] | None = None,
    on_change: Literal["rerun", "keep", "accept", "error"] | None = None,
    version: Any = None,
    ignore: Sequence[Folder] | None = None,
    redo: Callable[[Any], Any] | None = None,
    setup: Callable[[], Any] | None = None,
    batch_size: int | None = None,
    retries: int = 0,
    task_timeout: float | OfItem | None = None,
    grace: float | None = None,
    workers_per_node: int | None = None,
    cpus_per_task: int | OfItem | None = None,
    gpus_per_task: int | OfItem = 0,
    mem_per_task: str | int | OfItem | None = None,
    log_dir: Folder | None = None,
    engine: Any = None,
    progress: bool | None = None,
) -> Generator[Any, None, None]:
    """Like `map`, but yields the results in order, and reads only a bounded way ahead in `items`.

    In a failed item's place it yields the failure, which is an exception, and after the last item it raises
    `TasksFailed`. Closing the generator ends the run. On the ranks of a launched job it is an error.
    """
    return stream(_options(locals()), items)


def stream(options: Options, items: Iterable[Any]) -> Generator[Any, None, None]:
    if is_collective():
        raise NodewiseError(
            "nw.imap cannot be shared among the ranks of a launched job. Call nw.map on every rank, or start the "
            "script with plain `python`. To give this rank a run of its own, call `results = nw.imap(...)` in "
            "`with nw.alone():`, and go through the results after that block."
        )
    outputs = feeder.stream(options, items, _where(options))
    requeueing = _requeueing(options)

    def until_stopped() -> Generator[Any, None, None]:
        with requeueing:
            yield from outputs

    return until_stopped()


def _where(options: Options) -> feeder.Where:
    if isinstance(options.engine, Executor):
        return scheduler_for(options.engine, options)
    return choose_engine(options)


def _options(arguments: dict[str, Any]) -> Options:
    check_not_importing("nw.map")
    return Options(**{name: value for name, value in arguments.items() if name != "items"})


def _requeueing(options: Options) -> contextlib.AbstractContextManager[None]:
    """It decides at the call, because `imap`'s results may be read outside the block in which it was called."""
    # A task or a `once` body is not the job, so it is not for them to end it.
    may_requeue = options.resume and not inside_once() and not os.environ.get("NODEWISE_TASK")
    # A single process that has used its whole allocation must not be told that it leaves tasks unused.
    block = contextlib.nullcontext if is_collective() else alone

    @contextlib.contextmanager
    def guard() -> Iterator[None]:
        try:
            yield
        except Stopped:
            if not may_requeue:
                raise
        else:
            return
        with block():
            requeue()

    return guard()
