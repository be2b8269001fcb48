"""`map` on a real Slurm cluster of three nodes with four CPUs each."""

import json
from collections import Counter

from harness import SHORT_PATIENCE

from nodewise._placement.hostlist import expand_counts

NODES = {"node1", "node2", "node3"}

# No task ends until `cores` workers have each begun one, so a run that leaves a core idle never ends.
SPREAD = """
    import glob, os, signal, socket, sys, time
    import nodewise as nw
    from probe import report, wait_for

    cores = int(sys.argv[1])

    def task(x):
        here = socket.gethostname()
        report(ran=x, host=here, pid=os.getpid(), world=nw.detect().world_size)
        open(f"worker-{here}-{os.getpid()}", "w").close()
        wait_for(lambda: len(glob.glob("worker-*")) >= cores)
        if x == 57:
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(x % 7 / 50)
        return x * x

    try:
        nw.map(task, range(100) if nw.is_main() else None, resume="run")
    except nw.TasksFailed as failed:
        report(results=failed.results, failed=[(each.item, each.host) for each in failed.failures])
        nw.barrier()
        raise
"""


def check_spread(cluster, result, cores, callers):
    tries = [row for row in cluster.reports() if "ran" in row]
    assert Counter(row["ran"] for row in tries) == {x: 3 if x == 57 else 1 for x in range(100)}
    assert {row["world"] for row in tries} == {1}
    for host, count in cores.items():  # a killed worker is replaced by one more
        workers = {row["pid"] for row in tries if row["host"] == host}
        assert count <= len(workers) <= count + len(cluster.reports(ran=57, host=host))
    ends = [row for row in cluster.reports() if "results" in row]
    assert len(ends) == callers and all(end == ends[0] for end in ends)
    assert [x for x, result in enumerate(ends[0]["results"]) if result != x * x] == [57]
    assert ends[0]["failed"] == [[57, cluster.reports(ran=57)[-1]["host"]]]
    assert "item 57 (57) on node" in result.err and "SIGSEGV" in result.err
    assert f"{sum(cores.values())} cores on 3 nodes" in result.err


def test_plain_python_in_a_job_of_uneven_nodes(cluster, no_outside):
    cluster.write("job.py", SPREAD)
    script = """
        sbatch -W -N3 -n8 -e err --wrap 'echo $SLURM_JOB_CPUS_PER_NODE > cpus; python job.py 8' || status=$?
        cat err >&2
        exit $status
    """
    result = cluster.run(script, status=1)
    cpus = expand_counts((cluster.folder / "cpus").read_text().strip(), "the job")
    assert len(set(cpus)) > 1
    check_spread(cluster, result, dict(zip(sorted(NODES), cpus, strict=True)), callers=1)


def test_on_every_rank(cluster):
    cluster.write("job.py", SPREAD)
    cluster.write(
        "sitecustomize.py", "import sys; sys.modules.update(torch=None, dask=None, distributed=None)"
    )
    result = cluster.run("srun -N3 -n6 -c2 python job.py 12", status=1)
    check_spread(cluster, result, dict.fromkeys(NODES, 4), callers=6)


HALTING = """
    import os, random, socket, sys
    from pathlib import Path
    import nodewise as nw
    from probe import report, wait_for

    count, attempt = int(sys.argv[1]), os.environ.get("SLURM_RESTART_COUNT", "0")

    def task(x):
        report(ran=x, host=socket.gethostname(), job=os.environ["SLURM_JOB_ID"], attempt=attempt)
        if x >= 40 and attempt == "0" and not os.path.exists("go"):
            Path(f"keeper-{socket.gethostname()}").write_text(str(os.getppid()))
            open(f"waiting-{x}", "w").close()
            wait_for(lambda: os.path.exists("go"))
        return -x

    items = list(range(count))
    if os.path.exists("go"):
        random.Random(0).shuffle(items)
    report(right=nw.map(task, items, resume="run", grace=2) == [-x for x in items])
"""

WAITS = """
    waiting() { [[ $(ls | grep -c ^waiting-) == "$1" ]]; }
    recorded() { nodewise status run --json | grep -q "\\"recorded\\": $1,"; }
    no_python() { ! node run $1 pgrep python > /dev/null; }
    no_jobs() { [[ -z $(squeue -h) ]]; }
"""


def ran(cluster, **wanted):
    return sorted(row["ran"] for row in cluster.reports(**wanted) if "ran" in row)


def test_killed_halfway_and_resumed_on_fewer_nodes_with_other_inputs(cluster):
    cluster.write("job.py", HALTING)
    script = """
        sbatch -N3 --exclusive --wrap 'echo $$ > pid; exec python job.py 80'
        wait_for waiting 12
        wait_for recorded 40
        nodewise status run > status.txt
        node run node1 kill -KILL $(cat pid)
        wait_for no_jobs
        for name in node1 node2 node3; do wait_for no_python $name; done
        touch go
        sbatch -W -w node2,node3 --exclusive --wrap 'python job.py 90'
    """
    cluster.run(WAITS + script)
    assert "running: 40 of 80 done, 0 failed" in (cluster.folder / "status.txt").read_text()
    assert ran(cluster, job="2") == list(range(40, 90))
    assert not ran(cluster, job="2", host="node1")
    assert cluster.reports(right=True)


