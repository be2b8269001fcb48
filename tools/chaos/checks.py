"""Judges what a run's processes wrote down. Each function yields the promises that were broken."""

import contextlib
import pickle
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from faults import Harm
from launch import Launch
from plan import ITEMS, LOSSES, NODES, PASSING, PER_NODE
from workloads import KEEP, read_inputs

from nodewise._tasks.journal import records


def was_too_long(launch: Launch, harm: Harm) -> bool:
    """Whether a loaded machine was so late to end a passing fault that the job may take it for a loss."""
    is_a_rank = harm.name == "pause" and launch.plan.launcher == "srun"
    return harm.lasted >= launch.plan.lost_after and not is_a_rank


def struck(launch: Launch, harm: Harm) -> Iterator[str]:
    """The launch that met the fault, and had no restarts."""
    plan = launch.plan
    yield from _in_step(launch)
    if plan.fault in PASSING:
        if not was_too_long(launch, harm):
            yield from (f"false alarm: {problem}" for problem in [*_clean(launch), *_done_once(launch)])
        return
    spared = plan.launcher == "batch" and (plan.fault == "kill-rank" or set(plan.lost) - {NODES[0]})
    if spared or (plan.fault == "full-disk" and plan.workload != "map"):
        yield from (f"not survived: {problem}" for problem in _clean(launch))
    elif plan.workload != "map" and plan.fault != "kill-any" and launch.events("finished"):
        yield "a rank finished as if nothing had happened"
    for event in launch.events("raised"):
        if not _is_fair(launch, harm, event):
            yield f"wrong error: {_said(event)}"


def _is_fair(launch: Launch, harm: Harm, event: dict) -> bool:
    """An error is ours, or torch's about a peer, and blames nobody but the victim."""
    plan, kinds = launch.plan, event["kinds"]
    if plan.fault == "full-disk":
        return "No space" in event["text"]
    if "RankLost" in kinds:
        is_cut_off = plan.fault == "long-cut" and event["host"] == plan.victim
        return is_cut_off or harm.ends_all or event["blamed"] == plan.victim
    if plan.needs_torch and "RuntimeError" in kinds:
        return "gloo" in event["text"]
    is_torn_down = plan.launcher != "srun" and "Stopped" in kinds
    return is_torn_down or (
        plan.launcher == "batch" and "NodewiseError" in kinds and "TasksFailed" not in kinds
    )


def left_alone(launch: Launch, harms: list[Harm], recorded: dict[int, str], disk: Path) -> Iterator[str]:
    """The job that had to get over its faults by itself."""
    plan, status = launch.plan, launch.status()
    if plan.launcher == "srun" and not plan.lost:  # it has no restarts, so it can only end
        if not status or launch.events("finished"):
            yield f"a job that hung ended with status {status}"
        return
    if status != 0:
        yield f"not survived: the job ended with status {status}"
        return
    last = max(event["attempt"] for event in launch.events("began"))
    ranks = sorted(launch.events("began", attempt=last), key=lambda event: event["rank"])
    if (finished := len(launch.events("finished", attempt=last))) != len(ranks):
        yield f"not survived: {finished} of {len(ranks)} processes finished"
    if edited := launch.events("imported", is_edited=True):
        yield f"wrong code: attempt {edited[0]['attempt']} ran what was edited after the job was submitted"
    if last[0] != plan.is_requeued:
        yield f"the job was requeued {last[0]} times"
    if launch.has_ranks and not last[0]:
        yield from _well_placed(launch, harms, [event["host"] for event in ranks[::PER_NODE]])
    if plan.workload == "map":
        yield from _in_step(launch)
        yield from _results_kept(launch, recorded, disk)
        yield from _results_fresh([launch], disk)


def _well_placed(launch: Launch, harms: list[Harm], hosts: list[str]) -> Iterator[str]:
    """The last attempt's nodes, by node rank."""
    plan = launch.plan
    working = NODES[: len(NODES) - plan.spares]
    unfit = {harm.host for harm in harms if harm.name in (*LOSSES, "bad-node")}
    doubtful = unfit | {harm.host for harm in harms if harm.name.endswith("-agent")}
    if len(harms) == 1 and unfit.intersection(hosts):
        yield f"wrong nodes: the job finished on {hosts}"
    if len(hosts) < min(len(working), len(NODES) - len(doubtful)):
        yield f"left idle: the job finished on only {hosts}"
    is_whole = len(hosts) == len(working)
    if is_whole and any(host in hosts and hosts.index(host) != rank for rank, host in enumerate(working)):
        yield f"wrong nodes: a survivor changed its rank, in {hosts}"


