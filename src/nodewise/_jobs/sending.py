"""Submits a command and notes it under NODEWISE_HOME: the one way, for `nodewise submit` and `Slurm.submit`."""

import dataclasses
import os
import re
import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._base.debug import swallow
from .._base.home import home
from .._schedulers.slurm import follow, queue, sbatch_options, submit
from .._schedulers.slurm.controller import SlurmError
from .._schedulers.slurm.sbatch_options import given
from . import receipts, snapshot
from .receipts import Receipt

# A log with the job's number in its name is new, and a sweep's thousands of others are slow to look at.
_NUMBERED = re.compile(r"%\d*[jJA]")


def prepare(
    words: Sequence[str],
    command: Sequence[str],
    *,
    frozen: bool,
    call: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> tuple[submit.BatchJob, Receipt]:
    """With `frozen`, this takes the snapshot. One that was taken before can be among the `variables`."""
    submit.check_size([*words, *command])
    variables = {**({"NODEWISE_HOME": str(root)} if (root := home()) else {}), **(variables or {})}
    script = None
    if frozen and command:
        options = sbatch_options.parse(words)
        folder = Path(given(options, "chdir") or ".").absolute()
        variables |= snapshot.take(command, folder)
        if (inline := snapshot.with_script_inline(command, folder)) != list(command):
            script = folder / inline[inline.index("-c") + 2]
            named = sbatch_options.is_chosen(options, "job-name", os.environ)
            words, command = [*([] if named else [f"--job-name={submit.job_name(command)}"]), *words], inline
    job = submit.plan(
        words, command, os.environ, variables, lambda path: path == script or snapshot.holds(variables, path)
    )
    name = given(job.options, "job-name") or os.environ.get("SBATCH_JOB_NAME") or submit.job_name(command)
    patterns = submit.log_patterns(job)
    receipt = Receipt(
        name,
        time.time(),
        list(map(str, patterns)),
        follow.sizes_before([each for each in patterns if not _NUMBERED.search(str(each))]),
        submit.appends(job),
    )
    receipt.call, receipt.snapshot = str(call) if call else None, variables.get("PYTHONPATH")
    return job, receipt


def send(job: submit.BatchJob, receipt: Receipt) -> str:
    """The job's id, which is empty for --test-only. `receipt.cluster` is filled in."""
    earlier = receipts.known_jobs()
    receipt.tag = secrets.token_hex(8)
    job = dataclasses.replace(job, script=f"{job.script}# Receipt {receipt.tag}\n")
    number, _, receipt.cluster = submit.sbatch(job).partition(";")
    if number:
        receipt.submitted = time.time()  # sbatch may have waited for the controller
        receipts.write(number, receipt, reused=number in earlier)
    prune()
    return number


def prune() -> None:
    """Remove the folders of old jobs, at most once a day."""
    if receipts.is_time_to_prune():
        with swallow(SlurmError):
            live = (
                [each for each in queue.own_jobs().values() if not each.has_ended]
                if shutil.which("squeue")
                else []
            )
            receipts.prune(
                {name for each in live for name in (each.id, each.number, re.split("[_+]", each.id)[0])}
            )
