"""The README's training example, under the README's own command."""

from harness import ROOT, examples


def test_it_gets_through_a_time_limit_in_mid_epoch(cluster):
    cluster.write("train.py", examples(ROOT / "README.md")[0])
    cluster.run(
        """
        (wait_for pgrep -f 'agent.bootstrap trai[n]'; scancel --batch --signal=USR1 1) >/dev/null &
        nodewise submit --wait -N2 --time=4:00:00 -o log -- \\
          nodewise run --restarts 10 --spares 1 --stall-after 600 train.py || { cat log; exit 1; }
        """,
        nodes=2,
        quick_requeue=True,
    )
    steps = sorted(int(path.name.split("-")[2]) for path in (cluster.folder / "runs/points").glob("*-step-*"))
    assert len(steps) >= 2
    assert 0 < steps[0] < 16
    assert steps[-1] == 200
