"""A job uses every GPU and CPU that it holds, however it asked for them, or says what is idle."""

import os
import re

import pytest

from nodewise._schedulers.slurm import gres

# Reports the GPUs that the job holds by Slurm's own count, and the GPU that each rank or task was given.
JOB = """
    import json, os, re, subprocess, sys, time
    from pathlib import Path
    import nodewise as nw
    from probe import report, wait_for

    request = os.environ["REQUEST"]

    def own_gpu(engine, index):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        node, cpus = os.environ["SLURMD_NODENAME"], int(os.environ["SLURM_CPUS_ON_NODE"])
        report(request=request, engine=engine, node=node, gpu=visible[index], cpus=cpus)

    def rank(engine):
        own_gpu(engine, int(os.environ["LOCAL_RANK"]))

    def task(count):
        own_gpu("map", 0)
        started = Path("started", os.environ["SLURM_JOB_ID"])
        started.mkdir(parents=True, exist_ok=True)
        (started / f"{os.environ['SLURMD_NODENAME']}-{os.getpid()}").touch()
        wait_for(lambda: len(os.listdir(started)) == count)  # so every GPU must have a task at once

    if sys.argv[1:] == ["rank"]:
        rank("run")
    elif __name__ == "__main__":
        record = subprocess.check_output(["scontrol", "-d", "show", "job", os.environ["SLURM_JOB_ID"]], text=True)
        count = sum(map(int, re.findall(r":(\\d+)", re.search(r"JOB_GRES=(\\S+)", record)[1])))
        report(request=request, engine="slurm", gpus=count, cpus=int(re.search(r"NumCPUs=(\\d+)", record)[1]))
        for engine in sys.argv[1:]:
            if engine == "run":
                subprocess.run(["nodewise", "run", __file__, "rank"], check=True)
            elif engine == "spawn":
                nw.spawn(rank, "spawn")
            else:
                nw.map(task, [count] * count, gpus_per_task=1)
"""

# Each request, and the GPUs that it gets of node1's four, node2's four and node3's two.
COMMON = {
    "-N2 -w node[1-2] --ntasks-per-node=4 --gpus-per-task=1": 8,
    "-w node[2-3] --gpus=6 -c4": 6,
    "-w node[2-3] --exclusive": 6,
}
OTHERS = {
    "-w node[1-2] --gpus-per-node=3 -c3": 6,
    "-w node[1-2] --gpus-per-node=fake:2 -c2": 4,
    "-w node[1-2] --gres=gpu:2 -c2": 4,
    "-w node[1-2] --gres=gpu": 2,
    "-w node[1-2] --gres=gpu:fake:4 --gres-flags=enforce-binding -c4": 8,
    "-w node[1-2] -G fake:8 --cpus-per-gpu=1": 8,
    "-w node[1-2] --gpus=8 --ntasks-per-gpu=1": 8,
    "-w node[1-2] --ntasks=8 --ntasks-per-gpu=1": 8,
    "-w node[1-2] --gpus-per-socket=2 --sockets-per-node=1": 4,
    "-w node[1-2] --gpus-per-node=2 --ntasks-per-node=2 --gpu-bind=single:1 --mem-per-gpu=1G": 4,
    "-w node[1-2] --exclusive --gres=gpu:1 --mem-per-gpu=3G": 8,
    "-w node[1-3] --ntasks=5 --gpus-per-task=fake:2 -c2 --mem-per-cpu=1G": 10,
    "-w node[1-2] --ntasks=7 --gpus-per-task=1 --mem=1G": 7,
    "-w node1 --ntasks=4 --gpus-per-task=1": 4,
    "-w node1 --exclusive": 4,
}
NEWER = {
    "-N2 -w node[1-2] --ntasks-per-node=2 --tres-per-task=gres/gpu=2 -c2": 8,
    "-N2 -w node[1-2] --ntasks-per-node=2 --gpus-per-node=2 --tres-bind=gres/gpu:single:1": 4,
}


def check(cluster, requests, engines, submit="sbatch -Q --wait -o log --open-mode=append job.sh"):
    cluster.write("job.py", JOB)
    cluster.write("job.sh", f"#!/bin/sh\nexec python job.py {' '.join(engines)}").chmod(0o755)
    program, rest = submit.split(" ", 1)
    lines = [
        f"REQUEST='{request}' {program} {request} {rest} || echo FAILED {request}" for request in requests
    ]
    script = "\n".join(["set -f; touch log", *lines, "cat log"])
    result = cluster.run(script, limit=1500, gpus=[4, 4, 2], cgroups=True)
    print(result.out, result.err)
    for request, count in requests.items():
        (held,) = cluster.reports(request=request, engine="slurm") or [None]
        assert held and held["gpus"] == count, request
        for engine in engines:
            rows = cluster.reports(request=request, engine=engine)
            used = {(row["node"], row["gpu"]) for row in rows if row["gpu"]}
            assert len(used) == len(rows) == count, (request, engine)
            assert sum({row["node"]: row["cpus"] for row in rows}.values()) == held["cpus"], (request, engine)
    assert "FAILED" not in result.out and "idle" not in result.out + result.err


def test_run_spawn_and_map_get_all_gpus_of_the_common_requests(cluster):
    check(cluster, COMMON, ["run", "spawn", "map"])


@pytest.mark.sites
@pytest.mark.timeout(1600)
def test_every_way_to_ask_gives_all_gpus_to_run_spawn_and_map(cluster):
    check(cluster, all_requests(cluster), ["run", "spawn", "map"])


