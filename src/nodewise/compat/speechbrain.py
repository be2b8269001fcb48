"""The names of `speechbrain.utils.distributed`. Only the checkpoint conversion imports SpeechBrain."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar

import nodewise as nw

from .._base.errors import BadValue
from .._base.variables import number, text
from .._devices.choice import torchs_own_choice
from . import _core, _waits
from ._speechbrain_blocks import Unsynchronised, is_unsynchronised

__all__ = [
    "MainProcessContext",
    "OncePerNodeContext",
    "convert_torch_save_hooks_to_once_per_node",
    "ddp_all_reduce",
    "ddp_barrier",
    "ddp_broadcast",
    "ddp_init_group",
    "ddp_prevent_block",
    "get_local_rank",
    "get_rank",
    "if_main_process",
    "infer_device",
    "is_distributed_initialized",
    "is_local_rank_zero",
    "main_process_only",
    "once_per_node",
    "rank_prefixed_message",
    "run_on_main",
    "run_once_per_node",
    "torch_save_once_per_node",
]

P = ParamSpec("P")
T = TypeVar("T")

_GROUP_TIMEOUT = 7200  # SpeechBrain's own, whose internal waits still go through torch's group
_REDUCTIONS: dict[str, Any] = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max"}


def get_rank() -> int | None:
    """`None` when no launcher started this process."""
    placement = _core.locate()
    return None if placement.launcher == "single" else placement.rank


def get_local_rank() -> int | None:
    """`None` when no launcher gives one."""
    placement = _core.locate()
    if placement.launcher != "single" and placement.local_rank is not None:
        return placement.local_rank
    if os.environ.get("LOCAL_RANK") == "-1":  # Some libraries set that for a single process.
        return None
    return number(os.environ, "LOCAL_RANK")


def if_main_process() -> bool:
    return nw.is_main()


def is_local_rank_zero() -> bool:
    return _core.position("local_rank") == 0


def is_distributed_initialized() -> bool:
    return _core.live_group() is not None


def rank_prefixed_message(message: str) -> str:
    rank = get_rank()
    return message if rank is None else f"[rank: {rank}] {message}"


def infer_device() -> str:
    """This rank's device. It is `cuda:0`, whatever the local rank, when each task sees one GPU."""
    return torchs_own_choice(get_local_rank())


def ddp_init_group(run_opts: Mapping[str, Any]) -> None:
    """`nw.init` with `run_opts["distributed_backend"]`. A script that runs as one process gets no group."""
    if _core.locate().world_size != 1 or text(os.environ, "LOCAL_RANK") == "0":
        nw.init(backend=run_opts["distributed_backend"], group_timeout=_GROUP_TIMEOUT)


class MainProcessContext(Unsynchronised):
    """The block runs on every rank. In it, `ddp_barrier`, `ddp_broadcast` and `ddp_all_reduce` do nothing."""


class OncePerNodeContext(Unsynchronised):
    """The same as `MainProcessContext`."""


class _Prevented(int):
    """A truth value that is also a context manager."""

    def __enter__(self) -> Self:
        self._block = Unsynchronised().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._block.__exit__(*error)

    def __repr__(self) -> str:
        return repr(bool(self))


def ddp_prevent_block() -> _Prevented:
    """Whether the three `ddp_` collectives do nothing here. `with ddp_prevent_block():` makes that so."""
    is_single = _core.locate().world_size == 1 and not is_distributed_initialized()
    return _Prevented(is_unsynchronised() or _core.is_alone() or is_single)


def ddp_barrier() -> None:
    if not is_unsynchronised():
        nw.barrier()


def ddp_broadcast(communication_object: T, src: int = 0) -> T:
    return communication_object if ddp_prevent_block() else nw.broadcast(communication_object, src)


