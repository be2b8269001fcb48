"""Runs a job's attempts, and decides after each failure whether and where there is another."""

import contextlib
import itertools
import os
import secrets
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from queue import Empty, SimpleQueue

from .._base.errors import BadValue, NodewiseError
from .._base.exit_hooks import UNFINISHED
from .._base.processes import STOP_SIGNALS, signal_name
from .._base.text import counted, listed, warn
from .._base.variables import text
from .._jobs import record
from .._placement.detect import detect
from .._schedulers.slurm.allocation import Allocation, allocation
from .._schedulers.slurm.controller import own_job
from .._schedulers.slurm.requeueing import living_hosts
from .._watch import lost_node, notes
from .._watch.among_ranks import stall_limit
from .._watch.watcher import Watcher, requeue_after_stall
from .agent import bootstrap
from .agent.protocol import Setup
from .attempt import Attempt
from .nodes import Nodes
from .options import Launch
from .output import Output
from .spares import Layout, rearrange

_SLURM_ANSWERS_WITHIN = 5.0  # or this node may be cut off


def run(launch: Launch) -> int:
    """The whole of `nodewise run`. Returns its exit status."""
    _check(launch)
    with caught([*STOP_SIGNALS, signal.SIGINT, signal.SIGHUP, bootstrap.STACKS]) as signals:
        launcher = Launcher(launch, None if launch.simulated else allocation(os.environ), signals)
        attempt = launcher.run()
        if attempt.interrupted_by:
            return 128 + attempt.interrupted_by
        if not attempt.deaths:
            return (
                128 + attempt.stopped_by if attempt.stopped_by and not attempt.hosts else attempt.unfinished
            )
        cause = attempt.cause
        if _stopped_in_order(attempt):
            return attempt.unfinished
        if attempt.stopped_by and cause.code == -attempt.stopped_by:
            warn(f"the job was ended by {signal_name(attempt.stopped_by)}.")
        else:
            warn(f"the job failed, and all its ranks have ended. The first cause: {attempt.why()}")
        return UNFINISHED if launcher.requeue(attempt) else cause.status


def _stopped_in_order(attempt: Attempt) -> bool:
    """Slurm ends a requeued job while its last ranks are leaving, and that is no failure."""
    return bool(
        attempt.unfinished and (not attempt.deaths or (attempt.stopped_by and not attempt.cause.error))
    )


def _check(launch: Launch) -> None:
    script = launch.command[0]
    if not bootstrap.is_runnable(script):
        advice = "Leave it out: nodewise run SCRIPT.py" if script.startswith("python") else "Check its path."
        raise BadValue(f"{script!r} is not a Python file (looked in {os.getcwd()}). {advice}")
    placement = detect()
    in_shell = placement.launcher == "slurm" and text(os.environ, "SLURM_PTY_PORT")  # srun --pty bash
    if placement.world_size != 1 and not in_shell:
        raise BadValue(
            f"nodewise run was itself started as rank {placement.rank} of {placement.world_size} "
            f"({placement.launcher}), so each copy would run a separate job. Leave out srun or the other launcher: "
            "inside an allocation, nodewise run reaches all nodes by itself."
        )


