"""The checkpoints in a folder, for `nodewise status`. Needs no torch, and reads no data files."""

import os
from pathlib import Path
from typing import Any

from .._base.text import byte_size, printable, table
from .storage.catalog import Found, recorded_best
from .storage.disk import Disk
from .storage.manifest import MANIFEST, Manifest, Name, is_replicated, plain_metrics
from .storage.remote import is_url, locate
from .storage.store import Store

_COLUMNS = ("step", "condition", "saved at", "ranks", "size", "metrics", "folder")


def describe(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """What this node's disk or a mirror holds, newest first, as JSON data. None if it has no checkpoint."""
    store = locate(folder, "nodewise status") if is_url(folder) else Disk(Path(folder))
    manifests: dict[Name, Manifest] = {}
    catalog = store.survey(manifests) if not isinstance(store, Disk) or store.folder.is_dir() else {}
    if not catalog:
        return None
    rows = [_row(store, name, found, manifests.get(name)) for name, found in catalog.items()]
    best = recorded_best(catalog)
    return {
        "kind": "checkpoints",
        "folder": str(store),
        "latest": next((row["step"] for row in rows if row["condition"] in ("committed", "partial")), None),
        "best": best.step if best else None,
        "checkpoints": rows,
    }


def _row(store: Store, name: Name, found: Found, manifest: Manifest | None) -> dict[str, Any]:
    row = {
        "name": str(name),
        "step": name.step,
        "sequence": name.sequence,
        "condition": found.condition,
        "problem": found.problem or None,
    }
    if not manifest:
        return row
    present = store.sizes(name)
    if MANIFEST not in present:  # A running job has just pruned it.
        return {**row, "condition": "unfinished"}
    sizes = {file: present.get(file) for file in manifest.files}
    absent = [file for file, size in sizes.items() if size is None]
    wrong = [file for file, size in sizes.items() if size not in (None, manifest.files[file].size)]
    lost = [file for file in absent if is_replicated(file)]
    if wrong:
        row.update(condition="damaged", problem=f"{wrong[0]} has the wrong size")
    elif lost:
        row.update(condition="damaged", problem=f"{lost[0]} is missing")
    elif absent:
        problem = f"{len(absent)} of its {len(sizes)} files are not on this disk; other nodes' may have them"
        row.update(condition="partial", problem=problem)
    return {
        **row,
        "saved_at": manifest.saved_at,
        "world_size": manifest.world_size,
        "bytes": sum(entry.size for entry in manifest.files.values()),
        "state": list(manifest.state),
        "per_rank": list(manifest.per_rank),
        "metrics": plain_metrics(manifest.metrics),
    }


def render(description: dict[str, Any]) -> str:
    """Plain text, with any control character from the files spelled out."""
    rows = description["checkpoints"]
    latest = description["latest"]
    best = description["best"]
    title = f"Checkpoints in {description['folder']}: "
    title += "none is committed" if latest is None else f"the latest is step {latest}"
    if best is not None:
        title += f", the best is step {best}"
    lines = [title, "", *table([_COLUMNS, *map(_cells, rows)])]
    if problems := [f"step {row['step']}: {row['problem']}" for row in rows if row["problem"]]:
        lines += ["", *problems]
    return "\n".join(map(printable, lines))


def _cells(row: dict[str, Any]) -> list[str]:
    metrics = " ".join(f"{name}={float(value):.6g}" for name, value in row.get("metrics", {}).items())
    size = byte_size(row["bytes"]) if "bytes" in row else ""
    saved_at = row.get("saved_at", "")
    ranks = str(row.get("world_size", ""))
    return [str(row["step"]), row["condition"], saved_at, ranks, size, metrics, row["name"]]
