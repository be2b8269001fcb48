"""A map leaks no setting, trusts no stranger's folder, harms no file of the user's, and bounds what it takes in."""

import functools
import json
import mmap
import os
import pickle
import socket
import stat
import struct
import tracemalloc

import numpy
import pytest

import nodewise as nw
from nodewise._base.redaction import secrets_in, without_secrets
from nodewise._base.remote_errors import RemoteError
from nodewise._launch.agent import bootstrap
from nodewise._reports import map_page, map_text
from nodewise._tasks.journal import records
from nodewise._tasks.journal.writer import JournalWriter
from nodewise._tasks.reporting import history
from nodewise._tasks.shell.command import run_command

ONE = {"workers_per_node": 1, "progress": False}
STRANGER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


def shown(folder):
    """All that `nodewise status` can print."""
    runs = history.read(folder)
    facts = history.describe(runs)
    return map_text.render(facts) + json.dumps(facts) + map_page.render(runs, facts)


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir()).decode("latin-1")


@pytest.mark.slow
def test_no_setting_is_stored_or_shown_even_if_a_failure_quotes_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "marker-of-a-variable")
    captured = {"headers": {"Authorization": "Bearer marker-in-a-closure"}}

    class Client:
        def __init__(self):
            self.password, self.model = "marker-of-an-object", "resnet50"

        def fetch(self, state, code, n, token, quiet, api_key="marker-of-a-default"):
            text = f"{state} {code} {token} {api_key} {self.password} {captured} {os.environ['MY_TOKEN']}"
            print(text)
            raise ValueError(f"{self.model} is refused at https://me:marker-of-a-url@example.invalid {text}")

    client = Client()
    task = functools.partial(client.fetch, None, "marker-12345", token="marker-abc", quiet="marker")
    for name, version in ("walked", None), ("versioned", {"v": "marker"}):
        with pytest.raises(nw.TasksFailed, match="marker-abc"):  # the caller still gets the true exception
            nw.map(task, ["first marker-of-a-variable"], resume=tmp_path / name, version=version, **ONE)
        text = shown(tmp_path / name)
        assert "marker" not in stored(tmp_path / name) + text
        assert (
            "fetch(..., ..., token=..., quiet=...)" in text
            and "resnet50 is refused" in text
            and "first" in text
        )


def test_a_commands_text_is_not_stored(tmp_path):
    assert nw.map(functools.partial(run_command, ": marker; echo {}"), ["a"], resume=tmp_path, **ONE) == [
        b"a\n"
    ]
    assert "marker" not in stored(tmp_path) and "a shell command" in shown(tmp_path)


def test_errors_about_a_function_or_a_version_quote_no_setting():
    with socket.socket() as unpicklable:
        task = functools.partial(print, "marker", unpicklable)
        for options in {"fn": task}, {"fn": abs, "version": ("marker", object())}:
            with pytest.raises(nw.NodewiseError, match="cannot be") as caught:
                nw.map(items=[1], **options)
            assert "marker" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "setting", "expected"),
    [
        ("", "curl --password hunter2 -H 'X-Api-Key: abcdef' {}", {"hunter2", "abcdef"}),
        ("url", "https://example.invalid/v1/data?page=2&token=abcdef", {"abcdef"}),
        ("tokenizer", "bert-base", set()),
        ("author", "Somebody", set()),
        ("columns", ["temperature", "data/2024_run_01", "shard_000001.jsonl", "1.2345678e-10"], set()),
    ],
)
def test_what_is_taken_for_a_secret(name, setting, expected):
    assert secrets_in(name, setting) == expected
    assert without_secrets("KeyError: 'temperature'", {}, expected) == "KeyError: 'temperature'"


@pytest.mark.parametrize("name", ["__main__.fetch", "hydra_plugins.nodewise_launcher._run"])
def test_status_hides_the_values_in_a_journal_that_holds_them(tmp_path, name):
    item = "x=1 db=marker" if "hydra" in name else "7"
    function = {"name": name, "shown": "('marker', token='marker-abc')"}
    failure = {
        "key": "00",
        "index": 0,
        "item": item,
        "host": "h",
        "error": "Refused: marker-abc",
        "trace": "",
    }
    failure |= {"output": "marker-abc", "node": 0, "worker": 0, "start": 0, "seconds": 1}
    writer = JournalWriter(tmp_path / "run-0001.journal", {"function": function})
    slow = {"tasks": [[1, 0, item, "h", 5]], "largest": [[5, 0, item, "h", 1]]}
    writer.append([records.note(records.FAILURE, failure), records.note(records.SLOW, slow)])
    writer.close()
    assert "marker" not in shown(tmp_path) and "Refused: ***" in shown(tmp_path)


