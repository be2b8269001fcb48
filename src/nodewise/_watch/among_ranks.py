"""Watching without `nodewise run`: a thread in each rank sends its counters to rank 0, which judges them.

A rank that is stopped or holds the GIL sends nothing, and is known by that. If it is rank 0, rank 1 speaks up.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from .._base import exit_hooks, sockets
from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.text import error_line, warn
from .._base.variables import seconds, text
from .._base.waiting import AwakeClock
from .._jobs import record
from .._placement.placement import Placement
from .._recovery import notes
from .._recovery.decision import Cause
from .._recovery.requeue import request
from . import progress, sampler, stack_requests, stacks
from .progress import Sample

if TYPE_CHECKING:
    from .watcher import Stall, Watcher

_TICK = 0.25
_STACKS_WAIT = 1.0


@dataclass
class _Started:
    is_started: bool = False


_started = exit_hooks.per_process(_Started())


def stall_limit(given: float | None = None) -> float:
    if given is None and text(os.environ, "NODEWISE_STALL_AFTER"):
        return seconds("NODEWISE_STALL_AFTER", math.inf)
    return given or math.inf


def start(placement: Placement, hosts: Sequence[str], tree: Any) -> None:
    """Watch this rank from now on. `tree` is its control tree, or None in a job of one."""
    if _started.is_started or text(os.environ, "NODEWISE_RUN_ID", "NODEWISE_TASK"):
        return
    limit = stall_limit()
    _started.is_started = True
    is_child = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process()
    if not tree and (is_child or (limit == math.inf and not text(os.environ, "SLURM_JOB_ID"))):
        return
    sampler.start()
    _Rank(placement, hosts, tree, limit)


class _Rank:
    def __init__(self, placement: Placement, hosts: Sequence[str], tree: Any, limit: float) -> None:
        self._placement, self._hosts, self._tree, self._limit = placement, hosts, tree, limit
        self._rank, self._began = placement.rank, time.time()
        self._inbox: SimpleQueue[Any] = tree.notes if tree else SimpleQueue()
        self._period = max(0.5, len(hosts) / 128)  # rank 0 reads at most 128 samples a second
        self._tick = max(_TICK, len(hosts) / 512)  # and judges all of them this often
        self._clock = AwakeClock(self._tick)
        self._heard: dict[int, tuple[float, Sample]] = {}
        self._stacks: dict[int, str] = {}
        self._news: list[tuple[str, int]] = []
        self._outcome = "finished"
        self._watcher: Watcher | None = None
        self._closing, self._lock = contextlib.ExitStack(), threading.RLock()
        if self._rank == 0:
            progress.listen(lambda what, step: self._news.append((what, step)))
        exit_hooks.on_failure(self._fail)
        exit_hooks.at_exit(self._say_goodbye)
        exit_hooks.at_exit(lambda: self._close(None), last=True)
        threading.Thread(target=self._run, name="nodewise-watch", daemon=True).start()

    def _run(self) -> None:
        sent_at = -math.inf
        while not (self._tree and self._tree.failure):
            if not threading.main_thread().is_alive() or (self._tree and self._tree.finished):
                progress.finish()
            if (now := self._clock()) - sent_at >= self._period:
                sent_at = now
                self._send_sample()
                self._heed_warning()
            self._receive(self._tick)
            if self._rank == 0 or (self._rank == 1 and self._silence(0)):
                with self._lock:
                    stall = self._look()
                if stall:
                    self._act(stall)

    def _send_sample(self) -> None:
        self._send("sample", self._rank, tuple(progress.up_to_date(progress.own())))

    def _say_goodbye(self) -> None:
        """Tell rank 0 that this rank has finished, so that its silence is not taken for a hang."""
        progress.finish()
        self._send_sample()

    def _send(self, *note: Any) -> None:
        if self._tree:
            self._tree.post(self._tree.note_up if self._rank else self._tree.note_down, note)
        else:
            self._inbox.put(note)

    def _receive(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with swallow(Empty):
            while (left := deadline - time.monotonic()) > 0:
                match self._inbox.get(timeout=left):
                    case "sample", rank, values:
                        self._heard[rank] = self._clock(), Sample(*values)
                    case "stack", rank, stack:
                        self._stacks[rank] = stack
                    case ("stacks",) if self._rank:
                        self._send("stack", self._rank, _own_stack())
                    case "end", status if self._rank:
                        _fall_silent()
                        exit_hooks.exit_now(status)

    def _silence(self, rank: int) -> float:
        """For how long a rank has sent nothing, if that is longer than usual."""
        silence = self._clock() - self._heard.get(rank, (0,))[0]
        return silence if silence > 2 * self._period + 1 else 0

    def _look(self) -> "Stall | None":
        # A job of one may be a script that only starts others. It is recorded once it trains.
        if self._outcome == "closed" or not (
            self._watcher or self._tree or self._news or progress.has_stepped()
        ):
            return None
        watcher = self._up_to_date()
        hosts = {self._hosts[rank]: 0.0 for rank in watcher.samples if not watcher.samples[rank].is_silent}
        for rank, sample in watcher.samples.items():
            if sample.is_silent and not sample.has_finished:
                hosts.setdefault(self._hosts[rank], self._silence(rank))
        # A node whose ranks are all silent may be cut off, until the control tree would have said so.
        cuts = [silence for silence in hosts.values() if silence < sockets.lost_after() + sockets.RECOVERY]
        return watcher.look(lambda: max(cuts))

    def _up_to_date(self) -> "Watcher":
        from .watcher import Watcher

        if not self._watcher:
            folder = record.own_folder() if self._rank == 0 else None
            self._closing.callback((writer := record.Writer(folder)).close)
            restart = (self._placement.restart_count or 0) - record.requeues()
            self._watcher = Watcher(self._limit, writer, max(0, restart), warn, self._tick)
            self._watcher.begin(self._hosts, self._began)
            if folder:
                self._closing.enter_context(stack_requests.answering(self._answer))
        own = progress.up_to_date(progress.own())
        for rank in range(1 if self._rank else len(self._hosts)):
            sample = self._heard.get(rank, (0, Sample()))[1]
            if self._silence(rank):  # it may have entered the `once` or the save that this rank is in
                sample = sample._replace(is_silent=True, pauses=sample.pauses or own.pauses)
            self._watcher.samples[rank] = sample
        self._watcher.samples[self._rank] = own._replace(is_silent=False)
        while self._news:
            what, step = self._news.pop(0)
            self._outcome = what if what == "unfinished" else self._outcome
            self._watcher.note(what, step)
        return self._watcher

    def _heed_warning(self) -> None:
        if self._watcher and self._watcher.clock.has_stepped:
            is_warned = any(sample.is_warned for sample in self._watcher.samples.values())
            if is_warned or (text(os.environ, "NODEWISE_RUN_BATCH") and notes.find(notes.WARNED) is not None):
                self._watcher.warn_of_the_end()

    def _ask_for_stacks(self) -> None:
        self._stacks = {
            **dict.fromkeys(range(1 if self._rank else len(self._hosts)), ""),
            self._rank: _own_stack(),
        }
        if self._rank == 0:
            self._send("stacks")

    def _answer(self) -> str:
        self._ask_for_stacks()
        time.sleep(_STACKS_WAIT)
        return stacks.show(dict(self._stacks), self._hosts)

    def _act(self, stall: "Stall") -> None:
        from .._schedulers.slurm import controller, requeueing

        assert self._watcher
        self._ask_for_stacks()
        self._receive(_STACKS_WAIT + self._tick)
        stall = self._watcher.report(stall, self._stacks)
        if not stall.is_fatal:
            return
        has_silent = any(sample.is_silent for sample in self._watcher.samples.values())
        status, job = exit_hooks.UNFINISHED if stall.wants_requeue else 1, controller.own_job(os.environ)
        with self._lock:  # so that the main thread cannot end this process first
            self._close(("stall", stall.message, stall.ranks[0]))
            if stall.wants_requeue:
                request(Cause.HUNG_AT_WARNING)
            if self._rank == 0:
                self._send("end", status)
            _fall_silent()
            with swallow(NodewiseError):
                # srun would go on waiting for a rank that is stopped.
                if job and has_silent and self._placement.launcher == "slurm":
                    requeueing.kill_step(f"{job}.{os.environ['SLURM_STEP_ID']}")
            exit_hooks.exit_now(status)

    def _fail(self, error: BaseException) -> None:
        failure = self._tree and self._tree.failure
        culprit = failure.rank if failure and failure.rank is not None else self._rank
        if not (failure and failure.is_node_lost):
            self._close(("error", failure.message if failure else error_line(error), culprit))
            return
        self._close(("lost", failure.message, culprit))
        survivors = [host for host in dict.fromkeys(self._hosts) if host != failure.host]
        here, is_elastic = self._hosts[self._rank], os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        if here in survivors and self._hosts.index(here) == self._rank and not is_elastic:
            request(Cause.NODE_LOST, lost=[failure.host], turn=survivors.index(here))

    def _close(self, cause: tuple[str, str, int] | None) -> None:
        """Finish the record. Only the first call counts."""
        progress.finish()
        with self._lock, self._closing:
            if self._outcome != "closed" and self._rank == 0 and (self._watcher or self._news):
                watcher = self._up_to_date()
                watcher.end(
                    "failed" if cause else self._outcome,
                    cause and record.event(*cause, self._hosts[cause[2]]),
                )
            self._outcome = "closed"


def _fall_silent() -> None:
    """Close standard error before all ranks exit. Each would blame the first to go, and bury the real cause."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    time.sleep(0.5)


def _own_stack() -> str:
    return stacks.from_frame(sys._current_frames().get(threading.main_thread().ident or 0))
