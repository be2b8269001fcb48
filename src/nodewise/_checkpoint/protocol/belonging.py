"""Before a run resumes or saves, all ranks agree on which checkpoints in its folder are its own."""

import os
import stat
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.own_folders import refuse_foreign
from ..._base.text import printable, warn
from ..._recovery.background import in_background
from ..storage.catalog import Catalog
from ..storage.disk import Disk
from ..storage.manifest import parse_name
from ..storage.remote import Unreachable
from ..storage.runs import series_of
from ..storage.store import Store
from .storage_groups import StorageGroups

T = TypeVar("T")

_DOING = "find this run's checkpoints"
_MIRROR_ANSWERS_WITHIN = 20.0  # seconds


class OtherRun(BadValue):
    """The folder holds only another run's checkpoints."""


def refuse_other_users(*stores: Store | None) -> None:
    """Raise if another user could have put checkpoints there. A disk that refuses is left for its user to report."""
    for store in stores:
        if not isinstance(store, Disk):
            continue
        with swallow(OSError):
            refuse_foreign(store.folder)
            if os.stat(store.folder).st_mode & stat.S_IWOTH:
                for name in filter(parse_name, store.names()):
                    refuse_foreign(store.folder / name)


def before_save(mirror: Store, look: Callable[[], T]) -> T:
    """A look at a mirror that may hang. That counts as an outage, through which a save goes on."""
    try:
        answer = in_background("nodewise-mirror", look)
    except RuntimeError:  # Python may be exiting, and then starts no thread.
        return look()
    if not wait([answer], _MIRROR_ANSWERS_WITHIN).done:
        raise Unreachable(f"The mirror {mirror} has not answered for {_MIRROR_ANSWERS_WITHIN:g} s.")
    return answer.result()


def needs_look(storage: StorageGroups, mirror: Store | None) -> bool:
    """Collective, before a first save with no resume. An empty folder need not wait for its mirror."""
    assert storage.run

    def has_series() -> bool:
        with swallow(OSError):  # the save itself reports it
            found = Disk(storage.folder).survey() if storage.is_leader else {}
            return any(series_of(each.origin) for each in found.values())
        return False

    if storage.run.has_looked or not (mirror or storage.in_memory):
        return False
    if any(storage.step(_DOING, has_series)):
        return True
    settle(storage, {}, None)
    return False


def settle(storage: StorageGroups, local: Catalog, mirrored: Catalog | None) -> Catalog:
    """Collective. Updates what the run knows, and returns its own of `local`."""
    run = storage.run
    if not run:
        return local
    marks = storage.step(_DOING, lambda: storage.disk.marks() if local and storage.is_leader else set())
    marked = set().union(*marks)
    run.in_memory |= storage.in_memory
    run.adopt(storage.decide(_DOING, lambda: run.after_looking(local, marked, mirrored)))
    return run.own(local)


def pass_over(storage: StorageGroups, others: Catalog, mirror: Store | None, *, is_empty: bool) -> None:
    """Say that the folder holds `others`. With `is_empty`, a resume has found nothing else.

    Leftovers in memory must not stop a job, which cannot choose its nodes. But in a lasting folder they may be the
    very run that the user means, with a misspelt mirror, and starting from the beginning would waste the job.
    """
    if not others:
        return
    assert storage.run
    name, found = next(iter(others.items()))
    their_mirror = (found.origin or {}).get("mirror")
    if not mirror:
        whose = "a run that has a mirror, and was started in another folder"
    elif not their_mirror:
        whose = "a run that has no mirror, and was started in another folder"
    elif their_mirror == storage.run.place.mirror:
        whose = f"an earlier run, whose mirror {mirror} was deleted or moved"
    else:
        whose = f"another run, whose mirror is not {mirror}"
    facts = f"Step {name.step} in {storage.folder} belongs to {whose}."
    if is_empty and not storage.run.in_memory:
        raise OtherRun(
            printable(
                f"{facts} To start a new run, give it a folder of its own. To carry on with that one, give its "
                f"mirror, or copy {storage.folder / str(name)} into this mirror."
            )
        )
    if storage.rank == 0:
        warn(printable(f"{facts} That run's checkpoints are left alone. Remove them if nobody needs them."))
