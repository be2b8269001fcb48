"""The verdicts on ranks whose hosts run ahead of their devices, and what is asked of torch for them."""

import threading
import time
from importlib import metadata
from pathlib import Path

import pytest
from pretend_device import PretendDevice

from nodewise._devices import cuda, torch_private
from nodewise._devices.protocol import GroupCounts
from nodewise._devices.rocm import Rocm
from nodewise._watch import progress, sampler
from nodewise._watch.device_clock import DeviceClock
from nodewise._watch.progress import Sample
from nodewise._watch.stalls import behind
from nodewise._watch.stragglers import Stragglers, TimeSplit, split


@pytest.fixture(autouse=True)
def own_counters(monkeypatch):
    monkeypatch.setattr(progress, "_own", progress._Own())


def test_what_nothing_has_measured_is_not_split():
    sample = Sample(compute=10, data=3, runs_ahead=True, torch_seconds=10)
    assert split(sample, Sample()) == TimeSplit(data=3, compute=0, others=0, paused=0, unsplit=10)
    timed = sample._replace(timed_passes=5, gradient_seconds=4, hidden_data=2)
    assert split(timed, Sample()) == TimeSplit(data=1, compute=8, others=4, paused=0, unsplit=0)


@pytest.mark.parametrize(
    ("computes", "waits_for_data", "is_timed", "named"),
    [
        ([0.5, 1, 0.5], [0, 0, 0], True, [(1, "compute")]),
        ([1, 1, 1], [0, 0, 0], True, []),
        ([0.5, 1, 0.5], [0, 0, 0], False, []),
        ([0.4, 0.4, 0.4], [0, 0, 0.6], False, [(2, "data")]),
    ],
)
def test_a_rank_is_named_only_for_what_was_measured(computes, waits_for_data, is_timed, named):
    finder, found = Stragglers(), []
    for second in range(60):
        samples = {
            rank: Sample(
                compute=second * (1 - data),
                data=second * data,
                gradient_seconds=second * (1 - data - compute) * is_timed,
                timed_passes=second * is_timed,
                completed=second,
                runs_ahead=True,
            )
            for rank, (compute, data) in enumerate(zip(computes, waits_for_data, strict=True))
        }
        found += [(one.rank, one.cause) for one in finder.update(samples, 1)]
    assert found == named


@pytest.mark.parametrize(
    ("counts", "late"),
    [
        ([GroupCounts(9, 4, 5), GroupCounts(30, 4, 4), GroupCounts(7, 4, 5)], [1]),
        ([GroupCounts(9, 4, 5), GroupCounts(4, 4, 4), GroupCounts(7, 4, 5)], [1]),  # its host hangs
        ([GroupCounts(9, 4, 5), GroupCounts(30, 4, 5), GroupCounts(7, 4, 5)], [0, 1, 2]),  # a dead link
        ([GroupCounts(9, 4), GroupCounts(30, 4), GroupCounts(7, 4)], [0, 1, 2]),  # without timing
    ],
)
def test_how_far_a_host_has_run_ahead_blames_nobody(counts, late):
    samples = {}
    for rank, own in enumerate(counts):
        sampler._Sampler()._sample_device([own], own.begun, world_size=3)
        samples[rank] = progress.own()
    assert behind(samples) == late


def test_barriers_and_our_own_all_reduce_are_no_step():
    watching = sampler._Sampler()
    progress.discount_reduction()
    names = ["nccl:all_reduce", *["nccl:all_reduce_barrier"] * 3, "nccl:all_reduce"]
    watching._look_for_a_step(names, len(names))
    assert not progress.has_stepped()
    watching._look_for_a_step([*names, "nccl:all_reduce"], len(names) + 1)
    assert progress.has_stepped()


def test_a_wait_for_data_costs_nothing_while_the_device_has_work_and_never_waits_for_it():
    device, gate = PretendDevice(), threading.Event()
    progress.use_device_clock(DeviceClock(device))
    device.submit(gate.wait)
    with progress.waiting_for_data:
        time.sleep(0.05)
    assert (progress.own().hidden_data, device.synchronizes) == (0, 0)
    gate.set()
    device.synchronize()
    with progress.waiting_for_data:
        time.sleep(0.05)
    own = progress.own()
    assert own.hidden_data >= 0.049 and split(own, Sample()).data >= 0.049


@pytest.mark.parametrize(
    ("version", "env", "names"),
    [
        ("2.6.0+cu124", {}, ["TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_NCCL_ENABLE_TIMING"]),
        ("2.11.0", {}, ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_ENABLE_TIMING"]),
        ("2.11.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0", "TORCH_NCCL_ENABLE_TIMING": "0"}, []),
        ("2.8.0a0+5228986", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, ["TORCH_FR_BUFFER_SIZE"]),
    ],
)
def test_torchs_record_is_asked_for_by_its_present_name_unless_the_user_has_chosen(
    monkeypatch, version, env, names
):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    monkeypatch.setattr(
        torch_private, "_record_size_variable", torch_private._record_size_variable.__wrapped__
    )
    assert list(cuda.Cuda().recording_variables(env)) == names


def test_torchs_record_is_not_read_where_that_could_do_harm(monkeypatch):
    counts = [GroupCounts(begun=3, ended=2)]
    monkeypatch.setattr(torch_private, "recorded_counts", lambda _: counts)
    monkeypatch.setattr(torch_private, "recorded_names", lambda _: ["nccl:all_reduce"])
    monkeypatch.setattr(cuda, "_stand_apart_from_captures", lambda: False)
    assert Rocm(Path("/")).collective_counts() == []
    assert cuda.Cuda().finished_collectives() == []
    counts[0] = GroupCounts(begun=3, ended=3)
    assert cuda.Cuda().finished_collectives() == ["nccl:all_reduce"]
