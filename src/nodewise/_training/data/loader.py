"""The loader that `prepare` returns: this rank's share of the data, and a position that can be saved."""

import contextlib
import copy
import enum
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, IterableDataset

from ..._base.arguments import whole_number
from ..._base.errors import BadValue
from ..._collective.protocol.rounds import to_all
from ..._collective.session import Session
from ..._devices import accelerators, torch_private
from ..._stopping import signals
from ..._watch import progress
from .. import updates
from . import libraries, position, workers
from .agreement import LoaderRank, Vote, cannot_carry_on, lengths_if_alike
from .batches import Share, gather, to_device
from .indexed import IndexedSource
from .own_generators import OwnGenerators
from .own_state import OwnStateSource
from .position import Position
from .streams import StreamSource
from .waiting import Waiting

T = TypeVar("T")

_MOST_LOOKS = 3  # A script that goes on taking one batch from each pass means to move on.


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


class _Save(NamedTuple):
    step: int
    is_resumed_step: bool


class _Look:
    """A first pass, for as long as it may be only a look at one batch. It holds what the loader goes back to."""

    def __init__(self, at: Position, phase: _EpochPhase) -> None:
        self.at = copy.deepcopy(at)
        self.phase = phase
        steps: list[None] = []  # The hook must not keep this object alive.
        self._steps = steps
        hook = register_optimizer_step_post_hook(lambda *_: None if steps else steps.append(None))
        weakref.finalize(self, hook.remove)

    def was_trained_on(self) -> bool:
        return bool(self._steps)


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
        shares: list[int] | None = None,
    ) -> None:
        if loader.num_workers and not getattr(loader, "in_order", True):
            raise BadValue(
                "prepare() cannot take a loader with in_order=False, because it could not tell which samples have "
                "been handed out. Leave in_order out. A larger prefetch_factor also evens out slow batches."
            )
        self._original = loader
        self._device = device
        self._even = even
        self._member = LoaderRank(rank, world_size, shares or list(range(world_size)))
        kind: type[IndexedSource | StreamSource | OwnStateSource] = IndexedSource
        if isinstance(loader.dataset, IterableDataset):
            kind = OwnStateSource if libraries.has_own_state(loader) else StreamSource
        self._source = kind(loader, self._member, even=even, split=split)
        # The source is in a cycle. If the collector ended persistent workers, it would close their queues first.
        weakref.finalize(self, torch_private.forget_workers, self._source.inner).atexit = False
        self._own_epoch = self._source.own_epoch()  # what the sampler or the stream was last told
        self._at = Position(seed, self._own_epoch or 0, 0, world_size)
        self._phase = _EpochPhase.READY
        self._is_epoch_named = False  # whether the script chose the latest pass's epoch
        self._loads = 0  # how often a state has been loaded
        self._handed = 0  # batches since the last load, or since the start
        # This is a loaded position, and why it cannot be carried on.
        self._obstacle: tuple[Position, str] | None = None
        self._look: _Look | None = None
        self._looks_left = _MOST_LOOKS  # It is 0 once a batch has been used, until the next load.
        self._latest_pass: Callable[[], object] = lambda: None
        self._has_gathered = False  # in this pass
        self._check_peers: Callable[[], None] | None = None  # It is called until the first pass has begun.
        self._share: Share | None = None  # of the batch that the script holds
        # `Checkpoints` uses these, and the methods from `_where` to `_ignore_skips`, to get past bad numbers.
        self._watch: Callable[[HeldBatch], object] | None = None  # It is called with each batch.
        self._left_out: set[tuple[int, int]] = set()
        self._ignores_skips = False
        self._saved_skip = 0  # in the state that was loaded last
        self._waiting = Waiting()
        self._follows_training = True  # A trainer that knows what it has fetched ahead turns this off.
        self._save: _Save | None = None  # while `Checkpoints` takes the state
        self._generators = OwnGenerators(
            None if kind is OwnStateSource else self._source.inner,
            rank,
            is_replayed=kind is StreamSource,
            is_shared=kind is StreamSource and self._source.is_split,
        )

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
            self._source.inner.worker_init_fn = workers.WorkerInit(value, self._original.collate_fn)
        elif name != "generator":  # The inner loader's own generator is seeded for each pass.
            setattr(self._source.inner, name, value)

    def __len__(self) -> int:
        length = self._source.length()
        if length is None:
            raise TypeError("This loader has no len(), because its stream or sampler has none.")
        return length

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = self._pass()
        self._latest_pass = weakref.ref(batches)
        return batches

    def _pass(self) -> Generator[Any, None, None]:
        # This is a generator, so that nothing starts before the first batch is wanted: `iter` may precede `resume`.
        is_on_cpu = self._device.type == "cpu"
        non_blocking = accelerators.of_type(self._device.type).is_asynchronous
        own = vars(self)  # Writing to this spares each batch our `__setattr__`.
        is_exact = self._even and self._member.size > 1 and not torch.is_grad_enabled()
        while True:
            loads = self._loads
            at = self._begin()
            batches = self._source.batches(at, is_exact=is_exact)
            is_catching_up = at.position > 0
            is_followed = self._follows_training and updates.is_watching() and torch.is_grad_enabled()
            waiting = self._waiting
            waiting.begin_pass(is_followed=is_followed)
            while loads == self._loads:  # Otherwise it has been rolled back to a checkpoint meanwhile.
                may_wait = is_followed and torch.is_grad_enabled()  # An evaluation may take some batches.
                fetch = waiting.begin_fetch(self._mark(at)) if may_wait else None
                with progress.saving if is_catching_up or at.skip else progress.waiting_for_data:
                    batch, share = next(batches, (None, None))
                own["_share"] = share
                if share is None:
                    waiting.cancel_fetch(fetch, is_exhausted=True)
                    self._end(at, is_exact)
                    return
                own["_at"] = at
                is_catching_up = False
                if self._left_out and self._where() in self._left_out:
                    waiting.cancel_fetch(fetch, is_exhausted=False)
                    continue
                own["_handed"] += 1
                if self._watch:
                    self._watch(self._held())
                if self._handed <= 2:
                    self._note_early_batch(batch)
                progress.tick(progress.BATCH)
                if not is_on_cpu:
                    batch = to_device(batch, self._device, non_blocking=non_blocking)
                if fetch:
                    waiting.end_fetch(fetch, batch)
                yield batch
            del batches  # Its workers end before the next ones start.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position that was loaded for that epoch is kept."""
        self._undo_look()
        if epoch != self._at.epoch or self._phase is _EpochPhase.BEGUN:
            self._at = self._at.start_of(int(epoch))
        self._phase = _EpochPhase.NAMED

    def skip(self, batches: int) -> None:
        """Move past the next batches without loading them. Every rank must give the same number.

        It acts in the pass that is under way, or else in the next one, and goes on into the following epoch.
        """
        batches = whole_number(batches, "batches", 0)
        if self._handed or not self._ignores_skips:
            self._at.skip += batches
            self._waiting.add_skip(batches)
            if self._look:
                self._look.at.skip += batches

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
        self._has_gathered = True
        return gather(values, self._share)

    def state_dict(self) -> dict[str, Any]:
        """Where this rank stands, as plain data. It makes no collective call."""
        if self._handed and self._latest_pass():  # It is saved inside the loop.
            self._count_as_used()
        if self._obstacle and self._obstacle[0] is self._at:
            raise cannot_carry_on(self._at.epoch, self._obstacle[1])
        if self._phase is not _EpochPhase.BEGUN or not self._handed:
            self._generators.look()
        # This is taken first, because a prefetcher's thread may move on at any moment.
        at = self._mark(self._at)
        is_untrained = bool(self._save and self._save.is_resumed_step)
        before = self._waiting.oldest(is_under_way=bool(self._latest_pass()), is_untrained=is_untrained)
        if self._has_cut_epoch():
            at.is_at_end = True
            at.generators = self._generators.states(is_mid_epoch=False, has_begun=True)
        elif before:
            at = before
        if not isinstance(self._source, OwnStateSource):
            self._source.complete(at)
        return position.to_state(at)

    def _mark(self, at: Position) -> Position:
        """A copy of the position, with what cannot be known of it later."""
        mark = at.copy()
        mark.generators = self._generators.states(
            is_mid_epoch=at.position > 0 and not at.is_at_end, has_begun=self._phase is _EpochPhase.BEGUN
        )
        if isinstance(self._source, OwnStateSource):
            self._source.complete(mark)
        return mark

    def _has_cut_epoch(self) -> bool:
        """Whether the script has left its pass in order to begin the next epoch, and not in order to stop.

        The two look alike. The signs are that it has left an epoch there before, or that its step counts epochs.
        """
        at = self._at
        is_left = self._phase is _EpochPhase.BEGUN and at.position > 0 and not self._latest_pass()
        if not is_left or self._is_epoch_named or isinstance(self._source, OwnStateSource):
            return False
        counts_epochs = self._save is not None and self._save.step == at.epoch + 1 and self._waiting.steps > 1
        return at.position == at.cut_at or (counts_epochs and not signals.is_stopping())

    def _saved_with(self, items: list[Any]) -> None:
        """These are the items of a `Checkpoints` that lists this loader."""
        for item in items:
            updates.watch(item)
        self._generators.listed = items

    @contextlib.contextmanager
    def _saving(self, step: int, *, is_resumed_step: bool) -> Iterator[None]:
        self._save = _Save(step, is_resumed_step)
        try:
            yield
        finally:
            self._save = None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        at = position.from_state(state)
        reason = self._source.adopt(at)
        # It is raised only when the pass begins, since the script may yet choose another epoch.
        self._obstacle = (at, reason) if reason else None
        at.world_size = self._member.size
        self._saved_skip = at.skip
        self._ignores_skips = False
        if not (self._loads or self._handed):  # The script may call skip() before resume().
            at.skip = max(at.skip, self._at.skip)
        self._generators.load(at.generators, is_mid_epoch=at.position > 0 and not at.is_at_end)
        self._waiting = Waiting()
        self._at = at if at.position else at.start_of(at.epoch)
        self._look = None
        self._looks_left = _MOST_LOOKS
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
            if self._check_peers:
                self._check_peers()
            facts = {"kind": (type(self._source).__name__, self._source.is_split, self._even)}
            return Vote(facts | self._source.facts(self._at), self._source.length())

        if ranks.world_size > 1:
            self._member.lengths = ranks.together("prepare(loader)", vote, to_all(lengths_if_alike))
        if isinstance(self._source, StreamSource):
            self._source.compare_generators()

    def _batches_left(self) -> int | None:
        """In this epoch, if that is known."""
        length = self._source.length()
        return None if length is None else self._source.batches_left(self._at, length)

    def _begin(self) -> Position:
        """Settle the epoch and position of a new pass."""
        if self._check_peers:  # The model may have been made after `prepare`.
            self._check_peers()
            self._check_peers = None
        self._undo_look()
        told = self._source.own_epoch()
        if told is not None and told != self._own_epoch:
            self.set_epoch(told)  # The script calls the sampler's or the stream's set_epoch itself.
        if self._looks_left:
            self._look = _Look(self._at, self._phase)
        self._is_epoch_named = self._phase is _EpochPhase.NAMED
        if self._phase is _EpochPhase.BEGUN:
            self._at.cut_at = self._at.position
        was_finished = self._at.is_at_end and self._phase is _EpochPhase.READY
        if was_finished or self._phase is _EpochPhase.BEGUN:
            self._at = self._at.start_of(self._at.epoch + 1)
        if self._obstacle and self._obstacle[0] is self._at:
            self._look = None
            raise cannot_carry_on(self._at.epoch, self._obstacle[1])
        self._has_gathered = False
        self._member.imbalance = None
        self._phase = _EpochPhase.BEGUN
        self._source.set_epoch(self._at)
        self._own_epoch = self._source.own_epoch()
        self._generators.begin_pass(is_mid_epoch=self._at.position > 0)
        return self._at

    def _end(self, at: Position, is_exact: bool) -> None:
        self._look = None
        if self._handed:
            self._count_as_used()
        self._at = at.start_of(at.epoch + 1)
        self._at.cut_at = 0
        if self._phase is _EpochPhase.BEGUN:
            self._phase = _EpochPhase.READY
        self._refuse_imbalance()
        if is_exact and self._source.has_padded and not self._has_gathered:
            raise BadValue(
                "This pass ran with gradients off, as an evaluation does, and counted some samples twice: its last "
                f"batches could not be dealt out to {self._member.size} ranks without padding. Collect each step's "
                "results with loader.gather(), which leaves the padding out, or prepare the loader with even=False."
            )

    def _refuse_imbalance(self) -> None:
        """It waits for the second batch, by which a script that knows of the padding has called `gather`."""
        if self._member.imbalance and not self._has_gathered:
            raise BadValue(
                "The ranks have shares of such different lengths that in this pass one would repeat its samples as "
                f"padding for {self._member.imbalance}. Give the ranks equal amounts, or give prepare() all of the "
                "data and leave out split=False. With even=False each rank ends at its own last batch."
            )

    def _note_early_batch(self, batch: Any) -> None:
        member = self._member
        if member.size > 1:
            member.report_generators(batch if self._source.is_split and torch.is_grad_enabled() else None)
        if self._handed > 1:
            self._refuse_imbalance()
            self._count_as_used()
        elif member.has_peers:
            member.report_batch(self._at.epoch, self._at.position, batch)

    def _count_as_used(self) -> None:
        self._look = None
        self._looks_left = 0

    def _undo_look(self) -> None:
        """Go back before a first pass that gave one batch, if the script neither trained on it nor saved in it."""
        look = self._look
        if look is None:
            return
        if look.was_trained_on():
            self._count_as_used()
            return
        self._look = None
        self._looks_left -= 1
        self._waiting = Waiting()
        self._at = look.at
        self._phase = look.phase
        self._handed = 0
