"""One worker process, as its pool sees it.

What takes time is a generator, which the pool advances at each of its steps. So one worker never holds up the rest.
"""

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from operator import itemgetter
from pathlib import Path

from ..._base import stacks
from ..._base.debug import swallow
from ..._base.files import memory_file
from ..._base.own_folders import file_mode
from ..._base.pickling import PROTOCOL
from ..._base.processes import Reaper, end_tree, handles, how_it_ended, python_running
from ..._base.stack_dumps import DumpFile
from ..._devices.gpus import gpu_variables
from ..._placement.cpus import THREAD_POOLS
from ..._placement.detect import as_single_process
from ..messages import (
    ANSWER,
    BROKE,
    DONE,
    ID,
    INDEX,
    NOTICE,
    PEAK,
    SECONDS,
    SETUP,
    START,
    STOPPED,
    UNPREPARED,
    WORK,
    Outcome,
    Slots,
    Task,
    TaskId,
    Work,
)
from ..reads import library
from .output import QUESTION_SIGNAL, TAIL, last_output
from .sessions import Sessions

_STACK_SECONDS = 1.5
_LONGEST_STACK = 1 << 15  # characters
_TERM_SECONDS = 2.0  # between SIGTERM and SIGKILL
_EXIT_SECONDS = 10.0
# A task's stack is shown without the frames of these.
_OUR_FILES = "<string>", "/nodewise/_tasks/", "/nodewise/_base/stack_dumps.py", signal.__file__
_CRASH = "Fatal Python error"  # how the dump of a crash begins


