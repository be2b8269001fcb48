"""One run, in the caller's thread: reads items as they are needed, and gives back results in order."""

import atexit
import contextlib
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from itertools import repeat
from typing import Any

from .._errors import BadValue, NodewiseError, warn
from .._launch import stop
from .driver import Driver, Entry
from .failures import Failure, Stopped, TasksFailed, tasks_failed
from .keys import Keys, NoEncoding, identify
from .ledger import Ledger
from .messages import Engine, Work
from .options import Options
from .serial import item_pickler
from .tally import Tally
from .text import describe, label, printable

Start = Callable[[Work], Engine]

# While `imap` waits for one slow item, this much may finish behind it.
_AHEAD_ITEMS, _AHEAD_BYTES = 100_000, 256 << 20
_TURN = 0.01  # seconds of reading items, or of giving results, before the other has its turn


def collect(options: Options, items: Iterable[Any], start: Start) -> list[Any]:
    items = list(iterate(items))
    results: list[Any] = []
    if not items:
        return results
    # All keys come first, so that an item without one is refused before any work is done.
    keys = [key for _, key in _with_keys(options, items)] if options.resume else None
    run = _Run(options, zip(items, keys or repeat(b""), strict=False), len(items), bounded=False)
    try:
        with contextlib.closing(run.results(start, keys)) as stream:
            for result in stream:
                results.append(result)
    except TasksFailed as failed:
        not_run = NodewiseError("it was not run, because the run stopped early.")
        for index in range(len(results), len(items)):
            results.append(
                run.done[index][0] if index in run.done else Failure(index, items[index], not_run, "")
            )
        failed.results = results
        raise
    return results


def stream(options: Options, items: Iterable[Any], start: Start) -> Generator[Any, None, None]:
    total = len(items) if isinstance(items, Sized) and not _is_endless(items) else None
    return _Run(options, _with_keys(options, iterate(items)), total, bounded=True).results(start)


def iterate(items: Iterable[Any]) -> Iterator[Any]:
    try:
        return iter(items)
    except TypeError:
        raise BadValue(f"items={printable(label(items))} is not iterable. Give a list, say.") from None


def _is_endless(items: Sized) -> bool:
    try:
        len(items)
    except (TypeError, OverflowError, NotImplementedError):  # a huge range, or a loader over a stream
        return True
    return False


def _with_keys(options: Options, items: Iterable[Any]) -> Iterator[tuple[Any, bytes]]:
    if not options.resume:
        yield from zip(items, repeat(b""))
        return
    keys, key = Keys(), options.key
    for index, item in enumerate(items):
        value = key(item) if key else item
        try:
            known = keys(value)
        except (NoEncoding, RecursionError) as error:
            part = f"a {error}" if isinstance(error, NoEncoding) else "a value that contains itself"
            what = f"The key of item {index}" if key else f"Item {index}"
            raise BadValue(
                printable(
                    f"{what} ({label(value)}) is or holds {part}, which a later run could not recognise. "
                )
                + "Give key= a function that returns a string, a number, a path or a tuple of them."
            ) from None
        yield item, known


class _Run:
    def __init__(
        self, options: Options, source: Iterator[tuple[Any, bytes]], total: int | None, bounded: bool
    ) -> None:
        self._options, self._source, self._bounded = options, source, bounded
        self._tally = Tally(total)
        self._dumps = item_pickler()
        self._batch: list[Entry] = []
        self._read = self._given = 0
        self._bytes_held = 0  # with the driver's `bytes_done`, the size of the results not yet given
        self._counted = self._warned = False
        self._source_error: Exception | None = None

    def results(self, start: Start, keys: list[bytes] | None = None) -> Generator[Any, None, None]:
        options, tally = self._options, self._tally
        work = options.work()
        with stop.listening():
            folder = options.folder
            self._ledger = Ledger(folder, identify(options.fn, options.setup), tally) if folder else None
            if self._ledger and keys:
                self._counted, tally.skipped = True, sum(map(self._ledger.recorded.places.__contains__, keys))
            driver = self._driver = Driver(options, lambda: start(work), tally, self._ledger)
            self.done = driver.done
            atexit.register(driver.close)  # for an `imap` that is never read to its end
            try:
                yield from self._in_order()
            finally:
                atexit.unregister(driver.close)
                driver.close()
        if driver.stopped or stop.signalled():
            kept = (
                "Finished work is recorded" if options.resume else "With resume=, finished work would be kept"
            )
            raise Stopped(f"A stop signal ended the run after {tally.settled:,} tasks. {kept}.")
        if error := driver.error or self._source_error:
            raise error
        if driver.failures:
            raise tasks_failed(driver.failures, self._read, driver.gave_up, options.resume)

    def _in_order(self) -> Iterator[Any]:
        driver, done = self._driver, self._driver.done
        while not (driver.no_more and self._given == self._read) and not driver.stopped:
            driver.news.clear()
            ended, before = driver.ended, self._read + self._given
            if not ended and not driver.no_more:
                self._feed()
            deadline = time.monotonic() + _TURN
            while ready := done.pop(self._given, None):
                self._given += 1
                self._bytes_held -= ready[1]
                yield ready[0]
                if time.monotonic() > deadline:
                    break
            if self._read + self._given == before:
                if ended:
                    return
                driver.news.wait(0.2)

    def _room(self) -> int:
        """How many items to read now."""
        driver, size = self._driver, self._options.batch_size or 1
        wanted = (driver.appetite - len(driver.queue)) * size
        if not self._bounded or self._given == self._read:
            return wanted
        if driver.bytes_done + self._bytes_held > _AHEAD_BYTES:
            return 0
        ahead = 2 * driver.appetite * size  # enough, if it is the consumer that is slow
        if self._given not in driver.done:
            ahead += _AHEAD_ITEMS
        return min(wanted, ahead - (self._read - self._given))

    def _feed(self) -> None:
        driver, size = self._driver, self._options.batch_size or 1
        recorded = self._ledger.recorded if self._ledger and self._ledger.recorded.places else None
        room, deadline = self._room(), time.monotonic() + _TURN
        while room > 0 and time.monotonic() < deadline:
            try:
                item, key = next(self._source)
            except Exception as error:  # what came before it is finished first
                self._source_error = None if isinstance(error, StopIteration) else error
                self._flush()
                self._tally.total = None if self._source_error else self._read
                driver.no_more = True
                return driver.wake()
            index, self._read = self._read, self._read + 1
            room -= 1
            if recorded and (data := recorded.pop(key)) and self._restore(index, data):
                continue
            try:
                self._batch.append((index, item, key, self._dumps(item)))
            except Exception as error:
                problem = f"it cannot be pickled ({describe(error)}). Pass plain data, such as a path."
                driver.refuse((index, item, key, b""), NodewiseError(problem))
            if len(self._batch) >= size:
                self._flush()
        if self._batch and self._batch[0][0] == self._given and self._room() <= 0:
            self._flush()  # nothing more may be read until this batch is done

    def _flush(self) -> None:
        if self._batch:
            self._driver.submit(self._batch)
            self._batch = []

    def _restore(self, index: int, data: bytes) -> bool:
        try:
            self._driver.done[index] = pickle.loads(data), len(data)
        except Exception as error:
            self._tally.skipped -= self._counted
            if not self._warned:
                self._warned = True
                warn(
                    printable(
                        f"cannot load the recorded result of item {index} ({describe(error)}). Such items run again."
                    )
                )
            return False
        self._bytes_held += len(data)
        self._tally.skipped += not self._counted
        return True
