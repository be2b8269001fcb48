"""Keeping, pruning, damage, `read` and `status`, on one disk."""

import json
import math
import os
import shutil
import sys

import pytest
import torch
from checkpoint.toys import Toy, cut, flip_bit, home, steps_in

import nodewise as nw
from nodewise._checkpoint import status
from nodewise._checkpoint.storage.manifest import MANIFEST
from nodewise._stopping import requeue


def test_no_checkpoint_means_step_0_and_makes_no_folder(tmp_path, said):
    assert Toy(tmp_path / "a/b").resume() == 0
    assert not list(tmp_path.iterdir()) and not said()
    with pytest.raises(FileNotFoundError, match="no committed checkpoint"):
        nw.Checkpoints.read(tmp_path)


def test_order_is_that_of_saving_whatever_the_steps_and_times(tmp_path):
    Toy(tmp_path, keep=2).save(9, 10, 11)
    Toy(tmp_path, keep=2).save(5, 5)
    for path in home(tmp_path, 5).iterdir():
        os.utime(path, (0, 0))
    assert steps_in(tmp_path) == [11, 5] and Toy(tmp_path).resume() == 5


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_the_best_is_kept_too_across_restarts(tmp_path, mode, best):
    for step, loss in enumerate([math.nan, torch.tensor(0.5, requires_grad=True), 0.5, 7, None, 3], 1):
        Toy(tmp_path, keep=1, best=("loss", mode)).save(
            step, metrics=None if loss is None else {"loss": loss}
        )
    assert steps_in(tmp_path) == [best, 6]
    assert nw.Checkpoints.read(tmp_path, "best")["notes"] == {"step": best}
    with pytest.raises(nw.NodewiseError, match=rf"no checkpoint of step 5 .* \[{best}, 6\]"):
        nw.Checkpoints.read(tmp_path, 5)


def test_the_best_is_refused_while_a_checkpoint_that_may_be_better_cannot_be_read(tmp_path):
    toy = Toy(tmp_path, best=("loss", "min"))
    for step, loss in (1, 2.0), (2, 1.0), (3, 3.0):
        toy.save(step, metrics={"loss": loss})
    (home(tmp_path, 2) / MANIFEST).write_text("{")
    for call in lambda: nw.Checkpoints.read(tmp_path, "best"), lambda: toy.resume(step="best"):
        with pytest.raises(
            nw.NodewiseError, match=r"(?s)is not known.*step 2 .*others is step 1\. Give that step"
        ):
            call()
    assert nw.Checkpoints.read(tmp_path, 1)["notes"] == {"step": 1} and toy.resume() == 3


def test_a_misspelt_metric_is_pointed_out_once(tmp_path, said):
    Toy(tmp_path, best=("val_loss", "min")).save(1, 2, metrics={"valloss": 1})
    assert said().count("lack 'val_loss'") == 1
    with pytest.raises(nw.NodewiseError, match="is the best, because"):
        nw.Checkpoints.read(tmp_path, "best")


def test_pruning_touches_only_what_was_written(tmp_path):
    toy = Toy(tmp_path / "run", keep=1).save(1)
    elsewhere = shutil.copytree(home(tmp_path / "run", 1), tmp_path / "elsewhere")
    theirs = [
        home(tmp_path / "run", 1) / "samples.txt",
        tmp_path / "run/log",
        tmp_path / "run/000001-step-7-0000000a",
    ]
    for path in theirs:
        path.write_text("mine")
    (tmp_path / "run/000000-step-1-0000000b").symlink_to(elsewhere)
    toy.save(2, 3)
    assert all(path.read_text() == "mine" for path in theirs) and len(os.listdir(elsewhere)) == 5
    assert os.listdir(theirs[0].parent) == ["samples.txt"] and not list(tmp_path.glob("run/*step-2*"))
    assert Toy(tmp_path / "run").resume() == 3


