"""Keeps a mirror up to date, from a thread on each rank, and clears a folder in memory at the job's end.

Each commit is an *offer*, and all ranks count the same offers. Until the last one is settled, their threads meet
once a second to learn whether a *pass* is due, in which rank 0 chooses what to copy and all ranks copy it.
"""

import dataclasses
import math
import sys
import threading
import time
from functools import partial

from ..._base import exit_hooks
from ..._base.debug import swallow
from ..._base.errors import BadValue, NodewiseError, OutOfStep, RankLost
from ..._base.text import error_line, warn
from ..._base.waiting import Notices
from ..._collective.protocol.rounds import to_all
from ..._once.filesystem_groups import find_leaders
from ..._stopping.requeue import before_requeue
from ..._watch import progress
from ..storage import catalog, scratch
from ..storage.catalog import Lineage, Rules
from ..storage.claim import InUse, claim_on
from ..storage.disk import Disk
from ..storage.manifest import Damaged, NewerFormat
from ..storage.remote import Remote
from ..storage.store import Store
from . import background, slurm_marker
from .mirror_ledger import Copy, Ledger
from .recovery import Search
from .standby import Standby
from .storage_groups import StorageGroups
from .upload import DOING, Uploader

_POLL = 1.0
_LONGEST_PAUSE = 60.0  # between tries of a mirror that is down

_mirrors = exit_hooks.per_process(list["Mirror"]())


class MirrorError(NodewiseError):
    """The newest checkpoint is not in the mirror."""


def mirror_of(storage: StorageGroups, store: Store, every: float) -> "Mirror":
    """Collective. A job that opens its folder twice still has one copier. Call it before each save."""
    for mirror in _mirrors:
        is_ours = mirror.storage.session.tree is storage.session.tree
        if is_ours and (mirror.storage.folder, str(mirror.store)) == (storage.folder, str(store)):
            mirror.open(storage, every)
            return mirror
    number = sum(mirror.storage.session.tree is storage.session.tree for mirror in _mirrors)
    _mirrors.append(mirror := Mirror(dataclasses.replace(storage, channel=f"mirror-{number}"), store, every))
    mirror.open(storage, every)
    before_requeue(mirror.close_for_requeue)
    return mirror


