"""Items that were not the same on all ranks: giving each rank its own, and joining the stages of a model."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..._base.errors import BadValue
from ..._collective.protocol.rounds import to_all
from ..._collective.session import Session
from ..state import codec, optimizers, places
from ..state.codec import Node
from ..state.items import EXTRAS, GRADIENTS, StateItem
from ..state.tensors import digest


class Clash(BadValue):
    """Several stages have their own weights under one name."""


def held_elsewhere(ranks: Session, call: str, live: list[StateItem]) -> set[str]:
    """Collective. The paths in the job's models that only other ranks' stages have."""
    paths = sorted(f"{each.name}/{key}" for each in live if each.is_module for key in each.state)
    if ranks.exchange(call, digest(paths), to_all(lambda digests: len(set(digests)) == 1)):
        return set()
    everywhere: set[str] = ranks.exchange(call, paths, to_all(lambda lists: set().union(*lists)))
    return everywhere - set(paths)


@dataclass
class Chooser:
    """Makes one rank's entry out of the stored one."""

    rank: int | None  # None if the checkpoint has another number of ranks
    names: Mapping[int, str]  # of the live parameters
    elsewhere: set[str]
    may_drop: bool  # Rank 0's plain values will do for ranks that have none of their own.
    is_resume: bool

    def entry(self, live: StateItem, entry: Node) -> Node:
        if "variants" in entry:
            entry = self._variant(live, entry)
        return without(entry, live.name, self.elsewhere) if self.elsewhere else entry

    def _variant(self, live: StateItem, entry: Node) -> Node:
        if self.rank is not None and not entry["staged"]:
            return own(entry, self.rank if self.is_resume else 0)
        if self.rank is not None and self._fits(live, own(entry, self.rank)):
            return own(entry, self.rank)
        if not self.is_resume or (entry["staged"] and (live.is_module or live.is_optimizer)):
            return joined(live.name, entry, self.rank or 0)
        if live.name == EXTRAS or (self.may_drop and not entry["staged"]):
            return own(entry, 0)
        what = (
            "The gradients that no step had used"
            if live.name == GRADIENTS
            else f"The values of {live.name!r}"
        )
        way = (
            ""
            if entry["staged"]
            else ", or call resume(drop_per_rank=True) to give all ranks those of rank 0"
        )
        raise BadValue(
            f"{what} differed between the {len(entry['variant_of'])} ranks that saved them, and cannot be divided "
            f"among other ranks. Nothing was loaded. Run the job on the layout that saved it{way}."
        )

    @cached_property
    def _stages(self) -> dict[int, set[str]]:
        stages = places.Stages()
        stages.look()
        return stages.by_address()

    def _fits(self, live: StateItem, variant: Node) -> bool:
        if places.place_of(live, self._stages).contradicts(variant["place"]):
            return False
        if live.is_optimizer:
            now = optimizers.names(live.item, self.names)
            return set(itertools.chain(*now)) == set(itertools.chain(*optimizers.stored_names(variant)))
        return not live.is_module or set(codec.entries(variant["value"])) == set(live.state)


def own(entry: Node, rank: int) -> Node:
    return entry["variants"][entry["variant_of"][rank]]


def joined(name: str, entry: Node, rank: int = 0) -> Node:
    """One entry for the whole job. Where other values than weights differ, it has those of `rank`."""
    if "variants" not in entry:
        return entry
    first = own(entry, rank)
    if not entry["staged"]:
        return first
    variants = [first, *(variant for variant in entry["variants"] if variant is not first)]
    if "parameters" in first:
        return _joined_optimizer(name, entry["variants"], (), first)
    weights = _weights_of(variants)
    value = first["value"]
    for variant in variants[1:]:
        value = _merged(name, value, variant["value"], weights)
    return {"value": value}


def _weights_of(variants: list[Node]) -> dict[str, str]:
    """By key, a text that is equal for copies."""
    return {key: content or key for each in variants for key, content in each.get("weights", {}).items()}


def _clash(name: str, key: object) -> Clash:
    return Clash(
        f"Several stages or meshes saved their own {key!r} in {name!r}, so it cannot be joined, and loads only on "
        "the ranks and the layout that saved it. Stages that keep the whole model's names, as in a ModuleDict, can."
    )


def _merged(name: str, one: Node, other: Node, weights: Mapping[str, str]) -> Node:
    if codec.is_mapping(one) and codec.is_mapping(other):
        mine = codec.entries(one)
        theirs = codec.entries(other)
        pairs = [[key, item] for key, item in one["pairs"] if isinstance(key, dict)]
        for key, item in (mine | theirs).items():
            is_in_both = key in mine and key in theirs
            pairs.append([key, _merged(name, mine[key], item, weights) if is_in_both else item])
        return one | {"pairs": pairs}
    contents = {weights.get(reference["key"]) for reference, _ in codec.tensors_in(one, None)}
    for reference, _ in codec.tensors_in(other, None):
        if reference["key"] in weights and weights[reference["key"]] not in contents:
            raise _clash(name, reference["key"].rpartition("@")[0])
    return one


def without(entry: Node, name: str, elsewhere: Collection[str]) -> Node:
    """A module's or an optimizer's entry, less the paths that other ranks' stages have."""
    if "parameters" in entry:
        names = optimizers.stored_names(entry)
        if any(path in elsewhere for path in itertools.chain(*names)) and all(itertools.chain(*names)):
            return _joined_optimizer(name, [entry], elsewhere, entry)
        return entry
    if not codec.is_mapping(entry["value"]):
        return entry
    pairs = [[key, item] for key, item in entry["value"]["pairs"] if f"{name}/{key}" not in elsewhere]
    return entry | {"value": entry["value"] | {"pairs": pairs}}


def _members(variant: Node) -> Iterator[tuple[int, str | None, Any, Node]]:
    """Each parameter's group, name, shape and state."""
    value = codec.entries(variant["value"])
    states = codec.entries(value["state"])
    for number, names in enumerate(optimizers.stored_names(variant)):
        indices = codec.entries(value["param_groups"][number])["params"]
        for index, path, shape in zip(indices, names, variant["parameters"][number], strict=True):
            yield number, path, shape, states.get(index)


def _joined_optimizer(name: str, variants: list[Node], elsewhere: Collection[str], first: Node) -> Node:
    """Groups with one number are joined, in one order on all ranks. They have the options of `first`, if it has any."""
    weights = _weights_of(variants)
    options: list[dict[str, Node]] = []
    members: dict[str, tuple[int, Any, Node]] = {}
    for variant in [first, *variants]:
        groups = codec.entries(variant["value"])["param_groups"]
        options += map(codec.entries, groups[len(options) :])
    for variant in variants:
        for number, path, shape, state in _members(variant):
            if path is None:
                raise _clash(name, "parameters that no listed model names")
            _, _, first_state = members.setdefault(path, (number, shape, state))
            _merged(name, first_state, state, weights)
    names: list[list[str]] = [[] for _ in options]
    for path, (number, _, _) in members.items():
        if path not in elsewhere:
            names[number].append(path)
    index_of = {path: index for index, path in enumerate(itertools.chain(*names))}
    states = {index: members[path][2] for path, index in index_of.items() if members[path][2] is not None}
    groups = []
    for group, paths in zip(options, names, strict=True):
        group.pop("param_names", None)
        groups.append(codec.mapping(group | {"params": [index_of[path] for path in paths]}))
    value = codec.mapping({"state": codec.mapping(states), "param_groups": groups})
    shapes = [[members[path][1] for path in paths] for paths in names]
    return {"value": value, "parameters": shapes, "names": names}
