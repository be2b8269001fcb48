"""Reads from one disk or a mirror without the other ranks, for `Checkpoints.read` and `nodewise export`."""

import contextlib
import errno
from collections.abc import Callable
from typing import Any, TypeVar

from ..._base.debug import swallow
from ..._base.errors import BadValue, Diverged
from ..._base.text import warn
from ..state import codec, finite
from ..state.tensor_file import parsing
from ..storage import catalog
from ..storage.disk import Disk
from ..storage.manifest import Damaged, Manifest, Name
from ..storage.opened import OpenCheckpoint
from ..storage.store import Store
from . import variants
from .reader import CheckpointReader

T = TypeVar("T")


def with_whole(store: Store, step: int | str | None, use: Callable[[OpenCheckpoint], T]) -> T:
    """What `use` makes of the newest checkpoint of that step in which all that it reads is whole.

    One that is not finite is taken only if its step is given as a number.
    """
    if isinstance(store, Disk) and store.folder.is_file():
        raise catalog.NoCheckpoint(f"{store} is a file. Give the folder that Checkpoints had.")
    diverged: dict[Name, str] = {}
    while True:
        manifests: dict[Name, Manifest] = {}
        found = _survey(store, manifests)
        problems = []
        catalog.refuse_newer(found, store)
        names = catalog.finite_candidates(found, step, None, store, diverged)
        diverged_before = len(diverged)
        for name in names:
            try:
                if name not in manifests:
                    raise Damaged(found[name].problem)
                with contextlib.closing(OpenCheckpoint(store, manifests[name], checks=True)) as files:
                    if not isinstance(step, int):
                        _refuse_diverged(files)
                    result = use(files)
            except Diverged as error:
                diverged[name] = str(error)
                break
            except (Damaged, OSError) as error:
                if not _is_lost(error):
                    raise
                problems.append(f"step {name.step} ({name}): {error}")
                continue
            for problem in [*catalog.reasons(diverged), *problems]:
                warn(f"Reading step {name.step}, and passing over {problem}.")
            return result
        # A diverged one changes the candidates, and a running job may have pruned what we were reading.
        # Without either, looking again would give the same.
        if len(diverged) == diverged_before and _conditions(store.survey()) == _conditions(found):
            advice = "If the nodes saved to their own disks, copy all their folders into one, and read that."
            lines = [f"Cannot read a whole checkpoint in {store}:", *problems]
            raise Damaged("\n  ".join(lines) + f"\n{advice}")


def _survey(store: Store, manifests: dict[Name, Manifest]) -> catalog.Catalog:
    """A checkpoint that a running job prunes during the first look seems damaged, and is gone at the second."""
    found = store.survey(manifests)
    if any(each.condition in ("unreadable", "damaged") for each in found.values()):
        manifests.clear()
        return store.survey(manifests)
    return found


def _is_lost(error: Exception) -> bool:
    """On NFS, an open file that another node has pruned is stale."""
    return isinstance(error, Damaged | FileNotFoundError) or getattr(error, "errno", None) == errno.ESTALE


def _refuse_diverged(files: OpenCheckpoint) -> None:
    """A file that is absent or damaged is passed over here, since it matters only if the caller reads it."""
    if finite.was_checked(files):
        return
    for file in sorted(files.manifest.files):
        with swallow(Damaged):
            problem = finite.stored_problem(files, [file])
            if problem:
                raise Diverged(problem)


def _conditions(found: catalog.Catalog) -> dict[Name, str]:
    """What catalogs are compared by. Their metrics would not do, because NaN differs from itself."""
    return {name: each.condition for name, each in found.items()}


def stored_values(
    stored: CheckpointReader, manifest: Manifest, only: list[str] | None
) -> dict[str, codec.Node]:
    unknown = [name for name in only or () if name not in manifest.state]
    if unknown:
        raise BadValue(
            f"The checkpoint {stored.home} has no item {unknown[0]!r}. Give some of {list(manifest.state)}."
        )
    with parsing(stored.path):
        entries = stored.document["items"]
        return {name: variants.joined(name, entries[name])["value"] for name in only or manifest.state}


def plain_state(only: list[str] | None, files: OpenCheckpoint) -> dict[str, Any]:
    stored = CheckpointReader(files)
    load = codec.keeping_ties(lambda reference, _: stored.whole(reference))
    with parsing(stored.path):
        nodes = stored_values(stored, files.manifest, only)
        return {name: codec.decode(node, None, load) for name, node in nodes.items()}
