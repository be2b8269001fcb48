"""The demo, as its docstring says to run it."""

import re

import torch
from harness import ROOT

import nodewise as nw

DEMO = ROOT / "examples/char_lm.py"


def test_it_learns_and_resumes_on_separate_disks(cluster):
    command = f"srun -N3 python {DEMO} --data $LOCAL_DIR/corpus.txt --out $LOCAL_DIR/out --steps"
    out = cluster.run(f"{command} 20; {command} 25").out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", out)]
    assert losses[0] > 4.5 and losses[1] < 3.3
    assert (out.count("building the corpus"), out.count("resumed at step 20"), out.count("sample: ")) == (
        3,
        1,
        2,
    )


def test_a_run_that_loses_a_rank_ends_with_the_weights_of_an_unbroken_one(shell):
    shell.write(
        "unlucky.py",
        f"""
        import os, runpy, nodewise as nw
        calls, should_stop = iter(range(1, 99)), nw.should_stop

        def perhaps_die():
            if next(calls) == 8 and nw.detect().rank == 1 and nw.detect().restart_count == 0:
                wait_for(lambda: os.path.exists("committed"))
                os.kill(os.getpid(), 9)
            return should_stop()

        save = nw.Checkpoints.save
        def save_and_wait(self, step):
            save(self, step)
            self.wait()
            open("committed", "w").close()

        from probe import wait_for
        nw.should_stop, nw.Checkpoints.save = perhaps_die, save_and_wait
        runpy.run_path("{DEMO}")
        """,
    )
    run = "nodewise run --simulate-nodes 2 --preload torch --restarts 1"
    result = shell.run(f"{run} {DEMO} --steps 12 --out whole; {run} unlucky.py --steps 12 --out broken")
    assert "restart 1 of 1. The first cause: rank 1 on sim1 was killed" in result.err
    assert "resumed at step 1\n" in result.out
    whole, broken = (nw.Checkpoints.read(shell.folder / name, 12)["model"] for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
