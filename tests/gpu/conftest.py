"""Under pytest, this folder's scenarios run on the pretend device. `make test-gpu` runs them on a real one.

That needs no pytest, so a scenario is a plain function that takes `run` and nothing else.
"""

import pytest
from gpu.runs import Run


@pytest.fixture
def run(shell):
    return Run(shell, is_real=False)
