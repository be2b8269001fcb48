"""One item as a JSON tree and the tensors that it refers to, and what the ranks compare about it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from ..state import shards
from ..state.codec import Node, unsavable
from ..state.items import StateItem
from ..state.places import Place
from ..state.tensor_file import STORABLE, dtype_name
from ..state.tensors import bits, digest, is_dense

_SAMPLED = 64  # elements of each tensor
_EXTRA_STATE = "_extra_state"  # the key of what a module's get_extra_state() gives


class ItemDigests(NamedTuple):
    names: int  # those of its parameters
    place: Place
    layout: int  # the tensors' names, types and shapes
    weights: int  # the values of the parameters that are whole on each rank
    coordinates: int  # which chunks of its sharded tensors this rank holds
    chunks: int  # their values
    rest: int  # all else but a module's buffers
    is_rigid: bool  # whether a replica must have the same layout


class EncodedItem:
    def __init__(self, live: StateItem, taken: set[str], names: Mapping[int, str]) -> None:
        self.live = live
        self._taken = taken  # the keys that are in use in this item's files
        # By a tensor's identity. The tensor is held too, so that no other can get that identity.
        self._references: dict[object, tuple[Node, torch.Tensor]] = {}
        self.sharded: dict[str, Any] = {}
        self.replicated: dict[str, torch.Tensor] = {}
        self.plain: dict[str, torch.Tensor] = {}  # buffers, and parts of plain values
        self.addresses: dict[str, int] = {}  # of all but the plain ones
        self.loose_parameters: dict[str, bool] = {}  # those given as they are, and whether each is trained
        self.entry = live.encode(self._store, names)

    def _store(self, path: str, tensor: torch.Tensor, plain: bool) -> Node:
        # The usual tensor takes the short way: this runs for each one, while training waits.
        is_usual = type(tensor) is torch.Tensor and tensor.dtype in STORABLE
        if is_usual and not tensor.is_meta and not tensor.is_nested:
            is_sharded = False
            held = tensor
        else:
            is_sharded = _is_storable_shard(path, tensor)
            held = shards.local(tensor)
        # Tied weights are stored once.
        start = held.data_ptr()
        if is_sharded:
            identity = shards.identity(tensor)
        elif start:
            identity = (
                start,
                held.dtype,
                held.shape,
                held.stride(),
                held.device,
                held.is_conj(),
                held.is_neg(),
            )
        else:  # An empty tensor has no address.
            identity = id(tensor)
        if identity in self._references:
            reference, _ = self._references[identity]
            return reference
        key = self._free_key(path)
        reference = {"type": "tensor", "key": key, "dtype": dtype_name(held.dtype), "shape": [*tensor.shape]}
        if not held.is_cpu:
            reference["device"] = held.device.type
        if is_sharded:
            reference["split"] = shards.split_dims(tensor)
        self._references[identity] = reference, tensor
        is_plain = plain or start in self.live.buffers or (self.live.is_module and _EXTRA_STATE in path)
        if not is_plain:
            self.addresses[key] = start
        if type(tensor) is torch.nn.Parameter or (tensor.requires_grad and tensor.is_leaf):
            self.loose_parameters[key] = tensor.requires_grad
        if is_sharded and not shards.is_whole_everywhere(tensor):
            self.sharded[key] = tensor
        elif is_plain:
            self.plain[key] = held
        else:
            self.replicated[key] = held
        return reference

    def _free_key(self, path: str) -> str:
        key = path
        while key in self._taken:
            key += "#"
        self._taken.add(key)
        return key

    def weight_keys(self, parameters: Collection[int]) -> set[str]:
        """Those of the parameters that are whole on each rank. `parameters` has the addresses of the known ones."""
        if self.live.is_module:
            return set(self.replicated)
        known = {key for key, start in self.addresses.items() if start and start in parameters}
        return (known | set(self.loose_parameters)) & set(self.replicated)

    def rename(self, keys: Mapping[str, str]) -> None:
        for reference, _ in self._references.values():
            reference["key"] = keys[reference["key"]]
        for table in self.sharded, self.replicated, self.plain, self.addresses, self.loose_parameters:
            renamed: dict[str, Any] = {keys[key]: value for key, value in table.items()}
            table.clear()
            table.update(renamed)

    def digests(
        self, parameters: Collection[int], place: Place, world_size: int, *, thorough: bool
    ) -> ItemDigests:
        """It samples every tensor. It also adds up all the elements of those on a GPU, and if `thorough` of all.

        It is always thorough where a difference is no fault, because each rank must then get its own back.
        """
        live = self.live
        keys = sorted(self.replicated)
        layout = [(key, self.replicated[key].dtype, *self.replicated[key].shape) for key in keys]
        layout += [(key, t.dtype, *t.shape, t.placements) for key, t in sorted(self.sharded.items())]
        if live.is_module and live.buffers:
            fixed = [(key, t) for key, t in live.state.items() if is_dense(t) and key not in live.resizable]
            layout += sorted((key, t.dtype, *t.shape) for key, t in fixed)
        arrays = [tensor for tensor in self.plain.values() if tensor.data_ptr() not in live.buffers]
        tree = None if live.is_module else self.entry
        weights = self.weight_keys(parameters)
        kinds = {(id(t.device_mesh), t.placements): t for _, t in sorted(self.sharded.items())}.values()
        is_partial = bool(place.stages) or any(t.device_mesh.size() < world_size for t in kinds)
        has_twins = is_partial or any(how.is_replicate() for t in kinds for how in t.placements)
        thorough = thorough or is_partial
        chunks = (self.sharded[key] for key in sorted(self.sharded) if has_twins)
        others = (self.replicated[key] for key in keys if key not in weights)
        rest = sample(others, thorough=thorough or not live.is_optimizer)
        if live.is_module:
            names: object = sorted(key for key, _ in live.parameters)
        else:
            names = self.entry["names"] if live.is_optimizer else sorted(weights | set(self.sharded))
        return ItemDigests(
            names=digest(names),
            place=place,
            layout=digest(layout),
            weights=sample((self.replicated[key] for key in sorted(weights)), thorough=thorough),
            coordinates=digest([shards.coordinates(tensor) for tensor in kinds]),
            chunks=sample(chunks, thorough=thorough),
            rest=digest((tree, rest, sample(arrays, thorough=True))),
            is_rigid=live.is_rigid(),
        )


def sample(tensors: Iterable[torch.Tensor], *, thorough: bool) -> int:
    # Samples are joined on their device, so that it is waited for only once.
    samples: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        row = bits(tensor)
        found = samples.setdefault((row.dtype, row.device), [])
        stride = (len(row) // _SAMPLED) | 1  # An even one could meet the same few columns in every row.
        found.append(row[::stride])
        if thorough or not row.is_cpu:
            found.append(row.sum(0, keepdim=True, dtype=row.dtype))
    total = xxhash.xxh3_64()
    for found in samples.values():
        total.update(torch.cat(found).cpu().numpy().tobytes())
    return total.intdigest()


def _is_storable_shard(path: str, tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor. Raises if it cannot be stored at all."""
    if torch.nn.parameter.is_lazy(tensor):
        raise unsavable(path, "a lazy parameter with no values yet", "Run the model once first.")
    is_sharded = shards.is_sharded(tensor)
    if is_sharded and shards.is_partial(tensor):
        raise unsavable(path, "a DTensor that awaits a reduction", "Call redistribute() on it first.")
    held = shards.local(tensor)
    if type(held).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or held.is_nested:
        kind = "nested tensor" if held.is_nested else type(held).__name__
        raise unsavable(path, f"a {kind}", "Give its plain tensors in a state_dict().")
    if held.dtype not in STORABLE:
        raise unsavable(path, f"a tensor of type {held.dtype}", "Convert it, or view it as torch.uint8.")
    if held.is_meta:
        raise unsavable(path, "on the meta device, which holds no values", "Call to_empty() first.")
    return is_sharded
