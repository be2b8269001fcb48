"""Where one `Checkpoints` keeps its run, and what its saves and its resumes both know of that place."""

import dataclasses
from functools import partial
from pathlib import Path

from .._base.exit_hooks import per_process
from .._collective.session import Session
from .protocol import storage_groups
from .protocol.mirror import Mirror, mirror_of
from .protocol.storage_groups import StorageGroups
from .storage import mounts
from .storage.catalog import Lineage, Rules
from .storage.runs import Place, Run
from .storage.store import Store

_lineages = per_process(dict[Path, Lineage]())  # of the run that last used each folder


class RunFolder:
    """The methods that take ranks or a storage are collective."""

    def __init__(
        self, path: Path, rules: Rules, copies: int, mirror_store: Store | None, mirror_every: float
    ) -> None:
        self.path = path
        self.rules = rules
        self.copies = copies
        self.mirror_store = mirror_store
        self.in_memory = mounts.is_in_memory(path)
        self.run = Run(Place.here(mirror_store.address() if mirror_store else None))
        self.mirror: Mirror | None = None  # once it has been opened
        self._mirror_every = mirror_every
        self._storage: StorageGroups | None = None
        self._lineage: Lineage | None = None

    def storage(self, ranks: Session) -> StorageGroups:
        if not self._storage or self._storage.session.tree is not ranks.tree:
            found = storage_groups.find(ranks, self.path, in_memory=self.in_memory)
            self._storage = dataclasses.replace(found, run=self.run)
        return self._storage

    def readable_storage(self, ranks: Session) -> tuple[StorageGroups, bool]:
        """Says too whether every rank can write it."""
        storage, is_writable = storage_groups.find_readable(ranks, self.path, partial(self.storage, ranks))
        return dataclasses.replace(storage, run=self.run), is_writable

    def open_mirror(self, storage: StorageGroups) -> Mirror | None:
        if self.mirror_store:
            self.mirror = mirror_of(storage, self.mirror_store, self._mirror_every)
        return self.mirror

    def is_new_to_process(self) -> bool:
        return self.path not in _lineages

    def lineage_to_resume(self, step: int | str | None) -> Lineage:
        known = self._lineage or _lineages.get(self.path)
        return known or Lineage(went_back_to=None if step is None else str(step))

    def lineage_to_save(self, step: int) -> Lineage:
        """A job may open its folder twice. If its steps go back without a resume, this is another run."""
        if not self._lineage:
            last = _lineages.get(self.path)
            self._lineage = last if last and (last.last_step or 0) <= step else Lineage()
        return self._lineage

    def adopt(self, lineage: Lineage) -> None:
        """Call it once a resume has succeeded, or a save has the folder."""
        self._lineage = lineage
        _lineages[self.path] = lineage
