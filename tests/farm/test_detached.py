"""Maps whose worker jobs outlive their driver, on a real Slurm cluster."""

import csv
import json
import os
from collections import Counter
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import nodewise as nw
from nodewise._cli import main
from nodewise._schedulers.slurm import sbatch_options
from nodewise._schedulers.slurm.job_size import NodeSize
from nodewise._tasks.detached import driver_job, state
from nodewise._tasks.detached.room import Room, choose
from nodewise._tasks.journal import driver_folder
from nodewise._tasks.messages import Size

WAITS = """
    no_jobs() { [[ -z $(squeue -h) ]]; }
    count() { [[ $(ls | grep -c "^$1") -ge "$2" ]]; }
    stored() { ls r/nodewise-driver | grep -q ^left-; }
    queue() { squeue -hr -o '%i %T %j' | grep nodewise-map- | sort; }
    trap 'tail -n 30 r/nodewise-driver/driver.log slurm-*.out nodewise-logs/*/* >&2 || true' EXIT
"""

# Task N waits for the file go-N, or for `go`.
TASK = """
    import dataclasses, os, sys
    from pathlib import Path
    import nodewise as nw
    from probe import report, wait_for

    @dataclasses.dataclass(frozen=True)
    class Number:
        value: int

    def task(item):
        report(ran=item.value)
        Path(f"in-{item.value}").touch()
        wait_for(lambda: os.path.exists("go") or os.path.exists(f"go-{item.value}"), 230)
        return Number(-item.value)

    items = [Number(n) for n in range(8)]
    wanted = [Number(-n) for n in range(8)]
"""

# It ends the process that writes this journal, which is one that the test has started.
KILL = """
    import subprocess, sys
    from pathlib import Path
    from nodewise._tasks.journal import records

    owner = records.glance(Path(sys.argv[1]))[0]["owner"]
    subprocess.run(["node", "run", owner["node"], "bash", "-c", f"kill -KILL {owner['pid']}"], check=True)
"""


def tries(cluster):
    return Counter(row["ran"] for row in cluster.reports() if "ran" in row)


def test_a_driver_is_killed_and_requeued_and_no_task_runs_twice(cluster):
    program = """
    jobs = nw.Slurm(time=30, cpus_per_task=2, jobs=2)
    if sys.argv[1:] == ["collect"]:
        run = nw.Run("r")
        rows = run.result(200) == wanted and list(run.records())
        report(state=run.state(), joined=[(row["item"], row["result"]) for row in rows] == list(zip(items, wanted)))
        report(reused=nw.map(task, items, resume="r", ignore="go") == wanted)
    else:
        nw.start(task, items, resume="r", engine=jobs)
        report(attached=nw.start(task, items, resume="r", engine=jobs).state())
        try:
            nw.start(task, items[1:], resume="r", engine=jobs)
        except nw.NodewiseError as error:
            report(refused=str(error))
    """
    cluster.write("job.py", TASK + program)
    cluster.write("kill.py", KILL)
    # The one node has room for the driver and one worker job, so the other stays queued.
    script = """
        python job.py
        wait_for count in- 2
        queue > before
        stat -c '%a' r/nodewise-driver r/nodewise-driver/{address.json,request-*} > modes
        python kill.py r/run-0001.journal
        wait_for test -e r/run-0002.journal
        touch go-0
        wait_for count in- 3
        scontrol requeuehold 1
        touch go-1 go-2
        wait_for stored
        wait_for sh -c 'squeue -h -j 1 -o %T | grep -q PENDING'
        nodewise status r --json > waiting
        nodewise jobs > listed
        queue > after
        scontrol release 1
        scontrol update JobId=1 StartTime=now+2 Priority=4294967000 || true  # It may have started already.
        touch go
        python job.py collect
        nodewise status r --csv > table
        wait_for no_jobs
    """
    cluster.run(WAITS + script, nodes=1, cpus=3, quick_requeue=True)

    def read(name):
        return (cluster.folder / name).read_text()

    assert tries(cluster) == Counter(range(8))
    assert cluster.reports(state="finished", joined=True) and cluster.reports(reused=True)
    assert read("before") == read("after")
    assert sorted(line.split()[1] for line in read("after").splitlines()) == ["PENDING", "RUNNING"]
    assert read("modes").split() == ["700", "600", "600"]
    assert json.loads(read("waiting"))["state"] == "queued"
    assert read("listed").count(str(cluster.folder / "r")) == 3
    (refusal,) = [row["refused"] for row in cluster.reports() if "refused" in row]
    assert "other items" in refusal and "nodewise cancel" in refusal
    rows = list(csv.DictReader(read("table").splitlines()))
    assert [row["item"] for row in rows] == [f"Number(value={n})" for n in range(8)]
    assert rows[3]["result"] == "Number(value=-3)"
    assert {row["host"] for row in rows} == {"node1"}
    assert {path.name for path in (cluster.folder / "r/nodewise-driver").iterdir()} == {
        "driver.json",
        "driver.log",
        "outcome",
    }


