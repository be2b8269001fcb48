"""One real job of Grid Engine, on two nodes."""

import subprocess

import pytest
from harness import ROOT

pytestmark = pytest.mark.sites


def test_a_run_and_a_map_use_the_jobs_nodes_and_slots(cluster):
    packages = cluster.folder / "packages"
    subprocess.run([ROOT / "tools/grid-engine", "unpack", packages], check=True)
    cluster.write(
        "ranks.py",
        """
        import socket
        import nodewise as nw
        from probe import report
        report(ranks=sorted(nw.all_gather(socket.gethostname())))
        """,
    )
    cluster.write(
        "tasks.py",
        """
        import glob, socket
        import nodewise as nw
        from probe import report, wait_for

        def work(number):
            open(f"at-{number}", "w").close()
            wait_for(lambda: len(glob.glob("at-*")) == 4)
            return socket.gethostname()

        report(tasks=sorted(nw.map(work, range(4))))
        """,
    )
    cluster.write("job.sh", "PATH=$SGE_O_PATH; nodewise run ranks.py && python tasks.py")
    cluster.run(
        f"""
        {ROOT}/tools/grid-engine run packages \\
          qsub -sync y -m n -pe pairs 4 -cwd -V -S /bin/bash -j y -o log job.sh || {{ cat log; exit 1; }}
        """,
        nodes=2,
        ssh=True,
    )
    ranks = {"ranks": ["node1", "node2"]}
    assert cluster.reports() == [ranks, ranks, {"tasks": ["node1", "node1", "node2", "node2"]}]
