"""Spares, shrinking and requeues, on pretend nodes and on the real cluster."""

import os
import re
import signal

import pytest
from harness import SHORT_PATIENCE, is_running, wait_for

import nodewise as nw
from nodewise._jobs import record

SITE = {"patience": SHORT_PATIENCE, "quick_requeue": True, "env": {"NODEWISE_LOST_AFTER": "5"}}
# `seen NAME N` waits until the Nth attempt of that job runs.
HELPERS = """
seen() { wait_for test -e $1.$2; }
ended() { wait_for eval "scontrol show job $1 | grep -q JobState=$2"; }
"""
STEPS = """
    import os, socket, sys, time, nodewise as nw
    from probe import report

    name, place = sys.argv[1], nw.detect()
    hosts = nw.all_gather(socket.gethostname())
    if place.rank == 0:
        report(name=name, attempt=place.restart_count, hosts=hosts)
        open(f"{name}.{place.restart_count}", "w").close()
    while not nw.broadcast(os.path.exists(f"{name}.enough")):
        time.sleep(0.1)
"""


def hosts_of(cluster, name):
    return [row["hosts"] for row in cluster.reports(name=name)]


def test_pretend_nodes_are_replaced_then_left_out_down_to_the_least(shell):
    shell.write(
        "job.py",
        """
        import os, time, nodewise as nw
        from probe import report

        place, host = nw.detect(), os.environ["NODEWISE_HOST"]
        everyone = nw.all_gather((host, os.getppid()))
        if place.rank == 0:
            report(hosts=[name for name, _ in everyone], agents=dict(everyone))
        nw.barrier()
        if (host, place.restart_count) in [("sim1", 0), ("sim1", 1)]:
            raise OSError("a bad disk")
        if (host, place.restart_count) in [("sim0", 2), ("sim3", 3), ("sim2", 4)]:
            os.kill(os.getppid(), 9)
            time.sleep(500)
        nw.barrier()
        """,
    )
    err = shell.run(
        "nodewise run --simulate-nodes 5 --spares 2 --min-nodes 2 --restarts 9 job.py", status=1
    ).err
    assert [" ".join(row["hosts"]) for row in shell.reports()] == [
        *["sim0 sim1 sim2"] * 2,
        "sim0 sim3 sim2",
        "sim4 sim3 sim2",
        "sim4 sim2",
    ]
    assert len({row["agents"]["sim2"] for row in shell.reports()}) == 1
    assert "restart 2 of 9, with sim3 in place of sim1" in err and "the least allowed is 2" in err


@pytest.mark.slow
def test_spawn_restarts_after_a_stall_and_uses_a_spare_with_no_restart_left():
    def work():
        import time

        place = nw.detect()
        for step in range(5):
            nw.barrier()
            if (place.rank, step) == (1, 3) and place.restart_count < 2:
                place.restart_count and os.kill(os.getppid(), 9)
                time.sleep(500)
        return os.environ["NODEWISE_HOST"]

    assert nw.spawn(work, simulate_nodes=3, restarts=1, spares=1, stall_after=3) == ["sim0", "sim2"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"spares": 1}, "spares=1 leaves no node"),
        ({"spares": -1}, "spares=-1"),
        ({"simulate_nodes": 3, "spares": 1, "min_nodes": 3}, "min_nodes=3 is more than the 2 nodes"),
        *(
            ({"stall_after": value}, "positive number of seconds")
            for value in (0, -1, float("nan"), "9", True)
        ),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, words):
    with pytest.raises(nw.NodewiseError, match=words):
        nw.spawn(os.abort, **options)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_agent_does_not_keep_its_ranks_alive(shell, name):
    shell.write(
        "job.py", "import os, probe, time\nprobe.report(pids=[os.getpid(), os.getppid()])\ntime.sleep(500)"
    )
    launcher = shell.start("exec nodewise run job.py")
    pids = wait_for(shell.reports)[0]["pids"]
    os.kill(pids[1], signal.SIGSTOP)
    os.kill(launcher.pid, number := getattr(signal, name))
    launcher.wait(-9 if name == "SIGKILL" else 128 + number)
    wait_for(lambda: not any(map(is_running, pids)))


