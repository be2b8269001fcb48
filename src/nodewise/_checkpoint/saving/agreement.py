"""Which ranks hold the same thing, and who writes each chunk. Pure functions of what the ranks propose."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..._base.errors import BadValue, OutOfStep
from ..state import shards
from ..state.codec import Node, unsavable
from ..state.tensors import digest
from ..storage.manifest import data_file
from .encoded import ItemDigests

Layout = Hashable  # equal for tensors that the same ranks hold, cut up alike


class HeldChunk(NamedTuple):
    """This rank's part of the tensors that have one layout."""

    key: str  # of one such tensor
    keys: int  # a digest of all their keys
    elements: int  # in the whole of one
    box: shards.Box


class Proposal(NamedTuple):
    """What one rank is about to save."""

    call: dict[str, Any]  # the step, the names and the options, which must be the same everywhere
    digests: dict[str, ItemDigests]
    loaders: dict[str, Any]  # their states
    held: dict[Layout, HeldChunk]


class Owners(NamedTuple):
    """For an item that is not the same on all ranks, the lowest rank that has the same as this one."""

    stage: int  # the same parameters
    variant: int  # the same in all but the buffers
    has_namesake: bool = False  # Another variant has parameters of these names, and some may be copies.


class Variant(NamedTuple):
    """One form of an item, as its owner describes it."""

    entry: Node
    layouts: dict[str, Layout]  # by key


class Chunks(NamedTuple):
    own: set[Layout]  # those whose chunk this rank writes
    lists: dict[Layout, list[Any]]  # for rank 0, each layout's chunks as [file, offset, shape]


class Assignment(NamedTuple):
    """What one rank is to write."""

    conflict: str | None  # Replicas differ, so nothing can be saved.
    apart: dict[str, Owners]  # If there are any, the chunks are settled in a second round.
    chunks: Chunks
    loaders: dict[str, list[Any]]  # for rank 0, each one's state on every rank


class _ReplicasDiffer(Exception):
    pass


def assign(proposals: list[Proposal]) -> list[Assignment]:
    """Check that the ranks are saving the same thing, and give each distinct chunk one writer."""
    _compare_calls(proposals)
    nothing = [Chunks(set(), {})] * len(proposals)
    apart: list[dict[str, Owners]] = [{} for _ in proposals]
    for name in proposals[0].digests:
        try:
            owners = _owners(name, [proposal.digests[name] for proposal in proposals])
        except _ReplicasDiffer as error:
            return [Assignment(str(error), {}, chunks, {}) for chunks in nothing]
        if any(each.variant for each in owners):
            for mine, each in zip(apart, owners, strict=True):
                mine[name] = each
    held = [proposal.held for proposal in proposals]
    chunks = nothing if apart[0] else deal(held, list(held[0]))
    loaders = {name: [proposal.loaders[name] for proposal in proposals] for name in proposals[0].loaders}
    return [Assignment(None, apart[rank], chunks[rank], {} if rank else loaders) for rank in range(len(held))]


def _compare_calls(proposals: list[Proposal]) -> None:
    first = proposals[0].call
    for rank, proposal in enumerate(proposals):
        for what, value in proposal.call.items():
            if value != first[what]:
                raise OutOfStep(
                    f"The ranks disagree about {what} in Checkpoints.save: rank 0 has {first[what]!r}, and "
                    f"rank {rank} has {value!r}. Give every rank the same."
                )


def _owners(name: str, digests: list[ItemDigests]) -> list[Owners]:
    groups: dict[object, list[int]] = {}
    for rank, each in enumerate(digests):
        groups.setdefault((each.names, each.place), []).append(rank)
    # Groups with the very same contents need only one copy, as when tensor parallelism is repeated over the data.
    stages: dict[object, int] = {}
    variants: dict[object, int] = {}
    owners = {}
    for ranks in groups.values():
        _check_replicas(name, ranks, digests)
        first = digests[ranks[0]]
        chunks = frozenset((digests[rank].coordinates, digests[rank].chunks) for rank in ranks)
        stage = stages.setdefault(
            (first.names, first.weights, chunks, first.is_rigid and first.layout), ranks[0]
        )
        for rank in ranks:
            each = digests[rank]
            owners[rank] = Owners(stage, variants.setdefault((stage, each.layout, each.rest), rank))
    uses = Counter(digests[owner].names for owner in variants.values() if len(stages) > 1)
    return [owners[rank]._replace(has_namesake=uses[each.names] > 1) for rank, each in enumerate(digests)]


