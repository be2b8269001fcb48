"""`nodewise logs`."""

import sys

import click

from .._base.errors import BadValue
from .._base.text import warn
from .._jobs import logs, receipts, report, states
from .._jobs.following import LogCopier, follow


@click.command("logs")
@click.argument("job_id", metavar="[JOB]", required=False)
@click.option("-f", "--follow", "following", is_flag=True, help="Go on printing until the job has ended.")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Only this rank's lines.")
def command(job_id: str | None, following: bool, rank: int | None) -> None:
    """Print a job's output, from all its attempts. The default is your latest job.

    \b
    Examples:
      nodewise logs
      nodewise logs -f 4711 --rank 0
    """
    job = report.find(job_id) if job_id else report.latest_with_log()
    job_id = job_id or job.id
    is_over = job.has_ended or job.state == states.UNKNOWN
    found = logs.find(job_id)
    receipt = receipts.read(job_id.partition("_")[0])
    older = receipt.offsets if receipt and receipt.appends else {}
    output = LogCopier(older | found, rank)
    for path in found:
        output.add(path, sys.stdout.buffer)
    output.copy()
    # A job whose state is UNKNOWN is followed too, because Slurm may only have failed to answer.
    if following and not job.has_ended and job_id[0].isdecimal():
        try:
            follow(job_id, receipt.cluster if receipt else "", output, receipt.appends if receipt else True)
        except KeyboardInterrupt:
            sys.exit(130)
    elif not found and not is_over:
        warn(f"job {job_id} is {job.state}, and has no log yet. With -f this waits for it.")
    elif not found and receipts.is_of_a_map(job_id):
        warn(f"job {job_id} worked for a map, and printed nothing. Such a job's empty log is removed.")
    elif not found:
        raise BadValue(
            f"No log of job {job_id} can be found. It may never have started, have run outside Slurm, or have "
            "written to a node's own disk."
        )
    if found and rank is not None and not output.has_copied:
        warn(f"no line is labelled as rank {rank}'s. `nodewise run` and `srun --label` label them.")
