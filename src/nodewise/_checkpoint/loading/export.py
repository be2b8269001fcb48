"""`nodewise export`: one item as one safetensors file, a few rows at a time."""

import math
import os
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ..._base.errors import BadValue
from ..._base.files import make_folder, sync
from ..._base.text import listed, printable, warn
from ..state import codec, shards, tensor_file
from ..state.codec import Node
from ..state.shards import Box
from ..storage.manifest import DATA_FILE, MANIFEST, parse_name
from ..storage.opened import OpenCheckpoint
from ..storage.store import Store
from . import one_process
from .reader import Reader

_BLOCK = 16 << 20  # bytes in memory at a time, unless one row is more


class Exported(NamedTuple):
    step: int
    tensors: int
    size: int


def export(store: Store, out: Path, item: str, step: int | str | None) -> Exported:
    """`out` appears only when it is whole."""
    _check_target(out)
    partial_file = out.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        result = one_process.with_whole(store, step, partial(_write, partial_file, item))
        sync(partial_file)
        os.replace(partial_file, out)
    except OSError as error:
        if type(error).__module__.startswith("nodewise"):
            raise
        raise BadValue(
            printable(f"Cannot export to {out}: {error.strerror} ({error.filename or out}).")
        ) from None
    finally:
        if os.path.lexists(partial_file):
            partial_file.unlink()
    return result


def _check_target(out: Path) -> None:
    """The user may name an ordinary file to replace, but not a device or a part of a checkpoint."""
    if os.path.exists(out) and not os.path.isfile(out):
        raise BadValue(
            printable(f"Cannot export to {out}, which is no ordinary file. Give the path of a file.")
        )
    home = os.path.basename(os.path.realpath(out.parent))
    if parse_name(home) and (out.name == MANIFEST or DATA_FILE.fullmatch(out.name)):
        raise BadValue(
            printable(f"Cannot export to {out}, which is a checkpoint's own file. Give another name.")
        )


def _write(path: Path, item: str, files: OpenCheckpoint) -> Exported:
    stored = Reader(files)
    node = one_process.stored_values(stored, files.manifest, [item])[item]
    with tensor_file.parsing(stored.path):
        leaves = list(_leaves(node, item if codec.is_tensor(node) else ""))
        found = [(key, leaf) for key, leaf in leaves if codec.is_tensor(leaf)]
        # The format allows no gaps. Widest first, every tensor is aligned without them.
        found.sort(key=lambda pair: -tensor_file.dtype_named(pair[1]["dtype"]).itemsize)
        kinds = {key: (tensor_file.dtype_named(leaf["dtype"]), leaf["shape"]) for key, leaf in found}
        if not found:
            raise BadValue(
                f"The item {item!r} holds no tensors. Give --item one of {list(files.manifest.state)}."
            )
        if len(kinds) < len(found) or "__metadata__" in kinds:
            raise BadValue(f"Two tensors of {item!r} would have one name. Use nw.Checkpoints.read instead.")
        make_folder(path.parent)
        with open(path, "wb") as file:
            file.write(tensor_file.header(kinds))
            for key, leaf in found:
                stored.check(leaf, shards.whole(leaf["shape"]))
                for box in _blocks(leaf["shape"], kinds[key][0].itemsize):
                    stored.read_box(
                        leaf, box, block := torch.empty(box.shape, dtype=kinds[key][0], device="cpu")
                    )
                    file.write(tensor_file.bytes_of(block))
            size = file.tell()
    if others := [key for key, leaf in leaves if not codec.is_tensor(leaf)]:
        warn(printable(f"safetensors holds only tensors, so these are left out: {listed(others)}."))
    return Exported(files.manifest.name.step, len(found), size)


def _leaves(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    """Nested keys are joined with dots, as in a module's state. Tied tensors appear under each name."""
    if isinstance(node, list) or (isinstance(node, dict) and ("pairs" in node or "items" in node)):
        pairs = (
            enumerate(node)
            if isinstance(node, list)
            else node.get("pairs") or enumerate(node.get("items", []))
        )
        for key, child in pairs:
            yield from _leaves(child, f"{path}.{key}" if path else str(key))
    else:
        yield path, node["tensor"] if isinstance(node, dict) and "tensor" in node else node


def _blocks(shape: list[int], itemsize: int) -> Iterator[Box]:
    if not shape:
        yield shards.whole(shape)
    elif row := math.prod(shape[1:]) * itemsize:
        rows = max(1, _BLOCK // row)
        for start in range(0, shape[0], rows):
            yield Box((start, *[0] * len(shape[1:])), (min(rows, shape[0] - start), *shape[1:]))
