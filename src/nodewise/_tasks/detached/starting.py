"""`nw.start`: checks a map here, and submits the small job that drives it."""

import contextlib
import math
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from ..._base.arguments import unusable
from ..._base.errors import BadValue, NodewiseError
from ..._base.processes import entry_command
from ..._base.text import listed, printable
from ..._jobs import sending, states
from ..._jobs.slurm import Slurm
from ..._schedulers.slurm import sbatch_options
from ..._schedulers.slurm.sbatch import Refused, Unconfirmed
from .. import api
from ..asking import ItemSizes
from ..failures import check_not_importing
from ..fingerprint.reach import track
from ..journal import driver_folder, records
from ..journal import items as item_lists
from ..journal.driver_folder import CANCELLED, DRIVER, LOG, OUTCOME, REQUEST, DriverNote
from ..journal.resume import Journal
from ..journal.staleness import Fingerprint, differences
from ..journal.tracking import Tracker
from ..links.choose import choose_engine, is_collective
from ..options import Folder, Options
from ..scheduling.item_keys import ItemKeys
from ..scheduling.sources import iterate
from ..statistics import Statistics
from . import request, state
from .request import Request
from .run import Run

# The driver's job takes these of the worker jobs' options. The rest ask for resources, or name files.
_SHARED = (
    "account A partition p qos q reservation time exclude export dependency d begin b nice wckey comment"
)
_SHORTEST_SHARE = 4  # It accepts one part in so many of their time limit.
_LEAST_MEMORY = 2048  # MiB
_BYTES_PER_ITEM = 1000
_COPIES = 8  # The driver may hold its request so many times over.
_NOT_OPTIONS = "halt", "tracker", "one_task_each", "variables"


def start(
    fn: Callable[..., Any], items: Iterable[Any], *, resume: Folder, engine: Slurm, **options: Any
) -> Run:
    """Start a map on Slurm, and return at once. Nothing of it stays on this machine. `options` are as for `nw.map`.

    A small job of its own drives it, and may be killed or requeued while the worker jobs go on. The nodes must share
    `resume`. While the map is going, the same call attaches to it. Afterwards it runs what is missing or stale.
    """
    check_not_importing("nw.start")
    for name in options:
        if name in _NOT_OPTIONS or name not in Options.__dataclass_fields__:
            raise TypeError(f"start() got an unexpected keyword argument {name!r}")
    if resume is None:
        raise unusable("resume", resume, "the path of a folder that the nodes share")
    if not isinstance(engine, Slurm):
        raise unusable("engine", engine, "an nw.Slurm, with the options of the worker jobs")
    checked = Options(fn, resume=resume, engine=engine, **options)
    return detach(Request(checked, list(iterate(items)), None))


def detach(wanted: Request) -> Run:
    options, items, _ = wanted
    assert options.folder
    if is_collective():
        raise NodewiseError(
            "Every rank would start this map. Start it with plain `python`, or in `with nw.alone():`."
        )
    choose_engine(options)  # This checks the engine, and starts nothing.
    tracker = options.tracker or track(options.fn, options.setup, options.version, resumes=True)
    keys = ItemKeys(options.key).of_all(items)
    run = Run(options.folder)
    if _attaches(run.folder, tracker, item_lists.digest(keys)):
        return run

    # Stale results are judged here, where the user can be asked what to do.
    journal = Journal(run.folder, tracker, options.on_change, Statistics(len(items)), options.rules)
    with contextlib.closing(journal.recorded.reader):
        places = journal.recorded.find_all(items, keys)
    journal.recorded.changes.decide()
    if options.size_functions:
        size_of = ItemSizes(options.needs.size, options.size_functions)
        for index, item in enumerate(items):
            if not places[index]:
                size_of(index, item)  # This refuses a bad size.
    if all(places):
        driver_folder.remove(driver_folder.place(run.folder), DRIVER, OUTCOME, CANCELLED, REQUEST)
        _finish_here(wanted, tracker, journal)
        return run

    needs_function = any(
        (records.glance(path)[0] or {}).get("version") == 1 for path in records.paths(run.folder)
    )
    data = request.dumps(wanted, tracker, journal.run, needs_function=needs_function)
    note = DriverNote(
        job="",
        name=f"nodewise-driver-{secrets.token_hex(4)}",
        first_run=journal.run,
        request=REQUEST + secrets.token_hex(8),
        items=item_lists.digest(keys),
        total=len(items),
        function=tracker.describe(),
        fingerprint=tracker.fingerprint,
    )
    _submit(run.folder, options.engine, note, data)
    return run


