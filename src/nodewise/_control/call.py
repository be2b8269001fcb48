"""A collective call as its caller sees it: a few rounds, each ending in a result or in the same error everywhere."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from queue import Empty
from typing import Any, NoReturn, TypeVar

from .._errors import BadValue, NodewiseError, OutOfStep, RankLost, TimedOut, warn
from .judge import EVERY_ROUND, Combine, Verdict
from .tree import Tree
from .values import pack, pack_error, trace_of, unpack_error

T = TypeVar("T")

ROUNDS_PER_CALL = 64  # numbers set aside for each call, so that one that ends early leaves the next in step
_GRACE = 2.0  # how long a rank whose time is up waits for the root to say so to everyone
_OURS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
)


class Call:
    def __init__(
        self, tree: Tree, hosts: Sequence[str], name: str, channel: str, index: int, timeout: float | None
    ) -> None:
        self._tree, self._hosts, self._name, self._channel = tree, hosts, name, channel
        self._number = index * ROUNDS_PER_CALL - 1
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._site = caller()

    def round(self, payload: Any = None, combine: Combine | None = None) -> Any:
        """Wait for all ranks. Payloads and results must be plain data; `combine` runs at the root."""
        self._number += 1
        arrival = self._tree.rank, self._name, self._site, payload
        self._tree.post(self._tree.arrive, (self._channel, self._number), [arrival], combine)
        verdict = self._wait()
        if verdict.kind != "ok":
            raise self._error(verdict)
        return verdict.detail

    def attempt(self, action: Callable[[], T]) -> T:
        """Run something between two rounds. If it raises, every rank raises that, without waiting for the rest."""
        try:
            return action()
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> NoReturn:
        """Take the place of the next round. If several ranks fail, the first to tell the root wins."""
        self._number += 1
        tree, key = self._tree, (self._channel, self._number)
        if not isinstance(error, Exception):  # an exit or an interrupt is this rank's own
            tree.post(tree.cancel, key, "gone", (tree.rank, f"it left in the middle:\n{trace_of(error)}"))
            raise error
        tree.post(tree.cancel, key, "raised", pack_error(error, tree.rank, tree.host))
        verdict = self._wait()
        if verdict.kind == "raised" and verdict.detail["rank"] == tree.rank:
            vars(error).setdefault("__notes__", []).append(f"Raised by rank {tree.rank} on {tree.host}.")
            raise error
        raise self._error(verdict)

    def share(self, value: Any, wanted: list[int] | None, *, offer: bool = True) -> list[Any]:
        """The values of the `wanted` ranks, or of all. A value that cannot travel raises on every rank."""
        packed = self.attempt(lambda: self._pack(value)) if offer else (b"", True)
        parts, plain = self.round((*packed, wanted), _route)
        values = self.attempt(lambda: [pickle.loads(part) for part in parts])
        if not plain:
            self.round()  # nobody goes on until all have loaded it
        return values

    def _pack(self, value: Any) -> tuple[bytes, bool]:
        try:
            return pack(value)
        except Exception as error:
            raise BadValue(
                f"{self._name} cannot send its {type(value).__name__} to the other ranks, because it cannot be "
                f"pickled ({error}). Send plain data, or a path to it."
            ) from error

    def _wait(self) -> Verdict:
        tree, key = self._tree, (self._channel, self._number)
        inbox, deadline, cancelled = tree.inbox(self._channel), self._deadline, False
        try:
            while not (tree.failure and inbox.empty()):  # a verdict that came before a failure still counts
                try:
                    verdict = inbox.get(
                        timeout=None if deadline is None else max(0, deadline - time.monotonic())
                    )
                except Empty:
                    reason = tree.rank, self._timeout
                    if (
                        cancelled
                    ):  # the root may yet finish this round, and must then not wait for us in the next
                        tree.post(tree.cancel, (self._channel, self._number + 1), "timeout", reason)
                        return Verdict(key, "timeout", (reason, None))
                    tree.post(tree.cancel, key, "timeout", reason)
                    deadline, cancelled = time.monotonic() + _GRACE, True
                    continue
                if verdict and verdict.key[1] == EVERY_ROUND:
                    inbox.put(verdict)
                    return verdict
                if verdict and verdict.key == key:
                    if verdict.kind != "waiting":
                        return verdict
                    self._report_wait(*verdict.detail)
        except BaseException as error:
            for number in (self._number, self._number + 1):
                how = f"it was interrupted there by {type(error).__name__}."
                tree.post(tree.cancel, (self._channel, number), "gone", (tree.rank, how))
            raise
        raise_failure(tree)

    def _report_wait(self, seconds: float, missing: list[int], speaker: int) -> None:
        if speaker == self._tree.rank or self._channel == "start":
            warn(
                f"{self._name} at {self._site} has waited {seconds:.0f} s for {describe(missing, self._hosts)}."
            )

    def _error(self, verdict: Verdict) -> BaseException:
        here, detail = f"{self._name} at {self._site}", verdict.detail
        if verdict.kind == "raised":
            return unpack_error(detail)
        if verdict.kind == "mismatch":
            sides = [
                f"  {describe([rank], self._hosts)} called {name} at {site}" for rank, name, site in detail
            ]
            advice = (
                "Every rank must make the same collective calls in the same order, so none may be under `if`."
            )
            return OutOfStep("\n".join(["The ranks made different calls:", *sides, advice]))
        if verdict.kind == "gone":
            rank, how = detail
            _note_told(self._tree)
            message = f"{describe([rank], self._hosts)} will never complete {here}: {how}"
            return RankLost(message, rank, self._hosts[rank] if self._hosts else None)
        (_, seconds), missing = detail
        who = (
            describe(missing, self._hosts)
            if missing
            else "the rank that coordinates, which is busy or stopped"
        )
        if self._channel == "start":
            return TimedOut(
                f"The job did not start within {seconds:g} s, for lack of {who}. Look in their logs, and check "
                "that they run this script too. NODEWISE_CONNECT_TIMEOUT, or timeout=, sets the limit."
            )
        return TimedOut(
            f"{here} gave up after timeout={seconds:g} s, waiting for {who}. Raise or remove the timeout."
        )


def _route(payloads: list[tuple[bytes, bool, list[int] | None]]) -> list[Any]:
    parts = [part for part, _, _ in payloads]
    plain = all(plain for _, plain, _ in payloads)
    return [
        (parts if wanted is None else [parts[rank] for rank in wanted], plain) for _, _, wanted in payloads
    ]


def raise_failure(tree: Tree) -> NoReturn:
    assert tree.failure
    if tree.failure.rank is None:
        raise NodewiseError(tree.failure.message)
    _note_told(tree)
    raise RankLost(*tree.failure)


def _note_told(tree: Tree) -> None:
    # An error in a background thread leaves the main one as stuck as it was, so the watchdog must still act.
    tree.told |= threading.current_thread() is threading.main_thread()


def caller() -> str:
    """The file and line of the nearest frame that is not ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def describe(ranks: list[int], hosts: Sequence[str]) -> str:
    """Such as `rank 3 on node2`, or `ranks 0-2, 5 on node1, node3`."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}{'-' if run[2:] else ', '}{run[-1]}" for run in runs]
    names = list(dict.fromkeys(hosts[rank] for rank in ranks)) if hosts else []
    where = f" on {', '.join(names[:8])}{' and others' if names[8:] else ''}" if names else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(spans[:20])}{' and more' if spans[20:] else ''}{where}"
