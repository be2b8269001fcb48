"""A datatrove executor on `nw.map`: every core of the machine, of the whole allocation, or of `nw.Slurm`'s jobs."""

import contextlib
import copy
import functools
import json
import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from datatrove.executor.local import LocalPipelineExecutor
from datatrove.pipeline.readers.base import BaseDiskReader
from datatrove.utils.logging import logger
from datatrove.utils.stats import PipelineStats
from xxhash import xxh3_64_hexdigest

import nodewise as nw

from .._base.debug import swallow
from .._base.own_folders import make_own_folder
from .._base.text import printable
from .._schedulers import current
from . import _core

__all__ = ["NodewisePipelineExecutor"]

T = TypeVar("T")

_LONGEST_PAUSE = 120  # between looks at a dependency that runs elsewhere


class _WithEngine:
    """datatrove writes an executor's `__dict__` to executor.json. A slot keeps the engine's options out of it."""

    __slots__ = ("_engine",)


class NodewisePipelineExecutor(LocalPipelineExecutor, _WithEngine):  # type: ignore[misc, unused-ignore]
    """Runs `pipeline` as `tasks` tasks. `workers` caps how many run at once, over all nodes; -1 is one per core.

    `logging_dir` must be storage that all nodes share. It holds datatrove's usual files, so a run that another
    executor began can be finished by this one, and the other way round. `depends` may be any executor.
    `engine` is as for `nw.map`.
    """

    def __init__(
        self,
        pipeline: list[Any],
        tasks: int = 1,
        workers: int = -1,
        logging_dir: Any = None,
        depends: Any = None,
        skip_completed: bool = True,
        randomize_start_duration: int = 0,
        engine: Any = None,
    ) -> None:
        if not isinstance(tasks, int) or tasks < 0:
            raise _core.BadValue(f"tasks={tasks!r} is not a count. Give a whole number.")
        if not isinstance(workers, int) or (workers < 1 and workers != -1):
            raise _core.BadValue(
                f"workers={workers!r} is not a count. Give a whole number, or -1 for every core."
            )
        if workers != -1 and engine is not None and not isinstance(engine, nw.Slurm):
            raise _core.BadValue(
                f"workers={workers} cannot cap this engine. Leave it out, and size the engine itself."
            )
        super().__init__(
            pipeline, tasks, workers, logging_dir, depends, skip_completed,
            randomize_start_duration=randomize_start_duration,
        )  # fmt: skip
        self.workers = workers
        self._engine = engine

    def run(self) -> Any:
        """Run the unfinished tasks and return the merged statistics of all, or `None` if none was unfinished.

        Under a launcher, every rank must call it. A task that fails costs only itself: the rest finish, and then
        `nw.TasksFailed` is raised. On a stop signal, as at the time limit, it calls `nw.requeue()`.
        """
        self._finish_dependency()
        # The default folder has a random name, so every rank takes rank 0's.
        self.logging_dir, unfinished = _once(self._plan)
        fresh = {}
        if unfinished:
            fresh = dict(zip(unfinished, self._spread(unfinished), strict=True))
        stats = _once(lambda: self._merge(fresh))
        self._launched = True
        return stats if unfinished else None

    def _finish_dependency(self) -> None:
        earlier = self.depends
        if not earlier:
            return
        if isinstance(earlier, NodewisePipelineExecutor):
            if not earlier._launched:
                earlier.run()
            return

        def finish() -> None:
            if not getattr(earlier, "_launched", False) and not getattr(earlier, "job_id", None):
                earlier.run()
            pause = 1
            while left := earlier.get_incomplete_ranks(skip_completed=True):
                logger.info(f"Waiting for {len(left)} tasks of the dependency in {earlier.logging_dir.path}.")
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                earlier.logging_dir.invalidate_cache()

        _once(finish)

    def _plan(self) -> tuple[Any, list[int]]:
        if self.logging_dir.is_local():
            make_own_folder(Path(self.logging_dir.path))
        unfinished = self.get_incomplete_ranks()
        self._check_shares(set(range(self.tasks)).difference(unfinished))
        if unfinished:
            self.save_executor_as_json()
        logger.info(f"{len(unfinished)} of {self.tasks} tasks are left to run.")
        return self.logging_dir, unfinished

    def _check_shares(self, finished: set[int]) -> None:
        """datatrove knows a task by its number alone. So a number that is skipped must stand for the same files."""
        self.shares = self._list_shares()  # it goes into executor.json
        if not finished or not self.logging_dir.isfile("executor.json"):
            return
        try:
            with self.logging_dir.open("executor.json", "rt") as file:
                earlier = json.load(file)
        except ValueError:  # a run was killed while it wrote this
            return
        tasks = earlier.get("world_size", self.tasks)
        shares = earlier.get("shares")
        if tasks != self.tasks:
            change = f"had tasks={tasks}, not {self.tasks}"
        elif shares and self.shares and any(shares[task] != self.shares[task] for task in finished):
            change = "had other input files"
        else:
            return
        raise _core.BadValue(
            printable(f"The run in {self.logging_dir.path} {change}. ")
            + "Going on would skip some documents and repeat others. Undo that change, or start again with a "
            "new logging_dir and an empty output folder. Nothing was run."
        )

    def _list_shares(self) -> list[str] | None:
        """A digest of the names of each task's files. None if there are none, as after they were tidied away."""
        lists = []
        for step in self.pipeline:
            if isinstance(step, BaseDiskReader) and not step.paths_file:
                with swallow(FileNotFoundError):
                    lists.append(
                        step.data_folder.list_files(recursive=step.recursive, glob_pattern=step.glob_pattern)
                    )
        if not any(lists):
            return None
        shares = ([names[task :: self.tasks] for names in lists] for task in range(self.tasks))
        return [xxh3_64_hexdigest(json.dumps(share).encode()) for share in shares]

    def _spread(self, unfinished: list[int]) -> list[Any]:
        run = uuid.uuid4().hex
        portable = copy.copy(self)
        portable.depends = portable._engine = portable.shares = None

        def task(number: int) -> Any:
            # Steps count as they go, so each task needs its own. datatrove echoes only local rank 0's log.
            return copy.deepcopy(portable)._run_for_rank(number, local_rank=int(number != unfinished[0]))

        # The journal is for `nodewise status`. Only datatrove's own marks say what is done, so no key recurs.
        spread = functools.partial(
            nw.map,
            task,
            unfinished,
            resume=self.logging_dir.path if self.logging_dir.is_local() else None,
            key=lambda number: (run, number),
            version="datatrove",
        )

        def on_one_node() -> list[Any]:
            with nw.alone():
                return spread(workers_per_node=self.workers)

        try:
            if self.workers == -1:
                return spread(engine=self._engine)
            if self._engine is not None:
                engine, per_node = _capped(self._engine, self.workers)
                return spread(engine=engine, workers_per_node=per_node)
            per_node = self.workers // _node_count()
            return spread(workers_per_node=per_node) if per_node else _once(on_one_node)
        except _core.Stopped:  # a map requeues by itself only with a journal, and outside `once`
            if os.environ.get("NODEWISE_TASK"):
                raise
        self.logging_dir.invalidate_cache()
        with nw.alone() if _core.locate().world_size == 1 else contextlib.nullcontext():
            nw.requeue(progress=self.tasks - len(self.get_incomplete_ranks(skip_completed=True)))

    def _merge(self, fresh: dict[int, Any]) -> Any:
        self.logging_dir.invalidate_cache()
        if not fresh and self.logging_dir.isfile("stats.json"):
            return None
        parts = [fresh[task] if task in fresh else self._saved_stats(task) for task in range(self.tasks)]
        # In datatrove, adding empty statistics empties the sum.
        stats = sum((part for part in parts if part.stats), PipelineStats())
        with self.logging_dir.open("stats.json", "wt") as file:
            stats.save_to_disk(file)
        logger.success(stats.get_repr(f"All {self.tasks} tasks"))
        return stats

    def _saved_stats(self, task: int) -> Any:
        try:
            with self.logging_dir.open(f"stats/{task:05d}.json", "rt") as file:
                return PipelineStats.from_json(json.load(file))
        except (FileNotFoundError, ValueError) as error:
            logger.warning(f"Task {task} is complete, but stats.json leaves it out: {error}")
            return PipelineStats()


def _capped(engine: nw.Slurm, workers: int) -> tuple[nw.Slurm, int]:
    """Jobs, and workers on each of their nodes, that come to at most `workers`."""
    nodes = 1
    for word in engine.words:
        found = re.fullmatch(r"--nodes=(?:\d+-)?(\d+)", word)  # Of a range, the upper end counts.
        if found:
            nodes = max(nodes, int(found[1]))
    if nodes > workers:
        raise _core.BadValue(
            f"workers={workers} leaves some of a job's {nodes} nodes idle. Ask for fewer nodes."
        )
    engine = copy.copy(engine)
    engine.jobs = min(engine.jobs, workers // nodes)
    return engine, workers // (engine.jobs * nodes)


def _once(action: Callable[[], T]) -> T:
    # A lone script in an allocation would be warned that it leaves the other nodes unused, which it does not.
    return action() if _core.locate().world_size == 1 else nw.once(action)()


def _node_count() -> int:
    if _core.is_alone():
        return 1
    job = current.allocation()
    return len(job.hosts) if job else _core.position("num_nodes")
