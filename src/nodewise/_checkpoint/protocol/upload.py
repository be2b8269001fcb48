"""Copies one committed checkpoint to the mirror: each file from one node that has it, and the manifest last."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ..._base.debug import swallow
from ..._base.errors import NodewiseError, RankLost
from ..._base.files import LONGEST_LAG
from ..._base.waiting import polling
from ..storage.disk import Disk
from ..storage.manifest import MANIFEST, Damaged, Manifest, Name
from ..storage.runs import mark_of, series_of
from ..storage.store import Chunks, Store
from . import plan
from .storage_groups import StorageGroups

DOING = "mirror the checkpoints"


class _Holdings(NamedTuple):
    """What one rank knows of a checkpoint's files. Only a leader lists them."""

    listed: list[str]
    bad: set[str]
    sent: set[str]


class Uploader:
    """It remembers what this rank has sent, so that a copy which failed half way does not send that again."""

    def __init__(self, mirror: Store) -> None:
        self._mirror = mirror
        self._sent: dict[Name, set[str]] = defaultdict(set)

    def copy(self, storage: StorageGroups, name: Name, target: Name) -> None:
        """Collective. Raises Damaged if the job's disks do not hold it whole."""
        holdings = _Holdings([], set(), self._sent[target])

        def has_manifest() -> bool:
            if storage.is_leader:
                holdings.listed.extend(storage.disk.names(str(name)))
            return MANIFEST in holdings.listed

        readers = storage.step(DOING, has_manifest)
        if not any(readers):
            raise Damaged(f"{MANIFEST} is missing")
        manifest = storage.decide(DOING, partial(storage.disk.manifest, name), rank=readers.index(True))
        copied = dataclasses.replace(manifest, name=target)
        absent = storage.decide(DOING, partial(self._begin, copied))
        holdings.sent.difference_update(absent)
        # A file that turns out to be bad on one disk is dealt to another in the next turn.
        while True:
            share = storage.step(DOING, lambda: holdings, partial(_deal, manifest, storage.leaders))
            if share is None:
                break
            storage.step(DOING, partial(self._send, storage, manifest, target, share, holdings))
        with _marking(storage, manifest):
            storage.decide(DOING, partial(self._commit, copied))
        self._sent.clear()

    def _begin(self, manifest: Manifest) -> list[str]:
        if MANIFEST in self._mirror.names(str(manifest.name)):  # It is a damaged copy.
            self._mirror.remove(manifest.name)
        self._mirror.begin(manifest.name)
        return self._mirror.missing_or_cut(manifest)

    def _send(
        self, storage: StorageGroups, manifest: Manifest, target: Name, share: list[str], holdings: _Holdings
    ) -> None:
        if share and isinstance(self._mirror, Disk):
            self._mirror.begin(target)  # This node may not see the new folder yet.
        for file in share:
            try:
                with contextlib.closing(storage.disk.chunks(manifest.name, file)) as chunks:
                    self._mirror.write(target, file, _readable(storage, chunks), manifest.files[file])
                holdings.sent.add(file)
            except Damaged:
                holdings.bad.add(file)

    def _commit(self, manifest: Manifest) -> None:
        lag = LONGEST_LAG if isinstance(self._mirror, Disk) else 0
        for _ in polling(lag, longest=1):
            wrong = self._mirror.missing_or_cut(manifest)
            if not wrong:
                self._mirror.commit(manifest)
                return
        raise NodewiseError(f"{wrong[0]} was sent, but rank 0 does not find it there")


@contextlib.contextmanager
def _marking(storage: StorageGroups, manifest: Manifest) -> Iterator[None]:
    """Collective, around a commit. The mark comes first, so that no crash leaves a copy without one.

    After such a crash, the unfinished copy shows that the mirror is the run's. A commit that fails takes its mark
    back, because the run goes on, and may prune the checkpoint that the unfinished copy is known by.
    """
    series = series_of(manifest.origin)
    if not storage.run or not series or not storage.in_memory:
        yield
        return

    def mark() -> None:
        if storage.folder.is_dir():
            storage.disk.mark(manifest)

    is_first = series not in storage.run.mirrored
    storage.run.mirrored.add(series)
    storage.on_leaders(DOING, mark)
    try:
        yield
    except RankLost:
        raise
    except Exception:
        if is_first:
            storage.run.mirrored.discard(series)
            with swallow(OSError):  # All ranks must raise the same.
                storage.disk.delete(mark_of(series))
        raise


def _readable(storage: StorageGroups, chunks: Chunks) -> Chunks:
    """Tells an error of our own disk from one of the mirror."""
    try:
        yield from storage.until_lost(chunks)
    except OSError as error:
        raise Damaged(str(error)) from error


def _deal(manifest: Manifest, leaders: list[int], reports: list[_Holdings]) -> list[list[str]] | list[None]:
    """For each rank, the files to send next. None for all, once every file has been sent."""
    whole = {leader: set(reports[leader].listed) for leader in set(leaders)}
    unsent = {file: entry.size for file, entry in manifest.files.items()}
    for leader, report in zip(leaders, reports, strict=True):
        whole[leader] -= report.bad
        for file in report.sent:
            unsent.pop(file, None)
    if not unsent:
        return [None] * len(leaders)
    lost = sorted(set(unsent).difference(*whole.values()))
    if lost:
        raise Damaged(f"{lost[0]} is whole on none of this job's disks")
    return plan.carriers(unsent, leaders, whole)
