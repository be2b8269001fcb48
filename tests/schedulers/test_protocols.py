"""Slurm and the fake keep the same promises, and Slurm's commands reach the debug log without any secret."""

import inspect
import re
import subprocess

import pytest
from fake_scheduler import FakeAllocation, FakeQueue, FakeScheduler
from harness import HOME

from nodewise._schedulers import current, protocols
from nodewise._schedulers.errors import SchedulerError, SchedulerMissing, SchedulerSilent
from nodewise._schedulers.jobs import JobPhase
from nodewise._schedulers.slurm.allocation import SlurmAllocation
from nodewise._schedulers.slurm.queue import SlurmQueue
from nodewise._schedulers.slurm.scheduler import SlurmScheduler

# Each of these runs once on the cluster, and once on the fake.
A_QUEUED_JOB = """
import os
from nodewise._schedulers import current
from nodewise._schedulers.jobs import JobPhase

queue = current.queue()
script = "#!/bin/sh\\ntrue\\n"
job, other = (queue.submit(script, ["--hold", f"--job-name={name}"], os.environ).id for name in "ab")
assert queue.jobs()[job].name == "a" and queue.describe(job)[0].is_queued and queue.describe("999") == []
assert queue.hosts(job) == [] and queue.time_left(job) is None and queue.script(job) == script
assert queue.set_comment(job, "mine, hunter2") and queue.comment(job) == "mine, hunter2"
queue.cancel_waiting("a")
assert queue.jobs()[job].state == "CANCELLED" and queue.jobs()[other].phase is JobPhase.WAITING
assert not queue.set_comment(job, "late, hunter2")
queue.cancel(job, other)
assert queue.describe(other)[0].has_ended
"""
INSIDE_A_JOB = """
import subprocess, sys
from nodewise._schedulers import current

job, allocation, queue = current.own_job(), current.allocation(), current.queue()
hosts = ["node1", "node2", "node3"]
assert (job.is_batch, job.restarts, job.node_count, job.step, current.node_name()) == (True, 0, 3, None, "node1")
assert allocation.hosts == allocation.living_hosts() == queue.hosts(job.id) == current.given_hosts() == hosts
assert 0 < queue.time_left(job.id) <= 600 and queue.describe(job.id)[0].host == "node1"
assert not (allocation.is_paused() or queue.has_lost(job.id, "node2") or queue.requeue_must_wait(job.id))
copy = "from nodewise._schedulers import current as c; print(f'{c.node_number()} {c.node_name()} {input()}')"
argv, env, *_ = allocation.step([sys.executable, "-c", copy, "hunter2"], ["node3", "node2"])
said = subprocess.check_output(argv, env=env, input="hello\\n", text=True)
assert sorted(said.splitlines()) == ["0 node2 hello", "1 node3 hello"], said
"""


@pytest.mark.parametrize(
    ("protocol", "kinds"),
    [
        (protocols.Queue, [SlurmQueue, FakeQueue]),
        (protocols.Allocation, [SlurmAllocation, FakeAllocation]),
        (protocols.ClusterScheduler, [SlurmScheduler, FakeScheduler]),
    ],
)
def test_slurm_and_the_fake_have_each_method_with_its_arguments(protocol, kinds):
    for name, method in inspect.getmembers(protocol, inspect.isfunction):
        if not name.startswith("_"):
            for kind in kinds:
                arguments = inspect.signature(getattr(kind, name)).parameters
                assert list(arguments) == list(inspect.signature(method).parameters), (
                    f"{kind.__name__}.{name}"
                )


def test_the_fake_keeps_the_promises(scheduler):
    exec(A_QUEUED_JOB, {})
    scheduler.enter(hosts=["node1", "node2", "node3"], limit=600)
    exec(INSIDE_A_JOB, {})
    assert scheduler.requests[-1] == ("step", "node2", "node3")


def test_slurm_keeps_the_promises_and_each_command_is_logged_with_no_secret(cluster):
    cluster.write("queued.py", A_QUEUED_JOB)
    cluster.write("inside.py", INSIDE_A_JOB)
    for name in "sbatch", "squeue", "scontrol", "scancel":
        real = f"$(PATH=${{PATH#*:}} command -v {name})"
        wrapper = f'#!/bin/sh\necho {name} >> {cluster.folder}/calls\nexec {real} "$@"\n'
        cluster.write(f"bin/{name}", wrapper).chmod(0o755)
    result = cluster.run("""
        export PATH=$PWD/bin:$PATH NODEWISE_DEBUG=1
        python queued.py
        nodewise submit -Q --wait -N3 -t10 -J hunter2 --comment=hunter2 --export=ALL,A=hunter2 -o log \\
          -- python inside.py hunter2 >&2
    """)
    logged = re.findall(r"nodewise debug .*: `(\w+) .*` ended with status (\d+) after \d+\.\d+ s", result.err)
    assert sorted(name for name, _ in logged) == sorted((cluster.folder / "calls").read_text().split())
    assert ("scontrol", "1") in logged and "a step is to run as `srun --nodes=2 " in result.err
    assert (
        "`sbatch --parsable --nodes=*** --time=*** --job-name=*** --comment=*** --output=***`" in result.err
    )
    assert "hunter2" not in result.err
    assert (cluster.folder / HOME / "jobs/3/exit").read_text() == "0 0\n"


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        ("echo 'error: Socket timed out on send/recv operation' >&2; exit 1", SchedulerSilent),
        ("echo 'error: Access/permission denied' >&2; exit 1", SchedulerError),
        (None, SchedulerMissing),
    ],
)
def test_no_answer_a_refusal_and_a_missing_command_are_told_apart(shell, monkeypatch, program, kind):
    if program:
        for name in "scontrol", "sbatch":
            shell.write(name, f"#!/bin/sh\n{program}").chmod(0o755)
    monkeypatch.setenv("PATH", str(shell.folder))
    queue = current.queue()
    env = {"PATH": str(shell.folder)}
    for request in lambda: queue.set_comment("7", "mine, hunter2"), lambda: queue.submit("", [], env):
        with pytest.raises(SchedulerError) as caught:
            request()
        for special in SchedulerSilent, SchedulerMissing:
            assert isinstance(caught.value, special) == (kind is special)
        assert "hunter2" not in str(caught.value)


def test_the_fake_is_busy_loses_hosts_and_times_out_by_its_own_clock(scheduler):
    job = scheduler.enter(hosts=["a", "b"], limit=600)
    queue = current.queue()
    scheduler.kill_wait = 30
    scheduler.lose("b")
    assert current.allocation().living_hosts() == ["a", "b"]
    assert subprocess.call(current.allocation().step(["true"]).argv) != 0

    scheduler.be_busy(300, each_takes=100)
    for _ in range(3):
        with pytest.raises(SchedulerSilent):
            queue.requeue(job.id)
    assert current.allocation().living_hosts() == ["a"] and queue.time_left(job.id) == 300

    scheduler.advance(300)
    (seen,) = queue.describe(job.id)
    assert seen.phase is JobPhase.ENDING and seen.has_timed_out
    queue.requeue(job.id)
    scheduler.advance(30)
    (seen,) = queue.describe(job.id)
    assert (seen.phase, seen.restarts) == (JobPhase.WAITING, 1)


def test_the_fake_can_be_an_allocation_with_no_queue(scheduler):
    scheduler.hosts = ["a", "b"]
    assert current.own_job() is None and current.allocation().living_hosts() == ["a", "b"]
    assert scheduler.calls == []
