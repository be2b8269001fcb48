"""`nodewise export`: one item as one safetensors file, a few rows at a time."""

import contextlib
import math
import os
import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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
from .reader import CheckpointReader

_BLOCK = 16 << 20  # bytes in memory at a time, unless one row is more


class Exported(NamedTuple):
    step: int
    tensors: int
    size: int


class _Tensor(NamedTuple):
    key: str  # in the exported file
    dtype: torch.dtype
    shape: list[int]
    reference: Node


def export(store: Store, out: Path, item: str, step: int | str | None) -> Exported:
    """`out` appears only when it is whole."""
    _check_target(out)
    partial_file = out.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with refusing_os_errors(out):
            result = one_process.with_whole(store, step, partial(_write, partial_file, item))
            sync(partial_file)
            os.replace(partial_file, out)
    finally:
        if os.path.lexists(partial_file):
            partial_file.unlink()
    return result


@contextlib.contextmanager
def refusing_os_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if type(error).__module__.startswith("nodewise"):
            raise
        raise BadValue(
            printable(f"Cannot export to {out}: {error.strerror} ({error.filename or out}).")
        ) from None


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
    stored = CheckpointReader(files)
    node = one_process.stored_values(stored, files.manifest, [item])[item]
    with tensor_file.parsing(stored.path):
        leaves = list(_leaves(node, item if codec.is_tensor(node) else ""))
        found = [
            _Tensor(key, tensor_file.dtype_named(leaf["dtype"]), leaf["shape"], leaf)
            for key, leaf in leaves
            if codec.is_tensor(leaf)
        ]
        if not found:
            raise BadValue(
                f"The item {item!r} holds no tensors. Give --item one of {list(files.manifest.state)}."
            )
        # The format allows no gaps. With the widest type first, every tensor is aligned without them.
        found.sort(key=lambda tensor: -tensor.dtype.itemsize)
        kinds = {tensor.key: (tensor.dtype, tensor.shape) for tensor in found}
        if len(kinds) < len(found) or "__metadata__" in kinds:
            raise BadValue(f"Two tensors of {item!r} would have one name. Use nw.Checkpoints.read instead.")
        make_folder(path.parent)
        with open(path, "wb") as file:
            file.write(tensor_file.header(kinds))
            for tensor in found:
                stored.check(tensor.reference, shards.whole(tensor.shape))
                for box in blocks(tensor.shape, tensor.dtype.itemsize):
                    block = torch.empty(box.shape, dtype=tensor.dtype, device="cpu")
                    stored.read_box(tensor.reference, box, block)
                    file.write(tensor_file.bytes_of(block))
            size = file.tell()
    others = [key for key, leaf in leaves if not codec.is_tensor(leaf)]
    if others:
        warn(printable(f"safetensors holds only tensors, so these are left out: {listed(others)}."))
    return Exported(files.manifest.name.step, len(found), size)


def _leaves(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    """Nested keys are joined with dots, as in a module's state. Tied tensors appear under each name."""
    children = _children(node)
    if children is not None:
        for key, child in children:
            yield from _leaves(child, f"{path}.{key}" if path else str(key))
    elif isinstance(node, dict) and "tensor" in node:  # NumPy's arrays and scalars are stored as tensors.
        yield path, node["tensor"]
    else:
        yield path, node


def _children(node: Node) -> Iterable[Any] | None:
    """A stored container's keys or indices, each with its value. Anything else gives None."""
    if isinstance(node, list):
        return enumerate(node)
    if codec.is_mapping(node):
        return list(node["pairs"])
    if isinstance(node, dict) and "items" in node:
        return enumerate(node["items"])
    return None


def blocks(shape: list[int], itemsize: int) -> Iterator[Box]:
    if not shape:
        yield shards.whole(shape)
        return
    rows, *row_shape = shape
    row_bytes = math.prod(row_shape) * itemsize
    if not row_bytes:
        return
    rows_at_once = max(1, _BLOCK // row_bytes)
    origin = [0] * len(row_shape)
    for start in range(0, rows, rows_at_once):
        yield Box((start, *origin), (min(rows_at_once, rows - start), *row_shape))
