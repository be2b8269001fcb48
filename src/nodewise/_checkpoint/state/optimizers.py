"""What is special about optimizers: their state belongs to parameters, which torch knows only by position."""

import functools
import itertools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._devices import torch_private
from . import codec
from .codec import Kept, Node
from .misfits import name_difference
from .tensors import is_dense

Shapes = list[list[list[int] | None]]  # for each group, each parameter's
Names = list[list[str | None]]

WRAPPED_CHILDREN = torch_private.COMPILED_CHILD, torch_private.RECOMPUTED_CHILD
_SCHEDULER_OPTIONS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def is_zero(item: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, of which each rank holds some parameters' state."""
    module = sys.modules.get("torch.distributed.optim")  # A script that has not imported it has none.
    return module is not None and isinstance(item, module.ZeroRedundancyOptimizer)


def own_part(zero: Any) -> dict[str, Any]:
    """This rank's part of the state, numbered as in the whole. `state_dict` gives only the whole, on one rank."""
    state = torch.optim.Optimizer.state_dict(zero)
    held = zero.optim.state
    return {**state, "state": {index: held[p] for index, p in by_index(zero, state) if p in held}}


def parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for parameter in parameters(optimizer) if parameter.requires_grad]


def by_index(optimizer: Any, state: Mapping[str, Any]) -> list[tuple[Any, torch.Tensor]]:
    groups = zip(state["param_groups"], optimizer.param_groups, strict=True)
    return [pair for old, new in groups for pair in zip(old["params"], new["params"], strict=False)]


def shapes(optimizer: Any) -> Shapes:
    groups = [group["params"] for group in optimizer.param_groups]
    return [[None if torch.nn.parameter.is_lazy(p) else list(p.shape) for p in group] for group in groups]


