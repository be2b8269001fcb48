"""A job runs its code and settings as they were submitted, and nothing else changes. Bash alone runs its script."""

import os
import pickle
from pathlib import Path

import pytest

import nodewise as nw
from nodewise._jobs.snapshots import taking
from nodewise._jobs.snapshots.command import CommandFiles
from nodewise._jobs.snapshots.project import ProjectSearch

MAIN = """
    import multiprocessing, pathlib, sys, helper, nodewise as nw
    from package import part
    VERSION = "old"

    def child():
        print("child", VERSION, helper.VERSION)

    if __name__ == "__main__":
        here = pathlib.Path(__file__).parent
        print("main", VERSION, helper.VERSION, part.VERSION, sys.argv[1:], flush=True)
        print("data", open("data.txt").read(), (here / "data.txt").read_text(), flush=True)
        (here / "made").touch()
        print("task", nw.map(helper.version, [1], progress=False), flush=True)
        if "-m" not in sys.orig_argv:
            multiprocessing.get_context("spawn").Process(target=child).start()
    """


def submit_edit_and_run(shell, command, edit, status=0, setup=":", options=""):
    script = f"""
        cd project; {setup}
        nodewise submit {options} --dry-run -- {command} > ../script
        {edit}
        bash ../script
    """
    return shell.run(script, status=status)


@pytest.mark.parametrize(
    ("command", "setup"),
    [
        ("python -u main.py x", "git init -q"),
        ("python -m main x", ":"),
        ("nodewise run main.py x", "git init -q"),
        ("bash -c 'python main.py x'", ":"),
        ("./job.sh x", "chmod +x job.sh"),
    ],
)
def test_edits_do_not_reach_the_job_and_data_does(shell, command, setup):
    shell.write("project/main.py", MAIN)
    shell.write("project/helper.py", 'VERSION = "old"\ndef version(_): return VERSION')
    shell.write("project/package/part.py", 'VERSION = "old"')
    shell.write("project/data.txt", "old")
    shell.write("project/job.sh", '#!/bin/bash\ncd "${BASH_SOURCE[0]%/*}"\npython main.py "$@"\n')
    edit = "sed -i s/old/new/ helper.py data.txt; python -c 'import helper'; rm -r main.py package; echo false > job.sh"
    result = submit_edit_and_run(shell, command, edit, setup=setup)
    assert "main old old old ['x']" in result.out and "task ['old']" in result.out
    assert "data new new" in result.out and (shell.folder / "project/made").exists()
    assert "child old old" in result.out or "-m" in command or "nodewise" in command
    assert "has changed" not in result.err


@pytest.mark.parametrize("launcher", ["python", "nodewise run", "env PYTHONPATH=. python"])
def test_every_layout_and_the_files_that_the_command_names_are_as_submitted(shell, launcher):
    shell.write(
        "elsewhere/real.py",
        """
        import inspect, os, pathlib, sys
        sys.path.append(os.getcwd())
        import utils, linked, beside
        exec(open("conf.py").read())
        named = [pathlib.Path(word.split("=")[-1]).read_text() for word in sys.argv[1:]]
        print("old", utils.V, linked.V, beside.V, V, *named, inspect.getsource(beside))
        """,
    )
    for name in "project/utils.py", "project/conf.py", "library/__init__.py", "elsewhere/beside.py":
        shell.write(name, 'V = "old"')
    for name in "config.yaml", "items.txt":
        shell.write(f"project/{name}", "old")
    setup = "ln -s ../elsewhere/real.py main.py; ln -s ../library linked"
    edit = "sed -i s/old/new/ {utils,conf}.py *.{yaml,txt} ../{library,elsewhere}/*; "
    edit += "mkdir utils; mv utils{,/__init__}.py"
    result = submit_edit_and_run(
        shell, f"{launcher} main.py --config=config.yaml items.txt", edit, setup=setup
    )
    assert 'old old old old old old old V = "old"' in result.out


