"""Keeps one attempt's entry in the job's record."""

import time
from collections.abc import Sequence
from pathlib import Path

from .._base.text import printable
from .._jobs import logged, record
from . import stragglers
from .progress import Sample
from .stalls import Samples

# Seconds between writes, with something new to say and without.
_WITH_NEWS = 1.0
_WITHOUT_NEWS = 10.0

_STEP_EVENTS = {
    record.WENT_BACK: "The run went back to step {:,}.",
    record.SKIPPED: "The batches of step {:,} were left out.",
}


class Recorder:
    def __init__(self, writer: record.Writer, restart: int) -> None:
        self._writer = writer
        now = time.time()
        self._entry = record.Attempt(requeue=record.requeues(), restart=restart, started=now, seen=now)
        self._ranks = 0
        self._at_first_step: Samples = {}
        self._latest: Samples = {}
        self._written_at = time.monotonic()
        self._has_news = False
        self._curves = b""
        self._curve_file: logged.CurveFile | None = None
        writer.attempts.append(self._entry)
        writer.write()

    @property
    def saved_before_a_restart(self) -> bool:
        return any(attempt.saves for attempt in self._writer.attempts[:-1])

    def begin(self, hosts: Sequence[str], since: float | None) -> None:
        self._ranks = len(hosts)
        self._entry.hosts = [printable(host) for host in hosts]
        self._entry.started = since or self._entry.started
        self._has_news = True

    def hear_news(self, what: str, step: int) -> None:
        if what == "saved":
            record.add(self._entry.saves, record.Save(step, time.time()))
        elif what == "resumed":
            self._entry.resumed = step
        elif what in _STEP_EVENTS:
            text = _STEP_EVENTS[what].format(step)
            self.add_event(record.Event(what, time.time(), text, step=step))
        elif what == "unfinished":  # Its requeue may end this process before `end` is called.
            self._entry.outcome = self._entry.outcome or what
            self._write()
        self._has_news = True

    def keep_logged(self, curves: bytes) -> None:
        self._curves = curves
        self._writer.soon(self._write_logged)

    def _write_logged(self, place: Path) -> None:
        self._curve_file = self._curve_file or logged.CurveFile(place)
        self._curve_file.write(logged.unpacked(self._curves))

    def add_event(self, event: record.Event) -> None:
        record.add(self._entry.events, event)
        self._has_news = True

    def follow(self, samples: Samples, has_moved: bool) -> None:
        """Take every rank's latest counters, from the end of the first step on."""
        self._latest = samples
        if has_moved:
            self._entry.last_progress = time.time()
        if self._entry.first_step is None:
            self._entry.first_step = time.time()
            self._at_first_step = dict(samples)

    def write_if_due(self) -> None:
        interval = _WITH_NEWS if self._has_news else _WITHOUT_NEWS
        if time.monotonic() - self._written_at >= interval:
            self._write()

    def end(self, outcome: str, cause: record.Event | None) -> None:
        self._entry.outcome = outcome
        self._entry.cause = cause
        self._write()

    def _write(self) -> None:
        # The writer takes an attempt's hosts and other details away when the record grows too large.
        if self._entry.first_step is not None and self._entry.hosts:
            self._entry.splits = [self._split(rank) for rank in range(self._ranks)]
        self._entry.seen = time.time()
        self._written_at = time.monotonic()
        self._has_news = False
        self._writer.write()

    def _split(self, rank: int) -> record.Split:
        parts = stragglers.split(self._latest.get(rank, Sample()), self._at_first_step.get(rank, Sample()))
        return record.Split(*(round(part, 3) for part in parts))
