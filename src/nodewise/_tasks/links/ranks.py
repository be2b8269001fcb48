"""`map` on every rank of a launched job. Rank 0 leads, and the first rank of each node keeps that node's pool.

Orders and reports travel in rounds of the job's own exchange, so this needs neither torch nor Dask.
"""

import os
import pickle
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from ..._base.remote_errors import RemoteError
from ..._collective.protocol.rounds import to_root
from ..._collective.session import Session
from ..._placement.cpus import cgroup_limit, cpu_share, node_cpus
from ..._stopping import signals
from ..._watch import progress
from ..failures import Stopped, TasksFailed
from ..messages import Offer, Order, Report, Slots
from ..options import Options, main_classes
from ..payloads import result_pickler
from ..scheduling import feeder
from ..scheduling.fleet import Fleet
from ..scheduling.link import Event
from ..workers import remote_pool
from .idle_gpus import warn_of_idle_gpus

_CHANNEL = "map"
# The pause between rounds grows from the first of these to the second while nothing happens.
_QUICKEST = 0.005
_SLOWEST = 0.1


def collect(options: Options, items: Iterable[Any], ranks: Session, own_engine: feeder.Where) -> list[Any]:
    """Every rank returns rank 0's results, or raises its error."""
    with signals.listening(), progress.paused:  # ranks that wait for tasks have not stalled
        offers = ranks.exchange("map", _offer(ranks, options), to_root)
        rounds = _RankLink(ranks, offers)
        results: list[Any] = []
        error: Exception | None = None
        try:
            if ranks.rank != 0:
                while rounds.round({}) is not None:
                    pass
            else:
                if not options.engine:
                    warn_of_idle_gpus(options.needs, is_spread=False)
                where = own_engine if options.engine else partial(Fleet, rounds)
                results = feeder.collect(options, items, where)
        except Exception as raised:
            if rounds.broken or ranks.rank != 0:
                if ranks.rank == 0:
                    ranks.check()  # once this thread raises the loss, the watchdog does not end the process
                raise
            error = raised
        finally:
            rounds.end()
        return _share(ranks, results, error)


def _share(ranks: Session, results: list[Any], error: Exception | None) -> list[Any]:
    def pack() -> tuple[bytes | None, RemoteError | None]:
        if error and not isinstance(error, TasksFailed | Stopped):
            return None, RemoteError.of(error, 0, ranks.hosts[0])
        return result_pickler(main_classes())(error or results), None

    call = ranks.call("map's results")
    mine = call.attempt(pack) if ranks.rank == 0 else None
    ((data, packed),) = call.share(mine, [0])
    outcome: Any = error or results
    if ranks.rank != 0:
        outcome = packed.rebuild() if packed else pickle.loads(data)
    if isinstance(outcome, BaseException):
        raise outcome
    return list(outcome)


def _offer(ranks: Session, options: Options) -> list[Offer]:
    """This rank's own share, and its whole node's if it is the first there."""
    own = remote_pool.offer(cpu_share(ranks.placement, ranks.masks), bool(options.gpus_per_task))
    if ranks.rank != ranks.node_ranks[0]:
        return [own]
    cpus = node_cpus(ranks.masks, os.cpu_count() or 1, cgroup_limit(), os.environ)
    return [own, own._replace(cpus=cpus, mask=frozenset().union(*ranks.masks))]


def hosts_of_pools(offers: list[list[Offer]], nodes: list[int]) -> dict[int, Offer]:
    """One pool for each node; but one for each rank where ranks have GPUs of their own."""
    by_node: dict[int, list[int]] = {}
    for rank, place in enumerate(nodes):
        by_node.setdefault(place, []).append(rank)
    pools: dict[int, Offer] = {}
    for members in by_node.values():
        own = {rank: offers[rank][0] for rank in members}
        views = {(offer.gpu_scope, *offer.gpus) for offer in own.values() if offer.gpus}
        if len(views) > 1:
            pools |= own
        else:
            first = members[0]
            pools[first] = offers[first][-1]  # The first rank's last offer is that of its whole node.
    return pools


def _from_first(parts: list[Any]) -> list[Any]:
    """For each rank: whether the rounds go on, and its order from rank 0 if it has one."""
    orders = parts[0]
    if orders is None:
        return [(False, None) for _ in parts]
    return [(True, orders.get(rank)) for rank in range(len(parts))]


class _RankLink:
    """Every rank takes part in each round. On rank 0 this is also the fleet's `Link`."""

    complete = True

    def __init__(self, ranks: Session, offers: list[list[Offer]] | None) -> None:
        self._ranks = ranks
        self._joining = hosts_of_pools(offers, ranks.nodes) if offers else {}
        self._orders: dict[int, Order] = {}
        self._pause = _QUICKEST
        self._woken = threading.Event()
        self._pool: remote_pool.RemotePool | None = None
        self._thread: threading.Thread | None = None
        self.broken: BaseException | None = None

    def send(self, name: str, order: Order) -> None:
        self._orders[int(name)] = order

    def receive(self, timeout: float) -> list[Event]:
        if self._joining:
            joining = self._joining
            self._joining = {}
            return [(str(rank), offer) for rank, offer in joining.items()]
        if not any(order.tasks for order in self._orders.values()):
            self._woken.wait(self._pause if self._orders else timeout)
            self._woken.clear()
        orders = self._orders
        self._orders = {}
        reports = self.round(orders) or []
        news = any(report and (report.outcomes or report.returned) for report in reports)
        self._pause = _QUICKEST if news else min(1.3 * self._pause, _SLOWEST)
        return [(str(rank), report) for rank, report in enumerate(reports) if report]

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        """The pools have ended, but the ranks stay until `end`."""

    def round(self, orders: dict[int, Order] | None) -> list[Report | None] | None:
        """Rank 0 gives the orders and gets the reports. None, given or returned, ends the rounds."""
        if self.broken:
            raise self.broken
        try:
            goes_on, order = self._ranks.exchange("map's orders", orders, _from_first, channel=_CHANNEL)
            if not goes_on:
                return None
            return self._ranks.exchange("map's reports", self._obey(order), to_root, channel=_CHANNEL) or []
        except BaseException as error:
            self.broken = error
            raise

    def end(self) -> None:
        if self._pool and self._thread:
            self._pool.take(Order([], grace=0))
            self._thread.join()
        if self._ranks.rank == 0 and not self.broken:
            self.round(None)

    def _obey(self, order: Order | None) -> Report | None:
        if order and order.start:
            self._pool = remote_pool.RemotePool(*order.start)
            self._thread = threading.Thread(target=self._pool.serve, name="nodewise-pool", daemon=True)
            self._thread.start()
        if not self._pool and signals.signalled():  # A rank without workers reports nothing else.
            return Report(Slots("", 0, []), 0.0, [], stopping=True)
        if not self._pool or not order:
            return None
        self._pool.take(order)
        return self._pool.report()
