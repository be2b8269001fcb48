"""Questions about one live tensor."""

from typing import Any

import torch
import xxhash

from . import shards

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and not torch.nn.parameter.is_lazy(value) and value.layout is torch.strided


def is_weight(value: Any) -> bool:
    """An optimizer may refer to it, so it must never be replaced."""
    return is_dense(value) and value.requires_grad and value.is_leaf


def address(tensor: torch.Tensor) -> int:
    held = tensor if type(tensor) is torch.nn.Parameter else shards.local(tensor)
    return held.data_ptr() if held.layout is torch.strided else id(tensor)


def memory(tensor: torch.Tensor) -> int:
    """Equal for all views of one tensor, and 0 if it has no elements here."""
    held = shards.local(tensor)
    return held.untyped_storage().data_ptr() if held.numel() else 0


def view(tensor: torch.Tensor) -> object:
    """Equal for tensors that are the very same elements."""
    return address(tensor), tensor.dtype, tensor.shape, tensor.stride()


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements in a row, as integers. It is usually a view."""
    held = shards.local(tensor).resolve_conj().resolve_neg()
    if held.is_complex():
        held = torch.view_as_real(held)
    return held.reshape(-1).view(_INTEGERS[held.dtype.itemsize])


def digest(value: object) -> int:
    """Of plain data. It is the same in every process."""
    return xxhash.xxh3_64_intdigest(ascii(value).encode())


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(bits(one), bits(other).to(shards.local(one).device))
