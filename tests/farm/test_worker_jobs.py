"""`engine=nw.Slurm(...)` from the login host of a real Slurm cluster."""

import json
import re
from collections import Counter

import pytest

WAITS = """
    no_jobs() { [[ -z $(squeue -h) ]]; }
    count() { [[ $(ls | grep -c "^$1") -ge "$2" ]]; }
    no_python() { ! node run $1 pgrep python > /dev/null; }
"""

# Each call of Slurm's commands is noted. A file `refuse` makes sbatch refuse as a limit on the queue does.
WRAPPER = """
    #!/bin/bash
    echo "$(basename $0) $*" >> {folder}/calls
    if [[ $0 == *sbatch && -e {folder}/refuse ]]; then
      last=$(grep -oP -- '--array=0-\\K\\d+' <<< "$*" || echo 0)
      if (($(/usr/bin/squeue -hr | wc -l) + last >= $(cat {folder}/refuse))); then
        echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1
      fi
    fi
    exec $(PATH=${{PATH#*:}} command -v $(basename $0)) "$@"
"""

# A task waits for the file `go`.
HELD = """
    import os, socket, sys, time
    from pathlib import Path
    import nodewise as nw
    from probe import report, wait_for

    def job():
        name = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}" if "SLURM_ARRAY_JOB_ID" in os.environ else "{SLURM_JOB_ID}"
        return name.format(**os.environ)

    def task(x):
        report(ran=x, job=job(), host=socket.gethostname())
        Path(f"in-{job()}-{x}").touch()
        wait_for(lambda: os.path.exists("go"), 230)
        return -x
"""


@pytest.fixture
def login(cluster):
    """Runs a script with the Python program `job.py`, and returns what that wrote on standard error."""

    def run(program, script, status=0, **options):
        cluster.write("job.py", HELD + program)
        for name in "sbatch", "squeue", "scancel":
            cluster.write(f"bin/{name}", WRAPPER.format(folder=cluster.folder)).chmod(0o755)
        start = "start() { PATH=$PWD/bin:$PATH python job.py \"$@\" 2>err & caller=$!; }; trap 'cat err >&2' EXIT\n"
        return cluster.run(WAITS + start + script, status, **options).err

    return run


def calls(cluster, name):
    return [line for line in (cluster.folder / "calls").read_text().splitlines() if line.startswith(name)]


def tries(cluster):
    return Counter(row["ran"] for row in cluster.reports() if "ran" in row)


def test_a_notebook_maps_over_three_jobs_of_which_one_expires(cluster, no_outside):
    cells = [
        HELD.replace("\n    ", "\n"),
        "jobs = nw.Slurm(time=60, cpus_per_task=2, jobs=3, comment='$(touch hacked) \"; #x')",
        "report(right=nw.map(task, range(30), engine=jobs, grace=1) == [-x for x in range(30)])",
    ]
    cluster.write(
        "notebook.py",
        f"""
        import json, nbclient, nbformat
        book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in {cells!r}])
        nbclient.NotebookClient(book, timeout=200, startup_timeout=200).execute()
        print(json.dumps(book.cells[-1].outputs))
        """,
    )
    # Slurm warns when it next looks at the limits, and the caller sees the new limit when it next asks.
    script = """
        python notebook.py & notebook=$!
        wait_for count in- 6
        squeue -hr -o '%i %k' > queue
        scontrol update JobId=1_0 TimeLimit=2
        wait_for count in- 8
        touch go
        wait $notebook
        wait_for no_jobs
    """
    shown = json.dumps(json.loads(cluster.run(WAITS + script, nodes=2).out))
    assert (
        cluster.reports(right=True)
        and "worker job 1_0 on node" in shown
        and "reached its time limit" in shown
    )
    assert sorted((cluster.folder / "queue").read_text().splitlines()) == [
        f'1_{index} $(touch hacked) "; #x' for index in range(3)
    ]
    cut = [row["ran"] for row in cluster.reports(job="1_0")]
    assert len(cut) == 2 and tries(cluster) == Counter([*range(30), *cut])
    assert len({row["job"] for row in cluster.reports() if "ran" in row}) == 4
    assert not (cluster.folder / "hacked").exists() and not (cluster.folder / "nodewise-logs").exists()


