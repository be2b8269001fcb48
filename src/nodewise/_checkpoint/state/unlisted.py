"""Schedulers, scalers and optimizers that drive the listed state, and that the script has not listed.

A scheduler or a scaler is small, so it is saved anyway. It is restored only if the script has not brought it up to
date by the first optimizer step after the resume. An optimizer is large, so the save is refused.
"""

import gc
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..._base.errors import BadValue
from ..._base.live_objects import instances_of
from . import codec, gradients, items, optimizers, ties
from .tensors import is_dense, memory

# The fields of torch's schedulers that change as they go. So do those that begin with an underscore.
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"}
_LENGTHS = "T_max", "total_iters", "total_steps"
_AHEAD = [0, *(4**power for power in range(10))]  # steps

_everyone: weakref.WeakSet["Unlisted"] = weakref.WeakSet()  # Another `Checkpoints` may list an optimizer.


class Unlisted:
    """For the items of one `Checkpoints`. It keeps none of the objects that it finds alive."""

    def __init__(self, state: Mapping[str, Any], per_rank: Mapping[str, Any]) -> None:
        self._given = state, per_rank
        self._schedulers: list[weakref.ref[LRScheduler]] = []
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._strangers: weakref.WeakSet[GradScaler] = weakref.WeakSet()  # already in use at the resume
        self._at_resume: weakref.WeakSet[LRScheduler] = weakref.WeakSet()
        self._has_resumed = False
        self._steps_at_start = gradients.steps_seen()
        self._is_settled = False  # It has looked since training began.
        self._optimizers_seen: int | None = None  # when a save last looked
        self._awaited: dict[str, Any] = {}  # what was loaded, and has yet to be given to its object
        self._options: dict[str, list[dict[str, Any]]] = {}  # of each optimizer's groups, as they were loaded
        _everyone.add(self)

    def _items(self) -> list[tuple[str, Any]]:
        return [pair for given in self._given for pair in given.items()]

    def _optimizers(self) -> dict[str, Optimizer]:
        return {name: item for name, item in self._items() if isinstance(item, Optimizer)}

    def scaler(self) -> GradScaler | None:
        """The one that is in use, listed or not."""
        listed = (item for _, item in self._items() if isinstance(item, GradScaler) and item.is_enabled())
        return next(listed, None) or next(iter(self._scalers), None)

    def _look(self) -> None:
        """Finds the schedulers and scalers."""
        if not self._optimizers():
            return
        listed = {id(item) for _, item in self._items()}
        driven = set(map(id, self._optimizers().values()))

        def is_candidate(each: Any) -> bool:
            if isinstance(each, GradScaler):
                return each.is_enabled() and each not in self._strangers
            return isinstance(each, LRScheduler) and id(getattr(each, "optimizer", None)) in driven

        found = instances_of(LRScheduler, GradScaler)
        if any(is_candidate(each) and id(each) not in listed for each in found):
            del found
            gc.collect()  # It may be one that the script has dropped.
            found = instances_of(LRScheduler, GradScaler)
        candidates = list(filter(is_candidate, found))
        inner = {id(child) for each in candidates for child in _children(each)}
        unlisted = [each for each in candidates if id(each) not in listed | inner]
        self._schedulers = [weakref.ref(each) for each in unlisted if isinstance(each, LRScheduler)]
        has_scaler = any(isinstance(item, GradScaler) for _, item in self._items())
        scalers = [each for each in unlisted if isinstance(each, GradScaler) and not has_scaler]
        self._scalers = weakref.WeakSet(scalers)

    def is_look_due(self) -> bool:
        """At the first save, once more if training had not begun by then, and after any optimizer's first step."""
        has_begun = gradients.steps_seen() > self._steps_at_start
        return self._optimizers_seen != gradients.optimizers_seen() or (has_begun and not self._is_settled)

    def _is_for_resuming(self) -> bool:
        """Otherwise it may be meant to keep only the weights. Some scripts call `resume` only when told to."""
        return self._has_resumed or any(
            isinstance(item, Optimizer | LRScheduler | GradScaler) or items.is_merged(item)
            for _, item in self._items()
        )

    def before_save(self) -> None:
        if self._is_for_resuming() and self._lost_optimizer():
            gc.collect()
            kind = self._lost_optimizer()
            if kind:
                raise BadValue(
                    f"An optimizer ({kind}) trains the parameters in state and is not listed, so a resume would lose "
                    'its state. Add the optimizer itself: {"optimizer": optimizer}. If it is no longer needed, del it.'
                )
        self._look()
        if self._has_resumed and len(self._scalers) > 1:
            raise BadValue("Several GradScalers are in use, and none is listed. Add them to state.")
        self._optimizers_seen = gradients.optimizers_seen()
        self._is_settled = gradients.steps_seen() > self._steps_at_start

    def _lost_optimizer(self) -> str | None:
        """The class of one whose state no `Checkpoints` holds."""
        everything = [item for each in _everyone for _, item in each._items()]
        known = {id(item) for item in everything}
        known.update(id(item.optim) for item in everything if optimizers.is_zero(item))
        modules = (item for _, item in self._items() if isinstance(item, torch.nn.Module))
        parameters = {
            id(parameter)
            for module in modules
            for parameter in module.parameters()
            if parameter.requires_grad
        }
        for optimizer in instances_of(Optimizer) if parameters else ():
            if id(optimizer) in known:
                continue
            states = [
                state for key, state in getattr(optimizer, "state", {}).items() if id(key) in parameters
            ]
            needed = _memory_in(states)
            if needed and needed.isdisjoint(_memory_in(map(_state_of, everything))):
                return type(optimizer).__name__
        return None

    def state(self) -> dict[str, Any]:
        """What a save adds, as plain data."""
        names = {id(optimizer): name for name, optimizer in self._optimizers().items()}
        schedulers: dict[str, list[dict[str, Any]]] = {}
        for scheduler in filter(None, (reference() for reference in self._schedulers)):
            if id(scheduler.optimizer) in names:
                schedulers.setdefault(names[id(scheduler.optimizer)], []).append(_record(scheduler))
        state: dict[str, Any] = {"schedulers": schedulers} if schedulers else {}
        if len(self._scalers) == 1:
            state["scaler"] = next(iter(self._scalers)).state_dict()
        return state | self._awaited

    def after_resume(self, saved: Mapping[str, Any], *, is_loaded: bool) -> None:
        """`saved` has what `state` gave."""
        is_first = not self._has_resumed
        self._has_resumed = True
        self._awaited = {key: saved[key] for key in ("schedulers", "scaler") if key in saved}
        self._look()
        if is_first:
            self._strangers.update(each for each in self._scalers if each.state_dict()["_growth_tracker"])
            self._scalers -= self._strangers
        self._at_resume = weakref.WeakSet(filter(None, (reference() for reference in self._schedulers)))
        self._options = {
            name: [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups]
            for name, optimizer in self._optimizers().items()
        }
        self._give_scaler()
        if not is_first:  # The run goes back within the process, so its schedulers are ahead.
            self._give_schedulers(always=True)
        if self._awaited or (is_loaded and any(items.is_optimizers_state(item) for _, item in self._items())):
            _FirstStep(self)

    def _give_scaler(self) -> None:
        if "scaler" in self._awaited and len(self._scalers) == 1:
            next(iter(self._scalers)).load_state_dict(self._awaited.pop("scaler"))

    def drives_listed(self, optimizer: Optimizer) -> bool:
        return not self._awaited or any(optimizer is each for each in self._optimizers().values())

    def before_first_step(self, optimizer: Optimizer) -> None:
        for name, item in self._items():
            is_bare = items.is_optimizers_state(item) and item["state"]
            is_its_own = is_bare and _sizes(item["param_groups"]) == _sizes(optimizer.param_groups)
            if is_its_own and not optimizer.state and not self._optimizers():
                raise BadValue(
                    f"{name!r} is an optimizer's state_dict(), and the optimizer has not been given it after the "
                    "resume. List the optimizer itself."
                )
        self._look()
        self._give_schedulers(always=False)

    def after_first_step(self) -> None:
        """A scaler that was made after the resume gets its state here, between its step and its update."""
        self._give_scaler()
        self._awaited = {}

    def _give_schedulers(self, *, always: bool) -> None:
        schedulers = list(filter(None, (reference() for reference in self._schedulers)))
        for name, records in self._awaited.pop("schedulers", {}).items():
            optimizer = self._optimizers().get(name)
            for record in records:
                alike = [
                    s for s in schedulers if s.optimizer is optimizer and type(s).__name__ == record["kind"]
                ]
                behind = [s for s in alike if always or self._is_behind(s, record)]
                if not behind:
                    continue
                if len(alike) > 1 or record["state"] is None:
                    raise BadValue(
                        f"A scheduler ({record['kind']}) drives {name!r}, is not listed, and has started again from "
                        f"its beginning. Bring it to its step {record['position']} after resume(), and list it."
                    )
                self._restore(behind[0], record, self._options[name], 0 if always else _position(behind[0]))

    def _is_behind(self, scheduler: LRScheduler, record: dict[str, Any]) -> bool:
        position = _position(scheduler)
        if position >= max(1, record["position"] - 1) or not record["position"]:
            return False
        if record["ahead"] and record["ahead"] == _ahead(scheduler):
            return False  # Its function goes by the script's own step.
        if scheduler in self._at_resume or record["state"] is None:
            return True
        # One that is made later may be the next schedule, and not the saved one.
        saved = record["state"]
        has_ended = any(record["position"] >= saved[key] for key in _LENGTHS if key in saved)
        return not has_ended and repr(_settings(saved)) == repr(_settings(scheduler.state_dict()))

    def _restore(
        self, scheduler: LRScheduler, record: dict[str, Any], options: list[dict[str, Any]], steps: int
    ) -> None:
        """It has taken `steps` since the resume, as when a scaler has skipped the optimizer's."""
        if steps or scheduler not in self._at_resume:  # It has set the rate afresh.
            for group, loaded in zip(scheduler.optimizer.param_groups, options, strict=False):
                group.update(loaded)
        scheduler.load_state_dict(record["state"])
        for _ in range(0 if isinstance(scheduler, ReduceLROnPlateau) else steps):
            scheduler.step()


