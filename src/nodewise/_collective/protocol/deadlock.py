"""Ends the deadlock in which one rank waits in a call of ours, and another in a collective of torch's.

A rank that has waited for a while rings a bell, whose number says which round it is in and how many collectives it
has begun. Another rank that has yet to reach that round, and waits in a later collective, will never reach it.
"""

import sys
from typing import Any

from ..._base.debug import swallow
from ..._base.errors import OutOfStep
from ..._base.remote_errors import RemoteError
from ..._devices import accelerators, torch_private
from ..._watch import progress
from .messages import RankRaised, RoundKey
from .tree import Tree

CHANNEL = "main"
PATIENCE = 5.0  # seconds of waiting before the bell is rung
_BELL = "waiting"
_MOST_COLLECTIVES = 1 << 48
_LOOKS = 3  # in a row, since a collective that was begun ahead of time can look like a wait


def _collectives_begun() -> int | None:
    """Only where the ranks' counts must agree: in gloo's record of a job's only group, which has no sends."""
    dist: Any = sys.modules.get("torch.distributed")
    with swallow(Exception):  # The group may be half destroyed.
        if dist and dist.is_initialized() and len(torch_private.process_groups()) == 1:
            accelerator = accelerators.of_group(dist.group.WORLD)
            counts = [] if accelerator.is_asynchronous else accelerator.collective_counts()
            return counts[0].begun if len(counts) == 1 else None
    return None


def announce_wait(tree: Tree, number: int) -> None:
    begun = _collectives_begun()
    if begun is not None and begun >= 0:
        tree.post(tree.ring, _BELL, number * _MOST_COLLECTIVES + begun)


class Lookout:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._heard: int | None = None
        self._looks = 0
        tree.bells[_BELL] = self._hear

    def _hear(self, number: int) -> None:
        self._heard = number

    def look(self) -> None:
        """Call it about once a second."""
        tree = self._tree
        if self._heard is None:
            return
        number, theirs = divmod(self._heard, _MOST_COLLECTIVES)
        latest = tree.latest.get(CHANNEL)
        is_awaited = latest is None or latest.number < number
        is_stuck = is_awaited and progress.own().in_torch and (_collectives_begun() or 0) > theirs
        self._looks = self._looks + 1 if is_stuck else 0
        if self._looks == _LOOKS:
            error = OutOfStep(
                f"The ranks made different calls: rank {tree.rank} on {tree.host} has not made this one, and "
                "waits for the others in one of torch's collectives, as in a backward pass. Every rank must make "
                "the same collective calls in the same order, so none may be under `if`."
            )
            verdict = RankRaised(RemoteError.of(error, tree.rank, tree.host))
            tree.post(tree.cancel, RoundKey(CHANNEL, number), verdict)
