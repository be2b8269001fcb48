"""This process's connection to the rest of its job, made on first use and kept until exit."""

import contextlib
import itertools
import os
import pickle
import secrets
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._base import exit_hooks, pickling, sockets
from .._base.errors import BadValue, NodewiseError, RankLost, shortage
from .._base.remote_errors import RemoteError
from .._base.sockets import host_name
from .._base.text import warn
from .._devices import crossing, torch_private
from .._placement.cpus import affinity
from .._placement.placement import SINGLE, Placement
from .._schedulers import current as scheduler
from . import identity, leaving, watching
from .alone import FOLLOWING, open_blocks
from .protocol.call import Call, raise_failure
from .protocol.messages import EVERY_ROUND, RankRaised, RoundKey
from .protocol.rounds import Attachments, Combine
from .protocol.tree import Tree
from .startup.join import Roster, join
from .startup.rendezvous import choose_rendezvous


class Session:
    """A job's ranks, connected. A job of one has no tree."""

    def __init__(self, placement: Placement, tree: Tree | None = None, roster: Roster | None = None) -> None:
        roster = roster or Roster([host_name()], [0], sockets.LOOPBACK, [affinity()], secrets.token_bytes(32))
        self.placement = placement
        self.tree = tree
        self.roster = roster
        self.rank = placement.rank
        self.world_size = len(roster.hosts)
        self.hosts = roster.hosts
        self.nodes = roster.nodes
        self.address = roster.address
        self.masks = roster.masks
        self.key = roster.key
        self.node_ranks = [rank for rank, node in enumerate(self.nodes) if node == self.nodes[self.rank]]
        self._calls: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._main = "main"  # the channel that stands for "main" inside the open blocks
        self._failed_blocks: Counter[str] = Counter()  # by the channel that they were entered from

    def call(self, name: str, *, channel: str = "main", timeout: float | None = None) -> Call:
        """Begin a collective call. Each channel is its own sequence of calls, for one thread at a time."""
        assert self.tree
        if channel == "main":
            channel = self._main
        return Call(self.tree, self.hosts, name, channel, next(self._calls[channel]), timeout)

    def exchange(
        self, name: str, value: Any, combine: Combine | None = None, *, channel: str = "main"
    ) -> Any:
        """Every rank's value; or this rank's element of `combine(values)`, which runs in one process."""
        if not self.tree:
            return combine([value])[0] if combine else [value]
        call = self.call(name, channel=channel)
        if combine is None:
            return call.share(value, None)

        def combine_packed(parts: list[bytes]) -> list[bytes]:
            return _map_shared(pickling.plain, combine([crossing.loads_in_transit(part) for part in parts]))

        packed = call.attempt(lambda: crossing.dumps_for_ranks(value))
        return pickle.loads(call.round(packed, combine_packed))

    def together(
        self, name: str, action: Callable[[], Any], combine: Combine | None = None, *, channel: str = "main"
    ) -> Any:
        """Every rank runs `action`. When all have ended, all raise the lowest rank's error, if there is one.

        Otherwise each gets its element of `combine(results)`, or without `combine` all the results.
        """
        result = None
        own_error = None
        try:
            result = action()
        except RankLost:
            raise
        except Exception as error:
            if not self.tree:
                raise
            own_error = error

        def settle(outcomes: list[Any]) -> list[Any]:
            """Each rank gives a result and an error, and gets an answer and the first error."""
            for _, failure in outcomes:
                if failure:
                    return [(None, failure)] * len(outcomes)
            results = [result for result, _ in outcomes]
            if combine is None:
                return [(results, None)] * len(outcomes)
            return _map_shared(lambda answer: (answer, None), combine(results))

        packed = None if own_error is None else RemoteError.of(own_error, self.rank, self.hosts[self.rank])
        answer, failure = self.exchange(name, (result, packed), settle, channel=channel)
        if not failure:
            return answer
        if own_error is not None and failure.rank == self.rank:
            raise own_error
        raise failure.rebuild()

    @contextlib.contextmanager
    def block(self, name: str) -> Iterator[None]:
        """`together` as a block, which may make collective calls itself. All ranks enter it and leave it at once.

        The first error is raised on every rank, also inside those calls. A rank that raises waits for nobody,
        because the others may be in one of torch's collectives.
        """
        if not self.tree:
            yield
            return
        call = self.call(name)
        call.round()
        outer = self._main
        # A failure ends a channel for good, so the block after a failed one gets a new channel.
        inner = f"{outer}/{self._failed_blocks[outer]}"
        self._main = inner
        try:
            try:
                yield
            except BaseException as error:
                call.fail(error)
            call.round()
        except BaseException as error:
            self._failed_blocks[outer] += 1
            if isinstance(error, Exception):
                cause = RemoteError.of(error, self.rank, self.hosts[self.rank])
                self.tree.post(self.tree.cancel, RoundKey(inner, EVERY_ROUND), RankRaised(cause))
            raise
        finally:
            self._main = outer

    def attach(self, attachment: Any) -> None:
        """Send small, plain data along with this rank's next round on the main channel."""
        if self.tree:
            self.tree.attached.append(attachment)

    def read_attachments_with(self, read: Callable[[Attachments], object]) -> None:
        """The root calls `read` before it decides a round that has some. If that raises, every rank raises it."""
        if self.tree:
            self.tree.read_attached = read

    def check(self) -> None:
        """Raise `RankLost` if a rank has gone without a clean finish."""
        if self.tree and self.tree.failure:
            raise_failure(self.tree)


