"""`nw.log`: what is kept, and how `jobs`, `status` and the page show it."""

import json
import math
import re
import threading
from html.parser import HTMLParser
from unittest import mock

import pytest
from click.testing import CliRunner
from harness import ROOT, wait_for
from hypothesis import given
from hypothesis import strategies as st

import nodewise as nw
from nodewise._cli import main
from nodewise._jobs import logged, record, report
from nodewise._jobs.record import Attempt, Event
from nodewise._reports import job_page, job_text
from nodewise._training import log

ROW = {"id": "7", "name": "x", "state": "COMPLETED", "step": 9, "tasks_done": None, "maps": 0, "reason": None}


def curves_of(steps, value):
    curves = logged.Curves()
    for step in steps:
        curves.add("loss", step, float(value(step)))
    return curves


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30), st.booleans()), min_size=1, max_size=6))
def test_a_repeated_step_appears_once_with_its_last_value(stretches):
    wanted = {}
    earlier, own = logged.Curves(), logged.Curves()
    for number, (first, count, is_restart) in enumerate(stretches):
        if is_restart and own.points:
            earlier, own = logged.joined(earlier, own), logged.Curves()
        wanted = {step: value for step, value in wanted.items() if step < first}
        for step in range(first, first + count):
            own.add("loss", step, number)
            wanted[step] = number
    assert logged.joined(earlier, own).points["loss"] == sorted(wanted.items())


