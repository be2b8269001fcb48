"""How an attempt or a job ends, by table and by property."""

import signal
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise._launch.diagnosis import Death
from nodewise._launch.options import Launch
from nodewise._launch.restart import LaunchState, plan_restart
from nodewise._launch.result import AttemptResult, Fate
from nodewise._recovery.decision import Action, Cause, Ending, QueueStanding, Reserves, decide
from nodewise._recovery.spares import NodeLayout
from nodewise._schedulers.jobs import QueuedJob

CRASH = Ending(Cause.RANK_FAILED, blamed="b")
LOSS = Ending(Cause.NODE_LOST, lost=["b"], blamed="b")
ONE_MORE = Reserves("abc", restarts=1)
DEAD_AGENT = Ending(Cause.NODE_FAILED, broken=["b"], blamed="b")


@pytest.mark.parametrize(
    ("ending", "reserves", "action", "nodes"),
    [
        (CRASH, Reserves("abc"), Action.STOP, None),
        (CRASH, Reserves("abc", "s"), Action.STOP, None),
        (CRASH, Reserves("abc", "s", restarts=1), Action.RESTART, "abc"),
        (CRASH, Reserves("abc", "s", restarts=1, blamed_before="b"), Action.SWAP, "asc"),
        (CRASH, Reserves("abc", restarts=1, blamed_before="b"), Action.RESTART, "abc"),
        (LOSS, Reserves("abc", "s"), Action.SWAP, "asc"),
        (LOSS, Reserves("abc", restarts=1), Action.REQUEUE, None),
        (LOSS, Reserves("abc", restarts=1, min_nodes=1), Action.RESTART, "ac"),
        (LOSS, Reserves("abc", restarts=1, min_nodes=3), Action.REQUEUE, None),
        (LOSS, Reserves("b", restarts=1), Action.REQUEUE, None),
        (LOSS, Reserves("abc"), Action.REQUEUE, None),
        (LOSS, None, Action.REQUEUE, None),
        (DEAD_AGENT, Reserves("abc", "s"), Action.SWAP, "asc"),
        (DEAD_AGENT, Reserves("abc", restarts=1), Action.RESTART, "abc"),
        (DEAD_AGENT, Reserves("abc"), Action.STOP, None),
        (Ending(Cause.RANK_FAILED, lost=["b"], blamed="a"), Reserves("abc", "s"), Action.REQUEUE, None),
        (Ending(Cause.NODE_LOST, lost=["s"], blamed="s"), Reserves("abc"), Action.RESTART, "abc"),
        (Ending(Cause.NOT_STARTED, broken=["b"]), Reserves("abc", "s", restarts=1), Action.STOP, None),
        (replace(CRASH, stop_signal=signal.SIGUSR1), ONE_MORE, Action.REQUEUE, None),
        (replace(CRASH, stop_signal=signal.SIGUSR1, has_progressed=False), ONE_MORE, Action.STOP, None),
        (replace(CRASH, stop_signal=signal.SIGUSR1, why_final="it diverged."), ONE_MORE, Action.STOP, None),
        (replace(CRASH, stop_signal=signal.SIGTERM), ONE_MORE, Action.STOP, None),
        (replace(CRASH, stop_signal=signal.SIGTERM, seconds_left=100), ONE_MORE, Action.REQUEUE, None),
        (replace(CRASH, seconds_left=0), ONE_MORE, Action.REQUEUE, None),
        (replace(CRASH, seconds_left=40), ONE_MORE, Action.RESTART, "abc"),
        (replace(CRASH, seconds_left=40), None, Action.STOP, None),
        (replace(CRASH, repeats=2), ONE_MORE, Action.RESTART, "abc"),
        (replace(CRASH, repeats=3), ONE_MORE, Action.STOP, None),
        (replace(CRASH, why_final="it diverged."), ONE_MORE, Action.STOP, None),
        (replace(LOSS, repeats=3), Reserves("abc", "s"), Action.SWAP, "asc"),
        (Ending(Cause.TIME_UP), None, Action.REQUEUE, None),
        (Ending(Cause.TIME_UP, has_progressed=False), None, Action.STOP, None),
        (
            Ending(Cause.HUNG_AT_WARNING, stop_signal=signal.SIGUSR1),
            Reserves("a", restarts=1),
            Action.REQUEUE,
            None,
        ),
        (Ending(Cause.UNFINISHED), Reserves("a", restarts=1), Action.REQUEUE, None),
        (Ending(Cause.UNFINISHED, has_progressed=False), None, Action.STOP, None),
    ],
)
def test_what_follows_each_cause(ending, reserves, action, nodes):
    decision = decide(ending, reserves)
    assert decision.action is action
    if nodes:
        assert decision.layout.active == list(nodes)


