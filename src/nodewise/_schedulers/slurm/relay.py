"""Passes a signal from the batch script on to the topmost processes that handle it.

It would kill any other, such as a wrapper script, torchrun, or Python while it starts. Batch scripts that users
have kept call `main` here, so it must not move.
"""

import os
import re
import signal
import sys
from pathlib import Path

import psutil

from ..._base.debug import swallow
from ..._base.processes import handles
from ..._base.waiting import polling
from .controller import SlurmError, task_pids


def main() -> None:
    number = signal.Signals[f"SIG{sys.argv[1]}"]
    with swallow(psutil.Error):
        command = psutil.Process(int(sys.argv[2]))
        if number == signal.SIGTERM:  # srun would kill its tasks at once, so it becomes SIGUSR1
            if not _deliver(signal.SIGUSR1, command):
                command.terminate()
            return
        for _ in polling(pause=0.2, longest=5):
            if _deliver(number, command) or not command.is_running():
                return


def _deliver(number: signal.Signals, process: psutil.Process, in_step: bool = False) -> bool:
    with swallow(psutil.Error):
        if not in_step and process.name() == "srun":
            # srun hands it to all its tasks. Those on this node show whether they can take it.
            in_step, below = True, _tasks_here()
            takes_it = not below or _listens(below[0], number)
        else:
            below, takes_it = process.children(), _listens(process, number)
        if takes_it:
            process.send_signal(number)
        return takes_it or sum(_deliver(number, child, in_step) for child in below) > 0
    return False


def _tasks_here() -> list[psutil.Process]:
    with swallow(SlurmError):
        return list(map(psutil.Process, task_pids(os.environ.get("SLURM_JOB_ID", ""))))
    return []


def _listens(process: psutil.Process, number: signal.Signals) -> bool:
    if not handles(process.pid, number):
        return False
    if Path(process.exe()).name != "bash" or not handles(process.pid, signal.SIGXCPU):
        return True
    # With a trap on EXIT, bash catches every fatal signal, only to die of it. Only its code shows another trap.
    code = " ".join(process.cmdline())
    for file in process.open_files():
        if file.fd == 255:  # where bash keeps its script
            code += "\n" + Path(file.path).read_text(errors="replace")
    return bool(re.search(rf"^[^#\n]*trap .*{number.name.removeprefix('SIG')}", code, re.MULTILINE))