def recovered(first: Launch, second: Launch, recorded: dict[int, str], folders: list[Path]) -> Iterator[str]:
    """The launch after the fault. `folders` are its disks."""
    plan = first.plan
    if problems := [*_clean(second), *_in_step(second)]:
        yield from (f"no recovery: {problem}" for problem in problems)
    elif plan.workload in ("save", "resume"):
        committed = max((event["step"] for event in first.events("agreed", outcome="committed")), default=0)
        begun = max((event["step"] for event in first.events("saving")), default=0)
        start = second.events("agreed", what="resume")[0]["outcome"]
        if not committed <= start <= begun:
            yield f"checkpoint lost: step {committed} was committed, {begun} begun, and {start} resumed"
        for folder in folders:
            if len(names := sorted(path.name for path in (folder / "run").iterdir())) > KEEP:
                yield f"not pruned: {folder.name} holds {names}"
    elif plan.workload == "map":
        yield from _results_kept(second, recorded, folders[0])
        yield from _results_fresh([first, second], folders[0])


def _results_kept(launch: Launch, recorded: dict[int, str], disk: Path) -> Iterator[str]:
    tokens = dict(launch.events("results")[-1]["results"])
    recorded = {item: token for item, token in recorded.items() if item not in launch.edited}
    again = {event["item"] for event in launch.events("tick") if launch.folder.name == "second"}
    if lost := [item for item, token in recorded.items() if tokens[item] != token or item in again]:
        yield f"result lost: items {lost[:10]} were recorded, and ran again"
    if twice := _repeated(item for item, _ in results_in(disk) if item not in launch.edited):
        yield f"recorded twice: items {twice}"
    elif dict(results_in(disk)) != tokens:
        yield "wrong results: they are not those in the journal"


def _results_fresh(launches: list[Launch], disk: Path) -> Iterator[str]:
    """Each result comes from a run that read the inputs as they are now."""
    if not launches[-1].edited:
        return
    read = {event["token"]: event["read"] for launch in launches for event in launch.events("tick")}
    results = launches[-1].events("results")[-1]["results"]
    if stale := [item for item, token in results if read[token] != read_inputs(disk / "inputs", item)]:
        yield f"stale results: the inputs of items {stale[:10]} have changed since they ran"


def results_in(disk: Path) -> list[tuple[int, str]]:
    """The item and token of each result in the journals."""
    with contextlib.closing(records.JournalReader(disk / "run")) as reader:
        return [
            pickle.loads(reader.result(records.place(records.number(path), offset)))[:2]
            for path in sorted(disk.glob("run/*.journal"))
            for kind, offset, _ in records.read(path)
            if kind == records.TASK
        ]


def _clean(launch: Launch) -> Iterator[str]:
    if raised := launch.events("raised"):
        yield _said(raised[0])
    elif (finished := len(launch.events("finished"))) != launch.size:
        yield f"{finished} of {launch.size} processes finished"
    elif status := launch.status():
        yield f"exit status {status}"


def _done_once(launch: Launch) -> Iterator[str]:
    local = launch.plan.storage == "local"
    if twice := _repeated((event["step"], local and event["host"]) for event in launch.events("built")):
        yield f"built twice: {twice}"
    if twice := _repeated(event["item"] for event in launch.events("tick") if "item" in event):
        yield f"items ran twice: {twice}"


def _in_step(launch: Launch) -> Iterator[str]:
    """All ranks saw the same things in the same order, as far as each got."""
    stories = [
        [(event["what"], event["step"], event["outcome"]) for event in launch.events("agreed", rank=rank)]
        for rank in range(launch.size)
    ]
    longest = max(stories, key=len)
    for rank, story in enumerate(stories):
        if differing := [
            (mine, theirs) for mine, theirs in zip(story, longest, strict=False) if mine != theirs
        ]:
            yield f"out of step: rank {rank} saw {differing[0][0]}, and another {differing[0][1]}"
        elif len(story) < len(longest) - 1:
            yield f"out of step: a rank went {len(longest) - len(story)} calls past rank {rank}"
    results = [event["results"] for event in launch.events("results")]
    if any(each != results[0] or [item for item, _ in each] != list(range(ITEMS)) for each in results):
        yield "wrong results: they differ between ranks, or are not one for each item in order"


def _repeated(values) -> list:
    return [value for value, count in Counter(values).items() if count > 1][:10]


def _said(event: dict) -> str:
    return f"rank {event['rank']} on {event['host']} raised {event['kinds'][0]}: {event['text'][:300]!r}"
