"""What `prepare` knows of loaders that are not torch's, and of webdataset, Mosaic's streaming and litdata.

None of them is imported here. `tests/compat/test_streaming_libraries.py` fails when a name that is used changes.
"""

import copy
import inspect
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..._base.errors import BadValue
from . import workers

_SPLIT_THEMSELVES = {"streaming", "litdata"}


def as_loader(value: Any) -> DataLoader[Any] | None:
    """A DataLoader for anything that gives batches, and None for what does not. Raises if it is only a part of one."""
    if isinstance(value, DataLoader):
        return value
    if _is_webdatasets(value) and isinstance(value.pipeline[0], DataLoader):
        return DataLoader(value, batch_size=None, collate_fn=unchanged)
    is_plain = isinstance(value, Sequence | Mapping | Set | torch.Tensor | np.ndarray | type)
    if is_plain or not isinstance(value, Iterable | Dataset):
        return None
    kind = type(value).__name__
    if isinstance(value, Iterator):
        raise BadValue(
            f"prepare() got a {kind}, which can be read only once. Prepare the loader that it reads, or put it in "
            "the __iter__ of an IterableDataset and prepare a DataLoader of that."
        )
    if isinstance(value, Dataset) or hasattr(value, "__getitem__"):
        raise BadValue(
            f"prepare() got a {kind}, which is a dataset and not a loader. Give it DataLoader(dataset, ...), "
            "with batch_size=None if its items are batches already."
        )
    return DataLoader(Batches(value), batch_size=None, collate_fn=unchanged)


def unchanged(value: Any) -> Any:
    return value


@dataclass
class Batches(IterableDataset[Any]):
    """A stream whose samples are a loader's whole batches."""

    loader: Any

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def __len__(self) -> int:
        return len(self.loader)


@dataclass
class Started(IterableDataset[Any]):
    """The same for a loader from `workers.copy_of`."""

    loader: DataLoader[Any]

    def __iter__(self) -> Iterator[Any]:
        return workers.start(self.loader)


def is_stateful(value: Any) -> bool:
    """Some datasets have a `state_dict` that only their own loader knows how to call."""
    if not all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")):
        return False
    try:
        inspect.signature(value.state_dict).bind()
    except TypeError:
        return False
    return True


def has_own_state(loader: DataLoader[Any]) -> bool:
    """torchdata's loader and one over an indexed dataset are left out, since we keep their position ourselves."""
    if isinstance(loader.dataset, Batches):
        return is_stateful(loader.dataset.loader)
    if not (isinstance(loader.dataset, IterableDataset) and is_stateful(loader)):
        return False
    return not loader.state_dict.__module__.startswith("torchdata.")  # type: ignore[attr-defined]


def splits_itself(dataset: Any) -> bool:
    """Whether its library gives each rank its own share."""
    if _is_webdatasets(dataset):
        stages = dataset.pipeline
        inner = getattr(stages[0], "loader", None)
        is_ours = any(isinstance(stage, _ShardsOfRank | _Resampled) for stage in stages)
        return is_ours or (inner is not None and splits_itself(inner.dataset))
    return not _SPLIT_THEMSELVES.isdisjoint(_packages(dataset))


def adapted(loader: DataLoader[Any], rank: int, size: int) -> DataLoader[Any]:
    """A copy, in which a webdataset pipeline splits by our ranks, and shuffles as it will again after a resume."""
    inner = workers.copy_of(loader)
    if _is_webdatasets(loader.dataset):
        pipeline: Any = copy.copy(loader.dataset)
        own_seed = getattr(pipeline, "seed", None)  # Unless the script gives one, each process draws another.
        pipeline.pipeline = [_adapted_stage(stage, own_seed, rank, size) for stage in pipeline.pipeline]
        vars(inner)["dataset"] = pipeline
    return inner


def _adapted_stage(stage: Any, own_seed: object, rank: int, size: int) -> Any:
    if isinstance(stage, DataLoader):
        inner = adapted(stage, rank, size)
        vars(inner)["generator"] = None  # Its workers' seeds then follow from the epoch's.
        return Started(inner)
    function = getattr(stage, "f", stage)
    if not str(getattr(function, "__module__", "")).startswith("webdataset."):
        return stage
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("single_node_only", "split_by_node") and function is stage:
        return _ShardsOfRank(rank, size)
    if name == "ResampledShards":
        return _Resampled(stage.urls, stage.nshards)
    if name == "_shuffle" and "rng" not in stage.kw and stage.kw.get("seed") in (None, own_seed):
        options = {**stage.kw, "seed": None, "rng": _GlobalRandom()}
        return type(stage)(function, *stage.args, **options)
    return stage


@dataclass
class _ShardsOfRank:
    rank: int
    size: int

    def __call__(self, shards: Iterable[Any]) -> Iterator[Any]:
        return itertools.islice(shards, self.rank, None, self.size)


@dataclass
class _Resampled:
    urls: list[str]
    count: int

    def __call__(self) -> Iterator[dict[str, str]]:
        return ({"url": random.choice(self.urls)} for _ in range(self.count))


class _GlobalRandom:
    """Python's global generator, which is the stream's own and seeded for the epoch. A module cannot be pickled."""

    def randint(self, low: int, high: int) -> int:
        return random.randint(low, high)


def _is_webdatasets(value: Any) -> bool:
    return "webdataset" in _packages(value) and bool(getattr(value, "pipeline", None))


def _packages(value: object) -> set[str]:
    """Those that define its class and that class's bases. A script of the same name has no dot."""
    modules = (kind.__module__.partition(".") for kind in type(value).__mro__)
    return {package for package, dot, _ in modules if dot}
