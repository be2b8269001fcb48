"""What one run may do to another's checkpoints, going back, warm starts, and when a save is due."""

import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoint.rig import finish_rank, start_rank
from checkpoint.toys import Toy, flip_bit, home, same, steps_in
from harness import wait_for
from torch import nn

import nodewise as nw
from nodewise._checkpoint.protocol.schedule import interval
from nodewise._checkpoint.storage import mounts


def contents(folder):
    return {
        path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if ".owner" not in path.name
    }


@pytest.mark.parametrize("shared", ["folder", "mirror"])
def test_a_second_live_job_may_read_but_not_save_until_the_first_is_dead(jobs, tmp_path, shared):
    def toy(name):
        if shared == "folder":
            return Toy(tmp_path / "run", keep=1)
        return Toy(tmp_path / name, keep=1, mirror=tmp_path / "run")

    def first():
        _kept = toy("a").save(1), toy("a").save(2)  # one job may open its folder twice
        (tmp_path / "saved").touch()
        time.sleep(140)

    def job(rank):
        pid = start_rank(first, {}, tmp_path / "result")
        wait_for((tmp_path / "saved").exists)
        before, second = contents(tmp_path / "run"), toy("b")
        assert second.resume() == 2 and nw.Checkpoints.read(tmp_path / "run")["notes"] == {"step": 2}
        with pytest.raises(nw.NodewiseError, match=f"in use by a job that is still going .process {pid} "):
            second.save(3)
        assert contents(tmp_path / "run") == before
        os.kill(pid, signal.SIGKILL)
        finish_rank(pid, tmp_path / "result")
        second.checkpoints.wait()
        second.save(4)

    jobs.run(job, 1)
    assert os.listdir(tmp_path / "run") == [home(tmp_path / "run", 4).name]


def test_an_owner_on_another_machine_must_show_life_and_stops_if_it_was_given_up(tmp_path, monkeypatch, said):
    def beat():
        while not stop.wait(0.01):
            with record.open("r+") as file:
                file.write(json.dumps({"host": "far", "pid": 7, "beats": f"{time.monotonic_ns():020d}"}))

    toy, record, stop = Toy(tmp_path).save(1), tmp_path / ".owner-2", threading.Event()
    record.write_text(json.dumps({"host": "far", "pid": 7}))
    with ThreadPoolExecutor() as pool:
        pool.submit(beat)
        try:
            with pytest.raises(nw.NodewiseError, match="process 7 on far"):
                toy.save(2)
        finally:
            stop.set()
    monkeypatch.setenv("NODEWISE_LOST_AFTER", "0.1")
    assert steps_in(toy.save(3) and tmp_path) == [1, 3] and "whether process 7 on far still uses" in said()


def test_a_script_that_drops_its_checkpoints_gives_up_the_folder(tmp_path):
    toy = Toy(tmp_path).save(1)
    assert list(tmp_path.glob(".owner-*"))
    del toy
    wait_for(lambda: not list(tmp_path.glob(".owner-*")))


def test_a_folder_that_has_stopped_answering_does_not_keep_a_script_from_ending(shell):
    shell.write(
        "job.py",
        """
        import os, pathlib, sys
        from probe import wait_for
        from nodewise._checkpoint.storage.lease import lease_on
        from nodewise._checkpoint.storage.disk import Disk

        lease = lease_on(Disk(pathlib.Path("run").absolute()))
        lease.hold()
        os.mkfifo("pipe")
        os.replace("pipe", "run/.owner-1")  # whoever opens this waits, as on a dead mount
        wait_for(lambda: any(frame.f_code.co_name == "open_listed" for frame in sys._current_frames().values()))
        """,
    )
    shell.run("python job.py", env={"NODEWISE_LOST_AFTER": "1"}, limit=60)


def test_a_run_that_does_not_resume_spares_the_newest_and_the_best_of_an_earlier_one(tmp_path, said):
    options = {"keep": 2, "best": ("loss", "min")}
    Toy(tmp_path, **options).save(500, metrics={"loss": 1}).save(1000, 2000, metrics={"loss": 2})
    Toy(tmp_path, **options).save(1, 2, 3, metrics={"loss": 0})
    assert steps_in(tmp_path) == [500, 2000, 1, 2, 3] and said().count("will not be pruned") == 2
    Toy(tmp_path, keep=1).save(0)
    assert steps_in(tmp_path) == [2000, 1, 3, 0]


def test_a_run_that_leaves_out_best_or_keep_every_spares_what_they_kept(tmp_path, said):
    first = (
        Toy(tmp_path, keep=2, keep_every=3, best=("loss", "min"))
        .save(1, metrics={"loss": 0})
        .save(*range(2, 8))
    )
    assert steps_in(tmp_path) == first.checkpoints.steps() == [1, 3, 6, 7] and not said()
    later = Toy(tmp_path, keep=1)
    later.save(later.resume() + 1, 9, 10)
    assert steps_in(tmp_path) == [1, 3, 6, 10] and said().count("lacks best=('loss', 'min')") == 1


