"""A run's last line and `nodewise status` give the same figures."""

import pickle
import re
import time

import pytest

import nodewise as nw
from nodewise._tasks.fingerprint.reach import track
from nodewise._tasks.journal import records
from nodewise._tasks.journal.resume import Journal
from nodewise._tasks.journal.writer import JournalWriter
from nodewise._tasks.messages import DONE, Report, Slots
from nodewise._tasks.reporting import history, progress
from nodewise._tasks.statistics import Statistics


class ByHand(Statistics):
    """Its clock is set by the test."""

    now = 0.0


def play(folder, jobs):
    """Records a run of jobs that have one worker of two threads. Each has its arrival, its task's end and its own."""
    statistics = ByHand()
    journal = Journal(folder, track(abs, None, "1", True), None, statistics)
    assert journal.begin()
    events = [(when, number) for number, job in enumerate(jobs) for when in set(job)]
    for now, number in sorted(events):
        joined, finished, left = jobs[number]
        statistics.now = now
        outcomes = []
        if now == finished:
            outcomes.append((number, DONE, 0, joined, finished - joined, pickle.dumps(number), 0))
        report = Report(Slots(f"node{number}", 2, [""]), now, outcomes, ended=now == left, name=str(number))
        pool = statistics.add(report)
        if outcomes:
            journal.record(pool, [(number, number, bytes([number]) * 16, b"")], outcomes)
            statistics.succeeded += 1
        journal.beat()
    journal.close("finished")
    return statistics


def without_times(folder):
    """Rewrites the journal as a release wrote it, with no word of when its pools came and went."""
    path = folder / "run-0001.journal"
    bodies = []
    for kind, _, body in records.read(path):
        if kind in (records.NODE, records.PROGRESS):
            facts = records.facts(body)
            for name in "joined", "left", "first", "last", "core_seconds":
                facts.pop(name, None)
            body = records.note(kind, facts)
        bodies.append(body)
    path.unlink()
    writer = JournalWriter(path, {})
    writer.append(bodies)
    writer.close()


def latest_run(folder):
    return history.describe(history.read(folder))["runs"][-1]


@pytest.mark.parametrize(
    ("jobs", "cores", "busy"),
    [
        ([(0, 10, 10), (15, 25, 25), (30, 40, 40), (40, 50, 50)], 2, 1.0),
        ([(0, 10, 40), (0, 40, 40)], 4, 50 / 80),
        ([(0, 40, 40), (30, 40, 40)], 4, 1.0),
    ],
    ids=["four jobs in turn", "one node waits for the other", "one job comes late"],
)
def test_cores_count_only_while_they_are_there(tmp_path, jobs, cores, busy):
    line = progress.summary(play(tmp_path, jobs))
    assert f"{cores} cores on {len(jobs)} nodes, {busy:.0%} busy" in line
    run = latest_run(tmp_path)
    assert (run["cores"], run["busy"]) == (cores, busy)
    without_times(tmp_path)
    assert latest_run(tmp_path) == run


def test_a_job_that_idles_before_it_leaves_lowers_the_share(tmp_path):
    assert "67% busy" in progress.summary(play(tmp_path, [(0, 10, 20), (30, 40, 40)]))
    assert latest_run(tmp_path)["busy"] == 0.6667


def test_a_try_that_was_repeated_counts_as_busy_in_both(tmp_path, capfd):
    def task(item):
        marker = tmp_path / f"tried {item}"
        if not marker.exists():
            marker.touch()
            time.sleep(0.05)
            raise ValueError(item)

    nw.map(task, range(3), resume=tmp_path / "run", version=1, retries=1, workers_per_node=1)
    said = int(re.search(r"(\d+)% busy", capfd.readouterr().err)[1])
    assert 100 * latest_run(tmp_path / "run")["busy"] == pytest.approx(said, abs=0.51)
    assert history.read(tmp_path / "run").runs[0].statistics.core_seconds >= 0.15
