"""A Dask cluster of our own over a Slurm allocation: one job step, with one task on each node."""

import contextlib
import json
import os
import signal
import time
from typing import Any

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.sockets import connect_timeout
from ..._base.text import listed, warn
from ..._base.waiting import Notices
from ..._schedulers.slurm.allocation import Allocation
from ..._schedulers.slurm.controller import own_job
from ..._schedulers.slurm.requeueing import living_hosts
from ..._schedulers.slurm.srun import per_node_step
from ..._stopping import signals
from ..._watch.lost_node import requeue_after_loss, unreachable
from ..messages import Offer, Order
from ..scheduling.fleet import Event
from . import own_cluster
from .dask_link import DaskLink

_SIGNAL_LAG = 3.0  # at a time limit, the nodes may be killed before the signal has reached the caller

# Slurm may take minutes to notice a dead node, and fails a new step that includes one.
_lost_hosts: set[str] = set()


class SlurmStep:
    """A `Link`. With `resumes`, a run that has no node left has its job requeued."""

    def __init__(self, job: Allocation, with_gpus: bool, *, resumes: bool) -> None:
        own_cluster.require_dask("nw.map over a Slurm allocation")
        self._job, self._hosts, self._resumes = job, _living_hosts(job), resumes
        self._present: dict[str, str] = {}  # the node of each pool
        self._joined: set[str] = set()
        self._used: set[str] = set()  # the pools that tasks fit
        self._limit, self._notices = connect_timeout(), Notices()
        self._settings = {"cpus": dict(zip(job.hosts, job.cpus, strict=True)), "shares_the_job": True}
        with contextlib.ExitStack() as stack:
            self._step = stack.enter_context(contextlib.ExitStack())
            self._start_step()
            self._link = DaskLink(own_cluster.start_scheduler(stack, self._hand_over), with_gpus, ours=True)
            stack.callback(self._link.close)
            self._stack = stack.pop_all()

    @property
    def complete(self) -> bool:
        return len(self._joined) == len(self._hosts) or time.monotonic() > self._began + self._limit

    def send(self, name: str, order: Order) -> None:
        self._used.add(name)
        self._link.send(name, order)

    def wake(self) -> None:
        self._link.wake()

    def receive(self, timeout: float) -> list[Event]:
        events = self._link.receive(timeout)
        for name, event in events:
            if isinstance(event, Offer):
                host = self._present[name] = self._link.origins.pop(name).node
                self._joined.add(host)
                _lost_hosts.discard(host)
            elif isinstance(event, str) and name in self._present:
                host = self._present.pop(name)
                if not signals.signalled():
                    _lost_hosts.add(host)
        if not events and not signals.signalled():
            self._check(time.monotonic())
        return events

    def close(self) -> None:
        self._stack.close()

    def _start_step(self) -> None:
        self._began = self._last_seen = time.monotonic()
        argv, env = per_node_step(self._job, self._hosts, ["--job-name=nodewise-map", "--input=all"])
        self._srun = own_cluster.start_daemon(
            self._step, "worker", prefix=argv, if_killed=signal.SIGTERM, grace=self._grace, env=env
        )

    def _hand_over(self, credentials: dict[str, Any]) -> None:
        self._settings |= credentials
        with swallow(BrokenPipeError):  # `receive` reports that
            self._srun.stdin.write(json.dumps(self._settings).encode() + b"\n")
            self._srun.stdin.flush()

    def _go_on_without_unreached(self) -> bool:
        """srun ends a step that it cannot start on every node. Start another, if some of them do not answer."""
        missing = set(self._hosts) - self._joined
        if not (lost := missing and missing & unreachable(self._hosts)):
            return False
        warn(f"running without {listed(sorted(lost))}, which srun could not reach.")
        _lost_hosts.update(lost)
        self._hosts, self._joined = [host for host in self._hosts if host not in lost], set()
        self._step.close()
        self._start_step()
        self._hand_over({})
        return True

    def _check(self, now: float) -> None:
        if len(self._joined) < len(self._hosts) and self._notices.is_due(waited := now - self._began):
            missing = [host for host in self._hosts if host not in self._joined]
            warn(f"after {waited:.0f} s, still waiting for {listed(missing, 20)} to join the run.")
        status = self._srun.poll()
        if any(name in self._used or not self._used for name in self._present) or (
            status is None and not self.complete
        ):
            self._last_seen = now
        elif now > self._last_seen + _SIGNAL_LAG and not (status and self._go_on_without_unreached()):
            how = "" if status is None else f": srun ended with status {status}, and its own message is above"
            if self._joined:
                if self._resumes and status is None:
                    self._resumes = False  # the run's end comes here again
                    requeue_after_loss(sorted(self._joined - set(self._present.values())))
                raise NodewiseError(
                    f"The run has lost all its nodes{how}. A job survives the loss of a node only if it was "
                    "submitted with --no-kill."
                )
            raise NodewiseError(
                f"No node joined the run{how or f' within {self._limit:g} s (NODEWISE_CONNECT_TIMEOUT)'}. Every "
                "node must have this Python, with nodewise[dask], at the same path."
            )

    def _grace(self) -> float:
        """How long srun may take to end. It would wait for a lost node."""
        return 10 if len(self._present) == len(self._hosts) else 1


def _living_hosts(job: Allocation) -> list[str]:
    kept = living_hosts(str(own_job(os.environ)), job.hosts)
    hosts = [host for host in kept if host not in _lost_hosts] or job.hosts
    if lost := sorted(set(job.hosts) - set(hosts)):
        warn(f"running without {', '.join(lost)}, which this job has lost.")
    return hosts
