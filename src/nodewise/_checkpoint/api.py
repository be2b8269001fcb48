"""`Checkpoints`: one way to save and resume, on shared, separate or mixed storage."""

import dataclasses
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from .._base.arguments import require, whole_number
from .._base.errors import BadValue, NodewiseError, OutOfStep
from .._base.exit_hooks import per_process
from .._base.text import warn
from .._collective import session
from .._collective.alone import inside_once
from .._schedulers.slurm import owner
from .._schedulers.slurm.controller import own_job
from .._stopping import signals
from .._stopping.requeue import after_requeue, before_requeue, note_progress
from .._watch import progress
from . import arguments
from .protocol import background, belonging, slurm_marker, starting_point, storage_groups
from .protocol.commit import Request, Writer
from .protocol.mirror import Mirror, mirror_of
from .protocol.recovery import Search
from .protocol.schedule import Schedule
from .protocol.standby import STARTS_LATE_THREADS
from .protocol.storage_groups import StorageGroups
from .storage import catalog, mounts
from .storage.catalog import Lineage, Rules
from .storage.disk import Disk
from .storage.remote import locate
from .storage.runs import Place, Run

require("torch", "torch", "nw.Checkpoints")
require("numpy", "torch", "nw.Checkpoints")

from .loading import one_process, restore  # noqa: E402
from .saving import advice, snapshot  # noqa: E402
from .saving.staging import StagedFile, Staging  # noqa: E402
from .state import generators, items  # noqa: E402

Location = str | os.PathLike[str]
Step = int | Literal["best"] | None

_lineages = per_process(dict[Path, Lineage]())  # of the run that last used each folder