class WorkerProcess:
    def __init__(
        self, slots: Slots, number: int, log_dir: str | None, reaper: Reaper, may_watch: bool = False
    ) -> None:
        self.number = number
        self.loaded: set[int] = set()  # the numbers of the works that it is ready for
        self.loading: Work | None = None
        self.started = False  # whether it has set up its handlers for signals
        self.busy = False  # whether it may still start a task of its batch
        self.alone = False  # whether that batch is a task that has the node to itself
        self.told = False  # to stop, or its GPU is broken. It takes no more tasks, since either would last.
        self.batch: deque[Task] = deque()  # not yet answered; the first is running
        self.since = time.monotonic()  # when that one, or the loading, started
        self.deadline = 0.0
        self.latest: TaskId = (0, SETUP)  # the first task of its latest batch
        self.peak = 0  # the most memory that its session was seen to hold during the running task
        self.succeeded = 0  # how many tasks of this batch
        self.spent = 0.0  # the seconds that this batch's tasks took
        self.notices: list[str] = []
        self.problem: bytes | None = None  # why it could not load a work
        self.broken_by: Task | None = None  # the task after which its GPU was of no more use
        self.unsent = memoryview(b"")
        self.threads = slots.threads
        self.gpus = slots.gpus[number]
        self._reaper = reaper
        self._buffer = bytearray()

        env = as_single_process(os.environ, slots.threads) | dict.fromkeys(THREAD_POOLS, str(slots.threads))
        env |= gpu_variables([name for name in self.gpus.split(",") if name])
        if may_watch:
            env |= library.preloading(env)
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self._scratch = ours.enter_context(open(memory_file(), "r+b", buffering=0))
            self.control, their_control = socket.socketpair()
            ours.enter_context(self.control).setblocking(False)
            theirs.enter_context(their_control)
            self._pipe, their_pipe = os.pipe()
            ours.callback(os.close, self._pipe)
            theirs.callback(os.close, their_pipe)
            os.set_blocking(self._pipe, False)
            self._dumps = DumpFile(self._scratch.fileno(), TAIL)
            self._dumps.erase()
            shared = their_control.fileno(), their_pipe, self._scratch.fileno()
            # A new interpreter, not a fork: thread pools and CUDA read their variables only once.
            self._popen = subprocess.Popen(
                [*python_running("_tasks.workers.worker", "main"), *map(str, shared)],
                env=env,
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                start_new_session=True,
            )
            self._files = ours.pop_all()
        self.pid = self._popen.pid
        reaper.watch(self.pid)
        if slots.mask:
            with swallow(AttributeError, OSError):
                os.sched_setaffinity(self.pid, slots.mask)
        self.log = log_dir and os.path.join(log_dir, f"{slots.host}-{self.pid}.log")
        self._made_log = False
        if self.log:
            # If this fails, the worker meets the same error when it opens the log, and reports it.
            with swallow(OSError):
                self.log = _new_log(Path(self.log))
                self._made_log = True

    @property
    def doing(self) -> TaskId | None:
        """The id of its running task or of its setup."""
        if self.loading:
            return self.loading.number, SETUP
        return self.batch[0][ID] if self.batch else None

    def load(self, work: Work) -> None:
        self.loading = work
        self.since = time.monotonic()
        if not self.gpus:  # Other tasks of the same work may have some.
            work = work._replace(needs=work.needs._replace(gpus_per_task=0))
        self.send("load", work, self.log)

    def start_batch(self, tasks: list[Task], lease: float) -> None:
        """After `lease` seconds it starts no more of them."""
        self.batch.extend(tasks)
        self.busy = True
        self.succeeded = 0
        self.spent = 0.0
        self.since = time.monotonic()
        self.deadline = self.since + lease
        self.latest = tasks[0][ID]
        indexes = [id[INDEX] for id, _ in tasks]
        self.send("run", self.latest[WORK], self.deadline, indexes, [item for _, item in tasks])

    def send(self, *message: object) -> None:
        """Never waits, since the process may be stopped. While there is `unsent`, call `flush` when it can write."""
        data = pickle.dumps(message, PROTOCOL)
        self.unsent = memoryview(bytes(self.unsent) + data if self.unsent else data)
        self.flush()

    def flush(self) -> None:
        try:
            self.unsent = self.unsent[self.control.send(self.unsent) :] or memoryview(b"")
        except BlockingIOError:
            pass
        except ConnectionError:  # its death is noticed in the usual way
            self.unsent = memoryview(b"")

    def events(self) -> bytes | None:
        """None if the process has ended."""
        try:
            return self.control.recv(4096) or None
        except BlockingIOError:
            return b""
        except ConnectionError:
            return None

    def answers(self) -> list[Outcome]:
        """What it has finished since the last call."""
        data = self._read_answers()
        outcomes: list[Outcome] = []
        failed = 0
        at = 0
        # Every task comes through this loop, so it has all that it needs at hand.
        end = len(data)
        head = ANSWER.size
        unpack = ANSWER.unpack_from
        answered = self.batch.popleft
        number = self.number
        while at + head <= end:
            status, start, seconds, peak, size = unpack(data, at)
            stop = at + head + size
            if stop > end:
                break
            payload = data[at + head : stop]
            at = stop
            if status != DONE:
                if not self._note_trouble(status, payload):
                    continue
                failed += 1
            outcomes.append((answered()[ID], status, number, start, seconds, payload, peak))
        del self._buffer[:at]
        if not outcomes:
            return outcomes
        self.succeeded += len(outcomes) - failed
        self.spent += sum(map(itemgetter(SECONDS), outcomes))
        self.since = outcomes[-1][START] + outcomes[-1][SECONDS]
        # What the pool has measured from outside belongs to the task that was running then.
        if self.peak > outcomes[0][PEAK]:
            outcomes[0] = (*outcomes[0][:PEAK], self.peak)
        self.peak = 0
        return outcomes

    def _note_trouble(self, status: int, payload: bytes) -> bool:
        """For an answer that is no success. Says whether it is a task's."""
        if status == NOTICE:
            self.notices.append(payload.decode())
            return False
        if status == UNPREPARED:
            self.problem = payload
            return False
        if status == BROKE:
            self.broken_by = self.batch[0]
        self.told |= status in (STOPPED, BROKE)
        return True

    def _read_answers(self) -> bytes:
        """All that is in the buffer, once its first answer is whole. So a large answer is copied only once."""
        buffer = self._buffer
        try:
            while more := os.read(self._pipe, 1 << 16):
                buffer += more
        except BlockingIOError:  # The pipe is empty, which is no error.
            pass
        if len(buffer) < ANSWER.size:
            return b""
        *_, first_size = ANSWER.unpack_from(buffer)
        return b"" if len(buffer) < ANSWER.size + first_size else bytes(buffer)

    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    def ask_to_stop(self) -> None:
        self.told = True
        self._popen.send_signal(signal.SIGUSR1)

    def output(self) -> str:
        return last_output(self._scratch.fileno(), self.log)

    def stack(self, *, is_ending: bool = False) -> Generator[None, None, str]:
        """Where it is now. Empty if it does not say. One that is to be ended anyway gets SIGQUIT at once."""
        dumps = self._dumps

        def has_answered() -> bool:
            return not dumps.is_asked() or self.has_ended()

        if self.started:
            dumps.ask()
            if not is_ending:
                self._popen.send_signal(QUESTION_SIGNAL)
                yield from _waiting(has_answered, _STACK_SECONDS)
            if dumps.is_asked():
                self._popen.send_signal(signal.SIGQUIT)
                yield from _waiting(has_answered, _STACK_SECONDS)
            # It is written a few bytes at a time, so we wait until the file has stopped growing.
            size = 0
            while size < dumps.size():
                size = dumps.size()
                yield
        return _shown(dumps.read())

    def last_stack(self) -> Generator[None, None, str]:
        """Where it crashed, for a process that has closed its socket."""
        yield from _waiting(self.has_ended, _TERM_SECONDS)
        # An answer to an earlier question may stand before it.
        _, title, rest = self._dumps.read().partition(_CRASH)
        return _shown(title + rest)

    def dismiss(self) -> Iterator[None]:
        """Let an idle worker exit by itself, which flushes the files that its tasks left open."""
        with swallow(OSError):
            self.control.shutdown(socket.SHUT_WR)
        return _waiting(self.has_ended, _EXIT_SECONDS if self.started else 0)

    def terminate(self, sessions: Sessions) -> Iterator[None]:
        """Send SIGTERM to what its task has started, and to the worker if its task has a handler, and wait."""
        if not self.started:
            return
        listens = not self.has_ended() and handles(self.pid, signal.SIGTERM)
        # A worker with no handler is stopped, and not yet killed. Its task must not go on as if its programs had
        # done their work, and those must not lose their pipes while they tidy up.
        self._popen.send_signal(signal.SIGTERM if listens else signal.SIGSTOP)
        yield
        sessions.terminate_followers(self.pid)

        def is_over() -> bool:
            answers = select.poll()
            answers.register(self._pipe, select.POLLIN)
            return (not listens or bool(answers.poll(0))) and not sessions.followers(self.pid)

        yield from _waiting(is_over, _TERM_SECONDS)

    def kill(self) -> tuple[int, str]:
        """End it and whatever it started. Gives its status, and says how it ended."""
        status = end_tree(self._popen, grace=0, session=self.started and self.doing is not None)
        self._reaper.forget(self.pid)
        how = how_it_ended(status)
        if status == -signal.SIGKILL:
            how += ", perhaps for lack of memory"
        if self._has_log():
            how += f" (its output is in {self.log})"
        return status, how

    def close(self) -> None:
        self._files.close()
        if self.log and self._made_log and not self._has_log():
            with swallow(OSError):
                os.unlink(self.log)

    def _has_log(self) -> bool:
        with swallow(OSError):
            return bool(self.log and os.path.getsize(self.log))
        return False


