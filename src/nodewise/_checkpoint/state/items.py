"""The kinds of thing that a checkpoint can name, and how each gives its state and takes it back."""

import copy
import inspect
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.swa_utils import SWALR

from ..._base.errors import BadValue
from ..._devices import torch_private
from . import codec, misfits, objects, optimizers, shards
from .codec import Node
from .tensors import address, is_dense, view

# The items that a save adds by itself: gradients that no step has used, and small facts about the run.
GRADIENTS, EXTRAS = ".gradients", ".extras"

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def check(state: object, per_rank: object) -> None:
    """Raise unless everything in these arguments can be restored in place."""
    for argument, items in ("state", state), ("per_rank", per_rank):
        if not isinstance(items, Mapping):
            raise BadValue(
                f'{argument} is a {type(items).__name__}. Give a dict, such as {{"model": model}}.'
            )
        for name, item in items.items():
            if not isinstance(name, str):
                raise BadValue(f"{argument} has the name {name!r}. Names must be strings.")
            if name in (GRADIENTS, EXTRAS):
                raise BadValue(f"{argument} has the name {name!r}, which nodewise uses itself. Give another.")
            problem = _why_not_callable(item) if is_stateful(item) else _why_not_in_place(item)
            if problem:
                raise BadValue(f"{argument}[{name!r}] is {problem}")


def _why_not_callable(item: Any) -> str | None:
    if isinstance(item, torch.nn.Module | Optimizer):
        return None
    try:
        inspect.signature(item.state_dict).bind()
    except TypeError:
        return (
            f"a {type(item).__name__}, whose state_dict() needs arguments. For a streaming dataset, list its loader "
            "in its place. Otherwise wrap it in an object whose state_dict() gives them."
        )
    except ValueError:  # A native method may have no signature.
        return None
    return None


def _why_not_in_place(item: object) -> str | None:
    if isinstance(item, torch.utils.data.DataLoader):
        return (
            "a DataLoader, which has no state. Use nw.prepare(loader), or nw.prepare(loader, split=False) if it "
            "already gives each rank its own share."
        )
    if isinstance(item, torch.Tensor) and item.layout is not torch.strided:
        return "a sparse tensor, which cannot be restored in place. Put it in a dict."
    if isinstance(item, torch.Tensor | dict | list) or type(item) in objects.KINDS:
        return None
    return (
        f"a {type(item).__name__}, which cannot be restored in place. Put plain values in a dict, and give other "
        "objects state_dict() and load_state_dict()."
    )


def is_stateful(item: object) -> bool:
    return callable(getattr(item, "state_dict", None)) and callable(getattr(item, "load_state_dict", None))


def is_plain(item: object) -> bool:
    return not is_stateful(item) and not isinstance(item, torch.Tensor)


def is_optimizers_state(item: object) -> bool:
    return isinstance(item, dict) and set(item) == {"state", "param_groups"}


def is_merged(item: object) -> bool:
    """Whether it is a prepared loader, which makes one state of all ranks' and takes that on any world size."""
    return callable(getattr(item, "_merge_states", None))


def parameter_names(live: Iterable["StateItem"]) -> dict[int, str]:
    """By `id`, each parameter's path in the modules among these. The least, if it has several."""
    names: dict[int, str] = {}
    for each in live:
        for key, parameter in each.parameters:
            path = f"{each.name}/{key}"
            names[id(parameter)] = min(path, names.get(id(parameter), path))
    return names


