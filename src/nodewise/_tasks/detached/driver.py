"""The program of a detached map's own job. It runs the map in a child, and in another if that one is killed."""

import os
import signal
import sys
from pathlib import Path

import msgspec

from ..._base import files
from ..._base.errors import NodewiseError
from ..._base.exit_hooks import UNFINISHED
from ..._base.processes import STOP_SIGNALS, signal_name
from ..._base.sockets import host_name
from ..._base.text import error_line, printable, warn
from ..._jobs import task_counts
from ..._schedulers import current
from ..._stopping import signals
from .. import api
from ..failures import TasksFailed
from ..journal import driver_folder, records
from ..journal.driver_folder import CANCELLED, DRIVER, OUTCOME, REQUEST, DriverNote, Outcome
from . import request

_MOST_KILLS = 20  # in a row, with no new result between them


def main() -> None:
    resume, name = Path(sys.argv[1]), sys.argv[2]
    folder = driver_folder.place(resume)
    if not files.exists(folder / DRIVER):
        sys.exit(
            f"nodewise: {host_name()} cannot see {resume}. A detached map needs a folder that the nodes share."
        )
    note = driver_folder.read_note(folder / DRIVER, DriverNote)
    if (
        not note
        or note.request != name
        or files.exists(folder / CANCELLED)
        or not files.exists(folder / name)
    ):
        sys.exit(
            f"nodewise: the map in {resume} has been cancelled or started again, so this job has nothing to do."
        )
    job = current.own_job()
    if job and not note.job:  # The process that submitted it has not got so far.
        driver_folder.write_note(folder / DRIVER, msgspec.structs.replace(note, job=job.id))
    import distributed  # noqa: F401  (Each child would otherwise import it, while the workers wait.)

    _keep_driving(folder, name)


def _keep_driving(folder: Path, name: str) -> None:
    kills = 0
    fruitful = None
    while True:
        status, was_told = _run_child(folder, name)
        if status >= 0 or was_told:
            sys.exit(status if status >= 0 else UNFINISHED)
        kills += 1
        for journal in records.paths(folder.parent)[-1:]:
            if journal != fruitful and any(kind == records.TASK for kind, _, _ in records.read(journal)):
                fruitful = journal
                kills = 0
        how = f"The driver was killed by {signal_name(-status)}"
        if kills == _MOST_KILLS:
            why = f"{how}, {kills} times with no progress. It may lack memory for the items or the results."
            _end(folder, Outcome("failed", why))
            driver_folder.dismiss_workers(folder)
            sys.exit(f"nodewise: {why}")
        warn(f"{how}. Another takes over.")


def _run_child(folder: Path, name: str) -> tuple[int, bool]:
    """Its status, which is negative for a signal, and whether it was told to stop."""
    told = []

    def pass_on(number: int, _: object) -> None:
        told.append(number)
        os.kill(child, number)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    child = os.fork()
    for number in STOP_SIGNALS:
        signal.signal(number, pass_on if child else signal.SIG_DFL)
    if not child:
        signals.install()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if not child:
        sys.exit(_drive(folder, name))
    # The child's number stays its own until no signal is passed on.
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    _, status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status), bool(told)


def _drive(folder: Path, name: str) -> int:
    """On a stop signal, the map asks for a requeue and exits."""
    if files.exists(folder / OUTCOME):  # The last child was killed as it left.
        return 0
    task_counts.note_as("driver")
    try:
        options, items, tidy = request.adopt((folder / name).read_bytes())
        for _ in api.stream(options, items):
            pass
    except TasksFailed as failed:
        for failure in failed.failures if tidy else ():
            tidy(failure.item)  # type: ignore[misc]
        _end(folder, Outcome("tasks failed", ""))
        print(failed, file=sys.stderr)
        return 1
    except Exception as error:
        _end(folder, Outcome("failed", printable(error_line(error), keep="\n")))
        if not isinstance(error, NodewiseError):
            raise
        print(f"nodewise: {error}", file=sys.stderr)
        return 1
    _end(folder, Outcome("finished", ""))
    return 0


def _end(folder: Path, outcome: Outcome) -> None:
    driver_folder.write_note(folder / OUTCOME, outcome)
    driver_folder.remove(folder, REQUEST)
