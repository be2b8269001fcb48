"""Which GPUs are a job's, what happens when torch cannot use them, and the group that joins them."""

import os
import sys
import threading

import pytest
from pretend_device import DEVICE, ENVIRONMENT, FOLDER, LIST, UNUSABLE_ON

import nodewise as nw
from nodewise._base.errors import NodeFault
from nodewise._devices import choice, cuda
from nodewise._launch.agent import node
from nodewise._training import process_group


@pytest.fixture
def machine(monkeypatch):
    """Sets what the driver lists, and what torch can use."""

    def arrange(listed, found, usable, is_built):
        monkeypatch.setattr(choice, "_selection", choice._Selection())
        monkeypatch.setattr(choice.accelerators, "gpu", cuda.Cuda)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed or "")
        if listed is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setattr(cuda, "_listing", lambda: "GPU 0: card\n" * found)
        monkeypatch.setattr(cuda.Cuda, "count", lambda _: usable)
        monkeypatch.setattr(cuda.Cuda, "is_built", lambda _: is_built)
        monkeypatch.setattr(cuda.Cuda, "select", lambda _, device: choice.RankDevice(device))

    return arrange


@pytest.mark.parametrize(
    ("listed", "found", "usable", "is_built", "is_in_job", "local_rank", "expected"),
    [
        ("0,1", 0, 0, False, True, 0, "has 2 GPUs .* can use none. Install"),
        ("0,1", 0, 0, False, False, 1, "CUDA_VISIBLE_DEVICES=.*can use none"),
        (None, 2, 0, True, False, 0, "can use none. Check the driver"),
        (None, 2, 0, False, True, 0, "can use none"),
        ("0,1,2,3", 4, 3, True, True, 3, "has 4 GPUs .* can use 3"),
        ("0,1,2,3", 2, 2, True, False, 1, "cuda:1"),
        ("0,1", 2, 2, True, True, 3, "cuda:1"),
        ("5", 8, 1, True, True, 3, "cuda:0"),
        ("MIG-a,MIG-b", 1, 1, True, True, 1, "cuda:0"),
        ("", 8, 0, True, True, 0, "cpu"),
        ("NoDevFiles", 8, 0, True, True, 0, "cpu"),
        (None, 0, 0, True, False, 0, "cpu"),
        (None, 1, 0, False, False, 0, "cpu"),
    ],
)
def test_a_rank_stops_only_if_its_own_gpu_is_unusable(
    machine, said, listed, found, usable, is_built, is_in_job, local_rank, expected
):
    machine(listed, found, usable, is_built)

    def select(wanted):
        return choice.select_device(wanted, local_rank, keep_current=False, is_in_job=is_in_job).device

    if "can use" in expected:
        with pytest.raises(NodeFault, match=f'{expected}.*device="cpu"'):
            select("auto")
    else:
        assert select("auto") == expected
        assert ("will be idle" in said()) == (not is_built)
    assert select("cpu") == "cpu"


def test_a_gpu_that_cannot_be_opened_is_the_nodes_fault(machine, monkeypatch):
    def refuse(_, device):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    machine("0", 1, 1, True)
    monkeypatch.setattr(cuda.Cuda, "select", refuse)
    with pytest.raises(NodeFault, match=r"cannot open cuda:0.*ECC"):
        choice.select_device("auto", 0, keep_current=False)


def test_a_spare_takes_over_from_a_node_whose_gpus_are_unusable(shell):
    shell.write(
        "job.py",
        """
        import nodewise as nw
        from probe import report
        job = nw.init()
        report(rank=job.rank, host=job.host, backend=job.backend)
        """,
    )
    env = ENVIRONMENT | {"PYTHONPATH": f"{shell.folder}:{FOLDER}", LIST: "0,1,2", UNUSABLE_ON: "sim1"}
    result = shell.run("nodewise run --simulate-nodes 3 --spares 1 job.py", env=env)
    assert "with sim2 in place of sim1" in result.err and 'device="cpu"' in result.err
    assert [(row["host"], row["backend"]) for row in shell.reports()] == [
        ("sim0", "pretend"),
        ("sim2", "pretend"),
    ]


