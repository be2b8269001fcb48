"""Passes over a loader that has a `state_dict` of its own, such as Mosaic's and litdata's."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import msgspec
from torch.utils.data import DataLoader

from . import libraries, workers
from .agreement import LoaderRank
from .batches import Share, digest
from .generators import derive
from .lockstep import in_lockstep
from .position import Cursor, Part, Position, StreamLayout
from .reading import StreamStep
from .sampling import length_of, share_length


class OwnStateSource:
    """The loader forms its batches and counts its epochs. A position has one cursor, which holds that state.

    The cursor counts steps. It is done if the state is from an epoch's end.
    """

    def __init__(self, loader: DataLoader[Any], member: LoaderRank, *, even: bool, split: bool) -> None:
        self._member = member
        self._even = even
        self.inner = workers.copy_of(loader)
        self._loader: Any = (
            loader.dataset.loader if isinstance(loader.dataset, libraries.Batches) else self.inner
        )
        self._is_elastic = libraries.splits_itself(loader.dataset)  # Any rank's state then serves all ranks.
        # If it is split, every rank reads all batches, and keeps its share.
        self.is_split = split and not self._is_elastic
        self._size = member.size if self.is_split else 1
        self._part = 0 if self.is_split else member.rank + 1
        self.origin: Any = None
        self.has_padded = False
        self._loaded: Cursor | None = None  # until the loader is given its state
        self._live: Position | None = None  # the position at which the loader itself stands
        self._last: Cursor | None = None  # after the latest step
        # Mosaic's loader cannot go back. So a pass that may be only a look at one batch is kept, to be replayed.
        self._look: tuple[tuple[int, int], list[StreamStep], Iterator[StreamStep]] | None = None

    def length(self) -> int | None:
        batches = length_of(self._loader)
        if batches is None:
            return None
        if not self.is_split:
            return self._member.mean_length() if self._even and self._member.lengths else batches
        return share_length(batches, 0 if self._even else self._member.rank, self._size)

    def ends_together(self) -> bool:
        return False

    def facts(self, at: Position) -> dict[str, Any]:
        return {}

    def batches_left(self, at: Position, length: int) -> int:
        return length - at.position * at.world_size // self._member.size

    def describe(self, origin: Any) -> str:
        epoch, position = origin
        return f"the samples of the loader's batch {position - 1} in epoch {epoch}"

    def own_epoch(self) -> None:
        return None

    def set_epoch(self, at: Position) -> None:
        """The loader counts its epochs itself."""

    def complete(self, at: Position) -> None:
        if self._last is None:
            cursor = self._loaded
        elif self._last.saved is None:  # Nothing is read ahead, so the state is taken only when it is needed.
            cursor = self._last._replace(saved=self._state())
        else:
            cursor = self._last
        if cursor and not at.position:  # It is an earlier epoch's.
            cursor = cursor._replace(samples=0, is_done=True)
        is_live = self._live and (at.epoch, at.position) == (self._live.epoch, self._live.position)
        if cursor and (is_live or not at.position):
            at.parts = {self._part: Part(cursors={0: cursor})}

    def adopt(self, at: Position) -> str | None:
        """Make a loaded position this rank's, or say why its epoch cannot be carried on."""
        self._look = self._last = self._live = self._loaded = None
        if not (at.parts or at.position):
            return None
        part = at.parts.get(self._part)
        is_resized = at.world_size != self._member.size
        if self._is_elastic and (is_resized or part is None):
            part = next(iter(at.parts.values()), None)
        cursor = part.cursors.get(0) if part else None
        if cursor is None or cursor.saved is None:
            return "the loader's own state was not saved for this rank" if at.position else None
        self._loaded = cursor
        at.parts = {self._part: Part(cursors={0: cursor})}
        if is_resized and at.position:
            if not (self._is_elastic or self.is_split):
                return f"it had {at.world_size} rank(s) and now has {self._member.size}, and it splits itself"
            _note_change(at)
        return None

    def batches(self, at: Position, *, is_exact: bool) -> Iterator[tuple[Any, Share]]:
        member = self._member
        start = at.epoch, at.position
        at.layout = at.layout or StreamLayout(self.is_split, workers=0, batch_size=1, shards=None)
        is_resumed = at.position > 0
        confers = member.size > 1 and (self.is_split or (self._even and not self._are_lengths_equal()))
        if self._look and self._look[0] == start:
            _, read, rest = self._look
        else:
            self._look = None  # Its workers end before the next ones start.
            read = []
            rest = self._read(at, is_resumed=is_resumed, takes_states=confers)
        self._look = start, read, rest
        steps = self._replayed(read, rest)
        if confers:
            steps = in_lockstep(member, steps, 1, None if self.is_split else lambda: _note_change(at))
        is_padding = False
        for step in steps:
            at.position += 1
            if at.position > start[1] + 1:
                self._look = None
            self._live = at
            if step.moved:
                _, self._last = step.moved[-1]
            is_padding = not step.real
            if at.skip:
                at.skip -= 1
            elif step.size:
                self.origin = at.epoch, at.position
                yield step.batch, Share.of_whole_batch(member.rank, is_real=not is_padding)
        self._look = None
        self.has_padded = is_exact and confers and self._even and any(member.exchange(is_padding))

    def _replayed(self, read: list[StreamStep], rest: Iterator[StreamStep]) -> Iterator[StreamStep]:
        """The steps that a look has `read`, and the rest. They are kept only while this may be a look too."""
        yield from read.copy()
        for step in rest:
            if self._look:
                read.append(step)
            else:
                read.clear()
            yield step

    def _are_lengths_equal(self) -> bool:
        lengths = set(self._member.exchange(length_of(self._loader)))
        return len(lengths) == 1 and None not in lengths

    def _read(self, at: Position, *, is_resumed: bool, takes_states: bool) -> Iterator[StreamStep]:
        if is_resumed and self._loaded and self._loaded.is_done:
            return
        count = self._loaded.samples if is_resumed and self._loaded else 0
        # Some loaders take the state of an epoch's end for the start of the next, so that end must be noted.
        length = None if at.layout and at.layout.is_changed else length_of(self._loader)
        rank = self._member.rank % self._size
        batches = self._open(at, is_resumed)
        while group := list(itertools.islice(batches, self._size)):
            count += len(group)
            cursor = Cursor(count, count == length, saved=self._state() if takes_states else None)
            is_real = rank < len(group)
            summary = digest(group) if self._size > 1 else 0
            size = int(is_real or self._even)
            yield StreamStep(group[rank % len(group)], True, size, int(is_real), summary, 0, [(0, cursor)])

    def _open(self, at: Position, is_resumed: bool) -> Iterator[Any]:
        self.inner.generator.manual_seed(derive(at.seed, at.epoch, self._part))
        loaded = self._loaded
        if loaded is None or self._last is not None:
            return workers.start(self.inner)
        self._loader.load_state_dict(pickle.loads(loaded.saved))
        batches = workers.start(self.inner)
        first = list(itertools.islice(batches, 1))
        if not (first or is_resumed):  # That was the empty rest of the epoch before.
            return workers.start(self.inner)
        return itertools.chain(first, batches)

    def _state(self) -> bytes:
        return pickle.dumps(self._loader.state_dict())


def _note_change(at: Position) -> None:
    if at.layout:
        at.layout = msgspec.structs.replace(at.layout, is_changed=True)
