"""Gets a run past bad numbers: try again unchanged, and if they come again, stop or leave that step out."""

import enum
from collections.abc import Mapping
from typing import Any

import msgspec

from .._base.debug import swallow
from .._base.errors import BadValue, Diverged
from .._base.text import counted, name_ranks, warn
from .._collective.protocol.rounds import to_all
from .._watch import progress
from .protocol.storage_groups import StorageGroups
from .state.items import is_merged
from .step_watch import Finding, StepWatch
from .storage import setback
from .storage.disk import SETBACK
from .storage.setback import BadStep, Setback

_MOST_RANKS = 8  # whose samples a message lists


class Verdict(enum.Enum):
    TRY_AGAIN = enum.auto()
    LEAVE_OUT = enum.auto()
    STOP = enum.auto()


def judge(before: Setback | None, found: BadStep | None, skips_left: int) -> Verdict:
    """What follows a divergence, in a try that began with the note `before`. Pure."""
    if not before or not before.is_on_trial or before.suspect not in (None, found):
        return Verdict.TRY_AGAIN
    if found and found.batches and skips_left > 0:
        return Verdict.LEAVE_OUT
    return Verdict.STOP


class Setbacks:
    """Those of one `Checkpoints`. A save has ended before the next call here, so its thread needs no lock."""

    def __init__(self, state: Mapping[str, Any], per_rank: Mapping[str, Any], skip_bad: int) -> None:
        self._given = state, per_rank
        self._skip_bad = skip_bad
        self._good = 0  # the step that was last resumed or committed
        self._note: Setback | None = None
        self._left_out: list[BadStep] = []
        self._watch: StepWatch | None = None
        if skip_bad and not any(map(is_merged, self._items().values())):
            raise BadValue(
                "skip_bad leaves batches out of a prepared loader, and state has none. Add the one that "
                "nw.prepare(loader) returns."
            )

    def _items(self) -> dict[str, Any]:
        return {name: item for given in self._given for name, item in given.items()}

    def state(self) -> dict[str, Any]:
        """What a save adds, as plain data."""
        return {"left_out": msgspec.to_builtins(self._left_out)} if self._left_out else {}

    def after_resume(self, storage: StorageGroups, step: int, saved: Mapping[str, Any], scaler: Any) -> None:
        """Collective. `saved` has what `state` gave."""
        self._stop_watching()
        self._good = step
        self._left_out = msgspec.convert(saved.get("left_out", []), list[BadStep])
        note = storage.step(
            "resume", lambda: setback.read(storage.disk) if storage.is_leader else None, to_all(_latest)
        )
        # A node that was lost may have taken the last good checkpoint with it, but not all of them.
        is_relevant = note and step < note.bad and (step > 0 or note.good == 0)
        self._note = note if is_relevant else None
        if self._note:
            self._watch = StepWatch(self._items(), scaler)
            progress.went_back(step)
            if self._skip_bad:
                self._left_out += [each for each in note.left_out if each not in self._left_out]
        for bad in self._left_out:
            self._leave_out(bad)
            progress.skipped(bad.step)
            if storage.rank == 0 and bad.step > step:
                warn(f"The batches of step {bad.step} are left out, because they made the run diverge twice.")

    def _leave_out(self, bad: BadStep) -> None:
        for name, loader in self._items().items():
            if name in bad.batches and is_merged(loader):
                loader._leave_out(bad.batches[name])

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.close()
            self._watch = None

    def at_save(self, step: int) -> Finding | None:
        if not self._note:
            self._stop_watching()
        return self._watch.at_save(self._good, step) if self._watch else None

    def after_commit(self, storage: StorageGroups, step: int) -> None:
        self._good = step
        if self._note and step >= self._note.bad:
            self._note = None
            if storage.is_leader:
                with swallow(OSError):
                    storage.disk.delete(SETBACK)

    def after_divergence(
        self, storage: StorageGroups, step: int, finding: Finding | None, error: Diverged
    ) -> Diverged:
        """Collective, behind training. Leaves the note for the next try, and returns the error to raise."""
        found, blame = storage.step("save", lambda: finding, to_all(lambda seen: _first(seen, storage)))
        verdict = judge(self._note, found, self._skip_bad - len(self._left_out))
        if verdict is Verdict.LEAVE_OUT:
            note = Setback(self._good, step, False, None, [*self._left_out, found])
        else:
            note = Setback(self._good, step, True, found, self._left_out)

        def leave_note() -> None:
            with swallow(OSError):  # The divergence is what the user must hear of.
                setback.write(storage.disk, note)

        storage.on_leaders("save", leave_note)
        kept = f"That step is not saved, and the checkpoints in {storage.folder} are as they were."
        explained = Diverged(" ".join(filter(None, [str(error), blame, kept, self._way_on(verdict)])))
        if verdict is Verdict.STOP:  # The launcher reads this, and uses no more restarts.
            vars(explained)["why_final"] = "the run has diverged twice at the same place."
        return explained

    def _way_on(self, verdict: Verdict) -> str:
        if verdict is Verdict.TRY_AGAIN:
            return (
                f"A restart tries again from step {self._good}, and names the step and its samples if this repeats. "
                "If the value is meant, as in a mask, keep it in a buffer."
            )
        if verdict is Verdict.LEAVE_OUT:
            count = f"{len(self._left_out) + 1} of skip_bad={self._skip_bad}"
            return f"It has happened twice, so a restart leaves that step's batches out ({count})."
        remedy = "Checkpoints(..., skip_bad=N) leaves out up to N such steps of a prepared loader."
        if self._left_out:
            remedy = f"The run has left out {counted(len(self._left_out), 'step')}, with skip_bad={self._skip_bad}."
        return f"It has happened twice, so it is no glitch. Look for bad data or too high a learning rate. {remedy}"


def _latest(notes: list[Setback | None]) -> Setback | None:
    """A node that has sat out some tries may have an old one."""
    return max(filter(None, notes), key=lambda note: (len(note.left_out), note.bad), default=None)


def _first(findings: list[Finding | None], storage: StorageGroups) -> tuple[BadStep | None, str]:
    """The first bad step, and a sentence that names it, its ranks and their samples."""
    seen = {rank: finding for rank, finding in enumerate(findings) if finding}
    if not seen:
        return None, ""
    step = min(finding.step for finding in seen.values())
    first = {rank: finding for rank, finding in seen.items() if finding.step == step}
    sources = [rank for rank, finding in first.items() if finding.is_source]
    ranks = sources or list(first)
    where = f"on {name_ranks(sources, storage.session.hosts)}" if sources else "on no rank in particular"
    sentences = [f"It began at step {step}, {where}."]
    sentences += [
        f"Rank {rank} had {first[rank].samples}." for rank in ranks[:_MOST_RANKS] if first[rank].samples
    ]
    return BadStep(step, first[ranks[0]].batches), " ".join(sentences)
