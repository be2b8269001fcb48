"""Finds out, by looking, which ranks see the same storage at a path."""

import functools
import hashlib
import os
import random
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._base.arguments import user_path
from .._base.debug import swallow
from .._base.errors import BadValue, RankLost
from .._base.files import exists, names_in
from .._collective.protocol.call import Call
from .._collective.session import current

_FIRST_TOKENS = 8  # So many ranks leave a token at first, and this many times more in each further try.


@dataclass(frozen=True)
class Filesystem:
    path: Path


def filesystem(path: str | os.PathLike[str]) -> Filesystem:
    """For `per=`: the ranks that see the same storage at `path`, which may differ by rank and need not exist."""
    return Filesystem(user_path(path, "nw.filesystem", was_literal=True))


def leaders(path: str | os.PathLike[str]) -> list[int]:
    """Collective: for each rank, the lowest rank that sees the same storage at its `path`."""
    session = current()
    if not session.tree:
        return [0]
    return find_leaders(session.call("filesystem"), Path(path).absolute())


def find_leaders(call: Call, path: Path) -> list[int]:
    """A few ranks leave a token, and all look for one. Those who find none try again, with more tokens.

    So a group sees only a handful, and on storage that all share, no rank need list the folder.
    """
    # The first round also makes sure that what ranks did before the call, such as making the folder, is done.
    nonce, chosen, rank = call.round(None, _begin)
    folder, prefix = call.attempt(lambda: _anchor(path, nonce))
    token = folder / f"{prefix}{rank}"
    label = None  # the name of the first token that this rank has seen
    tokens = _FIRST_TOKENS
    found = None
    try:
        while found is None:
            if rank in chosen:
                call.attempt(lambda: _leave_token(token, path))
            call.round()
            if label is None:
                label = _first_there(folder, [f"{prefix}{other}" for other in chosen])
            if label is None and rank in chosen:
                label = token.name
            tokens *= _FIRST_TOKENS
            chosen, found = call.round(label, functools.partial(_tally, tokens))
    except RankLost:
        # The lost rank cannot remove its own.
        _remove([name for name in names_in(folder) if name.startswith(prefix)], folder)
        raise
    finally:
        _remove([token.name], folder)
    call.round()  # no token is left when anyone goes on
    return list(found)


def _first_there(folder: Path, names: list[str]) -> str | None:
    # A miss proves nothing: some mounts list a new name at once, and yet deny for a while that it exists.
    if os.path.lexists(folder / names[0]):
        return names[0]
    listed = set(names_in(folder))
    return next((name for name in names if name in listed), None)


def _begin(payloads: list[Any]) -> list[Any]:
    nonce = secrets.token_hex(8)
    chosen = _sample(list(range(len(payloads))), _FIRST_TOKENS)
    return [(nonce, chosen, rank) for rank in range(len(payloads))]


def _tally(tokens: int, labels: list[str | None]) -> list[Any]:
    """Each rank gets those who are to leave a token next, and every rank's leader once all have seen a token."""
    unlabelled = [rank for rank, label in enumerate(labels) if label is None]
    if unlabelled:
        return [(_sample(unlabelled, tokens), None)] * len(labels)
    lowest: dict[str | None, int] = {}
    for rank, label in enumerate(labels):
        lowest.setdefault(label, rank)
    found = [lowest[label] for label in labels]
    return [([], found)] * len(labels)


def _sample(ranks: list[int], count: int) -> list[int]:
    return sorted(random.Random(0).sample(ranks, min(count, len(ranks))))


def _anchor(path: Path, nonce: str) -> tuple[Path, str]:
    """The nearest folder that exists. The rest of the path goes in the token: two siblings are two places."""
    exists(path)
    real = Path(os.path.realpath(path))
    folder = next(folder for folder in (real, *real.parents) if exists(folder) and os.path.isdir(folder))
    rest = hashlib.sha256(os.fsencode(real.relative_to(folder))).hexdigest()[:16]
    return folder, f".nodewise-{nonce}-{rest}-"


def _remove(names: list[str], folder: Path) -> None:
    for name in names:
        with swallow(OSError):
            (folder / name).unlink()


def _leave_token(token: Path, path: Path) -> None:
    try:
        token.touch(exist_ok=False)
    except OSError as error:
        raise BadValue(
            f"Cannot find out which nodes share {path}, because {token.parent} cannot be written "
            f"({error.strerror}). Give a path on storage that every rank may write to."
        ) from None
