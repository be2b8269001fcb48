"""Stopping and requeueing under `nodewise submit` and `nodewise run`, on the real cluster."""

import re

import pytest

# On a loaded machine, a save can take more than the cluster's usual KillWait.
SITE = {"quick_requeue": True, "conf": ["KillWait=60"]}

TRAIN = """
    import itertools, multiprocessing, os, time
    import torch
    import nodewise as nw
    from probe import report

    job = nw.init()
    data = torch.utils.data.DataLoader(torch.ones(10000, 2), num_workers=1, multiprocessing_context="fork")
    total, loader = torch.zeros(1, 2), nw.prepare(data)
    ckpt = nw.Checkpoints("out", {"total": total, "loader": loader}, keep=100)
    start, me = ckpt.resume(), dict(attempt=job.restart_count, rank=job.rank)
    assert total.tolist() == [[start, start]]
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in itertools.count(start):
        total += next(batches)
        if step == start:
            workers = [worker.pid for worker in multiprocessing.active_children()]
            report(event="running", **me, start=start, host=job.host, pids=[os.getpid(), *workers])
        time.sleep(0.02)
        if nw.should_stop():
            for _ in range(5):  # more than the worker has fetched ahead
                next(batches)
            ckpt.save(step + 1)
            report(event="saved", **me, step=step + 1)
            nw.requeue()
    """

# Each attempt of one job is stopped in another way.
DRIVER = """
    import json, subprocess
    from pathlib import Path
    from probe import wait_for

    def running(attempt):
        lines = Path("reports.jsonl").read_text().split("\\n")[:-1]
        rows = [row for row in map(json.loads, lines) if row["event"] == "running"]
        return sorted((row for row in rows if row["attempt"] == attempt), key=lambda row: row["rank"])

    def kill(name, host, *pids):
        return f"node run {host} kill -{name} {' '.join(map(str, pids))}"

    ways = [
        lambda ranks: "scancel --batch --signal=USR1 1",
        lambda ranks: kill("USR1", "node1", Path("launcher").read_text()),
        lambda ranks: kill("USR1", ranks[1]["host"], ranks[1]["pids"][0]),
        lambda ranks: kill("TERM", ranks[1]["host"], ranks[1]["pids"][0]),
        lambda ranks: " & ".join(kill("TERM", rank["host"], *rank["pids"]) for rank in ranks) + " && wait",
        lambda ranks: "scancel 1",
    ]
    Path("reports.jsonl").touch()
    for attempt, way in enumerate(ways):
        wait_for(lambda: len(running(attempt)) == 2)
        subprocess.run(way(running(attempt)), shell=True, check=True)
    """


def test_each_way_to_stop_gives_one_checkpoint_and_a_requeue_unless_cancelled(cluster):
    cluster.write("train.py", TRAIN)
    cluster.write("driver.py", DRIVER)
    cluster.write(
        "wrapper.sh",
        """
        trap : TERM
        sh -c 'echo -n $$ > launcher; exec nodewise run train.py'
        echo $? >> statuses
        """,
    )
    result = cluster.run(
        "nodewise submit -N2 --wait -- bash wrapper.sh & python driver.py; wait $!", None, nodes=2, **SITE
    )
    said = result.out + result.err
    saves = [[row["step"] for row in cluster.reports(event="saved", attempt=number)] for number in range(6)]
    steps = [steps[0] for steps in saves if steps]
    assert saves == [[step, step] for step in steps], said
    assert [row["start"] for row in cluster.reports(event="running", rank=0)] == [0, *steps[:-1]]
    saved = sorted(int(re.search(r"step-(\d+)", path.name)[1]) for path in cluster.folder.glob("out/*step-*"))
    assert saved == steps
    assert (cluster.folder / "statuses").read_text().split() == ["75"] * 6, said
    assert result.out.count("asking Slurm to requeue job 1") == 5 and "it was cancelled" in result.out
    assert result.status != 0 and "ended: CANCELLED" in result.err
    assert "Traceback" not in said and "the job failed" not in said


# Progress is noted as `Checkpoints` and `map` do it, so that an attempt does not cost an import of torch.
COUNT = """
    import sys, time
    import nodewise as nw
    from nodewise._stopping.requeue import note_progress
    from probe import report

    place, (name, attempts) = nw.detect(), sys.argv[1:]
    nw.should_stop()
    report(name=name, rank=place.rank, attempt=place.restart_count)
    if place.restart_count + 1 == int(attempts):
        sys.exit(print("finished"))
    while name != "eager" and not nw.should_stop():
        time.sleep(0.05)
    if name != "stuck":
        note_progress()
    nw.requeue()
    """


@pytest.mark.timeout(400)
def test_a_real_one_minute_time_limit(cluster):
    cluster.write("count.py", COUNT)
    cluster.run(
        """
        submit() {
          local name=$1 status=0
          shift
          nodewise submit -t1 --wait "$@" &> $name.log || status=$?
          echo $status > $name.status
        }
        submit warned -N2 -- nodewise run count.py warned 2 & jobs=$!
        submit plain -- python count.py plain 2 & jobs+=" $!"
        submit stuck -N2 --signal=B:USR1@120 -- nodewise run count.py stuck 9 & jobs+=" $!"
        submit unwarned -N2 --signal=B:USR1@0 -- nodewise run count.py unwarned 2 & jobs+=" $!"
        wait $jobs
        """,
        limit=350,
        nodes=2,
        **SITE,
    )
    logs = {path.stem: path.read_text() for path in cluster.folder.glob("*.log")}
    statuses = {path.stem: int(path.read_text()) for path in cluster.folder.glob("*.status")}
    assert statuses == {"warned": 0, "plain": 0, "stuck": 75, "unwarned": 0}, logs
    attempts = {name: [row["attempt"] for row in cluster.reports(name=name, rank=0)] for name in logs}
    assert attempts == {"warned": [0, 1], "plain": [0, 1], "stuck": [0], "unwarned": [0, 1]}
    assert all(re.search("asking Slurm.*finished", logs[name], re.S) for name in ("warned", "plain"))
    assert "DUE TO TIME LIMIT" in logs["unwarned"] and "DUE TO TIME LIMIT" not in logs["warned"]
    assert "120 s before the end of a job of 60 s" in logs["stuck"] and "no progress" in logs["stuck"]


def test_requeues_are_bounded(cluster):
    cluster.write("count.py", COUNT)
    script = "NODEWISE_MAX_REQUEUES=2 nodewise submit --wait -- python count.py eager 9"
    result = cluster.run(script, status=75, nodes=1, **SITE)
    assert [row["attempt"] for row in cluster.reports()] == [0, 1, 2]
    assert "the limit is 2" in result.out


def test_an_array_element_requeues_only_itself(cluster):
    cluster.write("count.py", COUNT)
    cluster.run(
        """
        nodewise submit --array=0,1 -- \\
          sh -c 'test $SLURM_ARRAY_TASK_ID = 0 && exec sleep 1000; exec python count.py eager 9'
        wait_for eval 'scontrol show job 1_1 | grep -q Restarts=1'
        scontrol show job 1_0 | grep -q Restarts=0
        """,
        nodes=1,
    )
