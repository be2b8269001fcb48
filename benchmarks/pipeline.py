"""A three-stage pipeline of shell commands beside Snakemake: the times, and which edits each notices.

    python -m venv /tmp/snakemake && /tmp/snakemake/bin/pip install snakemake
    python benchmarks/pipeline.py /tmp/snakemake/bin/snakemake [--commands N]

Each rule declares its input and its output, and no more. The edits are tried on a pipeline of one sample.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STAGES = [
    ("raw", "upper", "tr a-z A-Z < {} > {out}"),
    ("upper", "clean", "bash clean.sh {} > {out}"),
    ("clean", "count", "wc -c < {} > {out}"),
]
FILES = {
    "clean.sh": 'source ./settings.sh; grep -vFf banned.txt "$1"; echo "$MARK$SUFFIX"\n',
    "settings.sh": "MARK=a\n",
    "banned.txt": "TWO\n",
}
EDITS = {
    "an input is edited": "echo three >> raw/0",
    "an output is deleted": "rm count/0",
    "an output is emptied": ": > count/0",
    "the script is edited": "echo 'echo more' >> clean.sh",
    "a file that it sources is edited": "echo MARK=bb > settings.sh",
    "a word list is edited": "echo ONE > banned.txt",
    "a variable changes": "export SUFFIX=x",
    "an input is touched (no change)": "touch raw/0",
}


def prepare(folder, samples):
    Path(folder, "raw").mkdir()
    for name, text in {**FILES, **{f"raw/{n}": "one\ntwo\nsix\n" for n in range(samples)}}.items():
        Path(folder, name).write_text(text)
    rules = [f"rule all:\n    input: expand('count/{{n}}', n=range({samples}))\n"]
    lines = ["set -e"]
    for source, target, command in STAGES:
        shell = command.replace("{}", "{input}").replace("{out}", "{output}")
        rules.append(
            f"rule {target}:\n    input: '{source}/{{n}}'\n    output: '{target}/{{n}}'\n    shell: {shell!r}\n"
        )
        options = f"-j2 --no-progress --resume runs/{target} --output '{target}/{{/}}'"
        lines.append(f"{sys.executable} -m nodewise map {options} '{command}' {source}/*")
    Path(folder, "Snakefile").write_text("\n".join(rules))
    Path(folder, "pipeline.sh").write_text("\n".join(lines))


def seconds(command, folder):
    start = time.perf_counter()
    subprocess.run(["bash", "-ec", command], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def times(command, samples):
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder, samples)
        return seconds(command, folder), seconds(command, folder)


def reruns(command):
    """For each edit in turn, whether any output was made again."""
    with tempfile.TemporaryDirectory() as folder:

        def made():
            return {
                path: path.stat().st_ctime_ns
                for _, name, _ in STAGES
                for path in Path(folder, name).iterdir()
            }

        prepare(folder, 1)
        seconds(command, folder)
        exports = ""
        for edit in EDITS.values():
            seconds(edit, folder)
            if edit.startswith("export"):
                exports += f"{edit}; "
            before = made()
            seconds(exports + command, folder)
            yield made() != before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("snakemake")
    parser.add_argument("--commands", type=int, default=1000)
    given = parser.parse_args()
    tools = "bash pipeline.sh", f"{os.path.abspath(given.snakemake)} --cores 2 --quiet all"
    measured = [times(tool, -(-given.commands // len(STAGES))) for tool in tools]
    for name, ours, theirs in zip(["first run", "nothing to do"], *measured, strict=True):
        print(f"{name}: nodewise {ours:.2f} s, Snakemake {theirs:.2f} s, {theirs / ours:.1f}x")
    print("| Runs again after | nodewise | Snakemake |\n|---|---|---|")
    for name, *answers in zip(EDITS, *map(reruns, tools), strict=True):
        print(f"| {name} |", " | ".join("yes" if answer else "no" for answer in answers), "|")
