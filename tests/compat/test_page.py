"""The migration page's examples run."""

import pytest
from harness import ROOT, examples


@pytest.mark.parametrize(
    "code", examples(ROOT / "docs/other-libraries.md"), ids=lambda code: f"{len(code)} bytes"
)
def test_example_runs(shell, code):
    shell.write("input/a.jsonl", '{"text": "long enough", "id": "1"}\n')
    stubs = "import originals; originals.speechbrain()\n" if "speechbrain" in code else ""
    shell.write("example.py", stubs + code)
    shell.run("python example.py saved")
