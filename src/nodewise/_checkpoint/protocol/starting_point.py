"""Which checkpoint `resume` takes: the newest, an earlier one on request, or where an earlier attempt had got to."""

from typing import Any, NamedTuple

from ..._base.debug import note_swallowed, swallow
from ..._base.errors import Diverged
from ..._base.text import warn
from ..._lease import owner
from ..storage import catalog
from ..storage.catalog import Catalog, Lineage, Rules
from ..storage.manifest import Damaged, Name
from ..storage.remote import Unreachable
from . import marker
from .recovery import Assembly, Search


class Wish(NamedTuple):
    """One call of `resume`."""

    step: int | str | None
    attempt: dict[str, Any]  # rank 0's
    is_first: bool  # in this process, for this folder


def since_going_back(found: Catalog, wish: Wish) -> list[Name]:
    """What earlier attempts of this job saved after they had gone back to the same step. Pure."""
    if not wish.is_first:
        return []
    names = []
    for name, each in found.items():
        origin = each.origin or {}
        is_earlier = owner.was_restarted(origin, wish.attempt) or owner.was_requeued(origin, wish.attempt)
        if is_earlier and origin.get("from") == str(wish.step):
            names.append(name)
    return names


def find(search: Search, wish: Wish, rules: Rules, copies: int, lineage: Lineage) -> Assembly | None:
    """Collective."""
    storage = search.storage
    found = search.catalog
    later = list(found) if wish.step is None else since_going_back(found, wish)
    if search.outage:
        return _without_mirror(search, wish, later, copies, lineage)
    overtaken = catalog.overtaken(search.local, search.mirrored)
    later.sort(key=lambda name: name in overtaken)  # Those come last.
    if wish.step is None:
        assembly = search.first_whole(later, copies, keep=True)
    else:
        assembly = _carry_on(search, wish, later, copies)
        if not assembly:
            return asked_for(search, wish.step, rules)
    name = assembly.manifest.name if assembly else None
    if name and overtaken and name not in overtaken:
        _pass_over(search, overtaken, name)
    if wish.is_first:
        storage.decide("resume", lambda: marker.check(storage.folder, name, found))
    if name and storage.is_unshared:
        _spread_best(search, rules, copies, name)
    return assembly


def _carry_on(search: Search, wish: Wish, later: list[Name], copies: int) -> Assembly | None:
    """The newest of what this job has saved since it went back, if any can be used."""
    if not later:
        return None
    try:
        assembly = search.first_whole(later, copies, keep=True)
    except (Damaged, Diverged) as error:
        note_swallowed(error)
        return None
    if assembly and search.storage.rank == 0:
        warn(f"This job has saved since it went back to step={wish.step!r}, so it carries on from there.")
    return assembly


def _pass_over(search: Search, overtaken: list[Name], resumed: Name) -> None:
    search.unusable |= dict.fromkeys(overtaken, "a later run went on without it")
    if overtaken[0] > resumed and search.storage.rank == 0:
        warn(
            f"Step {overtaken[0].step} was left on these nodes by an earlier run. A later run went on without "
            f"it, so step {resumed.step} is loaded."
        )


def _spread_best(search: Search, rules: Rules, copies: int, resumed: Name) -> None:
    """The best may be old. Unless new nodes get it too, it is lost with the last of the old ones."""
    best = catalog.best_of(search.catalog, rules.best)
    if not best or best == resumed or search.is_mirrored(best):
        return
    if not search.assemble(best, copies) and search.storage.rank == 0:
        warn(f"The best checkpoint, step {best.step}, is not whole: {search.unusable[best]}.")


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
    name = _surely_newest(search.catalog, wish, later, lineage)
    assembly = search.assemble(name, copies) if name else None
    if not assembly:
        raise Unreachable(
            f"{search.outage} Nothing was loaded, because the mirror may hold the newest checkpoint."
        )
    if search.storage.rank == 0:
        warn(f"{search.outage} Step {assembly.manifest.name.step} loads without it.")
    return assembly


def _surely_newest(found: Catalog, wish: Wish, later: list[Name], lineage: Lineage) -> Name | None:
    newest = next((name for name in later if found[name].condition != "unfinished"), None)
    if newest:
        is_ours = newest.token in lineage.saved or owner.was_restarted(
            found[newest].origin or {}, wish.attempt
        )
        return newest if is_ours else None
    # An earlier attempt that went back to this step may have saved since, and only the mirror would show that.
    has_earlier_attempt = wish.attempt["attempt"] != "0" or wish.attempt["restarts"] != "0"
    if wish.is_first and has_earlier_attempt:
        return None
    return next((name for name in found if name.step == wish.step), None)
