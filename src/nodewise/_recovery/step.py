"""The one way to start a program on an allocation's nodes, for the launcher and for maps."""

import contextlib
import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence

from .._base import sockets
from .._base.debug import debug, swallow
from .._base.errors import BadValue
from .._base.processes import end_tree, python_running, signal_group
from .._schedulers.protocols import EDITED_FILE, REFUSAL_FILE, SNAPSHOT, Allocation, StepCommand
from . import hosts, requeue


class NodeStep:
    """One copy of a command on each of some nodes, and the process on this machine that stands for them all.

    Every copy gets all that is written to the input of `process`. The step outlives a failed copy or a lost node.
    """

    def __init__(
        self,
        allocation: Allocation,
        command: Sequence[str],
        on: Collection[str],
        *,
        name: str = "",
        variables: Mapping[str, str] | None = None,
        stdout: int | None = None,
        is_pool: bool = False,
    ) -> None:
        """`on` is some of `hosts.living_hosts(allocation)`. The copies get `variables` besides our own."""
        # A copy's `node_number` is its host's place in this list.
        self.hosts = [host for host in allocation.hosts if host in on]
        step = allocation.step(command, self.hosts, name, is_pool=is_pool)
        self.starter = step.starter
        self.rejoins = step.rejoins
        self._allocation = allocation
        self._began = time.monotonic()
        self._stack = contextlib.ExitStack()
        self._refusal = self._stack.enter_context(tempfile.TemporaryFile()) if step.can_refuse else None  # noqa: SIM115
        passed = [self._refusal.fileno()] if self._refusal else []
        env = {**step.env, **(variables or {})}
        if passed:
            env |= {REFUSAL_FILE: str(passed[0]), **_snapshot_variables()}
        self.process = subprocess.Popen(
            step.argv,
            env=env,
            stdin=subprocess.PIPE,
            stdout=stdout,
            pass_fds=passed,
            start_new_session=True,  # A terminal's signals are for us to interpret.
        )
        self._sentinels: subprocess.Popen[bytes] | None = None
        if step.outside and len(self.hosts) > 1 and requeue.batch_job():
            self._start_sentinels(step)

    def refusal(self) -> BadValue | None:
        """For a step that has ended: why a host was unfit to start its copy, if that was the reason."""
        if self._refusal is None or self._refusal.closed:
            return None
        self._refusal.seek(0)
        reason = self._refusal.read().decode()
        return BadValue(reason) if reason else None

    def unreached(self, silent: Collection[str]) -> set[str]:
        """For a step that has ended early: which of the `silent` nodes, whose copies never spoke, are lost.

        A step ends if it cannot be started on every node. Other silent nodes may only have been slow to start, and
        if all answer, the step has had another reason to fail. This takes seconds, and remembers what it finds.
        """
        if not silent:
            return set()
        lost = hosts.unreachable(self._allocation, self.hosts).intersection(silent)
        hosts.remember_lost(lost)
        return lost

    def may_wait_for_lost_node(self) -> bool:
        """Whether a node is out of reach, which `process` would wait for until the scheduler gives it up."""
        return bool(hosts.unreachable(self._allocation, self.hosts))

    def end(self, grace: float) -> None:
        """Give `process` that many seconds to end by itself, as it does once its copies have, and then end it."""
        status = end_tree(self.process, grace)
        debug(f"{self.starter} has ended with status {status}, after {time.monotonic() - self._began:.1f} s")
        self._stack.close()

    def abandon(self) -> None:
        """Kill `process`, and its child that would tell the scheduler so. This is for a node that is cut off.

        If the job has been requeued when this node comes back, that word would end the new step of the same number.
        """
        for process in filter(None, [self.process, self._sentinels]):
            signal_group(process.pid, signal.SIGKILL)

    def _start_sentinels(self, step: StepCommand) -> None:
        """The copies' own sentinels may be unable to ask for a requeue. These end when our listener closes."""
        listener = sockets.listen(local=False)
        place = sockets.Endpoint(sockets.whereabouts(), listener.getsockname()[1], "")
        argv = [*step.outside, *python_running("_recovery.sentinel", "stand_by"), json.dumps(place)]
        nowhere = subprocess.DEVNULL
        sentinels = subprocess.Popen(
            argv, env=step.env, stdin=nowhere, stdout=nowhere, start_new_session=True
        )
        self._sentinels = sentinels

        def end() -> None:
            listener.close()
            with swallow(subprocess.TimeoutExpired):
                sentinels.wait(2)
            sentinels.kill()  # It would wait for a lost node.
            sentinels.wait()

        self._stack.callback(end)


def _snapshot_variables() -> dict[str, str]:
    from .._jobs.snapshots import in_use

    place = in_use.place()
    return {SNAPSHOT: place, EDITED_FILE: in_use.first_edited(place) or ""} if place else {}
