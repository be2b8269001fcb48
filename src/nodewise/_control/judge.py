"""Decides each round of each collective call, at the tree's root. Pure: no sockets and no clock.

A round gets exactly one verdict, and every rank sees it, even one that has not arrived yet. That is
what keeps the ranks in step after an error that they all catch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Key = tuple[str, int]  # a channel, and the round's number in it
Arrival = tuple[int, str, str, Any]  # rank, the call's name, its file and line, payload
Combine = Callable[[list[Any]], list[Any]]  # every rank's payload -> every rank's result

FIRST_NOTICE = 30.0
EVERY_ROUND = 1 << 62  # as a round's number: its verdict holds for all that the channel has yet to decide


class Verdict(NamedTuple):
    key: Key
    kind: str  # ok, raised, broken, timeout, gone, mismatch; or waiting, which is only a notice
    detail: Any


@dataclass
class _Round:
    first: Arrival
    opened: float
    patience: float
    payloads: dict[int, Any] = field(default_factory=dict)
    combine: Combine | None = None


class Judge:
    def __init__(self, size: int) -> None:
        self._size = size
        self._open: dict[Key, _Round] = {}
        self._decided: dict[str, int] = {}  # a channel's rounds are decided in order
        self._left: dict[int, str] = {}

    def arrive(
        self, key: Key, arrivals: list[Arrival], now: float, combine: Combine | None = None
    ) -> list[Verdict]:
        if self._is_decided(key):
            return []
        if key not in self._open:
            self._open[key] = _Round(arrivals[0], now, FIRST_NOTICE)
        entry = self._open[key]
        entry.combine = combine or entry.combine
        for arrival in arrivals:
            if arrival[1] != entry.first[1]:
                return self._decide(key, "mismatch", sorted([entry.first[:3], arrival[:3]]))
            entry.payloads[arrival[0]] = arrival[3]
        if len(entry.payloads) < self._size:
            return self._give_up_on_leavers(key)
        try:
            payloads = [entry.payloads[rank] for rank in range(self._size)]
            results = entry.combine(payloads) if entry.combine else [None] * self._size
            return self._decide(key, "ok", dict(zip(range(self._size), results, strict=True)))
        except Exception as error:
            return self._decide(key, "broken", error)

    def cancel(self, key: Key, kind: str, detail: Any) -> list[Verdict]:
        if self._is_decided(key):
            return []
        return self._decide(key, kind, (detail, self._missing(key)) if kind == "timeout" else detail)

    def leave(self, ranks: dict[int, str]) -> list[Verdict]:
        """These ranks have finished, each with a few words on how, and will come to no further round."""
        self._left.update(ranks)
        return [verdict for key in sorted(self._open) for verdict in self._give_up_on_leavers(key)]

    def notices(self, now: float) -> list[Verdict]:
        """Who is being waited for, in rounds that have been open for long. They come ever more rarely."""
        notices = []
        for key, entry in self._open.items():
            if now - entry.opened >= entry.patience:
                entry.patience = 2 * (now - entry.opened)
                detail = now - entry.opened, self._missing(key), min(entry.payloads)
                notices.append(Verdict(key, "waiting", detail))
        return notices

    def _is_decided(self, key: Key) -> bool:
        return key[1] <= self._decided.get(key[0], -1)

    def _missing(self, key: Key) -> list[int]:
        present = self._open[key].payloads if key in self._open else {}
        return [rank for rank in range(self._size) if rank not in present]

    def _give_up_on_leavers(self, key: Key) -> list[Verdict]:
        rank = next((rank for rank in self._left if rank not in self._open[key].payloads), None)
        return [] if rank is None else self._decide(key, "gone", (rank, self._left[rank]))

    def _decide(self, key: Key, kind: str, detail: Any) -> list[Verdict]:
        self._open = {
            other: entry for other, entry in self._open.items() if other[0] != key[0] or other > key
        }
        self._decided[key[0]] = key[1]
        return [Verdict(key, kind, detail)]
