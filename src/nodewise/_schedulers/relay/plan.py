"""What a relay is to start."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._base.processes import python_running
from ..container import Container
from ..protocols import CHECKSUMS, REFUSAL_FILE, StepCommand

_PLAN = "NODEWISE_RELAY"


class Carrier(NamedTuple):
    argv: list[str]  # It is followed by `sh`. Empty for this machine.
    hosts: list[str]
    first: int = 0  # the node number of the first of them
    number_variable: str = ""  # With several hosts, this one tells each copy its node number.
    variables: Mapping[str, str] = {}
    is_login: bool = False  # A login shell runs first, and none of our variables travels by itself.


class RelayPlan(NamedTuple):
    command: list[str]  # Its first word is this process's Python, for which each copy puts in its own.
    carriers: list[Carrier]
    container: Container
    host_variables: Sequence[str] = ()  # Each host has its own values, which must reach into the container.
    staying: str = ""  # a pattern for the variables that describe this machine, and that a login does not get
    is_pool: bool = False  # The copies do not depend on each other, so a host that returns can join again.
    checksums: str = "{}"  # the value of `CHECKSUMS`

    @property
    def python(self) -> str:
        return self.container.python or sys.executable


def relayed(plan: RelayPlan, env: Mapping[str, str], starter: str) -> StepCommand:
    argv = python_running("_schedulers.relay.main", "main")
    return StepCommand(argv, {**env, _PLAN: json.dumps(plan)}, starter, can_refuse=True, rejoins=plan.is_pool)


def take_plan() -> tuple[RelayPlan, int | None]:
    """In the relay: its plan, and the file descriptor that takes its refusal."""
    command, carriers, container, *rest = json.loads(os.environ.pop(_PLAN))
    plan = RelayPlan(command, [Carrier(*carrier) for carrier in carriers], Container(*container), *rest)
    plan = plan._replace(checksums=os.environ.pop(CHECKSUMS, plan.checksums))
    refusal_file = os.environ.pop(REFUSAL_FILE, None)
    return plan, int(refusal_file) if refusal_file else None
