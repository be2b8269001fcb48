"""Decides each round of each collective call, at the tree's root. Pure: no sockets and no clock.

A round gets exactly one result, and every rank sees it, even one that has not arrived yet. That is
what keeps the ranks in step after an error that they all catch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..._base.waiting import Notices
from .messages import (
    Arrival,
    CallsDiffer,
    Completed,
    RankLeft,
    RootRaised,
    RoundKey,
    RoundResult,
    RoundVerdict,
    StillWaiting,
    TimeIsUp,
)

Attachments = list[tuple[int, Any]]  # what ranks sent along with a round, each with its rank
Combine = Callable[[list[Any]], list[Any]]  # every rank's payload -> every rank's result


def to_all(fold: Callable[[list[Any]], Any]) -> Combine:
    """Every rank gets `fold` of all the payloads."""
    return lambda payloads: [fold(payloads)] * len(payloads)


def to_root(payloads: list[Any]) -> list[Any]:
    """Rank 0 gets all the payloads, and the others an empty list."""
    nothing: list[Any] = []  # The others share one object, so that it is pickled only once.
    results = [nothing] * len(payloads)
    results[0] = payloads
    return results


@dataclass
class _Round:
    first: Arrival
    opened: float
    notices: Notices = field(default_factory=Notices)
    payloads: dict[int, Any] = field(default_factory=dict)
    combine: Combine | None = None
    attachments: Attachments = field(default_factory=list)
    holds_up_a_script: bool = False


class Rounds:
    def __init__(self, size: int, read_attachments: Callable[[Attachments], object]) -> None:
        self._size = size
        self._read_attachments = read_attachments
        self._open: dict[RoundKey, _Round] = {}
        self._decided: dict[str, int] = {}  # Each channel's latest round. Its rounds are decided in order.
        self._left: dict[int, str] = {}
        self._only_threads: dict[int, str] = {}

    def arrive(
        self, key: RoundKey, arrivals: list[Arrival], now: float, combine: Combine | None = None
    ) -> list[RoundResult]:
        if self._is_decided(key):
            return []
        if key not in self._open:
            self._open[key] = _Round(arrivals[0], now)
        entry = self._open[key]
        entry.combine = combine or entry.combine
        for arrival in arrivals:
            if arrival.call != entry.first.call:
                return self._decide(key, _mismatch(entry.first, arrival))
            entry.payloads[arrival.rank] = arrival.payload
            for attachment in arrival.attachments:
                entry.attachments.append((arrival.rank, attachment))
            entry.holds_up_a_script |= arrival.is_in_script
        if len(entry.payloads) < self._size:
            return self._give_up_on_leavers(key)
        try:
            return self._decide(key, self._complete(entry))
        except Exception as error:
            return self._decide(key, RootRaised(error))

    def cancel(self, key: RoundKey, verdict: RoundVerdict) -> list[RoundResult]:
        if self._is_decided(key):
            return []
        if isinstance(verdict, TimeIsUp):
            verdict = verdict._replace(missing=self._missing(key))
        return self._decide(key, verdict)

    def leave(self, ranks: dict[int, str], but_for_threads: bool) -> list[RoundResult]:
        """These ranks have finished, each with a few words on how, and will come to no further round.

        A script may do all its work in a thread. So a rank with threads left counts as finished only for rounds
        that another rank's script is in.
        """
        if but_for_threads:
            self._only_threads.update(ranks)
        else:
            self._left.update(ranks)
        results = []
        for key in sorted(self._open):
            results += self._give_up_on_leavers(key)
        return results

    def notices(self, now: float) -> list[RoundResult]:
        """Who is being waited for, in rounds that have been open for long. They come ever more rarely."""
        notices = []
        for key, entry in self._open.items():
            waited = now - entry.opened
            if entry.notices.is_due(waited):
                notices.append(
                    RoundResult(key, StillWaiting(waited, self._missing(key), min(entry.payloads)))
                )
        return notices

    def _complete(self, entry: _Round) -> Completed:
        if entry.attachments:
            self._read_attachments(entry.attachments)
        ranks = range(self._size)
        if entry.combine is None:
            return Completed(dict.fromkeys(ranks))
        results = entry.combine([entry.payloads[rank] for rank in ranks])
        return Completed(dict(zip(ranks, results, strict=True)))

    def _is_decided(self, key: RoundKey) -> bool:
        return key.number <= self._decided.get(key.channel, -1)

    def _missing(self, key: RoundKey) -> list[int]:
        present = self._open[key].payloads if key in self._open else {}
        return [rank for rank in range(self._size) if rank not in present]

    def _give_up_on_leavers(self, key: RoundKey) -> list[RoundResult]:
        entry = self._open[key]
        leavers = list(self._left.items())
        if entry.holds_up_a_script:
            leavers += self._only_threads.items()
        for rank, how in leavers:
            if rank not in entry.payloads:
                return self._decide(key, RankLeft(rank, how))
        return []

    def _decide(self, key: RoundKey, verdict: RoundVerdict) -> list[RoundResult]:
        """This also closes the channel's earlier rounds."""
        for other in list(self._open):
            if other.channel == key.channel and other.number <= key.number:
                del self._open[other]
        self._decided[key.channel] = key.number
        return [RoundResult(key, verdict)]


def _mismatch(*arrivals: Arrival) -> CallsDiffer:
    sides = [arrival._replace(payload=None, attachments=[]) for arrival in arrivals]
    return CallsDiffer(sorted(sides, key=lambda side: side.rank))