@pytest.mark.parametrize(
    ("options", "wanted"),
    [("", "old old old job new new"), ("--dependency=afterok:1", "old new new job new new")],
)
def test_settings_beside_the_code_are_as_submitted_though_the_command_does_not_name_them(
    shell, options, wanted
):
    names = (
        "conf/net/small.yaml config.toml src/ds_config.json conf/made.yaml conf/secrets.yaml runs/config.yaml"
    )
    for name in names.split():
        shell.write(f"project/{name}", "old")
    shell.write("project/src/main.py", f"print(*(open(name).read().strip() for name in {names.split()}))")
    command = "bash -c 'X=ade; echo job > conf/m$X.yaml; python src/main.py'"
    result = submit_edit_and_run(shell, command, f"sed -i s/old/new/ {names}", options=options)
    assert result.out == f"{wanted}\n"


def test_a_program_sees_no_snapshot_and_reads_what_it_has_written(shell):
    shell.write(
        "project/main.py",
        """
        import os, pickle, subprocess, sys
        print(sys.path, sys.argv, sys.orig_argv[1:], __file__, sorted(globals()), pickle.loads(pickle.dumps(open)))
        open("made.py", "w").write("V = 2")
        open("state.json", "w").write("2")
        subprocess.run(["sed", "-i", "s/1/2/", "count.txt"])
        import made
        print(made.V, open("state.json").read(), open("count.txt").read(), flush=True)
        subprocess.run([sys.executable, "-c", "import made; print(made.V, open('state.json').read())"])
        """,
    )
    command = "python -B main.py state.json count.txt"
    reset = "echo V = 1 > made.py; echo 1 | tee state.json > count.txt"
    plain = shell.run(f"cd project; {reset}; {command}")
    frozen = submit_edit_and_run(shell, command, ":", setup=reset)
    assert (frozen.out, frozen.err) == (plain.out, "") and plain.out.endswith("2 2 2\n\n2 2\n")
    assert submit_edit_and_run(shell, command, "echo >> main.py", setup=reset).out == plain.out


@pytest.mark.parametrize(
    ("command", "setup", "before", "cause"),
    [
        ("python main.py", ":", 'rm -r "$NODEWISE_HOME/snapshots"', "Set NODEWISE_HOME"),
        ("python main.py", "export NODEWISE_HOME= XDG_STATE_HOME=$PWD/../a:b", ":", "colon"),
        ("python -I main.py", ":", ":", "python -I"),
        ("cat config.yaml", "rm main.py", ":", "only a Python"),
    ],
)
def test_where_no_copy_can_be_used_a_job_runs_unless_a_file_has_changed(shell, command, setup, before, cause):
    shell.write("project/main.py", "print('ran')")
    shell.write("project/config.yaml", "ran\n")
    shell.write("project/config.json", "{}")
    name = command.split()[-1]
    edit = f"{before}; echo >> config.json; bash ../script; echo >> {name}"
    result = submit_edit_and_run(shell, command, edit, status=1, setup=setup)
    assert result.out == "ran\n" and f"{name} has changed" in result.err and cause in result.err


def test_a_home_with_a_colon_holds_snapshots_too(shell):
    shell.write("project/main.py", "print('old')")
    setup = "export NODEWISE_HOME=$PWD/../a:b XDG_STATE_HOME=$PWD/../state"
    result = submit_edit_and_run(shell, "python main.py", "sed -i s/old/new/ main.py", setup=setup)
    assert result.out == "old\n" and list(shell.folder.glob("a:b/snapshots/*/index"))


def test_a_map_records_the_script_that_ran_and_not_the_edited_one(shell):
    shell.write("project/tool.py", "print('old'); open('../ran', 'a').write('x')")
    command = "nodewise map --resume r 'python tool.py {}' x"
    result = submit_edit_and_run(shell, command, "sed -i s/old/new/ tool.py; bash ../script")
    assert result.out == "old\nold\n" and (shell.folder / "ran").read_text() == "x"
    assert shell.run(f"cd project; {command}").out == "new\n"


