"""How a stored value fails to fit a live one, if it does. With `casts`, a tensor may have another type."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..._base.text import listed
from ..._devices import torch_private
from . import codec, objects
from .codec import Kept, Node
from .tensor_file import dtype_name
from .tensors import is_dense, is_weight


def name_difference(saved: Any, live: Any) -> str | None:
    """Which names are on one side only."""
    sides = {
        "in the checkpoint only": [name for name in saved if name not in live],
        "not in the checkpoint": [name for name in live if name not in saved],
    }
    parts = [f"{side}: {listed([*map(repr, names)], 5)}" for side, names in sides.items() if names]
    return "; ".join(parts) or None


def is_modules_state(value: object) -> bool:
    """A module's state_dict(): a tensor that is replaced, and not filled, would never reach the module."""
    return isinstance(value, OrderedDict) and bool(value) and torch_private.has_layer_versions(value)


def of_tensor(label: str, node: Node, like: torch.Tensor, casts: bool) -> str | None:
    if isinstance(node, Kept):
        return None
    if not codec.is_tensor(node):
        return f"{label} is a tensor, and was saved as something else"
    if list(like.shape) != node["shape"]:
        return f"{label} has shape {list(like.shape)}, and was saved with {node['shape']}"
    if dtype_name(like.dtype) != node["dtype"] and not (casts and like.is_floating_point()):
        return f"{label} has type {dtype_name(like.dtype)}, and was saved with {node['dtype']}"
    if like.is_meta:
        return f"{label} is on the meta device, which holds no values (call to_empty() first)"
    return None


def of_module(node: Node, state: dict[str, Any], resizable: Collection[str], casts: bool) -> str | None:
    saved = codec.entries(node)
    difference = name_difference(saved, state)
    if difference:
        return difference
    for key, like in state.items():
        if is_dense(like) and key not in resizable:
            misfit = of_tensor(repr(key), saved[key], like, casts)
            if misfit:
                return misfit
    return None


def of_scheduler(node: Node, state: dict[str, Any]) -> str | None:
    """Its load_state_dict() takes anything. Another kind shows in each side having fields that the other lacks."""
    old = _lasting_fields(codec.entries(node))
    new = _lasting_fields(state)
    if old - new and new - old:
        return f"it is another kind of scheduler: {name_difference(old - new, new - old)}"
    return None


def _lasting_fields(state: dict[str, Any]) -> set[str]:
    """Releases of torch differ in a scheduler's private fields, and in "verbose"."""
    return {key for key in state if key[:1] != "_" and key != "verbose"}


def of_plain(node: Node, item: Any, name: str, casts: bool) -> str | None:
    if isinstance(item, list):
        is_alike = isinstance(node, list)
    else:
        is_alike = codec.is_mapping(node) and node.get("object") == objects.KINDS.get(type(item))
    if not is_alike:
        return f"it is a {type(item).__name__}, and was saved as something else"
    variety = objects.variety(item)
    if variety:
        saved_variety = objects.variety_in(codec.entries(node))
        if variety != saved_variety:
            return f"it is a {variety} generator, and was saved as a {saved_variety} one"
    if is_modules_state(item):
        return of_module(node, item, (), casts)
    return _of_weights(node, item, name, casts)


def _of_weights(node: Node, item: Any, name: str, casts: bool) -> str | None:
    """Weights inside plain data cannot be replaced, so each needs a stored tensor that fits it."""
    pairs = [(stored, like) for stored, like in codec.tensors_in(node, item, kept=True) if is_weight(like)]
    covered = {id(like) for _, like in pairs}
    absent = [path for path, weight in _weights_in(item, name) if id(weight) not in covered]
    if absent:
        return name_difference([], absent)
    for stored, like in pairs:
        if not isinstance(stored, Kept):
            misfit = of_tensor(repr(stored["key"]), stored, like, casts)
            if misfit:
                return misfit
    return None


def _weights_in(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    value = objects.contents(value)
    if is_weight(value):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in children:
            if isinstance(key, str | int):  # `codec.tensors_in` follows no other keys into a live value.
                yield from _weights_in(item, f"{path}/{key}")


def without_misfits(node: Node, like: Any, path: str, skipped: list[str], *, is_rigid: bool = False) -> Node:
    """The stored value, but with the live one kept wherever a tensor is missing, extra or of another shape.

    Their paths are added to `skipped`. If it `is_rigid`, the result has exactly the live keys.
    """
    if isinstance(like, torch.Tensor) and codec.is_tensor(node):
        if not is_dense(like) or list(like.shape) == node["shape"]:
            return node
    elif isinstance(like, dict) and codec.is_mapping(node):
        return node | {"pairs": _fitting_pairs(node, like, path, skipped, is_rigid)}
    elif isinstance(like, list) and isinstance(node, list) and len(like) == len(node):
        return [without_misfits(node[i], like[i], f"{path}/{i}", skipped) for i in range(len(like))]
    elif type(like) is tuple and isinstance(node, dict) and len(node.get("items", ())) == len(like) > 0:
        return node | {"items": without_misfits(node["items"], list(like), path, skipped)}
    elif not _has_tensors(like):
        return node
    skipped.append(path)
    return _kept(like)


def _fitting_pairs(
    node: Node, like: dict[Any, Any], path: str, skipped: list[str], is_rigid: bool
) -> list[Node]:
    pairs = []
    for key, item in node["pairs"]:
        is_in_both = not isinstance(key, dict) and key in like
        if is_in_both:
            pairs.append([key, without_misfits(item, like[key], f"{path}/{key}", skipped)])
        elif is_rigid or any(codec.tensors_in(item, None)):
            skipped.append(f"{path}/{key}")
        else:
            pairs.append([key, item])
    saved = codec.entries(node)
    for key, value in like.items():
        is_live_only = isinstance(key, str | int) and key not in saved
        if is_live_only and (is_rigid or _has_tensors(value)):
            skipped.append(f"{path}/{key}")
            pairs.append([key, _kept(value)])
    return pairs


def _kept(value: Any) -> Node:
    """Each tensor gets a `Kept` of its own, so that the check for absent weights finds it."""
    if type(value) is dict and all(isinstance(key, str | int) for key in value):
        return codec.mapping({key: _kept(item) for key, item in value.items()})
    return list(map(_kept, value)) if type(value) is list else Kept(value)


def _has_tensors(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_tensors, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_tensors, value))
    return isinstance(value, torch.Tensor)