@pytest.mark.parametrize(
    ("job", "progressed", "reason"),
    [
        (QueuedJob(state="RUNNING"), True, None),
        (QueuedJob(state="COMPLETING", reason="TimeLimit"), True, None),
        (QueuedJob(state="TIMEOUT"), True, None),
        (QueuedJob(state="SIGNALING"), True, None),
        (QueuedJob(state="RUNNING", restarts=2), True, None),
        (QueuedJob(state="RUNNING", restarts=3), True, "NODEWISE_MAX_REQUEUES"),
        (QueuedJob(state="RUNNING"), False, "no progress"),
        (QueuedJob(state="COMPLETING"), True, "cancelled"),
        (QueuedJob(state="CANCELLED"), True, "cancelled"),
        (QueuedJob(state="PENDING"), True, "already"),
        (QueuedJob(state="RUNNING", is_batch=False), True, "only batch jobs"),
        (QueuedJob(state="RUNNING", may_requeue=False), True, "--requeue"),
    ],
)
def test_only_a_live_or_timed_out_job_that_made_progress_is_requeued(job, progressed, reason):
    decision = decide(Ending(Cause.UNFINISHED, progressed), standing=QueueStanding(job, job.restarts, 3))
    if reason is None:
        assert (decision.action, decision.why_no_requeue) == (Action.REQUEUE, None)
    else:
        assert decision.action is Action.STOP and reason in decision.why_no_requeue


some_nodes = st.lists(st.sampled_from("abcd"), unique=True)
a_node = st.none() | st.sampled_from("abcd")
endings = st.builds(
    Ending, st.sampled_from(Cause), st.booleans(), st.sampled_from([None, 15]), some_nodes, some_nodes, a_node
)
all_reserves = st.builds(
    Reserves,
    st.just("abcd"),
    st.sampled_from(["", "s", "st"]),
    st.integers(-1, 2),
    st.none() | st.integers(1, 4),
    a_node,
)


@given(endings, all_reserves)
def test_a_restart_has_enough_living_nodes_and_time_and_is_paid_for(ending, reserves):
    decision = decide(ending, reserves)
    if not decision.is_restart:
        assert decision.action is decide(ending).action
        return
    nodes = decision.layout.active
    assert not ending.stop_signal and not set(nodes) & set(ending.lost)
    assert len(set(nodes)) == len(nodes) >= (reserves.min_nodes or 4)
    assert len(nodes) == 4 or not decision.layout.spares
    if reserves.restarts <= 0:
        assert (
            len(nodes) == 4 and not set(nodes) & set(ending.broken) and ending.cause is not Cause.RANK_FAILED
        )


def plan_after(death, **fates):
    state = LaunchState(NodeLayout(["a", "b"], ["s", "t"], {}, []), restarts=1, blamed="b")
    result = AttemptResult(hosts=["a", "b"], deaths=[death], why="it broke")
    _, plan = plan_restart(
        Launch(["x.py"], restarts=2), state, result, dict.fromkeys("abst", Fate.LIVING) | fates
    )
    return plan


def test_a_node_that_fails_twice_is_dismissed_for_a_spare_that_lives():
    plan = plan_after(Death("b", 1, node="b"), s=Fate.LOST)
    assert plan.announcement == "restart 2 of 2, with t in place of b. The first cause: it broke"
    assert (plan.dismiss, plan.needs_new_agents, plan.may_be_cut_off) == (["b"], False, False)
    assert (plan.state.layout.active, plan.state.restarts) == (["a", "t"], 2)


def test_a_dead_agent_with_no_spare_gets_a_successor_and_losing_half_the_job_casts_doubt_on_ourselves():
    assert plan_after(Death("a", node="a"), a=Fate.DIED, s=Fate.LOST, t=Fate.LOST).needs_new_agents
    assert plan_after(Death("b", node="b"), b=Fate.LOST).may_be_cut_off
