"""Collects the stacks of a run's tasks for another thread, and puts equal ones together."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterator

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.text import label, listed, printable
from ..._base.waiting import polling
from ..._placement.detect import detect
from ..._watch import notes
from ..messages import SETUP, WORK_SHIFT
from ..statistics import PoolStatistics, Statistics

_PATIENCE = 5.0

_runs: set["StackRequests"] = set()  # a process may have several, and each answer covers all


class StackRequests:
    """Any thread may `ask`. The driver's thread calls the rest."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._lock = threading.Lock()
        self._asked = False
        self._answers: dict[int, list[tuple[str, str]]] = {}  # for each pool: who, and the stack

    @contextlib.contextmanager
    def answering(self, wanted: bool) -> Iterator[None]:
        """Answer `nodewise stacks`, unless that is for the job's ranks or for an outer map to do."""
        with contextlib.ExitStack() as stack:
            if wanted and "SLURM_JOB_ID" in os.environ and "NODEWISE_TASK" not in os.environ:
                with swallow(NodewiseError, OSError):
                    if detect(os.environ).world_size == 1:
                        _runs.add(self)
                        stack.callback(_runs.discard, self)
                        stack.enter_context(
                            notes.answering(lambda: "\n\n".join(run.ask() for run in _runs.copy()))
                        )
            yield

    def ask(self) -> str:
        with self._lock:
            pools = [pool for pool in list(self._statistics.pools.values()) if pool.left is None]
            self._answers, self._asked = {}, True
            for _ in polling(_PATIENCE, 0.02):
                if not (silent := [pool.slots.host for pool in pools if pool.number not in self._answers]):
                    break
            groups = defaultdict(list)
            for answer in list(self._answers.values()):
                for who, stack in answer:
                    groups[stack or "(no answer: its process may be stopped)"].append(who)
        # The smallest group comes first, since it is the likeliest to be stuck.
        parts = [
            f"{listed(names)}:\n{stack}" for stack, names in sorted(groups.items(), key=lambda g: len(g[1]))
        ]
        parts += [f"No answer from {listed(silent)}."] if silent else []
        return printable("\n\n".join(parts) or "No task is running.", keep="\n")

    def is_new(self) -> bool:
        if asked := self._asked:
            self._asked = False
        return asked

    def answer(self, pool: PoolStatistics, stacks: tuple[tuple[int, str], ...]) -> None:
        self._answers[pool.number] = [
            (f"{self._name(id)} on {pool.slots.host}", stack) for id, stack in stacks
        ]

    def _name(self, id: int) -> str:
        if id & SETUP == SETUP:
            return "setup"
        if id >> WORK_SHIFT:
            return f"item {id & SETUP} of a map"
        return f"item {id} ({label(self._statistics.item_of(id))})"
