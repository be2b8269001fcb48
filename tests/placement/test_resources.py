import pytest

from nodewise._devices.cuda import parse_listing
from nodewise._devices.gpus import gpu_variables, slice_variables, visible_gpus
from nodewise._placement.cpus import cgroup_limit, share
from nodewise._placement.memory import free_memory, memory_limit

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


def lists(**values):
    return {f"{name.upper()}_VISIBLE_DEVICES": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("drivers", "env", "seen", "last_one", "none"),
    [
        ([], lists(rocr="4,5,6,7"), "0123", lists(cuda="3", hip="3"), lists(cuda="-1", hip="-1")),
        ([], lists(hip="2,3"), "23", lists(cuda="3", hip="3"), lists(cuda="-1", hip="-1")),
        (["kfd"], lists(rocr="2,3", cuda="2,3"), "01", lists(cuda="1", hip="1"), lists(cuda="-1", hip="-1")),
        (["kfd"], lists(rocr="2,3", cuda="1"), "1", lists(cuda="1", hip="1"), lists(cuda="-1", hip="-1")),
        (["kfd", "dri/renderD128"], {}, "0", lists(cuda="0", hip="0"), lists(cuda="-1", hip="-1")),
        ([], lists(rocr="2,3", cuda="2,3"), "23", lists(cuda="3"), lists(cuda="")),
        (["kfd", "nvidiactl"], lists(hip="0", cuda="2,3"), "23", lists(cuda="3"), lists(cuda="")),
    ],
)
def test_a_child_is_given_its_gpus_on_either_vendor(shell, drivers, env, seen, last_one, none):
    root = shell.folder
    for name in drivers:
        shell.write(f"dev/{name}", "")
    for node, minor in enumerate([0, 128, 129]):  # a CPU, a GPU, and a GPU that is not ours
        shell.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", f"drm_render_minor {minor}\n")
    assert visible_gpus(env, root) == list(seen)
    assert (gpu_variables(seen[-1:], env, root), gpu_variables([], env, root)) == (last_one, none)
    assert (visible_gpus(env | last_one, root), visible_gpus(env | none, root)) == ([seen[-1]], [])


def test_only_mig_slices_are_dealt_out_to_ranks():
    assert slice_variables(["MIG-a", "MIG-b"], 3) == lists(cuda="MIG-b")
    assert slice_variables(["0", "1"], 1) == slice_variables(["MIG-a"], 1) == {}


def test_mig_slices_replace_their_gpu():
    listing = "GPU 0: A100 (UUID: GPU-a)\n  MIG 1g.5gb Device 0: (UUID: MIG-x)\nGPU 1: A100 (UUID: GPU-b)\n"
    assert parse_listing(listing) == ["MIG-x", "1"]


def test_free_memory_is_the_least_under_any_cgroup(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n3:cpu:/other",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 300\nfile 600\nshmem 100\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == 600


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("3:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_a_nodes_memory_is_the_least_that_its_cgroups_and_slurm_allow(tmp_path, line, file):
    for name, text in {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": str(300 << 20)}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit({"SLURM_MEM_PER_NODE": "0"}, tmp_path) == 300 << 20
    assert memory_limit({"SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "4"}, tmp_path) == 200 << 20