class Launcher:
    def __init__(self, launch: Launch, job: Allocation | None, signals: deque[int]) -> None:
        pretend = [f"sim{index}" for index in range(launch.simulated or 1)]
        names = job.hosts if job else pretend if pretend[1:] else [os.uname().nodename]
        launch.check(len(names))
        self._launch, self._job, self._signals = launch, job, signals
        self._output = Output(launch.log_dir, signals)
        self._id = secrets.token_hex(8)
        self._folder = record.folder(text(os.environ, "SLURM_JOB_ID") or f"local-{self._id[:8]}")
        self._questions: SimpleQueue[SimpleQueue[str]] = SimpleQueue()
        self._suspect: str | None = None  # the node of the last attempt's first cause
        self._lost = self._lost_before(job) if job else []  # and not yet replaced or left out
        working = len(names) - launch.spares
        spares = [name for name in names[working:] if name not in self._lost]
        self._layout = rearrange(names[:working], spares, self._lost, ())

    def _lost_before(self, job: Allocation) -> list[str]:
        """The job's variables go on naming lost nodes, and Slurm takes minutes to notice one."""
        known = {
            event.host
            for attempt in record.read(self._folder)
            for event in attempt.events
            if attempt.requeue == record.requeues() and event.kind == "lost"
        }
        living = living_hosts(own_job(os.environ) or job.job_id, job.hosts) if job.hosts[1:] else job.hosts
        return [
            host
            for host in job.hosts
            if host not in living or (host in known and not lost_node.answers(host))
        ]

    def run(self) -> Attempt:
        """Run until an attempt does not fail, or may not be repeated. Returns the last."""
        launch = self._launch
        if self._lost:
            how = self._layout.changes().removeprefix(",") or " with fewer spares"
            warn(f"this job has lost {listed(self._lost)}, so it starts{how}.")
            if self._is_too_small(self._layout):
                lost_node.requeue_after_loss(self._lost)
                raise NodewiseError("Too few nodes are left to start. Run it in a new job.")
        env = {
            "NODEWISE_RUN_ID": self._id,
            "NODEWISE_SECRET": text(os.environ, "NODEWISE_SECRET") or secrets.token_hex(32),
        }
        with (
            contextlib.closing(self._output),
            contextlib.closing(record.Writer(self._folder)) as writer,
            Nodes(launch, self._job, Setup(list(launch.command), env, launch.call), self._output) as nodes,
            notes.answering(self._stacks, self._folder),
        ):
            nodes.start([*self._layout.active, *self._layout.spares])
            threading.Thread(target=_prune_old_records, name="nodewise-prune", daemon=True).start()
            for number in itertools.count():
                watcher = Watcher(stall_limit(launch.stall_after), writer, number, self._output.say)
                attempt = Attempt(
                    nodes,
                    self._layout.active,
                    watcher,
                    self._output,
                    self._signals,
                    self._questions,
                    number=number,
                    may_restart=number < launch.restarts or bool(self._layout.spares),
                )
                attempt.run()
                self._lost = [name for name in self._layout.active if nodes.named[name].fate == "lost"]
                _record_end(attempt, watcher, self._lost)
                if not self._prepare_restart(attempt, nodes, number + 1):
                    break
        return attempt

    def requeue(self, attempt: Attempt) -> bool:
        """After a failure: have the job run again, if its cause was a lost node or a hang at the time limit."""
        if self._job and (self._lost or attempt.was_aborted):
            return lost_node.requeue_after_loss(self._lost or [attempt.cause.node])
        return bool(attempt.stall and requeue_after_stall(attempt.stall))

    def _prepare_restart(self, attempt: Attempt, nodes: Nodes, number: int) -> bool:
        """Choose the next attempt's nodes, and say so. False if there is to be none."""
        if (
            not attempt.deaths
            or attempt.interrupted_by
            or attempt.unfinished
            or not (attempt.hosts or self._lost or attempt.was_aborted)
        ):
            return False
        active, cause = self._layout.active, attempt.cause
        dead = [name for name in active if nodes.named[name].fate in ("died", "failed")]
        again = [cause.node] if cause.node == self._suspect else []
        spares = [name for name in self._layout.spares if nodes.named[name].fate in (None, "aborted")]
        layout, self._suspect = rearrange(active, spares, self._lost, dead + again), cause.node
        is_counted = number <= self._launch.restarts
        # A spare is there to be used, so taking over from a node that is gone needs no restart to be left.
        if not is_counted and not (cause.rank is None and {*self._lost, *dead} <= layout.replaced.keys()):
            return False
        if attempt.stopped_by:
            warn(f"not restarting, because {signal_name(attempt.stopped_by)} has asked the job to stop.")
            return False
        if self._is_too_small(layout):
            return False
        # Whoever has lost touch with half of the job may be the one that is cut off.
        if self._job and 2 * len(self._lost) >= len(active) and not self._job_goes_on(nodes):
            return False
        count = f"restart {number} of {self._launch.restarts}" if is_counted else "restart"
        warn(f"{count}{layout.changes()}. The first cause: {attempt.why()}")
        for name, node in nodes.named.items():
            if name in layout.replaced and not node.fate:
                nodes.dismiss(node)
        if not nodes.named or nodes.unreached() or any(name in dead for name in layout.active):
            nodes.start([*layout.active, *layout.spares])
        self._layout = layout
        return True

    def _job_goes_on(self, nodes: Nodes) -> bool:
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(lost_node.job_goes_on, lambda: bool(self._signals))
            if not wait([answer], _SLURM_ANSWERS_WITHIN).done or not answer.result():
                nodes.abandon()
            return answer.result()

    def _is_too_small(self, layout: Layout) -> bool:
        if (too_small := len(layout.active) < (least := self._launch.min_nodes or 1)) and layout.active:
            warn(
                f"not going on with {counted(len(layout.active), 'node')}, because the least allowed is {least}."
            )
        return too_small

    def _stacks(self) -> str:
        self._questions.put(answer := SimpleQueue[str]())
        try:
            return answer.get(timeout=10)
        except Empty:
            return "The ranks have not started yet, or are between two attempts."


def _prune_old_records() -> None:
    from .._jobs.sending import prune

    prune()


def _record_end(attempt: Attempt, watcher: Watcher, lost: list[str]) -> None:
    for name in lost:
        watcher.add_event("lost", f"{name} was lost.", host=name)
    number = attempt.interrupted_by or attempt.stopped_by
    signalled = record.event("signal", f"It got {signal_name(number)}.") if number else None
    if _stopped_in_order(attempt):
        watcher.end("unfinished", signalled)
    elif attempt.interrupted_by or (
        number and (attempt.cause.code == -number if attempt.deaths else not attempt.hosts)
    ):
        watcher.end("interrupted", signalled)
    elif attempt.deaths:
        cause = attempt.cause
        is_lost = cause.rank is None and (cause.node in lost or attempt.was_aborted)
        kind = "stall" if cause.is_stall else "lost" if is_lost else "error"
        watcher.end("failed", record.event(kind, attempt.why(), cause.rank, cause.host))
    else:
        watcher.end("finished")


@contextlib.contextmanager
def caught(numbers: Sequence[int]) -> Iterator[deque[int]]:
    """Collects these signals inside the block."""
    signals: deque[int] = deque()
    with contextlib.ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else []:
            previous = signal.getsignal(number)
            if not (number == signal.SIGHUP and previous == signal.SIG_IGN):  # nohup
                signal.signal(number, lambda number, _: signals.append(number))
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield signals
