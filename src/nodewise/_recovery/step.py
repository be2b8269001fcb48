"""The one way to start a program on an allocation's nodes, for the launcher and for maps."""

import os
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence

from .._base.debug import debug
from .._base.processes import end_tree, signal_group
from .._schedulers.protocols import Allocation
from . import hosts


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
    ) -> None:
        """`on` is some of `hosts.living_hosts(allocation)`. The copies get `variables` besides our own."""
        # A copy's `node_number` is its host's place in this list.
        self.hosts = [host for host in allocation.hosts if host in on]
        argv, env = allocation.step(command, self.hosts, name)
        self.starter = os.path.basename(argv[0])  # the name of its program, for messages
        self._began = time.monotonic()
        self.process = subprocess.Popen(
            argv,
            env={**env, **(variables or {})},
            stdin=subprocess.PIPE,
            stdout=stdout,
            start_new_session=True,  # A terminal's signals are for us to interpret.
        )

    def unreached(self, silent: Collection[str]) -> set[str]:
        """For a step that has ended early: which of the `silent` nodes, whose copies never spoke, are lost.

        A step ends if it cannot be started on every node. Other silent nodes may only have been slow to start, and
        if all answer, the step has had another reason to fail. This takes seconds, and remembers what it finds.
        """
        if not silent:
            return set()
        lost = hosts.unreachable(self.hosts).intersection(silent)
        hosts.remember_lost(lost)
        return lost

    def may_wait_for_lost_node(self) -> bool:
        """Whether a node is out of reach, which `process` would wait for until the scheduler gives it up."""
        return bool(hosts.unreachable(self.hosts))

    def end(self, grace: float) -> None:
        """Give `process` that many seconds to end by itself, as it does once its copies have, and then end it."""
        status = end_tree(self.process, grace)
        debug(f"{self.starter} has ended with status {status}, after {time.monotonic() - self._began:.1f} s")

    def abandon(self) -> None:
        """Kill `process`, and its child that would tell the scheduler so. This is for a node that is cut off.

        If the job has been requeued when this node comes back, that word would end the new step of the same number.
        """
        signal_group(self.process.pid, signal.SIGKILL)
