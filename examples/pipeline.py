"""Three stages that each redo only what an edit has made stale.

    python examples/pipeline.py

Now add a word to runs/pipeline/banned.txt, or change MIN_WORDS, and run it again. The first stage is reused and the
second runs again. The third runs only for the shards that came out different. Each stage says why.

The shards hold real text that needs no download: the docstrings of Python's standard library.
"""

import ast
import re
import sysconfig
from collections import Counter
from pathlib import Path

import nodewise as nw

FOLDER = Path("runs/pipeline")
MODULES = ["abc", "bisect", "colorsys", "fnmatch", "glob", "heapq", "keyword", "queue", "shlex", "this"]
MIN_WORDS = 5
BANNED = FOLDER / "banned.txt"  # A line that has one of these words is dropped.


def write(path: Path, lines: list[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def extract(module: str) -> Path:
    tree = ast.parse(Path(sysconfig.get_path("stdlib"), f"{module}.py").read_bytes())
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)]
    texts = filter(None, map(ast.get_docstring, nodes))
    return write(FOLDER / "raw" / f"{module}.txt", [" ".join(text.split()) for text in texts])


def clean(shard: Path) -> Path:
    banned = set(BANNED.read_text().split())
    lines = shard.read_text().splitlines()
    kept = [line for line in lines if len(line.split()) >= MIN_WORDS and banned.isdisjoint(line.split())]
    return write(FOLDER / "clean" / shard.name, kept)


def count(shard: Path) -> Counter[str]:
    return Counter(re.findall(r"[a-z]{5,}", shard.read_text().lower()))


if not BANNED.exists():
    write(BANNED, ["deprecated"])
raw = nw.map(extract, MODULES, resume=FOLDER / "1-extract")
cleaned = nw.map(clean, raw, resume=FOLDER / "2-clean")
words = sum(nw.map(count, cleaned, resume=FOLDER / "3-count"), Counter[str]())
if nw.is_main():
    print(
        f"{words.total():,} long words; the commonest:", ", ".join(word for word, _ in words.most_common(5))
    )
