"""The programs that a task starts: whether the preloaded library gets into one, and which variables a script names."""

import functools
import os
import struct

from ..._base.debug import swallow
from . import variables

_SCRIPTS = {
    "",
    ".sh",
    ".bash",
    ".env",
    ".py",
    ".r",
    ".pl",
    ".jl",
    ".awk",
    ".js",
    ".rb",
    ".yaml",
    ".conf",
    ".cfg",
}
_LARGEST_SCRIPT = 256 << 10
_MOST_NAMES = 500  # A file that seems to name more holds data.
_ELF_64 = b"\x7fELF\x02"
_INTERPRETER = 3  # This type of segment names the dynamic loader.


@functools.cache
def can_be_watched(path: str) -> bool:
    """Not one that is static, has 32 bits or changes its user, nor one in Go, which opens files without libc."""
    with swallow(OSError, struct.error), open(path, "rb") as file:
        head = file.read(8192)
        if not head.startswith(_ELF_64[:-1]):
            return True  # It is a script.
        if not head.startswith(_ELF_64) or b"Go\0\0" in head or os.stat(path).st_mode & 0o6000:
            return False
        start, size, count = struct.unpack_from("=Q14xHH", head, 32)
        return any(
            struct.unpack_from("=I", head, start + at * size)[0] == _INTERPRETER for at in range(count)
        )
    return False


@functools.lru_cache(1024)
def variables_of(path: str, size: int, time: int) -> set[str]:
    """`time` is there for the cache."""
    if not 0 < size <= _LARGEST_SCRIPT or os.path.splitext(path)[1].lower() not in _SCRIPTS:
        return set()
    with swallow(OSError), open(path, errors="replace") as file:
        text = file.read()
        names = set() if "\0" in text else variables.named_in(text)
        return names if len(names) <= _MOST_NAMES else set()
    return set()
