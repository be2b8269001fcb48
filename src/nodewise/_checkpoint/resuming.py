"""The calls of `Checkpoints` that read: `resume`, `steps` and `load`. All are collective, with checked arguments."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._base.errors import BadValue
from .._base.text import printable, warn
from .._collective.session import Session
from .._lease import owner
from .._watch import progress
from .loading import foreign, restore
from .protocol import belonging, starting_point, storage_groups
from .protocol.recovery import Search
from .protocol.storage_groups import StorageGroups
from .run_folder import RunFolder
from .state.items import is_merged
from .storage import catalog
from .storage.disk import Disk
from .storage.remote import locate


class Resumed(NamedTuple):
    step: int
    storage: StorageGroups
    extras: dict[str, Any] | None  # what the save added by itself, or None if nothing was loaded


def resume(
    ranks: Session,
    folder: RunFolder,
    step: int | str | None,
    state: Mapping[str, Any],
    per_rank: Mapping[str, Any],
    *,
    drop_per_rank: bool,
) -> Resumed:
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
        if not search.catalog and not search.others:
            storage.on_leaders("resume", lambda: _refuse_other_tools(folder))
        assembly = starting_point.find(search, wish, folder.rules, copies, lineage)
        extras = None
        if assembly:
            extras = restore.resume(assembly, state, per_rank, drop_per_rank=drop_per_rank)
    folder.adopt(lineage)
    lineage.seen = max([lineage.seen, *(name.sequence for name in search.catalog)])
    lineage.unusable = set(search.unusable)
    lineage.last_step = assembly.manifest.name.step if assembly else 0
    is_latest = step is None or starting_point.since_going_back(search.catalog, wish)
    if step is not None and assembly:
        if assembly.manifest.name in starting_point.since_going_back(search.catalog, wish):
            for loader in filter(is_merged, [*state.values(), *per_rank.values()]):
                loader._ignore_skips()  # The script's skip belongs to the going back, which is over.
        elif step != "best":
            progress.went_back(lineage.last_step)
    if is_writable and is_latest and (mirror := folder.open_mirror(storage)):
        mirror.after_resume(search, folder.rules, lineage)
    return Resumed(lineage.last_step, storage, extras)


def _refuse_other_tools(folder: RunFolder) -> None:
    """Starting from the beginning would look like a resume, and waste the job."""
    sign = foreign.sign_of_another_tool(folder.path)
    if sign:
        raise BadValue(
            printable(
                f"{folder.path} holds another tool's checkpoints ({sign}), and none of nodewise's. Give Checkpoints a "
                "folder of its own, and start from those with load(source) if resume() gives 0."
            )
        )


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
    only: list[str] | None,
    *,
    strict: bool,
) -> list[str]:
    """`folder` is this run's own, where the files from a URL are kept while they are read."""

    def is_foreign() -> bool:
        store = locate(source, "Checkpoints.load")
        return isinstance(store, Disk) and foreign.is_foreign(store.folder)

    names = only or list(state)
    for name in names:
        if name not in state:
            raise BadValue(f"only has {name!r}, which is not in state. Give some of {list(state)}.")
    is_theirs = any(ranks.together("Checkpoints.load", is_foreign))
    store = locate(source, "Checkpoints.load")
    if is_theirs and isinstance(store, Disk):
        if step is not None:
            raise BadValue(
                printable(f"{store} is not a folder of nodewise's, so it has no steps. Leave step out.")
            )
        return restore.from_other_tool(ranks, store.folder, state, only, strict=strict)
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
