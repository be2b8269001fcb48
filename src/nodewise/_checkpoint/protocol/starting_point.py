"""Which checkpoint `resume` takes: the newest, an earlier one on request, or where an earlier attempt had got to."""

from typing import Any, NamedTuple

from ..._base.debug import swallow
from ..._base.errors import Diverged
from ..._base.text import warn
from ..._schedulers.slurm import owner
from ..storage import catalog
from ..storage.catalog import Catalog, Lineage, Rules
from ..storage.manifest import Damaged, Name
from ..storage.remote import Unreachable
from . import slurm_marker
from .recovery import Assembly, Search


class Wish(NamedTuple):
    """One call of `resume`."""

    step: int | str | None
    attempt: dict[str, Any]  # rank 0's
    is_first: bool  # in this process, for this folder


def since_going_back(found: Catalog, wish: Wish) -> list[Name]:
    """What earlier attempts of this job saved after they had gone back to the same step. Pure."""
    origins = {name: each.origin for name, each in found.items() if each.origin and wish.is_first}
    return [
        name
        for name, origin in origins.items()
        if origin.get("from") == str(wish.step)
        and (owner.was_restarted(origin, wish.attempt) or owner.was_requeued(origin, wish.attempt))
    ]


def find(search: Search, wish: Wish, rules: Rules, copies: int, lineage: Lineage) -> Assembly | None:
    """Collective."""
    storage, found = search.storage, search.catalog
    later = list(found) if wish.step is None else since_going_back(found, wish)
    if search.outage:
        return _without_mirror(search, wish, later, copies, lineage)
    overtaken = catalog.overtaken(search.local, search.mirrored)
    later.sort(key=overtaken.__contains__)
    if wish.step is not None and later:
        try:
            assembly = search.first_whole(later, copies, keep=True)
        except (Damaged, Diverged):
            later = []
        if later and storage.rank == 0:
            warn(f"This job has saved since it went back to step={wish.step!r}, so it carries on from there.")
    elif wish.step is None:
        assembly = search.first_whole(later, copies, keep=True)
    if wish.step is not None and not later:
        return asked_for(search, wish.step, rules)
    name = assembly.manifest.name if assembly else None
    if name and overtaken and name not in overtaken:
        search.unusable |= dict.fromkeys(overtaken, "a later run went on without it")
        if overtaken[0] > name and storage.rank == 0:
            warn(
                f"Step {overtaken[0].step} was left on these nodes by an earlier run. A later run went on without "
                f"it, so step {name.step} is loaded."
            )
    if wish.is_first:
        storage.decide("resume", lambda: slurm_marker.check(storage.folder, name, found))
    # The best may be old. Unless new nodes get it too, it is lost with the last of the old ones.
    best = catalog.best_of(found, rules.best)
    is_at_risk = storage.is_unshared and name and best and best != name and not search.is_mirrored(best)
    if best and is_at_risk and not search.assemble(best, copies) and storage.rank == 0:
        warn(f"The best checkpoint, step {best.step}, is not whole: {search.unusable[best]}.")
    return assembly


def asked_for(search: Search, step: int | str | None, rules: Rules | None = None) -> Assembly:
    """Collective. One that is not finite is taken only if its step is given as a number."""
    best = rules.best if rules else None
    while True:
        names = catalog.finite_candidates(search.catalog, step, best, search.place, search.diverged)
        with swallow(Diverged):  # The search has noted these, so the next round has another best.
            assembly = search.first_whole(names, 1, keep=False, must_be_finite=not isinstance(step, int))
            assert assembly
            return assembly


def _without_mirror(search: Search, wish: Wish, later: list[Name], copies: int, lineage: Lineage) -> Assembly:
    """Go on only if the mirror cannot hold anything newer: these nodes have been this job's since it saved."""
    names = [name for name in later if search.catalog[name].condition != "unfinished"]
    origin = (search.catalog[names[0]].origin or {}) if names else {}
    is_ours = names and (names[0].token in lineage.saved or owner.was_restarted(origin, wish.attempt))
    is_repeat = wish.is_first and {wish.attempt["attempt"], wish.attempt["restarts"]} != {"0"}
    if not names and isinstance(wish.step, int) and not is_repeat:
        names = [name for name in search.catalog if name.step == wish.step]
    elif not is_ours:
        names = []
    if not (assembly := search.assemble(names[0], copies) if names else None):
        raise Unreachable(
            f"{search.outage} Nothing was loaded, because the mirror may hold the newest checkpoint."
        )
    if search.storage.rank == 0:
        warn(f"{search.outage} Step {names[0].step} loads without it.")
    return assembly
