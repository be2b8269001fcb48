"""The share of the time that goes to steps that are kept, with a fault about every minute, beside three peers.

Each contender trains one model on two nodes of a test cluster of its own, with the same spares, the same limits,
the same steps between saves and the same faults: a killed rank, a hung rank and a node that is powered off. The job's
first node is never lost, because none of them survives that within the job. A job that ends, or makes no step for
a minute, is submitted again on the nodes that are left, and that time counts against it.

The contenders run at once, for one seed after another. Their faults are staggered, so that their recoveries do not
compete for the cores. The whole takes about 13 minutes. goodput_scripts/ has the training script and each one's set-up,
and docs/developers/goodput.md explains them.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from goodput_scripts import steps

HERE = Path(__file__).resolve().parent
CLUSTER = HERE.parent / "tools/minicluster"
# The last is torchft with one limit shortened: it waits only 1 s for a replica that is late for a step.
CONTENDERS = ["torchrun", "ft_launcher", "nodewise", "torchft", "torchft-eager"]
KINDS = ["kill", "hang", "lost node"]
SLEEP = 0.25  # in each step, in place of a GPU's work
LONGEST_START = 240


class Result(NamedTuple):
    """Of one contender with one seed."""

    last: steps.Step
    goodput: float
    kept_per_minute: float
    costs: list[tuple[str, steps.Cost]]  # of each fault that it got over, with its kind


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("contenders", nargs="*", default=CONTENDERS, help=f"some of: {' '.join(CONTENDERS)}")
    add("--duration", type=float, default=180, help="seconds of training for each seed (%(default)s)")
    add("--interval", type=float, default=60, help="mean seconds between faults (%(default)s)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each picks the faults (%(default)s)")
    add("--limit", type=int, default=5, help="seconds until a rank is hung or a node is lost (%(default)s)")
    add("--save-every", type=int, default=4, help="steps between saves (%(default)s)")
    add("--patience", type=float, default=60, help="seconds without a step until a new job (%(default)s)")
    add("--together", type=int, default=5, help="contenders that run at once (%(default)s)")
    add("--logs", type=Path, help="a new folder in which to keep all logs")
    add("--inside", nargs=3, help=argparse.SUPPRESS)  # a contender, a seed, and its faults' delay
    options = parser.parse_args()
    if unknown := set(options.contenders) - set(CONTENDERS):
        parser.error(f"{', '.join(unknown)}: choose among {', '.join(CONTENDERS)}")
    return options


def plan(seed, options):
    """Each fault's moment, kind and rank. Every three in a row have one of each kind.

    The ranks take turns, as a large job's faults seldom hit one node twice running. nodewise would retire that node.
    """
    dice, count = random.Random(seed), int(options.duration // options.interval)
    kinds = [kind for _ in range(count) for kind in dice.sample(KINDS, 3)][:count]
    first = dice.randrange(2)
    return [
        ((index + dice.uniform(0.02, 0.15)) * options.interval, kind, (first + index) % 2)
        for index, kind in enumerate(kinds)
    ]


def node_count(seed, options):
    """Two train. There is a spare for each that will be lost, and one more."""
    return 3 + sum(kind == "lost node" for _, kind, _ in plan(seed, options))


def say(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout.strip()


def send(step, signal):
    """Signal the process that made this step."""
    say("node", "run", step.host, "bash", "-c", f"kill -{signal} {step.pid}")


class Job:
    """One contender's batch job, seen from its cluster's login host."""

    def __init__(self, name, nodes, options):
        self.name, self.nodes, self.options = name, nodes, options
        self.lost, self.resubmitted = [], []
        self.submit(LONGEST_START)

    def submit(self, patience):
        size = ["-N", str(self.nodes - len(self.lost)), "--exclusive"]
        arguments = [self.name, str(SLEEP), str(self.options.save_every), str(10**9)]
        self.id = say("sbatch", "--parsable", "--no-kill", "--no-requeue", *size, "job.sh", *arguments)
        self.expected_by = time.time() + patience

    def watch(self, until, done=lambda: False):
        """Keep the job running until that moment, or until `done()`."""
        while (now := time.time()) < until and not done():
            silence, stuck = now - os.path.getmtime("steps"), self.options.patience
            is_over = silence > 2 and Path(f"ended.{self.id}").exists()
            if is_over or (silence > stuck and now > self.expected_by):
                self.resubmit(stuck)
            time.sleep(max(0, min(0.5, until - time.time())))

    def resubmit(self, patience):
        self.resubmitted.append(time.time())
        say("scancel", self.id)
        for host in self.lost:  # Slurm would take five minutes to give it up
            say("scontrol", "update", f"NodeName={host}", "State=DOWN", "Reason=lost")
        self.submit(2 * patience)

    def ranks(self, since):
        """Both ranks' newest steps, if they are training and have saved since that moment."""
        enough = 2 * (2 * self.options.save_every + 1)
        recent = [step for step in steps.read(".")[-enough:] if step.began > since]
        is_training = len(recent) == enough and recent[-1].ended > time.time() - 2
        return {step.rank: step for step in recent} if is_training else None

    def wait_for_training(self, since, patience):
        self.watch(time.time() + patience, lambda: self.ranks(since))
        return self.ranks(since)

    def strike(self, kind, ranks, rank):
        victim = ranks[rank]
        if kind == "lost node":
            self.lost.append(victim.host if victim.host != "node1" else ranks[1 - rank].host)
            say("node", "off", self.lost[-1])
            with open(f"lost.{self.id}", "a") as file:
                print(self.lost[-1], file=file)
        else:
            send(victim, "KILL" if kind == "kill" else "RTMIN")
        return time.time()


