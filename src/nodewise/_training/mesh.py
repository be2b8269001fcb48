"""Which ranks share out the data, and which must get the same batches because they hold parts of one model."""

import gc
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh

from .._base.debug import swallow
from .._base.errors import BadValue
from .._base.live_objects import instances_of

# Only the script knows what a dimension is for, so its usual names are all that can be checked against a mesh.
_TENSOR_NAMES = "tp", "tensor", "model"
_CONTEXT_NAMES = "cp", "context", "context_parallel"
_EXPERT_NAMES = "ep", "expert"  # These ranks have batches of their own.


class Peers(NamedTuple):
    """Ranks that work on one batch together."""

    kind: str
    ranks: list[int]
    is_certain: bool


def share_in(mesh: Any) -> tuple[int, int]:
    """This rank's number in the mesh, and the mesh's size."""
    if not isinstance(mesh, DeviceMesh):
        raise BadValue(
            f"prepare() got mesh={mesh!r:.80}. Give the part of a DeviceMesh over which the data is split, such as "
            'mesh["dp"] or mesh["replicate", "shard"].'
        )
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise BadValue(
            f'Rank {distributed.get_rank()} is not in the mesh given to prepare(). Give it mesh["dp"].'
        )
    number = sum(place * math.prod(mesh.shape[axis + 1 :]) for axis, place in enumerate(coordinate))
    return number, mesh.size()


def group_of(mesh: Any) -> Any:
    """Collective."""
    share_in(mesh)
    if mesh.ndim == 1:
        return mesh.get_group()
    every: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(every, tuple(mesh.mesh.flatten().tolist()))
    return distributed.new_subgroups_by_enumeration([list(ranks) for ranks in sorted(set(every))])[0]


def check_peers(shares: list[int], *, has_mesh: bool) -> None:
    """Refuse to give different batches to the ranks of one model. `shares` has each rank's share of the data.

    A script need not show nodewise its model or its stages, so they are found through the garbage collector.
    """

    def first_split() -> Peers | None:
        for peers in _all_peers():
            if (peers.is_certain or not has_mesh) and len({shares[rank] for rank in peers.ranks}) > 1:
                return peers
        return None

    if first_split() is None:
        return
    gc.collect()  # That model may be one that the script has dropped.
    peers = first_split()
    if peers:
        cause = (
            "the mesh= of this loader splits the data among them" if has_mesh else "this loader has no mesh="
        )
        raise BadValue(
            f"Ranks {peers.ranks[0]} and {peers.ranks[1]} hold parts of one {peers.kind} model and need the same "
            f"batches, but {cause}. Name the part of the DeviceMesh over which the data is split, as in "
            'nw.prepare(loader, mesh=mesh["dp"]). It may have a size of 1.'
        )


def _all_peers() -> Iterator[Peers]:
    # These modules are slow to import, and nothing can be of a class that was never imported.
    pipelining = sys.modules.get("torch.distributed.pipelining")
    if not (pipelining or "torch.distributed.tensor" in sys.modules):
        return
    stage_classes = [pipelining.PipelineStage.__base__] if pipelining else []  # Traced stages share it.
    found = instances_of(nn.Module, DeviceMesh, *stage_classes)
    for mesh in found:
        if isinstance(mesh, DeviceMesh):
            yield from _context_peers(mesh)
    for stage in found:
        if not isinstance(stage, nn.Module) and hasattr(stage, "group_size"):
            ranks = distributed.get_process_group_ranks(stage.group or distributed.group.WORLD)
            yield Peers("pipeline-parallel", ranks, is_certain=True)
    yield from tensor_peers([each for each in found if isinstance(each, nn.Module)])


def _context_peers(mesh: DeviceMesh) -> Iterator[Peers]:
    """Each of these ranks works on a part of the same sequences. The weights do not show that."""
    with swallow(AttributeError, RuntimeError):  # It may be half made, or have no process groups.
        for axis, name in enumerate(mesh.mesh_dim_names or ()):
            if name.lower() in _CONTEXT_NAMES and mesh.get_coordinate() is not None:
                ranks = distributed.get_process_group_ranks(mesh.get_group(axis))
                yield Peers("context-parallel", ranks, is_certain=True)


def tensor_peers(modules: list[nn.Module]) -> Iterator[Peers]:
    """Of the parameters that these modules hold themselves."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    in_fsdp = {id(each) for module in modules if isinstance(module, fsdp) for each in module.parameters()}
    layouts = set()
    for module in modules:
        with swallow(AttributeError):  # Its __init__ may have failed.
            own: Iterator[Any] = module.parameters(recurse=False)
            layouts |= {
                (each.device_mesh, each.placements, id(each) in in_fsdp)
                for each in own
                if isinstance(each, dtensor)
            }
    for mesh, placements, is_fsdps in layouts:
        names = [name.lower() for name in mesh.mesh_dim_names or [""] * mesh.ndim]
        sharded = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
        for axis in sharded:
            is_named = names[axis].startswith(_TENSOR_NAMES)
            # FSDP's own dimensions come first: those that replicate, and then the one that shards.
            is_data = (is_fsdps and axis == sharded[0]) or names[axis].startswith(_EXPERT_NAMES)
            if not is_data and mesh.get_coordinate() is not None:
                yield Peers(
                    "tensor-parallel", distributed.get_process_group_ranks(mesh.get_group(axis)), is_named
                )


def average_gradients(module: nn.Module, group: Any) -> None:
    """What DDP does, for a module whose sharded parameters DDP cannot take."""
    size = distributed.get_world_size(group)

    def local(tensor: Any) -> torch.Tensor:
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[no-any-return]

    @torch.no_grad()
    def average(parameter: torch.Tensor) -> None:
        gradient = local(parameter.grad)
        distributed.all_reduce(gradient, group=group)
        gradient.div_(size)

    first = distributed.get_process_group_ranks(group)[0]
    for parameter in module.parameters():
        with torch.no_grad():
            if not parameter.is_meta:
                distributed.broadcast(local(parameter), first, group=group)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(average)
