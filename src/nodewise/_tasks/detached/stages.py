"""A folder of maps, such as a pipeline makes with a `resume` folder for each stage."""

import os
from itertools import islice
from pathlib import Path
from typing import Any

from ..._base.debug import swallow
from ..._base.own_folders import ForeignFolder
from ..journal import driver_folder, records
from . import state

_DEEPEST = 3
# Only so many are read in each folder, and so many folders in all, since the rest is data.
_MOST_NAMES = 5000
_WORST_FIRST = "running", "queued", "failed", "cancelled", "interrupted", "stopped", "finished"
_COLUMNS = "function", "state", "total", "done", "failed", "running", "seconds_left"


def maps_in(top: Path) -> list[Path]:
    """The folder itself if it is a map's. Otherwise those below it."""
    if _is_a_map(top):
        return [top]
    found: list[Path] = []
    level = [top]
    for _ in range(_DEEPEST):
        below = list(islice((each for folder in level for each in _folders_in(folder)), _MOST_NAMES))
        level = []
        for folder in below:
            (found if _is_a_map(folder) else level).append(folder)
    return sorted(found)


def _folders_in(folder: Path) -> list[Path]:
    with swallow(OSError), os.scandir(folder) as entries:
        return [
            Path(each.path) for each in islice(entries, _MOST_NAMES) if each.is_dir(follow_symlinks=False)
        ]
    return []


def _is_a_map(folder: Path) -> bool:
    with swallow(OSError, ForeignFolder):
        return (folder / driver_folder.NAME / driver_folder.DRIVER).exists() or bool(records.paths(folder))
    return False


def describe(top: Path) -> dict[str, Any] | None:
    """As JSON data, with the stages in the order in which they first began. None if there is no map."""
    stages = []
    for folder in maps_in(top):
        described = state.describe(folder)
        if described:
            _, facts = described
            runs = facts["runs"]
            stage = {"folder": str(folder.relative_to(top)), **{name: facts[name] for name in _COLUMNS}}
            began = runs[0]["began"] if runs else None
            stages.append(
                (
                    _first_began(folder),
                    stage | {"began": began, "seconds": sum(run["seconds"] for run in runs)},
                )
            )
    if not stages:
        return None
    ordered = [stage for _, stage in sorted(stages, key=lambda each: each[0])]
    states = {stage["state"] for stage in ordered}
    whole = next(word for word in _WORST_FIRST if word in states)
    return {"kind": "pipeline", "folder": str(top), "state": whole, "stages": ordered}


def _first_began(folder: Path) -> float:
    paths = records.paths(folder)
    header = records.glance(paths[0])[0] if paths else None
    return float(header["began"] or 0) if header else float("inf")
