"""One node's workers: starts them as they are needed, feeds them, and replaces those that die."""

import math
import selectors
import socket
import time
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from ..._base.debug import debug, swallow
from ..._base.errors import NodewiseError, TimedOut, shortage
from ..._base.own_folders import ForeignFolder, make_own_folder
from ..._base.processes import Reaper
from .. import messages, policy, sizes
from ..messages import (
    ID,
    ITEM,
    UNPREPARED,
    WORK,
    Alone,
    Report,
    Slots,
    Task,
    TaskId,
    Work,
    unstarted,
)
from ..payloads import dump_task_error
from .gpu_health import GpuHealth
from .outcomes import Ending, Outcomes
from .process import WorkerProcess, stacks_of
from .sessions import Sessions

_LEASE = 2.5 * policy.BATCH_SECONDS  # after this, what a worker has not started is taken back
_TICK = 0.05
_QUICK_TICK = 0.002  # while a worker is being ended
_SURVEY_SECONDS = 0.5  # between looks at the tasks that have run at least that long
_SLOW_SETUP = 5.0  # after this, other nodes may take the tasks that wait for it
_BATCH_BYTES = 4 << 20
_FALSE_STARTS = 3  # in a row, by one worker
_TOO_MANY = "Lower workers_per_node, or raise `ulimit -n` and -u"


class _Stop(NamedTuple):
    """What is to happen to the tasks of a cancelled work."""

    deadline: float  # when they are ended
    warn: bool  # whether they are told to stop before that


class _FailedSetup(NamedTuple):
    work: int
    worker: int
    error: bytes


