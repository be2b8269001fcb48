"""Finds a rank's tensors, agrees who writes which, and copies them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..protocol import plan
from ..state import finite, gradients, optimizers, places, shards, ties
from ..state.codec import Node
from ..state.items import EXTRAS, GRADIENTS, StateItem, is_merged, parameter_names
from ..state.tensors import digest
from ..storage.manifest import GENERATORS, MAIN, data_file
from .agreement import Assignment, HeldChunk, Layout, Offer, Owners, Proposal, Settlement, Variant
from .encoded import EncodedItem, sample
from .staging import StagedFile, Staging
from .weights import Weights, parameter_rules

_SMALL = 4096  # bytes. Rank 0 writes such tensors, so that a small state needs few files.
_THOROUGH_EVERY = 8  # saves
_RESERVED_KEY = "__metadata__"  # No tensor of a safetensors file may have it.


@dataclass
class Memory:
    """What the saves of one `Checkpoints` pass on to the next."""

    saves: int = 0
    stages: places.Stages = field(default_factory=places.Stages)


class Snapshot:
    """This rank's state, still in the script's own tensors."""

    def __init__(
        self,
        state: Mapping[str, Any],
        per_rank: Mapping[str, Any],
        memory: Memory,
        extras: dict[str, Any],
        *,
        is_scaled: bool,
    ) -> None:
        # A prepared loader is saved as `state` wherever it is named, so that any number of ranks can load it.
        moved = {name: item for name, item in per_rank.items() if is_merged(item) and name not in state}
        live = [StateItem(name, item) for name, item in {**state, **moved}.items()]
        own = [StateItem(name, item) for name, item in per_rank.items() if name not in moved]
        self._memory = memory
        self._order = tuple(each.name for each in live)
        self._names = parameter_names([*live, *own])
        self._parameters = parameter_rules([*live, *own])
        unused = gradients.unused([*live, *own], self._names, is_scaled=is_scaled)
        live += [StateItem(GRADIENTS, unused), StateItem(EXTRAS, extras)]
        # Rank 0 makes their state from all ranks' parts.
        self._gathered = [each for each in live if is_merged(each.item) or optimizers.is_zero(each.item)]
        self._taken = {_RESERVED_KEY}
        own_taken = {_RESERVED_KEY}
        self._state = {
            e.name: EncodedItem(e, self._taken, self._names) for e in live if e not in self._gathered
        }
        self._per_rank = {each.name: EncodedItem(each, own_taken, self._names) for each in own}
        self._note_ties()
        self._apart: dict[str, Owners] = {}
        self._places: dict[str, places.Place] = {}
        self._meshes: dict[int, tuple[int, ...]] = {}  # by `id`, each one's ranks
        # These go into the shard files. Tensors that are cut up alike share one list of chunks, or the list would
        # grow as ranks x tensors.
        self._chunked = dict(sorted(pair for item in self._state.values() for pair in item.sharded.items()))
        self._layout_of = {key: self._layout(tensor) for key, tensor in self._chunked.items()}

    def _ranks_of(self, tensor: Any) -> tuple[int, ...]:
        mesh = tensor.device_mesh
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = shards.ranks_of(mesh)
        return self._meshes[id(mesh)]

    def _layout(self, tensor: Any) -> Layout:
        ranks = self._ranks_of(tensor)
        return tuple(tensor.shape), str(tensor.placements), tuple(tensor.device_mesh.shape), hash(ranks)

    def _note_ties(self) -> None:
        items = {f"state[{name!r}]": item for name, item in self._state.items() if name != GRADIENTS}
        items |= {f"per_rank[{name!r}]": item for name, item in self._per_rank.items()}
        loose = {label: item.live.state for label, item in items.items() if not item.live.is_rigid()}
        fixed = {label: item.live.state for label, item in items.items() if item.live.owns_memory()}
        for label, pairs in ties.find(loose, fixed).items():
            items[label].entry["ties"] = pairs

    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those that are saved as `state`, and as `per_rank`."""
        return self._order, tuple(self._per_rank)

    def proposal(self, call: dict[str, Any], world_size: int) -> Proposal:
        digests = {}
        if world_size > 1:
            thorough = self._memory.saves % _THOROUGH_EVERY == 0
            stages = self._memory.stages.by_address()
            for name, item in self._state.items():
                place = places.place_of(item.live, stages)
                digests[name] = item.digests(self._parameters, place, world_size, thorough=thorough)
        self._places = {name: each.place for name, each in digests.items()}
        loaders = {each.name: each.state for each in self._gathered if is_merged(each.item)}
        kinds = {"which items are loaders or ZeRO optimizers": sorted(each.name for each in self._gathered)}
        return Proposal(call | kinds, digests, loaders, self._held())

    def _held(self) -> dict[Layout, HeldChunk]:
        keys: dict[Layout, list[str]] = {}
        for key, layout in sorted(self._layout_of.items()):
            keys.setdefault(layout, []).append(key)
        held = {}
        for layout, alike in keys.items():
            tensor = self._chunked[alike[0]]
            held[layout] = HeldChunk(alike[0], digest(alike), tensor.numel(), shards.box_of(tensor))
        return held

    def offer(self, apart: dict[str, Owners], rank: int) -> Offer:
        """Gives the tensors of the items that differ between ranks keys of their own, in the shard files."""
        self._apart = apart
        variants = {}
        alike: dict[tuple[str, Layout], list[torch.Tensor]] = {}
        for name, owners in apart.items():
            item = self._state[name]
            whole = item.weight_keys(self._parameters)
            trained = set(item.replicated) if item.live.is_optimizer else whole
            owner_of = {key: min(self._ranks_of(tensor)) for key, tensor in item.sharded.items()}
            owner_of |= {key: owners.stage if key in whole else owners.variant for key in item.replicated}
            owner_of |= dict.fromkeys(item.plain, owners.variant)
            keys = {key: f"{key}@{owner}" for key, owner in owner_of.items()}
            weights = sorted(keys[key] for key in trained | set(item.sharded))
            layouts = {keys[key]: self._layout_of.pop(key) for key in item.sharded}
            for key, tensor in (
                item.replicated | item.plain if rank == owners.variant else item.replicated
            ).items():
                # Buffers are those of the owner alone, and any replica may write the rest.
                layouts[keys[key]] = tuple(tensor.shape), name, owner_of[key], key in item.plain, key in whole
            item.rename(keys)
            self._layout_of |= layouts
            self._chunked |= item.sharded | item.replicated | item.plain
            for key in weights if owners.has_namesake else ():
                alike.setdefault((name, layouts[key]), []).append(self._chunked[key])
            if rank == owners.variant:
                variants[name] = Variant(
                    item.entry | {"weights": weights, "place": self._places[name]}, layouts
                )
        values = {key: sample(tensors, thorough=True) for key, tensors in alike.items()}
        return Offer(self._held(), variants, apart, values)

    def divergence(self) -> str | None:
        """Looks at the script's own tensors, for a save that will make no copy."""
        items = self._state.values()
        weights = Weights(items, self._parameters)
        for item in items:
            for key, tensor in (item.replicated | item.sharded).items():
                problem = weights.problem_in(key, shards.local(tensor))
                if problem:
                    return problem
        return None

    def copy(
        self, staging: Staging, assignment: Assignment, settled: Settlement, rank: int, leaders: Sequence[int]
    ) -> dict[str, StagedFile]:
        """This rank's files, in memory that the script does not touch."""
        self._memory.saves += 1
        self._gather(assignment, rank)
        main, divided = self._replicated()
        keys = sorted(divided)
        own_file = data_file("rank", rank)
        parts = plan.parts_of(rank, leaders, [divided[key].nbytes for key in keys])
        files = {
            data_file("state", number): {keys[index]: divided[keys[index]] for index in part}
            for number, part in parts.items()
        }
        if settled.chunks.own:
            mine = (key for key, layout in self._layout_of.items() if layout in settled.chunks.own)
            files[data_file("shard", rank)] = {key: shards.local(self._chunked[key]) for key in mine}
        documents: dict[str, Node] = {}
        if self._per_rank:
            files[own_file], documents[own_file] = _self_contained(self._per_rank, own_file)
        if rank == 0:
            files[MAIN] = main
            documents[MAIN] = self._document(settled)
        staged = staging.fill(files)
        for file, document in documents.items():
            staged[file].document = document
        shared = Weights(self._state.values(), self._parameters)
        own = Weights(self._per_rank.values(), self._parameters)
        for file, each in staged.items():
            each.weights = own if file == own_file else shared
        return staged

    def _document(self, settled: Settlement) -> Node:
        items = {
            name: item.entry for name, item in self._state.items() if name in self._order or item.live.state
        }
        numbers = {layout: number for number, layout in enumerate(settled.chunks.lists)}
        return {
            "items": items | settled.entries,
            "sharded": {key: numbers[layout] for key, layout in (self._layout_of | settled.layouts).items()},
            "layouts": list(settled.chunks.lists.values()),
            finite.CHECKED: True,  # A save that fails the check is never committed.
        }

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

    def _replicated(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The tensors that are taken from rank 0, and those that any rank may write."""
        main: dict[str, torch.Tensor] = {}
        divided: dict[str, torch.Tensor] = {}
        gathered = {each.name for each in self._gathered}
        for name, item in self._state.items():
            if name in self._apart:
                continue
            main.update(item.plain)
            for key, tensor in item.replicated.items():
                if name in gathered or tensor.nbytes <= _SMALL:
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
