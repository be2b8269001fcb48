"""How ranks find each other, and what they say when they cannot."""

import contextlib
import json
import socket
from pathlib import Path

import psutil
import pytest
from harness import wait_for
from quiet import complaints

from nodewise._base.sockets import Endpoint
from nodewise._collective.startup import rendezvous
from nodewise._collective.startup.rendezvous import FolderRegistry
from nodewise._placement.detect import detect

GATHER = """
    import os, sys, nodewise as nw
    from probe import report
    report(job=sys.argv[1], seen=nw.all_gather(sys.argv[1]), torch="torch" in sys.modules)
"""


def by_hand(*ranks, size=2, word="a"):
    """Starts ranks as a person would, and fails if any does."""
    # Each has a file for its errors, because Python writes one in several pieces.
    lines = [
        f"RANK={rank} WORLD_SIZE={size} python job.py {word} 2> err{index} & pids[{index}]=$!"
        for index, rank in enumerate(ranks)
    ]
    waits = 'for index in "${!pids[@]}"; do wait ${pids[index]} || status=1; cat err$index >&2; done'
    return "\n".join([*lines, "status=0", waits, "exit $status"])


@pytest.fixture
def env(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}


def test_a_silent_stranger_on_the_preferred_port_is_passed_over(shell):
    shell.write("job.py", GATHER)
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        address = f"tcp://127.0.0.1:{stranger.getsockname()[1]}"
        shell.run(by_hand(0, 1), env={"NODEWISE_RENDEZVOUS": address})
    assert shell.reports() == [{"job": "a", "seen": ["a", "a"], "torch": False}] * 2


def test_a_stale_file_is_passed_over_and_no_new_one_is_left(shell):
    shell.write("job.py", GATHER)
    folder = shell.folder / "meet"
    FolderRegistry(folder, "env ").post(Endpoint([socket.gethostname()], 9, "stale"))
    before = list(folder.iterdir())
    shell.run(by_hand(1, 0), env={"NODEWISE_RENDEZVOUS": f"file://{folder}"})
    assert [row["seen"] for row in shell.reports()] == [["a", "a"]] * 2
    assert list(folder.iterdir()) == before


def test_steps_that_share_a_folder_or_a_port_stay_apart(cluster):
    cluster.write("job.py", GATHER)
    cluster.write(
        "steps.sh",
        """
        for NODEWISE_RENDEZVOUS in "" "file://$PWD/meet" tcp://node1:29500; do
          export NODEWISE_RENDEZVOUS
          srun --overlap -n4 python job.py a & srun --overlap -n4 python job.py b; wait $!
        done
        """,
    )
    cluster.run("salloc -N2 -n4 bash -e steps.sh")
    for word in "ab":
        assert [row["seen"] for row in cluster.reports(job=word)] == [[word] * 4] * 12


def test_missing_ranks_are_named(shell, env):
    shell.write("job.py", GATHER)
    result = shell.run(by_hand(0, 2, size=5), status=1, env={**env, "NODEWISE_CONNECT_TIMEOUT": "40"})
    assert "has waited" in result.err
    assert result.err.count("TimedOut: The job did not start within 40 s, for lack of ranks 1, 3, 4") == 2


def test_a_missing_rank_0_is_named(shell, env):
    shell.write("job.py", GATHER)
    result = shell.run(by_hand(1), status=1, env={**env, "NODEWISE_CONNECT_TIMEOUT": "0.5"})
    assert "Rank 1 did not find rank 0 on 127.0.0.1" in result.err


def test_two_processes_with_one_rank_stop_the_job(shell, env):
    shell.write("job.py", GATHER)
    result = shell.run(by_hand(0, 1, 1, size=3), status=1, env=env)
    assert "Two processes say that they are rank 1" in result.err
    assert not shell.reports()


def test_a_process_without_the_secret_is_refused_and_harms_nobody(shell, env):
    shell.write("job.py", GATHER)
    result = shell.run(
        """
        export WORLD_SIZE=2 NODEWISE_SECRET=right
        RANK=0 python job.py a &
        if RANK=1 NODEWISE_SECRET=wrong python job.py b; then exit 1; fi
        RANK=1 python job.py a; wait $!
        """,
        env=env,
    )
    assert "NODEWISE_SECRET differs" in result.err
    assert [row["seen"] for row in shell.reports()] == [["a", "a"]] * 2


def test_without_a_meeting_place_there_is_no_guess(shell):
    shell.write("job.py", GATHER)
    assert "set NODEWISE_RENDEZVOUS" in shell.run(by_hand(0), status=1).err


