"""Each user's state folder, and the default secret in it.

NODEWISE_HOME may name a folder that people use too. One entry in it, `nodewise-UID`, settles where our files go: into
that entry if it is a folder, and beside it if it is a file. Only one process can make it, so all agree for good.
"""

import os
import re
import secrets
import stat
import tempfile
from pathlib import Path

from .debug import note_swallowed, swallow
from .files import exists, make_folder
from .own_folders import ForeignFolder, make_own_folder, refuse_foreign
from .variables import text

# A folder that holds one of these is a home, whatever else it holds.
_SIGNS_OF_A_HOME = (
    "secret",
    "jobs/*/submission.json",
    "jobs/*/record-*-*-*.json",
    "snapshots/*/sitecustomize.py",
    "calls/*/call.pickle",
)
_NOTICE = b"nodewise keeps its files in this folder. Leave this file here.\n"


def home(*, default: bool = False) -> Path | None:
    """The folder for our files, made if it is missing. None if it cannot be written, or is not safely ours.

    The `default` one is what it would be without NODEWISE_HOME.
    """
    with swallow(OSError, ForeignFolder):
        folder = _settle(_named(default=default))
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
    return None


def default_secret() -> bytes | None:
    """The secret of launches that set none, made on first use. A home that is read-only here will do.

    With no home to hold one, it is kept with the temporary files, which serves the ranks of one machine.
    """
    with swallow(OSError, ForeignFolder):
        secret = _secret_in(_settle(_named()))
        if secret:
            return secret
    with swallow(OSError, ForeignFolder):
        folder = Path(tempfile.gettempdir(), _entry_name())
        make_own_folder(folder)
        return _secret_in(folder)
    return None


def _named(*, default: bool = False) -> Path:
    state = text(os.environ, "XDG_STATE_HOME") or ""
    usual = os.path.join(state if os.path.isabs(state) else "~/.local/state", "nodewise")
    chosen = None if default else text(os.environ, "NODEWISE_HOME")
    name = os.path.expanduser(chosen or usual)
    if name.startswith("~"):  # as in a container whose user has no account
        raise FileNotFoundError(name)
    return Path(name).absolute()


def _entry_name() -> str:
    return f"nodewise-{os.geteuid()}"


def _settle(named: Path) -> Path:
    """Where our files go, given the folder that the user named."""
    if not named.is_dir():
        make_own_folder(named.parent)
        refuse_foreign(named)
        make_folder(named, 0o700)
    if re.fullmatch(r"nodewise-[0-9]+", named.name) and _is_ours(named.stat()):
        return named  # a submitted job is given the folder that its submitter settled on
    entry = named / _entry_name()
    if not os.path.lexists(entry):
        if not _suits_as_it_is(named):
            refuse_foreign(named)
            with swallow(FileExistsError):
                make_folder(entry, 0o700)
        else:
            with swallow(OSError), open(entry, "xb") as file:
                file.write(_NOTICE)
            if not exists(entry):  # it is read-only here, or full
                return named
    facts = entry.lstat()
    if stat.S_ISDIR(facts.st_mode) and _is_ours(facts):
        return entry
    if stat.S_ISREG(facts.st_mode) and facts.st_uid == os.geteuid() and _is_ours(named.stat()):
        return named
    raise PermissionError(entry)


def _suits_as_it_is(folder: Path) -> bool:
    """Whether a folder is a home already, or is ours alone and holds no file yet."""
    facts = folder.stat()
    if not _is_ours(facts) or facts.st_mode & stat.S_ISVTX:
        return False
    for pattern in _SIGNS_OF_A_HOME:
        if any(path.lstat().st_uid == os.geteuid() for path in folder.glob(pattern)):
            return True
    return not facts.st_mode & stat.S_IWGRP and not any(files for _, _, files in os.walk(folder))


def _is_ours(facts: os.stat_result) -> bool:
    return facts.st_uid == os.geteuid() and not facts.st_mode & stat.S_IWOTH


def _secret_in(folder: Path) -> bytes | None:
    # A file that is damaged, or that others could read, is passed over. Ranks that each replaced it
    # would end up with different secrets.
    for name in "secret", *(f"secret.{number}" for number in range(1, 10)):
        path = folder / name
        if not exists(path):
            _create(path)
        with swallow(PermissionError, IsADirectoryError), open(path, "rb") as file:
            secret = file.read(1024).strip()
            if _is_private(os.fstat(file.fileno())) and re.fullmatch(rb"\S{32,}", secret):
                return secret
    return None


def _is_private(facts: os.stat_result) -> bool:
    return facts.st_uid == os.geteuid() and not facts.st_mode & 0o077


def _create(path: Path) -> None:
    """All the ranks of a first job do this at once. One wins, and none sees half a file."""
    draft = path.with_name(f".secret-{secrets.token_hex(8)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(secrets.token_hex(32), file=file, flush=True)
            os.fsync(file.fileno())
        try:
            os.link(draft, path)
        except OSError as error:  # Another was quicker, or this filesystem has no hard links.
            note_swallowed(error)
            if not exists(path):
                draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
