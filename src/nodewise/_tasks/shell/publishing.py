"""Gives what a command wrote to `{out}` its real name, and replaces only what may be replaced."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from ..._base import files
from ..._base.errors import BadValue
from ..._base.processes import as_bytes
from ..._base.text import printable
from . import ownership
from .spill import Printed

# Between the two steps of replacing a folder, the earlier one has this name in the hidden folder.
_OLD = "old"


def make(target: Path, recorded_at: int | None, run: Callable[[str], Printed]) -> Printed:
    """`run` gets a path of the same name in a hidden folder, whose contents move beside `target` if it succeeds.

    The outer folder's name is fixed, so the next try clears what a killed one left. The inner one's is new, so a
    try that still runs on a node that was given up cannot publish another's unfinished file.
    """
    inner = _hidden_folder(target) / os.urandom(4).hex()
    clear(target)
    check_replaceable(target, recorded_at)
    inner.mkdir(parents=True)
    try:
        printed = run(str(inner / target.name))
        _publish(inner / target.name, target, recorded_at)
        return printed
    finally:
        if inner.exists():
            clear(target)


def clear(target: Path) -> None:
    """Removes what a try has left. Its folder is known to be ours by the digest in its name."""
    hidden = _hidden_folder(target)
    if os.path.lexists(hidden / _OLD) and not os.path.lexists(target):
        (hidden / _OLD).rename(target)
    shutil.rmtree(hidden, ignore_errors=True)


def check_replaceable(target: Path, recorded_at: int | None) -> None:
    if _is_folder(target):
        objection = ownership.objection(target, recorded_at)
        if objection:
            raise _refusal(target, f"it is a folder, and {objection}")


def _publish(made: Path, target: Path, recorded_at: int | None) -> None:
    # All is checked before anything moves. The folder may have come, or been added to, while the command ran.
    check_replaceable(target, recorded_at)
    if target.is_symlink() and target.is_dir() and not made.is_symlink():
        raise _refusal(target, "it is a link to a folder")
    if _is_folder(made) and os.path.lexists(target) and not _is_folder(target):
        raise _refusal(target, "it is a file, and the command made a folder")
    companions: list[tuple[Path, Path]] = []
    for path in made.parent.iterdir():
        if path != made:
            companions += _moves(path, target.parent / path.name, _is_named_after(path.name, target))

    if _is_folder(made):
        ownership.mark(made)
    files.sync_tree(made)
    # Files that come with the output, such as an index, go first.
    for source, place in companions:
        if _is_folder(source):
            place.mkdir(exist_ok=True)
        else:
            ownership.mark(source)
            files.sync_tree(source)
            _move(source, place)
    if _is_folder(target):
        target.rename(_hidden_folder(target) / _OLD)
    made.replace(target)


def _moves(source: Path, place: Path, is_named: bool) -> Iterator[tuple[Path, Path]]:
    """A folder beside the output, such as logs/, is merged, because other items and the user also fill it."""
    if os.path.lexists(place) and not _may_take(source, place, is_named):
        raise BadValue(
            printable(f"the command made {source.name} beside {{out}}, which would replace {place}. ")
            + "No map is known to have made that. Move it away, or give the new one another name."
        )
    yield source, place
    if _is_folder(source):
        for path in source.iterdir():
            yield from _moves(path, place / path.name, is_named)


def _may_take(source: Path, place: Path, is_named: bool) -> bool:
    if _is_folder(source):
        return place.is_dir()
    if _is_folder(place):
        return False
    if source.is_symlink() and place.is_symlink():
        return True
    if is_named or ownership.mark_of(place):
        return True
    return source.is_file() and place.is_file() and filecmp.cmp(source, place, shallow=False)


def _is_named_after(name: str, target: Path) -> bool:
    """`--output a.bam` also names `a.bam.bai`, and `a.bai` where that lies beside an earlier `a.bam`."""
    if target.suffix and name.startswith(target.name):
        return True
    return name.startswith(f"{target.stem}.") and target.is_file()


def _move(source: Path, place: Path) -> None:
    try:
        source.replace(place)
    except OSError:  # A merged folder may be a link to another filesystem.
        shutil.move(source, place)


def _refusal(target: Path, reason: str) -> BadValue:
    return BadValue(
        printable(f"--output would replace {target}, but {reason}. Move it away, or choose another --output.")
    )


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _hidden_folder(target: Path) -> Path:
    return target.parent / f".partial-{xxh3_64_hexdigest(as_bytes(target.name))}"
