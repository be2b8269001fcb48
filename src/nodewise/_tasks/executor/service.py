"""An executor's driver: holds each call until the futures among its arguments are done, and settles its own."""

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
from ..payloads import TOO_LARGE, item_pickler
from ..scheduling.sharing import Host
from ..workers import calls
from ..workers.pool import Pool
from .functions import FunctionPickler

_LATELY = 0.01  # seconds


class ShutDown(NodewiseError, RuntimeError):
    """The executor takes no more work."""


class Broken(NodewiseError, BrokenExecutor):
    """The executor cannot run anything."""


@dataclass
class _Call:
    future: Future[Any]
    name: str
    function: bytes
    arguments: bytes
    inputs: list[Future[Any]]
    awaited: int  # how many of those are not done


class Service(Host):
    """Any thread may call `accept`, `check_open`, `shut_down` and `join`."""

    def __init__(self, options: Options, start: Callable[[], Engine]) -> None:
        self._lock = threading.Lock()
        self._calls: dict[int, _Call] = {}  # all that are not settled
        self._count = 0
        self._lately, self._delivered = 0.0, 0.0  # a fading count of results, and when the last came
        self._ready: deque[int] = deque()
        self._heard: deque[tuple[int, Future[Any]]] = deque()  # a call, and an input that is done or itself
        self._found = threading.local()
        self._dumps = item_pickler(self._reduce_future)
        self._dump_function = FunctionPickler(item_pickler(most=None))
        super().__init__(options, start)

    def accept(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        self.check_open()
        future: Future[Any] = Future()
        name = getattr(fn, "__qualname__", None) or type(fn).__qualname__
        inputs = self._found.futures = []
        try:
            call = _Call(
                future, name, self._dump_function(fn), self._dumps((args, kwargs)), inputs, len(inputs)
            )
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
        finally:
            self._found.futures = None
        with self._lock:
            self.check_open()
            index, self._count = self._count, self._count + 1
            self._calls[index] = call
        if inputs:
            for awaited in future, *inputs:
                awaited.add_done_callback(partial(self._hear, index))
        else:
            self._ready.append(index)
            if len(self._ready) == 1:
                self.wake()
        return future

    def check_open(self) -> None:
        if self.error or self.stopped:
            raise Broken(f"The executor can run no more tasks. {error_line(self._why_it_ended())}")
        if self.no_more:
            raise ShutDown("The executor has been shut down, so it takes no more tasks. Make a new one.")

    def shut_down(self, cancel: bool = False) -> None:
        """End when all that was submitted is done."""
        self.no_more = True
        for call in list(self._calls.values()) if cancel else ():
            call.future.cancel()
        self.wake()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # a future's callback runs in that thread
            self._thread.join()

    def _reduce_future(self, part: Any) -> Any:
        if isinstance(part, Future) and (found := getattr(self._found, "futures", None)) is not None:
            found.append(part)
            return calls.result_of, (len(found) - 1,)
        return None

    def _hear(self, index: int, done: Future[Any]) -> None:
        self._heard.append((index, done))
        self.wake()

    def _is_finished(self) -> bool:
        if not self.no_more:
            return False
        with self._lock:  # whoever has passed `check_open` has added its call
            return not self._calls and super()._is_finished()

    def _step(self) -> None:
        while self._heard:
            self._follow(*self._heard.popleft())
        while self._ready and (self._has_room() or self._calls[self._ready[0]].future.cancelled()):
            self._send(self._ready.popleft())
        if not self._is_finished():
            super()._step()

    def _has_room(self) -> bool:
        """A call that is sent can no longer be cancelled. So few are, unless they are being done by the hundred."""
        if isinstance(self._engine, Pool):
            lately = self._lately * math.exp((self._delivered - time.monotonic()) / _LATELY)
            if len(self._pending) >= 2 * self._engine.size + lately // 4:
                return False
        return self.room > 0

    def _follow(self, index: int, done: Future[Any]) -> None:
        if not (call := self._calls.get(index)) or not call.awaited:
            return
        if done.cancelled():
            call.future.cancel()
        elif not (error := done.exception()) and call.awaited > 1:
            call.awaited -= 1
            return
        elif not error:
            call.awaited = 0
            return self._ready.append(index)
        del self._calls[index]
        if call.future.set_running_or_notify_cancel():
            call.future.set_exception(done.exception())

    def _send(self, index: int) -> None:
        call = self._calls[index]
        if not call.future.set_running_or_notify_cancel():
            del self._calls[index]
            return
        try:
            results = [self._dumps(future.result()) for future in call.inputs]
        except TooLarge:
            problem = f"the result of a future among its arguments is {TOO_LARGE}"
            return self._calls.pop(index).future.set_exception(NodewiseError(problem))
        except Exception as error:
            problem = f"the result of a future among its arguments cannot be pickled ({error_line(error)})."
            return self._calls.pop(index).future.set_exception(NodewiseError(problem))
        payload = pickle.dumps((call.function, call.arguments, results), PROTOCOL)
        call.function, call.arguments, call.inputs = b"", b"", []
        self._pending[index] = index, call.name, b"", payload
        self.queue.append((index, payload))

    def _deliver(self, indexes: list[int], results: list[Any], sizes: list[int]) -> None:
        before, self._delivered = self._delivered, time.monotonic()
        self._lately = self._lately * math.exp((before - self._delivered) / _LATELY) + len(indexes)
        for index, result in zip(indexes, results, strict=True):
            self._calls.pop(index).future.set_result(result)

    def _deliver_failure(self, failure: Failure) -> None:
        self._calls.pop(failure.index).future.set_exception(failure.error)

    def _sign_off(self) -> None:
        with self._lock:
            self.no_more = True
        for call in self._calls.values():
            if call.future.running() or call.future.set_running_or_notify_cancel():
                call.future.set_exception(self._why_it_ended())
        self._calls.clear()
        super()._sign_off()

    def _why_it_ended(self) -> BaseException:
        if self.stopped:
            return Stopped("A stop signal ended the executor's workers.")
        return self.error or ShutDown("The executor was ended before this task had finished.")