def stacks_of(workers: Mapping[int, WorkerProcess]) -> Generator[None, None, tuple[tuple[TaskId, str], ...]]:
    """Where each task and each setup is. `workers` is the pool's own table, which changes meanwhile."""
    # The dump is made at once, so it is that of this task, although another may have begun when it is read.
    asked = {
        worker: (worker.doing, worker.stack()) for worker in workers.values() if worker.doing is not None
    }
    found = []
    while asked:
        for worker, (doing, steps) in list(asked.items()):
            if workers.get(worker.number) is not worker:
                del asked[worker]
                continue
            try:
                next(steps)
            except StopIteration as end:
                found.append((doing, end.value))
                del asked[worker]
        yield
    return tuple(found)


def _shown(dump: str) -> str:
    return stacks.of_all_threads(dump[:_LONGEST_STACK], hidden=_OUR_FILES)


def _waiting(is_over: Callable[[], bool], limit: float) -> Iterator[None]:
    deadline = time.monotonic() + limit
    while not is_over() and time.monotonic() < deadline:
        yield


def _new_log(wanted: Path) -> str:
    """Create an empty log under this name, or a like one if it is taken. So no file or link of others is used."""
    path = wanted
    mode = file_mode(wanted.parent)
    while True:
        try:
            path.touch(mode, exist_ok=False)
        except FileExistsError:
            path = wanted.with_stem(f"{wanted.stem}-{os.urandom(4).hex()}")
        else:
            return str(path)
