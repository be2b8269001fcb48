"""A process that cancels a run's jobs when the caller ends, also if it is killed or the queue is silent then."""

import json
import signal
import subprocess
import sys

from ...._base.debug import swallow
from ...._base.processes import STOP_SIGNALS, Reaper, python_running
from ...._base.waiting import polling
from ...._schedulers import current
from ...._schedulers.errors import SchedulerError

_PATIENCE = 900.0  # for a controller that is down. After that, the jobs still exit as soon as they start.


class Janitor:
    def __init__(self) -> None:
        self._told: tuple[list[str], str | None] = [], None
        self._process = subprocess.Popen(
            python_running("_tasks.links.worker_jobs.janitor", "main"),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._reaper = Reaper()  # a child that the caller has forked would keep our own pipe open
        self._reaper.watch(self._process.pid, signal.SIGHUP)

    def tell(self, jobs: list[str], name: str | None) -> None:
        """What to cancel if the caller ended now: these jobs, and any with this name that has not started."""
        if (jobs, name) != self._told and self._process.stdin:
            self._told = jobs, name
            with swallow(OSError, ValueError):
                self._process.stdin.write(json.dumps(self._told).encode() + b"\n")
                self._process.stdin.flush()

    def finish(self, patience: float) -> bool:
        """Have it cancel them. If that is not done in time, it goes on trying without us."""
        self._reaper.forget(self._process.pid)
        self._reaper.close()
        with swallow(OSError):
            assert self._process.stdin
            self._process.stdin.write(b"\n")
            self._process.stdin.close()
        with swallow(subprocess.TimeoutExpired):
            self._process.wait(patience)
        return self._process.returncode == 0


def main() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # The reaper's signal may overtake the last line, so it only sets a limit to the wait for one.
    signal.signal(signal.SIGHUP, lambda *_: signal.alarm(1))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    jobs: list[str] = []
    name = None
    with swallow(KeyboardInterrupt, ValueError):
        while line := sys.stdin.readline().strip():
            jobs, name = json.loads(line)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    queue = current.queue()
    for _ in polling(_PATIENCE, 2, longest=60):
        with swallow(SchedulerError):
            if jobs:
                queue.cancel(*jobs)
                jobs = []
            if name:
                queue.cancel_waiting(name)
            return
    sys.exit(1)