def test_a_token_under_an_innocent_name_stays_out_of_the_journal(tmp_path):
    def quote_settings(item, who, source):
        raise ValueError(f"{who} may not read {source}")

    task = functools.partial(quote_settings, who="only/Letters+here", source="absent/table.csv")
    with pytest.raises(nw.TasksFailed):
        nw.map(task, [1], resume=tmp_path, **ONE)
    assert "*** may not read absent/table.csv" in shown(tmp_path)
    assert not any(b"Letters" in path.read_bytes() for path in tmp_path.glob("*.journal"))


def test_the_report_of_an_exit_message_is_bounded(tmp_path):
    with (tmp_path / "report").open("wb") as channel:
        bootstrap._report_error(channel.fileno(), SystemExit(f"first{'x' * 1_000_000}last"))
    trace = json.loads((tmp_path / "report").read_text())["trace"]
    assert trace.startswith("first") and trace.endswith("last") and len(trace) < 30_000


@pytest.fixture
def public(tmp_path):
    (folder := tmp_path / "public").mkdir()
    folder.chmod(0o1777)
    before = os.umask(0o022)
    yield folder
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.slow
def test_where_everyone_can_write_folders_and_files_are_private(public):
    nw.map(print, [1], resume=public / "a/run", log_dir=public / "logs", **ONE)
    assert mode(public / "a") == mode(public / "logs") == 0o700
    nw.map(print, [1], resume=public, log_dir=public, **ONE)
    assert [mode(path) for path in public.glob("*.*")] == [0o600, 0o600] and mode(public) == 0o1777
    nw.map(abs, [1], resume=public.parent / "usual", **ONE)
    assert mode(public.parent / "usual") == 0o755 and mode(public.parent / "usual/run-0001.journal") == 0o644


@as_root
def test_another_users_journal_is_refused_by_every_reader_but_a_teams_is_not(public):
    folder = public / "run"
    nw.map(abs, [-1], resume=folder, **ONE)
    readers = [lambda where: nw.map(abs, [-1], resume=where, **ONE), nw.results, history.read]
    (public / "run-0001.journal").write_bytes((folder / "run-0001.journal").read_bytes())
    for path in folder, folder / "run-0001.journal", public / "run-0001.journal":
        os.chown(path, STRANGER, os.getegid())
    for where in folder, public:
        for read in readers:
            with pytest.raises(nw.NodewiseError, match="another user"):
                read(where)
    with pytest.raises(nw.NodewiseError, match="another user"):
        nw.map(abs, [-1], log_dir=folder, **ONE)
    folder.chmod(0o2770)
    assert list(nw.results(folder)) == readers[0](folder) == [1] and history.read(folder)


