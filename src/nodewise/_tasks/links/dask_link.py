"""Carries orders to the workers of a Dask cluster, each of which keeps a pool, and notices when one is lost."""

import asyncio
import pickle
import queue
import threading
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ..._base import sockets
from ..._base.debug import debug, note_swallowed, swallow
from ..._base.errors import NodewiseError
from ..._base.pickling import PROTOCOL
from ..._base.text import error_line, printable, warn
from ..._base.waiting import AwakeClock, Notices
from ..messages import Offer, Order
from ..scheduling.link import Event
from . import daemons, dask_calls, dask_private

# A Dask worker of ours runs no task itself, so one that answers nothing while its kernel does is stopped, or
# its node is out of memory. It gets this many times as long as a silent node, and at least this many seconds.
_STOPPED_TIMES = 3
_STOPPED_LEAST = 20.0


@dataclass
class _DaskWorker:
    address: str
    threads: int
    host: str = ""
    task: Any = None  # the Dask task that keeps its pool
    owes_answer: bool = False
    silence: float = 0.0  # for how long its node has given no sign, while it owes an answer
    stillness: float = 0.0  # for how long its process has given none
    is_pinged: bool = False  # A ping is on its way.


class DaskLink:
    """Everything but `send`, `receive`, `wake`, `close` and `_probe` runs in the client's event loop.

    `ours` says that the cluster is the run's own. With `once`, a worker keeps one pool, and then leaves.
    """

    def __init__(self, client: Any, with_gpus: bool, *, ours: bool = False, once: bool = False) -> None:
        self.origins: dict[str, dask_calls.Origin] = {}  # of each pool that has joined, for its owner to take
        self._client = client
        self._with_gpus = with_gpus
        self._ours = ours
        self._once = once
        self._lost_after = sockets.lost_after()
        self._events: queue.SimpleQueue[Event | Exception | None] = queue.SimpleQueue()
        self._peers: dict[str, _DaskWorker] = {}
        self._spent: set[str] = set()  # the addresses that have had their one pool
        self._running: set[asyncio.Task[None]] = set()
        self._offers = 0  # how many pools have joined
        self._listed = 0  # how many workers the cluster has
        self._demand: Any = None  # a task that shows an adaptive cluster that there is work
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
        try:
            event = self._events.get(timeout=timeout)
            while True:
                if isinstance(event, Exception):
                    raise event
                if event:
                    events.append(event)
                    _, news = event
                    if isinstance(news, Offer):
                        self._offers += 1
                event = self._events.get_nowait()
        except queue.Empty:  # Every call ends here, so it is nothing for the debug log.
            if events:
                return events
        if self._client.status in ("closing", "closed"):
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
            except NodewiseError as error:
                self._events.put(error)
            except Exception as error:
                self._events.put(NodewiseError(f"The Dask cluster failed: {error_line(error)}"))

        running = self._loop.create_task(reporting())
        self._running.add(running)
        running.add_done_callback(self._running.discard)

    async def _run(self, address: str, fn: Callable[..., Any], *args: Any) -> Any:
        return (await self._client.run(fn, *args, workers=[address]))[address]

    async def _discover(self) -> None:
        began = alone_since = time.monotonic()
        notices = Notices(10)
        while True:
            threads = await self._client.nthreads()
            listed = set(threads)
            self._listed = len(listed)
            self._spent &= listed
            for name, peer in list(self._peers.items()):
                if peer.address not in listed:
                    self._lose(name, "its Dask worker has left")
            for address in listed - self._spent - {peer.address for peer in self._peers.values()}:
                name = f"nodewise-{uuid.uuid4().hex}"
                self._peers[name] = _DaskWorker(address, threads[address])
                self._spawn(self._greet, name)
            if listed or self._ours:
                alone_since = time.monotonic()
                self._demand = None
            elif not self._demand:
                self._demand = self._client.submit(int, pure=False)
            elif notices.is_due(time.monotonic() - alone_since):
                warn("the Dask cluster has no workers. Waiting for some; cluster.scale(n) starts them.")
            await asyncio.sleep(min(0.5, 0.02 + (time.monotonic() - began) / 100))

    async def _greet(self, name: str) -> None:
        """A worker that was lost is greeted again, and joins anew if it ever answers."""
        peer = self._peers.get(name)
        if not peer:
            return
        try:
            await self._run(peer.address, dask_calls.ping)
            peer.task = self._client.submit(dask_calls.serve, name, key=name, workers=[peer.address])
            offer = None
            while not offer and name in self._peers and peer.task.status == "pending":
                offer = await self._run(peer.address, dask_calls.offer, name, peer.threads, self._with_gpus)
        except OSError as error:
            note_swallowed(error)
            offer = None
            if dask_private.is_connect_timeout(error) and name in self._peers:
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
        peer = self._peers.get(name)
        if not peer:
            return
        peer.owes_answer = True
        peer.silence = peer.stillness = 0.0
        try:
            report = pickle.loads(await self._run(peer.address, dask_calls.exchange, name, data))
        except Exception as error:
            self._lose(name, f"its connection broke ({type(error).__name__})")
            return
        if name in self._peers:
            peer.owes_answer = False
            self._events.put((name, report))
            if report.ended:
                self._peers.pop(name).task.release()
                if self._once:
                    with swallow(Exception):
                        await self._run(peer.address, daemons.leave)

    async def _watch(self) -> None:
        tick = min(0.25, self._lost_after / 10)
        clock = AwakeClock(tick)
        before = 0.0
        while True:
            await asyncio.sleep(tick)
            now = clock()
            for name, peer in list(self._peers.items()):
                if peer.owes_answer:
                    self._judge(name, peer, now - before, ask_every=3 * tick)
            before = now

    def _judge(self, name: str, peer: _DaskWorker, passed: float, ask_every: float) -> None:
        """Count the time that has passed against a worker that owes an answer."""
        silence_limit = self._lost_after + sockets.RECOVERY
        stillness_limit = max(_STOPPED_LEAST, _STOPPED_TIMES * self._lost_after)
        earlier = peer.stillness
        peer.silence += passed
        peer.stillness += passed
        if peer.silence > silence_limit:
            self._lose(name, f"it has been silent for {self._lost_after:g} s (NODEWISE_LOST_AFTER)")
        elif peer.stillness > stillness_limit:
            self._lose(name, f"its Dask worker has been stopped or stuck for {stillness_limit:g} s")
        elif earlier <= silence_limit < peer.stillness:
            warn(
                f"the Dask worker on {printable(peer.host)} does not answer, though its node does. Its tasks will "
                f"move if that lasts {stillness_limit:g} s."
            )
        elif earlier // ask_every < peer.stillness // ask_every:
            self._spawn(self._ping, peer)
            if self._ours:
                threading.Thread(target=self._probe, args=[peer], name="nodewise-probe", daemon=True).start()

    async def _ping(self, peer: _DaskWorker) -> None:
        """A large order may take long. Its worker is alive if it answers on another connection."""
        if peer.is_pinged:
            return
        peer.is_pinged = True
        with swallow(Exception):
            await self._run(peer.address, dask_calls.ping)
            peer.silence = peer.stillness = 0.0
        peer.is_pinged = False

    def _probe(self, peer: _DaskWorker) -> None:
        """Our own nodes are in reach, and their kernels answer however busy they are.

        A refusal does not count, because then the worker itself is gone. This blocks, so it has a thread of its own.
        """

        def note_life() -> None:
            peer.silence = 0.0

        place = urlsplit(peer.address)
        if sockets.probe(place.hostname or "", place.port or 0) is sockets.Answer.ACCEPTED:
            with swallow(RuntimeError):  # The client's loop has ended.
                self._loop.call_soon_threadsafe(note_life)

    def _lose(self, name: str, reason: str) -> None:
        peer = self._peers.pop(name, None)
        if not peer:
            return
        debug(f"giving up the Dask worker at {peer.address}: {reason}")
        if peer.task:
            peer.task.release()
        self._events.put((name, reason))
