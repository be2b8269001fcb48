"""The manual's Python examples run, and its links lead somewhere."""

import re

import pytest
from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_on_two_ranks(shell, page):
    for number, code in enumerate(examples(page)):
        shell.write(f"example{number}.py", code)
        shell.run(f"nodewise run -n 2 {'--preload torch' * ('import torch' in code)} example{number}.py")


def test_links_lead_somewhere():
    for page in PAGES:
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((\S+?)\)", page.read_text())
        ):
            if not target.startswith("http"):
                path = page.parent / target if target else page
                assert path.exists(), f"{page.name}: {target}"
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {target}#{anchor}"
