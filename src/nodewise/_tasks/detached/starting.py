"""`nw.start`: checks a map here, and attaches to it or has its driver submitted."""

import contextlib
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from ..._base.arguments import unusable
from ..._base.errors import NodewiseError
from ..._jobs.slurm import Slurm
from .. import api
from ..asking import ItemSizes
from ..failures import check_not_importing
from ..fingerprint.reach import track
from ..journal import driver_folder, records
from ..journal import items as item_lists
from ..journal.driver_folder import CANCELLED, DRIVER, OUTCOME, REQUEST, DriverNote
from ..journal.resume import Journal
from ..journal.tracking import Tracker
from ..links.choose import choose_engine, is_collective
from ..options import Folder, Options
from ..scheduling.item_keys import ItemKeys
from ..scheduling.sources import iterate
from ..statistics import Statistics
from . import attaching, driver_job, request, room
from .request import Request
from .run import Run

_NOT_OPTIONS = "halt", "tracker", "scripts", "one_task_each", "variables", "executors_setup"


def start(
    fn: Callable[..., Any], items: Iterable[Any], *, resume: Folder, engine: Slurm, **options: Any
) -> Run:
    """Start a map on Slurm, and return at once. Nothing of it stays on this machine. `options` are as for `nw.map`.

    A small job of its own drives it, and may be killed or requeued while the worker jobs go on. The nodes must share
    `resume`. While the map is going, the same call attaches to it, and any other is refused. Afterwards it runs what
    is missing or stale.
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
    settings = attaching.settings_of(options, tracker)
    if attaching.attaches(run.folder, tracker, item_lists.digest(keys), settings):
        return run

    # Stale results are judged here, where the user can be asked what to do.
    journal = Journal(run.folder, tracker, options.on_change, Statistics(len(items)), options.rules)
    with contextlib.closing(journal.recorded.reader):
        places = journal.recorded.find_all(items, keys)
    journal.recorded.changes.decide()
    asked = {options.needs.size}
    if options.size_functions:
        size_of = ItemSizes(options.needs.size, options.size_functions)
        for index, item in enumerate(items):
            if not places[index]:
                asked.add(size_of(index, item)._replace(timeout=0))  # This refuses a bad size.
    if all(places):
        driver_folder.remove(driver_folder.place(run.folder), DRIVER, OUTCOME, CANCELLED, REQUEST)
        _finish_here(wanted, tracker, journal)
        return run

    needs_function = any(
        (records.glance(path)[0] or {}).get("version") == 1 for path in records.paths(run.folder)
    )
    engine = options.engine
    place = room.for_driver(engine, asked, driver_job.memory_for(len(items)))
    if place.one_job is not None:
        options.engine = None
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
        settings=settings,
    )
    driver_job.submit(run.folder, engine, note, data, place)
    return run


def _finish_here(wanted: Request, tracker: Tracker, journal: Journal) -> None:
    """With nothing to run, no job is needed. A new journal lists these items' results."""
    options, items, _ = wanted
    if items:
        options.tracker = tracker
        for _ in api.stream(options, items):
            pass
    elif journal.begin():
        journal.close("finished")
