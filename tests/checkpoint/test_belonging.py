"""Whose a checkpoint is: which run's, which user's, and which task's."""

import json
import os
import shutil
import stat
import threading
import types
from pathlib import Path

import pytest
from checkpoint.toys import Toy
from harness import wait_for

import nodewise as nw
from nodewise._checkpoint.storage import manifest, scratch


def committed(folder):
    return [int(path.parent.name.split("-")[2]) for path in sorted(Path(folder).glob("*/manifest.json"))]


def crash_after(jobs, folder, mirror, *, start="/"):
    """Leaves step 5 in the mirror, and step 6 only in the folder."""

    def job(rank):
        os.chdir(start)
        toy = Toy(folder, mirror=mirror)
        toy.resume()
        toy.save(5).start_saving(6)
        nw.Checkpoints.read(folder)
        os._exit(0)

    jobs.run(job, 1)


def carry_on(jobs, folder, mirror, *, start="/"):
    """Resumes, and saves the next step. The outcome's value is the step that was resumed."""

    def job(rank):
        os.chdir(start)
        toy = Toy(folder, mirror=mirror, keep=1)
        step = toy.resume()
        toy.save(step + 1)
        return step

    return jobs.outcomes(job, 1)[0]


def test_another_projects_checkpoints_in_memory_are_not_resumed_copied_or_deleted(jobs, tmp_path, memory):
    first, second = tmp_path / "a", tmp_path / "b"
    first.mkdir()
    second.mkdir()
    crash_after(jobs, memory, "runs", start=first)
    outcome = carry_on(jobs, memory, "runs", start=second)
    assert outcome.value == 0 and "belongs to another run" in outcome.warnings[0]
    jobs.run(lambda rank: Toy(memory, mirror=tmp_path / "unresumed", keep=1).save(1, 2) and None, 1)
    assert committed(second / "runs") == [1] and committed(tmp_path / "unresumed") == [2]
    assert committed(memory) == [5, 6]
    assert carry_on(jobs, memory, None, start=second).value == 0
    outcome = carry_on(jobs, memory, first / "runs", start=first)
    assert outcome.value == 6 and committed(memory) == [1]


