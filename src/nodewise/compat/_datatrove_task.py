"""One task of a datatrove pipeline, in a worker.

datatrove marks a finished task with an empty file. Ours lists the task's outputs there. So a later run can tell a
task that another executor has finished, and can remove an output that the task no longer writes.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any

from datatrove.pipeline.writers.disk_base import DiskWriter

from .._base.debug import swallow

Listings = dict[int, list[str]]  # It has the names of all the files of each reader, by the reader's place.


class _ListedFolder:
    """A reader's folder, which the caller has listed. A task that listed it would depend on every name there."""

    def __init__(self, folder: Any, names: list[str]) -> None:
        self._folder = folder
        self._names = names

    def get_shard(self, rank: int, world_size: int, **_: Any) -> list[str]:
        return self._names[rank::world_size]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_folder"), name)


def input_paths(executor: Any, listings: Listings, number: int) -> Iterator[str]:
    for place, names in listings.items():
        folder = executor.pipeline[place].data_folder
        if folder.is_local():
            yield from (f"{folder.path}/{name}" for name in names[number :: executor.tasks])


def adopt(executor: Any, number: int) -> bool:
    """Take over a task that another executor has marked as finished. Says whether it is one."""
    if _read_mark(executor, number) != "":
        return False
    _write_mark(executor, number, [])
    return True


def run(executor: Any, listings: Listings, number: int, is_echoed: bool) -> Any:
    """Returns the task's statistics."""
    executor = copy.deepcopy(executor)  # Steps count as they go, so each task needs its own.
    executor.skip_completed = False
    for place, names in listings.items():
        reader = executor.pipeline[place]
        reader.data_folder = _ListedFolder(reader.data_folder, names)
    steps = [*executor.pipeline, *(getattr(step, "exclusion_writer", None) for step in executor.pipeline)]
    writers = [step for step in steps if isinstance(step, DiskWriter)]
    folders = {writer.output_folder.path: writer.output_folder for writer in writers}
    written: set[tuple[str, str]] = set()
    for writer in writers:
        _note_outputs(writer, written)

    def mark(_: int) -> None:
        with swallow(ValueError):  # The mark may be empty.
            for path, name, size in json.loads(_read_mark(executor, number) or ""):
                if path in folders and (path, name) not in written and _size(folders[path], name) == size:
                    folders[path].rm(name)
        outputs = [(path, name, _size(folders[path], name)) for path, name in sorted(written)]
        _write_mark(executor, number, [output for output in outputs if output[2] is not None])

    executor.mark_rank_as_completed = mark
    return executor._run_for_rank(number, local_rank=int(not is_echoed))


def _note_outputs(writer: Any, written: set[tuple[str, str]]) -> None:
    get_file = writer.output_mg.get_file

    def note_and_get(name: str) -> Any:
        written.add((writer.output_folder.path, name))
        return get_file(name)

    writer.output_mg.get_file = note_and_get


def _size(folder: Any, name: str) -> int | None:
    with swallow(OSError):
        return int(folder.size(name))
    return None


def _read_mark(executor: Any, number: int) -> str | None:
    with swallow(FileNotFoundError), executor.logging_dir.open(f"completions/{number:05d}", "rt") as file:
        return str(file.read())
    return None


def _write_mark(executor: Any, number: int, outputs: list[Any]) -> None:
    with executor.logging_dir.open(f"completions/{number:05d}", "wt") as file:
        json.dump(outputs, file)
