"""What a fleet needs of a way to other nodes. The folder `links` has those ways."""

from typing import Protocol

from ..messages import (
    Drain,
    Offer,
    Order,
    Report,
)

# What a node, known by its name, did: it joined, it answered an order, it is leaving, or it was lost for this reason.
Event = tuple[str, Offer | Report | Drain | str]


class Link(Protocol):
    """A link whose pools come and go may have three more methods.

    `follow(members)` is given the fleet's own record of each pool by its name, to read and never to change. A pool
    is in it from the fleet's hearing of its offer until its hearing of its end, unless no task fits that pool.
    `want(tasks)` is told how many tasks are unfinished, and returns how many slots are on their way.
    `set_aside(name)` is told of a broken pool. And one that can get jobs of any size has `JobSizes` as `job_sizes`.
    """

    @property
    def complete(self) -> bool:
        """Whether all the nodes that are expected have joined."""

    def send(self, name: str, order: Order) -> None:
        """A node has one order at a time."""

    def receive(self, timeout: float) -> list[Event]: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...
