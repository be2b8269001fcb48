"""A joblib backend, which spreads scikit-learn's searches over an allocation. Importing this registers it.

with joblib.parallel_config(backend="nodewise"):  # or with engine=nw.Slurm(...), and nw.Executor's options
    GridSearchCV(model, grid).fit(X, y)
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, register_parallel_backend

from .._base.errors import BadValue, NodewiseError
from .._tasks.executor.api import Executor, cpus_of, end_now
from .._tasks.executor.size import is_this_machine

__all__: list[str] = []

# joblib 1.5 is the first whose backends have `submit`. An older one would fail only in the midst of a search.
if not hasattr(ParallelBackendBase, "submit"):
    raise NodewiseError(
        f"The nodewise backend needs joblib 1.5 or later, and this is joblib {joblib.__version__}. "
        'Upgrade it: pip install "joblib>=1.5"'
    )


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """One for each `parallel_config` block. Its workers serve all the block's calls, and end when it is dropped."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, engine: Any = None, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        if "setup" in options:
            raise BadValue("joblib's tasks take no state, so setup= cannot be used here.")
        if isinstance(engine, Executor) and options:
            raise BadValue(f"With an executor as engine=, give {', '.join(options)} to that nw.Executor.")
        self._engine = engine
        self._options = options
        self._executor: Executor | None = None
        self._workers: int | None = None
        self._futures: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs and n_jobs > 0:
            return n_jobs
        cpus = cpus_of(self._engine, self._options.get("workers_per_node"))
        # With 1, joblib would run the tasks in the caller, which may be on a login node.
        return max(2, cpus + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        # On one machine `n_jobs` is the number of workers, as with joblib's own backend.
        workers = n_jobs if n_jobs > 1 and is_this_machine(self._engine) else None
        if workers != self._workers:
            self._executor = None
            self._workers = workers
        return self.effective_n_jobs(n_jobs)

    def submit(self, func: Any, callback: Callable[[Future[Any]], object]) -> Future[Any]:
        if not self._executor and isinstance(self._engine, Executor):
            self._executor = self._engine
        elif not self._executor:
            self._executor = Executor(self._engine, **{"workers_per_node": self._workers, **self._options})
        # The calls of a batch would share their objects and their draws, so each is a task of its own.
        parts = [self._executor.submit(call) for call in _single_calls(func)]
        for part in parts:
            self._futures.add(part)
            part.add_done_callback(self._futures.discard)
        whole = _joined(parts)
        whole.add_done_callback(callback)
        return whole

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in self._futures.copy():
            future.cancel()
        if self._executor and self._executor is not self._engine:
            end_now(self._executor)
        self._executor = None

    def terminate(self) -> None:
        self.parallel = None  # it refers to us, and that circle would keep the workers alive
        self.reset_batch_stats()


def _single_calls(batch: Any) -> Iterator[Any]:
    for call in batch.items:
        single = copy.copy(batch)
        single.items = [call]
        yield single


def _joined(parts: list[Future[Any]]) -> Future[Any]:
    """A future of all their lists in one, or of the first error."""
    whole: Future[Any] = Future()
    finished = itertools.count(1)

    def note(_: Future[Any]) -> None:
        if next(finished) == len(parts):
            try:
                whole.set_result([result for part in parts for result in part.result()])
            except BaseException as error:
                whole.set_exception(error)

    for part in parts:
        part.add_done_callback(note)
    return whole


register_parallel_backend("nodewise", _Backend)
