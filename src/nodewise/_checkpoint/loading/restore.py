"""Loads a checkpoint into the script's objects, on all ranks or none.

Whatever can refuse comes first, and can be undone. Reading into the weights comes last, and needs no copy.
"""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ..._base.errors import BadValue
from ..._base.text import warn
from ..protocol import plan
from ..protocol.recovery import Assembly
from ..state import codec, finite, generators, misfits, optimizers, shards, tensors, ties
from ..state.codec import Kept, Node
from ..state.items import StateItem, is_merged, parameter_names
from ..state.misfits import name_difference
from ..state.tensor_file import dtype_named, parsing
from ..storage.manifest import GENERATORS, data_file
from . import moments
from .in_place import InPlace
from .reader import CheckpointReader, Placer


class _Load:
    """One item, and its entry in a stored document. With `skipped`, what does not fit is listed there."""

    def __init__(
        self,
        live: StateItem,
        stored: CheckpointReader,
        argument: str,
        names: Mapping[int, str],
        *,
        casts: bool = False,
        skipped: list[str] | None = None,
    ) -> None:
        self.live = live
        self.stored = stored
        self.label = f"{argument}[{live.name!r}]"
        self.value: Any = None  # what `read` has decoded
        self.is_regrouped = False
        self.reused: dict[str, tuple[Node, torch.Tensor]] = {}  # an optimizer's, which are filled last
        self._casts = casts
        with parsing(stored.path):
            entry = stored.document["items"][live.name]
            if live.is_optimizer and "parameters" in entry:
                entry = self._for_optimizer(entry, names, skipped)
            elif skipped is not None:
                entry = self._without_misfits(entry, skipped)
            self._refuse(live.misfit(entry, casts=casts))
            self._node = entry["value"]
            self._template = live.template()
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
        self.is_regrouped = match.is_regrouped()
        if skipped is None:
            self._refuse(match.misfit())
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
) -> None:
    """Collective."""
    storage = assembly.storage
    manifest = assembly.manifest
    same_size = manifest.world_size == storage.session.world_size
    # A prepared loader is saved as `state` wherever it is named.
    loaders = {name for name, item in per_rank.items() if is_merged(item)}
    moved = {name for name in loaders if name in manifest.state and name not in state}
    state = {**state, **{name: item for name, item in per_rank.items() if name in moved}}
    per_rank = {name: item for name, item in per_rank.items() if name not in moved}

    def match() -> list[_Load]:
        _check_names(assembly, state, per_rank, drop_per_rank)
        live = [StateItem(name, item) for name, item in state.items()]
        own = [StateItem(name, item) for name, item in per_rank.items()]
        stored = CheckpointReader(assembly.files)
        names = parameter_names([*live, *own])
        loads = [_Load(each, stored, "state", names) for each in live]
        if same_size and own:
            stored = CheckpointReader(assembly.files, data_file("rank", storage.rank))
            loads += [_Load(each, stored, "per_rank", names) for each in own]
        return loads

    _restore(assembly, "Checkpoints.resume", match, with_generators=same_size)
    if not same_size:
        generators.reseed(manifest.name.step, storage.rank)
        if storage.rank == 0:
            dropped = f", and per_rank {list(manifest.per_rank)} is dropped" if manifest.per_rank else ""
            warn(
                f"Step {manifest.name.step} was saved with a world size of {manifest.world_size}, and now it is "
                f"{storage.session.world_size}. The random generators are reseeded{dropped}."
            )


def warm_start(assembly: Assembly, state: Mapping[str, Any], only: list[str], *, strict: bool) -> list[str]:
    """Collective. Returns the paths of what was skipped."""
    skipped = [name for name in only if name not in assembly.manifest.state]
    if skipped and (strict or skipped == only):
        raise BadValue(
            f"The checkpoint {assembly.files} has no item {skipped[0]!r}. Nothing was loaded. Name some of "
            f"{list(assembly.manifest.state)} in only."
        )
    wanted = [name for name in only if name not in skipped]

    def match() -> list[_Load]:
        # Modules that are not loaded still give an optimizer's parameters their names.
        needed = (name for name, item in state.items() if name in wanted or isinstance(item, torch.nn.Module))
        live = {name: StateItem(name, state[name]) for name in needed}
        stored = CheckpointReader(assembly.files)
        names = parameter_names(live.values())
        listed = None if strict else skipped
        return [_Load(live[name], stored, "state", names, casts=True, skipped=listed) for name in wanted]

    before = generators.capture()
    _restore(assembly, "Checkpoints.load", match, with_generators=False)
    generators.restore(before)  # A load_state_dict() may have drawn from them.
    return skipped


def _restore(
    assembly: Assembly, call: str, match: Callable[[], list[_Load]], *, with_generators: bool
) -> None:
    loads: list[_Load] = []
    needed: set[str] = set()
    first: dict[str, Any] = {}  # `ties.relink` fills these two.
    labels: dict[int, str] = {}
    together = partial(assembly.storage.session.together, call)

    def each(action: Callable[[_Load], object]) -> None:
        together(lambda: [action(load) for load in loads])

    with _without_collector():
        together(lambda: loads.extend(_with_reused_moments(match())))
        placer = Placer(like for load in loads for _, like in load.tensors)
        each(lambda load: needed.update(load.files(placer)))
        assembly.bring(needed)
        each(lambda load: load.read(placer, first, labels))
        with contextlib.ExitStack() as undo:
            undo.callback(generators.restore, generators.capture())
            each(lambda load: load.offer(undo))
            together(lambda: _refuse_clashes(loads))
            # They come last among what may fail, since a load_state_dict() may draw from them.
            together(lambda: _restore_generators(assembly) if with_generators else None)
            undo.pop_all()
        together(lambda: _finish(loads, labels))
    for load in loads:
        if load.is_regrouped and assembly.storage.rank == 0:
            warn(
                f"{load.label} has its parameters in other groups than were saved. Each parameter has its own state. "
                "Check each group's learning rate, and any schedule's."
            )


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


def _read_like(stored: CheckpointReader, node: Node, like: torch.Tensor) -> torch.Tensor:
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
