"""Composer's waits: no early release, no file left, and no wait for a leader that has failed."""

import re

import pytest

HEADER = """
    import os, random, time
    from pathlib import Path
    from probe import report, wait_for
    import nodewise as nw
    from nodewise.compat import composer as dist

    rank, node, leads = dist.get_global_rank(), dist.get_node_rank(), dist.get_local_rank() == 0
"""


def test_200_waits_of_each_kind_on_three_nodes_that_share_a_folder(cluster):
    cluster.write(
        "waits.py",
        HEADER
        + """
    done, names, delays = Path(f"done{node}"), [], random.Random(rank)

    def work(label):
        time.sleep(delays.random() / 200)
        if leads:
            done.write_text(label)

    for turn in range(200):
        with dist.busy_wait_for_local_rank_zero("signals"):
            work(f"busy {turn}")
        assert done.read_text() == f"busy {turn}"

        names.append(dist.get_node_signal_file_name(random.Random(0)))
        work(f"signal {turn}")
        path = dist.write_signal_file(names[-1], "signals")
        with dist.local_rank_zero_download_and_wait(path):
            assert done.read_text() == f"signal {turn}"
            nw.barrier()
        if leads:
            os.remove(path)

        with dist.run_local_rank_zero_first():
            work(f"first {turn}")
            assert done.read_text() == f"first {turn}"
    report(rank=rank, node=node, names=names, sizes=[dist.get_world_size(), dist.get_local_world_size()])
    """,
    )
    cluster.run("srun -N3 --ntasks-per-node=2 python waits.py")
    rows = cluster.reports()
    assert [(row["node"], row["sizes"]) for row in rows] == [(rank // 2, [6, 2]) for rank in range(6)]
    assert [row["names"] for row in rows[::2]] == [row["names"] for row in rows[1::2]]
    assert len({name for row in rows for name in row["names"]}) == 600
    assert all(
        re.fullmatch(rf"\._signal_file_node{row['node']}_\w+", name) for row in rows for name in row["names"]
    )
    assert list((cluster.folder / "signals").iterdir()) == []


def test_the_leader_may_make_its_file_in_the_block_or_after_it_and_its_errors_reach_everyone(cluster):
    cluster.write(
        "orders.py",
        HEADER
        + """
    path = Path(f"inside{node}")
    with dist.local_rank_zero_download_and_wait(str(path)):
        if leads:
            path.write_text("half")
        nw.barrier()
        if leads:
            time.sleep(0.2)
            path.write_text("whole")
    assert path.read_text() == "whole"

    path = Path(f"after{node}")
    with dist.local_rank_zero_download_and_wait(str(path)):
        pass
    if leads:
        time.sleep(0.2)
        path.touch()
    assert path.exists()

    caught = []
    for wait in (
        dist.busy_wait_for_local_rank_zero,
        dist.run_local_rank_zero_first,
        lambda: dist.local_rank_zero_download_and_wait(str(path)),
        lambda: dist.local_rank_zero_download_and_wait("never" if node else str(path)),
    ):
        try:
            with wait():
                if leads and node == 1:
                    raise KeyError("no such shard")
        except KeyError as error:
            caught.append("rank 2 on node2" in " ".join(error.__notes__))
    try:
        if rank == 3:
            nw.broadcast(None)
        else:
            with dist.busy_wait_for_local_rank_zero():
                pass
    except nw.OutOfStep:
        caught.append(True)
    report(rank=rank, node=node, caught=caught, everyone=nw.all_gather(rank))
    """,
    )
    # MPI gives no node rank, so the ranks work it out together.
    cluster.run("salloc -N2 --ntasks-per-node=2 mpiexec.hydra python orders.py")
    assert cluster.reports() == [
        {"rank": rank, "node": rank // 2, "caught": [True] * 5, "everyone": [0, 1, 2, 3]} for rank in range(4)
    ]


@pytest.mark.parametrize(
    ("wait", "inside"),
    [
        ("busy_wait_for_local_rank_zero()", "os.kill(os.getpid(), 9)"),
        ("local_rank_zero_download_and_wait('never')", "os.kill(os.getpid(), 9)"),
        ("local_rank_zero_download_and_wait('never')", "pass"),
    ],
)
def test_a_leader_that_dies_or_finishes_without_its_file_fails_its_waiters(cluster, wait, inside):
    cluster.write(
        "lost.py",
        HEADER
        + f"""
    try:
        with dist.{wait}:
            if leads:
                {inside}
    except nw.RankLost as error:
        report(rank=rank, lost=error.rank)
    """,
    )
    cluster.run("srun -N1 -n3 --kill-on-bad-exit=0 python lost.py", status=None, nodes=1)
    assert cluster.reports() == [{"rank": 1, "lost": 0}, {"rank": 2, "lost": 0}]


def test_names_signatures_and_results_beside_the_original(shell):
    shell.write(
        "beside.py",
        """
        import os, originals
        from nodewise.compat import composer as ours

        theirs = originals.composer()
        for name in ours.__all__:
            assert originals.parameters(getattr(ours, name)) == originals.parameters(getattr(theirs, name)), name

        def tour(api):
            getters = "world_size", "global_rank", "local_rank", "local_world_size", "node_rank"
            path = api.write_signal_file("signal", "new")
            written = os.path.exists(path) and open(path).read()
            if written:
                os.remove(path)
            return [getattr(api, f"get_{name}")() for name in getters], path, written

        assert tour(ours) == tour(theirs) == ([1, 0, 0, 1, 0], "new/signal", "local rank zero done")
        assert ours.get_node_signal_file_name() != ours.get_node_signal_file_name()
        os.environ.update(WORLD_SIZE="8", RANK="5", LOCAL_RANK="1", LOCAL_WORLD_SIZE="4", NODE_RANK="1")
        assert tour(ours) == tour(theirs) == ([8, 5, 1, 4, 1], "new/signal", False)
        """,
    )
    shell.run("python beside.py")
