"""Finds the step at which a run stops being finite, and the rank where that began. Only a second try pays for it.

It makes no collective call, since the ranks need not step in time with each other. They compare at the next save.
"""

import functools
import math
import statistics
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import unserializable_hook

from .state import optimizers, shards, ties
from .state.items import is_merged
from .state.tensors import is_dense
from .storage.setback import Batches

_watches: weakref.WeakSet["StepWatch"] = weakref.WeakSet()


class Finding(NamedTuple):
    """What one rank saw at the first step after which its parameters or optimizer state were not finite."""

    step: int
    batches: Batches
    samples: str
    is_source: bool  # Its own outputs or gradients were bad, before they met those of the other ranks.


class _Seen(NamedTuple):
    optimizer: int  # its `id`
    updates: int
    round: int
    is_source: bool


@dataclass
class Round:
    """What the loop did from the end of one step to the end of the next."""

    fetched: list[tuple[tuple[int, int], object]] = field(default_factory=list)  # each batch's place and name
    forwards: int = 0


def batches_of(rounds: Sequence[Round], number: int) -> list[tuple[tuple[int, int], object]]:
    """Those that the step of that round trained on. The rounds are one loader's, since the resume. Pure.

    A loop that fetches ahead shows it in its first round, which takes more batches than the rest for no more work.
    """
    busy = [each for each in rounds if each.fetched]
    if len(busy) > 1:
        usual = statistics.median_high(len(each.fetched) for each in busy[1:])
        forwards = statistics.median_high(each.forwards for each in busy[1:])
        if len(busy[0].fetched) > usual and busy[0].forwards <= forwards:
            waiting: list[tuple[tuple[int, int], object]] = []
            for each in rounds[: number + 1]:
                waiting = waiting[usual:] + each.fetched
            return waiting[:usual]
    return next((each.fetched for each in rounds[number::-1] if each.fetched), [])


class StepWatch:
    def __init__(self, items: Mapping[str, Any], scaler: Any) -> None:
        self._loaders = {name: item for name, item in items.items() if is_merged(item)}
        self._scaler = scaler
        self._scale = scaler.get_scale() if scaler else 0.0
        self._updates: Counter[int] = Counter()  # by optimizer, since the last save
        self._skipped = 0  # steps that the scaler has kept from the optimizers, since the last save
        self._rounds = [{name: Round() for name in self._loaders}]
        self._stepped: set[int] = set()  # the optimizers that have stepped in this round
        self._is_source = False
        self._seen: _Seen | None = None
        _hook_optimizers()
        handles = []
        for item in items.values():
            handles += _hook_model(item)
        for name, loader in self._loaders.items():
            loader._watch = lambda held, name=name: self._take(name, held)
        self._unhook = weakref.finalize(self, _remove, handles)
        _watches.add(self)

    def close(self) -> None:
        _watches.discard(self)
        self._unhook()
        for loader in self._loaders.values():
            loader._watch = None

    def at_save(self, since: int, step: int) -> Finding | None:
        """The script's steps may be updates, batches or epochs, so the bad one is found in proportion."""
        self._end_step()
        seen = self._seen
        finding = None
        if seen:
            share = seen.updates / (self._updates[seen.optimizer] + self._skipped)
            used = {
                name: batches_of([each[name] for each in self._rounds], seen.round) for name in self._loaders
            }
            finding = Finding(
                since + math.ceil(round(share * (step - since), 6)),
                {name: [where for where, _ in batches] for name, batches in used.items() if batches},
                "; ".join(str(held) for batches in used.values() for _, held in batches),
                seen.is_source,
            )
        self._seen = None
        self._updates.clear()
        self._skipped = 0
        return finding

    def _end_step(self) -> None:
        """Begin a new round, if the optimizer or the scaler is done with this one."""
        scale = self._scaler.get_scale() if self._scaler else 0.0
        was_skipped = scale < self._scale and not self._stepped
        self._scale = scale
        self._skipped += was_skipped
        if self._stepped or was_skipped:
            self._rounds.append({name: Round() for name in self._loaders})
            self._stepped.clear()
            self._is_source = False

    def _take(self, name: str, held: object) -> None:
        self._end_step()
        if torch.is_grad_enabled():  # An evaluation has no part in a step.
            where = self._loaders[name]._where()
            own = self._rounds[-1][name]
            # A batch that the script has only looked at comes again.
            own.fetched = [*(each for each in own.fetched if each[0] != where), (where, held)]

    def count_forward(self) -> None:
        for each in self._rounds[-1].values():
            each.forwards += 1

    def after_step(self, optimizer: Optimizer) -> None:
        # A loop that fetches ahead takes the last steps of a pass with no batch in between.
        if id(optimizer) in self._stepped and not any(loader._where() for loader in self._loaders.values()):
            is_source = self._is_source
            self._end_step()
            self._is_source = is_source
        self._stepped.add(id(optimizer))
        self._updates[id(optimizer)] += 1
        if self._seen:
            return
        trained = optimizers.trained(optimizer)
        if are_finite(ties.parts([trained, list(optimizer.state.values())])):
            return
        updates = self._updates[id(optimizer)] + self._skipped
        self._seen = _Seen(id(optimizer), updates, len(self._rounds) - 1, self._is_source)

    def blame_own_rank(self) -> None:
        self._is_source = True


def are_finite(values: Iterable[Any]) -> bool:
    """It waits for each device once."""
    verdicts: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in filter(is_dense, values):
        if tensor.is_floating_point() or tensor.is_complex():
            held = shards.local(tensor)
            wide = held.float() if held.dtype.itemsize == 1 else held
            verdicts.setdefault(held.device, []).append(wide.isfinite().all())
    return all(torch.stack(each).all() for each in verdicts.values())


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


# The hooks are plain functions, so that a model which has them can still be copied and pickled.


@functools.cache
def _hook_optimizers() -> None:
    """This hook stays, because a watch may be collected while torch goes through its hooks."""
    register_optimizer_step_post_hook(_after_step)


def _hook_model(item: Any) -> list[Any]:
    if not isinstance(item, torch.nn.Module) or isinstance(item, torch.jit.ScriptModule):
        return []
    # A parameter's hook gets this rank's gradient before DDP averages it. FSDP's parameters have only the output's.
    own = [p for p in item.parameters() if is_dense(p) and p.requires_grad and not shards.is_sharded(p)]
    return [item.register_forward_hook(_after_forward), *(p.register_hook(_see_gradient) for p in own)]


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for watch in _watches:
        watch.after_step(optimizer)


def _after_forward(_module: object, _inputs: object, output: object) -> None:
    for watch in _watches if torch.is_grad_enabled() else ():
        watch.count_forward()
    for tensor in filter(is_dense, ties.parts(output)):
        if tensor.requires_grad and not tensor.is_leaf:
            tensor.register_hook(_see_gradient)
            _see_gradient(shards.local(tensor).nan_to_num(math.nan))  # An output may hold a mask's -inf.


@unserializable_hook  # type: ignore[untyped-decorator]
def _see_gradient(gradient: torch.Tensor | None) -> None:
    if not are_finite([gradient]):
        for watch in _watches:
            watch.blame_own_rank()