class Pool:
    """The `Engine` for this machine."""

    def __init__(self, work: Work, slots: Slots) -> None:
        self._slots = slots
        self.size = slots.size
        self._base = work  # every worker loads this one first
        self._works = {work.number: work}  # those whose tasks may start
        self._stops: dict[int, _Stop] = {}  # for each cancelled work
        self._workers: dict[int, WorkerProcess] = {}
        # Workers that are being ended. Each keeps its slot until it is gone.
        self._ending: dict[int, Generator[None, None, None]] = {}
        self._surveying: Iterator[None] | None = None
        self._false_starts = [0] * slots.size
        self._pace = 1  # how many tasks make a batch
        self._checked = self._surveyed = time.monotonic()
        self._exclusive = False  # whether a task has the node to itself, or is waiting for that
        self._unprepared: list[_FailedSetup] = []
        self._saved: list[TaskId] = []
        self._active: tuple[tuple[TaskId, float], ...] = ()
        self._stacks: tuple[tuple[TaskId, str], ...] | None = None
        self._gpus = GpuHealth(slots)
        self._outcomes = Outcomes(slots, self._gpus, self._workers.values())
        self._sessions = Sessions()
        self._reaper = Reaper()
        self._selector = selectors.DefaultSelector()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)

    @property
    def demand(self) -> int:
        return 4 * self._slots.size * self._pace

    @property
    def has_stopped(self) -> bool:
        return not (self._works or self._workers or self._ending)

    def wake(self) -> None:
        with swallow(OSError):
            self._waker.send(b"!")

    def add(self, work: Work) -> None:
        if self._works:
            self._works[work.number] = work

    def cancel(self, number: int, grace: float, warn: bool = True) -> None:
        self._works.pop(number, None)
        before = self._stops.get(number, _Stop(math.inf, False))
        self._stops[number] = _Stop(min(before.deadline, time.monotonic() + grace), warn or before.warn)
        self._checked = 0.0  # The next step looks at every worker, without waiting.

    def stop(self, grace: float, warn: bool = True) -> None:
        """Cancel every work. Step on until `has_stopped`."""
        for number in [*self._works, *self._stops]:
            self.cancel(number, grace, warn)

    def ask_for_stacks(self) -> None:
        self._surveying = self._surveying or self._gather_stacks()

    def give_back(self, queue: deque[Task], report: Report) -> list[Task]:
        """Take out the waiting tasks that cannot start here now."""
        room = max(0, self.size - report.running - report.blocked)
        return [queue.pop() for _ in range(len(queue) - room)]

    def step(self, queue: deque[Task]) -> list[Report]:
        self._hand_out(queue)
        hurried = self._ending or self._surveying or not self._checked or self._outcomes.ready
        for key, events in self._selector.select(_QUICK_TICK if hurried else _TICK):
            if key.data is None:
                self._woken.recv(4096)
            else:
                self._listen(key.data, events)
        now = time.monotonic()
        if now > self._checked + _TICK / 2:
            self._checked = now
            for worker in list(self._workers.values()):
                self._check(worker, now)
            if now > self._surveyed + _SURVEY_SECONDS:
                self._survey(now)
        if self._ending:
            self._ending = {number: steps for number, steps in self._ending.items() if _advance(steps)}
        self._outcomes.put_back(queue)
        self._hand_out(queue)  # before the caller spends time on the results
        if self._surveying and not _advance(self._surveying):
            self._surveying = None
        return [self._report(now)]

    def finish(self, grace: float) -> Iterator[Report]:
        try:
            self.stop(grace)
            while not self.has_stopped:
                yield from self.step(deque())
        finally:
            for worker in self._workers.values():
                worker.kill()
                worker.close()
            for steps in self._ending.values():
                steps.close()
            for thing in self._reaper, self._selector, self._woken, self._waker:
                thing.close()

    def _report(self, now: float) -> Report:
        running = ready = slow = 0
        for worker in self._workers.values():
            running += worker.busy
            ready += not worker.loading
            slow += worker.loading is not None and now > worker.since + _SLOW_SETUP
        if self._exclusive:
            usable = max(1, running)
        elif slow:
            usable = ready
        else:
            usable = self.size - len(self._gpus.resting())
        self._gpus.name_idle(now, is_ending=not self._works)
        if self._active:
            doing = {worker.doing for worker in self._workers.values()}
            self._active = tuple((id, start) for id, start in self._active if id in doing)
        report = Report(
            self._slots,
            time.monotonic(),
            self._outcomes.take(),
            running,
            active=self._active,
            blocked=self.size - usable,
            saved=tuple(self._saved),
            notices=(*self._outcomes.notices, *self._gpus.notices),
            stacks=self._stacks,
        )
        self._saved.clear()
        self._outcomes.notices.clear()
        self._gpus.notices.clear()
        self._stacks = None
        return report

    def _hand_out(self, queue: deque[Task]) -> None:
        self._refuse(queue)
        workers = self._workers.values()
        self._exclusive = any(worker.alone and worker.busy for worker in workers)
        if not queue or self._exclusive:
            return
        if _must_run_alone(queue[0]) and not self._clear_the_node():
            return
        # This many tasks wait, for which no worker is getting ready.
        unserved = 1 if self._exclusive else len(queue)
        unserved -= sum(worker.loading is not None for worker in workers)
        for worker in workers:
            if worker.busy or worker.loading or worker.told:
                continue
            work = self._next_work(queue)
            if work is None:
                return
            if work.number in worker.loaded:
                unserved -= self._start_batch(worker, queue)
            elif unserved > 0:
                unserved -= 1
                worker.load(work)
            if worker.unsent:
                self._watch(worker)
        if unserved > 0:
            self._start_workers(unserved)

    def _next_work(self, queue: deque[Task]) -> Work | None:
        """The work of the first task in the queue, if that task may start now."""
        if not queue or (_must_run_alone(queue[0]) and not self._exclusive):
            return None
        return self._works.get(queue[0][ID][WORK])

    def _start_batch(self, worker: WorkerProcess, queue: deque[Task]) -> int:
        """Returns how many tasks it has got."""
        worker.alone = _must_run_alone(queue[0])
        pace = 1 if self._base.one_task_each else self._pace
        count = min(pace, policy.fair_share(len(queue), 1, self.size))
        tasks = policy.take_batch(queue, max(1, count), _BATCH_BYTES)
        worker.start_batch(tasks, _LEASE)
        return len(tasks)

    def _start_workers(self, most: int) -> None:
        if len(self._workers) + len(self._ending) < self.size:
            taken = self._workers.keys() | self._ending.keys() | self._gpus.resting()
            vacant = sorted(set(range(self.size)) - taken)
            for number in vacant[:most]:
                self._start(number)

    def _refuse(self, queue: deque[Task]) -> None:
        """Answer for tasks that cannot run here: one for each failed setup, and those of cancelled works."""
        for failed in self._unprepared:
            if queue and failed.work in (self._base.number, queue[0][ID][WORK]):
                id, _ = queue.popleft()
                self._outcomes.ready.append(unstarted(id, UNPREPARED, failed.worker, failed.error))
        self._unprepared.clear()
        while queue and queue[0][ID][WORK] not in self._works:
            id, _ = queue.popleft()
            self._outcomes.ready.append(unstarted(id))

    def _clear_the_node(self) -> bool:
        """End all workers but one as they fall idle, since they too hold memory. Says whether that is done."""
        self._exclusive = True
        for worker in list(self._workers.values()):
            if len(self._workers) > 1 and not worker.busy:
                self._end(worker)
        return not self._ending and not any(worker.busy for worker in self._workers.values())

    def _start(self, number: int, slots: Slots | None = None) -> None:
        try:
            if self._base.log_dir:
                make_own_folder(Path(self._base.log_dir))
            worker = WorkerProcess(
                slots or self._slots, number, self._base.log_dir, self._reaper, self._base.may_watch
            )
        except ForeignFolder as error:
            packed = dump_task_error(error.with_traceback(None))
            self._unprepared.append(_FailedSetup(self._base.number, number, packed))
        except OSError as error:
            advice = "Check log_dir" if error.filename and not shortage(error) else _TOO_MANY
            problem = NodewiseError(f"cannot start worker {number}: {error}. {advice}.")
            self._unprepared.append(_FailedSetup(self._base.number, number, dump_task_error(problem)))
        else:
            self._workers[number] = worker
            self._selector.register(worker.control, selectors.EVENT_READ, worker)
            worker.load(self._base)
            self._watch(worker)

    def _watch(self, worker: WorkerProcess) -> None:
        events = selectors.EVENT_READ
        if worker.unsent:
            events |= selectors.EVENT_WRITE
        self._selector.modify(worker.control, events, worker)

    def _listen(self, worker: WorkerProcess, ready: int) -> None:
        if ready & selectors.EVENT_WRITE:
            worker.flush()
            self._watch(worker)
        events = worker.events()
        if events is None:
            self._end(worker, died=True)
            return
        if messages.SAVED in events:
            self._saved.append(worker.batch[0][ID] if worker.batch else worker.latest)
        if messages.GPU_USED in events:
            self._gpus.note_use(worker.number)
        elif messages.GPU_IDLE in events:
            self._gpus.note_idle(worker.number, time.monotonic())
        self._outcomes.collect(worker)
        worker.started |= messages.STARTED in events
        if worker.loading and worker.problem:
            self._unprepared.append(_FailedSetup(worker.loading.number, worker.number, worker.problem))
            worker.loading = None
            self._end(worker)
        elif worker.loading and messages.READY in events:
            worker.loaded.add(worker.loading.number)
            worker.loading = None
            self._false_starts[worker.number] = 0
        elif messages.FINISHED in events:
            worker.busy = False
            self._pace = policy.next_pace(self._pace, worker.succeeded, worker.spent)
            self._outcomes.take_back(worker, keep=0)
            if worker.told or not self._works or self._base.one_task_each:
                self._end(worker)

    def _check(self, worker: WorkerProcess, now: float) -> None:
        """`now` was read before the answers are, which is what makes it safe to take tasks back."""
        if worker.has_ended():  # its children may still hold its socket open
            self._end(worker, died=True)
            return
        if worker.busy:
            self._outcomes.collect(worker)
            if now > worker.deadline and len(worker.batch) > 1:
                self._pace = 1
                self._outcomes.take_back(worker, keep=1)
        doing = worker.doing
        if doing is None:
            self._check_idle(worker)
        elif doing[WORK] in self._works:
            limit = self._works[doing[WORK]].task_timeout
            if worker.batch and not limit:
                limit = sizes.size_of(worker.batch[0][ITEM]).timeout
            if worker.batch and limit and now > worker.since + limit:
                self._end(worker, overdue=TimedOut(f"it timed out, after task_timeout={limit:g} s."))
        else:
            self._check_cancelled(worker, self._stops[doing[WORK]], now)

    def _check_idle(self, worker: WorkerProcess) -> None:
        if not self._works:
            self._end(worker)
            return
        for number in worker.loaded - self._works.keys():
            worker.loaded.remove(number)
            worker.send("forget", number)

    def _check_cancelled(self, worker: WorkerProcess, stop: _Stop, now: float) -> None:
        if worker.loading:  # It has nothing to save, but other works may still have a use for it.
            if not self._works or now > worker.since + _SLOW_SETUP:
                self._end(worker)
        elif now >= stop.deadline:
            self._end(worker)
        elif stop.warn and not worker.told:
            worker.ask_to_stop()

    def _survey(self, now: float) -> None:
        self._outcomes.kills.look()
        slow = [worker for worker in self._workers.values() if now > worker.since + _SURVEY_SECONDS]
        self._active = tuple((worker.doing, worker.since) for worker in slow if worker.doing)
        for worker in slow:
            if worker.batch:
                worker.peak = max(worker.peak, self._sessions.memory(worker.pid))
        self._surveyed = now + 50 * (time.monotonic() - now)  # on a crowded node, look less often

    def _gather_stacks(self) -> Iterator[None]:
        self._stacks = yield from stacks_of(self._workers)

    def _end(self, worker: WorkerProcess, died: bool = False, overdue: TimedOut | None = None) -> None:
        """Any answer that comes after this is ignored: SIGTERM may have cut its task short."""
        if died:
            self._outcomes.collect(worker)
        self._selector.unregister(worker.control)
        del self._workers[worker.number]
        steps = self._ending_steps(worker, died, overdue)
        self._ending[worker.number] = steps
        next(steps)

    def _ending_steps(
        self, worker: WorkerProcess, died: bool, overdue: TimedOut | None
    ) -> Generator[None, None, None]:
        try:
            seconds = time.monotonic() - worker.since
            stack = ""
            if died:
                stack = yield from worker.last_stack()
            elif overdue:
                stack = yield from worker.stack(is_ending=True)
            output = worker.output()
            if worker.doing is None:
                yield from worker.dismiss()
            else:
                yield from worker.terminate(self._sessions)
            yield
            if messages.SAVED in (worker.events() or b""):
                self._saved.append(worker.latest)
        finally:
            code, how = worker.kill()
            worker.close()
        if died or overdue:
            why = "its task timed out" if overdue else f"it {how}"
            debug(f"worker {worker.number} is retired, because {why}")
        if worker.batch:
            self._outcomes.add_cut_short(worker, Ending(died, overdue, code, how, seconds, stack, output))
        elif worker.loading and died:
            self._note_false_start(worker.loading, worker.number, how, stack)

    def _note_false_start(self, work: Work, worker: int, how: str, stack: str) -> None:
        self._false_starts[worker] += 1
        count = self._false_starts[worker]
        if count >= _FALSE_STARTS:
            cause = NodewiseError(f"a worker {how} while it loaded the function or ran setup, {count} times.")
            self._unprepared.append(_FailedSetup(work.number, worker, dump_task_error(cause, stack=stack)))


def _must_run_alone(task: Task) -> bool:
    return type(task[ITEM]) is Alone


def _advance(steps: Iterator[None]) -> bool:
    """Take one step, and say whether there are more."""
    return next(steps, False) is None
