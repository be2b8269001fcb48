"""What the job's disks hold between them, and which checkpoints to keep. Pure functions."""

import math
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..._base.errors import BadValue, Diverged, NodewiseError
from ..._base.text import listed
from .manifest import Damaged, Manifest, Name, NewerFormat

Condition = Literal["committed", "newer", "unreadable", "damaged", "unfinished"]
_TRUST: tuple[Condition, ...] = get_args(Condition)
# What `unranked` may hold. A correct script may save for hours before its first metric, and must not fill the disk.
_UNRANKED_COUNT, _UNRANKED_BYTES = 100, 8 << 30


@dataclass(frozen=True)
class Found:
    """What a checkpoint's folder on one disk says about it, without a look at its data."""

    condition: Condition
    problem: str = ""
    metrics: Mapping[str, float] | None = None
    best: tuple[str, str] | None = None
    keep_every: int | None = None
    origin: Mapping[str, str | None] | None = None
    size: int = 0
    is_checked: bool = True  # whether its save is known to have found it finite

    @classmethod
    def of(cls, manifest: Manifest) -> "Found":
        return cls(
            "committed",
            metrics=manifest.metrics,
            best=manifest.best,
            keep_every=manifest.keep_every,
            origin=manifest.origin,
            size=sum(entry.size for entry in manifest.files.values()),
            is_checked="series" in (manifest.origin or {}),  # Whatever writes a series also makes the check.
        )


Catalog = dict[Name, Found]


class NoCheckpoint(NodewiseError, FileNotFoundError):
    """The folder does not hold the checkpoint that was asked for."""


@dataclass
class Lineage:
    """What a run knows of its folder, which tells its own checkpoints from those of other runs."""

    seen: int = 0  # the highest sequence that `resume` found
    saved: set[str] = field(default_factory=set)  # the tokens of its own saves
    unusable: set[Name] = field(default_factory=set)
    last_step: int | None = None  # resumed or saved
    went_back_to: str | None = None  # what its first `resume` asked for, unless that was the newest
    run: str = field(default_factory=lambda: secrets.token_hex(4))


@dataclass(frozen=True)
class Rules:
    keep: int
    best: tuple[str, str] | None
    keep_every: int | None


def merge(catalogs: Iterable[Catalog]) -> Catalog:
    """One catalog, newest first.

    A manifest is written only after every copy is synced, so one manifest on any disk is a commit.
    """
    merged: Catalog = {}
    for catalog in catalogs:
        for name, found in catalog.items():
            if name not in merged or _TRUST.index(found.condition) < _TRUST.index(merged[name].condition):
                merged[name] = found
    return {name: merged[name] for name in sorted(merged, reverse=True)}


def refuse_newer(catalog: Catalog, folder: object) -> None:
    """We can neither load nor safely prune what a later release wrote, and must not go behind it."""
    for name, found in catalog.items():
        if found.condition == "newer":
            raise NewerFormat(
                f"The checkpoint {name} in {folder} was written by a newer nodewise: {found.problem}. "
                "Upgrade nodewise, or use another folder."
            )


def best_of(catalog: Catalog, best: tuple[str, str] | None) -> Name | None:
    """The first step to reach the best value. NaN is never the best."""
    if best is None:
        return None
    metric, mode = best
    values = {name: (found.metrics or {}).get(metric, math.nan) for name, found in catalog.items()}
    scores = {name: v if mode == "min" else -v for name, v in values.items() if not math.isnan(v)}
    if not scores:
        return None
    first = min(scores, key=lambda name: (scores[name], name))
    return max(name for name in scores if (name.step, scores[name]) == (first.step, scores[first]))


def contenders(catalog: Catalog, best: tuple[str, str] | None) -> set[Name]:
    """What to keep for `best`. While no checkpoint has its metric, the name may be a slip for any other."""
    if best is None:
        return set()
    metric, mode = best
    metrics = {each for found in catalog.values() for each in found.metrics or ()}
    if metric in metrics:
        metrics = {metric}
    winners = (best_of(catalog, (each, mode)) for each in metrics)
    return set(filter(None, winners))


def lacks_metrics(catalog: Catalog, best: tuple[str, str] | None) -> bool:
    return best is not None and not any(found.metrics for found in catalog.values())