def test_more_work_than_one_time_limit_holds(cluster):
    cluster.write("job.py", HALTING)
    # Slurm warns at once when the time that is left is shorter than the warning's lead.
    script = """
        nodewise submit -N3 --exclusive --time=60 --signal=B:USR1@120 -o log -- python job.py 80
        wait_for waiting 12
        wait_for recorded 40
        scontrol update JobId=1 TimeLimit=2
        requeued() { [[ $(squeue -h -o %T) == PENDING ]]; }
        wait_for requeued
        scontrol update JobId=1 TimeLimit=60 StartTime=now+2
        wait_for no_jobs
        scontrol show job 1
    """
    job = cluster.run(WAITS + script).out
    assert "unused" not in (cluster.folder / "log").read_text()
    assert "JobState=COMPLETED" in job and "Restarts=1" in job
    assert ran(cluster, attempt="1") == list(range(40, 80))
    assert cluster.reports(right=True)
    runs = json.loads(cluster.run("nodewise status run --json", nodes=1).out)["runs"]
    assert [(run["state"], run["done"], run["failed"]) for run in runs] == [
        ("stopped", 40, 0),
        ("finished", 40, 0),
    ]


STRANGER = """
    import asyncio, contextlib, socket, ssl, psutil
    from distributed.comm import connect
    from distributed.security import Security
    from probe import report

    async def answers(address, **options):
        try:
            comm = await connect(address, timeout=0.3, **options)
        except (OSError, ssl.SSLError):
            return False
        await comm.close()
        return True

    def speaks_http(ip, port):
        with contextlib.suppress(OSError), socket.create_connection((ip, port), 60) as connection:
            connection.sendall(b"GET /health HTTP/1.0\\r\\n\\r\\n")
            return connection.recv(4) == b"HTTP"
        return False

    def tls(context):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    async def main():
        own_keys = Security.temporary().get_connection_args("client")["ssl_context"]
        for process in psutil.process_iter(["cmdline"]):
            if "nodewise._tasks.links.daemons" in (command := " ".join(process.info["cmdline"])):
                report(exposed="PRIVATE KEY" in command + str(process.environ()))
                for port in [each.laddr for each in process.net_connections() if each.status == "LISTEN"]:
                    if "srun" not in process.name():
                        where = f"{port.ip}:{port.port}"
                        attempts = [
                            answers(f"tcp://{where}"),
                            answers(f"tls://{where}", ssl_context=tls(ssl.create_default_context())),
                            answers(f"tls://{where}", ssl_context=tls(own_keys)),
                        ]
                        report(port=where, admitted=await asyncio.gather(*attempts), http=speaks_http(*port))

    asyncio.run(main())
"""


AND_AGAIN = """
    nw.map(lambda x: open(f"again-{socket.gethostname()}", "w").close() or wait_for(bool), range(8))
"""


def test_a_node_goes_off_a_frozen_one_is_kept_and_no_port_admits_a_stranger_or_speaks_http(cluster):
    cluster.write("job.py", HALTING + AND_AGAIN)
    cluster.write("stranger.py", STRANGER)
    script = """
        sbatch -N3 --exclusive --no-kill -o log --wrap 'python job.py 80'
        wait_for waiting 12
        wait_for recorded 40
        node run node1 python stranger.py
        node run node2 kill -STOP $(cat keeper-node2)
        sleep 1
        node off node3
        wait_for grep -q 'lost node3' log
        node run node2 kill -CONT $(cat keeper-node2)
        touch go
        # The next map does without the lost node. Then the caller's goes, and nothing may be left running
        # but the process that has the job requeued once Slurm, too, has lost that node.
        wait_for test -e again-node2
        node off node1
        only_the_watch() { ! node run node2 pgrep -a python | grep -qv _recovery.sentinel; }
        wait_for only_the_watch
        cat log
    """
    log = cluster.run(WAITS + script, env={"NODEWISE_LOST_AFTER": "4"}).out
    assert "lost node3: it has been silent for 4 s" in log and "lost node2" not in log
    lost = [x for x in ran(cluster, host="node3") if x >= 40]
    assert len(lost) == 4 and ran(cluster) == sorted([*range(80), *lost])
    assert cluster.reports(right=True) and "running without node3" in log
    ports = [row for row in cluster.reports() if "port" in row]
    assert not any(row["http"] for row in ports)  # Dask opens such a port even with no dashboard
    assert len(ports) == 3 and not any(any(row["admitted"]) for row in ports)  # two scheduler's, one worker's
    assert cluster.reports(exposed=False) and not cluster.reports(exposed=True)


