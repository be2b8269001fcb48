"""A datatrove executor on `nw.map`: every core of the machine, of the whole allocation, or of `nw.Slurm`'s jobs."""

import contextlib
import copy
import functools
import glob
import json
import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from datatrove.executor.local import LocalPipelineExecutor
from datatrove.pipeline.filters.sampler_filter import SamplerFilter
from datatrove.pipeline.readers.base import BaseDiskReader
from datatrove.utils.logging import logger
from datatrove.utils.stats import PipelineStats
from xxhash import xxh3_64_hexdigest

import nodewise as nw

from .._base.debug import swallow
from .._base.own_folders import make_own_folder
from .._base.text import listed, printable
from .._schedulers import current
from .._tasks.api import collect
from .._tasks.fingerprint.reach import track
from .._tasks.journal.staleness import Fingerprint, differences
from .._tasks.journal.tracking import Tracker
from .._tasks.options import Options
from . import _core, _datatrove_task
from ._datatrove_task import Listings

__all__ = ["NodewisePipelineExecutor"]

T = TypeVar("T")

_LONGEST_PAUSE = 120  # between looks at a dependency that runs elsewhere
_OPTIONS = (
    "resume", "on_change", "version", "ignore", "redo", "retries", "task_timeout", "grace",
    "workers_per_node", "cpus_per_task", "gpus_per_task", "mem_per_task", "log_dir", "progress",
)  # fmt: skip


class _Plan(NamedTuple):
    run: str  # It tells this run's results from recorded ones.
    logging_dir: Any
    unfinished: list[int]  # These tasks have no mark of datatrove's.
    listings: Listings


class _WithEngine:
    """datatrove writes an executor's `__dict__` to executor.json. Slots keep the map's options out of it."""

    __slots__ = ("_engine", "_options")


