"""Finds the tensors of an optimizer that has stepped into which its saved state can be read.

Otherwise a device would hold the old state and the new one together, at each going back to a checkpoint.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._devices import torch_private
from ..state import codec, shards, tensors, ties
from ..state.codec import Node
from ..state.items import StateItem
from ..state.tensor_file import dtype_named


def memory_users(live: Iterable[StateItem]) -> Counter[int]:
    """How many of these items' tensors lie in each piece of memory."""
    parts = (part for each in live for part in ties.parts(each.state))
    return Counter(tensors.memory(part) for part in parts if tensors.is_dense(part))


def has_any(live: StateItem) -> bool:
    return live.is_optimizer and bool(live.state["state"]) and torch_private.takes_state_unseen(live.item)


def reusable(
    live: StateItem, node: Node, stored: Sequence[tuple[Node, Any]], users: Counter[int]
) -> dict[str, tuple[Node, torch.Tensor]]:
    """By key, stored tensors with the live ones to fill. `stored` has each reference in `node` with its parameter."""
    places = Counter(reference["key"] for reference, _ in stored)
    found = {}
    for (reference, parameter), (_, moment) in zip(stored, codec.tensors_in(node, live.state), strict=True):
        if not (tensors.is_weight(parameter) and tensors.is_dense(moment)):
            continue
        is_as_saved = list(moment.shape) == reference["shape"] and moment.dtype == dtype_named(
            reference["dtype"]
        )
        is_alone = places[reference["key"]] == 1 and users[tensors.memory(moment)] == 1
        if is_as_saved and is_alone and _form(moment) == _form(parameter) and not moment.is_inference():
            found[reference["key"]] = reference, moment
    return found


def _form(tensor: torch.Tensor) -> object:
    """torch would copy a tensor whose type or device is not its parameter's."""
    arrangement = shards.arrangement(tensor) if shards.is_sharded(tensor) else None
    return type(shards.local(tensor)), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), arrangement
