"""Stalls, stragglers and restarts of real ranks that fail as those on GPUs do."""

import ctypes
import os
import re
import signal
import time

import pytest
from harness import wait_for
from pretend_device import MEMORY_FILE, plugged_into

import nodewise as nw
from nodewise._jobs import record
from nodewise._launch.agent import gpu_memory
from nodewise._launch.diagnosis import Death
from nodewise._launch.result import AttemptResult
from nodewise._launch.spawn import _values

PTRACE_SEIZE = 0x4206
ANY_CHILD = 0x40000000  # __WALL


def attempts(shell):
    [folder] = shell.folder.glob(".state/jobs/*")
    return record.read(folder)


def shorten(shell, module, name, seconds):
    """In all of the test's programs."""
    shell.write("sitecustomize.py", f"import {module} as it\nassert it.{name}\nit.{name} = {seconds}")


def test_a_tie_is_reported_and_costs_no_node_its_place(shell):
    shell.write(
        "job.py",
        """
        import time, nodewise as nw
        for _ in range(4):
            nw.should_stop()
        if nw.detect().restart_count < 2:
            time.sleep(500)
        """,
    )
    err = shell.run("nodewise run --simulate-nodes 3 --spares 1 --restarts 2 --stall-after 2 job.py").err
    assert "none is blamed" in err and "in place of" not in err
    causes = [one.cause and (one.cause.kind, one.cause.rank, one.cause.host) for one in attempts(shell)]
    assert causes == [("stall", None, None), ("stall", None, None), None]


def test_a_rank_that_sigkill_cannot_end_loses_its_node(shell):
    shorten(shell, "nodewise._launch.attempt", "_UNKILLABLE_AFTER", 3)
    shell.write(
        "job.py",
        """
        import os, nodewise as nw
        from probe import report, wait_for
        place = nw.detect()
        report(rank=place.rank, attempt=place.restart_count, pid=os.getpid(), host=os.environ["NODEWISE_HOST"])
        if place.restart_count == 0:
            wait_for(lambda: place.rank == 0 and os.path.exists("traced"))
            os._exit(1)
        """,
    )
    job = shell.start("exec nodewise run --simulate-nodes 3 --spares 1 --restarts 1 job.py")
    pid = wait_for(lambda: shell.reports(rank=1))[0]["pid"]
    # A traced process's parent hears of its end only after the tracer has.
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None):
        pytest.skip("this machine does not let a test trace its own programs")
    try:
        (shell.folder / "traced").touch()
        err = job.wait().err
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, ANY_CHILD)
    assert "sim1: SIGKILL has not ended rank 1 in 3 s" in err
    assert [row["host"] for row in shell.reports(attempt=1)] == ["sim0", "sim2"]


BLOCKED = """
    import os, signal, torch, torch.distributed as dist, nodewise as nw
    from pretend_device import DEVICE

    job = nw.init()
    # Python's handler cannot run in a synchronize, but this notes the signal.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.set_wakeup_fd(os.open("asked", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK))
    for step in range(3):
        if (step, job.rank, job.restart_count) == (2, 1, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        if (step, job.rank, job.restart_count) == (2, 0, 1):
            raise ValueError("a bad batch")
        dist.all_reduce(DEVICE.place(torch.ones(1)))
        DEVICE.synchronize()
"""


def test_before_a_restart_blocked_survivors_are_killed_without_being_asked(shell):
    shorten(shell, "nodewise._launch.attempt", "_GRACE", 60)
    shell.write("job.py", BLOCKED)
    shell.env = plugged_into(shell.env)
    shell.run("nodewise run -n 2 --preload torch --restarts 2 job.py")
    assert [one.cause and one.cause.rank for one in attempts(shell)] == [1, 0, None]
    assert bytes([signal.SIGTERM]) not in (shell.folder / "asked").read_bytes()


def test_a_restart_waits_for_the_dead_ranks_memory_but_not_for_ever(shell):
    shorten(shell, "nodewise._launch.agent.gpu_memory", "LONGEST_WAIT", 6)
    shell.write("used", str(5 << 30))  # by somebody else
    shell.write(
        "job.py",
        """
        import os, pathlib, nodewise as nw
        from probe import report
        used, attempt = pathlib.Path("used"), nw.detect().restart_count
        report(used=int(used.read_text()) >> 30)
        used.write_text(str(7 << 30))
        os._exit(attempt < 2)
        """,
    )
    shell.env = plugged_into(shell.env) | {MEMORY_FILE: "used"}
    job = shell.start("exec nodewise run -n 1 --restarts 2 job.py")
    wait_for(lambda: "restart 1" in job.err)
    time.sleep(1)  # A restart that did not wait would have begun by now.
    shell.write("freed", str(5 << 30)).replace(shell.folder / "used")
    assert re.findall(r"still hold (\S+) MiB", job.wait().err) == ["2,048"]
    assert [row["used"] for row in shell.reports()] == [5, 5, 7]


def test_a_driver_that_does_not_tell_holds_no_restart_up(monkeypatch):
    for name, value in plugged_into({}).items():
        monkeypatch.setenv(name, value)
    memory = gpu_memory.GpuMemory(["0"])
    assert memory.look() is None
    memory.begin_wait()
    assert [memory.look(), memory.look()] == [0, None]


OWN_GROUP = """
    import os, time, torch, torch.distributed as dist
    from pretend_device import DEVICE

    rank, attempt = int(os.environ["RANK"]), int(os.environ["NODEWISE_RUN_RESTARTS"])
    DEVICE.select("pretend:0")
    dist.init_process_group("pretend")
    group = dist.new_group()
    for step in range(16):
        if (rank, step) == (1, 15):
            time.sleep(500)
        DEVICE.compute(0.25)
        dist.all_reduce(DEVICE.place(torch.ones(1)), group=group)
        DEVICE.synchronize()
        print("step", step)
"""


def test_a_script_with_its_own_subgroup_is_seen_to_move_and_its_hung_host_is_blamed(shell):
    shell.write("job.py", OWN_GROUP)
    shell.env = plugged_into(shell.env)
    result = shell.run("nodewise run -n 2 --preload torch --stall-after 3 job.py", status=1)
    assert result.out.count("step 14") == 2
    assert re.search(r"The first cause: rank 1 on \S+ stalled \(in its own code", result.err), result.err


SLOW = """
    import os, torch, nodewise as nw
    from pretend_device import DEVICE

    job = nw.init()
    model = nw.prepare(torch.nn.Linear(2, 2))
    while not nw.broadcast(os.path.exists("named")):
        DEVICE.compute(0.1 * (1 + job.rank))
        model(torch.ones(2)).sum().backward()
        DEVICE.synchronize()
"""


def test_a_device_that_is_twice_as_slow_is_named(shell):
    shorten(shell, "nodewise._watch.stragglers", "_INTERVAL", 1)
    shell.write("job.py", SLOW)
    shell.env = plugged_into(shell.env)
    job = shell.start("exec nodewise run -n 2 --preload torch job.py")
    wait_for(lambda: "nodewise:" in job.err)
    (shell.folder / "named").touch()
    assert re.fullmatch(
        r"nodewise: rank 1 on \S+ is \S+ slower .* Its compute takes longer.\n", job.wait().err
    )


def test_after_a_tie_spawn_names_no_rank():
    tie = Death("node1", 0, trace="ranks 0, 1 stalled", is_stall=True, is_tie=True)
    with pytest.raises(nw.RankLost) as caught:
        _values(AttemptResult(hosts=["node1", "node2"], deaths=[tie]))
    assert (caught.value.rank, caught.value.host) == (None, None)
