"""Takes the reports of all nodes: feeds the watcher, gathers the ranks' stacks, and reports a stall with them.

Under `nodewise run` the launcher calls it, and under any other launcher the monitor on rank 0's node does. It starts
no thread and never waits. Its caller only carries messages, and ends the ranks when `look` says so.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from .._base import stacks
from .._base.debug import debug
from .._base.text import name_ranks
from .node_monitor import NodeReport
from .progress import Sample
from .watcher import Stall, Watcher

_STACKS_WITHIN = 2.0  # seconds. That leaves a node's monitor time to give up on a rank, and to say so.
_NO_ANSWER = "  (no answer: it is starting, stopped, or stuck in the kernel)"

Stacks = Mapping[int, str]  # by rank; empty for one that gave no answer


@dataclass
class _Collection:
    """The stacks that have been asked for, and who waits for them."""

    missing: set[int]
    stacks: dict[int, str]
    deadline: float
    takers: list[Callable[[Stacks], object]] = field(default_factory=list)


class JobMonitor:
    def __init__(self, watcher: Watcher, ask_for_stacks: Callable[[], object]) -> None:
        """`ask_for_stacks` must have that method called on the `NodeMonitor` of every node."""
        self._watcher = watcher
        self._ask_for_stacks = ask_for_stacks
        self._hosts: Sequence[str] = ()
        self._running: set[int] = set()
        self._collection: _Collection | None = None
        self._fatal: Stall | None = None  # It has been reported, and `look` has yet to return it.

    @property
    def is_collecting(self) -> bool:
        """Whether stacks are on their way, so that it is too early to kill the ranks."""
        return self._collection is not None

    def begin(self, hosts: Sequence[str], since: float | None = None) -> None:
        """The ranks are starting on these hosts, or have been running there `since` then."""
        self._hosts = hosts
        self._running = set(range(len(hosts)))
        self._watcher.begin(hosts, since)

    def hear(self, report: NodeReport) -> None:
        for rank, values in report.samples:
            if rank in self._running:
                self._watcher.samples[rank] = Sample(*values)
        for rank, stack in report.stacks:
            if self._collection and rank in self._collection.missing:
                self._collection.missing.remove(rank)
                self._collection.stacks[rank] = stack

    def retire(self, rank: int) -> None:
        """The rank's process has ended."""
        self._running.discard(rank)
        self._watcher.retire(rank)
        if self._collection:
            self._collection.missing.discard(rank)

    def look(self, cut_for: Callable[[], float]) -> Stall | None:
        """Call this often. Returns a stall, once it has been reported, if the ranks must be ended for it.

        `cut_for()` is how long a node has been out of touch. While one is, nothing can be judged.
        """
        self.deliver_stacks()
        fatal, self._fatal = self._fatal, None
        if fatal is None and not self.is_collecting:
            stall = self._watcher.look(cut_for)
            if stall:
                self._collect(lambda found: self._judge(stall, found))
        return fatal

    def explain_timeout(self, waiter: int | None, least: float) -> Stall | None:
        """If a rank's wait has timed out after `least` seconds or more, report whom it waited for."""
        stall = self._watcher.waited_for(waiter, least)
        if stall is None:
            return None
        self._collect(lambda found: self._report(stall, found))
        return stall._replace(message=self._watcher.line(stall))

    def want_stacks(self, then: Callable[[str], object]) -> None:
        """Have `deliver_stacks` call `then` with where the ranks are, as text."""
        self._collect(lambda found: then(self._show(found)))

    def deliver_stacks(self, *, at_once: bool = False) -> None:
        """Call this often. It acts when all ranks have answered, or when their time is up."""
        collection = self._collection
        if collection is None:
            return
        if at_once or not collection.missing or time.monotonic() >= collection.deadline:
            self._collection = None
            for take in collection.takers:
                take(collection.stacks)

    def _collect(self, take: Callable[[Stacks], object]) -> None:
        if self._collection is None:
            no_answers = dict.fromkeys(self._running, "")
            self._collection = _Collection(set(self._running), no_answers, time.monotonic() + _STACKS_WITHIN)
            self._ask_for_stacks()
        self._collection.takers.append(take)

    def _judge(self, stall: Stall, found: Stacks) -> None:
        stall = self._report(stall, found)
        if stall.is_fatal:
            self._fatal = stall

    def _report(self, stall: Stall, found: Stacks) -> Stall:
        """Where the counters did not tell the ranks apart, their stacks may."""
        if len(stall.ranks) == len(found) > 1 and not stall.is_tie:
            # Hosts that run ahead stop at any line that needs the device, so their stacks say nothing about it.
            samples = self._watcher.samples.values()
            is_on_devices = all(one.runs_ahead and (one.in_torch or one.is_device_late) for one in samples)
            ranks = stall.ranks if is_on_devices else _odd_ones(found)
            stall = stall._replace(ranks=ranks, is_tie=len(ranks) == len(found))
        who = name_ranks(stall.ranks, self._hosts)
        debug(f"stall of {who}: fatal={stall.is_fatal}, requeue={stall.wants_requeue}")
        return self._watcher.announce(stall, self._show(found))

    def _show(self, found: Stacks) -> str:
        lines = ["where the ranks are, most recent call last, and the odd ones out at the end:"]
        for stack, ranks in stacks.grouped(sorted(found.items())):
            lines.append(f"{name_ranks(ranks, self._hosts)}:\n{stack or _NO_ANSWER}")
        return "\n".join(lines)


def _odd_ones(found: Stacks) -> list[int]:
    """The ranks of the smallest group, or all of them if no group is the smallest."""
    groups = [ranks for _, ranks in stacks.grouped(sorted(found.items()))]
    if len(groups) > 1 and len(groups[-1]) < len(groups[-2]):
        return groups[-1]
    return sorted(found)