def unranked(catalog: Catalog, best: tuple[str, str] | None) -> set[Name]:
    """While no checkpoint has any metric, each may be the best. Past the limits, an even spread of them."""
    if not lacks_metrics(catalog, best):
        return set()
    names = sorted({name.step: name for name in sorted(catalog)}.values())
    largest = max([1, *(found.size for found in catalog.values())])
    room = min(_UNRANKED_COUNT, _UNRANKED_BYTES // largest)
    while len(names) > max(room, 2):
        gaps = {names[i]: names[i + 1].sequence - names[i - 1].sequence for i in range(1, len(names) - 1)}
        names.remove(min(gaps, key=gaps.__getitem__))
    return set(names) if len(names) <= room else set()


def checked(catalog: Catalog) -> Catalog:
    return {name: found for name, found in catalog.items() if found.is_checked}


def despite_unchecked(catalog: Catalog, rules: Rules, lineage: Lineage) -> set[Name]:
    """What would be kept, whichever of the unchecked checkpoints are not finite. Only checked ones replace them."""
    sure = checked(catalog)
    if len(sure) == len(catalog):
        return set()
    names = kept(sure, rules.keep, rules.best, ())
    is_short = len({name.step for name in sure}) < rules.keep
    for name in catalog.keys() - sure.keys():
        is_foreign = name.sequence > lineage.seen
        if is_short or is_foreign or best_of({**sure, name: catalog[name]}, rules.best) == name:
            names.add(name)
    return names


def recorded_best(catalog: Catalog) -> Name | None:
    """The best by the rule of the newest save that had one, for readers who were not told the rule."""
    return best_of(catalog, next((found.best for found in catalog.values() if found.best), None))


def candidates(catalog: Catalog, step: int | str | None, best: Name | None, place: object) -> list[Name]:
    """The checkpoints to try for a step, "best" or the newest, in order. Raises if there are none."""
    names = [name for name in catalog if catalog[name].condition != "unfinished"]
    if not names:
        raise NoCheckpoint(
            f"There is no committed checkpoint in {place}. Give the folder that Checkpoints had."
        )
    if step == "best":
        if not best:
            raise BadValue(
                f"No checkpoint in {place} is the best, because none was saved with both best= and that metric. "
                "Give a step, or none for the newest."
            )
        return [name for name in names if name[1:] == best[1:]]
    steps = sorted({name.step for name in names})
    if step is not None and step not in steps:
        choices = listed([*map(str, steps)], 100)
        raise NoCheckpoint(f"There is no checkpoint of step {step} in {place}. Give one of [{choices}].")
    return [name for name in names if step in (None, name.step)]


def finite_candidates(
    catalog: Catalog,
    step: int | str | None,
    best: tuple[str, str] | None,
    place: object,
    diverged: Mapping[Name, str],
) -> list[Name]:
    """The `candidates`, as if those known to have `diverged` were not there. Without `best`, the recorded one."""
    rest = {name: found for name, found in catalog.items() if name not in diverged}
    if step == "best":
        _refuse_unranked(rest, place)
    winner = best_of(rest, best) if best else recorded_best(rest)
    is_none_left = all(found.condition == "unfinished" for found in rest.values())
    if diverged and (is_none_left or (step == "best" and not winner)):
        raise none_is_finite(place, diverged)
    return candidates(rest, step, winner, place)


def _refuse_unranked(catalog: Catalog, place: object) -> None:
    """The metrics are in the manifest, so a checkpoint without one may be better than all the others."""
    ranked = {name[1:] for name, found in catalog.items() if found.condition == "committed"}
    unknown = {
        name: found.problem
        for name, found in catalog.items()
        if found.condition in ("unreadable", "damaged") and name[1:] not in ranked
    }
    if unknown:
        best = recorded_best(catalog)
        choice = f"The best of the others is step {best.step}. Give that step" if best else "Give a step"
        lines = [
            f"The best checkpoint in {place} is not known, because it may be one of these:",
            *reasons(unknown),
        ]
        raise Damaged("\n  ".join(lines) + f"\n{choice}, or mend or remove these checkpoints.")


def none_is_finite(place: object, diverged: Mapping[Name, str]) -> Diverged:
    lines = [f"No checkpoint in {place} that could be used is finite:", *reasons(diverged)]
    advice = "Give its step to load one all the same, or move the folder away to start afresh."
    return Diverged("\n  ".join(lines) + f"\n{advice}")


def reasons(problems: Mapping[Name, str]) -> list[str]:
    return [f"step {name.step} ({name}): {problem}" for name, problem in problems.items()]


def overtaken(local: Catalog, mirrored: Catalog) -> list[Name]:
    """What a run left on these disks before another run went on from the mirror without it, newest first.

    Its sequence may be the higher one. But the mirror has gained another run's checkpoint since it was saved.
    """
    here, there = usable(local, ()), usable(mirrored, ())
    safe = {name.token for name in there}

    def is_overtaken(name: Name) -> bool:
        origin = here[name].origin or {}
        seen = origin.get("seen") or ""
        rivals = (other for other in there if (there[other].origin or {}).get("run") != origin.get("run"))
        return seen.isdecimal() and any(other.sequence > int(seen) for other in rivals)

    return [name for name in here if name.token not in safe and is_overtaken(name)]


def usable(catalog: Catalog, unusable: Collection[Name]) -> Catalog:
    return {n: found for n, found in catalog.items() if found.condition == "committed" and n not in unusable}


def milestones(catalog: Catalog, keep_every: int | None) -> set[Name]:
    """The last save of each step that is a multiple of this `keep_every`, or of the one that it was saved with."""
    last_save = {}
    for name in sorted(catalog):
        if any(every and name.step % every == 0 for every in (keep_every, catalog[name].keep_every)):
            last_save[name.step] = name
    return set(last_save.values())


def unreached(catalog: Catalog) -> set[Name]:
    """Where the run had got to each time that it went back, until a later save reaches that step again.

    Nothing shows whether going back was meant, or is a `resume(step=)` that was left in the script.
    """
    names: set[Name] = set()
    reached = max(catalog).step if catalog else 0
    for name in sorted(catalog, reverse=True):
        if name.step > reached:
            names.add(name)
            reached = name.step
    return names


def spared(catalog: Catalog, best: tuple[str, str] | None, lineage: Lineage) -> dict[Name, str]:
    """What earlier runs saved and this one must not prune, each with the reason."""
    whole = usable(catalog, lineage.unusable)
    why_spared = {}
    foreign = {
        n: found for n, found in whole.items() if n.sequence > lineage.seen and n.token not in lineage.saved
    }
    for rule in {found.best for found in whole.values() if found.best}:
        if rule == best:
            rivals = foreign
            why = "this run did not resume from that one"
        else:
            rivals = {name: found for name, found in whole.items() if found.best == rule}
            why = f"this run lacks best={rule!r}"
        for winner in contenders(rivals, rule):
            why_spared[winner] = f"it is an earlier run's best, and {why}"
    if foreign:
        # The highest step too, or the second run that does not resume would prune what the first had spared.
        for name in max(foreign), max(foreign, key=lambda name: (name.step, name)):
            why_spared[name] = (
                "it is an earlier run's newest, and this run did not resume from it. From now on resume() "
                "gives this run's saves"
            )
    for name in milestones(foreign, None) - milestones(whole, None):
        why_spared.setdefault(
            name, "it is an earlier run's milestone, and this run did not resume from that one"
        )
    return why_spared


def lasting(catalog: Catalog, rules: Rules, lineage: Lineage) -> set[Name]:
    """What later saves do not push out: the best, the milestones, the unreached, and what is spared."""
    whole = usable(catalog, lineage.unusable)
    names = milestones(whole, rules.keep_every) | set(spared(catalog, rules.best, lineage))
    return names | contenders(whole, rules.best) | contenders(checked(whole), rules.best) | unreached(whole)


def unmirrored(
    local: Catalog, mirrored: Catalog, rules: Rules, lineage: Lineage, *, with_newest: bool
) -> list[Name]:
    """What the mirror must get from the disks, oldest first. A checkpoint may have another sequence there."""
    here, there = usable(local, lineage.unusable), usable(mirrored, lineage.unusable)
    safe = {name.token for name in there}
    both = there | {name: found for name, found in here.items() if name.token not in safe}
    names = lasting(both, rules, lineage)
    # A run that has not seen the mirror may have begun below what it holds, and its own saves are still newest.
    own = [name for name in here if name.token in lineage.saved]
    names |= milestones({name: here[name] for name in own}, rules.keep_every)
    if with_newest and here:
        names.add(max(here) if max(here) in own else max(both))
    return sorted(name for name in names if name.token not in safe)


def pruned(
    catalog: Catalog,
    rules: Rules,
    lineage: Lineage,
    elsewhere: Collection[str] = (),
    *,
    in_memory: bool = False,
) -> set[Name]:
    """What to remove. A milestone whose token is `elsewhere` is safe there, and need not stay."""
    if len({name.step for name in catalog}) == len(catalog) <= rules.keep:
        return set()
    names = set(catalog) - kept(catalog, rules.keep, rules.best, lineage.unusable)
    finished = {name: found for name, found in catalog.items() if found.condition != "unfinished"}
    for among in (finished, usable(catalog, lineage.unusable)):
        names -= {name for name in milestones(among, rules.keep_every) if name.token not in elsewhere}
    whole = usable(catalog, lineage.unusable)
    names -= unreached(whole)
    if not in_memory:  # Memory has no room for what is only perhaps wanted.
        names -= unranked(whole, rules.best) | despite_unchecked(whole, rules, lineage)
    return names - set(spared(catalog, rules.best, lineage))


def kept(catalog: Catalog, keep: int, best: tuple[str, str] | None, unusable: Collection[Name]) -> set[Name]:
    """The last save of each of the `keep` steps saved last, and the best.

    One that is damaged or `unusable` never takes the place of a whole one. It stays as long as it
    would have if it were whole, because what it lacks may be on a disk that this job does not have.
    One whose manifest the disk would not give stays until it does, because it may be the best.
    """
    finished = {name: found for name, found in catalog.items() if found.condition != "unfinished"}
    names = {name for name, found in catalog.items() if found.condition in ("newer", "unreadable")}
    for among in (finished, usable(catalog, unusable)):
        last_save = {name.step: name for name in sorted(among)}
        names.update(sorted(last_save.values())[-keep:])
        names |= contenders(among, best)
    return names