class StateItem:
    """An item and its present state, whose tensors are the item's own and not copies."""

    def __init__(self, name: str, item: Any, state: Any = None) -> None:
        """`state` is given for an item whose state was gathered from all ranks."""
        self.name = name
        self.item = item
        self.is_plain = is_plain(item)
        self.buffers: set[int] = set()  # their addresses
        self.parameters: list[tuple[str, torch.Tensor]] = []
        self.resizable: set[str] = set()  # the keys of buffers whose module may take another shape
        if state is None and is_stateful(item):
            state = _state_of(name, item)
        self.is_module = isinstance(item, torch.nn.Module) and isinstance(state, dict)
        self.is_optimizer = isinstance(item, Optimizer) and {"state", "param_groups"} <= set(state)
        self._own = state if is_stateful(item) else item  # under the keys that the item itself gave
        self.state = self._unwrapped(item) if self.is_module else self._own

    def _unwrapped(self, model: torch.nn.Module) -> dict[str, Any]:
        """The state under the keys that it would have without DDP and the like. Finds its tensors too."""
        modules = dict(model.named_modules(remove_duplicate=False))
        wrapped = {path for path in modules if _is_wrapped(path, modules)}

        def plain(key: str) -> str:
            if not wrapped:
                return key
            parts = key.split(".")
            kept = (part for n, part in enumerate(parts, 1) if ".".join(parts[:n]) not in wrapped)
            return ".".join(part for part in kept if part not in optimizers.WRAPPED_CHILDREN)

        # torch's own methods are called, because a model's class may have changed what its own ones list.
        for key, parameter in torch.nn.Module.named_parameters(model, remove_duplicate=False):
            self.parameters.append((plain(key), parameter))
        for key, buffer in torch.nn.Module.named_buffers(model, remove_duplicate=False):
            if torch.nn.parameter.is_lazy(buffer):
                continue
            self.buffers.add(address(buffer))
            owner = modules.get(key.rpartition(".")[0], model)
            # A quantization observer starts out with empty ones.
            if torch_private.may_see_state_first(owner):
                self.resizable.add(plain(key))
        return {plain(key): value for key, value in self._own.items()}

    def encode(self, store: codec.Store, names: Mapping[int, str]) -> Node:
        """The item's entry in a stored document. `names` is from `parameter_names`."""
        # A dict is restored in place, so its own class does not matter.
        state = dict(self.state) if self.is_plain and isinstance(self.item, dict) else self.state
        entry = {"value": codec.encode(state, self.name, store)}
        if self.is_optimizer:
            entry |= {"parameters": optimizers.shapes(self.item), "names": optimizers.names(self.item, names)}
        return entry

    def misfit(self, entry: Node, *, casts: bool) -> str | None:
        """How the stored entry fails to fit this item, if it does."""
        node = entry["value"]
        if isinstance(self.item, torch.Tensor):
            return misfits.of_tensor("it", node, self.item, casts)
        if self.is_plain:
            return misfits.of_plain(node, self.item, self.name, casts)
        if self.is_module:
            return misfits.of_module(node, self.state, self.resizable, casts)
        if isinstance(self.item, torch.optim.lr_scheduler.LRScheduler):
            return misfits.of_scheduler(node, self.state)
        return optimizers.misfit(self.item, entry) if self.is_optimizer else None

    def template(self) -> Any:
        """The live value to place each stored tensor like. A fresh optimizer's go like their parameters."""
        copied = self._copied_into()
        if copied:  # These are loaded on the CPU, so that a GPU need not hold the model twice.
            stand_in = torch.empty((), device="cpu")
            return self.state | {key: stand_in.expand(self.state[key].shape) for key in copied}
        if optimizers.is_zero(self.item):  # It takes the whole on the CPU, and moves only its own part.
            return None
        if not self.is_optimizer:
            return self.state
        parameters = optimizers.by_index(self.item, self.state)
        return {**self.state, "state": {index: _Everywhere(parameter) for index, parameter in parameters}}

    def owns_memory(self) -> bool:
        """Whether its tensors stay where they are through a resume. An optimizer gets new ones."""
        return not (self.is_plain or self.is_optimizer)

    def is_rigid(self) -> bool:
        """Whether its tensors' names and shapes are fixed, so that another rank's other ones would not load."""
        return isinstance(self.item, torch.Tensor | torch.nn.Module | Optimizer)

    def direct_targets(self, node: Node) -> list[tuple[Node, torch.Tensor]] | None:
        """Each stored tensor with the live one to read it into, if loading would do no more than that."""
        if isinstance(self.item, torch.Tensor):
            return [(node, self.item)]
        if not self.is_module or not all(map(_loads_plainly, self.item.modules())):
            return None
        if len(self._own_keys()) < len(self.state):
            return None
        saved = codec.entries(node)
        return [(saved[key], tensor) for key, tensor in self.state.items()]

    def _own_keys(self) -> set[str]:
        """Those of the module's own tensors: a state_dict() may also give copies, or converted values."""
        own = {view(t) for t in (*self.item.parameters(), *self.item.buffers()) if is_dense(t)}
        return {key for key, value in self.state.items() if is_dense(value) and view(value) in own}

    def _copied_into(self) -> set[str]:
        """The keys of a module's tensors that its load_state_dict() takes from any device."""
        if not self.is_module or type(self.item).load_state_dict is not torch.nn.Module.load_state_dict:
            return set()
        return {key for key in self._own_keys() - self.resizable if not shards.is_sharded(self.state[key])}

    def backup(self) -> Any:
        """What `load` needs to put a stateful item back as it is now."""
        # An optimizer takes new tensors and leaves its old ones as they are.
        if self._is_plain_optimizer():
            return self.state
        copied = self._copied_into()
        if not copied:
            return _copied(self.state)
        backup = {}
        for key, value in self.state.items():
            backup[key] = value.to("cpu", copy=True) if key in copied else _copied(value)
        return backup

    def load(self, state: Any) -> None:
        if optimizers.is_zero(self.item):
            self.item.optim.state.clear()
        if self.is_module:
            values = [state[key] for key in self.state]
            state = OrderedDict(zip(self._own, values, strict=True))
            torch_private.set_layer_versions(state, torch_private.layer_versions(self._own))
        try:
            if self._is_plain_optimizer():
                state = optimizers.quick_to_load(state)
            self.item.load_state_dict(state)
        except Exception as error:
            error.add_note(f"This came from the load_state_dict() of {self.name!r}, for a checkpoint.")
            raise
        if self._is_plain_optimizer():
            optimizers.undo_casts(self.item, self.state, state["state"])

    def _is_plain_optimizer(self) -> bool:
        return self.is_optimizer and type(self.item).load_state_dict is Optimizer.load_state_dict


