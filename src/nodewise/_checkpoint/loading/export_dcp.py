"""`nodewise export --format dcp`: a checkpoint as a folder of torch.distributed.checkpoint, a few rows at a time."""

import io
import os
import secrets
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from ..._base.errors import BadValue
from ..._base.files import make_folder, sync
from ..._base.text import printable
from ..state import codec, shards, tensor_file
from ..state.codec import Node
from ..storage.opened import OpenCheckpoint
from ..storage.store import Store
from . import one_process
from .export import Exported, blocks, refusing_os_errors
from .reader import CheckpointReader

_FILE = 64 << 20  # bytes. torch's writer may hold all of a file's tensors until it has written them.

Address = tuple[str | int, ...]  # in the nested state


def export(store: Store, out: Path, item: str | None, step: int | str | None) -> Exported:
    """`out` appears only when it is whole. It must not exist, or be empty."""
    draft = out.parent / f".{secrets.token_hex(4)}.partial"
    with refusing_os_errors(out):
        if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or os.listdir(out)):
            raise BadValue(printable(f"Cannot export to {out}, which exists. Give a new folder."))
        try:
            result = one_process.with_whole(store, step, partial(_write, draft, item))
            sync(draft)
            os.replace(draft, out)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return result


class _Planner(DefaultSavePlanner):
    """Reads each block only when torch's writer asks for it."""

    def __init__(self, stored: CheckpointReader, nodes: dict[str, Node]) -> None:
        super().__init__()
        self._stored = stored
        self._nodes = nodes

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        node = self._nodes[write_item.index.fqn]
        if write_item.tensor_data is None:
            data = io.BytesIO()
            torch.save(codec.decode(node, None, lambda reference, _: self._stored.whole(reference)), data)
            return data
        chunk = write_item.tensor_data.chunk
        block = torch.empty(chunk.sizes, dtype=write_item.tensor_data.properties.dtype, device="cpu")
        self._stored.read_box(node, shards.Box(tuple(chunk.offsets), tuple(chunk.sizes)), block)
        return block


def _write(folder: Path, item: str | None, files: OpenCheckpoint) -> Exported:
    stored = CheckpointReader(files)
    values = one_process.stored_values(stored, files.manifest, [item] if item else None)
    shutil.rmtree(folder, ignore_errors=True)  # An earlier try may have met a damaged checkpoint.
    make_folder(folder)
    with tensor_file.parsing(stored.path):
        leaves = [leaf for name, value in values.items() for leaf in _leaves(value, (name,))]
        paths = {".".join(map(str, path)): path for path, _ in leaves}
        if len(paths) < len(leaves):
            raise BadValue(
                "Two values of the checkpoint would have one name. Use nw.Checkpoints.read instead."
            )
        nodes = {key: node for key, (_, node) in zip(paths, leaves, strict=True)}
        described, plans = _plan(stored, nodes)
        writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(True)
        planner = _Planner(stored, nodes)
        results = [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)]
        writer.finish(Metadata(described, planner_data=paths), results)
    size = sum(file.stat().st_size for file in folder.iterdir())
    return Exported(files.manifest.name.step, sum(map(codec.is_tensor, nodes.values())), size)


def _plan(stored: CheckpointReader, nodes: dict[str, Node]) -> tuple[dict[str, Any], list[SavePlan]]:
    described: dict[str, Any] = {}
    plans = [SavePlan([])]
    room = _FILE
    for key, node in nodes.items():
        if not codec.is_tensor(node):
            described[key] = BytesStorageMetadata()
            plans[-1].items.append(WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO))
            continue
        stored.check(node, shards.whole(node["shape"]))
        properties = TensorProperties(tensor_file.dtype_named(node["dtype"]))
        size = torch.Size(node["shape"])
        described[key] = TensorStorageMetadata(properties, size, [])
        for box in list(blocks(node["shape"], properties.dtype.itemsize)) or [shards.whole(size)]:
            if room <= 0:
                plans.append(SavePlan([]))
                room = _FILE
            room -= box.volume * properties.dtype.itemsize
            chunk = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
            described[key].chunks.append(chunk)
            data = TensorWriteData(chunk, properties, size)
            plans[-1].items.append(
                WriteItem(MetadataIndex(key, box.offset), WriteItemType.SHARD, tensor_data=data)
            )
    return described, plans


def _leaves(node: Node, path: Address) -> Iterator[tuple[Address, Node]]:
    """As torch flattens a state: it enters each dict, and each list that holds a dict or a tensor."""
    if _is_dict(node):
        for key, child in node["pairs"]:
            yield from _leaves(child, (*path, str(codec.decode(key, None, lambda *_: torch.empty(0)))))
    elif isinstance(node, list) and _is_entered(node):
        for index, child in enumerate(node):
            yield from _leaves(child, (*path, index))
    else:
        yield path, node


def _is_dict(node: Node) -> bool:
    return codec.is_mapping(node) and "object" not in node


def _is_entered(node: Node) -> bool:
    return _is_dict(node) or codec.is_tensor(node) or (isinstance(node, list) and any(map(_is_entered, node)))
