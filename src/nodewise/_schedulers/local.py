"""This machine as an `Allocation`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._base.sockets import Answer
from .container import Container
from .protocols import StepCommand
from .relay.plan import Carrier, RelayPlan, relayed

_GRANTED = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


@dataclass(frozen=True)
class LocalAllocation:
    hosts: list[str]
    cpus: list[int]
    container: Container = Container()  # noqa: RUF009  (It is a tuple.)

    def inside(self, container: Container) -> "LocalAllocation":
        return replace(self, container=container)

    def step(
        self,
        command: Sequence[str],
        hosts: Sequence[str] | None = None,
        name: str = "",
        *,
        is_pool: bool = False,
    ) -> StepCommand:
        plan = RelayPlan(list(command), [Carrier([], self.hosts)], self.container, _GRANTED)
        return relayed(plan, os.environ, "the shell")

    def probe(self, host: str) -> Answer:
        return Answer.ACCEPTED

    def living_hosts(self) -> list[str]:
        return self.hosts

    def is_paused(self) -> bool:
        return False
