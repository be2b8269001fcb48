"""Lost and damaged disks, kills, exact resumes and requeues, on real nodes with their own disks."""

import re

import pytest

HEADER = """
import os, random, sys
from pathlib import Path
import torch
import nodewise as nw
from checkpoint.toys import *
from probe import report

LOCAL, phase = Path(os.environ["LOCAL_DIR"]), sys.argv[1]
rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])

def failure(action):
    try:
        action()
    except nw.NodewiseError as error:
        return str(error)
"""


def program(cluster, text):
    path = cluster.write("job.py", text)
    path.write_text(HEADER + path.read_text())


def column(cluster, name, /, **wanted):
    return [row[name] for row in cluster.reports(**wanted)]


def test_disks_that_hold_step_20_step_10_and_nothing(cluster):
    program(
        cluster,
        """
        toy = Toy(LOCAL / "run", rank, per_rank=False)
        if phase == "save":
            torch.manual_seed(rank)
            toy.save(10, 20)
            Toy(Path(os.environ["SHARED_DIR"]) / "run", rank).save(1)
        report(phase=phase, rank=rank, step=toy.resume(own=False), draw=torch.rand(1).item())
        """,
    )
    result = cluster.run("""
        srun -N3 python job.py save
        rm -r $DISKS_DIR/node1/run $DISKS_DIR/node3/run/*step-20*
        srun -N3 python job.py resume
    """)
    assert column(cluster, "step", phase="resume") == [20] * 3
    assert column(cluster, "draw", phase="resume") == column(cluster, "draw", phase="save")
    assert result.err.count("wipe local disks") == 1 and result.err.count("nodewise:") == 1


def test_other_nodes_a_lost_disk_and_pruning_in_the_order_of_saving(cluster):
    program(
        cluster,
        """
        toy = Toy(LOCAL / "run", rank, keep=2)
        start = toy.resume()
        toy.save(*([9, 10] if phase == "first" else [11, 5]))
        end = Toy(LOCAL / "run", rank).resume()
        report(phase=phase, rank=rank, host=os.uname()[1], steps=[start, steps_in(LOCAL / "run"), end])
        """,
    )
    script = """
        srun -N3 -w node[1-3] python job.py first
        rm -r $DISKS_DIR/node1/run
        srun -N3 -w node[2-4] python job.py second
    """
    cluster.run(script, nodes=4)
    assert column(cluster, "host", phase="second") == ["node2", "node3", "node4"]
    assert column(cluster, "steps", phase="second") == [[10, [11, 5], 5]] * 3


def test_a_kill_at_each_stage_of_a_save(cluster):
    """Each node forks one rank after another, and node 2's is killed one act later each time."""
    program(
        cluster,
        """
        import itertools
        from checkpoint.rig import finish_rank, start_rank
        nw.Checkpoints

        def job():
            toy = Toy(LOCAL / "run", rank, keep=1)
            start = toy.resume()
            report(number=number, rank=rank, start=start)
            toy.save(start + 1)
            nw.barrier()
            acts = die_at(number if rank == 1 else None)
            toy.save(start + 2)
            if rank == 1:
                report(acts=list(acts))
            nw.barrier()

        for number in itertools.count():
            result = f"tmp/result-{number}-{rank}"
            env = {"NODEWISE_LAUNCHER": "slurm", "NODEWISE_RENDEZVOUS": f"file://{os.getcwd()}/tmp/{number}"}
            outcome = finish_rank(start_rank(job, env, result), result)
            error = type(outcome.error).__name__
            report(ended=number, rank=rank, status=outcome.status, error=error, said=outcome.warnings)
            if outcome.status == 0:
                break
            assert outcome.status == -9 or error == "RankLost"
        """,
    )
    cluster.run("NODEWISE_LAUNCHER=single srun -N2 python job.py kills")  # the parents are no ranks
    (acts,) = [row["acts"] for row in cluster.reports() if "acts" in row]
    assert {"mkdir", "fsync", "replace", "sendall", "exchange", "unlink", "rmdir"} <= set(acts)
    gains = []
    for number in range(len(acts)):
        survivor, victim = cluster.reports(ended=number)
        assert (survivor["error"], victim["status"]) == ("RankLost", -9)
        (before,), (after,) = (set(column(cluster, "start", number=n)) for n in (number, number + 1))
        gains.append(after - before)
        if gains[-1] == 1 and "mkdir" in acts[:number]:
            assert f"passing over step {before + 2}" in str(cluster.reports(ended=number + 1)[0]["said"])
    assert gains == sorted(gains) and set(gains) == {1, 2}


