"""Submitting from a project that uv manages."""

import pytest
from harness import ROOT

pytestmark = pytest.mark.sites


def test_a_job_runs_in_the_projects_environment(cluster, shell):
    cluster.write(
        "pyproject.toml",
        f'[project]\nname = "mine"\nversion = "1"\ndependencies = ["nodewise @ {ROOT.as_uri()}"]',
    )
    cluster.write(
        "train.py",
        """
        import sys
        import nodewise as nw
        from probe import report
        report(prefixes=nw.all_gather(sys.prefix))
        """,
    )
    shell.run(
        """
        pip install --quiet --target tools uv
        index=$(pip config get global.index-url || echo "${PIP_INDEX_URL:-}")
        UV_PYTHON_DOWNLOADS=never tools/bin/uv sync --python "$(command -v python)" ${index:+--default-index "$index"}
        """
    )
    cluster.run(
        "tools/bin/uv run --offline --frozen nodewise submit --wait -N2 -- nodewise run train.py", nodes=2
    )
    assert [row["prefixes"] for row in cluster.reports()] == 2 * [2 * [str(cluster.folder / ".venv")]]
