"""The words of a command that may name files.

They guard its inputs against `--output`, and stand in for what it reads where it cannot be watched.
"""

import os
import re
import shlex
from collections.abc import Iterator

from .template import Slot, Template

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
