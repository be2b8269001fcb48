"""Reads the jobs in what squeue, sacct and scontrol print. These are pure functions."""

import math
import re

from .. import log_names
from ..jobs import UNKNOWN, QueuedJob
from .sbatch_options import parse_time

# In both, the name comes last, because it is the user's text.
SQUEUE_FORMAT = (
    "JobArrayID:|,JobID:|,State:|,Reason:|,RestartCnt:|,exit_code:|,BatchHost:|,TimeUsed:|,TimeLimit:|,"
    "SubmitTime:|,Name:"
)
SACCT_FORMAT = "JobID,JobIDRaw,State,ExitCode,Submit,JobName"

# "7_0|8|RUNNING|None|0|0:0|node1|0:05|1:00:00|1700000000|train"
_SQUEUE_ROW = re.compile(
    r"^(?P<id>[\d_+]+)\|(?P<number>\d+)\|(?P<state>[A-Z_]+)\|(?P<reason>[^|\n]*)\|(?P<restarts>\d+)\|"
    r"(?P<code>[\d:]+)\|(?P<host>[^|\n]*)\|(?P<used>[^|]*)\|(?P<limit>[^|]*)\|(?P<submitted>[^|\n]*)\|"
    r"(?P<name>.*)$",
    re.MULTILINE,
)
# "7|7|CANCELLED by 0|0:9|1700000000|train"
_SACCT_ROW = re.compile(
    r"^(?P<id>[\d_+]+)\|(?P<number>\d+)\|(?P<state>[A-Z_]+)[^|\n]*\|(?P<code>\d+:\d+)\|"
    r"(?:(?P<submitted>[^|\n]*)\|)?(?P<name>.*)$",
    re.MULTILINE,
)
_COMMENT = re.compile(r"^ +Comment=(.*?) ?(?=\n +[\w/:]+=|\s*\Z)", re.MULTILINE | re.DOTALL)


def from_squeue(text: str) -> dict[str, QueuedJob]:
    jobs = {}
    for row in _SQUEUE_ROW.finditer(text):
        exit_code, signal = _ending(row["code"])
        jobs[row["id"]] = QueuedJob(
            row["id"],
            row["number"],
            row["state"],
            reason=row["reason"],
            restarts=int(row["restarts"]),
            exit_code=exit_code,
            signal=signal,
            host="" if row["host"] == "n/a" else row["host"],
            name=row["name"],
            used=parse_time(row["used"].strip()) or 0,
            limit=parse_time(row["limit"].strip()) or math.inf,
            submitted=_since_epoch(row["submitted"]),
        )
    return jobs


def from_sacct(text: str) -> dict[str, QueuedJob]:
    jobs = {}
    for row in _SACCT_ROW.finditer(text):
        exit_code, signal = _ending(row["code"])
        jobs[row["id"]] = QueuedJob(
            row["id"],
            row["number"],
            row["state"],
            exit_code=exit_code,
            signal=signal,
            name=row["name"],
            submitted=_since_epoch(row["submitted"] or ""),
        )
    return jobs


def from_scontrol(text: str) -> list[QueuedJob]:
    records = re.split(r"^(?=JobId=)", text, flags=re.MULTILINE)
    return [_from_record(record) for record in records if record.strip()]


def version_in(text: str) -> tuple[int, int]:
    """The year and the month in "slurm-wlm 22.05.8", or zeros."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def comment_in(record: str) -> str:
    found = _COMMENT.search(record)
    return found[1] if found else ""


def _from_record(record: str) -> QueuedJob:
    # The name is the user's text, and stands before the fields that we read: "JobId=7 JobName=a b=c".
    record = re.sub(r"JobName=.*\n(?=\s+\w+=)", "\n", record, count=1)
    heading = record.partition("\n")[0]

    def field(name: str, default: str = "", value: str = r"\S+", within: str = record) -> str:
        found = re.search(rf"(?<!\S){name}=({value})", within)
        return found[1] if found else default

    number = field("JobId")
    array = field("ArrayJobId", within=heading)
    index = field("ArrayTaskId", within=heading)
    component = field("HetJobOffset", within=heading)
    job = number
    if array:
        job = f"{array}_{index}"
    elif component:
        job = f"{field('HetJobId')}+{component}"

    # Only the first component of a heterogeneous job runs the script, and so has a log.
    host = field("BatchHost") if component in ("", "0") else ""
    # scontrol fills in only some of the fields in a log's name.
    values = {"j": number, "A": array or number, "a": index, "N": host, "s": "batch", "n": "0", "t": "0"}
    exit_code, signal = _ending(field("ExitCode", "0:0", r"\d+:\d+"))
    return QueuedJob(
        job,
        number,
        field("JobState", UNKNOWN),
        reason=field("Reason", "None"),
        restarts=int(field("Restarts", "0", r"\d+")),
        exit_code=exit_code,
        signal=signal,
        host=host,
        is_batch=field("BatchFlag") != "0",
        may_requeue=field("Requeue") != "0",
        stdout=log_names.fill(field("StdOut", value=".+"), values),
        stderr=log_names.fill(field("StdErr", value=".+"), values),
    )


def _ending(code: str) -> tuple[int, int]:
    """The exit code and the signal in "3:0". Older versions of squeue print the raw status of `wait` instead."""
    exit_code, colon, signal = code.partition(":")
    if colon:
        return int(exit_code), int(signal)
    return int(code) >> 8 & 255, int(code) & 127


def _since_epoch(text: str) -> float:
    return float(text) if text.strip().isdecimal() else 0.0
