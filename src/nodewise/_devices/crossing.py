"""Tensors that cross from one process to another.

torch would load each onto the very device that it came from. That may be another rank's, or one that the receiver
does not have. So a device's tensor travels as a copy on the CPU, and the receiver decides where it goes.
"""

import io
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._base import pickling
from . import accelerators, choice
from .protocol import Accelerator, HostCopy

if TYPE_CHECKING:
    import torch


def to_cpu(value: Any) -> Any:
    """A `reduce` for `pickling`, by which a device's tensors arrive on the CPU. The pickle names only torch."""
    accelerator = _holder(value)
    if accelerator is None:
        return None
    return _like(value, host_copy(accelerator, value)).__reduce_ex__(pickling.PROTOCOL)


def to_own_device(value: Any) -> Any:
    """A `reduce` for `pickling`, by which a device's tensors arrive on the receiving rank's device."""
    accelerator = _holder(value)
    if accelerator is None:
        return None
    return _arrive, (_like(value, host_copy(accelerator, value)),)


def by_value_to_cpu(value: object, reduce: Callable[[Any], Any]) -> bytes:
    """`pickling.by_value`, for an exception that may hold a device's tensors."""
    return pickling.by_value(value, lambda part: reduce(part) or to_cpu(part))


def dumps_for_ranks(value: object) -> bytes:
    if "torch" not in sys.modules:
        return pickling.plain(value)
    return pickling.dumps(value, to_own_device)


def loads_in_transit(data: bytes) -> Any:
    """For the rank that only combines the others' values and sends them on. It touches no device."""
    if __name__.encode() not in data:
        return pickle.loads(data)
    return _TransitUnpickler(io.BytesIO(data)).load()


def host_copy(accelerator: Accelerator, tensor: "torch.Tensor") -> "torch.Tensor":
    """Its values, once the work that makes them is done. Of a view, only its own elements are copied."""
    import torch

    source = _bare(tensor)
    if source.is_quantized:  # Its scale comes along only this way.
        return source.to("cpu")
    target = torch.empty_like(source, device="cpu")
    wait = accelerator.copy_out([HostCopy(source, target)])
    wait()
    return target


def _holder(value: Any) -> Accelerator | None:
    """The accelerator that has this value's elements, if it is a tensor that pickles its own memory."""
    torch = sys.modules.get("torch")
    # Another thread may be in the middle of importing torch.
    if torch is None or not hasattr(torch, "nn") or not isinstance(value, torch.Tensor):
        return None
    # A parameter, a sparse or nested tensor and a wrapper each pickle plain tensors, which then come here.
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if isinstance(value, torch.nn.Parameter) or is_wrapper or torch.nn.parameter.is_lazy(value):
        return None
    if value.layout is not torch.strided or value.is_nested:
        return None
    plain = value if type(value) is torch.Tensor else _bare(value)
    return next((each for each in accelerators.beside_cpu() if each.holds(plain)), None)


def _bare(tensor: "torch.Tensor") -> "torch.Tensor":
    import torch

    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor.detach()


def _like(original: "torch.Tensor", copy: "torch.Tensor") -> "torch.Tensor":
    """The copy, with the original's class, attributes and need of a gradient."""
    if type(copy) is not type(original):
        copy = copy.as_subclass(type(original))
    vars(copy).update(vars(original))
    if original.requires_grad:
        copy.requires_grad_()
    return copy


def _arrive(tensor: "torch.Tensor") -> "torch.Tensor":
    device = choice.own_device()
    if device == "cpu":
        return tensor
    accelerator = accelerators.of_type(device.partition(":")[0])
    return _like(tensor, accelerator.copy_in(_bare(tensor), device))


class _InTransit:
    """A device's tensor that has not arrived yet. Pickled again, it arrives as it would have."""

    def __init__(self, tensor: "torch.Tensor") -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._tensor,)


class _TransitUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _InTransit if found is _arrive else found
