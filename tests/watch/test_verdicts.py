"""The pure verdicts, and the job's record."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise import NodewiseError
from nodewise._jobs import record
from nodewise._recovery.spares import rearrange
from nodewise._watch.progress import OTHERS, Sample
from nodewise._watch.stalls import StallClock, behind
from nodewise._watch.stragglers import Stragglers

BUSY = Sample(has_stepped=True, ticks=9, issued=5)
WAITS = BUSY._replace(issued=6, in_torch=True)
IN_OURS = BUSY._replace(state=OTHERS)
SILENT = BUSY._replace(is_silent=True, in_torch=True)
STOPPED = SILENT._replace(is_stopped=True)
IN_ONCE = BUSY._replace(pauses=1)
DONE = BUSY._replace(has_finished=True)


@pytest.mark.parametrize(
    ("samples", "late"),
    [
        ([WAITS, BUSY, WAITS], [1]),
        ([IN_OURS, IN_OURS, BUSY], [2]),
        ([WAITS, SILENT, BUSY, WAITS], [1, 2]),
        ([WAITS, STOPPED._replace(issued=6)], [1]),
        ([BUSY._replace(issued=6), BUSY], [1]),  # a wait that torch does not show
        ([BUSY._replace(issued=6), SILENT], [1]),
        ([WAITS, WAITS._replace(issued=5)], [1]),
        ([WAITS, WAITS], [0, 1]),
        ([DONE, BUSY], [1]),
        ([DONE, DONE], []),
    ],
)
def test_who_is_behind(samples, late):
    assert behind(dict(enumerate(samples))) == late


@pytest.mark.parametrize(
    ("samples", "quiet", "waited"),
    [
        ([WAITS, BUSY], 100, 100),
        ([BUSY, BUSY], 100, 0),
        ([BUSY], 100, 0),
        ([DONE, BUSY], 0, 0),
        ([DONE, BUSY, WAITS], 100, 100),
        ([WAITS, WAITS], 100, 100),
        ([WAITS, IN_ONCE], 0, 0),
        ([WAITS, SILENT._replace(pauses=1)], 0, 0),
        ([WAITS, STOPPED._replace(pauses=1)], 100, 100),
        (
            [IN_OURS._replace(pauses=1), BUSY],
            100,
            100,
        ),  # the others' save does not excuse a rank that never came
        ([WAITS._replace(has_stepped=False), BUSY._replace(has_stepped=False)], 0, 0),
        ([STOPPED, STOPPED], 0, 0),
        ([DONE, DONE], 0, 0),
    ],
)
def test_when_the_clock_runs(samples, quiet, waited):
    clock = StallClock()
    for _ in range(101):
        clock.update(dict(enumerate(samples)), 1)
    assert (clock.quiet, clock.waited) == (quiet, waited)


def test_a_wait_that_the_job_has_got_over_is_usual_from_then_on():
    clock, unusual = StallClock(), []
    for ticks, seconds in enumerate([59, 170, 170, 600]):
        for passed in 0, seconds:
            clock.update({0: WAITS, 1: BUSY._replace(ticks=ticks)}, passed)
        unusual.append(clock.is_unusual(clock.waited))
    assert unusual == [False, False, False, True]


def stragglers(ranks, own, network=0.01, seconds=300):
    """Runs steps in which `own(rank, step)` gives the seconds for data and for compute."""
    finder, samples, found, now, step = Stragglers(), dict.fromkeys(range(ranks), BUSY), [], 0, 0
    while now < seconds:
        parts = [own(rank, step) for rank in samples]
        length = max(map(sum, parts)) + network
        for (rank, old), (data, compute) in zip(samples.items(), parts, strict=True):
            waited = old.torch_seconds + length - data - compute
            samples[rank] = old._replace(
                data=old.data + data,
                compute=old.compute + length - data,
                torch_seconds=waited,
                completed=step,
            )
        now, step = now + length, step + 1
        found += [(one.rank, one.cause, 30 <= now < 40) for one in finder.update(samples, length)]
    return found


def test_a_steadily_slow_rank_is_named_once_with_its_cause():
    assert stragglers(4, lambda rank, _: (0.01, 0.16 if rank == 2 else 0.1)) == [(2, "compute", True)]
    assert stragglers(2, lambda rank, _: (0.1 * rank, 0.1)) == [(1, "data", True)]


def test_unevenness_that_passes_or_costs_little_is_not_named():
    dice = random.Random(0)
    assert stragglers(4, lambda rank, _: (0, 0.14 if rank == 2 else 0.1)) == []
    assert stragglers(4, lambda *_: (0, dice.expovariate(10))) == []
    assert stragglers(4, lambda rank, step: (0, 50 if (rank, step % 500) == (0, 400) else 0.1)) == []
    assert stragglers(4, lambda rank, _: (0, 0.01 if rank == 2 else 0.002), network=0.1) == []


@given(st.integers(1, 6), st.integers(0, 3), st.sets(st.integers(0, 5)), st.sets(st.integers(0, 5)))
def test_survivors_keep_their_places_while_spares_last(count, spare_count, lost, doubtful):
    active, spares = list(range(count)), list(range(10, 10 + spare_count))
    layout = rearrange(active, spares, lost, doubtful)
    short = max(0, len(lost & set(active)) - spare_count)
    assert len(set(layout.active)) == count - short and not {*lost, *layout.spares} & set(layout.active)
    survivors = [node for node in active if node not in lost | doubtful]
    assert [node for node in layout.active if node in survivors] == survivors
    assert short or all(layout.active[node] == node for node in survivors)


def attempt(number, ranks):
    hosts, splits = [f"node{rank}" for rank in range(ranks)], [record.Split(1.5, 2.5, 3.5, 4.5)] * ranks
    return record.Attempt(requeue=0, restart=number, started=0, seen=1, hosts=hosts, splits=splits)


def test_the_record_is_bounded_and_keeps_the_newest(tmp_path):
    writer = record.Writer(tmp_path)
    writer.attempts += [attempt(number, 1024) for number in range(300)]
    for step in range(5000):
        record.add(writer.attempts[-1].saves, record.Save(step, step))
    writer.close()
    [path], attempts = tmp_path.iterdir(), record.read(tmp_path)
    assert path.stat().st_size <= record.LARGEST and len(attempts) == 300
    saves = attempts[-1].saves
    assert (len(attempts[-1].splits), saves[0].step, saves[-1].step) == (1024, 0, 4999) and len(saves) <= 500
    for number in range(record.MOST_FILES + 5):
        record.note_loss(tmp_path, record.event("lost", f"odd \udcff\x1b {number}"))
    assert len(list(tmp_path.iterdir())) == record.MOST_FILES
    assert record.read(tmp_path)[-1].cause.text == "odd \\udcff\\x1b 5"


def test_a_damaged_record_is_passed_over_and_a_newer_one_is_refused(tmp_path):
    for number, text in enumerate(["", "[1]", '{"version": 1, "attempts": [3]}', "[" * 10**5]):
        (tmp_path / f"record-0-{number}-a.json").write_text(text)
    assert record.read(tmp_path) == []
    (tmp_path / "record-0-9-a.json").write_text('{"version": 2}')
    with pytest.raises(NodewiseError, match="Upgrade"):
        record.read(tmp_path)


def test_a_survivor_corrects_a_writer_that_was_cut_off(tmp_path):
    writer = record.Writer(tmp_path)
    writer.attempts.append(only := attempt(0, 2))
    only.outcome, only.cause = "failed", record.event("lost", "node1 has not answered.", host="node1")
    writer.close()
    record.note_loss(tmp_path, record.event("lost", "Job 1 has lost node0.", host="node0"))
    assert [each.cause.host for each in record.read(tmp_path)] == ["node0"]


def test_a_job_runs_without_a_state_folder(shell):
    shell.write("job.py", "print('done')")
    assert shell.run("NODEWISE_HOME=/proc/none nodewise run job.py").out == "[rank 0] done\n"
