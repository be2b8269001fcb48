"""Finds the parameters among what a rank saves, and checks their staged copies behind training."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..state import codec, finite, misfits, optimizers, shards
from ..state.finite import Rule
from ..state.items import StateItem
from ..state.tensors import address, bits, is_dense, is_weight
from .encoded import EncodedItem


def parameter_rules(live: Iterable[StateItem]) -> dict[int, Rule]:
    """By address, because a state_dict() gives parameters detached, and under any name that it likes."""
    parameters: dict[int, torch.Tensor] = {}
    for each in live:
        if each.is_optimizer:
            parameters.update((id(p), p) for p in optimizers.parameters(each.item))
        elif each.is_module:
            parameters.update((id(p), p) for _, p in each.parameters)
        elif not each.is_plain:
            parameters.update((id(p), p) for p in _parameters_held_by(each.item))
    rules = {}
    for parameter in parameters.values():
        # Training waits for this.
        if type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided:
            rules[parameter.data_ptr()] = Rule.FINITE if parameter.requires_grad else Rule.NO_NAN
            continue
        rule = _rule_of(parameter)
        if rule and is_dense(parameter):
            rules[address(parameter)] = rule
    return rules


def _parameters_held_by(item: Any) -> Iterator[torch.Tensor]:
    """Those of an object of the script's own class, such as a trainer or an average of the weights."""
    for value in getattr(item, "__dict__", {}).values():
        if isinstance(value, torch.nn.Module):
            yield from value.parameters()
        elif is_weight(value):
            yield value


def _rule_of(parameter: torch.Tensor) -> Rule | None:
    if parameter.requires_grad:
        return Rule.FINITE
    # A frozen parameter of a library's own class may be quantized, and hold packed integers under a float type.
    is_ordinary = type(parameter) in (torch.nn.Parameter, torch.Tensor) or shards.is_sharded(parameter)
    return Rule.NO_NAN if is_ordinary else None


def _holds_weights(item: Any) -> bool:
    """A module's state, or a dict built from its names, as an average of the weights often is.

    A dict of statistics by layer has the same names, but no matrices.
    """
    if misfits.is_modules_state(item):
        return True
    if not isinstance(item, dict):
        return False
    return any(
        isinstance(key, str) and key.endswith(".weight") and is_dense(value) and value.ndim > 1
        for key, value in item.items()
    )


class Weights:
    """What must be finite in the files that hold these items. It keeps none of the script's tensors alive."""

    def __init__(self, items: Collection[EncodedItem], parameters: Mapping[int, Rule]) -> None:
        self._parameters = parameters
        self._addresses = [item.addresses for item in items]
        self._loose = [item.loose_parameters for item in items]
        self._entries = [item.entry for item in items if item.addresses or item.plain]
        self._state_dicts = [item.entry for item in items if _holds_weights(item.live.item)]

    @functools.cached_property
    def _rules(self) -> dict[str, Rule]:
        rules = finite.evident_rules(self._entries)
        for entry in self._state_dicts:
            rules |= finite.named_like_weights(codec.entries(entry["value"]))
        for addresses in self._addresses:
            for key, start in addresses.items():
                if start in self._parameters:
                    rules[key] = self._parameters[start]
        for loose in self._loose:
            for key, is_trained in loose.items():
                rules[key] = Rule.FINITE if is_trained else Rule.NO_NAN
        return rules

    def problem_in(self, key: str, tensor: torch.Tensor) -> str | None:
        rule = self._rules.get(key)
        if not rule:
            return None
        found = finite.flaw(bits(tensor).cpu().contiguous().view(torch.uint8), tensor.dtype, rule)
        return f"{key!r} holds {found}" if found else None

    def problem(self, tensors: Mapping[str, tuple[torch.dtype, torch.Size]], data: memoryview) -> str | None:
        """What is not finite in a staged file, whose tensors lie one after another in `data`."""
        if not data:
            return None
        whole = torch.frombuffer(data, dtype=torch.uint8)

        def kind_of(key: str) -> tuple[torch.dtype, Rule | None]:
            dtype, _ = tensors[key]
            return dtype, self._rules.get(key)

        end = 0
        # Neighbours of one kind are checked at once, since each call waits for the GIL while training runs.
        for (dtype, rule), keys in itertools.groupby(tensors, kind_of):
            start = end
            spans = {}
            for key in keys:
                _, shape = tensors[key]
                spans[key] = slice(end, end + math.prod(shape) * dtype.itemsize)
                end = spans[key].stop
            if rule and finite.flaw(whole[start:end], dtype, rule):
                for key, span in spans.items():
                    found = finite.flaw(whole[span], dtype, rule)
                    if found:
                        return f"{key!r} holds {found}"
        return None
