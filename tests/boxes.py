"""Containers for the tests, made by bubblewrap."""

import os
import shutil

_WITHOUT_SLURM = [
    f"--ro-bind /dev/null {os.path.realpath(shutil.which(name))}"
    for name in ("srun", "scontrol", "squeue", "scancel", "sbatch")
    if shutil.which(name)
]

# It has a process table of its own, and no Slurm commands.
BOX = " ".join(
    ["bwrap --dev-bind / / --unshare-pid --proc /proc --die-with-parent --setenv BOX box", *_WITHOUT_SLURM]
)

# Nor has this one any of the caller's variables, or a home.
SEALED_BOX = BOX.replace("--setenv", "--clearenv --setenv HOME /nowhere --setenv PATH /usr/bin:/bin --setenv")
