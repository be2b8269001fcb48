"""A slip in the script costs no checkpoint that the user would still want."""

import math
import os

import pytest
from checkpoint.toys import Toy, home, steps_in
from hypothesis import given
from hypothesis import strategies as st

import nodewise as nw
from nodewise._checkpoint.loading.export import export
from nodewise._checkpoint.storage import catalog
from nodewise._checkpoint.storage.catalog import Found, Lineage, Rules
from nodewise._checkpoint.storage.disk import Disk
from nodewise._checkpoint.storage.manifest import Name


@pytest.mark.parametrize("has_mirror", [False, True])
def test_going_back_twice_keeps_the_progress_until_the_run_passes_it(tmp_path, has_mirror):
    options = {"keep": 2, "keep_every": 1000, "mirror": tmp_path / "far" if has_mirror else None}

    def kept():
        assert not has_mirror or steps_in(tmp_path / "far") == steps_in(tmp_path / "run")
        return steps_in(tmp_path / "run")

    Toy(tmp_path / "run", **options).save(0).save(90)
    for saves in (10, 20, 30, 60), (11, 12, 13):
        toy = Toy(tmp_path / "run", **options)
        assert toy.checkpoints.resume(step=0) == 0
        for step in saves:
            toy.save(step)
    assert kept() == [0, 90, 60, 12, 13]
    toy.save(60).save(61).save(62)
    assert kept() == [0, 90, 61, 62]
    toy.save(91).save(92)
    assert kept() == [0, 91, 92]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=25), st.integers(1, 3))
def test_the_furthest_step_is_never_pruned_and_a_run_that_goes_forward_keeps_only_keep(steps, keep):
    found, lineage = {}, Lineage(seen=100)
    for sequence, step in enumerate([*steps, 13, 14, 15], 1):
        found[Name(sequence, step, "")] = Found("committed")
        furthest = max(name.step for name in found)
        for name in catalog.pruned(found, Rules(keep, None, None), lineage):
            del found[name]
        assert furthest in {name.step for name in found}
    assert [name.step for name in found] == [13, 14, 15][-keep:]


def test_a_misspelt_best_keeps_what_the_right_name_would_have_kept(tmp_path):
    toy = Toy(tmp_path, keep=1, best=("val_loss", "min"))
    for step, loss in enumerate([4, 1, 5, 6], 1):
        toy.save(step, metrics={"val/loss": loss})
    assert steps_in(tmp_path) == [2, 4]
    mended = Toy(tmp_path, keep=1, best=("val/loss", "min"))
    mended.save(mended.resume() + 1, metrics={"val/loss": 7})
    assert steps_in(tmp_path) == [2, 5] and nw.Checkpoints.read(tmp_path, "best")["notes"] == {"step": 2}


def test_a_metric_that_only_some_saves_have_keeps_nothing_more(tmp_path):
    toy = Toy(tmp_path, keep=1, best=("val_loss", "min"))
    toy.save(1, metrics={"loss": 1}).save(2, metrics={"loss": 2, "val_loss": 3})
    toy.save(3, metrics={"loss": 0, "val_loss": math.nan}).save(4, metrics={"loss": 5})
    assert steps_in(tmp_path) == [2, 4]


def test_a_run_that_does_not_resume_replaces_no_milestone_of_an_earlier_one(tmp_path):
    Toy(tmp_path, keep=1, keep_every=2).save(2, 2, 3)
    assert steps_in(tmp_path) == [2, 3]
    Toy(tmp_path, keep=1, keep_every=2).save(2, 3, 5)
    assert steps_in(tmp_path) == [2, 3, 2, 5]


def test_export_replaces_neither_a_checkpoints_file_nor_a_pipe(tmp_path):
    Toy(tmp_path / "run").save(1)
    os.mkfifo(tmp_path / "pipe")
    for out in home(tmp_path / "run", 1) / "main.safetensors", tmp_path / "pipe":
        with pytest.raises(nw.NodewiseError, match="Cannot export to"):
            export(Disk(tmp_path / "run"), out, "weights", None)
    export(Disk(tmp_path / "run"), home(tmp_path / "run", 1) / "model.safetensors", "weights", None)
    assert (tmp_path / "pipe").is_fifo() and Toy(tmp_path / "run").resume() == 1


def test_a_best_without_metrics_prunes_nothing_until_a_save_has_them(tmp_path, said):
    toy = Toy(tmp_path, keep=1, best=("loss", "min")).save(1, 2, 3)
    assert steps_in(tmp_path) == [1, 2, 3] and said().count("no save has had metrics") == 1
    toy.save(4, metrics={"loss": 1}).save(5, 6)
    assert steps_in(tmp_path) == [4, 6]


@pytest.mark.parametrize(("gib", "in_memory", "left"), [(1, False, 8), (9, False, 1), (1, True, 1)])
def test_a_long_wait_for_the_first_metric_fills_neither_disk_nor_memory(gib, in_memory, left):
    found, rules = {}, Rules(1, ("loss", "min"), None)
    for step in range(1, 50):
        found[Name(step, step, "")] = Found("committed", size=gib << 30)
        for name in catalog.pruned(found, rules, Lineage(seen=100), in_memory=in_memory):
            del found[name]
    assert len(found) == left and max(found).step == 49
