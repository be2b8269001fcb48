"""Several real ranks. A rank's "disk" is the folder that it is given: `disks[rank]` names it."""

import errno
import os
import random
import resource
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint.toys import Toy, cut, die_at, flip_bit, home, steps_in, train

import nodewise as nw


def toy_on(folder, disks, rank, **options):
    return Toy(folder / disks[rank], rank, **options)


def names_in(folder, step):
    return sorted(path.stem for path in home(folder, step).iterdir())


def raised(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def one_error(errors):
    """The error, if every rank got the same."""
    assert len({(type(error), str(error)) for error in errors}) == 1, errors
    assert isinstance(errors[0], nw.NodewiseError)
    return errors[0]


def test_shared_storage_gets_the_state_once_and_every_rank_writes_a_share(jobs, tmp_path):
    def save(rank):
        def watch(event, arguments):
            if event == "os.rename" and str(arguments[0]).endswith(".partial"):
                written.append(Path(arguments[1]).stem)

        written = []
        sys.addaudithook(watch)
        Toy(tmp_path, rank).save(1)
        return written

    outcomes = jobs.run(save, 3)
    assert [sum(name.startswith("state") for name in outcome.value) for outcome in outcomes] == [1, 1, 1]
    files = sorted(name for outcome in outcomes for name in outcome.value)
    assert sorted([*files, "manifest"]) == names_in(tmp_path, 1)
    assert len({path.stat().st_size for path in home(tmp_path, 1).glob("state-*")}) == 1
    assert not any(outcome.warnings for outcome in outcomes)
    assert jobs.values(lambda rank: Toy(tmp_path, rank).resume(), 3) == [1, 1, 1]


def test_a_state_too_small_to_share_out_leaves_ranks_with_nothing_to_write(jobs, tmp_path):
    def job(rank):
        return [Toy(tmp_path, rank, size=2, per_rank=False).save(step).resume() for step in (1, 2)]

    assert jobs.values(job, 3) == [[1, 2]] * 3
    assert names_in(tmp_path, 2) == ["generators", "main", "manifest"]


@pytest.mark.parametrize("copies", [1, 2, 9])
def test_every_disk_gets_the_state_and_own_parts_get_their_copies(jobs, tmp_path, copies):
    jobs.run(lambda rank: toy_on(tmp_path, "aabc", rank, copies=copies).save(1) and None, 4)
    held = [names_in(tmp_path / disk, 1) for disk in "abc"]
    assert all(
        {"main", "generators", "manifest", "state-00000", "state-00001"} <= set(names) for names in held
    )
    assert [sum(f"rank-0000{rank}" in names for names in held) for rank in range(4)] == [min(copies, 3)] * 4
    assert all(nw.Checkpoints.read(tmp_path / disk)["notes"] == {"step": 1} for disk in "abc")
    assert jobs.values(lambda rank: toy_on(tmp_path, "cbba", rank).resume(), 4) == [1] * 4


@pytest.mark.both_devices
def test_peers_mend_a_damaged_disk(jobs, tmp_path):
    jobs.run(lambda rank: toy_on(tmp_path, "abc", rank).save(1, 2) and None, 3)
    right = {path: path.read_bytes() for disk in "abc" for path in home(tmp_path / disk, 2).iterdir()}
    flip_bit(home(tmp_path / "a", 2) / "state-00000.safetensors")
    flip_bit(home(tmp_path / "a", 2) / "manifest.json", 100)
    cut(home(tmp_path / "b", 2) / "main.safetensors")
    flip_bit(home(tmp_path / "c", 2) / "rank-00002.safetensors")
    outcomes = jobs.run(lambda rank: toy_on(tmp_path, "abc", rank).resume(), 3)
    assert [outcome.value for outcome in outcomes] == [2, 2, 2]
    assert "state-00000.safetensors on node0 has the wrong checksum" in outcomes[0].warnings[0]
    assert all(path.read_bytes() == data for path, data in right.items())


def test_a_part_with_no_copy_left_is_an_error_and_not_a_fresh_start(jobs, tmp_path):
    jobs.run(lambda rank: toy_on(tmp_path, "ab", rank, copies=1).save(1) and None, 2)
    errors = jobs.values(lambda rank: str(raised(toy_on(tmp_path, "ac", rank).resume)), 2)
    assert all("none is whole" in error and "rank-00001.safetensors" in error for error in errors)
    assert jobs.values(lambda rank: toy_on(tmp_path, "ab", rank).resume(), 2) == [1, 1]


def test_the_best_reaches_new_nodes_too(jobs, tmp_path):
    def save(rank):
        toy = toy_on(tmp_path, "ab", rank, keep=1, best=("loss", "min"))
        for step, loss in [(1, 0.1), (2, 0.5)]:
            toy.save(step, metrics={"loss": loss if rank == 0 else -step})

    jobs.run(save, 2)
    assert jobs.values(lambda rank: toy_on(tmp_path, "cb", rank, best=("loss", "min")).resume(), 2) == [2, 2]
    assert nw.Checkpoints.read(tmp_path / "c", "best")["notes"] == {"step": 1}


def test_two_runs_that_never_met_are_not_mixed(jobs, tmp_path):
    def save(disks, value):
        def job(rank):
            nw.Checkpoints(
                tmp_path / disks[rank], {"x": torch.full([9999], value)}, per_rank={"y": [value]}
            ).save(5)

        jobs.run(job, 2)

    def resume(rank):
        x, y = torch.zeros(9999), []
        return nw.Checkpoints(tmp_path / "ad"[rank], {"x": x}, per_rank={"y": y}).resume(), x[0].item(), *y

    save("ab", 1.0)
    save("cd", 2.0)
    assert jobs.values(resume, 2) in ([(5, 1, 1)] * 2, [(5, 2, 2)] * 2)


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "follower"])
def test_a_kill_at_every_step_of_a_save_leaves_the_old_checkpoint_or_the_new(jobs, tmp_path, victim):
    """Each job resumes what the last one left, commits the step again, and loses a rank in its next save."""
    chance = random.Random(victim)

    def attempt(number, disks):
        def job(rank):
            toy = toy_on(tmp_path, disks, rank, keep=1)
            start = toy.resume()
            (tmp_path / f"start{rank}").write_text(str(start))
            toy.save(start + 1)
            assert steps_in(tmp_path / disks[rank]) == [start + 1]
            nw.barrier()
            acts = die_at(number if rank == victim else None)
            toy.save(start + 2)
            return list(acts)

        outcomes = jobs.outcomes(job, 3)
        (start,) = {int((tmp_path / f"start{rank}").read_text()) for rank in range(3)}
        return start, outcomes

    allowed, gains, number = {0}, [], 0
    while True:
        # The victim's part in a save stays the same, while the disks change hands.
        start, outcomes = attempt(number, chance.choice(["aab", "bba"]))
        assert start in allowed, jobs.stderr
        gains.append(start == max(allowed))
        if outcomes[victim].status != -signal.SIGKILL:
            break
        others = outcomes[:victim] + outcomes[victim + 1 :]
        assert all(isinstance(each.error, nw.RankLost) or each.value for each in others), jobs.stderr
        allowed = {start + 2} if any(each.value for each in others) else {start + 1, start + 2}
        number += 1
    assert [outcome.status for outcome in outcomes] == [0, 0, 0], jobs.stderr
    # Every act of this save has had its kill. Another save may have one more: whoever makes a folder syncs it.
    assert number >= len(outcomes[victim].value)
    assert {"mkdir", "fsync", "replace", "sendall", "exchange"} <= set(outcomes[victim].value)
    assert not gains[1] and gains[-1]


