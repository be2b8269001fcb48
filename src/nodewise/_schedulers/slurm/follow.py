"""Follows a submitted job's log, across requeues, until the job ends."""

import glob
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ..._base.debug import swallow
from ..._base.files import names_in
from ..._base.text import warn
from ..._base.waiting import polling
from . import queue
from .controller import JobRecord, SlurmError, SlurmMissing, show_job

FIELD = r"%(\d*)([A-Za-z%])"  # in the name of a log, such as %j or %4a
_LOG_PAUSE = 0.2
_LONGEST_PAUSE = 5  # between questions to the controller, which the whole cluster shares


def sizes_before(patterns: Sequence[Path]) -> dict[str, int]:
    """How much of each log that the job may append to is older than the job."""
    sizes = {}
    for pattern in patterns:
        for path in glob.glob(re.sub(FIELD, "*", glob.escape(str(pattern)))):
            with swallow(OSError):
                sizes[os.path.realpath(path)] = os.path.getsize(path)
    return sizes


def follow(job: str, cluster: str, logs: "Logs", appends: bool) -> int:
    """Copy the job's logs to our own output as they grow, and return its exit status."""
    where = ["--clusters", cluster] if cluster else []
    records: list[JobRecord] = []
    began, said, restarts = time.monotonic(), "", 0
    while not records or not all(map(has_ended, records)):
        try:
            records = _with_forgotten(show_job(job, *where), records) or _accounted(job, where)
            news = state_line(records)
        except SlurmMissing:
            raise
        except SlurmError as error:  # a controller may restart; the job goes on meanwhile
            news = f"cannot be looked up just now, still trying: {error}"
        else:
            if not records:
                logs.copy()
                raise SlurmError(
                    f"Slurm has forgotten job {job}, and sacct does not know it either, so its status is "
                    "unknown. See the end of its log."
                )
        for record in records:
            logs.add(record)
            if not appends and record.restarts > restarts and record.state == "RUNNING":
                restarts = record.restarts
                logs.rewind()
        logs.copy()
        if news != said:
            _say(f"job {job} {news}")
            said = news
        if not (records and all(map(has_ended, records))):
            for _ in polling(min(_LONGEST_PAUSE, 0.3 + (time.monotonic() - began) / 30), _LOG_PAUSE):
                logs.copy()
    for path in logs.never_seen():
        warn(f"The log {path} is not visible from here. It may be on the node's own disk, or not writable.")
    return max(map(exit_status, records))


def has_ended(record: JobRecord) -> bool:
    return queue.has_ended(record.state)


def exit_status(record: JobRecord) -> int:
    return queue.exit_status(record.state, record.exit_code)


def state_line(records: Sequence[JobRecord]) -> str:
    if len(records) != 1:
        return "is " + " and ".join(sorted({record.state for record in records}))
    (record,) = records
    if has_ended(record):
        return f"ended: {record.state}, status {exit_status(record)}"
    details = [record.reason] * (record.reason != "None")
    details += [f"requeue {record.restarts}"] * (record.restarts > 0)
    return f"is {record.state}" + (f" ({', '.join(details)})" if details else "")


def _accounted(job: str, where: Sequence[str]) -> list[JobRecord]:
    """How a job that the controller has forgotten ended, where the site keeps accounts."""
    parts = queue.accounted([job], *where).values()
    return [JobRecord(job, state=part.state, exit_code=part.exit_code) for part in parts]


def _with_forgotten(records: list[JobRecord], earlier: Sequence[JobRecord]) -> list[JobRecord]:
    """The controller drops an array's elements some minutes after each has ended. Their status still counts."""
    known = {record.job_id for record in records}
    return records and [*records, *(each for each in earlier if has_ended(each) and each.job_id not in known)]


def log_path(pattern: str, record: JobRecord) -> str:
    """Fill in the fields that scontrol leaves as they are."""
    values = {"j": record.job_id, "J": record.job_id, "N": record.batch_host, "s": "batch", "%": "%"}
    values |= {"n": "0", "t": "0", "A": record.array_id or record.job_id, "a": record.array_index}

    def fill(field: re.Match[str]) -> str:
        value = values.get(field[2], field[0])
        return value.zfill(min(int(field[1] or 0), 10)) if value.isdecimal() else value

    return re.sub(FIELD, fill, pattern)


def _say(message: str) -> None:
    print(f"nodewise: {message}", file=sys.stderr, flush=True)


class Logs:
    """A job's logs, each read from its offset on. With `rank`, only the lines that are labelled as that rank's."""

    def __init__(self, offsets: dict[str, int], rank: int | None = None) -> None:
        self._offsets = dict(offsets)
        # As `nodewise run` and `srun --label` write them.
        self._label = None if rank is None else re.compile(rb"\[rank %d\] | *%d: " % (rank, rank))
        self.copied = False
        self._sinks: dict[str, BinaryIO] = {}

    def add(self, record: JobRecord) -> None:
        if not record.batch_host:  # it has not started
            return
        for pattern, stream in (record.stdout, sys.stdout), (record.stderr, sys.stderr):
            if pattern:
                self.add_file(log_path(pattern, record), stream.buffer)

    def add_file(self, path: str, sink: BinaryIO) -> None:
        if not (path := os.path.realpath(path)).startswith("/dev/null"):
            self._sinks.setdefault(path, sink)

    def rewind(self) -> None:
        self._offsets.clear()

    def never_seen(self) -> list[str]:
        return [path for path in self._sinks if path not in self._offsets]

    def copy(self) -> None:
        for path, sink in self._sinks.items():
            # NFS shows a new file once its folder is listed, and new content once it is opened again.
            try:
                if path not in self._offsets:
                    names_in(Path(path).parent)
                file = open(path, "rb")  # noqa: SIM115
            except OSError:
                continue
            with file:
                offset = self._offsets.get(path, 0)
                file.seek(offset if offset <= os.fstat(file.fileno()).st_size else 0)
                self._offsets[path] = file.tell()
                while block := file.readline(1 << 20) if self._label else file.read(1 << 20):
                    if self._label and not block.endswith(b"\n") and len(block) < 1 << 20:
                        break  # the rest of the line is still to come
                    if not self._label or self._label.match(block):
                        self.copied |= bool(sink.write(block))
                    self._offsets[path] = file.tell()
            sink.flush()
