"""What the batch script of `nodewise submit` runs beside its command. It is outside any container."""

import os
import signal
import sys

from .._base.errors import NodewiseError
from .._base.exit_hooks import REQUEUE_WANTED, UNFINISHED
from .._base.text import warn
from .._jobs import record
from .._placement.hostlist import expand_hosts
from .._schedulers.slurm import relay, requeueing
from .._schedulers.slurm.controller import own_job
from .._watch import notes
from .._watch.lost_node import requeue_after_loss


def pass_on_signal() -> None:
    relay.main()
    notes.leave(notes.WARNED)  # a rank that hangs runs no handler, so its watcher learns of it from this


def after_failure() -> None:
    """Requeue the job if its command wanted that and could not ask, or failed for a lost node."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm's answer to a requeue
    status = int(sys.argv[1])
    if not (job := own_job(os.environ)):
        return
    try:
        if status == REQUEUE_WANTED or notes.find(notes.REQUEUE) is not None:
            requeueing.ask_for_requeue(job, True)
        elif (
            status != UNFINISHED
            and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
            and not _has_known_cause()
        ):
            held = requeueing.held_hosts(job)
            given = expand_hosts(os.environ["SLURM_JOB_NODELIST"], "SLURM_JOB_NODELIST")
            if lost := [host for host in given if host not in held]:
                requeue_after_loss(lost)
    except NodewiseError as error:
        warn(f"The batch script cannot see to a requeue of job {job}: {error}")


def _has_known_cause() -> bool:
    """A job that has got over a lost node, and fails later for a reason of its own, is not run again."""
    ends = [one.cause for one in record.read(record.own_folder()) if one.requeue == record.requeues()]
    return bool(ends and ends[-1] and ends[-1].kind != "lost")
