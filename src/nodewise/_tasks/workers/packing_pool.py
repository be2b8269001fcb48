"""A pool whose tasks differ in size, and are packed into its CPUs, GPUs and memory.

Thread pools and CUDA read their variables only once, so a worker serves only tasks of the threads and GPUs that it was
started with. Idle workers are kept for the next task of their kind, until their place, GPUs or memory are needed.
"""

from collections import deque
from dataclasses import dataclass

from ..._base.debug import swallow
from .. import policy, sizes
from ..messages import ID, ITEM, UNPREPARED, WORK, Alone, Report, Size, Slots, Task, TaskId, Work, unstarted
from .pool import Pool
from .process import WorkerProcess

_LEAST_WINDOW = 128  # The next task is chosen among at least this many.


@dataclass
class _Claim:
    """The room of one task, from when it is chosen until its worker is idle or gone."""

    task: Task | None  # until it has started
    size: Size
    threads: int
    gpus: str


def pool_for(work: Work, slots: Slots) -> Pool:
    return PackingPool(work, slots) if slots.room else Pool(work, slots)


class PackingPool(Pool):
    def __init__(self, work: Work, slots: Slots) -> None:
        # Loose GPUs are entered as they are given.
        super().__init__(work, slots._replace(gpus=list(slots.gpus)))
        assert slots.room
        self._room = slots.room
        self._backlog = sizes.Backlog()
        self._claims: dict[int, _Claim] = {}  # by the number of the worker
        self._refused: list[tuple[TaskId, str]] = []
        self._resident: dict[int, tuple[float, int]] = {}  # since when a worker is idle, and what it holds

    @property
    def demand(self) -> int:
        return max(_LEAST_WINDOW, sizes.PATIENCE * self.size)

    def cancel(self, number: int, grace: float, warn: bool = True) -> None:
        super().cancel(number, grace, warn)
        cancelled = self._backlog.take_all(lambda task: task[ID][WORK] == number)
        for claim in self._claims.values():
            if claim.task and claim.task[ID][WORK] == number:
                cancelled.append(claim.task)
                claim.task = None
        self._outcomes.ready += [unstarted(id) for id, _ in cancelled]

    def give_back(self, queue: deque[Task], report: Report) -> list[Task]:
        return self._backlog.take_all() + policy.pop_left(queue, len(queue))

    def _report(self, now: float) -> Report:
        refused = tuple(self._refused)
        self._refused.clear()
        busy_cores = sum(worker.threads for worker in self._workers.values() if worker.busy)
        return super()._report(now)._replace(refused=refused, busy_cores=busy_cores)

    def _hand_out(self, queue: deque[Task]) -> None:
        self._answer_for_failed_setups()
        while queue and len(self._backlog) < self.demand:
            self._admit(queue.popleft())
        for number, claim in list(self._claims.items()):
            worker = self._workers.get(number)
            if not claim.task and number not in self._ending and not (worker and worker.busy):
                del self._claims[number]
        if self._backlog:
            self._choose_tasks()
        for number, claim in self._claims.items():
            if claim.task:
                self._bring_to_start(number, claim, claim.task)

    def _answer_for_failed_setups(self) -> None:
        for failed in self._unprepared:
            claim = self._claims.get(failed.worker)
            if claim and claim.task:
                self._outcomes.ready.append(
                    unstarted(claim.task[ID], UNPREPARED, failed.worker, failed.error)
                )
                claim.task = None
        self._unprepared.clear()

    def _admit(self, task: Task) -> None:
        id, payload = task
        problem = sizes.why_too_large(sizes.size_of(payload), [self._room], f"{self._slots.host} offers")
        if id[WORK] not in self._works:
            self._outcomes.ready.append(unstarted(id))
        elif problem:
            self._refused.append((id, problem))
        else:
            self._backlog.add(task, self._room_of(task))

    def _room_of(self, task: Task) -> Size:
        """Every task takes some memory, so that none fits beside one that takes all."""
        size = sizes.size_of(task[ITEM])
        return size._replace(memory=self._room.memory if type(task[ITEM]) is Alone else max(1, size.memory))

    def _choose_tasks(self) -> None:
        resting = self._gpus.resting()
        places = [
            number for number in range(self.size) if number not in self._claims and number not in resting
        ]
        held = {name for claim in self._claims.values() for name in claim.gpus.split(",")}
        held |= {name for number in resting for name in self._slots.gpus[number].split(",")}
        free = sizes.without(self._room, [claim.size for claim in self._claims.values()])
        has_chosen = False
        while places:
            loose = [name for name in self._slots.loose_gpus if name not in held]
            if self._slots.loose_gpus:
                free = free._replace(gpus=len(loose))
            task = self._backlog.take(free, self.size)
            if not task:
                break
            number, claim = self._place(task, places, loose)
            self._claims[number] = claim
            places.remove(number)
            held.update(claim.gpus.split(","))
            free = sizes.without(free, [claim.size])
            has_chosen = True
        if has_chosen:
            self._free_memory(places, free.memory)

    def _place(self, task: Task, places: list[int], loose: list[str]) -> tuple[int, _Claim]:
        """A worker of the task's kind, or else an empty place, or else that of the longest idle worker."""
        size = self._room_of(task)
        threads = sizes.threads_for(size, self._slots)
        idle = [self._workers[number] for number in places if number in self._workers]
        for worker in idle:
            names = _names(worker.gpus)
            has_gpus = not self._slots.loose_gpus or (len(names) == size.gpus and names.issubset(loose))
            if worker.threads == threads and has_gpus and not worker.told:
                return worker.number, _Claim(task, size, threads, worker.gpus)

        empty = sorted(set(places) - self._workers.keys(), key=self._ending.__contains__)
        number = empty[0] if empty else min(idle, key=lambda worker: worker.since).number
        gpus = self._slots.gpus[number]
        if self._slots.loose_gpus:
            in_use = {name for worker in idle for name in _names(worker.gpus)}
            unused_first = sorted(loose, key=in_use.__contains__)
            gpus = ",".join(name for name in loose if name in unused_first[: size.gpus])
        for worker in idle:
            if worker.number == number or _names(worker.gpus) & _names(gpus):
                self._end(worker)
        return number, _Claim(task, size, threads, gpus)

    def _free_memory(self, places: list[int], free: int) -> None:
        """End the idle workers that hold memory which tasks have asked for."""
        idle = [self._workers[number] for number in places if number in self._workers]
        for worker in sorted(idle, key=lambda worker: -worker.since):
            resident = self._memory_of(worker)
            if resident > free:
                self._end(worker)
            else:
                free -= resident

    def _memory_of(self, worker: WorkerProcess) -> int:
        import psutil

        since, resident = self._resident.get(worker.number, (0.0, 0))
        if since != worker.since:
            with swallow(psutil.Error):
                resident = psutil.Process(worker.pid).memory_info().rss
            self._resident[worker.number] = worker.since, resident
        return resident

    def _bring_to_start(self, number: int, claim: _Claim, task: Task) -> None:
        worker = self._workers.get(number)
        if not worker:
            # A worker that is being ended may still hold the memory of these GPUs.
            leaving = {name for other in self._ending for name in _names(self._slots.gpus[other])}
            if number not in self._ending and not leaving & _names(claim.gpus):
                self._slots.gpus[number] = claim.gpus
                self._start(number, self._slots._replace(threads=claim.threads))
            return
        if worker.loading:
            return
        work = self._works[task[ID][WORK]]
        if work.number in worker.loaded:
            claim.task = None
            worker.alone = type(task[ITEM]) is Alone
            worker.start_batch([task], 0.0)
        else:
            worker.load(work)
        if worker.unsent:
            self._watch(worker)


def _names(gpus: str) -> set[str]:
    return set(gpus.split(",")) - {""}
