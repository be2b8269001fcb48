"""`nodewise map` replaces only what a map made, and keeps large outputs and long inputs out of memory."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import nodewise as nw
from nodewise._cli import main
from nodewise._tasks.shell import ownership, publishing, spill
from nodewise._tasks.shell.command import Command
from nodewise._tasks.shell.template import Names, parse_command, parse_path


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def run(*arguments, status=0):
    result = CliRunner().invoke(main, ["map", "-j1", "--no-progress", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def write(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")


def contents():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def make(command, output="out/{}", item="a"):
    """Runs one item in this process."""
    return Command(parse_command(command, Names(outputs=1)), [parse_path(output, Names())])(item)


FOLDER = "mkdir -p {out}/deep; echo {} > {out}/deep/made"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--output", "results/{}", FOLDER, "a", ""], "is empty"),
        (["--output", "results/{}.txt", FOLDER, " "], "is empty"),
        *(
            (["--output", "results/{}/x", FOLDER, value], "does not lead")
            for value in (".", "..", "a/../../b", "/")
        ),
        (["--output", "new/{}", FOLDER, "a/b/c", "a"], "inside 'new/a'"),
        (["--output", "{.}", FOLDER, "results/old.tar"], "no map is known"),
        (["--output", "link/{}", FOLDER, "old"], "no map is known"),
        (["--output", "{}", "sort {} > {out}", "results/old.tar"], "replace the input"),
        (["--output", "link/{}.tar", "sort results/{}.tar > {out}", "old"], "replace the input"),
        (["--output", "{//}", FOLDER, "results/old/table"], "replace the input"),
        (["--output", "../{}", FOLDER, "work"], "the working folder"),
        (["--output", "{}", "--resume", "new/run", FOLDER, "new"], "the --resume folder"),
        (["gzip -c {} > {out} && rm {}", "results/old.tar"], "no --output"),
        (['gzip -c {} > "{out}"', "a"], "no --output"),
        (["sh -c 'tool out={out}' {}", "a"], "no --output"),
        (["echo", "x" * (128 << 10)], "under 128 KiB"),
    ],
)
def test_what_would_cost_data_is_refused_before_anything_runs(arguments, said):
    write("results/old/table", "results/old.tar")
    Path("link").symlink_to("results")
    before = contents()
    assert said in run(*arguments, status=1)
    assert contents() == before and sorted(os.listdir()) == ["link", "results"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--output", "{//}/{/.}.txt", "cp {} {out}", "a.in", "../b.in", "/c.in"],
        ["--output", "out/{//}/{/}", "cp {} {out}", "a", "./b", "c/../d", "/e", "..f"],
        ["--output", "{}/sum", "ls {} > {out}", "."],
        ["--output", "empty", "mkdir {out}", "a"],
        ["--output", "out/{}", FOLDER, "a", "ab", "a.b"],
        ["python -c 'out = 1; print(f\"{out}\")' \\{out} ${out} {}", "a"],
        ["echo", "x" * 131_071],
    ],
)
def test_their_innocent_neighbours_are_not(arguments):
    Path("empty").mkdir()
    assert run("--dry-run", *arguments)


@pytest.fixture(params=["attribute", "file"])
def either_mark(request, monkeypatch):
    if request.param == "file":
        monkeypatch.setattr(ownership, "_set_attribute", lambda *_: False)


def test_a_maps_folder_is_replaced_until_a_file_is_added_to_it(either_mark):
    make(FOLDER + "; touch {out}/first {out}/second")
    Path("out/a/first").unlink()
    make(FOLDER)
    assert not Path("out/a/second").exists() and os.listdir("out") == ["a"]
    write("out/a/deep/notes")
    with pytest.raises(nw.NodewiseError, match="has deep/notes, which the map did not put there"):
        make(FOLDER + "; touch ran")
    assert Path("out/a/deep/notes").exists() and not Path("ran").exists()


def test_a_large_folder_is_known_too(monkeypatch):
    monkeypatch.setattr(ownership, "_MOST_NAMES", 1)
    for _ in range(2):
        make(FOLDER + "; touch {out}/more")
    write("out/a/notes")
    with pytest.raises(nw.NodewiseError, match="did not put there"):
        make(FOLDER)


def test_a_folder_that_comes_while_the_command_runs_is_kept():
    with pytest.raises(nw.NodewiseError, match="no map is known"):
        make(FOLDER + "; mkdir out/a; echo precious > out/a/notes")
    assert contents() == {"out/a/notes": "precious\n"}


def test_an_output_that_was_put_aside_comes_back_if_the_next_try_fails():
    make(FOLDER)
    hidden = publishing._hidden_folder(Path("out/a"))
    hidden.mkdir()
    Path("out/a").rename(hidden / "old")
    with pytest.raises(nw.NodewiseError, match="status 1"):
        make("false {} {out}")
    assert os.listdir("out") == ["a"] and Path("out/a/deep/made").exists()


def test_files_beside_the_output_replace_only_its_own():
    command = "echo $RANDOM$$ | tee {out} {out}.bai > $(dirname {out})/{}.idx; mkdir $(dirname {out})/logs"
    write("out/logs/mine", "out/b.idx")
    for _ in range(2):
        make(command, "out/{}.bam")
    before = contents()
    assert before["out/a.bam"] == before["out/a.bam.bai"] == before["out/a.idx"]
    for text, item in (command, "b"), (command + "; touch $(dirname {out})/logs/mine", "a"):
        with pytest.raises(nw.NodewiseError, match="would replace out/"):
            make(text, "out/{}.bam", item)
    assert contents() == before


def test_a_folder_with_no_mark_is_made_again_if_the_journal_lists_it():
    arguments = "--resume", "run", "--output", "{}"
    run(*arguments, FOLDER, "a", "b")
    assert run("--dry-run", "--output", "{}", FOLDER, "a", "b")
    for folder in map(Path, "ab"):
        (folder / ownership.MARK_FILE).unlink(missing_ok=True)
        if ownership.mark_of(folder):
            os.removexattr(folder, "user.nodewise.output")
    write("b/notes")
    ended = max(Path("a/deep/made").stat().st_ctime_ns, Path("b").stat().st_mtime_ns - 1)
    os.utime("run/run-0001.journal", ns=(ended, ended))
    run(*arguments, FOLDER, "a", "b")
    error = run(*arguments, FOLDER + "; touch {out}/new", "a", "b", status=1)
    assert "has notes" in error and "Traceback" not in error
    assert Path("a/new").exists() and Path("b/notes").exists()


def test_a_large_output_goes_through_a_file_and_is_recorded(shell):
    script = r"""
        mkdir tmp; export TMPDIR=$PWD/tmp
        large='echo {} >> ran; echo {}; head -c 200M /dev/zero; test {} = a'
        (ulimit -d 190000; nodewise map -j1 "$large" a b | wc -c; true)
        large='echo {} >> ran; seq 2000000 # token-123'
        for _ in 1 2; do nodewise map --resume run "$large" c | cmp - <(seq 2000000); done
        rm run/printed/*
        nodewise map --resume run "$large" c | cmp - <(seq 2000000)
        grep -rl token-123 run || true
        cat ran; ls -A tmp | grep -c '^.nodewise-' || true
    """
    assert shell.run(f"set +e\n{script}").out.split() == [str(2 * (200 << 20) + 4), "a", "b", "c", "c", "0"]


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_command_that_prints_without_end_is_ended(monkeypatch, is_shared):
    for name, size in ("IN_MEMORY", 1000), ("MOST_UNSHARED", 1 << 20), ("MOST", 2 << 20):
        monkeypatch.setattr(spill, name, size)
    place = spill.Spill(Path("." if is_shared else "absent").absolute(), False, "run")
    command = Command(parse_command("while :; do yes {} || true; done", Names()), spill=place)
    with pytest.raises(nw.NodewiseError, match=f"printed over {2 if is_shared else 1} MiB"):
        command("a")
    assert not contents()


@pytest.mark.parametrize("resume", [None, Path("run")])
def test_what_a_killed_run_printed_is_pruned_and_a_live_ones_is_not(monkeypatch, resume):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    monkeypatch.setattr(spill, "IN_MEMORY", 0)
    Path("run").mkdir()

    def printed(pid, table):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: pid)
            patch.setattr(spill, "_process_table", lambda: table)
            capture = spill.Capture(spill.Spill.make(resume, on_many_nodes=False))
        capture.add(b"text")
        return capture.lend()

    here, no_process = spill._process_table(), 9_999_999
    live, unseen = printed(os.getpid(), here), printed(no_process, "0" * 12)
    killed = printed(no_process, here)
    spill.Spill.make(resume, on_many_nodes=False)
    assert (live.exists(), unseen.exists(), killed.exists()) == (True, True, False)
    monkeypatch.setattr(spill, "_ABANDONED", -60)
    spill.Spill.make(resume, on_many_nodes=False)
    assert (live.exists(), unseen.exists()) == (True, False)


def test_a_row_with_no_end_is_refused():
    Path("sheet").write_text("a,b\n" + '"x\ny",' * 300_000)
    assert "Line 2 of sheet" in run("--csv", "sheet", "echo {a}", status=1)


def test_a_commands_worker_imports_nothing_of_jobs_ranks_or_journals():
    code = "import sys, nodewise._tasks.shell.command; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = "nodewise._schedulers", "nodewise._jobs", "nodewise._collective", "nodewise._tasks.journal"
    assert "nodewise._tasks.shell.spill" in loaded
    assert [name for name in loaded if name.startswith(heavy)] == []
