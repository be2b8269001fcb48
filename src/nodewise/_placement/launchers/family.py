"""How a family of launchers is described, and what it claims about a process."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..._base.errors import BadValue
from ..._base.variables import Env, number, shown, text
from ..placement import Placement

_INDEXES = "rank", "local_rank", "node_rank"
_BOUNDS = [
    ("rank", operator.lt, "world_size"),
    ("local_rank", operator.lt, "local_world_size"),
    ("node_rank", operator.lt, "num_nodes"),
    ("local_world_size", operator.le, "world_size"),
    ("num_nodes", operator.le, "world_size"),
    ("local_rank", operator.lt, "world_size"),
]


@dataclass(frozen=True)
class Family:
    name: str
    present: Callable[[Env], object]
    # For each field of a Placement, the variables that may hold it. The first that is set counts.
    variables: dict[str, list[str]]
    # Fields that need more than reading a number, each with the variable that it came from.
    derive: Callable[[Env], dict[str, tuple[int, str]]] = lambda env: {}
    # Whether other launchers also set these variables, to repeat what they have said already.
    may_echo: Callable[[Env], bool] = lambda env: False
    # Further variables that belong to one launch.
    markers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Reading:
    family: Family
    placement: Placement
    sources: dict[str, str]  # for each known field, the variable that it came from

    def evidence(self, env: Env) -> str:
        names = dict.fromkeys(self.sources[name] for name in ("rank", "world_size") if name in self.sources)
        return " and ".join(shown(env, name) for name in names)


def read(family: Family, env: Env) -> Reading:
    """What this family's variables say. Raises if they are malformed or contradict each other."""
    found = {**_from_variables(family, env), **family.derive(env)}
    values = {name: value for name, (value, _) in found.items()}
    sources = {name: variable for name, (_, variable) in found.items()}
    if "rank" not in values:
        others = " and ".join(shown(env, variable) for variable in sources.values()) or "the other variables"
        wanted = (family.variables.get("rank") or family.markers)[0]
        raise BadValue(
            f"{wanted} is not set, so this process has no rank to go with {others}. Start it through its "
            "launcher, or set NODEWISE_LAUNCHER=single to run it as a job of one."
        )
    for small, fits, large in _BOUNDS:
        if small in values and large in values and not fits(values[small], values[large]):
            raise BadValue(
                f"{shown(env, sources[small])} does not fit {shown(env, sources[large])}: it makes {small} "
                f"{values[small]} where {large} is {values[large]}. Correct or unset the one that is wrong."
            )
    return Reading(family, _complete(family.name, values), sources)


def _from_variables(family: Family, env: Env) -> dict[str, tuple[int, str]]:
    """The value of each field that is given, with the variable that gives it."""
    found = {}
    for name, variables in family.variables.items():
        for variable in variables:
            # Some libraries write LOCAL_RANK=-1 to say that there is none.
            if name == "local_rank" and text(env, variable) == "-1":
                continue
            value = number(env, variable, least=0 if name in _INDEXES else 1)
            if value is not None:
                found[name] = value, variable
                break
    return found


def _complete(launcher: str, values: dict[str, int]) -> Placement:
    """Fill in what follows for certain: when all ranks are on one node, that is node 0 of 1."""
    placement = Placement(launcher, **{"world_size": None, **values})  # type: ignore[arg-type]
    size = placement.world_size
    if size is not None and (size in (1, placement.local_world_size) or placement.num_nodes == 1):
        local_rank = values.get("local_rank", placement.rank)
        return replace(placement, local_rank=local_rank, local_world_size=size, node_rank=0, num_nodes=1)
    return placement
