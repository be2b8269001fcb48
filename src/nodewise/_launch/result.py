"""What came of one attempt, and what the launcher makes of that. Pure."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._recovery.decision import Cause, Ending
from .diagnosis import Death, first_cause


class Fate(enum.Enum):
    """What has become of a node's agent."""

    LIVING = enum.auto()
    LOST = enum.auto()  # The node does not answer.
    DIED = enum.auto()  # The node answers, and its agent has ended without a word.
    FAILED = enum.auto()  # Its agent has said why it cannot go on.
    DISMISSED = enum.auto()  # We have let it go.
    ABORTED = enum.auto()  # Its step has ended, because that could not be started on another node.


Fates = Mapping[str, Fate]  # by the node's name


@dataclass
class AttemptResult:
    hosts: list[str] = field(default_factory=list)  # by rank; empty if the ranks never started
    deaths: list[Death] = field(default_factory=list)
    why: str = ""  # the first cause, for the user
    values: dict[int, str] = field(default_factory=dict)  # what the ranks returned, for nw.spawn
    unfinished: int = 0  # the exit status of ranks that have stopped in good order
    hung_at_warning: bool = False
    was_aborted: bool = False  # The step could not be started on every node.
    stopped_by: int | None = None  # a stop signal, which the ranks may heed in their own time
    interrupted_by: int | None = None  # a signal that ends the job at once, such as that of Ctrl-C
    has_asked: bool = False  # The ranks have called `nw.requeue`.
    # How far the attempt has come.
    resumed: int | None = None  # the step
    saved: int | None = None  # the last step
    has_saved: bool = False  # also in a way that has no step, as a map does
    stamp: object = None  # of the folder of `nodewise submit --checkpoints`
    marks: int = 0  # of the rank that is the first cause
    has_stepped: bool = False

    def hear_news(self, what: str, step: int) -> None:
        """What rank 0's `progress.listen` has heard."""
        if what == "resumed":
            self.resumed = step
        elif what == "saved":
            self.saved = step
        elif what == "unfinished":
            self.has_asked = True

    @property
    def cause(self) -> Death:
        """Only for an attempt that has deaths."""
        return first_cause(self.deaths)

    @property
    def has_failed(self) -> bool:
        return bool(self.deaths) and not self.interrupted_by

    @property
    def stopped_in_order(self) -> bool:
        """A requeue ends the job while its last ranks are leaving, and that is no failure."""
        if not self.unfinished:
            return False
        if not self.deaths or self.cause.is_victim:
            return True
        return self.stopped_by is not None and not self.cause.error

    @property
    def was_ended_by_stop_signal(self) -> bool:
        """Whether that signal killed the ranks, or came before they had started."""
        if not self.stopped_by:
            return False
        if self.deaths:
            return self.cause.code == -self.stopped_by
        return not self.hosts


def ending_of(result: AttemptResult, active: list[str], fates: Fates) -> Ending:
    """How an attempt on the `active` nodes has failed, in the terms of the decision."""
    first = result.cause
    lost = [name for name in active if fates[name] is Fate.LOST]
    if result.was_aborted and not lost:
        lost = [first.node]  # It is a spare, but the step has ended on all nodes for it.
    unfit = {death.node for death in result.deaths if death.is_nodes_fault}
    broken = [name for name in active if fates[name] in (Fate.DIED, Fate.FAILED) or name in unfit]
    if not result.hosts and not lost:
        cause = Cause.NOT_STARTED
    elif result.hung_at_warning:
        cause = Cause.HUNG_AT_WARNING
    elif first.rank is not None and not first.is_nodes_fault:
        cause = Cause.RANK_FAILED
    elif first.node in lost or result.was_aborted:
        cause = Cause.NODE_LOST
    else:
        cause = Cause.NODE_FAILED
    return Ending(
        cause,
        stop_signal=result.stopped_by,
        lost=lost,
        broken=broken,
        blamed=first.node or None,
        why_final=next((death.why_final for death in result.deaths if death.why_final), None),
    )
