"""ensure, among processes that know nothing of each other."""

import os
import signal

import pytest
from harness import wait_for

import nodewise as nw
from nodewise._once import claims

WORKER = """
    import fcntl, os, traceback, nodewise as nw
    from probe import report, wait_for
    fcntl.flock = fcntl.lockf = lambda *_: None  # granted to everyone

    def build(tmp):
        tmp.write_text("half")
        report(building=os.getpid(), builder=True)
        wait_for(lambda: os.path.exists("go"))
        if os.path.exists("fail"):
            raise FileNotFoundError(2, "no such corpus")
        tmp.write_text("whole")

    report(started=True)
    try:
        report(got=nw.ensure("data/corpus.txt", build).read_text())
    except FileNotFoundError as error:
        report(raised=[error.errno, error.strerror], trace="in build" in traceback.format_exc())
"""


def start_workers(shell, count):
    import psutil

    shell.write("worker.py", WORKER)
    workers = [shell.start("exec python worker.py") for _ in range(count)]

    def waiting():
        sockets = [socket for worker in workers for socket in psutil.Process(worker.pid).net_connections()]
        return sum(socket.status == psutil.CONN_ESTABLISHED for socket in sockets)

    wait_for(lambda: shell.reports(builder=True) and waiting() == count - 1)
    return workers


def test_one_builds_while_the_others_wait(shell):
    workers = start_workers(shell, 4)
    assert not (shell.folder / "data/corpus.txt").exists()
    shell.write("go", "")
    for worker in workers:
        worker.wait()
    assert (len(shell.reports(builder=True)), len(shell.reports(got="whole"))) == (1, 4)
    assert os.listdir(shell.folder / "data") == ["corpus.txt"]


def test_a_failed_build_fails_its_waiters_and_leaves_nothing(shell):
    workers = start_workers(shell, 3)
    shell.write("fail", "")
    shell.write("go", "")
    for worker in workers:
        worker.wait()
    assert len(shell.reports(raised=[2, "no such corpus"], trace=True)) == 3
    assert os.listdir(shell.folder / "data") == []


@pytest.mark.parametrize("then_fail", [False, True])
def test_one_takes_over_from_a_dead_builder(shell, then_fail):
    workers = start_workers(shell, 3)
    victim = shell.reports(builder=True)[0]["building"]
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: len(shell.reports(builder=True)) == 2)
    if then_fail:
        shell.write("fail", "")
    shell.write("go", "")
    for worker in workers:
        worker.wait(-9 if worker.pid == victim else 0)
    assert len(shell.reports(trace=True) if then_fail else shell.reports(got="whole")) == 2
    assert os.listdir(shell.folder / "data") == ([] if then_fail else ["corpus.txt"])


def test_one_takes_over_from_a_builder_whose_node_goes_off(cluster):
    cluster.write("worker.py", WORKER)
    cluster.run(
        """
        node run node1 python worker.py &
        wait_for grep -qs builder reports.jsonl
        node run node2 python worker.py &
        waiting() { node run node2 ss -Ht state established | grep -q 10.77.0.1; }
        wait_for waiting
        node off node1; touch go; wait $!
        """,
        env={"NODEWISE_LOST_AFTER": "2"},
    )
    assert (len(cluster.reports(builder=True)), len(cluster.reports(got="whole"))) == (2, 1)
    assert os.listdir(cluster.folder / "data") == ["corpus.txt"]


def test_it_builds_once_per_filesystem(cluster):
    cluster.write(
        "job.py",
        """
        import os, nodewise as nw
        from probe import report
        for name in "SHARED_DIR", "LOCAL_DIR":
            def build(tmp):
                report(built=name)
                tmp.mkdir()
                (tmp / "a").write_text("a")
            assert (nw.ensure(os.environ[name] + "/data", build) / "a").read_text() == "a"
        """,
    )
    cluster.run("srun -N3 --ntasks-per-node=2 python job.py")
    assert [len(cluster.reports(built=name)) for name in ("SHARED_DIR", "LOCAL_DIR")] == [1, 3]


def test_overwrite_replaces_either_kind_and_a_failure_keeps_the_old(tmp_path):
    path, names = tmp_path / "model.tar.gz", []
    assert nw.ensure(path, lambda tmp: (names.append(tmp.suffixes), tmp.write_text("one"))) == path
    nw.ensure(path, names.append)
    assert names == [[".tar", ".gz"]]
    with pytest.raises(nw.NodewiseError, match="made nothing"):
        nw.ensure(path, lambda tmp: None, overwrite=True)
    assert path.read_text() == "one"
    assert nw.ensure(path, os.mkdir, overwrite=True).is_dir()
    assert nw.ensure(path, lambda tmp: tmp.write_text("two"), overwrite=True).read_text() == "two"
    assert os.listdir(tmp_path) == [path.name]


def test_bad_targets_are_named(tmp_path):
    with pytest.raises(nw.NodewiseError, match="/proc cannot be written"):
        nw.ensure("/proc/corpus", os.mkdir)
    with pytest.raises(nw.NodewiseError, match="itself"):
        nw.ensure(tmp_path / "a", lambda tmp: nw.ensure(tmp_path / "a", os.mkdir))


def test_a_read_only_folder_can_be_built_and_replaced(shell):
    shell.write(
        "job.py",
        """
        import os, nodewise as nw

        def build(tmp):
            (tmp / "inner").mkdir(parents=True)
            (tmp / "inner/file").touch()
            for folder in tmp / "inner", tmp:
                folder.chmod(0o555)

        for _ in range(2):
            path = nw.ensure("data/set", build, overwrite=True)
        assert path.stat().st_mode & 0o777 == 0o555 and os.listdir("data") == ["set"]
        """,
    )
    shell.run(("setpriv --bounding-set -dac_override " if os.geteuid() == 0 else "") + "python job.py")