def contend(name, seed, delay, options):
    """Runs in the contender's cluster and folder, and leaves the faults' moments there."""
    job = Job(name, node_count(seed, options), options)
    if not job.wait_for_training(0, LONGEST_START):
        sys.exit(f"{name} did not start to train.")
    job.expected_by = 0
    Path("ready").touch()
    job.watch(time.time() + 2 * LONGEST_START, Path("go").exists)
    began, faults, struck = time.time(), [], 0
    for moment, kind, rank in plan(seed, options):
        job.watch(began + delay + moment)
        if not (ranks := job.wait_for_training(struck, LONGEST_START)):  # a fault waits for the last recovery
            break
        faults.append((kind, struck := job.strike(kind, ranks, rank)))
    job.watch(began + options.duration)
    job.wait_for_training(struck, LONGEST_START)
    facts = {"began": began, "ended": time.time(), "faults": faults, "resubmitted": job.resubmitted}
    Path("facts").write_text(json.dumps(facts))


def start(folder, command, *, nodes, limit, ranks=2):
    """Run the command in a new folder with the scripts, on the login host of a new cluster."""
    shutil.copytree(HERE / "goodput_scripts", folder)
    (folder / "steps").touch()
    env = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "LIMIT": str(limit),
        "RANKS": str(ranks),
        "TORCHFT_USE_OTEL": "false",
        "NODEWISE_HOME": f"{folder}/home",
    }
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    with open(folder / "log", "w") as log:
        return subprocess.Popen(
            [CLUSTER, "-n", str(nodes), *command], cwd=folder, env=env, stdout=log, stderr=log
        )


def run_together(names, seed, root, options):
    """The delays span half an interval, so that the last contender too gets over its last fault in time."""
    running, nodes = {}, node_count(seed, options)
    stagger = options.interval / 2 / max(1, len(names) - 1)
    for index, name in enumerate(names):
        inside = ["--inside", name, str(seed), str(stagger * index)]
        command = [sys.executable, HERE / "goodput.py", *sys.argv[1:], *inside]
        running[root / name] = start(root / name, command, nodes=nodes, limit=options.limit)
    while not all((folder / "ready").exists() or one.poll() is not None for folder, one in running.items()):
        time.sleep(0.5)
    time.sleep(10)  # spares may still be starting
    for folder in running:
        (folder / "go").touch()
    for process in running.values():
        process.wait()