def test_a_snapshot_makes_no_result_stale(shell):
    shell.write("project/main.py", "import nodewise as nw, work; print(nw.map(work.task, [1], resume='r'))")
    shell.write("project/work.py", "def task(item): open('../ran', 'a').write('x')\n")
    submit_edit_and_run(shell, "python main.py", ":")
    shell.run("cd project; echo 'def unrelated(): pass' >> work.py; python main.py; bash ../script")
    assert (shell.folder / "ran").read_text() == "x"


def test_without_a_snapshot_an_edit_reaches_the_job(shell):
    shell.write("project/main.py", "print('old')")
    result = submit_edit_and_run(shell, "python main.py", "sed -i s/old/new/ *.py", options="--no-snapshot")
    assert (result.out, result.err) == ("new\n", "")


def test_the_choice_travels_with_a_description_of_jobs():
    described = [nw.Slurm(), nw.Slurm(snapshot=False), nw.Slurm.from_words(["--no-snapshot", "-N2"])]
    assert [slurm.snapshot for slurm in pickle.loads(pickle.dumps(described))] == [True, False, False]
    assert described[2].words == ["-N2"]


def test_a_module_too_large_to_copy_stops_the_job_only_if_it_was_edited(shell):
    shell.write("project/main.py", "import big; print('ran')")
    shell.write("project/big.py", "#" * (5 << 20))
    result = submit_edit_and_run(shell, "python main.py", "bash ../script; echo >> big.py", status=1)
    assert result.out == "ran\n" and "big.py' has changed" in result.err


def test_environments_and_ignored_files_are_left_out(shell):
    for name in "main.py", "ignored.py", "env/pyvenv.cfg", "env/part.py":
        shell.write(f"project/{name}", "")

    def found():
        search = ProjectSearch()
        search.add_project(shell.folder / "project")
        return sorted(path.name for path in search.files)

    assert found() == ["ignored.py", "main.py"]
    shell.run("cd project; git init -q; printf 'ignored.py\nenv' > .gitignore")
    assert found() == ["main.py"]


@pytest.mark.parametrize(
    ("command", "is_dependent", "named"),
    [
        (["python", "a.py", "--config=b c.yaml", "large", "x" * 5000, "a\0"], False, {"a.py", "b c.yaml"}),
        (["bash", "-ec", "python a.py list.txt; echo '"], False, {"a.py", "list.txt"}),
        (["bash", "-c", "python a.py > list.txt"], False, {"a.py"}),
        (["python", "a.py", "--output", "list.txt"], False, {"a.py"}),
        (["python", "a.py", "list.txt"], True, {"a.py"}),
        (["python", "a.py", "token", "study.db"], False, {"a.py"}),
    ],
)
def test_a_command_names_its_small_inputs(tmp_path, command, is_dependent, named):
    for name in "a.py", "b c.yaml", "list.txt", "token":
        (tmp_path / name).write_text("x")
        (tmp_path / name).chmod(0o600 if name == "token" else 0o644)
    (tmp_path / "study.db").write_bytes(b"SQLite format 3\0")
    (tmp_path / "large").write_bytes(bytes(5 << 20))
    files = CommandFiles(command, tmp_path, is_dependent=is_dependent, exports_all=True)
    assert {path.name for path in files.named if path.parent == tmp_path} == named


def test_a_job_that_fetches_its_code_gets_no_snapshot_and_none_is_handed_on(tmp_path):
    def take(text):
        return taking.take(["bash", "-c", text], tmp_path, is_dependent=False, exports_all=True)

    assert not take("git pull && python a.py").prelude
    place = take("git log -1 && python a.py").place
    assert Path(place).is_dir()
    assert taking.without_snapshots({"PYTHONPATH": os.pathsep.join([place, "src"])}) == {"PYTHONPATH": "src"}
