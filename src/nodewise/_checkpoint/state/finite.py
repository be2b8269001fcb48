"""Which stored tensors are parameters or optimizer state, and whether they are finite.

Nothing else is judged: a mask holds -inf, and so may the best loss so far.
"""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..storage.manifest import GENERATORS, MAIN, is_per_rank
from ..storage.opened import OpenCheckpoint
from . import codec
from .codec import Node
from .tensor_file import TensorFile, dtype_named, parsing

CHECKED = "finite"  # the field of the main document which says that the save made the check
_PIECE = 16 << 20  # bytes of a stored tensor in memory at a time


class Rule(enum.Enum):
    FINITE = enum.auto()
    NO_NAN = enum.auto()  # for a tensor that nothing is known to train, which may be a mask or a bound


def flaw(data: torch.Tensor, dtype: torch.dtype, rule: Rule) -> str | None:
    """What these bytes hold against the rule, as elements of `dtype`: "NaN", "infinity" or nothing.

    In every float type, the codes that are not finite are extremes when read as integers, and NaN lies beyond
    infinity. NumPy finds those in this thread alone, where torch would start threads that slow training down.
    """
    if not len(data) or not (dtype.is_floating_point or dtype.is_complex):
        return None
    real = dtype.to_real() if dtype.is_complex else dtype
    raw = data.numpy()
    if real is torch.float32 and np.isfinite(np.einsum("i->", raw.view(np.float32))):
        return None  # The usual case takes one pass. A sum can overflow, so it proves no flaw.
    signed = raw.view(f"i{real.itemsize}")
    unsigned = raw.view(f"u{real.itemsize}")
    codes = [signed.max(), unsigned.max()]  # These are the greatest magnitudes of the two signs.
    if real.itemsize == 1:
        codes.append(signed.min())  # The fnuz types have their NaN in the place of -0.
    extremes = torch.frombuffer(bytearray(b"".join(code.tobytes() for code in codes)), dtype=real).double()
    if extremes.isnan().any():
        return "NaN"
    return "infinity" if rule is Rule.FINITE and extremes.isinf().any() else None


def evident_rules(entries: Iterable[Node]) -> dict[str, Rule]:
    """By key, the tensors that the items' encoded values show to be weights or optimizer state, at any depth."""
    rules: dict[str, Rule] = {}
    states = []
    for node in _mappings([entry["value"] for entry in entries]):
        fields = codec.entries(node)
        if "state" in fields and "param_groups" in fields:
            states.append(fields["state"])
        elif "metadata" in node:  # Only a module's state_dict() has it.
            rules |= named_like_weights(fields)
    for reference in _references(states):
        rules[reference["key"]] = Rule.FINITE
    return rules


def was_checked(files: OpenCheckpoint) -> bool:
    """Whether the save found it finite."""
    files.check(MAIN)
    return bool(TensorFile(files, MAIN).document().get(CHECKED))


def stored_problem(files: OpenCheckpoint, among: Iterable[str]) -> str | None:
    """What is not finite in these files of a checkpoint."""
    with parsing(f"{files}/{MAIN}"):
        shared = _suspects(TensorFile(files, MAIN).document()["items"])
        for name in sorted(set(among) - {GENERATORS}):
            files.check(name)
            file = TensorFile(files, name)
            suspects = _suspects(file.document()["items"]) if is_per_rank(name) else shared
            for key, (dtype, rule) in suspects.items():
                if key not in file.tensors:
                    continue
                for piece in file.pieces(key, _PIECE):
                    found = flaw(piece, dtype, rule)
                    if found:
                        return f"{key!r} holds {found}"
    return None


def _suspects(items: Mapping[str, Node]) -> dict[str, tuple[torch.dtype, Rule]]:
    """What to check in a stored document. It does not tell parameters from buffers, but its optimizers do."""
    by_path: dict[str, Rule] = {}
    unnamed_shapes: list[Any] = []
    for entry in items.values():
        if "parameters" in entry:
            for path, shape, rule in _parameters_of(entry):
                if path:
                    by_path[path] = rule
                else:
                    unnamed_shapes.append(shape)
    rules: dict[str, Rule] = {}
    for name, entry in items.items():
        value = entry["value"]
        fields = codec.entries(value)
        if codec.is_tensor(value) and value["shape"] in unnamed_shapes:
            rules[value["key"]] = Rule.NO_NAN
        rules = named_like_weights(fields) | rules
        for key, node in fields.items():
            if f"{name}/{key}" in by_path and codec.is_tensor(node):
                rules[node["key"]] = by_path[f"{name}/{key}"]
    rules = evident_rules(items.values()) | rules
    references = _references([entry["value"] for entry in items.values()])
    dtypes = {reference["key"]: dtype_named(reference["dtype"]) for reference in references}
    return {key: (dtypes[key], rule) for key, rule in rules.items()}


def _parameters_of(optimizer: Node) -> Iterator[tuple[str | None, Any, Rule]]:
    """Each one's path in the saved models, its shape and its rule. One without state may be a frozen mask."""
    state = codec.entries(codec.entries(optimizer["value"])["state"])
    paths = itertools.chain(*optimizer.get("names", []))
    shapes = itertools.chain(*optimizer["parameters"])
    for index, (path, shape) in enumerate(itertools.zip_longest(paths, shapes)):
        yield path, shape, Rule.FINITE if index in state else Rule.NO_NAN


def named_like_weights(fields: Mapping[Any, Node]) -> dict[str, Rule]:
    """For a module's state without the module, in which only a name tells a parameter from a buffer."""
    return {
        node["key"]: Rule.NO_NAN
        for name, node in fields.items()
        if codec.is_tensor(node) and str(name).rpartition(".")[2] in ("weight", "bias")
    }


def _nodes(node: Node) -> Iterator[Node]:
    """Every JSON object in an encoded value."""
    pending = [node]
    while pending:
        each = pending.pop()
        if isinstance(each, list):
            pending += each
        elif isinstance(each, dict):
            yield each
            if each["type"] != "tensor":
                pending += each.values()


def _mappings(node: Node) -> Iterator[Node]:
    return (each for each in _nodes(node) if "pairs" in each)


def _references(node: Node) -> Iterator[Node]:
    return filter(codec.is_tensor, _nodes(node))
