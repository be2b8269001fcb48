"""Loads a checkpoint into the script's objects, on all ranks or none.

Whatever can refuse comes first, and can be undone. Reading into the weights comes last, and needs no copy.
"""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..._base.errors import BadValue
from ..._base.text import printable, warn
from ..._collective.session import Session
from ..protocol import plan
from ..protocol.recovery import Assembly
from ..state import codec, finite, generators, gradients, misfits, optimizers, shards, tensors, ties
from ..state.codec import Kept, Node
from ..state.items import EXTRAS, GRADIENTS, StateItem, is_merged, parameter_names
from ..state.misfits import name_difference
from ..state.tensor_file import dtype_named, parsing
from ..storage.manifest import GENERATORS, data_file
from . import moments, variants
from .foreign import ForeignReader
from .in_place import InPlace
from .reader import CheckpointReader, Placer, TensorSource

_Entries = Callable[
    [StateItem, Mapping[int, str]], Node
]  # gives an item's entry, given the parameters' names


class _Load:
    """One item, and its entry in a stored document. With `skipped`, what does not fit is listed there."""

    def __init__(
        self,
        live: StateItem,
        stored: TensorSource,
        entry: Node,
        argument: str,
        names: Mapping[int, str],
        *,
        casts: bool = False,
        skipped: list[str] | None = None,
        template: Any = None,
    ) -> None:
        self.live = live
        self.stored = stored
        self.label = f"{argument}[{live.name!r}]"
        self.value: Any = None  # what `read` has decoded
        self.reused: dict[str, tuple[Node, torch.Tensor]] = {}  # an optimizer's, which are filled last
        self._casts = casts
        with parsing(stored.path):
            if live.is_optimizer and "parameters" in entry:
                entry = self._for_optimizer(entry, names, skipped)
            elif skipped is not None:
                entry = self._without_misfits(entry, skipped)
            self._refuse(live.misfit(entry, casts=casts))
            self._node = entry["value"]
            self._template = template or live.template()
            self.ties = entry.get("ties")
            # The pairs that are read straight into live tensors, or None if the item must be decoded and given.
            self.direct = live.direct_targets(self._node)
            if self.direct:
                self.direct = [(node, like) for node, like in self.direct if not isinstance(node, Kept)]
            self.tensors = self.direct or list(codec.tensors_in(self._node, self._template))

    def _refuse(self, misfit: str | None) -> None:
        if misfit:
            raise _does_not_fit(self.stored.home, self.label, misfit)

    def _for_optimizer(self, entry: Node, names: Mapping[int, str], skipped: list[str] | None) -> Node:
        match = optimizers.Match(self.live.item, self.live.state, names, entry)
        if skipped is None:
            self._refuse(match.misfit() or match.changed_options())
            return match.renumbered(None)
        labels: list[str] = []
        entry = match.renumbered(labels)
        skipped += [f"{self.live.name}/{label}" for label in labels]
        return entry

    def _without_misfits(self, entry: Node, skipped: list[str]) -> Node:
        live = self.live
        paths: list[str] = []
        is_rigid = live.is_module or misfits.is_modules_state(live.item)
        node = misfits.without_misfits(entry["value"], live.state, live.name, paths, is_rigid=is_rigid)
        skipped += paths
        # Ties go by the parts' numbers, which hold only if nothing was left out.
        return {"value": node} if paths else entry

    def reuse_moments(self, users: Counter[int]) -> None:
        if moments.has_any(self.live) and not self.ties:
            with parsing(self.stored.path):
                self.reused = moments.reusable(self.live, self._node, self.tensors, users)

    def files(self, placer: Placer) -> set[str]:
        with parsing(self.stored.path):
            parts = [(node, placer.box(node, like)) for node, like in self.tensors]
            return {chunk.file for node, box in parts for chunk in self.stored.chunks(node, box)}

    def read(self, placer: Placer, first: dict[str, Any], labels: dict[int, str]) -> None:
        def load(reference: Node, like: Any) -> torch.Tensor:
            if reference["key"] in self.reused:
                _, moment = self.reused[reference["key"]]
                self.stored.check(reference, shards.box_of(moment))
                return moment
            tensor = placer.load(self.stored, reference, like)
            may_cast = self._casts and self.live.is_plain
            if may_cast and tensors.is_dense(like) and like.is_floating_point():
                return tensor.to(like.dtype)
            return tensor

        with parsing(self.stored.path):
            if self.direct is None:
                value = codec.decode(self._node, self._template, codec.keeping_ties(load))
                self.value = ties.relink(value, self.ties or [], first, labels)
            else:
                for node, tensor in self.direct:
                    self.stored.check(node, shards.box_of(tensor))

    def offer(self, undo: contextlib.ExitStack) -> None:
        """Give the state to an object that may refuse it."""
        if self.direct is None and not self.live.is_plain:
            undo.callback(_put_back, self.live, self.live.backup())
            self.live.load(self.value)

    def irreplaceable(self, state: Any) -> Iterator[tuple[Node, torch.Tensor]]:
        """The stored tensors that must end up in the very memory that this live state has for them."""
        if self.live.is_optimizer:  # It takes new tensors.
            return
        is_fixed = self.live.owns_memory() or misfits.is_modules_state(state)
        for node, like in self.direct or codec.tensors_in(self._node, state):
            is_alike = tensors.is_dense(like) and list(like.shape) == node["shape"]
            if is_alike and (is_fixed or tensors.is_weight(like)) and tensors.address(like):
                yield node, like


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

    def match() -> list[_Load]:
        stored = CheckpointReader(assembly.files)
        names = parameter_names([*live, *own])
        rank = storage.rank if same_size else None
        chooser = variants.Chooser(rank, names, elsewhere, may_drop=drop_per_rank, is_resume=True)
        parameters.update(gradients.parameters_of([*live, *own], names))
        with parsing(stored.path):
            entries = stored.document["items"]
            loads = [
                _Load(each, stored, chooser.entry(each, entries[each.name]), "state", names) for each in live
            ]
            for each in (StateItem(name, item) for name, item in added.items() if name in entries):
                entry = chooser.entry(each, entries[each.name])
                template = parameters if each.name == GRADIENTS else None
                loads.append(_Load(each, stored, entry, "state", names, template=template))
        if same_size and own:
            stored = CheckpointReader(assembly.files, data_file("rank", storage.rank))
            with parsing(stored.path):
                entries = stored.document["items"]
                loads += [_Load(each, stored, entries[each.name], "per_rank", names) for each in own]
        return loads

    storage.session.together(call, look)
    elsewhere = variants.held_elsewhere(storage.session, call, live)
    last = partial(_restore_generators, assembly) if same_size else None
    _restore(storage.session, call, match, assembly.bring, last)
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

    def match() -> list[_Load]:
        stored, entry_of = open_source()
        names = parameter_names(live.values())
        chooser = variants.Chooser(rank, names, elsewhere, may_drop=True, is_resume=False)
        loads = []
        for name in wanted:
            with parsing(stored.path):
                entry = chooser.entry(live[name], entry_of(live[name], names))
            listed = None if strict else skipped
            loads.append(_Load(live[name], stored, entry, "state", names, casts=True, skipped=listed))
        return loads

    ranks.together(call, lambda: live.update({name: StateItem(name, state[name]) for name in needed}))
    elsewhere = variants.held_elsewhere(ranks, call, list(live.values()))
    before = generators.capture()
    _restore(ranks, call, match, bring, None)
    generators.restore(before)  # A load_state_dict() may have drawn from them.
    return skipped


