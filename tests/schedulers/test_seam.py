"""Slurm's variables and commands stay behind the seam. `make lint` checks the same of its modules."""

import re

from harness import ROOT

SOURCE = ROOT / "src"


def lines_with(pattern, allowed):
    found = []
    for path in SOURCE.rglob("*.py"):
        name = str(path.relative_to(SOURCE)).removeprefix("nodewise/")
        if not name.startswith(allowed):
            found += [
                f"{name}: {line.strip()}"
                for line in path.read_text().splitlines()
                if re.search(pattern, line)
            ]
    return found


def test_no_other_module_names_a_variable_of_slurm():
    pattern = r"\b(SLURMD?|SRUN)_[A-Z({]"
    # `_placement` reads every launcher's variables, and `nw.Slurm` names one in its advice.
    allowed = "_schedulers/slurm/", "_placement/", "_tasks/links/worker_jobs/job_script.py"
    assert lines_with(pattern, ()) and lines_with(pattern, allowed) == []


def test_no_other_module_runs_a_command_of_slurm():
    pattern = r"""[(\[]["'](srun|sbatch|squeue|scontrol|scancel|sacct|sinfo)["'],"""
    assert lines_with(pattern, ()) and lines_with(pattern, ("_schedulers/slurm/",)) == []
