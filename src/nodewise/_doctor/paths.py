"""What one rank finds at a path."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from .._base.arguments import user_path
from .._base.files import exists, filesystem_type, nearest_folder
from .probe import attempt


@dataclass
class PathFacts:
    path: str
    exists: bool = False
    free: int | None = None  # bytes; None if the storage did not answer
    kind: str = ""  # of filesystem, such as nfs4
    problem: str | None = None  # why a file cannot be written there


def path_facts(path: str, patience: float) -> PathFacts:
    look = attempt(lambda: _look(user_path(path, "PATH", was_literal=True)), patience)
    return PathFacts(path, problem=look) if isinstance(look, str) else look


def _look(path: Path) -> PathFacts:
    look = PathFacts(str(path), exists(path))
    folder = nearest_folder(path)
    look.free = psutil.disk_usage(str(folder)).free
    look.kind = filesystem_type(folder)
    try:
        # A quota, or a lack of inodes, shows only when something is written.
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".nodewise-") as file:
            file.write(b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        look.problem = error.strerror or str(error)
    return look
