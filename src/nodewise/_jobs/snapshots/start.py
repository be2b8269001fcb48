"""Runs as a job starts, and stops it if a file has been edited that no copy can stand in for.

What it needs is in the batch script, because the node may not see the snapshot. A script may wait in the queue through
an upgrade, so `Submitted` may gain fields with defaults, and nothing else about it may change.
"""

import base64
import hashlib
import json
import math
import os
import sys
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from ..._base import files
from ..._base.debug import swallow
from ..._base.sockets import host_name
from ..._base.text import listed, printable
from ..._schedulers import current
from .. import contents, record
from . import hook

STOP = 3  # the exit status that stops the job


class SubmittedFile(NamedTuple):
    path: str
    digest: str
    kind: str
    has_stand_in: bool
    mark: str  # `hook.mark_of` it, at the submission


class Submitted(NamedTuple):
    files: list[SubmittedFile]
    place: str  # the snapshot's folder, or empty if there is none
    obstacle: str  # why the job's Pythons may not use it
    time: float  # on the clock of the home's filesystem
    submitter: str  # the job that submitted this one
    links: dict[str, str]  # where the links lead that must not change

    def packed(self) -> str:
        return base64.encodebytes(zlib.compress(json.dumps(self).encode())).decode()

    @classmethod
    def unpacked(cls, text: bytes) -> "Submitted":
        rows, *rest = json.loads(zlib.decompress(base64.decodebytes(text)))
        return cls([SubmittedFile(*row) for row in rows], *rest)


class _Start(NamedTuple):
    """This start of the job, among its requeues and the other elements of its array."""

    is_first: bool
    is_requeue: bool
    last_ended: float  # infinite if that is not known
    found_at_first: list[str]  # the value for `hook.FOUND_AT_START`


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def main() -> None:
    """The batch script calls this through `nodewise._entry`. It prints the value for `hook.FOUND_AT_START`."""
    submitted = Submitted.unpacked(sys.stdin.buffer.read())
    obstacle = submitted.obstacle
    if not obstacle and not os.path.exists(os.path.join(submitted.place, hook.INDEX)):
        obstacle = f"{host_name()} cannot see the snapshot. Set NODEWISE_HOME to a shared folder"
    changed = _changed(submitted, is_blind=bool(obstacle))
    edited_data = [file for file in changed if file.kind == hook.DATA and file.has_stand_in and not obstacle]
    start = _note_start(submitted, [hook.key_of(os.path.realpath(file.path)) for file in edited_data])

    exposed = [
        file for file in changed if hook.key_of(os.path.realpath(file.path)) not in start.found_at_first
    ]
    if obstacle:
        exposed = changed
    fatal = [file.path for file in exposed if _is_an_edit(file, start)]
    fatal += [link for link, target in submitted.links.items() if os.path.realpath(link) != target]
    if fatal:
        why = obstacle or "only a Python that reads a file as text can be given its copy"
        _say(
            f"{listed(fatal)} has changed since this job was submitted, so the job stops. It cannot run as submitted, "
            f"because {why}. Submit it again, or with --no-snapshot (snapshot=False) to use files as they are."
        )
        sys.exit(STOP)
    if exposed:
        names = listed([file.path for file in exposed])
        _say(f"{names} has changed since this job was submitted, perhaps by the job. Using it as it is now.")
    print(*start.found_at_first)


def _say(message: str) -> None:
    print(f"nodewise: {printable(message)}", file=sys.stderr)


def _changed(submitted: Submitted, is_blind: bool) -> list[SubmittedFile]:
    """Those that differ, and that no job is known to have written. `hook` sees to code and settings, if it can."""
    marks = os.path.join(os.path.dirname(submitted.place), hook.WRITTEN)
    if not any(os.path.exists(file.path) for file in submitted.files) and not _sees_a_folder(submitted):
        return []  # This node shares no disk with the submitter, so it has no other version to run.
    changed = []
    for file in submitted.files:
        if file.has_stand_in and file.kind != hook.DATA and not is_blind:
            continue
        content = hook.bytes_in(file.path)
        is_same = file.kind == hook.DATA if content is None else digest(content) == file.digest
        if is_same:  # Data that is gone was an old output, or else the job will say that it is missing.
            continue
        mark = hook.mark_of(marks, os.path.realpath(file.path)) if submitted.place else ""
        if not hook.is_by_a_job(mark, file.mark, submitted.submitter):
            changed.append(file)
    return changed


def _sees_a_folder(submitted: Submitted) -> bool:
    """Whether a module has become a package, which is the one way to run new code when all the old is gone."""
    return any(os.path.isdir(file.path.removesuffix(".py")) for file in submitted.files)


def _is_an_edit(file: SubmittedFile, start: _Start) -> bool:
    """Whether the change is known not to be the work of this job, or of another element of its array."""
    if start.is_first or (file.kind == hook.CODE and file.has_stand_in):
        return True
    if start.is_requeue:
        return start.last_ended < contents.changed_at(Path(os.path.realpath(file.path))) < math.inf
    return file.kind != hook.DATA


def _note_start(submitted: Submitted, edited_data: list[str]) -> _Start:
    """What the first start has found holds for all later ones."""
    job = current.own_job()
    found = [str(submitted.time), str(time.time()), *edited_data]
    if not job:
        return _Start(True, False, math.inf, found)
    array, _, index = job.id.partition("_")
    own_folder, shared_folder = record.folder(job.number), record.folder(array if index else job.number)
    last_ended = contents.changed_at(own_folder / contents.EXIT) if own_folder else math.inf
    is_first = not job.restarts and not index
    with swallow(OSError):
        if shared_folder:
            note = shared_folder / contents.STARTED
            earlier = (hook.bytes_in(str(note)) or b"").decode(errors="replace").split()
            if earlier[:1] == found[:1] and not is_first:
                return _Start(False, bool(job.restarts), last_ended, earlier)
            if not job.restarts:
                is_first = True
                contents.make(shared_folder)
                files.replace(note, " ".join(found).encode())
    return _Start(is_first, bool(job.restarts), last_ended, found if is_first else found[:2])