def test_going_back_writes_nothing_and_the_next_save_is_the_newest(tmp_path):
    toy = Toy(tmp_path, keep=4, best=("loss", "min")).save(1, metrics={"loss": 0}).save(2, 3, 4)
    flip_bit(home(tmp_path, 3) / "state-00000.safetensors")
    before = contents(tmp_path)
    assert toy.checkpoints.steps() == [1, 2, 4]
    assert Toy(tmp_path).resume(step="best") == 1 and toy.resume(step=2) == 2
    for step, words in (3, "wrong checksum"), (9, r"Give one of \[1, 2, 3, 4\]"):
        with pytest.raises(nw.NodewiseError, match=words):
            toy.resume(step=step)
    assert contents(tmp_path) == before and Toy(tmp_path).resume() == 4
    assert toy.save(3).checkpoints.steps() == [1, 2, 4, 3] and toy.resume() == 3


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("NODEWISE_RUN_ID", "NODEWISE_RUN_RESTARTS"),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    ],
)
def test_a_job_that_went_back_and_saved_does_not_go_back_again(jobs, tmp_path, name, count):
    def attempt(job_id, number, *saves):
        def job(rank):
            os.environ.update({name: job_id, count: str(number), "NODEWISE_LAUNCHER": "single", "PATH": ""})
            toy = Toy(tmp_path, keep=9)
            start = toy.resume(step=10)
            return start, toy.save(*saves).resume(step=10)  # within one attempt it goes back whenever asked

        return jobs.values(job, 1)[0]

    Toy(tmp_path).save(10, 20, 30)
    starts = [attempt("1", 0), attempt("1", 1, 11), attempt("1", 2, 12), attempt("1", 3), attempt("2", 1)]
    assert starts == [(10, 10), (10, 10), (11, 10), (12, 10), (10, 10)]


def network(*widths, dtype=None):
    model = nn.Sequential(*(nn.Linear(40, width, dtype=dtype) for width in widths))
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "notes": {"widths": widths}}


def test_a_warm_start_takes_only_what_is_named(tmp_path):
    old, new = network(40, 3), network(40, 3, dtype=torch.float64)
    nw.Checkpoints(tmp_path / "old", old, per_rank={"own": [1]}).save(7)
    checkpoints, moments = nw.Checkpoints(tmp_path / "new", new), new["optimizer"].state_dict()["state"]
    generator = torch.manual_seed(9).get_state()
    assert checkpoints.load(tmp_path / "old", 7, only=["model"]) == []
    assert torch.equal(new["model"][0].weight, old["model"][0].weight.double())
    assert same(new["optimizer"].state_dict()["state"], moments) and torch.equal(
        generator, torch.get_rng_state()
    )
    assert checkpoints.resume() == 0 and list(nw.Checkpoints.read(tmp_path / "old", only=["notes"])) == [
        "notes"
    ]
    with pytest.raises(nw.NodewiseError, match="has no item 'other'"):
        nw.Checkpoints.read(tmp_path / "old", only=["other"])


@pytest.mark.parametrize("hooked", [False, True])
def test_a_warm_start_that_is_not_strict_skips_and_lists_what_does_not_fit(tmp_path, hooked):
    old, new = network(40, 3, 2), network(40, 5)
    old["bag"] = {"a": torch.ones(2), "b": torch.ones(2), "c": [torch.ones(1)]}
    new |= {"bag": {"a": torch.zeros(2), "b": torch.zeros(3), "d": nn.Parameter(torch.zeros(1))}, "extra": {}}
    new["model"].scale = nn.Parameter(torch.zeros(1))
    if hooked:
        new["model"].register_load_state_dict_post_hook(lambda *_: None)
    nw.Checkpoints(tmp_path / "old", old).save(1)
    checkpoints, head = nw.Checkpoints(tmp_path / "new", new), new["model"][1].weight.clone()
    with pytest.raises(nw.NodewiseError, match=r"'2.weight'.*Nothing was loaded"):
        checkpoints.load(tmp_path / "old", only=["model"])
    skipped = checkpoints.load(tmp_path / "old", strict=False)
    layers = [f"model/{layer}.{kind}" for layer in (1, 2) for kind in ("weight", "bias")]
    rest = ["extra", "model/scale", "bag/b", "bag/c", "bag/d"]
    assert sorted(skipped) == sorted([*layers, *(f"optimizer/{layer}" for layer in layers), *rest])
    assert torch.equal(new["model"][0].weight, old["model"][0].weight) and torch.equal(
        new["model"][1].weight, head
    )
    assert same(
        new["optimizer"].state_dict()["state"], {i: old["optimizer"].state_dict()["state"][i] for i in (0, 1)}
    )
    assert {key: value.tolist() for key, value in new["bag"].items()} == {"a": [1, 1], "b": [0] * 3, "d": [0]}


