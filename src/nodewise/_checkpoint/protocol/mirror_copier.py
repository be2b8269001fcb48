"""What all ranks do together for a mirror: one pass of copying, and the clearing of a folder in memory."""

from collections.abc import Callable
from functools import partial

from ..._base.debug import swallow
from ..._base.errors import BadValue, NodewiseError, RankLost
from ..._base.text import warn
from ..._collective.protocol.rounds import to_all
from ..._once.filesystem_groups import find_leaders
from ..storage import catalog, scratch
from ..storage.disk import Disk
from ..storage.lease import InUse, lease_on
from ..storage.manifest import Damaged
from ..storage.store import Store
from .mirror_ledger import MirrorCopy, MirrorLedger
from .storage_groups import StorageGroups
from .upload import DOING, Uploader


class Copier:
    """Its methods are collective, and only the mirror's thread calls them. Rank 0 chooses, from its `ledger`."""

    def __init__(self, storage: StorageGroups, store: Store) -> None:
        self.storage = storage
        self.store = store
        self.ledger = MirrorLedger(storage.folder, store)
        self._uploader = Uploader(store)
        self._is_known_shared = not (storage.session.tree and isinstance(store, Disk))

    def copy(self, *, with_newest: bool) -> list[MirrorCopy] | None:
        """One pass. Returns None if the mirror is another job's, and this one has only resumed."""
        try:
            copies = self._choose_and_copy(with_newest)
        except RankLost:
            raise
        except Exception:
            self.ledger.distrust()
            self._prune_overdue()
            raise
        self._prune_overdue()
        return copies

    def clear(self, is_wanted: Callable[[], bool]) -> None:
        """It checks the whole mirror once more, since after this there is no other copy.

        A rank on which it `is_wanted` no more has stopped waiting, and may be using the folder again.
        """
        storage = self.storage
        if not any(storage.step(DOING, storage.folder.is_dir)):
            return
        lease = lease_on(storage.disk)
        try:
            storage.on_leaders(DOING, lease.hold)
            # Another job may have saved here since this one last looked.
            local = storage.step(DOING, self._survey_own_disk, to_all(catalog.merge))
            catalog.refuse_newer(local, storage.folder)
            self.ledger.local = local
            self.ledger.distrust()
            is_safe = self.copy(with_newest=True) is not None
            if not all(storage.step(DOING, is_wanted)):
                return
            if is_safe:
                # One whose manifest cannot be read may be another run's.
                storage.remove([name for name, found in local.items() if found.condition != "unreadable"])
                storage.on_leaders(DOING, storage.disk.remove_spent_marks)
        except InUse:
            return
        finally:
            if is_wanted():
                lease.release()
        # In a step, because a requeue must not kill a rank that is still removing.
        storage.on_leaders(DOING, self._remove_folder)

    def _survey_own_disk(self) -> catalog.Catalog:
        return self.storage.disk.survey() if self.storage.is_leader else {}

    def _remove_folder(self) -> None:
        with swallow(OSError):
            scratch.remove_abandoned(self.storage.folder)
            self.storage.disk.remove_if_ours()

    def _choose_and_copy(self, with_newest: bool) -> list[MirrorCopy] | None:
        if not self._is_known_shared:
            self._check_shared()
        choose = partial(self.ledger.choose, with_newest=with_newest)
        copies: list[MirrorCopy] | None = self.storage.decide(DOING, choose)
        if copies:
            for copy in copies:
                self._copy_one(copy)
            self.storage.decide(DOING, partial(self.ledger.finish, copies))
        return copies

    def _copy_one(self, copy: MirrorCopy) -> None:
        try:
            self._uploader.copy(self.storage, copy.name, copy.target)
        except Damaged as error:
            message = f"Step {copy.name.step} ({copy.name}) cannot be copied to {self.store}: {error}."
            if copy.is_newest:
                raise Damaged(message) from None
            self.ledger.lineage.unusable.add(copy.name)
            if self.storage.rank == 0:
                warn(message)

    def _prune_overdue(self) -> None:
        self.storage.remove(self.storage.decide(DOING, self.ledger.let_go))

    def _check_shared(self) -> None:
        assert isinstance(self.store, Disk)
        try:
            call = self.storage.session.call("filesystem", channel=self.storage.channel)
            leaders = find_leaders(call, self.store.folder)
        except BadValue as error:  # It cannot be written, which may pass.
            raise NodewiseError(str(error)) from None
        if any(leaders):
            raise BadValue(
                f"The mirror {self.store} is not shared by all nodes. Give a shared folder, or a URL."
            )
        self._is_known_shared = True
