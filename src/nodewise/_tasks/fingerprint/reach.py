"""The fingerprints of a map's function, of an executor's setup and of items, from what each of them reaches."""

import functools
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.text import error_line, listed, printable, warn
from ..._schedulers import current
from .. import library_settings
from ..journal.keys import encode, function_name
from ..journal.staleness import Fingerprint
from ..journal.tracking import Tracker
from . import source
from .item_code import code_in
from .renewed import renewed
from .values import Hasher
from .walk import Walk, single_digests


def track(fn: Callable[..., Any], setup: Callable[..., Any] | None, version: Any, resumes: bool) -> Tracker:
    """Where no fingerprint is needed, the function is only skimmed, for the settings that may be secret."""
    if version is not None or not resumes:
        tracker = Tracker(fn, setup, Fingerprint({"version": [xxh3_64_hexdigest(encode(version))]}, {}))
        with swallow(Exception):
            tracker.settings += Walk(fn, setup, skim=True).settings
        return tracker
    try:
        walk = Walk(fn, setup, skim=False)
    except Exception as error:
        raise NodewiseError(
            printable(f"Cannot fingerprint {function_name(fn)} ({error_line(error)}). ")
            + "Give version= a value that you change whenever its results would."
        ) from error
    if walk.unknown:
        warn(
            f"cannot fingerprint {printable(listed(walk.unknown))}, so a change there would go unnoticed. If it "
            "affects the results, give version= a value that you change with it."
        )
    for name, value in library_settings.by_name().items():
        walk.fingerprint.files[name] = xxh3_64_hexdigest(encode(value))
    tracker = Tracker(fn, setup, walk.fingerprint)
    tracker.item_code = ItemCode()
    tracker.literals = walk.literals()
    if current.own_job():
        tracker.renewed = renewed(walk.origins, functools.cache(source.read))
    tracker.settings += walk.settings
    return tracker


def add_executors_setup(tracker: Tracker, setup: Callable[..., Any]) -> None:
    """What it puts into modules reaches a map's tasks. It is optional, since the map may be resumed without it."""
    walk = Walk(setup, None, skim=False)
    parts = single_digests(walk.fingerprint.parts) | walk.fingerprint.files
    tracker.fingerprint.files.update({f"{name} (the executor's setup)": each for name, each in parts.items()})
    tracker.settings += walk.settings
    tracker.literals += walk.literals()


def item_digest(item: object) -> bytes:
    """A digest of an item's data. The code of its class does not count."""
    return Hasher(lambda code: getattr(code, "__qualname__", code.__name__))(item)


class ItemCode:
    """Gives the names and digests of the user's code that an item brings along: its classes, and its functions."""

    def __init__(self) -> None:
        # It holds the code, so that its id stays its own.
        self._known: dict[int, tuple[Any, dict[str, str]]] = {}

    def __call__(self, item: Any) -> dict[str, str]:
        digests: dict[str, str] = {}
        for code in code_in(item):
            digests |= self._of(code)
        return digests

    def _of(self, code: Any) -> dict[str, str]:
        if id(code) in self._known:
            return self._known[id(code)][1]
        fingerprint = Walk(code, None, skim=False).fingerprint
        del fingerprint.parts["the function"], fingerprint.parts["setup"]
        digests = single_digests(fingerprint.parts) | fingerprint.files
        if not getattr(code, "__closure__", None):  # There may be a new closure in each item.
            self._known[id(code)] = code, digests
        return digests