class Mirror:
    """One rank's part in copying a folder to a mirror. An offer is *settled* once the mirror has what it was for."""

    def __init__(self, storage: StorageGroups, store: Store, every: float) -> None:
        self.storage, self.store, self.every = storage, store, every
        self._uploader = Uploader(storage, store)
        self._changed = threading.Condition()
        self._offers = self._settled = self._passes = self._waiters = 0
        self._failed: tuple[int, Exception] | None = None  # the last pass, if it failed
        self._is_running = self._is_closed = self._is_wanted_now = False
        self._is_shared = not (storage.session.tree and isinstance(store, Disk))
        self.ledger = Ledger(storage.folder, store)  # only rank 0's counts
        self._copied_at = self._retry_at = -math.inf
        self._failures = 0
        self._passes_at_close = 0
        self._thread = Standby("nodewise-mirror")

    def open(self, storage: StorageGroups, every: float) -> None:
        """Get ready for an offer, in the script's own thread. A worker closes its mirrors after each task."""
        self.every = every
        self.storage = self._uploader.storage = dataclasses.replace(self.storage, run=storage.run)
        exit_hooks.before_shutdown(self.close_at_exit)
        with self._changed, swallow(RuntimeError):  # `offer` tries again, and reports it
            self._thread.start()

    def offer(self) -> None:
        """Every rank calls it after a commit, once rank 0 has recorded that in the ledger."""
        with self._changed:
            if self._is_closed and not self._is_running:
                self._failed = None  # closing has reported it
            self._offers, self._is_closed = self._offers + 1, False
            if not self._is_running and self._offers > self._settled:
                try:
                    self._thread.run(self._run)
                except RuntimeError as error:  # no thread is left, and `flush` must not wait for one
                    self._failed = self._passes, error
                    raise
                self._is_running = True
            self._changed.notify_all()

    def after_resume(self, search: Search, rules: Rules, lineage: Lineage) -> None:
        """Collective. An earlier attempt may have ended before it could copy what it saved."""
        self.ledger.learn(search.mirrored)
        self.ledger.record(search.local, rules, lineage)
        if search.local:
            self.offer()

    def check(self) -> None:
        """Raise what trying again will not mend."""
        failed = self._failed
        if failed and not self._is_closed and isinstance(failed[1], InUse | NewerFormat | BadValue):
            raise failed[1]

    def flush(self) -> None:
        """Return when the newest checkpoint is in the mirror. Raises if a fresh try fails. Any rank may call it."""
        start, notices = time.monotonic(), Notices()
        with self._changed:
            offers, passes, self._is_wanted_now = self._offers, self._passes, True
            self._waiters += 1
            self._changed.notify_all()
            try:
                while self._settled < offers:
                    if (failed := self._failed) and (failed[0] > passes or not self._is_running):
                        raise self._explained(failed[1])
                    self._changed.wait(_POLL)
                    if notices.is_due(waited := time.monotonic() - start) and self.storage.rank == 0:
                        warn(f"The copy to the mirror {self.store} is still under way, after {waited:.0f} s.")
            finally:
                self._waiters -= 1
                self._is_wanted_now &= bool(self._waiters)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, RankLost):
            self.storage.session.check()  # raising it in this thread tells the watchdog that the script knows
            return error
        return MirrorError(
            f"The newest checkpoint in {self.storage.folder} is not in the mirror {self.store}. {error_line(error)}"
        )

    def close_at_exit(self) -> None:
        error = sys.exception()  # nw.shutdown() may be called while one is handled
        if not exit_hooks.has_failed() and not isinstance(error, Exception | KeyboardInterrupt):
            self._close()
        elif not exit_hooks.has_failed() and not isinstance(error, RankLost):
            with progress.paused:  # the other ranks may not come, so copy without meeting them to clear up
                background.settle()
                try:
                    self.flush()
                except NodewiseError as failure:
                    warn(error_line(failure))

    def close_for_requeue(self) -> None:
        try:
            self._close()
        except MirrorError as error:
            if self.storage.rank == 0:
                warn(f"{error} On other nodes, the next attempt starts from what the mirror has.")
        slurm_marker.flush()

    def _close(self) -> None:
        try:
            with progress.paused:
                background.settle()  # the offer of a save under way ends the closed state
                if not self._is_closed:
                    self._copy_and_clear()
        finally:
            with self._changed:
                self._thread.stop()

    def _copy_and_clear(self) -> None:
        if isinstance(self.store, Remote):
            self.store.reconnect()  # its library's own exit handler may have closed the connection
        self._passes_at_close, self._is_closed, failure = self._passes, True, None
        try:
            self.flush()
        except MirrorError as error:
            failure = error
        if self.storage.in_memory:
            # Ranks may read the folder until they get here.
            with swallow(RankLost, OutOfStep):
                if not any(self.storage.session.exchange("the end of Checkpoints", bool(failure))):
                    self._clear()
        if failure:
            raise failure

    def _clear(self) -> None:
        """Collective. It looks at the mirror once more, since after this there is no other copy."""
        storage, claim = self.storage, claim_on(self.storage.disk)
        with self._changed:
            self._changed.wait_for(lambda: not self._is_running)
        if not any(storage.step(DOING, lambda: storage.folder.is_dir())):
            return
        try:
            storage.step(DOING, lambda: claim.hold() if storage.is_leader else None)
            # Another job may have saved here since this one last looked.
            local = self.ledger.local = storage.step(
                DOING, lambda: storage.disk.survey() if storage.is_leader else {}, to_all(catalog.merge)
            )
            catalog.refuse_newer(local, storage.folder)
            if self._copy(with_newest=True):
                # One whose manifest cannot be read may be another run's.
                storage.remove([name for name, found in local.items() if found.condition != "unreadable"])
                storage.step(DOING, lambda: storage.disk.remove_spent_marks() if storage.is_leader else None)
        except InUse:
            return
        except (NodewiseError, OSError) as error:
            raise self._explained(error) from error
        finally:
            claim.release()
        if storage.is_leader:
            scratch.remove_abandoned(storage.folder)
            with swallow(OSError):
                storage.folder.rmdir()
        storage.step(DOING, lambda: None)  # a requeue must not kill a rank that is still removing

    def _run(self) -> None:
        notices, down_since = Notices(0), None
        while True:
            failure, with_newest = None, None
            try:
                self._copy(with_newest=(with_newest := self._await_pass()))
            except Exception as error:
                failure = error
            is_over = with_newest is None or isinstance(failure, RankLost)
            if self.storage.rank == 0 and failure and not is_over:
                down_since = down_since or time.monotonic()
                if notices.is_due(time.monotonic() - down_since + _LONGEST_PAUSE):
                    warn(f"Cannot copy to the mirror {self.store}, and will try again. {error_line(failure)}")
            elif down_since and not failure:
                warn(f"The mirror {self.store} works again.")
                notices, down_since = Notices(0), None
            if self._end_pass(failure, is_last=is_over or (bool(failure) and self._has_had_last_try())):
                return

    def _has_had_last_try(self) -> bool:
        """A worker outlives its task, and must leave the mirror to the task's next try. Ranks end with their job."""
        return not self.storage.session.tree and self._is_closed and self._passes > self._passes_at_close

    def _await_pass(self) -> bool:
        """Returns whether the pass takes the newest, and not only the best and the milestones."""

        def vote() -> tuple[bool, bool]:
            now = time.monotonic()
            may = self.storage.rank == 0 and now >= self._retry_at
            is_due = may and now >= self._copied_at + self.every
            return self._is_wanted_now or is_due, may and self.ledger.is_pressing

        while True:
            offers = self._offers
            votes = self.storage.step(
                DOING, vote, to_all(lambda votes: [*map(any, zip(*votes, strict=True))])
            )
            with self._changed:
                if any(votes):
                    self._passes += votes[0]
                    self._is_wanted_now &= not votes[0]
                    return bool(votes[0])
                self._changed.wait_for(lambda: self._is_wanted_now or self._offers > offers, _POLL)  # noqa: B023

    def _end_pass(self, failure: Exception | None, *, is_last: bool) -> bool:
        """Returns whether the thread ends."""
        with self._changed:
            self._failed = (self._passes, failure) if failure else None
            self._is_wanted_now |= bool(self._waiters) and not failure  # rank 0 may have been an offer behind
            self._failures = min(self._failures + 1, 10) if failure else 0
            self._retry_at = time.monotonic() + min(2**self._failures - 1, _LONGEST_PAUSE)
            self._is_running = not is_last and self._settled < self._offers
            if not self._is_running:
                self.ledger.claim = None
            self._changed.notify_all()
            return not self._is_running

    def _copy(self, *, with_newest: bool) -> bool:
        """Collective: one pass. Returns False if the mirror is another job's, and this one has only resumed."""
        storage = self.storage
        try:
            if not self._is_shared:
                self._check_shared()
            offers, copies = storage.decide(DOING, partial(self._choose, with_newest))
            for copy in copies or ():
                self._copy_one(copy)
            if copies:
                storage.decide(DOING, partial(self.ledger.finish, copies))
                self._copied_at = time.monotonic() if with_newest else self._copied_at
        finally:
            if not isinstance(sys.exception(), RankLost):
                storage.remove(storage.decide(DOING, self.ledger.let_go))
        with self._changed:
            self._settled = max(self._settled, offers)
        return copies is not None

    def _choose(self, with_newest: bool) -> tuple[int, list[Copy] | None]:
        """The copies, and how many offers they settle."""
        offers, copies = self._offers, self.ledger.choose(with_newest=with_newest)
        is_all = with_newest or copies is None or any(copy.is_newest for copy in copies)
        return offers if is_all else 0, copies

    def _copy_one(self, copy: Copy) -> None:
        try:
            self._uploader.copy(copy.name, copy.target)
        except Damaged as error:
            message = f"Step {copy.name.step} ({copy.name}) cannot be copied to {self.store}: {error}."
            if copy.is_newest:
                raise Damaged(message) from None
            self.ledger.lineage.unusable.add(copy.name)
            if self.storage.rank == 0:
                warn(message)

    def _check_shared(self) -> None:
        assert isinstance(self.store, Disk)
        try:
            call = self.storage.session.call("filesystem", channel=self.storage.channel)
            leaders = find_leaders(call, self.store.folder)
        except BadValue as error:  # it cannot be written, which may pass
            raise NodewiseError(str(error)) from None
        if any(leaders):
            raise BadValue(
                f"The mirror {self.store} is not shared by all nodes. Give a shared folder, or a URL."
            )
        self._is_shared = True
