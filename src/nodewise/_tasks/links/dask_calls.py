"""What a Dask worker runs for the caller.

A pool lives in one long task, so the cluster sees its worker as busy and ends it if the caller dies. Orders are
direct calls, not tasks: they cost the scheduler little, and Dask never keeps or recomputes a result.
"""

import asyncio
import pickle
import time
from concurrent.futures import Future, wait
from typing import NamedTuple

from ..._base.pickling import PROTOCOL
from ..._schedulers import current
from ..journal.leftovers import Kept
from ..messages import Order
from ..workers import remote_pool
from ..workers.keeper import Attachment, Keeper
from . import dask_private


class Origin(NamedTuple):
    """The scheduler's names for a Dask worker's job and node. They are empty outside a job."""

    job: str
    node: str
    kept: Kept | None = None  # if the job outlives its drivers


# Each pool, by the key of the task that keeps it. The first order makes the pool.
_pools: dict[str, Future[remote_pool.RemotePool | Attachment]] = {}
keeper: Keeper | None = None  # Only a worker job that outlives its drivers has one.


def forget_driver() -> None:
    """An order of its that is still on its way must not start a pool."""
    while _pools:
        _, pool = _pools.popitem()
        pool.cancel()


def serve(key: str) -> None:
    import distributed

    is_abandoned = dask_private.abandonment_check(distributed.get_worker(), key)
    distributed.secede()  # The worker's threads stay free for other work.
    pool: Future[remote_pool.RemotePool | Attachment] = Future()
    _pools[key] = pool
    while not pool.done() and not is_abandoned():
        wait([pool], 0.2)
    if pool.done() and not pool.cancelled():
        pool.result().serve(is_abandoned)
    if is_abandoned():
        _pools.pop(key, None)


def ping() -> None:
    """To call this, a worker must import nodewise. That fails more clearly in a call than in a task."""


async def offer(key: str, cpus: int, with_gpus: bool) -> bytes | None:
    """An `Offer` and its `Origin`, or None while the worker is busy with other people's tasks."""
    for _ in range(100):
        if key in _pools:
            share = await asyncio.to_thread(remote_pool.offer, cpus, with_gpus)
            job = current.own_job()
            origin = Origin(
                job.id if job else "", current.node_name() or "", keeper.kept() if keeper else None
            )
            return pickle.dumps((share, origin))
        await asyncio.sleep(0.01)
    return None


async def exchange(key: str, data: bytes) -> bytes:
    order: Order = pickle.loads(data)
    if order.start:
        start = keeper.attach if keeper else remote_pool.RemotePool
        _pools[key].set_result(start(*order.start))
    pool = _pools[key].result(0)
    began = time.monotonic()
    pool.take(order)
    if order.wait and not pool.news.is_set():
        await asyncio.to_thread(pool.news.wait, order.wait)
    report = pool.report()._replace(waited=time.monotonic() - began)
    if report.ended:
        _pools.pop(key, None)
    return pickle.dumps(report, PROTOCOL)
