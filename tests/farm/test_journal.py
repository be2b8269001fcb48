"""The journal's bytes and the items' keys, which later releases must go on reading."""

import dataclasses
import datetime
import enum
import functools
import operator
import pickle
import random
import shutil
import time
from decimal import Decimal
from pathlib import Path, PurePosixPath

import numpy
import pytest
from harness import wait_for
from hypothesis import given
from hypothesis import strategies as st

import nodewise as nw
from nodewise._lease import owner
from nodewise._reports import map_page, map_text
from nodewise._tasks.journal import records
from nodewise._tasks.journal.keys import encode
from nodewise._tasks.journal.writer import JournalWriter
from nodewise._tasks.reporting import history


def test_a_journal_of_format_1_still_opens(tmp_path, capfd):
    folder = shutil.copytree(Path(__file__).parent / "format1", tmp_path / "run")
    items = [1, "é", 2.5, (1, [b"x", None]), Path("a/b"), {"k": {2, 1}}, datetime.date(2020, 1, 2), 1]
    facts = history.describe(history.read(folder))
    assert (facts["state"], facts["done"], facts["runs"][0]["nodes"]) == ("finished", 8, ["example"])
    results = nw.map(functools.partial("{}:{!r}".format, "v1"), items, resume=folder)
    assert results[:2] == ["v1:1", "v1:'é'"] and results[4] == "v1:PurePosixPath('a/b')"
    err = capfd.readouterr().err
    assert "0 tasks done" in err and "8 recorded earlier" in err


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Pair:
    left: int


@pytest.mark.parametrize(
    ("value", "encoded"),
    [
        ([None, True, False, -255, 1.5], b"l(NTFi-ff;f0x1.8000000000000p+0;)"),
        (("é", b"\0", "\udc80"), b"t(s2:\xc3\xa9b1:\0s3:\xed\xb2\x80)"),
        (PurePosixPath("a/b"), b"p(s3:a/b)"),
        ({"b": 1, "a": {2, 1}}, b"d(t(s1:au(i1;i2;))t(s1:bi1;))"),
        (range(3), b"r(s5:rangei0;i3;i1;)"),
        (Colour.RED, b"e(s6:Colours3:RED)"),
        (Pair(1), b"c(s4:Paird(t(s4:lefti1;)))"),
        (Decimal("1.0"), b"x(s7:Decimals3:1.0)"),
        (datetime.timedelta(1), b"v(i1;i0;i0;)"),
        ([numpy.int32(7), numpy.str_("a")], b"l(i7;s1:a)"),
        (numpy.array([[1]], "<i2"), b"a(l(t(s0:s3:<i2))t(i1;i1;)b2:\1\0)"),
    ],
)
def test_the_encoding_is_fixed(value, encoded):
    assert encode(value) == encoded


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 17) | st.text("i1;)s:", max_size=3) | st.binary(max_size=1),
    lambda inner: st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple),
    max_leaves=5,
)


@given(st.lists(VALUES, max_size=20))
def test_different_values_have_different_encodings(values):
    assert len(set(map(encode, values))) == len(set(map(repr, values)))


@pytest.fixture
def recorded(tmp_path):
    """A real journal, with a failure, and with results that hold another journal's bytes."""
    inner = (Path(__file__).parent / "format1/run-0001.journal").read_bytes()[-400:]
    with pytest.raises(nw.TasksFailed):
        nw.map(lambda x: inner if x == 30 else 1000 // x, range(60), resume=tmp_path)
    return tmp_path / "run-0001.journal"


def mutate(data, rng):
    """Damaged bytes, and the range of the original that they touch."""
    at, size = rng.randrange(len(data)), rng.choice([1, 1, 8, 100, 1000])
    kind = rng.choice(["flip", "zero", "noise", "delete", "insert", "repeat"])
    if kind == "flip":
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :], at, at + 1
    if kind in ("insert", "repeat"):
        return (
            data[:at] + (rng.randbytes(size) if kind == "insert" else data[at : at + size]) + data[at:],
            at,
            at,
        )
    filling = {"zero": bytes(size), "noise": rng.randbytes(size), "delete": b""}[kind]
    return data[:at] + filling + data[at + size :], at, at + size


