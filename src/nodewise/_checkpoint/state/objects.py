"""Objects that have no `state_dict`, and are stored as a dict all the same: namespaces and random generators."""

import argparse
import random
import types
from typing import Any

import numpy as np
import torch

from ..._devices import accelerators

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
KINDS: dict[type, str] = {
    argparse.Namespace: "argparse.Namespace",
    types.SimpleNamespace: "types.SimpleNamespace",
    random.Random: "random.Random",
    np.random.Generator: "numpy.Generator",
    np.random.RandomState: "numpy.RandomState",
    torch.Generator: "torch.Generator",
}
_MAKERS: dict[str, Any] = {name: kind for kind, name in KINDS.items()}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def contents(value: Any) -> Any:
    """A namespace's own dict. Anything else is returned as it is."""
    return vars(value) if isinstance(value, NAMESPACES) else value


def state_of(value: Any) -> dict[str, Any]:
    if isinstance(value, random.Random):
        version, words, gauss = value.getstate()
        return {"version": version, "words": np.array(words, dtype=np.uint32), "gauss": gauss}
    if isinstance(value, np.random.Generator):
        return dict(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return dict(value.get_state(legacy=False))
    if isinstance(value, torch.Generator):
        return {"device": value.device.type, "state": value.get_state().numpy()}
    return dict(vars(value))


def variety(value: Any) -> str | None:
    """A generator takes only the state of one with the same algorithm."""
    if type(value) not in KINDS or isinstance(value, NAMESPACES):
        return None
    return variety_in(state_of(value))


def variety_in(state: dict[str, Any]) -> str | None:
    return state.get("bit_generator") or state.get("device")


def is_storable(value: Any) -> bool:
    """NumPy's generators are not, if their algorithm comes from another library."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return variety(value) in _BIT_GENERATORS
    return True


def make(kind: str, state: dict[str, Any]) -> Any:
    maker = _MAKERS[kind]
    if maker is torch.Generator:
        if not accelerators.of_type(state["device"]).count():
            return state["state"]  # The rest can still be read on a machine without that device.
        value = maker(state["device"])
    elif maker in (np.random.Generator, np.random.RandomState):
        value = maker(_BIT_GENERATORS[state["bit_generator"]]())
    else:
        value = maker()
    set_state(value, state)
    return value


def set_state(value: Any, state: dict[str, Any]) -> None:
    if isinstance(value, random.Random):
        value.setstate((state["version"], tuple(state["words"].tolist()), state["gauss"]))
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, torch.Generator):
        value.set_state(torch.from_numpy(state["state"]))
    else:
        vars(value).update(state)