@pytest.mark.parametrize("harm", [flip_bit, cut, os.unlink])
@pytest.mark.parametrize("file", ["manifest.json", "main", "generators", "state-00000", "rank-00000"])
def test_damage_gives_the_newest_whole_one_with_a_warning_and_the_step_can_be_saved_again(
    tmp_path, said, harm, file
):
    Toy(tmp_path).save(1, 2)
    harm(next(home(tmp_path, 2).glob(f"{file}*")))
    toy = Toy(tmp_path, keep=2)
    assert toy.resume() == 1 and "passing over step 2" in (warning := said()) and file in warning
    assert nw.Checkpoints.read(tmp_path)["notes"]["step"] == (
        2 if file in ("rank-00000", "generators") else 1
    )
    toy.save(2)
    assert steps_in(tmp_path) == [1, 2] and Toy(tmp_path).resume() == 2


def test_a_damaged_checkpoint_does_not_push_out_a_whole_one(tmp_path):
    Toy(tmp_path).save(1, 2)
    flip_bit(home(tmp_path, 2) / "main.safetensors")
    toy = Toy(tmp_path, keep=2)
    toy.resume()
    assert steps_in(toy.save(3) and tmp_path) == [1, 2, 3]
    assert steps_in(toy.save(4) and tmp_path) == [3, 4]


@pytest.mark.parametrize("file", ["manifest.json", "state-00000.safetensors"])
def test_only_damaged_checkpoints_is_an_error(tmp_path, file):
    Toy(tmp_path).save(1)
    (home(tmp_path, 1) / file).unlink()
    for load in (Toy(tmp_path).resume, lambda: nw.Checkpoints.read(tmp_path)):
        with pytest.raises(nw.NodewiseError, match=f"step 1 .*{file}"):
            load()


def test_a_first_save_that_never_finished_is_a_fresh_start_with_a_warning(tmp_path, said):
    Toy(tmp_path).save(1)
    (home(tmp_path, 1) / "manifest.json").rename(home(tmp_path, 1) / "unfinished")
    assert Toy(tmp_path).resume() == 0 and "never finished" in said()
    assert steps_in(Toy(tmp_path).save(2) and tmp_path) == [2]


def test_a_folder_whose_files_were_purged_is_an_error(tmp_path):
    Toy(tmp_path).save(1, 2)
    for path in list(tmp_path.glob("*/*")):
        path.unlink()
    with pytest.raises(nw.NodewiseError, match=r"step 2 .*its folder is empty"):
        Toy(tmp_path).resume()
    home(tmp_path, 2).rmdir()  # a kill during the first save can leave one
    assert Toy(tmp_path).resume() == 0


def test_a_link_to_storage_that_is_absent_is_pointed_out(tmp_path, said):
    (tmp_path / "runs").symlink_to(tmp_path / "unmounted/runs")
    assert Toy(tmp_path / "runs/a").resume() == 0 and "cannot be written" in said()


def test_a_passing_read_error_does_not_cost_the_best(tmp_path):
    toy = Toy(tmp_path, keep=1, best=("loss", "min")).save(1, metrics={"loss": 0}).save(2)
    manifest = home(tmp_path, 1) / "manifest.json"
    aside = manifest.rename(manifest.with_name("aside"))
    manifest.mkdir()  # opening it fails, even for root
    Toy(tmp_path, keep=1, best=("loss", "min")).save(3, metrics={"loss": 1})
    manifest.rmdir()
    aside.rename(manifest)
    toy.save(4)
    assert steps_in(tmp_path) == [1, 4]


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    toy = Toy(tmp_path, keep=1).save(1)
    newer = shutil.copytree(home(tmp_path, 1), tmp_path / "000002-step-2-0000000a")
    (newer / "manifest.json").write_text(json.dumps({"format": "nodewise-checkpoint", "version": 3}))
    for action in (toy.resume, lambda: toy.save(3), lambda: nw.Checkpoints.read(tmp_path)):
        with pytest.raises(nw.NodewiseError, match=r"format version 3.*Upgrade nodewise"):
            action()
    assert steps_in(tmp_path) == [1, 2]


