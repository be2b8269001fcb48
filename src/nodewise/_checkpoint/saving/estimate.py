"""Guesses how much memory a rank's first save will need, so that it can be set aside before training starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._collective import identity, session
from ..._collective.alone import is_alone
from ..._placement.memory import free_memory
from ..state import shards, ties
from ..state.tensors import is_dense, view
from ..storage import mounts


def likely_share(state: Mapping[str, Any], per_rank: Mapping[str, Any], folder: Path) -> int:
    """A guess at the bytes that this rank will copy, which asks neither the other ranks nor the script's code."""
    on_node = writers = 1
    with swallow(NodewiseError):
        if not is_alone() and (ranks := session.connected()):
            on_node = len(ranks.node_ranks)
            writers = ranks.world_size if mounts.is_networked(folder) else on_node
        elif not is_alone():
            on_node = writers = identity.locate().world_size or 1
    sizes: dict[object, float] = {}
    with swallow(RecursionError, RuntimeError):  # `save` names what cannot be saved
        for items, sharers in (state, writers), (per_rank, 1):
            for item in items.values():
                for tensor, count in _tensors_of(item):
                    share = shards.local(tensor).nbytes / (1 if shards.is_sharded(tensor) else sharers)
                    sizes[id(item), view(tensor)] = 0 if tensor.is_meta else count * share
    size = int(sum(sizes.values()))
    return min(size, free_memory() // (4 * on_node)) if size > 1 << 20 else 0


def _tensors_of(item: Any) -> list[tuple[torch.Tensor, int]]:
    """Each tensor, and how many of its size will be saved. A fresh optimizer has yet to make its moments."""
    if isinstance(item, torch.optim.Optimizer) and not getattr(item, "state", None):
        options = getattr(item, "defaults", {})
        moments = 2 if "betas" in options else int(bool(options.get("momentum")))
        return [
            (p, moments)
            for group in item.param_groups
            for p in group["params"]
            if is_dense(p) and p.requires_grad
        ]
    if isinstance(item, torch.nn.Module):
        item = [*item.parameters(), *item.buffers()]
    parts = ties.parts(item.state if isinstance(item, torch.optim.Optimizer) else item)
    return [(part, 1) for part in parts if is_dense(part)]