def test_a_full_disk_a_cut_file_and_a_flipped_bit(cluster):
    program(
        cluster,
        """
        import contextlib
        for harm in (cut, flip_bit):
            Toy(LOCAL / harm.__name__, rank).save(1, 2)
            harm(home(LOCAL / harm.__name__, 2) / "state-00000.safetensors")
            toy = Toy(LOCAL / harm.__name__, rank)
            report(case=harm.__name__, rank=rank, steps=[toy.resume(), toy.save(2).resume()])

        toy = Toy(LOCAL / "small/run", rank, keep=1).save(1)
        if rank == 1:
            with contextlib.suppress(OSError):
                (LOCAL / "small/filler").write_bytes(bytes(2**21))
        report(case="error", rank=rank, error=failure(lambda: toy.save(2)))
        start = Toy(LOCAL / "small/run", rank).resume()
        (LOCAL / "small/filler").unlink(missing_ok=True)
        report(case="full", rank=rank, steps=[start, toy.save(2).resume()])
        """,
    )
    result = cluster.run("""
        node run node2 sh -c 'mkdir $LOCAL_DIR/small && mount -t tmpfs -o size=1m none $LOCAL_DIR/small'
        srun -N2 python job.py harm
    """)
    for case in ("cut", "flip_bit", "full"):
        assert column(cluster, "steps", case=case) == [[1, 2]] * 2
    assert re.search(r"passing over step 2 .* has \d+ bytes", result.err)
    assert re.search("passing over step 2 .* wrong checksum", result.err)
    (error,) = set(column(cluster, "error", case="error"))
    assert re.search("Cannot save step 2 .* on node2: No space left in memory, for it needs", error)


def test_saved_on_6_ranks_and_resumed_on_4_and_9(cluster):
    program(
        cluster,
        """
        toy, plain = Toy(LOCAL / "own", rank), Toy(LOCAL / "plain", rank, per_rank=False)
        if phase == "6":
            toy.save(3)
            plain.save(4)
        else:
            error = failure(toy.resume)
            assert toy.notes == {"step": 0}
            steps = toy.resume(own=False, drop_per_rank=True), plain.resume(own=False)
            report(phase=phase, rank=rank, error=error, steps=steps)
        """,
    )
    result = cluster.run("""
        salloc -N3 --exclusive nodewise run --preload torch -n 2 job.py 6
        salloc -N2 --exclusive nodewise run --preload torch -n 2 job.py 4
        salloc -N3 --exclusive nodewise run --preload torch -n 3 job.py 9
    """)
    for size in (4, 9):
        assert column(cluster, "steps", phase=str(size)) == [[3, 4]] * size
        (error,) = set(column(cluster, "error", phase=str(size)))
        assert f"['own'] for 6 ranks, and this job has {size}" in error and "drop_per_rank=True" in error
        assert f"now it is {size}. The random generators are reseeded, and per_rank ['own'] is" in result.err


@pytest.mark.fsdp2
def test_ddp_and_fsdp2_runs_end_exactly_as_unbroken_ones_after_a_node_is_replaced(cluster):
    program(
        cluster,
        """
        for fsdp in (False, True):
            if phase == "first":
                report(run="unbroken", fsdp=fsdp, rank=rank, end=train(LOCAL / "unused", fsdp=fsdp))
            end = train(LOCAL / f"run-{fsdp}", fsdp=fsdp, stop_at=7 if phase == "first" else None)
            report(run=phase, fsdp=fsdp, rank=rank, end=end)
        """,
    )
    cluster.run("""
        srun -N2 -w node1,node2 python job.py first
        srun -N2 -w node2,node3 python job.py second
    """)
    for fsdp in (False, True):
        (start, weights), _ = column(cluster, "end", run="unbroken", fsdp=fsdp)
        assert start == 0 and weights != column(cluster, "end", run="first", fsdp=fsdp)[0][1]
        assert column(cluster, "end", run="second", fsdp=fsdp) == [[7, weights]] * 2


