"""What travels through the control tree. A message is pickled, once its sender has proved the job's secret."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from ..._base.remote_errors import RemoteError

EVERY_ROUND = 1 << 62  # As a round's number: its result holds for all that the channel has yet to decide.
START = "start"  # the channel of the first round, in which the tree is still growing


class RoundKey(NamedTuple):
    channel: str
    number: int


class Arrival(NamedTuple):
    """One rank has come to a round."""

    rank: int
    call: str  # the name of the call, which must be the same on all ranks
    site: str  # its file and line
    payload: Any
    attachments: list[Any]
    is_in_script: bool  # The main thread of a script that is still running makes the call.


# How a round can end.


class Completed(NamedTuple):
    values: dict[int, Any]  # for the ranks that are reached through the receiver


class RankRaised(NamedTuple):
    error: RemoteError


class RootRaised(NamedTuple):
    """Combining the payloads has failed. The root sends this on as `RankRaised`."""

    error: Exception


class TimeIsUp(NamedTuple):
    seconds: float
    missing: list[int] | None = None  # The root fills this in.


class RankLeft(NamedTuple):
    rank: int
    how: str


class CallsDiffer(NamedTuple):
    sides: list[Arrival]  # two, without their payloads


class StillWaiting(NamedTuple):
    """This is only a notice. The round stays open."""

    seconds: float
    missing: list[int]
    speaker: int  # the rank that is to say so


RoundVerdict = Completed | RankRaised | RootRaised | TimeIsUp | RankLeft | CallsDiffer | StillWaiting


# These go up to the root.


class Arrivals(NamedTuple):
    key: RoundKey
    arrivals: list[Arrival]


class CancelRound(NamedTuple):
    key: RoundKey
    verdict: RankRaised | TimeIsUp | RankLeft


class Departures(NamedTuple):
    ranks: dict[int, str]  # each with a few words on how it has finished
    but_for_threads: bool


# This comes down from it.


class RoundResult(NamedTuple):
    key: RoundKey
    verdict: RoundVerdict


# These spread from any rank to all.


class JobFailure(NamedTuple):
    """What ended the job. `rank` is None if no one rank is to blame."""

    message: str
    rank: int | None = None
    host: str | None = None
    is_node_lost: bool = False


class FinalCount(NamedTuple):
    rank: int  # that has ended
    collectives: int  # that it made in one of torch's groups


class FinalCounts(NamedTuple):
    by_group: dict[Hashable, FinalCount]


class BellRung(NamedTuple):
    bell: str
    number: int


TreeMessage = Arrivals | CancelRound | Departures | RoundResult | JobFailure | FinalCounts | BellRung
