"""The monitor that ranks start for themselves under launchers other than `nodewise run`."""

import contextlib
import os
import re
import socket
import threading
from pathlib import Path

import psutil
import pytest
from harness import is_running, wait_for
from hypothesis import given
from hypothesis import strategies as st

from nodewise._jobs import record
from nodewise._watch import stack_requests, watcher
from nodewise._watch.progress import Sample
from nodewise._watch.standalone import seating

BY_HAND = """
    start() { RANK=$1 WORLD_SIZE=$2 NODEWISE_RENDEZVOUS=file://$PWD/meet python job.py; }
"""
# It takes a second to see that a rank is stopped or holds the GIL, and the verdict must come well after that.
SOON = {"NODEWISE_STALL_AFTER": "3"}


def monitors(shell):
    """The living monitors of this test's jobs."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if process.info["cwd"] == str(shell.folder)
        and "standalone.entry" in " ".join(process.info["cmdline"])
    ]


def files_held_by(process):
    held = set()
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just closed that one.
            held.add(os.readlink(path))
    return held


def test_ranks_that_all_hold_the_gil_are_shown_and_ended(shell):
    shell.write(
        "job.py",
        """
        import ctypes, nodewise as nw
        def usual():
            while True: ctypes.PyDLL(None).sleep(500)
        def odd():
            while True: ctypes.PyDLL(None).sleep(500)
        for _ in range(4):
            nw.barrier()
        odd() if nw.is_main() else usual()
        """,
    )
    script = BY_HAND + "for rank in 0 1 2; do start $rank 3 2>> log & done; wait"
    shell.run(script, env=SOON)
    log = (shell.folder / "log").read_text()
    assert re.search(r"nodewise: rank 0 on \S+ stalled \(holding the GIL", log), log
    assert re.search(r"ranks 1, 2 on \S+:\n.*<module>\n.*in usual\nrank 0 on \S+:\n.*<module>\n.*in odd", log)
    wait_for(lambda: not monitors(shell))


def test_a_stopped_rank_0_is_named_in_the_scripts_own_log_and_the_others_end_with_status_1(shell):
    shell.write(
        "job.py",
        """
        import logging, os, signal, nodewise as nw
        logging.basicConfig(filename="log")
        for step in range(9):
            if step == 5 and nw.is_main():
                os.kill(os.getpid(), signal.SIGSTOP)
            nw.barrier()
        """,
    )
    script = BY_HAND + "start 0 2 2> /dev/null & start 1 2 || echo $?; wait -f $! || echo $?"
    result = shell.run(script, env=SOON)
    assert (result.out.split(), result.err) == (["1", "137"], "")
    assert re.search(r"rank 0 on \S+ stalled \(stopped", (shell.folder / "log").read_text())


def test_a_monitor_holds_nothing_of_its_ranks_and_ends_with_them(shell):
    shell.write(
        "job.py",
        """
        import os, socket, time, nodewise as nw, psutil
        from probe import report
        kept = [*os.pipe(), socket.create_server(("127.0.0.1", 0)).detach()]
        for fd in kept:
            os.set_inheritable(fd, True)
        nw.barrier()
        files = [os.readlink(f"/proc/self/fd/{fd}") for fd in [1, 2, *kept]]
        report(pid=os.getpid(), files=files, children=len(psutil.Process().children()))
        def rest_here():
            os.mkdir(f"resting{os.getpid()}"); time.sleep(500)  # one line, so that the ranks' stacks are alike
        rest_here()
        """,
    )
    job = shell.start(BY_HAND + "start 0 2 & start 1 2 & wait", env={"SLURM_JOB_ID": "7"})
    wait_for(lambda: len(list(shell.folder.glob("resting*"))) == 2)
    (monitor,) = monitors(shell)
    folder = shell.folder / ".state/jobs/7"
    wait_for(lambda: record.read(folder))
    assert re.search(r"ranks 0, 1 on \S+:\n.*<module>\n.*in rest_here", stack_requests.ask_for_stacks(folder))
    held = files_held_by(monitor)
    assert not any(row["children"] or held & set(row["files"]) for row in shell.reports())
    assert not monitor.net_connections("inet")
    for number in 1, 2, 10, 12, 15:  # A scheduler sends these to every process of a job.
        monitor.send_signal(number)
    first, second = (row["pid"] for row in shell.reports())
    os.kill(first, 9)
    assert "in rest_here" in stack_requests.ask_for_stacks(folder)
    os.kill(second, 9)
    wait_for(lambda: not is_running(monitor.pid))
    assert "nodewise" not in job.wait().err


def test_a_job_of_one_gets_a_monitor_only_once_there_is_something_to_judge(shell):
    shell.write(
        "job.py",
        """
        import subprocess, sys, time, nodewise as nw
        started = []
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
        nw.barrier()
        before = len(started)
        for _ in range(3):
            nw.should_stop()
        print(before, len(started), flush=True)
        time.sleep(float(sys.argv[1]))
        """,
    )
    assert shell.run("python job.py 0").out == "0 0\n"
    result = shell.run("NODEWISE_STALL_AFTER=1 python job.py 500", status=1)
    assert result.out == "0 1\n" and "stalled (in its own code)" in result.err


def test_the_record_is_whole_by_the_time_that_rank_0_has_ended(shell):
    shell.write("job.py", "import sys, nodewise as nw\nnw.barrier()\nassert sys.argv[1] == 'fine', 'oh no'")
    shell.run("SLURM_JOB_ID=7 python job.py fine; SLURM_JOB_ID=7 python job.py bad", status=1)
    fine, bad = record.read(shell.folder / ".state/jobs/7")
    assert (fine.outcome, bad.outcome, bad.cause.text) == ("finished", "failed", "AssertionError: oh no")


def test_a_job_whose_monitor_is_killed_says_so_and_goes_on(shell):
    shell.write(
        "job.py",
        """
        import os, nodewise as nw
        from probe import report, wait_for
        nw.barrier()
        report()
        wait_for(lambda: os.path.exists("go"))
        nw.barrier()
        """,
    )
    job = shell.start(BY_HAND + "start 0 2 & start 1 2; wait $!")
    wait_for(lambda: len(shell.reports()) == 2)
    (monitor,) = monitors(shell)
    monitor.kill()
    wait_for(lambda: job.err)
    shell.write("go", "")
    assert job.wait().err.count("hangs in this job go unnoticed") == 1


@given(st.lists(st.sampled_from(["", "a", "b"]), min_size=1, max_size=8), st.sampled_from([1, 100]))
def test_ranks_share_a_monitor_only_within_a_room(rooms, repeats):
    rooms = rooms * repeats
    seats = seating.assign([seating.Applicant(room, b"%d" % rank) for rank, room in enumerate(rooms)])
    for rank, seat in enumerate(seats):
        assert seat.first_rank <= rank and seat == seats[seat.first_rank]
        assert seat.address == b"%d" % seat.first_rank and rooms[rank] == rooms[seat.first_rank]
        assert rooms[rank] or seat.first_rank == rank
    fewest = rooms.count("") + sum(-(-rooms.count(room) // seating.MOST_RANKS) for room in "ab")
    assert {seat.monitor for seat in seats} == set(range(fewest)) and seats[0].monitors == fewest


def test_no_rank_is_watched_unless_all_can_be():
    assert seating.assign([seating.Applicant("a", b""), None]) == [None, None]


def test_another_user_is_refused_at_a_monitors_socket(monkeypatch):
    with seating.listen_for_ranks() as listener, socket.socket(socket.AF_UNIX) as caller:
        caller.connect(listener.getsockname())
        seating.check_peer(caller)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(PermissionError):
            seating.check_peer(caller)


def test_the_watcher_goes_on_while_the_scheduler_does_not_answer(monkeypatch):
    asked, answer, now = threading.Event(), threading.Event(), [0.0]

    def seconds_left():
        asked.set()
        answer.wait()

    monkeypatch.setattr(watcher, "seconds_left", seconds_left)
    monkeypatch.setattr(watcher, "AwakeClock", lambda _: lambda: now[0])
    judge = watcher.Watcher(600, record.Writer(None), 0, print)
    judge.samples[0] = Sample(has_stepped=True, has_saved=True, ticks=1)
    judge.warn_of_the_end()
    stall = None
    while not stall:
        now[0] += 1
        stall = judge.look(lambda: 0)
    assert asked.wait(60) and (now[0], stall.wants_requeue) == (60, True)
    answer.set()
