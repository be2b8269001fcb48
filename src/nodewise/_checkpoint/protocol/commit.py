"""The save protocol, which runs behind training: write and check, copy to peers, commit, prune.

Every rank ends a step before any begins the next. So when the first manifest appears, every copy of every
file is synced, and when the first old file goes, the new manifest is on every disk. Rank 0 makes the decisions.
"""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..._base.debug import swallow
from ..._base.errors import BadValue, Diverged, NodewiseError, OutOfStep, RankLost
from ..._base.files import await_visible
from ..._base.text import warn
from ..._collective.protocol.rounds import to_all, to_root
from ..storage import catalog, disk, mounts
from ..storage.catalog import Catalog, Found, Lineage, Rules
from ..storage.lease import InUse, StoreLease, lease_on
from ..storage.manifest import GENERATORS, MANIFEST, PLAIN_VERSION, FileEntry, Manifest, Name
from . import background, marker, peer_copy, plan
from .mirror import Mirror
from .storage_groups import StorageGroups

_WORTH_A_THREAD = 8 << 20  # bytes


class Content(Protocol):
    """A data file's bytes, still in memory."""

    def size(self) -> int: ...

    def chunks(self) -> Iterator[bytes | memoryview]: ...

    def divergence(self) -> str | None:
        """Which of its parameters or optimizer state is not finite, if any."""


@dataclass(frozen=True)
class SaveRequest:
    """One call of `save`."""

    step: int
    token: str
    origin: dict[str, Any]  # rank 0's
    state: tuple[str, ...]
    per_rank: tuple[str, ...]
    metrics: dict[str, float]
    generators: dict[str, Any]  # this rank's
    pack_generators: Callable[[list[Any]], Content]  # makes one file of all ranks'
    version: int = PLAIN_VERSION


