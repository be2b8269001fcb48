"""A callback that carries Hugging Face's `Trainer` across time limits and crashes."""

import functools
import itertools
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, trainer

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
        _keep_epoch_when_skipping()

    def on_init_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.should_save:
            _set_aside_unfinished(Path(args.output_dir), has_all_ranks=not args.save_on_each_node)
        nw.barrier()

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
        state.stateful_callbacks[_KEY] = {
            "args": {},
            "attributes": {"_global_batch": batch, "_ranks": args.world_size},
        }
        if state.global_step:
            progress.resumed(state.global_step)
        problem = nw.broadcast(_problem(args, state, saved_batch, batch, others))
        if problem:
            raise BadValue(problem)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if nw.should_stop() and not control.should_training_stop:
            control.should_save = True
            self._is_stopping = True

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        note_progress()
        progress.saved(state.global_step)
        if self._is_stopping and not control.should_training_stop:
            nw.requeue(progress=state.global_step)


@functools.cache
def _keep_epoch_when_skipping() -> None:
    """Before accelerate 1.16, the loader for the rest of an epoch forgets which epoch it is, and shuffles as for 0."""
    original = trainer.skip_first_batches

    def skip_first_batches(loader: Any, *args: Any, **options: Any) -> Any:
        rest = original(loader, *args, **options)
        if hasattr(loader, "iteration"):
            rest.iteration = loader.iteration
        return rest

    trainer.skip_first_batches = skip_first_batches


def _checkpoints(folder: Path) -> list[Path]:
    """The newest first."""
    found = [each for each in folder.glob("checkpoint-*/") if re.fullmatch(r"checkpoint-\d+", each.name)]
    return sorted(found, key=lambda each: int(each.name.partition("-")[2]), reverse=True)


def _set_aside_unfinished(folder: Path, *, has_all_ranks: bool) -> None:
    """The trainer writes a checkpoint under its final name, and takes any folder of such a name for a whole one."""
    for checkpoint in _checkpoints(folder):
        if _is_whole(checkpoint, has_all_ranks):
            return
        names = (folder / f"unfinished-{number}-{checkpoint.name}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        checkpoint.rename(aside)
        warn(
            f"{checkpoint} was left half-written, so it is not resumed. It is now {aside}, which you may delete."
        )


def _is_whole(checkpoint: Path, has_all_ranks: bool) -> bool:
    """The last thing that each rank writes is its generators, and the first rank then adds the trainer's state."""
    try:
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    ranks = state.get("stateful_callbacks", {}).get(_KEY, {}).get("attributes", {}).get("_ranks", 0)
    generators = list(checkpoint.glob("rng_state*.pth"))
    return all(map(zipfile.is_zipfile, generators)) and (len(generators) >= ranks or not has_all_ranks)


def _problem(args: Any, state: Any, saved_batch: int, batch: int, others: dict[str, Any]) -> str | None:
    """Why the trainer's own way of resuming would repeat or skip samples here, if it would."""
    if not state.global_step:
        earlier = _checkpoints(Path(args.output_dir))
        if earlier:
            return (
                f"Training would start from step 0, although there is {earlier[0]}. Give that as "
                "resume_from_checkpoint=, or choose another output_dir to start afresh."
            )
    elif saved_batch != batch:
        return (
            f"The checkpoint was trained with {saved_batch} samples a step, and this run has {batch}. The trainer "
            "resumes by counting steps, so samples would be repeated or skipped. Change gradient_accumulation_steps or "
            f"per_device_train_batch_size to get {saved_batch} again."
        )
    elif state.epoch >= 1 and not hasattr(others["train_dataloader"].dataset, "__len__"):
        return (
            "The checkpoint is past the first pass over a stream with no length. The trainer cannot find its place "
            "in a later one, so samples would be repeated. "
            "Give the stream a __len__, or make it repeat by itself."
        )
    return None