@pytest.mark.parametrize("disks", ["aaa", "abc"])
@pytest.mark.both_devices
def test_a_failed_write_is_raised_once_on_all_ranks_and_harms_nothing(jobs, tmp_path, disks):
    def job(rank):
        toy = toy_on(tmp_path, disks, rank, keep=1).save(1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        errors, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
        for notice in (toy.checkpoints.wait, lambda: toy.checkpoints.save(3)):
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]) if rank == 1 else limits)
            toy.start_saving(2)
            errors.append(raised(notice))
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert steps_in(tmp_path / disks[rank]) == [1]
            assert toy.resume() == 1
        assert toy.save(2).resume() == 2
        return errors

    for errors in zip(*jobs.values(job, 3), strict=True):
        error = one_error(errors)
        assert error.errno == errno.EFBIG and "Cannot save step 2" in str(error) and "on node1" in str(error)


def test_a_failed_write_at_exit_is_printed_and_makes_the_status_1(jobs, tmp_path):
    def job(rank):
        toy = toy_on(tmp_path, "ab", rank).save(1)
        if rank == 1:
            shutil.rmtree(tmp_path / "b")
            (tmp_path / "b").touch()
        toy.start_saving(2)

    outcomes = jobs.outcomes(job, 2)
    assert [(outcome.status, outcome.error) for outcome in outcomes] == [(1, None), (1, None)]
    assert jobs.stderr.count("Cannot save step 2") >= 2


