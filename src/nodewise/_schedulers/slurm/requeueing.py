"""Whether a job may be requeued, and what Slurm knows of its nodes and of its time."""

import os
import re

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.text import warn
from ..._placement.hostlist import expand_hosts
from .controller import JobRecord, SlurmError, ask, max_requeues, requeue_job, show_job
from .sbatch_options import parse_time

RUNNING = "RUNNING", "SIGNALING", "RESIZING"  # the last two pass, and show while a node does not answer
_LONGEST_WARNING = 3600  # a signal with more time left than this is no warning of the limit


def why_not(job: JobRecord, progressed: bool, limit: int) -> str | None:
    """Why this job must not be requeued, or None if it should be."""
    # `scontrol requeue` would revive a cancelled job. While a job ends, only its reason tells a time limit
    # from a cancel.
    timed_out = job.state == "TIMEOUT" or (job.state == "COMPLETING" and job.reason == "TimeLimit")
    if job.state not in RUNNING and not timed_out:
        if job.state in ("PENDING", "REQUEUED") or job.reason == "BeginTime":
            return "Slurm has requeued it already."
        return f"it was cancelled or preempted (Slurm says {job.state})."
    if not job.is_batch:
        return "Slurm requeues only batch jobs. Run it again to carry on, or use `nodewise submit`."
    if not job.may_requeue:
        return "it was submitted without --requeue. Submit it again to carry on."
    if not progressed:
        return (
            "this attempt made no progress (no new save by nw.Checkpoints, no result recorded by nw.map), so the "
            "next would make none either. Save with one of those, or submit it again with a longer --time."
        )
    if job.restarts >= limit:
        return (
            f"it has been requeued {job.restarts} times, and the limit is {limit}. "
            "Submit it again to carry on, or raise NODEWISE_MAX_REQUEUES."
        )
    return None


def seconds_left(job: str | None) -> int | None:
    """Until the time limit, if that is near enough for a stop signal to have been its warning."""
    with swallow(SlurmError):
        words = ask("squeue", "--noheader", "--format=%T %L", f"--jobs={job}").split() if job else []
        if words and words[0] in RUNNING and (left := parse_time(words[1])) is not None:
            return left if left <= _LONGEST_WARNING else None
    return None


def held_hosts(job: str) -> list[str]:
    """The nodes that the job has now."""
    lines = ask("squeue", "--noheader", "--format=%N", f"--jobs={job}").split()
    return [host for line in lines for host in expand_hosts(line, "squeue's answer")]


def living_hosts(job: str, hosts: list[str]) -> list[str]:
    """Those of these that the job still has, or all if Slurm does not say. Its variables go on naming lost nodes."""
    with swallow(NodewiseError):
        held = set(held_hosts(job))
        return [host for host in hosts if host in held] or hosts
    return hosts


def is_exclusive(job: str) -> bool:
    return ask("squeue", "--noheader", "--format=%h", f"--jobs={job}").split()[:1] == ["NO"]


def has_lost_batch_host(job: str, host: str) -> bool:
    """Whether Slurm's controller, too, cannot reach the node that runs the job's script."""
    if host not in held_hosts(job):
        return True
    state = re.search(r"(?<!\S)State=(\S+)", ask("scontrol", "show", "node", host))
    if state and re.search(r"NOT_RESPONDING|DOWN|\*", state[1]):
        return True
    # Left alone, the controller tries a node only every few minutes. A harmless signal may make it try sooner.
    ask("scancel", "--batch", "--signal=CONT", job)
    return False


def ask_for_requeue(job: str, progressed: bool) -> bool:
    """Ask Slurm to run an unfinished job again, or say why not. Returns whether it has agreed."""
    records = show_job(job)
    if reason := why_not(records[0] if records else JobRecord(), progressed, max_requeues(os.environ)):
        warn(f"Stopping unfinished, and not requeueing job {job}: {reason}")
        return False
    warn(f"Stopping unfinished, and asking Slurm to requeue job {job}.")
    requeue_job(job)
    return True


def kill_step(step: str) -> None:
    # Without --ctld, scancel goes to the nodes itself. It is part of the step, so it may die before it reaches all.
    ask("scancel", "--ctld", "--signal=KILL", step)
