"""A callback that carries Hugging Face's `Trainer` across time limits."""

import os
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import nodewise as nw

from .._base.errors import BadValue
from .._base.text import warn
from .._stopping import signals
from .._stopping.requeue import note_progress
from .._watch import progress

__all__ = ["NodewiseCallback"]

_KEY = "NodewiseCallback"  # in the trainer's state, which its checkpoints hold


class NodewiseCallback(TrainerCallback):  # type: ignore[misc, unused-ignore]
    """At a stop signal, the trainer saves a checkpoint of its own after the current step, and the job is requeued.

    Every rank must have it. The script resumes as usual, with `train(resume_from_checkpoint=...)`.
    """

    def __init__(self) -> None:
        signals.install()
        self._is_stopping = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.save_only_model or args.ignore_data_skip:
            option = "save_only_model" if args.save_only_model else "ignore_data_skip"
            raise BadValue(
                f"With {option}=True the trainer cannot carry on where it stopped. Leave it out of "
                "TrainingArguments, or leave out NodewiseCallback."
            )
        batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        attributes = state.stateful_callbacks.get(_KEY, {}).get("attributes", {})
        saved_batch = attributes.get("_global_batch", batch)
        state.stateful_callbacks[_KEY] = {"args": {}, "attributes": {"_global_batch": batch}}
        if state.global_step:
            progress.resumed(state.global_step)
        if state.is_world_process_zero:
            doubt = _doubt(args, state, saved_batch, batch, others)
            if doubt:
                warn(doubt)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if nw.should_stop() and not control.should_training_stop:
            control.should_save = True
            self._is_stopping = True

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        note_progress()
        progress.saved(state.global_step)
        if self._is_stopping and not control.should_training_stop:
            nw.requeue(progress=state.global_step)


def _doubt(args: Any, state: Any, saved_batch: int, batch: int, others: dict[str, Any]) -> str | None:
    """Why the trainer's own way of resuming will repeat or skip samples here, if it will."""
    if not state.global_step:
        last = os.path.isdir(args.output_dir) and get_last_checkpoint(args.output_dir)
        if last:
            return (
                f"Training starts from step 0, although there is {last}. Give it as resume_from_checkpoint=."
            )
    elif saved_batch != batch:
        return (
            f"The checkpoint was trained with {saved_batch} samples a step, and this run has {batch}. The trainer "
            "resumes by counting steps, so samples are repeated or skipped. Change gradient_accumulation_steps or "
            f"per_device_train_batch_size to get {saved_batch} again."
        )
    elif state.epoch >= 1 and not hasattr(others["train_dataloader"].dataset, "__len__"):
        return (
            "The checkpoint is past the first pass over a stream with no length. The trainer cannot find its place "
            "in a later one, so samples are repeated. Give the stream a __len__, or make it repeat by itself."
        )
    return None
