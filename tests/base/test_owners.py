"""An owner that cannot be seen counts as alive until it is shown to be gone."""

import json
import os
import signal
import subprocess
import sys

import pytest
from harness import wait_for

import nodewise as nw
from nodewise._checkpoint.storage.disk import Disk
from nodewise._checkpoint.storage.lease import InUse, lease_on
from nodewise._lease import liveness, owner
from nodewise._once import claims
from nodewise._tasks.journal import live_run, records

CONTAINER = ["unshare", "--pid", "--net", "--fork", "--mount-proc", "--kill-child"]
OWNER = """
import os, pathlib, signal
import nodewise as nw
from nodewise._checkpoint.storage.lease import lease_on
from nodewise._checkpoint.storage.disk import Disk
from nodewise._tasks.journal import live_run, records
from nodewise._tasks.journal.writer import JournalWriter
from nodewise._lease import owner

lease = lease_on(Disk(pathlib.Path("run").absolute()))
lease.hold()
header = {"function": "f", "fingerprint": {}, "owner": owner.me(), "began": 0}
journal = JournalWriter(pathlib.Path("journal"), header)
live_run.begin(journal.path)

def build(tmp):
    tmp.write_text("half")
    print("ready", flush=True)
    signal.pause()

nw.ensure("data", build)
"""


def test_a_stopped_container_keeps_what_it_owns_and_a_crashed_one_does_not(tmp_path, monkeypatch):
    import psutil

    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("a process table of its own needs Linux and root")
    monkeypatch.setenv("NODEWISE_LOST_AFTER", "0.3")
    lease, journal = lease_on(Disk(tmp_path / "run")), tmp_path / "journal"
    command = [*CONTAINER, sys.executable, "-c", OWNER]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as container:
        try:
            assert container.stdout.readline() == b"ready\n"
            [process] = psutil.Process(container.pid).children()
            process.suspend()
            with pytest.raises(InUse, match="process 1 on"):
                lease.hold()
            assert records.glance(journal)[0] and "process 1 on" in live_run.live_owner(journal, 0.3)

            def crash_once_it_is_waited_for(*_, **__):
                assert [path.read_text() for path in tmp_path.glob(".nodewise-*/*/new/data")] == ["half"]
                process.send_signal(signal.SIGKILL)
                return notices()

            notices = claims.Notices
            monkeypatch.setattr(claims, "Notices", crash_once_it_is_waited_for)
            assert nw.ensure(tmp_path / "data", lambda tmp: tmp.write_text("whole")).read_text() == "whole"
            wait_for(lambda: container.poll() is not None)
        finally:
            container.kill()
    lease.hold()
    lease.release()
    assert live_run.live_owner(journal, 0.3) is None


def test_a_process_of_our_number_and_host_in_another_table_or_boot_is_not_us():
    ours = json.loads(json.dumps(owner.me()))
    twin = ours | {"table": "another"}
    assert owner.is_me(ours) and not owner.is_me(twin)
    assert liveness.is_alive(ours, None) is True
    assert liveness.is_alive(twin, None) is None
    assert liveness.is_alive(ours | {"born": ours["born"] - 1}, None) is False


def test_hidden_and_suspended_owners_are_alive_and_ended_ones_are_not(cluster):
    imports = "import json, sys, time; from nodewise._lease import liveness, owner; "
    cluster.write("me.py", imports + "print(json.dumps(owner.me()), flush=True); time.sleep(150)")
    cluster.write("ask.py", imports + "print(liveness.is_alive(json.load(open(sys.argv[1])), None))")
    script = """
        chmod 777 .
        become user1 sbatch -Q -w node1 -o first --wrap 'exec python me.py'
        until test -s first; do sleep 0.1; done
        ask() { become $1 srun -w node2 python ask.py first; }
        ask user2
        scontrol suspend 1; ask user1
        scancel 1; while squeue -h -j 1 | grep -q .; do sleep 0.1; done; ask user1

        mkfifo pipe
        unshare --mount sh -c 'mount -t proc -o hidepid=2 proc /proc
            become user1 python me.py > pipe & head -n 1 pipe > hidden
            become user2 python ask.py hidden; kill $!; wait; become user2 python ask.py hidden'
    """
    result = cluster.run(script, nodes=2, users=True, conf=["PrivateData=jobs"])
    assert result.out.split() == ["None", "True", "False", "True", "False"]
