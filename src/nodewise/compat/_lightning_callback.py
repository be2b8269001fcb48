"""The callback that carries Lightning's `Trainer` across time limits."""

import itertools
import json
import os
import signal
import threading
from typing import Any

import fsspec

import nodewise as nw

from .._base.text import warn
from .._lease import owner
from .._schedulers import current
from .._stopping import signals
from .._watch import progress
from . import _lightning_private as private

_fits = itertools.count()  # A script may train in several stages.


class StopAndRequeue:
    """The hooks of `NodewiseCallback`, which adds Lightning's base class."""

    def __init__(self) -> None:
        signals.install()
        self._on_sigterm: Any = None
        self._pointer: str | None = None  # the file that tells this job's next attempt where to resume
        self._saved_step = 0
        self._has_asked = False  # in this epoch

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        signals.install()
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        job = current.own_job()
        if job:
            name = f".nodewise-job-{job.id}-fit-{next(_fits)}.json"
            self._pointer = os.path.join(trainer.default_root_dir, name)
            path, self._saved_step = nw.once(_read)(self._pointer)
            if path:
                private.resume_by_default(trainer, path)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Lightning's own handler would end the run without a save, and makes a collective call on one rank.
        if self._on_sigterm and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
        if trainer.global_step:
            progress.resumed(trainer.global_step)
        if trainer.global_step < self._saved_step and trainer.is_global_zero:
            warn(
                f"This job saved step {self._saved_step} before it was requeued, but ckpt_path= takes it back to "
                f'step {trainer.global_step}. Give ckpt_path="last", or none.'
            )

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if not private.sees_inside_epochs(trainer):
            return
        # A checkpoint holds no half-accumulated gradients. And resuming from an epoch's last batch would leave out
        # its validation and its last hooks, so there the stop waits for the next step.
        if not (private.is_accumulating(trainer) or private.is_at_last_batch(trainer)):
            self._has_asked = True
            self._stop_if_asked(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if not self._has_asked:  # No step of this epoch was one at which to stop.
            self._stop_if_asked(trainer)
        self._has_asked = False

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._pointer and self._saved_step and trainer.is_global_zero:
            filesystem, name = fsspec.core.url_to_fs(self._pointer)
            filesystem.rm(name)

    def _stop_if_asked(self, trainer: Any) -> None:
        if not nw.should_stop() or trainer.global_step == trainer.max_steps:
            return
        path = nw.once(_last_path)(trainer)
        if getattr(trainer.checkpoint_callback, "save_last", None) is True:
            trainer.checkpoint_callback.last_model_path = path  # It then goes on renewing this file.
        with progress.paused:
            trainer.save_checkpoint(path, weights_only=False)
        progress.saved(trainer.global_step)
        if self._pointer:
            nw.once(_write)(self._pointer, path, trainer.global_step)
        nw.requeue(progress=trainer.global_step)


def _last_path(trainer: Any) -> str:
    """A name that `ckpt_path="last"` finds. It replaces only this run's own last checkpoint."""
    callback = trainer.checkpoint_callback
    folder = str(getattr(callback, "dirpath", None) or os.path.join(trainer.default_root_dir, "checkpoints"))
    own = [str(getattr(callback, "last_model_path", "")), str(trainer.ckpt_path)]
    filesystem, _ = fsspec.core.url_to_fs(folder)
    path = os.path.join(folder, "last.ckpt")
    version = 0
    while filesystem.exists(path) and (path not in own or os.path.islink(path)):
        version += 1
        path = os.path.join(folder, f"last-v{version}.ckpt")
    return path


def _read(pointer: str) -> tuple[str | None, int]:
    try:
        with fsspec.open(pointer) as file:
            path, step, *rest = json.load(file)
    except (FileNotFoundError, ValueError):
        return None, 0
    ours = _attempt()
    # A pointer that does not name its writer may be from this job's first attempt.
    theirs = rest[0] if rest else {**ours, "attempt": "0", "launch": None, "start": None}
    is_same_start = ours["start"] and all(theirs.get(key) == ours[key] for key in ("cluster", "start"))
    if is_same_start or owner.was_requeued(theirs, ours) or owner.was_restarted(theirs, ours):
        return path, step
    warn(f"Another job with this id left step {step} in {path}. To resume from it, give it as ckpt_path=.")
    if theirs.get("cluster") == ours["cluster"]:  # Otherwise a requeue would make it look like our own.
        filesystem, name = fsspec.core.url_to_fs(pointer)
        filesystem.rm(name)
    return None, 0


def _attempt() -> dict[str, Any]:
    """Slurm uses a job's id again, and clusters that share a filesystem use the same ids."""
    job = current.own_job()
    return {**owner.attempt(), "start": job.started if job else None}


def _write(pointer: str, path: str, step: int) -> None:
    with fsspec.open(pointer, "w") as file:
        json.dump([path, step, _attempt()], file)
