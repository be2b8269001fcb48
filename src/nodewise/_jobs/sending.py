"""Submits a command and notes it under NODEWISE_HOME: the one way, for `nodewise submit` and `Slurm.submit`."""

import os
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._base.debug import swallow
from .._base.home import home
from .._schedulers import current, log_names
from .._schedulers.errors import SchedulerError
from .._schedulers.slurm import sbatch_options, submit
from .._schedulers.slurm.sbatch_options import Option, given
from . import logs, receipts
from .receipts import Receipt
from .requeue_limit import max_requeues
from .snapshots import taking
from .snapshots.taking import Snapshot


def prepare(
    words: Sequence[str],
    command: Sequence[str],
    *,
    snapshot: bool | Snapshot,
    call: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> tuple[submit.BatchJob, Receipt]:
    """`snapshot` says whether to take one, or is one that was taken for this command before."""
    submit.check_size([*words, *command])
    options = sbatch_options.parse(words)
    submit.check_command(command)
    max_requeues(os.environ)  # A bad value should not wait for the first time limit to show.
    root = home()
    exported = {"NODEWISE_HOME": str(root)} if root else {}
    exported.update(variables or {})

    if snapshot is True:
        snapshot = take_snapshot(options, command)
    snapshot = snapshot or Snapshot("", list(command), "")
    env = taking.without_snapshots(os.environ)
    job = submit.plan(words, snapshot.command, env, exported, snapshot.prelude)
    name = given(job.options, "job-name") or os.environ.get("SBATCH_JOB_NAME") or submit.job_name(command)
    patterns = submit.log_patterns(job)
    # A log with the job's number in its name is new, and a sweep's thousands of others are slow to look at.
    may_be_old = [pattern for pattern in patterns if not log_names.has_job_number(str(pattern))]
    receipt = Receipt(
        name,
        submitted=time.time(),
        logs=list(map(str, patterns)),
        offsets=logs.sizes_before(may_be_old),
        appends=submit.appends(job),
        call=str(call) if call else None,
        snapshot=snapshot.place or None,
    )
    return job, receipt


def take_snapshot(options: Sequence[Option], command: Sequence[str]) -> Snapshot:
    return taking.take(
        command,
        submit.working_folder(options),
        is_dependent=any(given(options, name) for name in ("dependency", "d")),
        exports_all=submit.exports_all(options, os.environ),
    )


def send(job: submit.BatchJob, receipt: Receipt) -> str:
    """The job's id, which is empty for --test-only. `receipt.cluster` is filled in."""
    earlier = receipts.known_jobs()
    receipt.tag = secrets.token_hex(8)
    queue = current.queue()
    if queue.is_installed():
        submit.make_log_folders(job)
    words = [word for option in job.options for word in option.words]
    number, receipt.cluster = queue.submit(f"{job.script}# Receipt {receipt.tag}\n", words, job.env)
    if number:
        receipt.offsets |= logs.sizes_left_by_others(number, receipt, before=receipt.submitted)
        receipt.submitted = time.time()  # sbatch may have waited for the controller.
        receipts.write(number, receipt, reused=number in earlier)
    prune()
    return number


def prune() -> None:
    """Remove the folders of old jobs, at most once a day."""
    if not receipts.is_time_to_prune():
        return
    queue = current.queue()
    with swallow(SchedulerError):
        jobs = queue.jobs() if queue.is_installed() else {}
        live = [job for job in jobs.values() if not job.has_ended]
        receipts.prune({name for job in live for name in (job.id, job.number, job.whole_id)})
