"""Digests of the lists and arrays that a dataset holds, which show whether an index means the same sample elsewhere.

No sample is loaded. That could be slow, draw random numbers, or open a file that forked workers would then share.
"""

import enum
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils import data

from ..._base.debug import swallow
from .helpers import reachable, within_reach
from .sampling import length_of

MOST_ROWS = 65536  # of a column. A longer one is probed at even steps.
_MOST_MAPPED = 32  # rows of a memmap, each of which is a read from its file
_SKETCH = 16  # rows that are kept with their index
_MANY = 4  # So many rows of a sketch do not match by chance.
_NAMES_INDICES = re.compile(r"indices|indexes|idxs")
_NAMES_FILES = re.compile(r"file|path|shard|url", re.IGNORECASE)
_NAMES_CACHE = re.compile(r"cache", re.IGNORECASE)


class Certainty(enum.IntEnum):
    """How sure it is that a difference in a column means other samples."""

    UNKNOWN = 0  # Any attribute may be a cache or a count.
    RECORDS = 1  # They are the samples, but loading one may add to it.
    VALUES = 2  # They are the samples, but training may update them.
    NAMES = 3  # texts, indices and files that are only read


class Column(NamedTuple):
    """Each row has a key, which is its digest. Stored positions hold these."""

    name: str
    certainty: int
    order: int  # a digest of the keys
    bag: int  # the same in any order
    sketch: Sequence[Sequence[int]]  # the smallest keys, each with its index
    is_distinct: bool  # whether nearly every row has a key of its own
    may_be_noise: bool  # as from `torch.randn`


def columns_of(dataset: Any, most: int = MOST_ROWS, collate_fn: Any = None) -> list[Column]:
    found = []
    own = list(_sequences(dataset, "dataset", set()))
    for name, rows, is_the_data in [*own, *_of_helpers(dataset, collate_fn, own)]:
        with swallow(Exception):  # What cannot be read, such as a sparse tensor, is not compared.
            found.append(_column(name, rows, is_the_data, most))
    return found


def difference(ours: Sequence[Column], theirs: Sequence[Column], least: Certainty) -> str | None:
    """How two datasets differ, if they do. A column below `least` counts only if rows have changed places."""
    by_name = {column.name: column for column in theirs}
    pairs = [(own, by_name[own.name]) for own in ours if own.name in by_name]
    pairs = [(own, other) for own, other in pairs if own.order != other.order]
    for own, other in pairs:
        if _is_reordered(own, other):
            return f"{own.name} is in another order"
    # Made-up data has no order to keep, and features that each rank computes may round differently.
    if any(
        own.may_be_noise and len(_shifts(own, other)) < min(_MANY, len(own.sketch)) for own, other in pairs
    ):
        return None
    for own, other in pairs:
        if min(own.certainty, other.certainty) >= least:
            return f"{own.name} has other contents or another order"
    return None


def _shifts(own: Column, other: Column) -> list[int]:
    """For each row that both sketches have, how far apart its indices are."""
    places = {row[0]: row[1] for row in other.sketch}
    return [index - places[key] for key, index in own.sketch if key in places]


def _is_reordered(own: Column, other: Column) -> bool:
    moved = sum(shift != 0 for shift in _shifts(own, other))
    return own.is_distinct and other.is_distinct and (own.bag == other.bag or moved >= _MANY)


def _sequences(dataset: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any, bool]]:
    """Each has a name, and says whether it is the samples themselves."""
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    if _is_table(dataset) or _is_from_datasets(dataset):
        yield name, dataset, True
    elif isinstance(dataset, data.TensorDataset):
        for number, tensor in enumerate(dataset.tensors):
            yield f"{name}.tensors[{number}]", tensor, True
    elif isinstance(dataset, data.ConcatDataset):
        for number, part in enumerate(dataset.datasets[:_SKETCH]):
            yield from _sequences(part, f"{name}.datasets[{number}]", seen)
    else:
        yield from _attributes(dataset, name, seen)


def _attributes(dataset: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any, bool]]:
    length = length_of(dataset)
    for attribute, value in within_reach(dataset, ("__getitem__", "__getitems__")).items():
        is_inner = isinstance(dataset, data.Subset) and attribute == "dataset"
        if is_inner or isinstance(value, data.Dataset) or _is_from_datasets(value):
            yield from _sequences(value, f"{name}.{attribute}", seen)
        elif isinstance(value, np.memmap) or (_is_table(value) and length_of(value) == length):
            yield f"{name}.{attribute}", value, False
        elif isinstance(value, list | tuple) and _NAMES_FILES.search(attribute):
            yield f"{name}.{attribute}[:]", value, False  # Each file may hold many samples.


def _of_helpers(dataset: Any, collate_fn: Any, own: list[Any]) -> Iterator[tuple[str, Any, bool]]:
    """Tables with a row for each sample, which only `collate_fn` or an object inside the dataset holds."""
    whole = dataset
    while isinstance(whole, data.Subset):
        whole = whole.dataset
    length = length_of(whole) or 0
    if length < _SKETCH:  # Any short list might have that length by chance.
        return
    known = {id(rows) for _, rows, _ in own}
    for name, value in reachable({"dataset": dataset, "collate_fn": collate_fn}):
        is_new = id(value) not in known and not _NAMES_CACHE.search(name)
        if is_new and _is_table(value) and length_of(value) == length:
            known.add(id(value))
            yield name, value, False


