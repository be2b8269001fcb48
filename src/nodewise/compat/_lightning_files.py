"""Lightning's checkpoint files: writing them whole, and the pointers that name the latest one."""

import json
import os
from collections.abc import Callable
from typing import Any

import fsspec

from .._base.errors import NodewiseError
from .._base.text import warn
from .._lease import owner
from .._schedulers import current

_LATEST = ".nodewise-latest.json"  # in a folder of checkpoints


def job_pointer(folder: str, fit: int) -> str | None:
    """The file that tells the next attempt of this job or launch where to resume."""
    ours = owner.attempt()
    if ours["job"]:
        return os.path.join(folder, f".nodewise-job-{ours['job']}-fit-{fit}.json")
    if ours["launch"]:
        name = "".join(letter for letter in ours["launch"] if letter.isalnum())
        return os.path.join(folder, f".nodewise-run-{name}-fit-{fit}.json")
    return None


def read_pointer(pointer: str) -> tuple[str | None, int]:
    try:
        with fsspec.open(pointer) as file:
            path, step, *rest = json.load(file)
    except (FileNotFoundError, ValueError):
        return None, 0
    ours = _attempt()
    # A pointer that does not name its writer may be from this job's first attempt.
    theirs = rest[0] if rest else {**ours, "attempt": "0", "launch": None, "start": None}
    is_same_start = ours["start"] and all(theirs.get(key) == ours[key] for key in ("cluster", "start"))
    if is_same_start or owner.was_requeued(theirs, ours) or owner.was_restarted(theirs, ours):
        return path, step
    warn(f"Another job with this id left step {step} in {path}. To resume from it, give it as ckpt_path=.")
    if theirs.get("cluster") == ours["cluster"]:  # Otherwise a requeue would make it look like our own.
        remove(pointer)
    return None, 0


def write_pointer(pointer: str, path: str, step: int) -> None:
    _write_json(pointer, [path, step, _attempt()])


def _attempt() -> dict[str, Any]:
    """Slurm uses a job's id again, and clusters that share a filesystem use the same ids."""
    job = current.own_job()
    return {**owner.attempt(), "start": job.started if job else None}


def note_latest(path: str) -> None:
    folder, name = os.path.split(path)
    _write_json(os.path.join(folder, _LATEST), name)


def forget_latest(folder: str) -> None:
    remove(os.path.join(folder, _LATEST))


def latest_in(folder: str) -> str | None:
    try:
        with fsspec.open(os.path.join(folder, _LATEST)) as file:
            path = os.path.join(folder, json.load(file))
    except (FileNotFoundError, ValueError):
        return None
    return path if exists(path) else None


def _write_json(path: str, value: Any) -> None:
    def write(name: str) -> None:
        with fsspec.open(name, "w") as file:
            json.dump(value, file)

    write_whole(path, write)


def write_whole(path: str, write: Callable[[str], object]) -> None:
    """Lightning writes to the temporary folder, and from another filesystem it then copies over the old file."""
    filesystem, name = fsspec.core.url_to_fs(path)
    if "file" not in filesystem.protocol:  # An object appears whole anyway.
        write(path)
        return
    folder, last = os.path.split(name)
    partial = os.path.join(folder, f".{last}.partial")
    write(partial)
    with open(partial, "rb") as file:
        os.fsync(file.fileno())
    os.replace(partial, name)


def mark_unfinished(path: str, is_unfinished: bool) -> None:
    """For a checkpoint that is a folder, which cannot be replaced in one step."""
    if is_unfinished:
        _write_json(f"{path}.unfinished", None)
    else:
        remove(f"{path}.unfinished")


def check_whole(path: str) -> None:
    if exists(f"{path}.unfinished"):
        raise NodewiseError(
            f"The run ended while it was writing {path}, so that checkpoint may be incomplete. Give an earlier one "
            "as ckpt_path=, in a new job."
        )


def exists(path: str) -> bool:
    filesystem, name = fsspec.core.url_to_fs(path)
    return bool(filesystem.exists(name))


def remove(path: str) -> None:
    filesystem, name = fsspec.core.url_to_fs(path)
    if filesystem.exists(name):
        filesystem.rm(name)
