"""One run, in the caller's thread: reads items as they are needed, and gives back results in order."""

import atexit
import contextlib
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import count, repeat
from operator import itemgetter
from typing import Any

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.pickling import TooLarge
from ..._base.text import counted, error_line, printable, warn
from ..._stopping import signals
from ..._watch.progress import paused
from ..failures import Failure, Stopped, TasksFailed, tasks_failed
from ..fingerprint.reach import track
from ..journal.records import Place
from ..journal.resume import Journal
from ..messages import Engine, Work
from ..options import Options
from ..payloads import TOO_LARGE, item_pickler, plain_pickles
from ..statistics import Statistics
from .driver import Driver
from .item_keys import ItemKeys
from .sources import BackgroundReader, is_tied_to_thread, iterate

Start = Callable[[Work], Engine]
# An item's index, itself and its key. Then its pickle, why it has none, or its recorded result with its size.
Entry = tuple[int, Any, bytes, bytes | NodewiseError | tuple[Any, int]]

# While `imap` waits for one slow item, this much may finish behind it.
_AHEAD_ITEMS, _AHEAD_BYTES = 100_000, 256 << 20
# Unfinished items may hold this many bytes. Only the large ones are counted, to spare the quick ones the cost.
_UNFINISHED_BYTES, _LARGE = 64 << 20, 2000
_REUSED_BYTES = 1 << 20  # in one turn, where each result counts for 1 KiB more than its size
_TURN = 0.01  # seconds of reading items, or of giving results, before the other has its turn
_BLOCKED = 0.3  # after a source has given nothing for this long, a batch does not wait to be filled
_LONGEST_RANGE = 1_000_000  # that `imap` treats as a list


def collect(options: Options, items: Iterable[Any], start: Start) -> list[Any]:
    items = list(iterate(items))
    if not items:
        return []
    run = _Feeder(options, items, len(items))
    try:
        with run.running(start) as driver:
            while not driver.ended:
                driver.news.clear()
                if not run.feed_plain() and not run.feed(run.wanted()):
                    driver.news.wait(0.2)
    except TasksFailed as failed:
        not_run = NodewiseError("it was not run, because the run stopped early.")
        failed.results = [
            driver.done[index][0] if index in driver.done else Failure(index, item, not_run, "")
            for index, item in enumerate(items)
        ]
        raise
    return list(map(itemgetter(0), map(driver.done.__getitem__, range(len(items)))))


def stream(options: Options, items: Iterable[Any], start: Start) -> Generator[Any, None, None]:
    total = None
    with swallow(TypeError, OverflowError, NotImplementedError):  # a stream, or a huge range
        total = len(items)  # type: ignore[arg-type]
    # With all items at hand, `on_change` can decide before anything runs.
    at_hand = type(items) in (list, tuple) or (type(items) is range and (total or 1 << 63) <= _LONGEST_RANGE)
    return _Feeder(options, list(items) if at_hand and options.resume else iterate(items), total).in_order(
        start
    )


