"""Reads a folder of torch.distributed.checkpoint, and runs no code from it.

torch would unpickle its index. Here the index can name nothing but empty records of our own and torch's types.
"""

import io
import os
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..state.shards import Box
from ..state.tensor_file import dtype_named

METADATA = ".metadata"
_RECORDS = (
    "torch.distributed.checkpoint.",
    "pathlib",
    "torch.serialization",
)  # modules whose names are inert


class Span(NamedTuple):
    file: Path
    start: int
    length: int


class Entry(NamedTuple):
    key: str
    path: tuple[str | int, ...]  # in the nested state
    dtype: torch.dtype | None  # None if it is no tensor
    shape: list[int]
    chunks: list[tuple[Box, Span]]


class _Record:
    """Stands in for any of torch's classes in the index."""

    fields: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(_RECORDS):
            return _Record
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return dtype_named(name)
        raise ValueError(f"its {METADATA} would call {module}.{name}")


def _read_index(path: Path) -> Any:
    """The unpickler allocates for any size or memo number that it meets, so a first pass checks them."""
    data = path.read_bytes()
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > len(data):
            raise ValueError(f"its {METADATA} is damaged")
    return _IndexReader(io.BytesIO(data)).load().fields


def entries(folder: Path) -> Iterator[Entry]:
    index = _read_index(folder / METADATA)
    spans = {}
    for place, stored in index["storage_data"].items():
        name = stored.fields["relative_path"]
        if os.path.basename(name) != name or stored.fields.get("transform_descriptors"):
            raise ValueError(f"{name!r} is in another folder, or is compressed")
        span = Span(folder / name, stored.fields["offset"], stored.fields["length"])
        spans[place.fields["fqn"], tuple(place.fields.get("offset") or ())] = span
    paths = index.get("planner_data") or {}
    for key, record in index["state_dict_metadata"].items():
        path = tuple(paths.get(key, [key]))
        if not record.fields:
            yield Entry(key, path, None, [], [(Box((), ()), spans[key, ()])])
            continue
        boxes = [Box(chunk.fields["offsets"], chunk.fields["sizes"]) for chunk in record.fields["chunks"]]
        chunks = [(box, spans[key, box.offset]) for box in boxes if box.volume]
        yield Entry(key, path, record.fields["properties"].fields[0], list(record.fields["size"]), chunks)


def read(span: Span) -> Any:
    with open(span.file, "rb") as file:
        if span.start + span.length > os.fstat(file.fileno()).st_size:
            raise ValueError(f"{span.file.name} is cut short")
        file.seek(span.start)
        data = io.BytesIO(file.read(span.length))
    if not _is_intact(data):
        raise ValueError(f"{span.file.name} is damaged")
    data.seek(0)
    try:
        return torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{span.file.name} holds a pickled object that is no plain data") from None


def _is_intact(data: io.BytesIO) -> bool:
    """torch.save stores checksums unless it is told not to, but torch.load does not look at them."""
    with zipfile.ZipFile(data) as archive:
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None


def read_part(span: Span, chunk: Box, part: Box) -> torch.Tensor:
    tensor: torch.Tensor = read(span)
    if tuple(tensor.shape) != chunk.shape:
        raise ValueError(f"a tensor in {span.file.name} does not have the shape that {METADATA} gives")
    return tensor[part.within(chunk)]
