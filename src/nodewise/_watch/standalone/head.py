"""Hears the monitors of all nodes, keeps the job's record, and has the ranks ended when they hang."""

import contextlib
import enum
import functools
import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from ..._base import sockets
from ..._base.connection import Connection, Server
from ..._base.debug import debug, swallow
from ..._base.errors import NodewiseError
from ..._base.exit_hooks import UNFINISHED
from ..._base.text import log, name_ranks
from ..._base.variables import number, text
from ..._base.waiting import AwakeClock
from ..._jobs import record
from ..._recovery import notes, requeue, restarts
from ..._recovery.decision import Cause
from ..._schedulers import current
from .. import stack_requests
from ..job_monitor import JobMonitor
from ..node_monitor import NodeReport, report_period
from ..watcher import Stall, Watcher
from . import messages
from .messages import LinkLoop, MessageLink, MonitorMessage, MonitorPlan

# All are seconds.
_TICK = 0.125
_CHECK_EVERY = 0.5
_MISSING_AFTER = 60.0  # By then every rank's monitor should have spoken.


class _HeadPhase(enum.Enum):
    JUDGING = enum.auto()
    # A rank has failed, or can no longer be seen. The others would be blamed for waiting, or for tidying up, so
    # from here on only idleness is a hang.
    RECORDING = enum.auto()
    CLOSED = enum.auto()