class _FirstStep:
    """Calls an `Unlisted` around the next optimizer step. torch lets no hook remove itself, so these go quiet."""

    def __init__(self, unlisted: Unlisted) -> None:
        self._unlisted = weakref.ref(unlisted)
        self._is_under_way = False
        self._is_over = False
        for register, hook in (
            (register_optimizer_step_pre_hook, self._before),
            (register_optimizer_step_post_hook, self._after),
        ):
            register(hook)

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        unlisted = None if self._is_over or self._is_under_way else self._unlisted()
        if unlisted and unlisted.drives_listed(optimizer):
            unlisted.before_first_step(optimizer)
            self._is_under_way = True

    def _after(self, *_: object) -> None:
        unlisted = self._unlisted() if self._is_under_way else None
        if unlisted:
            self._is_under_way = False
            self._is_over = True
            unlisted.after_first_step()


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _children(scheduler: object) -> list[LRScheduler]:
    """Those that a SequentialLR, say, steps and saves."""
    values: list[Any] = []
    for value in vars(scheduler).values():
        values += value if isinstance(value, list | tuple) else [value]
    return [value for value in values if isinstance(value, LRScheduler)]


def _position(scheduler: LRScheduler) -> int:
    own = getattr(scheduler, "last_epoch", None)
    return max([0, *map(_position, _children(scheduler))]) if own is None else int(own)


