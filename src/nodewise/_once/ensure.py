"""Builds a file or folder if it is missing, once among all the processes that want it."""

import hashlib
import os
import secrets
import shutil
import socket
import stat
import threading
from collections.abc import Callable
from pathlib import Path

from .._base.arguments import user_path
from .._base.debug import debug, note_swallowed, swallow
from .._base.errors import BadValue, NodewiseError
from .._base.files import await_visible, exists, make_folder, sync, sync_tree
from .._base.own_folders import ForeignFolder, lies_open, refuse_foreign
from .._base.remote_errors import RemoteError
from .._base.sockets import Endpoint
from .._base.waiting import polling
from .._collective.alone import alone
from .._collective.identity import locate
from .._watch import progress
from .claims import BuildClaim, BuildOutcome, last_claim, wait_for

_building: set[tuple[int, int, Path]] = set()  # process, thread, target


def ensure(path: str | os.PathLike[str], build: Callable[[Path], object], *, overwrite: bool = False) -> Path:
    """Return `path`, having built it if it was missing. Not collective: any process may call it, anywhere.

    One caller runs `build(tmp)`, which makes a file or folder at `tmp`, and that is renamed into place while
    the others wait. If the build raises, they raise too; if the builder dies, one of them takes over.
    With `overwrite=True` every call builds, and replaces what is there. Where everyone can write, as in /tmp,
    a path that another user has made is refused.
    """
    target = wanted = user_path(path, "nw.ensure", was_literal=True)
    if not callable(build):
        raise BadValue(
            f"build={build!r} is not a function. Give one that makes a file or folder at its argument."
        )
    is_there = exists(target)
    _refuse_foreign(target)
    if overwrite or not is_there:
        target = Path(os.path.realpath(target))
        me = os.getpid(), threading.get_ident(), target
        if me in _building:
            raise NodewiseError(
                f"The build of {target} asks for {target} itself. It must write to its argument."
            )
        _building.add(me)
        try:
            with progress.working_alone:
                _Ensuring(target, build, overwrite).run()
        finally:
            _building.discard(me)
        _refuse_foreign(wanted)  # Another user's process may have been the builder.
    return wanted if os.fsdecode(path).startswith("~") else Path(path)


def _refuse_foreign(path: Path) -> None:
    try:
        refuse_foreign(path)
    except ForeignFolder as error:
        raise ForeignFolder(f"{error} If you trust what is there, use the path without nw.ensure.") from None


class _Ensuring:
    """One call of `ensure`, which takes turns at waiting and at building until the target is there."""

    def __init__(self, target: Path, build: Callable[[Path], object], overwrite: bool) -> None:
        self._target = target
        self._build = build
        self._overwrite = overwrite
        # Claims and unfinished work live in one hidden folder beside the target.
        digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
        self._hidden = target.with_name(f".nodewise-{digest}")
        self._dead: set[str] = set()  # the tokens of claims
        self._has_lost_own_work = False

    def run(self) -> None:
        while not self._is_done():
            # We never make one, and would write and remove files wherever it leads.
            if self._hidden.is_symlink():
                raise BadValue(
                    f"nw.ensure cannot build {self._target}, because {self._hidden} is a link. "
                    "Have its owner remove it."
                )
            place, entry = last_claim(self._hidden, self._dead)
            if entry:
                self._wait(place, entry)
                continue
            claim = _claim(place, self._target)
            if claim and self._build_under(claim):
                return

    def _is_done(self) -> bool:
        return not self._overwrite and exists(self._target)

    def _wait(self, place: Path, entry: Endpoint) -> None:
        def has_moved_on() -> bool:
            if self._is_done():
                return True
            _, latest = last_claim(self._hidden, self._dead)
            return latest != entry

        with progress.paused:  # The builder may belong to another job.
            outcome = wait_for(place, entry, self._target, has_moved_on)
        if isinstance(outcome, RemoteError) and not self._overwrite:
            raise outcome.rebuild()
        if outcome is BuildOutcome.BUILT:
            await_visible(self._target)
        if outcome is BuildOutcome.DEAD or outcome is BuildOutcome.SILENT:
            debug(f"taking over a build from a process that is {outcome.name.lower()}")
            self._dead.add(entry.token)
        # A firewall can make two live builders look dead to each other. If each removed the other's work, neither
        # would finish. So one that has lost its own work removes nobody's.
        if outcome is BuildOutcome.DEAD and not self._has_lost_own_work:
            _abandon(self._hidden / f"work-{entry.token}", self._target)

    def _build_under(self, claim: BuildClaim) -> bool:
        """Returns whether this process has built the target. The claim is given up in any case."""
        outcome: BuildOutcome | RemoteError = BuildOutcome.LOOK_AGAIN
        try:
            place, _ = last_claim(self._hidden, self._dead)
            if place == claim.place and not self._is_done():
                work = self._hidden / f"work-{claim.token}"
                if _build(self._target, work, self._build, self._overwrite):
                    outcome = BuildOutcome.BUILT
                else:
                    self._has_lost_own_work = True
        except Exception as error:
            outcome = RemoteError.of(error, _rank(), socket.gethostname())
            raise
        finally:
            try:
                _tidy(self._hidden, claim, self._target, everything=outcome is not BuildOutcome.LOOK_AGAIN)
            finally:
                claim.release(outcome)
        return outcome is BuildOutcome.BUILT