def ddp_all_reduce(communication_object: Any, reduce_op: Any) -> Any:
    """Reduce a tensor over the ranks, in place, and return it."""
    if ddp_prevent_block():
        return communication_object
    dist = _core.live_group()
    op = _REDUCTIONS.get(getattr(reduce_op, "name", ""))
    if dist:
        dist.all_reduce(communication_object, op=reduce_op)
    elif op:
        communication_object.detach().copy_(nw.reduce(communication_object, op))
    else:
        raise BadValue(f"reduce_op={reduce_op!r} needs torch's process group. Call ddp_init_group first.")
    return communication_object


def main_process_only(function: Callable[P, T]) -> Callable[P, T]:
    """Every rank makes the call, rank 0 runs it, and all get its result or its exception. It may recurse."""

    @functools.wraps(function)
    def on_main(*args: P.args, **kwargs: P.kwargs) -> Any:
        guarded = Unsynchronised()(function)
        if is_unsynchronised():
            return guarded(*args, **kwargs) if if_main_process() else None
        return nw.once(guarded)(*args, **kwargs)

    return on_main


def once_per_node(function: Callable[P, T]) -> Callable[P, T | None]:
    """Node leaders run the call. The others get `None` at once, so it is not collective."""

    @functools.wraps(function)
    def on_leaders(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return Unsynchronised()(function)(*args, **kwargs) if is_local_rank_zero() else None

    return on_leaders


def run_on_main(
    func: Callable[..., T],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    post_func: Callable[..., object] | None = None,
    post_args: Sequence[Any] | None = None,
    post_kwargs: Mapping[str, Any] | None = None,
    run_post_on_main: bool = False,
) -> T:
    """Every rank calls this, and gets what `func` returned or raised on rank 0.

    `post_func` then runs on the other ranks, or on all with `run_post_on_main`. Its result is dropped.
    """
    result = _bind(main_process_only(func), args, kwargs)()
    if post_func is not None:
        _follow_up(_bind(post_func, post_args, post_kwargs), run_post_on_main, if_main_process(), None)
    return result


def run_once_per_node(
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    post_func: Callable[..., Any] | None = None,
    post_args: Sequence[Any] | None = None,
    post_kwargs: Mapping[str, Any] | None = None,
    run_post_on_all: bool = False,
) -> Any:
    """Every rank calls this, and waits for the node leaders to run `func`. If one raises, all raise that.

    Leaders get `func`'s result and the others `None`. `post_func` then runs on the others, or on all with
    `run_post_on_all`, and a rank that ran it gets its result instead.
    """
    is_leader = is_local_rank_zero()
    work = _bind(once_per_node(func), args, kwargs)
    with _waiting_for_all("run_once_per_node"):
        result = work()
    if post_func is None:
        return result
    return _follow_up(_bind(post_func, post_args, post_kwargs), run_post_on_all, is_leader, result)


def _waiting_for_all(name: str) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if is_unsynchronised() else _waits.all_or_none(name)


def _bind(func: Callable[..., T], args: Any, kwargs: Any) -> Callable[[], T]:
    if args is None:  # They may be a tensor, which has no truth value.
        args = ()
    return functools.partial(func, *args, **(kwargs or {}))


def _follow_up(post: Callable[[], Any], on_all: bool, is_leader: bool, result: Any) -> Any:
    if on_all:
        return post()
    with _waiting_for_all("post_func"):
        return result if is_leader else post()


@once_per_node
def torch_save_once_per_node(obj: Any, path: str | os.PathLike[str]) -> None:
    """Node leaders save `obj.state_dict()`. The file is never seen half written, even on a disk that they share."""
    import torch

    nw.ensure(path, functools.partial(torch.save, obj.state_dict()), overwrite=True)


def convert_torch_save_hooks_to_once_per_node() -> None:
    """Make every SpeechBrain `Checkpointer` save, prune and resume once per filesystem. Call it on every rank."""
    from ._speechbrain_checkpoints import convert

    convert(torch_save_once_per_node, main_process_only, once_per_node)
