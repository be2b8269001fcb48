"""`nodewise stacks`."""

import click

from .._base.errors import NodewiseError
from .._base.text import printable
from .._jobs import receipts, record, report
from .._watch.stack_requests import ask_for_stacks


@click.command("stacks")
@click.argument("job_id", metavar="[JOB]", required=False)
def command(job_id: str | None) -> None:
    """Show where a running job's ranks or tasks are now. The default is your latest job.

    \b
    Examples:
      nodewise stacks
      nodewise stacks 4711
    """
    job = report.find(job_id)
    state = report.summary(job)["state"]
    if state != "RUNNING":
        raise NodewiseError(f"Job {job.id} is {state}, so it has no stacks. See `nodewise logs {job.id}`.")
    folder = record.folder(job.number)
    receipt = receipts.read(job.whole_id)
    if receipt and receipt.answered_in is not None:  # The map's caller answers for all its worker jobs.
        folder = record.folder(receipt.answered_in or job.whole_id)
    stacks = ask_for_stacks(folder) if folder else None
    if stacks is None:
        raise NodewiseError(
            f"Nothing in job {job.id} answered. It must be in `nodewise run`, a script that has called nw.init(), or "
            "a map, and its nodes must share NODEWISE_HOME with this machine."
        )
    click.echo(printable(stacks, keep="\n"))
