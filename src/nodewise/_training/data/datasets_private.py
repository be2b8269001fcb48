"""What we know of a stream from Hugging Face's `datasets`, and every private name of it that nodewise uses.

A stream is a tree of steps. Only one whose steps are all known to be safe is read shard by shard, or resumed from
its own state. Any other is read whole and from its start, which is slower and always right.

`datasets` is never imported here. `tests/compat/test_datasets.py` fails when one of its names changes.
"""

import copy
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._base.features import Feature
from ..._base.text import warn
from ..._devices import torch_private
from .batches import digest

_LOOKING_INSIDE = Feature(
    "datasets", "every rank reads all of a stream, and a resume reads it again from its start"
)
_STREAM_ATTRIBUTES = "_ex_iterable", "_distributed", "_starting_state_dict"


class _KnownStep(NamedTuple):
    attributes: tuple[str, ...]  # those that we read
    is_separable: bool = True  # whether its shards, taken one by one, can add up to the whole
    has_whole_state: bool = True  # whether its state leaves nothing out


_SOURCE = _KnownStep(("kwargs",))
_ROW_BY_ROW = _KnownStep(("ex_iterable",))
_MAP = _KnownStep(("ex_iterable", "function", "with_indices", "batched", "batch_size", "drop_last_batch"))
_COUNTING = _KnownStep(("ex_iterable",), is_separable=False)
_MIXING = _KnownStep(("ex_iterables",), is_separable=False)
_SHUFFLE = _KnownStep(("ex_iterable", "generator"), has_whole_state=False)  # Its buffer is not in its state.

# By the name of the class. No one release of `datasets` has all of them.
_KNOWN_STEPS = {
    "ExamplesIterable": _SOURCE,
    "ArrowExamplesIterable": _SOURCE,
    "ShuffledDataSourcesExamplesIterable": _SOURCE,
    "ShuffledDataSourcesArrowExamplesIterable": _SOURCE,
    "FormattedExamplesIterable": _ROW_BY_ROW,
    "TypedExamplesIterable": _ROW_BY_ROW,
    "SelectColumnsIterable": _ROW_BY_ROW,
    "InterleavedShardsExamplesIterable": _ROW_BY_ROW,
    "RebatchedArrowExamplesIterable": _KnownStep(("ex_iterable", "drop_last_batch")),
    "VerticallyConcatenatedMultiSourcesExamplesIterable": _KnownStep(("ex_iterables",)),
    "MappedExamplesIterable": _MAP,
    "FilteredExamplesIterable": _MAP,
    "BufferShuffledExamplesIterable": _SHUFFLE,
    "TakeExamplesIterable": _COUNTING,
    "SkipExamplesIterable": _COUNTING,
    "StepExamplesIterable": _COUNTING,
    "RepeatExamplesIterable": _COUNTING,
    "CyclingMultiSourcesExamplesIterable": _MIXING,
    "RandomlyCyclingMultiSourcesExamplesIterable": _MIXING,
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": _MIXING,
}


def is_from_datasets(dataset: object) -> bool:
    library = sys.modules.get("datasets")
    return isinstance(dataset, getattr(library, "IterableDataset", ()))


def splits_itself(dataset: object) -> bool:
    """Whether it has been through `split_dataset_by_node`.

    If that cannot be seen, the stream is read whole. The ranks then compare their samples, and raise if they differ.
    """
    return is_from_datasets(dataset) and getattr(dataset, "_distributed", None) is not None


def shard_count(dataset: Any) -> int:
    """How many shards can be read one by one. It is 0 for any other stream."""
    if not is_from_datasets(dataset) or not hasattr(dataset, "shard"):
        return 0
    if not _has_attributes(dataset, _STREAM_ATTRIBUTES):
        _LOOKING_INSIDE.turn_off()
        return 0
    # A shard would have neither a subclass's behaviour nor a state that the script has loaded.
    if not _is_the_librarys(type(dataset)) or dataset._starting_state_dict:
        return 0
    steps = _steps(dataset)
    for step in steps:
        if _known(step) is None:
            _warn_of_unknown(type(step).__name__)
    if all(map(_is_separable, steps)) and torch_private.HIDING_WORKERS.is_on():
        return int(dataset.n_shards)
    return 0


def has_whole_state(dataset: Any) -> bool:
    """Whether loading its `state_dict()` is known to lose no sample."""
    if not _has_attributes(dataset, _STREAM_ATTRIBUTES):
        return False
    kinds = map(_known, _steps(dataset))
    return all(kind is not None and kind.has_whole_state for kind in kinds)


def is_shuffled(dataset: Any) -> bool:
    """For a stream that is read shard by shard."""
    return any(_known(step) is _SHUFFLE for step in _steps(dataset))


def contents(dataset: Any) -> int:
    """A digest of the files' names in their order, and of the shuffles' seeds. Their folders may differ by node."""
    facts: list[object] = [dataset.n_shards]
    for step in _steps(dataset):
        generator = getattr(step, "generator", None)
        if generator:
            facts.append(str(generator.bit_generator.state))
        for argument in getattr(step, "kwargs", {}).values():
            if isinstance(argument, list):
                facts += [os.path.basename(each) for each in argument if isinstance(each, str)]
    return digest(facts)


def open_shard(dataset: Any, number: int | None, epoch: int) -> Any:
    """A dataset of its own for one shard or for all, because loading a state into one changes it for good."""
    part = copy.copy(dataset) if number is None else dataset.shard(dataset.n_shards, number)
    part.set_epoch(epoch)
    return part


def read_whole(shard: Any) -> Iterator[Any]:
    """In a loader's worker, `datasets` would divide this one shard among the workers, and leave most with nothing."""
    with torch_private.outside_worker():
        samples = iter(shard)
        first = list(itertools.islice(samples, 1))  # It looks for a worker only when it begins.
    return itertools.chain(first, samples)


def _steps(dataset: Any) -> list[Any]:
    """The last step first, and then those that feed it. Stored digests count on this order."""
    steps = [dataset._ex_iterable]
    for step in steps:
        if hasattr(step, "ex_iterable"):
            steps.append(step.ex_iterable)
        else:
            steps += getattr(step, "ex_iterables", [])
    return steps


def _known(step: object) -> _KnownStep | None:
    kind = _KNOWN_STEPS.get(type(step).__name__)
    if kind and _is_the_librarys(type(step)) and _has_attributes(step, kind.attributes):
        return kind
    return None


def _is_separable(step: Any) -> bool:
    kind = _known(step)
    if kind is None or not kind.is_separable:
        return False
    if getattr(step, "drop_last_batch", False):  # It would drop the end of each shard.
        return False
    if kind is not _MAP:
        return True
    if step.with_indices:  # They would begin again in each shard.
        return False
    if not step.batched:
        return True
    takes_all_at_once = step.batch_size is None or step.batch_size <= 0
    # `batch()` is a map with a function of the library's own. Its samples are the batches, which span shards.
    function = getattr(step, "mask_function", step.function)
    makes_batches = _is_the_librarys(getattr(function, "func", function))
    return not (takes_all_at_once or makes_batches)


def _is_the_librarys(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("datasets.")


def _has_attributes(owner: object, names: tuple[str, ...]) -> bool:
    return all(hasattr(owner, name) for name in names)


@functools.cache
def _warn_of_unknown(step: str) -> None:
    warn(
        f"A stream from datasets has a step that nodewise does not know, {step}. So every rank reads all of it, and a "
        "resume reads it again from its start. To share out the reading, use split_dataset_by_node."
    )
