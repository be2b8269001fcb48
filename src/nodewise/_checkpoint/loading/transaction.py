"""Loads stored items into the script's objects, on all ranks or none.

Whatever can refuse comes first, and can be undone. Reading into the weights comes last, and needs no copy.
"""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ..._base.errors import BadValue
from ..._base.text import warn
from ..._collective.session import Session
from ..state import codec, generators, misfits, optimizers, shards, tensors, ties
from ..state.codec import Kept, Node
from ..state.items import StateItem
from ..state.tensor_file import dtype_named, parsing
from . import moments
from .in_place import InPlace
from .reader import Placer, TensorSource


class ItemLoad:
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
            raise does_not_fit(self.stored.home, self.label, misfit)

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


def load_all(
    ranks: Session,
    call: str,
    match: Callable[[], list[ItemLoad]],
    bring: Callable[[set[str]], None] | None,
    restore_generators: Callable[[], None] | None,
) -> None:
    loads: list[ItemLoad] = []
    needed: set[str] = set()
    first: dict[str, Any] = {}  # `ties.relink` fills these two.
    labels: dict[int, str] = {}
    together = partial(ranks.together, call)

    def each(action: Callable[[ItemLoad], object]) -> None:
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


def _with_reused_moments(loads: list[ItemLoad]) -> list[ItemLoad]:
    if any(moments.has_any(load.live) for load in loads):
        users = moments.memory_users(load.live for load in loads)
        for load in loads:
            load.reuse_moments(users)
    return loads


def _refuse_clashes(loads: list[ItemLoad]) -> None:
    """Raise if tensors that are one now, and cannot be replaced, were saved with different values."""
    seen: dict[object, tuple[ItemLoad, Node]] = {}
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
                raise does_not_fit(load.stored.home, load.label, misfit)


def _read_like(stored: TensorSource, node: Node, like: torch.Tensor) -> torch.Tensor:
    """This rank's part, on the CPU."""
    box = shards.box_of(like)
    values = torch.empty(box.shape, dtype=dtype_named(node["dtype"]), device="cpu")
    stored.read_box(node, box, values)
    return values


def _finish(loads: list[ItemLoad], labels: dict[int, str]) -> None:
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


def does_not_fit(home: object, label: str, misfit: str) -> BadValue:
    return BadValue(
        f"{label} does not match the checkpoint {home}: {misfit}. Nothing was loaded. Build it as it was saved, "
        "or use another folder and take what fits with load(folder, only=, strict=False)."
    )


def _put_back(live: StateItem, backup: Any) -> None:
    try:
        live.load(backup)
    except Exception as error:
        warn(f"After the failed resume, {live.name!r} also refused the state that it had before: {error!r}")
