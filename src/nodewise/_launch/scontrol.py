"""What Slurm's controller says about a job. It needs no accounting database."""

import os
import re
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from .._errors import NodewiseError

_PATIENCE = 60  # seconds; Slurm's own commands give up on a silent controller sooner

# A loader worker that was forked while another thread starts a command would keep the command's pipes open.
_starting = threading.Lock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


class SlurmError(NodewiseError):
    """One of Slurm's commands is missing, or failed."""


@dataclass(frozen=True)
class JobRecord:
    """One job, one element of an array or one component of a heterogeneous job."""

    job_id: str = ""
    array_id: str = ""
    array_index: str = ""
    state: str = "UNKNOWN"
    reason: str = "None"
    is_batch: bool = True
    may_requeue: bool = True
    restarts: int = 0
    exit_code: str = "0:0"  # status:signal
    batch_host: str = ""
    stdout: str = ""
    stderr: str = ""


def own_job(env: Mapping[str, str]) -> str | None:
    """The id that names this job and no other."""
    # One element of an array has the array's id as its own, and Slurm takes that to mean all elements.
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID") or None


def ask(*argv: str) -> str:
    """Run one of Slurm's commands and return its output."""
    try:
        with _starting:
            done = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )
        with done:
            try:
                out, err = done.communicate(timeout=_PATIENCE)
            finally:
                done.kill()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"`{' '.join(argv)}` failed: {error}") from None
    if done.returncode:
        said = (err or out).decode(errors="replace").strip()
        raise SlurmError(f"`{' '.join(argv)}` failed: {said or f'status {done.returncode}'}")
    return os.fsdecode(out)


def show_job(job: str, *options: str) -> list[JobRecord]:
    """The job's records, or none if the controller has forgotten it."""
    try:
        return parse_records(ask("scontrol", *options, "show", "job", job))
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise


def parse_records(text: str) -> list[JobRecord]:
    return [_parse_record(part) for part in re.split(r"^(?=JobId=)", text, flags=re.M) if part.strip()]


def _parse_record(text: str) -> JobRecord:
    # The name is the user's text, and stands before the fields that we read: "JobId=7 JobName=a b=c".
    text = re.sub(r"JobName=.*\n(?=\s+\w+=)", "\n", text, count=1)

    def field(name: str, default: str, value: str = r"\S+") -> str:
        found = re.search(rf"(?<!\S){name}=({value})", text)
        return found[1] if found else default

    return JobRecord(
        job_id=field("JobId", ""),
        array_id=field("ArrayJobId", ""),
        array_index=field("ArrayTaskId", ""),
        state=field("JobState", "UNKNOWN"),
        reason=field("Reason", "None"),
        is_batch=field("BatchFlag", "1") != "0",
        may_requeue=field("Requeue", "1") != "0",
        restarts=int(field("Restarts", "0", r"\d+")),
        exit_code=field("ExitCode", "0:0", r"\d+:\d+"),
        # Only the first component of a heterogeneous job runs the script, and so has a log.
        batch_host=field("BatchHost", "") if field("HetJobOffset", "0") == "0" else "",
        stdout=field("StdOut", "", ".+"),
        stderr=field("StdErr", "", ".+"),
    )
