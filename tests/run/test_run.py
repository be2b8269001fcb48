"""nodewise run, as a black box."""

import os
import re
import signal

import pytest
from harness import is_running, wait_for

SLEEPER = """
    import os, subprocess, time, nodewise as nw
    from probe import report
    escapee = subprocess.Popen(["sleep", "500"], start_new_session=True)
    from multiprocessing.shared_memory import SharedMemory
    files = [f"/dev/shm/{SharedMemory(create=True, size=1).name}", os.environ["TMPDIR"]]
    nw.barrier()
    report(pids=[os.getpid(), os.getppid(), escapee.pid], files=files)
    time.sleep(500)
"""
LOUD = """
    import os, sys, time
    rank = os.environ["RANK"]
    for number in range(100):
        for _ in range(4):
            os.write(1, (rank * 700).encode())
        os.write(1, b"\\n")
    sys.stderr.write("caf\\u00e9, unfinished")
"""


def check_loud(result, ranks):
    lines = [f"[rank {rank}] {str(rank) * 2800}" for rank in range(ranks) for _ in range(100)]
    assert sorted(result.out.splitlines()) == lines
    assert all(f"[rank {rank}] café, unfinished\n" in result.err for rank in range(ranks))


def test_lines_stay_whole_and_are_logged(shell):
    shell.write("job.py", LOUD)
    check_loud(shell.run("nodewise run --simulate-nodes 2 -n 2 --log-dir logs job.py"), 4)
    log = (shell.folder / "logs/rank3.log").read_text()
    assert log == ("3" * 2800 + "\n") * 100 + "café, unfinished\n"


def test_lines_stay_whole_through_srun(cluster):
    cluster.write("job.py", LOUD)
    check_loud(cluster.run("salloc -N3 nodewise run -n 2 job.py"), 6)


def test_the_default_is_a_rank_per_gpu_or_else_per_node(cluster):
    cluster.write("job.py", "import os; print(os.environ['WORLD_SIZE'])")
    result = cluster.run(
        "salloc -N2 --gpus-per-node=3 nodewise run job.py; salloc -N2 -n6 nodewise run job.py", gpus=4
    )
    assert [line.split()[-1] for line in result.out.splitlines()] == ["6"] * 6 + ["2"] * 2


def test_under_srun_it_refuses_to_run_a_job_per_task(cluster):
    cluster.write("job.py", "")
    assert "Leave out srun" in cluster.run("srun -N2 nodewise run job.py", status=1).err


@pytest.mark.parametrize("options", ["", "--preload json"])
@pytest.mark.parametrize("target", ["pack/main.py", "-m pack.main", "-m pack"])
def test_a_script_sees_what_python_would_show_it(shell, options, target):
    code = """
        import atexit, os, signal, sys
        from probe import report
        def tell(file=__file__):
            report(
                argv=sys.argv, file=file, name=__name__, package=__package__, first=sys.path[0],
                is_main=sys.modules["__main__"].tell is tell, stdin=sys.stdin.read(),
                signals=[signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD)],
            )
        atexit.register(tell)
    """
    for name in "main", "__main__":
        shell.write(f"pack/{name}.py", code)
    arguments = "-n 3 --help -- 'a b' '$(x)' '' <<< typed"
    shell.run(f"python {target} {arguments}\nnodewise run {options} {target} {arguments}")
    plain, ours = shell.reports()
    assert ours == plain


@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        ("raise KeyError(7)", 1, "rank 3 on sim1 failed:\n    Traceback .*KeyError: 7"),
        ("sys.exit(4)", 4, "rank 3 on sim1 exited with status 4"),
        ("raise SystemExit(4)", 4, "rank 3 on sim1 exited with status 4"),
        (
            'print("bye", file=sys.stderr); os.kill(os.getpid(), 9)',
            137,
            "rank 3 on sim1 was killed by SIGKILL.*bye",
        ),
    ],
)
def test_a_failure_ends_all_and_names_the_first_cause_once(shell, action, status, words):
    shell.write(
        "job.py",
        """
        import os, signal, sys, time, nodewise as nw
        from probe import report
        rank = nw.detect().rank
        report(pid=os.getpid())
        nw.barrier()
        if rank == 3:
            exec(sys.argv[1])
        if rank == 1:
            if "KeyError" in sys.argv[1]:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(500)
        nw.barrier()
        """,
    )
    result = shell.run(f"nodewise run --simulate-nodes 2 -n 2 job.py '{action}'", status=status)
    [_, summary] = result.err.split("nodewise: the job failed")
    assert re.search(words, summary, re.DOTALL)
    assert "bootstrap" not in summary
    assert not any(is_running(row["pid"]) for row in shell.reports())