def _map_shared(function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    """Ranks that share one value also share its result, which is then sent only once."""
    distinct = {id(value): value for value in values}
    results = {key: function(value) for key, value in distinct.items()}
    return [results[id(value)] for value in values]


@dataclass
class _Membership:
    session: Session | None = None
    finished: bool = False
    warned: bool = False
    lock: Any = field(default_factory=threading.RLock)


_own = exit_hooks.per_process(_Membership())


def current(
    *, rendezvous: str | None = None, fallback: Path | None = None, timeout: float | None = None
) -> Session:
    """The job, connected; or a job of one, which is not remembered. `fallback` is a shared folder to meet in."""
    blocks = open_blocks()
    if blocks:
        if blocks[-1] == FOLLOWING:
            raise NodewiseError(
                "A collective call cannot be made inside `nw.first`, because the leaders have already left the "
                "block. Move it out of the block, or put it in `with nw.alone():`."
            )
        return Session(SINGLE)
    session = connected()
    if session:
        return session
    with _own.lock:
        try:
            return _connect(rendezvous, fallback, timeout)
        except (OSError, RuntimeError) as error:
            problem = shortage(error)
            if problem:
                raise NodewiseError(f"The job cannot start, because this rank {problem}") from error
            raise


def connected() -> Session | None:
    """The job, if this process has joined one, even inside `alone`."""
    return None if _own.finished else _own.session


def _connect(rendezvous: str | None, fallback: Path | None, timeout: float | None) -> Session:
    if _own.finished:
        raise NodewiseError(
            "nw.shutdown() has been called, and it is final. Move it after the last nodewise call."
        )
    if _own.session:
        return _own.session
    placement = identity.locate()
    if placement.world_size == 1:
        return _job_of_one(placement)
    identity.refuse_in_child(placement)
    if placement.world_size is None:
        raise BadValue(
            f"This is rank {placement.rank}, but its launcher ({placement.launcher}) does not say how many ranks "
            "there are. Set WORLD_SIZE and RANK on every rank, or NODEWISE_LAUNCHER=single to run as a job of one."
        )
    group = identity.live_group()
    store = torch_private.default_store() if group else None
    place = choose_rendezvous(placement, os.environ, rendezvous, store, fallback)
    for observer in identity.before_joining:
        observer()
    tree, roster = join(placement, placement.world_size, place, timeout)
    identity.claim(placement)
    _own.session = Session(placement, tree, roster)
    leaving.watch_ending(tree)
    exit_hooks.at_exit(_finish)
    watching.watch_together(placement, roster, tree, timeout)
    return _own.session


def _job_of_one(placement: Placement) -> Session:
    if not _own.warned and placement.launcher == "single":
        message = scheduler.unused_tasks()
        if message:
            _own.warned = True
            warn(message)
    session = Session(placement)
    watching.watch_alone(placement, session.roster)
    return session


def _finish() -> None:
    _own.finished = True


def shutdown() -> None:
    """Leave the job, for good. It also happens at exit, and does not wait for the other ranks.

    Saves under way are finished first. Ranks that still make collective calls get `RankLost`. At exit, rank 0's
    process stays until the others have finished or are lost.
    """
    if _own.finished:
        return
    try:
        exit_hooks.run_before_shutdown()
    finally:
        _own.finished = True
        if _own.session and _own.session.tree:
            leaving.leave(_own.session.tree, sys.exception())