def test_a_requeued_job_never_silently_starts_below_what_it_committed(cluster):
    program(
        cluster,
        """
        import shutil
        folders = {name: LOCAL / name for name in ("kept", "wiped", "older", "damaged", "foreign", "never")}
        folders["shared"] = Path(os.environ["SHARED_DIR"]) / "run"
        toys = {name: Toy(folder, rank) for name, folder in folders.items()}
        if nw.detect().restart_count:
            for name, toy in toys.items():
                error = failure(toy.resume)
                report(name=name, rank=rank, step=toy.notes["step"], error=error)
            sys.exit()
        for name in sorted(folders.keys() - {"never"}):
            toys[name].save(10, 20)
        shutil.rmtree(folders["wiped"])
        shutil.rmtree(home(folders["older"], 20))
        flip_bit(home(folders["damaged"], 20) / "main.safetensors")
        shutil.rmtree(folders["foreign"])
        Toy(LOCAL / "other", rank).save(1, 2, 3)  # what an earlier job may have left on other nodes
        (LOCAL / "other").rename(folders["foreign"])
        nw.once(shutil.rmtree)(folders["shared"])
        nw.requeue()
        """,
    )
    result = cluster.run("""
        sbatch -N2 --requeue --open-mode=append -o log --comment 'project=x "y"' --wrap 'srun python job.py go'
        wait_for eval 'scontrol show job 1 | grep -q "JobState=PENDING Reason=BeginTime"'
        scontrol update JobId=1 StartTime=now+2
        wait_for eval 'scontrol show job 1 | grep -Eq "JobState=(COMPLETED|FAILED)"'
        scontrol show job 1 | grep Comment
        cat log >&2
    """)
    assert 'Comment=project=x "y" nodewise:' in result.out
    for name in ("wiped", "older", "shared"):
        (error,) = set(column(cluster, "error", name=name))
        assert "Job 1 committed step 20" in error and "submit it as a new job" in error
        assert column(cluster, "step", name=name) == [0] * 2
    for name, step in [("kept", 20), ("damaged", 10), ("foreign", 3), ("never", 0)]:
        assert [(row["step"], row["error"]) for row in cluster.reports(name=name)] == [(step, None)] * 2
    assert re.search("committed step 20 in .*damaged .* starts from step 10", result.err)
    assert re.search("committed step 20 in .*foreign .* starts from step 3", result.err)
    assert re.search("never holds no checkpoint, so it starts from the beginning", result.err)


@pytest.mark.parametrize("first", ["script", "timekeeper"])
def test_a_step_committed_after_the_time_limit_is_remembered_on_a_single_node(cluster, first):
    """Slurm lets nobody change a job that is out of time, until it is requeued. Either may ask for that first."""
    program(
        cluster,
        f"""
        import shutil
        from nodewise._recovery import timekeeper
        from nodewise._stopping.requeue import before_requeue
        from probe import wait_for
        keep, timekeeper.keep = timekeeper.keep, lambda: None
        toy = Toy(LOCAL / "run")
        toy.resume()
        if {first == "timekeeper"}:
            before_requeue(keep)
        Path("running").touch()
        wait_for(nw.should_stop)
        toy.save(20)
        shutil.rmtree(LOCAL / "run")
        nw.requeue()
        """,
    )
    script = """
        sbatch --requeue -t 5 --open-mode=append -o log --wrap 'exec python job.py go'
        wait_for test -e running
        scontrol update JobId=1 EndTime=now+1
        wait_for eval 'scontrol show job 1 | grep -q "JobState=PENDING Reason=BeginTime"'
        scontrol update JobId=1 StartTime=now+2
        wait_for eval 'scontrol show job 1 | grep -q JobState=FAILED'
        cat log
    """
    result = cluster.run(script, nodes=1, conf=["KillWait=60"])
    assert "DUE TO TIME LIMIT" in result.out and "Cannot note" not in result.out
    assert "Job 1 committed step 20" in result.out


def test_a_job_in_memory_goes_back_once_and_carries_on_from_its_mirror_after_a_requeue(cluster):
    program(
        cluster,
        """
        import shutil
        mirror, is_requeued = Path(os.environ["SHARED_DIR"]) / "mirror", nw.detect().restart_count
        if not is_requeued:
            with nw.alone():
                if rank == 0:  # as an earlier job would have
                    Toy(LOCAL / "earlier", per_rank=False).save(10, 20)
                    shutil.copytree(LOCAL / "earlier", mirror, ignore=shutil.ignore_patterns(".owner*"))
        nw.barrier()
        left, toy = os.path.exists("/dev/shm/run"), Toy("/dev/shm/run", rank, per_rank=False, mirror=mirror)
        report(rank=rank, left=left, step=(step := toy.resume(step=10)))
        toy.start_saving(step + 1)
        if not is_requeued:
            nw.requeue()
        """,
    )
    result = cluster.run(
        """
        sbatch -N2 --requeue --open-mode=append -o log --wrap 'srun python job.py go'
        wait_for eval 'scontrol show job 1 | grep -Eq "JobState=(COMPLETED|FAILED)"'
        cat log >&2
        nodewise status "$SHARED_DIR/mirror"
        node run node1 ls /dev/shm/run || echo cleared
        """,
        nodes=2,
        quick_requeue=True,
    )
    assert [(row["step"], row["left"]) for row in cluster.reports()] == [(10, False), (11, False)] * 2, (
        result.err
    )
    assert "the latest is step 12" in result.out and "cleared" in result.out and "wipe" not in result.err
