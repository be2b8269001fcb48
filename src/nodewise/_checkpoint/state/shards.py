"""Sharded tensors (DTensor, and so FSDP2): which chunk a rank has, and where that lies in the whole.

Where a chunk lies comes from the protocol that torch.distributed.checkpoint defines. Its planner and
storage are not used: they need torch collectives, and one disk that every rank sees.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._devices import torch_private


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offset, other.offset))
        ends = map(min, self._ends(), other._ends())
        return Box(starts, tuple(max(0, end - start) for start, end in zip(starts, ends, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        spans = zip(self.offset, self._ends(), outer.offset, strict=True)
        return tuple(slice(start - origin, end - origin) for start, end, origin in spans)

    def _ends(self) -> list[int]:
        return [start + length for start, length in zip(self.offset, self.shape, strict=True)]


def may_exist() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_sharded(value: object) -> bool:
    # Importing DTensor takes a second, and a script that has not imported it has none.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The elements that this rank holds, sharing memory with `tensor`."""
    held: torch.Tensor = tensor
    if is_sharded(tensor):
        with torch.no_grad():  # Otherwise autograd would record the call.
            held = tensor.to_local()
    return held.detach() if held.requires_grad else held


def is_whole_everywhere(tensor: Any) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def is_partial(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def box_of(tensor: Any) -> Box:
    """Where `local(tensor)` lies in the whole."""
    if not is_sharded(tensor):
        return whole(tensor.shape)
    if local(tensor).numel() == 0:  # a short tensor's last shards, or a rank outside the mesh
        return whole([0] * max(1, tensor.ndim))
    return Box(*torch_private.own_chunk(tensor))


def whole(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape))


def arrangement(tensor: Any) -> object:
    """Equal for tensors that are cut up alike."""
    return tensor.shape, tensor.placements, tensor.device_mesh


def ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(mesh.mesh.flatten().tolist())


def coordinates(tensor: Any) -> list[int]:
    """Equal on the ranks of its mesh that hold the same chunk."""
    place = tensor.device_mesh.get_coordinate() or ()
    return [index for index, how in zip(place, tensor.placements, strict=False) if not how.is_replicate()]


def identity(tensor: Any) -> object:
    """Equal for tied DTensors, even on a rank whose chunk is empty and so has no address."""
    held = local(tensor)
    # All views of one storage return the same Python object for it, which is compared by identity.
    place = held.untyped_storage(), held.storage_offset(), held.stride()
    return place, held.dtype, arrangement(tensor)


def split_dims(tensor: Any) -> list[int | None]:
    """For each dimension of the mesh, the tensor's dimension that is split along it."""
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def empty_on(mesh: Any, dims: list[int | None], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    from torch.distributed import tensor as dt

    placements = [dt.Replicate() if dim is None else dt.Shard(dim) for dim in dims]
    return dt.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
