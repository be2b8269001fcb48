"""Shared storage on which one node's changes reach the others late.

Each program first looks at what is about to change, so that its node caches the old answer.
"""

import os
import textwrap

PRELUDE = """
    import os, shutil, socket, sys, time, nodewise as nw
    from pathlib import Path
    from probe import report, wait_for
    MOUNT, rank = Path(os.environ["LOCAL_DIR"]), nw.detect().rank
"""


def write_job(cluster, body):
    cluster.write("job.py", textwrap.dedent(PRELUDE) + textwrap.dedent(body))


def test_the_lag_is_real_and_the_nodes_are_one_group_all_the_same(cluster, lagging):
    write_job(
        cluster,
        """
        old, new = MOUNT / "old", MOUNT / "new"
        assert old.exists() and not new.exists()
        nw.once(lambda: (old.rmdir(), new.touch()))()
        report(rank=rank, old=old.exists(), new=new.exists())
        for path in MOUNT, MOUNT / "not/yet", old:
            report(path=path.name, leader=nw.once(lambda: rank, per=nw.filesystem(path))())
        """,
    )
    lagging("mkdir server/old; srun -N3 python job.py", lag=600)
    seen = [(row["old"], row["new"]) for row in cluster.reports(path=None)]
    assert seen == [(False, True), (True, False), (True, False)]
    assert len(cluster.reports(leader=0)) == 9
    assert os.listdir(cluster.folder / "server") == ["new"]


def test_what_a_leader_made_shows_before_the_call_returns(cluster, lagging):
    write_job(
        cluster,
        """
        def make(file):
            report(made=file.name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(file.name)
            return file

        def case(name, call):
            file = MOUNT / name
            nw.barrier()
            assert not file.exists()
            call(file)
            report(read=file.read_text())

        def in_turns(file):
            with nw.first(per=nw.filesystem(file.parent)):
                file.exists() or make(file)

        case("file", lambda file: nw.once(make, per=nw.filesystem(file))(file))
        case("a/b/in-new-folder", lambda file: nw.once(lambda: make(file).name, per=nw.filesystem(file.parent))())
        case("a/in-old-folder", lambda file: nw.once(lambda: make(file).name, per=nw.filesystem(file.parent))())
        case("returned", nw.once(make))
        case("a/first", in_turns)
        """,
    )
    lagging("srun -N3 -n6 python job.py")
    for name in "file", "in-new-folder", "in-old-folder", "returned", "first":
        assert (len(cluster.reports(made=name)), len(cluster.reports(read=name))) == (1, 6), name


def test_ensure_builds_once(cluster, lagging):
    write_job(
        cluster,
        """
        def build(tmp):
            report(built=tmp.name)
            tmp.mkdir()
            (tmp / "part").write_text(tmp.name)

        def case(path):
            path.exists()
            nw.barrier()
            report(read=(nw.ensure(path, build) / "part").read_text())

        case(MOUNT / "plain")
        for number in range(3):
            case(MOUNT / f"new{number}/folder/deep{number}")
        (MOUNT / "plain").exists()
        nw.once(shutil.rmtree)(MOUNT / "plain")
        case(MOUNT / "plain")
        """,
    )
    lagging("srun -N3 -n6 python job.py")
    for name, times in {"plain": 2, "deep0": 1, "deep1": 1, "deep2": 1}.items():
        assert (len(cluster.reports(built=name)), len(cluster.reports(read=name))) == (times, 6 * times), name
    assert not list((cluster.folder / "server").rglob(".nodewise*"))


def test_ranks_meet_in_a_folder_that_they_cached_as_missing(cluster, lagging):
    write_job(
        cluster,
        """
        folder = MOUNT / "meet" / sys.argv[1]
        os.environ["NODEWISE_RENDEZVOUS"] = f"file://{folder}"
        assert not folder.exists()
        Path(f"looked-{sys.argv[1]}-{rank}").touch()
        wait_for(lambda: len(list(Path().glob(f"looked-{sys.argv[1]}-*"))) == 3)
        if rank == 0 and sys.argv[1] == "made-elsewhere":
            os.mkdir("server/meet/made-elsewhere")
        report(case=sys.argv[1], ranks=nw.all_gather(rank))
        """,
    )
    lagging("for case in new made-elsewhere; do srun -N3 -K python job.py $case; done")
    assert [row["ranks"] for row in cluster.reports()] == [[0, 1, 2]] * 6
    assert not list((cluster.folder / "server").rglob(".nodewise*"))


