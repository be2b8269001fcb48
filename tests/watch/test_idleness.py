"""Hangs where no progress is due, and the work that must not be taken for one."""

import math
import re
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from nodewise import NodewiseError
from nodewise._jobs import record
from nodewise._recovery import saves
from nodewise._watch import limits, progress, sampler, watcher
from nodewise._watch.effort import Efforts, Usage
from nodewise._watch.progress import OTHERS, Sample

STILL = Sample()
SPINS = Sample(in_torch=True, runs_ahead=True)


@pytest.mark.parametrize(
    ("sample", "each_second", "is_work"),
    [
        (STILL, Usage(), False),
        (STILL, Usage(cpu=0.015, moved=1500), False),  # the polls and beats of its threads
        (STILL, Usage(cpu=0.05), True),
        (STILL, Usage(moved=50_000), True),
        (STILL, Usage(moved=1, moved_by_script=1), True),
        (Sample(saves=1, pauses=1), Usage(moved=1, moved_by_script=1), False),
        (Sample(state=OTHERS), Usage(moved=1, moved_by_script=1), False),
        (Sample(state=OTHERS), Usage(cpu=1), True),
        (SPINS, Usage(cpu=1), False),
        (SPINS, Usage(cpu=1, moved=10**6), True),
        (Sample(is_device_late=True), Usage(), True),
        (STILL, Usage(has_remote_work=True), True),
    ],
)
def test_what_counts_as_work(sample, each_second, is_work):
    efforts, counts = Efforts(1800), []
    for now in range(0, 20 * 1800, 30):
        efforts.update(Usage(*(now * rate for rate in each_second[:3]), each_second[3]), sample, 30)
        counts.append(efforts.count)
    if is_work:
        assert all(earlier < later for earlier, later in zip(counts, counts[55:], strict=False))
    else:
        assert counts[-1] == 0


def ended_after(monkeypatch, limit, samples, *, is_working=False):
    """The seconds until the watcher ends the job, and whom it blames."""
    now = [0.0]
    monkeypatch.setattr(watcher, "AwakeClock", lambda _: lambda: now[0])
    judge = watcher.Watcher(limit, record.Writer(None), 0, print)
    for now[0] in range(10, 8000, 10):
        for rank, sample in enumerate(samples):
            judge.samples[rank] = sample._replace(efforts=now[0] * is_working)
        stall = judge.look(lambda: 0)
        if stall and stall.is_fatal:
            return now[0] - 10, stall.ranks
    return None


WAITS = Sample(ticks=1, state=OTHERS)
STEPS = Sample(ticks=1, has_stepped=True)


@pytest.mark.parametrize(
    ("limit", "samples", "end"),
    [
        (None, [WAITS, STEPS], (1800, [1])),
        (None, [WAITS, STILL], (1800, [1])),
        (None, [STILL], (1800, [0])),
        (60, [WAITS, STILL], (60, [1])),
        (3600, [WAITS, STILL], (3600, [1])),
        (math.inf, [WAITS, STEPS], None),
        (60, [WAITS, STEPS._replace(pauses=1, saves=1)], (60, [1])),
        (60, [WAITS, STEPS._replace(pauses=1, announced=1)], (1800, [1])),
        (60, [WAITS, STEPS._replace(pauses=1)], None),
        (60, [WAITS._replace(has_finished=True), STEPS._replace(has_finished=True)], (60, [1])),
        (60, [STEPS._replace(is_stopped=True)] * 2, None),
    ],
)
def test_when_an_idle_job_is_ended(monkeypatch, limit, samples, end):
    assert ended_after(monkeypatch, limit, samples) == end


def test_only_a_limit_that_the_user_has_set_ends_a_rank_that_works_in_a_step(monkeypatch):
    assert ended_after(monkeypatch, None, [WAITS, STEPS], is_working=True) is None
    assert ended_after(monkeypatch, 60, [WAITS, STILL], is_working=True) is None
    assert ended_after(monkeypatch, 60, [WAITS, STEPS], is_working=True) == (60, [1])


def test_a_rank_that_spins_while_it_starts_torchs_group_is_idle(monkeypatch):
    monkeypatch.setattr(progress, "_own", progress._Own())
    counts = []
    for file in "train.py", "torch/distributed/distributed_c10d.py":
        frame = eval(compile("__import__('sys')._getframe()", file, "eval"))
        monkeypatch.setattr(sampler, "main_thread_frame", lambda frame=frame: frame)
        sampler._Sampler()._look(SimpleNamespace(is_initialized=lambda: False), 0.1)
        efforts = Efforts(1800)
        for now in 0, 30:
            efforts.update(Usage(cpu=now), progress.own(), 30)
        counts.append(efforts.count)
    assert counts == [1, 0]


