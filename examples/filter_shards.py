"""Filters and counts JSONL shards, on every core at hand. Run it again, and it carries on where it stopped.

    python examples/filter_shards.py
    nodewise submit -N3 --exclusive --wait -- python examples/filter_shards.py
    nodewise status runs/filter/journal --html filter.html

The shards hold real text that needs no download: the docstrings of Python's standard library.
"""

import argparse
import ast
import json
import re
import sysconfig
from collections import Counter
from functools import partial
from pathlib import Path

import nodewise as nw

COMMON_WORDS = {"the", "a", "of", "to", "and", "is", "that", "with"}


def make_shard(sources: list[Path], shard: Path) -> None:
    with shard.open("w") as out:
        for source in sources:
            for node in ast.walk(ast.parse(source.read_bytes())):
                documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
                if documented and (text := ast.get_docstring(node)):
                    print(json.dumps({"source": source.name, "text": text}), file=out)


def verdict(text: str) -> str:
    words = text.lower().split()
    if len(words) < 12:
        return "too short"
    if sum(word.strip(".,").isalpha() for word in words) < 0.7 * len(words):
        return "mostly code"
    return "kept" if len(COMMON_WORDS.intersection(words)) >= 2 else "not prose"


def clean_shard(shard: Path, into: Path) -> tuple[Counter[str], Counter[str]]:
    """Writes the documents worth keeping. Returns the count of each verdict, and of each long word kept."""
    verdicts, words = Counter[str](), Counter[str]()
    with shard.open() as lines, (into / shard.name).open("w") as out:
        for line in lines:
            text = json.loads(line)["text"]
            verdicts[found := verdict(text)] += 1
            if found == "kept":
                out.write(line)
                words.update(re.findall(r"[a-z]{7,}", text.lower()))
    return verdicts, words


def main() -> None:
    parser = argparse.ArgumentParser(description="Filter and count JSONL shards.")
    parser.add_argument("--folder", type=Path, default=Path("runs/filter"), help="one that all nodes share")
    parser.add_argument("--shards", type=int, default=40, help="of four modules each")
    args = parser.parse_args()
    raw, clean = args.folder / "raw", args.folder / "clean"
    clean.mkdir(parents=True, exist_ok=True)

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))

    def fetch(number: int) -> Path:
        return nw.ensure(raw / f"{number:03}.jsonl", partial(make_shard, modules[4 * number :][:4]))

    shards = nw.map(fetch, range(args.shards))
    counts = nw.map(partial(clean_shard, into=clean), shards, resume=args.folder / "journal")

    if nw.is_main():
        verdicts = sum((each for each, _ in counts), Counter[str]())
        words = sum((each for _, each in counts), Counter[str]())
        print(f"kept {verdicts['kept']:,} of {verdicts.total():,} documents, in {clean}")
        print("dropped:", ", ".join(f"{count:,} {why}" for why, count in verdicts.items() if why != "kept"))
        print("commonest long words:", ", ".join(word for word, _ in words.most_common(8)))


if __name__ == "__main__":
    main()