def test_a_long_run_keeps_its_ends_its_spikes_and_its_nans():
    odd = {12_345: 99, 54_321: math.nan}
    points = dict(curves_of(range(100_000), lambda step: odd.get(step, 1 / (step + 1))).points["loss"])
    assert 250 <= len(points) <= 1000 and {0, 99_999} <= points.keys()
    assert points[12_345] == 99 and math.isnan(points[54_321])
    assert {step // 5000 for step in points} == set(range(20))


def test_many_names_and_restarts_leave_one_file_within_the_records_size(tmp_path):
    for restart in range(3):
        curves = logged.Curves()
        for name in range(logged.MOST_NAMES + 5):
            for step in range(100):
                curves.add(f"{name:0{logged.LONGEST_NAME}}", 2**62 + 100 * restart + step, step / 7)
        logged.CurveFile(tmp_path).write(curves)
    (path,) = tmp_path.glob("logged-*")
    (tmp_path / "logged-9-damaged.msgpack").write_bytes(path.read_bytes()[:99])
    assert path.stat().st_size <= record.LARGEST
    assert len(logged.read(tmp_path).points) == logged.MOST_NAMES


@pytest.mark.parametrize(
    ("step", "numbers", "words"),
    [(-1, {}, "step=-1"), (1.5, {}, "step=1.5"), (1, {"a": "2"}, "a='2'"), (1, {"a": [1]}, "a number")],
)
def test_what_is_no_number_is_refused(step, numbers, words):
    with pytest.raises(nw.NodewiseError, match=words):
        nw.log(step, **numbers)


def test_a_tensor_is_logged_without_waiting_for_its_device_and_with_the_value_of_that_moment(
    tmp_path, monkeypatch
):
    import torch
    from pretend_device import PretendDevice

    device, keeper, go = PretendDevice(), log._Keeper(lambda: tmp_path), threading.Event()
    monkeypatch.setattr(log, "_gpu", lambda: device)
    monkeypatch.setattr(log, "_own", log._OwnLog(has_looked=True, keeper=keeper))
    loss = device.place(torch.zeros(1))
    device.submit(go.wait)
    for step in 1, 2:
        device.launch(lambda: loss.add_(1))
        nw.log(step, loss=loss)
    nw.log(3, loss=torch.tensor(7.0, requires_grad=True))
    with pytest.raises(nw.NodewiseError, match=r"shape \(2,\)"):
        nw.log(4, loss=torch.zeros(2))
    go.set()
    assert wait_for(lambda: logged.read(tmp_path).points == {"loss": [(1, 1), (2, 2), (3, 7)]})


def test_the_manuals_lines_rewind_other_logs(tmp_path, monkeypatch):
    (code,) = re.findall(r"```py\n(done = .*?)```", (ROOT / "docs/jobs.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"st')
    names = {
        "json": json,
        "ckpt": mock.Mock(resume=lambda: 2),
        "job": mock.Mock(),
        "SummaryWriter": mock.Mock(),
    }
    exec(code, names)
    names["metrics"].close()
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n'
    assert names["SummaryWriter"].call_args.kwargs == {"purge_step": 3}


def test_a_restarted_run_shows_rank_0s_values_once_and_jobs_asks_no_scheduler(shell):
    shell.write(
        "train.py",
        """
        import os, numpy, nodewise as nw
        from nodewise._watch import progress
        me = nw.detect()
        for step in range(4 if me.restart_count else 1, 7):
            nw.log(step, loss=100 * me.rank + 10 * me.restart_count + step, **{"val/<b>": numpy.float32("nan")})
            if step == 5 and not me.restart_count:
                progress.saved(3)
                nw.barrier()
                os.kill(os.getpid(), 9)
        """,
    )
    for name in "squeue", "sacct", "scontrol", "sbatch":
        shell.write(f"bin/{name}", "#!/bin/sh\ntouch asked").chmod(0o755)
    result = shell.run("""
        PATH=$PWD/bin:$PATH
        nodewise run -n 2 --restarts 1 train.py
        nodewise jobs > jobs
        nodewise status $(ls $NODEWISE_HOME/jobs) --json
    """)
    facts = json.loads(result.out, parse_constant=pytest.fail)
    assert facts["logged"]["loss"] == [[1, 1], [2, 2], [3, 3], [4, 14], [5, 15], [6, 16]]
    assert facts["logged"]["val/<b>"][-1] == [6, "NaN"] and facts["restarted_at"] == [4]
    assert "loss=16, val/<b>=NaN" in (shell.folder / "jobs").read_text()
    assert not (shell.folder / "asked").exists()


def test_jobs_reads_each_local_run_a_fixed_number_of_times(monkeypatch):
    def count_for(runs):
        for number in range(runs):
            logged.CurveFile(record.folder(f"local-{number}")).write(curves_of([1], float))
        asked.clear()
        assert len(json.loads(CliRunner().invoke(main, ["jobs", "-n", "99", "--json"]).stdout)) == runs
        return len(asked)

    asked, folder = [], record.folder
    monkeypatch.setattr(record, "folder", lambda job: asked.append(job) or folder(job))
    assert 4 * count_for(10) >= count_for(40)


@pytest.mark.parametrize(
    "values", [[1, 2], [5], [math.nan], [0, 1e308, -1e308], [1e-320, 2e-320], [1e-9, 1e9]]
)
def test_any_values_can_be_plotted(values):
    facts = report.with_attempts(ROW, [], curves_of(range(len(values)), values.__getitem__))
    paths = re.findall(r' d="([^"]*)"', job_page.render("7", facts))
    assert paths and not re.search("nan|inf", " ".join(paths))


def test_the_page_marks_restarts_going_back_skipped_steps_and_nan():
    curves = curves_of(range(100), lambda step: math.nan if step == 70 else step)
    curves.points["<script>"] = [(1, 2.0)]
    curves.restarts = [20]
    events = [Event(record.WENT_BACK, 1, "", step=40), Event(record.SKIPPED, 1, "", step=60)]
    facts = report.with_attempts(ROW, [Attempt(requeue=0, started=0, seen=9, events=events)], curves)
    page, parser, tags = job_page.render("7", facts), HTMLParser(), set()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    assert "script" not in tags and "&lt;script&gt;" in page
    for words in "again with step 20", "back to step 40", "Step 60 was skipped", "NaN at step 70":
        assert words in page
    assert "Skipped steps: 60" in job_text.render(facts) and facts["skipped"] == [60]