@pytest.mark.parametrize(
    ("folder", "words"), [("", "saved nothing new"), ("runs", "requeued at its time limit")]
)
def test_a_job_with_checkpoints_of_its_own_is_not_told_that_it_has_none(monkeypatch, folder, words):
    now, time_left = [0.0], Future()
    time_left.set_result(120)
    monkeypatch.setenv(saves.FOLDER, folder)
    monkeypatch.setattr(watcher, "AwakeClock", lambda _: lambda: now[0])
    monkeypatch.setattr(watcher, "in_background", lambda *_: time_left)
    judge = watcher.Watcher(None, record.Writer(None), 0, print)
    judge.samples[0] = STEPS
    stalls = []
    for now[0] in range(10, 200, 10):
        stalls.append(judge.look(lambda: 0))
        judge.warn_of_the_end()
    [stall] = filter(None, stalls)
    assert words in stall.message and not stall.is_fatal


def test_the_limit_may_be_off(monkeypatch):
    assert limits.parse("off", "it") == limits.check("off", "it") == math.inf
    monkeypatch.setenv("NODEWISE_STALL_AFTER", "Off ")
    assert (limits.stall_limit(), limits.stall_limit(5)) == (math.inf, 5)
    for word in "0", "never", "nan", "":
        with pytest.raises(NodewiseError, match="or off"):
            limits.parse(word, "--stall-after")


HANGS = """
    import atexit, subprocess, sys, time, nodewise as nw
    from nodewise._watch import progress

    where, rank = sys.argv[1], nw.detect().rank
    nw.barrier()
    if (where, rank) == ("start", 1):
        time.sleep(500)
    if (where, rank) == ("child", 1):
        work = "import time\\nend = time.time() + 7\\nwhile time.time() < end: sum(range(10**5)), time.sleep(0.01)"
        subprocess.run([sys.executable, "-c", work])
    if (where, rank) == ("executor", 1):
        with nw.alone(), nw.Executor(workers_per_node=1) as executor:
            executor.submit(time.sleep, 7).result()
    for step in range(4):
        nw.should_stop()
        nw.barrier()
    if (where, rank) == ("save", 1):
        with progress.saving:
            time.sleep(500)
    nw.barrier()
    if (where, rank) == ("exit", 1):
        atexit.register(time.sleep, 500)
    if (where, rank) == ("last", 0):
        for part in range(14):
            print(part, flush=True)
            time.sleep(0.5)
"""


@pytest.mark.parametrize("launcher", ["nodewise run -n 2", "by_hand"])
def test_a_hang_at_the_start_in_a_save_or_at_exit_is_ended_and_work_is_not(shell, launcher):
    shell.write("job.py", HANGS)
    shell.run(
        f"""
        export NODEWISE_STALL_AFTER=4
        by_hand() {{
          export WORLD_SIZE=2 NODEWISE_RENDEZVOUS=file://$PWD/meet-$2
          RANK=1 python "$@" & RANK=0 python "$@" && wait $!
        }}
        for where in start save exit child executor last; do
          ({launcher} job.py $where && echo well || echo badly) &> $where.log &
        done
        wait
        """
    )
    logs = {path.stem: path.read_text() for path in shell.folder.glob("*.log")}
    for where, doing in ("start", "in its own code"), ("save", "saving"), ("exit", "on its way out"):
        assert re.search(rf"rank 1 on \S+ stalled \({doing}.*no CPU, device or disk", logs[where]), logs[
            where
        ]
        assert "badly" in logs[where]
    for where in "child", "executor", "last":
        assert "well" in logs[where] and "stalled" not in logs[where], logs[where]


def test_sending_and_receiving_are_progress(shell):
    shell.write(
        "job.py",
        """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        pair, value = dist.new_group([0, 1]), torch.zeros(1)
        for _ in range(3):
            dist.all_reduce(value)
            time.sleep(0.3)
        for _ in range(25):
            time.sleep(0.3)
            dist.recv(value, 0, pair) if dist.get_rank() else dist.send(value, 1, pair)
        dist.barrier()
        del pair
        dist.destroy_process_group()  # Without it, gloo now and then aborts the process at exit.
        """,
    )
    assert "stalled" not in shell.run("nodewise run -n 2 --preload torch --stall-after 4 job.py").err


def test_sigterm_ends_a_script_that_hangs_at_exit(shell):
    shell.write(
        "job.py",
        """
        import atexit, time, nodewise as nw
        nw.should_stop()
        atexit.register(lambda: (open("leaving", "w").close(), time.sleep(500)))
        """,
    )
    shell.run("python job.py & wait_for test -e leaving; kill $!; wait $!", status=143)