def _restore(
    ranks: Session,
    call: str,
    match: Callable[[], list[_Load]],
    bring: Callable[[set[str]], None] | None,
    restore_generators: Callable[[], None] | None,
) -> None:
    loads: list[_Load] = []
    needed: set[str] = set()
    first: dict[str, Any] = {}  # `ties.relink` fills these two.
    labels: dict[int, str] = {}
    together = partial(ranks.together, call)

    def each(action: Callable[[_Load], object]) -> None:
        together(lambda: [action(load) for load in loads])

    with _without_collector():
        together(lambda: loads.extend(_with_reused_moments(match())))
        placer = Placer(like for load in loads for _, like in load.tensors)
        each(lambda load: needed.update(load.files(placer)))
        if bring:
            bring(needed)
        each(lambda load: load.read(placer, first, labels))
        with contextlib.ExitStack() as undo:
            undo.callback(generators.restore, generators.capture())
            each(lambda load: load.offer(undo))
            together(lambda: _refuse_clashes(loads))
            # They come last among what may fail, since a load_state_dict() may draw from them.
            together(lambda: restore_generators() if restore_generators else None)
            undo.pop_all()
        together(lambda: _finish(loads, labels))


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """A large document is millions of small objects, none of them garbage, which it would visit again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _with_reused_moments(loads: list[_Load]) -> list[_Load]:
    if any(moments.has_any(load.live) for load in loads):
        users = moments.memory_users(load.live for load in loads)
        for load in loads:
            load.reuse_moments(users)
    return loads


def _refuse_clashes(loads: list[_Load]) -> None:
    """Raise if tensors that are one now, and cannot be replaced, were saved with different values."""
    seen: dict[object, tuple[_Load, Node]] = {}
    for load in sorted(loads, key=lambda load: load.live.is_plain):
        live = load.live
        # An object of the script's own class may have taken new tensors by now.
        is_own_class = live.owns_memory() and not live.is_rigid()
        for node, like in load.irreplaceable(live.item.state_dict() if is_own_class else live.state):
            other, theirs = seen.setdefault(tensors.view(like), (load, node))
            is_same = other.stored is load.stored and theirs["key"] == node["key"]
            gives_way = live.is_plain and not other.live.is_plain
            if is_same or gives_way:
                continue
            with parsing(load.stored.path):
                their_values = _read_like(other.stored, theirs, like)
                own_values = _read_like(load.stored, node, like)
            if not tensors.are_equal(their_values, own_values):
                misfit = f"{node['key']!r} and {theirs['key']!r} are tied now, and were saved with different values"
                raise _does_not_fit(load.stored.home, load.label, misfit)


def _read_like(stored: TensorSource, node: Node, like: torch.Tensor) -> torch.Tensor:
    """This rank's part, on the CPU."""
    box = shards.box_of(like)
    values = torch.empty(box.shape, dtype=dtype_named(node["dtype"]), device="cpu")
    stored.read_box(node, box, values)
    return values


def _finish(loads: list[_Load], labels: dict[int, str]) -> None:
    with torch.no_grad():
        for load in loads:
            for node, tensor in load.direct or load.reused.values():
                load.stored.fill(node, tensor)
        plain = [load for load in loads if load.live.is_plain]
        if plain:
            fixed = {load.label: load.live.state for load in loads if load.live.owns_memory()}
            in_place = InPlace(fixed, labels)
            for load in plain:
                in_place.restore_item(load.live.item, load.value, knows_ties=load.ties is not None)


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
        raise _does_not_fit(home, "state", difference)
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
        raise _does_not_fit(home, "per_rank", difference)


def _does_not_fit(home: object, label: str, misfit: str) -> BadValue:
    return BadValue(
        f"{label} does not match the checkpoint {home}: {misfit}. Nothing was loaded. Build it as it was saved, "
        "or use another folder and take what fits with load(folder, only=, strict=False)."
    )


def _put_back(live: StateItem, backup: Any) -> None:
    try:
        live.load(backup)
    except Exception as error:
        warn(f"After the failed resume, {live.name!r} also refused the state that it had before: {error!r}")
