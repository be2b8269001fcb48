"""Fixtures that run real programs: on this machine (`shell`) and on a real Slurm cluster (`cluster`)."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from harness import Cluster, Shell
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# A shell starts its background jobs with Ctrl-C ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_CLUSTER_PROGRAMS = ["slurmctld", "slurmd", "srun", "ip", "mpirun.openmpi", "mpiexec.hydra"]


@pytest.fixture
def shell(tmp_path: Path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture
def cluster(tmp_path: Path):
    missing = [name for name in _CLUSTER_PROGRAMS if not shutil.which(name)]
    if os.geteuid() != 0 or missing:
        reason = (
            "the test cluster needs root and Debian's slurmctld, slurmd, slurm-client, iproute2, "
            f"openmpi-bin and mpich (missing: {', '.join(missing) or 'root'})"
        )
        (pytest.fail if os.environ.get("NODEWISE_TEST_NO_SKIP") else pytest.skip)(reason)
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
