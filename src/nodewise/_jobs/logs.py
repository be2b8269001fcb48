"""Finds a job's logs, also after Slurm has forgotten it."""

import getpass
import glob
import itertools
import os
import re
from pathlib import Path

from .._base import files
from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.redaction import without_secrets
from .._base.text import byte_size, listed, printable
from .._schedulers.slurm.controller import SlurmError, show_job
from .._schedulers.slurm.follow import FIELD, log_path
from . import receipts

MOST_BYTES = 256 << 20  # that are read into memory


def find(job: str) -> dict[str, int]:
    """The logs that exist, each with where this job's part begins."""
    whole, _, element = job.partition("_")
    if not (receipt := receipts.read(whole)):  # it was submitted in another way
        with swallow(SlurmError):
            names = [
                log_path(name, each) for each in show_job(job) for name in (each.stdout, each.stderr) if name
            ]
            return {name: 0 for name in names if files.exists(Path(name)) and os.path.isfile(name)}
        return {}
    numbers = [number for index, number in receipts.elements(whole).items() if element in ("", index)]
    values = {"A": whole, "a": element, "x": receipt.name, "u": getpass.getuser()}

    def fill(field: re.Match[str]) -> str:
        value = "%" if field[2] == "%" else values.get(field[2].replace("J", "j"))
        return (
            glob.escape(value.zfill(min(int(field[1] or 0), 10)) if value.isdecimal() else value)
            if value
            else "*"
        )

    found = {}
    for pattern, values["j"] in itertools.product(receipt.logs, sorted(numbers) or [job]):
        files.names_in(Path(pattern).parent)  # another node made it
        for path in map(os.path.realpath, sorted(glob.glob(re.sub(FIELD, fill, glob.escape(pattern))))):
            if os.path.isfile(path):
                found[path] = receipt.offsets.get(path, 0) if receipt.appends else 0
    return found


def text(job: str, most: int | None = None) -> str:
    """The text of all the job's logs, or of the last `most` bytes of each."""
    parts, room = [], MOST_BYTES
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
