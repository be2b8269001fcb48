"""Settings for the programs that the drop-ins' tests start. `make test-compat` makes their environment."""

import os
import shutil
import sys
from pathlib import Path

import pytest

# The packages are installed uncompiled, and every rank would otherwise compile what it imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.update(
    HF_HUB_CACHE=str(Path(sys.prefix, "hub")),
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
)


@pytest.fixture(autouse=True)
def _originals(tmp_path):
    shutil.copy(Path(__file__).with_name("originals.py"), tmp_path)
