"""Files in a job's folder by which `nodewise stacks` asks a running job for its stacks, and gets them.

A signal would kill a command that does not expect it, and would not reach into a container.
"""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from .._base.debug import swallow
from .._base.files import names_in, read_start, replace
from .._base.waiting import polling
from .._jobs import contents, record

_QUESTION = "stacks-wanted-"
_ANSWER = "stacks-"
_PAUSE = 1.0  # seconds between looks for a question
_ANSWER_WITHIN = 20.0
_LARGEST = 64 << 20  # bytes of an answer

maps: set[Callable[[], str]] = set()  # Each gives the stacks of one of this process's running maps.


def of_all_maps() -> str:
    return "\n\n".join(stacks() for stacks in maps.copy())


def ask_for_stacks(folder: Path) -> str | None:
    """The stacks of the job's ranks or tasks, or None if nothing in the job answers in time."""
    token = secrets.token_hex(8)
    question = folder / (_QUESTION + token)
    answer = folder / (_ANSWER + token)
    contents.make(folder)
    replace(question, b"")
    try:
        for _ in polling(_ANSWER_WITHIN, 0.1):
            if answer.name in names_in(folder):
                with swallow(FileNotFoundError):  # a mount may list a file before it can open it
                    return read_start(answer, _LARGEST).decode(errors="replace")
        return None
    finally:
        question.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)


@contextlib.contextmanager
def answering(stacks: Callable[[], str], folder: Path | None = None) -> Iterator[None]:
    """Inside the block, a thread answers with `stacks()`. The default folder is that of this Slurm job."""
    place = folder or record.own_folder()
    over = threading.Event()

    def serve(place: Path) -> None:
        answered: set[str] = set()
        while not over.wait(_PAUSE):
            tokens = {name.removeprefix(_QUESTION) for name in names_in(place) if name.startswith(_QUESTION)}
            if tokens - answered:
                text = stacks().encode(errors="replace")
                for token in tokens - answered:
                    with swallow(OSError):
                        replace(place / (_ANSWER + token), text)
            answered = tokens

    if place:
        threading.Thread(target=serve, args=(place,), name="nodewise-stacks", daemon=True).start()
    try:
        yield
    finally:
        over.set()
