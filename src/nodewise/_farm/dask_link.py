"""Carries orders to the workers of a Dask cluster, each of which keeps a pool.

A pool lives in one long task, so the cluster sees its worker as busy and ends it if the caller dies. Orders are
direct calls, not tasks: they cost the scheduler little, and Dask never keeps or recomputes a result.
"""

import asyncio
import contextlib
import pickle
import queue
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from .._control.net import lost_after
from .._errors import NodewiseError, warn
from . import node
from .fleet import Event
from .messages import Offer, Order
from .serial import PROTOCOL
from .text import describe

_nodes: dict[str, node.Node] = {}  # on a Dask worker, by the key of the task that serves each


async def _offer(with_gpus: bool, dask_worker: Any) -> bytes:
    return pickle.dumps(await asyncio.to_thread(node.offer, dask_worker.state.nthreads, with_gpus))


async def _exchange(key: str, data: bytes) -> bytes:
    order: Order = pickle.loads(data)
    if order.start:
        _nodes[key] = node.Node(*order.start)
    here, began = _nodes[key], time.monotonic()
    here.take(order)
    if order.wait and not here.news.is_set():
        await asyncio.to_thread(here.news.wait, order.wait)
    report = here.report()._replace(waited=time.monotonic() - began)
    if report.ended:
        del _nodes[key]
    return pickle.dumps(report, PROTOCOL)


def _serve(key: str) -> None:
    import distributed

    tasks = distributed.get_worker().state.tasks
    distributed.secede()  # the worker's threads stay free for other work

    def is_abandoned() -> bool:
        return getattr(tasks.get(key), "state", None) not in ("executing", "long-running")

    if here := _nodes.get(key):
        here.serve(is_abandoned)
        if is_abandoned():
            _nodes.pop(key, None)


@dataclass
class _Peer:
    address: str
    task: Any = None
    silence: float | None = None  # how long it has owed an answer
    pinged: float = 0.0


class DaskLink:
    """Everything but `send`, `receive`, `wake` and `close` runs in the client's event loop."""

    def __init__(self, client: Any, with_gpus: bool, expected: int | None = None) -> None:
        self.client, self._with_gpus, self._expected = client, with_gpus, expected
        self._lost_after = lost_after()
        self._events: queue.SimpleQueue[Event | Exception | None] = queue.SimpleQueue()
        self._peers: dict[str, _Peer] = {}
        self._joined: set[str] = set()  # the addresses that have ever made an offer
        self._listed: set[str] = set()
        self._running: set[asyncio.Task[None]] = set()
        self._offers = 0
        self._demand: Any = None
        self._loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop
        self._loop.call_soon_threadsafe(self._spawn, self._discover)
        self._loop.call_soon_threadsafe(self._spawn, self._watch)

    @property
    def complete(self) -> bool:
        return self._offers >= (self._expected or len(self._listed))

    def send(self, name: str, order: Order) -> None:
        data = pickle.dumps(order, PROTOCOL)
        self._loop.call_soon_threadsafe(self._spawn, self._call, name, data, bool(order.start))

    def receive(self, timeout: float) -> list[Event]:
        events = []
        with contextlib.suppress(queue.Empty):
            event = self._events.get(timeout=timeout)
            while True:
                if isinstance(event, Exception):
                    raise event
                if event:
                    events.append(event)
                    self._offers += isinstance(event[1], Offer)
                event = self._events.get_nowait()
        if not events and self.client.status in ("closing", "closed"):
            raise NodewiseError(
                "The Dask client was closed, or has lost its scheduler, so the run cannot go on."
            )
        return events

    def wake(self) -> None:
        self._events.put(None)

    def close(self) -> None:
        def cancel() -> None:
            for running in self._running:
                running.cancel()
            self._peers.clear()  # dropping a task's future releases it
            self._demand = None

        with contextlib.suppress(RuntimeError):  # the client's loop has ended
            self._loop.call_soon_threadsafe(cancel)

    def _spawn(self, work: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        async def reporting() -> None:
            try:
                await work(*args)
            except Exception as error:
                problem = NodewiseError(f"The Dask cluster failed: {describe(error)}")
                self._events.put(error if isinstance(error, NodewiseError) else problem)

        self._running.add(running := self._loop.create_task(reporting()))
        running.add_done_callback(self._running.discard)

    async def _run(self, address: str, fn: Callable[..., Any], *args: Any) -> Any:
        return (await self.client.run(fn, *args, workers=[address]))[address]

    async def _discover(self) -> None:
        alone_since, told = time.monotonic(), False
        while True:
            self._listed = listed = set(await self.client.nthreads())
            for name, peer in list(self._peers.items()):
                if peer.address not in listed:
                    self._lose(name, "its Dask worker has left")
            for address in listed - {peer.address for peer in self._peers.values()}:
                name = f"nodewise-{uuid.uuid4().hex}"
                self._peers[name] = _Peer(address)
                self._spawn(self._greet, name)
            if listed or self._expected:
                alone_since, self._demand = time.monotonic(), None
            elif not self._demand:
                self._demand = self.client.submit(int, pure=False)  # an adaptive cluster needs to see work
            elif not told and time.monotonic() > alone_since + 10:
                told = True
                warn("the Dask cluster has no workers. Waiting for some; cluster.scale(n) starts them.")
            await asyncio.sleep(0.03 if len(self._joined) < (self._expected or 1) else 0.5)

    async def _greet(self, name: str) -> None:
        """A worker that was lost is greeted again, and joins anew if it ever answers."""
        address = self._peers[name].address
        try:
            offer = pickle.loads(await self._run(address, _offer, self._with_gpus))
        except OSError:
            self._peers.pop(name, None)
        except Exception as error:
            raise NodewiseError(
                f"The Dask worker at {address} cannot run nodewise ({describe(error)}). Install the same version "
                "of nodewise on every worker."
            ) from None
        else:
            self._joined.add(address)
            if name in self._peers:
                self._events.put((name, offer))

    async def _call(self, name: str, data: bytes, first: bool) -> None:
        if not (peer := self._peers.get(name)):
            return
        peer.silence = peer.pinged = 0.0
        try:
            report = pickle.loads(await self._run(peer.address, _exchange, name, data))
        except Exception as error:
            return self._lose(name, f"its connection broke ({type(error).__name__})")
        if name in self._peers:
            peer.silence = None
            if first:
                peer.task = self.client.submit(_serve, name, key=name, workers=[peer.address], priority=1)
            self._events.put((name, report))

    async def _watch(self) -> None:
        # Silence is counted in ticks, so that a caller that was itself stalled blames nobody.
        tick = min(0.25, self._lost_after / 10)
        while True:
            before = time.monotonic()
            await asyncio.sleep(tick)
            passed = min(time.monotonic() - before, 2 * tick)
            for name, peer in list(self._peers.items()):
                if peer.silence is None:
                    continue
                peer.silence += passed
                if peer.silence > self._lost_after - 2 * tick:
                    self._lose(name, f"it has been silent for {self._lost_after:g} s (NODEWISE_LOST_AFTER)")
                elif peer.silence > peer.pinged + 3 * tick:
                    peer.pinged = peer.silence
                    self._spawn(self._ping, peer)

    async def _ping(self, peer: _Peer) -> None:
        """A large parcel may take long. Its node is alive if it answers on another connection."""
        with contextlib.suppress(Exception):
            await self._run(peer.address, time.monotonic)
            if peer.silence is not None:
                peer.silence = peer.pinged = 0.0

    def _lose(self, name: str, reason: str) -> None:
        if peer := self._peers.pop(name, None):
            peer.task = None
            self._events.put((name, reason))
