"""What nodewise 0.2.0 stored opens whole. The programs beside the samples made them; never regenerate those."""

import json
import shutil
from pathlib import Path

import pytest

import nodewise as nw

SAMPLES = Path(__file__).parent / "0525fc9"
# As that release printed them, after it had resumed from step 2.
WEIGHTS = [0.29796, 0.68273, -0.26496, -0.2034]
SAMPLES_OF_RANKS = [[0, 22, 13, 14, 2, 16, 1, 5, 6, 15, 20, 17], [8, 21, 7, 23, 9, 18, 4, 3, 11, 10, 19, 12]]


@pytest.fixture(autouse=True)
def samples(tmp_path):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)


def ran(shell):
    return sorted(path.name for path in shell.folder.glob("ran*"))


@pytest.mark.parametrize("lost", ["", "checkpoints"], ids=["from the folder", "from the mirror"])
def test_training_goes_on_from_its_checkpoint_as_it_did_then(shell, lost):
    result = shell.run(f"rm -rf {lost}; nodewise run -n 2 train.py")
    assert sorted(result.out.splitlines()) == [
        f"[rank {rank}] from 4: {samples} {WEIGHTS}" for rank, samples in enumerate(SAMPLES_OF_RANKS)
    ]


def test_its_journal_gives_its_results_and_only_the_failed_item_runs(shell):
    status = json.loads(shell.run("nodewise status journal --json").out)
    assert (status["state"], status["total"], status["done"], status["failed"]) == ("finished", 5, 4, 1)
    assert [(row["index"], row["error"]) for row in status["failures"]] == [(4, "ValueError: three is bad")]
    result = shell.run("touch mended; python maps.py")
    assert result.out == f"{[2, 'aa', (2, 3, 2, 3), nw.Placement('slurm', 1, 2), 6]}\n"
    assert ran(shell) == ["ran 3"]


def test_its_commands_are_not_run_again_until_an_output_is_gone(shell):
    one, two = shell.folder / "out/one/word", shell.folder / "out/two/word"
    before = [one.stat().st_ctime_ns, two.stat().st_ctime_ns]
    assert shell.run("bash commands.sh").out == "did one\ndid two\n"
    assert [one.stat().st_ctime_ns, two.stat().st_ctime_ns] == before
    shell.run("rm -r out/two; bash commands.sh")
    assert (one.stat().st_ctime_ns, two.read_text()) == (before[0], "TWO\n")


def test_its_job_record_shows_all_that_it_showed_then(cluster):
    result = cluster.run("chmod 700 home; NODEWISE_HOME=$PWD/home nodewise status 1 --json", nodes=1)
    then = json.loads((SAMPLES / "status-1.json").read_text())
    now = json.loads(result.out)
    assert len(then["attempts"]) == 2
    assert {name: now[name] for name in then} == then
