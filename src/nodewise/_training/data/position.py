"""Where a loader stands in its epoch, and the plain data that a checkpoint holds of that."""

import pickle
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Struct, field

from ..._base.errors import BadValue
from .columns import Column
from .own_generators import as_text

Count = Annotated[int, msgspec.Meta(ge=0)]

_BY_RANK = "generators", "own_seeds"
_OPTIONAL = "cut_at", *_BY_RANK  # A state leaves these fields out while they are empty.


class Cursor(NamedTuple):
    """How far one piece of a stream has been handed out. A piece is a shard, or all that one worker reads."""

    samples: Count = 0
    is_done: bool = False
    # A recent sample's number, from 1, and its digest. They show whether a second reading is the same.
    marked: Count = 0
    mark: Count = 0
    # The dataset's own state after that many samples. It is a pickle here, and plain data in a state_dict.
    saved_at: Count = 0
    saved: Any = None
    span: Count = 0  # If not 0, the mark is of a list of so many samples. One alone may match by chance.


class Part(Struct, forbid_unknown_fields=True):
    """What may differ between ranks. Ranks that read the same order or stream all have part 0."""

    samples: Count = 0  # of a sampler's order
    data: Count | None = None  # a digest of what the data consists of
    order: Count | None = None  # a digest of the first of those samples
    cursors: dict[Count, Cursor] = field(default_factory=dict)  # by piece
    turn: Count = 0  # the worker whose batch comes next
    padding: Count = 0  # It is no longer used, but stored positions have it.
    columns: list[Column] = field(default_factory=list)  # of a dataset with an index


class StreamLayout(Struct, frozen=True, forbid_unknown_fields=True):
    """How a stream is read in this epoch."""

    is_split: bool
    workers: Count
    batch_size: Count
    shards: tuple[Count, ...] | None  # those that are dealt out to the readers, if the pieces are shards
    is_changed: bool = False  # whether the number of batches no longer tells how far each rank is
    alike: tuple[str, ...] = ()  # the generators that all ranks seed alike, for a stream that splits itself
    is_exact: bool = False  # whether it is an evaluation, for which every rank reads all shards


class Position(Struct, forbid_unknown_fields=True):
    """The oldest stored positions have only the first four fields."""

    seed: Count
    epoch: Count
    position: Count  # batches of this epoch that each rank has been through
    world_size: Count
    skip: Count = 0  # batches that are yet to be skipped
    is_at_end: bool = False  # whether the last batch of a sampler's epoch has been handed out
    layout: StreamLayout | None = None
    parts: dict[Count, Part] = field(default_factory=dict)
    cut_at: Count = 0  # the position at which the script last left an epoch for the next
    # These are the dataset's own, by rank and path.
    generators: dict[Count, dict[str, Any]] = field(default_factory=dict)
    # With workers, this is each rank's digest of those generators as they first were, from which they are seeded.
    own_seeds: dict[Count, Count] = field(default_factory=dict)

    def copy(self) -> "Position":
        """One that stays as it is while the pass goes on."""
        twin = msgspec.structs.replace(self)
        twin.parts = {
            number: msgspec.structs.replace(part, cursors=part.cursors.copy())
            for number, part in self.parts.copy().items()
        }
        return twin

    def start_of(self, epoch: int) -> "Position":
        return Position(
            self.seed, epoch, 0, self.world_size, self.skip, cut_at=self.cut_at, own_seeds=self.own_seeds
        )


def to_state(at: Position) -> dict[str, Any]:
    state = msgspec.structs.asdict(at)
    if at.layout:
        state["layout"] = msgspec.structs.asdict(at.layout)
    state["parts"] = {number: msgspec.structs.asdict(part) for number, part in at.parts.items()}
    state["generators"] = {
        rank: {path: as_text(each) for path, each in own.items()}
        for rank, own in at.generators.items()
        if own
    }
    for part in state["parts"].values():
        part["cursors"] = {piece: _as_list(cursor) for piece, cursor in part["cursors"].items()}
        part["columns"] = [list(column) for column in part["columns"]]
    return {name: value for name, value in state.items() if value or name not in _OPTIONAL}


def _as_list(cursor: Cursor) -> list[Any]:
    if cursor.saved is not None:
        cursor = cursor._replace(saved=pickle.loads(cursor.saved))
    return list(cursor)


def from_state(state: object) -> Position:
    try:
        at = msgspec.convert(state, Position, str_keys=_has_been_json(state))
    except msgspec.ValidationError as error:
        raise BadValue(
            f"{state!r:.200} is not the state of a prepared loader ({error}). Load what such a loader's "
            "state_dict() returned."
        ) from None
    for part in at.parts.values():
        for piece, cursor in part.cursors.items():
            if cursor.saved is not None:
                part.cursors[piece] = cursor._replace(saved=pickle.dumps(cursor.saved))
    return at


def _has_been_json(state: object) -> bool:
    if not isinstance(state, Mapping):
        return False
    numbered = [state.get(name) for name in ("parts", *_BY_RANK)]
    return any(isinstance(key, str) for each in numbered if isinstance(each, Mapping) for key in each)


def merge(states: list[dict[str, Any]]) -> dict[str, Any]:
    """One state that every rank can load, from each rank's own."""
    parts = {number: part for state in reversed(states) for number, part in state["parts"].items()}
    merged = {**states[0], "parts": parts}
    for name in _BY_RANK:
        by_rank = {rank: own for state in states for rank, own in state.get(name, {}).items()}
        if by_rank:
            merged[name] = by_rank
    return merged
