"""Jobs that are sized to fit their tasks, on a real Slurm cluster with real limits."""

import json
import re

import pytest

PROGRAM = """
    import os, signal, subprocess, time
    from pathlib import Path
    import nodewise as nw
    from probe import report, wait_for

    def outcome(*args, **options):
        try:
            return nw.map(*args, **options)
        except nw.TasksFailed as failed:
            return [str(each) if isinstance(each, Exception) else each for each in failed.results]
"""


def rows(cluster, name):
    return [row[name] for row in cluster.reports() if name in row]


def test_a_task_gets_twice_the_memory_within_the_limit_and_the_journal_remembers(cluster):
    program = """
    def task(mebibytes):
        report(ran=[mebibytes, int(os.environ["SLURM_MEM_PER_NODE"])])
        if mebibytes < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return len(b"x" * (mebibytes << 20)) >> 20

    jobs = nw.Slurm(time=10, mem="300M", jobs=2, snapshot=False)
    report(results=outcome(task, [1, 350, 800, -1, 2], engine=jobs, resume="run"))
    report(results=outcome(task, [1, 350], engine=jobs, resume="run", redo=lambda item: item == 350))
    """
    cluster.write("job.py", PROGRAM + program)
    script = """
        scontrol update PartitionName=$(sinfo -h -o %R) MaxMemPerNode=700
        python job.py
        nodewise status run --json > status.json
        nodewise status run
    """
    result = cluster.run(script, nodes=1, cgroups=True)
    (first, second), ran = rows(cluster, "results"), rows(cluster, "ran")
    assert [first[0], first[1], first[4]] == [1, 350, 2] and second == [1, 350]
    assert (
        "for lack of memory at the limit of 700 MiB" in first[2] and "perhaps for lack of memory" in first[3]
    )
    jobs = {item: [memory for other, memory in ran if other == item] for item, _ in ran}
    assert jobs[1] == jobs[2] == [300] and jobs[-1] == [300] * 3
    assert jobs[350][0] == 300 and len(jobs[350]) == 3 and min(jobs[350][1:]) >= 600
    assert jobs[800][0] == 300 and jobs[800][-1] == 700

    status = json.loads((cluster.folder / "status.json").read_text())
    assert status["largest"][0]["peak_memory"] >= 700 << 20
    shares = [f"{run['busy']:.0%}" for run in status["runs"]]
    assert re.findall(r"(\d+%) busy", result.err) == re.findall(r"(\d+%) busy", result.out) == shares
    assert "Core-hours: " in result.out and "Next time, ask for mem_per_task=" in result.out


def test_jobs_are_sized_to_fit_and_a_task_that_outlasts_one_gets_twice_the_time(cluster):
    program = """
    def task(item):
        if item == "long":
            limit = subprocess.check_output(["squeue", "-ho%l", "-j", os.environ["SLURM_JOB_ID"]], text=True).strip()
            report(limit=limit)
            if limit == "2:00":
                subprocess.run(["scancel", "-b", "-s", "USR1", os.environ["SLURM_JOB_ID"]])
                time.sleep(200)
        gpus = set(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) - {""}
        return int(os.environ["SLURM_CPUS_ON_NODE"]), int(os.environ["OMP_NUM_THREADS"]), len(gpus)

    report(results=outcome(
        task,
        ["wide", "gpus", "huge", "small"],
        engine=nw.Slurm(time=5, jobs=3, snapshot=False),
        cpus_per_task={"wide": 3, "huge": 5}.get,
        gpus_per_task={"gpus": 2}.get,
    ))
    jobs = nw.Slurm(time=2, signal="B:USR1@60", snapshot=False)
    report(results=outcome(task, ["long"], engine=jobs, cpus_per_task=2, grace=5))
    """
    cluster.write("job.py", PROGRAM + program)
    cluster.run("python job.py", nodes=2, gpus=2)
    (wide, gpus, huge, small), (long,) = rows(cluster, "results")
    assert [wide, gpus, small, long] == [[3, 3, 0], [1, 1, 2], [1, 1, 0], [2, 2, 0]]
    assert "5 CPUs, and the most that a job can have is 4 CPUs" in huge
    assert rows(cluster, "limit") == ["2:00", "4:00"]


@pytest.mark.slow
def test_the_ranks_of_a_task_divide_its_share_and_stop_and_resume_as_that_task(shell):
    program = """
    def rank(worker):
        ckpt = nw.Checkpoints("ckpt", {})
        start = ckpt.resume()
        if not start:
            nw.barrier()
            if nw.is_main():
                os.kill(worker, signal.SIGUSR1)
            while not nw.should_stop():
                time.sleep(0.01)
            ckpt.save(7)
        return start, os.environ["OMP_NUM_THREADS"], os.environ["MKL_NUM_THREADS"]

    report(results=nw.map(lambda _: nw.spawn(rank, os.getpid(), per_node=2), [0], cpus_per_task=2))
    """
    shell.write("job.py", PROGRAM + program)
    shell.run("python job.py")
    assert rows(shell, "results") == [[[[7, "1", "1"]] * 2]]
