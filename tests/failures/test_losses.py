"""Ranks that die, exit, stall or lose their node, under plain srun, which ends nobody for them."""

import sys

import pytest
from quiet import complaints

WAITER = """
    import os, sys, time, nodewise as nw
    from probe import report, wait_for
    rank, victim, action = nw.detect().rank, int(sys.argv[1]), sys.argv[2]
    nw.barrier()
    if rank == victim:
        report(action=action, victim=victim, dying=True)
        exec(action)
    try:
        nw.barrier()
    except nw.RankLost as error:
        report(action=action, victim=victim, blamed=[error.rank, error.host], text=str(error))
"""
ENDINGS = {
    "os.kill(os.getpid(), 9)": "without a clean finish",
    "raise KeyError(7)": "KeyError: 7",
    "sys.exit(0)": "it has finished",
    "sys.exit(3)": "SystemExit: 3",
    # Python 3.11 offers no way to see this status from inside the process.
    "raise SystemExit(4)": "SystemExit: 4" if sys.version_info >= (3, 12) else "it has finished",
    "exit(6)": "SystemExit: 6",
    'with __import__("contextlib").suppress(SystemExit): sys.exit(5)\nsys.exit()': "it has finished",
    "os.fork() or (os.closerange(0, 3), time.sleep(500), os._exit(0)); os._exit(1)": "without a clean finish",
}


def test_every_way_of_going_names_the_rank(cluster):
    cluster.write("job.py", WAITER)
    cases = [(victim, action) for victim in (0, 3) for action in ENDINGS]
    cluster.run(
        "\n".join(
            f"srun -N2 -w node1,node2 --ntasks-per-node=2 python job.py {victim} '{action}' || true"
            for victim, action in cases
        )
    )
    for victim, action in cases:
        rows = cluster.reports(action=action, victim=victim, blamed=[victim, f"node{victim // 2 + 1}"])
        assert [ENDINGS[action] in row["text"] for row in rows] == [True] * 3, action


@pytest.mark.parametrize("victim", [0, 2])
def test_a_node_that_goes_off_is_named(cluster, victim):
    cluster.write("job.py", WAITER)
    cluster.run(
        f"""
        srun -N3 python job.py {victim} 'time.sleep(500)' &
        wait_for grep -qs dying reports.jsonl
        node off node{victim + 1}
        both() {{ test $(grep -c blamed reports.jsonl) = 2; }}
        wait_for both
        """,
        env={"NODEWISE_LOST_AFTER": "3"},
    )
    rows = cluster.reports(blamed=[victim, f"node{victim + 1}"])
    assert ["has not answered for 3 s" in row["text"] for row in rows] == [True, True]


def test_a_short_cut_is_no_loss(cluster):
    cluster.write("job.py", WAITER)
    cluster.run(
        """
        srun -N3 python job.py 1 'wait_for(lambda: os.path.exists("cut"))' &
        wait_for grep -qs dying reports.jsonl
        node cut node2; touch cut; sleep 4; node join node2; wait $!
        """,
        env={"NODEWISE_LOST_AFTER": "30"},
    )
    assert len(cluster.reports()) == 1


def test_a_leader_that_holds_the_gil_past_every_timeout_is_not_dead(cluster):
    cluster.write(
        "job.py",
        """
        import ctypes, torch, torch.distributed as dist, nodewise as nw
        from probe import report
        nw.init(group_timeout=30, watchdog=1)
        result = nw.once(lambda: ctypes.PyDLL(None).sleep(40) or "slept", per="node")()
        total = torch.ones(1)
        dist.all_reduce(total)
        report(result=result, total=total.item())
        """,
    )
    cluster.run("srun -N2 -n3 python job.py", env={"NODEWISE_LOST_AFTER": "3"})
    assert cluster.reports() == [{"result": "slept", "total": 3}] * 3


def test_one_leaders_error_reaches_all_at_once_and_leaves_no_half_file(cluster):
    cluster.write(
        "job.py",
        """
        import os, nodewise as nw
        from probe import report, wait_for
        rank, folder = nw.detect().rank, os.environ["LOCAL_DIR"]

        def download(tmp):
            tmp.write_text("half")
            if rank == 2:
                raise ConnectionError("cut off")
            wait_for(lambda: os.path.exists("told 1"))  # the error does not wait for this leader
            tmp.write_text("whole")

        try:
            nw.once(nw.ensure, per="node")(folder + "/data", download)
        except ConnectionError:
            report(rank=rank, files=[open(f"{folder}/{name}").read() for name in os.listdir(folder) if name == "data"])
            open(f"told {rank}", "w").close()
        """,
    )
    cluster.run("srun -N2 --ntasks-per-node=2 python job.py")
    assert [row["files"] for row in cluster.reports()] == [["whole"], [], [], []]


