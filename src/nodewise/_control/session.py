"""This process's connection to the rest of its job, made on first use and kept until exit."""

import contextlib
import itertools
import os
import pickle
import secrets
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from .._errors import BadValue, NodewiseError, RankLost, warn
from .._placement.allocation import unused_tasks
from .._placement.cpus import affinity
from .._placement.placement import SINGLE, Placement
from . import ending, meeting, net, whoami
from .alone import FOLLOWING, open_blocks
from .call import Call, raise_failure
from .join import Roster, host_name, join
from .judge import EVERY_ROUND, Combine
from .tree import Failure, Tree
from .values import is_peer_gone, pack_error, trace_of, unpack_error

T = TypeVar("T")


class Session:
    """A job's ranks, connected. A job of one has no tree."""

    def __init__(self, placement: Placement, tree: Tree | None = None, roster: Roster | None = None) -> None:
        roster = roster or Roster([host_name()], [0], net.LOOPBACK, [affinity()], secrets.token_bytes(32))
        self.placement, self.tree = placement, tree
        self.rank, self.world_size = placement.rank, len(roster.hosts)
        self.hosts, self.nodes, self.address = roster.hosts, roster.nodes, roster.address
        self.masks, self.key = roster.masks, roster.key
        self.node_ranks = [rank for rank, node in enumerate(self.nodes) if node == self.nodes[self.rank]]
        self._calls: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._main = "main"

    def call(self, name: str, *, channel: str = "main", timeout: float | None = None) -> Call:
        """Begin a collective call. Each channel is its own sequence of calls, for one thread at a time."""
        assert self.tree
        channel = self._main if channel == "main" else channel
        return Call(self.tree, self.hosts, name, channel, next(self._calls[channel]), timeout)

    def exchange(
        self,
        name: str,
        value: Any,
        combine: Combine | None = None,
        *,
        channel: str = "main",
        timeout: float | None = None,
    ) -> Any:
        """Every rank's value; or this rank's element of `combine(values)`, which runs in one process."""
        if not self.tree:
            return combine([value])[0] if combine else [value]
        call = self.call(name, channel=channel, timeout=timeout)
        if combine is None:
            return call.share(value, None)

        def combine_packed(parts: list[bytes]) -> list[bytes]:
            results = combine([pickle.loads(part) for part in parts])
            packed = {
                key: pickle.dumps(result, 5) for key, result in {id(each): each for each in results}.items()
            }
            return [packed[id(result)] for result in results]

        return pickle.loads(call.round(call.attempt(lambda: pickle.dumps(value, 5)), combine_packed))

    def together(
        self, name: str, action: Callable[[], Any], combine: Combine | None = None, *, channel: str = "main"
    ) -> Any:
        """Every rank runs `action`. When all have ended, all raise the lowest rank's error, if there is one.

        Otherwise each gets its element of `combine(results)`, or without `combine` all the results.
        """
        result = own = None
        try:
            result = action()
        except RankLost:
            raise
        except Exception as error:
            if not self.tree:
                raise
            own = error

        def settle(outcomes: list[Any]) -> list[Any]:
            results = [result for result, _ in outcomes]
            failure = next((failure for _, failure in outcomes if failure), None)
            if failure or not combine:
                return [(None if failure else results, failure)] * len(outcomes)
            answers = combine(results)
            pairs = {id(answer): (answer, None) for answer in answers}  # one object is sent only once
            return [pairs[id(answer)] for answer in answers]

        packed = None if own is None else pack_error(own, self.rank, self.hosts[self.rank])
        answer, failure = self.exchange(name, (result, packed), settle, channel=channel)
        if failure:
            raise own if own is not None and failure["rank"] == self.rank else unpack_error(failure)
        return answer

    def everywhere(self, name: str, work: Callable[[], T]) -> list[T]:
        """Like `together`, for work that makes collective calls itself. The first error ends those on all ranks."""
        assert self.tree
        call, outer = self.call(name), self._main
        call.round()
        self._main = inner = f"{name} {next(self._calls[name])}"
        try:
            result = work()
        except Exception as error:
            try:
                call.fail(error)
            except Exception as cause:
                packed = pack_error(cause, self.rank, self.hosts[self.rank])
                self.tree.post(self.tree.cancel, (inner, EVERY_ROUND), "raised", packed)
                raise
        finally:
            self._main = outer
        return call.share(result, None)

    def check(self) -> None:
        """Raise `RankLost` if a rank has gone without a clean finish."""
        if self.tree and self.tree.failure:
            raise_failure(self.tree)


_session: Session | None = None
_owner = os.getpid()
_finished = False
_warned = False
_lock = threading.RLock()


