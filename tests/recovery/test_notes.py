"""The job's notes lie in the home, whose mount may hang."""

import threading

import pytest
from harness import wait_for

from nodewise._jobs import record, task_counts
from nodewise._recovery import hosts, notes, restarts, saves
from nodewise._tasks.reporting.progress import Progress
from nodewise._tasks.statistics import Statistics


@pytest.mark.timeout(120)
def test_a_home_that_hangs_holds_up_no_restart_save_or_running_map(scheduler, tmp_path, monkeypatch):
    scheduler.enter()
    monkeypatch.setattr(notes, "_writes", notes._Writes())
    monkeypatch.setattr(notes, "_LONGEST_WRITE", 0.01)
    monkeypatch.setattr(hosts, "_seen_lost", set())
    monkeypatch.setattr(saves, "_seen", saves._Seen())
    monkeypatch.setattr(task_counts, "_sums", task_counts._OwnSums())
    is_back = threading.Event()
    monkeypatch.setattr(record, "home", lambda: is_back.wait() and tmp_path)

    try:
        hosts.remember_to_avoid(["a"])
        hosts.remember_to_avoid(["b"])
        restarts.note(2)
        saves.note()
        statistics = Statistics(total=2, succeeded=1)
        progress = Progress(statistics, wanted=False)
        progress.tick()
        statistics.succeeded = 2
        progress.close()
        assert notes.is_held_up()
    finally:
        is_back.set()

    wait_for(notes._writes.last.done)
    assert not notes.is_held_up()
    assert hosts.to_avoid() == ["a", "b"]
    assert notes.find(notes.RESTARTS) == "0 0 2\n"
    assert saves.is_noted()
    assert task_counts.read("1") == (2, 2, 1)
