"""`nodewise status`."""

import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from .._base.arguments import user_path
from .._base.errors import BadValue
from .._checkpoint import status as checkpoints
from .._checkpoint.storage import credentials
from .._reports import map_page, map_text, pages, pipeline_text
from .._tasks.detached import stages, state
from .._tasks.journal.results import journals_in
from .._tasks.reporting import rows
from . import names_a_job


class _Status(NamedTuple):
    facts: dict[str, Any]
    text: str
    make_page: Callable[[], str]


@click.command("status")
@click.argument("what", metavar="FOLDER|JOB", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a row for each item of a map.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with plots.")
def command(what: str, as_json: bool, as_csv: bool, html: Path | None) -> None:
    """Show a job's attempts and logged values, an array's elements, a map's progress, or a folder's checkpoints.

    A folder of maps is shown as a pipeline, with a line for each. It works while the job is running, and
    changes nothing. A folder wins over a job of the same name.

    \b
    Examples:
      nodewise status 4711 --html run.html
      nodewise status runs/clean --html clean.html
      nodewise status runs/clean --csv
      nodewise status checkpoints --json
    """
    if as_csv:
        if as_json or html:
            raise click.UsageError("--csv goes with neither --json nor --html. Ask for one at a time.")
        _print_csv(user_path(what, "FOLDER", was_literal=True))
        return
    status = _status_of(what)
    if html:
        try:
            user_path(html, "--html").write_text(status.make_page(), "utf-8")
        except OSError as error:
            raise BadValue(f"Cannot write --html {html}: {error.strerror}.") from None
    click.echo(json.dumps(status.facts, indent=2) if as_json else status.text)


def _print_csv(folder: Path) -> None:
    if not folder.is_dir() or not (journals_in(folder) or state.look(folder).state):
        raise BadValue(f"--csv needs the resume folder of one map, and {folder} is none.")
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    rows.write_csv(folder, sys.stdout)


def _status_of(what: str) -> _Status:
    if re.match(r"\w+://", what):
        return _of_checkpoints(what, checkpoints.describe(what))
    if names_a_job(what):
        return _of_job(what)
    if what.startswith("~"):
        what = str(user_path(what, "FOLDER", was_literal=True))
    click.Path(exists=True, file_okay=False).convert(what, None, None)  # This refuses what is no folder.
    return _of_folder(Path(what))


def _of_job(job_id: str) -> _Status:
    # These are imported here, because a folder's status needs nothing of the scheduler's queue.
    from .._jobs import report
    from .._reports import array_report, job_page, job_text

    job = report.find(job_id)
    array = report.describe_array(job_id)
    if array:
        return _Status(array, array_report.render(array), partial(array_report.render_page, array))
    facts = report.describe(job)
    return _Status(facts, job_text.render(facts), partial(job_page.render, job_id, facts))


def _of_folder(folder: Path) -> _Status:
    described = state.describe(folder)
    if described:
        runs, facts = described
        text = map_text.render(facts)
        make_page = (
            partial(map_page.render, runs, facts) if runs else partial(pages.of_text, str(folder), text)
        )
        return _Status(facts, text, make_page)
    saved = checkpoints.describe(str(folder))
    pipeline = None if saved else stages.describe(folder)
    if not pipeline:
        return _of_checkpoints(str(folder), saved)
    text = pipeline_text.render(pipeline)
    return _Status(pipeline, text, partial(pages.of_text, str(folder), text))


def _of_checkpoints(place: str, facts: dict[str, Any] | None) -> _Status:
    if "://" in place:
        place = credentials.shown(place)
    if facts is None:
        raise BadValue(
            f"{place} holds neither a map's journal nor a checkpoint. Give the folder that was passed to "
            "resume= or to nw.Checkpoints."
        )
    text = checkpoints.render(facts)
    return _Status(facts, text, partial(pages.of_text, place, text))
