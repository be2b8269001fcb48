"""nw.spawn."""

import io
import os
import threading

import pytest

import nodewise as nw

SCRIPT = """
    import socket, nodewise as nw
    from probe import report

    class Local(Exception):
        pass

    def work(base):
        return socket.gethostname(), sum(nw.all_gather(base + nw.detect().rank)), "x" * 100_000

    def fail():
        if nw.detect().rank == 1:
            raise Local("on purpose")

    report(values=[value[:2] for value in nw.spawn(work, 10, per_node=2)])
    try:
        nw.spawn(fail, per_node=2)
    except Local as error:
        report(caught=str(error), origin="rank 1 on node1" in error.__notes__[-1])
"""


@pytest.mark.parametrize(("launch", "callers"), [("salloc -N2", 1), ("srun -N2 --ntasks-per-node=2", 4)])
def test_it_spans_the_allocation_or_uses_the_ranks_that_exist(cluster, launch, callers):
    cluster.write("job.py", SCRIPT)
    cluster.run(f"{launch} python job.py")
    values = [["node1", 46]] * 2 + [["node2", 46]] * 2
    assert len(cluster.reports(values=values)) == callers
    assert len(cluster.reports(caught="on purpose", origin=True)) == callers


def test_it_works_from_a_notebook(shell):
    shell.write(
        "cell",
        """
        import dataclasses, nodewise as nw
        @dataclasses.dataclass
        class Point:
            x: int
        values = nw.spawn(lambda: nw.broadcast(Point(nw.detect().node_rank), src=1), per_node=1, simulate_nodes=2)
        assert values == [Point(1), Point(1)], values
        """,
    )
    shell.run("python - < cell")


def test_output_reaches_a_stream_that_takes_only_text(monkeypatch):
    monkeypatch.setattr("sys.stdout", out := io.StringIO())
    assert nw.spawn(print, "hello", per_node=1) == [None]
    assert out.getvalue() == "[rank 0] hello\n"


def test_a_killed_rank_is_named():
    with pytest.raises(nw.RankLost, match=r"rank 1 on .* SIGKILL") as caught:
        nw.spawn(lambda: nw.detect().rank and os.kill(os.getpid(), 9), per_node=2)
    assert caught.value.rank == 1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nw.spawn(print, per_node=0), "per_node=0"),
        (lambda: nw.spawn(None, per_node=1), "not a function"),
        (lambda: nw.spawn(print, threading.Lock(), per_node=1), "its arguments"),
        (lambda: nw.spawn(lambda: threading.Lock(), per_node=1), "the lock that this rank returned"),
        (lambda: nw.spawn(os._exit, 0, per_node=1), "before the function returned"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(nw.NodewiseError, match=words):
        call()


def test_on_existing_ranks_a_caught_failure_leaves_the_next_call_in_step(shell):
    shell.write(
        "job.py",
        """
        import nodewise as nw, pytest
        rank = nw.detect().rank

        def trial(name):
            if name == "bad" and rank == 1:
                raise KeyError(name)
            return nw.all_gather(name)

        with pytest.raises(KeyError):
            nw.spawn(trial, "bad", per_node=3)
        assert nw.spawn(trial, "good", per_node=3) == [["good"] * 3] * 3
        with pytest.raises(nw.OutOfStep):
            nw.barrier() if rank else nw.spawn(print, per_node=3)
        """,
    )
    assert shell.run("nodewise run -n 3 job.py").err == ""
