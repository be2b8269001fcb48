"""What Slurm knows of a job's nodes."""

from ..._placement.hostlist import expand_hosts
from .controller import ask

RUNNING = "RUNNING", "SIGNALING", "RESIZING"  # the last two pass, and show while a node does not answer


def held_hosts(job: str) -> list[str]:
    """The nodes that the job has now."""
    lines = ask("squeue", "--noheader", "--format=%N", f"--jobs={job}").split()
    return [host for line in lines for host in expand_hosts(line, "squeue's answer")]


def kill_step(step: str) -> None:
    # Without --ctld, scancel goes to the nodes itself. It is part of the step, so it may die before it reaches all.
    ask("scancel", "--ctld", "--signal=KILL", step)
