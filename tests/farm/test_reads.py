"""A result is reused exactly while what its task read and wrote is unchanged. Each check goes both ways."""

import gzip
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import xxhash

import nodewise as nw
from nodewise._reports import map_text
from nodewise._tasks.journal import records
from nodewise._tasks.journal.judging import Rules
from nodewise._tasks.journal.keys import Keys
from nodewise._tasks.journal.recorded import Recorded
from nodewise._tasks.journal.writer import JournalWriter
from nodewise._tasks.reads import library, variables
from nodewise._tasks.reads.places import Places
from nodewise._tasks.reporting import history
from nodewise._tasks.shell.tracking import CommandTracker


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def executor():
    with nw.Executor(workers_per_node=1) as executor:
        yield executor


@pytest.fixture
def run(executor):
    """Gives the results, and how many tasks ran."""

    def run(fn, items, resume="run", **options):
        results = nw.map(fn, items, resume=resume, engine=executor, progress=False, **options)
        return results, status(resume)["runs"][-1]["done"]

    return run


def status(folder="run"):
    return history.describe(history.read(Path(folder)))


def write(name, value):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(str(value))


def compile_program(value, *flags):
    code = f'#include <stdio.h>\nint main() {{ int n; fscanf(fopen("n", "r"), "%d", &n); printf("%d", n * {value}); }}'
    subprocess.run(["cc", "-w", "-xc", "-", "-o", "tool", *flags], input=code.encode(), check=True)


def write_database(value):
    with closing(sqlite3.connect("data.db")) as database, database:
        database.execute("create table if not exists t (x)")
        database.execute("delete from t")
        database.execute("insert into t values (?)", [value])


def readers():
    """Each has a way to store a number, and a task that reads it by a name that no item has."""

    def from_database(_):
        with closing(sqlite3.connect("data.db")) as database:
            return database.execute("select x from t").fetchone()[0]

    def printed(*words, **options):
        return lambda _: int(subprocess.check_output(words, **options))

    def lazily(_, kept=[]):  # noqa: B006
        if not kept:
            kept.append(int(Path("n").read_text()))
        return kept[0]

    def with_script(value):
        write("run.sh", "source ./settings; echo $K")
        write("settings", f"K={value}")

    def with_module(value):
        write("tool.py", "import helper; print(helper.K)")
        write("helper.py", f"K = {value}")

    def store(value):
        write("n", value)

    return {
        "gzip": (
            lambda value: Path("n.gz").write_bytes(gzip.compress(b"%d" % value)),
            lambda _: int(gzip.decompress(Path("n.gz").read_bytes())),
        ),
        "sqlite": (write_database, from_database),
        "a sourced script": (with_script, printed("bash", "run.sh")),
        "a script's module": (with_module, printed(sys.executable, "-SB", "tool.py")),
        "a compiled program": (lambda value: (store(1), compile_program(value)), printed("./tool")),
        "a program with a clean environment": (store, printed("/bin/cat", "n", env={})),
        "popen": (store, lambda _: int(os.popen("cat n").read())),
        "a value that is kept": (store, lazily),
        "a folder": (
            lambda value: [write(f"d/{n}", "") for n in range(value)],
            lambda _: len(os.listdir("d")),
        ),
    }


def touch_all():
    for path in Path().rglob("*"):
        if path.is_file() and path.parts[0] != "run":
            path.write_bytes(path.read_bytes())
    write("unrelated.txt", "")


@pytest.mark.parametrize("name", readers())
def test_what_a_task_reads_counts_by_its_contents(name, run):
    store, read = readers()[name]
    store(3)
    assert run(read, [1, 2]) == ([3, 3], 2)
    touch_all()
    assert run(read, [1, 2]) == ([3, 3], 0)
    store(4)
    assert run(read, [1, 2]) == ([4, 4], 2)
    assert status()["watched"] == {"fully": 4, "partly": 0, "not": 0, "unwatched": []}


@pytest.mark.slow
def test_arrays_that_setup_loads_count():
    import numpy
    from safetensors.numpy import load_file, save_file

    def load():
        return int(numpy.load("a.npy", mmap_mode="r")[0] + load_file("b.safetensors")["w"][0])

    def total(a, b):
        numpy.save("a.npy", [a])
        save_file({"w": numpy.array([b])}, "b.safetensors")
        results = nw.map(lambda loaded, _: loaded, [0], setup=load, resume="run")
        return *results, status()["runs"][-1]["done"]

    assert [total(1, 10), total(1, 10), total(2, 10), total(2, 20)] == [(11, 1), (11, 0), (12, 1), (22, 1)]


