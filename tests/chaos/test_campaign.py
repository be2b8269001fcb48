"""A few runs of the fault campaign, and proof that its checks can fail. `make chaos` is the whole of it."""

import importlib
import os
import re
import shutil

import pytest
from harness import ROOT


@pytest.fixture
def chaos(cluster, shell):
    """Each run starts its own cluster, so that fixture only checks that one can run here."""
    if not shutil.which("bindfs"):
        reason = "the campaign needs Debian's bindfs"
        (pytest.fail if os.environ.get("NODEWISE_TEST_NO_SKIP") else pytest.skip)(reason)

    command = f"exec python {ROOT}/tools/chaos"
    plans = [re.findall(r"[\w-]+", line) for line in shell.run(f"{command} --list").out.splitlines()]

    def run(*cases, status=0):
        """Each case is some words, and stands for the first seed whose plan has them, and no twist unless asked."""

        def fits(case, words):
            return {*case} <= {*words} and ("with" in case) == ("with" in words)

        seeds = [next(words[1] for words in plans if fits(case.split(), words)) for case in cases]
        return shell.run(f"{command} -j 4 {' '.join(seeds)}", status, limit=580).out

    return run


@pytest.mark.timeout(600)
def test_each_workload_and_each_sort_of_fault(chaos):
    cases = [
        "steps srun stop-rank",  # the step's end must reach the stopped rank's node
        "steps run spare-off",  # srun must not wait for a node that is lost as the job ends
        "once run power-off node3",
        "train srun mirror-down resized",
        "save srun kill-any",
        "resume srun full-disk",
        "map srun pause",
        "steps run with warning edit crash",
    ]
    out = chaos(*cases)
    assert len(re.findall(r"^ok +seed", out, re.MULTILINE)) == len(cases)
    assert re.search(r"^mirror-down +1/1 +1/1$", out, re.MULTILINE)


def test_500_seeds_meet_every_kind_with_each_of_its_faults(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/chaos")
    plan = importlib.import_module("plan")
    assert sum(kind.share for kind in plan.KINDS) == 100
    met = {
        (each.workload, each.launcher, each.is_left_alone, "+".join([*each.twists, each.label]))
        for each in map(plan.plan_of, range(500))
    }
    assert met == {(*kind[1:4], fault) for kind in plan.KINDS for fault in kind.faults.split()}


def test_a_sample_that_is_repeated_or_left_out_is_found(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/chaos")
    epochs = importlib.import_module("audit").epochs
    steps = [[sample % 100 for sample in range(start, start + 12)] for start in range(0, 100, 12)]
    assert not list(epochs(steps * 2))
    assert list(epochs([*steps[:3], *steps[2:]])) and list(epochs([*steps[:3], *steps[4:], *steps]))


# Every Python process of the run loads one of these. With the first, it takes a brief silence for a loss.
TOO_HASTY = 'import os; os.environ["NODEWISE_LOST_AFTER"] = "0.5"'
FORGETFUL = (
    "from nodewise._tasks.journal.recorded import Recorded; "
    "Recorded.find_all = lambda _, items, keys: [None] * len(items)"
)
UNJUST = (  # It must not need a second death, since the launcher may end the other ranks first.
    "from dataclasses import replace; from nodewise._launch import diagnosis; "
    "diagnosis.first_cause = lambda deaths: replace(deaths[0], rank=deaths[0].rank ^ 1)"
)


@pytest.mark.parametrize(
    ("defect", "case", "verdict"),
    [
        (TOO_HASTY, "once run short-cut", "false alarm: "),
        (FORGETFUL, "map srun kill-rank", "result lost: "),
        (UNJUST, "steps run crash", "wrong cause: "),
    ],
    ids=["false alarm", "lost result", "wrong cause"],
)
def test_a_planted_defect_is_found(chaos, shell, defect, case, verdict):
    shell.write("sitecustomize.py", defect)
    out = chaos(case, status=1)
    logs = re.search(r"Logs: (\S+)", out)[1]
    shutil.rmtree(os.path.dirname(logs))
    assert verdict in out
    assert out.endswith(f"Replay: python tools/chaos {os.path.basename(logs)}\n")