def test_jobs_that_are_cancelled_or_killed_cost_no_try(cluster, login):
    program = """
    report(right=nw.map(task, [1], engine=nw.Slurm(jobs=3, job_name="mine")) == [-1])
    """
    # Three killed workers, or five lost nodes, would fail a task that was charged for them.
    script = """
        start
        for how in "" "" "" "-f -s KILL" "-f -s KILL" "-f -s KILL" "-f -s KILL" "-f -s KILL"; do
          wait_for count in- $((++round))
          scancel $how --name=mine
        done
        wait_for count in- $((++round))
        touch go
        wait $caller
        wait_for no_jobs
    """
    err = login(program, script, nodes=1)
    assert cluster.reports(right=True) and tries(cluster) == {1: 9}, err
    assert len(calls(cluster, "sbatch")) == 9  # one task needs one job at a time


def test_a_limit_on_the_queue_and_a_silent_controller_only_delay_the_run(cluster, login):
    program = """
    report(right=nw.map(task, range(20), engine=nw.Slurm(jobs=5)) == [-x for x in range(20)])
    """
    script = """
        echo 2 > refuse
        start
        wait_for count in- 2
        wait_for grep -q QOSMaxSubmitJobPerUserLimit err
        controller=$(cat $CLUSTER_DIR/pids/slurmctld)
        kill -STOP $controller
        echo 3 > refuse
        wait_for grep -q 'Slurm does not answer' err
        kill -CONT $controller
        wait_for count in- 3
        touch go
        wait $caller
        wait_for no_jobs
    """
    err = login(program, script, nodes=1)
    assert cluster.reports(right=True) and tries(cluster) == Counter(range(20)), err
    assert "--array=0-4" in calls(cluster, "sbatch")[0]
    assert not any(re.search(r"--jobs|-j\b", call) for call in calls(cluster, "squeue"))


