"""Finds objects that the script has made and has not shown us."""

import gc
import sys
from typing import Any

_young: list[object] = [sys.modules]  # The collector lists this unless the script has called `gc.freeze`.


def freeze() -> None:
    """`gc.freeze`, for a process that has none of the script's objects yet. Later searches leave these out."""
    gc.freeze()
    _young[0] = []


def instances_of(*bases: type) -> list[Any]:
    """All the objects of these classes in the process. It takes some tens of milliseconds."""
    kinds = list(bases)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    wanted = set(map(id, kinds))  # isinstance would wake lazy modules and proxies.
    objects = gc.get_objects()
    if gc.get_freeze_count() and not any(each is _young[0] for each in objects):
        objects = _with_frozen(objects)
    return [each for each in objects if id(type(each)) in wanted]


def _with_frozen(objects: list[Any]) -> list[Any]:
    """The collector does not list what `gc.freeze` has set aside, so that is reached through references.

    Thawing it would not do, because freezing again would also keep everything made since for ever.
    """
    level = [*objects, sys.modules]
    frame: Any = sys._getframe(2)
    while frame:
        level += frame.f_locals.values()
        frame = frame.f_back
    found: dict[int, Any] = {}
    while level:
        new = {id(each): each for each in filter(gc.is_tracked, level) if id(each) not in found}
        found |= new
        level = gc.get_referents(*new.values())
    return list(found.values())
