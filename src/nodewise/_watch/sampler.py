"""A thread in each rank that copies torch's counts of collectives into the rank's counters.

DDP makes its collectives in C++, so only torch can count them. Its counters are private, and where they are missing
the rank is watched by nodewise's own calls alone. That the thread runs at all shows that the GIL is free.
"""

import atexit
import json
import os
import random
import sys
import threading
import time
from types import FrameType
from typing import Any

from .._base.debug import swallow
from . import progress

_PERIOD = 0.1  # on average. It varies, so that it cannot keep time with the steps.
_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_IN_TORCH = f"{os.sep}torch{os.sep}"
# Without the flight recorder, collectives have no names. DDP's constructor makes fewer than this for most models.
_SURELY_STEPPING = 12


def start() -> None:
    over, pid = threading.Event(), os.getpid()
    thread = threading.Thread(target=_Sampler().run, args=(over,), name="nodewise-sampler", daemon=True)
    thread.start()

    def stop() -> None:  # a thread that is inside torch when Python ends would abort the process
        if os.getpid() == pid:
            over.set()
            thread.join(1)

    atexit.register(stop)


class _Sampler:
    def __init__(self) -> None:
        self._reductions, self._waited = 0, 0.0

    def run(self, over: threading.Event) -> None:
        dice, before = random.Random(), time.monotonic()
        progress.put(sampled=before)
        while not over.wait(dice.uniform(0.5, 1.5) * _PERIOD):
            now = time.monotonic()
            with swallow(Exception):  # torch may be half imported, or its group half destroyed
                if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
                    self._sample(dist, min(now - before, 3 * _PERIOD))
                else:
                    progress.put(in_torch=False)
            progress.put(sampled=(before := now))

    def _sample(self, dist: Any, seconds: float) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        issued = dist.group.WORLD._get_sequence_number_for_group()
        on_gpu = "nccl" in dist.get_backend()
        recorder = getattr(sys.modules["torch._C._distributed_c10d"], _dump_name(on_gpu), None)
        groups = json.loads(recorder(False, False)).get("pg_status", {}).values() if recorder else ()
        counts = [
            (int(one["last_enqueued_collective"]), int(one["last_completed_collective"])) for one in groups
        ]
        is_pending = any(begun > ended for begun, ended in counts)
        waits = (is_pending and on_gpu) or bool(frame and _waits(frame, is_pending))
        if waits and progress.own().state == progress.COMPUTE:
            self._waited += seconds
        completed = sum(max(0, ended) for _, ended in counts) or issued
        if not progress.has_stepped() and completed != progress.own().completed:
            self._look_for_a_step(
                json.loads(recorder(True, False)).get("entries") if recorder else None, issued
            )
        progress.put(issued=issued, completed=completed, in_torch=waits, torch_seconds=self._waited)

    def _look_for_a_step(self, entries: list[dict[str, Any]] | None, issued: int) -> None:
        """Setting up takes broadcasts, gathers and a few barriers. Steps take reductions, or ever more calls."""
        names = [entry["profiling_name"] for entry in entries or () if entry.get("retired")]
        reductions = sum("reduce" in name for name in names)
        if (sum("broadcast" not in name for name in names) if entries else issued) >= _SURELY_STEPPING:
            reductions += 2
        for _ in range(min(2, reductions - self._reductions)):
            progress.tick(progress.REDUCTION)
        self._reductions = reductions


def _dump_name(on_gpu: bool) -> str:
    return "_dump_nccl_trace_json" if on_gpu else "_dump_fr_trace_json"


def _waits(frame: FrameType, is_pending: bool) -> bool:
    """gloo can finish collectives out of order, and then seems to have one pending. So the frame must fit too."""
    code = frame.f_code
    return code.co_filename.endswith(_C10D) or (
        is_pending and (_IN_TORCH in code.co_filename or "wait" in code.co_names)
    )