def test_a_leaders_error_is_blamed_on_the_leader(shell):
    shell.write(
        "job.py",
        """
        import nodewise as nw
        @nw.once(per="node")
        def download():
            if nw.detect().rank == 2:
                raise ConnectionResetError(104, "Connection reset by peer")
        download()
        """,
    )
    assert (
        "cause: rank 2 on sim1 failed"
        in shell.run("nodewise run --simulate-nodes 2 -n 2 job.py", status=1).err
    )


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_ending_the_launcher_leaves_no_process(shell, name):
    shell.write("job.py", SLEEPER)
    launcher, number = (
        shell.start("exec nodewise run --restarts 3 --simulate-nodes 2 job.py"),
        getattr(signal, name),
    )
    wait_for(lambda: len(shell.reports()) == 2)
    os.kill(launcher.pid, number)
    launcher.wait(-9 if name == "SIGKILL" else 128 + number)
    wait_for(lambda: not any(is_running(pid) for row in shell.reports() for pid in row["pids"]))
    assert len(shell.reports()) == 2
    assert not any(os.path.exists(path) for row in shell.reports() for path in row["files"])


def test_killing_an_agent_ends_the_job(shell):
    shell.write("job.py", SLEEPER.replace("start_new_session=True", "process_group=0"))
    launcher = shell.start("exec nodewise run --simulate-nodes 2 job.py")
    wait_for(lambda: len(shell.reports()) == 2)
    os.kill(shell.reports()[0]["pids"][1], signal.SIGKILL)
    assert "ended early" in launcher.wait(1).err
    wait_for(lambda: not any(is_running(pid) for row in shell.reports() for pid in row["pids"]))


def test_killing_the_launcher_in_an_allocation_leaves_no_process(cluster):
    cluster.write("job.py", SLEEPER)
    cluster.write(
        "inside.sh",
        """
        nodewise run job.py &
        until test $(cat reports.jsonl | wc -l) = 2; do sleep 0.05; done
        kill -KILL $!
        while ps -eo args | grep -E 'job[.]py|^sleep 500'; do sleep 0.2; done
        """,
    )
    cluster.run("salloc -N2 bash -e inside.sh")


def test_a_warning_waits_until_the_rank_handles_it(shell):
    shell.write(
        "job.py",
        """
        import os, sys, time, nodewise as nw
        from probe import report, wait_for
        report(started=True)
        wait_for(lambda: os.path.exists("sent"))
        time.sleep(0.5)
        while not nw.should_stop():
            time.sleep(0.01)
        sys.exit(75)
        """,
    )
    launcher = shell.start("exec nodewise run --restarts 1 -n 2 job.py")
    wait_for(shell.reports)
    os.kill(launcher.pid, signal.SIGUSR1)
    shell.write("sent", "")
    assert launcher.wait(75).err == ""


def test_sigquit_groups_the_stacks_and_the_job_goes_on(shell):
    shell.write(
        "job.py",
        """
        import os, signal, sys, nodewise as nw
        # Once a rank has made its folder, its stack stays as it is.
        def usual(): os.mkdir(f"in{os.getpid()}"); os.read(os.open("gate", os.O_RDONLY), 1)
        def odd(): os.mkdir(f"in{os.getpid()}"); os.read(os.open("gate", os.O_RDONLY), 1)
        nw.barrier()
        odd() if nw.detect().rank == 1 else usual()
        """,
    )
    os.mkfifo(shell.folder / "gate")
    launcher = shell.start("exec nodewise run -n 4 job.py")
    wait_for(lambda: len(list(shell.folder.glob("in*"))) == 4)
    os.kill(launcher.pid, signal.SIGQUIT)
    wait_for(lambda: "in odd" in launcher.err)
    assert re.search(
        r"ranks 0, 2, 3 on \S+:\n.*<module>\n.*in usual\nrank 1 on \S+:\n.*\n.*in odd", launcher.err
    )
    with open(shell.folder / "gate", "w", buffering=1) as gate:
        gate.write("1234\n")
        launcher.wait()


def test_a_rank_that_runs_python_gives_its_stack_without_a_signal(shell):
    """A signal's handler that reads the frames of running code now and then crashes the process."""
    shell.write(
        "job.py",
        """
        import os, signal, threading
        signal.signal(signal.SIGRTMIN + 6, signal.SIG_DFL)  # It would now kill.
        def spin():
            while not os.path.exists("enough"): sum(range(100))
        def rest_here(): open("resting", "w").close(); busy.join()
        busy = threading.Thread(target=spin)
        busy.start()
        rest_here()
        """,
    )
    launcher = shell.start("exec nodewise run -n 1 job.py")
    wait_for((shell.folder / "resting").exists)
    os.kill(launcher.pid, signal.SIGQUIT)
    wait_for(lambda: "where the ranks are" in launcher.err)
    shell.write("enough", "")
    assert "in rest_here" in launcher.wait().err


