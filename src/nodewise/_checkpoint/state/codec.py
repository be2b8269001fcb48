"""Python values as JSON trees, with tensors replaced by references. Neither direction runs stored code.

A value either comes back with its own type and bits, or is refused when it is saved.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from ..._base.errors import BadValue
from ..._devices import torch_private
from . import objects
from .tensor_file import dtype_name, dtype_named

Node = Any  # JSON data
Store = Callable[[str, torch.Tensor, bool], Node]  # (path, tensor, is it part of a plain value) -> reference
Load = Callable[[Node, Any], torch.Tensor]  # (reference, the live value in its place) -> tensor

MAX_DEPTH = 50
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set)}
_TEXTS: dict[str, Any] = {"float": float, "complex": complex, "device": torch.device, "path": PosixPath}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS | _TEXTS).items()}


@dataclass
class Kept:
    """Takes a stored value's place in a tree, where the live value is to stay."""

    value: Any


def unsavable(path: str, what: str, remedy: str = "") -> BadValue:
    remedy = remedy or (
        "Turn it into numbers, strings, lists, dicts or tensors, or name an object with state_dict() and "
        "load_state_dict() in the checkpoint's state."
    )
    return BadValue(f"Cannot save {path!r}: it is {what}. {remedy}")


def encode(value: Any, path: str, store: Store, depth: int = 0) -> Node:
    """`path` names the value in errors, and its tensors in files. The result shares nothing with `value`."""
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return value
    if kind is int:
        return value if abs(value) <= 2**53 else {"type": "int", "hex": hex(value)}
    if kind is float and math.isfinite(value):
        return value
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return store(path, value, False)
    if depth > MAX_DEPTH:
        raise unsavable(path[:100], f"nested more than {MAX_DEPTH} deep, or contains itself")
    if kind in (list, deque) or kind in _SEQUENCES.values():
        return _encode_sequence(value, path, store, depth + 1)
    if kind is defaultdict or kind in _MAPPINGS.values():
        return _encode_mapping(value, path, store, depth + 1)
    if kind in objects.KINDS and objects.is_storable(value):
        node = _encode_mapping(objects.state_of(value), path, store, depth + 1)
        return node | {"object": objects.KINDS[kind]}
    return _encode_other(value, path, store)


def _encode_sequence(value: Any, path: str, store: Store, depth: int) -> Node:
    kind = type(value)
    items = [encode(item, f"{path}/{index}", store, depth) for index, item in enumerate(value)]
    if kind is list:
        return items
    if kind is deque:
        return {"type": "deque", "items": items, "maxlen": value.maxlen}
    if kind in (set, frozenset):
        items.sort(key=repr)  # Otherwise equal sets would look different on different ranks.
    return {"type": _TAGS[kind], "items": items}


def _encode_mapping(value: Any, path: str, store: Store, depth: int) -> Node:
    def no_tensors(path: str, tensor: torch.Tensor, plain: bool) -> Node:
        if not plain:
            raise unsavable(path, "a dict with a tensor as a key")
        return store(path, tensor, plain)

    pairs = [
        [encode(key, path, no_tensors, depth), encode(item, f"{path}/{key}", store, depth)]
        for key, item in value.items()
    ]
    if type(value) is defaultdict:
        if value.default_factory not in (None, *_FACTORIES.values()):
            raise unsavable(path, "a defaultdict whose default is made by code")
        factory = getattr(value.default_factory, "__name__", None)
        return {"type": "defaultdict", "pairs": pairs, "factory": factory}
    node = {"type": _TAGS[type(value)], "pairs": pairs}
    if type(value) is OrderedDict and torch_private.has_layer_versions(value):
        node["metadata"] = encode(torch_private.layer_versions(value), path, no_tensors, depth)
    return node