def test_rank_0_returns_while_another_is_slow_50_times(shell):
    shell.write(
        "job.py",
        """
        import os, psutil, random, sys, time, nodewise as nw
        from nodewise._collective import session, api

        def rank(number, index):
            os.environ.update(RANK=str(index), WORLD_SIZE="3", NODEWISE_RENDEZVOUS=f"file://meet{number}")
            for _ in range(3):
                time.sleep(random.Random(number).random() / 50 * (index == 2))
                assert nw.all_gather(index) == [0, 1, 2]
            time.sleep(0.02 * index)
            sys.exit(0)

        for number in range(50):
            for pid in [os.fork() or rank(number, index) for index in range(3)]:
                assert os.waitpid(pid, 0)[1] == 0
        """,
    )
    assert not complaints(shell.run("python job.py").err)


TRAINER = """
    import os, sys, time, torch, torch.distributed as dist, nodewise as nw
    from probe import report, wait_for
    job = nw.init(watchdog=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    nw.barrier()
    report(ready=job.rank)
"""


def test_the_watchdog_ends_a_rank_in_an_all_reduce_whose_peer_is_off(cluster):
    cluster.write(
        "job.py", TRAINER + "    time.sleep(500) if job.rank == 0 else dist.all_reduce(torch.ones(1))"
    )
    result = cluster.run(
        """
        srun -N2 bash -c 'python job.py 2> err$SLURM_PROCID; echo $? > status' &
        wait_for grep -qs '"ready": 1' reports.jsonl
        node off node1
        wait_for test -s status
        cat status err1
        """,
        env={"NODEWISE_LOST_AFTER": "3"},
    )
    assert result.out.startswith("1\n")
    assert "watchdog): rank 0 on node1 is gone" in result.out


def test_the_watchdog_spares_the_slow_and_those_who_work_on(cluster):
    cluster.write(
        "job.py",
        TRAINER
        + """
    time.sleep(6 * (job.rank == 1))
    dist.all_reduce(torch.ones(1))
    time.sleep(6 * (job.rank == 2))
    report(finished=True)
    """,
    )
    assert not complaints(cluster.run("srun -N3 python job.py", env={"NODEWISE_LOST_AFTER": "3"}).err)
    assert len(cluster.reports(finished=True)) == 3


def test_a_lingering_rank_0_does_not_keep_others_in_an_all_reduce(cluster):
    cluster.write("job.py", TRAINER + "    job.rank and model(torch.ones(2)).sum().backward()")
    err = cluster.run("srun -N2 python job.py", status=1).err
    assert "closed by peer" in err or "reset by peer" in err  # TCP resets where data was left unread.


def test_shutdown_is_final(shell):
    shell.write(
        "job.py",
        """
        import nodewise as nw, pytest
        nw.barrier()
        nw.shutdown()
        nw.shutdown()
        with pytest.raises(nw.NodewiseError, match="final"):
            nw.barrier()
        """,
    )
    assert not complaints(shell.run("nodewise run -n 2 job.py").err)


def test_a_node_that_goes_off_before_it_acknowledges_the_greeting_is_noticed(cluster):
    cluster.write(
        "job.py",
        """
        import os, time, nodewise as nw, pytest
        from nodewise._collective import session
        from probe import report, wait_for
        nw.barrier()
        if not nw.is_main():
            report(ready=True)
            time.sleep(500)
        wait_for(lambda: os.path.exists("off"))
        for link in session.current().tree._children.values():
            link.lifeline.send(b"!")  # as if the greeting were still on its way
            link.sock.send(b"!")
        with pytest.raises(nw.RankLost, match="has not answered"):
            nw.barrier(timeout=60)
        open("noticed", "w").close()
        """,
    )
    cluster.run(
        """
        srun -N2 python job.py &
        wait_for grep -qs ready reports.jsonl
        node off node2; touch off
        wait_for test -e noticed
        """,
        env={"NODEWISE_LOST_AFTER": "3"},
    )


@pytest.mark.parametrize("extra", [0, 1])
def test_the_watchdog_ends_a_rank_whose_nccl_collective_a_finished_rank_never_made(shell, extra):
    shell.write(
        "job.py",
        f"""
        import time, torch, torch.distributed as dist, nodewise as nw
        job = nw.init(watchdog=0.5)
        # There is no GPU here. Under this name gloo's connections are left open, so it waits as NCCL would.
        dist.get_backend_config = lambda group: "cuda:nccl"
        for _ in range(3 + {extra} * job.rank):
            dist.all_reduce(torch.ones(1))
        time.sleep(3 * job.rank)
        """,
    )
    result = shell.run("nodewise run -n 2 --preload torch job.py", status=extra)
    assert ("watchdog): rank 0" in result.err and "will never make number" in result.err) == bool(extra)


def test_a_caught_error_about_a_finished_rank_leaves_the_watchdog_armed(shell):
    shell.write(
        "job.py",
        """
        import os, time, nodewise as nw, pytest
        from probe import wait_for
        if (rank := nw.init(watchdog=0.5).rank) != 2:
            with pytest.raises(nw.RankLost, match="it has finished"):
                nw.barrier()
            if rank == 1:
                wait_for(lambda: os.path.exists("caught"))
                os._exit(0)  # no clean finish, and yet no reason for the launcher to end the others
            open("caught", "w").close()
            time.sleep(500)
        """,
    )
    assert "watchdog): rank 1" in shell.run("nodewise run -n 3 --preload torch job.py", status=1).err