def test_bad_saves_raise_the_same_error_on_all_ranks_and_the_job_goes_on(jobs, tmp_path):
    (tmp_path / "file").touch()

    def job(rank):
        def save(state, step=2, folder="run", **options):
            return raised(lambda: nw.Checkpoints(tmp_path / folder, state, **options).save(step))

        toy = Toy(tmp_path / "run", rank).save(1)
        unwritable = Toy(tmp_path / "file/run", rank)
        errors = {
            "'notes/lock'": save({"notes": {"lock": threading.Lock() if rank else None}}),
            "'own/f'": save({}, per_rank={"own": {"f": print if rank else None}}),
            "rank 0 has 2, and rank 1 has 3": save({}, step=2 + rank),
            "the names in state": save({f"item{rank}": {}}),
            "state['model'] has tensors of other": save({"model": torch.nn.Linear(2, 2 + rank)}),
            "inside once()": raised(nw.once(lambda: toy.checkpoints.save(2))),
            "Not a directory": raised(lambda: unwritable.save(1)),
        }
        assert steps_in(tmp_path / "run") == [1] and toy.save(2).resume() == 2
        return errors

    first, second = jobs.values(job, 2)
    for words in first:
        assert words in str(one_error([first[words], second[words]]))


def test_when_one_rank_refuses_its_state_no_rank_loads_any(jobs, tmp_path):
    class Picky:
        def __init__(self, value, refuses=False):
            self.value, self.refuses = value, refuses

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]
            if self.refuses and self.value == 1:
                raise ValueError("not this one")

    def job(rank):
        def build(value, width=2, **options):
            state = {
                "x": torch.full([2000], value),
                "notes": {"value": value},
                "picky": Picky(value, **options),
            }
            return state, nw.Checkpoints(tmp_path, state, per_rank={"own": torch.zeros(width)})

        build(1)[1].save(1)
        errors = []
        for options in ({"refuses": rank == 1}, {"width": 2 + rank}):
            state, checkpoints = build(0, **options)
            generator = torch.manual_seed(5).get_state()
            errors.append(str(raised(checkpoints.resume)))
            assert (state["x"].sum(), state["notes"], state["picky"].value) == (0, {"value": 0}, 0)
            assert torch.equal(generator, torch.get_rng_state())
        return errors

    first, second = jobs.values(job, 2)
    assert first == second and first[0] == "not this one"
    assert "per_rank['own']" in first[1] and "has shape [3], and was saved with [2]" in first[1]


@pytest.mark.parametrize("disks", ["aaa", "abc"])
def test_buffers_are_rank_0s_and_plain_values_are_each_ranks_own(jobs, tmp_path, disks):
    def job(rank):
        norm = torch.nn.BatchNorm1d(3000)
        norm.running_mean.fill_(rank + 1)
        history = [torch.full([3000], 7.0 + rank)] * (3 - rank)
        notes = {"rank": rank, "history": history, "sum": torch.tensor(rank), "array": np.arange(rank + 1)}
        total = torch.zeros(5000)
        checkpoints = nw.Checkpoints(tmp_path / disks[rank], {"norm": norm, "notes": notes, "total": total})
        checkpoints.save(1)
        total[1] = rank % 2  # where no sample looks
        checkpoints.save(2)
        notes.clear()
        total.fill_(9)
        checkpoints.resume()
        assert (norm.running_mean == 1).all() and notes["rank"] == notes["sum"] == notes["array"][-1] == rank
        assert [tensor.mean() for tensor in notes["history"]] == [7 + rank] * (3 - rank)
        assert total.sum() == rank % 2

    assert not any(outcome.warnings for outcome in jobs.run(job, 3))
    if disks == "aaa":
        assert nw.Checkpoints.read(tmp_path / "a")["notes"]["rank"] == 0
        state = {"norm": torch.nn.BatchNorm1d(3000), "notes": {}, "total": torch.zeros(5000)}
        with pytest.raises(nw.NodewiseError, match="'notes' differed between the 3 ranks"):
            nw.Checkpoints(tmp_path / "a", state).resume()
        assert nw.Checkpoints(tmp_path / "a", state).resume(drop_per_rank=True) == 2
        assert state["notes"]["rank"] == 0


def test_parameters_that_differ_are_refused_unless_they_are_per_rank(jobs, tmp_path):
    def job(rank):
        torch.manual_seed(0)
        teacher = torch.nn.Linear(64, 64).requires_grad_(False)
        torch.manual_seed(rank)
        loose = torch.nn.Linear(64, 64)  # never put in DDP
        error = raised(lambda: nw.Checkpoints(tmp_path, {"loose": loose}).save(1))
        assert "state['loose'] are not the same on rank 1 as on rank 0" in str(error)
        before = loose.weight.detach().clone()
        checkpoints = nw.Checkpoints(tmp_path, {"teacher": teacher}, per_rank={"loose": loose})
        checkpoints.save(2)
        loose.reset_parameters()
        assert checkpoints.resume() == 2 and torch.equal(loose.weight, before)
        if rank:  # A glitch in one replica is a divergence.
            teacher.weight.fill_(float("nan"))
        checkpoints.save(3)
        assert isinstance(raised(checkpoints.wait), nw.Diverged)

    jobs.run(job, 2)
    assert steps_in(tmp_path) == [2]


