"""Where in a parallel model a rank's item belongs. Only items in one place can be each other's replicas."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..._base.live_objects import instances_of
from . import optimizers, shards
from .items import StateItem
from .tensors import address, digest, is_dense
from .ties import parts


class Place(NamedTuple):
    """A field is 0 where nothing is known."""

    meshes: int  # a digest of the ranks that its tensors are spread over
    stages: int  # a digest of the pipeline stages and DDP groups that hold its parameters

    def contradicts(self, other: Iterable[int]) -> bool:
        return any(mine and theirs and mine != theirs for mine, theirs in zip(self, other, strict=True))


class Stages:
    """The pipeline stages that this rank runs, and its DDP models that span only some ranks.

    A module does not know that it is a stage, so they are looked for among the process's objects.
    """

    def __init__(self) -> None:
        self._found: list[tuple[str, weakref.ref[torch.nn.Module]]] = []

    def look(self) -> None:
        self._found = []
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        ddp = torch.nn.parallel.DistributedDataParallel
        pipelining = sys.modules.get("torch.distributed.pipelining")
        # The base class also covers the stages that the tracer builds.
        stage_classes = pipelining.PipelineStage.__mro__[:2] if pipelining else ()
        for each in instances_of(ddp, *stage_classes):
            if isinstance(each, ddp):
                group = getattr(each, "process_group", None)
                if group and group.size() < torch.distributed.get_world_size():
                    ranks = torch.distributed.get_process_group_ranks(group)
                    self._found.append((f"ranks {ranks}", weakref.ref(each)))
            elif hasattr(each, "stage_index"):
                self._found.append((f"stage {each.stage_index}", weakref.ref(each.submod)))

    def by_address(self) -> dict[int, set[str]]:
        labels: dict[int, set[str]] = {}
        for label, reference in self._found:
            module = reference()
            for parameter in filter(is_dense, () if module is None else module.parameters()):
                labels.setdefault(address(parameter), set()).add(label)
        labels.pop(0, None)
        return labels


def place_of(live: StateItem, stages: dict[int, set[str]]) -> Place:
    if not stages and not shards.may_exist():
        return Place(0, 0)
    # A fresh optimizer has no state yet.
    tensors: list[Any] = optimizers.parameters(live.item) if live.is_optimizer else list(parts(live.state))
    meshes = {id(tensor.device_mesh): tensor.device_mesh for tensor in filter(shards.is_sharded, tensors)}
    spans = sorted({shards.ranks_of(mesh) for mesh in meshes.values()})
    labels: set[str] = set()
    for tensor in filter(is_dense, tensors if stages else ()):
        labels.update(stages.get(address(tensor), ()))
    return Place(digest(spans) if spans else 0, digest(sorted(labels)) if labels else 0)