def _check_replicas(name: str, ranks: list[int], digests: list[ItemDigests]) -> None:
    first = digests[ranks[0]]
    holders: dict[int, int] = {}
    for rank in ranks:
        mine = digests[rank]
        if mine.layout != first.layout and (mine.is_rigid or first.is_rigid):
            raise BadValue(
                f"state[{name!r}] has tensors of other names, shapes or types on rank {rank} than on rank "
                f"{ranks[0]}. Name what differs between ranks in per_rank."
            )
        twin = holders.setdefault(mine.coordinates, rank)
        if mine.weights != first.weights or mine.chunks != digests[twin].chunks:
            other = ranks[0] if mine.weights != first.weights else twin
            raise _ReplicasDiffer(
                f"The parameters of state[{name!r}] are not the same on rank {rank} as on rank {other}, so nothing "
                "is saved. They stay the same only if they start so and their gradients are averaged: train the "
                "model that nw.prepare returns. If they are meant to differ, as in local SGD, name it in per_rank."
            )


def deal(held: list[dict[Layout, HeldChunk]], wanted: list[Layout]) -> list[Chunks]:
    """A rank for each distinct chunk. Ranks that hold the same chunk take turns, layout by layout."""
    holders: dict[Layout, list[tuple[int, HeldChunk]]] = {layout: [] for layout in wanted}
    for rank, chunks in enumerate(held):
        for layout in chunks.keys() & holders.keys():
            holders[layout].append((rank, chunks[layout]))
    dealt = [Chunks(set(), {}) for _ in held]
    for turn, (layout, chunks_held) in enumerate(holders.items()):
        writers = _writers(chunks_held, turn)
        for rank in writers.values():
            dealt[rank].own.add(layout)
        dealt[0].lists[layout] = [[data_file("shard", rank), *box] for box, rank in writers.items()]
    return dealt


def _writers(held: list[tuple[int, HeldChunk]], turn: int) -> dict[shards.Box, int]:
    _, first = held[0]
    holders: dict[shards.Box, list[int]] = {}
    for rank, chunk in held:
        if chunk.box.volume and chunk.keys == first.keys:
            holders.setdefault(chunk.box, []).append(rank)
    covered = sum(box.volume for box in holders)
    if covered != first.elements:
        remedy = "Call save on every rank of its mesh, outside nw.alone(), or name it in per_rank."
        raise unsavable(
            first.key, f"sharded, and these ranks hold {covered} of {first.elements} elements", remedy
        )
    return {box: ranks[turn % len(ranks)] for box, ranks in holders.items()}


class Offer(NamedTuple):
    """A rank's part in the second round."""

    held: dict[Layout, HeldChunk]
    variants: dict[str, Variant]  # of the items that this rank owns a form of
    owners: dict[str, Owners]
    values: dict[tuple[str, Layout], int]  # digests of the chunks of the items that have a namesake


class Settlement(NamedTuple):
    chunks: Chunks
    entries: dict[str, Node]  # for rank 0, of the items that are apart
    layouts: dict[str, Layout]  # for rank 0, by key


def _contents(offers: list[Offer]) -> dict[tuple[str, Layout], str]:
    """Equal for copies on two meshes, as of a layer that tensor parallelism leaves whole and FSDP shards."""
    chunks: dict[tuple[str, Layout], set[tuple[shards.Box, int]]] = {}
    for offer in offers:
        for (name, layout), value in offer.values.items():
            chunks.setdefault((name, layout), set()).add((offer.held[layout].box, value))
    return {key: f"{digest(sorted(found)):x}" for key, found in chunks.items()}


def settle(offers: list[Offer]) -> list[Settlement]:
    """The second round, for a state in which some items differ between the ranks."""
    entries: dict[str, Node] = {}
    layouts: dict[str, Layout] = {}
    contents = _contents(offers)
    for name in offers[0].owners:
        owners = [offer.owners[name] for offer in offers]
        numbers = {rank: number for number, rank in enumerate(sorted({each.variant for each in owners}))}
        variants = [offers[rank].variants[name] for rank in numbers]
        for variant in variants:
            keys = variant.entry["weights"]
            variant.entry["weights"] = {key: contents.get((name, variant.layouts[key])) for key in keys}
        entries[name] = {
            "variants": [variant.entry for variant in variants],
            "variant_of": [numbers[each.variant] for each in owners],
            "staged": any(each.stage for each in owners),
        }
        for variant in variants:
            layouts |= variant.layouts
    wanted = list(dict.fromkeys([*offers[0].held, *layouts.values()]))
    first, *others = deal([offer.held for offer in offers], wanted)
    return [Settlement(first, entries, layouts), *(Settlement(chunks, {}, {}) for chunks in others)]
