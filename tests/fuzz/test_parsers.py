"""Whatever a template, a sample sheet or a job's record holds, the command ends soon, and with no traceback.

`FUZZ_EXAMPLES=20000 pytest tests/fuzz` tries that many fresh inputs in place of a few seeded ones.
"""

import csv
import io
import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from nodewise._base.files import replace
from nodewise._cli import main
from nodewise._jobs import record
from nodewise._tasks.shell.failing import guarded

_LONG = int(os.environ.get("FUZZ_EXAMPLES", 0))
pytestmark = [pytest.mark.timeout(0)] if _LONG else []
fuzz = settings(
    max_examples=_LONG or 100,
    derandomize=not _LONG,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # so that nothing asks Slurm


def nodewise(*arguments):
    """Its output, or None if it refused with a message. Any other exception reaches the test."""
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    if result.exit_code:
        assert result.exit_code == 1 and len(result.stderr.split()) > 5, result.output
        return None
    return result.stdout


def soup(*pieces, most=14):
    """Text made mostly of the pieces that mean something to a parser. No argument can hold a NUL."""
    other = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=2)
    return st.lists(st.one_of(*[st.sampled_from(pieces)] * 3, other), max_size=most).map("".join)


BRACES = (
    "{}",
    "{.}",
    "{/}",
    "{//}",
    "{/.}",
    "{#}",
    "{1}",
    "{2/}",
    "{0}",
    "{a}",
    "{B c.}",
    "{out}",
    "{",
    "}",
    "{{",
)
SHELL = (
    *"'\"`\\$#()|;& \n\t~/",
    "$'",
    "$(",
    "$((",
    "))",
    "[[ ",
    " -gt ",
    " ]]",
    "sh -c ",
    "eval ",
    "<<E\n",
    "\nE",
)
VALUES = soup(*SHELL, "a", "1", ".", "..", "{}", "\udcff", "x" * 300, most=4)


@fuzz
@given(
    command=soup(*BRACES, *SHELL, "echo ", "\udcff"),
    output=st.none() | soup(*BRACES, *"\\~/.a", "..", "~x", "\udcff", most=5),
    items=st.lists(VALUES | st.just(":::"), min_size=1, max_size=5),
    with_sheet=st.booleans(),
)
def test_templates(command, output, items, with_sheet):
    Path("sheet").write_text("a,B c,out,#,1\n1,x/y.z,,4,5\n")
    options = [] if output is None else [f"--output={output}"]
    command += "" if output is None else " {out}"
    nodewise(
        "map",
        "--dry-run",
        *options,
        *(["--csv=sheet", "--", command] if with_sheet else ["--", command, *items]),
    )


BASH = shutil.which("bash")
SIMPLE = st.sampled_from(
    ["true", "echo a", "echo '|' \\; $((1|2))", "cat < /dev/null", "x=1", "[[ a < b ]]", ">&2"]
)
FORMS = [
    *(f"@{operator}@" for operator in ("; ", "\n", " && ", "&&\n", "||", " # it's |\n")),
    *("{ @; }|cat", "( @ ) |& cat", "! { @; } || :", "if @; then @; else @; fi", "for x in 1 2; do @; done"),
    *("case a in a|b) @;; esac", "f() { @; }; f", 'echo "$( @ )"', "x=$( @ ); echo $x", "cat <( @ )"),
]


def nested(inner):
    def fill(form, parts):
        return "".join(
            text + part for text, part in zip(form.split("@"), [*parts[: form.count("@")], ""], strict=True)
        )

    return st.builds(fill, st.sampled_from(FORMS), st.lists(inner, min_size=3, max_size=3))


@fuzz
@given(code=st.recursive(SIMPLE, nested, max_leaves=12))
def test_watching_for_failures_does_not_change_a_command_that_has_none(code):
    plain, watched = (
        subprocess.run([BASH, "-c", each], capture_output=True, env={"PATH": os.defpath})
        for each in (code, guarded(code, code))
    )
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)


@fuzz
@given(code=soup(*SHELL, "a", "case ", " in ", "if ", "for ", "do ", "{ ", "${", "<(", "&&", "function "))
def test_any_code_keeps_its_characters_when_it_is_watched(code):
    rest = iter(guarded(code, code))
    assert all(character in rest for character in code)


CELLS = soup(*",;\t\"' \n\r\x1a\ufeff", "a", "B", "é", "Total", '""', "sep=", "\x85", "\u2028", most=25)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])