def current(
    *, rendezvous: str | None = None, fallback: Path | None = None, timeout: float | None = None
) -> Session:
    """The job, connected; or a job of one, which is not remembered. `fallback` is a shared folder to meet in."""
    if blocks := open_blocks():
        if blocks[-1] == FOLLOWING:
            raise NodewiseError(
                "A collective call cannot be made inside `nw.first`, because the leaders have already left the "
                "block. Move it out of the block, or put it in `with nw.alone():`."
            )
        return Session(SINGLE)
    if _session and _owner == os.getpid() and not _finished:
        return _session
    with _lock:
        return _connect(rendezvous, fallback, timeout)


def connected() -> Session | None:
    """The job, if this process has joined one, even inside `alone`."""
    return _session if _owner == os.getpid() and not _finished else None


def _connect(rendezvous: str | None, fallback: Path | None, timeout: float | None) -> Session:
    global _session, _owner, _finished, _warned
    if _owner != os.getpid():
        _session, _owner, _finished = None, os.getpid(), False
    if _finished:
        raise NodewiseError(
            "nw.shutdown() has been called, and it is final. Move it after the last nodewise call."
        )
    if _session:
        return _session
    placement = whoami.locate()
    if placement.world_size == 1:
        if not _warned and placement.launcher == "single" and (message := unused_tasks(os.environ)):
            _warned = True
            warn(message)
        return Session(placement)
    whoami.refuse_in_child(placement)
    if placement.world_size is None:
        raise BadValue(
            f"This is rank {placement.rank}, but its launcher ({placement.launcher}) does not say how many ranks "
            "there are. Set WORLD_SIZE and RANK on every rank, or NODEWISE_LAUNCHER=single to run as a job of one."
        )
    group = whoami.live_group()
    store = group.distributed_c10d._get_default_store() if group else None
    place = meeting.plan(placement, os.environ, rendezvous, store, fallback)
    for observer in whoami.before_joining:
        observer()
    tree, roster = join(placement, placement.world_size, place, timeout)
    whoami.claim(placement)
    _session = Session(placement, tree, roster)
    ending.on_error(lambda error: _announce(tree, error))
    ending.at_very_end(lambda: _linger(tree))
    return _session


def before_shutdown(action: Callable[[], object]) -> None:
    """Run `action` in `shutdown` or at exit, while still connected. If it raises at exit, the status is 1."""
    ending.first(action)


def shutdown() -> None:
    """Leave the job, for good. It also happens at exit, and does not wait for the other ranks.

    Saves under way are finished first. Ranks that still make collective calls get `RankLost`. At exit, rank 0's
    process stays until the others have finished or are lost.
    """
    global _finished
    if _owner != os.getpid() or _finished:
        return
    try:
        ending.run_first()
    finally:
        _finished = True
        if _session and _session.tree:
            _leave(_session.tree, sys.exception())


def _leave(tree: Tree, error: BaseException | None) -> None:
    how = "it has finished. Every rank must make the same collective calls."
    tree.finished = True
    tree.post(tree.leave, {tree.rank: f"it shut down while handling:\n{trace_of(error)}" if error else how})


def _announce(tree: Tree, error: BaseException) -> None:
    """Tell the others why this rank is ending, unless it is only a victim."""
    trace = trace_of(error)
    if is_peer_gone(error) and tree.failed.wait(1) and tree.failure and not tree.told:
        warn(f"the error above follows from this: {tree.failure.message}")
    message = f"rank {tree.rank} on {tree.host} failed:\n{trace}"
    tree.post(tree.fail, Failure(message, tree.rank, tree.host))


def _linger(tree: Tree) -> None:
    global _finished
    if not ending.is_ending_badly():
        if not _finished:
            _leave(tree, None)
        if not tree.idle.wait(0.5):
            hang_up_torch()
            tree.idle.wait()
    _finished = True
    tree.close()


def hang_up_torch() -> None:
    """Close torch's connections, so that a rank in a collective that we will never make does not wait for us."""
    if not (dist := whoami.live_group()):
        return
    torch = sys.modules["torch"]
    # Destroying a group closes nothing while DDP holds it. But gloo closes them all when a receive times out.
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(Exception):
            if group.size() > 1 and "gloo" in dist.get_backend_config(group):
                peer, tag = (group.rank() + 1) % group.size(), 2**31 - 1
                group.recv([torch.zeros(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))


def check_timeout(timeout: object, name: str = "timeout") -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 <= timeout < 1e9):
        raise BadValue(f"{name}={timeout!r} is not a length of time. Give a number of seconds, or None.")
