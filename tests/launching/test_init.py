"""Devices, backends, threads, and scripts that set torch up their own way."""

import sys
from types import SimpleNamespace

import pytest

import nodewise as nw
from nodewise._devices.choice import choose_backend, choose_device, select_device
from nodewise._devices.protocol import RankDevice

CPU = RankDevice("cpu")


def gpus(*names, is_slice=False):
    return [RankDevice("cuda:0", name, is_slice) for name in names]


@pytest.mark.parametrize(
    ("wanted", "local_rank", "count", "device"),
    [
        ("auto", 3, 0, "cpu"),
        ("auto", 3, 1, "cuda:0"),
        ("auto", 3, 4, "cuda:3"),
        ("cuda", 5, 4, "cuda:1"),
        ("cpu", 3, 4, "cpu"),
    ],
)
def test_device(wanted, local_rank, count, device):
    assert choose_device(wanted, local_rank, count) == device


@pytest.mark.parametrize(
    ("wanted", "seats", "backend", "warning"),
    [
        ("auto", [CPU, CPU], "gloo", None),
        ("auto", gpus(*"abcd"), "nccl", None),
        ("auto", gpus(*"abcdabcd"), "gloo", "ranks 0-7 share GPUs"),
        ("auto", gpus(*"ab", is_slice=True), "gloo", None),
        ("auto", [*gpus("a"), CPU], "gloo", "no GPU for rank 1"),
        ("gloo", gpus(*"aa"), "gloo", None),
        ("nccl", gpus(*"ab"), "nccl", None),
    ],
)
def test_backend(wanted, seats, backend, warning):
    chosen, said = choose_backend(wanted, seats, [])
    assert chosen == backend
    assert warning in said if warning else said is None


@pytest.mark.parametrize(
    ("wanted", "hosts", "sees_one", "warned"),
    [
        ("auto", "aabb", True, "ranks 0-3 on a, b"),
        ("nccl", "aabc", True, "ranks 0, 1 on a"),
        ("auto", "abcd", True, None),
        ("auto", "aabb", False, None),
        ("gloo", "aabb", True, None),
    ],
)
def test_nccl_among_neighbours_that_cannot_see_each_others_gpus(wanted, hosts, sees_one, warned):
    devices = [RankDevice("cuda:0", name, sees_one=sees_one) for name in "wxyz"]
    said = choose_backend(wanted, devices, hosts)[1]
    assert said.startswith(warned) and "--gpus-per-node" in said if warned else said is None


def test_apples_gpu_is_used_only_when_it_is_asked_for(monkeypatch):
    mps, cuda = (
        SimpleNamespace(is_available=lambda: True),
        SimpleNamespace(is_initialized=bool, is_available=bool),
    )
    torch = SimpleNamespace(backends=SimpleNamespace(mps=mps), cuda=cuda, version=SimpleNamespace(cuda=None))
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert [select_device(name, 0, keep_current=False).device for name in ("mps", "auto")] == [
        "mps",
        "cpu",
    ]
    assert choose_backend("auto", [RankDevice("mps")], ["laptop"]) == ("gloo", None)
    mps.is_available = bool
    with pytest.raises(nw.NodewiseError, match="no Apple GPU"):
        select_device("mps", 0, keep_current=False)


@pytest.mark.parametrize("seats", [[CPU], gpus(*"aa"), gpus("a", is_slice=True)])
def test_nccl_is_refused_where_it_cannot_work(seats):
    with pytest.raises(nw.NodewiseError, match='backend="auto"'):
        choose_backend("nccl", seats, [])


def test_each_rank_takes_its_own_mig_slice(monkeypatch):
    cuda = SimpleNamespace(
        is_initialized=lambda: False,
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=lambda device: None,
        get_device_properties=lambda device: SimpleNamespace(name="A100 MIG 1g.5gb", uuid="card"),
    )
    torch, seats = SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda="12.8")), []
    monkeypatch.setitem(sys.modules, "torch", torch)
    for local_rank in 0, 1:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
        seats.append(select_device("auto", local_rank, keep_current=False))
    assert seats == [RankDevice("cuda:0", "cardMIG-a", True), RankDevice("cuda:0", "cardMIG-b", True)]


