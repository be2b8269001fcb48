"""The loader that `prepare` returns: this rank's share of the data, and a position that can be saved."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..._base.arguments import whole_number
from ..._base.errors import BadValue
from ..._collective.protocol.rounds import to_all
from ..._collective.session import Session
from ..._devices import accelerators
from ..._watch import progress
from . import position, workers
from .agreement import Member, Vote, longest_if_alike
from .batches import Share, gather, to_device
from .indexed import IndexedSource
from .position import Position
from .streams import StreamSource

T = TypeVar("T")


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
        self._original, self._device, self._even = loader, device, even
        self._member = Member(rank, world_size)
        kind = StreamSource if isinstance(loader.dataset, IterableDataset) else IndexedSource
        self._source = kind(loader, self._member, even=even, split=split)
        self._own_epoch = self._source.own_epoch()  # what the sampler or the stream was last told
        self._at = Position(seed, self._own_epoch or 0, 0, world_size)
        self._begun = False  # whether a pass over this epoch has started in this process
        self._named = False  # whether the caller has asked for this epoch by number
        self._loads = 0
        self._handed = 0  # batches since the last load, or since the start
        self._resumed: Position | None = None  # the last one that was loaded, if it was inside an epoch
        self._share: Share | None = None  # of the batch that the script holds

    def __getattr__(self, name: str) -> Any:
        if name == "_original":
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
            return
        setattr(self._original, name, value)
        if name != "generator":
            setattr(
                self._source.inner, name, workers.WorkerInit(value) if name == "worker_init_fn" else value
            )

    def __len__(self) -> int:
        if (length := self._source.length()) is None:
            raise TypeError("This loader has no len(), because its stream or sampler has none.")
        return length

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # This is a generator, so that nothing starts before the first batch is wanted: `iter` may precede `resume`.
        while True:
            loads, at = self._loads, self._begin()
            batches, is_catching_up = self._source.batches(at), at.position > 0
            is_on_cpu = self._device.type == "cpu"
            non_blocking = accelerators.of_type(self._device.type).is_asynchronous
            own = vars(self)  # This spares each batch our `__setattr__`.
            while loads == self._loads:  # Otherwise it has been rolled back to a checkpoint meanwhile.
                with progress.paused if is_catching_up or at.skip else progress.waiting_for_data:
                    batch, own["_share"] = next(batches, (None, None))
                if self._share is None:
                    self._at, self._begun = at.start_of(at.epoch + 1), False
                    return
                own["_at"], own["_handed"], is_catching_up = at, self._handed + 1, False
                if self._handed <= 2 and self._member.size > 1:
                    self._member.report_generators()
                progress.tick(progress.BATCH)
                yield batch if is_on_cpu else to_device(batch, self._device, non_blocking=non_blocking)
            del batches  # Its workers end before the next ones start.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position that was loaded for that epoch is kept."""
        if epoch != self._at.epoch or self._begun:
            self._leave_for(int(epoch))
        self._begun, self._named = False, True

    def skip(self, batches: int) -> None:
        """Move past the next batches without loading them. Every rank must give the same number.

        It acts in the pass that is under way, or else in the next one, and goes on into the following epoch.
        """
        self._at.skip += whole_number(batches, "batches", 0)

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
        if not (self._loads or self._handed):  # The script may call skip() before resume().
            at.skip = max(at.skip, self._at.skip)
        self._at = at if at.position and not reason else at.start_of(at.epoch)
        self._resumed = at if self._at is at and not at.is_at_end else None
        self._begun = self._named = False
        self._loads, self._handed = self._loads + 1, 0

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
        length, at = self._source.length(), self._at
        return None if length is None else self._source.batches_left(at, length)

    def _begin(self) -> Position:
        """Settle the epoch and position of a new pass."""
        if (theirs := self._source.own_epoch()) not in (None, self._own_epoch):
            self.set_epoch(theirs or 0)  # The script calls the sampler's or the stream's set_epoch itself.
        if self._begun or (self._at.is_at_end and not self._named):
            self._leave_for(self._at.epoch + 1)
        self._begun, self._named = True, False
        self._source.set_epoch(self._at)
        self._own_epoch = self._source.own_epoch()
        return self._at

    def _leave_for(self, epoch: int) -> None:
        at = self._at
        if at is self._resumed and self._handed == 1 and not at.is_at_end:
            self._member.warn(
                f"The pass that carried on with epoch {at.epoch} was left after one batch, so "
                f"{'that epoch restarts' if epoch == at.epoch else 'the rest of that epoch is dropped'}. To look at "
                "a batch, take it from the loader that you gave to prepare(), and not from the prepared one.",
                everyone=True,
            )
        self._at = at.start_of(epoch)
