"""Follows a submitted job's log, across requeues, until the job ends."""

import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from .._base.files import names_in
from .._base.text import warn
from .._base.waiting import polling
from .._schedulers import current
from .._schedulers.errors import SchedulerError, SchedulerMissing
from .._schedulers.jobs import JobPhase, QueuedJob
from . import logs, receipts, states

_LOG_PAUSE = 0.2
_LONGEST_PAUSE = 5  # between questions to the queue, which the whole cluster shares
_BLOCK = 1 << 20  # bytes


class LogCopier:
    """Copies a job's logs, each from its offset on. With `rank`, only the lines that are labelled as that rank's."""

    def __init__(self, offsets: dict[str, int], rank: int | None = None) -> None:
        self.has_copied = False
        self._offsets = dict(offsets)
        self._sinks: dict[str, BinaryIO] = {}
        # The labels are those that `nodewise run` and `srun --label` write.
        self._label = None if rank is None else re.compile(rb"\[rank %d\] | *%d: " % (rank, rank))

    def add(self, path: str, sink: BinaryIO) -> None:
        path = os.path.realpath(path)
        if not path.startswith("/dev/null"):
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
                self._copy_file(path, file, sink)
            sink.flush()

    def _copy_file(self, path: str, file: BinaryIO, sink: BinaryIO) -> None:
        offset = self._offsets.get(path, 0)
        if offset > os.fstat(file.fileno()).st_size:
            offset = 0  # The file was emptied, and has been started again.
        self._offsets[path] = file.seek(offset)
        while block := self._read(file):
            if not self._label or self._label.match(block):
                sink.write(block)
                self.has_copied = True
            self._offsets[path] = file.tell()

    def _read(self, file: BinaryIO) -> bytes:
        """Where labels matter this is one line, or nothing while the rest of that line is still to come."""
        if not self._label:
            return file.read(_BLOCK)
        line = file.readline(_BLOCK)
        return line if line.endswith(b"\n") or len(line) == _BLOCK else b""


class _Follower:
    def __init__(self, job: str, cluster: str, copier: LogCopier, appends: bool) -> None:
        self._job = job
        self._cluster = cluster
        self._logs = copier
        self._appends = appends
        self._runs: set[tuple[str, int]] = set()  # the parts whose logs we know, each with its requeues
        self._restarts = 0
        self._said = ""

    def look(self) -> int | None:
        """Copy what is new, and say what has changed. Returns the job's exit status once it has ended."""
        try:
            parts = states.look_up_parts(self._job, self._cluster, max_age=0)
            self._find_logs(parts)
        except SchedulerMissing:
            raise
        except SchedulerError as error:  # A controller may restart, and the job goes on meanwhile.
            self._logs.copy()
            self._say(f"cannot be looked up just now, still trying: {error}")
            return None
        self._logs.copy()
        whole = states.combined(parts)
        if whole.phase is JobPhase.UNKNOWN:
            raise SchedulerError(
                f"Slurm has forgotten job {self._job}, and sacct does not know it either, so its status is "
                "unknown. See the end of its log."
            )
        self._say(state_line(parts))
        return whole.status if whole.has_ended else None

    def _find_logs(self, parts: Sequence[QueuedJob]) -> None:
        """A log's name may hold that of a node, so it is known only once its part of the job has started."""
        started = [part for part in parts if part.host and not part.is_queued]
        runs = {(part.id, part.restarts) for part in started}
        if runs <= self._runs:
            return
        receipt = receipts.read(self._job.partition("_")[0])
        for part in current.queue(self._cluster).describe(self._job):
            paths = [part.stdout, part.stderr]
            if receipt and any("%%" in pattern for pattern in receipt.logs):
                # The queue's own word would have a field filled in that is only a part of a folder's name.
                paths = logs.names_for(part, receipt)
            for path, stream in zip(paths, [sys.stdout, sys.stderr], strict=False):
                if part.host and path:
                    self._logs.add(path, stream.buffer)
        self._runs |= runs
        running = [part.restarts for part in started if part.phase is not JobPhase.ENDING]
        restarts = max(running, default=0)
        if not self._appends and restarts > self._restarts:
            self._restarts = restarts
            self._logs.rewind()

    def _say(self, news: str) -> None:
        if news != self._said:
            print(f"nodewise: job {self._job} {news}", file=sys.stderr, flush=True)
            self._said = news


def follow(job: str, cluster: str, copier: LogCopier, appends: bool) -> int:
    """Copy the job's logs to our own output as they grow, and return its exit status."""
    follower = _Follower(job, cluster, copier, appends)
    began = time.monotonic()
    while (status := follower.look()) is None:
        pause = min(_LONGEST_PAUSE, 0.3 + (time.monotonic() - began) / 30)
        for _ in polling(pause, _LOG_PAUSE):
            copier.copy()
    for path in copier.never_seen():
        warn(f"The log {path} is not visible from here. It may be on the node's own disk, or not writable.")
    return status


def state_line(parts: Sequence[QueuedJob]) -> str:
    if len(parts) != 1:
        return "is " + " and ".join(sorted({part.state for part in parts}))
    (job,) = parts
    if job.has_ended:
        return f"ended: {job.state}, status {job.status}"
    details = []
    if job.reason != "None":
        details.append(job.reason)
    if job.restarts:
        details.append(f"requeue {job.restarts}")
    return f"is {job.state} ({', '.join(details)})" if details else f"is {job.state}"