class Committer:
    """One run's saves to one folder. It owns the folder for as long as it exists. Its methods are collective."""

    def __init__(self, storage: StorageGroups, rules: Rules, copies: int, lineage: Lineage) -> None:
        self.storage = storage
        self._rules = rules
        self._copies = copies
        self._lineage = lineage
        self._lease = lease_on(storage.disk)
        self._mirror: Mirror | None = None
        self._mirror_lease: StoreLease | None = None
        # Storage that nodes share is not wiped with a node, so the scheduler need not hear of it until a requeue.
        is_shared = any(storage.session.nodes) and not storage.is_unshared
        self._is_perishable = storage.is_leader and not (is_shared or mounts.is_networked(storage.folder))
        self._catalog: Catalog = {}  # on rank 0
        self._listing: set[str] | None = None  # as the last save left this leader's disk
        self._spared: set[Name] = set()
        self._has_missed_metrics = False
        self.began_at: int | None = None  # the newest step before the first save

    def take_folder(self, storage: StorageGroups) -> None:
        """Raise now if another job saves here. A disk that refuses is left for the save itself to report."""

        def hold() -> None:
            with swallow(OSError):
                if storage.folder.is_dir():  # making it would wait for the disk
                    self._hold()

        with self._giving_way():
            storage.step("save", hold)

    @contextlib.contextmanager
    def _giving_way(self) -> Iterator[None]:
        """A job that is refused on one disk must not keep the other job from the rest."""
        try:
            yield
        except InUse:
            self._lease.release()
            raise

    def use(self, mirror: Mirror | None) -> None:
        self._mirror = mirror
        # A lease lasts while something refers to it. This reference keeps it from one copy to the next.
        self._mirror_lease = lease_on(mirror.store) if mirror else None

    def _hold(self) -> None:
        if self.storage.is_leader:
            self.storage.disk.make_if_temporary()
            self._lease.hold()

    def forget(self) -> None:
        """Have the next save read every manifest again."""
        self._listing = None

    def save(self, request: SaveRequest, staged: Mapping[str, Content] | Exception) -> None:
        """`staged` is an exception on a rank that could not copy its state, which then fails the save for all."""
        try:
            self._save(request, staged)
        except Diverged:
            # This may end the job, and its last good save may be only in the nodes' memory.
            if self._mirror:
                with swallow(NodewiseError):  # The mirror's own thread says what is wrong.
                    self._mirror.flush()
            raise

    def _save(self, request: SaveRequest, staged: Mapping[str, Content] | Exception) -> None:
        storage = self.storage
        doing = f"save step {request.step}"

        def look() -> tuple[str, bool]:
            if isinstance(staged, Exception):
                raise staged
            self._hold()
            listing = self._listing
            self._listing = None
            return request.token, storage.is_leader and listing != set(storage.disk.names())

        with self._giving_way():
            looks = storage.step(doing, look, to_all(set))
        if any(token != request.token for token, _ in looks):
            raise OutOfStep(
                f"Cannot {doing}: an interrupt made a rank miss a save. Run the job again to resume."
            )
        assert not isinstance(staged, Exception)
        is_changed = any(is_changed for _, is_changed in looks)
        name, origin, files = self._prepare(doing, request, staged, is_changed)
        try:
            manifest = self._write(doing, replace(request, origin=origin), name, files)
        except RankLost:
            raise  # it may be committed on some disk, and other ranks may still be writing: `resume` decides
        except Exception:
            storage.remove([name])
            raise
        self._lineage.saved.add(name.token)
        self._lineage.last_step = name.step
        if storage.is_first_on_node and not storage.is_leader:
            await_visible(storage.folder / str(name) / MANIFEST)
        pruned = storage.decide(doing, lambda: self._record(name, manifest))
        storage.remove(pruned)
        if self._mirror:
            self._mirror.offer()
        if storage.is_leader and all(found.condition != "unreadable" for found in self._catalog.values()):
            self._listing = set(storage.disk.names())

    @contextlib.contextmanager
    def _checking(self, step: int, staged: Mapping[str, Content]) -> Iterator[None]:
        """Looks at the copy while the block writes it. What is never committed pushes no good checkpoint out."""

        def first_problem() -> str | None:
            return next(filter(None, (content.divergence() for content in staged.values())), None)

        if sum(content.size() for content in staged.values()) < _WORTH_A_THREAD:
            problem = first_problem()
            yield
        else:
            with background.beside(first_problem) as found:
                yield
            problem = found[0]
        if problem:
            raise diverged(self.storage, step, problem)

    def _prepare(
        self, doing: str, request: SaveRequest, staged: Mapping[str, Content], is_changed: bool
    ) -> tuple[Name, dict[str, Any], Mapping[str, Content]]:
        """Settle on a name and an origin, and make room."""
        storage = self.storage
        files = dict(staged)

        def report() -> tuple[Catalog, object]:
            seen = storage.disk.survey() if is_changed and storage.is_leader else {}
            return seen, request.generators

        def decide() -> tuple[Name, dict[str, Any], list[Name], int]:
            leftovers = self._take_in(catalog.merge(seen for seen, _ in reports)) if is_changed else []
            files[GENERATORS] = request.pack_generators([generators for _, generators in reports])
            newest = next(iter(self._catalog), Name(0, 0, ""))
            highest = max(newest.sequence, self._lineage.seen)
            if self._mirror:
                highest = max(highest, self._mirror.ledger.highest)
            step = next((n.step for n, found in self._catalog.items() if found.condition == "committed"), 0)
            return Name(highest + 1, request.step, request.token), self._origin(request), leftovers, step

        reports = storage.step(doing, report, to_root)
        name, origin, leftovers, step = storage.decide(doing, decide)
        if self.began_at is None:
            self.began_at = step
        if leftovers:  # what killed saves left behind could fill the disk for good
            storage.remove(leftovers)
        if storage.in_memory:
            storage.check_room(doing, lambda: {file: files[file].size() for file in files}, self._copies)
        return name, origin, files

    def _origin(self, request: SaveRequest) -> dict[str, Any]:
        lineage = self._lineage
        origin = {**request.origin, "from": lineage.went_back_to, "run": lineage.run}
        if self._mirror and self._mirror.ledger.has_looked:
            inherited = (name.sequence for name in self._catalog if name.token not in lineage.saved)
            origin["seen"] = str(max([lineage.seen, self._mirror.ledger.highest, *inherited]))
        return origin

    def _take_in(self, found: Catalog) -> list[Name]:
        """Returns what never finished."""
        catalog.refuse_newer(found, self.storage.folder)
        self._catalog = {name: each for name, each in found.items() if each.condition != "unfinished"}
        for name, reason in catalog.spared(found, self._rules.best, self._lineage).items():
            if name not in self._spared:
                self._spared.add(name)
                warn(f"Step {name.step} in {self.storage.folder} will not be pruned: {reason}.")
        return [name for name in found if name not in self._catalog]

    def _write(
        self, doing: str, request: SaveRequest, name: Name, files: Mapping[str, Content]
    ) -> Manifest | None:
        """Returns the manifest on the leaders."""
        storage = self.storage
        home = storage.folder / str(name)

        def write() -> dict[str, FileEntry]:
            storage.disk.begin(name)
            with self._checking(request.step, files):
                return {
                    file: disk.write(home / file, storage.until_lost(files[file].chunks())) for file in files
                }

        written = storage.step(doing, write)
        _refuse_differences(written, request.step)
        held = peer_copy.spread(storage, name, written, [()] * len(written), self._copies)
        # A job that took this one for dead would have taken our files for leftovers.
        storage.step(doing, lambda: all(os.stat(home / file) for file in held[storage.rank]))
        manifest = self._manifest(name, request, held) if storage.is_leader else None
        storage.step(doing, lambda: storage.disk.commit(manifest) if manifest else None)
        return manifest

    def _manifest(self, name: Name, request: SaveRequest, held: peer_copy.Held) -> Manifest:
        return Manifest(
            name=name,
            saved_at=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
            world_size=len(held),
            state=request.state,
            per_rank=request.per_rank,
            metrics=request.metrics,
            best=self._rules.best,
            files=plan.originals(held),
            keep_every=self._rules.keep_every,
            origin=request.origin,
            version=request.version,
        )

    def _record(self, name: Name, manifest: Manifest | None) -> set[Name]:
        """Returns what to prune."""
        assert manifest
        mirror = self._mirror
        found = {name: Found.of(manifest), **self._catalog}
        elsewhere = mirror.ledger.tokens() if mirror and self.storage.in_memory else ()
        pruned = catalog.pruned(
            found, self._rules, self._lineage, elsewhere, in_memory=self.storage.in_memory
        )
        self._point_out_missing_metrics(found)
        self._catalog = {name: each for name, each in found.items() if name not in pruned}
        if mirror:
            return pruned - mirror.ledger.record(self._catalog, self._rules, self._lineage, pruned)
        marker.note(self.storage.folder, name, soon=self._is_perishable)
        return pruned

    def _point_out_missing_metrics(self, found: Catalog) -> None:
        best = self._rules.best
        if self._has_missed_metrics or not best or len(found) <= self._rules.keep:
            return
        if catalog.lacks_metrics(found, best):
            self._has_missed_metrics = True
            warn(
                f"best= names {best[0]!r}, but no save has had metrics yet, so none is the best. Give "
                f"save(step, metrics={{{best[0]!r}: value}}) when you have the value."
            )


def diverged(storage: StorageGroups, step: int, problem: str) -> Diverged:
    return Diverged(
        f"The run has diverged: at step {step}, {problem} on rank {storage.rank} ({storage.host})."
    )


def _refuse_differences(written: peer_copy.Held, step: int) -> None:
    """Separate disks each get the replicated tensors from their own ranks, which compares all their bytes."""
    entries = plan.originals(written)
    for rank, files in enumerate(written):
        if any(entries[file] != entry for file, entry in files.items()):
            raise BadValue(
                f"At step {step}, the state on rank {rank} is not the same as on lower ranks, so nothing is saved. "
                "Train the model that nw.prepare returns, and name what is meant to differ in per_rank."
            )
