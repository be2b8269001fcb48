"""Restarts, the split of time and the cost of watching, on the tests' pretend device. No figure here is a GPU's.

Its work is queued, and the survivors of a kill block as they do under NCCL. Arguments choose among restart, split and
watching. The whole takes about a minute, since a slow rank is named only after 30 s.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from nodewise._jobs import record

TESTS = Path(__file__).resolve().parent.parent / "tests"
KILLS = 5

PRELUDE = """
import json, os, signal, sys, threading, time, torch, nodewise as nw
from pretend_device import DEVICE

def tell(**facts):
    with open("facts", "a") as file:
        file.write(json.dumps({"rank": job.rank, **facts}) + "\\n")

job = nw.init()
model = nw.prepare(torch.nn.Linear(8, 8))
"""

RESTART = """
optimizer = torch.optim.Adam(model.parameters())
checkpoints = nw.Checkpoints("run", {"model": model, "optimizer": optimizer})
first = checkpoints.resume()
for step in range(first, first + 10):
    if (job.rank, step) == (3, first + 8) and job.restart_count < int(sys.argv[1]):
        tell(killed=time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)
    DEVICE.compute(0.02)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    DEVICE.synchronize()
    if (job.rank, step) == (0, first):
        tell(stepped=time.monotonic())
    if step == first + 2:
        checkpoints.save(step + 1)
        checkpoints.wait()
"""

# The host waits for the device only at every fourth step. So the device hides three of four waits for a batch.
SPLIT = """
def load(_):
    global starved
    began, is_idle = time.monotonic(), DEVICE.is_idle()
    time.sleep(0.04)
    starved += is_idle * (time.monotonic() - began)
    return torch.ones(8)

slowness, steps, starved = float(sys.argv[1]), int(sys.argv[2]), 0
loader = nw.prepare(torch.utils.data.DataLoader(range(steps * job.world_size), collate_fn=load))
for step, batch in enumerate(loader):
    DEVICE.compute(0.1 * (slowness if job.rank == 1 else 1))
    model(batch).sum().backward()
    if step % 4 == 3:
        DEVICE.synchronize()
    if step == 3:
        began, DEVICE.busy, starved = time.monotonic(), 0, 0
seconds = time.monotonic() - began
tell(compute=DEVICE.busy / seconds, data=starved / seconds)
"""

WATCHING = """
from nodewise._watch import device_clock, progress

sampler = next(thread for thread in threading.enumerate() if thread.name == "nodewise-sampler")
clock = time.pthread_getcpuclockid(sampler.ident)
for step, batch in enumerate(nw.prepare(torch.utils.data.DataLoader(torch.ones(640, 8)))):
    if step == 20:
        began, used, waits = time.monotonic(), time.clock_gettime(clock), DEVICE.synchronizes
    DEVICE.compute(0.01)
    model(batch).sum().backward()
    nw.should_stop()
added = DEVICE.synchronizes - waits
sampling = (time.clock_gettime(clock) - used) / (time.monotonic() - began)
DEVICE.synchronize()

def count():
    for waiting in progress.waiting_for_data, progress.waiting_for_others:
        with waiting:
            progress.tick()

def cpu_seconds(work):
    began = time.thread_time()
    for _ in range(100):
        work()
    return (time.thread_time() - began) / 100

plain, timed = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
graphs = [each(batch).sum() for each in (plain, timed)]
device_clock.time_gradients(timed)
passes = progress.own().timed_passes
works = [count, *(lambda graph=graph: graph.backward(retain_graph=True) for graph in graphs)]
counting, without, with_marks = map(min, zip(*([cpu_seconds(work) for work in works] for _ in range(10))))
assert progress.own().timed_passes > passes
tell(added=added, sampling=sampling, marking=(counting + with_marks - without) / 0.01)
"""


def run(script, ranks, *arguments, restarts=0):
    """Returns what the ranks told, the launcher's messages, and the job's attempts."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.py").write_text(PRELUDE + script)
        env = os.environ | {
            "NODEWISE_TEST_ACCELERATOR": "pretend_device:DEVICE",
            "PRETEND_VISIBLE_DEVICES": ",".join(map(str, range(ranks))),
            "PYTHONPATH": str(TESTS),
            "NODEWISE_HOME": str(folder / "home"),
        }
        command = [sys.executable, "-m", "nodewise", "run", "--preload=torch", f"--restarts={restarts}"]
        command += ["job.py", *map(str, arguments)]
        result = subprocess.run(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        facts = [json.loads(line) for line in (folder / "facts").read_text().splitlines()]
        [job] = folder.glob("home/jobs/*")
        return facts, result.stderr, record.read(job)


def restart():
    facts, _, _ = run(RESTART, 4, KILLS, restarts=KILLS)
    kills = [fact["killed"] for fact in facts if "killed" in fact]
    steps = [fact["stepped"] for fact in facts if "stepped" in fact]
    times = [step - kill for kill, step in zip(kills, steps[1:], strict=True)]
    print(
        f"from a SIGKILL of one of 4 ranks to the next step: {statistics.median(times):.2f} s, "
        f"and at most {max(times):.2f} s in {KILLS} kills (goal: 1 s)"
    )


def split():
    for slowness, steps in (1, 48), (2, 160):
        facts, said, [attempt] = run(SPLIT, 3, slowness, steps)
        errors = []
        for fact in facts:
            shown = attempt.splits[fact["rank"]]
            parts = shown.compute, shown.data, shown.others
            total = sum(parts) + shown.paused + shown.unsplit
            truths = fact["compute"], fact["data"], 1 - fact["compute"] - fact["data"]
            errors += [100 * abs(part / total - truth) for part, truth in zip(parts, truths, strict=True)]
        named = re.findall(r"(rank \d+) on \S+ is (\S+) slower", said)
        print(
            f"rank 1's device takes {slowness}x as long: the split is within {max(errors):.1f} points of the "
            f"truth (goal: 10). Named as slow: {', '.join(map(' at '.join, named)) or 'nobody'}"
        )


def watching():
    facts, _, _ = run(WATCHING, 2)
    worst = max(facts, key=lambda fact: fact["sampling"] + fact["marking"])
    print(
        f"the sampler takes {worst['sampling']:.2%} of a 10 ms step, and the counters and marks "
        f"{worst['marking']:.2%} (goal: 1% together). Synchronizes added: {sum(fact['added'] for fact in facts)}"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (restart, split, watching)}
    if set(sys.argv[1:]) - parts.keys():
        sys.exit(f"Choose among {', '.join(parts)}.")
    print("On the pretend device, which is no GPU:")
    for name in sys.argv[1:] or parts:
        parts[name]()
