"""The callback that carries Lightning's `Trainer` across time limits and crashes."""

import functools
import itertools
import os
import signal
import threading
from typing import Any

import numpy as np
import torch

import nodewise as nw

from .._base.errors import NodewiseError
from .._checkpoint.state import generators
from .._stopping import signals
from .._stopping.requeue import note_progress
from .._watch import progress
from . import _lightning_files as files
from . import _lightning_private as private

_KEY = "nodewise"  # in a checkpoint
_RESTART = "restart.ckpt"

_fits = itertools.count()  # A script may train in several stages.


class StopAndRequeue:
    """The hooks of `NodewiseCallback`, which adds Lightning's base class.

    Every full checkpoint that the trainer saves becomes the one that the next attempt resumes. Where Lightning
    could not resume it exactly, the callback saves `restart.ckpt` at the next step from which it can.
    """

    def __init__(self) -> None:
        signals.install()
        self._on_sigterm: Any = None
        self._pointer: str | None = None  # the file that tells this job's next attempt where to resume
        self._has_asked = False  # in this epoch
        self._is_training = False
        self._is_between_epochs = False
        self._is_after_validation = False
        self._was_exact: bool | None = None  # of the checkpoint being saved, unless it has only weights
        self._owes_save = False
        self._loaded: dict[str, Any] | None = None
        self._after_step: dict[str, Any] | None = None  # the generators

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        signals.install()
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self._loaded = None
        self._pointer = nw.broadcast(files.job_pointer(trainer.default_root_dir, next(_fits)))
        path = nw.once(files.read_pointer)(self._pointer)[0] if self._pointer else None
        private.resume_from(trainer, path, files.check_whole)
        if "save_checkpoint" not in vars(trainer):
            trainer.save_checkpoint = functools.partial(self._save, trainer)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._is_training:
            return
        is_seen = private.sees_inside_epochs(trainer) and not self._is_between_epochs
        lacks_gradients = is_seen and private.is_accumulating(trainer)
        self._was_exact = not (lacks_gradients or self._misses_something(trainer))
        ranks = nw.all_gather(generators.capture())
        checkpoint[_KEY] = {
            "generators": [_as_tensors(each) for each in ranks],
            "lacks_gradients": lacks_gradients,
        }

    def _misses_something(self, trainer: Any) -> bool:
        """Whether Lightning would leave out what follows this point in an unbroken run."""
        if not private.sees_inside_epochs(trainer):
            return False
        has_plateau = any(each.reduce_on_plateau for each in trainer.lr_scheduler_configs)
        if has_plateau and (self._is_between_epochs or self._is_after_validation):
            return True  # Such a scheduler is stepped only after the save.
        return not self._is_between_epochs and private.is_at_last_batch(trainer)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(_KEY)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Lightning's own handler would end the run without a save, and makes a collective call on one rank.
        if self._on_sigterm and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
        self._is_training = True
        if trainer.global_step:
            progress.resumed(trainer.global_step)
        if self._loaded:
            self._restore(trainer, self._loaded)
        self._after_step = generators.capture()  # A resumed run may begin with a validation.

    def _restore(self, trainer: Any, loaded: dict[str, Any]) -> None:
        if loaded["lacks_gradients"]:
            raise NodewiseError(
                f"{trainer.ckpt_path} was saved while gradients were being accumulated, and does not hold them. "
                f"Give {_RESTART} from the same folder as ckpt_path=, or an earlier checkpoint."
            )
        ranks = loaded["generators"]
        if len(ranks) == trainer.world_size:
            generators.restore(_as_arrays(ranks[trainer.global_rank]))
        else:
            generators.reseed(trainer.global_step, trainer.global_rank)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._is_between_epochs = self._is_after_validation = False
        if trainer.enable_validation:
            self._after_step = generators.capture()
        if not private.sees_inside_epochs(trainer):
            return
        private.end_restart(trainer)
        # A checkpoint holds no half-accumulated gradients. And resuming from an epoch's last batch would leave out
        # its validation and its last hooks, so there the stop waits for the next step.
        if not (private.is_accumulating(trainer) or private.is_at_last_batch(trainer)):
            self._has_asked = True
            self._stop_if_asked(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        # A resume may leave out a validation, so its draws must not reach the training's generators.
        if self._is_training and self._after_step:
            generators.restore(self._after_step)
        self._is_after_validation = True

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._is_between_epochs = True
        if not self._has_asked:  # No step of this epoch was one at which to stop.
            self._stop_if_asked(trainer, is_last_resort=True)
        self._has_asked = False

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._is_training = False
        if trainer.is_global_zero:
            files.forget_latest(_folder(trainer))  # "last" then means what Lightning saves at the end.
            if self._pointer:
                files.remove(self._pointer)

    def _stop_if_asked(self, trainer: Any, *, is_last_resort: bool = False) -> None:
        is_stopping = nw.should_stop() and trainer.global_step != trainer.max_steps
        if not (is_stopping or self._owes_save):
            return
        path = nw.once(_last_path)(trainer) if is_stopping else os.path.join(_folder(trainer), _RESTART)
        if is_stopping and getattr(trainer.checkpoint_callback, "save_last", None) is True:
            trainer.checkpoint_callback.last_model_path = path  # It then goes on renewing this file.
        self._save(trainer, path, weights_only=False)
        if self._owes_save and is_last_resort:
            self._record(trainer, path)
        if is_stopping:
            nw.requeue(progress=trainer.global_step)

    def _save(self, trainer: Any, filepath: Any, *args: Any, **options: Any) -> None:
        """It stands in for the trainer's `save_checkpoint`, so every rank calls it."""
        path = str(filepath)
        is_marked = not private.write_files_with(trainer, files.write_whole) and trainer.is_global_zero
        self._was_exact = None
        with progress.saving:
            if is_marked:
                files.mark_unfinished(path, True)
            type(trainer).save_checkpoint(trainer, filepath, *args, **options)
            if is_marked:
                files.mark_unfinished(path, False)
        if self._was_exact:
            self._record(trainer, path)
        elif self._was_exact is False:
            self._owes_save = True

    def _record(self, trainer: Any, path: str) -> None:
        self._owes_save = False
        if trainer.is_global_zero:
            if self._pointer:
                files.write_pointer(self._pointer, path, trainer.global_step)
            files.note_latest(path)
        note_progress()
        progress.saved(trainer.global_step)


def _folder(trainer: Any) -> str:
    dirpath = getattr(trainer.checkpoint_callback, "dirpath", None)
    return str(dirpath or os.path.join(trainer.default_root_dir, "checkpoints"))


def _last_path(trainer: Any) -> str:
    """A name that `ckpt_path="last"` finds. It replaces only this run's own last checkpoint."""
    own = [str(getattr(trainer.checkpoint_callback, "last_model_path", "")), str(trainer.ckpt_path)]
    path = os.path.join(_folder(trainer), "last.ckpt")
    version = 0
    while files.exists(path) and (path not in own or os.path.islink(path)):
        version += 1
        path = os.path.join(_folder(trainer), f"last-v{version}.ckpt")
    return path


def _as_tensors(state: Any) -> Any:
    """torch's safe loader takes no NumPy arrays, and not every version takes unsigned 32-bit tensors."""
    if isinstance(state, np.ndarray):
        return torch.from_numpy(state.copy() if state.dtype == np.uint8 else state.astype(np.int64))
    if isinstance(state, dict):
        return {name: _as_tensors(part) for name, part in state.items()}
    return [_as_tensors(part) for part in state] if isinstance(state, list) else state


def _as_arrays(state: Any) -> Any:
    if isinstance(state, torch.Tensor):
        array = state.cpu().numpy()
        return array if array.dtype == np.uint8 else array.astype(np.uint32)
    if isinstance(state, dict):
        return {name: _as_arrays(part) for name, part in state.items()}
    return [_as_arrays(part) for part in state] if isinstance(state, list) else state
