"""Refuses, before anything runs, an `--output` that would cost data."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._base.errors import BadValue
from ..._base.text import label, printable
from ..options import Options
from . import ownership, publishing
from .named_files import words_of
from .template import Item, Slot, Template, filled, out

_NEW_NAME = "Make it name a new file or folder."


class Existing(NamedTuple):
    """The outputs that are there already, spelled as --output gives them."""

    recorded: dict[str, int]  # These folders are in the journal, as `ownership.recorded_outputs` has them.
    adopted: set[str]


class _Owner(NamedTuple):
    """One output of one item."""

    output: Template
    item: Item

    @property
    def path(self) -> str:
        return filled(self.output, self.item)


def check(
    template: Template, outputs: Sequence[Template], items: Sequence[Item], options: Options, adopts: bool
) -> Existing:
    real = functools.partial(_real, functools.cache(os.path.realpath))
    owners = _owners(outputs, items, real)
    _check_nesting(owners, options)

    existing = {path: owner for path, owner in owners.items() if os.path.lexists(path)}
    if not existing:
        return Existing({}, set())
    recorded = {real(path): time for path, time in ownership.recorded_outputs(options.folder).items()}
    # A recorded item may not run at all, so its output is looked at only when it does.
    unrecorded = {path: owner for path, owner in existing.items() if path not in recorded}
    if unrecorded:
        _check_inputs(template, items, unrecorded, real)
    adopted: set[str] = set()
    for _, item in unrecorded.values() if adopts else ():
        paths = [filled(output, item) for output in outputs]
        if all(real(path) in unrecorded for path in paths) and not (options.redo and options.redo(item)):
            adopted.update(paths)
    for owner in unrecorded.values():
        if owner.path not in adopted:
            publishing.check_replaceable(Path(owner.path), None)
    folders = {
        owner.path: recorded[path]
        for path, owner in existing.items()
        if path in recorded and os.path.isdir(path)
    }
    return Existing(folders, adopted)


def check_used(template: Template, outputs: Sequence[Template], items: Sequence[Item]) -> None:
    """A command need not name an output that it writes beside another, such as an index."""
    sources = {part.source for part in template if isinstance(part, Slot)}
    used = [output for number, output in enumerate(outputs) if out(number) in sources]
    if not used:
        raise BadValue("With --output the command must write to {out}, as in 'gzip -c {} > {out}'.")
    for item in items[:1]:
        folders = {Path(filled(output, item)).parent for output in used}
        for number, output in enumerate(outputs):
            if Path(filled(output, item)).parent not in folders:
                raise _refusal(
                    output, item, f", which the command cannot make. Have it write to {out(number)}."
                )


def _owners(
    outputs: Sequence[Template], items: Sequence[Item], real: Callable[[str], str]
) -> dict[str, _Owner]:
    """By the real paths."""
    owners: dict[str, _Owner] = {}
    for item, output in itertools.product(items, outputs):
        _check_values(output, item)
        path = filled(output, item)
        real_path = real(path)
        if os.path.basename(path.rstrip("/")) in ("", ".", ".."):
            raise _refusal(output, item, f". {_NEW_NAME}")
        other = owners.get(real_path)
        if other and other.item is item and other.output is not output:
            raise _refusal(output, item, " twice. Give each --output a name of its own.")
        if other:
            both = f"{label(other.item)} and {label(item)}"
            raise BadValue(
                printable(f"Two items, {both}, have the same output, {path}. ")
                + "Put more of the item, or {#}, into --output."
            )
        owners[real_path] = _Owner(output, item)
    return owners


def _check_values(output: Template, item: Item) -> None:
    """A value that begins the template may lead anywhere. Any other must lead down from what stands before it."""
    is_first = True
    for part in output:
        if isinstance(part, Slot):
            value = part.value(item)
            if not value.strip():
                raise _refusal(
                    output, item, ", because one of its values is empty. Fill that in, or remove the item."
                )
            first_step = os.path.normpath(value.strip().lstrip("/")).partition("/")[0]
            goes_nowhere = first_step == "." and part.modifier != "//"
            if not is_first and (first_step == ".." or goes_nowhere):
                problem = (
                    f", because {value!r} does not lead into its folder. Correct the item, or use {{/}}."
                )
                raise _refusal(output, item, problem)
        is_first = is_first and part == ""


def _check_nesting(owners: dict[str, _Owner], options: Options) -> None:
    ours = {
        "the working folder": ".",
        "the --resume folder": options.resume,
        "the --log-dir": options.log_dir,
    }
    for name, folder in ours.items():
        if not folder:
            continue
        for path in [*_upwards(os.path.realpath(folder)), *_upwards(os.path.abspath(folder))]:
            if path in owners:
                raise _refusal(*owners[path], f", which is or holds {name}. {_NEW_NAME}")
    # Many outputs share a folder, so one item stands for each folder.
    folders = {os.path.dirname(path): owner for path, owner in owners.items()}
    for folder, owner in folders.items():
        for path in _upwards(folder):
            if path in owners:
                outer = f"{owners[path].path!r}, the output of {label(owners[path].item)}"
                raise _refusal(*owner, f", which lies inside {outer}. Give each a place of its own.")


def _check_inputs(
    template: Template,
    items: Sequence[Item],
    outputs: dict[str, _Owner],
    real: Callable[[str], str],
) -> None:
    for word in _named_paths(template, items):
        if not word or not os.path.lexists(word):
            continue
        places = [real(word)]
        if os.path.islink(word):
            places.append(os.path.realpath(word))
        for place in places:
            # A bare name of a folder that a map made is a label, as with --output '{sample}'.
            if "/" not in word and place in outputs and ownership.mark_of(Path(place)):
                continue
            for path in _upwards(place):
                if path in outputs:
                    raise _refusal(*outputs[path], f", which would replace the input {word}. {_NEW_NAME}")


def _named_paths(template: Template, items: Sequence[Item]) -> Iterator[str]:
    for word in dict.fromkeys(map(tuple, words_of(template))):
        is_per_item = any(isinstance(part, Slot) for part in word)
        differing_items = items if is_per_item else items[:1]
        for item in differing_items:
            yield filled(list(word), item)


def _real(resolved: Callable[[str], str], path: str) -> str:
    """With the links in its folders followed. A link at its end is itself what an output would replace."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(resolved(folder), name))


def _upwards(path: str) -> Iterator[str]:
    """An absolute path, and each folder that holds it."""
    yield path
    while os.path.dirname(path) != path:
        path = os.path.dirname(path)
        yield path


def _refusal(output: Template, item: Item, problem: str) -> BadValue:
    return BadValue(printable(f"--output gives {filled(output, item)!r} for {label(item)}{problem}"))
