"""Which parts of the plain data are one object, or share memory, so that they come back so and no others do.

A part is known by its number in a walk over its item. Parts that are tied get the same label.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from . import objects, tensors

_MUTABLE = (dict, list, set, deque, np.ndarray, *objects.KINDS)
VIEW = "view:"  # begins the label of an array whose memory is a fixed tensor's
_ATOMS = {int, float, str, bool, type(None)}


class _Place(NamedTuple):
    """It is equal for parts that are tied."""

    is_tensor: bool
    address: int  # of a tensor's storage or an array's first element, and 0 for what has neither
    identity: int  # It is 0 for a tensor with an address, since all views of one storage are tied.


def _place_of(part: Any) -> _Place:
    if isinstance(part, torch.Tensor):
        address = tensors.memory(part)
        return _Place(True, address, 0 if address else id(part))
    address = part.ctypes.data if isinstance(part, np.ndarray) else 0
    return _Place(False, address, id(part))


def _is_part(value: Any) -> bool:
    return isinstance(value, _MUTABLE) or tensors.is_dense(value)


def _children(value: Any) -> Any:
    if isinstance(value, objects.NAMESPACES):
        return vars(value).values()
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | deque) else ()


def parts(value: Any) -> Iterator[Any]:
    """The tensors and all else that can change in place, parents first."""
    if _is_part(value):
        yield value
    for child in _children(value):
        if type(child) not in _ATOMS:
            yield from parts(child)


def find(loose: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, list[list[Any]]]:
    """For each `loose` state, pairs of a part's number and label. Memory of a `fixed` state gets that one's name."""
    # For each place, this has its users, as a state's name and a part's number.
    places: dict[_Place, list[tuple[str, int]]] = {}
    for name, state in loose.items():
        for number, part in enumerate(parts(state)):
            places.setdefault(_place_of(part), []).append((name, number))
    owned = owners(fixed) if any(place.address for place in places) else {}
    ties: dict[str, list[list[Any]]] = {name: [] for name in loose}
    for place, users in places.items():
        owner = owned.get(place.address)
        if not owner and len(users) == 1:
            continue
        first_name, first_number = users[0]
        label = f"{first_name}/{first_number}"
        if owner:
            label = owner if place.is_tensor else f"{VIEW}{label}"
        for name, number in users:
            ties[name].append([number, label])
    return ties


def owners(fixed: Mapping[str, Any]) -> dict[int, str]:
    """The first of these states that uses each piece of memory, and each tensor's address in it."""
    owned: dict[int, str] = {}
    for name in sorted(fixed):
        for part in filter(tensors.is_dense, parts(fixed[name])):
            owned.setdefault(tensors.memory(part), name)
            owned.setdefault(tensors.address(part), name)
    owned.pop(0, None)
    return owned


def relink(value: Any, ties: list[list[Any]], first: dict[str, Any], labels: dict[int, str]) -> Any:
    """The loaded value, with its tied containers made one again.

    `first` has the first part that was seen with each label, in any item. `labels` gets the label of each tensor and
    array, by `id`. Tensors are left as they are, because tied ones may be different views.
    """
    if not ties:
        return value
    label_of = {number: str(label) for number, label in ties}
    numbers = itertools.count()

    def visit(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(visit, part))
        if not _is_part(part):
            return part
        label = label_of.get(next(numbers))
        container = objects.contents(part)
        for key in _keys(container):
            container[key] = visit(container[key])
        if not label:
            return part
        if isinstance(part, torch.Tensor | np.ndarray):
            labels[id(part)] = label
        return part if isinstance(part, torch.Tensor) else first.setdefault(label, part)

    return visit(value)


def _keys(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(container)
    if isinstance(container, list | deque):
        return list(range(len(container)))
    return []
