"""A worker process: runs batches of tasks for its node's pool.

Each answer goes into a pipe at once, so a crash loses none and the pool can tell which task caused it. The
pool reads that pipe only now and then, or when we ask it to: waking it for every quick task would cost a core.
"""

import _thread
import contextlib
import faulthandler
import gc
import os
import pickle
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._base import exit_hooks
from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.import_path import adopted_path
from ..._base.pickling import PROTOCOL
from ..._base.stack_dumps import DumpFile
from ..._stopping import task
from .. import messages
from ..messages import ANSWER, BROKE, DONE, NO_MEMORY, NOTICE, RAISED, STOPPED, UNPREPARED, Work
from ..payloads import cannot_load, dump_task_error, result_pickler
from ..program import unpacking
from ..reads import library
from .memory import PeakMeter
from .output import QUESTION_SIGNAL, TAIL, TaskOutput
from .own_gpu import OwnGpu

if TYPE_CHECKING:
    from ..reads.watcher import Switch, Watcher

# True while a worker imports the user's modules. One that calls `map` then would start workers without end.
importing = False

_MEASURED = 0.003  # seconds. Reading the peak memory of a quicker task would cost over 1% of its time.
_NEW_FOR = 2.0  # seconds
_SIGKILLED = -signal.SIGKILL, 128 + signal.SIGKILL  # as Python and as a shell report it


def main() -> None:
    control, pipe, scratch = map(int, sys.argv[1:])
    for descriptor in control, pipe, scratch:
        os.set_inheritable(descriptor, False)
    os.set_blocking(pipe, False)
    faulthandler.enable(scratch)
    faulthandler.register(signal.SIGQUIT, scratch)
    _give_stacks_when_asked(DumpFile(scratch, TAIL))
    for number in signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda *_: setattr(task, "asked_to_stop", True))
    worker = _Worker(control, pipe, scratch)
    task.note_progress = partial(worker.notify, messages.SAVED)
    with open(control, "rb") as orders, swallow(EOFError, ConnectionError):
        worker.notify(messages.STARTED)
        while True:
            method, *arguments = pickle.load(orders)
            getattr(worker, method)(*arguments)
            del arguments


def _give_stacks_when_asked(dumps: DumpFile) -> None:
    """The thread runs no code between two questions, so a task's profiles, mocks and finalizers never meet it."""

    def serve() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are for the task's threads.
        while True:
            signal.sigwait([QUESTION_SIGNAL])
            dumps.answer_if_asked()

    signal.signal(QUESTION_SIGNAL, lambda *_: None)  # It would kill, if a task let it through.
    signal.pthread_sigmask(signal.SIG_BLOCK, [QUESTION_SIGNAL])
    # `threading` does not list such a thread, so a task that joins all threads does not wait for it.
    _thread.start_new_thread(serve, ())


class _LoadedWork(NamedTuple):
    fn: Callable[[Any], Any]
    batched: bool
    dumps: Callable[[object], bytes]  # the pickler of its results
    folder: int  # a descriptor of the folder in which its tasks start
    watcher: "Watcher | None"


