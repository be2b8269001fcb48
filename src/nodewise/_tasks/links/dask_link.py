"""Carries orders to the workers of a Dask cluster, each of which keeps a pool, and notices when one is lost."""

import asyncio
import pickle
import queue
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.pickling import PROTOCOL
from ..._base.sockets import RECOVERY, lost_after
from ..._base.text import error_line, printable, warn
from ..._base.waiting import AwakeClock, Notices
from ..messages import Offer, Order
from ..scheduling.fleet import Event
from . import daemons, dask_calls

# A Dask worker of ours runs no task itself, so one that answers nothing while its kernel does is stopped, or
# its node is out of memory. It gets this many times as long as a silent node, and at least this many seconds.
_STOPPED_TIMES, _STOPPED_LEAST = 3, 20.0


@dataclass
class _DaskWorker:
    address: str
    host: str = ""
    task: Any = None
    owes: bool = False  # an answer
    silence: float = 0.0  # how long its node has given no sign since then
    stillness: float = 0.0  # how long its process has given none
    pinging: bool = False


class DaskLink:
    """Everything but `send`, `receive`, `wake` and `close` runs in the client's event loop.

    `ours` says that the cluster is the run's own. With `once`, a worker keeps one pool, and then leaves.
    """

    def __init__(self, client: Any, with_gpus: bool, *, ours: bool = False, once: bool = False) -> None:
        self.origins: dict[str, dask_calls.Origin] = {}  # of each pool that has joined, for its owner to take
        self._client, self._with_gpus, self._ours, self._once = client, with_gpus, ours, once
        self._lost_after = lost_after()
        self._events: queue.SimpleQueue[Event | Exception | None] = queue.SimpleQueue()
        self._peers: dict[str, _DaskWorker] = {}
        self._spent: set[str] = set()  # the addresses that have had their one pool
        self._running: set[asyncio.Task[None]] = set()
        self._offers = self._listed = 0
        self._demand: Any = None
        self._loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop
        self._loop.call_soon_threadsafe(self._spawn, self._discover)
        self._loop.call_soon_threadsafe(self._spawn, self._watch)

    @property
    def complete(self) -> bool:
        return self._offers >= self._listed

    def send(self, name: str, order: Order) -> None:
        self._loop.call_soon_threadsafe(self._spawn, self._call, name, pickle.dumps(order, PROTOCOL))

    def receive(self, timeout: float) -> list[Event]:
        events = []
        with swallow(queue.Empty):
            event = self._events.get(timeout=timeout)
            while True:
                if isinstance(event, Exception):
                    raise event
                if event:
                    events.append(event)
                    self._offers += isinstance(event[1], Offer)
                event = self._events.get_nowait()
        if not events and self._client.status in ("closing", "closed"):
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
            for name in list(self._peers):
                self._lose(name, "the run is over")
            self._demand = None

        with swallow(RuntimeError):  # the client's loop has ended
            self._loop.call_soon_threadsafe(cancel)

    def _spawn(self, work: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        async def reporting() -> None:
            try:
                await work(*args)
            except Exception as error:
                problem = NodewiseError(f"The Dask cluster failed: {error_line(error)}")
                self._events.put(error if isinstance(error, NodewiseError) else problem)

        self._running.add(running := self._loop.create_task(reporting()))
        running.add_done_callback(self._running.discard)

    async def _run(self, address: str, fn: Callable[..., Any], *args: Any) -> Any:
        return (await self._client.run(fn, *args, workers=[address]))[address]

    async def _discover(self) -> None:
        began = alone_since = time.monotonic()
        notices = Notices(10)
        while True:
            self._listed = len(listed := set(await self._client.nthreads()))
            self._spent &= listed
            for name, peer in list(self._peers.items()):
                if peer.address not in listed:
                    self._lose(name, "its Dask worker has left")
            for address in listed - self._spent - {peer.address for peer in self._peers.values()}:
                name = f"nodewise-{uuid.uuid4().hex}"
                self._peers[name] = _DaskWorker(address)
                self._spawn(self._greet, name)
            if listed or self._ours:
                alone_since, self._demand = time.monotonic(), None
            elif not self._demand:
                self._demand = self._client.submit(int, pure=False)  # an adaptive cluster needs to see work
            elif notices.is_due(time.monotonic() - alone_since):
                warn("the Dask cluster has no workers. Waiting for some; cluster.scale(n) starts them.")
            await asyncio.sleep(min(0.5, 0.02 + (time.monotonic() - began) / 100))

    async def _greet(self, name: str) -> None:
        """A worker that was lost is greeted again, and joins anew if it ever answers."""
        if not (peer := self._peers.get(name)):
            return
        try:
            await self._run(peer.address, dask_calls.ping)
            peer.task = self._client.submit(dask_calls.serve, name, key=name, workers=[peer.address])
            offer = None
            while not offer and name in self._peers and peer.task.status == "pending":
                offer = await self._run(peer.address, dask_calls.offer, name, self._with_gpus)
        except OSError as error:
            offer = None
            if "Timed out trying to connect" in str(error) and name in self._peers:
                warn(
                    f"the Dask worker at {peer.address} has reached the scheduler, which cannot connect back to it. "
                    "If a firewall stands between them, run the script in a batch job."
                )
        except Exception as error:
            raise NodewiseError(
                f"The Dask worker at {peer.address} cannot run nodewise ({error_line(error)}). Install the same "
                "version of nodewise on every worker."
            ) from None
        if offer and name in self._peers:
            share, self.origins[name] = pickle.loads(offer)
            peer.host = share.host
            if self._once:
                self._spent.add(peer.address)
            self._events.put((name, share))
        else:
            self._peers.pop(name, None)

    async def _call(self, name: str, data: bytes) -> None:
        if not (peer := self._peers.get(name)):
            return
        peer.owes, peer.silence, peer.stillness = True, 0.0, 0.0
        try:
            report = pickle.loads(await self._run(peer.address, dask_calls.exchange, name, data))
        except Exception as error:
            return self._lose(name, f"its connection broke ({type(error).__name__})")
        if name in self._peers:
            peer.owes = False
            self._events.put((name, report))
            if report.ended:
                self._peers.pop(name).task.release()
                if self._once:
                    with swallow(Exception):
                        await self._run(peer.address, daemons.leave)

    async def _watch(self) -> None:
        limit, tick = self._lost_after + RECOVERY, min(0.25, self._lost_after / 10)
        stopped = max(_STOPPED_LEAST, _STOPPED_TIMES * self._lost_after)
        clock, now = AwakeClock(tick), 0.0
        while True:
            await asyncio.sleep(tick)
            before, now = now, clock()
            for name, peer in [(name, peer) for name, peer in self._peers.items() if peer.owes]:
                earlier = peer.stillness
                peer.silence, peer.stillness = peer.silence + now - before, earlier + now - before
                if peer.silence > limit:
                    self._lose(name, f"it has been silent for {self._lost_after:g} s (NODEWISE_LOST_AFTER)")
                elif peer.stillness > stopped:
                    self._lose(name, f"its Dask worker has been stopped or stuck for {stopped:g} s")
                elif earlier <= limit < peer.stillness:
                    warn(
                        printable(
                            f"the Dask worker on {peer.host} does not answer, though its node does. Its tasks will "
                            f"move if that lasts {stopped:g} s."
                        )
                    )
                elif earlier // (3 * tick) < peer.stillness // (3 * tick):
                    self._spawn(self._ping, peer)
                    if self._ours:
                        self._spawn(self._probe_kernel, peer)

    async def _ping(self, peer: _DaskWorker) -> None:
        """A large order may take long. Its worker is alive if it answers on another connection."""
        if not peer.pinging:
            peer.pinging = True
            with swallow(Exception):
                await self._run(peer.address, dask_calls.ping)
                peer.silence = peer.stillness = 0.0
            peer.pinging = False

    async def _probe_kernel(self, peer: _DaskWorker) -> None:
        """Our own nodes are in reach, and their kernels answer however busy they are."""
        with swallow(OSError):
            place = urlsplit(peer.address)
            _, writer = await asyncio.wait_for(asyncio.open_connection(place.hostname, place.port), 2)
            writer.close()
            peer.silence = 0.0

    def _lose(self, name: str, reason: str) -> None:
        if peer := self._peers.pop(name, None):
            if peer.task:
                peer.task.release()
            self._events.put((name, reason))
