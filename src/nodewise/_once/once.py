"""Runs code on one rank of each group while the others wait."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar, overload

from .._base.arguments import optional_seconds
from .._base.errors import BadValue, NodewiseError
from .._base.files import MOST_NAMES, await_names, await_visible, exists, names_in
from .._collective.alone import FOLLOWING, FREE, block, open_blocks
from .._collective.protocol.call import Call
from .._collective.session import Session, current
from .._watch import progress
from .filesystem_groups import Filesystem, find_leaders

P = ParamSpec("P")
T = TypeVar("T")
Per = Literal["job", "node"] | Filesystem


@overload
def once(fn: Callable[P, T], *, per: Per = "job", timeout: float | None = None) -> Callable[P, T]: ...
@overload
def once(*, per: Per = "job", timeout: float | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def once(fn: Any = None, *, per: Per = "job", timeout: float | None = None) -> Any:
    """Wrap a function so that each call runs it once per job, node or filesystem.

    Every rank must make the call. When all have arrived, each group's lowest rank runs the function, and
    every rank returns its leader's result. If a leader raises, every rank raises that. If a rank is gone,
    the others raise `RankLost`.

    `per` is "job", "node" or `nw.filesystem(path)`. The ranks wait for as long as the function takes, unless
    `timeout` gives a number of seconds.
    """
    optional_seconds(timeout, "timeout")
    _check(per)
    if fn is None:
        return lambda fn: once(fn, per=per, timeout=timeout)
    if not callable(fn):
        raise BadValue(
            f"nw.once was given {fn!r}, which is not a function. Write @nw.once or @nw.once(per=...)."
        )
    name = f"once({_name_of(fn)}, per={_kind(per)})"

    # A map's fingerprint covers the values that this closes over, so they stay as they were given. A function that
    # was submitted before an upgrade carries this code, so the helpers that it calls keep their names.
    @functools.wraps(fn)
    def run_once(*args: Any, **kwargs: Any) -> Any:
        def lead() -> Any:
            with block(per):
                return fn(*args, **kwargs)

        _check_nesting(per)
        limit = optional_seconds(timeout, "timeout")
        session = current(timeout=limit)
        if not session.tree:
            with progress.working_alone:
                return lead()
        call = session.call(name, timeout=limit)
        leader, followed = _gather(call, session, per)
        with progress.working_alone:
            if leader == session.rank:
                additions = _watch_folder(per if followed else None)
                result = call.attempt(lead)
                call.share((result, additions()), [], offer=followed)
            else:
                [(result, added)] = call.share(None, [leader], offer=False)
                _catch_up(per, added, result)
        return result

    return run_once


@contextmanager
def first(*, per: Per = "job", timeout: float | None = None) -> Iterator[None]:
    """Run the block on each group's leader, and then on everyone else: for code that has its own cache.

    Every rank must enter it. If a leader's turn raises, every rank raises that, and no other rank takes its
    turn. If a rank is gone, the others raise `RankLost`. `per` and `timeout` are as for `once`.
    """
    timeout = optional_seconds(timeout, "timeout")
    _check(per)
    _check_nesting(per)
    if FOLLOWING in open_blocks()[-1:]:  # the leaders have been through this block too
        yield
        return
    session = current(timeout=timeout)
    if not session.tree:
        with progress.working_alone, block(per):
            yield
        return
    call = session.call(f"first(per={_kind(per)})", timeout=timeout)
    leader, followed = _gather(call, session, per)
    with progress.working_alone:
        if leader != session.rank:
            [added] = call.share(None, [leader], offer=False)
            _catch_up(per, added, None)
            with block(FOLLOWING):
                yield
            return
        additions = _watch_folder(per if followed else None)
        try:
            with block(per):
                yield
        except BaseException as error:
            call.fail(error)
        call.share(additions(), [])


def _check(per: object) -> None:
    if not isinstance(per, Filesystem) and per not in ("job", "node"):
        raise BadValue(f'per={per!r} is not a group. Give "job", "node" or nw.filesystem(path).')


def _kind(per: object) -> str:
    return "filesystem" if isinstance(per, Filesystem) else str(per)


def _name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    if name.endswith("<lambda>"):
        return f"{name} of line {fn.__code__.co_firstlineno}"
    return name


def _check_nesting(per: Per) -> None:
    """Inside a leader's turn a call runs directly, so it runs once for each leader of the outermost group."""
    blocks = open_blocks()
    if not blocks or FREE in blocks or blocks[0] in ("job", FOLLOWING) or per == "node":
        return
    outer = blocks[0]
    if isinstance(outer, Filesystem) and isinstance(per, Filesystem) and per.path.is_relative_to(outer.path):
        return
    raise NodewiseError(
        f"A call with per={_kind(per)} is inside one with per={_kind(outer)}, so on a cluster it could run more "
        "often than it promises. Move it out, use nw.ensure, or put it in `with nw.alone():` to allow that."
    )


def _gather(call: Call, session: Session, per: Per) -> tuple[int, bool]:
    """Wait for all ranks. Returns this rank's leader, and whether that leader has any follower."""
    if isinstance(per, Filesystem):
        leaders = find_leaders(call, per.path)
        return leaders[session.rank], leaders.count(leaders[session.rank]) > 1
    call.round()
    if per == "job":
        return 0, True
    return session.node_ranks[0], len(session.node_ranks) > 1


def _watch_folder(per: Per | None) -> Callable[[], list[str] | None]:
    """Returns a function that tells which names have been added since, or None if the path is missing.

    Only leaders list the folder, because on a parallel filesystem a large listing is slow for everyone.
    """
    if not isinstance(per, Filesystem):
        return lambda: None
    path = per.path
    old = set(names_in(path))

    def additions() -> list[str] | None:
        if not exists(path):
            return None
        return [name for name in names_in(path) if name not in old][:MOST_NAMES]

    return additions


def _catch_up(per: Per, added: list[str] | None, result: object) -> None:
    """What the leader wrote must show here before the call returns."""
    if isinstance(per, Filesystem) and added is not None:
        await_visible(per.path)
        await_names(per.path, added)
    if isinstance(result, Path) and per != "node":
        exists(result.absolute())