class _Worker:
    """The pool calls `load`, `run` and `forget`."""

    def __init__(self, control: int, pipe: int, scratch: int) -> None:
        self._control = control
        self._pipe = pipe
        self._scratch = scratch
        self._loaded: dict[int, _LoadedWork] = {}
        self._meter = PeakMeter()
        self._gpu = OwnGpu(self.notify)
        self._preload = library.hide()
        self._switch: Switch | None = None
        self._has_run = False
        self._last_load = 0.0
        self._forked = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_forked", True))

    def load(self, work: Work, log: str | None) -> None:
        sys.path[:] = dict.fromkeys(adopted_path(work.path) + sys.path)
        sys.argv[:] = work.argv
        if self._switch and not work.is_watched:
            self._switch.turn(False)
        try:
            if not self._loaded:
                self._output = TaskOutput(self._scratch, log)
            self._enter(work)
            fn, watcher = _load(work, self._watcher)
            folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))  # where setup has left us
        except NodewiseError as error:
            self._send_at_once(UNPREPARED, dump_task_error(error.with_traceback(None)))
            return
        self._loaded[work.number] = _LoadedWork(
            fn, work.batched, result_pickler(work.main_classes), folder, watcher
        )
        if work.needs.gpus_per_task:
            self._gpu.give()
        self._output.mark("setup")
        self._last_load = time.monotonic()
        self._meter.read()
        self.notify(messages.READY)

    def _watcher(self) -> "Watcher":
        from ..reads import watcher

        # The pool starts another worker. A new one stays, or a file that never rests would stop the map.
        is_new = not self._has_run and time.monotonic() < self._last_load + _NEW_FOR
        if not is_new and watcher.keeps_an_old_file():
            sys.exit()
        self._switch = self._switch or watcher.Switch(watcher.source(self._preload))
        self._switch.turn(True)
        return watcher.Watcher(self._switch.source)

    def _loaded_for_parcel(self, number: int) -> _LoadedWork:
        self._has_run = True
        loaded = self._loaded[number]
        if self._switch:
            self._switch.turn(bool(loaded.watcher))
        if loaded.watcher:
            loaded.watcher.begin_parcel()
        return loaded

    def forget(self, number: int) -> None:
        os.close(self._loaded.pop(number).folder)
        unpacking.forget(number)
        gc.collect()  # its setup may hold a GPU's memory

    def run(self, number: int, deadline: float, indexes: Sequence[int], items: Sequence[bytes]) -> None:
        """Start no task but the first after `deadline`: the pool then gives the rest to other workers."""
        unpacking.switch_to(number)
        fn, batched, dumps, folder, watcher = self._loaded_for_parcel(number)
        run_task = _run_batch if batched else _run_item
        what = "the batch from item" if batched else "item"
        clock = time.monotonic
        unfinished_saves = exit_hooks.pending()
        start = clock()
        for index, item in zip(indexes, items, strict=True):
            try:
                os.fchdir(folder)
                answer = run_task(fn, item, dumps, watcher)
                status = DONE
            except BaseException as error:
                answer = dump_task_error(error, dumps, output=self._output.last())
                status = NO_MEMORY if _ran_out_of_memory(error) else RAISED
                if watcher:
                    watcher.note_failure()
            if self._forked:  # The task has forked, and its child has come back here.
                os._exit(status)
            if status != DONE or self._gpu.is_given:
                status, answer = self._check_gpu(status, answer)
            if task.was_told:
                answer = _wind_up()
                status = STOPPED
            elif unfinished_saves:
                status, answer = self._finish_saves(status, answer, dumps)
            if self._output.needs_mark:
                self._output.mark(f"{what} {index}")
            seconds = clock() - start
            peak = self._meter.read() if seconds > _MEASURED else 0
            answer = ANSWER.pack(status, start, seconds, peak, len(answer)) + answer
            try:
                written = os.write(self._pipe, answer)
            except BlockingIOError:
                written = 0
            if written < len(answer):
                self._send(answer, written)
            # The clock is read after the answer is written. So if the pool has seen no answer by the deadline,
            # the next task does not start here.
            start = clock()
            if start > deadline or status in (STOPPED, BROKE):
                break
        self.notify(messages.FINISHED)

    def _check_gpu(self, status: int, answer: bytes) -> tuple[int, bytes]:
        """A task that has raised keeps its own error."""
        fault = self._gpu.fault(has_raised=status != DONE)
        if fault is None:
            return status, answer
        if status == DONE:
            answer = dump_task_error(fault, output=self._output.last())
        return BROKE, answer

    def _finish_saves(
        self, status: int, answer: bytes, dumps: Callable[[object], bytes]
    ) -> tuple[int, bytes]:
        """A task is done only when its saves are committed and mirrored. One that has raised keeps its own error."""
        try:
            exit_hooks.run_before_shutdown()
        except Exception as error:
            if status == DONE:
                status = RAISED
                answer = dump_task_error(error, dumps, output=self._output.last())
            else:
                self._warn(f"a task has failed, and so has its last save: {error}")
        gc.collect()  # a cycle would keep the copy of the state, and the claim on its folder
        return status, answer

    def notify(self, what: int) -> None:
        os.write(self._control, bytes([what]))

    def _enter(self, work: Work) -> None:
        try:
            os.chdir(work.folder)
        except OSError as error:
            problem = f"a worker cannot enter the caller's folder {work.folder} ({error.strerror})"
            if work.needs_folder:
                raise NodewiseError(f"{problem}. Start from a folder that all nodes share.") from None
            self._warn(f"{problem}, so its tasks start in {os.getcwd()}. Give them absolute paths.")

    def _warn(self, message: str) -> None:
        self._send_at_once(NOTICE, message.encode(errors="replace"))

    def _send_at_once(self, status: int, payload: bytes) -> None:
        self._send(ANSWER.pack(status, 0, 0, 0, len(payload)) + payload)
        self.notify(messages.READ_NOW)

    def _send(self, data: bytes, written: int = 0) -> None:
        """The rest of an answer that did not fit into the pipe."""
        rest = memoryview(data)[written:]
        poll = select.poll()
        poll.register(self._pipe, select.POLLOUT)
        while rest:
            self.notify(messages.READ_NOW)
            poll.poll()
            with swallow(BlockingIOError):
                rest = rest[os.write(self._pipe, rest) :]