def test_mpi_never_meets_at_slurms_first_host():
    lines = (Path(__file__).parent.parent / "data/launcher-envs.jsonl").read_text().splitlines()
    envs = [row["env"] for row in map(json.loads, lines) if "OMPI_COMM_WORLD_RANK" in row["env"]]
    env = next(env for env in envs if "SLURM_JOB_NODELIST" in env and detect(env).num_nodes != 1)
    env = {name: value for name, value in env.items() if not name.startswith("PMIX")}
    with pytest.raises(ValueError, match="NODEWISE_RENDEZVOUS"):
        rendezvous.choose_rendezvous(detect(env), env, None, None, None)


@pytest.mark.parametrize(
    "value", ["node1:5", "tcp://node1", "tcp://:5", "tcp://a:99999", "file://", "env://", 5]
)
def test_a_bad_rendezvous_is_refused(value):
    with pytest.raises(ValueError, match="tcp://HOST:PORT"):
        rendezvous.parse_rendezvous(value, "rendezvous")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_first_calls_timeout_covers_the_meeting(shell, env, rank):
    shell.write("job.py", "import nodewise; nodewise.barrier(timeout=0.5)")
    assert "within 0.5 s" in shell.run(by_hand(rank), status=1, env=env).err


@pytest.mark.parametrize(
    ("env", "local", "advice"),
    [
        ({}, True, "MASTER_ADDR=localhost reaches only this machine"),
        ({"LOCAL_WORLD_SIZE": "1"}, False, "MASTER_ADDR=localhost"),
        ({"LOCAL_WORLD_SIZE": "2"}, True, ""),
        ({"KUBERNETES_SERVICE_HOST": "x", "HOSTNAME": "gpt-master-0"}, False, "MASTER_ADDR=localhost"),
        ({"KUBERNETES_SERVICE_HOST": "x", "HOSTNAME": "notebook"}, True, "MASTER_ADDR=localhost"),
        ({"NODEWISE_RUN_ID": "x", "NODEWISE_RUN_NODES": "2"}, True, ""),
    ],
)
def test_localhost_means_loopback_unless_the_job_is_known_to_be_spread(env, local, advice):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", **env}
    place = rendezvous.choose_rendezvous(detect(env), env, None, None, None)
    assert (place.local, advice in place.advice, bool(place.advice)) == (local, True, bool(advice))


def test_a_wait_at_start_up_names_its_likely_cause(cluster):
    cluster.write("job.py", GATHER)
    cluster.write("pty.sh", "test $SLURM_PROCID = 1 || SLURM_PTY_PORT=1 python job.py a 2> pty || true")
    cluster.run(
        """
        export NODEWISE_CONNECT_TIMEOUT=34
        srun -N1 -n2 bash pty.sh &
        for rank in 0 1; do
          RANK=$rank WORLD_SIZE=2 MASTER_ADDR=localhost node run node$((rank + 1)) python job.py a 2> host$rank &
        done
        wait
        """,
        nodes=2,
    )
    for name, cause in ("host0", "=localhost"), ("host1", "=localhost"), ("pty", "NODEWISE_LAUNCHER=single"):
        lines = [line for line in (cluster.folder / name).read_text().splitlines() if cause in line]
        assert ["has waited" in line for line in lines] == [True, False], name


def test_a_task_whose_step_variables_are_lost_is_never_a_job_of_one(shell, env):
    shell.write("job.py", GATHER)
    env = {**env, "SLURM_NTASKS": "2", "SLURM_JOB_ID": "7"}
    assert "SLURM_PROCID=1 makes this" in shell.run("SLURM_PROCID=1 python job.py a", status=1, env=env).err
    both = "SLURM_PROCID=0 python job.py a & SLURM_PROCID=1 python job.py a; wait $!"
    shell.run(both, env={**env, "NODEWISE_LAUNCHER": "slurm"})
    assert [row["seen"] for row in shell.reports()] == [["a", "a"]] * 2


@pytest.mark.parametrize("open_files", [1024, 40])
def test_idle_connections_keep_no_rank_out(shell, env, open_files):
    shell.write("job.py", GATHER)
    env = {"NODEWISE_RENDEZVOUS": f"tcp://127.0.0.1:{env['MASTER_PORT']}", "WORLD_SIZE": "2"}
    root = shell.start(f"ulimit -n {open_files}; RANK=0 exec python job.py a", env=env)
    [listener] = wait_for(
        lambda: [each for each in psutil.Process(root.pid).net_connections() if each.status == "LISTEN"]
    )
    with contextlib.ExitStack() as stack:
        for _ in range(70):
            stack.enter_context(socket.create_connection(listener.laddr))
        shell.run("RANK=1 python job.py a", env=env)
        root.wait()
    assert len(shell.reports()) == 2


