"""What a pool knows of its workers' GPUs: tells a bad GPU from bad items, and finds those that stay idle.

A worker whose GPU is broken is replaced. If the GPU itself is at fault, each new worker fails at once, and would fail
much of the queue. So a GPU that fails twice in a row rests while another works, and its task is tried there.
"""

from collections import defaultdict

from ..._base.waiting import BackOff
from ..messages import Slots, TaskId

_FIRST_REST = 5.0
_LONGEST_REST = 600.0
_IDLE_SECONDS = 60.0


class GpuHealth:
    def __init__(self, slots: Slots) -> None:
        self.notices: list[str] = []
        self._gpus = slots.gpus
        self._failing: set[int] = set()  # the slots whose GPUs have failed since their last success
        self._rests: dict[int, BackOff] = defaultdict(lambda: BackOff(_FIRST_REST, _LONGEST_REST))
        # These are the tasks that were given back, each with the slot that failed.
        self._excused: dict[TaskId, int] = {}
        self._idle_since: dict[int, float] = {}
        self._used: set[int] = set()  # the slots whose GPUs need no warning, or no further one

    def resting(self) -> set[int]:
        return {slot for slot, rest in self._rests.items() if not rest.is_due()}

    def note_success(self, slot: int) -> None:
        self._failing.discard(slot)
        self._rests.pop(slot, None)

    def excuses(self, slot: int, task: TaskId) -> bool:
        """Note that this task has left the slot's GPU broken, and say whether that costs it no try."""
        has_failed_before = slot in self._failing
        self._failing.add(slot)
        suspect = self._excused.pop(task, slot)
        if suspect != slot:  # It breaks every GPU, so the first one was not at fault.
            self._rests.pop(suspect, None)
            return False
        if not has_failed_before or len(self._failing) == len(self._gpus):
            return False
        self._excused[task] = slot
        self._rests[slot].fail()
        self.notices.append(
            f"GPU {self._gpus[slot]} has failed under two workers in a row, so it rests while the others work. "
            "If it keeps failing, check it with `nodewise doctor`."
        )
        return True

    def note_use(self, slot: int) -> None:
        self._used.add(slot)
        self._idle_since.pop(slot, None)

    def note_idle(self, slot: int, now: float) -> None:
        if slot not in self._used:
            self._idle_since.setdefault(slot, now)

    def name_idle(self, now: float, *, is_ending: bool) -> None:
        """The first few tasks may just have had no use for a GPU, so the verdict waits for a while."""
        if not self._idle_since:
            return
        if not is_ending and now < min(self._idle_since.values()) + _IDLE_SECONDS:
            return
        slots = sorted(self._idle_since)
        names = ", ".join(self._gpus[slot] for slot in slots)
        self.notices.append(
            f"the tasks have imported torch, but left these GPUs idle: {names}. A device that the script chose at "
            "its top level was chosen where the map was called. Choose it inside the function, or in setup=."
        )
        for slot in slots:
            self.note_use(slot)