class _Feeder:
    def __init__(self, options: Options, items: list[Any] | Iterator[Any], total: int | None) -> None:
        self._options, self._size = options, options.batch_size or 1
        self._statistics = Statistics(total)
        self._dumps = item_pickler()
        self._key_of = ItemKeys(options.key)
        self._items = items if isinstance(items, list) else []
        self._keys: list[bytes] = []
        self._places: list[Place | None] = []
        self._source = self._listed() if isinstance(items, list) else map(self._streamed, count(), items)
        self._may_block = total is None and not is_tied_to_thread(items)
        self._reader: BackgroundReader | None = None
        self._journal: Journal | None = None
        self._read = self._given = 0
        self._bytes_held = 0  # with the driver's `bytes_done`, the size of the results not yet given
        self._large: dict[int, int] = {}  # the size of each large item that may be unfinished
        self._last_read = 0.0
        self._exhausted = self._warned = False
        self._source_error: BaseException | None = None

    @contextlib.contextmanager
    def running(self, start: Start) -> Iterator[Driver]:
        """At the end of the block, raises whatever went wrong."""
        options, statistics = self._options, self._statistics
        # All keys come first, so that an item without one is refused before any work is done.
        self._keys = self._key_of.of_all(self._items) if options.resume else []
        work = options.work()
        with signals.listening(), paused, contextlib.ExitStack() as cleanup:
            journal = self._journal = self._open_journal(cleanup)
            writable = None if journal and journal.read_only else journal
            driver = self._driver = Driver(options, lambda: start(work), statistics, writable)
            atexit.register(driver.close)  # for an `imap` that is never read to its end
            cleanup.callback(atexit.unregister, driver.close)
            cleanup.callback(driver.close)
            if self._may_block:
                self._reader = cleanup.enter_context(contextlib.closing(BackgroundReader(driver.news)))
            yield driver
        if driver.stopped or signals.signalled():
            kept = "Finished work is recorded" if journal else "With resume=, finished work would be kept"
            raise Stopped(f"A stop signal ended the run after {statistics.settled:,} tasks. {kept}.")
        if error := driver.error or self._source_error:
            raise error
        if journal:
            journal.recorded.changes.decide()
        if driver.failures:
            halted = driver.gave_up and len(driver.failures) >= (options.halt or 1 << 63)
            total = statistics.total or self._read
            failed = tasks_failed(driver.failures, total, driver.gave_up and not halted, options.resume)
            if halted:
                failed.args = (f"Halted after {counted(options.halt or 0, 'failure')}. {failed}",)
            raise failed

    def _open_journal(self, cleanup: contextlib.ExitStack) -> Journal | None:
        options = self._options
        tracker = options.tracker or track(options.fn, options.setup, options.version, bool(options.resume))
        while options.folder:
            journal = Journal(options.folder, tracker, options.on_change, self._statistics)
            cleanup.callback(journal.recorded.reader.close)
            if journal.resumed:
                self._places = list(map(journal.recorded.find, self._items, self._keys))
                journal.recorded.changes.decide()
            if journal.begin():
                for index, place in enumerate(self._places):
                    if place:
                        journal.reuse(index, place)
                        self._statistics.skipped += 1
                return journal
        return None

    def in_order(self, start: Start) -> Generator[Any, None, None]:
        with self.running(start) as driver:
            while not (driver.no_more and self._given == self._read) and not driver.stopped:
                driver.news.clear()
                ended, given = driver.ended, self._given
                fed = not ended and self.feed(self._room())
                deadline = time.monotonic() + _TURN
                while ready := driver.done.pop(self._given, None):
                    self._given += 1
                    self._bytes_held -= ready[1]
                    yield ready[0]
                    if time.monotonic() > deadline:
                        break
                if not fed and self._given == given:
                    if ended:
                        return
                    if self._is_idle() or time.monotonic() > self._last_read + _BLOCKED:
                        driver.flush(if_first_is=given)  # nothing more may be read until that item is done
                    driver.news.wait(0.2)

    def wanted(self) -> int:
        """How many more items would keep the workers busy."""
        return (self._driver.demand - len(self._driver.queue)) * self._size

    def _room(self) -> int:
        driver = self._driver
        if self._given == self._read:
            return self.wanted()
        if driver.bytes_done + self._bytes_held > _AHEAD_BYTES:
            return 0
        ahead = 2 * driver.demand * self._size  # enough, if it is the consumer that is slow
        if self._given not in driver.done:
            ahead += _AHEAD_ITEMS
        return min(self.wanted(), ahead - (self._read - self._given))

    def feed_plain(self) -> bool:
        """What `feed` would do, at a third of the cost, if the next items are all short numbers or text."""
        span = slice(self._read, self._read + max(0, self.wanted()))
        if self._options.batch_size or any(self._places[span]) or (self._journal and self._journal.read_only):
            return False
        if not (payloads := plain_pickles(items := self._items[span])):
            return False
        indexes, self._read = range(self._read, self._read + len(payloads)), self._read + len(payloads)
        self._driver.submit_all(indexes, items, self._keys[span] or repeat(b""), payloads)
        return True

    def feed(self, most: int) -> bool:
        """Read up to `most` items, for one turn. Says whether anything came of it."""
        driver, reader, first = self._driver, self._reader, self._read
        if driver.no_more:
            return False
        if most > 0 and self._is_idle() and not self._exhausted and (room := self._room_in_bytes()):
            if reader:
                reader.read(self._turn(most, *room), 5 * _TURN)
            else:
                for entry in self._turn(most, *room):
                    self._take(entry)
        ended = self._is_idle() and self._exhausted  # first, so that the reader adds nothing after this
        while reader and reader.ready:
            self._take(reader.ready.popleft())
        if ended:
            self._statistics.total = None if self._source_error else self._read
            driver.flush()
            driver.no_more = True
            driver.wake()
        if self._read > first:
            self._last_read = time.monotonic()
        return ended or self._read > first

    def _is_idle(self) -> bool:
        return not self._reader or self._reader.idle.is_set()

    def _room_in_bytes(self) -> tuple[int, int] | None:
        """How many more bytes may be read, and how many more large items the workers need in any case."""
        done, given = self._driver.done, self._given
        self._large = {
            index: size for index, size in self._large.items() if index >= given and index not in done
        }
        workers = sum(pool.slots.size for pool in list(self._statistics.pools.values()) if pool.left is None)
        room = _UNFINISHED_BYTES - sum(self._large.values()), (workers + 2) * self._size - len(self._large)
        return room if max(room) > 0 else None

    def _turn(self, most: int, space: int, needed: int) -> Iterator[Entry]:
        clock, free = time.monotonic, _REUSED_BYTES
        deadline = clock() + _TURN
        try:
            for entry in self._source:
                yield entry
                if isinstance(content := entry[3], bytes) and len(content) > _LARGE:
                    space, needed = space - len(content), needed - 1
                # A recorded result needs no worker, so a turn takes more of those.
                if not isinstance(content, tuple) or (free := free - content[1] - 1024) < 0:
                    most -= 1
                if not most or clock() > deadline or (space <= 0 and needed <= 0):
                    return
        except BaseException as error:  # what came before it is finished first
            if not isinstance(error, Exception) and not self._reader:
                raise
            self._source_error = error
        self._exhausted = True

    def _take(self, entry: Entry) -> None:
        index, item, key, content = entry
        self._read = index + 1
        if isinstance(content, tuple):
            self._driver.done[index] = content
            self._bytes_held += content[1]
        elif self._journal and self._journal.read_only:
            raise self._journal.read_only
        elif isinstance(content, bytes):
            if len(content) > _LARGE:
                self._large[index] = len(content)
            self._driver.submit((index, item, key, content))
        else:
            self._driver.refuse((index, item, key, b""), content)

    def _listed(self) -> Iterator[Entry]:
        while (index := self._read) < len(self._items):
            key, place = (
                self._keys[index] if self._keys else b"",
                self._places[index] if self._places else None,
            )
            yield self._entry(index, self._items[index], key, place)

    def _streamed(self, index: int, item: Any) -> Entry:
        if not (journal := self._journal):
            return self._entry(index, item, b"", None)
        key = self._key_of(index, item)
        if place := journal.resumed and journal.recorded.find_next(item, key):
            journal.reuse(index, place)
            self._statistics.skipped += 1
        return self._entry(index, item, key, place or None)

    def _entry(self, index: int, item: Any, key: bytes, place: Place | None) -> Entry:
        if place and self._journal:
            try:
                data = self._journal.recorded.reader.result(place)
                return index, item, key, (pickle.loads(data), len(data))
            except Exception as error:
                self._statistics.skipped -= 1
                if not self._warned:
                    self._warned, why = True, printable(error_line(error))
                    warn(f"cannot load the recorded result of item {index} ({why}). Such items run again.")
        try:
            return index, item, key, self._dumps(item)
        except TooLarge:
            return index, item, key, NodewiseError(f"it is {TOO_LARGE}")
        except Exception as error:
            problem = f"it cannot be pickled ({error_line(error)}). Pass plain data, such as a path."
            return index, item, key, NodewiseError(problem)
