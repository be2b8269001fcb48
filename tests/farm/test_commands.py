"""`nodewise map` and `nodewise status`."""

import codecs
import json
import os
import random
import re
from html.parser import HTMLParser

import pytest

import nodewise as nw
from nodewise._reports import map_page, map_timeline
from nodewise._tasks.reporting import history
from nodewise._tasks.shell import item_lists
from nodewise._tasks.shell.command import run_command

AWKWARD = [
    "two words",
    "$(touch ran)",
    "`touch ran`",
    'it\'s "so"',
    "*",
    "a;b|c&",
    "{}",
    "\\",
    "-n",
    "é\n\tx",
    "",
]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("printf '[%s]' {}", "[@]"),
        ("printf '[%s]'", "[@]"),
        ("printf '[%s]' '{}' \"{}\"", "[@][@]"),
        ("printf '[%s]' a{}b \"it's {}\" 'say \"{}\"'", '[a@b][it\'s @][say "@"]'),
        ("printf '[%s]' \"$(printf '%s.' '{}' {})\"", "[@.@.]"),
        ("f() { printf '[%s]' {} \"$1\" \\{} \\' {}; }; f x", "[@][x][{}]['][@]"),
        (r"""printf '[%s]' '\{}' "\{}" \\{} 'x$' $'\'{}\t'""", "[{}][{}][\\@][x$]['@\t]"),
        ("# it's {}\nprintf '[%s]' a#'{}' \\ #'{}' # \"", "[a#@][ #@]"),
        ("printf '[%s]' {}; printf end > /dev/stdout", "[@]end"),
        ("printf '[%s]' {} && cat <<E\nit's\nE", "[@]it's\n"),
    ],
)
def test_an_item_is_one_argument_wherever_it_stands(template, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for item in AWKWARD:
        assert run_command(template, item).decode() == expected.replace("@", item)
    assert not os.listdir()


@pytest.mark.parametrize("template", [" ", "cd x; ", "cat |", "gzip # all", "cat <<E\nE", "cat <<'E'\n{}\nE"])
def test_a_command_in_which_the_item_would_be_no_argument_is_refused(template):
    with pytest.raises(nw.NodewiseError, match=r"The command .*\{\}"):
        run_command(template, "true")


LIST = "café.txt\n\n  \nA b \nlast"


@pytest.mark.parametrize(
    "data",
    [
        LIST.encode(),
        LIST.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n\x1a",
        LIST.replace("\n", "\r").encode(),
        LIST.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + LIST.encode("utf-16-be"),
        LIST.encode("utf-16-le"),
        LIST.encode("utf-16-be"),
        LIST.encode("utf-32"),
        LIST.replace("last", "\ufefflast").encode(),
        LIST.encode("cp1252"),
    ],
)
def test_lists_as_people_save_them(data):
    assert item_lists.parse(data, "list") == ["café.txt", "A b ", "last"]


NAMES = ["café", "é", "a", "ab", "ÄÖÜ", "€", "señor", "l\u2019été", "data/x.jsonl", "001", "ß"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_a_list_of_any_length_is_read_rightly(encoding):
    rng = random.Random(0)
    names = NAMES + ["日本語", "данные", "😀"] * (encoding != "cp1252")
    for _ in range(200):
        items, end = rng.choices(names, k=rng.choice([1, 1, 2, 3, 8, 300])), rng.choice(["\n", "\r\n"])
        text = end.join(items) + (end if encoding.endswith("e") else rng.choice(["", end]))
        try:
            assert item_lists.parse(text.encode(encoding), "list") == items
        except nw.NodewiseError as error:
            # Only a short list in UTF-16 with no mark may be refused, and none may be misread.
            assert encoding in ("utf-16-le", "utf-16-be") and len(items) <= 8
            assert "UTF-16" in str(error) and "byte-order mark" in str(error)


@pytest.mark.parametrize("first", ["BMW", "MZ01", "ID3", "PAR1", "OTTO", "dex", "BZh", "\x1b[2J", "a+AGE-b"])
def test_a_list_may_begin_like_another_kind_of_file(first, caplog):
    assert item_lists.parse(f"{first}\nb\n".encode(), "list") == [first, "b"] and not caplog.text


def test_the_one_accent_of_a_long_list_may_come_last():
    for encoding in "utf-8", "cp1252":
        assert item_lists.parse(("name\n" * 60_000 + "café\n").encode(encoding), "list")[-1] == "café"


def test_a_files_own_bytes_are_kept_in_a_list_that_is_otherwise_utf_8(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "caf\udce9").touch()
    assert item_lists.parse("thé\r\n".encode() + b"caf\xe9\r\nb", "list") == ["thé", "caf\udce9", "b"]


def test_lists_that_are_unclear(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for data, said in (
        (b"a\nb\0c\0", "Line 2 .* add -0"),
        ("café\n".encode() + "thé\n".encode("cp1252"), "Line 1 .* is UTF-8, but other lines are not"),
        (b"\x81", "not text in UTF-8.*x81"),
        (b"\x81a", "not text in UTF-8"),
        (b"\xff\xfea", "UTF-16.*cut short"),
        (b"a\0b\0", "add -0"),
        (b"%PDF-1.7\n", "not text.*application/pdf"),
    ):
        with pytest.raises(nw.NodewiseError, match=said):
            item_lists.parse(data, "list")
    (tmp_path / "caf\udce9").touch()
    assert item_lists.parse(b"caf\xe9", "list") == ["caf\udce9"] and not caplog.text
    assert item_lists.parse(b"th\xe9", "list") == ["thé"] and "Windows-1252" in caplog.text
    assert item_lists.parse("samples".encode("utf-16-le"), "list") == ["samples"]
    assert "read as UTF-16: line 1 is 'samples'" in caplog.text
    assert item_lists.parse(b"a \n", "list") == ["a "] and "spaces around them" in caplog.text
    assert item_lists.parse(b"a\r\n\0\xe9\0", "list", null=True) == ["a\r\n", "\udce9"]


def test_map_takes_items_from_everywhere_and_prints_in_order(shell):
    shell.write("list", "c\né\n")
    script = r"""
        LC_ALL=C PYTHONUTF8=0 nodewise map 'sleep 0.$(test {} = a && echo 3); echo {}' a b --from list
        printf 'e f\0g\n\0' | nodewise map -0 'printf "<%s>"'
        nodewise map 'echo {}' < /dev/null
        nodewise run -n 2 -m nodewise map 'echo ranks {}' h i
    """
    out = shell.run(script).out
    assert out.startswith("a\nb\nc\né\n<e f><g\n>") and re.findall(r"ranks (\w)", out) == ["h", "i"]
    assert "whole command in quotes" in shell.run("nodewise map echo {} a").err


def test_an_option_of_an_unquoted_command_is_refused_with_advice(shell):
    err = shell.run("nodewise map gzip -k {} ::: a", status=2).err
    assert re.search(r"No such option\W+k", err) and "whole command in quotes" in err


def test_a_full_disk_under_the_output_is_named(shell):
    err = shell.run("PYTHONUNBUFFERED= nodewise map echo a > /dev/full", status=1).err
    assert err.splitlines()[-1].startswith("Error: Cannot write to standard output: No space left")


def test_map_fails_resumes_and_shows_its_status_as_text(shell):
    hostile = "<script>alert(1)</script>\x1b[2J[bold]"
    shell.write("list", f"a\n{hostile}\nb\n")
    template = "echo {} >> ran; [[ {} == ? ]] || test -e ok || { echo {} >&2; exit 3; }; echo out"
    command = f"nodewise map --resume run --log-dir logs --from list '{template}'"
    first = shell.run(command, status=1)
    shown = shell.run("nodewise status run --html page.html").out
    assert first.out == "out\nout\n" and "finished: 2 of 3 done, 1 failed" in shown
    for text in first.err, shown:
        assert r"item 1 (<script>alert(1)</script>\x1b[2J[bold])" in text and "exited with status 3" in text
        assert "\x1b" not in text and "Traceback" not in text
    html = (shell.folder / "page.html").read_text()
    assert "&lt;script&gt;alert(1)" in html and not tags_of(html) & {"script", "link", "img", "a"}
    assert json.loads(shell.run("nodewise status run --json").out)["failures"][0]["item"] == hostile

    assert shell.run(f"touch ok; {command}").out == "out\n" * 3
    assert len((shell.folder / "ran").read_text().splitlines()) == 4
    assert "finished: 3 of 3 done, 0 failed" in shell.run("nodewise status run").out
    edited = shell.run("nodewise map --resume run 'echo {}' a")
    assert edited.out == "a\n" and "the command changed" in edited.err
    assert "neither a map's journal nor a checkpoint" in shell.run("nodewise status logs", status=1).err


def tags_of(html):
    parser, tags = HTMLParser(), set()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(html)
    return tags


@pytest.mark.slow
def test_the_page_does_not_grow_with_the_tasks(tmp_path):
    with pytest.raises(nw.TasksFailed):
        nw.map(lambda x: 1 / (x % 100), range(50_000), resume=tmp_path)
    runs = history.read(tmp_path)
    html = map_page.render(runs, history.describe(runs))
    assert len(html) < 200_000 and "And 300 more" in html and "Slowest tasks" in html


def test_the_timeline_counts_every_busy_second():
    rng = random.Random(0)
    spans = [(rng.uniform(0, 5), rng.choice([0, 0.01, 5]) * rng.random(), 0) for _ in range(200)]
    load = map_timeline.Load(10, 20)
    for start, seconds, _ in spans:
        load.add(start, seconds)
    for part, mean in enumerate(load.means()):
        low, high = part / 2, (part + 1) / 2
        overlap = sum(max(0, min(high, start + seconds) - max(low, start)) for start, seconds, _ in spans)
        assert mean == pytest.approx(2 * overlap, abs=1e-9)
