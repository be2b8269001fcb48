"""Replacements for the methods of SpeechBrain's `Checkpointer` that take every rank to share one disk.

Converting the save hooks is not enough: the folder, its CKPT.yaml, the hooks of registered classes and the
pruning are all rank 0's alone, and each rank resumes from whatever its own disk holds.
"""

import inspect
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import speechbrain
from speechbrain.utils import checkpoints, distributed

import nodewise as nw

from .._base.text import warn
from . import _core, _waits
from ._speechbrain_blocks import Unsynchronised, is_unsynchronised
from ._versions import warn_if_untested

_UNFINISHED = ".nodewise-unfinished"  # SpeechBrain lists only the folders whose names begin with CKPT

warn_if_untested("SpeechBrain", getattr(speechbrain, "__version__", "of an unknown version"))
_delete_checkpoints = checkpoints.Checkpointer.delete_checkpoints
_delete_checkpoint = checkpoints.Checkpointer._delete_checkpoint.__wrapped__
_recover_if_possible = checkpoints.Checkpointer.recover_if_possible

# All the wrappers that one decorator makes share their code, which is how a one-rank hook is known.
_ONE_RANK = {distributed.main_process_only(print).__code__, distributed.once_per_node(print).__code__}


def convert(save_hook: Callable[..., None], *our_decorators: Callable[..., Any]) -> None:
    _ONE_RANK.update(decorator(print).__code__ for decorator in our_decorators)
    for kind, hook in checkpoints.DEFAULT_SAVE_HOOKS.items():
        if hook is checkpoints.torch_save:
            checkpoints.DEFAULT_SAVE_HOOKS[kind] = save_hook
    for method in save_checkpoint, delete_checkpoints, recover_if_possible:
        setattr(checkpoints.Checkpointer, method.__name__, method)
    checkpoints.Checkpointer._delete_checkpoint = staticmethod(_delete_checkpoint)


def save_checkpoint(
    self: Any,
    meta: dict[str, Any] | None = None,
    end_of_epoch: bool = True,
    name: str | None = None,
    verbosity: int = logging.INFO,
) -> Any:
    """Every rank calls this. Each filesystem gets a whole copy. Rank 0 gets the `Checkpoint`, the others `None`."""
    if is_unsynchronised() and not nw.is_main():
        return None
    with nw.alone() if is_unsynchronised() else nullcontext():
        disk = nw.filesystem(self.checkpoints_dir)
        rank = _core.locate().rank
        draft = self.checkpoints_dir / _UNFINISHED
        is_writer = nw.once(_clear, per=disk)(draft, rank) == rank
        # All copies get one name and one time, so that every disk ranks and prunes them alike.
        folder_name, saved_meta, text = nw.once(_describe)(self, draft, name, meta or {}, end_of_epoch)
        files = {key: f"{key}{checkpoints.PARAMFILE_EXT}" for key in self.recoverables}
        for key, file in files.items():
            _run_hook(self, key, draft / file, is_writer)
        written = nw.once(lambda: [file for file in files.values() if (draft / file).exists()])()
        folder = self.checkpoints_dir / folder_name
        nw.once(_check, per=disk)(draft, written)
        nw.once(_publish, per=disk)(draft, folder, text)
    if not nw.is_main():
        return None
    checkpoints.logger.log(verbosity, f"Saved a checkpoint in {folder}")
    return checkpoints.Checkpoint(folder, saved_meta, {key: folder / file for key, file in files.items()})


def _clear(draft: Path, rank: int) -> int:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return rank


def _describe(
    self: Any, draft: Path, name: str | None, meta: dict[str, Any], end_of_epoch: bool
) -> tuple[Path, dict[str, Any], bytes]:
    metafile = draft / checkpoints.METAFNAME
    path = self._new_checkpoint_dirpath() if name is None else self._custom_checkpoint_dirpath(name)
    saved = self._save_checkpoint_metafile(metafile, meta, end_of_epoch)
    return path.relative_to(self.checkpoints_dir), saved, metafile.read_bytes()


