"""Which recorded results a later run reuses, what it says, and what `nw.results` and `status` read."""

import datetime
import errno
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import ROOT, wait_for

import nodewise as nw
from nodewise._reports import map_page, map_text
from nodewise._tasks.fingerprint import settings_files
from nodewise._tasks.fingerprint.source import Source
from nodewise._tasks.journal import records
from nodewise._tasks.journal.writer import JournalWriter
from nodewise._tasks.reporting import history

ONE = {"resume": "run", "workers_per_node": 1}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def said(caplog):
    """What has been warned about since the last call."""

    def since():
        text = caplog.text
        caplog.clear()
        return text

    return since


def status():
    return history.describe(history.read(Path("run")))


def ran():
    return status()["runs"][-1]["done"]


def times(factor):
    return lambda x: x * factor


def test_an_edit_is_rerun_kept_or_refused_and_changing_back_finds_the_old_results(said, monkeypatch):
    nw.map(times(2), [1, 2], **ONE)
    with pytest.raises(nw.NodewiseError, match=r"factor in .* changed.* 2 recorded results"):
        nw.map(times(3), [1, 2, 3], on_change="error", **ONE)
    assert len(os.listdir("run")) == 1
    monkeypatch.setenv("NODEWISE_ON_CHANGE", "keep")
    assert nw.map(times(3), [1, 2, 3], **ONE) == [2, 4, 9] and "2 recorded results" in said()
    monkeypatch.delenv("NODEWISE_ON_CHANGE")
    assert list(nw.imap(times(3), iter([1, 2, 3]), **ONE)) == [3, 6, 9] and ran() == 2
    assert len(re.findall(r"factor in .* changed.* 2 recorded results.*run again", said())) == 1
    assert nw.map(times(2), [2, 1], **ONE) == [4, 2] and ran() == 0
    assert list(nw.results("run")) == [4, 2]
    with pytest.raises(nw.NodewiseError, match=r"<lambda>, not of builtins\.abs"):
        nw.map(abs, [1], version=1, on_change="rerun", **ONE)


def test_more_than_ten_minutes_are_not_redone_unasked():
    nw.map(times(2), [1, 2], **ONE)
    path = Path("run/run-0001.journal")
    found = list(records.read(path))
    path.unlink()
    writer, fields = JournalWriter(path, records.facts(found[0][2])), records.TASK_FIELDS
    for kind, _, body in found[2:]:
        if kind == records.TASK:  # as if it had taken 301 s
            old = fields.unpack_from(body)
            body = fields.pack(*old[:3], 301, *old[4:]) + body[fields.size :]
        writer.append([body])
    writer.close()
    for items in [1, 2], iter([1, 2]):
        with pytest.raises(nw.NodewiseError, match=r'10 min 2 s.*on_change="rerun".*on_change="keep"'):
            list(nw.imap(times(3), items, **ONE))
    assert nw.map(times(3), [1], **ONE) == [3]


def test_a_version_stands_for_the_code(said):
    nw.map(times(2), [1], version="a", **ONE)
    assert nw.map(times(3), [1], version="a", **ONE) == [2] and not said()
    assert nw.map(times(3), [1], version="b", **ONE) == [3] and "version changed" in said()


@pytest.mark.slow
def test_attempts_of_one_job_keep_each_others_results(said, monkeypatch):
    def as_attempt(job, restarts, factor, items):
        for name, value in {"JOB_ID": job, "RESTART_COUNT": restarts}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        with nw.alone():
            return nw.map(times(factor), items, **ONE)

    as_attempt(7, 0, 2, [1])
    assert as_attempt(7, 1, 3, [1, 2]) == [2, 6] and "earlier attempt of this job" in said()
    assert as_attempt(8, 1, 3, [1, 2]) == [3, 6]


