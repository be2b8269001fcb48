"""Whether a start asks for the map that is going already. A driver applies only the options that it began with."""

import fnmatch
import os
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base.errors import BadValue
from ..._base.text import listed, printable
from ..._jobs.slurm import job_options
from ..fingerprint.reach import track
from ..journal.driver_folder import DriverNote
from ..journal.staleness import Fingerprint, differences
from ..journal.tracking import Tracker
from ..options import Options
from ..reads.places import describes_the_place
from . import state

_OPTIONS = (
    "batch_size retries task_timeout grace workers_per_node cpus_per_task gpus_per_task mem_per_task log_dir "
    "on_change redo"
)
_DECIDED = "on_change", "redo"  # These have done their work at the start, so a later call may leave them out.
_LABELS = "job-name", "comment"  # A script may put the time into these.


def settings_of(options: Options, tracker: Tracker) -> dict[str, Fingerprint]:
    """Digests of what a map is started with, besides its code and its items, by names for the user to read."""
    engine = options.engine
    values: dict[str, Any] = {name: getattr(options, name) for name in _OPTIONS.split()}
    values |= {
        "ignore": sorted(options.rules.ignore),
        "the number of jobs": engine.jobs,
        "snapshot": engine.snapshot,
        "the container": engine.container,
        "the working folder": os.getcwd(),
    }
    for name, value in job_options(engine):
        if name not in _LABELS:
            values.setdefault(f"Slurm's option {name}", []).append(value)
    values |= {f"the variable {name}": os.environ[name] for name in _named_variables(options, tracker)}
    return {name: _fingerprint(value) for name, value in values.items() if value is not None}


def _named_variables(options: Options, tracker: Tracker) -> list[str]:
    """Which ones the tasks read is known only once they have run, so those stand in that the code names."""
    named = os.environ.keys() & {*tracker.literals, *getattr(options.fn, "named_variables", ())}
    return [
        name
        for name in sorted(named)
        if options.version is None
        and not describes_the_place(name)
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in options.rules.ignore)
    ]


def _fingerprint(value: Any) -> Fingerprint:
    if callable(value):
        return track(value, None, None, resumes=True).fingerprint
    return Fingerprint({"value": [xxh3_64_hexdigest(ascii(value).encode())]}, {})


def attaches(resume: Path, tracker: Tracker, items: str, settings: dict[str, Fingerprint]) -> bool:
    """False if no map is going in the folder. Raises if another is. `items` is the digest of their keys."""
    standing = state.look(resume, freshness=0) if resume.is_dir() else None
    if not standing or not standing.driver or standing.state not in state.GOING:
        return False
    differing = _differences(standing.driver, tracker, items, settings)
    if differing:
        raise BadValue(
            printable(
                f"A map in {resume} is still going, and {listed(differing)}. Wait for it, or end it with "
                f"`nodewise cancel {resume}`, and then start this one. What it has finished will be kept."
            )
        )
    return True


def _differences(
    driver: DriverNote, tracker: Tracker, items: str, settings: dict[str, Fingerprint]
) -> list[str]:
    if not driver.request:
        return [f"the script of job {driver.job} drives it"]
    changed = differences(Fingerprint(*driver.fingerprint), tracker.fingerprint)
    for name in settings | driver.settings:
        if name in settings and name in driver.settings:
            if differences(Fingerprint(*driver.settings[name]), settings[name]):
                changed.append(name)
        elif name in settings or name not in _DECIDED:
            changed.append(name)
    differing = [f"{name} has changed" for name in changed]
    if driver.function["name"] != tracker.describe()["name"]:
        differing.append("it has another function")
    if driver.items != items:
        differing.append("it has other items")
    return differing
