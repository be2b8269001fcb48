"""When restarts stop, and how they come to be quick."""

import re
import signal
import types

import pytest

from nodewise._launch.agent.counters import counters_in
from nodewise._launch.diagnosis import Death
from nodewise._launch.repeats import Streak
from nodewise._launch.result import AttemptResult


def failure(trace="ValueError", counters="", code=1, death=None, **position):
    deaths = [Death("a", 0, code, trace, counters=counters, **(death or {}))]
    return AttemptResult(hosts=["a"], deaths=deaths, **position)


def killed(number, **position):
    return failure("", None, -number, **position)


AT_57 = failure(resumed=50, marks=7)


@pytest.mark.parametrize(
    ("results", "count"),
    [
        ([failure()] * 3, 3),
        ([failure(resumed=0, saved=50, marks=57), AT_57, AT_57], 3),
        ([AT_57, AT_57, failure(resumed=50, marks=8)], 1),
        ([AT_57, AT_57, failure("KeyError", resumed=50, marks=7)], 1),
        ([failure(resumed=step, saved=step + 10, marks=12) for step in (0, 10, 20)], 1),
        ([failure(resumed=50, saved=50, marks=7)] * 3, 3),
        ([failure(has_saved=True)] * 3, 1),
        ([failure(counters=f"step={step}") for step in (10, 20, 30)], 1),
        ([failure(stamp=stamp) for stamp in "abc"], 1),
        ([failure(f"<Thing at {address:#x}>") for address in (10, 20, 30)], 3),
        ([killed(signal.SIGKILL, resumed=5)] * 3, 0),
        ([killed(signal.SIGSEGV, resumed=5)] * 3, 3),
        ([killed(signal.SIGSEGV)] * 3, 0),
        ([failure(death={"is_divergence": True})] * 3, 0),
        ([failure(death={"is_nodes_fault": True, "node": node}) for node in "abc"], 1),
    ],
)
def test_which_failures_are_the_same(results, count):
    streak = Streak()
    for result in results:
        streak = streak.after(result)
    assert streak.count == count


def test_the_same_error_at_the_same_step_stops_the_job_and_one_that_moves_on_does_not(shell):
    shell.write(
        "job.py",
        """
        import os, sys, nodewise as nw
        from probe import report

        case, attempt = sys.argv[1], nw.detect().restart_count
        report(case=case)
        if case == "diverges":
            error = nw.Diverged("The weights are not finite.")
            error.why_final = "it has diverged again." if attempt == 3 else None
            raise error
        start = 3 * attempt * (case == "leaks")  # as from a checkpoint of its own
        for step in range(start, 13):
            nw.barrier()
            if step == start + 3:
                raise MemoryError
        """,
    )
    assert "the same step 3 times" in shell.run("nodewise run --restarts 9 job.py bug", status=1).err
    assert "diverged again" in shell.run("nodewise run --restarts 9 job.py diverges", status=1).err
    shell.run("nodewise run --restarts 9 job.py leaks")
    assert [len(shell.reports(case=case)) for case in ("bug", "diverges", "leaks")] == [3, 4, 5]


def plain_loop(done):
    for t in range(done, 99):
        raise MemoryError(t is None)


def pair_loop(done):
    for n, _ in enumerate("abc", done):
        raise MemoryError(n is None)


def while_loop(done):
    n, done = done, None
    while True:
        n += 1
        raise MemoryError


def in_an_object(done):
    trainer = types.SimpleNamespace(global_step=done)
    raise MemoryError(trainer is None)


def in_a_dict(done):
    state = {"step": done}
    raise MemoryError(state is None)


def no_counter(done):
    job = types.SimpleNamespace(restart_count=done, pid=done)
    raise MemoryError(job is None)


@pytest.mark.parametrize("loop", [plain_loop, pair_loop, while_loop, in_an_object, in_a_dict, no_counter])
def test_a_script_that_has_moved_on_is_told_by_its_counters_wherever_it_keeps_them(loop):
    def after(done):
        with pytest.raises(MemoryError) as caught:
            loop(done)
        return counters_in(caught.value)

    assert after(10) == after(10)
    assert (after(10) == after(20)) == (loop is no_counter)


