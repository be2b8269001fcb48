"""Options such as `--mem-per-task '{memory}'`, whose value differs from item to item."""

from collections.abc import Sequence

from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.text import label, printable
from .. import asking
from .template import Item, Names, Slot, Template, filled, parse_path, values_of


class SizeTemplate:
    """A function of the item, once it is prepared.

    A column that only this uses is no part of the item. So raising a sheet's memory costs no recorded result.
    """

    def __init__(self, option: str, text: str) -> None:
        self.text = text
        self._option = option
        self._flag = f"--{option.replace('_', '-')}"
        self._template: Template = []
        self._values: dict[tuple[str, ...], float] = {}

    def parse(self, names: Names) -> set[str]:
        """Returns the sources that it uses."""
        self._template = parse_path(self.text, names)
        return {part.source for part in self._template if isinstance(part, Slot)}

    def prepare(self, items: Sequence[Item], rows: Sequence[Item]) -> None:
        """Each of the `rows` has all the values of its item, with those that this uses."""
        known: dict[str, float] = {}
        for index, (item, row) in enumerate(zip(items, rows, strict=True)):
            text = filled(self._template, row).strip()
            if text not in known:
                known[text] = self._checked(text, index, item)
            key = tuple(values_of(item))
            self._values[key] = max(known[text], self._values.get(key, 0))

    def __call__(self, item: Item) -> float:
        return self._values[tuple(values_of(item))]

    def _checked(self, text: str, index: int, item: Item) -> float:
        value: str | float = text
        with swallow(ValueError):  # It may be a size with its unit.
            value = float(text)
            value = int(value) if value.is_integer() else value
        try:
            checked: float = asking.checked(self._option, value)
        except BadValue as error:
            _, _, wanted = str(error).rpartition(" cannot be used. ")
            problem = f"{self._flag} gives {text[:100]!r} for item {index} ({label(item)}). {wanted}"
            raise BadValue(printable(problem)) from None
        return checked
