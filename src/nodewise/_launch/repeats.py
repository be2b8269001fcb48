"""Counts the attempts in a row that end with the same error at the same step. Pure.

No process is told the script's step. So two attempts are at the same one if nothing that can be seen tells them
apart: the checkpoint that they leave, the calls that they have made since, and the counters in the failed frames.
"""

import re
import signal
from dataclasses import dataclass

from .diagnosis import Death
from .result import AttemptResult

# A program brings these upon itself. Any other signal comes from outside, or from a lack of memory.
_CRASHES = {-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL, -signal.SIGABRT}
_ADDRESS = re.compile(r"0x[0-9a-f]+")


@dataclass(frozen=True)
class Streak:
    count: int = 0
    errors: frozenset[str] = frozenset()  # Where several ranks fail alike, any of them may be the first.
    checkpoint: object = None  # what the next attempt resumes from
    marks: int | None = None  # how far the last attempt came, if it had started from that checkpoint too

    def after(self, result: AttemptResult) -> "Streak":
        errors = frozenset(filter(None, (_identity(death, result) for death in result.deaths)))
        if not _identity(result.cause, result):
            return Streak()
        step = result.resumed if result.saved is None else result.saved
        checkpoint = step, result.stamp
        has_advanced = result.has_saved if result.saved is None else result.saved != result.resumed
        if has_advanced or (self.count and checkpoint != self.checkpoint):
            return Streak(1, errors, checkpoint)
        is_same = bool(errors & self.errors) and self.marks in (None, result.marks)
        return Streak(self.count + 1 if is_same else 1, errors, checkpoint, result.marks)


def _identity(death: Death, result: AttemptResult) -> str | None:
    """None for a death that says nothing about what the next attempt will do."""
    if death.rank is None or death.is_victim or death.is_stall or death.is_divergence:
        return None
    if death.counters is None:
        # It has left no word. Only a script that uses `Checkpoints` shows that it was at the same step.
        is_own_doing = death.code is not None and (death.code > 0 or death.code in _CRASHES)
        if not is_own_doing or result.resumed is None:
            return None
    where = death.node if death.is_nodes_fault else ""
    return f"{where} {death.code} {death.counters} {_ADDRESS.sub('', death.trace)}"
