"""Finds a rank's tensors, agrees who writes which, and copies them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..._base.errors import BadValue, OutOfStep
from ..protocol import plan
from ..state import finite, optimizers, shards, ties
from ..state.codec import Node, unsavable
from ..state.items import StateItem, is_merged, parameter_names
from ..storage.manifest import GENERATORS, MAIN, data_file
from .encoded import EncodedItem, ItemDigests
from .staging import StagedFile, Staging
from .weights import Weights, parameter_rules

_SMALL = 4096  # bytes. Such tensors are often counters and running sums, so they are always rank 0's.
_THOROUGH_EVERY = 8  # saves
_RESERVED_KEY = "__metadata__"  # No tensor of a safetensors file may have it.


class HeldChunk(NamedTuple):
    """This rank's part of the tensors that have one layout."""

    key: str  # of one such tensor
    elements: int  # in the whole of it
    box: shards.Box


class Proposal(NamedTuple):
    """What one rank is about to save."""

    call: dict[str, Any]  # the step, the names and the options, which must be the same everywhere
    digests: dict[str, ItemDigests]
    held: list[HeldChunk]  # for each layout
    loaders: dict[str, Any]  # their states


class Assignment(NamedTuple):
    """What one rank is to write."""

    differing: set[str]  # items whose tensors are not the same on all ranks
    chunks: set[int]  # the layouts whose chunk this rank writes
    # The rest is for rank 0.
    layouts: list[list[Any]]  # each layout's chunks, as [file, offset, shape]
    loaders: dict[str, list[Any]]  # each one's state on every rank
    unequal: list[str]  # items that differ between ranks in any way


@dataclass
class Memory:
    """What the saves of one `Checkpoints` pass on to the next."""

    saves: int = 0
    differing: set[str] = field(default_factory=set)  # A later sample may miss what an earlier one found.