def test_preloaded_ranks_have_their_own_randomness_environment_and_exit(shell):
    shell.write(
        "heavy.py", "import numpy.random, random, torch\nfrom probe import report\nreport(imported=True)"
    )
    shell.write(
        "job.py",
        """
        import atexit, heavy, os, random, numpy, torch
        from probe import report
        draws = [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()]
        atexit.register(report, rank=int(os.environ["RANK"]), ended=True, draws=draws)
        """,
    )
    shell.run("nodewise run -n 3 --preload heavy job.py")
    rows = shell.reports(ended=True)
    assert (len(shell.reports(imported=True)), [row["rank"] for row in rows]) == (1, [0, 1, 2])
    assert len({draw for row in rows for draw in row["draws"]}) == 9


def test_restarts_are_counted_and_bounded(shell):
    shell.write(
        "job.py",
        """
        import sys, nodewise as nw
        from probe import report
        place = nw.detect()
        report(count=place.restart_count)
        nw.barrier()
        assert place.restart_count == 2 or place.rank == 0
        """,
    )
    assert shell.run("nodewise run -n 2 --restarts 1 job.py", status=1).err.count("nodewise: restart") == 1
    assert shell.run("nodewise run -n 2 --restarts 5 job.py").err.count("nodewise: restart") == 2
    assert [row["count"] for row in shell.reports()] == [0, 0, 1, 1, 0, 0, 1, 1, 2, 2]


def test_a_restart_leaves_out_a_lost_node(cluster):
    cluster.write(
        "job.py",
        """
        import socket, time, nodewise as nw
        from probe import report
        report(hosts=nw.all_gather(socket.gethostname()), count=nw.detect().restart_count)
        while nw.detect().restart_count == 0:
            time.sleep(0.1)
            nw.barrier()
        """,
    )
    result = cluster.run(
        """
        salloc -N3 --no-kill nodewise run --restarts 1 --min-nodes 2 job.py &
        wait_for test -s reports.jsonl
        node off node1
        wait $!
        """,
        env={"NODEWISE_LOST_AFTER": "5"},
    )
    assert "restart 1 of 1, without node1. The first cause: node1: this node has not answered" in result.err
    assert cluster.reports(count=1) == [{"hosts": ["node2", "node3"], "count": 1}] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing.py", "'missing.py' is not a Python file"),
        ("python job.py", "Leave it out"),
        ("-m no.such", "no such module"),
        ("-n 0 job.py", "0 is not in the range"),
        ("-n 100000 job.py", "the limit is 1024"),
        ("--log-dir /proc/logs job.py", "--log-dir /proc/logs cannot be written"),
        ("--preload nothing job.py", "--preload nothing failed"),
        ("--preload threaded job.py", "started a thread"),
    ],
)
def test_bad_input_is_named(shell, arguments, words):
    shell.write("job.py", "")
    shell.write("threaded.py", "import threading; threading.Timer(500, print).start()")
    result = shell.run(f"nodewise run {arguments}", status=None)
    assert result.status in (1, 2)
    assert words in result.err
    assert "Traceback" not in result.err


def test_arguments_reach_the_ranks_of_an_allocation_intact(cluster):
    cluster.write("job.py", "import sys, probe; probe.report(args=sys.argv[1:])")
    cluster.write("inside.sh", "nodewise run job.py --sep : 'a b' %j")
    cluster.run("salloc -N2 bash inside.sh")
    assert cluster.reports() == [{"args": ["--sep", ":", "a b", "%j"]}] * 2


def test_nobody_waits_for_a_rank_that_finished_without_joining(shell):
    shell.write("job.py", "import nodewise as nw\nif nw.is_main(): nw.barrier()")
    assert "finished without any collective call" in shell.run("nodewise run -n 2 job.py", status=1).err


def test_a_reader_that_does_not_read_cannot_hold_up_a_signal(shell):
    shell.write("job.py", "import probe\nprint('x' * 200_000)\nprobe.report()\nwhile True: print('x' * 999)")
    launcher = shell.start("mkfifo pipe; exec nodewise run job.py 1<> pipe")
    wait_for(shell.reports)
    os.kill(launcher.pid, signal.SIGTERM)
    launcher.wait(143)


def test_a_prompt_shows_at_a_terminal(shell):
    shell.write("job.py", "print('hello', input('name? '))")
    keyboard, terminal = os.openpty()
    launcher = shell.start(f"exec nodewise run job.py < {os.ttyname(terminal)}")
    wait_for(lambda: launcher.out == "[rank 0] name? ")
    os.write(keyboard, b"you\n")
    assert launcher.wait().out.endswith("[rank 0] hello you\n")
    os.close(keyboard)
    os.close(terminal)


def test_the_summary_spells_out_terminal_escapes(shell):
    shell.write("job.py", r'raise ValueError("\x1b]0;title\x07\x1b[2Jcaf\u00e9")')
    summary = shell.run("nodewise run job.py", status=1).err.partition("nodewise: the job failed")[2]
    assert r"ValueError: \x1b]0;title\x07\x1b[2J" + "café" in summary and "\x1b" not in summary