def test_a_save_is_due_on_all_ranks_at_one_call(jobs, tmp_path):
    def job(rank):
        checkpoints, calls = Toy(tmp_path, rank).checkpoints, []
        assert not any(checkpoints.due(1000) for _ in range(100)) and checkpoints.due(0)
        for step in (1, 2):
            before = time.time()
            nw.barrier()
            checkpoints.save(step)
            calls.append(next(call for call in range(10**9) if checkpoints.due(0.3)))
            assert time.time() - before >= 0.3 and checkpoints.due(0.3)
        return calls

    first, second = jobs.values(job, 2)
    assert first == second


@pytest.mark.parametrize(("in_memory", "shortest"), [(True, 5), (False, 60)])
def test_by_default_saves_take_under_a_fiftieth_of_the_time(
    tmp_path, memory, monkeypatch, in_memory, shortest
):
    assert all(cost / interval(cost, in_memory=in_memory) < 0.02 for cost in (0.001, 0.1, 1, 100))
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    folder = memory if in_memory else tmp_path
    toy, answers = Toy(folder).save(1), []
    for _ in range(3):
        answers.append(toy.checkpoints.due())
        now += (5 if mounts.is_in_memory(folder) else shortest) * 0.6
    assert answers == [False, False, True]


def test_an_interrupt_anywhere_in_save_leaves_that_step_absent_or_right(jobs, tmp_path):
    def job(rank):
        def interrupt_at(number):
            def trace(frame, event, _):
                if frame.f_code.co_filename.endswith(("api.py", "background.py", "staging.py")):
                    if event == "line" and next(lines) == number:
                        raise KeyboardInterrupt
                    return trace

            lines = iter(range(10**6))
            sys.settrace(trace)

        toy, outcomes = Toy(tmp_path, keep=2, per_rank=False, size=2).save(1), set()
        for number in range(10**6):
            step = 2 * number + 2
            try:
                interrupt_at(number)
                toy.start_saving(step)
                return outcomes
            except KeyboardInterrupt:
                toy.save(step + 1)
            finally:
                sys.settrace(None)
            outcomes.add(is_there := step in steps_in(tmp_path))
            assert not is_there or nw.Checkpoints.read(tmp_path, step)["weights"]["0"][0] == step

    assert jobs.values(job, 1) == [{False, True}]


@pytest.mark.both_devices
def test_an_exception_just_after_save_does_not_lose_it(jobs, tmp_path):
    def job(rank):
        fsync = os.fsync
        os.fsync = lambda descriptor: wait_for((tmp_path / "raising").exists) and fsync(descriptor)
        Toy(tmp_path / "run", rank).start_saving(1)
        if rank == 1:
            (tmp_path / "raising").touch()
            raise ValueError("after the save")
        nw.barrier()

    assert [type(outcome.error) for outcome in jobs.outcomes(job, 2)] == [nw.RankLost, ValueError]
    assert jobs.values(lambda rank: Toy(tmp_path / "run", rank).resume(), 2) == [1, 1]


def test_a_resume_opens_each_file_once_and_a_save_opens_no_older_checkpoint(jobs, tmp_path):
    def job(rank):
        def watch(event, arguments):
            if event == "open" and "-step-" in str(arguments[0]):
                opened[str(arguments[0])] += 1

        toy, opened = Toy(tmp_path, rank, keep=99).save(1, 2, 3), Counter()
        sys.addaudithook(watch)
        toy.save(4)
        assert opened and all("-step-4-" in path for path in opened)
        opened.clear()
        assert Toy(tmp_path, rank).resume() == 4
        return set(opened.values())

    assert jobs.values(job, 2) == [{1}, {1}]


def test_saves_do_not_wait_for_slurm_and_ask_it_seldom(jobs, tmp_path):
    (scontrol := tmp_path / "scontrol").write_text(
        f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nfor _ in $(seq 2000); do [ -e {tmp_path}/go ] || sleep 0.05; done'
    )
    scontrol.chmod(0o755)

    def job(rank):
        os.environ.update(SLURM_JOB_ID="7", PATH=f"{tmp_path}:{os.environ['PATH']}")
        toy = Toy(tmp_path / "run").save(1)
        wait_for((tmp_path / "calls").exists)
        toy.save(2, 3)
        (tmp_path / "go").touch()
        wait_for(lambda: "step-1" in (tmp_path / "calls").read_text())
        toy.save(4, 5)

    jobs.run(job, 1)
    assert [line.split()[0] for line in (tmp_path / "calls").read_text().splitlines()] == ["show", "update"]
