"""A script's own classes, as a worker holds them. They travel by value, and each work has its own copies.

cloudpickle keeps one copy of such a class in a process, and sets its attributes whenever a pickle of it is loaded.
So a map that shares an executor's workers would see the values of whichever map or future came last. The private
name of cloudpickle's that prevents this is used in this module alone.
"""

import importlib
import pickle
import weakref
from collections.abc import MutableMapping
from typing import Any

from .._base.features import Feature

_REGISTRY = "_DYNAMIC_CLASS_TRACKER_BY_ID"  # cloudpickle's table of the classes that it has loaded


def _cloudpickle() -> Any:
    return importlib.import_module("cloudpickle.cloudpickle")


OWN_COPIES = Feature(
    "cloudpickle",
    "maps and futures that run at once on an executor share the attributes of the script's classes",
    probe=lambda: hasattr(_cloudpickle(), _REGISTRY),
)

_work = 0  # The number of the work that this process is serving. A worker loads work 0 first.
_registries: dict[int, MutableMapping[str, type]] = {}  # Those of the other works.
_rebuilt: dict[int, dict[bytes, Any]] = {}  # For each work, the classes of its items, by their pickles.


def rebuild(data: bytes) -> Any:
    """What stands in an item's pickle in the place of a script's class, which is loaded once for each map."""
    classes = _rebuilt.setdefault(_work, {})
    if data not in classes:
        classes[data] = pickle.loads(data)
    return classes[data]


def switch_to(work: int) -> None:
    """The classes that are loaded from here on are this work's. A plain map's worker never has to switch."""
    global _work
    if work == _work:
        return
    if OWN_COPIES.is_on():
        _registries[_work] = getattr(_cloudpickle(), _REGISTRY)
        setattr(_cloudpickle(), _REGISTRY, _registries.pop(work, weakref.WeakValueDictionary()))
    _work = work


def forget(work: int) -> None:
    if work == _work:
        switch_to(0)
    _registries.pop(work, None)
    _rebuilt.pop(work, None)
