"""Tells a prepared loader of each backward pass and optimizer step, which show that its batches have been used."""

import functools
import weakref
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._base.debug import swallow
from .._devices import torch_private


class Listener(Protocol):
    def on_backward(self) -> None: ...

    def on_step(self, optimizer: object) -> None: ...


class _Backwards:
    count = 0
    latest: int | None = None  # torch's number for it


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
# Modules and optimizers. A weak reference to a parameter would keep torch from swapping it, as `to_empty` may.
_watched = WeakIdKeyDictionary()
_at_last_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def watch(item: object) -> None:
    """Follow the training of a module or an optimizer. Anything else is passed over."""
    if isinstance(item, torch.nn.Module):
        parameters = list(torch.nn.Module.parameters(item))
    elif isinstance(item, Optimizer):
        parameters = [parameter for group in item.param_groups for parameter in group["params"]]
    else:
        return
    if item in _watched:
        return
    _watched[item] = True
    _hook_optimizers()
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained[:1] + trained[-1:]:
        with swallow(RuntimeError, ValueError):  # A lazy one takes no hook.
            parameter.register_post_accumulate_grad_hook(_after_gradient)


def is_watching() -> bool:
    return len(_watched.data) > 0


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_gradient(_parameter: torch.Tensor) -> None:
    if torch.compiler.is_compiling():
        return
    number = torch_private.backward_number()
    if number != _Backwards.latest:
        _Backwards.latest = number
        _Backwards.count += 1
        for listener in list(listeners):
            listener.on_backward()


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    # The gradients may have reached none of the hooked parameters. The step then stands for their backward pass.
    was_unseen = _at_last_step.get(optimizer, 0) == _Backwards.count
    _at_last_step[optimizer] = _Backwards.count
    for listener in list(listeners):
        if was_unseen:
            listener.on_backward()
        listener.on_step(optimizer)
