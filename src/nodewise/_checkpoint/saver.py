"""The part of a save that training waits for: agree on who writes what, copy it, and start the rest behind."""

import contextlib
import dataclasses
import math
import secrets
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from .._base.arguments import whole_number
from .._base.errors import BadValue, Diverged, NodewiseError
from .._base.text import warn
from .._collective.session import Session
from .._lease import owner
from .._schedulers import current
from .._stopping.requeue import note_progress
from .._watch import progress
from . import arguments
from .loading import restore
from .protocol import background, belonging
from .protocol.commit import Committer, SaveRequest, diverged
from .protocol.recovery import Search
from .protocol.schedule import Schedule
from .protocol.storage_groups import StorageGroups
from .run_folder import RunFolder
from .saving import advice, agreement, snapshot
from .saving.staging import StagedFile, Staging
from .setbacks import Setbacks
from .state import generators, gradients, items
from .state.unlisted import Unlisted
from .storage.disk import Disk
from .storage.manifest import PLAIN_VERSION, VERSION
from .storage.remote import Unreachable


class _Facts(NamedTuple):
    """What all ranks take from rank 0."""

    step: int
    token: str
    attempt: dict[str, Any]
    metrics: dict[str, float]


class _Agreement(NamedTuple):
    state: snapshot.Snapshot
    assignment: agreement.Assignment
    settled: agreement.Settlement
    facts: _Facts
    ready_at: float  # when this rank began to wait for the others


