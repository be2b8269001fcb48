"""Runs Slurm's commands. Each is noted in the debug log, with its status and its time."""

import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from subprocess import PIPE

from ..._base.debug import debug, swallow
from ..._base.redaction import without_secrets
from ..._base.variables import Env, number
from ..errors import SchedulerError, SchedulerMissing, SchedulerSilent

_PATIENCE = 60  # seconds; Slurm's own commands give up on a silent controller sooner
# squeue and scancel read these variables as filters. A user's own would hide our job from both.
_FILTERS = "SQUEUE_", "SCANCEL_"
_NO_ANSWER = re.compile(
    r"timed out|unable to contact|connection (refused|reset)|temporarily|zero bytes|backup controller",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"^ +Comment=(.*?) ?(?=\n +[\w/:]+=|\s*\Z)", re.M | re.S)

# A loader worker that was forked while another thread starts a command would keep the command's pipes open.
_starting = threading.Lock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


# A journal may hold one of these in a pickle, under its name and this module's.
class SlurmError(SchedulerError):
    """One of Slurm's commands failed."""


class SlurmSilent(SlurmError, SchedulerSilent):
    """The controller did not answer."""


class SlurmMissing(SlurmError, SchedulerMissing):
    """One of Slurm's commands is not installed here."""


def ask(*argv: str, env: Env = os.environ) -> str:
    """Run one of Slurm's commands, and return its output. Raises a `SlurmError` if it fails."""
    env = {name: value for name, value in env.items() if not name.startswith(_FILTERS)}
    # A job's comment is the user's text, and may be secret. All the other words are ours.
    shown = " ".join("Comment=***" if word.startswith("Comment=") else word for word in argv)
    done = run(argv, shown, env=env)
    if done.returncode == 0:
        return os.fsdecode(done.stdout)
    said = (done.stderr or done.stdout).decode(errors="replace").strip() or f"status {done.returncode}"
    kind = SlurmSilent if is_no_answer(said) else SlurmError
    raise kind(f"`{shown}` failed: {without_secrets(said, os.environ)}")


def run(
    argv: Sequence[str], shown: str, *, env: Env, stdin: bytes = b"", patience: float | None = _PATIENCE
) -> subprocess.CompletedProcess[bytes]:
    """`shown` stands for the command in errors and in the debug log, so it must hold no value of the user's."""
    began = time.monotonic()
    outcome = "was interrupted"
    try:
        with _starting:
            process = subprocess.Popen(argv, env=env, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        with process:
            try:
                out, err = process.communicate(stdin, patience)
            finally:
                process.kill()
        outcome = f"ended with status {process.returncode}"
        return subprocess.CompletedProcess(argv, process.returncode, out, err)
    except subprocess.TimeoutExpired:
        outcome = "had no answer"
        raise SlurmSilent(f"`{shown}` failed: no answer in {patience} s") from None
    except OSError as error:
        outcome = f"could not be run ({error.strerror})"
        kind = SlurmMissing if isinstance(error, FileNotFoundError) else SlurmError
        raise kind(f"`{shown}` failed: {error}") from None
    finally:
        debug(f"`{shown}` {outcome} after {time.monotonic() - began:.3f} s")


def is_no_answer(said: str) -> bool:
    """Whether a command's message says that it could not get through, and not that it was refused."""
    return bool(_NO_ANSWER.search(said))


# What follows goes once its last users have moved to `current`.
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


def own_job(env: Env) -> str | None:
    """The id that names this job and no other."""
    # One element of an array has the array's id as its own, and Slurm takes that to mean all elements.
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID") or None


def max_requeues(env: Env) -> int:
    limit = number(env, "NODEWISE_MAX_REQUEUES")
    return 100 if limit is None else limit


def show_job(job: str, *options: str) -> list[JobRecord]:
    """The job's records, or none if the controller has forgotten it."""
    try:
        return parse_records(ask("scontrol", *options, "show", "job", job))
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise


def node_address(name: str) -> str:
    """What to connect to, to reach a node. Slurm's name for a node need not be a host name."""
    try:
        socket.getaddrinfo(name, None)
    except (OSError, UnicodeError):
        with swallow(SlurmError):
            if found := re.search(r"^ +NodeAddr=(\S+)", ask("scontrol", "show", "node", name), re.M):
                return found[1]
    return name


def task_pids(job: str) -> list[int]:
    """The tasks of the job's steps on this node."""
    rows = (line.split() for line in ask("scontrol", "listpids", job).splitlines())
    return [int(row[0]) for row in rows if len(row) > 3 and (row[2] + row[3]).isdecimal()]


def requeue_job(job: str) -> None:
    ask("scontrol", "requeue", job)


def read_comment(job: str) -> str:
    found = _COMMENT.search(ask("scontrol", "show", "job", job))
    return found[1] if found else ""


def write_comment(job: str, comment: str) -> bool:
    """False if the job has ended. One that ran out of time takes a comment again once it is requeued."""
    try:
        ask("scontrol", "update", f"JobId={job}", f"Comment={comment}")
    except SlurmError as error:
        if "already finished" in str(error):
            return False
        raise
    return True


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