def _encode_other(value: Any, path: str, store: Store) -> Node:
    kind = type(value)
    if kind is bytes:
        return {"type": "bytes", "base64": base64.b64encode(value).decode()}
    if kind in _TEXTS.values():
        return {"type": _TAGS[kind], "text": str(value)}
    if kind is torch.dtype:
        return {"type": "dtype", "text": dtype_name(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        array = np.asarray(value)
        if array.dtype.char in "gG" or not array.dtype.isnative:
            raise unsavable(path, f"a NumPy value of type {array.dtype}")
        if not (array.flags.writeable and array.flags.c_contiguous and array.ndim == 1):
            array = array.copy()
        tensor = store(path, torch.from_numpy(array), True)
        return {"type": "ndarray" if kind is np.ndarray else "numpy", "tensor": tensor}
    if isinstance(value, torch.Tensor) and value.layout is torch.sparse_coo:
        # SGD's momentum for a sparse embedding is one.
        indices, values = torch_private.sparse_parts(value)
        return {
            "type": "sparse",
            "shape": list(value.shape),
            "coalesced": value.is_coalesced(),
            "indices": store(f"{path}/indices", indices, True),
            "values": store(f"{path}/values", values, True),
        }
    if isinstance(value, torch.Tensor):
        raise unsavable(path, f"a tensor with layout {value.layout}", "Make it dense with to_dense().")
    raise unsavable(path, f"a {kind.__module__}.{kind.__qualname__}".replace(" builtins.", " "))


def is_tensor(node: Node) -> bool:
    return isinstance(node, dict) and node["type"] == "tensor"


def is_mapping(node: Node) -> bool:
    return isinstance(node, dict) and "pairs" in node


def entries(node: Node) -> dict[Any, Node]:
    """A stored mapping with its values left encoded; empty for anything else."""
    pairs = node.get("pairs", []) if isinstance(node, dict) else []
    return {key: item for key, item in pairs if not isinstance(key, dict)}


def mapping(entries: dict[Any, Node]) -> Node:
    return {"type": "dict", "pairs": [list(pair) for pair in entries.items()]}


def tensors_in(node: Node, like: Any, *, kept: bool = False) -> Iterator[tuple[Node, Any]]:
    """The references that `decode` would load as tensors, each with the live value in its place.

    With `kept`, each `Kept` is among them.
    """
    if is_tensor(node) or (kept and isinstance(node, Kept)):
        yield node, like
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from tensors_in(item, _child(like, index), kept=kept)
    elif isinstance(node, dict):
        yield from tensors_in(node.get("items"), like, kept=kept)
        for key, item in node.get("pairs", []):
            yield from tensors_in(item, _child(like, key), kept=kept)


def keeping_ties(load: Load) -> Load:
    """A tensor that was in several places is loaded once, and is in all of them again."""
    tensors: dict[str, torch.Tensor] = {}

    def load_once(reference: Node, like: Any) -> torch.Tensor:
        if reference["key"] not in tensors:
            tensors[reference["key"]] = load(reference, like)
        return tensors[reference["key"]]

    return load_once


def decode(node: Node, like: Any, load: Load) -> Any:
    """`like` is the live value, or None. It only tells `load` how to place each tensor."""
    if isinstance(node, list):
        return [decode(item, _child(like, index), load) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node.value if isinstance(node, Kept) else node
    if "pairs" in node:
        return _decode_mapping(node, like, load)
    tag = node["type"]
    if tag == "tensor":
        return load(node, like)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(node["items"], like, load))
    if tag == "deque":
        return deque(decode(node["items"], like, load), node["maxlen"])
    return _decode_other(node, load)


def _decode_mapping(node: Node, like: Any, load: Load) -> Any:
    value: Any
    if node["type"] == "defaultdict":
        factory = node["factory"]
        value = defaultdict(None if factory is None else _FACTORIES[factory])
    else:
        value = _MAPPINGS[node["type"]]()
    for key, item in node["pairs"]:
        value[decode(key, None, load)] = decode(item, _child(like, key), load)
    if "metadata" in node:
        torch_private.set_layer_versions(value, decode(node["metadata"], None, load))
    if "object" in node:
        return objects.make(node["object"], value)
    return value


def _decode_other(node: Node, load: Load) -> Any:
    tag = node["type"]
    if tag in _TEXTS:
        return _TEXTS[tag](node["text"])
    match tag:
        case "int":
            return int(node["hex"], 16)
        case "bytes":
            return base64.b64decode(node["base64"])
        case "dtype":
            return dtype_named(node["text"])
        case "ndarray":
            return load(node["tensor"], None).numpy()
        case "numpy":  # a scalar
            return load(node["tensor"], None).numpy()[()]
        case "sparse":
            indices = load(node["indices"], None)
            values = load(node["values"], None)
            return torch.sparse_coo_tensor(
                indices, values, node["shape"], check_invariants=True, is_coalesced=node["coalesced"]
            )
    raise ValueError(f"unknown kind of value {tag!r}")


def _child(like: Any, key: Node) -> Any:
    """What the live value has under a stored key or index, if anything."""
    like = objects.contents(like)
    if isinstance(like, dict) and not isinstance(key, dict):
        return like.get(key)
    if isinstance(like, list | tuple | deque) and isinstance(key, int) and 0 <= key < len(like):
        return like[key]
    return None
