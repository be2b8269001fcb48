"""What the batch script of `nodewise submit` runs beside its command. It is outside any container."""

import os
import re
import signal
import sys
from pathlib import Path

import psutil

from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.exit_hooks import REQUEUE_WANTED, UNFINISHED
from .._base.processes import handles
from .._base.text import warn
from .._base.variables import text
from .._base.waiting import polling
from .._jobs import record
from .._recovery import notes, requeue, saves, timekeeper
from .._recovery.decision import Cause, Ending
from .._schedulers import current
from .._schedulers.jobs import OwnJob

_BASH_SCRIPT_FD = 255  # bash keeps its script open on this file descriptor.


def pass_on_signal() -> None:
    """Pass a signal on to the topmost processes of the command that handle it.

    It would kill any other, such as a wrapper script, torchrun, or Python while it starts.
    """
    name, pid = sys.argv[1:]
    with swallow(psutil.Error):
        _relay(signal.Signals[f"SIG{name}"], psutil.Process(int(pid)))
    # A rank that hangs runs no handler, so its watcher learns of it from this.
    notes.leave(notes.WARNED, name)


def stamp_checkpoints() -> None:
    """Print what the folder of `--checkpoints` holds before the command starts."""
    print(*saves.stamp() or ())


def keep_time() -> None:
    timekeeper.keep()


def after_failure() -> None:
    """Requeue the job if its command wanted that and could not ask, ran out of time, or lost a node."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The scheduler answers a requeue with this signal.
    status = int(sys.argv[1])
    job = current.own_job()
    if job is None:
        return
    note = notes.find(notes.REQUEUE)
    if note:
        requeue.request(Cause.NODE_LOST, lost=note.split(), is_script=True)
    elif note is not None or status == REQUEUE_WANTED:
        requeue.request(Cause.UNFINISHED, is_script=True)
    elif status == UNFINISHED:
        requeue.request_for_status_75(is_script=True)
    elif status:
        lost = _losses_to_blame(job)
        cause = Cause.NODE_LOST if lost else Cause.RANK_FAILED
        requeue.request_after(Ending(cause, stop_signal=_stop_signal(), lost=lost), is_script=True)
    elif _has_timed_out(job):  # A script may answer the limit's SIGTERM by saving, and exit with 0.
        requeue.request_after(Ending(Cause.TIME_UP), is_script=True)
    requeue.avoid_bad_nodes(job)  # The process that had the job requeued may have been ended before it could.


def _stop_signal() -> int | None:
    """The last one that the batch script has had, or else the ranks."""
    name = text(os.environ, "NODEWISE_RUN_SIGNAL") or notes.find(notes.WARNED)
    return signal.Signals.__members__.get(f"SIG{name}")


def _has_timed_out(job: OwnJob) -> bool:
    with swallow(NodewiseError):
        return any(part.has_timed_out for part in current.queue().describe(job.id))
    return False


def _losses_to_blame(job: OwnJob) -> list[str]:
    """The nodes that the scheduler has taken from the job, unless the command failed for a reason of its own."""
    try:
        if job.node_count == 1 or _has_other_cause(job):
            return []
        held = current.queue().hosts(job.id)
        return [host for host in current.given_hosts() if host not in held]
    except NodewiseError as error:
        warn(f"The batch script cannot see to a requeue of job {job.id}: {error}")
        return []


def _has_other_cause(job: OwnJob) -> bool:
    """A job that has got over a lost node, and fails later for a reason of its own, is not run again."""
    attempts = [one for one in record.read(record.own_folder()) if one.requeue == job.restarts]
    if not attempts:
        return False
    cause = attempts[-1].cause
    return cause is not None and cause.kind != "lost"


def _relay(number: signal.Signals, command: psutil.Process) -> None:
    if number == signal.SIGTERM:
        # The program that runs a step would kill its tasks at once, so the signal becomes SIGUSR1.
        if not _deliver(signal.SIGUSR1, command):
            command.terminate()
        return
    for _ in polling(pause=0.2, longest=5):  # A command that is still starting has no handler yet.
        if _deliver(number, command) or not command.is_running():
            return


def _deliver(number: signal.Signals, process: psutil.Process, in_step: bool = False) -> bool:
    """Send the signal to this process if it can take it, or else to those below it that can. False if none did."""
    with swallow(psutil.Error):
        tasks = None if in_step else current.tasks_behind(process.name())
        if tasks is None:
            below = process.children()
            takes_it = _listens(process, number)
        else:
            # This process runs a step, and hands the signal to all its tasks. Those on this node show whether they
            # can take it.
            in_step = True
            below = [psutil.Process(pid) for pid in tasks]
            takes_it = not below or _listens(below[0], number)
        if takes_it:
            process.send_signal(number)
            return True
        delivered = [_deliver(number, child, in_step) for child in below]
        return any(delivered)
    return False


def _listens(process: psutil.Process, number: signal.Signals) -> bool:
    if not handles(process.pid, number):
        return False
    if Path(process.exe()).name != "bash" or not handles(process.pid, signal.SIGXCPU):
        return True
    # With a trap on EXIT, bash catches every fatal signal, only to die of it. Only its code shows another trap.
    code = " ".join(process.cmdline())
    for file in process.open_files():
        if file.fd == _BASH_SCRIPT_FD:
            code += "\n" + Path(file.path).read_text(errors="replace")
    return bool(re.search(rf"^[^#\n]*trap .*{number.name.removeprefix('SIG')}", code, re.MULTILINE))
