"""The stride of should_stop, and what is read of a job before it is requeued."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise import NodewiseError
from nodewise._jobs.requeue_limit import max_requeues
from nodewise._schedulers.current import own_job
from nodewise._schedulers.jobs import QueuedJob
from nodewise._schedulers.slurm.answers import from_scontrol
from nodewise._stopping.signals import next_stride


@given(st.integers(1, 16), st.floats(min_value=0, allow_infinity=True))
def test_a_stride_is_short_in_calls_and_in_time(stride, pace):
    after = next_stride(stride, pace)
    assert 1 <= after <= min(16, 2 * stride)
    assert after == 1 or after * pace <= 0.1001


def test_a_quick_loop_reaches_the_longest_stride():
    assert [next_stride(stride, 1e-5) for stride in (1, 2, 4, 8, 16)] == [2, 4, 8, 16, 16]


def test_the_last_element_of_an_array_does_not_name_the_whole_array():
    assert own_job({"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}).id == "7_0"
    assert own_job({"SLURM_JOB_ID": "7"}).id == "7"
    assert own_job({}) is None


def test_the_users_text_in_a_record_is_not_read_as_fields():
    (record,) = from_scontrol(
        "JobId=7 JobName=a JobState=RUNNING b\n"
        "   JobState=COMPLETING Reason=None Dependency=(null)\n"
        "   Requeue=1 Restarts=4 BatchFlag=1 Reboot=0 ExitCode=75:0\n"
        "   Comment=Reason=TimeLimit Restarts=0\n"
        "   StdOut=/logs/a b.out\n\n"
    )
    assert record == QueuedJob("7", "7", state="COMPLETING", restarts=4, exit_code=75, stdout="/logs/a b.out")


@pytest.mark.parametrize("text", ["many", "-1", "1.5", "9" * 5000])
def test_a_bad_limit_is_named(text):
    with pytest.raises(NodewiseError, match="NODEWISE_MAX_REQUEUES="):
        max_requeues({"NODEWISE_MAX_REQUEUES": text})


def test_only_the_first_component_of_a_heterogeneous_job_has_a_batch_host():
    text = "".join(
        f"JobId={2 + n} HetJobId=2 HetJobOffset={n} JobName=a\n   BatchHost=node{n}\n" for n in (0, 1)
    )
    assert [record.host for record in from_scontrol(text)] == ["node0", ""]


def test_a_fork_in_another_thread_does_not_hold_up_a_slurm_command(shell):
    shell.write(
        "job.py",
        """
        import os, subprocess, threading, time
        from nodewise._schedulers.slurm.controller import ask
        gate, opener = os.pipe()
        start, forker = subprocess.Popen._execute_child, threading.Thread(
            target=lambda: os.fork() or (os.close(opener), os.read(gate, 1), os._exit(0))
        )

        def start_while_forking(*args):
            forker.start()
            time.sleep(0.3)
            start(*args)

        subprocess.Popen._execute_child = start_while_forking
        assert ask("echo", "hello") == "hello\\n"
        """,
    )
    shell.run("python job.py", limit=50)
