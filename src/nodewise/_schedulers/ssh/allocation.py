"""An `Allocation` of machines that are reached by ssh. Every call of that program is here."""

import math
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..._base import sockets
from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..container import Container
from ..protocols import StepCommand
from ..relay.plan import Carrier, RelayPlan, relayed

# What a copy is told about its place.
NODE = "NODEWISE_NODE"
NODE_NUMBER = "NODEWISE_NODE_NUMBER"
NODE_CPUS = "NODEWISE_NODE_CPUS"

# These describe this machine or this login. Each host keeps its own.
_STAYING = (
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST|HOSTNAME|PWD|OLDPWD|SHLVL|_|IFS|SSH_\w*|DISPLAY|XAUTHORITY|KRB5CCNAME"
    r"|XDG_(RUNTIME_DIR|SESSION_\w*)|DBUS_\w*|NODEWISE_HOST"
)
_GRANTED_GPUS = r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
_PROBE_SECONDS = 3


@dataclass(frozen=True)
class SshAllocation:
    hosts: list[str]
    cpus: list[int]
    container: Container = Container()  # noqa: RUF009  (It is a tuple.)
    is_a_job: bool = False  # Then a list of GPUs is what the scheduler gave us on this machine alone.

    def inside(self, container: Container) -> "SshAllocation":
        return replace(self, container=container)

    def step(
        self,
        command: Sequence[str],
        hosts: Sequence[str] | None = None,
        name: str = "",
        *,
        is_pool: bool = False,
    ) -> StepCommand:
        carriers = [self._carrier(host, number) for number, host in enumerate(hosts or self.hosts)]
        is_remote = any(carrier.is_login for carrier in carriers)
        if is_remote and not shutil.which("ssh"):
            raise BadValue(
                "Other machines are reached with ssh, which is not on PATH. Install OpenSSH's client."
            )
        staying = _STAYING + _GRANTED_GPUS if self.is_a_job else _STAYING
        plan = RelayPlan(list(command), carriers, self.container, ["SSH_CONNECTION"], staying, is_pool)
        # The copies are no part of a Slurm job that we may be in.
        env = {name: value for name, value in _environment().items() if not name.startswith("SLURM")}
        return relayed(plan, env, "ssh" if is_remote else "the shell")

    def probe(self, host: str) -> sockets.Answer:
        """Only ssh knows the way to a host, which may be an alias or lie behind another."""
        if is_this_machine(host):
            return sockets.Answer.ACCEPTED
        nowhere = subprocess.DEVNULL
        with swallow(subprocess.SubprocessError, OSError):
            subprocess.run(
                [*_ssh(host, _PROBE_SECONDS), "true"],
                stdin=nowhere,
                stdout=nowhere,
                stderr=nowhere,
                env=_environment(),
                timeout=10 * _PROBE_SECONDS,
                check=True,
                start_new_session=True,
            )
            return sockets.Answer.ACCEPTED
        return sockets.Answer.SILENT

    def living_hosts(self) -> list[str]:
        return self.hosts

    def is_paused(self) -> bool:
        return False

    def _carrier(self, host: str, number: int) -> Carrier:
        cpus = self.cpus[self.hosts.index(host)]
        variables = {NODE: host, NODE_NUMBER: str(number), NODE_CPUS: str(cpus or "")}
        if is_this_machine(host):
            return Carrier([], [host], number, variables=variables)
        argv = _ssh(host, math.ceil(max(5, sockets.lost_after())))
        return Carrier(argv, [host], number, variables=variables, is_login=True)


def is_this_machine(host: str) -> bool:
    """It needs no ssh. One of the two names may lack the domain."""
    own = socket.gethostname()
    return host == own or own.startswith(f"{host}.") or host.startswith(f"{own}.")


def _ssh(host: str, connect_seconds: int) -> list[str]:
    """The user's configuration holds for all the rest, and above all for the check of host keys."""
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": connect_seconds,
        "ClearAllForwardings": "yes",  # A port can be forwarded only once.
        # ssh gives up only after we have: at twice the silence that makes a node lost.
        "ServerAliveInterval": math.ceil(min(sockets.lost_after(), 1e6) / 4),
        "ServerAliveCountMax": 10,
    }
    return ["ssh", "-T", "-x", *(f"-o{name}={value}" for name, value in options.items()), "--", host]


def _environment() -> dict[str, str]:
    """BatchMode does not reach the ssh for a jump host. That has no terminal, and must not open a window either."""
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}
