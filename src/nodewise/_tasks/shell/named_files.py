"""What a command's results depend on: its text, the files that it names, and its output."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base import files
from ..._base.debug import swallow
from ..._base.text import printable, warn
from ..failures import Failure
from ..fingerprint import source
from ..journal.keys import encode, function_name
from ..journal.staleness import Fingerprint
from ..journal.tracking import Stamps, Tracker, stamps
from .command import run_command, without_echoes
from .template import OUT, Slot, Template, filled, values_of

_OF_THE_SYSTEM = (
    "/proc/",
    "/sys/",
    "/dev/std",
    "/dev/fd/",
    "/bin/",
    "/usr/bin/",
    "/usr/sbin/",
    "/usr/lib",
    "/usr/share/",
)
_LARGEST_READ = 16 << 20  # a larger file is known by its size and time
_SYSTEM = "/usr/", "/bin/", "/sbin/", "/opt/", os.path.join(sys.prefix, "")
_SCRIPTS = ".py", ".sh", ".bash", ".r", ".pl", ".jl", ".awk", ".js", ".rb"
_SEPARATORS = r"""[\s=,;:|&<>()`'"@]+"""


class CommandTracker(Tracker):
    spelling = "--on-change {}"
    remakes_outputs = True

    def __init__(
        self, text: str, template: Template, output: Template | None, settings: dict[str, Any]
    ) -> None:
        words = list(words_of(template))
        self._output = output
        self._per_item = [word for word in words if any(isinstance(part, Slot) for part in word)]
        named = [filled(word, "") for word in words if word not in self._per_item]
        self._stamps = stamps([*named, *filter(None, map(_own_program, named))])
        parts = {
            name: [xxh3_64_hexdigest(encode(value))]
            for name, value in {"the command": text, **settings}.items()
        }
        digests = {
            name: digest for path, stamp in self._stamps.items() for name, digest in _digests(path, stamp)
        }
        super().__init__(partial(run_command, text), None, Fingerprint(parts, digests))

    def describe(self) -> dict[str, str]:
        """A command may hold a token, so only a digest of it is stored."""
        digest = self.fingerprint.parts["the command"][0]
        return {"name": function_name(self.fn), "title": f"the command #{digest[:8]}"}

    def inputs(self, item: Any) -> Stamps:
        return stamps(dict.fromkeys([*values_of(item), *(filled(word, item) for word in self._per_item)]))

    def outputs(self, item: Any, result: Any, from_afar: bool) -> Stamps:
        paths = [filled(self._output, item)] if self._output else []
        if isinstance(result, Path):  # it holds what the command printed
            paths.append(str(result))
        # They were made, even if this node cannot see them yet.
        return {path: [] for path in paths} | stamps(paths, folders=True)

    def output_of(self, failure: Failure) -> str:
        printed = getattr(failure.error, "last_output", b"") + getattr(failure.error, "errors", b"")
        return str(printed.decode(errors="replace")) or without_echoes(failure.output)

    def rewritten(self, last: bool = False) -> list[str]:
        for path in self._stamps if last else ():
            files.exists(Path(path).absolute())  # This renews what this node has cached.
        now = stamps(self._stamps)
        changed = [path for path, stamp in self._stamps.items() if now.get(path) != stamp]
        for path in changed:
            del self._stamps[path]
            if path.lower().endswith(_SCRIPTS) or os.access(path, os.X_OK):
                warn(
                    f"{printable(path)} changed during this run. It is taken for an output, so this run's results "
                    "are reused whatever becomes of it. If it is code, start again in another --resume folder."
                )
        return changed


def words_of(template: Template) -> Iterator[Template]:
    """Each part of the command that could be the name of a file, but those that it only writes to."""
    slots = [part for part in template if isinstance(part, Slot)]
    marked = "".join(part if isinstance(part, str) else f"\0{slots.index(part)}\0" for part in template)
    lexer = shlex.shlex(marked, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # bash knows more ways to quote
        tokens = marked.split()
    folders = [""]
    for before, token in zip(["", *tokens], tokens, strict=False):
        if before.endswith(">>") or (before.endswith((">", ">|")) and "\0" not in token):
            continue
        if before == "-m":
            token = f"{token} {token.replace('.', '/')}.py {token.replace('.', '/')}/__main__.py"
        for folder in folders:
            for word in dict.fromkeys(filter(None, [token, *re.split(_SEPARATORS, token)])):
                pieces = os.path.join(folder, os.path.expanduser(os.path.expandvars(word))).split("\0")
                parts: Template = [slots[int(piece)] if at % 2 else piece for at, piece in enumerate(pieces)]
                if not any(isinstance(part, Slot) and part.source == OUT for part in parts):
                    yield parts
        if before == "cd":
            folders.append(os.path.join(folders[-1], token))


def _own_program(word: str) -> str | None:
    """A script of the user's that the shell finds on its PATH."""
    with swallow(OSError, ValueError):
        if "/" not in word and (path := shutil.which(word)) and not path.startswith(_SYSTEM):
            with open(path, "rb") as file:
                return path if file.read(2) == b"#!" else None
    return None


def _digests(path: str, stamp: list[int]) -> Iterator[tuple[str, str]]:
    """A Python script counts as a function's code does, with the user's modules that it imports."""
    if os.path.abspath(path).startswith(_OF_THE_SYSTEM):
        return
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
