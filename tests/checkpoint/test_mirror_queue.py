"""What a mirror costs, how long it is waited for, and the note of a commit in the job's comment."""

import os
import sys
import threading
import time
import types
from pathlib import Path

import pytest
from checkpoint.toys import Toy, cut, home, steps_in
from harness import wait_for

import nodewise as nw
from nodewise._checkpoint.protocol import belonging, marker
from nodewise._checkpoint.storage.disk import Disk
from nodewise._checkpoint.storage.manifest import Name
from nodewise._collective import session
from nodewise._schedulers.errors import SchedulerMissing, SchedulerSilent
from nodewise._schedulers.jobs import OwnJob


def test_ranks_send_nothing_while_a_copy_waits_for_its_time(jobs, tmp_path):
    def job(rank):
        toy = Toy(tmp_path / "run", rank, mirror=tmp_path / "mirror").save(1)
        toy.start_saving(2)
        nw.Checkpoints.read(tmp_path / "run")
        nw.barrier()
        rounds = session.current().tree.latest
        before = rounds["mirror-0"]
        time.sleep(1.2)
        assert rounds["mirror-0"] == before and steps_in(tmp_path / "mirror") == [1]
        nw.barrier()

    jobs.run(job, 2)
    assert steps_in(tmp_path / "mirror") == [1, 2]


def test_a_milestone_reads_no_more_manifests_for_all_the_earlier_ones(jobs, tmp_path):
    def job(rank):
        reads = []
        read = Disk.manifest
        Disk.manifest = lambda disk, name: reads.append(name) or read(disk, name)
        toy = Toy(tmp_path / "run", mirror=tmp_path / "mirror", keep_every=1, size=2)
        counts = []
        for step in range(1, 21):
            reads.clear()
            toy.save(step)
            counts.append(len(reads))
        return counts

    (counts,) = jobs.values(job, 1)
    assert max(counts) <= 8 and steps_in(tmp_path / "mirror") == list(range(1, 21))


def test_an_old_milestone_that_is_cut_in_the_mirror_is_copied_again_while_the_run_goes_on(jobs, tmp_path):
    def job(rank):
        toy = Toy(tmp_path / "run", mirror=tmp_path / "mirror", keep_every=1).save(1).save(2).save(3)
        cut(home(tmp_path / "mirror", 2) / "main.safetensors")
        toy.save(4).save(5).save(6)
        return nw.Checkpoints.read(tmp_path / "mirror", 2)["notes"]

    assert jobs.values(job, 1) == [{"step": 2}]


def test_a_save_does_not_touch_a_mirror_that_may_hang(jobs, tmp_path):
    def job(rank):
        toy, touched = Toy(tmp_path / "run", rank, mirror=tmp_path / "slow-mount"), []
        toy.resume()

        def watch(frame, event, callee):
            if event != "c_call" or callee.__module__ != "posix" or callee is os.fspath:
                return
            if "slow-mount" in str(frame.f_locals):
                touched.append(callee.__name__)

        sys.setprofile(watch)  # It sees only the script's own thread.
        toy.start_saving(1)
        toy.start_saving(2)
        sys.setprofile(None)
        return {*touched} & {"stat", "lstat", "listdir", "scandir", "open"}

    assert jobs.values(job, 1) == [set()]


def test_a_first_save_with_no_resume_goes_on_while_the_mirror_hangs(jobs, tmp_path):
    def earlier(rank):
        Toy(tmp_path / "run", rank, mirror=tmp_path / "mirror").save(1)

    def job(rank):
        toy, go = Toy(tmp_path / "run", rank, mirror=tmp_path / "mirror"), threading.Event()

        def hanging(call):
            def hang(first, *rest):
                if str(first).endswith("/mirror"):
                    go.wait()
                return call(first, *rest)

            return hang

        Disk.names, belonging.refuse_foreign = hanging(Disk.names), hanging(belonging.refuse_foreign)
        belonging._MIRROR_ANSWERS_WITHIN = 0.01
        toy.start_saving(2)
        toy.checkpoints._saver.wait()
        committed = steps_in(tmp_path / "run")
        nw.barrier()
        go.set()
        toy.checkpoints.wait()
        return 2 in committed, nw.Checkpoints.read(tmp_path / "mirror")["notes"]

    jobs.values(earlier, 2)
    assert jobs.values(job, 2) == [(True, {"step": 2})] * 2


@pytest.mark.parametrize("hangs_in", ["the copy", "the last look"])
def test_a_wait_for_a_hung_mirror_ends_at_its_deadline_and_clears_nothing(jobs, tmp_path, memory, hangs_in):
    def job(rank):
        toy = Toy(memory / "ab"[rank], rank, mirror=tmp_path / "mirror").save(1)
        names, go = Disk.names, threading.Event()

        def hanging(disk, folder=""):
            if disk.folder.name == "mirror":
                go.wait()
            return names(disk, folder)

        nw.barrier()
        Disk.names = hanging
        if hangs_in == "the copy":
            toy.start_saving(2)
        mirror = toy.checkpoints._folder.mirror
        mirror.close_for_requeue(deadline=time.monotonic() + 0.2)
        nw.barrier()
        go.set()
        mirror.flush()
        mirror._queue.flush(
            0
        ).done.wait()  # The thread takes requests in order, so it has then done all its work.
        nw.barrier()

    first, _ = jobs.run(job, 2)
    assert "The time for the copy ran out" in first.warnings[0]
    assert steps_in(memory / "a") == steps_in(memory / "b") == steps_in(tmp_path / "mirror")


def test_a_scheduler_that_is_silent_once_still_gets_the_note(monkeypatch, said):
    answers = [SchedulerSilent("no answer"), SchedulerSilent("no answer"), "mine", SchedulerMissing("gone")]
    comments = []

    def comment(job):
        answer = answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    queue = types.SimpleNamespace(comment=comment, set_comment=lambda job, text: not comments.append(text))
    scheduler = types.SimpleNamespace(own_job=lambda: OwnJob("7", "7"), queue=lambda: queue)
    monkeypatch.setattr(marker, "current", scheduler)
    monkeypatch.setattr(marker, "_commits", marker._Commits())
    monkeypatch.setattr(marker, "_PAUSE", 0.01)
    marker.note(Path("/run"), Name(4, 200, "0123abcd"), soon=True)
    wait_for(lambda: comments)
    assert comments[0].startswith("mine ") and marker.mark_in(comments[0], Path("/run")) == (4, 200)
    marker.note(Path("/run"), Name(5, 300, "0123abcd"), soon=True)
    wait_for(lambda: "nodewise-marker" not in [thread.name for thread in threading.enumerate()])
    assert said().count("Cannot note") == 1