@st.composite
def damaged(draw, whole):
    data = draw(whole)
    start = draw(st.integers(0, len(data)))
    end = draw(st.integers(start, min(len(data), start + 3)) | st.just(len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[end:]


SHEETS = st.builds(
    lambda head, text, encoding: (head + text).encode(encoding, "replace"),
    st.sampled_from(["", "a\n", "a,b\n", "b;a;\n", "title\n\na\tb\tc\n"]),
    CELLS,
    ENCODINGS,
)


@fuzz
@given(data=SHEETS | damaged(SHEETS) | st.binary(), command=st.sampled_from(["x", "x {a}", "x {b/} {a} {#}"]))
def test_sheets(data, command):
    Path("sheet").write_bytes(data)
    nodewise("map", "--dry-run", "--csv=sheet", command)


@fuzz
@given(
    rows=st.lists(
        st.tuples(*[soup(*",;\"' é", "a1", most=4).map(str.strip).filter(str.isprintable)] * 2), max_size=5
    ),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_well_made_sheet_gives_its_cells(rows, delimiter, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("name", "reads"), *rows])
    Path("sheet").write_bytes(text.getvalue().encode(encoding))
    lines = nodewise("map", "--dry-run", "--csv=sheet", "x {name} {reads}").splitlines()
    assert [tuple(shlex.split(line)[1:]) for line in lines] == [row for row in rows if any(row)]


@pytest.mark.parametrize(
    ("command", "sheet"),
    [
        ("<<" + "a" * 100_000, b"a\n1"),
        ("<<a\n" * 25_000, b"a\n1"),
        ("{} " * 30_000, b"a\n1"),
        ("x", b"a\n\xe9" + b"\r" * 1_000_000),
        ("x", b",".join(b"c%d" % number for number in range(100_000)) + b"\n" + b"1," * 100_000),
    ],
    ids=["long word", "many here-documents", "many braces", "many line ends", "many columns"],
)
def test_large_input_does_not_take_quadratic_time(command, sheet):
    """If it did, each of these would take minutes."""
    Path("sheet").write_bytes(sheet)
    start = time.process_time()
    nodewise("map", "--dry-run", "--csv=sheet", "--", command)
    assert time.process_time() - start < 20


# One impossible number spoils a whole file, so those are rare.
NUMBERS = st.sampled_from([*[0, 1, 5e-324, 1e11, 1.7e9, 1.7e9 + 60, 1.8e9] * 6, -1, 1e12, 1e308, -1e308])
WHOLE = st.integers(-1, 3) | st.sampled_from([2**63, -(2**63), 10**400])
WORDS = soup("lost", "finished", "unfinished", "failed", "failed:\n", "<b>", "\x1b", " ", "\n", most=2)


def fields(required, optional=None):
    return st.fixed_dictionaries(required, optional=optional)


def few(each):
    return st.lists(each, max_size=3)


EVENTS = fields({"kind": WORDS, "time": NUMBERS, "text": WORDS}, {"rank": WHOLE, "host": WORDS})
ATTEMPTS = fields(
    {"requeue": WHOLE, "started": NUMBERS, "seen": NUMBERS},
    {
        **dict.fromkeys(["first_step", "last_progress"], NUMBERS),
        **dict.fromkeys(["restart", "resumed"], WHOLE),
        "outcome": WORDS,
        "cause": EVENTS,
        "hosts": few(WORDS),
        "events": few(EVENTS),
        "saves": few(st.tuples(WHOLE, NUMBERS)),
        "splits": few(st.tuples(*[NUMBERS] * 4)),
    },
)
RECORDS = fields(
    {"version": st.sampled_from([1, 1, 1, 1, 0, 2, "1"]), "attempts": few(ATTEMPTS)},
    {"loss": EVENTS, "requeue": WHOLE},
).map(lambda content: json.dumps(content).encode())
RECEIPTS = fields(
    {
        "name": WORDS | st.just("\udcff"),
        "submitted": NUMBERS,
        "logs": few(WORDS | st.sampled_from(["%9999999999j", "\0", "%"])),
    }
    | {"offsets": st.dictionaries(WORDS, WHOLE, max_size=1), "appends": st.booleans()},
    {"state": WORDS, "call": WORDS, "version": WHOLE},
).map(lambda content: json.dumps(content).encode())
NESTED = st.just(b"[" * 5000)
NOTES = st.tuples(WHOLE, WHOLE)


@fuzz
@given(
    job=st.sampled_from(["7", "local-1f"]),
    files=fields(
        {"record-0-0-a.json": RECORDS},
        {
            "record-1-1-b.json": RECORDS | damaged(RECORDS) | NESTED,
            "submission.json": RECEIPTS | damaged(RECEIPTS) | NESTED,
            "exit": NOTES.map(lambda pair: b"%d %d" % pair) | st.binary(max_size=5),
            "tasks": NOTES.map(lambda pair: b"[%d, %d]" % pair) | NESTED,
        },
    ),
)
@pytest.mark.slow
def test_job_records(job, files):
    with tempfile.TemporaryDirectory(dir=".") as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODEWISE_HOME", os.path.abspath(home))
        for name, data in files.items():
            replace(record.folder(job) / name, data)
        nodewise("jobs")
        if shown := nodewise("status", job, "--html=page.html"):
            assert "\x1b" not in shown and "<b>" not in Path("page.html").read_text()
            json.loads(nodewise("status", job, "--json"), parse_constant=pytest.fail)