@pytest.mark.timeout(500)
def test_a_node_that_cannot_be_done_without_ends_in_one_requeue(cluster):
    cluster.write("job.py", STEPS)
    cluster.run(
        HELPERS
        + """
        submit() { nodewise submit -N2 $2 -o $1.log -- "${@:3}" job.py $1; seen $1 0; }
        submit other --exclusive nodewise run --restarts 3
        submit srun-first -c4 srun python
        submit srun-other --exclusive srun python
        for node in 2 3 6; do node off node$node; done
        for name in other srun-first srun-other; do touch $name.enough; done
        for job in 1 2 3; do ended $job COMPLETED; scontrol show job $job | grep -q Restarts=1; done
        """,
        limit=450,
        nodes=7,
        **SITE,
    )
    logs = {path.stem: path.read_text() for path in cluster.folder.glob("*.log")}
    assert "has lost node2, so asking Slurm to requeue it" in logs["other"]
    assert "--min-nodes allows it" in logs["other"]
    assert "has lost node3, so asking Slurm to requeue it" in logs["srun-first"]
    for job, host in enumerate(["node2", "node3", "node6"], 1):
        first, second = record.read(cluster.folder / f".state/jobs/{job}")
        assert (first.cause.kind, first.cause.host, second.outcome) == ("lost", host, "finished")


def test_a_job_past_its_limit_of_requeues_is_cancelled_when_its_first_node_is_lost(cluster):
    cluster.write("job.py", STEPS)
    cluster.run(
        HELPERS
        + """
        NODEWISE_MAX_REQUEUES=0 nodewise submit -N2 --exclusive -o log -- nodewise run job.py one
        seen one 0; node off node1
        # It must not wait for Slurm to give the node up, because Slurm 24.11 then requeues the job itself.
        wait_for grep -q Cancelling log
        wait_for eval 'squeue -h -j 1 -t all -o %T | grep -qx "COMPLETING\\|CANCELLED"'
        scontrol update NodeName=node1 State=DOWN Reason=lost
        ended 1 CANCELLED
        """,
        env=SITE["env"],
    )
    log = (cluster.folder / "log").read_text()
    assert re.search("has lost node1, and is not requeued.*the limit is 0.*Cancelling", log, re.S)


@pytest.mark.parametrize("command", ["nodewise run job.py", "python job.py map"])
def test_printing_much_after_the_first_node_is_lost_gets_no_node_drained(cluster, command):
    cluster.write(
        "job.py",
        """
        import os, socket, sys, time, nodewise as nw

        def talk(_):
            open(f"job.{socket.gethostname()}", "w").close()
            while not os.path.exists("talk"):
                time.sleep(0.1)
            open("talked", "w").close()
            print("a long traceback\\n" * 20000, flush=True)
            time.sleep(500)

        if nw.detect().restart_count == 0:
            nw.map(talk, range(8)) if "map" in sys.argv else talk(0)
        """,
    )
    cluster.run(
        HELPERS
        + f"""
        nodewise submit -N2 -- {command}
        seen job node1; seen job node2
        node off node1
        sleep 5; touch talk
        ended 1 COMPLETED
        sinfo -h -n node2 -o %T >state
        """,
        limit=200,
        nodes=3,
        **SITE | {"env": {"NODEWISE_LOST_AFTER": "10"}},
    )
    assert (cluster.folder / "talked").exists()
    assert "drain" not in (cluster.folder / "state").read_text()


def test_a_requeued_job_stays_off_the_node_that_it_has_lost(cluster):
    cluster.write("job.py", STEPS)
    cluster.run(
        HELPERS
        + """
        nodewise submit -N2 -o log -- nodewise run job.py one
        seen one 0; node off node2
        wait_for eval 'scontrol show job 1 | grep -q ExcNodeList=node2'
        """,
        env={"NODEWISE_LOST_AFTER": "5"},
    )
    assert "has lost node2, so asking Slurm" in (cluster.folder / "log").read_text()


