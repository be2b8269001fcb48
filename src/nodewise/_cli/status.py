"""`nodewise status`."""

import json
from pathlib import Path

import click

from .._checkpoint import status as checkpoints
from .._errors import BadValue
from .._farm import page, status


@click.command("status")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with a timeline."
)
def command(folder: Path, as_json: bool, html: Path | None) -> None:
    """Show the progress and failures of a map, or the checkpoints in a folder.

    It works while the job is running, and changes nothing.

    \b
    Examples:
      nodewise status runs/clean
      nodewise status runs/clean --html clean.html
      nodewise status checkpoints --json
    """
    history = status.read(folder)
    facts = status.describe(history) if history else checkpoints.describe(folder)
    if facts is None:
        raise BadValue(
            f"{folder} holds neither a map's journal nor a checkpoint. Give the folder that was passed to "
            "resume= or to nw.Checkpoints."
        )
    text = status.render(facts) if history else checkpoints.render(facts)
    if html:
        try:
            html.write_text(
                page.render(history, facts) if history else page.plain(str(folder), text), "utf-8"
            )
        except OSError as error:
            raise BadValue(f"Cannot write --html {html}: {error.strerror}.") from None
    click.echo(json.dumps(facts, indent=2) if as_json else text)
