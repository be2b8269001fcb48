"""What rank 0 knows of the disks and the mirror, and so what is copied there and what is pruned there."""

import threading
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..._base.text import warn
from ..storage import catalog
from ..storage.catalog import Catalog, Found, Lineage, Rules
from ..storage.claim import Claim, InUse, claim_on
from ..storage.manifest import Manifest, Name
from ..storage.store import Store
from . import slurm_marker


class Copy(NamedTuple):
    name: Name
    target: Name  # its name in the mirror
    is_newest: bool  # and saved by this run, so that it must not fail


class Ledger:
    """The thread that saves and the one that copies both use it."""

    def __init__(self, folder: Path, store: Store) -> None:
        self._folder, self._store, self._lock = folder, store, threading.Lock()
        self.local: Catalog = {}
        self._mirrored: Catalog = {}
        self._rules, self.lineage = Rules(1, None, None), Lineage()
        self.highest = 0  # the highest sequence in the mirror
        self.has_looked = False  # until then, `highest` says nothing
        self.is_pressing = False  # whether the mirror lacks the best or a milestone
        self.claim: Claim | None = None
        self._copying: set[Name] = set()  # these must stay on the disks
        self._overdue: set[Name] = set()  # and these of them would have been pruned
        self._spared: set[Name] = set()
        self._last_own = 0  # the sequence of this run's last save that was copied

    def record(
        self, local: Catalog, rules: Rules, lineage: Lineage, pruned: Collection[Name] = ()
    ) -> set[Name]:
        """Note what the disks hold. Returns those of `pruned` that must wait, because they are being copied."""
        with self._lock:
            self.local, self._rules, self.lineage = local, rules, lineage
            self.is_pressing = bool(self._lacking(with_newest=False))
            self._overdue |= self._copying.intersection(pruned)
            return set(self._overdue)

    def learn(self, mirrored: Catalog) -> None:
        self._mirrored = mirrored
        self.highest = max([self.highest, *(name.sequence for name in mirrored)])
        self.has_looked = True

    def tokens(self) -> set[str]:
        """Those of the checkpoints that the mirror holds. A checkpoint may have another sequence there."""
        return {name.token for name in catalog.usable(self._mirrored, self.lineage.unusable)}

    def choose(self, *, with_newest: bool) -> list[Copy] | None:
        """Begin a pass. Returns None if the mirror is another job's, and this one has only resumed."""
        self._survey()
        saved = self.lineage.saved
        if saved or self._lacking(with_newest=with_newest):
            self.claim = claim_on(self._store)
            try:
                self.claim.hold()
            except InUse:
                if saved:
                    raise
                return None
        with self._lock:
            names, newest = self._lacking(with_newest=with_newest), next(iter(self.local), None)
            self._copying = set(names)
        copies: list[Copy] = []
        for name in names:
            sequence = name.sequence
            if name.token in saved and sequence > self._last_own:
                # A run that did not see the mirror in `resume` may have begun below what it holds.
                taken = [*self._mirrored, *(copy.target for copy in copies)]
                sequence = max([sequence, *(n.sequence + 1 for n in taken if n.token != name.token)])
            copies.append(
                Copy(name, name._replace(sequence=sequence), name == newest and name.token in saved)
            )
        for name, found in self._mirrored.items() if copies else ():
            if found.condition == "unfinished" and all(name != copy.target for copy in copies):
                self._store.remove(name)
        return copies

    def finish(self, copies: list[Copy]) -> None:
        """After they are made. A job that has only resumed prunes nothing, for its rules may not be the run's."""
        found = self._store.survey()
        if own := [copy for copy in copies if copy.name.token in self.lineage.saved]:
            self._last_own = max(self._last_own, own[-1].name.sequence)
            slurm_marker.note(self._folder, own[-1].target, soon=False)
            for name, reason in catalog.spared(found, self._rules.best, self.lineage).items():
                if name not in self._spared and all(name.token != other.token for other in self.local):
                    self._spared.add(name)
                    warn(f"Step {name.step} in {self._store} will not be pruned: {reason}.")
            for name in catalog.pruned(found, self._rules, self.lineage):
                self._store.remove(name)
                del found[name]
        self.learn(found)

    def let_go(self) -> set[Name]:
        """End a pass. Returns what may now be pruned from the disks."""
        with self._lock:
            overdue, self._overdue, self._copying = self._overdue, set(), set()
            self.is_pressing = bool(self._lacking(with_newest=False))
            return overdue

    def _lacking(self, *, with_newest: bool) -> list[Name]:
        return catalog.unmirrored(
            self.local, self._mirrored, self._rules, self.lineage, with_newest=with_newest
        )

    def _survey(self) -> None:
        manifests: dict[Name, Manifest] = {}
        found, tokens = self._store.survey(manifests), {name.token for name in self.local}
        catalog.refuse_newer(found, self._store)
        for name, manifest in manifests.items():
            if name.token in tokens and (wrong := self._store.missing_or_cut(manifest)):
                found[name] = Found("damaged", f"{wrong[0]} is missing or cut")
        self.learn(found)
