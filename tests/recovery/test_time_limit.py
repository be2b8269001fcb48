"""Jobs that reach a real time limit, or fail near it, side by side on the real cluster."""

import re

import pytest

# Progress is noted as `Checkpoints` does it, so that an attempt does not cost an import of torch.
JOB = """
    import os, sys, time
    from pathlib import Path
    import nodewise as nw
    from nodewise._stopping.requeue import note_progress
    from probe import report

    name, place = sys.argv[1], nw.detect()
    is_requeued = "SLURM_RESTART_COUNT" in os.environ
    report(name=name, count=place.restart_count)
    if name == "counted" and os.environ["NODEWISE_RUN_RESTARTS"] == "0":
        os.kill(os.getpid(), 9)
    if is_requeued:
        sys.exit()
    if name in ("status", "counted"):
        sys.exit(75)
    if name == "own":
        Path("own").mkdir()
        Path("own/last.pt").write_text("1")
        time.sleep(500)
    if name == "map":  # Its second task outlasts the warning.
        nw.map(time.sleep, [0, 500], resume="journal", workers_per_node=2)
    nw.should_stop()
    if name != "unsaved":
        note_progress()
    if name == "broken":
        sys.exit(3)
    Path(f"{name}.up").touch()
    if name in ("crash", "cancelled", "unsaved"):
        while not nw.should_stop():
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    while True:  # as in a long epoch
        nw.barrier()
        time.sleep(0.5)
    """


@pytest.mark.timeout(400)
def test_a_job_that_has_saved_is_requeued_whatever_it_was_doing_and_no_other_is(cluster):
    cluster.write("job.py", JOB)
    cluster.run(
        """
        submit() { nodewise submit -Q -J $1 -o $1.log "${@:2}" job.py $1; }
        submit own -t1 --checkpoints own -- python
        submit busy -t1 -- srun python
        sbatch -Q -J plain -o plain.log --open-mode=append -t1 --wrap 'nodewise run job.py plain'
        submit map -t1 -c2 -- python
        wait_for test -e journal  # Its warning may come after 15 s, so the others must not slow its start.
        submit crash -t30 -- srun python
        submit unsaved -t30 -- nodewise run --restarts 1
        submit cancelled -t30 -- nodewise run
        submit broken -t30 -- python
        submit status -- python
        submit counted -- nodewise run --restarts 1
        wait_for test -e crash.up -a -e cancelled.up -a -e unsaved.up
        scancel --batch --signal=USR1 --name=crash
        scancel --name=cancelled
        scancel --batch --signal=USR1 --name=unsaved
        until ! squeue -h | grep -q .; do
          sleep 1
        done
        squeue -h -t all -O name,state,restartcnt > ends
        """,
        limit=350,
        nodes=1,
        cpus=11,
        quick_requeue=True,
    )
    logs = {path.stem: path.read_text() for path in cluster.folder.glob("*.log")}
    ends = {name: rest for name, *rest in map(str.split, (cluster.folder / "ends").read_text().splitlines())}
    expected = {
        name: ["COMPLETED", "1"] for name in ("own", "busy", "plain", "map", "crash", "status", "counted")
    }
    expected |= {"unsaved": ["FAILED", "0"], "cancelled": ["CANCELLED", "0"], "broken": ["FAILED", "0"]}
    assert ends == expected, logs
    assert [row["count"] for row in cluster.reports(name="counted")] == [0, 1, 2, 3]
    for name in "own", "busy", "plain":
        assert "at the time limit, and asking Slurm" in logs[name] and "Traceback" not in logs[name]


# It knows nothing of nodewise. Each run of the job makes ten steps, and then works on until its time is up.
OWN_CHECKPOINTS = """
    import os, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    rank, run = dist.get_rank(), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    step, total = torch.load("saves/last.pt") if os.path.exists("saves/last.pt") else (0, torch.zeros(1))
    while step < 30:
        if step == 10 * (run + 1):
            time.sleep(500)
        if (rank, step) == (1, 25) and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        step += 1
        part = torch.tensor([float(step)])
        dist.all_reduce(part)
        total += part
        if rank == 0:
            os.makedirs("saves", exist_ok=True)
            torch.save((step, total), "next.pt")
            os.replace("next.pt", "saves/last.pt")
    print(f"total {total.item():g} in run {run}")
    dist.destroy_process_group()  # Without it, gloo now and then aborts the process at exit.
"""


@pytest.mark.timeout(500)
def test_an_unchanged_torchrun_script_gets_through_two_time_limits_and_a_kill(cluster):
    cluster.write("train.py", OWN_CHECKPOINTS)
    result = cluster.run(
        """
        export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # Without it, torchrun's own restart can hang.
        nodewise submit --wait -t1 -c2 --checkpoints saves -- torchrun --nproc-per-node 2 --max-restarts 1 \\
          --rdzv-backend c10d --rdzv-endpoint node1:29400 train.py
        """,
        limit=450,
        nodes=1,
        quick_requeue=True,
    )
    assert re.search("total 930 in run [23]", result.out) and (cluster.folder / "killed").exists(), result