def test_a_node_that_was_cut_off_leaves_the_job_alone_and_a_second_run_does_without_it(cluster):
    cluster.write("job.py", STEPS)
    cluster.run(
        HELPERS
        + """
        nodewise submit -N4 -o log -- \
          bash -ec 'nodewise run --spares 2 job.py one; nodewise run --min-nodes 1 job.py two'
        seen one 0; node cut node2
        seen one 1; node join node2; node off node3
        seen one 2; touch one.enough two.enough
        wait_for eval 'scontrol show job 1 | grep -q JobState=COMPLET'
        scontrol show job 1 | grep -q Restarts=0
        """,
        nodes=4,
        **{**SITE, "patience": 300},
    )
    assert hosts_of(cluster, "one") == [["node1", "node2"], ["node1", "node3"], ["node1", "node4"]]
    assert hosts_of(cluster, "two") == [["node1", "node2", "node4"]]


def test_a_launcher_that_is_cut_off_keeps_no_srun_and_starts_anew_if_the_job_is_still_its_own(cluster):
    # Once its node came back, that srun would end the step of the same number in a requeued job.
    cluster.write("job.py", STEPS)
    cluster.run(
        HELPERS
        + """
        nodewise submit -N2 -o log -- nodewise run --restarts 1 --min-nodes 1 job.py one
        seen one 0; node cut node1
        has_no_srun() { ! node run node1 pgrep -x srun; }
        wait_for has_no_srun; touch one.enough; node join node1
        ended 1 COMPLETED
        """,
        nodes=2,
        **{**SITE, "patience": 300},
    )
    assert hosts_of(cluster, "one") == [["node1", "node2"], ["node1"]]


def test_a_first_node_that_is_lost_before_any_agent_has_reached_it_ends_in_a_requeue(cluster):
    cluster.write("job.py", STEPS)
    cluster.write(
        "sitecustomize.py",
        """
        import os, probe
        if "NODEWISE_AGENT" in os.environ:
            open("starting-" + os.environ["SLURMD_NODENAME"], "w").close()
            probe.wait_for(lambda: os.path.exists("one.enough"))
        """,
    )
    cluster.run(
        HELPERS
        + """
        nodewise submit -N2 -o log -- nodewise run job.py one
        wait_for test -e starting-node2; node off node1; touch one.enough
        ended 1 COMPLETED
        """,
        **SITE,
    )
    assert hosts_of(cluster, "one") == [["node2", "node3"]]


def test_a_short_cut_is_no_stall_and_a_killed_agent_gets_a_successor(cluster):
    cluster.write(
        "job.py",
        STEPS.replace("    while not", "    report(agent=os.getppid(), rank=place.rank)\n    while not"),
    )
    result = cluster.run(
        HELPERS
        + """
        salloc -N2 nodewise run --stall-after 3 --restarts 1 job.py one &
        seen one 0; sleep 1; node cut node2; sleep 5; node join node2; sleep 6
        node run node2 kill -KILL $(grep -oP 'agent": \\K\\d+(?=, "rank": 1)' reports.jsonl)
        seen one 1; touch one.enough; wait $!
        """,
        nodes=2,
    )
    assert hosts_of(cluster, "one") == [["node1", "node2"]] * 2
    assert (
        "stalled" not in result.err and "node2: the process that watched its ranks ended early" in result.err
    )


def test_a_node_that_is_lost_while_its_agent_starts_is_left_out(cluster):
    cluster.write("job.py", STEPS)
    cluster.write(
        "slow.py",
        """
        import os, time
        if os.environ["SLURMD_NODENAME"] == "node2":
            open("preloading", "w").close()
            time.sleep(500)
        """,
    )
    cluster.run(
        HELPERS
        + """
        touch one.enough
        salloc -N3 --no-kill nodewise run --restarts 1 --min-nodes 1 --preload slow job.py one &
        # One link is srun's, one the sentinel's, and one the launcher's lifeline.
        linked() { test -e preloading && (($(node run node2 ss -Htn state established | wc -l) >= 3)); }
        wait_for linked; node off node2; wait $!
        """,
        env={"NODEWISE_LOST_AFTER": "5"},
    )
    assert hosts_of(cluster, "one") == [["node1", "node3"]]


