"""`Submission`: a submitted job, as any process of its owner can see it."""

import math
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .._base import files
from .._base.arguments import is_path, optional_seconds, unusable
from .._base.debug import swallow
from .._base.errors import BadValue, NodewiseError, TimedOut
from .._base.home import home
from .._base.import_path import CALLERS_INSTALLATION, installation
from .._base.processes import entry_command
from .._base.text import printable, warn
from .._base.waiting import Notices, polling
from .._schedulers import current
from .._schedulers.container import Container
from .._schedulers.errors import SchedulerError, SchedulerMissing
from .._schedulers.jobs import QueuedJob
from .._schedulers.slurm import sbatch_options
from . import call, logs, receipts, sending, states

_FRESH = 1.0  # seconds for which one answer of the controller serves all who ask
_RAREST = 30.0  # between questions during a long wait


class Submission:
    """The job with this id. It can be made in any process, at any time, and many share one query of Slurm."""

    __module__ = "nodewise"

    def __init__(self, id: str | int) -> None:
        self.id = job_id(id)
        self._receipt = receipts.read(self.id.partition("_")[0])
        self._cluster = self._receipt.cluster if self._receipt else ""
        self._is_from_submit = False
        states.watch(self.id, self._cluster)

    def state(self) -> str:
        """Slurm's word for it, such as PENDING, RUNNING or COMPLETED. UNKNOWN if nothing remembers the job."""
        return states.look_up(self.id, self._cluster, _FRESH).state

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the job's end, across requeues. Returns the function's value, or raises its exception.

        A command gives None. A job that ends in any other way raises a `NodewiseError` with the end of its log.
        After `timeout` seconds it raises a `TimeoutError`, and the job goes on.
        """
        timeout = optional_seconds(timeout, "timeout")
        self._check_receipt()
        folder = Path(self._receipt.call) if self._receipt and self._receipt.call else None
        job = self._wait(math.inf if timeout is None else timeout, folder)
        if folder and job.state == "COMPLETED" and files.exists(folder):
            if files.exists(folder / call.EXITED):
                return None
            files.await_visible(folder / call.OUTCOME)
        if folder and files.exists(folder / call.OUTCOME):
            return call.collect(folder)
        if job.state == "COMPLETED" and not folder:
            return None
        if job.state == states.UNKNOWN and not self._receipt:
            raise BadValue(
                f"Neither Slurm nor NODEWISE_HOME knows job {self.id}. `nodewise jobs` lists yours."
            )
        how = "Slurm has forgotten it" if job.state == states.UNKNOWN else f"{job.state}, status {job.status}"
        end = printable(logs.tail(self.id, 20), keep="\n")
        said = f" Its log ends:\n{end}" if end else " It has no log."
        raise NodewiseError(f"Job {self.id} ended without a result ({how}).{said}")

    def log(self) -> str:
        """What the job has printed so far, in all its attempts."""
        self._check_receipt()
        return logs.text(self.id)

    def cancel(self) -> None:
        """End the job for good. One that has ended already is left as it is."""
        current.queue(self._cluster).cancel(self.id)
        states.watch(self.id, self._cluster, changed=True)
        with swallow(SchedulerError):
            self.state()  # notes it, for one that never started leaves no word of its own

    def __repr__(self) -> str:
        return f"Submission({self.id!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Submission, (self.id,)

    def _check_receipt(self) -> None:
        """The receipt may be that of an earlier job with this id. Looking the job up sets such a one aside."""
        if self._receipt and not self._is_from_submit:
            with swallow(SchedulerError):
                self.state()
            self._receipt = receipts.read(self.id.partition("_")[0])

    def _wait(self, limit: float, folder: Path | None) -> QueuedJob:
        notices = Notices()
        news = ""
        last_signs: object = None
        changed_at = 0.0
        for waited in polling(limit, 0.1, 1):
            # Files cost the controller nothing, and say when it is worth asking again.
            signs = receipts.ending(self.id), folder and files.exists(folder / call.OUTCOME)
            if signs != last_signs:
                last_signs = signs
                changed_at = waited
            try:
                job = states.look_up(self.id, self._cluster, min(0.5 + (waited - changed_at) / 10, _RAREST))
                if job.has_ended or job.state == states.UNKNOWN:
                    return job
                news = f"is {job.state}" if job.reason == "None" else f"is {job.state} ({job.reason})"
            except SchedulerMissing:
                raise
            except SchedulerError as error:  # a controller may restart; the job goes on meanwhile
                news = f"cannot be looked up just now: {error}"
            if notices.is_due(waited):
                warn(f"has waited {waited:.0f} s for job {self.id}, which {news}.")
        raise TimedOut(
            f"After timeout={limit:g} s, job {self.id} {news}. It goes on; call result() again to wait."
        )


def job_id(value: object) -> str:
    if isinstance(value, bool) or not re.fullmatch(r"[0-9]{1,12}([_+][0-9]{1,9})?", str(value)):
        raise unusable("id", value, "a job's number, as `nodewise jobs` lists them")
    return str(value)


def submit(
    words: Sequence[str],
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    snapshot: bool,
    container: Container,
) -> Submission:
    options = sbatch_options.parse(words)
    folder = None
    if sbatch_options.given(options, "test-only") is not None:
        raise BadValue(
            "With test_only there would be no job to return. Use `nodewise submit --test-only` for that."
        )
    if callable(fn):
        if sbatch_options.given(options, "array") is not None:
            raise BadValue(
                "A function has one result, so it cannot be an array. Use nw.map(..., engine=nw.Slurm(...))."
            )
        python, *entry = entry_command("submitted-function")
        start = [*container.prefix, container.python or python]
        # It stays outside, to start the ranks inside.
        if getattr(fn, "__module__", "") == "nodewise._launch.spawn":
            kwargs = {"inside": container.prefix or None, "python": container.python or None, **kwargs}
            start = [python]
        folder = _store(call.dumps(fn, args, kwargs))
        command = [*start, *entry, str(folder)]
        if start != [python]:
            command = ["env", f"{CALLERS_INSTALLATION}={installation()}", *command]
        if not sbatch_options.is_chosen(options, "job-name", os.environ):
            words = [f"--job-name={_name_of(fn, args)}", *words]
    elif _is_command(fn) and not args and not kwargs:
        command = [*container.prefix, *map(os.fsdecode, fn)]
    else:
        raise unusable(
            "fn",
            _without_arguments(fn),
            'a function and its arguments, or only a command such as ["python", "train.py"]',
        )
    try:
        job, receipt = sending.prepare(words, command, snapshot=snapshot, call=folder)
        submission = Submission(sending.send(job, receipt))
    except NodewiseError:
        if folder:
            call.remove(folder)
        raise
    submission._receipt = receipt  # It may not have been possible to store it.
    submission._cluster = receipt.cluster
    submission._is_from_submit = True
    states.watch(submission.id, receipt.cluster, changed=True)
    return submission


def _is_command(fn: object) -> bool:
    return isinstance(fn, list | tuple) and all(word == "" or is_path(word) for word in fn)


def _without_arguments(fn: object) -> object:
    """For an error. A command's arguments may hold a secret."""
    if isinstance(fn, list | tuple):
        return [*map(_without_arguments, fn[:1]), *("..." if is_path(word) else word for word in fn[1:])]
    return sbatch_options.names_only(fn) if isinstance(fn, str) else fn


def _store(data: bytes) -> Path:
    root = home()
    parent = root / "calls" if root else Path(".nodewise-calls").absolute()
    try:
        files.make_folder(parent)
        folder = Path(tempfile.mkdtemp(prefix="", dir=parent))
        try:
            (folder / call.CALL).write_bytes(data)
        except BaseException:
            call.remove(folder)  # or it would fill the room that the next submission needs
            raise
    except OSError as error:
        raise BadValue(
            f"Cannot store the function in {parent}: {error.strerror}. Set NODEWISE_HOME to a shared folder with room."
        ) from None
    return folder


def _name_of(fn: Callable[..., Any], args: tuple[Any, ...]) -> str:
    if str(getattr(fn, "__module__", "")).startswith("nodewise.") and args:  # such as nw.spawn
        fn = args[0]
    return re.sub(r"\W", "", getattr(getattr(fn, "func", fn), "__name__", ""))[:40] or "nodewise"
