"""`--log-dir`: a file for each item, with what its command has written to standard error in all its tries."""

import os
import re
from pathlib import Path
from typing import IO

from xxhash import xxh3_64_hexdigest

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.own_folders import file_mode
from ..._base.processes import as_bytes
from .template import Item, values_of

_LONGEST_NAME = 100
_TAIL = 4096
# A URL's password and query may be secret, and a folder's names are often open to others.
_PRIVATE = re.compile(r"(?<=//)[^/]*@|\?.*", re.DOTALL)
_PLAIN = re.compile(r"[a-z0-9][-_.a-z0-9]*")  # Some filesystems do not tell capitals apart.


class ItemLogs:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def path(self, item: Item) -> Path:
        """A plain item is its own name. Any other gets a like one, with a digest that tells it from the rest."""
        values = list(values_of(item))
        if len(values) == 1 and _PLAIN.fullmatch(values[0]) and len(values[0]) <= _LONGEST_NAME:
            return self._folder / f"{values[0]}.log"
        shown = "_".join(_PRIVATE.sub("", value) for value in values)
        name = re.sub(r"[^-_.A-Za-z0-9]+", "_", shown)[-_LONGEST_NAME:].lstrip("-_.")
        digest = xxh3_64_hexdigest(b"\0".join(map(as_bytes, values)))[:12]
        return self._folder / f"{name}+{digest}.log"

    def open(self, item: Item) -> IO[bytes]:
        path = self.path(item)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        try:
            return open(os.open(path, flags, file_mode(self._folder)), "ab", buffering=0)
        except OSError as error:
            raise NodewiseError(
                f"cannot write {path}: {error.strerror}. Give --log-dir a folder that you can write to."
            ) from None

    def tail(self, item: Item) -> str:
        with swallow(OSError), self.path(item).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL))
            return file.read().decode(errors="replace")
        return ""
