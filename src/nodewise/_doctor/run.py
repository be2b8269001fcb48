"""The doctor's run: connect, look, compare, reduce. It reports however far it gets."""

import contextlib
import os
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from .._base import exit_hooks, sockets
from .._base.debug import swallow
from .._base.errors import NodewiseError, TimedOut
from .._base.redaction import without_secrets
from .._base.sockets import host_name
from .._base.text import warn
from .._base.variables import seconds
from .._collective import identity, session
from .._collective.protocol.rounds import to_all, to_root
from .._collective.startup.rendezvous import choose_rendezvous
from .._devices import accelerators
from .._once.filesystem_groups import leaders
from .._placement.detect import explain
from .._placement.placement import SINGLE, Placement
from . import all_reduce, checks, gpu_checks, network, probe
from .checks import Finding
from .facts import gather
from .report import DoctorReport

_PATIENCE = 30  # seconds
_CHANNEL = "doctor"  # the main channel stays blocked if the all-reduce hangs
_SPOIL_ALL_REDUCE = {"torch", "interface", "gpu-wrong"}


def run(paths: Sequence[str], as_json: bool) -> int:
    """Collective. Prints the report, and returns the exit status: 1 if anything was found."""
    patience = seconds("NODEWISE_CONNECT_TIMEOUT", _PATIENCE)
    os.environ["NODEWISE_CONNECT_TIMEOUT"] = str(patience)
    paths = list(paths or [".", os.environ.get("TMPDIR") or "/tmp"])
    report = DoctorReport()
    ranks = None
    placement = SINGLE
    speaks = True
    try:
        placement = identity.locate()
        report.reason = without_secrets(explain(os.environ), os.environ)
        report.launcher = placement.launcher
        report.world_size = placement.world_size
        ranks = session.Session(placement) if placement.world_size == 1 else session.current()
    except (NodewiseError, OSError) as error:
        report.findings += _unconnected(placement, error, has_rank=report.launcher is not None)
        # One report a node is enough, when all its ranks would say the same.
        if isinstance(error, TimedOut) and placement.local_rank:
            speaks = False
            warn(f"rank {placement.rank} could not connect either.")
    report.ranks = [gather(placement, ranks, paths, patience)]
    if ranks:
        try:
            _together(report, ranks, patience)
            speaks = ranks.rank == 0
        except NodewiseError as error:
            remedy = "Look in that rank's log, and run the same command on every rank."
            report.findings.append(Finding("connection", (host_name(),), probe.worded(error), remedy))
            speaks = ranks.rank == ranks.node_ranks[0]
    own = report.ranks[0]
    report.findings = checks.merged([*report.findings, *checks.of_rank(own), *gpu_checks.of_products([own])])
    if speaks:
        print(report.json() if as_json else report.text(), flush=True)
    return _leave(ranks, int(bool(report.findings)))


def _unconnected(placement: Placement, error: Exception, *, has_rank: bool) -> list[Finding]:
    here = (host_name(),)
    problem = probe.worded(error)
    if not has_rank:
        remedy = "Correct or unset those variables. `nodewise submit` drops the inherited ones."
        return [Finding("variables", here, problem, remedy)]
    remedy = "Check that every rank runs this command, and that the nodes can reach each other's TCP ports."
    findings = [Finding("connection", here, problem, remedy)]
    is_spread = placement.launcher != "nodewise" and (placement.num_nodes or 1) > 1  # not simulated nodes
    with swallow(NodewiseError):
        if is_spread and choose_rendezvous(placement, os.environ, None, None, None).host == sockets.LOOPBACK:
            problem = f"The ranks are on {placement.num_nodes} nodes, but were told to meet on loopback."
            remedy = "Put the name of rank 0's node in MASTER_ADDR or NODEWISE_RENDEZVOUS."
            findings.append(Finding("rendezvous", here, problem, remedy))
    return findings