class Checkpoints:
    """The checkpoints of a run, in `folder`: a shared one, or one on each node's own disk or in its memory.

    `state` names what is the same on all ranks or sharded across them. Its buffers and plain values are rank
    0's. `per_rank` names what differs. A value is anything with `state_dict` and `load_state_dict`, a prepared
    loader, a tensor, a generator, or a dict of plain data. Each rank's global generators are saved too.

    The last `keep` steps saved are kept, the multiples of `keep_every`, and with `best=("val_loss", "min")` the
    best. On separate disks, sharded and per-rank parts go to `copies` of them. A `mirror` is a shared folder or
    a URL that gets a copy at most every `mirror_every` seconds. Making one installs `should_stop`'s handlers.
    """

    __module__ = "nodewise"

    def __init__(
        self,
        folder: Location,
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        keep: int = 3,
        best: tuple[str, Literal["min", "max"]] | None = None,
        copies: int = 2,
        keep_every: int | None = None,
        mirror: Location | None = None,
        mirror_every: float = 600,
    ) -> None:
        self._folder = arguments.folder(folder)
        # The script's own dicts, not copies: it may put a new object under a name before the next save.
        self._state, self._per_rank = state, {} if per_rank is None else per_rank
        items.check(self._state, self._per_rank)
        every = None if keep_every is None else whole_number(keep_every, "keep_every", 1)
        self._rules = Rules(whole_number(keep, "keep", 1), arguments.best(best), every)
        self._copies = whole_number(copies, "copies", 1)
        self._mirror_every = arguments.seconds(mirror_every, "mirror_every")
        self._mirror_store = arguments.mirror(mirror, self._folder)
        self._in_memory = mounts.is_in_memory(self._folder)
        self._run = Run(Place.here(self._mirror_store.address() if self._mirror_store else None))
        self._staging, self._memory = Staging(), snapshot.Memory()
        self._schedule = Schedule()
        self._storage: StorageGroups | None = None
        self._writer: Writer | None = None
        self._mirror: Mirror | None = None
        self._lineage: Lineage | None = None
        self._save: background.Save | None = None
        self._start: int | None = None  # the step that this attempt resumed at
        self._said: set[str] = set()
        signals.install()
        before_requeue(background.wait_for_all)
        before_requeue(slurm_marker.flush)
        after_requeue(slurm_marker.flush)

    def save(self, step: int, *, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Wait for the previous save, copy the state and return. Writing and committing go on behind.

        Every rank must call it, with the same step. `metrics` are rank 0's. If the previous save failed, a value
        cannot be saved, or another live job saves to the folder, every rank raises that and nothing new is saved.
        If parameters or optimizer state are not finite, this save fails behind training, with `Diverged`.
        """
        with progress.paused:
            self._begin_save(_ranks("save"), step, metrics)
        progress.tick("save")

    def wait(self) -> None:
        """Return when every save is committed, with every copy synced, and the newest is in the mirror.

        A failed save is raised here on every rank, once. Raises `RankLost` if a rank went during the save.
        """
        with progress.paused:
            self._wait_for_save()
            if self._mirror:
                self._mirror.flush()

    def due(self, every: float | None = None) -> bool:
        """Whether `every` seconds have passed since the last save. Every rank must call it, and all agree.

        By default it is as often as keeps saving under 2% of the time, and at most every 5 s for a folder in
        memory, or 60 s for another.
        """
        ranks, every = _ranks("due"), None if every is None else arguments.seconds(every, "every")
        progress.tick("due")
        return self._schedule.is_due(ranks, every, in_memory=self._in_memory)

    def resume(self, *, step: Step = None, drop_per_rank: bool = False) -> int:
        """Load the newest whole checkpoint in the folder or the mirror, and return its step; 0 if there is none.

        `step` goes back to that one, unless an earlier attempt of this job has done so and has saved since.
        Every rank must call it, and all load the same or raise the same. If there are checkpoints and none is
        whole, it raises. With another world size, saved `per_rank` state is an error unless `drop_per_rank`.
        """
        with progress.paused:
            self._start = self._resume(_ranks("resume"), step, drop_per_rank)
        self._schedule.restart()
        progress.resumed(self._start)
        return self._start

    def steps(self) -> list[int]:
        """The steps that `resume` could load, in the order of saving. Every rank must call it. It checks files."""
        ranks = _ranks("steps")
        with progress.paused:
            self._agree(ranks, "steps", lambda: None)
            with Search(self._readable_storage(ranks)[0], self._mirror_store, restore.divergence) as search:
                if search.outage:
                    raise search.outage
                steps: dict[int, None] = {}
                for name in search.catalog:
                    if name.step not in steps and search.is_whole(name):
                        steps[name.step] = None
        return list(reversed(steps))

    def load(
        self, folder: Location, step: Step = None, *, only: Iterable[str] | None = None, strict: bool = True
    ) -> list[str]:
        """Start from another run: load the items of `state` that `only` names, or all, and nothing else.

        Every rank must call it. `folder` may be a mirror. With `strict=False`, tensors that are missing, extra or
        of another shape are skipped, and their paths are returned.
        """
        ranks = _ranks("load")
        with progress.paused:
            step, names, strict = self._agree(
                ranks, "load", lambda: (arguments.step(step), arguments.only(only), bool(strict))
            )
            if unknown := [name for name in names or () if name not in self._state]:
                raise BadValue(
                    f"only has {unknown[0]!r}, which is not in state. Give some of {list(self._state)}."
                )
            ranks.together("Checkpoints.load", lambda: locate(folder, "Checkpoints.load") and None)
            if isinstance(source := locate(folder, "Checkpoints.load"), Disk):
                storage = storage_groups.find_readable(ranks, source.folder)[0]
                search = Search(storage, None, restore.divergence, own_files=False)
            else:
                storage = self._find_storage(ranks)
                search = Search(storage, source, restore.divergence, own_files=False, has_disks=False)
            with search:
                if search.outage:
                    raise search.outage
                assembly = starting_point.asked_for(search, step)
                return restore.warm_start(assembly, self._state, names or list(self._state), strict=strict)

    @staticmethod
    def read(folder: Location, step: Step = None, *, only: Iterable[str] | None = None) -> dict[str, Any]:
        """The plain state dict of each name in `state`, or in `only`, on the CPU, with shards put together.

        It reads the newest whole checkpoint, or that of `step`, from one disk or a mirror. It is not collective.
        """
        store, wanted = locate(folder, "nw.Checkpoints.read"), arguments.step(step)
        names = arguments.only(only)
        with progress.paused:
            background.settle()
            return one_process.with_whole(store, wanted, partial(one_process.plain_state, names))

    def _begin_save(self, ranks: session.Session, step: int, metrics: object) -> None:
        """The part of a save that training waits for: agree on who writes what, copy it, and start the writer."""
        taken: list[snapshot.Snapshot] = []
        looked: list[float] = []

        def look() -> tuple[snapshot.Proposal, object]:
            self._get_ready()
            if self._mirror:
                self._mirror.check()
            self._schedule.restart()
            call = {
                "the step": whole_number(step, "step", 0),
                "the names in state": sorted(self._state),
                "the names in per_rank": sorted(self._per_rank),
                "keep, best and copies": (self._rules.keep, self._rules.best, self._copies),
                "keep_every": self._rules.keep_every,
                "whether there is a mirror": bool(self._mirror_store),
            }
            facts = call["the step"], secrets.token_hex(4), owner.attempt(), arguments.metrics(metrics)
            taken.append(snapshot.Snapshot(self._state, self._per_rank, self._memory))
            proposal = taken[0].proposal(call, ranks.world_size)
            looked.append(time.monotonic())
            return proposal, facts

        def assign(got: list[Any]) -> list[Any]:
            return [(each, got[0][1]) for each in snapshot.assign([proposal for proposal, _ in got])]

        assignment, (step, token, attempt, numbers) = ranks.together("Checkpoints.save", look, assign)
        storage, (state,) = self._find_storage(ranks), taken
        writer, pack = self._find_writer(storage, step), snapshot.generators_file
        self._schedule.since += time.monotonic() - looked[0]  # waiting for a late rank is no cost of saving
        origin = attempt | self._run.origin()
        request = Request(step, token, origin, *state.names(), numbers, generators.capture(), pack)
        staged: Mapping[str, StagedFile] | Exception = NodewiseError(
            f"The save of step {step} was interrupted."
        )
        try:
            staged = state.copy(self._staging, assignment, ranks.rank, storage.leaders)
        except Exception as error:  # a lack of memory, say: the others have gone on, and hear of it behind
            staged = error
        except BaseException:
            if ranks.tree:
                self._start_save(ranks, writer, request, staged)
            raise
        self._start_save(ranks, writer, request, staged)
        if storage.is_unshared and not STARTS_LATE_THREADS:
            background.settle()  # serving peers takes new threads, and the script may be about to end
        if ranks.rank == 0:
            is_perishable = storage.is_unshared or storage.in_memory
            is_at_risk = bool(is_perishable and own_job(os.environ) and not self._mirror)
            named = [*self._state.items(), *self._per_rank.items()]
            said = advice.for_save(
                named, assignment, self._rules, numbers, self._folder if is_at_risk else None
            )
            for message in said:
                if message not in self._said:
                    self._said.add(message)
                    warn(message)

    def _start_save(self, ranks: session.Session, writer: Writer, request: Request, staged: Any) -> None:
        # The work does not refer to this object, so a script that drops it gives up the folder when the save ends.
        schedule, since, start = self._schedule, self._schedule.since, self._start

        def work() -> None:
            try:
                writer.save(request, staged)
            finally:
                schedule.cost = time.monotonic() - since
            progress.saved(request.step)
            # Saving again what was resumed must not earn another requeue.
            if request.step != (writer.began_at if start is None else start):
                note_progress()

        schedule.cost = float("inf")
        self._save = background.Save(ranks, work)
        self._save.start()

    def _resume(self, ranks: session.Session, step: object, drop_per_rank: bool) -> int:
        wanted = self._agree(ranks, "resume", lambda: arguments.step(step))
        storage, is_writable = self._readable_storage(ranks)
        if not is_writable and ranks.rank == 0:  # now, and not only after hours of training
            warn(f"{self._folder} cannot be written by every rank, so a save there will fail.")
        facts = storage.decide("resume", lambda: (owner.attempt(), self._folder not in _lineages))
        wish, lineage = starting_point.Wish(wanted, *facts), self._lineage or _lineages.get(self._folder)
        lineage = lineage or Lineage(went_back_to=None if wanted is None else str(wanted))
        with Search(storage, self._mirror_store, restore.divergence) as search:
            if not search.outage:
                is_empty = not catalog.usable(search.catalog, ())
                belonging.pass_over(storage, search.others, self._mirror_store, is_empty=is_empty)
            assembly = starting_point.find(
                search, wish, self._rules, self._copies if is_writable else 1, lineage
            )
            if assembly:
                restore.resume(assembly, self._state, self._per_rank, drop_per_rank=drop_per_rank)
        self._lineage = _lineages[self._folder] = lineage
        lineage.seen = max([lineage.seen, *(name.sequence for name in search.catalog)])
        lineage.unusable = set(search.unusable)
        lineage.last_step = assembly.manifest.name.step if assembly else 0
        if self._writer:
            self._writer.forget()
        is_latest = wanted is None or starting_point.since_going_back(search.catalog, wish)
        if is_writable and is_latest and (mirror := self._find_mirror(storage)):
            mirror.after_resume(search, self._rules, lineage)
        return lineage.last_step

    def _wait_for_save(self) -> None:
        if self._save:
            self._save.wait()

    def _get_ready(self) -> None:
        self._wait_for_save()
        items.check(self._state, self._per_rank)
        if not self._writer:
            belonging.refuse_other_users(Disk(self._folder), self._mirror_store)

    def _agree(self, ranks: session.Session, method: str, checked: Any) -> Any:
        """Begins a call that reads. Returns the `checked` arguments, which must be the same on all ranks."""

        def look() -> object:
            self._get_ready()
            return checked(), bool(self._mirror_store)

        first, *others = ranks.together(f"Checkpoints.{method}", look)
        if (rank := next((rank for rank, each in enumerate(others, 1) if each != first), None)) is not None:
            raise OutOfStep(
                f"The ranks disagree about the mirror or the arguments in Checkpoints.{method}: rank 0 has "
                f"{first[0]!r}, and rank {rank} has {others[rank - 1][0]!r}. Give every rank the same."
            )
        background.settle()
        return first[0]

    def _find_storage(self, ranks: session.Session) -> StorageGroups:
        if not self._storage or self._storage.session.tree is not ranks.tree:
            storage = storage_groups.find(ranks, self._folder, in_memory=self._in_memory)
            self._storage = dataclasses.replace(storage, run=self._run)
            self._writer = None
        return self._storage

    def _readable_storage(self, ranks: session.Session) -> tuple[StorageGroups, bool]:
        usual_way = partial(self._find_storage, ranks)
        storage, is_writable = storage_groups.find_readable(ranks, self._folder, usual_way)
        return dataclasses.replace(storage, run=self._run), is_writable

    def _find_mirror(self, storage: StorageGroups) -> Mirror | None:
        if self._mirror_store:
            self._mirror = mirror_of(storage, self._mirror_store, self._mirror_every)
        return self._mirror

    def _find_writer(self, storage: StorageGroups, step: int) -> Writer:
        if not self._writer:
            if not self._lineage:
                # A job may open its folder twice. If its steps go back without a resume, this is another run.
                last = _lineages.get(self._folder)
                self._lineage = last if last and (last.last_step or 0) <= step else Lineage()
            if belonging.needs_look(storage, self._mirror_store):
                with Search(storage, self._mirror_store, restore.divergence) as search:
                    belonging.pass_over(storage, search.others, self._mirror_store, is_empty=False)
            behind = dataclasses.replace(storage, channel=background.CHANNEL)
            writer = Writer(behind, self._rules, self._copies, self._lineage)
            writer.claim(storage)
            self._writer, _lineages[self._folder] = writer, self._lineage
        self._writer.use(self._find_mirror(storage))
        return self._writer


def _ranks(method: str) -> session.Session:
    if inside_once():
        raise NodewiseError(
            f"Checkpoints.{method} was called inside once() or first(), where the other ranks cannot join it. "
            "Call it on every rank: it writes each part the right number of times by itself."
        )
    return session.current()