def test_attempts_excuse_a_new_time_but_not_a_value_from_an_edited_settings_file(shell):
    shell.write("settings.json", '{"factor": 2, "log": "log.txt"}')
    shell.write(
        "job.py",
        """
        import functools, json, os, pathlib, time
        import nodewise as nw

        def work(x, factor, started):
            open("ran", "a").write("+")
            return x * factor

        def by_variables(x):
            open("ran", "a").write(os.environ["STARTED"][0])
            return x * int(os.environ["FACTOR"])

        if __name__ == "__main__":
            settings = json.load(open("settings.json"))
            path = pathlib.Path("started.json")
            path.write_text(json.dumps([settings, time.time()]))
            open(settings["log"], "a").write("started")
            task = functools.partial(work, factor=settings["factor"], started=time.time())
            os.environ.update(FACTOR=str(settings["factor"]), STARTED=str(time.time()))
            with nw.alone():
                results = nw.map(task, [1], resume="first", workers_per_node=1)
                results += nw.map(by_variables, [1], resume="second", workers_per_node=1)
            print(results, len(open("ran").read()))
        """,
    )
    result = shell.run(
        """
        attempt() { SLURM_JOB_ID=7 SLURM_RESTART_COUNT=$1 python job.py; }
        attempt 0
        attempt 1
        sed -i s/2/3/ settings.json
        attempt 2
        """
    )
    assert result.out.splitlines() == ["[2, 2] 2", "[2, 2] 2", "[3, 3] 4"]


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ('open(f"trials/{name}.yaml")', ["trials/small.yaml"]),
        ('open("%s/%s.yaml" % (folder, name))', ["trials/small.yaml"]),
        ('open(Path(folder, "model.json"))', ["trials/model.json"]),
        ('open(os.environ["TRIAL"])', ["trials/small.yaml"]),
        ('open(name + ".json"); open(folder + "/status.json", "w")', ["trials/model.json"]),
        ('open(f"{name}.json", "w")', []),
    ],
)
def test_settings_files_are_found_by_the_end_of_a_path_that_is_made_at_run_time(monkeypatch, code, found):
    Path("trials").mkdir()
    for name in "small.yaml", "model.json", "status.json":
        Path("trials", name).touch()
    monkeypatch.setenv("TRIAL", "trials/small.yaml")
    monkeypatch.setattr(sys, "argv", ["job.py"])
    digests = settings_files.digests({os.path.abspath("job.py"): Source(code)})
    assert list(map(os.path.relpath, digests)) == found


