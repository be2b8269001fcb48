"""`nodewise map` with several outputs, a log for each item, and sizes from templates."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner

import nodewise as nw
from nodewise._cli.map import command as map_command
from nodewise._tasks.shell import publishing
from nodewise._tasks.shell.command import Command
from nodewise._tasks.shell.item_logs import ItemLogs
from nodewise._tasks.shell.template import Names, parse_command, parse_path


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def contents():
    return {str(path): path.read_text().strip() for path in Path().rglob("*") if path.is_file()}


def make(command, *outputs):
    paths = [parse_path(output, Names()) for output in outputs]
    return Command(parse_command(command, Names(outputs=len(paths))), paths)("s")


def dry_run(*words):
    return CliRunner().invoke(map_command, ["--dry-run", *words], catch_exceptions=False).output.splitlines()


def test_several_outputs_appear_with_the_files_that_begin_with_their_names():
    command = "echo 1 > {out1}; echo 2 > {out1}.bai; echo 3 > {out2}; echo 4 > {out2}.md5"
    for _ in range(2):
        make(command, "{}.bam", "stats/{}.txt", "{}.bam.bai")
        assert contents() == {"s.bam": "1", "s.bam.bai": "2", "stats/s.txt": "3", "stats/s.txt.md5": "4"}
    assert sorted(os.listdir()) == ["s.bam", "s.bam.bai", "stats"]


def test_no_output_appears_if_one_is_lacking():
    with pytest.raises(nw.NodewiseError, match=r"wrote nothing to \{out2\}"):
        make("echo 1 > {out1}; echo 2 > {out1}.bai; : {out2}", "{}.bam", "stats/{}.txt")
    assert contents() == {}


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("earlier", [{}, {"s.a": "old", "b/s": "old"}])
def test_no_output_appears_if_the_last_cannot_be_moved(monkeypatch, earlier, is_killed):
    if earlier:
        make("echo old | tee {out1} > {out2}", "{}.a", "b/{}")
    replace = Path.replace

    def failing(self, target):
        if target == Path("b/s"):
            if is_killed:
                patch.setattr(publishing, "clear", lambda targets: None)
            raise OSError("cut short")
        return replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="cut short"):
        patch.setattr(Path, "replace", failing)
        make("echo new | tee {out1} > {out2}", "{}.a", "b/{}")
    if is_killed:
        publishing.clear([Path("s.a"), Path("b/s")])
    assert contents() == earlier


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--output", "{}.a", "--output", "{}.a", "touch {out1} {out2}"], "twice"),
        (["--output", "{}.a", "touch {out1} {out2}"], "no --output of that number"),
        (["--output", "{}.a", "--output", "b/{}", "touch {out1}"], r"Have it write to \{out2\}"),
        (["--output", "{}", "--output", "{}/b", "touch {out1} {out2}"], "lies inside"),
        (["--mem-per-task", "{}", "true"], r"--mem-per-task gives 's' for item 0 \('?s'?\)\. Give a size"),
        (["--cpus-per-task", "{}", "true"], "Give a whole number"),
        (["--task-timeout", "{}", "true"], "positive number of seconds"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(words, message):
    with pytest.raises(nw.NodewiseError, match=message):
        dry_run(*words, "s")


def test_cpus_is_the_tasks_share_unless_a_column_has_that_name():
    assert dry_run("--cpus-per-task", "3", r"tool -t {cpus} \{cpus}", "s") == ["tool -t 3 {cpus} s"]
    Path("rows.csv").write_text("name,CPUs,threads\na,many,2\n")
    assert dry_run("--csv", "rows.csv", "--cpus-per-task", "{threads}", "tool {cpus} {name}") == [
        "tool many a"
    ]


def test_each_item_has_a_log_of_its_own_whose_name_keeps_no_secret():
    items = [
        "a",
        "A",
        "a/b",
        "a_b",
        "a b",
        "../a",
        "",
        "x" * 999,
        {"1": "a", "2": "b"},
        "ftp://me:pw@h/f?key=pw",
    ]
    paths = [ItemLogs("logs").path(item) for item in items]
    assert paths[0] == Path("logs/a.log") and len({str(path).lower() for path in paths}) == len(items)
    assert all(
        path.parent == Path("logs") and len(path.name) < 150 and "pw" not in path.name for path in paths
    )


def test_a_sheet_gives_each_command_its_size_and_a_new_size_costs_no_result(shell):
    shell.write("rows.csv", "name,threads,GB\na,1,0.1\nb,2,0.2\n")
    command = (
        "nodewise map --csv rows.csv --resume run --log-dir logs --cpus-per-task {threads} --mem-per-task {gb}G "
        "--output {name}.1 --output {name}.2 'echo {cpus} > {out1}; touch {out2}; echo said {name} >&2; echo >> ran'"
    )
    shell.run(command)
    assert shell.run("cat a.1 b.1 logs/a.log logs/b.log; ls logs").out.split("\n")[:-1] == [
        *["1", "2", "said a", "said b"],
        *["a.log", "b.log"],
    ]
    shell.write("rows.csv", "name,threads,GB\na,1,0.3\nb,2,0.3\n")
    assert shell.run(f"rm -r logs b.2; {command}; wc -l < ran; ls b.2").out.split() == ["3", "b.2"]