def test_all_that_tasks_print_on_another_node_reaches_the_jobs_log(cluster):
    cluster.write(
        "job.py",
        """
        import os, socket, nodewise as nw
        from probe import wait_for

        def talk(item):
            open(socket.gethostname(), "w").close()
            wait_for(lambda: os.path.exists("node1") and os.path.exists("node2"))
            for line in range(3000):
                os.write(1 + line % 2, f"line {line} of item {item}\\n".encode())

        nw.map(talk, range(8))
        """,
    )
    cluster.run("sbatch --wait -N2 -o log --wrap 'python job.py'")
    printed = [line for line in (cluster.folder / "log").read_text().splitlines() if " of item " in line]
    assert sorted(printed) == sorted(
        f"line {line} of item {item}" for line in range(3000) for item in range(8)
    )


def test_a_stopped_dask_worker_is_named_and_its_tasks_move(cluster):
    """Slurm's names for these nodes are not their host names, and the second one's clock is an hour behind."""
    cluster.write("job.py", HALTING)
    script = """
        ulimit -Sn 200
        sbatch -N2 --exclusive -o log --wrap 'python job.py 50'
        wait_for waiting 2
        wait_for recorded 40
        node run node1 sh -c 'prlimit -n -o SOFT --noheadings -p $(pgrep -f "[s]cheduler[(]")'
        node run node2 kill -STOP $(cat keeper-host2)
        touch go
        wait_for no_jobs
        wait_for no_python node2
        cat log >&2
    """
    result = cluster.run(
        WAITS + script, env={"NODEWISE_LOST_AFTER": "2"}, nodes=2, cpus=1, aliases=True, clock=-3600
    )
    assert "the Dask worker on host2 does not answer" in result.err
    assert "lost host2: its Dask worker has been stopped or stuck for 20 s" in result.err
    assert cluster.reports(right=True) and int(result.out.split()[-1]) > 200


def test_nodes_that_are_off_or_have_no_slurmd_from_the_start_are_left_out(cluster):
    cluster.write(
        "job.py",
        """
        import glob, socket, nodewise as nw
        from probe import report, wait_for

        def task(x):
            open(f"began-{socket.gethostname()}", "w").close()
            wait_for(lambda: len(glob.glob("began-*")) == 2)
            return x, socket.gethostname()

        report(results=nw.map(task, range(20)))
        """,
    )
    faults = "node off node2; node run node4 bash -c 'kill -KILL $(pgrep -xo slurmd)'"
    cluster.write("job.sh", f"{faults}; python job.py")
    result = cluster.run("salloc -N4 --no-kill bash -e job.sh", nodes=4, cpus=1)
    numbers, hosts = zip(*cluster.reports()[0]["results"], strict=True)
    assert (numbers, set(hosts)) == (tuple(range(20)), {"node1", "node3"})
    assert "running without node2, node4" in result.err


def test_the_loss_of_the_callers_node_ends_in_a_requeue(cluster):
    cluster.write("job.py", HALTING)
    script = """
        nodewise submit -N2 --exclusive -o log -- python job.py 50
        wait_for waiting 2
        wait_for recorded 40
        node off node1
        wait_for grep -q '"right": true' reports.jsonl
        cat log
    """
    sizes = {"cpus": 1, "patience": SHORT_PATIENCE, "quick_requeue": True}
    log = cluster.run(WAITS + script, env={"NODEWISE_LOST_AFTER": "2"}, **sizes).out
    assert log.count("has lost node1, so asking Slurm to requeue it") == 1
    assert ran(cluster, attempt="1") == list(range(40, 50))


def test_gpus_and_requests_that_fit_no_node(cluster):
    cluster.write(
        "job.py",
        """
        import glob, os, socket, sys
        import nodewise as nw
        from probe import report, wait_for

        def setup():
            where = f"{sys.argv[1]} {socket.gethostname()} {os.environ['CUDA_VISIBLE_DEVICES']}"
            open(f"gpu {where} {os.getpid()}", "w").close()
            return where

        def task(where, x):
            wait_for(lambda: len(glob.glob(f"gpu {sys.argv[1]} *")) >= 4)
            return where

        report(how=sys.argv[1], used=sorted(set(nw.map(task, range(20), setup=setup, gpus_per_task=1))))
        if sys.argv[1] != "own":
            try:
                nw.map(abs, [1], cpus_per_task=5)
            except nw.NodewiseError as error:
                report(refused=str(error))
        """,
    )
    script = """
        salloc -N2 --exclusive --gpus-per-node=2 python job.py step
        srun -N2 -n3 --gpus-per-node=2 python job.py shared
        srun -N2 -n4 --gpus-per-task=1 python job.py own
    """
    cluster.run(script, nodes=2, gpus=2)
    for how in "step", "shared", "own":
        expected = [f"{how} node{node} {gpu}" for node in (1, 2) for gpu in (0, 1)]
        assert {tuple(row["used"]) for row in cluster.reports(how=how)} == {tuple(expected)}
    refusals = [row["refused"] for row in cluster.reports() if "refused" in row]
    assert len(refusals) == 4 and all("cpus_per_task=5" in text and " on node" in text for text in refusals)
