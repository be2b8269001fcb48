"""The manual's Python examples run, its commands are accepted, and its links lead somewhere."""

import re
import shlex

import click
import pytest
from harness import ROOT, examples

from nodewise._cli import main

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


# The format's example opens what the other page's example saves. The drop-ins' examples run in tests/compat.
FOLLOWS = {"checkpoints.md": "checkpoint-format.md"}
ELSEWHERE = [*FOLLOWS.values(), "other-libraries.md", "slurm-engine.md"]


def scripts(page):
    """A block that imports nothing goes on from the one before it."""
    found = []
    for code in examples(page):
        is_whole = re.search(r"^(import|from) ", code, re.MULTILINE)
        found.append(code if is_whole else f"{found.pop()}\n{code}")
    return found


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.name not in ELSEWHERE],
    ids=lambda page: page.name,
)
def test_examples_run(shell, page):
    for number, code in enumerate(scripts(page)):
        shell.write(f"example{number}.py", code.replace('"/dev/shm/', '"memory/'))  # other tests share that
        launcher = "python" if "nw.imap" in code else "nodewise run -n 2"
        shell.run(f"{launcher} {'--preload torch' * ('import torch' in code)} example{number}.py")
    for code in examples(page.parent / "developers" / FOLLOWS[page.name]) if page.name in FOLLOWS else []:
        assert "weight" in shell.run(f"python {shell.write('follower.py', code)}").out


def commands(page):
    """The arguments of each `nodewise` in the page's shell blocks, also of one that another submits."""
    for block in re.findall(r"^```(?:bash|sh)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL):
        for line in re.findall(r"^.*\bnodewise [a-z].*", block.replace("\\\n", " "), re.MULTILINE):
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words = [*lexer, ";"]
            for start in (index + 1 for index, word in enumerate(words) if word == "nodewise"):
                end = next(index for index in range(start, len(words)) if words[index][:1] in set(";|&<>)"))
                yield words[start:end]


def test_commands_are_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = [(page.name, words) for page in PAGES for words in commands(page)]
    assert len(found) > 30
    for page, (name, *arguments) in found:
        parent = click.Context(main, **main.context_settings)
        command = main.get_command(parent, name)
        assert command, f"{page}: {name}"
        try:
            command.make_context(name, arguments, parent=parent).close()
        except click.UsageError as error:  # an example's files are not here
            assert "does not exist" in str(error) or "No such file" in str(error), f"{page}: {name} {error}"


def test_the_users_pages_are_short():
    words = {
        page.name: len(page.read_text().split()) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    }
    assert sum(words.values()) <= 30_000, words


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