def _attaches(resume: Path, tracker: Tracker, items: str) -> bool:
    standing = state.look(resume, freshness=0) if resume.is_dir() else None
    if not standing or not standing.driver or standing.state not in state.GOING:
        return False
    driver = standing.driver
    if not driver.request:
        differing = [f"the script of job {driver.job} drives it"]
    else:
        differing = differences(Fingerprint(*driver.fingerprint), tracker.fingerprint)
        differing = [f"{name} has changed" for name in differing]
        if driver.function["name"] != tracker.describe()["name"]:
            differing.append("it has another function")
        if driver.items != items:
            differing.append("it has other items")
    if differing:
        raise BadValue(
            printable(
                f"A map in {resume} is still going, and {listed(differing)}. Wait for it, or end it with "
            )
            + printable(
                f"`nodewise cancel {resume}`, and then start this one. What it has finished will be kept."
            )
        )
    return True


def _finish_here(wanted: Request, tracker: Tracker, journal: Journal) -> None:
    """With nothing to run, no job is needed. A new journal lists these items' results."""
    options, items, _ = wanted
    if items:
        options.tracker = tracker
        for _ in api.stream(options, items):
            pass
    elif journal.begin():
        journal.close("finished")


def _submit(resume: Path, engine: Slurm, note: DriverNote, data: bytes) -> None:
    folder = driver_folder.make(resume)
    try:
        driver_folder.write(folder / note.request, data)
        driver_folder.write_note(folder / DRIVER, note)
        earlier = [name for name in os.listdir(folder) if name.startswith(REQUEST) and name != note.request]
        driver_folder.remove(folder, OUTCOME, CANCELLED, *earlier)
    except OSError as error:
        driver_folder.remove(folder, note.request)
        raise BadValue(
            printable(f"Cannot store the map in {folder}: {error.strerror}. Make room there.")
        ) from None
    memory = _LEAST_MEMORY + ((_COPIES * len(data) + _BYTES_PER_ITEM * note.total) >> 20)
    try:
        try:
            job, cluster = _send(resume, engine, note, [*_shared_words(engine), f"--mem={memory}M"])
        except Unconfirmed:
            raise
        except Refused:  # A site may take only jobs of some shape, and the user has given us one of those.
            job, cluster = _send(resume, engine, note, engine.words)
    except NodewiseError as error:
        if not isinstance(error, Unconfirmed):
            driver_folder.remove(folder, note.request, DRIVER)
        raise
    driver_folder.write_note(folder / DRIVER, msgspec.structs.replace(note, job=job, cluster=cluster))
    states.watch(job, cluster, changed=True)


def _shared_words(engine: Slurm) -> list[str]:
    words = []
    for option in sbatch_options.parse(engine.words):
        if any(sbatch_options.given([option], name) is not None for name in _SHARED.split()):
            words += option.words
    limit = sbatch_options.time_limit(sbatch_options.parse(words), os.environ)
    if (
        limit
    ):  # Once requeued, it stands behind its own worker jobs. With this, it can start in a gap before them.
        words.append(f"--time-min={math.ceil(limit / 60 / _SHORTEST_SHARE)}")
    return words


def _send(resume: Path, engine: Slurm, note: DriverNote, words: list[str]) -> tuple[str, str]:
    log = str(driver_folder.place(resume) / LOG).replace("%", "%%")
    words = [*words, f"--job-name={note.name}", f"--output={log}", f"--error={log}", "--requeue"]
    command = [*entry_command("map-driver"), str(resume), note.request]
    job, receipt = sending.prepare(words, command, snapshot=engine.snapshot)
    receipt.map = str(resume)
    return sending.send(job, receipt), receipt.cluster
