"""The loader that `prepare` returns: this rank's share of the data, and a position that can be saved."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..._base.arguments import whole_number
from ..._base.errors import BadValue
from ..._collective.protocol.rounds import to_all
from ..._collective.session import Session
from ..._devices import accelerators
from ..._watch import progress
from . import position, workers
from .agreement import LoaderRank, Vote, longest_if_alike
from .batches import Share, gather, to_device
from .indexed import IndexedSource
from .position import Position
from .streams import StreamSource

T = TypeVar("T")


class _EpochPhase(enum.Enum):
    """Where this process stands with the position's epoch."""

    READY = enum.auto()  # The next pass is over it, unless the position is at its end.
    NAMED = enum.auto()  # The script has asked for it by number, so the next pass is over it in any case.
    BEGUN = enum.auto()  # A pass over it has started, so the next pass is over the following one.


class HeldBatch(NamedTuple):
    """As text, it names a batch's samples. It is cheap to make, and does not hold the samples themselves."""

    describe: Callable[[Any], str]
    origin: Any

    def __str__(self) -> str:
        return self.describe(self.origin)


class PreparedLoader(DataLoader[T]):
    """Each pass over it is the next epoch. The first pass after `load_state_dict` carries on where that was.

    Its options (`batch_size`, `dataset`, `sampler` and so on) are those of the loader that it was made from.
    """

    _merge_states = staticmethod(position.merge)  # `Checkpoints` looks for this name.

    def __init__(
        self,
        loader: DataLoader[T],
        *,
        rank: int,
        world_size: int,
        device: torch.device,
        even: bool,
        seed: int,
        split: bool = True,
    ) -> None:
        if loader.num_workers and not getattr(loader, "in_order", True):
            raise BadValue(
                "prepare() cannot take a loader with in_order=False, because it could not tell which samples have "
                "been handed out. Leave in_order out. A larger prefetch_factor also evens out slow batches."
            )
        self._original = loader
        self._device = device
        self._even = even
        self._member = LoaderRank(rank, world_size)
        kind = StreamSource if isinstance(loader.dataset, IterableDataset) else IndexedSource
        self._source = kind(loader, self._member, even=even, split=split)
        self._own_epoch = self._source.own_epoch()  # what the sampler or the stream was last told
        self._at = Position(seed, self._own_epoch or 0, 0, world_size)
        self._phase = _EpochPhase.READY
        self._loads = 0  # how often a state has been loaded
        self._handed = 0  # batches since the last load, or since the start
        self._resumed: Position | None = None  # the last one that was loaded, if it was inside an epoch
        self._share: Share | None = None  # of the batch that the script holds
        # `Checkpoints` uses these, and the methods from `_where` to `_ignore_skips`, to get past bad numbers.
        self._data_rank = rank if split else None
        self._watch: Callable[[HeldBatch], object] | None = None  # It is called with each batch.
        self._left_out: set[tuple[int, int]] = set()
        self._ignores_skips = False
        self._saved_skip = 0  # in the state that was loaded last

    def __getattr__(self, name: str) -> Any:
        if name == "_original":
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
            return
        setattr(self._original, name, value)
        if name == "worker_init_fn":
            self._source.inner.worker_init_fn = workers.WorkerInit(value)
        elif name != "generator":  # The inner loader's own generator is seeded for each pass.
            setattr(self._source.inner, name, value)

    def __len__(self) -> int:
        length = self._source.length()
        if length is None:
            raise TypeError("This loader has no len(), because its stream or sampler has none.")
        return length

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # This is a generator, so that nothing starts before the first batch is wanted: `iter` may precede `resume`.
        is_on_cpu = self._device.type == "cpu"
        non_blocking = accelerators.of_type(self._device.type).is_asynchronous
        own = vars(self)  # Writing to this spares each batch our `__setattr__`.
        while True:
            loads = self._loads
            at = self._begin()
            batches = self._source.batches(at)
            is_catching_up = at.position > 0
            while loads == self._loads:  # Otherwise it has been rolled back to a checkpoint meanwhile.
                with progress.paused if is_catching_up or at.skip else progress.waiting_for_data:
                    batch, share = next(batches, (None, None))
                own["_share"] = share
                if share is None:
                    self._at = at.start_of(at.epoch + 1)
                    if self._phase is _EpochPhase.BEGUN:
                        self._phase = _EpochPhase.READY
                    return
                own["_at"] = at
                is_catching_up = False
                if self._left_out and self._where() in self._left_out:
                    continue
                own["_handed"] += 1
                if self._watch:
                    self._watch(self._held())
                if self._handed <= 2 and self._member.size > 1:
                    self._member.report_generators()
                progress.tick(progress.BATCH)
                yield batch if is_on_cpu else to_device(batch, self._device, non_blocking=non_blocking)
            del batches  # Its workers end before the next ones start.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position that was loaded for that epoch is kept."""
        if epoch != self._at.epoch or self._phase is _EpochPhase.BEGUN:
            self._leave_for(int(epoch))
        self._phase = _EpochPhase.NAMED

    def skip(self, batches: int) -> None:
        """Move past the next batches without loading them. Every rank must give the same number.

        It acts in the pass that is under way, or else in the next one, and goes on into the following epoch.
        """
        batches = whole_number(batches, "batches", 0)
        if self._handed or not self._ignores_skips:
            self._at.skip += batches

    def gather(self, values: Any) -> Any:
        """All ranks' values for this step, in the sampler's order and without the padding. Every rank must call it.

        `values` has a row for each sample of the batch just received: a tensor, a list, or a dict of them. If the
        ranks' values do not fit together, all raise. Raises `RankLost` if a rank is gone.
        """
        if self._share is None:
            raise BadValue("loader.gather() has no batch to go by. Call it inside the loop over this loader.")
        if not (self._even or self._member.size == 1 or self._source.ends_together()):
            raise BadValue(
                "loader.gather() needs the same number of steps on every rank, which even=False does not give. "
                "Leave even=False out: gather() removes the padding."
            )
        return gather(values, self._share)

    def state_dict(self) -> dict[str, Any]:
        """Where this rank stands, as plain data. It makes no collective call."""
        self._source.complete(self._at)
        return position.to_state(self._at)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        at = position.from_state(state)
        reason = self._source.adopt(at) if at.position else None
        if reason:
            self._member.warn_of_restart(at.epoch, reason)
        at.world_size = self._member.size
        self._saved_skip = at.skip
        self._ignores_skips = False
        if not (self._loads or self._handed):  # The script may call skip() before resume().
            at.skip = max(at.skip, self._at.skip)
        self._resumed = None
        if reason or not at.position:
            self._at = at.start_of(at.epoch)
        else:
            self._at = at
            if not at.is_at_end:
                self._resumed = at
        self._phase = _EpochPhase.READY
        self._loads += 1
        self._handed = 0

    def _where(self) -> tuple[int, int] | None:
        """The epoch and the number, from 0, of the batch that the script holds. They are the same on all ranks."""
        if self._share is None:
            return None
        return self._at.epoch, self._at.position - 1

    def _held(self) -> HeldBatch:
        return HeldBatch(self._source.describe, self._source.origin)

    def _samples(self) -> str:
        return str(self._held())

    def _leave_out(self, batches: Iterable[Iterable[int]]) -> None:
        """Never hand out these, which are as `_where` gave them. The loader's state does not hold them."""
        self._left_out.update((epoch, number) for epoch, number in batches)

    def _ignore_skips(self) -> None:
        """The state just loaded already has the script's `skip`, so none counts until a batch is handed out."""
        self._at.skip = self._saved_skip
        self._ignores_skips = True

    def _agree(self, ranks: Session, name: str) -> None:
        """Collective. Check that the ranks hold the same data, where it is for us to split."""
        self._member.name = name

        def vote() -> Vote:
            facts = {"kind": (type(self._source).__name__, self._source.is_split, self._even)}
            return Vote(facts | self._source.facts(self._at), self._source.length())

        if ranks.world_size > 1:
            self._source.longest = ranks.together("prepare(loader)", vote, to_all(longest_if_alike))
        if isinstance(self._source, StreamSource):
            self._source.compare_generators()

    def _batches_left(self) -> int | None:
        """In this epoch, if that is known."""
        length = self._source.length()
        return None if length is None else self._source.batches_left(self._at, length)

    def _begin(self) -> Position:
        """Settle the epoch and position of a new pass."""
        told = self._source.own_epoch()
        if told is not None and told != self._own_epoch:
            self.set_epoch(told)  # The script calls the sampler's or the stream's set_epoch itself.
        was_finished = self._at.is_at_end and self._phase is _EpochPhase.READY
        if was_finished or self._phase is _EpochPhase.BEGUN:
            self._leave_for(self._at.epoch + 1)
        self._phase = _EpochPhase.BEGUN
        self._source.set_epoch(self._at)
        self._own_epoch = self._source.own_epoch()
        return self._at

    def _leave_for(self, epoch: int) -> None:
        at = self._at
        if at is self._resumed and self._handed == 1 and not at.is_at_end:
            outcome = "that epoch restarts" if epoch == at.epoch else "the rest of that epoch is dropped"
            self._member.warn(
                f"The pass that carried on with epoch {at.epoch} was left after one batch, so {outcome}. To look at "
                "a batch, take it from the loader that you gave to prepare(), and not from the prepared one.",
                everyone=True,
            )
        self._at = at.start_of(epoch)
