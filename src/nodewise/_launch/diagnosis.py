"""What the launcher concludes and says about the first cause of a failure. Pure."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent

from .._base.processes import how_it_ended
from .._base.text import printable

# What gloo, NCCL and our own collectives say when they give up waiting for another rank.
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms|collective operation timeout|monitoredBarrier|gave up after timeout="
)


@dataclass
class Death:
    """A rank's bad end, or a whole node's if `rank` is None."""

    host: str
    rank: int | None = None
    code: int | None = None  # negative for a signal; None if it has not exited
    trace: str = ""
    is_victim: bool = False  # Its error only follows from another rank's.
    error: str | None = None  # the exception, for nw.spawn
    is_stall: bool = False
    is_tie: bool = (
        False  # Nothing tells a stall's ranks apart, so `rank` and `host` only stand for all of them.
    )
    node: str = ""  # as the allocation names it. It is empty for a stall that points to no one node.
    is_nodes_fault: bool = False  # The rank has found its node unfit, as when torch cannot use its GPUs.
    counters: str | None = None  # of the script's loops. It is None unless the rank has reported its error.
    is_divergence: bool = False
    why_final: str | None = None  # why a restart cannot help

    @property
    def status(self) -> int:
        """The exit status that a shell would give for it."""
        if not self.code:
            return 1
        if self.code < 0:
            return 128 - self.code
        return self.code


def first_cause(deaths: Sequence[Death]) -> Death:
    causes = [death for death in deaths if not death.is_victim] or deaths
    first = causes[0]
    if first.is_stall or is_timeout(first):
        # A wait for a lost node can time out before the node counts as lost.
        return next((death for death in causes if death.rank is None), first)
    return first


def is_timeout(death: Death) -> bool:
    """Whether a rank may have ended because it waited for another. NCCL's watchdog aborts the process."""
    return not death.is_stall and (death.code == -signal.SIGABRT or bool(_TIMED_OUT.search(death.trace)))


def explain(cause: Death, last_words: str = "") -> str:
    """As text that is safe to show and to record, whatever the rank's exception and output held."""
    return printable(_describe(cause, last_words.replace("\r\n", "\n")), keep="\n\t")


def _describe(cause: Death, last_words: str) -> str:
    if cause.is_stall:
        return cause.trace
    if cause.rank is None:
        return f"{cause.host}: {cause.trace}"
    who = f"rank {cause.rank} on {cause.host}"
    if cause.trace:
        return f"{who} failed:\n{indent(cause.trace, '    ')}"
    how = how_it_ended(cause.code) if cause.code else "exited with an error"
    if cause.code == -signal.SIGKILL:
        how += ", as happens when memory runs out"
    if last_words:
        return f"{who} {how}. Its last words:\n{indent(last_words, '    ')}"
    return f"{who} {how}."
