"""`nodewise status`."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from .._base.arguments import user_path
from .._base.errors import BadValue
from .._checkpoint import status as checkpoints
from .._checkpoint.storage import credentials
from .._reports import map_page, map_text, pages
from .._tasks.reporting import history


class _Status(NamedTuple):
    facts: dict[str, Any]
    text: str
    make_page: Callable[[], str]


@click.command("status")
@click.argument("what", metavar="FOLDER|JOB", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with plots.")
def command(what: str, as_json: bool, html: Path | None) -> None:
    """Show a job's attempts and logged values, an array's elements, a map's progress, or a folder's checkpoints.

    It works while the job is running, and changes nothing. A folder wins over a job of the same name.

    \b
    Examples:
      nodewise status 4711 --html run.html
      nodewise status runs/clean --html clean.html
      nodewise status checkpoints --json
    """
    status = _status_of(what)
    if html:
        try:
            user_path(html, "--html").write_text(status.make_page(), "utf-8")
        except OSError as error:
            raise BadValue(f"Cannot write --html {html}: {error.strerror}.") from None
    click.echo(json.dumps(status.facts, indent=2) if as_json else status.text)


def _status_of(what: str) -> _Status:
    if re.match(r"\w+://", what):
        return _of_checkpoints(what)
    if re.fullmatch(r"[0-9]+([_+][0-9]+)?|local-\w+", what) and not os.path.isdir(what):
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
    runs = history.read(folder)
    if not runs:
        return _of_checkpoints(str(folder))
    facts = history.describe(runs)
    return _Status(facts, map_text.render(facts), partial(map_page.render, runs, facts))


def _of_checkpoints(place: str) -> _Status:
    facts = checkpoints.describe(place)
    if "://" in place:
        place = credentials.shown(place)
    if facts is None:
        raise BadValue(
            f"{place} holds neither a map's journal nor a checkpoint. Give the folder that was passed to "
            "resume= or to nw.Checkpoints."
        )
    text = checkpoints.render(facts)
    return _Status(facts, text, partial(pages.of_text, place, text))
