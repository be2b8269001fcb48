import pytest

from nodewise._placement.cpus import cgroup_limit, share
from nodewise._placement.gpus import parse_listing, visible_gpus

ALL = range(64)


@pytest.mark.parametrize(
    ("masks", "quota", "launcher", "env", "expected"),
    [
        ([ALL], None, "single", {}, 64),
        ([ALL], None, "slurm", {"SLURM_CPUS_PER_TASK": "2", "SLURM_CPUS_ON_NODE": "64"}, 2),
        ([ALL, ALL], None, "slurm", {"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "2"}, 1),
        ([ALL] * 4, None, "torchrun", {"SLURM_CPUS_PER_TASK": "16", "SLURM_CPUS_ON_NODE": "16"}, 4),
        ([range(8), range(8)], None, "openmpi", {}, 4),
        ([range(8), range(8, 16)], None, "openmpi", {}, 8),
        ([range(6)] * 3, None, "env", {}, 2),
        ([ALL, ALL], 5.0, "torchrun", {}, 2),
        ([range(2)] * 8, 0.5, "torchrun", {}, 1),
    ],
)
def test_cpu_share(masks, quota, launcher, env, expected):
    assert share(masks[0], masks, quota, launcher, env) == expected


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/a", {"a/cpu.max": "max 100000"}, None),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_cgroup_quota(shell, line, files, expected):
    shell.write("proc/self/cgroup", line)
    for name, text in files.items():
        shell.write(f"sys/fs/cgroup/{name}", text)
    assert cgroup_limit(shell.folder) == expected


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("", []), ("NoDevFiles", []), ("2, 3,-1,4", ["2", "3"]), ("MIG-a1,GPU-b", ["MIG-a1", "GPU-b"])],
)
def test_visible_gpus(monkeypatch, listed, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == expected


def test_mig_slices_replace_their_gpu():
    listing = "GPU 0: A100 (UUID: GPU-a)\n  MIG 1g.5gb Device 0: (UUID: MIG-x)\nGPU 1: A100 (UUID: GPU-b)\n"
    assert parse_listing(listing) == ["MIG-x", "1"]
