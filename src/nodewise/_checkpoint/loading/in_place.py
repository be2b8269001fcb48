"""Restores plain data in place: the script may refer to anything in it that can change.

A fresh state may have one object or one piece of memory where the saved state had two. The first to need it gets
it, and the other is replaced.
"""

import bisect
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from ..._base.debug import swallow
from ..state import objects, shards, tensors, ties


class _Written:
    """The arrays that have their saved values. Views of one buffer may overlap without beginning at one address."""

    def __init__(self) -> None:
        self._arrays: list[tuple[int, Any, Any]] = []  # by address, each with its user
        self._longest = 0

    def claim(self, array: Any, user: object) -> bool:
        """False if it overlaps what another user has."""
        reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
        start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
        end = start + sum(map(abs, reaches)) + array.itemsize
        first = bisect.bisect(self._arrays, start - self._longest, key=itemgetter(0))
        last = bisect.bisect_left(self._arrays, end, key=itemgetter(0))
        if any(
            owner != user and np.shares_memory(array, other) for _, other, owner in self._arrays[first:last]
        ):
            return False
        bisect.insort(self._arrays, (start, array, user), key=itemgetter(0))
        self._longest = max(self._longest, end - start)
        return True


class InPlace:
    """For all the plain items of one resume, after the `fixed` states have their values."""

    def __init__(self, fixed: Mapping[str, Any], labels: Mapping[int, str]) -> None:
        self._labels = labels  # by `id`, of saved values that shared their memory
        self._owners = ties.owners(fixed)
        self._users: dict[int, object] = {}  # by memory, the label or `id` of the saved value that got it
        self._filled: dict[int, Any] = {}  # by address, the saved value that was first written there
        self._taken: dict[int, tuple[Any, Any]] = {}  # by `id`, live containers and their saved ones
        self._results: dict[int, tuple[Any, Any]] = {}  # by `id`, saved values and what they became
        self._knows_ties = True
        self._written = _Written()
        for part in ties.parts(list(fixed.values())):
            array = _as_array(part)
            if array is not None:
                self._written.claim(array, None)

    def restore_item(self, live: Any, saved: Any, *, knows_ties: bool) -> None:
        """The oldest checkpoints do not say what was tied, and `knows_ties` is false for them."""
        self._knows_ties = knows_ties
        if not knows_ties:
            self._taken.clear()
        self._taken.setdefault(id(live), (live, saved))
        self._results.setdefault(id(saved), (saved, live))
        self._fill(live, saved)

    def _restore(self, live: Any, saved: Any) -> Any:
        """What belongs in the live value's place: itself with the saved contents, or else the saved value."""
        if live is saved or type(saved) in (int, float, str, bool, type(None)):
            return saved
        if type(saved) is tuple:
            return tuple(self._restore_each(live if type(live) is tuple else (), saved))
        if tensors.is_dense(live) and tensors.is_dense(saved):
            result = self._tensor(live, saved)
            if tensors.is_weight(result):  # A weight stays in its place, whatever it was tied to.
                return result
        else:
            result = self._container(live, saved)
        # A saved value that is in several places becomes the same thing in all of them.
        _, first_result = self._results.setdefault(id(saved), (saved, result))
        return first_result

    def _restore_each(self, live: Iterable[Any], saved: Iterable[Any]) -> list[Any]:
        """The saved sequence decides the length."""
        return list(map(self._restore, chain(live, repeat(None)), saved))

    def _container(self, live: Any, saved: Any) -> Any:
        if live is None:
            return self._adopt(saved)
        _, taker = self._taken.setdefault(id(live), (live, saved))
        if taker is not saved:
            return self._adopt(saved)
        if isinstance(live, dict) and isinstance(saved, dict) and type(live) is not type(saved):
            self._fill(live, saved)  # Its tensors stay in use, in a container of the saved type.
            for key in saved:
                saved[key] = live[key]
            return saved
        return live if self._fill(live, saved) else self._adopt(saved)

    def _adopt(self, saved: Any) -> Any:
        """A saved value that is used as it is. Its parts may be tied to ones that were restored in place."""
        inner = objects.contents(saved)
        if isinstance(inner, dict):
            for key in inner:
                inner[key] = self._restore(None, inner[key])
        elif isinstance(inner, list):
            inner[:] = self._restore_each((), inner)
        return saved

    def _tensor(self, live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        is_weight = tensors.is_weight(live)
        if live.shape != saved.shape or (live.dtype != saved.dtype and not is_weight):
            return saved
        label = self._labels.get(id(saved))
        owner = self._owners.get(tensors.memory(live))
        if owner:  # A fixed state has filled this memory already.
            was_shared = label == owner if self._knows_ties else is_weight
            return live if was_shared and tensors.are_equal(live, saved) else saved
        is_free = self._claim(live, saved, label)
        is_writable = 0 not in live.stride() and not live.requires_grad
        if is_weight or (is_free and is_writable):
            shards.local(live).copy_(shards.local(saved))
            return live
        return saved

    def _claim(self, live: torch.Tensor, saved: torch.Tensor, label: str | None) -> bool:
        """Whether the saved tensor may have the live one's memory. Tensors that were tied may share it."""
        memory = tensors.memory(live)
        if not memory:
            return True
        earlier = self._filled.setdefault(tensors.address(live), saved)
        if not self._knows_ties:
            return earlier is saved
        user = label or id(saved)
        if self._users.setdefault(memory, user) != user:
            return False
        array = _as_array(live)
        if array is not None and not self._written.claim(array, user):
            return False
        if earlier is saved or earlier.shape != saved.shape:
            return True
        # Two views that were saved with different values cannot both be these very elements.
        return bool(label) and tensors.are_equal(earlier, saved)

    def _fill(self, live: Any, saved: Any) -> bool:
        """Give a container the saved contents, if it can hold them."""
        if isinstance(live, dict) and isinstance(saved, dict):
            values = {key: self._restore(live.get(key), value) for key, value in saved.items()}
            live.clear()
            for key, value in values.items():  # A Counter would take update() as adding.
                live[key] = value
            if isinstance(live, defaultdict) and isinstance(saved, defaultdict):
                live.default_factory = saved.default_factory
        elif isinstance(live, list) and isinstance(saved, list):
            live[:] = self._restore_each(live, saved)
        elif type(live) is not type(saved):
            return False
        elif isinstance(live, objects.NAMESPACES):
            self._fill(vars(live), vars(saved))
        elif type(live) in objects.KINDS and objects.variety(live) == objects.variety(saved):
            objects.set_state(live, objects.state_of(saved))
        elif type(live) is set:
            live.clear()
            live.update(saved)
        elif type(live) is deque and live.maxlen == saved.maxlen:
            live.clear()
            live.extend(self._restore_each((), saved))
        elif type(live) is np.ndarray and (live.shape, live.dtype) == (saved.shape, saved.dtype):
            return self._array(live, saved)
        else:
            return False
        return True

    def _array(self, live: Any, saved: Any) -> bool:
        address = live.ctypes.data if live.size else 0
        if address in self._owners:
            return self._labels.get(id(saved), "").startswith(ties.VIEW) and bool(np.array_equal(live, saved))
        if address and self._filled.setdefault(address, saved) is not saved:
            return bool(np.array_equal(live, saved))  # It is a view of what already has its values.
        if address and not self._written.claim(live, id(saved)):
            return bool(np.array_equal(live, saved))
        if live.flags.writeable:
            np.copyto(live, saved)
        return bool(live.flags.writeable)


def _as_array(value: Any) -> Any:
    """A tensor whose memory NumPy shares, as an array. Such memory cannot be resized."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) and tensors.is_dense(value) and value.is_cpu:
        with swallow(TypeError, RuntimeError):  # NumPy lacks its type.
            if value.numel() and not value.untyped_storage().resizable():
                return value.detach().numpy()
    return None
