"""`nodewise map`'s templates, sample sheets, outputs and stale commands."""

import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from nodewise._cli import main
from nodewise._tasks.shell import sheets


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `nodewise map` in this process, and gives its output, or its error if `status` is not 0."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        result = CliRunner().invoke(main, ["map", "-j1", "--no-progress", *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output if status else result.stdout

    return call


SHOW = "printf '[%s]' "
AWKWARD = "a b/$(touch ran)'\"\\\x1b.tar.gz"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            [SHOW + "{.} {/} {//} {/.} {#}", "a.b/c.d.e", "f", "/g.h/"],
            "[a.b/c.d][c.d.e][a.b][c.d][1]" + "[f][f][.][f][2]" + "[/g.h/][][/][][3]",
        ),
        (
            [SHOW + "{2} '{1/.}' \"{1//}\" {}", ":::", AWKWARD, ":::", "", "*"],
            "".join(f"[{two}][{AWKWARD[4:-3]}][a b][{AWKWARD}][{two}]" for two in ("", "*")),
        ),
        (
            ["x=; " + SHOW + "{1} \\{out} \\{.} ${#x} {a,b} '${}' {}", "i"],
            "[i][{out}][{.}][0][a][b][${}][i]",
        ),
        ([SHOW + "\"{1/}\" '[0-9]{1}'", "a/b"], "[b][[0-9]{1}]"),
        ([SHOW + "{}", ":::", "-1", "-0", ":::", "-.5e-3", "-j", "1"], "[-1][-.5e-3][-0][-.5e-3]"),
        ([SHOW + "{}", "-0.5", "1"], "[-0.5][1]"),
        (["eval {}", "echo a | tr a b; echo c"], "b\nc\n"),
        (["echo $(( {1} * {2} )) | grep -E '^[0-9]{2,}' | awk '{print $1}'", ":::", "3", ":::", "4"], "12\n"),
    ],
)
def test_templates_and_their_dry_runs_give_the_same_arguments(run, arguments, expected):
    assert run(*arguments) == expected
    commands = run("--dry-run", *arguments)
    assert subprocess.check_output(["bash", "-c", commands], text=True) == expected
    assert "\x1b" not in commands and not Path("ran").exists()


@pytest.mark.parametrize("command", ["echo $(( {} ))", "[[ {} -gt 1 ]]", "sh -c 'echo {}'", 'eval "echo {}"'])
def test_a_value_that_the_shell_would_read_again_as_code_fails(run, command):
    assert "as code" in run(command, "a[$(touch ran)]", status=1) and not Path("ran").exists()
    assert run("--dry-run", command, "2") and run("--dry-run", "sh -c '{}'", "echo $HOME")


SHEET = 'Sample ID,reads,note\ncafé,"a, b.fq",\ns2,2.fq,"two\nlines"\n'


@pytest.mark.parametrize(
    "data",
    [
        SHEET.encode(),
        SHEET.replace("\n", "\r\n").encode("utf-8-sig"),
        "sep=;\nSAMPLE_ID;Reads;Note\ncafé;a, b.fq;\ns2;2.fq;\n".encode("cp1252"),
        "sample id\treads\tnote\rcafé\ta, b.fq\r\r s2 \t2.fq".encode("utf-16"),
        f"Reads, March 2024,\n,,\n{SHEET}\n,,\n".encode(),
        '"";"reads";"Sample ID"\n0;"a, b.fq";"café"\n"";"reads";"Sample ID"\n1;2.fq;s2\n'.encode(),
    ],
)
def test_sheets_as_people_save_them(run, data):
    Path("sheet").write_bytes(data)
    shown = run(
        "--dry-run", "--csv", "sheet", "x {sample_id} {Reads.} '{print}' ${HOME} \"{print \\$1}\" { y; }"
    )
    rest = " '{print}' ${HOME} \"{print \\$1}\" { y; }\n"
    assert shown == f"x 'café' 'a, b'{rest}x s2 2{rest}"


@pytest.mark.parametrize(
    ("sheet", "arguments", "said"),
    [
        (SHEET, ["echo {read}"], "no column {read}. Its columns are: Sample ID, reads, note"),
        (SHEET, ["--output", "{sampel}", "echo > {out}"], "no column {sampel}"),
        ("a,b\n1,2\n3,4,5\n6,7\n", ["echo {b}"], "Line 3 of sheet has 3 cells"),
        ("a,b\n1,2\nThe end\n", ["echo {a}"], "Line 3 of sheet has 1 cell"),
        ('a,b\n1,"2\n3,4\n', ["echo {b}"], "Line 2 of sheet has a double quote"),
        ("a,A\n1,2\n", ["echo {a}"], "more than one column a"),
        ("PK\3\4", ["echo {a}"], "Save the sheet as CSV"),
        ("", ["echo {a}"], "is empty"),
        (None, ["--output", "out/{/}", "cp {} {out}", "a/x", "b/x"], "a/x and b/x, have the same output"),
        (None, ["--output", "{}.gz", "gzip {}", "a"], "must write to {out}"),
        (None, ["--output", "{//}", "mkdir {out}", "a"], "Make it name a new file"),
        (None, ["gzip", "{}", ":::", "a"], "whole command in quotes"),
        (None, ["echo", ":::", "a", ":::"], "has no items"),
        (None, ["echo", *[":::", *"0123456789"] * 12], "the most is 10,000,000"),
        (None, ["echo", "--from", "/dev/zero"], "/dev/zero holds a mebibyte"),
        (None, ["echo", "-0", "--from", "/dev/zero"], "/dev/zero holds a mebibyte"),
    ],
)
def test_what_cannot_be_right_is_refused_before_anything_runs(run, sheet, arguments, said):
    Path("sheet").write_text(sheet or "")
    assert said in run(*([] if sheet is None else ["--csv", "sheet"]), *arguments, status=1)


