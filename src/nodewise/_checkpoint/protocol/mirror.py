"""A folder's mirror as the script and its saves see it: offer a commit, wait for the copy, and close.

The work is done by the thread of `mirror_queue`. Nothing here touches the mirror itself, so every wait can end at a
deadline, even if the mirror hangs.
"""

import dataclasses
import math
import sys
import time

from ..._base import exit_hooks
from ..._base.debug import swallow
from ..._base.errors import BadValue, NodewiseError, OutOfStep, RankLost
from ..._base.text import error_line, warn
from ..._base.waiting import Notices
from ..._stopping.requeue import before_requeue, deadline_for_waits
from ..._watch import progress
from ..storage.catalog import Lineage, Rules
from ..storage.lease import InUse
from ..storage.manifest import NewerFormat
from ..storage.remote import Remote
from ..storage.store import Store
from . import background, marker
from .mirror_copier import Copier
from .mirror_queue import MirrorQueue, Ticket
from .recovery import Search
from .storage_groups import StorageGroups

_mirrors = exit_hooks.per_process(list["Mirror"]())


class MirrorError(NodewiseError):
    """The newest checkpoint is not in the mirror."""


def mirror_of(storage: StorageGroups, store: Store, every: float) -> "Mirror":
    """Collective. A job that opens its folder twice still has one copier. Call it before each save."""
    ours = [mirror for mirror in _mirrors if mirror.storage.session.tree is storage.session.tree]
    for mirror in ours:
        if mirror.storage.folder == storage.folder and str(mirror.store) == str(store):
            break
    else:
        mirror = Mirror(dataclasses.replace(storage, channel=f"mirror-{len(ours)}"), store)
        _mirrors.append(mirror)
        before_requeue(mirror.close_in_time)
    mirror.open(storage, every)
    return mirror


class Mirror:
    """One rank's end of the copying of a folder to a mirror. A `deadline` is a value of `time.monotonic`."""

    def __init__(self, storage: StorageGroups, store: Store) -> None:
        self.store = store
        self._copier = Copier(storage, store)
        self.ledger = self._copier.ledger
        self._queue = MirrorQueue(self._copier)
        self._offers = 0
        self._is_closed = False

    @property
    def storage(self) -> StorageGroups:
        return self._copier.storage

    def open(self, storage: StorageGroups, every: float) -> None:
        """Get ready for an offer, in the script's own thread. A worker closes its mirrors after each task."""
        self._copier.storage = dataclasses.replace(self.storage, run=storage.run)
        self._queue.every = every
        if self._is_closed:
            self._queue.failure = None  # Closing has reported it.
        self._is_closed = False
        exit_hooks.before_shutdown(self.close_at_exit)
        # Early Python 3.12 would not start the thread after the script's end, when its last save may commit.
        with swallow(RuntimeError):  # `offer` tries again, and reports it.
            self._queue.start()

    def offer(self) -> None:
        """Every rank calls it after a commit, once rank 0 has recorded that in the ledger."""
        self._offers += 1
        self._queue.start()
        self._queue.offer(self._offers)

    def after_resume(self, search: Search, rules: Rules, lineage: Lineage) -> None:
        """Collective. An earlier attempt may have ended before it could copy what it saved."""

        def record() -> None:
            self.ledger.distrust()
            self.ledger.learn(search.mirrored)
            self.ledger.record(search.local, rules, lineage)

        search.storage.decide("resume", record)
        if search.local:
            self.offer()

    def check(self) -> None:
        """Raise what trying again will not mend."""
        failure = self._queue.failure
        if not self._is_closed and isinstance(failure, InUse | NewerFormat | BadValue):
            raise failure

    def flush(self, deadline: float = math.inf) -> None:
        """Return when the newest checkpoint is in the mirror. Raises if a fresh try fails. Any rank may call it."""
        if self._queue.settled < self._offers:
            self._await(self._queue.flush(self._offers), deadline)

    def close_at_exit(self) -> None:
        handled = sys.exception()  # nw.shutdown() may be called while an error is handled.
        if exit_hooks.has_failed() or isinstance(handled, RankLost):
            return
        if not isinstance(handled, Exception | KeyboardInterrupt):
            self._close(math.inf)
            return
        # The other ranks may not come here, so copy without meeting them to clear the folder.
        with progress.saving:
            background.settle()
            try:
                self.flush()
            except NodewiseError as failure:
                warn(error_line(failure))

    def close_in_time(self) -> None:
        """Collective. A mirror that is slow or hangs must not hold a requeue back until the time limit."""
        self.close_for_requeue(deadline_for_waits())

    def close_for_requeue(self, deadline: float = math.inf) -> None:
        try:
            self._close(deadline)
        except MirrorError as error:
            if self.storage.rank == 0:
                warn(f"{error} On other nodes, the next attempt starts from what the mirror has.")
        marker.flush()

    def _close(self, deadline: float) -> None:
        try:
            with progress.saving:
                background.settle()
                if not self._is_closed:
                    self._is_closed = True
                    self._flush_and_clear(deadline)
        finally:
            # A worker outlives its task, and must leave the mirror to the task's next try. But the thread of a rank
            # stays, because another rank may still be waiting for a pass.
            if not self.storage.session.tree:
                self._queue.stop()

    def _flush_and_clear(self, deadline: float) -> None:
        if isinstance(self.store, Remote):
            self.store.reconnect()  # Its library's own exit handler may have closed the connection.
        failure = None
        try:
            self.flush(deadline)
        except MirrorError as error:
            failure = error
        if self.storage.in_memory:
            with swallow(RankLost, OutOfStep):
                # Ranks may read the folder until they get here.
                is_ready = failure is None and self._queue.is_served
                if all(self.storage.session.exchange("the end of Checkpoints", is_ready)):
                    self._await(self._queue.clear(), deadline)
        if failure:
            raise failure

    def _await(self, ticket: Ticket, deadline: float) -> None:
        start = time.monotonic()
        notices = Notices()
        try:
            while not ticket.done.wait(max(0, min(1, deadline - time.monotonic()))):
                self.storage.session.check()  # Our own thread may be stuck in the mirror, and hear of no loss.
                waited = time.monotonic() - start
                if start + waited >= deadline:
                    raise self._not_mirrored(f"The time for the copy ran out, after {waited:.0f} s.")
                if notices.is_due(waited) and self.storage.rank == 0:
                    warn(f"The copy to the mirror {self.store} is still under way, after {waited:.0f} s.")
        finally:
            ticket.is_awaited = False
        if isinstance(ticket.failure, RankLost):
            self.storage.session.check()  # Raising it in this thread tells the watchdog that the script knows.
            raise ticket.failure
        if ticket.failure:
            raise self._not_mirrored(error_line(ticket.failure))

    def _not_mirrored(self, why: str) -> MirrorError:
        return MirrorError(
            f"The newest checkpoint in {self.storage.folder} is not in the mirror {self.store}. {why}"
        )