def _run_hook(self: Any, key: str, path: Path, is_writer: bool) -> None:
    obj = self.recoverables[key]
    hook = self.custom_save_hooks.get(key) or checkpoints.get_default_hook(
        obj, checkpoints.DEFAULT_SAVE_HOOKS
    )
    if hook is None:
        raise RuntimeError(
            f"{key!r} is a {type(obj).__name__}, which has no save hook. Give it a custom_save_hook."
        )
    plain = inspect.unwrap(hook, stop=lambda each: getattr(each, "__code__", None) not in _ONE_RANK)
    with _waits.all_or_none(f"saving {key}"):
        if plain is hook:  # It is meant for every rank, and may be collective.
            hook(obj, path)
        elif is_writer:
            Unsynchronised()(plain)(obj, path)


def _check(draft: Path, written: list[str]) -> None:
    missing = [file for file in written if not (draft / file).exists()]
    if missing:
        raise nw.NodewiseError(
            f"Rank 0 wrote {', '.join(missing)}, but no rank wrote that to this node's {draft.parent}, so nothing is "
            "saved. Its save hook must not ask whether it is on the main process: put @main_process_only on the hook."
        )


def _publish(draft: Path, folder: Path, description: bytes) -> None:
    (draft / checkpoints.METAFNAME).write_bytes(description)
    if folder.is_dir():
        _carry_over(folder, draft)
    nw.ensure(folder, draft.rename, overwrite=True)


def _carry_over(folder: Path, draft: Path) -> None:
    """SpeechBrain saves a name again into the same folder, so whatever else the user keeps there must stay."""
    for old in folder.iterdir():
        new = draft / old.name
        if os.path.lexists(new):
            continue
        if old.is_dir() and not old.is_symlink():
            shutil.copytree(old, new, symlinks=True)
        else:
            shutil.copy2(old, new, follow_symlinks=False)


def delete_checkpoints(self: Any, **options: Any) -> None:
    """Every rank calls this, and each filesystem is pruned once. The options are SpeechBrain's."""
    prune = Unsynchronised()(_delete_checkpoints)
    if not is_unsynchronised():
        nw.once(prune, per=nw.filesystem(self.checkpoints_dir))(self, **options)
    elif nw.is_main():
        prune(self, **options)


def recover_if_possible(
    self: Any,
    importance_key: Any = None,
    max_key: Any = None,
    min_key: Any = None,
    ckpt_predicate: Any = None,
) -> Any:
    """Every rank calls this, and all load the best checkpoint that is on every disk."""
    order = importance_key, max_key, min_key
    if is_unsynchronised():
        return _recover_if_possible(self, *order, ckpt_predicate)
    nw.barrier()
    lists = nw.all_gather([_identity(each) for each in self.find_checkpoints(*order, ckpt_predicate)])
    common = set(lists[0]).intersection(*lists)
    # Each rank's list has its best checkpoint first.
    holders = [rank for rank, own in enumerate(lists) if own and own[0] not in common]
    if holders:
        holder = holders[0]
        best = lists[holder][0]
        name, _ = best
        lacker = next(rank for rank, own in enumerate(lists) if best not in own)
        problem = f"rank {holder} has {name} in {self.checkpoints_dir}, but rank {lacker} does not"
        if not common:
            raise nw.NodewiseError(
                f"No checkpoint is on every node's disk: {problem}. Copy that folder to the nodes that lack it, "
                "or remove the checkpoints everywhere to start afresh."
            )
        if nw.is_main():
            warn(f"{problem}, so all ranks resume from the best checkpoint that they all have.")
    return _recover_if_possible(self, *order, lambda each: _identity(each) in common)


def _identity(checkpoint: Any) -> tuple[str, float]:
    """The name alone would not do, because one that the user gives can be saved again."""
    return checkpoint.path.name, checkpoint.meta["unixtime"]
