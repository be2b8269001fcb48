"""`map` and `imap` on one machine, called from this process. Tasks are local functions, which travel by value."""

import contextlib
import functools
import itertools
import os
import pickle
import queue
import signal
import sqlite3
import threading
import time
import weakref
from collections import Counter, UserDict

import pytest
from harness import is_running, wait_for

import nodewise as nw
from nodewise._tasks.reporting import history


@pytest.fixture
def calls(tmp_path):
    """`calls.note(item)` in a task counts a try of it, and `calls()` gives the counts."""
    path = str(tmp_path / "calls")

    def count():
        with open(path, "a+") as file:
            file.seek(0)
            return Counter(file.read().split())

    def note(item):
        with open(path, "a") as file:
            file.write(f"{item}\n")
        return count()[str(item)]

    count.note = note
    return count


def failing(*args, **options):
    with pytest.raises(nw.TasksFailed) as caught:
        nw.map(*args, **options)
    return caught.value


def test_results_come_in_order_whatever_their_size():
    assert nw.map(lambda x: x * 2, range(20_000)) == list(range(0, 40_000, 2))
    sizes = [5_000_000, 0, 70_000, 1, 9_000_000]
    assert nw.map(lambda data: data * 2, (b"x" * size for size in sizes)) == [b"xx" * size for size in sizes]


def test_empty_input_does_nothing(tmp_path):
    assert nw.map(abs, [], resume=tmp_path / "run") == []
    assert list(nw.imap(abs, iter([]))) == []
    assert not (tmp_path / "run").exists()


