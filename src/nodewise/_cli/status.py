"""`nodewise status`."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .._base.arguments import user_path
from .._base.errors import BadValue
from .._checkpoint import status as checkpoints
from .._checkpoint.storage import credentials
from .._jobs.reporting import markup
from .._tasks.reporting import history, page, summary

_Status = tuple[dict[str, Any], str, Callable[[], str]]  # the facts, their text, and what makes their page


@click.command("status")
@click.argument("what", metavar="FOLDER|JOB", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with a timeline."
)
def command(what: str, as_json: bool, html: Path | None) -> None:
    """Show a job's attempts, the progress and failures of a map, or the checkpoints in a folder.

    It works while the job is running, and changes nothing. A folder wins over a job of the same name.

    \b
    Examples:
      nodewise status 4711 --html run.html
      nodewise status runs/clean --html clean.html
      nodewise status checkpoints --json
    """
    if re.match(r"\w+://", what):
        facts, text, draw = _of_checkpoints(what)
    elif re.fullmatch(r"[0-9]+([_+][0-9]+)?|local-\w+", what) and not os.path.isdir(what):
        facts, text, draw = _of_job(what)
    else:
        folder = user_path(what, "FOLDER", was_literal=True) if what.startswith("~") else what
        facts, text, draw = _of_folder(
            Path(os.fsdecode(click.Path(exists=True, file_okay=False).convert(folder, None, None)))
        )
    if html:
        try:
            user_path(html, "--html").write_text(draw(), "utf-8")
        except OSError as error:
            raise BadValue(f"Cannot write --html {html}: {error.strerror}.") from None
    click.echo(json.dumps(facts, indent=2) if as_json else text)


def _of_job(job_id: str) -> _Status:
    from .._jobs.reporting import page as job_page
    from .._jobs.reporting import report
    from .._jobs.reporting import summary as job_summary

    facts = report.describe(report.find(job_id))
    return (
        facts,
        job_summary.render(facts),
        lambda: markup.document(f"Job {job_id} {facts['name']}", job_page.body(facts)),
    )


def _of_folder(folder: Path) -> _Status:
    if not (runs := history.read(folder)):
        return _of_checkpoints(str(folder))
    facts = history.describe(runs)
    return facts, summary.render(facts), lambda: page.render(runs, facts)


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
    return facts, text, lambda: markup.plain(place, text)
