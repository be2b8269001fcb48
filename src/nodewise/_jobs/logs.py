"""Finds a job's logs, also after Slurm has forgotten it."""

import getpass
import os
import re
from collections.abc import Sequence
from pathlib import Path

from .._base import files
from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.redaction import without_secrets
from .._base.text import byte_size, listed, printable
from .._schedulers import current, log_names
from .._schedulers.errors import SchedulerError
from .._schedulers.jobs import QueuedJob
from . import receipts

MOST_BYTES = 256 << 20  # that are read into memory


def find(job: str) -> dict[str, int]:
    """The logs that exist, each with where this job's part begins."""
    whole, _, element = job.partition("_")
    receipt = receipts.read(whole)
    if not receipt:  # It was submitted in another way.
        return dict.fromkeys(_named_by_queue(job), 0)
    started = receipts.elements(whole)
    numbers = [number for index, number in started.items() if element in ("", index)]
    values = {"A": whole, "a": element, "x": receipt.name, "u": getpass.getuser()}
    found = {}
    for pattern in receipt.logs:
        # Another node made the log, and listing its folder shows it.
        files.names_in(Path(log_names.fill(pattern, {})).parent)
        for number in sorted(numbers) or [job]:
            for path in map(os.path.realpath, log_names.matching(pattern, {**values, "j": number})):
                if os.path.isfile(path):
                    found[path] = receipt.offsets.get(path, 0) if receipt.appends else 0
    return found


def names_for(part: QueuedJob, receipt: receipts.Receipt) -> list[str]:
    """The output and error logs of a job or an element that has started, whether they exist yet or not."""
    index = part.id.partition("_")[2]
    values = {"j": part.number, "A": part.whole_id, "a": index, "x": receipt.name, "N": part.host}
    return [log_names.fill(pattern, {**values, "u": getpass.getuser()}) for pattern in receipt.logs]


def _named_by_queue(job: str) -> list[str]:
    with swallow(SchedulerError):
        paths = [path for part in current.queue().describe(job) for path in (part.stdout, part.stderr)]
        return [path for path in paths if path and files.exists(Path(path)) and os.path.isfile(path)]
    return []


def sizes_before(patterns: Sequence[Path]) -> dict[str, int]:
    """How much of each log that a new job may append to is older than the job."""
    sizes = {}
    for pattern in patterns:
        for path in log_names.matching(str(pattern), {}):
            with swallow(OSError):
                sizes[os.path.realpath(path)] = os.path.getsize(path)
    return sizes


def sizes_left_by_others(job: str, receipt: receipts.Receipt, before: float) -> dict[str, int]:
    """Just after a submission: the logs under the job's own number that an earlier job with that number has left."""
    sizes = {}
    for pattern in receipt.logs:
        # A pattern with a field that is left open would have a sweep's whole folder listed at each submission.
        values = {"j": job, "A": job, "x": receipt.name}
        is_array = re.search(r"%\d*A", pattern)
        if is_array or not re.search(r"%\d*[A-Za-z]", log_names.fill(pattern.replace("%%", ""), values)):
            for path in log_names.matching(pattern, values):
                with swallow(OSError):
                    facts = os.stat(path)
                    if facts.st_mtime < before:
                        sizes[os.path.realpath(path)] = facts.st_size
    return sizes


def text(job: str, most: int | None = None) -> str:
    """The text of all the job's logs, or of the last `most` bytes of each."""
    parts = []
    room = MOST_BYTES
    found = find(job)
    for path, offset in found.items():
        with swallow(OSError), open(path, "rb") as file:
            end = os.fstat(file.fileno()).st_size
            start = offset if most is None else max(offset, end - most)
            size = max(0, end - start)
            if size > room and most is None:
                raise NodewiseError(
                    f"The log of job {job} is larger than {byte_size(MOST_BYTES)}, which is the limit for log(). Read "
                    f"it with `nodewise logs {job}`, or from {printable(listed(list(found)))}."
                )
            file.seek(start)
            parts.append(file.read(min(size, room)).decode(errors="replace"))
            room -= min(size, room)
    return "".join(parts)


def tail(job: str, lines: int) -> str:
    return without_secrets("\n".join(text(job, 16_384).splitlines()[-lines:]), os.environ)
