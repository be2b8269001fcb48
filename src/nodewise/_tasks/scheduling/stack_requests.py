"""Collects the stacks of a run's tasks for another thread, and puts equal ones together."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

from ..._base import stacks
from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.text import label, listed, printable
from ..._base.waiting import polling
from ..._placement.detect import detect
from ..._schedulers import current
from ..._watch import stack_requests
from ..messages import SETUP, Report, TaskId
from ..statistics import Statistics

_PATIENCE = 5.0
_NO_STACK = "(no answer: its process may be stopped)"


class StackRequests:
    """Any thread may `ask`. The scheduler's thread calls the rest."""

    def __init__(self, statistics: Statistics) -> None:
        """`statistics` are those of the scheduler's main run, which hears from every pool."""
        self._statistics = statistics
        self._lock = threading.Lock()
        self._asked = False
        self._answers: dict[str, list[tuple[str, str]]] = {}  # By the pool's name: each task, and its stack.

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Answer `nodewise stacks`, unless that is for the job's ranks or for an outer map to do."""
        with contextlib.ExitStack() as cleanup:
            stack_requests.maps.add(self.ask)
            cleanup.callback(stack_requests.maps.discard, self.ask)
            with swallow(NodewiseError, OSError):
                if _speaks_for_its_job():
                    cleanup.enter_context(stack_requests.answering(stack_requests.of_all_maps))
            yield

    def ask(self) -> str:
        with self._lock:
            hosts = {
                name: pool.host for name, pool in self._statistics.pools.copy().items() if pool.left is None
            }
            self._answers = {}
            self._asked = True
            for _ in polling(_PATIENCE, 0.02):
                if all(name in self._answers for name in hosts):
                    break
            answers = self._answers.copy()
        groups = stacks.grouped(itertools.chain.from_iterable(answers.values()))
        parts = [f"{listed(tasks)}:\n{stack or _NO_STACK}" for stack, tasks in groups]
        silent = [host for name, host in hosts.items() if name not in answers]
        if silent:
            parts.append(f"No answer from {listed(silent)}.")
        return printable("\n\n".join(parts) or "No task is running.", keep="\n")

    def is_new(self) -> bool:
        """Whether someone has asked since the last call."""
        if not self._asked:
            return False
        self._asked = False
        return True

    def note(self, report: Report) -> None:
        if report.stacks is not None:
            host = report.slots.host
            self._answers[report.name] = [
                (f"{self._name(id)} on {host}", stack) for id, stack in report.stacks
            ]

    def _name(self, id: TaskId) -> str:
        work, index = id
        if index == SETUP:
            return "setup"
        if work != 0:
            return f"item {index} of a map"
        item = self._statistics.item_of(index)  # It is None if the task has ended since.
        return f"item {index}" if item is None else f"item {index} ({label(item)})"


def _speaks_for_its_job() -> bool:
    in_a_job = current.own_job() is not None
    return in_a_job and "NODEWISE_TASK" not in os.environ and detect(os.environ).world_size == 1
