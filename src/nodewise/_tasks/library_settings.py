"""The settings by which a script chooses the precision of a library's numbers. A worker would have the defaults."""

import importlib
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .._base.debug import swallow


class _Setting(NamedTuple):
    name: str  # Journals store it, and the user reads it.
    default: Any
    get: Callable[[ModuleType], Any]
    set: Callable[[ModuleType, Any], object]


def _set_decimal(decimal: ModuleType, value: tuple[int, str]) -> None:
    context = decimal.getcontext()
    context.prec, context.rounding = value


_BY_LIBRARY = {
    "decimal": _Setting(
        "decimal's precision or rounding",
        (28, "ROUND_HALF_EVEN"),
        lambda decimal: (decimal.getcontext().prec, decimal.getcontext().rounding),
        _set_decimal,
    ),
    "mpmath": _Setting(
        "mpmath's precision",
        53,
        operator.attrgetter("mp.prec"),
        lambda mpmath, bits: setattr(mpmath.mp, "prec", bits),
    ),
    "torch": _Setting(
        "torch's default dtype",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
}

_in_use: dict[str, Any] = {}  # In a worker, the settings that it was last given.


def chosen() -> dict[str, Any]:
    """By library, those that this thread has changed from their defaults."""
    found = {}
    for library, setting in _BY_LIBRARY.items():
        if library in sys.modules:
            # It is being imported, or is a module of the user's with that name.
            with swallow(AttributeError):
                value = setting.get(sys.modules[library])
                if value != setting.default:
                    found[library] = value
    return found


def by_name() -> dict[str, Any]:
    """All of them, since a change from the default or back to it counts too."""
    values = chosen()
    return {setting.name: values.get(library, setting.default) for library, setting in _BY_LIBRARY.items()}


def use(wanted: dict[str, Any]) -> None:
    """Only those are set that the caller has changed since the last time, so that a choice of `setup` stands."""
    if wanted == _in_use:
        return
    for library, setting in _BY_LIBRARY.items():
        if wanted.get(library) != _in_use.get(library):
            with swallow(ImportError):  # Then no task uses it.
                setting.set(importlib.import_module(library), wanted.get(library, setting.default))
    _in_use.clear()
    _in_use.update(wanted)
