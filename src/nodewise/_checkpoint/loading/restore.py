"""Matches the script's items with those of a checkpoint or another tool's files, for `resume` and `load`."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..._base.errors import BadValue
from ..._base.text import printable, warn
from ..._collective.session import Session
from ..protocol import plan
from ..protocol.recovery import Assembly
from ..state import codec, finite, generators, gradients
from ..state.codec import Node
from ..state.items import EXTRAS, GRADIENTS, StateItem, is_merged, parameter_names
from ..state.misfits import name_difference
from ..state.tensor_file import parsing
from ..storage.manifest import GENERATORS, data_file
from . import variants
from .foreign import ForeignReader
from .reader import CheckpointReader, TensorSource
from .transaction import ItemLoad, does_not_fit, load_all

# It gives an item's entry, given the parameters' names.
_Entries = Callable[[StateItem, Mapping[int, str]], Node]


def divergence(assembly: Assembly) -> str | None:
    """Collective: what is not finite in a checkpoint, if its save did not check that. Ranks share the reading."""
    rank = assembly.storage.rank

    def look() -> str | None:
        if finite.was_checked(assembly.files):
            return None
        return finite.stored_problem(assembly.files, plan.first_held_by(rank, assembly.held))

    problems = assembly.storage.step("resume from the checkpoints", look)
    return next(filter(None, problems), None)


def resume(
    assembly: Assembly, state: Mapping[str, Any], per_rank: Mapping[str, Any], *, drop_per_rank: bool
) -> dict[str, Any]:
    """Collective. Returns the extras that the save added."""
    storage = assembly.storage
    manifest = assembly.manifest
    same_size = manifest.world_size == storage.session.world_size
    # A prepared loader is saved as `state` wherever it is named.
    loaders = {name for name, item in per_rank.items() if is_merged(item)}
    moved = {name for name in loaders if name in manifest.state and name not in state}
    state = {**state, **{name: item for name, item in per_rank.items() if name in moved}}
    per_rank = {name: item for name, item in per_rank.items() if name not in moved}

    call = "Checkpoints.resume"
    live: list[StateItem] = []
    own: list[StateItem] = []
    added: dict[str, dict[str, Any]] = {GRADIENTS: {}, EXTRAS: {}}
    parameters: dict[str, torch.Tensor] = {}

    def look() -> None:
        _check_names(assembly, state, per_rank, drop_per_rank)
        live.extend(StateItem(name, item) for name, item in state.items())
        own.extend(StateItem(name, item) for name, item in per_rank.items())

    def match() -> list[ItemLoad]:
        stored = CheckpointReader(assembly.files)
        names = parameter_names([*live, *own])
        rank = storage.rank if same_size else None
        chooser = variants.Chooser(rank, names, elsewhere, may_drop=drop_per_rank, is_resume=True)
        parameters.update(gradients.parameters_of([*live, *own], names))
        with parsing(stored.path):
            entries = stored.document["items"]
            loads = [
                ItemLoad(each, stored, chooser.entry(each, entries[each.name]), "state", names)
                for each in live
            ]
            for each in (StateItem(name, item) for name, item in added.items() if name in entries):
                entry = chooser.entry(each, entries[each.name])
                template = parameters if each.name == GRADIENTS else None
                loads.append(ItemLoad(each, stored, entry, "state", names, template=template))
        if same_size and own:
            stored = CheckpointReader(assembly.files, data_file("rank", storage.rank))
            with parsing(stored.path):
                entries = stored.document["items"]
                loads += [ItemLoad(each, stored, entries[each.name], "per_rank", names) for each in own]
        return loads

    storage.session.together(call, look)
    elsewhere = variants.held_elsewhere(storage.session, call, live)
    last = partial(_restore_generators, assembly) if same_size else None
    load_all(storage.session, call, match, assembly.bring, last)
    for label in added[GRADIENTS].keys() & parameters.keys():
        parameters[label].grad = added[GRADIENTS][label]
    if not same_size:
        generators.reseed(manifest.name.step, storage.rank)
        if storage.rank == 0:
            dropped = f", and per_rank {list(manifest.per_rank)} is dropped" if manifest.per_rank else ""
            warn(
                f"Step {manifest.name.step} was saved with a world size of {manifest.world_size}, and now it is "
                f"{storage.session.world_size}. The random generators are reseeded{dropped}."
            )
    return added[EXTRAS]


def warm_start(assembly: Assembly, state: Mapping[str, Any], only: list[str], *, strict: bool) -> list[str]:
    """Collective. Returns the paths of what was skipped."""
    skipped = [name for name in only if name not in assembly.manifest.state]
    if skipped and (strict or skipped == only):
        raise BadValue(
            f"The checkpoint {assembly.files} has no item {skipped[0]!r}. Nothing was loaded. Name some of "
            f"{list(assembly.manifest.state)} in only."
        )
    ranks = assembly.storage.session
    rank = ranks.rank if assembly.manifest.world_size == ranks.world_size else None

    def open_source() -> tuple[TensorSource, _Entries]:
        stored = CheckpointReader(assembly.files)
        return stored, lambda live, _: stored.document["items"][live.name]

    wanted = [name for name in only if name not in skipped]
    return skipped + _load(ranks, open_source, assembly.bring, state, wanted, rank, strict=strict)


def from_other_tool(
    ranks: Session, source: Path, state: Mapping[str, Any], only: list[str] | None, *, strict: bool
) -> list[str]:
    """Collective. A source that names no item holds one model's weights, and only that model is loaded."""
    opened: list[ForeignReader] = []
    ranks.together("Checkpoints.load", lambda: opened.append(ForeignReader(source)))
    (stored,) = opened
    asked = only or list(state)
    absent = [name for name in asked if not stored.has(name)]
    models = [name for name in absent if isinstance(state[name], torch.nn.Module)]
    if absent == asked and not only and len(models) == 1:
        asked = models
        absent = []
    elif len(models) == 1:
        absent.remove(models[0])
    if absent and (strict or absent == asked):
        raise BadValue(
            printable(f"{source} has no item {absent[0]!r}. Nothing was loaded. Name what it has in only.")
        )
    wanted = [name for name in asked if name not in absent]
    return absent + _load(ranks, lambda: (stored, stored.entry), None, state, wanted, None, strict=strict)


