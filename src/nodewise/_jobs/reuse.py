"""Notices that a job in Slurm is not the one that left files under its number, and sets those aside.

A later time of submission is only a reason to look closer: Slurm renews it at each requeue, and clocks differ.
"""

from pathlib import Path

from .._base.debug import swallow
from .._schedulers import current
from .._schedulers.errors import SchedulerError
from .._schedulers.jobs import QueuedJob
from . import contents, receipts, record
from .receipts import Receipt

_MOST_SKEW = 600  # seconds; Slurm's authentication fails between clocks that differ by half of this

_checked: set[tuple[Path, float]] = set()


def notice_queued(job: QueuedJob, cluster: str) -> None:
    """For a job that the controller knows."""
    number = job.whole_id
    place = record.folder(number)
    if not place or not job.submitted or (place, job.submitted) in _checked:
        return
    receipt = receipts.read(number)
    with swallow(SchedulerError):
        if not receipt:
            if not job.restarts:
                _set_aside_before(place, job.submitted - _MOST_SKEW)
        elif receipt.cluster == cluster and job.submitted > max(receipt.submitted, receipt.confirmed):
            if _is_of(receipt, job):
                receipts.confirm(number, job.submitted)
            else:
                # The first attempts of a requeued job are older than its time of submission, and must stay.
                until = contents.changed_at(place / contents.RECEIPT) if job.restarts else job.submitted
                _set_aside_before(place, until, contents.RECEIPT)
        _checked.add((place, job.submitted))


def notice_accounted(job: QueuedJob) -> None:
    """For a job that only the site's accounts know. They keep no script, so the earlier job must have ended first."""
    number = job.whole_id
    place = record.folder(number)
    receipt = receipts.read(number)
    if place and receipt:
        gap = job.submitted - contents.changed_at(place / contents.EXIT)
        if gap > _MOST_SKEW or (gap > 0 and job.name != receipt.name):
            _set_aside_before(place, job.submitted, contents.RECEIPT)


def take_number() -> None:
    """An array's element gets its number only as it starts. Its script calls this if that number has a folder."""
    place = record.own_folder()
    if place:
        contents.set_aside(place, contents.our_files(place))


def _is_of(receipt: Receipt, job: QueuedJob) -> bool:
    """Whether the controller has the script that the receipt is for. Raises SchedulerError if it does not say."""
    queue = current.queue(receipt.cluster)
    script = queue.script(job.number)
    if script:
        return (receipt.tag or "NODEWISE_RUN_BATCH") in script
    parts = queue.describe(job.number)
    if parts and not any(part.is_batch for part in parts):
        return False
    raise SchedulerError(f"{queue.name} does not show the script of job {job.id}.")


def _set_aside_before(place: Path, until: float, *also: str) -> None:
    paths = contents.our_files(place)
    contents.set_aside(
        place, [path for path in paths if path.name in also or contents.changed_at(path) < until]
    )
