"""`nw.Executor`, maps that run on one, and the joblib backend."""

import asyncio
import concurrent.futures as futures
import gc
import importlib
import operator
import os
import signal
import sys
import threading
import time

import pytest
from harness import is_running, wait_for

import nodewise as nw
from nodewise._tasks import script_classes


@pytest.fixture(scope="module")
def executor():
    with nw.Executor(workers_per_node=2) as executor:
        yield executor


def waiter(path):
    def wait(value=None):
        path.with_suffix(".pid").write_text(f"{os.getpid()}\n")
        while not path.exists():
            time.sleep(0.01)
        return value

    return wait


def pid_waiting_for(path):
    file = path.with_suffix(".pid")
    return int(wait_for(lambda: file.exists() and file.read_text()))


def test_it_is_a_standard_executor(executor):
    assert isinstance(executor, futures.Executor)
    assert executor.submit(int, "ff", base=16).result() == 255
    assert list(executor.map(pow, range(3000), [2] * 3000)) == [x * x for x in range(3000)]
    done = futures.as_completed([executor.submit(abs, -x) for x in range(20)])
    assert sorted(future.result() for future in done) == list(range(20))

    async def main():
        return await asyncio.get_running_loop().run_in_executor(executor, os.getpid)

    assert asyncio.run(main()) != os.getpid()


def test_a_failure_of_any_kind_costs_only_its_future(executor):
    def bad():
        raise KeyError("inside")

    error = executor.submit(bad).exception()
    assert type(error) is KeyError and 'raise KeyError("inside")' in error.__notes__[0]
    assert "exited with status 3" in str(executor.submit(os._exit, 3).exception())
    assert "cannot be pickled" in str(executor.submit(abs, threading.Lock()).exception())
    assert "cannot be pickled" in str(executor.submit(threading.Lock).exception())
    assert all(executor.submit(bad).exception() for _ in range(120))
    assert executor.submit(abs, -1).result() == 1


def test_futures_among_the_arguments_are_replaced_by_their_results(executor, tmp_path):
    first, foreign, changing = executor.submit(waiter(tmp_path / "go"), 2), futures.Future(), [1]
    total = executor.submit(
        lambda parts, by, rest: sum(parts + rest) * by, [first, 3, first], by=foreign, rest=changing
    )
    changing.append(1000)
    assert executor.submit(abs, -1).result() == 1 and not total.done()
    (tmp_path / "go").touch()
    foreign.set_result(10)
    assert total.result() == 80


def test_a_failed_or_cancelled_future_passes_down_a_long_chain(executor):
    failing, cancelled = futures.Future(), futures.Future()
    ends = [failing, cancelled]
    for _ in range(1500):
        ends = [executor.submit(operator.add, end, 1) for end in ends]
    failing.set_exception(error := ValueError("the first"))
    cancelled.cancel()
    assert not futures.wait(ends).not_done
    assert ends[0].exception() is error and ends[1].cancelled()


def test_a_task_has_the_values_of_the_moment_when_it_was_submitted(executor):
    number, table = 1, {"key": 1}

    def helper():
        return number

    def plain():
        return helper()

    def with_table():
        return table["key"]

    before = [executor.submit(plain), executor.submit(with_table)]
    number = table["key"] = 2
    after = [executor.submit(plain), executor.submit(with_table)]
    assert [future.result() for future in before + after] == [1, 1, 2, 2]


def test_no_future_or_joblib_call_sees_what_an_earlier_one_did_to_its_callable(executor):
    import joblib

    import nodewise.compat.joblib  # noqa: F401

    class Model:
        def __init__(self):
            self.seen = []

        def fit(self, x):
            self.seen.append(x)
            return self.seen

    def grow(values):
        values.append(0)
        return len(values)

    model = Model()
    assert [executor.submit(model.fit, x).result() for x in "abcd"] == [["a"], ["b"], ["c"], ["d"]]
    with joblib.parallel_config(backend="nodewise", engine=executor):
        shared = []
        assert joblib.Parallel(batch_size=3)(joblib.delayed(grow)(shared) for _ in range(6)) == [1] * 6


def test_a_scripts_class_has_the_attributes_of_the_moment_of_each_call(shell):
    shell.write(
        "job.py",
        """
        import concurrent.futures, queue, nodewise as nw
        from probe import report

        class Config:
            rate = 0
            seen = []

        def train(*_):
            return Config.rate

        def of_item(config):
            return config.rate

        def count():
            Config.seen.append(0)
            return len(Config.seen)

        with nw.Executor(workers_per_node=1) as executor:
            for Config.rate in 1, 2, 1:
                report(
                    function=executor.submit(train).result(),
                    argument=executor.submit(of_item, Config()).result(),
                    item=nw.map(of_item, [Config()], engine=executor, progress=False),
                )
            report(counts=[executor.submit(count).result() for _ in range(3)])

            made = concurrent.futures.Future()
            waiting = executor.submit(train, made)
            Config.rate = 2
            made.set_result(Config())
            report(waited=waiting.result())

            # A future with another value runs on the map's worker between two of the map's tasks.
            items = queue.Queue()
            results = nw.imap(train, iter(items.get, None), engine=executor)
            items.put("before")
            before = next(results)
            Config.rate = 3
            between = executor.submit(train).result()
            items.put("after")
            items.put(None)
            report(interleaved=[before, between, *results])
        """,
    )
    shell.run("python job.py")
    assert shell.reports() == [
        *({"function": rate, "argument": rate, "item": [rate]} for rate in (1, 2, 1)),
        {"counts": [1, 1, 1]},
        {"waited": 1},
        {"interleaved": [2, 3, 2]},
    ]