def summarize(folder):
    """Prints each fault's cost and the goodput. Returns a `Result`, if it ran."""
    if not (folder / "facts").exists():
        tails = [path.read_text()[-2000:] for path in [*sorted(folder.glob("slurm-*.out")), folder / "log"]]
        print(f"{folder.name} could not be measured:", *tails, sep="\n", flush=True)
        return None
    facts, log = json.loads((folder / "facts").read_text()), steps.read(folder)
    began, ended = facts["began"], facts["ended"]
    share, costs = steps.goodput(log, began, ended), []
    print(
        f"{folder.name}: {share:.1%} of {ended - began:.0f} s, with steps of {steps.usual_length(log):.3f} s"
    )
    for kind, struck in facts["faults"]:
        if cost := steps.cost(log, struck):
            costs.append((kind, cost))
        until = struck + cost.detection + cost.restart if cost else ended
        again = sum(struck < moment < until for moment in facts["resubmitted"])
        outcome = f"cost {sum(cost):.1f} s" if cost else "was never got over"
        print(f"  {kind} at {struck - began:.0f} s {outcome}" + f", and {again} new job(s)" * bool(again))
    rest = (1 - share) * (ended - began) - sum(sum(cost) for _, cost in costs)
    print(
        f"  saving and all else cost {rest:.1f} s; new jobs in all: {len(facts['resubmitted'])}", flush=True
    )
    kept = sum(began < step.ended <= ended for step in steps.kept(log))
    return Result(log[-1], share, 60 * kept / (ended - began), costs)


def compare_weights(results, root):
    """The unbroken run is plain DDP with no sleep, for as many steps as any contender has made."""
    most = max(run.last.number for runs in results.values() for run in runs.values())
    launch = ["torchrun", "--master-addr", "127.0.0.1", "--master-port", "29501", "--nproc-per-node", "2"]
    command = [*launch, "train.py", "torchrun", "0", str(most), str(most)]
    start(root / "unbroken", command, nodes=1, limit=60).wait()
    unbroken = {step.number: step.weights for step in steps.read(root / "unbroken")}
    print("\nAre the last weights those of an unbroken run?")
    for name, runs in results.items():
        for seed, run in runs.items():
            number, weights = run.last.number, run.last.weights
            verdict = "unknown" if number not in unbroken else "yes" if unbroken[number] == weights else "no"
            print(f"  {name}, seed {seed}: {verdict}, at step {number}")


def print_costs(results):
    print(f"\n{'Mean seconds':26}{'detection':>10}{'restart':>10}{'redone':>10}{'all':>10}")
    for name, runs in results.items():
        for kind in KINDS:
            if costs := [cost for run in runs.values() for its_kind, cost in run.costs if its_kind == kind]:
                means = list(map(statistics.mean, zip(*costs, strict=True)))
                print(f"{name:15}{kind:11}" + "".join(f"{part:10.2f}" for part in (*means, sum(means))))


def print_goodputs(results):
    print(f"\n{'Mean':15}{'goodput':>8}{'kept steps a minute':>21}   by seed")
    for name, runs in results.items():
        goodput = statistics.mean(run.goodput for run in runs.values())
        kept = statistics.mean(run.kept_per_minute for run in runs.values())
        each = ", ".join(f"{seed}: {run.goodput:.1%}" for seed, run in runs.items())
        print(f"{name:15}{goodput:8.1%}{kept:21.1f}   {each}", flush=True)


def main(root, options):
    names, seeds = list(dict.fromkeys(options.contenders)), list(dict.fromkeys(options.seeds))
    results = {}  # by contender, and then by seed
    for seed in seeds:
        count, nodes = len(plan(seed, options)), node_count(seed, options)
        print(f"{count} faults from seed {seed}, on {nodes} nodes", flush=True)
        for index in range(0, len(names), options.together):
            group = names[index : index + options.together]
            run_together(group, seed, root / str(seed), options)
            for name in group:
                if result := summarize(root / str(seed) / name):
                    results.setdefault(name, {})[seed] = result
    if results:
        print_costs(results)
        print_goodputs(results)
        compare_weights(results, root)
    return sum(map(len, results.values())) < len(names) * len(seeds)


if __name__ == "__main__":
    options = parse()
    if options.inside:
        contend(options.inside[0], int(options.inside[1]), float(options.inside[2]), options)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(main((options.logs or Path(scratch)).resolve(), options))
