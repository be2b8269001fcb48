"""What a release offered and stored must keep working. Never regenerate what is stored here."""

import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
from released.interface import interface

from nodewise._tasks.journal import records

HERE = Path(__file__).parent
# The changelog has an upgrade step for each of these.
CHANGED = {"Slurm.__init__(snapshot): keyword, False": "Slurm.__init__(snapshot): keyword, True"}
needs_its_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a pickled function holds one Python's bytecode"
)


def test_every_released_name_argument_and_flag_is_still_there():
    released = [CHANGED.get(line, line) for line in (HERE / "interface.txt").read_text().splitlines()]
    # Where **options stands among a function's parameters makes no difference to a caller.
    released, now = (
        [re.sub(r"var_keyword \d+", "var_keyword", line) for line in lines]
        for lines in (released, interface())
    )
    with_defaults_dropped = {
        line.partition(", ")[0] + ", required" for line in now
    }  # a required one may gain one
    assert [line for line in released if line not in {*now, *with_defaults_dropped}] == []
    known = {line.partition("(")[0] for line in released}
    added = [line for line in now if line not in released and line.partition("(")[0] in known]
    assert [line for line in added if line.endswith("required")] == []


@needs_its_python
def test_a_released_programs_journal_checkpoint_and_data_are_found(shell):
    shutil.copytree(HERE / "42faabc/journal", shell.folder / "journal")
    shutil.copytree(HERE / "42faabc/tilde", shell.folder / "~")  # that release did not expand it
    shutil.copy(HERE / "program.py", shell.folder)
    result = shell.run("mkdir -p home/checkpoints; HOME=$PWD/home python program.py")
    assert result.out == "[]\n" and "in a folder named ~" in result.err


@needs_its_python
def test_a_recorded_function_loads_with_plain_pickle():
    path = HERE / "42faabc/journal/run-0001.journal"
    results = [
        body[records.RESULT_FIELDS.size :] for kind, _, body in records.read(path) if kind == records.RESULT
    ]
    functions = [pickle.loads(data) for data in results if b"nodewise._launch.by_value" in data]
    assert sorted(function(4) for function in functions) == [8, 12]


def test_a_tilde_is_the_home_folder_everywhere(shell):
    shell.write(
        "job.py",
        """
        import nodewise as nw
        nw.map(abs, [1], resume="~/map", log_dir="~/logs")
        assert nw.ensure("~/data", lambda tmp: tmp.write_text("x")).read_text() == "x"
        nw.Checkpoints("~/checkpoints", {}).save(1)
        assert nw.Checkpoints.read("~/checkpoints") == {} and nw.filesystem("~").path.name == "home"
        """,
    )
    shell.run("""
        mkdir home; export HOME=$PWD/home
        nodewise run --log-dir='~/ranks' job.py; nodewise status '~/map' --html='~/page'
    """)
    made = {path.name for path in (shell.folder / "home").iterdir()}
    assert (
        made >= {"map", "logs", "data", "checkpoints", "ranks", "page"} and not (shell.folder / "~").exists()
    )