def test_a_lack_of_files_or_threads_at_start_up_names_the_limit(shell):
    shell.write(
        "job.py",
        """
        import os, resource, sys, threading, nodewise as nw
        from probe import report
        barrier, start = nw.barrier, threading.Thread.start

        def rank(index, kind, left):
            os.environ.update(RANK=str(index), WORLD_SIZE="2", NODEWISE_RENDEZVOUS=f"file://{kind}{left}")
            threads = iter(range(left))
            if index == 0 and kind == "files":
                resource.setrlimit(resource.RLIMIT_NOFILE, (3 + left, 1024))
            elif index == 0:  # root has no limit on threads, so give the later ones a stack that cannot be had
                size = lambda: 0 if next(threads, None) is not None else 1 << 47
                threading.Thread.start = lambda self: (threading.stack_size(size()), start(self))
            try:
                said = barrier() or "started"
            except nw.NodewiseError as error:
                said = str(error)
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            index or report(kind=kind, left=left, said=said)
            os._exit(0)

        import ctypes, psutil, tblib.pickling_support
        for kind, left in [("files", left) for left in range(8)] + [("threads", left) for left in range(3)]:
            pids = [os.fork() or rank(index, kind, left) for index in range(2)]
            os.waitpid(pids[0], 0)
            os.kill(pids[1], 9)
        """,
    )
    shell.run("python job.py")
    files, threads = ([row["said"] for row in shell.reports(kind=kind)] for kind in ("files", "threads"))
    assert ["ulimit -u" in said for said in threads] == [True] * 3, threads
    assert all("ulimit -n" in said or said == "started" for said in files), files
    assert "ulimit -n" in files[4] and files[-1] == "started"


FORKING = """
    import os, sys, nodewise as nw
    from nodewise._collective.session import current
    from probe import report
    node, each = int(sys.argv[1]), 20
    for local in range(each):
        if not os.fork():
            os.environ.update(RANK=str(node * each + local), WORLD_SIZE=str(2 * each), MASTER_ADDR="node1")
            report(node=node, count=len(nw.all_gather(0)), address=current().address)
            sys.exit()
    sys.exit(any([os.wait()[1] for _ in range(each)]))
"""


def test_ranks_beside_the_root_are_reached_where_other_nodes_found_it(cluster):
    cluster.write("job.py", FORKING)
    result = cluster.run(
        """
        node run node1 ip addr add 172.17.0.1/16 dev lo  # as a container bridge's
        sed "s/^.* node1$/172.17.0.1 node1/" /etc/hosts > hosts; node run node1 mount --bind hosts /etc/hosts
        export NODEWISE_HOME=$LOCAL_DIR/home NODEWISE_SECRET=ours
        node run node1 python job.py 0 &
        all_in() { test $(node run node1 ss -Ht state established | wc -l) -ge 76; }
        wait_for all_in  # so that the relay is on this node
        node run node2 python job.py 1; wait $!
        """,
        nodes=2,
    )
    assert [len(cluster.reports(node=node, count=40, address=f"10.77.0.{node + 1}")) for node in (0, 1)] == [
        20,
        20,
    ]
    assert not complaints(result.err)


def test_ranks_meet_where_slurms_names_are_no_host_names(cluster):
    cluster.write("job.py", GATHER)
    cluster.run("srun -N2 -n3 python job.py a", nodes=2, aliases=True)
    assert [row["seen"] for row in cluster.reports()] == [["a"] * 3] * 3


def test_the_launchers_own_pmix_is_found_on_no_search_path(cluster):
    cluster.write("job.py", GATHER)
    library = next(Path("/usr/lib").glob("*/libpmix.so.2")).resolve()
    cluster.write("rank.sh", f"mount --bind /dev/null {library}; unset LD_LIBRARY_PATH; exec python job.py a")
    cluster.run(
        f"""
        mkdir own; cp {library} own/libpmix.so.2; export LD_LIBRARY_PATH=$PWD/own
        salloc -N2 --ntasks-per-node=1 mpirun.openmpi --bind-to none -n 2 unshare -m bash -e rank.sh
        """,
        nodes=2,
    )
    assert [row["seen"] for row in cluster.reports()] == [["a", "a"]] * 2
