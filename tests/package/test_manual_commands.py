"""The pipeline's walk-through is followed as it is written, and so are the examples that test_docs.py cannot run."""

import re
import shlex

from harness import ROOT

import nodewise as nw


def page(name):
    return (ROOT / "docs" / name).read_text()


LAPTOP, CLUSTER = page("first-pipeline.md").split("## Move to the cluster")


def blocks(text, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def follow(text, files):
    """A script that does what the reader is told to, and what the page shows after each command.

    A Python block is the file that its first line names, and a diff edits pipeline.py. `files` keeps their text.
    """
    script, shown = [], []
    for language, block in blocks(text, "python", "diff", "console"):
        if language == "console":
            for command, _, output in (part.partition("\n") for part in re.split(r"(?m)^\$ ", block)[1:]):
                status = int("TasksFailed" in output)
                script.append(f"s=0; ({command}) > said{len(shown)} 2>&1 || s=$?")
                script.append(f"[[ $s == {status} ]] || {{ cat said{len(shown)}; exit 1; }}")
                shown.append(output)
            continue
        name = block.split()[1] if language == "python" else "pipeline.py"
        if language == "diff":
            old, new = ("".join(re.findall(rf"(?m)^[{sign}](.*\n)", block)) for sign in "-+")
            assert old in files[name]
            block = files[name].replace(old, new)
        files[name] = block
        script.append(f"printf %s {shlex.quote(block)} > {name}")
    return script, shown


def steady(output):
    """Without the times, cores and host, which differ from run to run."""
    return re.sub(r"[\d.]+ [µm]?s\b|; \d+ cores? on .*| on [\w.-]+(?=:|$)", "", output, flags=re.MULTILINE)


def check(shell, script, shown, **options):
    shell.run(f"bash -e {shell.write('steps.sh', chr(10).join(script))}", **options)
    for number, expected in enumerate(shown):
        said = steady((shell.folder / f"said{number}").read_text())
        parts = [part.strip() for part in re.split(r"\.\.\.|\n", steady(expected))]
        assert re.search(".*".join(map(re.escape, filter(None, parts))), said, re.DOTALL), (
            f"{expected}\n{said}"
        )


def test_the_first_pipeline_on_a_laptop(shell):
    check(shell, *follow(LAPTOP, {}))


def test_the_first_pipeline_on_a_cluster(cluster):
    files = {}
    follow(LAPTOP, files)
    for name, text in files.items():
        cluster.write(name, text)
    check(cluster, *follow(CLUSTER, files), nodes=2)
    assert "24 of 24" in (cluster.folder / "clean.html").read_text()


def test_the_page_on_shell_commands(shell):
    check(shell, *follow(page("commands.md"), {}))
    assert (shell.folder / "sorted/a.txt").read_text().split()[:2] == ["10", "9"]
    assert (shell.folder / "data/b.txt.gz").exists()


def test_the_executors_examples_in_one_process(shell):
    said = [
        shell.run(f"python {shell.write('example.py', code)}").out
        for _, code in blocks(page("executor.md"), "py")
    ]
    assert said == ["5\n", f"{sum(n * n % 7 for n in range(100))}\n", "{'C': 10}\n"]


def test_a_journal_is_read_as_its_page_says(shell):
    ((_, code),) = blocks(page("developers/journal-format.md"), "py")
    assert shell.run(f"python {shell.write('example.py', code)}").out == "A B\n"


def test_the_example_for_users_of_gnu_parallel(shell):
    check(shell, *follow(page("coming-from.md").split("## GNU parallel")[1], {}))


def test_the_examples_that_submit_a_function(cluster):
    for name in "coming-from", "jobs":
        (code,) = (code for _, code in blocks(page(f"{name}.md"), "py") if ".submit(" in code)
        cluster.write(f"{name}.py", code)
    first, second = cluster.run("python coming-from.py; python jobs.py | tail -1", nodes=2).out.splitlines()
    assert (first, second) == ("1024", "[0, 10, 20, 30]")


def test_the_example_of_a_detached_map(cluster):
    ((_, code),) = blocks(page("detached.md"), "py")
    assert cluster.run(f"python {cluster.write('count.py', code)}", nodes=1).out == "[2, 1, 3]\n"


def test_the_reference_lists_every_name_and_command(shell):
    listed = set(re.findall(r"`((?:nodewise )?\w+)`", page("reference.md").split("## Variables")[0]))
    commands = re.findall(
        r"(?m)^  (\w+) ", shell.run("nodewise --help").out.split("Commands:")[1].split("\n\n")[0]
    )
    assert "doctor" in commands
    assert {*nw.__all__, *(f"nodewise {name}" for name in commands)} <= listed
