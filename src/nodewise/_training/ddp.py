"""Puts a module on the device and into DistributedDataParallel."""

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._collective.alone import is_alone
from .._devices import accelerators
from .._devices.torch_private import FixedBuckets
from .._watch import device_clock

_guards = WeakIdKeyDictionary()  # the handle of each frozen parameter's hook


class DistributedDataParallel(FixedBuckets, nn.parallel.DistributedDataParallel):
    """torch's, with the gradient buckets laid out before the first step instead of after it.

    Where a gradient lies in its bucket decides the order in which ranks' values are added. With torch's
    layout, the first step after a resume would round differently from the same step of an unbroken run.
    """

    def __init__(self, module: nn.Module, device: torch.device, group: Any = None) -> None:
        is_on_gpu = device.type == accelerators.gpu().name
        super().__init__(module, device_ids=[device] if is_on_gpu else None, process_group=group)
        device_clock.time_gradients(self)


def guard_frozen(module: nn.Module) -> None:
    """Make it an error to train a parameter that is frozen now, because DDP will never average its gradients."""
    for name, parameter in module.named_parameters():
        may_train = parameter.is_floating_point() or parameter.is_complex()
        if may_train and not parameter.requires_grad:
            # torch takes a hook only while a tensor requires a gradient. Some kinds of tensor never can.
            with swallow(RuntimeError, ValueError):
                parameter.requires_grad = True
                _guards[parameter] = parameter.register_post_accumulate_grad_hook(
                    functools.partial(_refuse, name)
                )
            parameter.requires_grad = False


def release(module: nn.Module) -> None:
    """Undo `guard_frozen`, for a module that is prepared again."""
    for parameter in module.parameters():
        if parameter in _guards:
            _guards.pop(parameter).remove()


def _refuse(name: str, _: torch.Tensor) -> None:
    if not is_alone():
        raise NodewiseError(
            f"The parameter {name!r} was frozen when nw.prepare() took its model, and has been unfrozen since. Its "
            "gradients are not averaged, so the ranks' weights would drift apart. After unfreezing, prepare the "
            "plain model again on every rank: model = nw.prepare(model.module)."
        )


def is_data_parallel(module: nn.Module) -> bool:
    """Whether it, or a part of it, is already in DDP or FSDP."""
    # This module is slow to import, and nothing can be of a class that was never imported.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = [nn.parallel.DistributedDataParallel]
    if fsdp:
        wrappers += [fsdp.FSDPModule, fsdp.FullyShardedDataParallel]
    return any(isinstance(part, tuple(wrappers)) for part in module.modules())


def sharded_parameters(module: nn.Module) -> list[Any]:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return [each for each in module.parameters() if isinstance(each, dtensor)]