class Head:
    def __init__(self, plan: MonitorPlan, own_monitor: MessageLink) -> None:
        self._plan = plan
        self._own_monitor = own_monitor
        self._loop = LinkLoop()
        self._phase = _HeadPhase.JUDGING
        self._outcome = "finished"  # if rank 0 gives no cause
        self._clock = AwakeClock(_TICK)
        self._heard_at: dict[MessageLink, float] = {}  # for each link that is open
        self._homes: dict[int, MessageLink] = {}  # for each rank that runs, the link to its monitor
        self._unseen = set(range(len(plan.hosts)))
        self._has_named_unseen = False
        self._has_lost_sight = False  # of ranks that may still run
        self._has_ended_ranks = False
        self._checked_at = 0.0
        self._callers_to_come = 2 * (plan.monitors - 1)  # Each has a link and a lifeline.
        self._server: Server | None = None
        # Other threads fill these two.
        self._callers: SimpleQueue[Connection] = SimpleQueue()
        self._questions: SimpleQueue[Future[str]] = SimpleQueue()
        self._folder = record.own_folder()
        self._writer = record.Writer(self._folder)
        earlier = number(os.environ, restarts.VARIABLE) or 0
        restart = max(0, plan.restart_count - record.requeues() - earlier)
        restarts.note(restart)
        self._watcher = Watcher(plan.limit, self._writer, restart, self._say)
        self._job = JobMonitor(self._watcher, lambda: self._order(messages.StacksWanted()))

    def run(self) -> None:
        log.addHandler(_SaidByRank(self._say))
        self._job.begin(self._plan.hosts, self._plan.began)
        self._serve(self._own_monitor)
        if self._plan.for_monitors is not None:
            listener = socket.socket(fileno=self._plan.for_monitors)
            self._server = Server(listener, self._plan.service, self._keep_caller)
        with contextlib.closing(self._writer), stack_requests.answering(self._stacks, self._folder):
            while self._own_monitor in self._heard_at:
                self._loop.step(_TICK)
                self._step()

    def _step(self) -> None:
        now = self._clock()
        while not self._callers.empty():
            self._admit(self._callers.get())
        while not self._questions.empty():
            self._job.want_stacks(self._questions.get().set_result)
        if self._phase is _HeadPhase.JUDGING and now - self._checked_at >= _CHECK_EVERY:
            self._checked_at = now
            self._heed_warning()
            self._name_unseen(now)
            self._mark_frozen_ranks()
        stall = self._job.look(self._blind_for)
        if stall and not self._has_ended_ranks:
            self._end_job(stall)

    # The monitors.

    def _keep_caller(self, connection: Connection) -> bool:
        self._callers.put(connection)
        return True

    def _admit(self, connection: Connection) -> None:
        self._serve(MessageLink(connection))
        self._callers_to_come -= 1
        if self._server and not self._callers_to_come:
            self._server.close()

    def _serve(self, link: MessageLink) -> None:
        self._heard_at[link] = self._clock()
        self._loop.serve(link, functools.partial(self._hear, link), functools.partial(self._lose, link))

    def _order(self, message: MonitorMessage) -> None:
        for link in set(self._homes.values()):
            link.send(message)

    def _hear(self, link: MessageLink, message: MonitorMessage) -> None:
        self._heard_at[link] = self._clock()
        match message:
            case messages.RanksSeen(report):
                self._take(link, report)
            case messages.RankGone(rank, last):
                self._take(link, last)
                if not self._watcher.samples[rank].has_finished:
                    self._stop_judging(f"rank {rank} has ended without a clean finish")
                del self._homes[rank]
                self._job.retire(rank)
            case messages.RankFailed():
                self._stop_judging("a rank has failed")
            case messages.RankNews(what, step) if self._phase is not _HeadPhase.CLOSED:
                if what == "unfinished":
                    self._outcome = what
                self._watcher.hear_news(what, step)
            case messages.CloseRecord(cause):
                self._close_record(cause)
                link.send(messages.RecordClosed())

    def _take(self, link: MessageLink, report: NodeReport) -> None:
        for rank, _ in report.samples:
            self._homes[rank] = link
            self._unseen.discard(rank)
        self._job.hear(report)

    def _lose(self, link: MessageLink) -> None:
        del self._heard_at[link]
        ranks = [rank for rank, home in self._homes.items() if home is link]
        for rank in ranks:
            del self._homes[rank]
        if ranks:
            self._has_lost_sight = True
            self._stop_judging(f"the monitor of {name_ranks(sorted(ranks), self._plan.hosts)} is gone")

    # The verdicts.

    def _stop_judging(self, why: str) -> None:
        self._watcher.expect_no_progress(has_failed=True)
        if self._phase is _HeadPhase.JUDGING:
            debug(f"the ranks are no longer judged, because {why}")
            self._phase = _HeadPhase.RECORDING

    def _blind_for(self) -> float:
        """How long a node has been out of touch, or a moment if nothing can be judged for another reason."""
        # A job of one that is stopped has been suspended too, as by Ctrl-Z, which does not reach its monitor.
        is_suspended = all(sample.is_stopped for sample in self._watcher.samples.values())
        if self._has_lost_sight or self._has_ended_ranks or self._unseen or is_suspended:
            return _TICK
        longest = max(map(self._silence, set(self._homes.values()) - self._frozen()), default=0)
        return longest if longest > 2 * report_period(len(self._plan.hosts)) + 1 else 0

    def _silence(self, link: MessageLink) -> float:
        return self._clock() - self._heard_at[link]

    def _frozen(self) -> set[MessageLink]:
        """The monitors that are stopped, or get no CPU. If their node were cut off, their links would have failed."""
        longest_cut = sockets.lost_after() + sockets.RECOVERY
        return {link for link in set(self._homes.values()) if self._silence(link) > longest_cut}

    def _mark_frozen_ranks(self) -> None:
        frozen = self._frozen()
        samples = self._watcher.samples
        for rank, home in self._homes.items():
            if home in frozen:
                samples[rank] = samples[rank]._replace(is_silent=True)

    def _name_unseen(self, now: float) -> None:
        if self._unseen and not self._has_named_unseen and now > _MISSING_AFTER + sockets.lost_after():
            self._has_named_unseen = True
            who = name_ranks(sorted(self._unseen), self._plan.hosts)
            self._say(
                f"hangs in this job go unnoticed, because no monitor has reported on {who}. Check that the nodes "
                "can reach each other's TCP ports."
            )

    def _heed_warning(self) -> None:
        """A rank that hangs runs no signal handler, so the batch script also leaves a note."""
        if not self._watcher.clock.has_stepped:
            return
        is_warned = any(sample.is_warned for sample in self._watcher.samples.values())
        if is_warned or (text(os.environ, "NODEWISE_RUN_BATCH") and notes.find(notes.WARNED) is not None):
            self._watcher.warn_of_the_end()

    def _end_job(self, stall: Stall) -> None:
        self._has_ended_ranks = True
        rank = stall.ranks[0]
        if stall.is_tie:
            self._close_record(record.event("stall", stall.message))
        else:
            self._close_record(record.event("stall", stall.message, rank, self._plan.hosts[rank]))
        status = 1
        if stall.wants_requeue:
            requeue.request(Cause.HUNG_AT_WARNING)
            status = UNFINISHED
        self._order(messages.EndRanks(status))
        job = current.own_job()
        if job and job.step and self._plan.are_ranks_a_step and self._frozen():
            # A frozen monitor ends no ranks, and the step would go on waiting for them.
            with swallow(NodewiseError):
                current.queue().end_step(job.id, job.step)

    def _close_record(self, cause: record.Event | None) -> None:
        """Only the first call counts."""
        if self._phase is not _HeadPhase.CLOSED:
            self._phase = _HeadPhase.CLOSED
            self._watcher.expect_no_progress(has_failed=cause is not None)
            self._watcher.end("failed" if cause else self._outcome, cause)
            self._writer.close()

    # What the user sees.

    def _say(self, message: str) -> None:
        """A rank says it, so that it goes wherever the script sends its warnings."""
        if not self._homes:
            return
        # A rank that is behind may hold the GIL, even if the signal for its stack has just made it let go.
        behind = set(self._watcher.clock.behind)
        samples = self._watcher.samples
        speaker = min(self._homes, key=lambda rank: (samples[rank].is_silent, rank in behind, rank))
        self._homes[speaker].send(messages.SayForUs(speaker, message))

    def _stacks(self) -> str:
        """For the thread that answers `nodewise stacks`."""
        answer: Future[str] = Future()
        self._questions.put(answer)
        return answer.result()


class _SaidByRank(logging.Handler):
    """Passes on this process's warnings, such as those about a requeue."""

    def __init__(self, say: Callable[[str], object]) -> None:
        super().__init__()
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage().removeprefix("nodewise: "))