def names(optimizer: Any, known: Mapping[int, str]) -> Names:
    """`known` has the names of the models' parameters, by `id`."""
    return [[known.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def stored_names(entry: Node) -> Names:
    """Some checkpoints have the wrapper of activation checkpointing in them."""
    wrapper = f"{torch_private.RECOMPUTED_CHILD}."
    return [[name and name.replace(wrapper, "") for name in group] for group in entry.get("names", [])]


def misfit(optimizer: Any, entry: Node) -> str | None:
    saved = entry.get("parameters")
    live = shapes(optimizer)
    if saved is None:
        return "it is an optimizer, and was saved as something else"
    counts = [len(group) for group in live]
    saved_counts = [len(group) for group in saved]
    if counts != saved_counts:
        return f"its groups have {counts} parameters, and were saved with {saved_counts}"
    for number, (group, old_group) in enumerate(zip(live, saved, strict=True)):
        for index, (shape, old) in enumerate(zip(group, old_group, strict=True)):
            if shape != old and None not in (shape, old):
                return f"parameter {index} of group {number} has shape {shape}, and was saved with {old}"
    # A new release of torch, or a scheduler, only adds options. Another algorithm has other ones.
    options = set(optimizer.param_groups[0])
    old_options = set(codec.entries(codec.entries(entry["value"])["param_groups"][0]))
    if set(optimizer.defaults) - old_options and old_options - options - _SCHEDULER_OPTIONS:
        return f"it is another kind of optimizer: {name_difference(old_options, options)}"
    return None


class _Parameter(NamedTuple):
    number: Any  # its key in the optimizer's state_dict()
    shape: Any


class Match:
    """Pairs a stored optimizer's parameters with a live one's: by the model's names, and otherwise by position."""

    def __init__(
        self, optimizer: Any, state: Mapping[str, Any], known: Mapping[int, str], entry: Node
    ) -> None:
        self._optimizer = optimizer
        self._state = state
        self._entry = entry
        old = stored_names(entry)
        new = names(optimizer, known)
        self._by_name = _has_a_name(old) and _has_a_name(new)
        if not self._by_name:
            old = _nameless(entry["parameters"])
            new = _nameless(new)
        self._old = _labels(old)
        self._new = _labels(new)

    def changed_options(self) -> str | None:
        """Names a parameter that is in another group now, and would not get the options that it was saved with."""
        if self._goes_by_position():
            return None
        saved_groups = [codec.entries(group) for group in codec.entries(self._entry["value"])["param_groups"]]
        had = {
            label: group for labels, group in zip(self._old, saved_groups, strict=True) for label in labels
        }
        for labels, group in zip(self._new, self._regrouped(saved_groups), strict=True):
            gets = codec.entries(group)
            for label in labels:
                for option, value in had[label].items():
                    if option not in ("params", "param_names") and gets.get(option) != value:
                        return (
                            f"{label!r} is in another group than was saved, and that has another {option!r}"
                        )
        return None

    def _goes_by_position(self) -> bool:
        return not self._by_name or self._old == self._new

    def misfit(self) -> str | None:
        """What is wrong, if every parameter must have its partner."""
        if self._goes_by_position():
            return None
        if isinstance(self._optimizer, torch.optim.LBFGS):  # Its state is one vector of them all.
            return "its parameters are not in the order that they were saved in"
        if len(self._new) != len(self._old):
            return f"it has {len(self._new)} groups, and was saved with {len(self._old)}"
        old = dict.fromkeys(itertools.chain(*self._old))
        new = dict.fromkeys(itertools.chain(*self._new))
        difference = name_difference(old, new)
        return f"it has other parameters: {difference}" if difference else None

    def renumbered(self, skipped: list[str] | None) -> Node:
        """The entry as if the live optimizer had saved it. With `skipped`, what has no partner is listed there."""
        if skipped is None and self._goes_by_position():
            return self._entry
        value = codec.entries(self._entry["value"])
        saved_groups = [codec.entries(group) for group in value["param_groups"]]
        old = _by_label(self._old, saved_groups, self._entry["parameters"])
        new = _by_label(self._new, self._state["param_groups"], shapes(self._optimizer))
        paired = old.keys() & new.keys()
        if skipped is not None:
            paired = {label for label in paired if old[label].shape == new[label].shape}
            skipped += [label for label in old | new if label not in paired]
        labels = {parameter.number: label for label, parameter in old.items()}
        state = {}
        for key, node in codec.entries(value["state"]).items():
            if key not in labels:  # It belongs to the optimizer as a whole.
                state[key] = node
            elif labels[key] in paired:
                state[new[labels[key]].number] = node
        value["state"] = codec.mapping(state)
        value["param_groups"] = self._regrouped(saved_groups)
        # A parameter with a partner keeps the saved shape, so that a difference is still found.
        described = new | {label: old[label] for label in paired}
        sizes = [[described[label].shape for label in group] for group in self._new]
        return {"value": codec.mapping(value), "parameters": sizes}

    def _regrouped(self, saved_groups: list[dict[str, Node]]) -> list[Node]:
        """Each live group with the options of the saved one that had its parameters, or else its position."""
        by_members = {frozenset(labels): group for labels, group in zip(self._old, saved_groups, strict=True)}
        groups = []
        for number, (labels, live) in enumerate(zip(self._new, self._state["param_groups"], strict=True)):
            own = {key: Kept(option) for key, option in live.items()}
            if frozenset(labels) in by_members:
                options = by_members[frozenset(labels)]
            elif number < len(saved_groups):
                options = saved_groups[number]
            else:
                options = own
            members = {key: own[key] for key in own if key in ("params", "param_names")}
            groups.append(codec.mapping(options | members))
        return groups


def _has_a_name(names: Names) -> bool:
    return any(name for group in names for name in group)


def _nameless(groups: list[list[Any]]) -> Names:
    return [[None] * len(group) for group in groups]


def _labels(names: Names) -> list[list[str]]:
    """Parameters without a name are numbered."""
    unnamed = itertools.count()
    return [[name or str(next(unnamed)) for name in group] for group in names]


def _by_label(labels: list[list[str]], groups: list[dict[str, Any]], sizes: Shapes) -> dict[str, _Parameter]:
    numbers = [group["params"] for group in groups]
    rows = zip(itertools.chain(*labels), itertools.chain(*numbers), itertools.chain(*sizes), strict=True)
    return {label: _Parameter(number, shape) for label, number, shape in rows}


class _Indices(list[Any]):
    """torch looks each tensor's parameter up in its group's list, which takes quadratic time in a plain one."""

    @functools.cached_property
    def _members(self) -> frozenset[Any]:
        return frozenset(self)

    def __contains__(self, index: object) -> bool:
        return index in self._members


def quick_to_load(state: Mapping[str, Any]) -> dict[str, Any]:
    groups = [{**group, "params": _Indices(group["params"])} for group in state["param_groups"]]
    return {**state, "param_groups": groups}


def undo_casts(optimizer: Any, state: Mapping[str, Any], saved: Mapping[Any, Any]) -> None:
    """torch casts an optimizer's state to its parameter's type, which rounds float32 kept for bf16 weights."""
    for index, parameter in by_index(optimizer, state):
        loaded = optimizer.state.get(parameter)
        values = saved.get(index)
        if not loaded or not isinstance(values, dict):
            continue
        for key, value in values.items():
            cast = loaded.get(key)
            if key != "step" and is_dense(value) and is_dense(cast) and value.dtype != cast.dtype:
                loaded[key] = value.to(cast.device)
