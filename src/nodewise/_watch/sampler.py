"""A thread in each rank that copies torch's counts of collectives into the rank's counters.

DDP makes its collectives in C++, so only torch can count them. Where it does not tell, the rank is watched by
nodewise's own calls alone. That the thread runs at all shows that the GIL is free.
"""

import atexit
import os
import random
import sys
import threading
import time
from typing import Any

from .._base.debug import swallow
from .._devices import accelerators
from .._devices.torch_private import COLLECTIVES_FILE
from . import progress

_PERIOD = 0.1  # seconds, on average. It varies, so that it cannot keep time with the steps.
_IN_TORCH = f"{os.sep}torch{os.sep}"
# So many collectives show that steps are being made. DDP's constructor makes fewer for most models.
_SURELY_STEPPING = 12
_REDUCTIONS_OF_A_STEP = 2  # So many end the first step.


def start() -> None:
    over = threading.Event()
    pid = os.getpid()
    thread = threading.Thread(target=_Sampler().run, args=(over,), name="nodewise-sampler", daemon=True)
    thread.start()

    def stop() -> None:
        # A thread that is inside torch when Python ends would abort the process.
        if os.getpid() == pid:
            over.set()
            thread.join(1)

    atexit.register(stop)


class _Sampler:
    def __init__(self) -> None:
        self._reductions = 0  # those that have been counted towards the first step
        self._waited = 0.0  # seconds in torch's collectives

    def run(self, over: threading.Event) -> None:
        dice = random.Random()
        before = time.monotonic()
        progress.put(sampled=before)
        while not over.wait(dice.uniform(0.5, 1.5) * _PERIOD):
            now = time.monotonic()
            with swallow(Exception):  # torch may be half imported, or its group half destroyed.
                dist = sys.modules.get("torch.distributed")
                if dist and dist.is_initialized():
                    self._sample(dist.group.WORLD, min(now - before, 3 * _PERIOD))
                else:
                    progress.put(in_torch=False)
            progress.put(sampled=now)
            before = now

    def _sample(self, group: Any, seconds: float) -> None:
        accelerator = accelerators.of_group(group)
        issued = accelerator.collectives_begun(group) or 0
        counts = accelerator.collective_counts()
        is_pending = any(count.begun > count.ended for count in counts)
        # A host that runs ahead does not wait in the collective itself, so its frame would show nothing.
        is_waiting = (is_pending and accelerator.is_asynchronous) or _main_thread_waits(is_pending)
        if is_waiting and progress.own().state == progress.COMPUTE:
            self._waited += seconds
        completed = sum(max(0, count.ended) for count in counts) or issued
        if not progress.has_stepped() and completed != progress.own().completed:
            self._look_for_a_step(accelerator.finished_collectives(), issued)
        progress.put(issued=issued, completed=completed, in_torch=is_waiting, torch_seconds=self._waited)

    def _look_for_a_step(self, names: list[str] | None, issued: int) -> None:
        """Setting up takes broadcasts, gathers and a few barriers. Steps take reductions, or ever more calls."""
        if names is None:
            reductions = 0
            calls = issued
        else:
            reductions = sum("reduce" in name for name in names)
            calls = sum("broadcast" not in name for name in names)
        if calls >= _SURELY_STEPPING:
            reductions += _REDUCTIONS_OF_A_STEP
        for _ in range(min(_REDUCTIONS_OF_A_STEP, reductions - self._reductions)):
            progress.tick(progress.REDUCTION)
        self._reductions = reductions


def _main_thread_waits(is_pending: bool) -> bool:
    """gloo can finish collectives out of order, and then seems to have one pending. So the frame must fit too."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return False
    code = frame.f_code
    if code.co_filename.endswith(COLLECTIVES_FILE):
        return True
    return is_pending and (_IN_TORCH in code.co_filename or "wait" in code.co_names)
