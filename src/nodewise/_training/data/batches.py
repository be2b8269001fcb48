"""What is done with samples and batches of any shape: moving, comparing and gathering them."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash

from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._collective import session
from ..._collective.protocol.rounds import to_all
from ..reduce import placed


def to_device(value: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    """Move the tensors in a batch, and keep its shape and types."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=non_blocking)
    if callable(getattr(type(value), "to", None)):  # such as a PackedSequence, or a tokenizer's output
        moved = value.to(device)
        return value if moved is None else moved
    move = functools.partial(to_device, device=device, non_blocking=non_blocking)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update({key: move(item) for key, item in value.items()})
        return mapping
    if isinstance(value, list | tuple):
        make = getattr(value, "_make", type(value))  # A named tuple is not made from one iterable.
        return make([move(item) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, move(getattr(value, field.name)))  # It may be frozen.
        return record
    return value


def digest(value: object) -> int:
    """A number that is the same for equal samples or indices in any process. Stored positions hold these."""
    for encoder in _ENCODERS:  # The first sorts sets, but takes only text as a dict's keys.
        with swallow(Exception):
            return xxhash.xxh3_64_intdigest(encoder.encode(value)) >> 12
    return 0


def is_plain(value: object) -> bool:
    """Whether it holds only numbers, text and Python's containers, which are quick to digest."""
    try:  # This runs for each step, and failing is its usual way to say no. So it is not logged.
        msgspec.msgpack.encode(value)
    except Exception:
        return False
    return True


def _describe(value: Any) -> object:
    """What stands for a value that is not plain data. A pickle would not do, because it holds addresses."""
    if isinstance(value, torch.Tensor):
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):
            value = value.detach().to_dense().to("cpu", torch.complex64).numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.ndim == 0 or value.dtype.hasobject:
            return value.tolist()
        return xxhash.xxh3_64_intdigest(value.tobytes())
    if isinstance(value, Mapping):
        return list(value.items())
    for kind in str, int, float:
        if isinstance(value, kind):
            return kind(value)
    simple = str, int, float, torch.Tensor, np.ndarray
    fields = [each for each in getattr(value, "__dict__", {}).values() if isinstance(each, simple)]
    return type(value).__name__, getattr(value, "name", None), fields


_ENCODERS = [msgspec.msgpack.Encoder(enc_hook=_describe, order=order) for order in ("deterministic", None)]


class Share(NamedTuple):
    """This rank's part of one step."""

    number: int  # Ranks that get the same samples have the same number.
    size: int | None  # The samples in the batch, if we formed it.
    real: int | None  # How many of them, from the start, are not padding. None is all.
    is_interleaved: bool  # Whether the samples were dealt out one by one.

    @classmethod
    def of_whole_batch(cls, number: int, *, is_real: bool) -> "Share":
        """For a batch that we did not form, which is either all real or all padding."""
        return cls(number, size=None, real=None if is_real else 0, is_interleaved=False)


def gather(values: Any, share: Share) -> Any:
    """All ranks' values for their real samples, in the order in which the samples were dealt out."""

    def join(parts: list[tuple[int, Any]]) -> Any:
        by_number = dict(reversed(parts))  # Of ranks that got the same samples, the first counts.
        return _joined([by_number[number] for number in sorted(by_number)], share.is_interleaved, "values")

    def rows() -> tuple[int, Any]:
        return share.number, _real_rows(values, share, "values")

    return placed(session.current().together("loader.gather", rows, to_all(join)), values)


def _real_rows(value: Any, share: Share, where: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _real_rows(item, share, f"{where}[{key!r}]") for key, item in value.items()}
    is_array = isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
    has_rows = is_array or isinstance(value, list | tuple)
    if not has_rows or share.size not in (None, len(value)):
        found = f"has a length of {len(value)}" if has_rows else f"is a single {type(value).__name__}"
        raise BadValue(
            f"loader.gather() needs a value for each of the batch's {share.size or 'own'} samples, but {where} "
            f'{found}. Give a tensor, a list or a dict of them, such as a loss with reduction="none".'
        )
    rows = value[: share.real]
    # A view would be pickled with all of its storage.
    return rows.detach().to("cpu", copy=True) if isinstance(rows, torch.Tensor) else rows


def _joined(parts: list[Any], is_interleaved: bool, where: str) -> Any:
    forms = [_form(part) for part in parts if len(part)]
    other = next((form for form in forms if form != forms[0]), None)
    if other:
        raise BadValue(
            f"loader.gather() cannot join {where}: it is {forms[0]} on one rank, and {other} on another. Give the "
            "same keys and shapes on every rank, or a list, whose items may differ."
        )
    if isinstance(parts[0], dict):
        return {
            key: _joined([part[key] for part in parts], is_interleaved, f"{where}[{key!r}]")
            for key in parts[0]
        }
    # An empty part may have any type and shape, so it is used only if all are empty.
    parts = [part for part in parts if len(part)] or parts[:1]
    rows = np.concatenate([np.arange(len(part)) for part in parts])
    order = rows.argsort(kind="stable") if is_interleaved else np.arange(len(rows))
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)[torch.from_numpy(order)]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)[order]
    items = [item for part in parts for item in part]
    return [items[index] for index in order]


def _form(part: Any) -> str:
    if isinstance(part, dict):
        return f"a dict with the keys {sorted(map(repr, part))}"
    if isinstance(part, list | tuple):
        return "a list"
    return f"a {type(part).__name__} whose rows have the shape {tuple(part.shape[1:])}"
