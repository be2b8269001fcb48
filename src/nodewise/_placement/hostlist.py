"""Expands Slurm's compressed lists, so that no `scontrol` is needed."""

import itertools
import math
import re

from .._base.errors import BadValue

LIMIT = 1_000_000

_ENTRY = re.compile(r"(?:[^\[\],\s]++|\[[^\[\]]*+\])++|[,\s]++")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_COUNT = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")


def expand_hosts(hosts: str, source: str = "the host list") -> list[str]:
    """`a,b[001,003]` gives a, b001, b003, and `r[0-1]_n[08-09]` gives r0_n08, r0_n09, r1_n08, r1_n09."""

    def refuse(problem: str) -> BadValue:
        return BadValue(f"{source}={hosts[:80]!r} {problem}. Write it like node[01-04,07],gpu1, or unset it.")

    entries = []
    position = 0
    total = 0
    while position < len(hosts):
        match = _ENTRY.match(hosts, position)
        if not match:
            raise refuse("has a bracket without its partner")
        position = match.end()
        if match[0][0] == "," or match[0][0].isspace():
            continue
        pieces = re.split(r"\[(.*?)\]", match[0], flags=re.DOTALL)
        literals = pieces[::2]  # The text outside brackets and the text inside them take turns.
        groups = [[_span(part) for part in piece.split(",")] for piece in pieces[1::2]]
        if not all(numbers for group in groups for numbers, _ in group):
            raise refuse("has brackets that hold something other than numbers and rising ranges")
        total += math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if total > LIMIT:
            raise refuse(f"expands to more than {LIMIT:,} names")
        entries.append((literals, groups))
    return [name for literals, groups in entries for name in _names(literals, groups)]


def _span(part: str) -> tuple[range, int]:
    """The numbers in `08-10` and their width; no numbers if it is malformed."""
    match = _RANGE.fullmatch(part)
    if not match:
        return range(0), 0
    first, last = match.groups()
    return range(int(first), int(last or first) + 1), len(first)


def _names(literals: list[str], groups: list[list[tuple[range, int]]]) -> list[str]:
    choices = [
        [f"{literal}{number:0{width}}" for numbers, width in group for number in numbers]
        for literal, group in zip(literals, groups, strict=False)
    ]
    if not choices:
        return [literals[-1]]
    # Slurm varies the last group fastest, and then the others from the first on. `product` varies its last argument
    # fastest, so those others are given to it backwards.
    *leading, last = choices
    starts = ["".join(reversed(parts)) for parts in itertools.product(*reversed(leading))]
    return [start + end + literals[-1] for start in starts for end in last]


def expand_counts(counts: str, source: str = "the list of counts") -> list[int]:
    """`2(x3),1` gives 2, 2, 2, 1."""
    shown = f"{source}={counts[:80]!r}"
    matches = [_COUNT.fullmatch(part.strip()) for part in counts.split(",")]
    if not all(matches):
        raise BadValue(f"{shown} is not a list like 2(x3),1. Correct it, or unset it.")
    runs = [(int(match[1]), int(match[2] or 1)) for match in matches if match]
    if sum(times for _, times in runs) > LIMIT:
        raise BadValue(f"{shown} covers more than {LIMIT:,} nodes. Correct it, or unset it.")
    return [count for count, times in runs for _ in range(times)]
