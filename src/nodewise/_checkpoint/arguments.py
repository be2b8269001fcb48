"""Checks what users give to `Checkpoints`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._base.arguments import unusable, whole_number
from .._base.errors import BadValue
from .._base.text import printable
from .storage import credentials
from .storage.disk import Disk
from .storage.remote import is_url, locate
from .storage.store import Store


def folder(value: Any) -> Path:
    store = None if is_url(value) else locate(value, "nw.Checkpoints")
    if not isinstance(store, Disk):
        url = credentials.shown(os.fsdecode(value))
        raise BadValue(
            f"nw.Checkpoints was given the URL {url!r}. Give a folder on a mounted filesystem, and the URL as "
            "mirror=."
        )
    return store.folder


def mirror(value: Any, folder: Path) -> Store | None:
    if value is None:
        return None
    store = locate(value, "mirror", was_literal=False)
    if isinstance(store, Disk) and Path(store.address()).is_relative_to(os.path.realpath(folder)):
        raise BadValue(
            printable(f"The mirror {store} is in the folder {folder}. Give it a place of its own.")
        )
    return store


def step(value: Any) -> int | str | None:
    if value is None or (isinstance(value, str) and value == "best"):
        return value
    return whole_number(value, "step", 0, wanted='a step, "best", or None for the newest')


def only(value: Any) -> list[str] | None:
    if value is None:
        return None
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise unusable("only", value, 'the names of items, such as ["model"]')
    return list(dict.fromkeys(names))


def best(value: object) -> tuple[str, str] | None:
    match value:
        case None:
            return None
        case (str(metric), "min" | "max" as mode):
            return metric, mode
    raise unusable("best", value, 'a metric and "min" or "max": ("val_loss", "min")')


def metrics(values: object) -> dict[str, float]:
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise unusable("metrics", values, 'a dict, such as {"val_loss": 0.5}')
    floats = {}
    for name, value in values.items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            floats[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise BadValue(f"metrics has {name!r}: {value!r:.80}. Give each a name and one number.") from None
    return floats
