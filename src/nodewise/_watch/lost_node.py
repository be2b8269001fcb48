"""After a lost node, one survivor asks Slurm for the job to be run again.

Under `--no-kill` Slurm only takes the node away, even the one that runs the job's script.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .._base import sockets
from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.text import listed, warn
from .._base.variables import text
from .._base.waiting import Notices, polling
from .._jobs import record
from .._schedulers.slurm import queue, requeueing
from .._schedulers.slurm.controller import (
    JobRecord,
    SlurmError,
    SlurmMissing,
    max_requeues,
    node_address,
    own_job,
    requeue_job,
    show_job,
)

_SLURMD_PORT = 6818
_SILENT, _REFUSED, _ACCEPTED = range(3)
_TURN = 2.0  # seconds between one survivor's chance and the next's
_CUT_OFF = 45.0  # without an answer from Slurm for this long, it is this node that is cut off
_LONGEST_WATCH = 900.0  # three times what Slurm takes by default to give a node up


def requeue_after_loss(lost: Sequence[str], *, turn: int = 0) -> bool:
    """For a process without which the job's work cannot go on: its launcher, a map's caller, or a rank.

    Survivors pass different `turn`s, from 0 up, so that only one asks. One that is cut off cannot reach Slurm.
    Returns whether this call had the job requeued. Then Slurm is about to end this process. Never raises.
    """
    if not (job := _batch_job()):
        return False
    try:
        _wait_for_turn(job, lost, turn)
        return bool(found := _still_running(job)) and _requeue(job, found[0], lost)
    except NodewiseError as error:
        warn(f"Job {job} has lost {listed(lost)}, and cannot be requeued from here: {error}")
        return False


def requeue_if_first_node_is_lost(*, turn: int = 0, is_back: Callable[[], bool] = lambda: False) -> bool:
    """For a process that has lost touch with the job's script, which may be going on without it.

    It acts only once Slurm has lost that node too. If the job cannot be requeued it is cancelled, because nothing
    would ever end it. It gives up when `is_back()`, or after a quarter of an hour. Never raises.
    """
    job, here, answered = _batch_job(), os.environ.get("SLURMD_NODENAME"), time.monotonic()
    for _ in polling(_LONGEST_WATCH, 1, 15):
        try:
            if not job or is_back() or not (found := _still_running(job)):
                return False
            answered = time.monotonic()
            if here == (first := found[0].batch_host) or here not in requeueing.held_hosts(job):
                return False
            if requeueing.has_lost_batch_host(job, first):
                _wait_for_turn(job, [first], turn, may_lose_script=True)
                return bool(found := _still_running(job)) and _requeue_or_cancel(job, found[0])
        except SlurmError as error:
            if isinstance(error, SlurmMissing) or time.monotonic() - answered > _CUT_OFF:
                return False
        except NodewiseError:
            return False
    return False


def job_goes_on(is_interrupted: Callable[[], bool]) -> bool:
    """Wait until Slurm answers. False if the others have had the job requeued meanwhile."""
    notices = Notices(0)
    for waited in polling(pause=1, longest=15):
        try:
            return not (job := _batch_job()) or bool(_still_running(job))
        except SlurmError as error:
            if is_interrupted():
                break
            if notices.is_due(waited):
                warn(f"This node may be the one that is cut off, so the restart waits for Slurm: {error}")
    return False


def is_cut_off() -> bool:
    """Whether this is a batch job that cannot reach Slurm."""
    try:
        if job := _batch_job():
            show_job(job)
    except SlurmError as error:
        return not isinstance(error, SlurmMissing)
    return False


def answers(host: str) -> bool:
    """Whether a node's kernel answers, if only to refuse a connection to Slurm's usual port."""
    return _knock(host) > _SILENT


def unreachable(hosts: Sequence[str]) -> set[str]:
    """Those that answer on Slurm's usual port less well than another does. A site may well use another port."""
    with ThreadPoolExecutor(64) as pool:
        replies = dict(zip(hosts, pool.map(_knock, hosts), strict=True))
    best = max(replies.values())
    return {host for host, reply in replies.items() if reply < best}


def _knock(host: str) -> int:
    try:
        sockets.connect(node_address(host), _SLURMD_PORT, 2).close()
    except OSError as error:
        return _REFUSED if isinstance(error, ConnectionRefusedError) else _SILENT
    return _ACCEPTED


def _batch_job() -> str | None:
    """This job's id if it is a batch job. Slurm can requeue no other kind."""
    return (
        own_job(os.environ)
        if os.environ.get("ENVIRONMENT") == "BATCH" or text(os.environ, "NODEWISE_RUN_BATCH")
        else None
    )


def _wait_for_turn(job: str, lost: Sequence[str], turn: int, *, may_lose_script: bool = False) -> None:
    """Slurm 22.05 holds an exclusive job for good if it is requeued before its lost node has been given up.

    So such a job waits for that, which costs nothing: no requeued job starts sooner. A plain step cannot wait if
    the script's node is the lost one, because Slurm then kills it, and nobody would be left to ask.
    """
    notices = Notices(0)
    for waited in polling(_LONGEST_WATCH, 1, 5) if requeueing.is_exclusive(job) else ():
        if not (found := _still_running(job)) or (found[0].batch_host in lost and not may_lose_script):
            break
        if not (held := [host for host in requeueing.held_hosts(job) if host in lost and not answers(host)]):
            break
        if notices.is_due(waited + 15):
            warn(f"Job {job} will be requeued once Slurm has given up {listed(held)}.")
    time.sleep(_TURN * min(turn, 5))


def _still_running(job: str) -> list[JobRecord]:
    """The job's record, unless it is ending or another survivor has had it requeued."""
    return [
        one
        for one in show_job(job)[:1]
        if one.state in requeueing.RUNNING and one.restarts == record.requeues()
    ]


def _write_to_log(found: JobRecord, message: str) -> None:
    """For when the script's node is lost, because our own output goes through that node."""
    with swallow(OSError), open(found.stderr or found.stdout, "a") as log:
        log.write(f"nodewise: {message}\n")


def _requeue_or_cancel(job: str, found: JobRecord) -> bool:
    if not (asked := _requeue(job, found, [found.batch_host])):
        why = "whose script ran on that node, so that it does not hold the others idle"
        _write_to_log(found, f"Cancelling job {job}, {why}.")
        queue.cancel(job)
    return asked


def _requeue(job: str, found: JobRecord, lost: Sequence[str]) -> bool:
    say = partial(_write_to_log, found) if found.batch_host in lost else warn
    facts = f"Job {job} has lost {listed(lost)}"
    record.note_loss(record.own_folder(), record.event("lost", f"{facts}.", host=lost[0]))
    if reason := requeueing.why_not(found, True, max_requeues(os.environ)):
        say(f"{facts}, and is not requeued: {reason}")
        return False
    say(f"{facts}, so asking Slurm to requeue it.")
    requeue_job(job)
    return True