class Saver:
    """It holds the script's own dicts, and not copies, since a new object may be put under a name between saves."""

    def __init__(
        self, folder: RunFolder, state: Mapping[str, Any], per_rank: Mapping[str, Any], skip_bad: int
    ) -> None:
        self.schedule = Schedule()
        self._folder = folder
        self._state = state
        self._per_rank = per_rank
        listed = [*state.values(), *per_rank.values()]
        gradients.watch(listed)
        for loader in filter(items.is_merged, listed):
            loader._saved_with(listed)
        self._unlisted = Unlisted(state, per_rank)
        self._setbacks = Setbacks(state, per_rank, skip_bad)
        self._staging = Staging()
        self._memory = snapshot.Memory()
        self._committer: Committer | None = None
        self._save: background.BackgroundSave | None = None
        self._resumed_at: int | None = None
        self._said: set[str] = set()

    def wait(self) -> None:
        """Raises the last save's error, the first time only."""
        if self._save:
            self._save.wait()

    def get_ready(self, *, is_saving: bool = False) -> None:
        """Every collective call but `due` begins with this."""
        self.wait()
        items.check(self._state, self._per_rank)
        if self._committer:
            return
        mirror = self._folder.mirror_store
        belonging.refuse_other_users(Disk(self._folder.path), None if is_saving else mirror)
        if is_saving and mirror and self._resumed_at is None:  # Otherwise the resume has checked it.
            try:
                belonging.before_save(mirror, partial(belonging.refuse_other_users, mirror))
            except Unreachable as error:  # The copy checks again, before it writes.
                warn(f"{error} The save goes on, and is copied there later.")

    def after_resume(self, storage: StorageGroups, step: int, extras: Mapping[str, Any] | None) -> None:
        """Collective. `extras` is None if nothing was loaded."""
        self._unlisted.after_resume(extras or {}, is_loaded=extras is not None)
        self._setbacks.after_resume(storage, step, extras or {}, self._unlisted.scaler())
        self._resumed_at = step
        self.schedule.restart()
        if self._committer:
            self._committer.forget()

    def begin(self, ranks: Session, step: object, metrics: object) -> None:
        """Collective."""
        state, assignment, settled, facts, ready_at = self._agree(ranks, step, metrics)
        storage = self._folder.storage(ranks)
        problem = None
        if assignment.conflict:  # A glitch on one rank parts the replicas too.
            problem = state.divergence()
            if not any(ranks.exchange("Checkpoints.save", bool(problem))):
                raise BadValue(assignment.conflict)
        committer = self._find_committer(storage, facts.step)
        self.schedule.since += time.monotonic() - ready_at  # Waiting for a late rank is no cost of saving.
        origin = facts.attempt | self._folder.run.origin()
        request = SaveRequest(
            facts.step,
            facts.token,
            origin,
            *state.names(),
            facts.metrics,
            generators.capture(),
            snapshot.generators_file,
            VERSION if assignment.apart else PLAIN_VERSION,
        )
        if assignment.conflict:
            self._start(ranks, committer, request, diverged(storage, facts.step, problem) if problem else {})
            return
        # The other ranks have gone on, so a rank that cannot copy its state must tell them behind training.
        staged: Mapping[str, StagedFile] | Exception
        try:
            staged = state.copy(self._staging, assignment, settled, ranks.rank, storage.leaders)
        except Exception as error:
            staged = error
        except BaseException:
            if ranks.tree:
                interrupted = NodewiseError(f"The save of step {facts.step} was interrupted.")
                self._start(ranks, committer, request, interrupted)
            raise
        self._start(ranks, committer, request, staged)
        if storage.is_unshared and not background.STARTS_LATE_THREADS:
            background.settle()  # Serving peers takes new threads, and the script may be about to end.
        if ranks.rank == 0:
            self._advise(storage, facts.metrics)

    def _agree(self, ranks: Session, step: object, metrics: object) -> _Agreement:
        state: snapshot.Snapshot | None = None
        ready_at = 0.0

        def propose() -> tuple[agreement.Proposal, _Facts]:
            nonlocal state, ready_at
            self.get_ready(is_saving=True)
            if self._folder.mirror:
                self._folder.mirror.check()
            self.schedule.restart()
            number = whole_number(step, "step", 0)
            facts = _Facts(number, secrets.token_hex(4), owner.attempt(), arguments.metrics(metrics))
            if self._unlisted.is_look_due():
                self._unlisted.before_save()
                self._memory.stages.look()
            extras = self._unlisted.state() | self._setbacks.state()
            is_scaled = self._unlisted.scaler() is not None
            with contextlib.ExitStack() as told:
                for loader in filter(items.is_merged, [*self._state.values(), *self._per_rank.values()]):
                    told.enter_context(loader._saving(number, is_resumed_step=number == self._resumed_at))
                state = snapshot.Snapshot(
                    self._state, self._per_rank, self._memory, extras, is_scaled=is_scaled
                )
            proposal = state.proposal(self._call(number), ranks.world_size)
            ready_at = time.monotonic()
            return proposal, facts

        assignment, facts = ranks.together("Checkpoints.save", propose, _assign)
        assert state is not None
        settled = agreement.Settlement(assignment.chunks, {}, {})
        if assignment.apart:
            offer = partial(state.offer, assignment.apart, ranks.rank)
            settled = ranks.together("Checkpoints.save", offer, agreement.settle)
        return _Agreement(state, assignment, settled, facts, ready_at)

    def _call(self, step: int) -> dict[str, Any]:
        """What must be the same on all ranks, by the words that an error uses."""
        folder = self._folder
        return {
            "the step": step,
            "the names in state": sorted(self._state),
            "the names in per_rank": sorted(self._per_rank),
            "keep, best and copies": (folder.rules.keep, folder.rules.best, folder.copies),
            "keep_every": folder.rules.keep_every,
            "whether there is a mirror": bool(folder.mirror_store),
        }

    def _find_committer(self, storage: StorageGroups, step: int) -> Committer:
        folder = self._folder
        if self._committer and self._committer.storage.session.tree is not storage.session.tree:
            self._committer = None
        if not self._committer:
            lineage = folder.lineage_to_save(step)
            if belonging.needs_look(storage, folder.mirror_store):
                with Search(storage, folder.mirror_store, restore.divergence, for_save=True) as search:
                    belonging.pass_over(storage, search.others, folder.mirror_store, is_empty=False)
            behind = dataclasses.replace(storage, channel=background.CHANNEL)
            committer = Committer(behind, folder.rules, folder.copies, lineage)
            committer.take_folder(storage)
            self._committer = committer
            folder.adopt(lineage)
        self._committer.use(folder.open_mirror(storage))
        return self._committer

    def _start(
        self,
        ranks: Session,
        committer: Committer,
        request: SaveRequest,
        staged: Mapping[str, StagedFile] | Exception,
    ) -> None:
        # The work does not refer to this object, so a script that drops it gives up the folder when the save ends.
        schedule = self.schedule
        since = schedule.since
        resumed_at = self._resumed_at
        setbacks = self._setbacks
        finding = setbacks.at_save(request.step)

        def work() -> None:
            try:
                committer.save(request, staged)
            except Diverged as error:
                raise setbacks.after_divergence(committer.storage, request.step, finding, error) from None
            finally:
                schedule.cost = time.monotonic() - since
            setbacks.after_commit(committer.storage, request.step)
            progress.saved(request.step)
            # Saving again what was resumed must not earn another requeue.
            first_step = committer.began_at if resumed_at is None else resumed_at
            if request.step != first_step:
                note_progress()

        schedule.cost = math.inf
        self._save = background.BackgroundSave(ranks, work)
        self._save.start()

    def _advise(self, storage: StorageGroups, metrics: dict[str, float]) -> None:
        folder = self._folder
        is_perishable = storage.is_unshared or storage.in_memory
        at_risk = None
        if is_perishable and not folder.mirror and current.own_job():
            at_risk = folder.path
        for message in advice.for_save(folder.rules, metrics, at_risk):
            if message not in self._said:
                self._said.add(message)
                warn(message)


def _assign(proposed: list[tuple[agreement.Proposal, _Facts]]) -> list[tuple[agreement.Assignment, _Facts]]:
    proposals = [proposal for proposal, _ in proposed]
    _, facts = proposed[0]
    return [(assignment, facts) for assignment in agreement.assign(proposals)]