class _Everywhere(dict[Any, Any]):
    """Stands for a dict that has a parameter under every key but "step"."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self, key: Any, default: Any = None) -> Any:
        # A scalar parameter has the shape of its count of steps, which must go where it was saved from.
        return default if key == "step" else self._value


def _state_of(name: str, item: Any) -> Any:
    try:
        state = optimizers.own_part(item) if optimizers.is_zero(item) else item.state_dict()
    except Exception as error:
        error.add_note(f"This came from the state_dict() of {name!r}, for a checkpoint.")
        raise
    if isinstance(item, SWALR):  # Older releases of torch put its method into its state.
        return {key: value for key, value in state.items() if key != "anneal_func"}
    return state


def _is_wrapped(path: str, modules: Mapping[str, torch.nn.Module]) -> bool:
    """Whether the module at this path is the one that DDP, torch.compile or activation checkpointing holds."""
    parent, _, name = path.rpartition(".")
    if name == "module":
        return isinstance(modules.get(parent), _WRAPPERS)
    return name in optimizers.WRAPPED_CHILDREN


def _loads_plainly(module: torch.nn.Module) -> bool:
    kind = type(module)
    return (
        kind.load_state_dict is torch.nn.Module.load_state_dict
        and kind.set_extra_state is torch.nn.Module.set_extra_state
        and not torch_private.may_see_state_first(module)
        and not torch_private.may_act_after_loading(module)
    )


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if torch.nn.parameter.is_lazy(value) else value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key in value:
            twin[key] = _copied(value[key])
        return twin
    return copy.copy(value) if isinstance(value, np.ndarray | set | deque) else value
