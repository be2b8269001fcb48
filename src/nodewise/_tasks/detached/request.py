"""What a detached map's driver is given: the items, and the program as it was at the call of `nw.start`."""

import copy
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._base import pickling
from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.import_path import adopted_path
from ..._base.text import error_line, printable
from ..journal.judging import Rules
from ..journal.tracking import Tracker
from ..messages import Work
from ..options import Options


class Request(NamedTuple):
    options: Options
    items: list[Any]
    tidy: Callable[[Any], object] | None  # It is called at the end with each item that has failed.


class _Named:
    """Stands for the function in the driver, which runs no task and so need not import what it uses."""

    def __init__(self, name: str) -> None:
        self.__module__, _, self.__qualname__ = name.rpartition(".")

    def __call__(self) -> None:
        raise AssertionError("a driver has called its map's function")


class _SentItemCode:
    """The digests of the code that items bring along. The driver lacks the source of a script's classes."""

    def __init__(self, pairs: list[tuple[Any, dict[str, str]]]) -> None:
        self._pairs = pairs
        self._by_id = {id(item): digests for item, digests in pairs}

    @classmethod
    def of(cls, items: list[Any], tracker: Tracker) -> "_SentItemCode":
        distinct: dict[frozenset[tuple[str, str]], dict[str, str]] = {}
        pairs = []
        for item in items:
            digests = {} if type(item) in (int, float, str) else tracker.item_code(item)
            if digests:
                pairs.append((item, distinct.setdefault(frozenset(digests.items()), digests)))
        return cls(pairs)

    def __call__(self, item: Any) -> dict[str, str]:
        return self._by_id.get(id(item), {})

    def __reduce__(self) -> tuple[Any, ...]:
        return _SentItemCode, (self._pairs,)


class _SentTracker(Tracker):
    def __init__(self, tracker: Tracker) -> None:
        self._description = tracker.describe()
        self._named_files = tracker.named_files()
        super().__init__(_Named(self._description["name"]), None, tracker.fingerprint)
        self.hidden = tracker.secrets

    def describe(self) -> dict[str, Any]:
        return self._description

    def named_files(self) -> list[str]:
        return self._named_files


class _SentOptions(Options):
    def __init__(self, options: Options, work: Work, tracker: Tracker, first_run: int) -> None:
        vars(self).update(vars(options), fn=tracker.fn, setup=None, tracker=tracker)
        self._work = work
        self._first_run = first_run

    @property
    def rules(self) -> Rules:
        return super().rules._replace(own_since=self._first_run)

    def work(self, items: Sequence[Any] = ()) -> Work:
        return self._work


def dumps(request: Request, tracker: Tracker, first_run: int, *, needs_function: bool) -> bytes:
    """The driver `needs_function` to judge a journal of format 1."""
    work = request.options.work(request.items)
    item_code = _SentItemCode.of(request.items, tracker)
    tracker = _SentTracker(tracker) if type(tracker) is Tracker and not needs_function else copy.copy(tracker)
    tracker.item_code = item_code
    classes = {}
    for name in work.main_classes:  # Results name these.
        with swallow(Exception):
            classes[name] = pickling.by_value(getattr(sys.modules["__main__"], name))
    try:
        content = pickling.by_value(
            request._replace(options=_SentOptions(request.options, work, tracker, first_run))
        )
    except Exception as error:
        raise BadValue(
            printable(
                f"The items, or a function among the options, cannot be pickled ({error_line(error)}). "
            )
            + "Pass plain data, such as a path."
        ) from None
    return pickle.dumps((work.folder, work.path, work.argv, classes, content), pickling.PROTOCOL)


def adopt(data: bytes) -> Request:
    """Make this process like the one that has started the map."""
    import cloudpickle  # noqa: F401  (Packing the items expects it.)

    folder, path, argv, classes, content = pickle.loads(data)
    os.chdir(folder)
    sys.path[:] = dict.fromkeys(adopted_path(path) + sys.path)
    sys.argv[:] = argv
    for name, each in classes.items():
        with swallow(Exception):
            setattr(sys.modules["__main__"], name, pickle.loads(each))
    request: Request = pickle.loads(content)
    return request
