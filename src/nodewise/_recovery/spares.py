"""Which nodes hold the next attempt's ranks: spares take the places of others, or the job shrinks. Pure."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class NodeLayout(NamedTuple):
    active: list[str]  # by node rank
    spares: list[str]
    replaced: dict[str, str]  # each node that a spare took over from, and that spare
    dropped: list[str]

    def changes(self) -> list[str]:
        """How it differs from the layout before, as phrases for a message."""
        phrases = [f"with {new} in place of {old}" for old, new in self.replaced.items()]
        if self.dropped:
            phrases.append(f"without {', '.join(self.dropped)}")
        return phrases


def rearrange(
    active: Sequence[str], spares: Sequence[str], lost: Collection[str], doubtful: Collection[str]
) -> NodeLayout:
    """Spares take the places of `lost` nodes first, and then of `doubtful` ones, which stay if there is none.

    No survivor moves unless the job shrinks, and then they keep their order.
    """
    wanting = [name for name in active if name in lost]
    wanting += [name for name in active if name in doubtful and name not in lost]
    replaced = dict(zip(wanting, spares, strict=False))
    dropped = [name for name in active if name in lost and name not in replaced]
    kept = [replaced.get(name, name) for name in active if name not in dropped]
    return NodeLayout(kept, list(spares[len(replaced) :]), replaced, dropped)
