"""`nodewise cancel`."""

import click

from .._base.arguments import user_path
from .._base.errors import BadValue
from .._base.text import printable
from .._tasks.detached import cancelling, stages
from . import names_a_job


@click.command("cancel")
@click.argument("what", metavar="FOLDER|JOB", type=click.Path(readable=False))
def command(what: str) -> None:
    """End a map and all its jobs, the maps of a pipeline, or a job and its maps.

    What was recorded stays, so the same command carries on later. A folder wins over a job of the same name.

    \b
    Examples:
      nodewise cancel runs/clean
      nodewise cancel 4711
    """
    if names_a_job(what):
        ended = [f"job {what}", *(f"the map in {folder}" for folder in cancelling.cancel_job(what))]
    else:
        top = user_path(what, "FOLDER", was_literal=True)
        click.Path(exists=True, file_okay=False).convert(top, None, None)  # This refuses what is no folder.
        folders = stages.maps_in(top)
        if not folders:
            raise BadValue(f"{top} holds no map. Give the folder that was passed to resume=.")
        ended = [f"the map in {folder}" for folder in folders if cancelling.cancel_map(folder)]
    for each in ended:
        click.echo(printable(f"Cancelled {each}."))
    if not ended:
        click.echo(printable(f"Nothing is going in {what}."))
