"""examples/pretrain.py, killed and resumed on other numbers of ranks."""

import contextlib
import json
import re

import psutil
from harness import ROOT, is_running, wait_for

STEPS = 60
# However late the kill comes, an attempt commits no step far beyond this one.
BRAKE = """
    import glob, os, re, sys, threading

    def step_of(path):
        return int(found[1]) if (found := re.search(r"-step-(\\d+)-", str(path))) else 0

    def brake(event, arguments):
        if event == "os.mkdir" and step_of(arguments[0]):
            newest = max(map(step_of, glob.glob("runs/pretrain/checkpoints/*/manifest.json")), default=0)
            if int(os.environ["FAR_ENOUGH"]) <= newest < step_of(arguments[0]):
                threading.Event().wait()

    if "FAR_ENOUGH" in os.environ:
        sys.addaudithook(brake)
"""


def test_killed_twice_and_resumed_on_2_3_and_2_ranks_it_sees_every_sample_once(shell):
    def command(ranks):
        script = f"{ROOT}/examples/pretrain.py --steps {STEPS} --save-every 0.01"
        return f"exec nodewise run -n {ranks} --preload torch {script}"

    def newest():
        manifests = (shell.folder / "runs/pretrain/checkpoints").glob("*/manifest.json")
        return max((int(re.search(r"step-(\d+)", path.parent.name)[1]) for path in manifests), default=0)

    shell.write("sitecustomize.py", BRAKE)
    starts = []
    for ranks in 2, 3:
        before = newest()
        job = shell.start(command(ranks), env={"FAR_ENOUGH": str(before + 15)})
        wait_for(lambda before=before, job=job: newest() >= before + 3 or not is_running(job.pid))
        processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        for process in reversed(processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes[1:], 10)
        starts += re.findall(r"starting at step (\d+)", job.wait(None).out)
    out = shell.run(command(2)).out
    first, second, third = map(int, starts + re.findall(r"starting at step (\d+)", out))
    assert 0 == first < second < third < STEPS

    steps = [
        json.loads(line) for line in (shell.folder / "runs/pretrain/trained.txt").read_text().splitlines()
    ]
    assert [len(ids) for ids in steps] == [48] * STEPS
    assert sorted(each for ids in steps for each in ids) == list(range(48 * STEPS))
    assert float(re.search(r"loss (\S+) over 101 held-out", out)[1]) < 3