class Snapshot:
    """This rank's state, still in the script's own tensors."""

    def __init__(self, state: Mapping[str, Any], per_rank: Mapping[str, Any], memory: Memory) -> None:
        # A prepared loader is saved as `state` wherever it is named, so that any number of ranks can load it.
        moved = {name: item for name, item in per_rank.items() if is_merged(item) and name not in state}
        live = [StateItem(name, item) for name, item in {**state, **moved}.items()]
        own = [StateItem(name, item) for name, item in per_rank.items() if name not in moved]
        self._memory = memory
        self._order = tuple(each.name for each in live)
        self._names = parameter_names([*live, *own])
        self._parameters = parameter_rules([*live, *own])
        # Rank 0 makes their state from all ranks' parts.
        self._gathered = [each for each in live if is_merged(each.item) or optimizers.is_zero(each.item)]
        self._taken = {_RESERVED_KEY}
        own_taken = {_RESERVED_KEY}
        self._state = {
            e.name: EncodedItem(e, self._taken, self._names) for e in live if e not in self._gathered
        }
        self._per_rank = {each.name: EncodedItem(each, own_taken, self._names) for each in own}
        self._note_ties()
        self._sharded = dict(sorted(pair for item in self._state.values() for pair in item.sharded.items()))
        # Tensors that are cut up alike share one list of chunks, or the list would grow as ranks x tensors.
        numbers: dict[object, int] = {}
        self._layout_of = {
            key: numbers.setdefault(shards.arrangement(tensor), len(numbers))
            for key, tensor in self._sharded.items()
        }

    def _note_ties(self) -> None:
        items = {f"state[{name!r}]": item for name, item in self._state.items()}
        items |= {f"per_rank[{name!r}]": item for name, item in self._per_rank.items()}
        loose = {label: item.live.state for label, item in items.items() if not item.live.is_rigid()}
        fixed = {label: item.live.state for label, item in items.items() if item.live.owns_memory()}
        for label, pairs in ties.find(loose, fixed).items():
            items[label].entry["ties"] = pairs

    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those that are saved as `state`, and as `per_rank`."""
        return self._order, tuple(self._per_rank)

    def proposal(self, call: dict[str, Any], world_size: int) -> Proposal:
        examples = {number: (key, self._sharded[key]) for key, number in self._layout_of.items()}
        held = [HeldChunk(key, tensor.numel(), shards.box_of(tensor)) for key, tensor in examples.values()]
        digests = {}
        if world_size > 1:
            thorough = self._memory.saves % _THOROUGH_EVERY == 0
            digests = {name: item.digests(thorough=thorough) for name, item in self._state.items()}
        loaders = {each.name: each.state for each in self._gathered if is_merged(each.item)}
        kinds = {"which items are loaders or ZeRO optimizers": sorted(each.name for each in self._gathered)}
        return Proposal(call | kinds, digests, held, loaders)

    def copy(
        self, staging: Staging, assignment: Assignment, rank: int, leaders: Sequence[int]
    ) -> dict[str, StagedFile]:
        """This rank's files, in memory that the script does not touch."""
        self._memory.saves += 1
        self._memory.differing.update(assignment.differing)
        self._gather(assignment, rank)
        main, divided = self._replicated(self._memory.differing | {each.name for each in self._gathered})
        keys = sorted(divided)
        own_file = data_file("rank", rank)
        parts = plan.parts_of(rank, leaders, [divided[key].nbytes for key in keys])
        files = {
            data_file("state", number): {keys[index]: divided[keys[index]] for index in part}
            for number, part in parts.items()
        }
        if assignment.chunks:
            mine = (key for key, number in self._layout_of.items() if number in assignment.chunks)
            files[data_file("shard", rank)] = {key: shards.local(self._sharded[key]) for key in mine}
        documents: dict[str, Node] = {}
        if self._per_rank:
            files[own_file], documents[own_file] = _self_contained(self._per_rank, own_file)
        if rank == 0:
            items = {name: item.entry for name, item in self._state.items()}
            files[MAIN] = main
            documents[MAIN] = {"items": items, "sharded": self._layout_of, "layouts": assignment.layouts}
            documents[MAIN][finite.CHECKED] = True  # A save that fails the check is never committed.
        staged = staging.fill(files)
        for file, document in documents.items():
            staged[file].document = document
        shared = Weights(self._state.values(), self._parameters)
        own = Weights(self._per_rank.values(), self._parameters)
        for file, each in staged.items():
            each.weights = own if file == own_file else shared
        return staged

    def _gather(self, assignment: Assignment, rank: int) -> None:
        gathered = sorted(self._gathered, key=lambda each: each.name)
        # These are collectives of torch's, so they come before anything that may raise.
        for each in gathered:
            if optimizers.is_zero(each.item):
                each.item.consolidate_state_dict(to=0)
        if rank != 0:
            return
        for each in gathered:
            parts = assignment.loaders.get(each.name)
            state = each.item._merge_states(parts) if parts else each.item.state_dict()
            whole = StateItem(each.name, each.item, state)
            self._state[each.name] = EncodedItem(whole, self._taken, self._names)

    def _replicated(self, differing: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The tensors that are taken from rank 0, and those that any rank may write."""
        main: dict[str, torch.Tensor] = {}
        divided: dict[str, torch.Tensor] = {}
        for name, item in self._state.items():
            main.update(item.plain)
            for key, tensor in item.replicated.items():
                if name in differing or tensor.nbytes <= _SMALL:
                    main[key] = tensor
                else:
                    divided[key] = tensor
        return main, divided


def _self_contained(items: Mapping[str, EncodedItem], file: str) -> tuple[dict[str, torch.Tensor], Node]:
    """The tensors and the document of a file that refers to no other."""
    tensors = {}
    sharded = {}
    for item in items.values():
        tensors.update(item.plain | item.replicated)
        sharded.update(item.sharded)
    document = {
        "items": {name: item.entry for name, item in items.items()},
        "sharded": {key: number for number, key in enumerate(sharded)},
        "layouts": [[[file, *shards.box_of(tensor)]] for tensor in sharded.values()],
    }
    return tensors | {key: shards.local(tensor) for key, tensor in sharded.items()}, document


def generators_file(states: list[dict[str, Any]]) -> StagedFile:
    """Every rank's generators. Each disk gets them all, so that any one disk can bring back a DDP run."""
    items = {"generators": EncodedItem(StateItem("generators", states), set(), {})}
    tensors, document = _self_contained(items, GENERATORS)
    staged = Staging().fill({GENERATORS: tensors})[GENERATORS]
    return StagedFile(staged.tensors, staged.data, document)


def assign(proposals: list[Proposal]) -> list[Assignment]:
    """Check that the ranks are saving the same thing, and give each distinct chunk one writer. Pure."""
    differing, unequal = _compare(proposals)
    chunks: list[set[int]] = [set() for _ in proposals]
    layouts = []
    for number in range(len(proposals[0].held)):
        writers = _writers([proposal.held[number] for proposal in proposals], number)
        for rank in writers.values():
            chunks[rank].add(number)
        layouts.append([[data_file("shard", rank), *box] for box, rank in writers.items()])
    loaders = {name: [proposal.loaders[name] for proposal in proposals] for name in proposals[0].loaders}
    others = [Assignment(differing, mine, layouts=[], loaders={}, unequal=[]) for mine in chunks[1:]]
    return [Assignment(differing, chunks[0], layouts, loaders, sorted(unequal)), *others]


def _compare(proposals: list[Proposal]) -> tuple[set[str], set[str]]:
    """The items whose tensors differ between ranks, and those that differ in any way."""
    first = proposals[0]
    differing = set()
    unequal = set()
    for rank, proposal in enumerate(proposals):
        for what, value in proposal.call.items():
            if value != first.call[what]:
                raise OutOfStep(
                    f"The ranks disagree about {what} in Checkpoints.save: rank 0 has {first.call[what]!r}, and "
                    f"rank {rank} has {value!r}. Give every rank the same."
                )
        for name, mine in proposal.digests.items():
            theirs = first.digests[name]
            if mine.layout != theirs.layout and (mine.is_rigid or theirs.is_rigid):
                raise BadValue(
                    f"state[{name!r}] has tensors of other names, shapes or types on rank {rank} than on rank 0. "
                    "Name what differs between ranks in per_rank."
                )
            if mine != theirs:
                unequal.add(name)
            if mine.layout != theirs.layout or mine.tensors != theirs.tensors:
                differing.add(name)
    return differing, unequal


def _writers(held: list[HeldChunk], turn: int) -> dict[shards.Box, int]:
    """A rank for each distinct chunk of one layout. Ranks that hold the same chunk take turns, layout by layout."""
    holders: dict[shards.Box, list[int]] = {}
    for rank, chunk in enumerate(held):
        if chunk.box.volume:
            holders.setdefault(chunk.box, []).append(rank)
    key, elements, _ = held[0]
    covered = sum(box.volume for box in holders)
    if covered != elements:
        remedy = "Call save on every rank of its mesh, outside nw.alone(), or name it in per_rank."
        raise unsavable(key, f"sharded, and these ranks hold {covered} of {elements} elements", remedy)
    return {box: ranks[turn % len(ranks)] for box, ranks in holders.items()}