@pytest.mark.parametrize(
    "options",
    [{"device": "gpu"}, {"backend": "mpi"}, {"watchdog": "30"}, {"group_timeout": -1}, {"rendezvous": "x"}],
)
def test_bad_arguments_are_named(options):
    [(name, value)] = options.items()
    with pytest.raises(nw.NodewiseError, match=f"{name}={value!r}"):
        nw.init(**options)


def test_a_missing_extra_is_named(shell):
    result = shell.run(
        "python -c 'import sys, nodewise; sys.modules[\"torch\"] = None; nodewise.init()'", status=1
    )
    assert "nodewise[torch]" in result.err


def test_a_failed_init_can_be_tried_again_and_its_exports_serve_other_libraries(shell):
    shell.write(
        "job.py",
        """
        import os, torch, torch.distributed as dist, nodewise as nw
        from probe import report
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        try:
            nw.init(device="cuda")
        except nw.NodewiseError as error:
            report(refused="sees no GPU" in str(error))
        try:
            nw.init(device="mps")
        except nw.NodewiseError as error:
            report(for_one="a job of one" in str(error))
        job = nw.init()
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
        assert nw.init() is job
        total = torch.ones(1)
        dist.all_reduce(total)
        report(total=total.item())
        """,
    )
    shell.run("nodewise run --preload torch -n 2 job.py")
    assert len(shell.reports(refused=True)) == len(shell.reports(for_one=True)) == 2
    assert len(shell.reports(total=2)) == 2


def test_collectives_leave_a_scripts_own_torch_alone_and_init_adopts_it(cluster):
    cluster.write(
        "job.py",
        """
        import os, torch, torch.distributed as dist, nodewise as nw
        from probe import report
        os.environ.update(MASTER_ADDR="node1", MASTER_PORT="29500")
        rank, before = int(os.environ["SLURM_PROCID"]), (dict(os.environ), torch.get_num_threads())
        early = nw.all_gather(rank)
        assert (dict(os.environ), torch.get_num_threads()) == before and not dist.is_initialized()
        dist.init_process_group("gloo", rank=rank, world_size=2)
        group, job = dist.group.WORLD, nw.init()
        assert dist.group.WORLD is group and os.environ["MASTER_PORT"] == "29500"
        report(rank=rank, early=early, backend=job.backend)
        """,
    )
    cluster.run("srun -N2 python job.py")
    assert cluster.reports() == [{"rank": rank, "early": [0, 1], "backend": "gloo"} for rank in (0, 1)]


def test_a_group_that_no_launcher_made_is_the_job(shell):
    shell.write(
        "job.py",
        """
        import os, torch, torch.distributed as dist, nodewise as nw
        from probe import report

        def main(rank):
            assert nw.all_gather(rank) == [rank]  # a job of one, and not remembered
            dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            report(rank=rank, main=nw.is_main(), seen=nw.all_gather(rank), local=nw.init().local_rank)

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
        """,
    )
    shell.run("python job.py")
    assert shell.reports() == [
        {"rank": rank, "main": not rank, "seen": [0, 1], "local": rank} for rank in (0, 1)
    ]


def test_cpus_are_the_ranks_share_and_so_are_torchs_threads(cluster):
    cluster.write(
        "job.py",
        """
        import os, sys
        real = os.sched_getaffinity
        if sys.argv[1] == "large":
            os.sched_getaffinity = lambda pid: set(range(64))  # the test machine has no large node
        else:
            os.sched_setaffinity(0, sorted(real(0))[:2])
        import torch, nodewise as nw
        from probe import report
        report(case=sys.argv[1], cpus=nw.init().cpus, threads=torch.get_num_threads())
        """,
    )
    cluster.run("srun -n1 -c2 python job.py large; srun -N1 -n2 -c2 python job.py shared", cpus=8)
    assert cluster.reports(case="large") == [{"case": "large", "cpus": 2, "threads": 2}]
    assert cluster.reports(case="shared") == [{"case": "shared", "cpus": 1, "threads": 1}] * 2
