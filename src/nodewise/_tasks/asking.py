"""What a user asks for each task, checked: the same for all, or by a function of the item."""

import math
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from .._base.arguments import seconds, whole_number
from .._base.errors import BadValue
from .._base.text import error_line, label, printable
from .messages import Size

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([KMGT])(?:I?B)?", re.IGNORECASE)
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_LEAST_MEMORY = 1 << 20  # A smaller number was probably meant in megabytes, as Slurm would take it.
_MOST_KNOWN = 10_000

# The options that may be functions, each with its field of `Size`.
FIELDS = {
    "gpus_per_task": "gpus",
    "cpus_per_task": "cpus",
    "mem_per_task": "memory",
    "task_timeout": "timeout",
}


def checked(option: str, value: Any) -> Any:
    """One value of one of those options. Memory is then in bytes."""
    if option == "task_timeout":
        return seconds(value, option, positive=True, endless=True)
    if option != "mem_per_task":
        return whole_number(value, option, 0 if option == "gpus_per_task" else 1)
    found = _SIZE.fullmatch(value.strip()) if isinstance(value, str) else None
    if found:
        number, unit = found.groups()
        count = int(float(number) * _UNITS[unit.upper()])
        if count >= _LEAST_MEMORY:
            return count
    wanted = 'a size of at least 1 MiB with its unit, such as "8G" or "500M"'
    return whole_number(value, option, _LEAST_MEMORY, wanted=wanted)


class ItemSizes:
    """Gives each item's size, from what all tasks have in `common` and the options that are `functions`."""

    def __init__(self, common: Size, functions: Mapping[str, Callable[[Any], Any]]) -> None:
        self._common = common
        self._functions = functions
        self._known: dict[Size, Size] = {}  # Millions of items share a few sizes.

    def __call__(self, index: int, item: Any) -> Size:
        own = {FIELDS[option]: self._value(option, index, item) for option in self._functions}
        size = self._common._replace(**own)
        if len(self._known) < _MOST_KNOWN:
            return self._known.setdefault(size, size)
        return self._known.get(size, size)

    def _value(self, option: str, index: int, item: Any) -> Any:
        try:
            value = self._functions[option](item)
        except BadValue as error:
            raise BadValue(printable(f"For item {index} ({label(item)}), {error}")) from None
        except Exception as error:
            problem = f"{option} failed on item {index} ({label(item)}): {error_line(error)}"
            raise BadValue(printable(problem)) from error
        if value is None:
            return 0
        # Arithmetic gives floats, and so does a data frame's column.
        is_float = isinstance(value, Real) and not hasattr(value, "__index__") and math.isfinite(value)
        if is_float and (option == "mem_per_task" or value == int(value)):
            value = math.ceil(value)
        try:
            return checked(option, value)
        except BadValue as error:
            raise BadValue(printable(f"For item {index} ({label(item)}), {error}")) from None
