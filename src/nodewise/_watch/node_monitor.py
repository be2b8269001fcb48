"""Reads the counters and the stacks of one node's ranks, from outside their processes.

Under `nodewise run` the node's agent calls it, and under any other launcher the process in `standalone/` does. It
starts no thread and never waits, so it fits into either's loop.
"""

import os
import time
from typing import NamedTuple

import msgspec

from .._base import stacks
from .._base.debug import swallow
from . import board, effort
from .limits import idle_limit

_ANSWER_WITHIN = 0.6  # seconds. A rank whose sampler has not answered by then gets the signal.
_DUMP_WITHIN = 1.2  # seconds. A dump that does not look whole by then is reported as it is.
_PAUSE_DURING_DUMPS = 0.02
_AGENT = os.path.join("nodewise", "_launch", "agent", "")  # Frames from here outwards only start the script.


class NodeReport(msgspec.Struct, array_like=True):
    samples: list[tuple[int, list[float]]] = []  # each rank, with the values of its `Sample`
    stacks: list[tuple[int, str]] = []  # the ranks that have just answered, each with its main thread's stack


class _WatchedRank(NamedTuple):
    pid: int
    board: int
    efforts: effort.Efforts


def report_period(world_size: int) -> float:
    """The seconds between a node's reports. One process reads them all, so a large job sends fewer."""
    return 0.25 if world_size <= 128 else 1.0


class NodeMonitor:
    def __init__(self, world_size: int, limit: float | None = None) -> None:
        """`limit` is the job's `stall_limit`."""
        self._limit = idle_limit(limit)
        self._meter = effort.Meter(self._limit)
        self._period = report_period(world_size)
        self._ranks: dict[int, _WatchedRank] = {}
        self._reported_at = 0.0
        self._asked_at = 0.0
        self._asked: set[int] = set()  # the ranks whose stacks are still to come
        self._signalled: set[int] = set()  # those of them whose time to answer by themselves is up

    @property
    def pause(self) -> float:
        """The longest that the caller should wait before it calls `report` again."""
        return _PAUSE_DURING_DUMPS if self._asked else self._period / 2

    def add(self, rank: int, pid: int, its_board: int) -> None:
        """Watch a rank. The board's descriptor is this object's to close."""
        self._ranks[rank] = _WatchedRank(pid, its_board, effort.Efforts(self._limit))

    def remove(self, rank: int) -> NodeReport:
        """Forget a rank that has ended. Returns its last counters."""
        self._asked.discard(rank)
        its_board = self._ranks.pop(rank).board
        sample = board.read_counters(its_board)
        os.close(its_board)
        return NodeReport(samples=[(rank, _rounded(sample))])

    def close(self) -> None:
        for watched in self._ranks.values():
            os.close(watched.board)
        self._ranks.clear()
        self._asked.clear()

    def ask_for_stacks(self) -> None:
        """The answers come with the next reports. A rank that is starting or stopped gives none."""
        self._asked_at = time.monotonic()
        for rank, watched in self._ranks.items():
            if rank not in self._asked and board.is_adopted(watched.board):
                board.dumps(watched.board).ask()
                self._asked.add(rank)
                self._signalled.discard(rank)

    def report(self) -> NodeReport | None:
        """None until a period has passed, or a stack has come."""
        now = time.monotonic()
        if now - self._asked_at >= _ANSWER_WITHIN:
            self._signal_the_silent()
        found = self._take_stacks(is_overdue=now - self._asked_at >= _DUMP_WITHIN)
        if not found and now - self._reported_at < self._period:
            return None
        self._reported_at = now
        self._measure()
        return NodeReport(self.samples(), found)

    def samples(self) -> list[tuple[int, list[float]]]:
        return [(rank, _sample(watched)) for rank, watched in self._ranks.items()]

    def _measure(self) -> None:
        seconds = self._meter.take_turn() if self._ranks and not self._asked else 0
        if seconds:
            usages = effort.measure({rank: watched.pid for rank, watched in self._ranks.items()})
            for rank, watched in self._ranks.items():
                watched.efforts.update(usages[rank], board.read_counters(watched.board), seconds)

    def _signal_the_silent(self) -> None:
        """A stopped rank is spared, since it would take the signal later, in the middle of its Python code."""
        for rank in self._asked - self._signalled:
            self._signalled.add(rank)
            watched = self._ranks[rank]
            if board.dumps(watched.board).is_asked() and not _is_stopped(watched.pid):
                with swallow(ProcessLookupError):
                    os.kill(watched.pid, board.STACKS_SIGNAL)

    def _take_stacks(self, is_overdue: bool) -> list[tuple[int, str]]:
        found = []
        for rank in sorted(self._asked):
            dump = board.dumps(self._ranks[rank].board).read()
            if is_overdue or stacks.is_whole(dump):
                self._asked.remove(rank)
                self._ranks[rank].efforts.discount(len(dump.encode()))
                found.append((rank, stacks.of_main_thread(dump, started_by=[_AGENT])))
        return found


def _sample(watched: _WatchedRank) -> list[float]:
    sample = board.read_counters(watched.board)
    sample = sample._replace(efforts=sample.efforts + watched.efforts.count)
    if sample.is_silent:
        sample = sample._replace(is_stopped=float(_is_stopped(watched.pid)))
    return _rounded(sample)


def _rounded(values: tuple[float, ...]) -> list[float]:
    return [round(value, 3) for value in values]


def _is_stopped(pid: int) -> bool:
    import psutil

    with swallow(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
