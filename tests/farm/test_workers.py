"""What workers do for their tasks: folders, memory, stacks, output, and stopping."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from harness import is_running, wait_for

import nodewise as nw
from nodewise._tasks import policy
from nodewise._tasks.messages import KILLED, LOST, NO_MEMORY, RAISED, Alone, Needs, Offer
from nodewise._tasks.workers import memory, process
from nodewise._watch import stack_requests

GIB = 1 << 30


def failures(*args, **options):
    with pytest.raises(nw.TasksFailed) as caught:
        nw.map(*args, **options)
    return caught.value.failures


def test_every_task_starts_in_the_callers_folder(tmp_path, monkeypatch):
    def task(_):
        here = os.getcwd()
        os.chdir("/")
        return here

    monkeypatch.chdir(tmp_path)
    assert set(nw.map(task, range(200), workers_per_node=1)) == {str(tmp_path)}


def test_a_quick_task_whose_native_code_changes_folder_does_not_move_the_next(tmp_path, monkeypatch):
    def task(libc, _):
        here = os.getcwd()
        libc.chdir(b"/")
        return here, type(os.chdir) is type(os.getcwd)

    monkeypatch.chdir(tmp_path)
    results = nw.map(task, range(2000), setup=lambda: ctypes.CDLL(None), workers_per_node=1)
    assert set(results) == {(str(tmp_path), True)}


def test_a_worker_that_lacks_the_callers_folder_runs_nothing(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)

    def items():
        folder.rename(tmp_path / "moved")
        yield 1

    with pytest.raises(nw.NodewiseError, match=f"cannot enter the caller's folder {folder}"):
        list(nw.imap(abs, items()))


def test_each_worker_sees_only_its_own_amd_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "5")

    def seen(_):
        return os.environ["ROCR_VISIBLE_DEVICES"], os.environ["HIP_VISIBLE_DEVICES"]

    assert nw.map(seen, [0], gpus_per_task=1) + nw.map(seen, [0]) == [("5", "0"), ("5", "-1")]


@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.slow
def test_a_failure_has_its_own_output_and_its_stack(tmp_path, logged):
    def stuck_here():
        time.sleep(600)

    def task(kind):
        print(f"doing {kind}", file=sys.stderr)
        if kind == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        return kind == "fine" or (stuck_here() if kind == "hang" else 1 / 0)

    options = {"workers_per_node": 1, "log_dir": tmp_path if logged else None}
    raised, crashed = failures(task, ["fine", "raise", "crash"], **options)
    (hung,) = failures(task, ["hang"], task_timeout=1.5, **options)
    assert [each.output for each in (raised, crashed, hung)] == [
        "doing raise\n",
        "doing crash\n",
        "doing hang\n",
    ]
    assert "Segmentation fault" in crashed.trace and "in task" in crashed.trace
    assert "in stuck_here" in hung.trace and "worker.py" not in hung.trace


@pytest.mark.slow
@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_running_task_gives_its_stack_and_only_a_silent_one_gets_a_signal(tmp_path, holds_the_gil):
    os.mkfifo(tmp_path / "gate")
    gate = os.open(tmp_path / "gate", os.O_RDWR)

    def rest_here(_):
        if not holds_the_gil:
            signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # It would now kill.
        library = (ctypes.PyDLL if holds_the_gil else ctypes.CDLL)(None)
        own_gate = os.open(tmp_path / "gate", os.O_RDONLY)
        library.mkdir(os.fsencode(tmp_path / "resting"), 0o700)
        return library.read(own_gate, ctypes.create_string_buffer(1), 1), threading.active_count()

    with ThreadPoolExecutor() as caller:
        results = caller.submit(nw.map, rest_here, ["only"], retries=0)
        try:
            wait_for(
                lambda: (tmp_path / "resting").exists() and "in rest_here" in stack_requests.of_all_maps()
            )
            stacks = stack_requests.of_all_maps()
        finally:
            os.write(gate, b"x")
        assert results.result() == [(1, 1)]
    os.close(gate)
    assert stacks.count("most recent call first") == 1 and "in rest_here" in stacks


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGSEGV, signal.SIGKILL])
def test_an_earlier_stack_is_no_part_of_a_crash(tmp_path, ending):
    def rest_here():
        while not (tmp_path / "enough").exists():
            time.sleep(0.01)

    def task(_):
        rest_here()
        os.kill(os.getpid(), ending)

    with ThreadPoolExecutor() as caller:
        failed = caller.submit(failures, task, ["only"], retries=0)
        try:
            wait_for(lambda: "in rest_here" in stack_requests.of_all_maps())
        finally:
            (tmp_path / "enough").touch()
        (failure,) = failed.result()
    assert "rest_here" not in failure.trace
    assert ("in task" in failure.trace) == (ending == signal.SIGSEGV)


def test_a_task_that_ends_after_the_question_is_still_shown():
    class Quick:
        """A worker whose task ends while its answer is on the way."""

        number = 0
        doing = (0, 7)

        def stack(self):
            self.doing = None
            yield
            return "its stack"

    def gather():
        assert (yield from process.stacks_of({0: Quick()})) == (((0, 7), "its stack"),)

    assert list(gather())


@pytest.mark.slow
def test_nothing_but_the_task_calls_its_mocks():
    def task(_):
        with mock.patch("time.sleep") as sleep:
            threading.Event().wait(0.5)
        return sleep.call_count

    assert nw.map(task, ["only"]) == [0]


def test_a_rare_error_is_shown_among_many_equal_ones():
    with pytest.raises(
        nw.TasksFailed, match=r"item 25 .*ZeroDivisionError(.|\n)*and 16 more, with errors like"
    ):
        nw.map(lambda n: open(f"/no/such/{n}") if n < 25 else 1 / 0, range(26))  # noqa: SIM115


@pytest.mark.slow
def test_a_timed_out_tasks_programs_get_sigterm_and_the_task_goes_no_further(tmp_path):
    script = f"trap 'echo bye; touch {tmp_path}/tidied; exit 0' TERM; sleep 600 & wait"

    def task(_):
        subprocess.run(["bash", "-c", script], capture_output=True)
        (tmp_path / "published").touch()

    assert isinstance(failures(task, [0], task_timeout=2)[0].error, TimeoutError)
    assert os.listdir(tmp_path) == ["tidied"]


@pytest.mark.slow
def test_a_stopped_worker_that_is_sent_a_large_item_still_times_out():
    with nw.Executor(workers_per_node=1, task_timeout=1) as executor:
        os.kill(pid := executor.submit(os.getpid).result(), signal.SIGSTOP)
        assert isinstance(executor.submit(len, bytes(1 << 22)).exception(), TimeoutError)
        assert not is_running(pid)


@pytest.mark.parametrize("kill", ["itself", "its command"])
@pytest.mark.slow
def test_a_task_that_was_killed_for_memory_has_the_node_to_itself_on_its_last_try(tmp_path, kill):
    def task(x):
        import psutil

        if x != 3:
            return time.sleep(0.05)
        with (tmp_path / "tries").open("a") as file:
            if file.write("x") and file.tell() == 3:
                everyone = [each.info for each in psutil.process_iter(["ppid", "cmdline"])]
                siblings = [each for each in everyone if each["ppid"] == os.getppid()]
                return sum("workers.worker" in str(each["cmdline"]) for each in siblings)
        if kill == "itself":
            os.kill(os.getpid(), signal.SIGKILL)
        subprocess.run(["sh", "-c", "kill -KILL $$"], check=True)

    assert nw.map(task, range(40), workers_per_node=3)[3] == 1


def test_memory_limits_the_workers(monkeypatch):
    assert policy.divide(Offer("a", 8, [], memory=20 * GIB), Needs(mem_per_task=8 * GIB))[1:3] == (
        4,
        ["", ""],
    )
    assert policy.divide(Offer("a", 8, [], memory=20 * GIB), Needs(5, mem_per_task=GIB)).size == 5
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "150")
    assert len(set(nw.map(lambda _: time.sleep(0.1) or os.getpid(), range(6), mem_per_task="100M"))) == 1
    with pytest.raises(nw.NodewiseError, match=r"mem_per_task=1 GiB fits nowhere.* 150 MiB"):
        nw.map(abs, [1], mem_per_task="1G")


def test_the_peak_of_one_task_is_not_counted_for_the_next():
    meter = memory.PeakMeter()
    meter.read()
    assert len(b"x" * (200 << 20))
    assert meter.read() - meter.read() > 150 << 20


def test_tries_and_grace():
    assert [policy.tries_left(tries, 0) for tries in ([RAISED], [KILLED], [KILLED, NO_MEMORY], [LOST])] == [
        0,
        2,
        1,
        4,
    ]
    assert policy.tries_left([LOST, KILLED, RAISED], 1) == 1
    cases = {
        (None, None): 2,
        (None, 120): 96,
        (None, 5): 2,
        (30, None): 30,
        (30, 120): 30,
        (600, 120): 96,
        (0, 120): 0,
    }
    assert {case: policy.grace(*case) for case in cases} == cases


def test_a_batch_is_of_one_work_and_bounded_in_bytes():
    works = 0, 0, 1, 0, 0, 0, 0
    items = b"a", b"a", b"a", b"a", Alone(b"a"), b"aaaaa", b"a"
    queue = deque(((works[index], index), item) for index, item in enumerate(items))
    assert [len(policy.take_batch(queue, 10, 5)) for _ in range(7)] == [2, 1, 1, 1, 1, 1, 0]


def test_tasks_are_told_to_stop_and_what_they_then_return_is_not_a_result(shell):
    shell.write(
        "job.py",
        """
        import os, subprocess, nodewise as nw
        from probe import report, wait_for

        def task(kind):
            if os.path.exists("again"):
                return report(again=kind) or "whole"
            report(started=kind)
            if kind == "finishes":
                return wait_for(lambda: os.path.exists("told-returns") and os.path.exists("told-requeues")) or "whole"
            wait_for(nw.should_stop)
            open(f"told-{kind}", "w").close()
            return "a part" if kind == "returns" else nw.requeue()

        kinds = ["returns", "requeues", "finishes"]
        report(results=nw.map(task, kinds, resume="run", ignore="again", workers_per_node=3, grace=600))
        """,
    )
    process = shell.start("exec python job.py")
    wait_for(lambda: len(shell.reports()) == 3)
    os.kill(process.pid, signal.SIGTERM)
    assert "1 task done" in (err := process.wait(75).err) and "failed" not in err
    shell.run("touch again; python job.py")
    assert sorted(row["again"] for row in shell.reports() if "again" in row) == ["requeues", "returns"]
    assert shell.reports(results=["whole"] * 3)


def test_a_long_task_shows_its_stack_saves_at_the_time_limit_and_is_requeued(cluster):
    cluster.write(
        "job.py",
        """
        import os, time, nodewise as nw
        from probe import report, wait_for

        def train_for_long(item):
            if os.path.exists("saved"):
                return "finished"
            open("started", "w").close()
            wait_for(nw.should_stop)
            time.sleep(4)  # longer than a task gets after any other signal
            open("saved", "w").close()
            nw.requeue(progress=1)

        report(results=nw.map(train_for_long, ["big-model"], resume="run"))
        """,
    )
    script = """
        nodewise submit --time=60 --signal=B:USR1@120 -o log -- python job.py
        wait_for test -e started
        nodewise stacks 1 > stacks
        scontrol update JobId=1 TimeLimit=2
        wait_for test -e reports.jsonl
    """
    cluster.run(script, nodes=1, quick_requeue=True)
    stacks = (cluster.folder / "stacks").read_text()
    assert "item 0 (big-model) on node1" in stacks and "in train_for_long" in stacks
    assert cluster.reports() == [{"results": ["finished"]}]
