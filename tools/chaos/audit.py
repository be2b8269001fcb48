"""Accounts for samples, tasks, time and blame. Each function yields what does not add up."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from faults import Harm
from launch import Launch
from plan import BUSY_FOR, HOME_HANGS_FOR, IN_A_RANK, LOSSES, NODES, PASSING, SAMPLES, Plan

from nodewise._jobs import record

# What the record must call each fault.
_KINDS = {
    "error": ("kill-rank", "crash", "kill-agent", "bad-node", "out-of-memory"),
    "stall": ("hang", "hold-gil", "stop-rank"),
    "lost": (*LOSSES, "stop-agent"),
}
# What the log must say of some.
_WORDS = {"mirror-down": "Cannot copy to the mirror", "bad-numbers": "Diverged", "out-of-memory": "memory"}
_BLAME = re.compile(
    r"(?:first cause: |nodewise: (?=.* stalled)|Job \d+ has lost )(?:rank (\d+) on )?(node\d)"
)
_MARGIN = 8  # beyond NODEWISE_LOST_AFTER: noticing a loss takes 2.5 s more, and ending ranks takes a moment
_SLURMS_PART = 90  # for Slurm to notice that a node is lost, and to start the job again


def samples(launches: list[Launch]) -> Iterator[str]:
    """The steps that were kept use each sample once in each epoch, and the model has seen just those."""
    if launches[0].plan.workload != "train" or not (ends := launches[-1].events("trained")):
        return
    kept: dict[int, list[int]] = defaultdict(list)
    safe = 0  # a save waits for the one before it, so that one is committed
    for launch in launches:
        for resume in launch.events("agreed", rank=0, what="resume"):
            start, attempt = resume["outcome"], resume["attempt"]
            if start < safe and not attempt[0]:  # a requeued job is promised only what the mirror has
                yield f"checkpoint lost: step {safe} was committed, and {start} resumed"
            for step in [step for step in kept if step > start]:
                del kept[step]
            for event in launch.events("used", attempt=attempt):
                kept[event["step"]] += event["samples"]
            saves = [start, *sorted({event["step"] for event in launch.events("saved", attempt=attempt)})]
            safe = max(
                [*saves[-2:][:1], *(event["step"] for event in launch.events("trained", attempt=attempt))]
            )
    yield from epochs([kept[step] for step in range(1, ends[-1]["step"] + 1)])
    if (total := sum(map(sum, kept.values()))) != ends[-1]["weight"]:
        yield f"wrong weights: the kept samples add up to {total}, and the model has {ends[-1]['weight']}"


def epochs(steps: list[list[int]]) -> Iterator[str]:
    """Each step has the samples of all ranks. Only an epoch's last step may be padded with repeated ones."""
    seen: list[int] = []
    for number, step in enumerate(steps, 1):
        seen += step
        if len(set(seen)) == SAMPLES:
            seen = []
        elif len(set(seen)) < len(seen):
            yield f"sample used twice or left out: step {number} repeats one with {SAMPLES - len(set(seen))} unused"
            return


def tasks(launch: Launch, harms: list[Harm]) -> Iterator[str]:
    """A task runs again only if a fault took its worker, and its result is that of a run of its own."""
    if launch.plan.workload != "map":
        return
    runs = defaultdict(list)
    for event in launch.events("tick"):
        runs[event["item"]].append(event)
    hit = {harm.host for harm in harms if harm.name not in ("bad-node", "kill-driver")}
    needless = [
        item
        for item, events in runs.items()
        for before, after in itertools.pairwise(events)
        if before["attempt"] == after["attempt"] and not hit & {before["host"], after["host"], ""}
    ]
    # A caller that is cut off takes the other nodes for the lost ones.
    if needless and NODES[0] not in launch.plan.nodes_with("long-cut", "short-cut", "pause", "kill-any"):
        yield f"items ran twice: {needless[:10]}, on nodes that no fault hit"
    for event in launch.events("results")[-1:]:
        if wrong := [
            item for item, token in event["results"] if token not in [r["token"] for r in runs[item]]
        ]:
            yield f"wrong results: no run of items {wrong[:10]} gave them"


