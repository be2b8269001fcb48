"""What a caller gets when tasks fail, or when the run is told to stop."""

import pickle
import re
import sys
from collections import Counter
from typing import Any

from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.pickling import by_value
from .._base.remote_errors import RemoteError
from .._base.text import clip, counted, error_line, label, printable
from .payloads import LARGEST_ITEM

_SHOWN = 10
_PARTICULARS = re.compile(r"'[^']*'|\S*[0-9/]\S*")  # Errors that differ only in these are of one kind.


class Failure(NodewiseError):
    """One item without a result. `error` is the exception of its last try, which ran on `host`.

    `output` is the end of what that try printed.
    """

    def __init__(self, index: int, item: Any, error: BaseException, host: str, output: str = "") -> None:
        super().__init__()
        self.index = index
        self.item = item
        self.error = error
        self.host = host
        self.output = output

    def __str__(self) -> str:
        where = f" on {self.host}" if self.host else ""
        error = clip(error_line(self.error), 2000)
        return printable(f"item {self.index} ({label(self.item)}){where}: {error}")

    def __repr__(self) -> str:
        return f"<failure of {self}>"

    @property
    def trace(self) -> str:
        return "\n".join(map(str, getattr(self.error, "__notes__", ())))

    def __reduce__(self) -> tuple[Any, ...]:
        # It must reach other ranks even when the item or the error is what cannot be pickled.
        item = pickle.dumps(label(self.item))
        with swallow(Exception):
            item = by_value(self.item, most=LARGEST_ITEM)
        error = vars(RemoteError.of(self.error, None, self.host))
        return (
            _rebuild,
            (self.index, item, label(self.item), error, self.host, self.trace),
            {"output": self.output},
        )


# Journals name this function, in results that hold a failure. Its place and arguments must stay.
def _rebuild(index: int, data: bytes, item: Any, packed: dict[str, Any], host: str, trace: str) -> Failure:
    with swallow(Exception):
        item = pickle.loads(data)
    error = RemoteError(**packed).rebuild()
    vars(error)["__notes__"] = [trace] if trace else []
    return Failure(index, item, error, host)


class TasksFailed(NodewiseError):
    """Some tasks of `map` or `imap` failed.

    `failures` has one entry for each, in order, with `index`, `item`, `error` and `host`. `results` is what `map`
    would have returned, with that entry in a failed item's place. It is empty for `imap`, which keeps nothing.
    """

    __module__ = "nodewise"

    def __init__(self, message: str, failures: list[Failure], results: list[Any]) -> None:
        super().__init__(message)
        self.failures = failures
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return TasksFailed, (str(self), self.failures, self.results)


class Stopped(NodewiseError):
    """A stop signal ended the run."""


def check_not_importing(name: str) -> None:
    if getattr(sys.modules.get(f"{__package__}.workers.worker"), "importing", False):
        raise NodewiseError(
            f"A module calls {name} while it is being imported, and each worker must import it to load the "
            "function. Move the call into a function, or under `if __name__ == '__main__':`."
        )


def tasks_failed(failures: list[Failure], total: int, gave_up: bool, resume: object) -> TasksFailed:
    failures = sorted(failures, key=lambda failure: failure.index)
    lines = [f"{len(failures):,} of {counted(total, 'task')} failed:"]
    if gave_up:
        lines = [f"The first tasks all failed, so the run stopped early, after {len(failures):,} failures:"]
    # Each kind of error gets a place before any gets a second, so that a rare one is not hidden by a common one.
    seen: Counter[str] = Counter()
    nth_of_its_kind = {}
    for failure in failures:
        kind = _PARTICULARS.sub("", clip(error_line(failure.error), 300))
        seen[kind] += 1
        nth_of_its_kind[failure.index] = seen[kind]
    shown = sorted(failures, key=lambda failure: nth_of_its_kind[failure.index])[:_SHOWN]
    lines += [f"  {failure}" for failure in sorted(shown, key=lambda failure: failure.index)]
    if len(failures) > _SHOWN:
        alike = ", with errors like these" if len(seen) <= _SHOWN else ""
        lines.append(f"  and {len(failures) - _SHOWN:,} more{alike}")
    first = failures[0]
    if first.trace:
        lines.append(printable(f"Item {first.index}: {first.trace}", keep="\n"))
    if resume:
        lines.append(printable(f"The results are recorded in {resume}. Run it again to try only the rest."))
    return TasksFailed("\n".join(lines), failures, [])