def test_what_a_module_has_cached_counts_for_an_executors_later_maps(shell):
    shell.write(
        "lib.py",
        "import functools\nload = functools.cache(lambda: open('n').read())\ndef f(_): return load()",
    )
    shell.write(
        "job.py",
        """
        import lib, nodewise as nw
        with nw.Executor(workers_per_node=1) as executor:
            print(*(nw.map(lib.f, [1, 2], resume=name, engine=executor) for name in "ab"))
        """,
    )
    out = shell.run("printf 1 > n; python job.py; printf 2 > n; python job.py").out
    assert out == "['1', '1'] ['1', '1']\n['2', '2'] ['2', '2']\n"


def test_a_file_that_was_looked_for_counts_when_it_comes_and_when_it_goes(run):
    def optional(_):
        try:
            return Path("override").read_text()
        except FileNotFoundError:
            return "default"

    run(optional, [1])
    write("override", "mine")
    assert run(optional, [1]) == (["mine"], 1)
    os.unlink("override")
    assert run(optional, [1]) == (["default"], 0)


def test_logs_locks_caches_scratch_and_shared_tallies_are_no_change(run, tmp_path_factory, monkeypatch):
    def task(n):
        list(os.walk("."))
        subprocess.run(["flock", "guard", "true"], check=True)
        with open("history", "a") as log:
            print(n, file=log)
        for name in f"{n}.log", "a.lock", f".cache/{n}", "tally", f"temporary{n}", f"{n}.out":
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(str(n))
        os.unlink(f"temporary{n}")
        return os.environ.get("SLURM_JOB_ID"), os.environ.get("TMPDIR"), len(dict(os.environ))

    run(task, [1, 2, 3])
    for name in "history", "guard", "1.log", "a.lock", ".cache/1":
        os.unlink(name)
    write("tally", "edited")
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("scratch")))
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "copied, and never read")
    assert run(task, [1, 2, 3])[1] == 0
    write("1.out", "")
    os.unlink("2.out")
    assert run(task, [1, 2, 3])[1] == 2 and Path("1.out").read_text() == "1"


def test_every_cause_is_named_and_accepting_them_lasts(run, monkeypatch, caplog):
    def times(factor):
        return lambda name: (
            factor * int(Path(name).read_text()) + len(os.getenv("EXTRA", "") + str(sys.argv[1:]))
        )

    write("a.txt", 1)
    monkeypatch.setattr(sys, "argv", ["script"])
    assert run(times(10), ["a.txt"]) == ([12], 1)
    write("a.txt", 2)
    monkeypatch.setenv("EXTRA", "secret-value")
    monkeypatch.setattr(sys, "argv", ["script", "--new"])
    with pytest.raises(
        nw.NodewiseError, match=r"factor in .*input a.txt.*variable EXTRA, sys.argv.* 1 recorded"
    ):
        run(times(20), ["a.txt"], on_change="error")
    assert run(times(20), ["a.txt"], on_change="accept") == ([12], 0)
    caplog.clear()
    assert run(times(20), ["a.txt"], on_change="error") == ([12], 0) and not caplog.text
    assert list(nw.results("run")) == [12]
    write("a.txt", 3)
    assert run(times(20), ["a.txt"])[1] == 1
    assert not any(b"secret-value" in path.read_bytes() for path in Path("run").iterdir())


def test_ignore_redo_and_version(run, monkeypatch):
    def task(name):
        return Path(f"{name}.txt").read_text() + Path("conf/x.ini").read_text() + os.getenv("NOISE", "")

    for name in "a.txt", "b.txt", "conf/x.ini":
        write(name, 1)
    run(task, "ab")
    run(task, "ab", resume="versioned", version=1)
    write("conf/x.ini", 2)
    monkeypatch.setenv("NOISE", "!")
    for patterns in ["*.ini", "NOISE"], [Path("conf"), "NOI*"]:
        assert run(task, "ab", ignore=patterns)[1] == 0
    assert run(task, "ab", ignore=patterns, redo=lambda name: name == "b")[1] == 1
    write("a.txt", 2)
    assert run(task, "ab", resume="versioned", version=1)[1] == 1
    with pytest.raises(nw.NodewiseError, match="ignore"):
        run(task, "ab", ignore=[3])


def test_in_a_batch_an_items_file_is_its_own(run):
    def read_all(names):
        return [Path(name).read_text() + Path("common").read_text() for name in names]

    names = ["a.txt", "b.txt", "c.txt"]
    for name in *names, "common":
        write(name, 1)
    run(read_all, names, batch_size=3)
    write("b.txt", 2)
    assert run(read_all, names, batch_size=3) == (["11", "21", "11"], 1)
    write("common", 2)
    assert run(read_all, names, batch_size=3) == (["12", "22", "12"], 3)


