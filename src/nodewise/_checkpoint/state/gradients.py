"""Gradients that no step has used yet, as between the backward passes of one step. They are part of the state."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._base.errors import BadValue
from ..._devices import torch_private
from . import optimizers, shards
from .items import StateItem

_WATCHED = 8  # parameters of each optimizer, since this is looked at after every step

# For each optimizer, some of its gradients by the `id` of their parameters, as its last step left them.
_used: weakref.WeakKeyDictionary[Optimizer, dict[int, tuple[weakref.ref[torch.Tensor], int | None]]]
_used = weakref.WeakKeyDictionary()
_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@dataclass
class _Seen:
    steps: int = 0
    optimizers: int = 0


_seen = _Seen()


def steps_seen() -> int:
    """Of all optimizers, since `watch` was first called."""
    return _seen.steps


def optimizers_seen() -> int:
    """How many have taken those steps."""
    return _seen.optimizers


def watch(items: Iterable[Any]) -> None:
    """The gradients that the optimizers among these hold now count as used."""
    _install()
    for item in items:
        if isinstance(item, Optimizer):
            _note_used(item)


@functools.cache
def _install() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    # The gradients of a compiled step seem unused, and are merely saved.
    if not torch.compiler.is_compiling():
        _seen.steps += 1
        if optimizer not in _stepped:
            _stepped.add(optimizer)
            _seen.optimizers += 1
        _note_used(optimizer)


def _watched(optimizer: Optimizer) -> list[torch.Tensor]:
    parameters = optimizers.trained(optimizer)
    return parameters[:: len(parameters) // _WATCHED + 1] + parameters[-1:]


def _note_used(optimizer: Optimizer) -> None:
    gradients = ((id(parameter), parameter.grad) for parameter in _watched(optimizer))
    _used[optimizer] = {
        key: (weakref.ref(gradient), torch_private.writes_to(gradient))
        for key, gradient in gradients
        if gradient is not None
    }


def _has_unused(optimizer: Optimizer) -> bool:
    used = _used.get(optimizer, {})
    for parameter in _watched(optimizer):
        gradient = parameter.grad
        if gradient is None:
            continue
        then, writes = used.get(id(parameter), (lambda: None, None))
        if writes is not None and then() is gradient and writes == torch_private.writes_to(gradient):
            continue
        if gradient.is_sparse or shards.local(gradient).any():  # zero_grad() may have written it
            return True
    return False


def parameters_of(live: Iterable[StateItem], names: Mapping[int, str]) -> dict[str, torch.Tensor]:
    """Those of the optimizers among these, under the labels that their gradients are saved with."""
    labelled = {}
    for each in live:
        if each.is_optimizer:
            for index, parameter in enumerate(optimizers.parameters(each.item)):
                labelled[names.get(id(parameter), f"{each.name}/{index}")] = parameter
    return labelled


def unused(live: list[StateItem], names: Mapping[int, str], *, is_scaled: bool) -> dict[str, torch.Tensor]:
    """Without a scaler, gradients that are not finite would make every resume diverge, and are left out."""
    for each in live:
        if each.is_module and torch_private.holds_unreduced_gradients(each.item):
            raise BadValue(
                f"{each.name!r} holds gradients that FSDP has not reduced yet, and they cannot be saved. Save after "
                "optimizer.step(), or leave set_requires_gradient_sync on for the pass before a save."
            )
    behind = [each for each in live if each.is_optimizer and _has_unused(each.item)]
    found = {label: p.grad for label, p in parameters_of(behind, names).items() if p.grad is not None}
    dense = (shards.local(gradient) for gradient in found.values() if not gradient.is_sparse)
    # The ranks of a mesh must all save theirs.
    is_replicated = not any(map(shards.is_sharded, found.values()))
    if is_replicated and not is_scaled and not all(gradient.isfinite().all() for gradient in dense):
        return {}
    return found
