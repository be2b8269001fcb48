"""Breaks running jobs on the test cluster, and checks that nodewise keeps its promises."""

import argparse
import importlib
import json
import os
import pkgutil
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import namespaces
import psutil
import trial
from plan import TORCH, Plan, plan_of

import nodewise as nw
from nodewise._base import live_objects

_ALWAYS = 4  # so many run side by side however busy the machine is
_BUSY = 96  # percent of all CPUs, above which no more are started


def seeds(text: str) -> range:
    first, _, last = text.partition("-")
    if not (found := range(int(first), int(last or first) + 1)):
        raise ValueError
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/chaos", description=__doc__)
    add = parser.add_argument
    add("seeds", nargs="*", type=seeds, default=[range(500)], help="such as 17 or 0-499 (the default)")
    add(
        "-j",
        "--jobs",
        type=int,
        default=32,
        help="the most runs at a time, while CPUs are free (default: 32)",
    )
    add("--only", action="append", default=[], metavar="WORD", help="only seeds whose plan has this word")
    add("--list", action="store_true", help="print the plans, and run nothing")
    add("--keep", action="store_true", help="keep the logs of runs that pass, too")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error(f"--jobs {options.jobs} would run nothing. Give 1 or more.")
    plans = [plan_of(seed) for seed in dict.fromkeys(seed for each in options.seeds for seed in each)]
    plans = [plan for plan in plans if {*options.only} <= {plan.label, *re.findall(r"[\w-]+", str(plan))}]
    if not plans:
        parser.error(f"none of these seeds has {' and '.join(options.only)} in its plan. --list shows them.")
    if options.list:
        print(*plans, sep="\n")
        return 0
    if os.geteuid() or not all(map(shutil.which, ["slurmd", "bindfs"])):
        parser.error("it needs root, and Debian's slurmctld, slurmd, slurm-client, iproute2 and bindfs.")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles all that has been edited
    preload(with_torch=any(plan.needs_torch for plan in plans))

    start = time.monotonic()
    failed = campaign(plans, options.jobs, options.keep)
    summarise(plans, failed, time.monotonic() - start)
    return bool(failed)


def preload(*, with_torch: bool) -> None:
    """Import what each forked rank would otherwise import for itself."""
    _ = nw.map, nw.Slurm, nw.Submission
    for name in "encodings.idna", "nodewise._watch.watcher":
        importlib.import_module(name)
    if with_torch:
        for name in TORCH:
            importlib.import_module(name)
        _ = nw.init, nw.Checkpoints
        for module in pkgutil.walk_packages(
            sys.modules["nodewise._training"].__path__, "nodewise._training."
        ):
            importlib.import_module(module.name)
    live_objects.freeze()  # or each fork's first collection copies all of torch's objects


def campaign(plans: list[Plan], jobs: int, keep: bool) -> list[Plan]:
    """Returns those that failed. A run spends most of its time waiting, so free CPUs are filled with more."""
    root = Path(tempfile.mkdtemp(prefix="chaos-"))
    waiting, running, failed = plans[::-1], {}, []
    while waiting or running:
        is_free = psutil.cpu_percent(0.5) < _BUSY
        if waiting and len(running) < jobs and (is_free or len(running) < _ALWAYS):
            plan = waiting.pop()
            running[namespaces.fork(partial(trial.run, plan, root / str(plan.seed)))] = plan, time.monotonic()
        while running:
            pid, _ = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            plan, began = running.pop(pid)
            cost = f"{time.monotonic() - began:.0f} s"
            if not report(plan, root / str(plan.seed), cost, keep):
                failed.append(plan)
    if not any(root.iterdir()):
        root.rmdir()
    return failed


def report(plan: Plan, folder: Path, cost: str, keep: bool) -> bool:
    """Print one run's verdict, and return whether it passed."""
    file = folder / "verdict.json"
    verdict = (
        json.loads(file.read_text()) if file.exists() else {"problems": ["the run itself broke: see above"]}
    )
    if problems := verdict["problems"]:
        lines = [f"FAILED {plan}", *problems[:6], f"It hit: {'; '.join(verdict.get('hit', [])) or 'nothing'}"]
        print(*lines, sep="\n    ")
    else:
        late = " (the fault was ended too late to count as passing)" if verdict["too_long"] else ""
        print(f"ok     {plan}: {cost}, idle for at most {verdict['idle']:.0f} s{late}")
    if problems or keep:
        print(f"    Logs: {folder}")
    else:
        shutil.rmtree(folder)
    sys.stdout.flush()
    return not problems


def summarise(plans: list[Plan], failed: list[Plan], seconds: float) -> None:
    def tags(plan: Plan) -> list[str]:
        found = [plan.label, *(f"({twist})" for twist in plan.twists)]
        if plan.spares:
            found.append("(with a spare)")
        if plan.place:
            found.append(f"({plan.place})")
        if plan.has_gpus:
            found.append("(pretend GPU)")
        if plan.is_resized:
            found.append("(resized)")
        return found

    def tally(some: list[Plan]) -> Counter[tuple[str, str]]:
        return Counter(
            (tag, column) for plan in some for tag in tags(plan) for column in (plan.workload, "all")
        )

    def cell(tag: str, column: str) -> str:
        count = runs[tag, column]
        return f"{count - bad[tag, column]}/{count}" if count else ""

    runs = tally(plans)
    bad = tally(failed)
    columns = [*sorted({plan.workload for plan in plans}), "all"]
    print(f"\n{'passed':17}", *(f"{column:>7}" for column in columns))
    for tag in sorted({tag for tag, _ in runs}, key=lambda tag: (tag.startswith("("), tag)):
        print(f"{tag:17}", *(f"{cell(tag, column):>7}" for column in columns))
    print(f"\n{len(plans) - len(failed)} of {len(plans)} runs passed, in {seconds:.0f} s.")
    if failed:
        print("Replay: python tools/chaos", *sorted(plan.seed for plan in failed))


if __name__ == "__main__":
    sys.exit(main())
