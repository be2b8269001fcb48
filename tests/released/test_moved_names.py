"""A release's pickles and fingerprints name nodewise's own objects, and must hold wherever those have moved."""

import importlib.machinery
import pickle
import shutil
import sys
from pathlib import Path

import pytest

import nodewise as nw
from nodewise._base import moved
from nodewise._jobs import call

SAMPLES = Path(__file__).parent / "0525fc9"
NAMES = [line.split() for line in (SAMPLES / "own_objects/names.txt").read_text().splitlines()]


@pytest.fixture
def stored(tmp_path):
    shutil.copy(SAMPLES / "own_objects.py", tmp_path)
    return shutil.copytree(SAMPLES / "own_objects", tmp_path / "own_objects")


def load(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def test_every_exception_pickled_helper_and_public_name_of_0_2_0_loads():
    assert [load(module, name).__name__ for module, name in NAMES] == [name for _, name in NAMES]


def test_every_row_of_the_table_leads_somewhere():
    for old, _, names in moved.MOVED:
        assert [load(f"nodewise.{old}", name).__name__ for name in names] == names


def test_no_stand_in_hides_a_module_and_each_has_its_folders():
    stand_ins = {*moved.GONE_FOLDERS, *(old for old, _, _ in moved.MOVED)}
    for module in stand_ins:
        *folders, name = module.split(".")
        folder = Path(nw.__file__).parent.joinpath(*folders)
        spec = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
        assert not (spec and spec.origin), module
        assert (folder / "__init__.py").exists() or ".".join(folders) in stand_ins, module


def test_plain_pickle_reads_its_results_with_nothing_imported(shell, stored):
    shell.write(
        "read.py",
        """
        import pickle, struct

        data, at, results = open("own_objects/journal/run-0001.journal", "rb").read(), 0, {}
        while at < len(data):
            (size,) = struct.unpack_from("<Q", data, at + 16)
            body, at = data[at + 24 : at + 24 + size], at + 24 + size
            if body[:1] == b"T":
                index, _, alias_size, files_size = struct.unpack_from("<QQBI", body, 37)
                results[index] = pickle.loads(body[58 + alias_size + files_size :])
        print(results[0][0].__name__, repr(results[1].failures[0].error))
        """,
    )
    assert shell.run("python read.py").out == "map SlurmError('refused 1')\n"


def test_a_task_that_refers_to_nodewise_is_not_run_again(shell, stored):
    result = shell.run("NODEWISE_ON_CHANGE=error python own_objects.py")
    assert result.out == "SlurmError refused 1 True\n" and not list(shell.folder.glob("ran*"))


def test_a_submitted_functions_value_and_exception_are_collected(stored):
    error_class = load("nodewise._slurm.controller", "SlurmError")
    [failure] = call.collect(stored / "returned").failures
    assert (failure.item, type(failure.error), str(failure.error)) == (1, error_class, "refused 1")
    with pytest.raises(error_class, match="refused 2"):
        call.collect(stored / "raised")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a pickled function holds one Python's bytecode")
def test_a_function_that_it_submitted_still_runs(shell, stored):
    shell.run("python -c 'from nodewise._jobs import call; call.main()' own_objects/queued")
    assert call.collect(stored / "queued") == ([1], ["--time=5"], "shared")