def _is_table(value: object) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray | torch.Tensor) or _is_frame(value)


def _is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _is_from_datasets(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


def _column(name: str, table: Any, is_the_data: bool, most: int) -> Column:
    if isinstance(table, np.memmap):
        column = _column(name, np.asarray(table), False, min(most, _MOST_MAPPED))
        return column._replace(certainty=int(_certainty_of_file(name, table)))
    rows = _probe(table, most)
    if isinstance(rows, np.ndarray):
        keys = _keys_of_numbers(rows)
        is_index = rows.ndim == 1 and rows.dtype.kind in "iu"
        may_be_noise = not is_index
        certainty = Certainty.VALUES if is_the_data else Certainty.UNKNOWN
        if is_index and (_NAMES_INDICES.search(name) or (is_the_data and isinstance(table, list))):
            certainty = Certainty.NAMES
    else:
        leaves = [[row[:512]] if type(row) is str else _leaves(row) for row in rows]
        keys = _keys_of_leaves(leaves)
        may_be_noise = any(isinstance(leaf, float | bytes) for leaf in leaves[0])
        certainty = Certainty.RECORDS if is_the_data else Certainty.UNKNOWN
        if all(map(_is_named, rows)) and not name.endswith("[:]"):
            certainty = Certainty.NAMES
    distinct, first = np.unique(keys, return_index=True)
    is_distinct = len(distinct) >= 0.9 * len(keys)
    return Column(
        name,
        int(certainty),
        order=xxhash.xxh3_64_intdigest(keys.tobytes()) >> 12,
        bag=int(keys.sum()) >> 12,
        sketch=np.stack([distinct[:_SKETCH].astype(np.int64), first[:_SKETCH]], axis=1).tolist(),
        is_distinct=is_distinct,
        may_be_noise=may_be_noise and is_distinct and is_the_data,
    )


def _certainty_of_file(name: str, table: Any) -> Certainty:
    if table.mode == "w+" or _NAMES_CACHE.search(name):
        return Certainty.UNKNOWN
    return Certainty.NAMES if table.mode == "r" else Certainty.RECORDS


def _probe(table: Any, most: int) -> Any:
    """At most so many rows, as an array of numbers or else as a list. Rows that cost more are fewer."""

    def step(count: int) -> int:
        return -(-len(table) // min(count, most))

    if _is_from_datasets(table):  # This format neither decodes nor transforms.
        return table.with_format("arrow")[list(range(0, len(table), step(256)))].to_pylist()
    if _is_frame(table):
        return table.iloc[:: step(MOST_ROWS // 4)].to_numpy().tolist()
    rows = table[:: step(most)]
    if isinstance(rows, torch.Tensor) or (isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf"):
        return _few_of_each(rows)
    if all(type(row) in (int, float) for row in rows):
        return np.array(rows)
    return list(rows if isinstance(rows[0], str) else table[:: step(MOST_ROWS // 4)])


def _few_of_each(rows: Any) -> Any:
    if rows.ndim > 1:
        shape = tuple(rows.shape[1:])
        places = np.unique(np.linspace(0, np.prod(shape) - 1, _SKETCH).astype(int))
        rows = rows[(slice(None), *(axis.tolist() for axis in np.unravel_index(places, shape)))]
    if isinstance(rows, torch.Tensor):
        rows = rows.detach().to("cpu", torch.float64 if rows.is_floating_point() else torch.int64).numpy()
    return rows


def _keys_of_numbers(rows: Any) -> Any:
    keys = np.zeros(len(rows), np.uint64)
    for bits in rows.reshape(len(rows), -1).astype(np.float64).view(np.uint64).T:
        keys = (keys ^ bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys >> np.uint64(12)


def _keys_of_leaves(rows: list[list[Any]]) -> Any:
    """The folder that all paths share is left out, because each node may have its copy in another."""
    paths = [leaf for row in rows for leaf in row if isinstance(leaf, str) and os.sep in leaf]
    folder = os.path.commonprefix(paths).rpartition(os.sep)[0]  # noqa: RUF071
    texts = (ascii(row).replace(ascii(folder)[1:-1], "").encode() for row in rows)
    return np.array([xxhash.xxh3_64_intdigest(text) >> 12 for text in texts], np.uint64)


def _is_named(row: object) -> bool:
    """Whether it is a text or a path, alone or with labels."""
    if isinstance(row, tuple) and row:
        return _is_named(row[0]) and all(isinstance(part, str | int | os.PathLike) for part in row)
    return isinstance(row, str | os.PathLike) and row != ""


def _leaves(row: Any, depth: int = 0) -> list[Any]:
    """A few plain values that stand for a row of any size."""
    if isinstance(row, str | bytes | os.PathLike):
        return [os.fspath(row)[:512]]
    if isinstance(row, int | float | np.generic):
        return [row.item() if isinstance(row, np.generic) else row]
    if isinstance(row, torch.Tensor | np.ndarray):
        flat = row.reshape(-1)
        values = flat[:: len(flat) // 8 + 1].tolist()
        return _leaves(values[0], depth + 1) if len(flat) == 1 else [repr(_leaves(values, depth)).encode()]
    if depth > 2:
        return []
    if not isinstance(row, list | tuple):
        row = (row if isinstance(row, Mapping) else getattr(row, "__dict__", {})).values()
    return [leaf for part in itertools.islice(row, 8) for leaf in _leaves(part, depth + 1)]
