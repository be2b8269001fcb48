"""Whether a failed attempt is followed by another, and what the launcher must do before that. Pure."""

from dataclasses import dataclass, field, replace

from .._recovery.decision import Decision, Reserves, decide
from .._recovery.spares import NodeLayout
from .options import Launch
from .repeats import Streak
from .result import AttemptResult, Fate, Fates, ending_of


@dataclass(frozen=True)
class LaunchState:
    """Where a launch stands when one of its attempts begins."""

    layout: NodeLayout
    restarts: int = 0  # how many attempts there have been before
    blamed: str | None = None  # the node of the last one's first cause
    streak: Streak = field(default_factory=Streak)


@dataclass(frozen=True)
class RestartPlan:
    state: LaunchState  # for the next attempt
    announcement: str
    dismiss: list[str]  # nodes whose agents live, and whose places spares have taken
    needs_new_agents: bool
    may_be_cut_off: bool  # Then the scheduler must first confirm that the job is still ours.


def plan_restart(
    launch: Launch, state: LaunchState, result: AttemptResult, fates: Fates
) -> tuple[Decision, RestartPlan | None]:
    """For an attempt that has failed. There is a plan only if the decision is to restart."""
    active = state.layout.active
    streak = state.streak.after(result)
    ending = replace(ending_of(result, active, fates), repeats=streak.count)
    if result.unfinished:  # Some ranks have stopped for good, and have seen to the requeue themselves.
        return decide(ending), None
    spares = [name for name in state.layout.spares if fates[name] in (Fate.LIVING, Fate.ABORTED)]
    reserves = Reserves(active, spares, launch.restarts - state.restarts, launch.min_nodes, state.blamed)
    decision = decide(ending, reserves)
    layout = decision.layout
    if not decision.is_restart or layout is None:
        return decision, None
    number = state.restarts + 1
    count = f"restart {number} of {launch.restarts}" if number <= launch.restarts else "restart"
    lost = [name for name in active if name in ending.lost]
    return decision, RestartPlan(
        state=LaunchState(layout, number, ending.blamed, streak),
        announcement=f"{', '.join([count, *layout.changes()])}. The first cause: {result.why}",
        dismiss=[name for name in layout.replaced if fates[name] is Fate.LIVING],
        needs_new_agents=any(fates[name] is not Fate.LIVING for name in layout.active),
        # Whoever has lost touch with half of the job may be the one that is cut off.
        may_be_cut_off=2 * len(lost) >= len(active),
    )
