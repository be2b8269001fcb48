"""Gives what a command wrote to `{out}` its real name, and replaces only what may be replaced."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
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
_UNFINISHED = "unfinished"
_TAKEN_BACK = "new"


def make(outputs: Mapping[Path, int | None], run: Callable[[list[str]], Printed]) -> Printed:
    """`run` gets paths of the same names in hidden folders, whose contents move beside the outputs if it succeeds.

    Each output comes with the time of a journal that lists it. Those that share a folder share a hidden one too.
    The outer folder's name is fixed, so the next try clears what a killed one left. The inner one's is new, so a
    try that still runs on a node that was given up cannot publish another's unfinished file.
    """
    targets = list(outputs)
    clear(targets)
    own_name = os.urandom(4).hex()
    inner: dict[Path, Path] = {}  # by the folder in which its contents belong
    for target, recorded_at in outputs.items():
        check_replaceable(target, recorded_at)
        inner.setdefault(target.parent, _hidden_folder(target) / own_name)
    made = {target: inner[target.parent] / target.name for target in targets}
    try:
        for folder in inner.values():
            folder.mkdir(parents=True)
        printed = run(list(map(str, made.values())))
        # All is checked before anything moves. A folder may have come, or been added to, while the command ran.
        for target, recorded_at in outputs.items():
            _check_place(made[target], target, recorded_at)
        _publish(made, [move for folder in inner for move in _companions(inner[folder], folder, targets)])
        return printed
    finally:
        if inner[targets[0].parent].exists():
            clear(targets)


def clear(targets: Sequence[Path]) -> None:
    """Removes what a try has left. Its folders are known to be ours by the digests in their names."""
    unfinished = _hidden_folder(targets[0]) / _UNFINISHED
    if unfinished.exists():
        for target in filter(os.path.lexists, targets):
            target.rename(_hidden_folder(target) / _TAKEN_BACK)
        unfinished.unlink()
    for target in targets:
        hidden = _hidden_folder(target)
        if os.path.lexists(hidden / _OLD) and not os.path.lexists(target):
            (hidden / _OLD).rename(target)
        shutil.rmtree(hidden, ignore_errors=True)


def check_replaceable(target: Path, recorded_at: int | None) -> None:
    if _is_folder(target):
        objection = ownership.objection(target, recorded_at)
        if objection:
            raise _refusal(target, f"it is a folder, and {objection}")


def _check_place(made: Path, target: Path, recorded_at: int | None) -> None:
    check_replaceable(target, recorded_at)
    if target.is_symlink() and target.is_dir() and not made.is_symlink():
        raise _refusal(target, "it is a link to a folder")
    if _is_folder(made) and os.path.lexists(target) and not _is_folder(target):
        raise _refusal(target, "it is a file, and the command made a folder")


def _companions(inner: Path, folder: Path, targets: list[Path]) -> Iterator[tuple[Path, Path]]:
    """The files that come with the outputs in this folder, such as an index, and where they belong."""
    beside = [target for target in targets if target.parent == folder]
    for path in inner.iterdir():
        if folder / path.name not in beside:
            is_named = any(_is_named_after(path.name, target) for target in beside)
            yield from _moves(path, folder / path.name, is_named)


def _publish(made: dict[Path, Path], companions: list[tuple[Path, Path]]) -> None:
    for path in made.values():
        if _is_folder(path):
            ownership.mark(path)
        files.sync_tree(path)
    for source, place in companions:
        if _is_folder(source):
            place.mkdir(exist_ok=True)
        else:
            ownership.mark(source)
            files.sync_tree(source)
            _move(source, place)
    # Several names cannot change at once. So the earlier outputs are put aside first, and until the last new one is
    # in its place, a mark tells `clear` to take the others back.
    are_several = len(made) > 1
    unfinished = _hidden_folder(next(iter(made))) / _UNFINISHED
    for target in made:
        if are_several:
            _hidden_folder(target).mkdir(exist_ok=True)
        if _is_folder(target) or (are_several and os.path.lexists(target)):
            target.rename(_hidden_folder(target) / _OLD)
    if are_several:
        unfinished.touch()
    for target, path in made.items():
        path.replace(target)
    if are_several:
        unfinished.unlink()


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
