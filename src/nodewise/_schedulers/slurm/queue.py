"""The states of many jobs, in one question to the controller, which the whole cluster shares."""

import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass

from .controller import SlurmError, ask
from .sbatch_options import parse_time

_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
# The name is the user's text, so it comes last.
_FORMAT = (
    "JobArrayID:|,JobID:|,State:|,Reason:|,RestartCnt:|,exit_code:|,BatchHost:|,TimeUsed:|,TimeLimit:|,"
    "SubmitTime:|,Name:"
)
_ROW = re.compile(
    r"^([\d_+]+)\|(\d+)\|([A-Z_]+)\|([^|\n]*)\|(\d+)\|([\d:]+)\|([^|\n]*)\|([^|]*)\|([^|]*)\|"
    r"([^|\n]*)\|(.*)$",
    re.MULTILINE,
)
_ACCOUNT = re.compile(r"^([\d_+]+)\|(\d+)\|([A-Z_]+)[^|\n]*\|(\d+:\d+)\|(?:([^|\n]*)\|)?(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class QueuedJob:
    id: str  # such as 7, 7_0 in an array, or 7+0 in a heterogeneous job
    number: str  # its own SLURM_JOB_ID
    state: str
    reason: str = "None"
    restarts: int = 0
    exit_code: str = "0:0"  # status:signal
    host: str = ""
    name: str = ""
    used: float = 0.0  # seconds
    limit: float = math.inf
    submitted: float = 0.0  # or last requeued, in seconds since the epoch; 0 if it is not known

    @property
    def has_ended(self) -> bool:
        return has_ended(self.state)

    @property
    def status(self) -> int:
        return exit_status(self.state, self.exit_code)


def has_ended(state: str) -> bool:
    return state in _ENDED.split()


def exit_status(state: str, exit_code: str) -> int:
    """As a shell would give it. Only a job that completed gives 0."""
    status, signal = map(int, exit_code.split(":"))
    if state == "OUT_OF_MEMORY":  # Slurm's 0:125 is no signal
        return 137
    return status if state == "COMPLETED" else status or (128 + signal if 0 < signal < 128 else 1)


def own_jobs(*options: str) -> dict[str, QueuedJob]:
    """The user's jobs. The controller forgets one some minutes after it has ended."""
    question = "--me", "--all", "--states=all", "--array", "--noheader", f"--Format={_FORMAT}"
    jobs = {}
    for row in _ROW.findall(_ask_with_times("squeue", *options, *question)):
        job, number, state, reason, restarts, code, host, used, limit, submitted, name = row
        if ":" not in code:  # older versions print the raw status
            code = f"{int(code) >> 8 & 255}:{int(code) & 127}"
        facts = state, reason, int(restarts), code, host.replace("n/a", ""), name
        times = parse_time(used.strip()) or 0, parse_time(limit.strip()) or math.inf
        jobs[job] = QueuedJob(job, number, *facts, *times, _time(submitted))
    return jobs


def accounted(jobs: Collection[str], *options: str) -> dict[str, QueuedJob]:
    """What the site's accounts say of these jobs, or with none given, of the user's in the last week."""
    which = ["-j", ",".join(jobs)] if jobs else ["-S", "now-7days"]
    try:
        text = _ask_with_times(
            "sacct", *options, "-nPX", *which, "-o", "JobID,JobIDRaw,State,ExitCode,Submit,JobName"
        )
    except SlurmError:  # many sites keep no accounts
        return {}
    rows = _ACCOUNT.findall(text)
    return {
        job: QueuedJob(job, number, state, exit_code=code, name=name, submitted=_time(submitted))
        for job, number, state, code, submitted, name in rows
    }


def _ask_with_times(*argv: str) -> str:
    return ask(*argv, env={**os.environ, "SLURM_TIME_FORMAT": "%s"})


def _time(text: str) -> float:
    return float(text) if text.strip().isdecimal() else 0.0


def cancel(*jobs: str) -> None:
    ask("scancel", "--quiet", *jobs)