def test_separate_disks_refuse_parameters_that_differ_where_no_sample_looks(jobs, tmp_path):
    def job(rank):
        weight = torch.zeros(5000, requires_grad=True)
        checkpoints = nw.Checkpoints(tmp_path / "ab"[rank], {"weight": weight})
        checkpoints.save(1)
        weight.data[1] = rank + 1
        checkpoints.save(2)
        return str(raised(checkpoints.wait)), checkpoints.resume()

    for error, step in jobs.values(job, 2):
        assert "the state on rank 1 is not the same as on lower ranks" in error and step == 1


def test_save_returns_before_the_write_and_ranks_go_on_talking(jobs, tmp_path):
    def job(rank):
        go, fsync = threading.Event(), os.fsync
        os.fsync = lambda descriptor: go.wait() and fsync(descriptor)
        first, second = toy_on(tmp_path / "first", "ab", rank), toy_on(tmp_path / "second", "aa", rank)
        first.start_saving(1)
        second.start_saving(7)
        for weight in first.weights:
            weight.fill_(-1)
        assert nw.all_gather(rank) == [0, 1] and not list(tmp_path.rglob("manifest.json"))
        nw.barrier()
        go.set()
        return first.resume(), second.resume()

    assert jobs.values(job, 2) == [(1, 7)] * 2


@pytest.mark.both_devices
def test_another_world_size_reseeds_the_generators_and_needs_no_ranks_own_file(jobs, tmp_path):
    jobs.run(lambda rank: toy_on(tmp_path, "abc", rank, copies=1).save(4) and None, 3)

    def job(rank):
        torch.manual_seed(0)
        assert toy_on(tmp_path, "ad", rank).resume(own=False, drop_per_rank=True) == 4
        return torch.rand(1).item(), random.random()

    outcomes = jobs.run(job, 2)
    assert len({draw for outcome in outcomes for draw in outcome.value}) == 4
    assert [outcome.value for outcome in outcomes] == jobs.values(job, 2)
    assert "world size of 3, and now it is 2" in outcomes[0].warnings[0]


def test_a_folder_that_cannot_be_written_can_be_resumed_from(jobs, tmp_path):
    jobs.run(lambda rank: Toy(tmp_path, rank).save(3) and None, 2)

    def job(rank):
        def refuse_writes(event, arguments):
            writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
            if writes and str(arguments[0]).startswith(str(tmp_path)):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))

        sys.addaudithook(refuse_writes)  # permissions would not stop root
        toy = Toy(tmp_path, rank)
        assert toy.resume() == 3
        return raised(lambda: toy.save(4))

    outcomes = jobs.run(job, 2)
    assert "Read-only file system" in str(one_error([outcome.value for outcome in outcomes]))
    assert "a save there will fail" in outcomes[0].warnings[0]


def test_a_rank_that_dies_while_serving_a_peer_is_named(jobs, tmp_path):
    jobs.run(lambda rank: toy_on(tmp_path, "ab", rank).save(1) and None, 2)

    def job(rank):
        send = socket.socket.sendall  # nothing but a file is sent in pieces this large
        socket.socket.sendall = lambda sock, data: (
            os.kill(os.getpid(), 9) if len(data) > 1000 else send(sock, data)
        )
        toy_on(tmp_path, "cb", rank).resume()

    error = jobs.outcomes(job, 2)[0].error
    assert isinstance(error, nw.RankLost) and error.rank == 1
    assert jobs.values(lambda rank: toy_on(tmp_path, "cb", rank).resume(), 2) == [1, 1]


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=pytest.mark.fsdp2)], ids=["ddp", "fsdp2"])
@pytest.mark.both_devices
def test_three_ranks_on_mixed_storage_resume_bit_for_bit(jobs, tmp_path, fsdp):
    (unbroken,) = set(jobs.values(lambda rank: train(tmp_path / "unbroken", fsdp=fsdp)[1], 3))
    jobs.run(lambda rank: train(tmp_path / "aab"[rank], fsdp=fsdp, stop_at=7), 3)
    assert jobs.values(lambda rank: train(tmp_path / "cbd"[rank], fsdp=fsdp), 3) == [(7, unbroken)] * 3
    assert "0.weight" in nw.Checkpoints.read(tmp_path / "b")["model"]
