"""A run's items that have neither a result nor a final failure, and the tasks that are made of them."""

import pickle
from collections.abc import Iterator
from typing import Any

from ..._base.pickling import PROTOCOL
from .. import sizes
from ..messages import (
    DONE,
    Outcome,
    Sized,
    Task,
    Work,
)

Pending = tuple[int, Any, bytes, bytes]  # index, item, key, pickled item


class PendingItems(dict[int, Pending]):
    """By their indexes. It is a dict, so that the many items which succeed at once cost no call into Python."""

    def __init__(self) -> None:
        self._batches: dict[int, list[int]] = {}  # The items of each batch, by the index of the first.

    def task(self, work: Work, indexes: list[int]) -> Task:
        """The task for these items, which are one unless the work is batched."""
        id = work.number, indexes[0]
        payloads = self._payloads(indexes)
        if not work.batched:
            return id, payloads[0]
        self._batches[indexes[0]] = indexes
        batch = pickle.dumps(payloads, PROTOCOL)
        if Sized in set(map(type, payloads)):
            batch = sizes.sized(batch, sizes.of_batch(list(map(sizes.size_of, payloads))))
        return id, batch

    def payloads_of(self, first: int) -> list[bytes]:
        """Those of the task whose first item has this index."""
        return self._payloads(self._batches.get(first, [first]))

    def end_task(self, first: int) -> list[int]:
        """Returns the indexes of that task's items, which are still pending."""
        return self._batches.pop(first, [first])

    def item_of(self, index: int) -> Any:
        entry = self.get(index)
        if entry is None:
            return None
        _, item, _, _ = entry
        return item

    def _payloads(self, indexes: list[int]) -> list[bytes]:
        return [payload for _, _, _, payload in map(self.__getitem__, indexes)]


def outcomes_of_items(batch: Outcome, indexes: list[int]) -> Iterator[Outcome]:
    """For a batch that has succeeded. Its items share its time equally."""
    (work, _), _, worker, start, seconds, payload, peak = batch
    each = seconds / len(indexes)
    for place, (index, result) in enumerate(zip(indexes, pickle.loads(payload), strict=True)):
        yield (work, index), DONE, worker, start + place * each, each, result, peak