@pytest.mark.slow
def test_an_output_appears_only_when_whole_and_is_made_again_when_missing(run):
    Path("sheet").write_text("name\ngood\nbad\nsilent\n")
    command = "test {name} = silent || { echo {name} | tee -a ran > {out}; test {name} = good -o -e mended; }"
    arguments = (
        "--resume",
        "run",
        "--on-change",
        "keep",
        "--csv",
        "sheet",
        "--output",
        "out/{name}.txt",
        command,
    )
    assert "wrote nothing to {out}" in run(*arguments, status=1) and os.listdir("out") == ["good.txt"]
    Path("mended").touch()
    run(*arguments, status=1)
    Path("out/good.txt").unlink()
    run(*arguments, status=1)
    assert Path("ran").read_text().split() == ["good", "bad", "bad", "good"]
    assert sorted(os.listdir("out")) == ["bad.txt", "good.txt"]


def test_a_command_that_times_out_leaves_no_output(run):
    run("--task-timeout", "0.5", "--output", "out/{}", "echo cut > {out}; sleep 600", "a", status=1)
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize(
    ("sheet", "names"),
    [
        ('name,size\na,1\n#b,2\n # c, and more, and more\n"#d",3\n', ["a", "#d"]),
        ("name,size\n#a,1\n#b,2\n", ["#a", "#b"]),
        ("# old,name\nname,size\na,1\n", ["a"]),
        ("#,name\n1,a\n#2,b\n", ["a"]),
        ("[Header],\nDate,2024\n[Data],\nname,size\na,1\n,\n[Cloud],\nname,project\na,x\n", ["a"]),
        ("name\na\n[b]\nc\n", ["a", "[b]", "c"]),
        ("name,size\n[a],1\nb,2\n", ["[a]", "b"]),
        ("name,size\nmax,1\nmin,2\nsum,4\n", ["max", "min", "sum"]),
        ("name,reads\npolya,a.fq\ntotal,b.fq\n", ["polya", "total"]),
        ("name,size\ntotal,1\na,1\n", ["total", "a"]),
        ("name,size\n", []),
        ("name,size\na,-\nb,2\n", ["a", "b"]),
        ("name,size\na,large\nb,2\n", ["a", "b"]),
        ("name,size\nm,min\nb,2\n", ["m", "b"]),
        ("name,size\nauto,none\n1,2\n", ["auto", "1"]),
        ("name,unit\nkg,g\nb,mg\n", ["kg", "b"]),
    ],
)
def test_comments_and_later_sections_of_a_sheet_are_no_items(sheet, names):
    assert [item["name"] for item in sheets.parse(sheet.encode(), "sheet", {"name"}).items(["name"])] == names


@pytest.mark.parametrize("row", ["Total,7", "Grand total:", "sum,3", "Average,1.5", ",3", "Subtotal,3\nc,1"])
def test_a_row_of_totals_is_refused_with_its_line(run, row):
    Path("sheet").write_text(f"name,size\na,1\nb,2\n{row}\n")
    said = run("--dry-run", "--csv", "sheet", "echo {name}", status=1)
    assert "Line 4 of sheet" in said and "row of totals" in said


@pytest.mark.parametrize("row", [",kg,s", ",-,-", "units,reads,", "id,mg/L,[ms]", "-,(kg)", ",°C,%"])
def test_a_row_of_units_is_refused_with_its_line(run, row):
    Path("sheet").write_text(f"name,size,time\n{row}\na,1,0.5\nb,n/a,2\nc,3,2\n")
    said = run("--dry-run", "--csv", "sheet", "echo {name}", status=1)
    assert "Line 2 of sheet" in said and "row of units" in said


def test_rows_that_are_left_out_are_counted(caplog):
    sheets.parse(b"name\na\n#b\n#c\n", "sheet", {"name"})
    assert "2 rows of sheet" in caplog.text


def test_strict_sees_a_failure_in_a_pipe_and_halt_stops_early(run):
    error = run(
        "--strict", "--halt", "2", "echo {} >> ran; sleep 0.1; false | cat", *"abcdefghijklmnop", status=1
    )
    assert "Halted after 2 failures" in error and len(Path("ran").read_text().split()) < 16


@pytest.mark.slow
def test_a_command_is_stale_when_its_script_or_its_input_changes_but_not_its_log(run, caplog):
    def again(*options, **changes):
        for name, text in changes.items():
            Path(name.replace("_", ".")).write_text(text)
        Path("log").write_text("")
        return run("--resume", "run", *options, "sh show.sh {}.txt | tee -a log", "a", "b"), Path(
            "log"
        ).read_text()

    assert again(show_sh="cat $1", a_txt="1", b_txt="2") == ("12", "12")
    assert again(show_sh="cat $1") == ("12", "") and not caplog.text
    assert again(b_txt="33") == ("133", "33") and "the input b.txt changed" in caplog.text
    assert again("--on-change", "keep", show_sh="cat $1 $1") == ("133", "")
    assert again() == ("113333", "113333") and "show.sh changed" in caplog.text


def test_a_batch_job_with_no_standard_input_says_that_it_has_no_items(shell):
    assert "no items in standard input" in shell.run("true | nodewise map echo").err
    assert "give --from FILE" in shell.run("SLURM_JOB_ID=1 nodewise map echo < /dev/null", status=1).err


def test_commands_run_in_worker_jobs(cluster):
    script = "nodewise map --slurm '-c 2 -t 5' --slurm-jobs 2 'echo {} ${SLURM_JOB_ID:+in a job}' a b"
    assert "a in a job\nb in a job\n" in cluster.run(script).out