def _ahead(scheduler: LRScheduler) -> list[float]:
    """Samples of the rest of a schedule that is given by functions."""
    if not isinstance(scheduler, LambdaLR):
        return []
    samples = []
    for function in scheduler.lr_lambdas:
        # An object may count its calls.
        for steps in _AHEAD if isinstance(function, types.FunctionType) else ():
            try:
                samples.append(float(function(scheduler.last_epoch + steps)))
            except Exception:  # The schedule ends before that.
                break
    return samples


def _settings(state: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(key, state[key]) for key in sorted(state) if key not in _PROGRESS and not key.startswith("_")]


def _record(scheduler: LRScheduler) -> dict[str, Any]:
    state: Any = scheduler.state_dict()
    try:
        codec.encode(state, "", lambda *_: None)
    except BadValue:  # That matters only if the script does not rebuild it.
        state = None
    kind = type(scheduler).__name__
    return {"kind": kind, "position": _position(scheduler), "ahead": _ahead(scheduler), "state": state}


def _state_of(item: Any) -> Any:
    if isinstance(item, torch.nn.Module) or items.is_merged(item):
        return None
    if isinstance(item, Optimizer):  # It may wrap another.
        return dict(getattr(item, "state", {})), [
            dict(v.state) for v in vars(item).values() if isinstance(v, Optimizer)
        ]
    return item.state_dict() if items.is_stateful(item) else item


def _memory_in(values: Iterable[Any]) -> set[int]:
    return {memory(part) for part in ties.parts(list(values)) if is_dense(part)} - {0}
