"""Refuses, before anything runs, an `--output` that would cost data."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._base.errors import BadValue
from ..._base.text import label, printable
from ..options import Options
from . import ownership, publishing
from .named_files import words_of
from .template import Item, Slot, Template, filled

_NEW_NAME = "Make it name a new file or folder."


class Existing(NamedTuple):
    """The outputs that are there already, spelled as --output gives them."""

    recorded: dict[str, int]  # These folders are in the journal, as `ownership.recorded_outputs` has them.
    adopted: set[str]


def check(
    template: Template, output: Template, items: Sequence[Item], options: Options, adopts: bool
) -> Existing:
    real = functools.partial(_real, functools.cache(os.path.realpath))
    owners: dict[str, Item] = {}
    for item in items:
        _check_values(output, item)
        path = filled(output, item)
        real_path = real(path)
        if os.path.basename(path.rstrip("/")) in ("", ".", ".."):
            raise _refusal(output, item, f". {_NEW_NAME}")
        if real_path in owners:
            both = f"{label(owners[real_path])} and {label(item)}"
            raise BadValue(
                printable(f"Two items, {both}, have the same output, {path}. ")
                + "Put more of the item, or {#}, into --output."
            )
        owners[real_path] = item
    _check_nesting(output, owners, options)

    existing = {path: item for path, item in owners.items() if os.path.lexists(path)}
    if not existing:
        return Existing({}, set())
    recorded = {real(path): time for path, time in ownership.recorded_outputs(options.folder).items()}
    # A recorded item may not run at all, so its output is looked at only when it does.
    unrecorded = {path: item for path, item in existing.items() if path not in recorded}
    if unrecorded:
        _check_inputs(template, output, items, unrecorded, real)
    adopted = {
        filled(output, item)
        for item in unrecorded.values()
        if adopts and not (options.redo and options.redo(item))
    }
    for item in unrecorded.values():
        if filled(output, item) not in adopted:
            publishing.check_replaceable(Path(filled(output, item)), None)
    folders = {
        filled(output, item): recorded[path]
        for path, item in existing.items()
        if path in recorded and os.path.isdir(path)
    }
    return Existing(folders, adopted)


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


def _check_nesting(output: Template, owners: dict[str, Item], options: Options) -> None:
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
                raise _refusal(output, owners[path], f", which is or holds {name}. {_NEW_NAME}")
    # Many outputs share a folder, so one item stands for each folder.
    folders = {os.path.dirname(path): item for path, item in owners.items()}
    for folder, item in folders.items():
        for path in _upwards(folder):
            if path in owners:
                outer = f"{filled(output, owners[path])!r}, the output of {label(owners[path])}"
                raise _refusal(output, item, f", which lies inside {outer}. Give each a place of its own.")


def _check_inputs(
    template: Template,
    output: Template,
    items: Sequence[Item],
    outputs: dict[str, Item],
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
                    raise _refusal(
                        output, outputs[path], f", which would replace the input {word}. {_NEW_NAME}"
                    )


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
