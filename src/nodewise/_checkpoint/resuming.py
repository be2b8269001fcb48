"""The calls of `Checkpoints` that read: `resume`, `steps` and `load`. All are collective, with checked arguments."""

import os
from collections.abc import Mapping
from typing import Any

from .._base.errors import BadValue
from .._base.text import warn
from .._collective.session import Session
from .._lease import owner
from .loading import restore
from .protocol import belonging, starting_point, storage_groups
from .protocol.recovery import Search
from .run_folder import RunFolder
from .storage import catalog
from .storage.disk import Disk
from .storage.remote import locate


def resume(
    ranks: Session,
    folder: RunFolder,
    step: int | str | None,
    state: Mapping[str, Any],
    per_rank: Mapping[str, Any],
    *,
    drop_per_rank: bool,
) -> int:
    storage, is_writable = folder.readable_storage(ranks)
    if not is_writable and ranks.rank == 0:  # Say it now, and not only after hours of training.
        warn(f"{folder.path} cannot be written by every rank, so a save there will fail.")
    wish = storage.decide(
        "resume", lambda: starting_point.Wish(step, owner.attempt(), folder.is_new_to_process())
    )
    lineage = folder.lineage_to_resume(step)
    copies = folder.copies if is_writable else 1
    with Search(storage, folder.mirror_store, restore.divergence) as search:
        if not search.outage:
            is_empty = not catalog.usable(search.catalog, ())
            belonging.pass_over(storage, search.others, folder.mirror_store, is_empty=is_empty)
        assembly = starting_point.find(search, wish, folder.rules, copies, lineage)
        if assembly:
            restore.resume(assembly, state, per_rank, drop_per_rank=drop_per_rank)
    folder.adopt(lineage)
    lineage.seen = max([lineage.seen, *(name.sequence for name in search.catalog)])
    lineage.unusable = set(search.unusable)
    lineage.last_step = assembly.manifest.name.step if assembly else 0
    is_latest = step is None or starting_point.since_going_back(search.catalog, wish)
    if is_writable and is_latest and (mirror := folder.open_mirror(storage)):
        mirror.after_resume(search, folder.rules, lineage)
    return lineage.last_step


def whole_steps(ranks: Session, folder: RunFolder) -> list[int]:
    storage, _ = folder.readable_storage(ranks)
    newest_first: list[int] = []
    with Search(storage, folder.mirror_store, restore.divergence) as search:
        if search.outage:
            raise search.outage
        for name in search.catalog:
            if name.step not in newest_first and search.is_whole(name):
                newest_first.append(name.step)
    return newest_first[::-1]


def load(
    ranks: Session,
    folder: RunFolder,
    source: str | os.PathLike[str],
    step: int | str | None,
    state: Mapping[str, Any],
    names: list[str],
    *,
    strict: bool,
) -> list[str]:
    """`folder` is this run's own, where the files from a URL are kept while they are read."""

    def check_source() -> None:
        locate(source, "Checkpoints.load")

    for name in names:
        if name not in state:
            raise BadValue(f"only has {name!r}, which is not in state. Give some of {list(state)}.")
    ranks.together("Checkpoints.load", check_source)
    store = locate(source, "Checkpoints.load")
    if isinstance(store, Disk):
        storage, _ = storage_groups.find_readable(ranks, store.folder)
        search = Search(storage, None, restore.divergence, own_files=False)
    else:
        search = Search(folder.storage(ranks), store, restore.divergence, own_files=False, has_disks=False)
    with search:
        if search.outage:
            raise search.outage
        assembly = starting_point.asked_for(search, step)
        return restore.warm_start(assembly, state, names, strict=strict)
