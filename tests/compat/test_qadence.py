"""Qadence's Distributor: distinct ranks on CPU, however its processes are made."""

import pytest

SCRIPT = """
    import os, sys, torch
    from probe import report
    from nodewise.compat.qadence import Distributor

    def make():
        return Distributor(int(sys.argv[1]), "cpu", "auto", "gloo")

    def work(index, distributor):
        distributor, sums = distributor or make(), []
        exported = distributor.setup_process_rank_environment(index)
        assert exported == {name: int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}
        assert distributor.master_addr and int(distributor.master_port)
        for _ in range(2):  # as a second `fit` does
            distributor.setup_process(index)
            total = torch.tensor(distributor.rank + 1)
            torch.distributed.all_reduce(total)
            sums.append(total.item())
            distributor.finalize()
            assert not torch.distributed.is_initialized()
        execution = distributor.execution
        report(
            rank=distributor.rank, sums=sums, local=distributor.local_rank, kind=distributor.execution_type,
            node=[execution.node_rank, execution.num_nodes, execution.node_name], nprocs=distributor.nprocs,
        )

    if __name__ == "__main__":
        distributor, method = make(), sys.argv[2]
        if method == "none":
            work(0, distributor)
        else:  # with fork, each child makes its own
            each = distributor.nprocs // distributor.execution.num_nodes
            given = distributor if method == "spawn" else None
            torch.multiprocessing.start_processes(work, (given,), each, start_method=method)
"""


@pytest.mark.parametrize(
    ("command", "kind", "nprocs"),
    [
        ("python fit.py 2 spawn", "default", 2),
        ("python fit.py 2 fork", "default", 2),
        ("torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 fit.py 8 none", "torchrun", 1),
    ],
)
def test_ranks_on_one_machine(cluster, command, kind, nprocs):
    cluster.write("fit.py", SCRIPT)
    cluster.run(command, nodes=1)
    common = {"sums": [3, 3], "kind": kind, "node": [0, 1, "login"], "nprocs": nprocs}
    assert cluster.reports() == [{"rank": rank, "local": rank, **common} for rank in range(2)]


@pytest.mark.parametrize(("arguments", "each"), [("4 fork", 2), ("2 none", 1)])
def test_ranks_on_two_nodes_of_a_larger_job(cluster, arguments, each):
    cluster.write("fit.py", SCRIPT)
    cluster.run(f"MASTER_ADDR=node1 salloc -N3 srun -N2 -n2 -w node2,node3 python fit.py {arguments}")
    assert [(row["rank"], row["local"], row["node"], row["sums"]) for row in cluster.reports()] == [
        (rank, rank % each, [rank // each, 2, f"node{rank // each + 2}"], [each * (2 * each + 1)] * 2)
        for rank in range(2 * each)
    ]


def test_settings_beside_the_original_and_those_that_are_refused(shell):
    shell.write(
        "settings.py",
        """
        import os, originals, pytest, torch
        from nodewise.compat import qadence as ours

        theirs, before = originals.qadence(), dict(os.environ)
        for name in "__init__", "setup_process", "setup_process_rank_environment", "start_process_group", "finalize":
            ours_takes, theirs_takes = (originals.parameters(getattr(api.Distributor, name)) for api in (ours, theirs))
            assert ours_takes == theirs_takes

        def facts(api, dtype):
            execution, kind = api.detect_execution("auto", "auto", "gloo", dtype)
            names = "device log_device dtype data_dtype node_rank num_nodes job_id".split()
            return kind, [getattr(execution, name) for name in names]

        for dtype in None, torch.float32, torch.int64, torch.complex32, torch.complex64, torch.complex128:
            assert facts(ours, dtype) == facts(theirs, dtype)

        for error, text, arguments in [
            (RuntimeError, "no CUDA device", (1, "gpu", "cpu")),
            (ValueError, "compute_setup='tpu'", (1, "tpu", "cpu")),
            (ValueError, "log_setup='gpu'", (1, "cpu", "gpu")),
            (ValueError, "nprocs=0", (0, "cpu", "cpu")),
        ]:
            with pytest.raises(error, match=text):
                ours.Distributor(*arguments, "gloo")

        os.environ.update(RANK="1", WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        for nprocs, index, text in (3, 0, "a multiple"), (4, 2, "from 0 to 1"), (2, 3, "already made every rank"):
            with pytest.raises(ValueError, match=text):
                ours.Distributor(nprocs, "cpu", "cpu", "gloo").setup_process(index)

        os.environ.update(NODEWISE_RUN_ID="1")
        with pytest.raises(ValueError, match="cannot spawn more ranks"):
            ours.Distributor(4, "cpu", "cpu", "gloo").setup_process(0)

        os.environ.clear()
        os.environ.update(before)
        single = ours.Distributor(1, "cpu", "cpu", "gloo")
        single.setup_process(0)
        assert (single.rank, single.world_size, os.environ["LOCAL_RANK"]) == (0, 1, "0")
        assert not torch.distributed.is_initialized()
        single.finalize()
        """,
    )
    shell.run("python settings.py")