class NodewisePipelineExecutor(LocalPipelineExecutor, _WithEngine):  # type: ignore[misc, unused-ignore]
    """Runs `pipeline` as `tasks` tasks. `workers` caps how many run at once, over all nodes; -1 is one per core.

    `logging_dir` must be storage that all nodes share. It holds datatrove's usual files, so a run that another
    executor began can be finished by this one, and the other way round. `depends` may be any executor.
    `engine` and `options` are as for `nw.map`, and so are the rules for stale results. Its items are the tasks'
    numbers, and `resume` is `logging_dir` unless that is a URL.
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
        **options: Any,
    ) -> None:
        _check_options(options, workers)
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
        self._options = options

    def run(self) -> Any:
        """Run the unfinished and stale tasks, and return the merged statistics of all, or `None` if none ran.

        Under a launcher, every rank must call it. A task that fails costs only itself: the rest finish, and then
        `nw.TasksFailed` is raised. On a stop signal, as at the time limit, it calls `nw.requeue()`.
        """
        self._finish_dependency()
        # The default folder has a random name, so every rank takes rank 0's.
        plan = _once(self._plan)
        self.logging_dir = plan.logging_dir
        numbers = list(range(self.tasks)) if self._resume else plan.unfinished
        results = zip(numbers, self._spread(numbers, plan), strict=True)
        fresh = {number: stats for number, (run, stats) in results if run == plan.run}
        stats = _once(lambda: self._merge(fresh))
        self._launched = True
        return stats if fresh else None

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

    @property
    def _resume(self) -> Any:
        return self._options.get("resume") or (self.logging_dir.path if self.logging_dir.is_local() else None)

    def _plan(self) -> _Plan:
        if self.logging_dir.is_local():
            make_own_folder(Path(self.logging_dir.path))
        unfinished = self.get_incomplete_ranks()
        listings = self._list_inputs()
        # These two go into executor.json.
        self.shares = self._digests_of_shares(listings)
        self.fingerprint = None if self._resume else self._tracker().fingerprint
        self._check_unchanged(set(range(self.tasks)).difference(unfinished))
        if unfinished:
            self.save_executor_as_json()
            logger.info(f"{len(unfinished)} of {self.tasks} tasks have not finished.")
        return _Plan(uuid.uuid4().hex, self.logging_dir, unfinished, listings)

    def _check_unchanged(self, finished: set[int]) -> None:
        """datatrove knows a task by its number alone. So a number that is skipped must stand for the same work."""
        if not finished or not self.logging_dir.isfile("executor.json"):
            return
        try:
            with self.logging_dir.open("executor.json", "rt") as file:
                earlier = json.load(file)
        except ValueError:  # a run was killed while it wrote this
            return
        tasks = earlier.get("world_size", self.tasks)
        shares = earlier.get("shares")
        edits = []
        keeps = self._options.get("on_change") in ("keep", "accept")
        if self.fingerprint and earlier.get("fingerprint") and not keeps:
            edits = differences(Fingerprint(*earlier["fingerprint"]), self.fingerprint)
        if tasks != self.tasks:
            change = f"had tasks={tasks}, not {self.tasks}"
        elif shares and self.shares and any(shares[task] != self.shares[task] for task in finished):
            change = "had other input files"
        elif edits:
            change = f"has no journal, and {listed(edits)} changed since"
        else:
            return
        raise _core.BadValue(
            printable(f"The run in {self.logging_dir.path} {change}. ")
            + "Going on would mix two runs. Undo that change, or start again with a new logging_dir and an empty "
            "output folder. Nothing was run."
        )

    def _list_inputs(self) -> Listings:
        """A reader is left out if it has no files, as after they were tidied away."""
        listings = {}
        for place, step in enumerate(self.pipeline):
            if isinstance(step, BaseDiskReader) and not step.paths_file:
                with swallow(FileNotFoundError):
                    names = step.data_folder.list_files(
                        recursive=step.recursive, glob_pattern=step.glob_pattern
                    )
                    if names:
                        listings[place] = names
        return listings

    def _digests_of_shares(self, listings: Listings) -> list[str] | None:
        """Of the names of each task's files."""
        if not listings:
            return None
        shares = ([names[task :: self.tasks] for names in listings.values()] for task in range(self.tasks))
        return [xxh3_64_hexdigest(json.dumps(share).encode()) for share in shares]

    def _tracker(self) -> Tracker:
        """Results depend on the steps, and not on how or where they run."""
        steps = {
            f"step {number} ({getattr(step, '__name__', type(step).__name__)})": _without_chance(step)
            for number, step in enumerate(self.pipeline, 1)
        }
        return track(functools.partial(dict, **steps), None, self._options.get("version"), resumes=True)

    def _spread(self, numbers: list[int], plan: _Plan) -> list[tuple[str, Any]]:
        """For each task, the run that made it, and its statistics."""
        portable: Any = copy.copy(self)
        for name in ("depends", "_engine", "_options", "shares", "fingerprint"):  # No task needs these.
            setattr(portable, name, None)
        unfinished = set(plan.unfinished)
        echoed = min(unfinished, default=0)  # datatrove shows the log of only one task.
        redo = self._options.get("redo")
        forced = unfinished.union(filter(redo, numbers)) if redo else unfinished

        # Journals have this function's name, so it must stay as it is.
        def task(number: int) -> tuple[str, Any]:
            if number not in forced and _datatrove_task.adopt(portable, number):
                return "", None
            return plan.run, _datatrove_task.run(portable, plan.listings, number, number == echoed)

        vars(task)["named_inputs"] = functools.partial(_datatrove_task.input_paths, portable, plan.listings)
        tracker = self._tracker()
        tracker.fn = task
        ignore = self._options.get("ignore") or []
        ignore = [ignore] if isinstance(ignore, str | os.PathLike) else list(ignore)
        ignore += [
            f"{glob.escape(self.logging_dir.path)}/{name}" for name in ("logs", "stats", "completions")
        ]
        own = {"resume": self._resume, "redo": forced.__contains__, "ignore": ignore, "tracker": tracker}

        def spread(**where: Any) -> list[Any]:
            return collect(Options(task, **(self._options | own | where)), numbers)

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
        self.save_executor_as_json()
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


def _check_options(options: dict[str, Any], workers: int) -> None:
    for name in options:
        if name not in _OPTIONS:
            raise _core.BadValue(
                printable(
                    f"NodewisePipelineExecutor has no option {name}. Of a map's it takes {', '.join(_OPTIONS)}."
                )
            )
    if workers != -1 and options.get("workers_per_node"):
        raise _core.BadValue("Both workers= and workers_per_node= are given. Leave one out.")
    Options(len, **options)


def _without_chance(step: Any) -> Any:
    """A sampler that was given no seed has a new one in every run, and that is no change."""
    if not isinstance(step, SamplerFilter):
        return step
    with swallow(AttributeError):
        if step.uniform.__self__.bit_generator.seed_seq.entropy >> 64:
            step = copy.copy(step)
            step.uniform = None
    return step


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