@pytest.mark.parametrize(("off", "hosts"), [("node2", ["node1", "node3"]), ("node3", ["node1", "node2"])])
def test_a_node_that_is_off_from_the_start_needs_no_restart_to_be_left_and_costs_no_other_spare(
    cluster, off, hosts
):
    cluster.write("job.py", STEPS)
    result = cluster.run(
        HELPERS
        + f"""
        salloc -N4 --no-kill bash -c 'node off {off}; nodewise run --spares 2 job.py one' &
        seen one 1; node off {hosts[1]}
        seen one 2; touch one.enough; wait $!
        """,
        nodes=4,
        conf=["KillWait=15"],  # for which srun stays, having killed the agents
        env={"NODEWISE_LOST_AFTER": "5"},
    )
    assert hosts_of(cluster, "one")[-2:] == [hosts, ["node1", "node4"]]
    causes = [line for line in result.err.splitlines() if "The first cause" in line]
    assert f"The first cause: {off}" in causes[0]


def test_a_node_that_is_slow_to_start_is_not_lost_with_one_that_is_off(cluster):
    cluster.write("job.py", STEPS)
    cluster.write(
        "sitecustomize.py",
        """
        import os, time
        if (os.environ.get("SLURMD_NODENAME"), os.environ.get("SLURM_STEP_ID")) == ("node2", "0"):
            time.sleep(500)
        """,
    )
    result = cluster.run(
        "touch one.enough; salloc -N3 --no-kill "
        "bash -c 'node off node3; nodewise run --restarts 1 --min-nodes 1 job.py one'"
    )
    assert hosts_of(cluster, "one") == [["node1", "node2"]] and "The first cause: node3" in result.err


def test_a_node_that_is_lost_just_before_the_agents_start_again_is_left_out(cluster):
    # Node 3's rank has finished, so nobody waits for it when node 1's agent is killed.
    cluster.write(
        "job.py",
        """
        import os, socket, time
        from probe import report, wait_for

        host, attempt = socket.gethostname(), os.environ["NODEWISE_RUN_RESTARTS"]
        report(host=host, attempt=attempt)
        if (host, attempt) == ("node1", "0"):
            wait_for(lambda: os.path.exists("off"))
            os.kill(os.getppid(), 9)
            time.sleep(500)
        """,
    )
    cluster.run(
        """
        salloc -N3 --no-kill nodewise run --restarts 3 --min-nodes 1 job.py &
        rests() { grep -q node3 reports.jsonl && ! node run node3 pgrep -f 'agent.[b]ootstrap'; }
        wait_for rests; sleep 1; node off node3; touch off; wait $!
        """,
        env={"NODEWISE_LOST_AFTER": "8"},
    )
    assert sorted(row["host"] for row in cluster.reports() if row["attempt"] != "0") == ["node1", "node2"]


def test_requeues_from_a_container_by_a_number_and_of_a_hung_job(cluster):
    cluster.write(
        "job.py",
        """
        import os, sys, time, nodewise as nw
        from nodewise._stopping.requeue import note_progress
        from probe import report

        name, place = sys.argv[1], nw.detect()
        if name != "hung":
            report(name=name, attempt=place.restart_count, rank=place.rank)
            nw.requeue(progress=min(place.restart_count, 1) + 1)
        for step in range(3):
            nw.should_stop()
        if place.restart_count == 0:
            note_progress()
            nw.barrier()
            open(f"hung.{os.environ['SLURM_JOB_ID']}", "w").close()
            time.sleep(500 * place.rank)
            nw.barrier()
        """,
    )
    cluster.run(
        HELPERS
        + """
        python=$(command -v python)
        nodewise submit -N2 -o contained.log -- srun env PATH=/nowhere $python job.py contained
        nodewise submit -o wrapped.log -- sh -c "PATH=/nowhere $python job.py wrapped || exit 1"
        nodewise submit -N2 -o run.log -- nodewise run job.py hung
        nodewise submit -N2 -o srun.log -- srun python job.py hung
        for job in 3 4; do seen hung $job; scancel --batch --signal=USR1 $job; done
        for job in 3 4; do ended $job COMPLETED; scontrol show job $job | grep -q Restarts=1; done
        ended 1 FAILED; ended 2 FAILED; scontrol show job 1 | grep -q ExitCode=75:0
        """,
        nodes=2,
        quick_requeue=True,
    )
    logs = {path.stem: path.read_text() for path in cluster.folder.glob("*.log")}
    for name in "contained", "wrapped":
        assert [row["attempt"] for row in cluster.reports(name=name, rank=0)] == [0, 1, 2], logs[name]
        assert "no progress" in logs[name]
    for name in "run", "srun":
        assert re.search(
            r"rank 1 on node2 stalled.*where the ranks are.*asking Slurm to requeue", logs[name], re.S
        )


