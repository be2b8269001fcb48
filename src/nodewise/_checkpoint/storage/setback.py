"""The note that a run leaves in its folder when it diverges, for its next try. It needs no torch."""

import msgspec

from ..._base.debug import swallow
from ..._base.files import read_start, replace
from .disk import SETBACK, Disk

_LARGEST = 16 << 20

Batches = dict[str, list[tuple[int, int]]]  # for each prepared loader, each batch's epoch and number


class BadStep(msgspec.Struct):
    step: int
    batches: Batches


class Setback(msgspec.Struct):
    good: int  # the step of the last good checkpoint, or 0
    bad: int  # the step of the save that was not finite
    is_on_trial: bool  # The next try is the second one. Otherwise it is the first without a step.
    suspect: BadStep | None  # if that try was watched
    left_out: list[BadStep]


def read(disk: Disk) -> Setback | None:
    """Without a note that can be read, a divergence only costs another try."""
    with swallow(OSError, msgspec.MsgspecError):
        if SETBACK in disk.names():
            return msgspec.json.decode(read_start(disk.folder / SETBACK, _LARGEST), type=Setback)
    return None


def write(disk: Disk, setback: Setback) -> None:
    replace(disk.folder / SETBACK, msgspec.json.encode(setback), synced=True)
