"""Runs a job's attempts, and carries out what `_recovery` decides after each failure."""

import contextlib
import os
import secrets
import signal
import sys
import threading
from collections import deque
from concurrent.futures import wait
from dataclasses import replace

from .._base.debug import debug
from .._base.errors import BadValue, NodewiseError
from .._base.exit_hooks import UNFINISHED
from .._base.processes import STOP_SIGNALS, signal_name
from .._base.text import listed, warn
from .._base.variables import text
from .._jobs import record
from .._placement.detect import detect, is_in_step_shell
from .._recovery import hosts, requeue, restarts, saves
from .._recovery.background import in_background
from .._recovery.decision import Cause, Ending, Reserves, decide
from .._recovery.spares import NodeLayout
from .._schedulers import current
from .._schedulers.protocols import Allocation
from .._watch import stack_requests
from .._watch.limits import stall_limit
from .._watch.watcher import Watcher
from .agent import bootstrap
from .agent.protocol import Setup
from .attempt import RunningAttempt
from .interruptions import Interruptions, caught
from .nodes import Nodes
from .options import Launch
from .output import RankOutput
from .restart import LaunchState, RestartPlan, plan_restart
from .result import AttemptResult, Fate, Fates, ending_of

_SCHEDULER_ANSWERS_WITHIN = 5.0  # seconds, or this node may be cut off


def run(launch: Launch) -> int:
    """The whole of `nodewise run`. Returns its exit status."""
    _check(launch)
    with caught([*STOP_SIGNALS, signal.SIGINT, signal.SIGHUP, bootstrap.STACKS]) as signals:
        launcher = Launcher(launch, launch.allocation(), signals)
        result = launcher.run()
        if result.interrupted_by:
            return 128 + result.interrupted_by
        if result.stopped_by and not result.hosts and not result.deaths:
            return 128 + result.stopped_by
        if result.stopped_in_order or not result.deaths:
            if result.unfinished == UNFINISHED and not result.has_asked:
                requeue.request_for_status_75()
            return result.unfinished
        if launch.is_a_check and result.cause.code == 1 and not result.cause.trace:
            return 1
        if result.stopped_by and result.was_ended_by_stop_signal:
            warn(f"the job was ended by {signal_name(result.stopped_by)}.")
        else:
            warn(f"the job failed, and all its ranks have ended. The first cause: {result.why}")
        if launcher.requeue():
            return UNFINISHED
        return result.cause.status


def _check(launch: Launch) -> None:
    script = launch.command[0]
    if not bootstrap.is_runnable(script):
        advice = "Leave it out: nodewise run SCRIPT.py" if script.startswith("python") else "Check its path."
        raise BadValue(f"{script!r} is not a Python file (looked in {os.getcwd()}). {advice}")
    placement = detect()
    if placement.world_size != 1 and not is_in_step_shell(placement):
        raise BadValue(
            f"nodewise run was itself started as rank {placement.rank} of {placement.world_size} "
            f"({placement.launcher}), so each copy would run a separate job. Leave out srun or the other launcher: "
            "inside an allocation, nodewise run reaches all nodes by itself."
        )