def _load(
    ranks: Session,
    open_source: Callable[[], tuple[TensorSource, _Entries]],
    bring: Callable[[set[str]], None] | None,
    state: Mapping[str, Any],
    wanted: list[str],
    rank: int | None,
    *,
    strict: bool,
) -> list[str]:
    """`rank` is None unless the source was saved by as many ranks."""
    call = "Checkpoints.load"
    skipped: list[str] = []
    # Modules that are not loaded still give an optimizer's parameters their names.
    needed = [name for name, item in state.items() if name in wanted or isinstance(item, torch.nn.Module)]
    live: dict[str, StateItem] = {}

    def match() -> list[ItemLoad]:
        stored, entry_of = open_source()
        names = parameter_names(live.values())
        chooser = variants.Chooser(rank, names, elsewhere, may_drop=True, is_resume=False)
        loads = []
        for name in wanted:
            with parsing(stored.path):
                entry = chooser.entry(live[name], entry_of(live[name], names))
            listed = None if strict else skipped
            loads.append(ItemLoad(live[name], stored, entry, "state", names, casts=True, skipped=listed))
        return loads

    ranks.together(call, lambda: live.update({name: StateItem(name, state[name]) for name in needed}))
    elsewhere = variants.held_elsewhere(ranks, call, list(live.values()))
    before = generators.capture()
    load_all(ranks, call, match, bring, None)
    generators.restore(before)  # A load_state_dict() may have drawn from them.
    return skipped


def _restore_generators(assembly: Assembly) -> None:
    stored = CheckpointReader(assembly.files, GENERATORS)
    with parsing(stored.path):
        node = stored.document["items"]["generators"]["value"][assembly.storage.rank]
        generators.restore(codec.decode(node, None, lambda reference, _: stored.whole(reference)))


def _check_names(assembly: Assembly, state: Collection[str], per_rank: Collection[str], drop: bool) -> None:
    home = assembly.files
    manifest = assembly.manifest
    size = assembly.storage.session.world_size
    difference = name_difference(manifest.state, state)
    if difference:
        raise does_not_fit(home, "state", difference)
    if manifest.world_size != size and drop:
        return
    if manifest.world_size != size and manifest.per_rank:
        raise BadValue(
            f"The checkpoint {home} has per_rank {list(manifest.per_rank)} for {manifest.world_size} ranks, and "
            f"this job has {size}. Run it on {manifest.world_size}, or call resume(drop_per_rank=True). A loader "
            "from nw.prepare keeps its position on any number of ranks."
        )
    saved = [name for name in manifest.per_rank if name in per_rank or not drop]
    difference = name_difference(saved, per_rank)
    if difference:
        raise does_not_fit(home, "per_rank", difference)
