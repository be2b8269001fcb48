"""Maps on machines that are reached by ssh, and in containers."""

import re

from boxes import BOX

WHERE = """
import os, socket, time
import nodewise as nw
from probe import report, wait_for

def where(_):
    open(f"on-{socket.gethostname()}", "w").close()
    wait_for(lambda: os.path.exists("on-node1") and os.path.exists("on-node2"))
    return socket.gethostname(), os.environ.get("BOX"), os.getcwd(), os.environ.get("ODD")
"""


def test_a_map_uses_all_hosts_and_leaves_nothing_when_its_caller_is_killed(cluster):
    cluster.write("shared.py", WHERE)
    cluster.write(
        "p.py",
        """
        from shared import *
        report(places=sorted(set(nw.map(where, range(8), engine=nw.Hosts("node[1-2]"), workers_per_node=2))))
        def sleep(number):
            open(f"sleeping-{number}", "w").close()
            time.sleep(1000)
        nw.map(sleep, range(2), engine=nw.Hosts(["node1", "node2"]), workers_per_node=1)
        """,
    )
    cluster.run(
        """
        ODD=$'it\\'s $(touch ran) "two"\\nlines' python p.py &
        wait_for test -e sleeping-0 -a -e sleeping-1
        kill -9 $!
        wait_for bash -c '! pgrep -x "python.*|ssh"'
        """,
        nodes=2,
        ssh=True,
    )
    odd = 'it\'s $(touch ran) "two"\nlines'
    folder = str(cluster.folder)
    assert cluster.reports()[0]["places"] == [[host, None, folder, odd] for host in ("node1", "node2")]
    assert not (cluster.folder / "ran").exists()


def test_a_host_that_goes_off_costs_no_try_and_is_used_again_when_it_returns(cluster):
    cluster.write(
        "p.py",
        """
        import os, socket
        import nodewise as nw
        from probe import report, wait_for

        def work(_):
            host = socket.gethostname()
            if host == "node2":
                open("back" if os.path.exists("off") else "began", "w").close()
            wait_for(lambda: os.path.exists("back"))
            return host

        report(hosts=nw.map(work, range(4), engine=nw.Hosts(["node1", "node2"]), workers_per_node=1, retries=0))
        """,
    )
    cluster.run(
        """
        NODEWISE_LOST_AFTER=3 python p.py 2>said &
        wait_for test -e began
        node off node2; touch off
        wait_for grep -q "lost node2" said
        node on node2
        wait $! || { cat said >&2; exit 1; }
        """,
        nodes=2,
        ssh=True,
    )
    hosts = cluster.reports()[0]["hosts"]
    assert len(hosts) == 4
    assert set(hosts) == {"node1", "node2"}


def test_commands_run_on_hosts_and_a_host_with_its_own_disk_is_named(cluster):
    result = cluster.run(
        """
        cd $LOCAL_DIR; touch only-here.txt
        echo new | tee tool.sh same.sh > $DISKS_DIR/node1/same.sh; echo old > $DISKS_DIR/node1/tool.sh
        nodewise map --hosts node1 'test -f same.sh && echo {} $(hostname)' a b
        if nodewise map --hosts node1 'cat tool.sh; echo {}' a; then exit 1; fi
        """,
        nodes=1,
        ssh=True,
    )
    assert result.out == "a node1\nb node1\n"
    assert "node1 cannot see this version of tool.sh, only-here.txt in" in result.err
    assert re.search(r"node1 has another version of \S*/tool.sh than", result.err)


def test_an_unfit_host_is_an_error_of_the_map_and_no_task_runs(cluster):
    cluster.write(
        "p.py",
        """
        import pathlib
        import nodewise as nw
        nw.map(lambda _: pathlib.Path("ran").touch(), range(4), engine=nw.Hosts(["node1", "nowhere"]))
        """,
    )
    result = cluster.run("python p.py", status=1, nodes=1, ssh=True)
    assert "ssh cannot start anything on nowhere" in result.err
    assert not (cluster.folder / "ran").exists()


def test_worker_jobs_and_submitted_functions_run_inside_the_container(cluster):
    cluster.write("shared.py", WHERE)
    cluster.write(
        "p.py",
        f"""
        from shared import *
        box = lambda: os.environ.get("BOX")
        alone = nw.Slurm(inside={BOX!r}).submit(box)
        ranks = nw.Slurm(inside={BOX!r}).submit(nw.spawn, box, per_node=2)
        slurm = nw.Slurm(nodes=2, inside={BOX!r})
        places = sorted(set(place[:2] for place in nw.map(where, range(4), engine=slurm)))
        report(places=places, alone=alone.result(), ranks=ranks.result())
        """,
    )
    cluster.run("python p.py", nodes=2)
    assert cluster.reports() == [
        {"places": [["node1", "box"], ["node2", "box"]], "alone": "box", "ranks": ["box", "box"]}
    ]


def test_a_map_in_another_schedulers_job_uses_its_slots(cluster):
    cluster.write("nodes", "node1\nnode2\nnode2\nnode2\n")
    cluster.write(
        "p.py",
        """
        import glob, os, socket
        import nodewise as nw
        from probe import report, wait_for

        def work(number):
            open(f"at-{number}", "w").close()
            wait_for(lambda: len(glob.glob("at-*")) >= 4)
            return socket.gethostname()

        report(hosts=sorted(nw.map(work, range(4))))
        """,
    )
    cluster.run("node run node1 env PBS_NODEFILE=$PWD/nodes python p.py", nodes=2, ssh=True)
    assert cluster.reports()[0]["hosts"] == ["node1", "node2", "node2", "node2"]
