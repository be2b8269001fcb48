"""Copies one committed checkpoint to the mirror: each file from one node that has it, and the manifest last."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..._base.errors import NodewiseError, RankLost
from ..._base.files import LONGEST_LAG
from ..._base.waiting import polling
from ..._collective.protocol.rounds import to_all
from ..storage.disk import Disk
from ..storage.manifest import MANIFEST, Damaged, Manifest, Name
from ..storage.runs import mark_of, series_of
from ..storage.store import Chunks, Store
from . import plan
from .storage_groups import StorageGroups

DOING = "mirror the checkpoints"


class Uploader:
    """It remembers what this rank has sent, so that a copy which failed half way does not send that again."""

    def __init__(self, storage: StorageGroups, mirror: Store) -> None:
        self.storage, self._mirror = storage, mirror
        self._sent: dict[Name, set[str]] = defaultdict(set)

    def copy(self, name: Name, target: Name) -> None:
        """Collective. Raises Damaged if the job's disks do not hold it whole."""
        storage, files = self.storage, list[str]()

        def look() -> bool:
            files.extend(storage.disk.names(str(name)) if storage.is_leader else ())
            return MANIFEST in files

        readers = storage.step(DOING, look)
        if not any(readers):
            raise Damaged(f"{MANIFEST} is missing")
        reader = readers.index(True)
        manifest = storage.step(
            DOING,
            lambda: storage.disk.manifest(name) if storage.rank == reader else None,
            to_all(lambda manifests: manifests[reader]),
        )
        copied = dataclasses.replace(manifest, name=target)
        absent = storage.decide(DOING, partial(self._begin, copied))
        self._sent[target].difference_update(absent)
        bad: set[str] = set()  # on this rank's disk
        while True:
            deal = partial(_deal, manifest, storage.leaders)
            share, is_done = storage.step(DOING, lambda: (files, bad, self._sent[target]), deal)
            if is_done:
                break
            storage.step(DOING, partial(self._send, manifest, target, share, bad))
        with self._marking(manifest):
            storage.decide(DOING, partial(self._commit, copied))
        self._sent.clear()

    def _begin(self, manifest: Manifest) -> list[str]:
        if MANIFEST in self._mirror.names(str(manifest.name)):  # a damaged copy
            self._mirror.remove(manifest.name)
        self._mirror.begin(manifest.name)
        return self._mirror.missing_or_cut(manifest)

    def _send(self, manifest: Manifest, target: Name, share: list[str], bad: set[str]) -> None:
        if share and isinstance(self._mirror, Disk):
            self._mirror.begin(target)  # this node may not see the new folder yet
        for file in share:
            try:
                opened = self.storage.disk.chunks(manifest.name, file)
                with contextlib.closing(opened):
                    self._mirror.write(target, file, _readable(self.storage, opened), manifest.files[file])
                self._sent[target].add(file)
            except Damaged:
                bad.add(file)

    @contextlib.contextmanager
    def _marking(self, manifest: Manifest) -> Iterator[None]:
        """Collective, around a commit. The mark comes first, so that no crash leaves a copy without one.

        After such a crash, the unfinished copy shows that the mirror is the run's. A commit that fails takes its mark
        back, because the run goes on, and may prune the checkpoint that the unfinished copy is known by.
        """
        storage, series = self.storage, series_of(manifest.origin)
        if not storage.run or not series or not storage.in_memory:
            yield
            return
        is_first, has_folder = (
            series not in storage.run.mirrored,
            storage.is_leader and storage.folder.is_dir(),
        )
        storage.run.mirrored.add(series)
        storage.step(DOING, lambda: storage.disk.mark(manifest) if has_folder else None)
        try:
            yield
        except RankLost:
            raise
        except Exception:
            if is_first:
                storage.run.mirrored.discard(series)
                storage.disk.delete(mark_of(series))
            raise

    def _commit(self, manifest: Manifest) -> None:
        for _ in polling(LONGEST_LAG if isinstance(self._mirror, Disk) else 0, longest=1):
            if not (wrong := self._mirror.missing_or_cut(manifest)):
                return self._mirror.commit(manifest)
        raise NodewiseError(f"{wrong[0]} was sent, but rank 0 does not find it there")


def _readable(storage: StorageGroups, chunks: Chunks) -> Chunks:
    """Tells an error of our own disk from one of the mirror."""
    try:
        yield from storage.until_lost(chunks)
    except OSError as error:
        raise Damaged(str(error)) from error


def _deal(manifest: Manifest, leaders: list[int], reports: list[Any]) -> list[Any]:
    """For each rank, the files to send next, and whether there are none for anyone."""
    has = {leader: set(reports[leader][0]) for leader in set(leaders)}
    sizes = {file: entry.size for file, entry in manifest.files.items()}
    for leader, (_, bad, sent) in zip(leaders, reports, strict=True):
        has[leader] -= bad
        for file in sent:
            sizes.pop(file, None)
    if lost := sorted(set(sizes).difference(*has.values())):
        raise Damaged(f"{lost[0]} is whole on none of this job's disks")
    return [(share, not sizes) for share in plan.carriers(sizes, leaders, has)]