def test_no_job_outlives_a_caller_that_is_interrupted_or_killed(cluster, login):
    program = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    nw.map(task, range(20), engine=nw.Slurm(jobs=4, exclusive=True))
    """
    # The last time, all that the caller has started is killed too, so nothing is left to cancel the queued jobs.
    script = """
        for how in INT KILL all; do
          rm -f in-*
          start
          wait_for count in- 1
          [[ $(squeue -hr -t PENDING | wc -l) == 3 ]]
          [[ $how != all ]] || { kill -STOP $caller; kill -KILL $(pgrep -P $caller); }
          kill -${how/all/KILL} $caller
          wait $caller || true
          wait_for no_jobs
          wait_for no_python node1
        done
        cat nodewise-logs/*/*.log >&2
    """
    assert login(program, script, nodes=1, cpus=1).count("The run may have ended") >= 3
    assert len([call for call in calls(cluster, "scancel") if re.search(r"\d_3\b", call)]) == 2


def test_a_run_that_no_worker_can_join_ends_with_the_reason(cluster, login):
    program = """
    import sys; sys.path.append("site-packages")  # Workers are sent no code of an installed package.
    import gone
    os.unlink("site-packages/gone.py")
    os.environ["NODEWISE_LOST_AFTER"] = "1"

    def fails(case, fn=abs, options={}, **keywords):
        try:
            nw.map(fn, range(10), engine=nw.Slurm(jobs=2, **keywords), **options)
        except nw.NodewiseError as error:
            report(case=case, said=str(error))

    fails("option", no_such_option=1)
    fails("partition", partition="nowhere")
    fails("import", gone.task)
    fails("size", options={"cpus_per_task": 5})
    Path("hide").touch()
    fails("reach", output="own-%A-%a.txt")
    """
    cluster.write("site-packages/gone.py", "def task(x): return x")
    # This stands in for a firewall that lets only Slurm's own ports through.
    cluster.write(
        "sitecustomize.py",
        """
        import os, sys

        def firewall(event, args):
            if event == "socket.connect" and "SLURM_JOB_ID" in os.environ and os.path.exists("hide"):
                raise TimeoutError("timed out")

        sys.dont_write_bytecode |= "SLURM_JOB_ID" not in os.environ and sys.argv == ["job.py"]
        sys.addaudithook(firewall)
        """,
    )
    login(program, "start; wait $caller; wait_for no_jobs", nodes=1)
    said = {row["case"]: row["said"] for row in cluster.reports()}
    assert "unrecognized option '--no-such-option=1'" in said["option"]
    assert "nvalid partition" in said["partition"]
    assert "On node1, a worker cannot load the function" in said["import"] and "'gone'" in said["import"]
    assert "5 CPUs, and the most that a job can have is 4 CPUs" in said["size"]
    assert "node1 cannot join the run: it cannot reach the caller on login at 10.77.0.254" in said["reach"]
    assert "/own-" in said["reach"]


def test_a_task_that_outlasts_two_of_the_longest_jobs_fails_and_a_long_wait_is_explained(cluster, login):
    program = """
    try:
        nw.map(task, [7], engine=nw.Slurm(time=2, hold=True, signal="B:USR1@60"), grace=5)
    except nw.TasksFailed as failed:
        report(said=str(failed))
    """
    # Slurm's own warning would come after half a minute or more. An earlier one could meet a job as it starts.
    script = """
        scontrol update PartitionName=$(sinfo -h -o %R) MaxTime=2
        start
        wait_for grep -q 'still waiting' err
        for job in 1 2; do
          wait_for scontrol release $job 2>/dev/null
          wait_for count in- $job
          scancel -b -s USR1 $job
        done
        wait $caller
        wait_for no_jobs
    """
    err = login(program, script, nodes=1)
    assert re.search(r"still waiting for a worker job \(1\): 1 PENDING \(JobHeld", err)
    (row,) = [row for row in cluster.reports() if "said" in row]
    assert "outlasted two whole jobs" in row["said"] and tries(cluster) == {7: 2}


def test_jobs_of_several_nodes_get_their_gpus_run_a_snapshot_and_leave_when_idle(cluster, login):
    program = """
    import glob, helper

    def share(x):
        report(share=[job(), socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"]], value=helper.value())
        Path(f"in-{x}").touch()
        wait_for(lambda: len(glob.glob("in-*")) >= 4)
        return task(x) if x == 0 else -x

    jobs = nw.Slurm(jobs=2, nodes=2, gpus_per_node=1, snapshot=True, hold=True)
    report(right=nw.map(share, range(4), engine=jobs, gpus_per_task=1) == [0, -1, -2, -3])
    """
    cluster.write("helper.py", "def value(): return 'as submitted'")
    script = """
        start
        wait_for scontrol show job 1_1 &> /dev/null
        echo "def value(): return 'edited meanwhile'" > helper.py
        scontrol release 1
        wait_for count in- 4
        one_left() { [[ $(squeue -hr | wc -l) == 1 && $(squeue -hr -t COMPLETED | wc -l) == 1 ]]; }
        wait_for one_left
        touch go
        wait $caller
        wait_for no_jobs
    """
    login(program, script, nodes=2, gpus=2)
    shares = [row["share"] for row in cluster.reports(value="as submitted")]
    assert sorted(share[1:] for share in shares) == [[f"node{n}", str(gpu)] for n in (1, 2) for gpu in (0, 1)]
    assert Counter(share[0] for share in shares) == {"1_0": 2, "1_1": 2} and cluster.reports(right=True)
    assert len(calls(cluster, "sbatch")) == 1


def test_work_that_is_submitted_at_the_end_of_a_script_still_runs(cluster, login):
    program = """
    Path("go").touch()
    nw.Executor(nw.Slurm(jobs=1)).submit(task, 7)
    """
    err = login(program, "start; wait $caller; wait_for no_jobs", nodes=1)
    assert tries(cluster) == {7: 1}, err
