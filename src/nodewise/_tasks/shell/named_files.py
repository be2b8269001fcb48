"""The words of a command that may name files.

They guard its inputs against `--output`, and stand in for what it reads where it cannot be watched.
"""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from ..._base.debug import swallow
from .template import Slot, Template

_SCRIPT_ENDINGS = ".py", ".sh", ".R", ".pl", ".jl", ".awk"
_SEPARATORS = r"""[\s=,;:|&<>()`'"@]+"""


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
                if not any(isinstance(part, Slot) and not part.is_of_item for part in parts):
                    yield parts
        if before == "cd":
            folders.append(os.path.join(folders[-1], token))


def scripts_in(template: Template) -> list[Path]:
    """The user's scripts that the command names, and the modules that those import."""
    from ..._launch.own_code import files_run_by  # Workers import this module, and have no use for that one.

    names = {word[0] for word in words_of(template) if len(word) == 1 and isinstance(word[0], str)}
    scripts = filter(_is_own_script, map(Path, sorted(names)))
    return [file for script in scripts for file in files_run_by([str(script)])]


def _is_own_script(path: Path) -> bool:
    """An installed program may well differ from host to host, and so may a file of settings or data."""
    with swallow(OSError, ValueError):
        is_installed = (path.parent.parent / "pyvenv.cfg").exists()
        if path.absolute().is_relative_to(Path.cwd()) and path.is_file() and not is_installed:
            with path.open("rb") as file:
                return path.suffix in _SCRIPT_ENDINGS or file.read(2) == b"#!"
    return False