@pytest.fixture
def stays_queued(tmp_path, monkeypatch):
    """A start notes its driver and submits nothing."""

    def submit(resume, engine, note, data, room):
        driver_folder.write_note(driver_folder.make(resume) / driver_folder.DRIVER, note)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(driver_job, "submit", submit)
    monkeypatch.setattr("nodewise._tasks.detached.room.for_driver", lambda *_: Room())
    monkeypatch.setattr("nodewise._tasks.detached.starting.choose_engine", lambda _: None)
    monkeypatch.setattr(state, "job_of", lambda *_: SimpleNamespace(is_queued=True, reason=""))


def test_a_start_with_other_options_is_refused_and_one_with_the_same_attaches(stays_queued, monkeypatch):
    def start(slurm=None, memory=1, **options):
        engine = nw.Slurm(**(slurm or {"time": 5, "cpus_per_task": 2}))
        options |= {"resume": "r", "engine": engine, "mem_per_task": lambda n: (n * memory) << 30}
        return nw.start(lambda n: os.getenv("SCALE"), [1, 2], **options).state()

    start(on_change="rerun")
    monkeypatch.setenv("UNREAD", "1")
    assert start({"cpus_per_task": 2, "time": 5, "job_name": "later"}, progress=False) == "queued"
    changes = {
        "mem_per_task": {"memory": 2},
        "retries": {"retries": 1},
        "on_change": {"on_change": "keep"},
        "redo": {"redo": bool},
        "option time": {"slurm": {"time": 6, "cpus_per_task": 2}},
        "option cpus-per-task": {"slurm": {"time": 5}},
        "number of jobs": {"slurm": {"time": 5, "cpus_per_task": 2, "jobs": 2}},
    }
    for name, options in changes.items():
        with pytest.raises(nw.NodewiseError, match=f"{name} has changed. .*nodewise cancel"):
            start(**options)
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(nw.NodewiseError, match="variable SCALE has changed"):
        start()


def test_a_detached_command_is_refused_after_an_edit_to_its_sheets_sizes(stays_queued, tmp_path):
    def start(memory):
        (tmp_path / "sheet").write_text(f"name,memory\na,{memory}\n")
        words = "map --detach --resume r --slurm -t5 --csv sheet --mem-per-task {memory} --redo a"
        return CliRunner().invoke(main, [*words.split(), "echo {name}"])

    assert start("1G").exit_code == start("1G").exit_code == 0
    assert "mem_per_task has changed" in start("2G").output


def test_a_submitted_script_is_requeued_while_its_workers_wait_and_cancel_ends_all(cluster):
    cluster.write(
        "job.py", TASK + '    nw.map(task, items, resume="r", engine=nw.Slurm(time=30, hold=True, jobs=2))'
    )
    script = """
        two_wait() { [[ $(queue | wc -l) == 2 ]]; }
        nodewise submit -t 30 -- python job.py
        wait_for two_wait
        queue > before
        scancel --batch --signal=USR1 1
        wait_for test -e r/run-0002.journal
        scontrol release 2_0
        wait_for count in- 1
        squeue -hr -o %i | sort | xargs > after
        nodewise cancel 1
        wait_for no_jobs
        nodewise status r --json > status
    """
    cluster.run(WAITS + script, nodes=1, quick_requeue=True)
    assert (cluster.folder / "after").read_text().split() == ["1", "2_0", "2_1"]
    assert json.loads((cluster.folder / "status").read_text())["state"] == "cancelled"


def test_workers_leave_without_a_driver_and_what_they_finished_is_kept(cluster):
    command = "touch in-{}; echo {} >> ran; until [ -e /dev/shm/go-{} ]; do sleep 0.1; done; echo done {}"
    script = f"""
        export NODEWISE_LOST_AFTER=4
        start() {{ nodewise map "$@" --resume r --slurm '-t 30 -c 2' --ignore ran --ignore 'in-*' '{command}' a b; }}
        start --detach
        wait_for count in- 2
        scancel 1
        wait_for sh -c '! squeue -h -j 1 | grep -q .'
        node run node1 touch /dev/shm/go-a
        wait_for no_jobs
        nodewise status r --json > status
        nodewise cancel r
        node run node1 touch /dev/shm/go-b
        UNREAD=1 start --detach --task-timeout 200
        python -c 'import nodewise as nw; print(nw.Run("r").result(200))' > results
    """
    cluster.run(WAITS + script, nodes=1)
    assert json.loads((cluster.folder / "status").read_text())["state"] == "stopped"
    assert (cluster.folder / "results").read_text() == "[b'done a\\n', b'done b\\n']\n"
    assert sorted((cluster.folder / "ran").read_text().split()) == ["a", "b", "b"]