@contextlib.contextmanager
def importing_user_code() -> Iterator[None]:
    global importing
    importing = True
    try:
        yield
    finally:
        importing = False


def _load(work: Work, new_watcher: "Callable[[], Watcher]") -> "tuple[Callable[[Any], Any], Watcher | None]":
    watcher = new_watcher() if work.is_watched else None
    try:
        with importing_user_code():
            program = unpacking.begin(work.number, work.functions, bool(work.needs.gpus_per_task))
            fn, setup = program.open(work.functions)
    except unpacking.ValuesDiffer:
        raise
    except BaseException as error:
        raise cannot_load("function", error) from error
    if setup and work.may_watch and not watcher:  # It is an executor's, whose later maps may be watched.
        watcher = new_watcher()
    if watcher:
        watcher.note_import()
    try:
        fn = program.prepare(fn, setup)
    except BaseException as error:
        from ..._base.text import error_line

        raise NodewiseError(f"setup failed: {error_line(error)}") from error
    if watcher:
        watcher.note_setup(fn)
        if not work.is_watched:
            watcher.pass_on()
    return fn, watcher if work.is_watched else None


def _run_item(
    fn: Callable[[Any], Any], data: bytes, dumps: Callable[[object], bytes], watcher: "Watcher | None"
) -> bytes:
    """The pickle of the result, for the pickle of an item."""
    try:
        item = pickle.loads(data)
    except Exception as error:
        raise cannot_load("item", error) from error
    unpacking.seed_task(data)
    result, trailer = watcher.run(item) if watcher else (fn(item), b"")
    try:
        return dumps(result) + trailer
    except Exception as error:
        raise _cannot_pickle(result, error) from None


def _run_batch(
    fn: Callable[[Any], Any], data: bytes, dumps: Callable[[object], bytes], watcher: "Watcher | None"
) -> bytes:
    """As `_run_item`, for a task that is a list of items' pickles and gives a list of results' pickles."""
    pickles = pickle.loads(data)
    try:
        items = list(map(pickle.loads, pickles))
    except Exception as error:
        raise cannot_load("item", error) from error
    unpacking.seed_task(pickles[0])
    if watcher:
        results, trailers = watcher.run_batch(items, lambda: _one_for_each(fn(items), len(pickles)))
    else:
        results, trailers = _one_for_each(fn(items), len(pickles)), [b""] * len(pickles)
    try:
        return pickle.dumps(list(map(bytes.__add__, map(dumps, results), trailers)), PROTOCOL)
    except Exception as error:
        raise _cannot_pickle(results[0], error) from None


def _one_for_each(result: Any, count: int) -> list[Any]:
    """What a batch's function has returned, as a list of `count` results."""
    if isinstance(result, tuple):
        raise NodewiseError(
            "with batch_size, fn returned a tuple, which may hold columns or one result per item. For columns, "
            "return list(zip(*columns)). Otherwise return a list."
        )
    # Going through a mapping or a data frame gives its keys, which may happen to be as many as the items.
    has_keys = hasattr(result, "keys") or hasattr(result, "columns")
    if has_keys or not hasattr(result, "__len__") or isinstance(result, str | bytes | Set):
        got = f"a {type(result).__name__}"
    else:
        results = list(result)
        if len(results) == count:
            return results
        got = f"{len(results)} results"
    raise NodewiseError(
        f"with batch_size, fn must return a list with one result per item, but for {count} "
        f"item(s) it returned {got}."
    )


def _cannot_pickle(result: object, error: Exception) -> NodewiseError:
    from ..._base.text import error_line

    return NodewiseError(
        f"its result, a {type(result).__name__}, cannot be pickled ({error_line(error)}). Return plain data, or "
        "write a file and return its path."
    )


def _ran_out_of_memory(error: BaseException) -> bool:
    """The kernel kills the largest process, which may be a command that the task ran."""
    status = vars(error).get("returncode")
    return isinstance(status, int) and status in _SIGKILLED


def _wind_up() -> bytes:
    """The answer for a task that was told to stop. What it returned may be only a part of its result."""
    problem = NodewiseError("it was told to stop, by a signal to its worker.")
    try:
        exit_hooks.run_before_shutdown()  # a save may still be on its way to the disk
    except Exception as error:
        problem.__cause__ = error
    return dump_task_error(problem)
