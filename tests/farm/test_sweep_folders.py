"""A resumed Hydra sweep leaves every run's output."""

import pytest

import nodewise as nw
from nodewise._tasks.sweep_folders import SweepLedger, SweepRun

APP = """
    import hydra, pathlib
    from hydra.core.hydra_config import HydraConfig
    from probe import report

    @hydra.main(version_base=None)
    def main(config):
        report(x=config.x)
        pathlib.Path(HydraConfig.get().runtime.output_dir, "result").write_text(str(config.x))
        if config.x == 4:
            raise ValueError(f"{config.token} is refused")

    main()
"""


def test_a_sweep_with_values_added_removed_and_reordered_leaves_every_output_and_stores_no_setting(shell):
    shell.write("app.py", APP)
    sweep = "python app.py -m +token=marker-abc +db=marker hydra/launcher=nodewise hydra.launcher.resume=run "
    sweep += (
        "hydra.launcher.workers_per_node=1 hydra.sweep.dir=out 'hydra.sweep.subdir=\"n${hydra:job.num}\"'"
    )
    result = shell.run(f"{sweep} +x=2,3; {sweep} +x=4,1,2 || nodewise status run --html run/page.html")
    outputs = {path.parent.name: path.read_text() for path in shell.folder.glob("out/*/result")}
    assert outputs == {"n0": "2", "n1": "3", "n2": "4", "n3": "1"}
    assert [row["x"] for row in shell.reports()] == [2, 3, 4, 1]
    assert "+token=... +db=... +x=4" in result.out and "*** is refused" in result.out
    assert not any(b"marker" in path.read_bytes() for path in (shell.folder / "run").iterdir())


@pytest.fixture
def sweep(tmp_path):
    """Runs a pretend sweep, and gives the ledger's entries. `subdir` has the run's {number} and its {x}."""

    def run(values, subdir="{number}", edit="", resume="run"):
        def folder_of(value):
            return lambda number: tmp_path / "out" / subdir.format(number=number, x=value[0])

        runs = [
            SweepRun(value + edit, [value], at, folder_of(value), ".hydra") for at, value in enumerate(values)
        ]
        entries = SweepLedger(tmp_path / resume).assign(runs)
        for each, entry in zip(runs, entries, strict=True):
            (saved := each.folder_at(entry.number) / ".hydra").mkdir(parents=True, exist_ok=True)
            (saved / "config.yaml").write_text(each.settings)
        return entries

    return run


def numbers(entries):
    return [entry.number for entry in entries]


def test_a_run_keeps_its_number_and_a_repeated_or_edited_one_has_its_own(sweep):
    assert numbers(sweep("abb")) == [0, 1, 2]
    assert numbers(sweep("cbab")) == [3, 1, 0, 2]
    assert numbers(sweep("a", edit="!")) == [4]


def test_without_a_ledger_a_folder_is_taken_only_if_it_holds_the_same_configuration(sweep):
    sweep("ab", resume="other")
    assert numbers(sweep("cb")) == [2, 1]
    assert numbers(sweep("da")) == [3, 0]


def test_a_folder_without_a_number_is_not_given_to_a_different_run(sweep):
    sweep(["a1"], "{x}")
    with pytest.raises(nw.NodewiseError, match="holds the output of an earlier run"):
        sweep(["a2"], "{x}")
    sweep(["a1", "b1", "b2"], "{x}")
    assert numbers(sweep(["b3"], "{x}")) == [3]  # that folder is shared on purpose


def test_a_run_whose_folder_its_edited_self_has_taken_is_not_recognised_again(sweep):
    assert [sweep("a", "{x}", edit)[0].replaced for edit in ("", "", "!", "")] == [0, 0, 0, 1]


def test_a_users_file_with_the_ledgers_name_is_not_overwritten(sweep, tmp_path):
    (tmp_path / "nodewise-sweep.json").write_text("{}")
    with pytest.raises(nw.NodewiseError, match="not nodewise's record"):
        sweep("a", resume=".")
    assert (tmp_path / "nodewise-sweep.json").read_text() == "{}"