def test_fuzz_damage_costs_only_the_records_that_it_touches(recorded):
    data, rng = recorded.read_bytes(), random.Random(1)
    whole = list(records.records(data))
    for attempt in range(3000):
        damaged, start, stop = mutate(data, rng)
        found = list(records.records(damaged))
        bodies = {body for kind, _, body in found if kind != records.DAMAGE}
        assert bodies <= {body for _, _, body in whole}
        assert bodies >= {body for _, at, body in whole if at + len(body) <= start or at - 24 >= stop}
        lost = [body for kind, _, body in whole if kind == records.TASK and body not in bodies]
        if lost and stop < whole[-1][1] - 24:
            assert any(kind == records.DAMAGE for kind, _, _ in found) or len(damaged) < len(data)
        if attempt % 20 == 0:
            recorded.write_bytes(damaged)
            runs = history.read(recorded.parent)
            assert "Cores against time" in map_page.render(runs, history.describe(runs))


def test_a_cut_at_any_byte_drops_the_torn_record_without_a_word(recorded):
    data = recorded.read_bytes()
    whole = list(records.records(data))
    for size in range(0, len(data), 7):
        assert list(records.records(data[:size])) == [
            each for each in whole if each[1] + len(each[2]) <= size
        ]


def test_only_damaged_items_run_again(tmp_path, caplog, capfd):
    nw.map(str, range(1000, 1050), resume=tmp_path)
    path = tmp_path / "run-0001.journal"
    data = bytearray(path.read_bytes().replace(b"\x041025", b"\x041026"))
    data[:600] = bytes(600)  # and the start of the file
    lost = 50 - sum(kind == records.TASK for kind, _, _ in records.records(bytes(data)))
    path.write_bytes(data)
    assert nw.map(str, range(1000, 1050), resume=tmp_path) == [str(x) for x in range(1000, 1050)]
    assert f"{path} is damaged" in caplog.text
    assert lost == 1 and "1 task done" in capfd.readouterr().err
    assert "damaged at byte 0" in map_text.render(history.describe(history.read(tmp_path)))


@pytest.mark.parametrize(
    "path",
    [
        "_checkpoint.disk.Unreadable",
        "_checkpoint.manifest.Damaged",
        "_checkpoint.manifest.NewerFormat",
        "_checkpoint.reading.NoCheckpoint",
        "_checkpoint.team.StorageError",
        "_control.link.Forged",
        "_errors.BadValue",
        "_errors.MissingExtra",
        "_errors.TimedOut",
        "_farm.command.CommandFailed",
        "_farm.failures.Failure",
        "_farm.failures.Stopped",
        "_farm.keys.NoEncoding",
        "_launch.scontrol.SlurmError",
        "_once.filesystem.Filesystem",
    ],
)
def test_a_released_result_may_name_a_class_that_has_moved(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"cnodewise.{module}\n{name}\n.".encode()).__name__ == name


def test_a_newer_format_is_refused(tmp_path):
    JournalWriter(tmp_path / "run-0001.journal", {"version": 4}).close()
    with pytest.raises(nw.NodewiseError, match=r"format 4.*Upgrade"):
        nw.map(abs, [1], resume=tmp_path)


def test_an_owner_on_another_machine_is_live_while_its_journal_grows(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(owner, "me", lambda: {"host": "elsewhere", "pid": 1})
        results = nw.imap(time.sleep, [0, 600], resume=tmp_path)
        next(results)
    with pytest.raises(nw.NodewiseError, match="process 1 on elsewhere"):
        nw.map(time.sleep, [0], resume=tmp_path)
    silent = shutil.copytree(tmp_path, tmp_path / "copy")
    monkeypatch.setenv("NODEWISE_LOST_AFTER", "0.3")
    assert nw.map(time.sleep, [0], resume=silent) == [None]

    # A run that was wrongly given up stops when it sees its successor.
    shutil.copy(silent / "run-0002.journal", tmp_path)
    wait_for(lambda: records.glance(tmp_path / "run-0001.journal")[1])
    with pytest.raises(nw.NodewiseError, match="taken over"):
        next(results)


def test_another_itemgetter_is_a_change(tmp_path):
    assert nw.map(operator.itemgetter(0), ["ab"], resume=tmp_path) == ["a"]
    assert nw.map(operator.itemgetter(1), ["ab"], resume=tmp_path) == ["b"]