def test_each_kind_of_failure_costs_only_its_task(calls):
    class Picky(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def task(x):
        calls.note(x)
        match x:
            case 3:
                raise Picky("this", "that")
            case 40:
                os.kill(os.getpid(), signal.SIGKILL)
            case 41:
                raise SystemExit(0)
            case 70:
                return threading.Lock()
        return -x

    items = [*range(99), threading.Lock()]
    failed = failing(task, items)
    errors = {failure.index: failure.error for failure in failed.failures}
    assert list(errors) == [3, 40, 41, 70, 99]
    assert type(errors[3]) is Picky and str(errors[3]) == "this and that"
    assert "SIGKILL" in str(errors[40])
    assert "result, a lock, cannot be pickled" in str(errors[70])
    assert "item 99 (<unlocked" in str(failed) and "cannot be pickled" in str(errors[99])
    assert 'raise Picky("this", "that")' in str(failed)
    assert [failure.item for failure in failed.failures] == [items[index] for index in errors]
    assert failed.failures[0].host == os.uname().nodename
    in_place = iter(failed.failures)
    assert failed.results == [next(in_place) if x in errors else -x for x in range(100)]
    assert calls() == {str(x): 3 if x == 40 else 1 for x in range(99)}
    assert list(map(str, pickle.loads(pickle.dumps(failed)).failures)) == list(map(str, failed.failures))


def test_retries(calls):
    def task(x):
        if calls.note(x) <= x:
            raise OSError("not yet")
        return x

    failed = failing(task, [0, 1, 2, 3], retries=2)
    assert failed.results[:3] == [0, 1, 2] and [failure.item for failure in failed.failures] == [3]
    assert calls() == {"0": 1, "1": 2, "2": 3, "3": 3}


@pytest.mark.parametrize("group", [None, 0])
@pytest.mark.slow
def test_a_timeout_ends_the_task_and_its_children_but_spares_setup(tmp_path, group):
    def task(state, x):
        import subprocess

        if x:
            with subprocess.Popen(["sleep", "600"], process_group=group) as child:
                (tmp_path / "pid").write_text(str(child.pid))
        return state

    failed = failing(task, [0, 1], setup=lambda: time.sleep(2.2) or "ready", task_timeout=2)
    assert failed.results[0] == "ready"
    assert isinstance(failed.results[1].error, TimeoutError)
    wait_for(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_slow_items_after_quick_ones_are_spread_over_all_workers(tmp_path):
    def task(x):
        if x >= 5000:  # each of these waits for the other two, so all three must be running
            (tmp_path / str(x)).touch()
            while len(os.listdir(tmp_path)) < 3:
                time.sleep(0.01)
        return x

    items = [*range(4000), 5000, 5001, 5002, *range(4000, 5000)]
    assert nw.map(task, items, workers_per_node=3, task_timeout=60) == items


def test_setup_runs_once_in_each_worker_with_its_share(monkeypatch, calls):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    monkeypatch.setenv("OMP_NUM_THREADS", "64")

    def setup():
        calls.note(os.environ["CUDA_VISIBLE_DEVICES"])
        while len(calls()) < 2:
            time.sleep(0.01)
        return os.environ["OMP_NUM_THREADS"], nw.detect().world_size

    options = {"gpus_per_task": 2, "workers_per_node": 8}
    results = nw.map(lambda state, _: state, range(50), setup=setup, **options)
    assert calls() == {"4,5": 1, "6,7": 1}
    assert {size for _, size in results} == {1} and "64" not in {threads for threads, _ in results}
    assert nw.map(lambda _: os.environ["CUDA_VISIBLE_DEVICES"], [0]) == [""]


@pytest.mark.parametrize(
    ("setup", "said"),
    [(lambda: 1 / 0, "setup failed: ZeroDivisionError"), (lambda: os._exit(3), "exited with status 3")],
)
def test_a_failed_setup_stops_the_run(setup, said):
    with pytest.raises(nw.NodewiseError, match=f"On {os.uname().nodename}.*{said}") as caught:
        nw.map(lambda state, x: x, range(1000), setup=setup)
    assert not isinstance(caught.value, nw.TasksFailed)


def test_batches_are_recorded_per_item_and_retried_singly(tmp_path):
    def task(batch):
        return [(100 // x, len(batch)) for x in batch]

    failed = failing(task, [1, 2, 3, 4, 0, 5, 6, 7], batch_size=3, resume=tmp_path)
    assert [failure.index for failure in failed.failures] == [4]
    assert [result[1] for result in failed.results if isinstance(result, tuple)] == [3, 3, 3, 1, 1, 2, 2]
    assert nw.map(task, [7, 10, 1, 20], batch_size=3, resume=tmp_path) == [(14, 2), (10, 2), (100, 3), (5, 2)]
    assert "returned 0 results" in str(failing(lambda batch: [], [1, 2], batch_size=2))


def test_a_batch_whose_result_is_not_a_list_fails_rather_than_giving_its_keys():
    class Frame(list):
        columns = "ids", "mask"

    def task(batch):
        return UserDict(dict.fromkeys(batch)) if batch[0] < 2 else Frame(batch)

    failed = failing(task, range(4), batch_size=2)
    assert [str(each).split()[-1] for each in failed.results] == ["UserDict."] * 2 + ["Frame."] * 2


@pytest.mark.slow
def test_a_run_whose_first_hundred_tasks_fail_stops_early(tmp_path):
    def task(x):
        return 1 // (x < 0)

    failed = failing(task, range(100_000))
    assert "stopped early" in str(failed) and 100 <= len(failed.failures) < 5000
    assert len(failed.results) == 100_000 and "not run" in str(failed.results[-1])
    # A resumed run begins with its old failures, and must get past them.
    nw.map(task, [-1], resume=tmp_path)
    assert failing(task, [*range(300), -1, -2], resume=tmp_path).results[-2:] == [1, 1]


def test_log_dir_keeps_the_output_of_python_and_of_c(tmp_path, capfd):
    def task(x):
        import ctypes

        if x == 7:
            print("from Python")
            ctypes.CDLL(None).puts(b"from C")

    nw.map(task, range(100), log_dir=tmp_path / "logs", workers_per_node=3, progress=False)
    (log,) = (tmp_path / "logs").iterdir()
    assert log.read_text() == "from Python\nfrom C\n[nodewise: end of the output of item 7]\n"
    assert capfd.readouterr() == ("", "")


def test_the_last_line_says_how_busy_the_cores_were(capfd):
    nw.map(time.sleep, [0.01] * 4, workers_per_node=1, cpus_per_task=1)
    (line,) = capfd.readouterr().err.splitlines()
    assert (
        line.startswith("nodewise: 4 tasks done in ") and "; 1 core on 1 node, " in line and "% busy" in line
    )


def test_a_task_may_call_map():
    assert nw.map(lambda n: sum(nw.map(abs, range(n))), [3, 4]) == [3, 6]


def test_imap_reads_a_bounded_way_ahead_and_ends_its_workers():
    source = itertools.count()
    results = nw.imap(lambda x: (x, os.getpid()), source, workers_per_node=2)
    taken = list(itertools.islice(results, 30_000))
    results.close()
    assert [x for x, _ in taken] == list(range(30_000))
    assert next(source) < 150_000
    assert not any(map(is_running, {pid for _, pid in taken}))


def test_imap_yields_a_failure_in_its_place_and_raises_at_the_end():
    seen = []
    with pytest.raises(nw.TasksFailed) as caught:
        seen.extend(nw.imap(lambda x: 6 // x, iter([1, 0, 2])))
    assert seen == [6, caught.value.failures[0], 3] and isinstance(seen[1], Exception)


def test_imap_finishes_what_came_before_an_error_of_its_source():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(nw.imap(abs, (6 // x for x in [1, 2, 0, 3]), batch_size=None))
    assert seen == [6, 3]


def test_imap_records_while_its_consumer_is_away_and_refuses_a_second_run(tmp_path):
    results = nw.imap(abs, range(8), resume=tmp_path)
    next(results)
    wait_for(lambda: history.describe(history.read(tmp_path))["recorded"] == 8)
    assert list(results) == list(range(1, 8))
    endless = nw.imap(abs, itertools.count(), resume=tmp_path)
    next(endless)
    with pytest.raises(nw.NodewiseError, match="in use by a run that is still going"):
        nw.map(abs, [1], resume=tmp_path)
    endless.close()
    assert nw.map(abs, [1], resume=tmp_path) == [1]


def test_resume_runs_only_what_is_not_recorded(tmp_path, calls):
    def task(x):
        if calls.note(x) == 1 and x == "bad":
            raise ValueError(x)
        return x.upper()

    failing(task, ["a", "bad", "b", "a"], resume=tmp_path / "run")
    items = ["new", "b", "a", "bad", "a", "a"]
    assert nw.map(task, items, resume=tmp_path / "run") == [x.upper() for x in items]
    assert list(nw.imap(task, items, resume=tmp_path / "run")) == [x.upper() for x in items]
    assert calls() == {"a": 3, "b": 1, "bad": 2, "new": 1}
    assert len(list((tmp_path / "run").iterdir())) == 3


def test_items_without_an_identity_need_a_key(tmp_path, calls):
    class Thing:
        def __init__(self, name):
            self.name = name

    def task(thing):
        return calls.note(thing.name)

    with pytest.raises(nw.NodewiseError, match=r"Item 1 .*Thing.*key="):
        nw.map(task, ["fine", Thing("a")], resume=tmp_path / "run")
    for _ in range(2):
        assert nw.map(task, [Thing("a")], resume=tmp_path / "run", key=lambda thing: thing.name) == [1]


def test_imap_may_be_fed_by_its_consumer():
    def waiting(todo):
        while (item := todo.get()) is not None:
            yield item

    for source, size in (lambda todo: iter(todo.get, None), None), (waiting, 8):
        todo, seen = queue.Queue(), []
        todo.put(0)
        for result in nw.imap(lambda x: [x[0] + 1] if size else x + 1, source(todo), batch_size=size):  # noqa: B023
            seen.append(result)
            todo.put(result if result < 3 else None)
        assert seen == [1, 2, 3]


def test_imap_reads_from_sqlite_in_the_thread_that_opened_it():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        rows = database.execute("values (-1), (-2)")
        assert list(nw.imap(abs, (row[0] for row in rows))) == [1, 2]


def test_imap_reads_large_items_a_bounded_number_of_bytes_ahead():
    class Large:
        def __reduce__(self):
            return bytes, (bytes(1 << 20),)

    alive, most = weakref.WeakSet(), 0

    def items():
        nonlocal most
        yield from [b""] * 3000  # after quick items, the workers ask for thousands
        for _ in range(300):
            alive.add(item := Large())
            most = max(most, len(alive))
            yield item

    assert sum(nw.imap(len, items(), workers_per_node=2)) == 300 << 20 and most < 80


def test_a_data_frame_as_items_is_refused_but_a_table_that_gives_rows_is_not():
    class DataFrame(list):
        columns = "a", "b"

    class Rows(list):
        columns = "a", "b"

    for call in nw.map, nw.imap:
        with pytest.raises(ValueError, match=r"its columns, not its rows.*to_dict"):
            call(str.upper, DataFrame("ab"))
    assert nw.map(str.upper, Rows("ab")) == ["A", "B"]


def test_a_tuple_from_a_batch_function_is_refused_but_a_list_of_tuples_is_not():
    with pytest.raises(nw.TasksFailed, match=r"returned a tuple.*list\(zip"):
        nw.map(lambda batch: (batch, batch), [1, 2], batch_size=2)
    assert nw.map(lambda batch: [(x, x) for x in batch], [1, 2], batch_size=2) == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"fn": 3}, "fn=3 .* a function"),
        ({"items": 3}, "items=3 is not iterable"),
        ({"retries": -1}, "retries=-1"),
        ({"retries": None}, "retries=None"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"workers_per_node": "4"}, "workers_per_node='4'"),
        ({"workers_per_node": 10**9}, "at most 10000"),
        ({"gpus_per_task": 0.5}, "gpus_per_task=0.5"),
        ({"task_timeout": float("nan")}, "task_timeout=nan"),
        ({"batch_size": 10**18}, "batch_size=1000000000000000000 .* at most"),
        ({"grace": -1}, "grace=-1"),
        ({"grace": "5"}, "grace='5'"),
        ({"mem_per_task": 8000}, "mem_per_task=8000 .* unit"),
        ({"mem_per_task": "lots"}, "mem_per_task='lots' .*8G"),
        ({"on_change": "ignore"}, "on_change='ignore' .*rerun"),
        ({"version": object()}, "version=<object"),
        ({"resume": True}, "resume=True"),
        ({"resume": ""}, "resume=''"),
        ({"resume": os.devnull}, "not a folder"),
        ({"log_dir": f"{os.devnull}/logs"}, "log_dir"),
        ({"log_dir": "/proc"}, "cannot write /proc/.*Give log_dir"),  # where even root can make no file
        ({"engine": "dask"}, "engine='dask'.*distributed.Client"),
        ({"cpus_per_task": 9999}, f"cpus_per_task=9999 .* on {os.uname().nodename}"),
        ({"gpus_per_task": 99}, "gpus_per_task=99 fits nowhere"),
        ({"fn": functools.partial(print, threading.Lock())}, "cannot be pickled.*setup="),
    ],
)
def test_bad_arguments(options, said):
    with pytest.raises(nw.NodewiseError, match=said):
        nw.map(**{"fn": abs, "items": [1], **options})
