"""Whole scripts on one machine: what they may contain, and what signals and full disks do to them."""

import json
import os
import pty
import signal
import subprocess

import psutil
import pytest
from harness import ROOT, is_running, wait_for

# Items from 20 up wait until the file `go` exists.
HALTING = """
    import os, sys, nodewise as nw
    from probe import report, wait_for

    def task(x):
        report(started=x, pid=os.getpid())
        wait_for(lambda: x < 20 or os.path.exists("go"))
        return x * x

    report(results=nw.map(task, range(40), resume=os.environ.get("RESUME"), workers_per_node=2))
"""


def status_of(shell, folder="run"):
    return json.loads(shell.run(f"nodewise status {folder} --json").out)


def start_halting(shell, **env):
    shell.write("job.py", HALTING)
    process = shell.start("exec python job.py", env=env)
    wait_for(lambda: len(shell.reports()) == 22)
    return process


def finish_halting(shell):
    in_flight = {row["started"] for row in shell.reports()} - set(range(20))
    shell.write("go", "")
    shell.run("RESUME=run python job.py")
    assert shell.reports()[-1]["results"] == [x * x for x in range(40)]
    assert [len(shell.reports(started=x)) for x in range(40)] == [1 + (x in in_flight) for x in range(40)]


def test_a_script_without_a_guard_runs_once_with_its_own_classes_and_no_extras(shell):
    shell.write("helpers/tools.py", "def double(x): return 2 * x")
    shell.write(
        "job.py",
        """
        import dataclasses, sys
        sys.modules.update(torch=None, dask=None, distributed=None)
        sys.path.append("helpers")
        import nodewise as nw, tools
        from probe import report

        @dataclasses.dataclass
        class Point:
            x: int

        class Odd(Exception):
            pass

        def move(point):
            report(moved=point.x)
            if point.x == 3:
                raise Odd(point)
            return Point(tools.double(point.x))

        try:
            nw.map(move, [Point(1), Point(2), Point(3)], resume="run")
        except nw.TasksFailed as failed:
            *good, bad = failed.results
            report(script=True, same=good == [Point(2), Point(4)], odd=type(bad.error) is Odd)
        """,
    )
    shell.run("python job.py; python job.py")
    assert shell.reports(script=True) == [{"script": True, "same": True, "odd": True}] * 2
    assert [len(shell.reports(moved=x)) for x in (1, 2, 3)] == [1, 1, 2]


def test_a_module_that_workers_cannot_import_or_that_maps_on_import(shell):
    shell.write("site-packages/gone.py", "def task(x): return x")
    shell.write("eager.py", "import nodewise as nw\ndef task(x): return x")
    script = "import gone, os, nodewise as nw; os.unlink(gone.__file__); nw.map(gone.task, range(500))"
    err = shell.run(f'PYTHONPATH=site-packages python -B -c "{script}"', status=1).err
    assert f"On {os.uname().nodename}, a worker cannot load the function" in err and "'gone'" in err
    shell.write("eager.py", "import nodewise as nw\ndef task(x): return x\nnw.map(task, [1])")
    assert "while it is being imported" in shell.run("python -c 'import eager'", status=1).err


def test_an_abandoned_imap_lets_the_script_end(shell):
    script = (
        "import itertools, nodewise as nw; results = nw.imap(abs, itertools.count()); print(next(results))"
    )
    assert shell.run(f"python -c '{script}'").out == "0\n"


def test_a_killed_caller_leaves_no_process_and_loses_no_finished_work(shell):
    process = start_halting(shell, RESUME="run")
    wait_for(lambda: (now := status_of(shell))["done"] == 20 and now["running"] == 2)
    assert status_of(shell)["state"] == "running"
    assert f"process {process.pid} on" in shell.run("RESUME=run python job.py", status=1).err
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 2 and not any(
        member.net_connections() for member in [psutil.Process(process.pid), *family]
    )
    os.kill(process.pid, signal.SIGKILL)
    wait_for(
        lambda: not any(is_running(member.pid) for member in family), limit=60
    )  # The tasks would wait for 120 s.
    assert status_of(shell)["state"] == "interrupted"
    finish_halting(shell)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 75)])
def test_ctrl_c_and_a_stop_signal_keep_finished_work(shell, number, status):
    process = start_halting(shell, RESUME="run")
    os.killpg(process.pid, number)
    assert "20 tasks done" in process.wait(status).err
    assert not any(is_running(row["pid"]) for row in shell.reports())
    finish_halting(shell)


def test_a_stop_signal_without_resume_raises(shell):
    process = start_halting(shell)
    os.kill(process.pid, signal.SIGUSR1)
    shell.write("go", "")
    assert "A stop signal ended the run" in process.wait(1).err


def test_a_full_disk_stops_the_run_with_its_records_intact(shell):
    shell.write(
        "job.py",
        """
        import resource, sys, nodewise as nw
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), -1))
        assert nw.map(lambda x: str(x) * 300, range(2000), resume="run") == [str(x) * 300 for x in range(2000)]
        """,
    )
    assert "Cannot write the journal" in shell.run("python job.py 100000", status=1).err
    recorded = status_of(shell)["recorded"]
    assert 50 < recorded < 2000
    err = shell.run("python job.py -1").err
    assert f"{recorded} recorded earlier" in err and "damaged" not in err


def test_a_terminal_gets_a_bar(shell):
    shell.write("job.py", HALTING)
    ours, theirs = pty.openpty()
    env = {**shell.env, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(["python", "job.py"], cwd=shell.folder, env=env, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"20/40 tasks" not in shown or b"% busy" not in shown:
            shown += os.read(ours, 4096)
            if b"20/40 tasks" in shown and b"cores busy" in shown:
                shell.write("go", "")
    os.close(ours)
    assert process.returncode == 0
    assert b"/s, " in shown and b" left, 0 failed, " in shown and b"\r\x1b[2K" in shown


def test_the_example_filters_real_text_and_resumes(shell):
    first, second = (
        shell.run(f"python {ROOT}/examples/filter_shards.py --folder out --shards 6") for _ in "12"
    )
    kept = [
        json.loads(line)
        for path in (shell.folder / "out/clean").iterdir()
        for line in path.read_text().splitlines()
    ]
    assert len(kept) > 100 and f"kept {len(kept):,} of" in first.out
    assert second.out == first.out and "6 recorded earlier" in second.err
