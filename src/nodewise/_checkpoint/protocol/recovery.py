"""Finds a checkpoint that the job's disks and its mirror hold whole between them, and puts it on each disk."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..._base.debug import swallow
from ..._base.errors import RankLost
from ..._base.files import LONGEST_LAG, await_visible
from ..._base.text import warn
from ..._collective.protocol.rounds import to_all
from ..storage import catalog, scratch
from ..storage.catalog import Catalog
from ..storage.disk import Disk
from ..storage.lease import lease_on
from ..storage.manifest import (
    DATA_FILE,
    Damaged,
    FileEntry,
    Manifest,
    Name,
    data_file,
    is_per_rank,
    is_replicated,
    writer_of,
)
from ..storage.opened import OpenCheckpoint
from ..storage.remote import Unreachable
from ..storage.store import Store
from . import belonging, peer_copy, plan
from .storage_groups import StorageGroups

_DOING = "resume from the checkpoints"

# The files that a rank has found right, and what is wrong with each of the rest.
Check = tuple[dict[str, FileEntry], dict[str, str]]


@dataclass
class Assembly:
    """A checkpoint, and which ranks have found which of its files right."""

    storage: StorageGroups
    files: OpenCheckpoint
    held: peer_copy.Held
    flaws: list[tuple[str, str]]

    @property
    def manifest(self) -> Manifest:
        return self.files.manifest

    def add(self, checks: list[Check]) -> None:
        for mine, (right, flaws) in zip(self.held, checks, strict=True):
            mine.update(right)
            self.flaws += flaws.items()

    def bring(self, needed: Collection[str], copies: int = 1) -> None:
        """Collective: afterwards this rank sees the files that it `needed`."""
        storage, name = self.storage, self.manifest.name
        needs = storage.step(_DOING, lambda: sorted(needed))
        self.held = peer_copy.spread(storage, name, self.held, needs, copies)
        _await_files(storage.folder / str(name), needed)


class Search(contextlib.ExitStack):
    """One look at the job's disks and its mirror. Every method is collective, and so is leaving its block.

    Without `own_files`, the ranks' per_rank files are of no interest. Without `has_disks`, only the mirror is.
    `divergence` is collective, and says what is not finite in a checkpoint. A search `for_save` does not wait for
    a mirror that hangs.
    """

    def __init__(
        self,
        storage: StorageGroups,
        mirror: Store | None,
        divergence: Callable[[Assembly], str | None],
        *,
        own_files: bool = True,
        has_disks: bool = True,
        for_save: bool = False,
    ) -> None:
        super().__init__()
        self.storage = storage
        self._mirror = mirror
        self._own_files = own_files
        places = [storage.folder, mirror] if has_disks else [mirror]
        self.place = " and ".join(str(place) for place in places if place)
        self.unusable: dict[Name, str] = {}  # with the reason
        self.diverged: dict[Name, str] = {}  # those of them that are whole, but not finite
        self._divergence = divergence
        self._here: dict[Name, Manifest] = {}
        self._there: dict[Name, Manifest] = {}  # on rank 0
        looks = has_disks and storage.is_first_on_node
        on_disks: Catalog = storage.step(
            _DOING, lambda: Disk(storage.folder).survey(self._here) if looks else {}, to_all(catalog.merge)
        )
        self.mirrored: Catalog = {}
        self.outage: Unreachable | None = None
        survey: Callable[[], Catalog] = self._survey_mirror
        if mirror and for_save:
            survey = partial(belonging.before_save, mirror, survey)
        try:
            self.mirrored = storage.decide(_DOING, survey) if mirror else {}
        except Unreachable as error:
            self.outage = error
        self.local = on_disks
        if has_disks:
            self.local = belonging.settle(
                storage, on_disks, self.mirrored if mirror and not self.outage else None
            )
        self.others = {name: found for name, found in on_disks.items() if name not in self.local}
        self.catalog = catalog.merge([self.local, self.mirrored])
        catalog.refuse_newer(self.catalog, self.place)

    def _survey_mirror(self) -> Catalog:
        assert self._mirror
        try:
            return self._mirror.survey(self._there)
        except OSError as error:
            raise Unreachable(f"Cannot use the mirror {self._mirror}: {error.strerror}.") from error

    def is_mirrored(self, name: Name) -> bool:
        return name in self.mirrored and self.mirrored[name].condition == "committed"

    def first_whole(
        self, names: list[Name], copies: int, *, keep: bool, must_be_finite: bool = True
    ) -> Assembly | None:
        """None if none of these was ever committed. Raises if some were, and none is whole.

        What only the mirror has is fetched into the folder if it is to `keep`, and otherwise for this block.
        """
        whole = filter(None, (self.assemble(name, copies, keep=keep) for name in names))
        assembly = next((each for each in whole if not must_be_finite or self._is_finite(each)), None)
        reasons = catalog.reasons(self.unusable)
        finished = {name for name in names if self.catalog[name].condition != "unfinished"}
        if not assembly and finished:
            if finished <= set(self.diverged):
                raise catalog.none_is_finite(self.place, self.diverged)
            advice = "Run on the nodes that have the missing files, or move the folder away to start afresh."
            if len(names) < len(self.catalog):
                advice = "Run on the nodes that have the missing files, or give another step."
            lines = [
                f"There are checkpoints in {self.place}, but none is whole that could be used:",
                *reasons,
            ]
            raise Damaged("\n  ".join(lines) + f"\n{advice}")
        start = f"step {assembly.manifest.name.step}" if assembly else "the beginning"
        if self.storage.rank == 0:
            for reason in reasons:
                warn(f"Starting from {start}, and passing over {reason}.")
        return assembly

    def _is_finite(self, assembly: Assembly) -> bool:
        name = assembly.manifest.name
        problem = self._divergence(assembly)
        if problem:
            self.unusable[name] = self.diverged[name] = problem
            assembly.files.close()
        return not problem

    def assemble(self, name: Name, copies: int, *, keep: bool = True) -> Assembly | None:
        """Check a checkpoint, and mend it on every disk. If it is not whole, say why in `unusable`."""
        assembly = self._examine(name)
        if not assembly:
            return None
        if self._mirror and self.storage.in_memory:
            self.storage.on_leaders(_DOING, self.storage.disk.make_if_temporary)
        if self._lost(assembly) and self.is_mirrored(name):
            if not keep and name not in self.local:
                self._move_aside(assembly)
            self._fetch(assembly, copies)
        storage = assembly.storage
        manifest = assembly.manifest
        flaws = assembly.flaws
        if lost := self._lost(assembly):
            reason = dict(flaws).get(lost[0], f"{lost[0]} is on none of this job's disks")
            if len(lost) > 1:
                reason += f", and {len(lost) - 1} more files are lost"
            self.unusable[name] = reason
            assembly.files.close()
            return None
        if flaws and storage.rank == 0:
            _, flaw = flaws[0]
            more = f", and {len(flaws) - 1} more are damaged" if len(flaws) > 1 else ""
            warn(f"Step {name.step} ({name}) loads without a damaged file: {flaw}{more}.")
        has_own = self._wants_own(manifest) and manifest.per_rank
        assembly.bring([data_file("rank", storage.rank)] if has_own else [], copies)
        lacks_manifest = storage.is_leader and name not in self._here
        storage.step(_DOING, lambda: storage.disk.commit(manifest) if lacks_manifest else None)
        _await_files(storage.folder / str(name), filter(is_replicated, manifest.files))
        if storage is self.storage:
            self.local = catalog.merge([self.local, {name: self.catalog[name]}])
        return assembly

    def is_whole(self, name: Name) -> bool:
        """Writes nothing. At a URL it looks only at the files' sizes, as a check would download them all."""
        assembly = self._examine(name)
        if not assembly:
            return False
        assembly.files.close()
        lost = self._lost(assembly)
        if not lost or not self.is_mirrored(name):
            return not lost
        mirror, manifest = self._mirror, assembly.manifest
        assert mirror
        if not isinstance(mirror, Disk):
            return bool(
                self.storage.decide(_DOING, lambda: set(lost).isdisjoint(mirror.missing_or_cut(manifest)))
            )
        share = lost[self.storage.rank :: self.storage.session.world_size]
        with contextlib.closing(OpenCheckpoint(mirror, manifest)) as files:
            return not any(self.storage.step(_DOING, lambda: any(map(files.flaw, share))))

    def _examine(self, name: Name) -> Assembly | None:
        """Check what the disks have of it."""
        storage, found = self.storage, self.catalog[name]
        if found.condition != "committed":
            self.unusable[name] = found.problem or "its save never finished"
            return None

        def look() -> tuple[bool, list[str]]:
            looks = storage.is_first_on_node and name in self.local
            return name in self._here, storage.disk.names(str(name)) if looks else []

        def verify() -> Check:
            flaws = {file: files.flaw(file, LONGEST_LAG) for file in self._wanted(manifest, present)}
            right = {file: manifest.files[file] for file, flaw in flaws.items() if not flaw}
            return right, {file: f"{file} on {storage.host} {flaw}" for file, flaw in flaws.items() if flaw}

        reader, present = storage.step(_DOING, look, partial(_share_out, storage.leaders))
        manifest = storage.decide(_DOING, lambda: self._here.get(name) or self._there[name], rank=reader)
        files = self.enter_context(contextlib.closing(OpenCheckpoint(storage.disk, manifest)))
        assembly = Assembly(storage, files, [{} for _ in storage.leaders], [])
        assembly.add(storage.step(_DOING, verify))
        return assembly

    def _wants_own(self, manifest: Manifest) -> bool:
        """With another number of ranks, their own files are of no use."""
        return self._own_files and manifest.world_size == self.storage.session.world_size

    def _wanted(self, manifest: Manifest, files: Iterable[str]) -> list[str]:
        own = self._wants_own(manifest)
        return [file for file in files if file in manifest.files and (own or not is_per_rank(file))]

    def _lost(self, assembly: Assembly) -> list[str]:
        whole = plan.originals(assembly.held)
        return [
            file for file in self._wanted(assembly.manifest, assembly.manifest.files) if file not in whole
        ]

    def _move_aside(self, assembly: Assembly) -> None:
        folder = self.storage.folder / self.storage.decide(_DOING, scratch.new_name)
        storage = assembly.storage = dataclasses.replace(self.storage, folder=folder)
        assembly.files.store = storage.disk
        lease = lease_on(storage.disk)

        def remove() -> None:
            assembly.files.close()
            with swallow(RankLost):
                storage.step(_DOING, lambda: None)  # no rank reads it any more
            if storage.is_leader:
                lease.release()
                with swallow(OSError):
                    storage.disk.remove_all()

        self.callback(remove)
        if storage.in_memory:  # another job that clears the folder must leave this alone
            storage.on_leaders(_DOING, lease.hold)

    def _fetch(self, assembly: Assembly, copies: int) -> None:
        """Each lost file is downloaded once. Peers pass it on from there."""
        storage = assembly.storage
        manifest = assembly.manifest
        mirror = self._mirror
        sizes = {file: manifest.files[file].size for file in self._lost(assembly)}
        share = {file: sizes[file] for file in plan.carriers(sizes, storage.leaders)[storage.rank]}

        def fetch() -> Check:
            assert mirror
            right, flaws = {}, {}
            for file in share:
                storage.disk.begin(manifest.name)
                try:
                    with contextlib.closing(mirror.chunks(manifest.name, file)) as chunks:
                        storage.disk.write(
                            manifest.name, file, storage.until_lost(chunks), manifest.files[file]
                        )
                    right[file] = manifest.files[file]
                except (Damaged, FileNotFoundError) as error:
                    flaw = "is cut or has the wrong checksum" if isinstance(error, Damaged) else "is missing"
                    flaws[file] = f"{file} in {mirror} {flaw}"
            return right, flaws

        if storage.in_memory:
            storage.check_room(_DOING, lambda: share, copies)
        assembly.add(storage.step(_DOING, fetch))


def _await_files(home: Path, files: Iterable[str]) -> None:
    for file in files:
        if not os.path.exists(home / file):  # a listing for each of many files would be quadratic
            await_visible(home / file)


def _share_out(leaders: list[int], seen: list[tuple[bool, list[str]]]) -> list[tuple[int, list[str]]]:
    """For each rank: who has the manifest, and its share of the files to check on its filesystem."""
    reader = next((rank for rank, (has_manifest, _) in enumerate(seen) if has_manifest), 0)
    shares: list[list[str]] = [[] for _ in seen]
    for ranks in plan.groups(leaders).values():
        # Sorted, files of one kind and so of like size are neighbours, and go to different ranks.
        files = sorted({file for rank in ranks for file in seen[rank][1]})
        # A rank checks what it wrote, since that is what it will read.
        writers = {file: writer_of(file) for file in files if DATA_FILE.fullmatch(file)}
        members = set(ranks)
        rest = [file for file, writer in writers.items() if writer not in members]
        for number, rank in enumerate(ranks):
            shares[rank] = rest[number :: len(ranks)]
        for file, writer in writers.items():
            if writer is not None and writer in members:
                shares[writer].append(file)
    return [(reader, share) for share in shares]
