"""A collective call as its caller sees it: a few rounds, each ending in a result or in the same error everywhere."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import Empty
from typing import Any, NoReturn, TypeVar

from ..._base.errors import BadValue, NodewiseError, OutOfStep, RankLost, TimedOut
from ..._base.pickling import PROTOCOL, for_other_ranks
from ..._base.remote_errors import RemoteError, note_origin, trace_of
from ..._base.text import name_ranks, warn
from ..._devices import crossing
from ..._watch import progress
from . import deadlock
from .messages import (
    EVERY_ROUND,
    START,
    Arrival,
    CallsDiffer,
    Completed,
    RankLeft,
    RankRaised,
    RoundKey,
    RoundVerdict,
    StillWaiting,
    TimeIsUp,
)
from .rounds import Combine
from .tree import Tree, Turn

T = TypeVar("T")

ROUNDS_PER_CALL = 64  # numbers set aside for each call, so that one that ends early leaves the next in step
_GRACE = 2.0  # how long a rank whose time is up waits for the root to say so to everyone
_OURS = f"{Path(__file__).parents[2]}{os.sep}", str(Path(os.__file__).with_name("contextlib"))
_NO_TURN_YET = Turn(-1, is_waiting=False)
_turns = threading.RLock()


class Call:
    advice = ""  # added to what is said about a long wait

    def __init__(
        self, tree: Tree, hosts: Sequence[str], name: str, channel: str, index: int, timeout: float | None
    ) -> None:
        self._tree = tree
        self._hosts = hosts
        self._name = name
        self._channel = channel
        self._number = index * ROUNDS_PER_CALL - 1
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._site = caller()

    def round(self, payload: Any = None, combine: Combine | None = None) -> Any:
        """Wait for all ranks. Payloads and results must be plain data; `combine` runs at the root."""
        tree = self._tree
        is_main_channel = self._channel.startswith("main")
        attachments = []
        while tree.attached and is_main_channel:
            attachments.append(tree.attached.popleft())
        thread = threading.current_thread()
        in_script = thread is threading.main_thread() and thread.is_alive()  # and not in an exit handler
        arrival = Arrival(tree.rank, self._name, self._site, payload, attachments, in_script)
        verdict = self._next_round(tree.arrive, [arrival], combine)
        if not isinstance(verdict, Completed):
            raise self._error(verdict)
        if is_main_channel:
            progress.tick()
        if in_script and not tree.failure:
            tree.told.clear()  # The job has gone on, so the watchdog is needed again.
        return verdict.values[tree.rank]

    def attempt(self, action: Callable[[], T]) -> T:
        """Run something between two rounds. If it raises, every rank raises that, without waiting for the rest."""
        try:
            return action()
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> NoReturn:
        """Take the place of the next round. If several ranks fail, the first to tell the root wins."""
        tree = self._tree
        if not isinstance(error, Exception):  # An exit or an interrupt is this rank's own.
            self._number += 1
            self._cancel(self._number, RankLeft(tree.rank, f"it left in the middle:\n{trace_of(error)}"))
            raise error
        verdict = self._next_round(tree.cancel, RankRaised(RemoteError.of(error, tree.rank, tree.host)))
        if isinstance(verdict, RankRaised) and verdict.error.rank == tree.rank:
            note_origin(error, tree.rank, tree.host)
            raise error
        raise self._error(verdict)

    def share(self, value: Any, wanted: list[int] | None, *, offer: bool = True) -> list[Any]:
        """The values of the `wanted` ranks, or of all. A value that cannot travel raises on every rank."""
        data, is_plain = b"", True
        if offer:
            data, is_plain = self.attempt(lambda: self._pack(value))
        parts, are_all_plain = self.round((data, is_plain, wanted), _route)
        del data  # It may be large, and the values are about to be loaded beside it.
        if wanted is None:
            parts = pickle.loads(parts)
        values = self.attempt(lambda: [pickle.loads(part) for part in parts])
        if not are_all_plain:
            self.round()  # Loading may fail, so nobody goes on until all have done it.
        return values

    def _pack(self, value: Any) -> tuple[bytes, bool]:
        try:
            return for_other_ranks(value, crossing.to_own_device)
        except Exception as error:
            raise BadValue(
                f"{self._name} cannot send its {type(value).__name__} to the other ranks, because it cannot be "
                f"pickled ({error}). Send plain data, or a path to it."
            ) from error

    def _next_round(self, action: Callable[..., None], *arguments: Any) -> RoundVerdict:
        """`action` is the tree's `arrive` or `cancel`. It gets the round's key, and then the arguments."""
        tree = self._tree
        self._number += 1
        turn = Turn(self._number, is_waiting=True)
        try:
            with _turns:
                latest = tree.latest.get(self._channel, _NO_TURN_YET)
                if latest.is_waiting or latest.number > self._number:
                    self._refuse_overlap()
                tree.latest[self._channel] = turn
            key = RoundKey(self._channel, self._number)
            tree.post(action, key, *arguments)
            with progress.waiting_for_others:
                return self._wait(key)
        finally:
            if tree.latest.get(self._channel) is turn:
                tree.latest[self._channel] = Turn(self._number, is_waiting=False)

    def _cancel(self, number: int, verdict: RankRaised | TimeIsUp | RankLeft) -> None:
        self._tree.post(self._tree.cancel, RoundKey(self._channel, number), verdict)

    def _refuse_overlap(self) -> NoReturn:
        """The other ranks may have paired the two calls the other way round, so none can go on."""
        tree = self._tree
        error = OutOfStep(
            f"On {self._who(tree.rank)}, {self._name} at {self._site} overlaps another collective call, as when two "
            "threads make them at once. Their order would differ between ranks. Make them from one thread, or "
            "put the other thread's in `with nw.alone():`."
        )
        self._cancel(EVERY_ROUND, RankRaised(RemoteError.of(error, tree.rank, tree.host)))
        raise error

    def _wait(self, key: RoundKey) -> RoundVerdict:
        try:
            verdict = self._first_wait(key) or self._verdict_by(key, self._deadline)
            if verdict is None and not self._tree.failure:
                verdict = self._time_out(key)
        except BaseException as error:
            # The root may have finished this round already, and must then not wait for us in the next.
            left = RankLeft(self._tree.rank, f"it was interrupted there by {type(error).__name__}.")
            self._cancel(key.number, left)
            self._cancel(key.number + 1, left)
            raise
        if verdict is None:
            raise_failure(self._tree)
        return verdict

    def _first_wait(self, key: RoundKey) -> RoundVerdict | None:
        if self._channel != deadlock.CHANNEL or self._deadline is not None:
            return None
        verdict = self._verdict_by(key, time.monotonic() + deadlock.PATIENCE)
        if verdict is None and threading.current_thread() is threading.main_thread():
            deadlock.announce_wait(self._tree, key.number)
        return verdict

    def _time_out(self, key: RoundKey) -> RoundVerdict | None:
        """Ask the root to end the round for all ranks. None if the job fails meanwhile."""
        assert self._timeout is not None
        time_is_up = TimeIsUp(self._timeout)
        self._cancel(key.number, time_is_up)
        verdict = self._verdict_by(key, time.monotonic() + _GRACE)
        if verdict is not None or self._tree.failure:
            return verdict
        # The root is busy or stopped. It may yet finish this round, and must then not wait for us in the next.
        self._cancel(key.number + 1, time_is_up)
        return time_is_up

    def _verdict_by(self, key: RoundKey, deadline: float | None) -> RoundVerdict | None:
        """None at the deadline, or if the job fails. A result that came before the failure still counts."""
        inbox = self._tree.inbox(self._channel)
        while not (self._tree.failure and inbox.empty()):
            left = None if deadline is None else max(0, deadline - time.monotonic())
            try:
                result = inbox.get(timeout=left)
            except Empty:
                return None
            if result is None:
                continue
            if result.key.number == EVERY_ROUND:
                inbox.put(result)  # It is the result of the next round too.
                return result.verdict
            if result.key != key:  # It is of a round that this rank gave up on.
                continue
            if not isinstance(result.verdict, StillWaiting):
                return result.verdict
            self._report_wait(result.verdict)
        return None

    def _report_wait(self, wait: StillWaiting) -> None:
        if wait.speaker == self._tree.rank or self._channel == START:
            who = self._who(*wait.missing)
            warn(f"{self._name} at {self._site} has waited {wait.seconds:.0f} s for {who}.{self.advice}")

    def _who(self, *ranks: int) -> str:
        return name_ranks(ranks, self._hosts)

    def _error(self, verdict: RoundVerdict) -> BaseException:
        match verdict:
            case RankRaised(error):
                return error.rebuild()
            case CallsDiffer(sides):
                lines = "".join(f"  {self._who(one.rank)} called {one.call} at {one.site}\n" for one in sides)
                return OutOfStep(
                    f"The ranks made different calls:\n{lines}Every rank must make the same collective calls "
                    "in the same order, so none may be under `if`."
                )
            case RankLeft(rank, how):
                _mark_as_told(self._tree, rank)
                message = f"{self._who(rank)} will never complete {self._name} at {self._site}: {how}"
                return RankLost(message, rank, self._hosts[rank] if self._hosts else None)
            case TimeIsUp(seconds, missing):
                return self._timed_out(seconds, missing)
        raise AssertionError(f"{type(verdict).__name__} is no error")

    def _timed_out(self, seconds: float, missing: list[int] | None) -> TimedOut:
        here = f"{self._name} at {self._site}"
        who = self._who(*missing) if missing else "the rank that coordinates, which is busy or stopped"
        if self._channel == START:
            return TimedOut(
                f"The job did not start within {seconds:g} s, for lack of {who}. Look in their logs, and check "
                "that they run this script too. NODEWISE_CONNECT_TIMEOUT, or timeout=, sets the limit."
                + self.advice
            )
        return TimedOut(
            f"{here} gave up after timeout={seconds:g} s, waiting for {who}. Raise or remove the timeout."
        )


def _route(payloads: list[tuple[bytes, bool, list[int] | None]]) -> list[Any]:
    """For `share`: each rank gets the pickles that it wants, and whether all of them are plain."""
    parts = [data for data, _, _ in payloads]
    are_all_plain = all(is_plain for _, is_plain, _ in payloads)
    wishes = [wanted for _, _, wanted in payloads]
    if wishes[0] is None:  # Then every rank wants all.
        # As one object, many small values are shared among the connections just as a large one is.
        return [(pickle.dumps(parts, PROTOCOL), are_all_plain)] * len(payloads)
    return [([parts[rank] for rank in wanted or []], are_all_plain) for wanted in wishes]


def raise_failure(tree: Tree) -> NoReturn:
    assert tree.failure
    if tree.failure.rank is None:
        raise NodewiseError(tree.failure.message)
    _mark_as_told(tree, tree.failure.rank)
    raise RankLost(tree.failure.message, tree.failure.rank, tree.failure.host)


def _mark_as_told(tree: Tree, rank: int) -> None:
    # An error in a background thread leaves the main one as stuck as it was, so the watchdog must still act.
    if threading.current_thread() is threading.main_thread():
        tree.told.add(rank)


def count_call() -> None:
    """Tell the watcher that a public call has ended. A line that keeps calling shows that training has begun."""
    progress.tick(None if progress.has_stepped() else caller())


def caller() -> str:
    """The file and line of the nearest frame that is not ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
