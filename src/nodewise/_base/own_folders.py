"""Keeps users apart in places where everyone can write, such as /tmp and /dev/shm.

Whoever owns a folder or a link on the way to our files can replace those files. So from such a place downward, each
step of a path must be ours or root's. That holds until the path enters a folder that is closed to others, or a
team's folder, whose members have chosen to trust each other.
"""

import errno
import os
import pwd
import stat
from collections.abc import Iterator
from pathlib import Path

from .debug import note_swallowed, swallow
from .errors import BadValue
from .files import exists, make_folder
from .text import printable

_MOST_LINKS = 40  # as in Linux


class ForeignFolder(BadValue):
    """In a place where everyone can write, a path leads through what another user has made."""


def make_own_folder(folder: Path, *, synced: bool = True) -> None:
    """Make a folder and its parents if they are missing, as `make_folder` does. No existing mode is changed.

    Where everyone can write, what is made is private, and what is another user's raises ForeignFolder.
    """
    folder = folder.absolute()
    if not exists(folder.parent):
        make_own_folder(folder.parent, synced=synced)
    make_folder(folder, 0o700 if _check(folder) else 0o777, synced=synced)
    _check(folder)  # another user may have been quicker


def refuse_foreign(path: Path) -> None:
    """The check of `make_own_folder` alone, for a reader. The path may be a file, and need not exist."""
    _check(path.absolute())


def lies_open(folder: Path) -> bool:
    """Whether strangers can reach it from a place where everyone can write. It refuses as `refuse_foreign` does."""
    return _check(folder.absolute())


def file_mode(folder: Path) -> int:
    """The mode to create a file with."""
    return 0o600 if lies_open(folder) else 0o666


def _check(path: Path) -> bool:
    """Returns whether strangers can reach the last folder on the way from a place where everyone can write."""
    # This is the folder where everyone can write, for as long as the path lies open below it.
    place: Path | None = None
    trusted = {0, os.geteuid()}
    steps = list(_steps(path))
    # The owner of a team's folder is one of the team, so the folders above it may be theirs too.
    teammates = {facts.st_uid for _, facts in steps if _is_of_our_team(facts)}
    for step, facts in steps:
        is_folder = stat.S_ISDIR(facts.st_mode)
        is_teammates = is_folder and facts.st_uid in teammates
        if place and facts.st_uid not in trusted and not is_teammates:
            raise _refusal(path, step, facts, place)
        if not is_folder:
            continue
        if step == step.parent:
            place = None
        if facts.st_mode & stat.S_IWOTH:
            place = step
            if not facts.st_mode & stat.S_ISVTX:
                # Mounts without permissions, such as those of Windows shares, show one owner and mode 777 for all.
                trusted.add(facts.st_uid)
        elif _is_of_our_team(facts) or not facts.st_mode & 0o011:
            place = None
    return place is not None


def _steps(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Each folder, link and file that the kernel passes on the way to a path, as far as they exist."""
    here = Path("/")
    rest = list(path.parts)
    links = 0
    while rest:
        step = Path(os.path.normpath(here / rest.pop(0)))
        try:
            facts = step.lstat()
        except FileNotFoundError:
            return
        except OSError as error:
            note_swallowed(error)
            return
        yield step, facts
        if not stat.S_ISLNK(facts.st_mode):
            here = step
            continue
        links += 1
        if links > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        # The target is walked from the root, so that it is judged by where it lies and not by where the link does.
        rest = [*(here / os.readlink(step)).parts, *rest]


def _is_of_our_team(facts: os.stat_result) -> bool:
    """Whether somebody has opened this folder to a group of ours on purpose, which a umask alone does not show."""
    mode = facts.st_mode
    if not stat.S_ISDIR(mode) or not mode & stat.S_IWGRP or mode & stat.S_IWOTH:
        return False
    is_chosen = bool(mode & stat.S_ISGID) or facts.st_gid != os.getegid()
    is_member = facts.st_uid == os.geteuid() or facts.st_gid in (os.getegid(), *os.getgroups())
    return is_chosen and is_member


def _refusal(path: Path, step: Path, facts: os.stat_result, place: Path) -> ForeignFolder:
    owner = f"uid {facts.st_uid}"
    with swallow(KeyError):
        owner = pwd.getpwuid(facts.st_uid).pw_name
    subject = str(path) if step == path else f"{path} leads through {step}, which"
    return ForeignFolder(
        printable(
            f"{subject} belongs to another user ({owner}), and everyone can write in {place}. Use a name of your "
            "own there. To share a folder on purpose, have its owner give it to a group of yours, with mode 2770."
        )
    )