def test_a_worker_job_that_loses_one_of_its_nodes_is_replaced(cluster):
    cluster.write(
        "job.py", TASK + "    assert nw.map(task, items, engine=nw.Slurm(nodes=2), grace=0) == wanted"
    )
    script = """
        NODEWISE_LOST_AFTER=4 python job.py & caller=$!
        wait_for count in- 2
        lost=$(scontrol show hostnames $(squeue -h -o %N) | tail -1)
        node off $lost
        scontrol update NodeName=$lost State=DOWN Reason=off
        wait_for sh -c 'squeue -h -o %i,%T,%D | grep -q 2,RUNNING,2'
        touch go
        wait $caller
    """
    assert "worker job 1 on node" in cluster.run(WAITS + script, nodes=3, cpus=1).err


def test_a_map_whose_workers_need_the_only_node_whole_runs_in_one_job(cluster):
    script = """
        nodewise map --detach --resume r --slurm '-t 30' --cpus-per-task '{1}' 'echo {1} {cpus} $SLURM_JOB_ID' ::: 4 1
        python -c 'import nodewise as nw; print(nw.Run("r").result(200))' > results
        wait_for no_jobs
    """
    cluster.run(WAITS + script, nodes=1)
    assert (cluster.folder / "results").read_text() == "[b'4 4 1\\n', b'1 1 1\\n']\n"


@pytest.mark.parametrize(
    ("words", "cpus", "task", "expected"),
    [
        ("-c 3", [4], Size(), Room([])),
        ("-c 4", [4, 4], Size(), Room([])),
        ("-c 2", [4], Size(cpus=5), Room()),
        ("-c 8", [4, 8], Size(), Room(["n1"])),
        ("--exclusive -w n0", [4, 4], Size(), Room(["n0"])),
        ("--exclusive", [4], Size(), Room(one_job=["--exclusive"])),
        ("--nodes=2 --cpus-per-task=4", [4, 4], Size(), Room(one_job=["--nodes=2", "--cpus-per-task=4"])),
        ("", [4], Size(memory=15 << 30), Room(one_job=["--mem=16384M"])),
    ],
)
def test_a_driver_leaves_the_nodes_that_its_workers_need_whole(words, cpus, task, expected):
    nodes = {f"n{number}": NodeSize(0, count, 16 << 30) for number, count in enumerate(cpus)}
    assert choose(sbatch_options.parse(words.split()), nodes, [task], 2 << 30) == expected


def test_tries_and_outlasted_jobs_are_counted_across_drivers(cluster):
    program = """
    import os, time
    from pathlib import Path
    import nodewise as nw
    from probe import report, wait_for

    def task(item):
        report(ran=item)
        if item == "bad":
            raise ValueError("never")
        if item == "slow to fail" and not os.path.exists("tried"):
            Path("tried").touch()
            raise ValueError("first")
        Path(f"in-{item[0]}-{os.environ['SLURM_JOB_ID']}").touch()
        wait_for(lambda: item != "endless" and os.path.exists("go"), 230)
        raise ValueError("late")

    jobs = nw.Slurm(time=5, signal="B:USR1@10", cpus_per_task=3, snapshot=False)
    nw.start(task, ["endless", "bad", "slow to fail"], resume="r", engine=jobs, retries=1)
    """
    cluster.write("job.py", program)
    # Each worker job gets its time limit's warning while the driver is in the queue.
    script = """
        scontrol update PartitionName=$(sinfo -h -o %R) MaxTime=5
        failed() { [[ $(nodewise status r --csv | grep -c ValueError) == $1 ]]; }
        expire() {
          scontrol requeuehold 1
          wait_for sh -c 'squeue -h -j 1 -o %T | grep -q PENDING'
          scancel -b -s USR1 $1
          wait_for sh -c "ls r/nodewise-driver | grep -q '^outlasted-.*-$1$'"
          scancel $1
          wait_for sh -c "! squeue -h -j $1 | grep -q ."
          scontrol update JobId=1 TimeLimit=5 TimeMin=5
          scontrol release 1
          scontrol update JobId=1 StartTime=now+2 || true  # It may have started already.
        }
        python job.py
        wait_for count in- 2
        wait_for failed 1
        expire 2
        wait_for count in- 4
        touch go
        wait_for failed 2
        expire 3
        wait_for no_jobs
        nodewise status r --csv > table
    """
    cluster.run(WAITS + script, nodes=1, quick_requeue=True)
    endless, bad, slow = csv.DictReader((cluster.folder / "table").read_text().splitlines())
    assert "outlasted two whole jobs" in endless["error"]
    assert (bad["error"], bad["host"], slow["error"]) == ("ValueError: never", "node1", "ValueError: late")
    # The end of its first job has cut one try of the third, which does not count.
    assert tries(cluster) == {"endless": 2, "bad": 2, "slow to fail": 3}