def test_preload_refuses_a_module_that_reads_a_ranks_variables(shell):
    shell.write("job.py", "")
    shell.write("ranked.py", "import os\nrank = int(os.environ.get('RANK', 0))")
    shell.write("harmless.py", "import os\nhome, everything = os.getenv('HOME'), os.environ.copy()")
    assert "--preload ranked read RANK" in shell.run("nodewise run --preload ranked job.py", status=1).err
    shell.run("nodewise run --preload harmless job.py")


# A stand-in for torch, which shows who has imported it, and with what.
TORCH = """
    import multiprocessing, os, types
    importer, setting = os.getpid(), os.environ.get("SETTING")
    os.environ["SET_BY_TORCH"] = "1"
    cuda = types.SimpleNamespace(is_initialized=lambda: False)
    default_generator = types.SimpleNamespace(seed=lambda: None)
    open(f"imported-{importer}", "w").close()
"""


@pytest.mark.parametrize(("sets_from", "warm"), [(0, [0, 0, 0]), (2, [0, 1, 0]), (9, [0, 1, 1])])
def test_a_restart_has_torch_already_unless_a_library_sets_a_variable_first(shell, sets_from, warm):
    shell.write("torch.py", TORCH)
    shell.write(
        "job.py",
        f"""
        import glob, os, sys, nodewise as nw
        from probe import report, wait_for

        attempt = nw.detect().restart_count
        assert "torch" not in sys.modules and "SET_BY_TORCH" not in os.environ
        if attempt >= {sets_from}:
            os.environ.__setitem__("SETTING", "mine")  # Like a library's, it does not show in the source.
        import torch
        os.environ["LATER"] = "harmless"
        sys.stdout.reconfigure(encoding="utf-8")
        assert sys.modules["__mp_main__"] is sys.modules["__main__"] and not sys.stderr.seekable()
        assert torch.setting == os.environ.get("SETTING") and os.environ["SET_BY_TORCH"]
        report(is_warm=torch.importer != os.getpid(), agent=os.getppid(), said=input(), argv=sys.argv[1:])
        if {sets_from}:
            wait_for(lambda: len(glob.glob("imported-*")) > 1)
        if attempt < 2:
            os.kill(os.getpid(), 9)
        """.replace("input()", "os.read(0, 1).decode()"),
    )
    shell.run("echo abc | nodewise run --restarts 2 job.py 'an argument'")
    rows = shell.reports()
    assert [row["is_warm"] for row in rows] == warm
    assert [(row["said"], row["argv"]) for row in rows] == [(letter, ["an argument"]) for letter in "abc"]
    assert len({row["agent"] for row in rows}) == 1


@pytest.mark.parametrize("where", ["script", "module", "edit"])
def test_a_script_that_sets_a_variable_only_after_a_restart_is_not_run_twice(shell, where):
    setting = 'if nw.detect().restart_count: os.environ["SETTING"] = "mine"'
    shell.write("torch.py", TORCH)
    shell.write("settings.py", f"import os, nodewise as nw\n{setting}")
    shell.write(
        "job.py",
        f"""
        import os, pathlib, time, nodewise as nw
        os.mkdir(f"attempt{{nw.detect().restart_count}}")
        { {"script": setting, "module": "import settings", "edit": "pass"}[where] }
        import torch
        if not nw.detect().restart_count:
            time.sleep(1)
            if {where == "edit"}:
                script = pathlib.Path(__file__)
                script.write_text(script.read_text().replace("pass", "import settings", 1))
            os.kill(os.getpid(), 9)
        assert torch.setting == "mine"
        """,
    )
    shell.run("nodewise run --restarts 1 job.py")


def test_warm_ranks_train_and_draw_their_own_numbers(shell):
    shell.write(
        "job.py",
        """
        import os, sys, time
        is_warm = "sympy" in sys.modules  # torch's slow parts import it.
        from torch.nn import Linear
        import torch, nodewise as nw
        from probe import report

        job = nw.init()
        report(draw=torch.rand(1).item(), is_warm=is_warm)
        model = nw.prepare(Linear(2, 2))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        nw.barrier()
        if not is_warm:
            time.sleep(2)
            os.kill(os.getpid(), 9)
        """,
    )
    err = shell.run("nodewise run -n 2 --restarts 3 job.py", limit=240).err
    rows = shell.reports()
    assert [row["is_warm"] for row in rows[-2:]] == [True, True] and not re.search("Traceback|Warning", err)
    assert len({row["draw"] for row in rows}) == len(rows)