def test_a_copied_project_keeps_its_results_and_has_its_own_files(run, monkeypatch):
    def task(_):
        return Path("n").absolute().read_text()

    write("first/n", 1)
    monkeypatch.chdir("first")
    run(task, [1])
    monkeypatch.chdir(shutil.copytree(".", "../second"))
    assert run(task, [1]) == (["1"], 0)
    write("n", 2)
    assert run(task, [1]) == (["2"], 1)


@pytest.mark.slow
def test_an_installed_package_counts_by_its_version(run, monkeypatch):
    def install(name, version):
        shutil.rmtree(f"site-packages/{name}_dist-{version - 1}.dist-info", ignore_errors=True)
        write(f"site-packages/{name}.py", "")
        write(f"site-packages/{name}_dist-{version}.dist-info/RECORD", f"{name}.py,,")

    def task(_):
        return __import__("used").__name__

    install("used", 1)
    install("unused", 1)
    monkeypatch.syspath_prepend(os.path.abspath("site-packages"))
    run(task, [1])
    install("unused", 2)
    assert run(task, [1])[1] == 0
    install("used", 2)
    assert run(task, [1], ignore=["used-dist"])[1] == 0 and run(task, [1])[1] == 1


def test_a_task_that_reads_only_its_item_adds_under_100_bytes(run):
    names = [f"data/part-{number:05}.txt" for number in range(200)]
    for name in *names, "common":
        write(name, 1)
    run(lambda name: len(Path(name).read_text() + Path("common").read_text()), names, resume="reads")
    run(len, [name.encode() for name in names], resume="plain")
    reads, plain = (Path(name, "run-0001.journal").read_bytes() for name in ("reads", "plain"))
    assert len(reads) - len(plain) < 100 * len(names) and reads.count(b"common") < 10


def test_without_a_compiler_python_is_still_watched_and_status_says_so(monkeypatch):
    monkeypatch.setattr(library, "find", lambda: None)
    other = Path("other.txt")

    def task(_):
        return Path("n").read_text() + subprocess.check_output(["cat", other], text=True)

    def outcome(first, second):
        write("n", first)
        write(other, second)
        return *nw.map(task, [1], resume="run"), status()["runs"][-1]["done"]

    assert [outcome(1, 1), outcome(1, 1), outcome(2, 1), outcome(2, 3)] == [
        ("11", 1),
        ("11", 0),
        ("21", 1),
        ("23", 1),
    ]
    assert "0 of 3 results. For 3" in map_text.render(status()) and "C compiler" in map_text.render(status())


def test_a_static_program_runs_and_the_files_that_its_command_names_count(shell):
    compile_program(2, "-static")
    write("n", 1)
    command = "nodewise map --resume run './tool n {}' x"
    assert shell.run(f"{command}; echo 4 > n; {command}").out == "28"
    assert json.loads(shell.run("nodewise status run --json").out)["watched"]["unwatched"] == ["tool"]


def test_commands_are_adopted_listed_and_redone(shell):
    write("bin/tool", '#!/bin/sh\ncat "$1"; echo "$SUFFIX"\n')
    os.chmod("bin/tool", 0o755)
    for name in "a.in", "b.in", "out/a":
        write(name, name)
    shell.write(
        "try.sh",
        """PATH=$PWD/bin:$PATH nodewise map --resume run --output 'out/{.}' "$@" 'tool {} > {out}' a.in b.in""",
    )

    def would_run(*words, before=""):
        result = shell.run(f"{before} bash try.sh --dry-run {' '.join(words)}")
        return "".join(line[5] for line in result.out.splitlines()), result.err

    assert would_run("--adopt") == ("b", "") and not os.path.exists("run")
    shell.run("bash try.sh --adopt")
    assert Path("out/a").read_text() == "out/a" and would_run("--redo b.") == ("b", "")
    write("out/b", "")
    items, said = would_run(before="SUFFIX=1")
    assert (
        items == "b" and "variable SUFFIX" in said and "output out/b" in said and len(os.listdir("run")) == 1
    )
    assert "needs both" in shell.run("nodewise map --adopt 'echo {}' a", status=1).err


def test_the_names_of_variables_in_scripts():
    text = """echo $A ${B:-1} ${#C} $1 $SLURM_JOB_ID $TMPDIR; os.environ["D"]; Sys.getenv('E'); $ENV{F}"""
    assert variables.named_in(text) == set("ABCDEF")


