"""What the caller knows of a command: the digests of its text and its options."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base.debug import swallow
from ..failures import Failure
from ..fingerprint import source
from ..journal.format_2 import stamps
from ..journal.keys import encode, function_name
from ..journal.staleness import Fingerprint
from ..journal.tracking import Tracker
from .command import run_command, without_echoes
from .item_logs import ItemLogs
from .template import Template, filled

_LARGEST_READ = 16 << 20  # Format 2 knows a larger file by its size and time.


class CommandTracker(Tracker):
    spelling = "--on-change {}"

    def __init__(
        self, text: str, outputs: Sequence[Template], settings: dict[str, Any], logs: ItemLogs | None = None
    ) -> None:
        self._outputs = outputs
        self._logs = logs
        parts = {
            name: [xxh3_64_hexdigest(encode(value))]
            for name, value in {"the command": text, **settings}.items()
        }
        super().__init__(partial(run_command, text), None, Fingerprint(parts, {}))

    def describe(self) -> dict[str, str]:
        """A command may hold a token, so only a digest of it is stored."""
        digest = self.fingerprint.parts["the command"][0]
        return {"name": function_name(self.fn), "title": f"the command #{digest[:8]}"}

    def output_of(self, failure: Failure) -> str:
        printed = getattr(failure.error, "last_output", b"") + getattr(failure.error, "errors", b"")
        logged = self._logs.tail(failure.item) if self._logs and not printed else failure.output
        return str(printed.decode(errors="replace")) or without_echoes(logged)

    def named_files(self) -> list[str]:
        return []  # The command itself names them, in its worker.

    def must_make(self, item: Any) -> str | None:
        paths = [filled(output, item) for output in self._outputs or ()]
        return min(paths, key=os.path.lexists, default=None)

    def released_files(self, names: Iterable[str]) -> dict[str, str]:
        present = stamps(names).items()
        return {name: digest for path, stamp in present if stamp for name, digest in _digests(path, stamp)}


def _digests(path: str, stamp: list[int]) -> Iterator[tuple[str, str]]:
    """As format 2 has them. A Python script counts with the user's modules that it imports."""
    if stamp[0] > _LARGEST_READ:
        yield path, f"{stamp[0]} bytes at {stamp[1]}"
    elif path.endswith(".py") and (script := source.read(path)):
        yield path, script.whole(as_script=True)
        seen: set[str] = set()
        roots = os.path.dirname(os.path.abspath(path)), os.getcwd()
        for statement in script.imports():
            for name, module in source.imported_files(*statement, os.path.abspath(path), seen, roots):
                yield f"the module {name}", module.whole()
    else:
        with swallow(OSError):
            yield path, xxh3_64_hexdigest(Path(path).read_bytes())
