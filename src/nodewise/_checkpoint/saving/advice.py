"""Warnings about a save that works, but may not do what the user means."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from ..storage.catalog import Rules


def for_save(rules: Rules, metrics: Mapping[str, float], perishable: Path | None) -> Iterator[str]:
    if perishable:
        yield (
            f"{perishable} is in the nodes' memory or on their own disks. Many sites wipe local disks between "
            "jobs, and a requeued job may get other nodes. Give a mirror, or use shared storage, unless these "
            "disks outlast the job."
        )
    if rules.best and metrics and rules.best[0] not in metrics:
        yield (
            f"A save whose metrics lack {rules.best[0]!r} can never be the best. Until one has it, the best by each "
            "of the other metrics is kept."
        )
