"""What a task depends on without opening it: a file's existence, and what others have read for it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import wait_for

import nodewise as nw
from nodewise._tasks.reads import library
from nodewise._tasks.reporting import history

LIBRARY = """
import functools
SETTING = open("imported").read()
_models, _default = {}, None

@functools.cache
def cached(name): return open(name).read()

def by_name(name):
    if name not in _models:
        _models[name] = open(name).read()
    return _models[name]

def default():
    global _default
    _default = _default or open("global").read()
    return _default

def afresh(name): return open(name).read()

class Loader:
    def __init__(self): self._loaded = {}
    def get(self, name):
        if name not in self._loaded:
            self._loaded[name] = afresh(name)
        return self._loaded[name]
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def executor():
    with nw.Executor(workers_per_node=1) as executor:
        yield executor


def run(fn, items, engine=None, resume="run"):
    """The results, and how many tasks ran."""
    results = nw.map(fn, items, resume=resume, engine=engine, workers_per_node=1, progress=False)
    return results, history.describe(history.read(Path(resume)))["runs"][-1]["done"]


def write(name, value=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(str(value))


def succeeds(*words):
    return lambda name: subprocess.run([*words, name], capture_output=True).returncode == 0


CHECKS = {
    "os.path": lambda name: os.path.exists(name),
    "pathlib": lambda name: Path(name).absolute().is_file(),
    "access": lambda name: os.access(name, os.R_OK),
    "bash": succeeds("bash", "-c", '[ -f "$0" ]'),
    "ls": succeeds("ls"),
}


@pytest.mark.parametrize("way", CHECKS)
def test_whether_a_file_exists_counts_and_its_contents_do_not(way, executor):
    check = CHECKS[way]

    def outcome():
        return run(lambda n: check(f"flags/{n}.skip"), [1, 2], executor)

    assert outcome() == ([False, False], 2)
    write("flags/1.skip")
    assert outcome() == ([True, False], 1)
    write("flags/1.skip", "edited")
    assert outcome() == ([True, False], 0)
    os.rename("flags/1.skip", "flags/2.skip")
    assert outcome() == ([False, True], 1)  # The first item's earlier result holds again.


def printed(*words):
    return lambda name: subprocess.run([*words, name], capture_output=True, text=True).stdout


MEASURES = {
    "getsize": (lambda name: os.path.getsize(name), False),
    "st_size": (lambda name: Path(name).stat().st_size, False),
    "scandir": (lambda name: sum(entry.stat().st_size for entry in os.scandir(os.path.dirname(name))), False),
    "a child": (
        printed(sys.executable, "-SBc", "import os, sys; print(os.stat(sys.argv[1]).st_size)"),
        False,
    ),
    "du": (printed("sh", "-c", 'du -b "${0%/*}"'), False),
    "stat of the size": (printed("stat", "-c", "%s"), False),
    "test -s": (succeeds("bash", "-c", '[ -s "$0" ]'), False),
    "getmtime": (lambda name: os.path.getmtime(name), True),
    "st_mtime": (lambda name: (Path(name).read_text(), os.stat(name).st_mtime_ns), True),
    "stat of the time": (printed("stat", "-c", "%y"), True),
}


@pytest.mark.parametrize("way", MEASURES)
def test_a_size_or_a_time_counts_if_the_task_has_taken_it(way, executor):
    measure, takes_time = MEASURES[way]

    def outcome():
        return run(lambda n: measure(f"in/{n}/data"), [1, 2], executor)

    write("in/1/data")
    write("in/2/data")
    assert outcome()[1] == 2 and outcome()[1] == 0
    os.utime("in/1/data", (0, 0))
    assert outcome()[1] == takes_time
    write("in/2/data", "longer")
    assert outcome() == ([measure("in/1/data"), measure("in/2/data")], 1)


def optional_readers():
    """Each comes with its items. With the last, only an item that has no such file shows that it is optional."""

    def unless_not_found(name):
        with contextlib.suppress(FileNotFoundError):
            return Path(name).read_text()
        return ""

    return {
        "exists": (lambda name: Path(name).read_text() if os.path.exists(name) else "", [1]),
        "exception": (unless_not_found, [1]),
        "bash": (printed("bash", "-c", '[ -f "$0" ] && cat "$0"'), [1]),
        "unasked": (printed("cat"), [1, 2]),
    }


@pytest.mark.parametrize("way", optional_readers())
def test_an_items_optional_file_counts_when_it_goes_and_a_cleared_input_does_not(way, executor):
    read, items = optional_readers()[way]

    def text_of(name):
        return Path(name).read_text()

    def outcome(resume):
        results, ran = run(lambda n: text_of(f"{n}.in") + read(f"{n}.extra"), items, executor, resume)
        return results[0], ran

    for name, text in {"1.in": "a", "2.in": "b", "1.extra": "!"}.items():
        write(name, text)
    assert outcome("run") == outcome("cleared") == ("a!", len(items))
    os.unlink("1.extra")
    assert outcome("run") == ("a", 1)
    os.unlink("1.in")
    assert outcome("run") == ("a", 0) and outcome("cleared") == ("a!", 0)


def compile_program(body, *flags):
    code = f"#include <stdio.h>\n#include <stdlib.h>\nint main(int count, char **words) {{ {body} }}"
    subprocess.run(["cc", "-w", "-xc", "-", "-o", "tool", *flags], input=code.encode(), check=True)


def test_a_static_program_and_the_files_among_its_arguments_count(executor):
    def task(n):
        subprocess.run(["../tool", f"--from={n}.in", f"{n}.out"], cwd="data", check=True)

    def outcome():
        return run(task, [1, 2], executor)[1], Path("data/1.out").read_text()

    copy = 'fputc(fgetc(fopen(words[1] + 7, "r")) + %d, fopen(words[2], "w"));'
    write("data/1.in", "a")
    write("data/2.in", "a")
    compile_program(copy % 0, "-static")
    assert [outcome(), outcome()] == [(2, "a"), (0, "a")]
    write("data/1.in", "b")
    assert outcome() == (1, "b")
    os.unlink("data/1.out")
    assert outcome() == (1, "b")
    compile_program(copy % 1, "-static")
    assert outcome() == (2, "c")


@pytest.mark.slow
def test_a_variable_that_a_library_or_a_program_reads_counts_unless_it_is_about_running(monkeypatch):
    code = "import os\nEARLY = os.getenv('EARLY', '')\nlate = lambda name: os.getenv(name, '')"
    write("site-packages/reader.py", code)
    monkeypatch.syspath_prepend(os.path.abspath("site-packages"))
    compile_program('printf("%s", getenv("CHILD") ?: ""); getenv("TOOL_LOG_LEVEL");')

    def task(_):
        import ctypes

        import reader

        reader.late("READER_API_TOKEN")
        libc = ctypes.CDLL(None)
        libc.getenv.restype = ctypes.c_char_p
        native = (libc.getenv(b"NATIVE") or b"") + subprocess.check_output("./tool")
        return reader.EARLY + reader.late("LATE") + native.decode()

    assert run(task, [1, 2]) == (["", ""], 2)
    for name in "READER_API_TOKEN", "TOOL_LOG_LEVEL", "UNREAD":
        monkeypatch.setenv(name, "1")
    assert run(task, [1, 2])[1] == 0
    for name in "EARLY", "LATE", "NATIVE", "CHILD":
        monkeypatch.setenv(name, name[0])
    with pytest.raises(nw.NodewiseError, match=r"the variable .* 2 recorded") as refusal:
        nw.map(task, [1, 2], resume="run", on_change="error", ignore=["EARLY"])
    assert all(name in str(refusal.value) for name in ("LATE", "NATIVE", "CHILD"))
    assert nw.map(task, [1, 2], resume="run", ignore=["LATE", "NATIVE", "CHILD"]) == ["ELNC"] * 2


def test_a_task_that_writes_into_a_folder_which_it_has_listed_is_reused():
    def task(_):
        names = os.listdir("parts")
        Path("parts/merged").touch()
        return names

    write("parts/slow")
    os.utime("parts", (0, 0))  # The file is newer than the folder, as one is that took long to write.
    written = os.stat("parts/slow").st_ctime
    wait_for(lambda: time.time() > written + 0.05)  # File times are coarse.
    assert [run(task, [1]), run(task, [1])] == [([["slow"]], 1), ([["slow"]], 0)]


def test_looking_for_what_the_map_itself_makes_is_no_change(executor):
    def task(word):
        os.makedirs("out/deep", exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.path.exists(f"{scratch}/a")
        for name in "out/deep/a", "out/deep/b", "busy.lock":
            os.path.exists(name)
        Path(f"out/deep/{word}").touch()
        return f"{word}.label"

    run(task, "ab", executor)
    for name in "busy.lock", "a", "a.label":
        write(name)
    assert run(task, "ab", executor)[1] == 0


@pytest.mark.slow
def test_what_an_installed_library_keeps_counts_for_later_tasks_and_what_it_does_not_keep_does_not(
    monkeypatch,
):
    write("site-packages/keeper.py", LIBRARY)
    monkeypatch.syspath_prepend(os.path.abspath("site-packages"))
    kept = "imported", "cached", "named", "global", "object"
    for name in *kept, "first", "second":
        write(name, 1)

    def task(loader, n):
        import keeper

        own = keeper.afresh(["first", "second"][n])
        return own + keeper.SETTING + keeper.cached("cached") + keeper.by_name("named") + keeper.default()

    def outcome():
        results = nw.map(
            lambda loader, n: task(loader, n) + loader.get("object"),
            [0, 1],
            setup=lambda: __import__("keeper").Loader(),
            resume="run",
            workers_per_node=1,
        )
        return results, history.describe(history.read(Path("run")))["runs"][-1]["done"]

    outcome()
    write("first", 2)
    assert outcome() == (["211111", "111111"], 1)
    for count, name in enumerate(kept, 1):
        write(name, 2)
        tail = ("2" * count).ljust(5, "1")
        assert outcome() == ([f"2{tail}", f"1{tail}"], 2), name


def test_an_executors_setup_and_what_its_futures_have_cached_count(shell):
    shell.write(
        "lib.py",
        """
        import functools
        base = None
        extra = functools.cache(lambda: open("extra").read())
        def task(_):
            print(file=open("ran", "a"), flush=True)
            return base + extra()
        """,
    )
    shell.write(
        "job.py",
        """
        import lib, nodewise as nw
        def setup(): lib.base = open("base").read() + "a"
        with nw.Executor(workers_per_node=1, setup=setup) as executor:
            executor.submit(lambda _: lib.extra()).result()
            print(*nw.map(lib.task, [1], resume="run", engine=executor), len(open("ran").read()))
        """,
    )
    edits = (
        "printf 1 | tee base > extra",
        "touch base",
        "printf 2 > base",
        "printf 2 > extra",
        """sed -i 's/"a"/"b"/' job.py""",
    )
    out = shell.run("".join(f"{edit}; python job.py\n" for edit in edits)).out
    assert out.splitlines() == ["1a1 1", "1a1 1", "2a1 2", "2a2 3", "2b2 4"]


def test_a_live_executor_does_not_go_on_with_a_file_that_has_changed(shell):
    shell.write("lib.py", "import functools\nload = functools.cache(lambda: open('n').read())")
    shell.write(
        "job.py",
        """
        import os, pathlib, lib, nodewise as nw
        with nw.Executor(workers_per_node=1) as executor:
            pids = set()
            for number, text in enumerate("112"):
                pathlib.Path("n").write_text(text)
                print(*nw.map(lambda _: lib.load(), [number], resume="run", engine=executor))
                pids.add(executor.submit(os.getpid).result())
            print(len(pids))
        """,
    )
    result = shell.run("python job.py")
    assert result.out.split() == ["1", "1", "2", "2"] and "worker" not in result.err


@pytest.mark.slow
def test_what_a_map_inside_a_task_has_used_counts_whether_it_ran_or_was_reused(executor):
    def outer(_):
        return nw.map(lambda n: Path(f"in/{n}").read_text(), [1, 2], resume="inner", workers_per_node=1)

    write("in/1", "a")
    write("in/2", "a")
    assert run(outer, [0], executor) == ([["a", "a"]], 1)
    assert run(outer, [0], executor)[1] == 0
    write("in/1", "b")
    assert run(outer, [0], executor) == ([["b", "a"]], 1)
    write("in/2", "b")
    assert run(outer, [0], executor) == ([["b", "b"]], 1)
    assert run(outer, [0], executor)[1] == 0


def test_without_a_compiler_the_paths_in_the_code_count_and_so_does_a_check(monkeypatch):
    monkeypatch.setattr(library, "find", lambda: None)

    def task(_):
        if not os.path.exists("index.idx".upper()):
            subprocess.run("x=IDX; touch INDEX.$x", shell=True, check=True)
        folder = "model"
        text = subprocess.check_output(f"cat words {folder}/*.safetensors", shell=True, text=True)
        return (
            text + "!" * os.path.exists(os.path.join("flags", "loud")) + "." * os.path.getsize("DOTS".lower())
        )

    write("words", 1)
    write("dots")
    write("model/model.safetensors", 1)
    assert run(task, [1]) == (["11"], 1)
    write("model/notes.txt")
    assert run(task, [1])[1] == 0
    for name, expected in {
        "words": "21",
        "model/model.safetensors": "22",
        "flags/loud": "22!",
        "dots": "22!.",
    }.items():
        write(name, 2)
        assert run(task, [1]) == ([expected], 1)
