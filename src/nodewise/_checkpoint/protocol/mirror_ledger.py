"""What rank 0 knows of the disks and the mirror, and so what is copied there and what is pruned there."""

import dataclasses
import threading
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..._base.text import warn
from ..storage import catalog
from ..storage.catalog import Catalog, Lineage, Rules
from ..storage.lease import InUse, StoreLease, lease_on
from ..storage.manifest import Manifest, Name
from ..storage.store import Store
from . import marker


class MirrorCopy(NamedTuple):
    name: Name
    target: Name  # its name in the mirror
    is_newest: bool  # and saved by this run, so that it must not fail


class MirrorLedger:
    """The thread that saves and the one that copies both use it."""

    def __init__(self, folder: Path, store: Store) -> None:
        self.local: Catalog = {}
        self.lineage = Lineage()
        self.highest = 0  # the highest sequence in the mirror
        self.has_looked = False  # Until then, `highest` says nothing.
        self.is_pressing = False  # whether the mirror lacks the best or a milestone
        self._folder = folder
        self._store = store
        self._lock = threading.Lock()
        self._rules = Rules(1, None, None)
        self._mirrored: Catalog = {}
        self._trusted: Catalog = {}  # what need not be read again, in the order in which it was read
        self._lease: StoreLease | None = None  # during a pass
        self._copying: set[Name] = set()  # These must stay on the disks,
        self._overdue: set[Name] = set()  # and these of them would have been pruned.
        self._spared: set[Name] = set()
        self._last_own = 0  # the sequence of this run's last save that was copied

    def record(
        self, local: Catalog, rules: Rules, lineage: Lineage, pruned: Collection[Name] = ()
    ) -> set[Name]:
        """Note what the disks hold. Returns those of `pruned` that must wait, because they are being copied."""
        with self._lock:
            self.local = local
            self._rules = rules
            self.lineage = lineage
            self.is_pressing = bool(self._lacking(with_newest=False))
            self._overdue |= self._copying.intersection(pruned)
            return set(self._overdue)

    def learn(self, mirrored: Catalog) -> None:
        self._mirrored = mirrored
        self.highest = max([self.highest, *(name.sequence for name in mirrored)])
        self.has_looked = True

    def distrust(self) -> None:
        """Have the next pass read every manifest again."""
        with self._lock:
            self._trusted.clear()

    def tokens(self) -> set[str]:
        """Those of the checkpoints that the mirror holds. A checkpoint may have another sequence there."""
        return {name.token for name in catalog.usable(self._mirrored, self.lineage.unusable)}

    def choose(self, *, with_newest: bool) -> list[MirrorCopy] | None:
        """Begin a pass. Returns None if the mirror is another job's, and this one has only resumed."""
        self.learn(self._survey(again=self._spot_checks()))
        if self.lineage.saved or self._lacking(with_newest=with_newest):
            self._lease = lease_on(self._store)
            try:
                self._lease.hold()
            except InUse:
                if self.lineage.saved:
                    raise
                return None
        with self._lock:
            names = self._lacking(with_newest=with_newest)
            newest = next(iter(self.local), None)
            self._copying = set(names)
        copies = self._with_targets(names, newest)
        if copies:
            self._remove_unfinished(but={copy.target for copy in copies})
        return copies

    def finish(self, copies: list[MirrorCopy]) -> None:
        """After they are made. A job that has only resumed prunes nothing, for its rules may not be the run's."""
        found = self._survey(again=[copy.target for copy in copies])
        own = [copy for copy in copies if copy.name.token in self.lineage.saved]
        if own:
            self._last_own = max(self._last_own, own[-1].name.sequence)
            marker.note(self._folder, own[-1].target, soon=False)
            self._point_out_spared(found)
            found = self._prune(found)
        self.learn(found)

    def let_go(self) -> set[Name]:
        """End a pass. Returns what may now be pruned from the disks."""
        self._lease = None
        with self._lock:
            overdue = self._overdue
            self._overdue = set()
            self._copying = set()
            self.is_pressing = bool(self._lacking(with_newest=False))
            return overdue

    def _lacking(self, *, with_newest: bool) -> list[Name]:
        return catalog.unmirrored(
            self.local, self._mirrored, self._rules, self.lineage, with_newest=with_newest
        )

    def _with_targets(self, names: list[Name], newest: Name | None) -> list[MirrorCopy]:
        """A run that did not see the mirror in `resume` may have begun below what it holds, and must end above."""
        copies: list[MirrorCopy] = []
        for name in names:
            is_own = name.token in self.lineage.saved
            sequence = name.sequence
            if is_own and sequence > self._last_own:
                taken = [*self._mirrored, *(copy.target for copy in copies)]
                above = [other.sequence + 1 for other in taken if other.token != name.token]
                sequence = max([sequence, *above])
            copies.append(MirrorCopy(name, name._replace(sequence=sequence), is_own and name == newest))
        return copies

    def _remove_unfinished(self, but: Collection[Name]) -> None:
        for name, found in self._mirrored.items():
            if found.condition == "unfinished" and name not in but:
                self._store.remove(name)

    def _point_out_spared(self, found: Catalog) -> None:
        """The writer says it of those that are on the disks too."""
        for name, reason in catalog.spared(found, self._rules.best, self.lineage).items():
            if name not in self._spared and all(name.token != other.token for other in self.local):
                self._spared.add(name)
                warn(f"Step {name.step} in {self._store} will not be pruned: {reason}.")

    def _prune(self, found: Catalog) -> Catalog:
        """Returns what is left. Nothing goes before those that take its place have been read again."""
        if not catalog.pruned(found, self._rules, self.lineage):
            return found
        successors = catalog.kept(found, self._rules.keep, self._rules.best, self.lineage.unusable)
        found = self._survey(again=successors)
        for name in catalog.pruned(found, self._rules, self.lineage):
            self._store.remove(name)
            del found[name]
        return found

    def _spot_checks(self) -> list[Name]:
        """The newest, and the one that was read longest ago. So damage anywhere is found in time."""
        with self._lock:
            if not self._trusted:
                return []
            return [max(self._trusted), next(iter(self._trusted))]

    def _survey(self, again: Collection[Name]) -> Catalog:
        """List the mirror, and read only what is new or wanted `again`. So milestones make a pass no slower."""
        with self._lock:
            for name in again:
                self._trusted.pop(name, None)
            trusted = dict(self._trusted)
        manifests: dict[Name, Manifest] = {}
        found = self._store.survey(manifests, known=trusted)
        catalog.refuse_newer(found, self._store)
        tokens = {name.token for name in self.local}
        for name, manifest in manifests.items():
            wrong = self._store.missing_or_cut(manifest) if name.token in tokens else []
            if wrong:
                problem = f"{wrong[0]} is missing or cut"
                found[name] = dataclasses.replace(found[name], condition="damaged", problem=problem)
        with self._lock:
            for name in self._trusted.keys() - found.keys():
                del self._trusted[name]
            self._trusted |= {name: found[name] for name in manifests if found[name].condition == "committed"}
        return found
