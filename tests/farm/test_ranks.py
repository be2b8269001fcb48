"""`map` on the ranks of a job on this machine, and on a caller's own Dask cluster."""

import os
import signal

from harness import is_running, wait_for

# Ranks that know only their numbers, and so must meet in the resume folder.
BY_HAND = """
    for rank in 0 1 2; do
      RANK=$rank WORLD_SIZE=3 NODEWISE_HOST=host$rank NODEWISE_CPUS=1 python job.py 2> err$rank &
      pids+=($!)
    done
    for pid in ${pids[@]}; do wait $pid && echo 0 || echo $?; done
"""


def test_ranks_meet_in_the_resume_folder_and_share_results_and_errors(shell):
    shell.write(
        "job.py",
        """
        import dataclasses, os, threading, nodewise as nw
        from probe import report

        rank = int(os.environ["RANK"])

        @dataclasses.dataclass
        class Square:
            value: int

        def square(x):
            report(ran=x)
            return Square(x * x)

        def attempt(name, *args, call=nw.map, **options):
            try:
                report(rank=rank, name=name, got=call(*args, **options))
            except nw.NodewiseError as error:
                report(rank=rank, name=name, got=f"{type(error).__name__}: {error}")

        attempt("nowhere to meet", abs, [1])
        for _ in range(2):
            squares = nw.map(square, range(100 * rank, 100 * rank + 30), resume="run")
            assert squares == [Square(x * x) for x in range(30)]
        attempt("empty", abs, [])
        attempt("other function", abs, [1], resume="run")
        attempt("bad item", abs, [1, threading.Lock()])
        attempt("setup", max, [1], setup=lambda: 1 / 0)
        attempt("imap", abs, [1], call=nw.imap)
        with nw.alone():
            attempt("alone", abs, [-rank])
        attempt("many", sum, [nw.map(abs, range(20_000))])
        """,
    )
    assert shell.run(BY_HAND).out.split() == ["0"] * 3
    assert sorted(row["ran"] for row in shell.reports() if "ran" in row) == list(range(30))

    def got(name):
        return [row["got"] for row in shell.reports(name=name)]

    for name, said in {
        "nowhere to meet": "NODEWISE_RENDEZVOUS",
        "other function": "holds the results of __main__.square",
        "bad item": "TasksFailed: 1 of 2",
        "setup": "setup failed",
        "imap": "nw.imap cannot be shared",
    }.items():
        assert [said in text for text in got(name)] == [True] * 3, got(name)
    assert got("empty") == [[]] * 3 and got("alone") == [[0], [1], [2]]
    assert got("many") == [[sum(range(20_000))]] * 3


WAITING = """
    import os, time, nodewise as nw
    from probe import report

    report(rank=int(os.environ["RANK"]), pid=os.getpid())
    nw.map(lambda x: report(worker=os.getpid(), waits=x >= 5) or time.sleep(600 * (x >= 5)), range(20), resume="run")
"""


def start_waiting(shell):
    shell.write("job.py", WAITING)
    process = shell.start(BY_HAND)
    wait_for(lambda: len(shell.reports(waits=True)) == 3)
    return process


def test_a_lost_rank_raises_on_the_others_and_leaves_no_worker(shell):
    process = start_waiting(shell)
    os.kill(shell.reports(rank=1)[0]["pid"], signal.SIGKILL)
    assert process.wait().out.split() == ["1", "137", "1"]
    for rank in 0, 2:
        assert "RankLost: rank 1 on host1" in (shell.folder / f"err{rank}").read_text()
    wait_for(lambda: not any(is_running(row["worker"]) for row in shell.reports(waits=True)))


def test_a_stop_signal_to_one_rank_stops_them_all(shell):
    process = start_waiting(shell)
    os.kill(shell.reports(rank=2)[0]["pid"], signal.SIGUSR1)
    assert process.wait().out.split() == ["75"] * 3
    assert "stopped: 5 of 20 done, 0 failed" in shell.run("nodewise status run").out


def test_a_callers_own_dask_cluster(shell, no_outside):
    shell.write(
        "job.py",
        """
        import glob, itertools, os, signal, time
        import psutil
        from distributed import Client, LocalCluster
        import nodewise as nw
        from probe import report, wait_for

        def task(x):
            open(f"under-{os.getppid()}", "w").close()
            wait_for(lambda: len(glob.glob("under-*")) == 2)
            if x == 7:
                os._exit(1)
            return -x

        def kill_the_dask_worker(x):
            if x == 3 and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getppid(), signal.SIGKILL)
                time.sleep(600)
            return -x

        if __name__ == "__main__":
            loopback = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False})
            with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
                pids = set(client.run(os.getpid).values())
                try:
                    nw.map(task, range(30), engine=client, resume="run")
                except nw.TasksFailed as failed:
                    report(wrong=[x for x, result in enumerate(failed.results) if result != -x])
                survivors = set(client.run(os.getpid).values())
                report(under=pids == survivors == {int(name[6:]) for name in glob.glob("under-*")})

                chained = nw.imap(lambda x: (x, os.getpid()), nw.imap(abs, range(-50, 0), engine=client), engine=client)
                pairs = list(chained)
                report(chained=[x for x, _ in pairs] == list(range(50, 0, -1)))
                assert not any(psutil.pid_exists(pid) for _, pid in pairs)
                report(moved=nw.map(kill_the_dask_worker, range(10), engine=client) == [-x for x in range(10)])
                wait_for(lambda: not cluster.scheduler.tasks)
                report(usable=client.submit(abs, -1).result() == 1)
        """,
    )
    shell.run("python job.py")
    assert shell.reports() == [
        {"wrong": [7]},
        {"under": True},
        {"chained": True},
        {"moved": True},
        {"usable": True},
    ]