class Launcher:
    def __init__(self, launch: Launch, allocation: Allocation | None, signals: deque[int]) -> None:
        self._names = _node_names(launch, allocation)
        launch.check(len(self._names))
        self._launch = launch
        self._allocation = allocation
        self._interruptions = Interruptions(signals)
        self._output = RankOutput(launch.log_dir, signals, is_labelled=not launch.is_a_check)
        self._id = secrets.token_hex(8)
        self._failure: Ending | None = None  # of the last attempt
        self._earlier = restarts.earlier()
        self._may_be_warm = bool(launch.restarts or launch.spares) and not launch.preload
        self._may_be_warm &= sys.platform == "linux"  # Elsewhere an agent cannot adopt ranks.

    def run(self) -> AttemptResult:
        """Run until an attempt does not fail, or may not be repeated. Returns what came of the last."""
        launch = self._launch
        layout = self._first_layout()
        # A map's tasks may launch side by side, so none of them writes the job's record.
        job = None if text(os.environ, "NODEWISE_TASK") else current.own_job()
        folder = record.folder(job.number if job else f"local-{self._id[:8]}")
        env = {
            "NODEWISE_RUN_ID": self._id,
            "NODEWISE_SECRET": text(os.environ, "NODEWISE_SECRET") or secrets.token_hex(32),
        }
        setup = Setup(list(launch.command), env, launch.call)
        with (
            contextlib.closing(self._output),
            contextlib.closing(record.Writer(folder)) as writer,
            Nodes(launch, self._allocation, setup, self._output) as nodes,
            stack_requests.answering(self._interruptions.stacks, folder),
        ):
            nodes.start([*layout.active, *layout.spares])
            threading.Thread(target=_prune_old_records, name="nodewise-prune", daemon=True).start()
            state = LaunchState(layout)
            while True:
                result = self._attempt(nodes, writer, state)
                plan = self._after(result, nodes, state)
                if plan is None:
                    return result
                self._restart(plan, nodes)
                state = plan.state

    def requeue(self) -> bool:
        """After `run` has failed: have the job run again, if that is what follows. True if the scheduler has agreed."""
        if self._failure is None:
            return False
        lost = self._failure.lost if self._allocation else []  # Pretend nodes are not the scheduler's.
        if lost or self._failure.cause is Cause.HUNG_AT_WARNING:
            outcome = requeue.request(self._failure.cause, lost=lost)
        else:
            outcome = requeue.request_after(replace(self._failure, lost=()))
        return outcome is requeue.RequeueOutcome.REQUEUED

    def _first_layout(self) -> NodeLayout:
        """An earlier launch or map of this job may have lost nodes. Doing without those costs no restart."""
        working = len(self._names) - self._launch.spares
        living = hosts.living_hosts(self._allocation) if self._allocation else self._names
        lost = [name for name in self._names if name not in living]
        active = self._names[:working]
        spares = [name for name in self._names[working:] if name in living]
        if not lost:
            return NodeLayout(active, spares, {}, [])
        reserves = Reserves(active, spares, restarts=1, min_nodes=self._launch.min_nodes)
        decision = decide(Ending(Cause.NODE_LOST, lost=lost), reserves)
        assert decision.layout
        how = ", ".join(decision.layout.changes()) or "with fewer spares"
        if decision.is_restart:
            warn(f"this job has lost {listed(lost)}, so it starts {how}.")
            return decision.layout
        warn(f"this job has lost {listed(lost)}.")
        if decision.why_no_restart:
            warn(decision.why_no_restart)
        requeue.request(Cause.NODE_LOST, lost=lost)
        raise NodewiseError("Too few nodes are left to start. Run it in a new job.")

    def _attempt(self, nodes: Nodes, writer: record.Writer, state: LaunchState) -> AttemptResult:
        watcher = Watcher(stall_limit(self._launch.stall_after), writer, state.restarts, self._output.say)
        attempt = RunningAttempt(
            nodes,
            state.layout.active,
            watcher,
            self._output,
            self._interruptions,
            number=state.restarts,
            may_restart=state.restarts < self._launch.restarts,
            has_spare=bool(state.layout.spares),
            variables={restarts.VARIABLE: str(self._earlier)} if self._earlier else {},
            watches_imports=self._may_be_warm,
        )
        result = attempt.run()
        fates = nodes.fates()
        _record_end(result, watcher, state.layout.active, fates)
        if self._allocation:
            hosts.remember_lost([name for name, fate in fates.items() if fate is Fate.LOST])
        return result

    def _after(self, result: AttemptResult, nodes: Nodes, state: LaunchState) -> RestartPlan | None:
        """The plan for the next attempt, or None if this launch is over."""
        self._failure = None
        if not result.has_failed:
            return None
        fates = nodes.fates()
        result.stamp = saves.stamp()
        if state.restarts and not result.has_stepped and result.cause.code != -signal.SIGKILL:
            self._may_be_warm = False  # Some libraries load only if they come before torch.
        self._failure = ending_of(result, state.layout.active, fates)
        decision, plan = plan_restart(self._launch, state, result, fates)
        debug(f"after attempt {state.restarts}, {self._failure.cause.name}: {decision.action.name}")
        if decision.why_no_restart:
            warn(decision.why_no_restart)
        if self._allocation:
            replaced = plan.state.layout.replaced if plan else {}
            hosts.remember_to_avoid([*replaced, *self._failure.lost])
        if plan and plan.may_be_cut_off and self._allocation and not self._job_goes_on(nodes):
            return None
        return plan

    def _restart(self, plan: RestartPlan, nodes: Nodes) -> None:
        warn(plan.announcement)
        restarts.note(plan.state.restarts)
        if plan.needs_new_agents or not nodes.can_go_on():
            layout = plan.state.layout
            nodes.start([*layout.active, *layout.spares])
            return
        for name in plan.dismiss:
            nodes.dismiss(nodes.named[name])

    def _job_goes_on(self, nodes: Nodes) -> bool:
        """Wait for the scheduler's word. Unless that is a prompt yes, the agents are given up meanwhile."""
        signals = self._interruptions.signals
        answer = in_background("nodewise-scheduler", lambda: requeue.job_goes_on(lambda: bool(signals)))
        wait([answer], _SCHEDULER_ANSWERS_WITHIN)
        if not answer.done() or not answer.result():
            nodes.abandon()
        return answer.result()


def _node_names(launch: Launch, allocation: Allocation | None) -> list[str]:
    if allocation:
        return allocation.hosts
    if launch.pretend_nodes > 1:
        return [f"sim{index}" for index in range(launch.pretend_nodes)]
    return [os.uname().nodename]


def _prune_old_records() -> None:
    from .._jobs.sending import prune

    prune()


def _record_end(result: AttemptResult, watcher: Watcher, active: list[str], fates: Fates) -> None:
    lost = [name for name in active if fates[name] is Fate.LOST]
    for name in lost:
        watcher.add_event("lost", f"{name} was lost.", host=name)
    number = result.interrupted_by or result.stopped_by
    signalled = record.event("signal", f"It got {signal_name(number)}.") if number else None
    if result.stopped_in_order:
        watcher.end("unfinished", signalled)
    elif result.interrupted_by or result.was_ended_by_stop_signal:
        watcher.end("interrupted", signalled)
    elif result.deaths:
        cause = result.cause
        if cause.is_stall:
            kind = "stall"
        elif cause.rank is None and (cause.node in lost or result.was_aborted):
            kind = "lost"
        else:
            kind = "error"
        culprit = (None, None) if cause.is_tie else (cause.rank, cause.host)
        watcher.end("failed", record.event(kind, result.why, *culprit))
    else:
        watcher.end("finished")