TRAIN = """
    import ctypes, os, signal, sys, time
    import torch
    import nodewise as nw
    from probe import report

    job = nw.init()
    fault = sys.argv[1 + job.restart_count] if sys.argv[1:] and "SLURM_RESTART_COUNT" not in os.environ else None

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            self.loaded = getattr(self, "loaded", 0) + 1
            if (fault, job.rank, self.loaded) == ("loader", 0, 2 * 5):
                time.sleep(500)
            return torch.tensor([index / 200, 1.0])

    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(Data(), 2, shuffle=True, num_workers=1, multiprocessing_context="fork")
    model, loader = nw.prepare(torch.nn.Linear(2, 1), loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    ckpt = nw.Checkpoints(os.environ["OUT"], {"model": model, "optimizer": optimizer, "loader": loader})
    start = ckpt.resume()
    for step, batch in zip(range(start, 30), loader):
        # The hangs take turns between the nodes, or the second would already bring in the spare.
        if step == start + 4 and job.rank != job.restart_count % 2:
            open(f"{fault}.0", "w").close()
            if fault == "sleep":
                time.sleep(500)
            elif fault == "gil":
                while True:  # the signal that asks for its stack ends each sleep
                    ctypes.PyDLL(None).sleep(500)
            elif fault == "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
        while step == start + 4 and fault in ("node", "first"):
            nw.barrier()
            time.sleep(0.1)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if step % 3 == 2:
            ckpt.save(step + 1)
            ckpt.wait()
    report(out=os.environ["OUT"], weights=[part.tolist() for part in model.parameters()])
"""


@pytest.mark.timeout(600)
def test_a_run_that_meets_every_fault_names_each_and_ends_with_the_weights_of_an_unbroken_run(cluster):
    cluster.write("train.py", TRAIN)
    cluster.run(
        HELPERS
        + """
        OUT=broken nodewise submit -N3 -o log -- nodewise run --preload torch --restarts 9 --spares 1 \\
          --stall-after 5 train.py sleep gil stop loader node first
        OUT=unbroken nodewise run -n 2 --preload torch train.py
        seen stop 0; seen node 0; node off node2
        # The first node writes the record, up to a second after the event.
        seen first 0; wait_for grep -qr '"resumed":15' .state/jobs/1; node off node1
        ended 1 COMPLETED
        """,
        limit=550,
        nodes=5,
        **SITE,
    )
    attempts = record.read(cluster.folder / ".state/jobs/1")
    causes = [one.cause and (one.cause.kind, one.cause.rank, one.cause.host) for one in attempts]
    hangs = [("stall", 1, "node2"), ("stall", 0, "node1")] * 2
    log = (cluster.folder / "log").read_text()
    assert causes == [*hangs, ("lost", None, "node2"), ("lost", None, "node1"), None], log
    for attempt, words in zip(attempts, ["own code", "the GIL", "stopped", "waiting for data"], strict=False):
        assert words in attempt.cause.text
    assert [one.resumed for one in attempts[:6]] == [0, 3, 6, 9, 12, 15]
    assert [save.step for save in attempts[-1].saves] == [21, 24, 27, 30]
    assert attempts[5].hosts == ["node1", "node3"]
    weights = [row["weights"] for row in cluster.reports()]
    assert weights == [weights[0]] * 4
