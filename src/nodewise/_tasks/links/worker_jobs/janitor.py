"""A process that cancels a run's jobs when the caller ends, also if it is killed or Slurm does not answer then."""

import json
import signal
import subprocess
import sys

from ...._base.debug import swallow
from ...._base.processes import STOP_SIGNALS, Reaper, python_running
from ...._base.waiting import polling
from ...._schedulers.slurm import queue
from ...._schedulers.slurm.controller import SlurmError

_PATIENCE = 900.0  # for a controller that is down. After that, the jobs still exit as soon as they start.


class Janitor:
    def __init__(self) -> None:
        self._told: list[list[str]] = []
        self._process = subprocess.Popen(
            python_running("_tasks.links.worker_jobs.janitor", "main"),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._reaper = Reaper()  # a child that the caller has forked would keep our own pipe open
        self._reaper.watch(self._process.pid, signal.SIGHUP)

    def tell(self, calls: list[list[str]]) -> None:
        """The arguments of each `scancel` that would be due if the caller ended now."""
        if calls != self._told and self._process.stdin:
            self._told = calls
            with swallow(OSError, ValueError):
                self._process.stdin.write(json.dumps(calls).encode() + b"\n")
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
    calls = []
    with swallow(KeyboardInterrupt, ValueError):
        while line := sys.stdin.readline().strip():
            calls = json.loads(line)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    for _ in polling(_PATIENCE, 2, longest=60):
        with swallow(SlurmError):
            while calls:
                queue.cancel(*calls[0])
                del calls[0]
            return
    sys.exit(1)