def test_more_waiters_than_a_backlog_holds_cause_no_second_build(cluster):
    cluster.write(
        "job.py",
        """
        import ctypes, os, nodewise as nw
        from probe import report
        ensure = nw.ensure

        def build(tmp):
            report(builder=True)
            ctypes.PyDLL(None).sleep(8)  # with the GIL, and for longer than a silent node is waited for
            tmp.write_text("whole")

        for _ in range(16):
            if not os.fork():
                report(got=ensure("corpus", build).read_text())
                os._exit(0)
        for _ in range(16):
            os.wait()
        """,
    )
    script = "node run node1 sh -ec 'echo 4 > /proc/sys/net/core/somaxconn; python job.py'"
    cluster.run(script, nodes=1, env={"NODEWISE_LOST_AFTER": "1"})
    assert (len(cluster.reports(builder=True)), len(cluster.reports(got="whole"))) == (1, 16)


def test_one_users_killed_build_does_not_block_the_group(cluster):
    cluster.write(
        "job.py",
        """
        import os, sys, nodewise as nw

        def build(tmp):
            tmp.write_text(sys.argv[2])
            if sys.argv[2] == "half":
                os.kill(os.getpid(), 9)

        os.umask(0o077)
        nw.ensure(sys.argv[1] + "/corpus", build)
        """,
    )
    cluster.run(
        """
        mkdir group; chgrp $(become user1 id -g) group; chmod 2775 group; mkdir -m 1777 everyone
        for folder in group everyone; do
          become user1 python job.py $folder half || true
          become user2 python job.py $folder whole
        done
        """,
        nodes=1,
        users=True,
    )
    assert [(cluster.folder / name / "corpus").read_text() for name in ("group", "everyone")] == ["whole"] * 2
    assert os.listdir(cluster.folder / "group") == ["corpus"]


@pytest.mark.parametrize("ending", ["raise KeyboardInterrupt", "os.kill(os.getpid(), 9)"])
def test_an_overwrite_that_ends_between_its_renames_keeps_the_old(shell, ending):
    shell.write("data/set/old", "")
    shell.write(
        "job.py",
        f"""
        import os, sys, nodewise as nw

        def before(event, arguments):
            if event == "os.rename" and str(arguments[0]).endswith("new/set"):
                {ending}

        sys.addaudithook(before)
        nw.ensure("data/set", os.mkdir, overwrite=True)
        """,
    )
    assert shell.run("python job.py", status=None).status
    assert os.listdir(nw.ensure(shell.folder / "data/set", os.mkdir)) == ["old"]


def test_a_build_of_many_files_syncs_only_its_own_filesystem(tmp_path, monkeypatch):
    def build(tmp):
        tmp.mkdir()
        for number in range(1100):
            (tmp / str(number)).touch()

    synced = []
    monkeypatch.delattr(os, "sync")
    monkeypatch.setattr(os, "fsync", synced.append)
    assert len(os.listdir(nw.ensure(tmp_path / "many", build))) == 1100
    assert len(synced) < 10


def test_a_link_in_place_of_the_hidden_folder_is_not_followed(tmp_path):
    seen = []
    target = nw.ensure(tmp_path / "data", lambda tmp: seen.append(tmp.parents[2]) or tmp.touch())
    (tmp_path / "mine").mkdir()
    seen[0].symlink_to("mine")
    with pytest.raises(nw.NodewiseError, match="is a link"):
        nw.ensure(target, lambda tmp: tmp.touch(), overwrite=True)
    assert not os.listdir(tmp_path / "mine")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")
def test_where_everyone_can_write_another_users_path_is_refused(tmp_path):
    def theirs(path):
        path.write_text("theirs")
        os.chown(path, 12345, 12345)
        return path

    public, team = tmp_path / "public", tmp_path / "public/team"
    team.mkdir(parents=True)
    public.chmod(0o1777)
    team.chmod(0o2770)
    theirs(public / "before")
    (public / "link").symlink_to(tmp_path / "elsewhere")
    os.lchown(public / "link", 12345, 12345)

    def build_too_late(tmp):
        theirs(public / "meanwhile")
        tmp.touch()

    for name in "before", "link", "meanwhile":
        with pytest.raises(nw.NodewiseError, match=r"another user.*without nw\.ensure"):
            nw.ensure(public / name, build_too_late)
    assert not (tmp_path / "elsewhere").exists()
    assert nw.ensure(theirs(team / "corpus"), pytest.fail).read_text() == "theirs"
    unpacked = nw.ensure(public / "unpacked", theirs)
    assert nw.ensure(unpacked, pytest.fail).read_text() == "theirs"


def test_a_claim_whose_maker_died_before_writing_it_is_waited_for_only_once(tmp_path, monkeypatch):
    hidden = []
    nw.ensure(tmp_path / "data", lambda tmp: (hidden.append(tmp.parents[2]), tmp.touch()))
    (tmp_path / "data").unlink()
    hidden[0].mkdir()
    (hidden[0] / "claim").touch()
    waits = []

    def polling(limit, _pause):
        yield 0
        waits.append(limit)

    monkeypatch.setattr(claims, "polling", polling)
    assert nw.ensure(tmp_path / "data", lambda tmp: tmp.write_text("whole")).read_text() == "whole"
    assert len(waits) == 1
    assert os.listdir(tmp_path) == ["data"]