def idleness(launch: Launch) -> Iterator[str]:
    """No process stays, and no node is held, for longer than it takes to notice the fault."""
    plan, (seconds, left) = launch.plan, launch.idlest
    allowed = plan.lost_after + _MARGIN
    if plan.nodes_with("stop-agent"):  # its node answers, so its messages might only be late
        allowed += plan.lost_after
    if "busy-controller" in plan.twists:
        allowed += BUSY_FOR
    if "hung-home" in plan.twists and plan.is_requeued:  # A restart needs nothing from there.
        allowed += HOME_HANGS_FOR
    if plan.is_requeued or NODES[0] in plan.lost:
        allowed += _SLURMS_PART
    if seconds > allowed + plan.gap * len(plan.faults[1:]):
        yield f"left idle: nothing was done for {seconds:.0f} s, with {left} left"


def causes(launch: Launch, harms: list[Harm]) -> Iterator[str]:
    """The job's record and its log blame what was hit, and nothing else."""
    plan, log = launch.plan, launch.output()
    if plan.fault in ("kill-any", "full-disk") or (plan.label in PASSING and plan.label != "mirror-down"):
        return  # `checks` judges their errors
    if plan.kills_a_task:
        if _BLAME.search(log) or any(event["attempt"][1] for event in launch.events("began")):
            yield "wrong cause: a worker's death was taken for that of a rank or a node"
        return
    if plan.label in _WORDS and "hung" not in plan.twists and _WORDS[plan.label] not in log:
        yield f"no cause: the log does not say {_WORDS[plan.label]!r}"
    if plan.fault in ("bad-numbers", "kill-driver"):
        return  # No rank or node is to blame.
    truths = [harm for harm in harms if harm.name not in IN_A_RANK or harm.rank is not None]
    truths += [Harm(event["fault"], event["host"], event["rank"]) for event in launch.events("obeyed")]

    # Here a node that is cut off can still write, and it takes the others for the lost ones.
    may_be_wrong = bool(plan.nodes_with("long-cut", "first-cut"))
    blamed = [(int(rank) if rank else None, host) for rank, host in _BLAME.findall(log)]
    is_true = [any(_explains(harm, *each) for harm in truths) for each in blamed]
    if not all(is_true) and not may_be_wrong:
        yield f"wrong cause: the log blames {blamed}"
    if plan.launcher == "slurm" or (not launch.has_ranks and not plan.is_requeued):
        said = {"bad-node": "this node is broken", "expire": "time limit"}.get(plan.fault, "")
        if plan.is_left_alone and not re.search(rf"nodewise: .*{harms[0].host}.*{said}", log):
            yield f"no cause: the log has no warning about {harms[0].host} {said}"
        return

    yield from _recorded_causes(launch, truths)
    if _must_name_cause(plan) and not any(is_true):
        yield f"no cause: the log blames {blamed or 'nobody'}"


def _recorded_causes(launch: Launch, truths: list[Harm]) -> Iterator[str]:
    plan = launch.plan
    unused = list(truths)
    is_named = False
    for cause in filter(None, (attempt.cause for attempt in record.read(launch.record_folder))):
        of_its_kind = [harm for harm in unused if harm.name in _KINDS.get(cause.kind, ())]
        fits = [harm for harm in of_its_kind if _explains(harm, cause.rank, cause.host)]
        if fits:
            is_named = True
            if fits[0].name != "bad-node":  # Only a bad node causes more than one failure.
                unused.remove(fits[0])
        elif plan.is_left_alone or NODES[0] not in plan.lost:
            yield f"wrong cause: the record has {cause.kind}, rank {cause.rank} on {cause.host}: {cause.text[:200]!r}"
    # Under srun it is rank 0 that writes the record.
    has_lost_writer = plan.launcher == "srun" and any(harm.rank == 0 for harm in truths)
    if _must_name_cause(plan) and not is_named and not has_lost_writer:
        yield "no cause: the record has none"


def _must_name_cause(plan: Plan) -> bool:
    if plan.label == "spare-off":
        return False
    must_fail = plan.label != "mirror-down" and NODES[0] not in plan.lost
    return plan.is_left_alone or (must_fail and plan.launcher == "run")


def _explains(harm: Harm, rank: int | None, host: str | None) -> bool:
    return harm.host == host and (harm.rank is None or harm.rank == rank)