def _claim(place: Path, target: Path) -> BuildClaim | None:
    folder = target.parent
    try:
        if not exists(folder):
            make_folder(folder)
        with swallow(FileExistsError):
            _make_like_parent(place.parent)
        folder = place.parent
        for _ in polling(2):  # another user may be between making it and opening it to us
            if os.access(folder, os.W_OK) or not folder.exists():
                break
        with swallow(FileExistsError, FileNotFoundError):  # another came first, or tidied up
            return BuildClaim(place)
    except OSError as error:
        step = "Have its owner remove it"
        if folder == target.parent:
            step = "Give a path in a folder that you may write to"
        raise BadValue(
            f"nw.ensure cannot build {target}, because {folder} cannot be written ({error.strerror}). {step}."
        ) from None
    return None


def _make_like_parent(folder: Path) -> None:
    """Whatever our umask, all who may write beside the target can then take over from us and tidy up."""
    folder.mkdir()
    with swallow(OSError):
        folder.chmod(stat.S_IMODE(folder.parent.stat().st_mode) | stat.S_IRWXU)


def _build(target: Path, work: Path, build: Callable[[Path], object], overwrite: bool) -> bool:
    """False if a process that took this one for dead has removed the work, which may then be partial."""
    tmp = work / "new" / target.name
    marker = work / "marker"
    try:
        for folder in work, tmp.parent:
            # In a folder such as /tmp, other users may add files but must not touch ours.
            if work.parent.stat().st_mode & stat.S_ISVTX:
                folder.mkdir()
            else:
                _make_like_parent(folder)
        marker.touch()
    except FileNotFoundError as error:
        note_swallowed(error)
        return False
    try:
        with alone():
            build(tmp)
        if not os.path.lexists(tmp):
            raise NodewiseError(
                f"The build of {target} made nothing at {tmp}. It must write to its argument."
            )
        if os.geteuid() == 0 and tmp.lstat().st_uid != 0 and lies_open(target.parent):
            os.lchown(tmp, 0, -1)  # What root unpacks keeps the archive's owner, who would seem a stranger.
        sync_tree(tmp)  # or a power cut could leave the name in place and the contents empty
        if not marker.exists():
            return False
        if overwrite or not exists(target):
            _replace(tmp, target, work / "old")
    except Exception as error:
        if marker.exists():
            raise
        note_swallowed(error)
        return False
    return True


def _replace(new: Path, target: Path, aside: Path) -> None:
    if exists(target) and (target.is_dir() or new.is_dir()):  # a rename replaces only file with file
        _move(target, aside)
    _move(new, target)
    sync(target.parent)


def _abandon(work: Path, target: Path) -> None:
    """A build that ended between the two renames of an overwrite holds the only copy of what was there."""
    if work.is_symlink():
        return
    if os.path.lexists(work / "old") and not exists(target):
        with swallow(FileNotFoundError):  # another waiter was quicker
            _move(work / "old", target)
    _discard(work)


def _move(source: Path, place: Path) -> None:
    mode = source.lstat().st_mode
    is_locked = stat.S_ISDIR(mode) and not mode & stat.S_IWUSR  # a read-only folder cannot change parents
    if is_locked:
        source.chmod(mode | stat.S_IWUSR)
    os.replace(source, place)
    if is_locked:
        place.chmod(mode)


def _rank() -> int | None:
    with swallow(NodewiseError):
        placement = locate()
        if placement.world_size != 1:
            return placement.rank
    return None


def _discard(folder: Path) -> None:
    """Rename it first, so that whoever uses it sees it whole or not at all."""
    with swallow(OSError):
        doomed = folder.rename(folder.with_name(f".nodewise-{secrets.token_hex(8)}"))
        for parent, names, _ in os.walk(doomed):
            for inner in (Path(parent, name) for name in names):
                with swallow(OSError):
                    if not inner.is_symlink():
                        inner.chmod(stat.S_IRWXU)  # a read-only one cannot be emptied
        shutil.rmtree(doomed, ignore_errors=True)


def _tidy(hidden: Path, claim: BuildClaim, target: Path, *, everything: bool) -> None:
    try:
        _abandon(hidden / f"work-{claim.token}", target)
    finally:
        claim.unlock()
    if everything:
        _discard(hidden)
        return
    with swallow(OSError):
        claim.place.unlink()
        hidden.rmdir()