def test_runs_of_one_process_that_share_a_folder_each_fill_their_own_mirror(jobs, tmp_path, memory):
    def job(rank):
        toys = [Toy(memory / "ab"[rank], rank, mirror=tmp_path / name, keep=1) for name in "xy"]
        assert [toy.resume() for toy in toys] == [0, 0]
        for step in (1, 2, 3, 4):
            toys[step % 2].save(step)
        assert [toy.resume() for toy in toys] == [4, 3]

    jobs.run(job, 2)
    assert (committed(tmp_path / "x"), committed(tmp_path / "y"), os.listdir(memory)) == ([4], [3], [])


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_mirror_that_was_moved_is_the_same(jobs, tmp_path, memory, in_memory):
    folder = memory / "run" if in_memory else tmp_path / "run"
    crash_after(jobs, folder, tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    outcome = carry_on(jobs, folder, tmp_path / "new")
    assert (outcome.value, outcome.warnings, os.listdir(memory)) == (6, [], [])


def test_a_crash_before_the_first_upload_resumes_under_any_spelling(jobs, tmp_path, memory):
    memory = memory / "run"

    def job(rank):
        toy = Toy(memory, mirror=tmp_path / "mount/run")
        toy.resume()
        (tmp_path / "mount").touch()
        toy.start_saving(5)
        nw.Checkpoints.read(memory)
        os._exit(0)

    jobs.run(job, 1)
    (tmp_path / "mount").unlink()
    (tmp_path / "link").symlink_to(tmp_path)
    assert carry_on(jobs, memory, "link/mount/./run/", start=tmp_path).value == 5


def test_a_first_upload_that_fails_at_its_commit_is_not_taken_for_a_deleted_mirror(jobs, tmp_path, memory):
    def job(rank):
        from nodewise._checkpoint.protocol.upload import Uploader

        Uploader._commit = lambda *_: os.stat(tmp_path / "gone")
        toy = Toy(memory / "run", mirror=tmp_path / "mirror")
        toy.resume()
        with pytest.raises(nw.NodewiseError, match="is not in the mirror"):
            toy.save(5)
        os._exit(0)

    jobs.run(job, 1)
    shutil.rmtree(next((tmp_path / "mirror").glob("0*")))
    assert carry_on(jobs, memory / "run", tmp_path / "mirror").value == 5


@pytest.mark.parametrize("fetched", [False, True])
def test_a_mirror_that_was_emptied_brings_back_no_leftovers_from_memory(jobs, tmp_path, memory, fetched):
    mirror, folder = tmp_path / "mirror", memory / "a"
    crash_after(jobs, folder, mirror)
    if fetched:
        folder = memory / "b"
        jobs.run(lambda rank: Toy(folder, mirror=mirror).resume() and os._exit(0), 1)
    for home in mirror.glob("0*"):
        shutil.rmtree(home)
    outcome = carry_on(jobs, folder, mirror)
    assert outcome.value == 0 and "was deleted or moved" in outcome.warnings[0]
    assert carry_on(jobs, folder, mirror).value == 1 and committed(mirror) == [2]


def test_a_lasting_folder_gains_and_loses_a_mirror_but_is_refused_with_another(jobs, tmp_path):
    folder, mirror = tmp_path / "run", tmp_path / "mirror"
    assert carry_on(jobs, folder, None, start=tmp_path).value == 0
    assert carry_on(jobs, folder, mirror).value == 1
    shutil.rmtree(mirror)
    assert carry_on(jobs, folder, mirror).value == 2 and committed(mirror) == [3]
    error = carry_on(jobs, folder, tmp_path / "other").error
    assert isinstance(error, nw.NodewiseError) and "into this mirror" in str(error)
    shutil.copytree(folder, tmp_path / "other")
    assert carry_on(jobs, folder, tmp_path / "other").value == 3
    assert carry_on(jobs, folder, None).value == 4


def test_a_disk_left_from_before_a_fresh_start_gives_way_to_the_new_mirror(jobs, tmp_path):
    crash_after(jobs, tmp_path / "a", tmp_path / "mirror")
    shutil.rmtree(tmp_path / "mirror")
    assert carry_on(jobs, tmp_path / "b", tmp_path / "mirror").value == 0
    assert carry_on(jobs, tmp_path / "a", tmp_path / "mirror").value == 1


def test_a_checkpoint_that_names_no_series_is_any_runs(jobs, tmp_path, memory):
    memory = memory / "run"
    crash_after(jobs, memory, tmp_path / "mirror")
    for path in memory.glob("*/manifest.json"):
        stored = manifest.decode(path.read_bytes())
        assert str(tmp_path) not in json.dumps(stored.origin)
        for field in ("series", "mirror", "start"):
            del stored.origin[field]
        path.write_bytes(manifest.encode(stored))
    assert carry_on(jobs, memory, tmp_path / "other").value == 6


def test_clearing_removes_only_what_a_dead_reader_had_fetched(tmp_path):
    kept = [".loading-mine/main.safetensors", ".loading-0123abcd/notes.txt"]
    for file in [*kept, ".loading-4567abcd/000001-step-1-0123abcd/main.safetensors"]:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    scratch.remove_abandoned(tmp_path)
    assert all((tmp_path / file).exists() for file in kept) and len(os.listdir(tmp_path)) == 2


def test_clearing_removes_a_folder_that_any_attempt_made_and_never_the_users_own(jobs, tmp_path, memory):
    (memory / "users").mkdir()
    for name in "users", "ours":
        crash_after(jobs, memory / name, tmp_path / name)
        assert carry_on(jobs, memory / name, tmp_path / name).value == 6
    assert list(memory.rglob("*")) == [memory / "users"]


def test_where_everyone_can_write_folders_are_private(memory):
    memory.chmod(0o1777)
    Toy(memory / "run").save(1)
    assert stat.S_IMODE((memory / "run").stat().st_mode) == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_where_everyone_can_write_another_users_folder_is_refused_and_a_teams_is_not(memory, tmp_path):
    Toy(memory / "run").save(1)
    memory.chmod(0o1777)
    os.chown(memory / "run", 12345, 12345)
    for use in (Toy(memory / "run").resume, lambda: Toy(tmp_path, mirror=memory / "run").save(2)):
        with pytest.raises(nw.NodewiseError, match="another user"):
            use()
    assert nw.Checkpoints.read(memory / "run")["notes"] == {"step": 1}
    os.chown(memory / "run", 12345, os.getegid())
    (memory / "run").chmod(0o2770)
    assert Toy(memory / "run").resume() == 1


def test_a_job_of_one_node_that_saves_only_to_memory_is_warned(jobs, tmp_path, memory):
    def job(rank):
        from nodewise._checkpoint import saver

        saver.current = types.SimpleNamespace(own_job=lambda: "7")
        Toy(memory / "alone").save(1, 2)
        Toy(memory / "mirrored", mirror=tmp_path / "mirror").save(1)
        Toy(tmp_path / "lasting").save(1)

    (warning,) = jobs.run(job, 1)[0].warnings
    assert f"{memory}/alone" in warning and "Give a mirror" in warning


def test_a_script_may_end_right_after_save_where_python_then_starts_no_thread(jobs, tmp_path):
    """That is how Python 3.12.0 to 3.12.2 behave."""

    def job(rank):
        start = threading.Thread.start

        def refuse(thread):
            if threading.current_thread() is not threading.main_thread():
                raise RuntimeError("can't create new thread at interpreter shutdown")
            start(thread)

        threading.Thread.start = refuse
        toy = Toy(tmp_path / "run", mirror=tmp_path / "mirror", keep=1, size=2**18)
        toy.start_saving(1)
        wait_for(lambda: committed(tmp_path / "mirror") == [1])
        toy.start_saving(2)

    jobs.run(job, 1)
    assert committed(tmp_path / "mirror") == committed(tmp_path / "run") == [2]


def test_a_task_is_done_when_its_saves_are_committed_and_mirrored(shell, tmp_path, memory):
    shell.write(
        "job.py",
        """
        import os, pathlib, sys, time
        import nodewise as nw
        from nodewise._tasks.workers import process

        memory = pathlib.Path(sys.argv[1])

        def train(name):
            import torch

            kept = vars(torch).setdefault("kept", {})  # A module lasts from task to task.
            if name.startswith("look"):
                manifests = pathlib.Path().glob("runs/*/*/manifest.json")
                return sorted(path.parts[1] + path.parts[2][11:13] for path in manifests), os.listdir(memory)
            state, mirror = {"w": torch.zeros(4)}, "file/run" if name == "unmirrored" else f"runs/{name}"
            if name not in kept:
                folder = "file/run" if name == "unsaved" else memory / name
                kept[name] = nw.Checkpoints(folder, state, mirror=mirror, keep=1), iter(range(1, 9))
            checkpoints, steps = kept[name]
            if name == "slow":
                os.fsync = lambda descriptor: time.sleep(0.03)
            checkpoints.save(next(steps))
            if name in ("fine", "raises"):
                checkpoints.save(next(steps))
            if name == "raises":
                raise KeyError(name)
            return name

        if __name__ == "__main__":
            pathlib.Path("file").touch()
            assert process._EXIT_SECONDS
            process._EXIT_SECONDS = 0.03  # A worker has this long to exit, and the last task's save takes far longer.
            with nw.Executor(workers_per_node=1, retries=0) as pool:
                def run(name):
                    return pool.submit(train, name)

                assert run("fine").result() == "fine"
                assert run("look").result() == (["fine-2"], [])
                assert run("fine").result() == "fine"
                assert isinstance(run("raises").exception(), KeyError)
                assert run("look").result() == (["fine-4", "raises-2"], [])
                assert "Cannot save step 1" in str(run("unsaved").exception())
                assert "is not in the mirror" in str(run("unmirrored").exception())
                assert run("look").result()[1] == ["unmirrored"]
                last = run("slow")
            assert last.result() == "slow" and list(pathlib.Path("runs/slow").glob("*/manifest.json"))
        """,
    )
    shell.run(f"python job.py {memory}")
