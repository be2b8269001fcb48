"""`nodewise jobs`."""

import json

import click

from .._jobs import report
from .._reports import job_text


@click.command("jobs")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option(
    "-n", "--last", type=click.IntRange(min=1), default=20, metavar="N", help="Go back this many jobs."
)
def command(as_json: bool, last: int) -> None:
    """List your recent jobs, how far each has got, its last logged values, and why it waits or has ended.

    \b
    Examples:
      nodewise jobs
      nodewise jobs --json --last 100
    """
    jobs = list(map(report.summary, report.recent(last)))
    if as_json:
        click.echo(json.dumps(jobs, indent=2))
    else:
        click.echo(job_text.render_list(jobs))