def test_every_file_is_synced_before_the_manifest_and_that_before_any_removal(tmp_path, monkeypatch):
    toy, acts = Toy(tmp_path, keep=1).save(1), []
    fsync, replace = os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: acts.append(os.readlink(f"/proc/self/fd/{fd}")) or fsync(fd))
    monkeypatch.setattr(
        os, "replace", lambda old, new: acts.append((str(old), str(new))) or replace(old, new)
    )
    toy.save(2)
    new, renames = str(home(tmp_path, 2)), [act for act in acts if isinstance(act, tuple)]
    assert acts[0] == str(tmp_path) and len(renames) == 6
    for rename in renames[:5]:
        assert acts[acts.index(rename) - 1 : acts.index(rename) + 2] == [rename[0], rename, new]
    assert renames[4][1] == f"{new}/manifest.json" and "step-1" in renames[5][0]


def test_a_save_whose_files_are_taken_away_fails_and_prunes_nothing(tmp_path, monkeypatch):
    def replace_and_take(old, new):
        replace(old, new)
        if "main" in new.name:
            new.unlink()

    toy, replace = Toy(tmp_path, keep=1).save(1), os.replace
    monkeypatch.setattr(os, "replace", replace_and_take)
    with pytest.raises(nw.NodewiseError, match="Cannot save step 2"):
        toy.save(2)
    assert steps_in(tmp_path) == [1]


def test_read_follows_a_job_that_prunes_under_it(jobs, tmp_path):
    def job(rank):
        def overtake(event, arguments):
            if event == "open" and str(arguments[0]).endswith("main.safetensors") and later:
                toy.save(later.pop())

        toy, later = Toy(tmp_path, keep=1).save(1), [2]
        sys.addaudithook(overtake)
        return nw.Checkpoints.read(tmp_path)["notes"]

    assert jobs.values(job, 1) == [{"step": 2}]


def test_only_a_new_step_is_progress_that_earns_a_requeue(tmp_path):
    Toy(tmp_path).save(4)
    requeue._attempt.progressed = False
    toy = Toy(tmp_path)
    toy.save(toy.resume())
    Toy(tmp_path).save(4)
    assert not requeue._attempt.progressed
    assert toy.save(5) and requeue._attempt.progressed


