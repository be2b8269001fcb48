"""`Checkpoints`: one way to save and resume, on shared, separate or mixed storage."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, SupportsFloat, TypeVar

from .._base.arguments import optional_seconds, require, seconds, whole_number
from .._base.errors import NodewiseError, OutOfStep
from .._collective import session
from .._collective.alone import inside_once
from .._stopping import signals
from .._stopping.requeue import after_requeue, before_requeue
from .._watch import progress
from . import arguments
from .protocol import background, marker
from .run_folder import RunFolder
from .storage.catalog import Rules
from .storage.remote import locate

require("torch", "torch", "nw.Checkpoints")
require("numpy", "torch", "nw.Checkpoints")

from . import resuming  # noqa: E402
from .loading import one_process  # noqa: E402
from .saver import Saver  # noqa: E402
from .state import items  # noqa: E402

T = TypeVar("T")
Location = str | os.PathLike[str]
Step = int | Literal["best"] | None


class Checkpoints:
    """The checkpoints of a run, in `folder`: a shared one, or one on each node's own disk or in its memory.

    `state` names what is the same on all ranks or sharded across them. Its buffers are rank 0's.
    `per_rank` names parameters that differ. A value is anything with `state_dict` and `load_state_dict`, a prepared
    loader, a tensor, a generator, or a dict of plain data. Each rank's global generators are saved too.

    The last `keep` steps saved are kept, the multiples of `keep_every`, and with `best=("val_loss", "min")` the
    best. On separate disks, sharded and per-rank parts go to `copies` of them. A `mirror` is a shared folder or
    a URL that gets a copy at most every `mirror_every` seconds. Making one installs `should_stop`'s handlers.

    A step that makes the run diverge twice stops it, or is left out, up to `skip_bad` times in a run.
    """

    __module__ = "nodewise"

    def __init__(
        self,
        folder: Location,
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        keep: int = 3,
        best: tuple[str, Literal["min", "max"]] | None = None,
        copies: int = 2,
        keep_every: int | None = None,
        mirror: Location | None = None,
        mirror_every: float = 600,
        skip_bad: int = 0,
    ) -> None:
        path = arguments.folder(folder)
        self._state = state
        self._per_rank = {} if per_rank is None else per_rank
        items.check(self._state, self._per_rank)
        if keep_every is not None:
            keep_every = whole_number(keep_every, "keep_every", 1)
        rules = Rules(whole_number(keep, "keep", 1), arguments.best(best), keep_every)
        copies = whole_number(copies, "copies", 1)
        mirror_every = seconds(mirror_every, "mirror_every", endless=True)
        self._folder = RunFolder(path, rules, copies, arguments.mirror(mirror, path), mirror_every)
        self._saver = Saver(self._folder, self._state, self._per_rank, whole_number(skip_bad, "skip_bad", 0))
        signals.hold_for(background.settle)
        before_requeue(background.wait_for_all)
        before_requeue(marker.flush)
        after_requeue(marker.flush)

    def save(self, step: int, *, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Wait for the previous save, copy the state and return. Writing and committing go on behind.

        Every rank must call it, with the same step. `metrics` are rank 0's. If the previous save failed, a value
        cannot be saved, or another live job saves to the folder, every rank raises that and nothing new is saved.
        If parameters or optimizer state are not finite, this save fails behind training, with `Diverged`.
        """
        with progress.saving:
            self._saver.begin(_ranks("save"), step, metrics)
        progress.tick("save")

    def wait(self) -> None:
        """Return when every save is committed, with every copy synced, and the newest is in the mirror.

        A failed save is raised here on every rank, once. Raises `RankLost` if a rank went during the save.
        """
        with progress.saving:
            self._saver.wait()
            if self._folder.mirror:
                self._folder.mirror.flush()

    def due(self, every: float | None = None) -> bool:
        """Whether `every` seconds have passed since the last save. Every rank must call it, and all agree.

        By default it is as often as keeps saving under 2% of the time, and at most every 5 s for a folder in
        memory, or 60 s for another.
        """
        ranks = _ranks("due")
        every = optional_seconds(every, "every", endless=True)
        progress.tick("due")
        return self._saver.schedule.is_due(ranks, every, in_memory=self._folder.in_memory)

    def resume(self, *, step: Step = None, drop_per_rank: bool = False) -> int:
        """Load the newest whole checkpoint in the folder or the mirror, and return its step; 0 if there is none.

        `step` goes back to that one, unless an earlier attempt of this job has done so and has saved since.
        Every rank must call it, and all load the same or raise the same. If there are checkpoints and none is
        whole, it raises. With another world size, saved `per_rank` state is an error unless `drop_per_rank`.
        """
        ranks = _ranks("resume")
        with progress.saving:
            wanted = self._agree(ranks, "resume", lambda: arguments.step(step))
            start, storage, extras = resuming.resume(
                ranks, self._folder, wanted, self._state, self._per_rank, drop_per_rank=drop_per_rank
            )
            self._saver.after_resume(storage, start, extras)
        progress.resumed(start)
        return start

    def steps(self) -> list[int]:
        """The steps that `resume` could load, in the order of saving. Every rank must call it. It checks files."""
        ranks = _ranks("steps")
        with progress.saving:
            self._agree(ranks, "steps", lambda: None)
            return resuming.whole_steps(ranks, self._folder)

    def load(
        self, folder: Location, step: Step = None, *, only: Iterable[str] | None = None, strict: bool = True
    ) -> list[str]:
        """Start from another run: load the items of `state` that `only` names, or all, and nothing else.

        Every rank must call it. `folder` may also be a mirror, a safetensors file, a Hugging Face
        folder or a torch.distributed.checkpoint folder. With `strict=False`, tensors that are missing, extra or
        of another shape are skipped, and their paths are returned.
        """
        ranks = _ranks("load")
        with progress.saving:
            wanted, names, strict = self._agree(
                ranks, "load", lambda: (arguments.step(step), arguments.only(only), bool(strict))
            )
            return resuming.load(ranks, self._folder, folder, wanted, self._state, names, strict=strict)

    @staticmethod
    def read(folder: Location, step: Step = None, *, only: Iterable[str] | None = None) -> dict[str, Any]:
        """The plain state dict of each name in `state`, or in `only`, on the CPU, with shards put together.

        It reads the newest whole checkpoint, or that of `step`, from one disk or a mirror. It is not collective.
        """
        store = locate(folder, "nw.Checkpoints.read")
        wanted = arguments.step(step)
        names = arguments.only(only)
        with progress.saving:
            background.settle()
            return one_process.with_whole(store, wanted, partial(one_process.plain_state, names))

    def _agree(self, ranks: session.Session, method: str, checked: Callable[[], T]) -> T:
        """Begins a call that reads. Returns the `checked` arguments, which must be the same on all ranks."""

        def look() -> tuple[T, bool]:
            self._saver.get_ready()
            return checked(), bool(self._folder.mirror_store)

        calls: list[tuple[T, bool]] = ranks.together(f"Checkpoints.{method}", look)
        agreed, has_mirror = calls[0]
        for rank, (given, is_mirrored) in enumerate(calls):
            if (given, is_mirrored) != (agreed, has_mirror):
                raise OutOfStep(
                    f"The ranks disagree about the mirror or the arguments in Checkpoints.{method}: rank 0 has "
                    f"{agreed!r}, and rank {rank} has {given!r}. Give every rank the same."
                )
        background.settle()
        return agreed


def _ranks(method: str) -> session.Session:
    if inside_once():
        raise NodewiseError(
            f"Checkpoints.{method} was called inside once() or first(), where the other ranks cannot join it. "
            "Call it on every rank: it writes each part the right number of times by itself."
        )
    return session.current()
