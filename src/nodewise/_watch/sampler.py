"""A thread in each rank that copies torch's counts of collectives into the rank's counters.

DDP makes its collectives in C++, so only torch can count them. Where it does not tell, the rank is watched by
nodewise's own calls alone. That the thread runs at all shows that the GIL is free. It also gives the rank's stacks.
"""

import atexit
import os
import random
import sys
import threading
import time
from typing import Any

from .._base.debug import swallow
from .._base.python_internals import main_thread_frame
from .._base.stack_dumps import DumpFile
from .._devices import accelerators, torch_private
from .._devices.protocol import Accelerator, GroupCounts
from . import progress

_PERIOD = 0.1  # seconds, on average. It varies, so that it cannot keep time with the steps.
_IN_TORCH = f"{os.sep}torch{os.sep}"
# So many collectives show that steps are being made. DDP's constructor makes fewer for most models.
_SURELY_STEPPING = 12
_REDUCTIONS_OF_A_STEP = 2  # So many end the first step.


def start(dumps: DumpFile) -> None:
    over = threading.Event()
    pid = os.getpid()
    thread = threading.Thread(target=_Sampler().run, args=(over, dumps), name="nodewise-sampler", daemon=True)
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

    def run(self, over: threading.Event, dumps: DumpFile) -> None:
        dice = random.Random()
        before = time.monotonic()
        progress.put(sampled=before)
        while not over.wait(dice.uniform(0.5, 1.5) * _PERIOD):
            now = time.monotonic()
            dumps.answer_if_asked()
            with swallow(Exception):  # torch may be half imported, or its group half destroyed.
                self._look(sys.modules.get("torch.distributed"), min(now - before, 3 * _PERIOD))
            progress.put(sampled=now, sampler_cpu=time.thread_time())
            before = now

    def _look(self, dist: Any, seconds: float) -> None:
        if dist and dist.is_initialized():
            progress.put(is_joining=False)
            self._sample(dist.group.WORLD, seconds)
        else:  # With `device_id`, NCCL connects before the group counts as started.
            is_joining = bool(dist) and _main_thread_waits(is_pending=False)
            progress.put(is_joining=is_joining, in_torch=is_joining, is_device_late=False)

    def _sample(self, group: Any, seconds: float) -> None:
        accelerator = accelerators.of_group(group)
        counts = accelerator.collective_counts()
        issued = accelerator.collectives_begun(group) or 0
        completed = _completed(accelerator, counts)
        if not progress.has_stepped() and completed != progress.own().completed:
            self._look_for_a_step(accelerator.finished_collectives(), issued)
        if accelerator.is_asynchronous:
            self._sample_device(counts, issued, group.size())
        else:
            self._sample_host(counts, issued, seconds)
        progress.put(completed=completed, begun=_begun_on_host())

    def _sample_host(self, counts: list[GroupCounts], issued: int, seconds: float) -> None:
        is_waiting = _main_thread_waits(any(count.begun > count.ended for count in counts))
        if is_waiting and progress.own().state == progress.COMPUTE:
            self._waited += seconds
        progress.put(issued=issued, in_torch=is_waiting, torch_seconds=self._waited)

    def _sample_device(self, counts: list[GroupCounts], issued: int, world_size: int) -> None:
        """A collective is nearly always pending here. That says who waits in a stall, and nothing about time."""
        pending = [count for count in counts if count.begun > count.ended]
        is_timed = any(count.started >= 0 for count in counts)
        is_late = is_timed and bool(pending) and all(count.started <= count.ended for count in pending)
        if counts:
            # Hosts run ahead by different amounts, so their own counts would single out a healthy rank.
            issued = max(0, counts[0].started, counts[0].ended)
        is_waiting = not is_late and (bool(pending) or _main_thread_waits(is_pending=False))
        progress.put(issued=issued, in_torch=is_waiting, is_device_late=is_late, runs_ahead=world_size > 1)

    def _look_for_a_step(self, names: list[str] | None, issued: int) -> None:
        """Setting up takes broadcasts, gathers and a few barriers. Steps take reductions, or ever more calls."""
        if names is None:
            reductions = 0
            calls = issued
        else:
            # NCCL's barrier is an all-reduce, with the name all_reduce_barrier.
            reductions = sum("reduce" in name and "barrier" not in name for name in names)
            reductions = max(0, reductions - progress.own_reductions())
            calls = sum("broadcast" not in name for name in names)
        if calls - progress.own_reductions() >= _SURELY_STEPPING:
            reductions += _REDUCTIONS_OF_A_STEP
        for _ in range(min(_REDUCTIONS_OF_A_STEP, reductions - self._reductions)):
            progress.tick(progress.REDUCTION)
        self._reductions = max(self._reductions, reductions)


def _completed(accelerator: Accelerator, counts: list[GroupCounts]) -> int:
    """In all of this rank's groups. Where torch keeps no record, those that have begun must do."""
    completed = sum(max(0, count.ended) for count in counts)
    if not counts:
        for group in torch_private.process_groups():
            with swallow(RuntimeError):  # Some backends keep no count.
                completed += accelerator.collectives_begun(group) or 0
    if accelerator.is_asynchronous:  # Such a job's tensors on the CPU go through gloo.
        completed += sum(max(0, count.ended) for count in accelerators.CPU.collective_counts())
    return completed


def _begun_on_host() -> int:
    """gloo's record has no sends and receives, but its groups number them with their collectives."""
    begun = 0
    for group in torch_private.process_groups():
        with swallow(RuntimeError, ValueError):  # Some backends keep no count.
            accelerator = accelerators.of_group(group)
            if not accelerator.is_asynchronous:
                begun += accelerator.collectives_begun(group) or 0
    return begun


def _main_thread_waits(is_pending: bool) -> bool:
    """gloo can finish collectives out of order, and then seems to have one pending. So the frame must fit too."""
    frame = main_thread_frame()
    if frame is None:
        return False
    code = frame.f_code
    if code.co_filename.endswith(torch_private.COLLECTIVES_FILE):
        return True
    return is_pending and (_IN_TORCH in code.co_filename or "wait" in code.co_names)