@pytest.mark.parametrize(
    ("folder", "path", "counts"),
    [
        ("/home/me", "/etc/hosts", False),
        ("/home/me", "/usr/local/bin/tool", True),
        ("/home/me", "/libraries/reads.fq", True),
        ("/home/me", "/home/me/.cache/pip/x", False),
        ("/home/me", "/home/me/.cache/huggingface/hub/models--gpt2/refs/main", True),
        ("/home/me", "/home/me/cache/features.npy", True),
        ("/home/me/.cache/project", "/home/me/.cache/project/words.txt", True),
        ("/var/lib/project", "/var/lib/project/words.txt", True),
    ],
)
def test_which_places_count(folder, path, counts):
    assert Places(folder).can_count(path) == counts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_after_any_edits_a_pipeline_equals_one_from_scratch_and_only_affected_tasks_ran(seed, run):
    """Each task reads a few of the earlier files. The model says that a task runs if what it saw or made differs."""
    rng = random.Random(seed)
    files = {f"in/{name}": str(rng.randrange(9)) for name in "wxyz"}
    sources = list(files)
    stages = []
    for stage in range(3):
        earlier = sources + [f"s{before}/{item}" for before in range(stage) for item in range(3)]
        stages.append({item: (rng.sample(earlier, 2), rng.random() < 0.3) for item in range(3)})

    def task_of(stage):
        plan = stages[stage]

        def task(item):
            names, in_a_child = plan[item]
            read = (lambda name: subprocess.check_output(["cat", name])) if in_a_child else None
            value = sum(int(read(name) if read else Path(name).read_text()) for name in names) % 3
            with open("ran", "a") as log:
                print(f"s{stage}/{item}", file=log)
            os.makedirs(f"s{stage}", exist_ok=True)
            Path(f"s{stage}/{item}").write_text(str(value))
            return value

        return task

    for name, text in files.items():
        write(name, text)
    recorded = set()
    for _ in range(8):
        write("ran", "")
        expected = set()
        for stage, plan in enumerate(stages):
            values = [sum(int(files[name]) for name in names) % 3 for names, _ in plan.values()]
            for item, (names, _) in plan.items():
                output = f"s{stage}/{item}"
                seen = output, *(files[name] for name in names)
                if seen not in recorded or files.get(output) != str(values[item]):
                    expected.add(output)
                recorded.add(seen)
                files[output] = str(values[item])
            assert run(task_of(stage), range(3), resume=f"run/{stage}")[0] == values
        assert set(Path("ran").read_text().split()) == expected
        assert {name: Path(name).read_text() for name in files} == files
        for name in rng.sample(sorted(files), 3):
            edit = rng.choice(["edit", "edit", "rewrite", "touch", "delete"])
            if edit == "delete" and name not in sources:
                os.unlink(name)
                del files[name]
            elif edit == "touch":
                os.utime(name, (0, 0))
            else:
                files[name] = str(rng.randrange(9)) if edit == "edit" else files[name]
                write(name, files[name])


def test_a_release_recorded_a_command_whose_script_is_then_edited():
    """Its fingerprint had the script, which ours no longer has."""
    write("tool.sh", "echo one")
    tracker = CommandTracker("bash tool.sh {}", None, {})
    header = {
        "version": 2,
        "function": tracker.describe(),
        "fingerprint": [tracker.fingerprint.parts, {"tool.sh": xxhash.xxh3_64_hexdigest(b"echo one")}],
    }
    os.mkdir("run")
    key = Keys()("a")
    with closing(JournalWriter(Path("run/run-0001.journal"), header)) as writer:
        writer.append([records.TASK_FIELDS.pack(records.TASK, key, 0, 1, 0, 0, 0, 0, 0, 0) + b"N."])

    def is_reused():
        recorded = Recorded(Path("run"), records.paths(Path("run")), tracker, None, Rules())
        with closing(recorded.reader):
            return bool(recorded.find("a", key))

    assert is_reused()
    write("tool.sh", "echo two")
    assert not is_reused()


def test_results_from_other_nodes_and_worker_jobs_hold_wherever_they_are_resumed(cluster):
    cluster.write(
        "job.py",
        """
        import os, subprocess, sys
        import nodewise as nw

        def task(n):
            print(n, file=open("ran", "a"), flush=True)
            return subprocess.check_output(["cat", f"in{n}"], text=True).strip() + os.environ["MARK"]

        engine = nw.Slurm() if sys.argv[1:] else None
        print(*nw.map(task, range(4), resume="run", engine=engine), len(open("ran").read().split()))
        """,
    )
    result = cluster.run(
        """
        export MARK=a
        for n in 0 1 2 3; do echo $n > in$n; done
        sbatch -Q -W -N2 -o first --wrap 'python job.py 2> err'; cat first
        touch in0; echo 7 > in1; python job.py on-worker-jobs
        python job.py
        MARK=b python job.py
        """,
        nodes=2,
    )
    assert result.out.splitlines() == ["0a 1a 2a 3a 4", "0a 7a 2a 3a 5", "0a 7a 2a 3a 5", "0b 7b 2b 3b 9"]
