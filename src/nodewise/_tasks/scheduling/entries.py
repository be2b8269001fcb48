"""Turns a map's items into entries: each item with its key, and its pickle or its recorded result."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.pickling import PROTOCOL, TooLarge
from ..._base.text import error_line, printable, warn
from ..._jobs.slurm import Slurm
from .. import sizes
from ..asking import ItemSizes
from ..journal.keys import distinct_keys
from ..journal.records import Place
from ..journal.resume import Journal
from ..messages import Size, Work
from ..options import Options
from ..payloads import TOO_LARGE
from ..program.generators import KEY_SIZE
from ..program.packing import ItemPacker, key_of_number
from ..statistics import Statistics
from .item_keys import ItemKeys

_SHORT_TEXT = 500

Result = tuple[Any, int]  # a result or a failure, and the size of its pickle
# An item's index, the item, its key, and then its pickle, the reason why it has none, or its recorded result.
Entry = tuple[int, Any, bytes, bytes | NodewiseError | Result]


class Entries:
    """A list's items are all looked up in the journal before any runs, and a stream's as they come."""

    def __init__(
        self, options: Options, items: list[Any] | Iterator[Any], statistics: Statistics, work: Work
    ) -> None:
        # This says whether each pickle must end with its key, by which a later driver knows it.
        self.ends_with_key = False
        self._items = items
        self._statistics = statistics
        self._packer = ItemPacker(work.functions)
        self._key_of = ItemKeys(options.key)
        self._has_warned = False
        self._journal: Journal | None = None
        self.keys: list[bytes] = []
        self._places: list[Place | None] = []  # Where each item of a list has its recorded result.
        functions = options.size_functions
        self._size_of = ItemSizes(options.needs.size, functions) if functions else None
        self._sizes: list[Size | None] = []  # Those of a list's items that have no recorded result.
        # Other engines have no larger job to give, and would refuse a task that is packed by that size.
        self._uses_growth = isinstance(options.engine, Slurm) or not options.needs.varying
        self._grown: dict[bytes, Size] = {}  # What earlier runs found that items need, by their keys.
        if not options.resume:
            self._ask_for_sizes()
        # All keys come first, so that an item without one is refused before any work is done.
        if options.resume and isinstance(items, list):
            self.keys = self._key_of.of_all(items)
        elif self._packer.may_draw and isinstance(items, list) and set(map(type, items)) <= {int, float, str}:
            # These keys are cheap, and with them tasks draw the same as they would with a journal.
            self.keys = distinct_keys(items) or []

    def look_up(self, journal: Journal) -> None:
        """Find a list's recorded results. This raises if some are stale and `on_change` forbids going on."""
        if journal.resumed:
            if isinstance(self._items, list):
                self._places = journal.recorded.find_all(self._items, self.keys)
            journal.recorded.changes.decide()
        if self._uses_growth:
            self._grown = journal.recorded.grown
        self._ask_for_sizes()

    def _ask_for_sizes(self) -> None:
        """So a bad size is refused before anything runs. A finished item's file may be gone, so it is passed over."""
        if self._size_of and isinstance(self._items, list):
            places = self._places or itertools.repeat(None)
            self._sizes = [
                None if place else self._size_of(index, item)
                for index, item, place in zip(itertools.count(), self._items, places)
            ]

    def use(self, journal: Journal) -> None:
        """This journal has begun, and is the one that was looked up last."""
        self._journal = journal
        if self._places and all(self._places):
            journal.reuse_all(self._places)  # type: ignore[arg-type]
            self._statistics.skipped = len(self._places)
            return
        for index, place in enumerate(self._places):
            if place:
                self._reuse(journal, index, place)

    def all_recorded(self) -> list[Any] | None:
        """Every item's result, if nothing is left to do. That takes a fraction of the time of going item by item."""
        if self._journal and self._places and all(self._places):
            with swallow(Exception):  # An item whose result cannot be loaded has to run again.
                return list(map(pickle.loads, self._journal.recorded.reader.results(self._places)))  # type: ignore[arg-type]
        return None

    def are_plain(self) -> bool:
        """Whether they are a list of numbers or short texts, none recorded, which `plain` can pack many at a time."""
        if not isinstance(self._items, list) or any(self._places) or self._packer.may_draw:
            return False
        if self._size_of or self._grown:
            return False
        kinds = set(map(type, self._items))
        return kinds <= {int, float} or (kinds == {str} and max(map(len, self._items)) <= _SHORT_TEXT)

    def plain(self, start: int, count: int) -> list[tuple[int, Any, bytes, bytes]]:
        assert isinstance(self._items, list)
        items = self._items[start : start + count]
        keys = self.keys[start : start + count] or itertools.repeat(b"")
        pickles = map(pickle.dumps, items, itertools.repeat(PROTOCOL))
        return list(zip(itertools.count(start), items, keys, pickles))

    def __iter__(self) -> Iterator[Entry]:
        if self._journal and not isinstance(self._items, list):
            return map(self._streamed, itertools.count(), self._items, itertools.repeat(self._journal))
        keys = self.keys or itertools.repeat(b"")
        places = self._places or itertools.repeat(None)
        return map(self._entry, itertools.count(), self._items, keys, places)

    def _streamed(self, index: int, item: Any, journal: Journal) -> Entry:
        key = self._key_of(index, item)
        place = journal.recorded.find_next(item, key) if journal.resumed else None
        if place:
            self._reuse(journal, index, place)
        return self._entry(index, item, key, place)

    def _reuse(self, journal: Journal, index: int, place: Place) -> None:
        journal.reuse(index, place)
        self._statistics.skipped += 1

    def _entry(self, index: int, item: Any, key: bytes, place: Place | None) -> Entry:
        if place and self._journal:
            try:
                data = self._journal.recorded.reader.result(place)
                return index, item, key, (pickle.loads(data), len(data))
            except Exception as error:
                self._statistics.skipped -= 1
                self._warn_of_unloadable(index, error)
        size = self._size(index, item) if self._size_of else None
        try:
            data = self._packer.dumps(item)
            if self._packer.may_draw or self.ends_with_key:
                data += key[:KEY_SIZE] or key_of_number(index)
            if size:
                data = sizes.sized(data, size)
            if self._grown and key[:KEY_SIZE] in self._grown:
                data = sizes.with_growth(data, self._grown[key[:KEY_SIZE]])
            return index, item, key, data
        except TooLarge:
            return index, item, key, NodewiseError(f"it is {TOO_LARGE}")
        except Exception as error:
            problem = f"it cannot be pickled ({error_line(error)}). Pass plain data, such as a path."
            return index, item, key, NodewiseError(problem)

    def _size(self, index: int, item: Any) -> Size:
        assert self._size_of
        known = self._sizes[index] if self._sizes else None
        return known or self._size_of(index, item)

    def _warn_of_unloadable(self, index: int, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            why = printable(error_line(error))
            warn(f"cannot load the recorded result of item {index} ({why}). Such items run again.")