@pytest.mark.sites
@pytest.mark.timeout(1600)
def test_so_does_salloc_on_the_login_host(cluster):
    check(cluster, all_requests(cluster), ["spawn"], "salloc -Q ./job.sh")


def all_requests(cluster):
    is_newer = "--tres-per-task" in cluster.run("sbatch --help", nodes=1).out
    return COMMON | OTHERS | (NEWER if is_newer else {})


RANK = """
    import os, sys
    from probe import report
    names = "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_PER_NODE", "SLURM_OOM_KILL_STEP"
    report(case=sys.argv[1], rank=int(os.environ["RANK"]), **{name: os.environ.get(name) for name in names})
"""


def nodes_of(cluster, case):
    return "".join(row["SLURMD_NODENAME"][-1] for row in cluster.reports(case=case))


def test_what_cannot_be_used_is_named(cluster):
    cluster.write("rank.py", RANK)
    result = cluster.run(
        """
        salloc -Q -w node1,node3 --exclusive nodewise run rank.py mixed
        salloc -Q -w node1,node2 --exclusive bash -c '
          srun -n1 -N1 --gpus=1 sh -c "touch busy; sleep 200" &
          until [ -e busy ]; do sleep 0.1; done
          nodewise run rank.py busy; kill $!'
        sbatch -Q --wait -o log -w node1 : -w node2,node3 --wrap 'nodewise run rank.py parts'; cat log >&2
        """,
        gpus=[3, 2, 0],
    )
    assert [nodes_of(cluster, case) for case in ("mixed", "busy", "parts")] == ["13", "1122", "1"]
    assert re.findall(r"\d of this job's .*?\)", result.err) == [
        "3 of this job's 3 GPUs will be idle (3 on node1)",
        "1 of this job's 5 GPUs will be idle (1 on node1)",
    ]
    assert result.err.count("node2, node3 will be idle") == 1


def test_variables_meant_for_other_steps_do_not_change_ours(cluster):
    cluster.write("rank.py", RANK)
    cluster.run(
        """
        echo node1 > hosts
        salloc -Q -N2 --gpus-per-node=2 env SLURM_DEBUG=2 SLURM_EXACT=1 SLURM_EXCLUSIVE=1 SLURM_MEM_PER_CPU=10 \\
          SLURM_MEM_PER_NODE=99999 SRUN_OUTPUT=elsewhere SRUN_INPUT=none SLURM_HOSTFILE=hosts SLURM_GRES=gpu:1 \\
          SLURM_OOM_KILL_STEP=1 nodewise run rank.py odd
        """,
        nodes=2,
        gpus=2,
    )
    assert nodes_of(cluster, "odd") == "1122"
    assert {(row["SLURM_GPUS_PER_NODE"], row["SLURM_OOM_KILL_STEP"]) for row in cluster.reports()} == {
        ("2", "0")
    }


def test_the_nodes_that_remain_after_a_loss_keep_all_their_gpus(cluster):
    cluster.write(
        "step.py",
        """
        import subprocess, sys
        from nodewise._schedulers import current
        command = ["sh", "-c", "echo $SLURMD_NODENAME=$CUDA_VISIBLE_DEVICES"]
        argv, env, *_ = current.allocation().step(command, sys.argv[1:])
        subprocess.run(argv, env=env, check=True)
        """,
    )
    result = cluster.run(
        """
        salloc -Q --no-kill -N3 --gpus=6 bash -ec '
          python step.py node2
          scontrol update NodeName=node1 State=DOWN Reason=lost
          python step.py node2 node3 | sort'
        """,
        gpus=[1, 3, 2],
    )
    assert result.out.split() == ["node2=0,1,2", "node2=0,1,2", "node3=0,1"]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("gpu:2(IDX:0-1)", 2),
        ("gpu:a100:2(IDX:0,2),gpu:1g.5gb:3(IDX:4-6),nic:1(IDX:0)", 5),
        ("gpu:2080:4(IDX:0-3)", 4),
        ("gpu(CNT:8),gpumem(CNT:4096)", 8),
        ("shard:4(4/8,0/8),gpu_mem:10", 0),
        ("(null)", 0),
        ("", 0),
    ],
)
def test_gpus_are_counted_in_each_form_that_scontrol_prints(text, count):
    record = f"JobId=7 JobName=x\n     Nodes=a[1-2] CPU_IDs=0-3,8 Mem=0 GRES={text}\n"
    record += "   TresPerNode=gres:gpu:2,gres/nic:1,gres/gpu_mem:10\n"
    other = "JobId=8 JobName=x\n     Nodes=a1 CPU_IDs=4 Mem=0 GRES=gpu:9(IDX:0-8)\n"
    assert gres.parse(f"{record}\n{other}", "7") == gres.Gres(
        {"a1": count, "a2": count}, ["nic:1", "gpu_mem:10"]
    )


def test_ranks_may_run_on_all_the_jobs_cpus_where_slurm_binds_tasks(cluster):
    count = len(os.sched_getaffinity(0))  # to bind tasks, Slurm must be told the true number
    cluster.write("mask.py", "import os, probe; probe.report(cpus=len(os.sched_getaffinity(0)))")
    cluster.run(
        """
        salloc -Q --ntasks=$(nproc) --cpus-per-task=1 sh -ec '
          srun --cpu-bind=threads python mask.py
          nodewise run mask.py'
        """,
        nodes=1,
        cpus=count,
        cgroups=True,
        conf=["TaskPlugin=task/affinity,task/cgroup"],
    )
    assert [row["cpus"] for row in cluster.reports()] == [1] * count + [count]
