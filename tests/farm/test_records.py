"""`nw.Run`, `status --csv`, a folder of maps and `cancel`, for maps on this machine; and a pool's change of driver."""

import csv
import dataclasses
import io
import json
import pickle
import threading
import time
from collections import deque
from pathlib import Path

import cloudpickle
import pytest
from click.testing import CliRunner
from harness import wait_for

import nodewise as nw
from nodewise._cli import main
from nodewise._tasks import policy
from nodewise._tasks.journal import contents, leftovers
from nodewise._tasks.journal.driver_folder import Succession
from nodewise._tasks.messages import ID, PAYLOAD, Offer, Order
from nodewise._tasks.options import Options
from nodewise._tasks.reads import trailer, uses
from nodewise._tasks.reads.present import Present
from nodewise._tasks.scheduling.inheritance import Inheritance
from nodewise._tasks.workers.keeper import Keeper


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def nodewise(*words):
    return CliRunner().invoke(main, words)


def test_records_join_items_to_results_across_runs(monkeypatch):
    monkeypatch.setattr(contents, "_PAGE", 2)
    monkeypatch.setattr(contents, "_PAGE_BYTES", 32)
    monkeypatch.setattr(contents, "_MOST_PAGES", 2)
    nw.map(abs, range(-9, 0), resume="r", workers_per_node=1)
    items = [-10, "x", *range(-1, -10, -1)]
    for given in items, items, iter(items):
        with pytest.raises(nw.TasksFailed):
            list(nw.imap(abs, given, resume="r", workers_per_node=1))
        run = nw.Run("r")
        rows = list(run.records())
        assert [(row["item"], row["result"]) for row in rows] == [
            (n, None if n == "x" else -n) for n in items
        ]
        assert [bool(row["error"]) for row in rows] == [item == "x" for item in items]
        assert all(row["host"] and row["seconds"] >= 0 and row["peak_memory"] >= 0 for row in rows)
    assert run.state() == "finished"
    with pytest.raises(nw.TasksFailed) as failed:
        run.result()
    assert failed.value.results[0] == 10 and "TypeError" in str(failed.value.results[1])


def test_an_item_is_stored_without_what_its_text_would_hide(monkeypatch):
    @dataclasses.dataclass
    class Login:
        user: str
        password: str = dataclasses.field(repr=False)

    monkeypatch.setenv("API_TOKEN", "t0ps3cret")
    plain = {"path": Path("a"), "sizes": (1, 2.5)}
    nw.map(
        bool,
        [plain, Login("ada", "hunter22"), "key t0ps3cret", ["t0ps3cret"]],
        resume="r",
        workers_per_node=1,
    )
    items = [row["item"] for row in nw.Run("r").records()]
    assert items[0] == plain and type(items[1]) is str and items[2:] == ["key ***", "['***']"]
    stored = Path("r/run-0001.journal").read_bytes()
    assert b"hunter22" not in stored and b"t0ps3cret" not in stored


@dataclasses.dataclass
class Call:
    prompt: str
    api_key: str


def test_what_an_item_names_as_a_secret_stays_out_of_the_journal(monkeypatch):
    def task(item):
        if isinstance(item, dict) and "password" in item:
            raise ValueError(f"{item['password']} is refused")

    monkeypatch.setenv("API_TOKEN", "hush" * 100)
    secret = [
        Call("x" * 300, "sk-hush1234567890"),
        {"user": "ada", "password": "hush, hush"},
        {"headers": {"Authorization": "Bearer hush.123.456789"}},
        "https://host/file?X-Amz-Signature=hush0123456789&page=2",
        ["--hf-token", "hf_hushAbcDefGhi"],
        ("hush" * 100, 1),
    ]
    innocent = [
        {"key": "shard-00000001", "token": "internationalization", "max_tokens": 100_000_000_000},
        {"password": "/run/login.txt", "signature": "def f(x1, y2): pass"},
        "Reset your password whenever you like.",
        "data/token=0a1b2c3d4e5f/part.parquet",
    ]
    with pytest.raises(nw.TasksFailed):
        nw.map(task, secret + innocent, resume="r", workers_per_node=1)
    rows = list(nw.Run("r").records())
    assert [row["item"] for row in rows[len(secret) :]] == innocent
    assert rows[1]["error"] == "ValueError: *** is refused"
    assert rows[3]["item"] == "https://host/file?X-Amz-Signature=***&page=2"
    assert b"hush" not in Path("r/run-0001.journal").read_bytes()


def test_cells_stay_text_and_a_folder_of_maps_is_a_pipeline():
    items = ["=1+1", " @SUM(A1)", 'a,"b"\nc', "-x", -1.5, "é"]
    nw.map(str, items, resume="runs/b/logs", workers_per_node=1)
    nw.map(str, [1], resume="runs/a", workers_per_node=1)
    rows = list(csv.DictReader(io.StringIO(nodewise("status", "runs/b/logs", "--csv").stdout)))
    assert [row["item"] for row in rows] == ["'=1+1", "' @SUM(A1)", 'a,"b"\nc', "'-x", "-1.5", "é"]
    assert rows[0]["result"] == "'=1+1"
    stages = json.loads(nodewise("status", "runs", "--json").stdout)["stages"]
    assert [(each["folder"], each["state"], each["done"]) for each in stages] == [
        ("b/logs", "finished", 6),
        ("a", "finished", 1),
    ]
    assert "6 of 6" in nodewise("status", "runs").stdout
    assert "one map" in nodewise("status", "runs", "--csv").stderr
    assert "Nothing is going" in nodewise("cancel", "runs").stdout


