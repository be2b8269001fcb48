"""What the test cluster cannot have: real GPUs, large nodes and dead mounts. And the doctor alone."""

import json
import threading

import pytest

from nodewise._devices.protocol import RankDevice
from nodewise._doctor import checks, probe
from nodewise._doctor.facts import Cpus, Facts
from nodewise._doctor.paths import PathFacts


def names(ranks):
    return [finding.check for finding in checks.merged(checks.of_job(ranks, "slurm", {}))]


@pytest.mark.parametrize(
    ("count", "cpus", "expected"),
    [
        (4, {"of_job": 64, "of_step": 64, "of_task": 16}, []),
        (4, {"of_job": 64, "of_step": 60, "of_task": 15}, []),
        (1, {"of_job": 2, "of_step": 2, "of_task": 1, "threads_per_core": 2}, []),
        (4, {"of_job": 64, "of_step": 64, "of_task": 1}, ["idle-cpus"]),
        (4, {"of_job": 64, "of_step": 64, "quota": 8.0}, ["idle-cpus"]),
        (4, {"of_job": 64, "of_step": 64, "mask": frozenset({0})}, ["idle-cpus", "crowded-cpus"]),
        (1, {"mask": frozenset({0})}, []),
        (100, {}, []),
    ],
)
def test_cpus(count, cpus, expected):
    cpus = Cpus(**{"mask": frozenset(range(64)), "machine": 64, **cpus})
    assert names([Facts(rank, "a", local_rank=rank, cpus=cpus) for rank in range(count)]) == expected


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (["A", "B"], ["gpu-binding"]),
        (["A", "A"], ["shared-gpu"]),
        (["A", None], ["devices"]),
        ([None, None], []),
    ],
)
def test_a_gpu_is_known_by_its_identity_and_not_its_number(gpus, expected):
    devices = [RankDevice("cuda:0", gpu) if gpu else RankDevice("cpu") for gpu in gpus]
    ranks = [
        Facts(rank, "a", gpus=["0"] if device.gpu else [], device=device)
        for rank, device in enumerate(devices)
    ]
    assert names(ranks) == expected


@pytest.mark.parametrize(
    ("value", "fits"),
    [("ib", True), ("=ib", False), ("=ib0,x", True), ("eth", False), ("^lo", True), ("^lo,ib", False)],
)
def test_nccls_notation_for_interfaces(value, fits):
    rank = Facts(
        0, "a", interfaces={"127.0.0.1": "lo", "10.0.0.1": "ib0"}, settings={"NCCL_SOCKET_IFNAME": value}
    )
    assert names([rank]) == ([] if fits else ["interface"])


@pytest.mark.parametrize(
    ("addresses", "fine"),
    [(["10.0.0.1"], True), (["::1", "10.0.0.1"], True), (["::1"], False), (["10.0.0.9"], False), ([], False)],
)
def test_a_name_must_resolve_to_the_nodes_own_address(addresses, fine):
    assert names([Facts(0, "a", resolves_to=addresses, interfaces={"10.0.0.1": "ib0"})]) == (
        [] if fine else ["name"]
    )


def test_a_probe_that_hangs_or_raises_is_reported():
    release = threading.Event()
    assert probe.attempt(release.wait, 0.01) == "no answer within 0.01 s" and probe.any_stuck()
    release.set()
    assert probe.attempt(lambda: 1 / 0, 60) == "ZeroDivisionError: division by zero"


@pytest.fixture
def alone(shell):
    shell.write("torch.py", "raise ModuleNotFoundError('No module named torch', name='torch')")
    return shell


def test_alone_and_without_torch_all_is_well_and_a_path_stays_text(alone):
    result = alone.run("nodewise doctor $'new/\\e[2J\\xff\\n'")
    assert "Launcher: single" in result.out and result.out.endswith("No problems found.\n")
    assert "new/\\x1b[2J" in result.out and "\x1b" not in result.out and result.err == ""
    assert not (alone.folder / "new").exists()


@pytest.mark.parametrize("option", ["", "--json"])
def test_no_secret_is_printed(alone, option):
    alone.write("torch.py", "import os; raise OSError(os.environ['HF_TOKEN'] + ' was refused')")
    env = {"NODEWISE_SECRET": "hush-one", "HF_TOKEN": "hush-two", "SLURM_JWT": "hush-three"}
    env |= {"RANK": "0", "WORLD_SIZE": "2", "NODEWISE_RENDEZVOUS": "http://me:hush-four@localhost:1"}
    result = alone.run(f"nodewise doctor {option}", status=1, env=env)
    assert "hush" not in result.out + result.err
    assert "*** was refused" in result.out and "is no meeting place" in result.out


def test_ranks_with_different_arguments_are_told_so(alone):
    alone.write(
        "job.py",
        "import os; os.execlp('nodewise', 'nodewise', 'doctor', '--json', *'.' * (1 + int(os.environ['RANK'])))",
    )
    result = alone.run("nodewise run -n 2 job.py", status=1)
    (finding,) = json.loads(result.out[result.out.index("{") :])["findings"]
    assert "doctor with 1 path(s)" in finding["problem"] and "doctor with 2 path(s)" in finding["problem"]


@pytest.mark.parametrize(
    ("problem", "expected"),
    [(None, "space"), ("No space left on device", "space"), ("Read-only file system", "path")],
)
def test_a_read_only_image_is_not_called_full(problem, expected):
    assert names([Facts(0, "a", paths=[PathFacts("/data", True, 0, "squashfs", problem)])]) == [expected]