def test_the_users_files_in_a_resume_or_log_folder_are_left_alone(tmp_path):
    files = {"run-0001.journal": b"my diary, which is no journal at all", "empty.log": b"", "notes": b"x"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for _ in range(2):
        assert nw.map(abs, [-1], resume=tmp_path, log_dir=tmp_path, **ONE) == [1]
    assert {name: (tmp_path / name).read_bytes() for name in files} == files
    os.mkfifo(tmp_path / "run-0009.journal")
    with pytest.raises(nw.NodewiseError, match="is not a file"):
        nw.results(tmp_path)


@pytest.fixture
def peak():
    """The most memory that Python has held since the test began."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def test_an_item_beyond_the_limit_is_refused_without_a_copy(tmp_path, peak):
    huge = numpy.frombuffer(mmap.mmap(-1, (2 << 30) + 1), "u1")  # never touched, so it takes no memory
    with pytest.raises(nw.TasksFailed, match="limit of 2 GiB") as caught:
        nw.map(len, [[huge], numpy.ones((300, 400), order="F")], **ONE)
    assert caught.value.results[1] == 300
    with pytest.raises(nw.NodewiseError, match="Item 0 is larger than the limit"):
        nw.map(len, [huge], resume=tmp_path, **ONE)
    with nw.Executor(workers_per_node=1) as executor:
        assert "limit of 2 GiB" in str(executor.submit(len, huge).exception())
    assert peak() < 50 << 20


def test_a_large_item_that_fails_is_named_without_spelling_it_all_out(tmp_path, peak):
    item = [bytes(10 << 20)]
    with pytest.raises(nw.TasksFailed, match=r"item 0 \(\[b'"):
        nw.map(abs, [item], resume=tmp_path, **ONE)
    assert len(stored(tmp_path)) < 200_000 and peak() < 49 << 20  # its repr alone would take 40 MiB


@pytest.mark.slow
def test_a_huge_exception_is_cut_and_keeps_its_type(tmp_path, peak):
    def task(kind):
        text = "start" + "x\n" * 50_000_000 + "end"
        if kind == "message":
            raise KeyError(text)
        if kind == "cause":
            raise OSError(2, "small") from ValueError(text)
        print("y" * 20_000_000, end="")
        error = ValueError("small")
        error.data, error.code, error.modest = [text], 7, bytes(2 << 20)
        raise error

    with pytest.raises(nw.TasksFailed, match="3 of 3") as caught:
        nw.map(task, ["message", "cause", "attribute"], resume=tmp_path / "run", log_dir=tmp_path, **ONE)
    message, cause, attribute = (failure.error for failure in caught.value.failures)
    assert isinstance(message, KeyError) and "start" in str(message)[:9] and "end" in str(message)[-9:]
    assert isinstance(cause, FileNotFoundError) and cause.errno == 2
    assert (attribute.code, len(attribute.modest)) == (7, 2 << 20) and len(attribute.data[0]) < 1 << 20
    assert (
        len(caught.value.failures[2].output)
        <= 4096
        < 20_000_000
        < next(tmp_path.glob("*.log")).stat().st_size
    )
    assert len(str(caught.value)) < 100_000 and len(stored(tmp_path / "run")) < 100_000 and peak() < 40 << 20


def test_between_ranks_a_huge_exception_is_cut_but_a_maps_results_are_not():
    packed = RemoteError.of(ValueError("x" * (40 << 20)))
    assert len(pickle.dumps(packed)) < 3 << 20 and type(packed.rebuild()) is ValueError
    results = [bytes(40 << 20)]
    assert RemoteError.of(nw.TasksFailed("1 failed", [], results)).rebuild().results == results


def test_escapes_in_items_errors_and_output_stay_text(tmp_path, capfd):
    def task(item):
        print(item)
        raise ValueError(item)

    with pytest.raises(nw.TasksFailed) as caught:
        nw.map(task, ["\x1b[2J\x9b\r<b>"], resume=tmp_path / "run", log_dir=tmp_path, workers_per_node=1)
    text = (
        str(caught.value) + caught.value.failures[0].trace + shown(tmp_path / "run") + capfd.readouterr().err
    )
    assert not set("\x1b\x9b\r") & set(text) and r"\x1b[2J" in text


def test_lengths_and_indexes_in_a_journal_are_not_believed(tmp_path, peak):
    nw.map(abs, [-1, -2], resume=tmp_path, **ONE)
    nw.map(abs, [-1, -2], resume=tmp_path, **ONE)
    first = tmp_path / "run-0001.journal"
    offset = next(at for kind, at, _ in records.read(first) if kind == records.TASK)

    writer = JournalWriter(tmp_path / "run-0003.journal", {})
    writer.append([b"U" + records.REUSED_FIELDS.pack(1 << 50, 1, offset)])
    writer.close()
    with pytest.raises(nw.NodewiseError, match="none of most before it"):
        nw.results(tmp_path)
    writer = JournalWriter(tmp_path / "run-0004.journal", {})
    writer.append([b"U" + records.REUSED_FIELDS.pack(0, 1, offset), b"Ushort"])
    writer.close()
    assert list(nw.results(tmp_path)) == [1]
    with first.open("r+b") as file:
        file.seek(offset - 8)
        file.write(struct.pack("<Q", 1 << 40))
    with pytest.raises(nw.NodewiseError, match="is damaged at byte"):
        list(nw.results(tmp_path))
    assert peak() < 50 << 20


def test_a_large_result_is_read_back_whole(tmp_path):
    nw.map(bytes, [3 << 20], resume=tmp_path, **ONE)
    assert list(nw.results(tmp_path)) == [bytes(3 << 20)]