def test_per_rank_names_must_match_unless_dropped(tmp_path):
    Toy(tmp_path).save(1)
    with pytest.raises(nw.NodewiseError, match=r"per_rank does not match.*only: 'own'"):
        Toy(tmp_path, per_rank=False).resume()
    assert Toy(tmp_path, per_rank=False).resume(own=False, drop_per_rank=True) == 1
    assert Toy(tmp_path).resume(drop_per_rank=True) == 1  # with as many ranks, there is no need to drop it


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda path: nw.Checkpoints(None, {}), "None, which is not a path"),
        (lambda path: nw.Checkpoints(path, torch.nn.Linear(1, 1)), "state is a Linear"),
        (lambda path: nw.Checkpoints("s3://bucket/run", {}), "the URL 's3://bucket/run'"),
        (lambda path: nw.Checkpoints(path / "000004-step-200-1f0c9a2e", {}), "is one checkpoint"),
        (lambda path: nw.Checkpoints(path, {1: {}}), "the name 1"),
        (lambda path: nw.Checkpoints(path, {"epoch": 3}), "'epoch'.*cannot be restored in place"),
        (lambda path: nw.Checkpoints(path, {"data": torch.utils.data.DataLoader([1])}), "nw.prepare"),
        (lambda path: nw.Checkpoints(path, {"t": torch.eye(2).to_sparse()}), "sparse.*in a dict"),
        (lambda path: nw.Checkpoints(path, {}, keep=0), "keep=0"),
        (lambda path: nw.Checkpoints(path, {}, copies="2"), "copies='2'"),
        (lambda path: nw.Checkpoints(path, {}, best="loss"), "best='loss'"),
        (lambda path: nw.Checkpoints(path, {}, best=("loss", "low")), "'low'"),
        (lambda path: nw.Checkpoints(path, {}).save(-1), "step=-1"),
        (lambda path: nw.Checkpoints(path, {}).save(1.0), "step=1.0"),
        (lambda path: nw.Checkpoints(path, {}).save(2**63), "step=9223"),
        (lambda path: nw.Checkpoints(path, {}).save(1, metrics=0.5), "metrics=0.5"),
        (lambda path: nw.Checkpoints(path, {}).save(1, metrics={"loss": "low"}), "'loss': 'low'"),
        (lambda path: nw.Checkpoints(path, {}).save(1, metrics={"loss": torch.ones(2)}), "one number"),
        (lambda path: nw.Checkpoints(path, {}, keep_every=0), "keep_every=0"),
        (lambda path: nw.Checkpoints(path, {}, mirror_every=-1), "mirror_every=-1"),
        (lambda path: nw.Checkpoints(path, {}, mirror_every=math.nan), "mirror_every=nan"),
        (lambda path: nw.Checkpoints(path, {}, mirror=3), "mirror was given 3"),
        (lambda path: nw.Checkpoints(path, {}, mirror=path / "inside"), "a place of its own"),
        (lambda path: nw.Checkpoints(path, {}, mirror="nowhere://a/b"), "cannot use the URL nowhere"),
        (lambda path: nw.Checkpoints(path, {}, mirror="s3://"), "has no path"),
        (lambda path: nw.Checkpoints(path, {}).due("5"), "every='5'"),
        (lambda path: nw.Checkpoints(path, {}).resume(step=1.5), "step=1.5"),
        (lambda path: nw.Checkpoints(path, {}).resume(step=5), "no committed checkpoint"),
        (lambda path: nw.Checkpoints(path, {}).load(path / "absent"), "no committed checkpoint"),
        (lambda path: nw.Checkpoints(path, {}).load(path, only=["model"]), "'model', which is not in state"),
        (lambda path: nw.Checkpoints.read(path, only=[1]), r"only=\[1\]"),
        (lambda path: nw.Checkpoints.read(path, "last"), "step='last'"),
        (lambda path: nw.Checkpoints.read(__file__), "Give the folder"),
        (lambda path: nw.Checkpoints(__file__, {}).resume(), "Not a directory"),
        (lambda path: nw.once(nw.Checkpoints(path, {}).save)(1), r"inside once\(\)"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, call, words):
    with pytest.raises(nw.NodewiseError, match=words):
        call(tmp_path)
    assert not list(tmp_path.iterdir())


def test_status_describes_each_checkpoint(tmp_path):
    assert status.describe(tmp_path) is None and status.describe(__file__) is None
    toy = Toy(tmp_path, keep=9, best=("loss", "min"))
    for step, loss in enumerate([0.5, math.inf, 2, 3, 4], 1):
        toy.save(step, metrics={"loss": loss, "\x1b[31m": 1})
    (home(tmp_path, 3) / "rank-00000.safetensors").unlink()
    cut(home(tmp_path, 4) / "main.safetensors")
    (home(tmp_path, 5) / "manifest.json").rename(home(tmp_path, 5) / "unfinished")
    facts = json.loads(json.dumps(status.describe(tmp_path), allow_nan=False))
    conditions = [row["condition"] for row in facts["checkpoints"]]
    assert conditions == ["unfinished", "damaged", "partial", "committed", "committed"]
    text = status.render(facts)
    assert "the latest is step 3, the best is step 1" in text and "loss=inf" in text and "\x1b" not in text


def test_status_and_the_error_for_a_missing_extra_need_no_torch(shell):
    Toy(shell.folder / "run").save(3)
    program = """
        import sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        import nodewise as nw
        from nodewise._checkpoint import status
        print(status.describe("run")["latest"])
        nw.Checkpoints("run", {})
    """
    shell.write("program.py", program)
    result = shell.run("python program.py", status=1)
    assert result.out == "3\n" and 'pip install ".[torch]"' in result.err