def test_cloudpickle_still_has_the_table_of_classes_that_each_work_replaces():
    assert script_classes.OWN_COPIES.is_on()


def test_maps_share_its_workers_with_each_other_and_with_futures(tmp_path):
    with nw.Executor(workers_per_node=1, setup=lambda: "state") as executor:
        state, pid = executor.submit(lambda state: (state, os.getpid())).result()
        first = nw.imap(lambda n: n + 1, range(5000), engine=executor)
        second = nw.imap(
            lambda by, ns: [n * by for n in ns], first, setup=lambda: 2, batch_size=7, engine=executor
        )
        assert list(second) == list(range(2, 10_002, 2))
        for _ in range(2):
            assert nw.map(lambda _: os.getpid(), range(9), engine=executor, resume=tmp_path) == [pid] * 9
        with pytest.raises(nw.TasksFailed, match=r"item 1 \(0\).*ZeroDivisionError"):
            nw.map(lambda n: 1 // n, [1, 0], engine=executor)
        assert (state, executor.submit(lambda _: os.getpid()).result()) == ("state", pid)
        with pytest.raises(nw.NodewiseError, match="setup failed: ZeroDivisionError"):
            nw.map(max, [1], setup=lambda: 1 / 0, engine=executor)
        with pytest.raises(nw.NodewiseError, match="its own gpus_per_task"):
            nw.map(abs, [1], gpus_per_task=1, engine=executor)
        assert nw.map(abs, [-1], engine=executor) == [1]
    with pytest.raises(RuntimeError, match="shut down"):
        nw.map(abs, [1], engine=executor)


def test_a_map_that_is_closed_ends_its_own_tasks_and_no_others(executor, tmp_path):
    other, stuck = executor.submit(waiter(tmp_path / "go"), "kept"), waiter(tmp_path / "never")
    pid_waiting_for(tmp_path / "go")
    results = nw.imap(lambda n: n and stuck(), range(50), engine=executor)
    assert next(results) == 0
    pid = pid_waiting_for(tmp_path / "never")
    results.close()
    wait_for(lambda: not is_running(pid))
    (tmp_path / "go").touch()
    assert other.result() == "kept" and executor.submit(abs, -1).result() == 1


def test_a_map_that_outlives_its_executor_gives_what_needs_no_worker(tmp_path):
    nw.map(abs, [-1, -2], resume=tmp_path)
    with nw.Executor(workers_per_node=1) as executor:
        go_on = threading.Event()

        def then_nothing():
            yield -1
            go_on.wait()

        def then_more():
            yield from then_nothing()
            yield -2

        unread = nw.imap(abs, [-1, -2], resume=tmp_path, engine=executor)
        finished = nw.imap(abs, then_nothing(), engine=executor)
        unfinished = nw.imap(abs, then_more(), engine=executor)
        assert next(finished) == next(unfinished) == 1
    go_on.set()
    assert list(unread) == [1, 2] and list(finished) == []
    with pytest.raises(nw.NodewiseError, match="has been shut down"):
        next(unfinished)


def test_shutdown_finishes_or_cancels_what_waits_and_ends_the_workers(tmp_path):
    executor = nw.Executor(workers_per_node=1)
    running = executor.submit(waiter(tmp_path / "go"), 1)
    waiting = [executor.submit(abs, n) for n in range(20)] + [executor.submit(abs, futures.Future())]
    pid = pid_waiting_for(tmp_path / "go")
    assert running.running() and not running.cancel()
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(abs, 1)
    (tmp_path / "go").touch()
    executor.shutdown()
    assert running.result() == 1 and not is_running(pid)
    assert all(future.cancelled() for future in waiting[2:])

    dropped = nw.Executor().submit(os.getpid)
    gc.collect()
    wait_for(lambda: not is_running(dropped.result()))


def test_retries_and_time_limits_are_the_executors(tmp_path):
    def third_time(path):
        with path.open("a") as file:
            return 1 // (file.write("x") and file.tell() == 3)

    with nw.Executor(retries=2, workers_per_node=1) as executor:
        assert executor.submit(third_time, tmp_path / "a").result() == 1
        assert nw.map(third_time, [tmp_path / "b"], engine=executor) == [1]
    with nw.Executor(task_timeout=0.2) as executor:
        assert isinstance(executor.submit(time.sleep, 600).exception(), TimeoutError)


def test_an_executor_that_cannot_start_fails_its_futures():
    with nw.Executor(setup=lambda: 1 / 0) as executor:
        errors = [
            future.exception() for future in [executor.submit(abs, futures.Future()), executor.submit(abs)]
        ]
        assert all("setup failed: ZeroDivisionError" in str(error) for error in errors)
        with pytest.raises(futures.BrokenExecutor, match="setup failed"):
            executor.submit(abs, 1)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_workers": 2}, "no option max_workers.*workers_per_node"),
        ({"resume": "run"}, "no option resume"),
        ({"engine": 4}, "engine=4.*workers_per_node"),
        ({"retries": -1}, "retries=-1"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(nw.NodewiseError, match=said):
        nw.Executor(**options)


def test_a_script_waits_for_its_tasks_at_exit_but_not_after_ctrl_c(shell):
    shell.write(
        "job.py",
        """
        import dataclasses, os, sys, time, nodewise as nw
        from probe import report

        executor = nw.Executor(workers_per_node=1)

        @dataclasses.dataclass
        class Point:
            x: int

        def work(point):
            report(pid=os.getpid())
            time.sleep(point.x)
            return point

        assert executor.submit(work, executor.submit(Point, 0)).result() == Point(0)
        last = executor.submit(work, Point(int(sys.argv[1])))
        last.add_done_callback(lambda future: report(finished=not future.exception()))
        if sys.argv[1] != "0":
            last.result()
        """,
    )
    shell.run("python job.py 0")
    process = shell.start("exec python job.py 600")
    wait_for(lambda: len(shell.reports()) == 5)
    os.kill(process.pid, signal.SIGINT)
    process.wait(-signal.SIGINT)
    assert [row["finished"] for row in shell.reports() if "finished" in row] == [True, False]
    assert not any(is_running(row["pid"]) for row in shell.reports() if "pid" in row)


@pytest.mark.slow
def test_joblib_gets_results_and_errors_and_its_workers_end_with_the_block(executor):
    import joblib

    import nodewise.compat.joblib  # noqa: F401

    def pids():
        return set(joblib.Parallel()(joblib.delayed(os.getpid)() for _ in range(20)))

    with joblib.parallel_config(backend="nodewise", workers_per_node=1):
        assert joblib.Parallel()(joblib.delayed(abs)(-n) for n in range(500)) == list(range(500))
        (first,) = pids()
        assert first != os.getpid() and pids() == {first}
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel()(joblib.delayed(lambda n: time.sleep(600 // n))(n) for n in (0, 1))
        (last,) = pids()
    gc.collect()
    wait_for(lambda: not is_running(first) and not is_running(last))
    with joblib.parallel_config(backend="nodewise", engine=executor):
        assert all(map(is_running, pids()))


def test_a_joblib_before_1_5_is_refused_when_the_backend_is_imported(monkeypatch):
    import joblib

    monkeypatch.delattr(joblib.parallel.ParallelBackendBase, "submit")
    monkeypatch.setattr(joblib, "__version__", "1.4.2")
    monkeypatch.delitem(sys.modules, "nodewise.compat.joblib", raising=False)
    with pytest.raises(
        nw.NodewiseError, match=r"joblib 1\.5 or later, and this is joblib 1\.4\.2.*pip install"
    ):
        importlib.import_module("nodewise.compat.joblib")


def test_futures_maps_and_a_grid_search_spread_over_an_allocation(cluster, no_outside):
    cluster.write(
        "job.py",
        """
        import glob, os, socket
        import joblib, nodewise as nw, nodewise.compat.joblib
        from sklearn.datasets import load_iris
        from sklearn.model_selection import GridSearchCV
        from sklearn.tree import DecisionTreeClassifier
        from probe import report, wait_for

        def meet(stage, *_):
            open(f"{stage}-{socket.gethostname()}", "w").close()
            wait_for(lambda: len(glob.glob(f"{stage}-*")) == 2)
            return socket.gethostname(), os.getpid()

        def search(scoring):
            grid = GridSearchCV(DecisionTreeClassifier(random_state=0), {"max_depth": [1, 2, 3]}, scoring=scoring)
            return grid.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"].tolist()

        with nw.Executor() as executor:
            first = set(executor.map(meet, ["futures"] * 6))
            second = set(nw.map(meet, ["map"] * 6, engine=executor))
            report(hosts=sorted(host for host, _ in first), reused=first == second)
            with joblib.parallel_config(backend="nodewise", engine=executor):
                spread = search(lambda model, X, y: meet("search") and model.score(X, y))
        report(same=spread == search(None))
        """,
    )
    cluster.run("salloc -N2 --exclusive python job.py", nodes=2, cpus=1)
    assert cluster.reports() == [{"hosts": ["node1", "node2"], "reused": True}, {"same": True}]