def test_a_job_keeps_off_the_gpus_that_slurm_did_not_give_it(cluster):
    cluster.write("bin/nvidia-smi", "#!/bin/sh\necho 'GPU 0: card'; echo 'GPU 1: card'").chmod(0o755)
    cluster.write("job.py", "import os; print(os.environ['WORLD_SIZE'], [os.getenv('CUDA_VISIBLE_DEVICES')])")
    cluster.write("map.py", "import nodewise as nw; nw.map(abs, [1]); nw.map(abs, [1])")
    result = cluster.run(
        """
        export PATH=$PWD/bin:$PATH
        salloc -Q -w node1 nodewise run job.py
        salloc -Q -w node2 nodewise run job.py | tail -1
        srun -w node1 python map.py
        sbatch -Q --wait -o log -w node1 --gpus=2 --wrap 'python map.py'; cat log >&2
        """,
        nodes=2,
        gpus=[2, 0],  # Slurm does not know of the second node's, so they come with the node.
    )
    first, second = result.out.splitlines()
    assert first.endswith("1 ['']") and second.endswith("2 [None]")
    assert (
        result.err.count("will be idle")
        == result.err.count("2 GPUs will be idle during the map (2 on node1)")
        == 1
    )


def test_a_preloaded_module_that_only_asks_for_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    monkeypatch.setattr(node.accelerators, "gpu", lambda: DEVICE)
    DEVICE.reset()
    node._preload(["json"], ["job.py"])
    monkeypatch.setattr(DEVICE, "driver_is_started", lambda: True, raising=False)
    with pytest.raises(nw.NodewiseError, match="--preload json started"):
        node._preload(["json"], ["job.py"])
    monkeypatch.setattr(node.torch_private, "SLOW_IMPORTS", ())
    with pytest.raises(nw.NodewiseError, match="imports for restarts have started CUDA"):
        node._warm_up()


def test_a_group_for_gpus_takes_cpu_tensors_too():
    assert process_group.beside_gloo("nccl", "cuda") == "cpu:gloo,cuda:nccl"
    assert process_group.beside_gloo("gloo", "cuda") == "gloo"
    assert process_group.backend_for("cuda", "cpu:gloo,cuda:nccl") == "nccl"
    assert process_group.backend_for("cpu", "cpu:gloo,cuda:nccl") == "gloo"
    assert process_group.backend_for("cpu", "cuda:nccl") == "nccl"


def test_a_group_that_names_no_backend_has_one_in_the_job(jobs):
    def job(rank):
        import torch.distributed as dist

        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        backend = nw.init().backend
        dist.destroy_process_group()
        nw.init()
        return backend, dist.is_initialized()

    assert jobs.values(job, 1) == [("gloo", True)]


def test_init_waits_for_its_first_all_reduce_and_says_so(jobs):
    def job(rank):
        import logging

        from pretend_device import DEVICE

        os.environ.update(ENVIRONMENT)
        process_group._SLOW_FIRST_SUM = 0.01
        warned = threading.Event()
        if rank == 0:
            logging.getLogger("nodewise").addFilter(lambda _: warned.set() or True)
            DEVICE.submit(warned.wait)
        nw.init()
        return DEVICE.is_idle()

    first, second = jobs.run(job, 2)
    assert first.value and second.value and not second.warnings
    assert "nodewise doctor" in first.warnings[0] and "NCCL_DEBUG=INFO" in first.warnings[0]


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(75)", 75)])
def test_a_group_that_is_slow_to_destroy_leaves_before_pythons_shutdown(shell, ending, status):
    shell.write(
        "job.py",
        f"""
        import atexit, gzip, os, sys, threading, types
        atexit.register(print, "an earlier handler")
        from nodewise._training import process_group

        class Dist:
            class group:
                WORLD = threading.Event()
            is_initialized = lambda: True
            destroy_process_group = threading.Event().wait

        class Witness:
            def __del__(self, write=os.write):
                write(1, b"Python shut down")

        process_group._DESTROY_SECONDS = 0.01
        process_group._destroy_at_exit(Dist)
        types.witness = Witness()
        types.log = open("log", "w")
        types.log.write("kept")
        packed = gzip.open("packed", "wt")
        packed.write("whole")
        {ending}
        """,
    )
    assert shell.run("python job.py", status=status).out == "an earlier handler\n"
    assert shell.run("cat log; gunzip < packed").out == "keptwhole"
