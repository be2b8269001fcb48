"""What follows an item's failed try: another, one with more room, or none."""

from typing import NamedTuple

from .. import policy, sizes
from ..journal.resume import Journal
from ..messages import (
    ID,
    INDEX,
    NO_MEMORY,
    OUT_OF_MEMORY,
    OUTLASTED,
    STATUS,
    Outcome,
    Report,
    Size,
)


class Retry(NamedTuple):
    growth: Size | None = None  # If it has outgrown its worker job, it gets one with this memory or time.
    is_alone: bool = False  # whether it gets its node to itself


class Retries:
    def __init__(self, allowed: int, journal: Journal | None) -> None:
        self._allowed = allowed
        self._journal = journal
        self._tries: dict[int, list[int]] = {}  # How each item's failed tries ended, by its index.

    def forget(self, indexes: list[int]) -> None:
        """These items have succeeded."""
        if self._tries:
            for index in indexes:
                self._tries.pop(index, None)

    def after(
        self, failed: Outcome, report: Report, key: bytes, asked: Size, *, is_noted: bool
    ) -> Retry | None:
        """None if this was its last try. `asked` is what the user asks for the item.

        With `is_noted`, its tries go into the journal, so that a later driver goes on counting them.
        """
        index = failed[ID][INDEX]
        status = failed[STATUS]
        journal = self._journal
        tries = self._tries.setdefault(index, journal.earlier_tries(key) if journal else [])
        growth = _growth(status, tries, report, asked)
        if growth:
            tries.clear()
            retry = Retry(growth=growth)
            if journal:
                journal.add_growth(key, growth)
        else:
            tries.append(status)
            left = policy.tries_left(tries, self._allowed)
            if left <= 0:
                del self._tries[index]
                return None
            retry = Retry(is_alone=_needs_the_node(tries, left, report))
        if journal and is_noted:
            journal.add_tries(key, tries)
        return retry


def _growth(status: int, earlier: list[int], report: Report, asked: Size) -> Size | None:
    """Twice as much for an item that has outgrown its worker job, if it can have that."""
    # A task that shared its job's memory may not be the one at fault, so it first gets such a job to itself.
    had_all_memory = OUT_OF_MEMORY in earlier or report.slots.size == 1
    has_outgrown = status == OUTLASTED or (status == OUT_OF_MEMORY and had_all_memory)
    return sizes.grown(asked, status, report.job) if has_outgrown and report.job else None


def _needs_the_node(tries: list[int], left: int, report: Report) -> bool:
    if report.job and OUT_OF_MEMORY in tries:
        return True
    may_lack_memory = NO_MEMORY in tries or OUT_OF_MEMORY in tries
    return left == 1 and tries[-1] in policy.KILLS and may_lack_memory
