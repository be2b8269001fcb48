"""An executor's futures: each call is held until the futures among its arguments are done, and then it is a task."""

import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._base.errors import NodewiseError
from ..._base.pickling import PROTOCOL, TooLarge
from ..._base.text import error_line, label
from ..failures import Failure, Stopped
from ..messages import Engine
from ..options import Options
from ..parcel import Address, Parcel
from ..payloads import TOO_LARGE, input_pickler
from ..program.packing import CallPacker, key_of_number
from ..program.unpacking import Lacking, ValuesDiffer
from ..scheduling.task_run import TaskRun
from ..statistics import Statistics
from ..workers import calls
from ..workers.pool import Pool

_LATELY = 0.01  # The count of recent results fades by a factor of e in this many seconds.


class ShutDown(NodewiseError, RuntimeError):
    """The executor takes no more work."""


class Broken(NodewiseError, BrokenExecutor):
    """The executor cannot run anything."""


@dataclass
class _HeldCall:
    future: Future[Any]
    name: str
    parcel: Parcel | None  # It is dropped once it cannot be needed again.
    large: dict[Address, bytes]  # These values of modules are sent only to a worker that lacks them.
    inputs: list[Future[Any]]  # The futures among its arguments.
    awaited: int  # How many of those are not done.


class Futures:
    """The `Supplier` and the `Sink` of an executor's own run.

    Any thread may call `accept`, `check_open` and `shut_down`. The rest is for the scheduler's thread.
    """

    def __init__(self, options: Options) -> None:
        self._lock = threading.Lock()  # Whoever passes `check_open` under it has added its call on release.
        self._is_shut_down = False
        self._calls: dict[int, _HeldCall] = {}  # All that are not settled, by their index.
        self._count = 0
        self._ready: deque[int] = deque()
        # The index of a call, and a future that is done: one of its inputs, or its own if that was cancelled.
        self._heard: deque[tuple[int, Future[Any]]] = deque()
        self._recent_results = 0.0
        self._last_result = 0.0
        self._dump_result = input_pickler()
        work = options.work()._replace(may_watch=True)
        self.packer = CallPacker(work.functions)
        self.run = TaskRun(work, options, Statistics(), sink=self, supplier=self, open_ended=True)

    def accept(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        self.check_open()
        future: Future[Any] = Future()
        name = getattr(fn, "__qualname__", None) or type(fn).__qualname__
        inputs: dict[Future[Any], int] = {}  # It numbers the futures among the arguments.
        try:
            parcel, large = self.packer.pack((fn, args, kwargs), partial(_reduce_future, inputs))
        except TooLarge:
            future.set_exception(NodewiseError(f"The arguments of {label(name)} are {TOO_LARGE}"))
            return future
        except Exception as error:
            future.set_exception(
                NodewiseError(
                    f"{label(name)} or its arguments cannot be pickled ({error_line(error)}). Pass plain data, such "
                    "as a path, and open files and connections in the function or in setup=."
                )
            )
            return future

        call = _HeldCall(future, name, parcel, large, list(inputs), len(inputs))
        with self._lock:
            self.check_open()
            index = self._count
            self._count += 1
            self._calls[index] = call
        if inputs:
            for awaited in future, *inputs:
                awaited.add_done_callback(partial(self._hear, index))
        else:
            self._ready.append(index)
            if len(self._ready) == 1:
                self.run.wake()
        return future

    def check_open(self) -> None:
        if self.run.error or self.run.stopped:
            raise Broken(f"The executor can run no more tasks. {error_line(self._why_it_ended())}")
        if self._is_shut_down:
            raise ShutDown("The executor has been shut down, so it takes no more tasks. Make a new one.")

    def shut_down(self, cancel: bool = False) -> None:
        """End when all that was submitted is done. The garbage collector may call this, so it takes no lock."""
        self._is_shut_down = True
        if cancel:
            for call in list(self._calls.values()):
                call.future.cancel()
        self.run.wake()

    def supply(self, room: int, engine: Engine | None) -> None:
        while self._heard:
            self._follow(*self._heard.popleft())
        # A call that is sent cannot be cancelled. So one machine gets few, unless they finish by the hundred.
        if isinstance(engine, Pool):
            room = min(room, 2 * engine.size + int(self._lately() // 4) - self.run.unsettled)
        while self._ready and (room > 0 or self._calls[self._ready[0]].future.cancelled()):
            if self._send(self._ready.popleft()):
                room -= 1
        if self._is_shut_down:
            with self._lock:
                self.run.no_more = not self._calls

    def deliver(self, indexes: list[int], results: list[Any], sizes: list[int]) -> None:
        self._recent_results = self._lately() + len(indexes)
        self._last_result = time.monotonic()
        for index, result in zip(indexes, results, strict=True):
            if type(result) is Lacking:
                self._send_large_values(index, result.addresses)
            else:
                self._calls.pop(index).future.set_result(result)

    def _send_large_values(self, index: int, addresses: list[Address]) -> None:
        """The next try may go to another worker, so it has them all."""
        call = self._calls[index]
        self.run.statistics.succeeded -= 1
        if not call.parcel or not all(map(call.large.get, addresses)):
            self._calls.pop(index).future.set_exception(NodewiseError(str(ValuesDiffer(addresses))))
            return
        values = []
        for value in call.parcel.values:
            values.append(value._replace(data=value.data or call.large.get(value.addresses[0]) or None))
        call.parcel = call.parcel._replace(values=values)
        call.large = {}
        self._submit(index)

    def deliver_failure(self, failure: Failure) -> None:
        self._calls.pop(failure.index).future.set_exception(failure.error)

    def close(self) -> None:
        with self._lock:
            self._is_shut_down = True
        for call in self._calls.values():
            if call.future.running() or call.future.set_running_or_notify_cancel():
                call.future.set_exception(self._why_it_ended())
        self._calls.clear()

    def _lately(self) -> float:
        """A fading count of results."""
        return self._recent_results * math.exp((self._last_result - time.monotonic()) / _LATELY)

    def _hear(self, index: int, done: Future[Any]) -> None:
        self._heard.append((index, done))
        self.run.wake()

    def _follow(self, index: int, done: Future[Any]) -> None:
        """A call is ready when all its inputs have results. It shares the fate of the first that has none."""
        call = self._calls.get(index)
        if not call or not call.awaited:
            return
        if done.cancelled():
            call.future.cancel()
        elif not done.exception():
            call.awaited -= 1
            if not call.awaited:
                self._ready.append(index)
            return
        del self._calls[index]
        if call.future.set_running_or_notify_cancel():
            call.future.set_exception(done.exception())

    def _send(self, index: int) -> bool:
        """Make a task of a call. Says False if it was cancelled, or has failed here."""
        call = self._calls[index]
        if not call.future.set_running_or_notify_cancel():
            del self._calls[index]
            return False
        return self._submit(index)

    def _submit(self, index: int) -> bool:
        call = self._calls[index]
        try:
            results = [self._dump_result(future.result()) for future in call.inputs]
        except Exception as error:
            why = (
                f"is {TOO_LARGE}"
                if isinstance(error, TooLarge)
                else f"cannot be pickled ({error_line(error)})."
            )
            del self._calls[index]
            call.future.set_exception(NodewiseError(f"the result of a future among its arguments {why}"))
            return False
        payload = pickle.dumps((call.parcel, results, key_of_number(index)), PROTOCOL)
        if not call.large:  # The payload holds these, so they need not stay in memory twice.
            call.parcel = None
            call.inputs = []
        self.run.submit((index, call.name, b"", payload))
        return True

    def _why_it_ended(self) -> BaseException:
        if self.run.stopped:
            return Stopped("A stop signal ended the executor's workers.")
        return self.run.error or ShutDown("The executor was ended before this task had finished.")


def _reduce_future(found: dict[Future[Any], int], part: Any) -> Any:
    if not isinstance(part, Future):
        return None
    return calls.result_of, (found.setdefault(part, len(found)),)
