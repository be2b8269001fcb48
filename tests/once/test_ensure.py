"""ensure, among processes that know nothing of each other."""

import os
import signal

import pytest
from harness import wait_for

import nodewise as nw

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