def test_cancel_ends_a_map_that_is_in_no_job():
    errors = []

    def call():
        with pytest.raises(nw.NodewiseError) as error:
            nw.map(time.sleep, [200], resume="r")
        errors.append(str(error.value))

    caller = threading.Thread(target=call)
    caller.start()
    run = nw.Run("r")
    wait_for(lambda: Path("r/run-0001.journal").exists() and run.state() == "running")
    with pytest.raises(TimeoutError):
        run.result(timeout=0)
    run.cancel()
    caller.join()
    assert "was cancelled" in errors[0] and run.state() == "cancelled"
    with pytest.raises(nw.NodewiseError, match="was cancelled"):
        run.result()


def test_what_cannot_be_detached_is_refused():
    with pytest.raises(nw.NodewiseError, match="options of the worker jobs"):
        nw.start(abs, [1], resume="r", engine=None)
    with pytest.raises(TypeError, match="retry"):
        nw.start(abs, [1], resume="r", engine=nw.Slurm(), retry=1)
    with pytest.raises(nw.NodewiseError, match="Cannot read"):
        nw.Run("r").state()
    assert "--detach needs" in nodewise("map", "--detach", "echo", "a").stderr


def results(pool, count):
    found = []
    wait_for(lambda: found.extend(pool.report().outcomes) or len(found) >= count)
    return {outcome[ID][1]: pickle.loads(outcome[PAYLOAD]) for outcome in found}


def end(keeper):
    keeper.stop(0)
    wait_for(lambda: not any(thread.name == "nodewise-pool" for thread in threading.enumerate()))


def test_a_new_driver_gets_each_result_once_though_its_items_have_moved(tmp_path):
    def task(name):
        with open("ran", "a") as file:
            file.write(name)
        while not Path(f"go-{name}").exists():
            time.sleep(0.01)
        return name

    def tasks(names):
        return [((0, index), pickle.dumps(name) + name.encode() * 16) for index, name in enumerate(names)]

    work = Options(task).work()
    slots = policy.divide(Offer("here", 2, []), work.needs)
    keeper = Keeper(1, Succession(str(tmp_path), "group", "7", 1, []))
    first = keeper.attach(work, slots)
    try:
        first.take(Order(tasks("ab")))
        Path("go-a").touch()
        assert results(first, 1) == {0: "a"}  # This driver dies before it has recorded that.
        keeper.detach()
        keeper.store_results()

        keeper.driver = keeper.driver._replace(run=2, sound=[1])
        queue = deque(tasks("bca"))
        (stored,) = Inheritance(keeper.driver, False).sort_out(queue, {})
        assert [outcome[ID][1] for outcome in stored.outcomes] == [2]
        assert not Inheritance(keeper.driver._replace(sound=[]), False).sort_out(deque(tasks("a")), {})
        assert keeper.kept().names == {b"b" * 16}
        second = keeper.attach(work, slots)
        second.take(Order(list(queue)))
        for name in "bc":
            Path(f"go-{name}").touch()
        assert results(second, 2) == {0: "b", 1: "c"}
        assert sorted(Path("ran").read_text()) == ["a", "b", "c"]
    finally:
        end(keeper)


@pytest.mark.parametrize(("changed", "is_taken"), [("UNREAD", True), ("SCALE", False), ("n", False)])
def test_another_jobs_driver_takes_a_stored_result_only_if_what_it_used_is_unchanged(
    tmp_path, monkeypatch, changed, is_taken
):
    Path("n").write_text("1")
    used = [(uses.VARIABLE, "SCALE", b""), (uses.PACKAGE, "pytest", b"")]
    standing = trailer.pack_set([*used, (uses.FILE, "n", Present().state(uses.FILE, "n"))])
    name = bytes(16)
    outcome = (0, 0), 0, 0, 0.0, 1.0, pickle.dumps(1) + trailer.short(standing), 0
    leftovers.note_surroundings(tmp_path, 1, Present())
    known = {trailer.digest(standing): standing}
    leftovers.store(tmp_path, leftovers.Leftovers(1, "7", None, 0.0, {name: outcome}, known))

    monkeypatch.setenv(changed, "2")
    Path(changed).write_text("2")
    inheritance = Inheritance(Succession(str(tmp_path), "group", "8", 2, [1]), False)
    assert bool(inheritance.sort_out(deque([((0, 0), name)]), {})) == is_taken


def test_a_new_drivers_items_are_of_the_classes_that_its_function_knows(tmp_path):
    def program():
        class Point:
            pass

        return Options(lambda item: isinstance(item, Point)).work(), cloudpickle.dumps(Point())

    keeper = Keeper(1, Succession(str(tmp_path), "group", "7", 1, []))
    try:
        for run in 1, 2, 3:
            work, item = program()
            keeper.driver = keeper.driver._replace(run=run, sound=[1])
            pool = keeper.attach(work, policy.divide(Offer("here", 1, []), work.needs))
            pool.take(Order([((0, 0), item + bytes([run]) * 16)]))
            assert results(pool, 1) == {0: True}
            keeper.detach()
    finally:
        end(keeper)
