"""`nodewise run --inside`, with bubblewrap as the container."""

import pytest
from boxes import BOX, SEALED_BOX
from harness import SHORT_PATIENCE

pytestmark = pytest.mark.usefixtures("cluster")  # for its packages

RESUMING = """
import os, socket, time
import nodewise as nw
from probe import report

state = {"runs": 0}
ckpt = nw.Checkpoints("ckpt", {"state": state})
step = ckpt.resume()
report(step=step, box=os.environ.get("BOX"), hosts=nw.all_gather(socket.gethostname()), rank=nw.detect().rank)
ckpt.save(step + 1)
ckpt.wait()
"""


def test_a_sealed_container_gets_through_a_crash_a_stall_and_a_time_limit(cluster):
    cluster.write(
        "p.py",
        RESUMING
        + """
for _ in range(3):
    nw.should_stop()
if step == 0 and not nw.is_main():
    os.kill(os.getpid(), 9)
if step == 1 and not nw.is_main():
    time.sleep(1000)
if step == 2:
    open("third", "w").close()
    while not nw.should_stop():
        time.sleep(0.1)
    nw.requeue()
nw.barrier()
""",
    )
    cluster.run(
        f"""
        (wait_for test -e third; scancel --batch --signal=USR1 1) &
        nodewise submit --wait -N2 -t 10 -o log -- \\
          nodewise run --restarts 2 --stall-after 8 --inside '{SEALED_BOX}' p.py || {{ cat log; exit 1; }}
        """,
        nodes=2,
        quick_requeue=True,
    )
    hosts = ["node1", "node2"]
    assert cluster.reports(rank=1) == [
        {"step": step, "box": "box", "hosts": hosts, "rank": 1} for step in range(4)
    ]


def test_the_job_is_requeued_when_its_first_node_is_lost_though_the_containers_cannot_ask(cluster):
    cluster.write(
        "p.py",
        """
        import socket, time
        import nodewise as nw
        from probe import report

        hosts = nw.all_gather(socket.gethostname())
        if not nw.detect().restart_count:
            open("up", "w").close()
            time.sleep(1000)
        report(hosts=hosts)
        """,
    )
    cluster.run(
        f"""
        (wait_for test -e up; node off node1) &
        NODEWISE_LOST_AFTER=3 nodewise submit --wait -N2 -o log -- nodewise run --inside '{BOX}' p.py
        """,
        patience=SHORT_PATIENCE,
        quick_requeue=True,
    )
    assert cluster.reports() == 2 * [{"hosts": ["node2", "node3"]}]


def test_a_job_of_one_node_needs_no_srun_and_srun_takes_options(cluster):
    cluster.write(
        "p.py",
        """
        import os
        import nodewise as nw
        from probe import report
        report(ranks=nw.all_gather(os.environ.get("BOX")), name=os.environ["SLURM_JOB_NAME"])
        """,
    )
    cluster.write(
        "job.sh",
        f"""
        #!/bin/bash -e
        {BOX} nodewise run -n 2 p.py
        nodewise run --srun '--export=ALL,BOX=option' p.py
        """,
    )
    cluster.run("sbatch --wait -J job -o log job.sh || { cat log; exit 1; }", nodes=1)
    assert [row["ranks"] for row in cluster.reports()] == [["box", "box"], ["box", "box"], ["option"]]


def test_a_prefix_that_fails_on_one_node_stops_the_start_at_once(cluster):
    cluster.write("p.py", "open('ran', 'w')")
    result = cluster.run(
        """
        node run node1 mkdir $LOCAL_DIR/image
        salloc -N2 nodewise run --restarts 3 --inside "bwrap --dev-bind / / --bind $LOCAL_DIR/image /mnt" p.py
        """,
        status=1,
        nodes=2,
    )
    assert "did not start Python on node2" in result.err
    assert "image" in result.err
    assert not (cluster.folder / "ran").exists()


def test_a_container_runs_the_code_as_submitted_or_says_that_it_cannot(cluster):
    cluster.write("p.py", "import lib, os; open(os.environ['BOX'], 'w').write(lib.WORD)")
    cluster.write("lib.py", "WORD = 'old'")
    cluster.run(
        f"""
        nodewise submit --hold -o seen.log -- nodewise run --inside '{SEALED_BOX}' p.py
        nodewise submit --hold -o blind.log -- \\
          nodewise run --inside "{BOX} --setenv BOX blind --tmpfs $NODEWISE_HOME" p.py
        echo "WORD = 'newer'" >lib.py
        scontrol release 1,2
        wait_for bash -c 'test -z "$(squeue -h)"'
        """,
        nodes=1,
    )
    assert (cluster.folder / "box").read_text() == "old"
    assert not (cluster.folder / "blind").exists()
    assert "lib.py has changed" in (cluster.folder / "blind.log").read_text()


def test_pretend_nodes_run_in_containers_and_another_python_keeps_its_own_packages(shell):
    shell.write(
        "p.py",
        f"""
        import os, sys
        import nodewise as nw
        from probe import report

        def work():
            import click, mine
            return os.environ["BOX"], os.path.relpath(click.__file__), mine.WORD

        report(ranks=nw.spawn(work, simulate_nodes=2, inside={BOX!r}, python="other/bin/python"))
        """,
    )
    shell.write("mine.py", "WORD = 'mine'")
    shell.run(
        """
        python -m venv --without-pip other
        packages=$(other/bin/python -c 'import site; print(site.getsitepackages()[0])')
        python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \\
          >$packages/rest.pth
        cp -r $(python -c 'import click; print(*click.__path__)') $packages
        python p.py
        """
    )
    (first, second) = shell.reports()[0]["ranks"]
    assert first == second
    assert first[0] == "box"
    assert first[1].startswith("other/")
    assert first[2] == "mine"
