"""One thing that a task has used, with the state in which it found it. docs/developers/journal-format.md fixes both."""

import functools
import os
import stat
import struct
import sys
from collections.abc import Iterable
from typing import BinaryIO

from xxhash import xxh3_64, xxh3_64_digest

from ..._base.debug import swallow
from .places import is_bystander

FILE = "f"
SCRIPT = "s"  # It is Python code, in which comments and layout do not count.
FOLDER = "d"
OUTPUT = "o"
BYPRODUCT = "b"  # It was written, and counts only as no change to its folder.
PROGRAM = "x"  # It is known by the name under which PATH finds it.
VARIABLE = "v"
PACKAGE = "p"
ITEM_CODE = "c"
UNWATCHED = "?"  # Its name says what could not be watched.
# These two only travel from a worker. The caller records them as one of the above, or not at all.
IMPORTED = "i"  # A module that the worker itself has imported.
GUESSED = "g"  # A file that a program which was not watched may have read.
AS_RECORDED = {GUESSED: FILE, IMPORTED: SCRIPT}

ARGV = "sys.argv"  # It counts as a variable.
Use = tuple[str, str, bytes]  # Its kind, its name and its state.

# A file's state is the digest of its stamp, and then that of its contents unless it is large. Or it is one of these.
ABSENT = b""
PRESENT = b"+"
UNSTEADY = b"!"  # It changed after the task had opened it, so no later state equals this one.
# If only a file's size was taken, or its time too, its state is one of these marks and a short digest.
SIZED = b"#"
TIMED = b"@"

LARGEST_DIGESTED = 64 << 20
_DIGEST = 8
_STAMP = struct.Struct("<qqq")


def stat_of(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def stamp_of(about: os.stat_result) -> bytes:
    """The time of change sees through `cp -p`. It also follows a mere chmod, so it counts only where we can read on."""
    changed = about.st_ctime_ns if about.st_size <= LARGEST_DIGESTED else 0
    return xxh3_64_digest(_STAMP.pack(about.st_size, about.st_mtime_ns, changed))


def measured(mark: bytes, size: int, time: int) -> bytes:
    return mark + xxh3_64_digest(_STAMP.pack(size, time if mark == TIMED else 0, 0))[: _DIGEST - 2]


def measure_in(state: bytes) -> bytes:
    """`SIZED` or `TIMED`, or nothing for a state of another sort."""
    return state[:1] if len(state) == _DIGEST - 1 else b""


def says_more(state: bytes, known: bytes) -> bool:
    """Of two states of one file: its contents say more than its size or time, and those more than that it exists."""
    if known == PRESENT:
        return state != PRESENT
    return bool(measure_in(known)) and state != PRESENT and not measure_in(state)


def state_of(path: str, about: os.stat_result | None, is_script: bool = False) -> bytes:
    copy = _in_snapshot(path)
    if copy is not None:  # The file's stamp does not describe what the job reads.
        return bytes(_DIGEST) + (_digest_of_syntax(copy) if is_script else xxh3_64_digest(copy))
    if about is None:
        return ABSENT
    if not stat.S_ISREG(about.st_mode):
        return PRESENT
    stamp = stamp_of(about)
    return stamp if about.st_size > LARGEST_DIGESTED else stamp + _digest(path, stamp, is_script)


def is_unchanged(path: str, state: bytes, is_script: bool = False) -> bool:
    """The contents are read only if the stamp differs."""
    about = stat_of(path)
    if about and measure_in(state):
        return state == measured(measure_in(state), about.st_size, about.st_mtime_ns)
    if _in_snapshot(path) is not None:
        return state == PRESENT or contents(state_of(path, about, is_script)) == contents(state)
    if about is None:
        return state == ABSENT
    if len(state) < _DIGEST:
        return state == PRESENT
    if stamp_of(about) == state[:_DIGEST]:
        return True
    return len(state) > _DIGEST and contents(state_of(path, about, is_script)) == contents(state)


def is_the_same_file(path: str, state: bytes) -> bool:
    """Whether it has that state's stamp. No copy has, since that includes the time of change."""
    about = stat_of(path)
    return about is not None and len(state) > _DIGEST and stamp_of(about) == state[:_DIGEST]


def _in_snapshot(path: str) -> bytes | None:
    """What this job's Pythons read in place of a file that was edited after it was submitted."""
    snapshot = sys.modules.get("nodewise_snapshot")
    return snapshot.submitted(path) if snapshot else None


def contents(state: bytes) -> bytes:
    """The part of a file's state that is equal for equal files."""
    return state[-_DIGEST:]


@functools.lru_cache(4096)
def _digest(path: str, stamp: bytes, is_script: bool) -> bytes:
    """A file has no digest if it cannot be read. Nor if it has lost that stamp, since other bytes were used."""
    with swallow(OSError), open(path, "rb", buffering=0) as file:
        digest = _digest_of_syntax(file.read()) if is_script else _digest_of_bytes(file)
        if stamp_of(os.fstat(file.fileno())) == stamp:
            return digest
    return b""


def _digest_of_bytes(file: BinaryIO) -> bytes:
    digest = xxh3_64()
    while chunk := file.read(1 << 18):
        digest.update(chunk)
    return digest.digest()


def _digest_of_syntax(text: bytes) -> bytes:
    import ast
    import warnings

    with swallow(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        for node in ast.walk(tree) if b"__doc__" not in text else ():
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None  # It is a docstring.
        text = ast.dump(tree).encode()
    return xxh3_64_digest(text)


def name_digest(name: str) -> bytes:
    return xxh3_64_digest(os.fsencode(name))


def listing(names: Iterable[str]) -> bytes:
    """A folder's state has a digest of each name, so that a map's own outputs can be left out of it later."""
    return PRESENT + b"".join(sorted(name_digest(name) for name in names if not is_bystander(name)))


def listed_names(state: bytes) -> set[bytes]:
    return {state[at : at + _DIGEST] for at in range(len(PRESENT), len(state), _DIGEST)}
