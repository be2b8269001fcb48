"""Damage to what a map or a job has recorded is passed over or named. It never gives a wrong result."""

import contextlib
import json
import math
import pickle
import shutil
from collections import deque
from pathlib import Path

import pytest
from click.testing import CliRunner
from fuzz.damage import chances, damaged, little_memory, replaced

import nodewise as nw
from nodewise._cli import main
from nodewise._jobs import logged, record
from nodewise._tasks.journal import driver_folder, leftovers
from nodewise._tasks.reporting.rows import rows
from nodewise._tasks.scheduling.inheritance import Inheritance

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]
ITEMS = [(number, f"in-{number}") for number in range(6)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # so that nothing asks Slurm


def status(*arguments):
    result = CliRunner().invoke(main, ["status", *arguments], catch_exceptions=False)
    assert not result.exit_code or len(result.stderr.split()) > 5, result.output
    return result.stdout


def run_map(folder="r", **options):
    def task(item):
        return Path("common").read_text() + Path(item[1]).read_text()

    return nw.map(task, ITEMS, resume=folder, progress=False, workers_per_node=1, **options)


@pytest.fixture
def wanted():
    """The results of three runs. The later ones reuse results and items, accept an edit, and run one task again."""
    for name in "common", *dict(ITEMS).values():
        Path(name).write_text(name)
    run_map()
    Path("in-1").write_text("accepted")
    run_map(on_change="accept")
    Path("in-2").write_text("edited")
    return run_map(on_change="rerun")


def damage_a_journal(folder, chance):
    path = chance.choice(sorted(Path(folder).glob("*.journal")))
    is_lost = chance.random() < 0.1 and path.name != "run-0003.journal"
    return replaced(path, None if is_lost else damaged(path.read_bytes(), chance))


def test_a_damaged_journal_shows_each_item_with_its_own_result_or_none(wanted):
    errors = set()
    for chance in chances(80):
        with damage_a_journal("r", chance), little_memory():
            for option in "--csv", "--json":
                status("r", option)
            with contextlib.suppress(nw.NodewiseError):
                for index, result in enumerate(nw.results("r")):
                    assert isinstance(result, Exception) or result == wanted[index]
            for index, row in enumerate(rows(Path("r"))):
                assert row["item"] in (None, ITEMS[index])
                assert row["result"] == (None if row["error"] else wanted[index])
                errors.add(row["error"])
    assert any("run-0001.journal is damaged" in error for error in errors - {None})


def test_damage_to_a_journal_hides_no_edit(wanted):
    for chance in chances(8):
        for name in "common", *dict(ITEMS).values():
            Path(name).write_text(name)
        shutil.copytree("r", "copy")
        edited = chance.choice(["common", "in-4"])
        Path(edited).write_text("new")
        with damage_a_journal("copy", chance), damage_a_journal("copy", chance):
            results = run_map("copy", on_change="rerun")
        assert results == [Path("common").read_text() + Path(name).read_text() for _, name in ITEMS]
        shutil.rmtree("copy")


def test_a_driver_takes_no_result_from_a_damaged_file_that_workers_have_left():
    name, payload = bytes(range(16)), pickle.dumps("a result " * 20)
    task = (0, 0), b"item" + name
    outcome = (task[0], 0, 0, 0.0, 1.0, payload, 0)
    folder = driver_folder.make(Path("r"))
    leftovers.store(folder, leftovers.Leftovers(1, "7", None, 0.0, {name: outcome}, {}))
    (path,) = folder.iterdir()

    def inherit():
        queue = deque([task])
        inheritance = Inheritance(driver_folder.Succession(str(folder), "", "7", 2, [1]), is_batch=False)
        return [report.outcomes for report in inheritance.sort_out(queue, {})], list(queue)

    assert inherit() == ([[outcome]], [])
    whole = path.read_bytes()
    for chance in chances(300):
        with replaced(path, data := damaged(whole, chance)), little_memory():
            assert data == whole or inherit() == ([], [task])


def test_damaged_logged_values_do_not_hide_a_job_or_stop_its_next_attempt():
    folder = record.folder("local-1f")
    for first in 0, 5:
        curves = logged.Curves()
        for step, value in enumerate([1.5, -1e308, 1e308, 5e-324, math.nan, math.inf, 0.0, 3.0], first):
            curves.add("loss", step, value)
            curves.add("<b>\x1b", step << 40, 2.0)
        logged.CurveFile(folder).write(curves)
    (path,) = folder.glob("logged-*")
    attempt = {"requeue": 0, "started": 1.7e9, "seen": 1.7e9 + 60}
    (folder / "record-0-0-a.json").write_text(json.dumps({"version": 1, "attempts": [attempt]}))
    assert json.loads(status("local-1f", "--json"))["logged"]["loss"]
    for chance in chances(60):
        with replaced(path, damaged(path.read_bytes(), chance)), little_memory():
            assert "\x1b" not in status("local-1f", "--html=page.html")
            assert "<b>" not in Path("page.html").read_text()
            assert "logged" in json.loads(status("local-1f", "--json"), parse_constant=pytest.fail)
            logged.CurveFile(folder).write(curves)
            assert logged.read(folder).points["loss"][-1] == (12, 3.0)
            for file in folder.glob("logged-*"):
                file.unlink()
