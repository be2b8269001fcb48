"""The save protocol, which runs behind training: write, copy to peers, commit, prune.

Every rank ends a step before any begins the next. So when the first manifest appears, every copy of every
file is synced, and when the first old file goes, the new manifest is on every disk.
"""

import datetime
import os
import secrets
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import RankLost, warn
from .._once.visibility import await_visible
from . import catalog, disk, peers, plan, snapshot
from .catalog import Catalog, Found
from .manifest import GENERATORS, MANIFEST, Entry, Manifest, Name
from .team import Team, to_all
from .tensorfile import Image


@dataclass(frozen=True)
class Request:
    """One call of `save`."""

    step: int
    state: tuple[str, ...]
    per_rank: tuple[str, ...]
    metrics: dict[str, float]
    best: tuple[str, str] | None
    keep: int
    copies: int
    generators: dict[str, Any]  # this rank's


def commit(team: Team, request: Request, images: Mapping[str, Image] | Exception) -> tuple[Name, Catalog]:
    """Collective. Returns the new checkpoint's name, and what there was before it.

    `images` is an exception on a rank that could not copy its state, which then fails the save for all.
    """
    doing = f"save step {request.step}"

    def look() -> Catalog:
        if isinstance(images, Exception):
            raise images
        return disk.survey(team.folder) if team.is_leader else {}

    before, token = team.step(doing, look, to_all(lambda seen: (catalog.merge(seen), secrets.token_hex(4))))
    assert not isinstance(images, Exception)
    catalog.refuse_newer(before, team.folder)
    name = Name(max((name.sequence for name in before), default=0) + 1, request.step, token)
    home = team.folder / str(name)
    # What killed saves left behind goes first, or it could fill the disk for good.
    if leftovers := [name for name, found in before.items() if found.condition == "unfinished"]:
        _remove(team, leftovers)
    generators = team.step(doing, lambda: request.generators, lambda all_: [all_, *[[]] * (len(all_) - 1)])
    try:
        written = team.step(doing, lambda: _write(team, home, images, generators))
        _report_differences(team, written, request.step)
        held = peers.spread(team, home, written, [()] * len(written), request.copies)
        # Another job that saves into this folder would have taken our files for leftovers.
        team.step(doing, lambda: all(os.stat(home / file) for file in held[team.rank]))
        team.step(
            doing, lambda: disk.commit(home, _manifest(name, request, held)) if team.is_leader else None
        )
    except RankLost:
        raise  # it may be committed on some disk, and other ranks may still be writing: `resume` decides
    except Exception:
        _remove(team, [name])
        raise
    return name, before


def prune(team: Team, request: Request, name: Name, before: Catalog, unusable: Collection[Name]) -> None:
    """Collective. Afterwards every node also sees the new checkpoint."""
    now = catalog.merge([before, {name: Found("committed", metrics=request.metrics, best=request.best)}])
    if team.is_first_on_node and not team.is_leader:
        await_visible(team.folder / str(name) / MANIFEST)
    _remove(team, set(now) - catalog.kept(now, request.keep, request.best, unusable))


def _write(team: Team, home: Path, images: Mapping[str, Image], generators: list[Any]) -> dict[str, Entry]:
    def until_lost(image: Image) -> Iterator[bytes | memoryview]:
        for chunk in image.chunks():
            team.session.check()
            yield chunk

    if generators:
        images = {**images, GENERATORS: snapshot.generators_image(generators)}
    disk.begin(home)
    return {file: disk.write(home / file, until_lost(image)) for file, image in images.items()}


def _manifest(name: Name, request: Request, held: peers.Held) -> Manifest:
    return Manifest(
        name=name,
        saved_at=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
        world_size=len(held),
        state=request.state,
        per_rank=request.per_rank,
        metrics=request.metrics,
        best=request.best,
        files=plan.originals(held),
    )


def _report_differences(team: Team, written: peers.Held, step: int) -> None:
    if team.rank == 0:
        entries = plan.originals(written)
        odd = (rank for rank, files in enumerate(written) if any(entries[f] != files[f] for f in files))
        if (rank := next(odd, None)) is not None:
            warn(
                f"At step {step}, the state on rank {rank} is not what lower ranks have, and theirs is saved. "
                "Name what differs between ranks in per_rank."
            )


def _remove(team: Team, names: Collection[Name]) -> None:
    def remove() -> None:
        for name in sorted(names) if team.is_leader else ():
            try:
                disk.remove(team.folder / str(name))
            except OSError as error:
                warn(
                    f"Cannot remove {team.folder / str(name)} on {team.host}: {error}. The next save tries again."
                )

    team.step("remove checkpoints", remove)