def test_checkpoints_are_written_once_and_resumed_at_once(cluster, lagging):
    write_job(
        cluster,
        """
        import torch
        folder, weights, own = MOUNT / "runs/a", torch.zeros(1000), torch.zeros(1)
        checkpoints = nw.Checkpoints(folder, {"model": {"weights": weights}}, per_rank={"own": own}, keep=1)
        assert checkpoints.resume() == 0
        for step in 1, 2, 3:
            weights.fill_(step), own.fill_(step + rank)
            checkpoints.save(step)
            checkpoints.wait()
            read = nw.Checkpoints.read(folder)["model"]["weights"]
            weights.zero_(), own.zero_()
            seen = checkpoints.resume(), read.mean().item(), weights.mean().item(), own.item() - rank
            report(step=step, seen=seen)
        nw.once(shutil.rmtree)(folder)  # the others go on seeing it
        checkpoints = nw.Checkpoints(folder, {"model": {"weights": weights}})
        report(afresh=checkpoints.resume())
        checkpoints.save(7)
        """,
    )
    result = lagging("srun -N2 python job.py")
    for step in 1, 2, 3:
        assert [row["seen"] for row in cluster.reports(step=step)] == [[step] * 4] * 2
    assert len(cluster.reports(afresh=0)) == 2
    assert "nodewise:" not in result.err
    [saved] = (cluster.folder / "server/runs/a").iterdir()
    assert (saved / "manifest.json").exists()


def test_a_stopped_owner_keeps_its_folder_though_it_holds_no_file_open_there(cluster, lagging):
    write_job(
        cluster,
        """
        import signal, subprocess
        from nodewise._checkpoint.storage.disk import Disk
        from nodewise._checkpoint.storage.lease import InUse, lease_on
        os.environ["NODEWISE_LOST_AFTER"] = "0.2"
        lease = lease_on(Disk(MOUNT / "run"))

        if sys.argv[1:] == ["own"]:
            lease.hold()
            os.kill(os.getpid(), signal.SIGSTOP)
        elif sys.argv[1:]:
            try:
                lease.hold()
                report(seeker=sys.argv[1], owns=True)
            except InUse:
                report(seeker=sys.argv[1], owns=False)
        else:
            def run(*words, prefix=(), **env):
                return subprocess.Popen([*prefix, sys.executable, "job.py", *words], env=os.environ | env)

            if rank == 0:
                owner = run("own")
                os.waitpid(owner.pid, os.WUNTRACED)
                container = ["unshare", "--pid", "--fork", "--mount-proc"]
                run("container", prefix=container, NODEWISE_HOME=os.path.abspath("other-home")).wait()
            nw.barrier()
            if rank == 1:
                run("other node").wait()
            nw.barrier()
            if rank == 0:
                owner.kill()
                owner.wait()
            nw.barrier()
            if rank == 1:
                run("after its death").wait()
        """,
    )
    lagging("srun -N2 -K python job.py")
    owns = {row["seeker"]: row["owns"] for row in cluster.reports()}
    assert owns == {"container": False, "other node": False, "after its death": True}


def test_a_journal_goes_from_node_to_node_without_a_task_running_twice(cluster, lagging):
    write_job(
        cluster,
        """
        folder = MOUNT / "runs/a"

        def square(item):
            report(ran=item)
            return item * item

        def look():
            for path in folder, *(folder / f"run-{run:04}.journal" for run in range(1, 5)):
                path.exists()

        for turn in range(4):
            look()
            nw.barrier()
            if rank == turn % 2:
                with nw.alone():
                    items = range(3 * turn + 3)
                    report(turn=turn, results=nw.map(square, items, resume=folder, workers_per_node=1))
            nw.barrier()
        """,
    )
    lagging("srun -N2 -K python job.py")
    assert cluster.reports(turn=3)[0]["results"] == [item * item for item in range(12)]
    assert [row["ran"] for row in cluster.reports(turn=None)] == list(range(12))


def test_the_survivors_remove_the_token_of_a_rank_that_dies_while_they_look(cluster, lagging):
    write_job(
        cluster,
        """
        def die_beside_own_token(path, touch=Path.touch, **options):
            touch(path, **options)
            os._exit(1)

        nw.barrier()
        if rank == 1:
            Path.touch = die_beside_own_token
        try:
            nw.once(int, per=nw.filesystem(MOUNT / "data"))()
        except nw.RankLost as error:
            report(lost=error.rank)
        """,
    )
    lagging("srun -N3 python job.py || true")
    assert cluster.reports() == [{"lost": 1}] * 2
    assert os.listdir(cluster.folder / "server") == []