def test_a_value_without_a_fingerprint_is_named_once(said, monkeypatch):
    Path("guarded.py").write_text(
        "import threading\nLOCK = threading.Lock()\ndef f(x): return LOCK.locked(), LOCK and x"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    import guarded

    monkeypatch.delitem(sys.modules, "guarded")
    monkeypatch.setitem(sys.modules, "guarded", guarded)
    assert nw.map(guarded.f, [1], **ONE) == [(False, 1)] and said().count("guarded.LOCK") == 1


def test_a_librarys_compiled_function_is_not_looked_into(said):
    from numpy.random import default_rng

    nw.map(lambda seed: default_rng(seed).random(), [1], **ONE)
    assert not said()


def test_files_that_changed_or_vanished_make_only_their_own_results_stale(said):
    def copy(item):
        source = Path(item["from"] if isinstance(item, dict) else item)
        target = source.with_suffix(".out")
        target.write_text(source.read_text())
        source.touch()  # the task's own change does not count
        return [target]

    items = [Path("a.txt"), "b.txt", {"from": "c.txt"}, Path("d.txt"), Path("e.txt")]
    for name in "abcde":
        Path(f"{name}.txt").write_text("old")
    nw.map(copy, items, **ONE)
    assert nw.map(copy, items, **ONE) and ran() == 0 and not said()
    Path("a.txt").write_text("longer")
    Path("b.txt").write_text("new")
    Path("c.txt").write_text("longer")
    Path("d.out").unlink()
    Path("e.txt").unlink()
    nw.map(copy, items, **ONE)
    assert ran() == 4 and Path("a.out").read_text() == "longer" and Path("d.out").exists()
    assert re.search(
        r"a.txt, b.txt, c.txt changed.*d.out went missing.* 4 recorded.*\n.*e.txt no longer", said()
    )


def test_changing_back_does_not_return_a_file_that_the_other_code_overwrote():
    def writing(text):
        return lambda name: Path(name).write_text(text) and Path(name).absolute()

    for text in "first", "second", "first":
        assert nw.map(writing(text), ["out"], key=len, **ONE)[0].read_text() == text


def test_items_with_one_key_get_their_own_results_and_a_moved_file_keeps_its_own():
    def read(*names, **options):
        return nw.map(Path.read_text, list(map(Path, names)), key=lambda path: path.name, **ONE, **options)

    for language in "en", "de", "fr":
        Path(language).mkdir()
        Path(language, "0").write_text(language)
        os.utime(f"{language}/0", (0, 0))
    read("en/0")
    assert read("de/0", "en/0", on_change="keep") == ["de", "en"] and ran() == 1
    assert read("fr/0") == ["fr"]
    os.rename("fr", "moved")
    assert read("moved/0") == ["fr"] and ran() == 0


def test_a_released_journal_keeps_its_results_until_an_edit_that_can_be_seen(said):
    shutil.copytree(Path(__file__).parent / "format1", "run")
    assert len(list(nw.results("run"))) == 8 and "kept no order" in said()
    items, show = [datetime.date(2020, 1, 2), 1], "{}:{!r}".format
    with pytest.raises(nw.NodewiseError, match="other arguments"):
        nw.map(functools.partial(show, "v2"), items, **ONE)
    first = nw.map(functools.partial(show, "v1"), items, **ONE)
    assert ran() == 0 and list(nw.results("run")) == first and first[1] == "v1:1" and not said()
    assert nw.map(functools.partial("{}={!r}".format, "v1"), items, **ONE)[1] == "v1=1"


def test_results_keeps_the_place_of_a_failed_or_unfinished_item_and_names_a_wrong_folder():
    def read():
        results = []
        with pytest.raises(nw.TasksFailed) as caught:
            results.extend(nw.results("run"))
        assert caught.value.failures == [result for result in results if isinstance(result, Exception)]
        return results

    def task(x):
        time.sleep(600 if x is None else 0)
        return 6 // x

    with pytest.raises(nw.TasksFailed):
        nw.map(task, [3, 0, 1], **ONE)
    first, failure, last = read()
    assert (first, last, failure.index) == (2, 6, 1) and "ZeroDivisionError" in str(failure)
    stream = nw.imap(task, [2, None], **ONE)
    assert next(stream) == 3
    stream.close()
    first, unfinished = read()
    assert first == 3 and "not finished" in str(unfinished)
    for folder in ".", "absent":
        with pytest.raises(nw.NodewiseError, match="resume"):
            nw.results(folder)


def test_a_finished_map_is_read_from_a_read_only_disk(shell):
    shell.write(
        "job.py",
        """
        import sys, nodewise as nw
        print(nw.map(abs, [-1, -2], resume="run"), list(nw.results("run")))
        if sys.argv[1:]:
            nw.map(abs, [-3], resume="run")
        """,
    )
    read_only = "mount --bind run run; mount -o remount,ro,bind run"
    result = shell.run(f"python job.py; unshare -rm sh -ec '{read_only}; python job.py more'", status=1)
    assert result.out == "[1, 2] [1, 2]\n" * 2 and os.strerror(errno.EROFS) in result.err


@pytest.mark.slow
def test_status_names_what_runs_groups_failures_and_shows_peak_memory():
    def task(item):
        if item == "hangs":
            time.sleep(600)
        if item == "large":
            return len(b"x" * (100 << 20))
        print("working on", item["e"], flush=True)
        raise KeyError("rare") if item["e"] == 25 else OSError("common")

    items = ["large", *({**dict.fromkeys("abcd", "x" * 200), "e": n} for n in range(26)), "hangs"]
    results = nw.imap(task, items, log_dir="logs", **ONE)
    list(itertools.islice(results, 27))
    wait_for(lambda: [task["item"] for task in status()["running_tasks"]] == ["hangs"])
    runs = history.read(Path("run"))
    results.close()
    facts = history.describe(runs)
    assert [(group["count"], group["error"]) for group in facts["errors"]] == [
        (25, "OSError: common"),
        (1, "KeyError: 'rare'"),
    ]
    assert [failure["item"] for failure in facts["failures"]] == list(map(repr, items[1:27]))
    assert facts["largest"][0]["item"] == "large" and facts["largest"][0]["peak_memory"] > 100 << 20
    for shown in map_text.render(facts), map_page.render(runs, facts):
        assert re.search(r"Running now.*hangs", shown, re.DOTALL) and "rare" in shown and "MiB" in shown
        assert "working on 25" in shown


@pytest.mark.slow
def test_status_reads_a_journal_that_is_larger_than_its_memory():
    Path("run").mkdir()
    writer = JournalWriter(Path("run/run-0001.journal"), {"function": {"name": "f"}})
    writer.append(
        [records.TASK_FIELDS.pack(records.TASK, bytes(16), 0, 1, 0, 0, 0, 0, 0, 0) + bytes(200 << 20)]
    )
    failure = {"index": 0, "item": "x" * 50_000, "host": "a", "error": "common"}
    for number in range(2001):
        rare = {"error": "rare"} if number == 2000 else {}
        writer.append([records.note(records.FAILURE, failure | rare | {"key": f"{number:032}"})])
    writer.close()
    command = f"ulimit -v 200000; {sys.executable} -m nodewise status run --json --html page.html"
    facts = json.loads(subprocess.check_output(command, shell=True))
    shutil.rmtree("run")
    assert (facts["done"], facts["failed"]) == (1, 2001)
    assert [(group["count"], group["error"]) for group in facts["errors"]] == [(2000, "common"), (1, "rare")]


def test_the_pipeline_example_redoes_only_what_an_edit_affects(shell):
    def tasks_run(script):
        shell.write("pipeline.py", script)
        result = shell.run("python pipeline.py")
        return [int(count) for count in re.findall(r"(\d+) tasks? done", result.err)], result

    def shards():
        return [path.read_text() for path in sorted(shell.folder.glob("runs/pipeline/clean/*"))]

    script = (ROOT / "examples/pipeline.py").read_text()
    counts, first = tasks_run(script)
    before = shards()
    assert counts == [10, 10, 10]
    counts, second = tasks_run("# A new comment.\n" + script.replace("MIN_WORDS = 5", "MIN_WORDS = 9"))
    changed = sum(old != new for old, new in zip(before, shards(), strict=True))
    assert 0 < changed < 10 and counts == [0, 10, changed] and second.out != first.out
    assert re.search(r"2-clean, MIN_WORDS changed. That affects 10 recorded results", second.err)
    assert re.search(
        rf"3-count, the input .*clean/\w+.txt.* changed. That affects {changed} recorded", second.err
    )
    shell.write("runs/pipeline/banned.txt", "heap")
    counts, third = tasks_run(script.replace("MIN_WORDS = 5", "MIN_WORDS = 9"))
    assert counts[:2] == [0, 10] and 0 < counts[2] < 10 and "banned.txt changed" in third.err
    assert not any("heap" in text.split() for text in shards())


def test_an_item_that_refuses_to_show_a_value_is_recorded_by_its_key(tmp_path):
    from omegaconf import OmegaConf

    configs = [OmegaConf.create({"x": x, "unset": "???"}) for x in (1, 2)]
    options = {"resume": tmp_path / "run", "workers_per_node": 1, "key": lambda config: config.x}
    first, second = (nw.map(lambda config: os.urandom(8), configs, **options) for _ in range(2))
    assert first == second
