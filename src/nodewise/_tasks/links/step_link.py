"""A Dask cluster of our own over an allocation: one step, with a Dask worker on each node that lives."""

import contextlib
import json
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.files import checksums
from ..._base.sockets import connect_timeout
from ..._base.text import listed, warn
from ..._base.waiting import Notices
from ..._recovery import requeue
from ..._recovery.decision import Cause
from ..._recovery.hosts import living_hosts, remember_lost
from ..._recovery.step import NodeStep
from ..._schedulers.protocols import CHECKSUMS, Allocation
from ..._stopping import signals
from ..messages import Offer, Order
from ..scheduling.link import Event
from . import own_cluster
from .dask_link import DaskLink

_SIGNAL_LAG = 3.0  # At a time limit, the nodes may be killed before the signal has reached the caller.


class StepLink:
    """A `Link`. With `resumes`, a run that has no node left has its job requeued.

    A host that has another version of one of the `scripts` is refused.
    """

    def __init__(
        self, allocation: Allocation, with_gpus: bool, *, resumes: bool, scripts: Sequence[Path] = ()
    ) -> None:
        own_cluster.require_dask("nw.map over several machines")
        self._allocation = allocation
        self._resumes = resumes
        self._scripts = scripts
        self._present: dict[str, str] = {}  # the node of each pool
        self._joined: set[str] = set()  # the nodes that have had a pool
        self._used: set[str] = set()  # the pools that tasks fit
        self._limit = connect_timeout()
        self._notices = Notices()
        self._absence_notices = Notices(0)
        cpus = dict(zip(allocation.hosts, allocation.cpus, strict=True))
        self._settings = {"cpus": cpus, "shares_the_job": True}
        with contextlib.ExitStack() as stack:
            self._step_stack = stack.enter_context(contextlib.ExitStack())
            self._start_step(_hosts_to_use(allocation))
            self._link = DaskLink(own_cluster.start_scheduler(stack, self._hand_over), with_gpus, ours=True)
            stack.callback(self._link.close)
            self._stack = stack.pop_all()

    @property
    def complete(self) -> bool:
        return not self._missing() or time.monotonic() > self._began + self._limit

    def send(self, name: str, order: Order) -> None:
        self._used.add(name)
        self._link.send(name, order)

    def wake(self) -> None:
        self._link.wake()

    def receive(self, timeout: float) -> list[Event]:
        events = self._link.receive(timeout)
        gone = []
        for name, event in events:
            if isinstance(event, Offer):
                host = self._link.origins.pop(name).node
                self._present[name] = host
                self._joined.add(host)
            elif isinstance(event, str) and name in self._present:
                gone.append(self._present.pop(name))
        if not signals.signalled():  # After a stop signal, nodes are expected to go.
            remember_lost(gone)
            if not events:
                self._check(time.monotonic())
        return events

    def close(self) -> None:
        self._stack.close()

    def _start_step(self, hosts: list[str]) -> None:
        self._began = self._last_seen = time.monotonic()
        self._joined = set()
        command = own_cluster.command("worker")
        variables = {CHECKSUMS: json.dumps(checksums(self._scripts))} if self._scripts else None
        self._step = NodeStep(
            self._allocation, command, hosts, name="nodewise-map", variables=variables, is_pool=True
        )
        own_cluster.look_after(
            self._step_stack, self._step.process, end=self._end_step, if_killed=signal.SIGTERM
        )

    def _hand_over(self, credentials: dict[str, Any]) -> None:
        self._settings |= credentials
        pipe = self._step.process.stdin
        assert pipe
        with swallow(BrokenPipeError):  # `receive` reports that.
            pipe.write(json.dumps(self._settings).encode() + b"\n")
            pipe.flush()

    def _missing(self) -> list[str]:
        return [host for host in self._step.hosts if host not in self._joined]

    def _check(self, now: float) -> None:
        """Raise if the run has no node to work on, and will get none."""
        missing = self._missing()
        waited = now - self._began
        if missing and self._notices.is_due(waited):
            warn(f"after {waited:.0f} s, still waiting for {listed(missing, 20)} to join the run.")
        status = self._step.process.poll()
        refusal = self._step.refusal() if status else None
        if refusal:
            raise refusal
        has_useful_pool = any(name in self._used or not self._used for name in self._present)
        may_get_more = status is None and not self.complete
        if has_useful_pool or may_get_more:
            self._last_seen = now
        if now <= self._last_seen + _SIGNAL_LAG:
            return
        if status is None and self._may_be_rejoined(now - self._last_seen):
            return
        if status and self._go_on_without_unreached():
            return
        if self._joined and self._resumes and status is None:
            self._resumes = False  # The run's end comes here again.
            requeue.request(Cause.NODE_LOST, lost=sorted(self._joined - set(self._present.values())))
        raise self._no_nodes(status)

    def _may_be_rejoined(self, alone_for: float) -> bool:
        if not self._step.rejoins or not self._joined or alone_for > self._limit:
            return False
        if self._absence_notices.is_due(alone_for):
            warn(f"the run has no host left, and waits up to {self._limit:g} s for one to return.")
        return True

    def _go_on_without_unreached(self) -> bool:
        """A step ends if it cannot be started on every node. Start another, if some of them do not answer."""
        lost = self._step.unreached(self._missing())
        if not lost:
            return False
        warn(f"running without {listed(sorted(lost))}, which {self._step.starter} could not reach.")
        self._step_stack.close()
        self._start_step([host for host in self._step.hosts if host not in lost])
        self._hand_over({})
        return True

    def _no_nodes(self, status: int | None) -> NodewiseError:
        how = ""
        if status is not None:
            how = f": {self._step.starter} ended with status {status}, and its own message is above"
        if self._joined and self._step.rejoins:
            how = how or f", and none has returned within {self._limit:g} s (NODEWISE_CONNECT_TIMEOUT)"
            return NodewiseError(f"The run has lost all its hosts{how}. Run it again when one is back.")
        if self._joined:
            return NodewiseError(
                f"The run has lost all its nodes{how}. A job survives the loss of a node only if it was "
                "submitted with --no-kill."
            )
        how = how or f" within {self._limit:g} s (NODEWISE_CONNECT_TIMEOUT)"
        return NodewiseError(
            f"No node joined the run{how}. Every node must have this Python, with nodewise[dask], at the same path, "
            "and must be able to reach this machine's TCP ports."
        )

    def _end_step(self) -> None:
        is_whole = len(self._present) == len(self._step.hosts)
        self._step.end(grace=10 if is_whole else 1)  # It would wait for a lost node.


def _hosts_to_use(allocation: Allocation) -> list[str]:
    hosts = living_hosts(allocation) or allocation.hosts  # With none at all, the step's own error says more.
    lost = sorted(set(allocation.hosts) - set(hosts))
    if lost:
        warn(f"running without {', '.join(lost)}, which this job has lost.")
    return hosts
