"""Breaks running jobs on the test cluster, and checks that nodewise keeps its promises. See docs/testing.md."""

import argparse
import gc
import importlib
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import namespaces
import trial
from plan import FAULTS, TORCH, WORKLOADS, Plan, plan_of


def seeds(text: str) -> range:
    first, _, last = text.partition("-")
    if not (found := range(int(first), int(last or first) + 1)):
        raise ValueError
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/chaos", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=seeds, default=[range(240)], help="such as 17 or 0-239")
    parser.add_argument("-j", "--jobs", type=int, default=4, help="runs at a time (default: 4)")
    parser.add_argument("--keep", action="store_true", help="keep the logs of runs that pass, too")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error(f"--jobs {options.jobs} would run nothing. Give 1 or more.")
    if os.geteuid() or not all(map(shutil.which, ["slurmd", "bindfs"])):
        parser.error("it needs root, and Debian's slurmctld, slurmd, slurm-client, iproute2 and bindfs.")
    plans = [plan_of(seed) for seed in dict.fromkeys(seed for each in options.seeds for seed in each)]
    os.environ["OMP_NUM_THREADS"] = "1"
    for module in TORCH if any(plan.needs_torch for plan in plans) else ():
        importlib.import_module(module)
    gc.freeze()  # or each fork's first collection copies all of torch's objects

    root = Path(tempfile.mkdtemp(prefix="chaos-"))
    waiting, running, failed = plans[::-1], {}, []
    while waiting or running:
        while waiting and len(running) < options.jobs:
            plan = waiting.pop()
            running[namespaces.fork(partial(trial.run, plan, root / str(plan.seed)))] = plan
        plan = running.pop(os.wait()[0])
        if not report(plan, root / str(plan.seed), options.keep):
            failed.append(plan)
    if not any(root.iterdir()):
        root.rmdir()
    summarise(plans, failed)
    return bool(failed)


def report(plan: Plan, folder: Path, keep: bool) -> bool:
    """Print one run's verdict, and return whether it passed."""
    file = folder / "verdict.json"
    verdict = (
        json.loads(file.read_text()) if file.exists() else {"problems": ["the run itself broke: see above"]}
    )
    if problems := verdict["problems"]:
        lines = [f"FAILED {plan}", *problems[:6], f"It hit {verdict.get('hit', 'nothing')!r}."]
        print(*lines, sep="\n    ")
    else:
        late = " (the cut was mended too late to count as short)" if verdict["too_long"] else ""
        late += f" (the last to end: {verdict['last']!r})" if verdict["ended_after"] > 20 else ""
        print(f"ok     {plan}: over after {verdict['ended_after']:.1f} s{late}")
    if problems or keep:
        print(f"    Logs: {folder}")
    else:
        shutil.rmtree(folder)
    sys.stdout.flush()
    return not problems


def summarise(plans: list[Plan], failed: list[Plan]) -> None:
    runs, bad = (Counter((plan.workload, plan.fault) for plan in each) for each in (plans, failed))
    print("\npassed", *(f"{fault:>10}" for fault in FAULTS))
    for workload in WORKLOADS:
        counts = [(runs[workload, fault], bad[workload, fault]) for fault in FAULTS]
        print(f"{workload:6}", *(f"{f'{count - wrong}/{count}':>10}" for count, wrong in counts))
    print(f"\n{len(plans) - len(failed)} of {len(plans)} runs passed.")
    if failed:
        print("Replay: python tools/chaos", *sorted(plan.seed for plan in failed))


if __name__ == "__main__":
    sys.exit(main())