def _together(report: DoctorReport, ranks: session.Session, patience: float) -> None:
    """Fill in rank 0's report."""

    def collect(name: str, value: Any) -> list[Any]:
        found: list[Any] = ranks.exchange(name, value, to_root, channel=_CHANNEL)
        return found

    def from_first(value: Any) -> Any:
        return ranks.exchange("doctor", value, to_all(itemgetter(0)), channel=_CHANNEL)

    (own,) = report.ranks
    # The name makes ranks that were given different numbers of paths raise OutOfStep.
    everyone = collect(f"doctor with {len(own.paths)} path(s)", own)
    report.ranks = everyone or [own]
    writable = [not any(rank.paths[index].problem for rank in everyone) for index in range(len(own.paths))]
    for index, can_write in enumerate(from_first(writable)):
        if can_write or not ranks.tree:
            report.leaders[index] = leaders(own.paths[index].path) if ranks.tree else [0]

    if everyone:
        report.findings += checks.of_job(everyone, ranks.placement.launcher, report.leaders)
        report.findings += gpu_checks.of_products(everyone)
    skipped = None
    if ranks.world_size == 1:
        skipped = "there is only one rank"
    elif any(finding.check in _SPOIL_ALL_REDUCE for finding in report.findings):
        skipped = "mend the findings first"
    elif not all(rank.device for rank in everyone):
        skipped = "it needs torch on every rank"
    report.all_reduce = from_first(skipped)
    if report.all_reduce is None:
        has_gpus = from_first(all(rank.gpu for rank in everyone))
        _reduce(report, ranks, patience, has_gpus=has_gpus)
    if everyone:
        report.findings += gpu_checks.of_fabric(everyone)


def _reduce(report: DoctorReport, ranks: session.Session, patience: float, *, has_gpus: bool) -> None:
    """All ranks get all outcomes, so that they agree on what follows."""
    with network.nccl_log() if has_gpus else contextlib.nullcontext(lambda: None) as network_taken:
        own = probe.attempt(lambda: all_reduce.measure("auto" if has_gpus else "cpu", patience), patience)
        if not isinstance(own, str):
            own.timing.network = network_taken()
        outcomes = ranks.exchange("doctor's all-reduce", own, channel=_CHANNEL)
        if _note_failures(report, ranks, outcomes):
            report.all_reduce = "it failed"
            return
        timing = outcomes[0].timing
        report.all_reduce = timing
        if ranks.rank == 0:
            for facts, outcome in zip(report.ranks, outcomes, strict=True):
                facts.network = outcome.timing.network
        if timing.backend == accelerators.gpu().backend and len(set(ranks.nodes)) > 2:
            _compare_nodes(report, ranks, timing.bytes, patience)
    wrong = [outcome.wrong for outcome in outcomes]
    if any(wrong):
        report.all_reduce = "it gave wrong sums"
    if not any(finding.check == "link-wrong" for finding in report.findings):
        _note_failures(report, ranks, wrong)


def _compare_nodes(report: DoctorReport, ranks: session.Session, size: int, patience: float) -> None:
    own = probe.attempt(lambda: all_reduce.measure_pairs(ranks.nodes, size, patience), patience)
    views = ranks.exchange("doctor's pairs", own, to_root, channel=_CHANNEL)
    if views and not _note_failures(report, ranks, views):
        report.findings += gpu_checks.of_pairs(report.ranks, chain.from_iterable(views))


def _note_failures(report: DoctorReport, ranks: session.Session, outcomes: Sequence[object]) -> bool:
    """An outcome that is text is a failure. Returns whether there was one."""
    remedy = (
        "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface on which all nodes reach each other, "
        "and open its ports. NCCL_DEBUG=INFO shows what NCCL tries."
    )
    failures = [
        Finding("all-reduce", (host,), f"The all-reduce failed: {outcome}", remedy)
        for host, outcome in zip(ranks.hosts, outcomes, strict=True)
        if isinstance(outcome, str)
    ]
    report.findings += failures
    return bool(failures)


def _leave(ranks: session.Session | None, status: int) -> int:
    if ranks:
        # Launchers end all ranks when one exits with an error, so none leaves before the report is out.
        with swallow(NodewiseError):
            status = max(ranks.exchange("doctor's verdict", status, channel=_CHANNEL))
        session.shutdown()
    if probe.any_stuck():
        exit_hooks.exit_now(status)  # torch would wait at exit for what it is stuck in
    return status
