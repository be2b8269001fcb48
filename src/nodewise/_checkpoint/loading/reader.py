"""A checkpoint in one store: its documents, and any chunk of any of its tensors."""

import abc
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..._base.errors import BadValue
from ..._devices import accelerators
from ..state import shards
from ..state.codec import Node
from ..state.shards import Box
from ..state.tensor_file import TensorFile, dtype_named
from ..state.tensors import is_dense
from ..storage.manifest import MAIN
from ..storage.opened import OpenCheckpoint


class Chunk(NamedTuple):
    file: str
    box: Box


class TensorSource(abc.ABC):
    """Gives any part of the tensors that an item's entry refers to."""

    home: str  # for messages
    path: str

    @abc.abstractmethod
    def chunks(self, reference: Node, box: Box) -> list[Chunk]:
        """The stored chunks of this part of a tensor, which other nodes may have to bring."""

    @abc.abstractmethod
    def check(self, reference: Node, box: Box) -> None:
        """Raise now if `fill` would find that the files do not hold what the reference says."""

    @abc.abstractmethod
    def read_box(self, reference: Node, box: Box, target: torch.Tensor) -> None: ...

    def fill(self, reference: Node, tensor: torch.Tensor) -> torch.Tensor:
        """Read this rank's part of a tensor into one of the stored shape."""
        self.read_box(reference, shards.box_of(tensor), shards.local(tensor))
        return tensor

    def whole(self, reference: Node, device: torch.device | str = "cpu") -> torch.Tensor:
        # A damaged file may claim any size, so nothing is allocated before the check.
        self.check(reference, shards.whole(reference["shape"]))
        dtype = dtype_named(reference["dtype"])
        return self.fill(reference, torch.empty(reference["shape"], dtype=dtype, device=device))


class CheckpointReader(TensorSource):
    """The state that the document in the file `first` describes. Use it under `parsing(self.path)`."""

    def __init__(self, files: OpenCheckpoint, first: str = MAIN) -> None:
        self.home = str(files)
        self.path = f"{files}/{first}"
        self._files = files
        self._headers: dict[str, TensorFile] = {}
        files.check(first)
        self.document = self._open(first).document()
        with_whole_tensors = [first]
        self._chunk_files = {first}
        if first == MAIN:  # No other document refers to other files.
            with_whole_tensors += [file for file in files.manifest.files if file.startswith("state-")]
            self._chunk_files.update(file for file in files.manifest.files if file.startswith("shard-"))
        self._file_of = {key: file for file in with_whole_tensors for key in self._open(file).tensors}
        self._layouts: dict[int, list[Chunk]] = {}

    def _open(self, file: str) -> TensorFile:
        if file not in self._headers:
            self._headers[file] = TensorFile(self._files, file)
        return self._headers[file]

    def chunks(self, reference: Node, box: Box) -> list[Chunk]:
        key = reference["key"]
        number = self.document["sharded"].get(key)
        if number is None:
            return [Chunk(self._file_of[key], shards.whole(reference["shape"]))] if box.volume else []
        if number not in self._layouts:
            self._layouts[number] = [self._chunk(*fields) for fields in self.document["layouts"][number]]
        chunks = [chunk for chunk in self._layouts[number] if box.volume and chunk.box.overlap(box).volume]
        if sum(chunk.box.overlap(box).volume for chunk in chunks) != box.volume:
            raise BadValue(
                f"The checkpoint does not hold this rank's part of {key!r}. Shard it as it was saved."
            )
        return chunks

    def _chunk(self, file: str, offset: list[int], shape: list[int]) -> Chunk:
        if file not in self._chunk_files or any(type(n) is not int or n < 0 for n in (*offset, *shape)):
            raise ValueError(f"bad chunk in {file!r}")
        return Chunk(file, Box(tuple(offset), tuple(shape)))

    def check(self, reference: Node, box: Box) -> None:
        for file, stored in self.chunks(reference, box):
            self._open(file).span(reference["key"], dtype_named(reference["dtype"]), stored.shape)

    def read_box(self, reference: Node, box: Box, target: torch.Tensor) -> None:
        """Of each stored chunk, it reads only the rows that the box meets."""
        dtype = dtype_named(reference["dtype"])
        for name, stored in self.chunks(reference, box):
            file = self._open(name)
            start = file.span(reference["key"], dtype, stored.shape)
            if stored == box:
                file.read_into(start, target, dtype)
                continue
            both = stored.overlap(box)
            # The rows that the box meets lie together in the file, at the chunk's full width.
            rows = Box(both.offset[:1] + stored.offset[1:], both.shape[:1] + stored.shape[1:])
            start += (rows.offset[0] - stored.offset[0]) * math.prod(stored.shape[1:]) * dtype.itemsize
            if both == rows:
                file.read_into(start, target[both.within(box)], dtype)
            else:
                chunk = torch.empty(rows.shape, dtype=dtype, device="cpu")
                file.read_into(start, chunk, dtype)
                target[both.within(box)].copy_(chunk[both.within(rows)])


class Placer:
    """Decides where a loaded tensor goes, given the live value in its place, if there is one."""

    def __init__(self, live: Iterable[Any]) -> None:
        self._meshes = {each.device_mesh.ndim: each.device_mesh for each in filter(shards.is_sharded, live)}
        self._gpu = accelerators.gpu()

    def box(self, reference: Node, like: Any) -> Box:
        if shards.is_sharded(like) and list(like.shape) == reference["shape"]:
            return shards.box_of(like)
        sharded = self._empty_shard(reference, like)
        return shards.whole(reference["shape"]) if sharded is None else shards.box_of(sharded)

    def load(self, stored: TensorSource, reference: Node, like: Any) -> torch.Tensor:
        sharded = self._empty_shard(reference, like)
        if sharded is not None:
            return stored.fill(reference, sharded)
        if _is_like(reference, like) and not like.is_meta:
            return stored.whole(reference, like.device)
        was_on_gpu = reference.get("device") == self._gpu.name
        if was_on_gpu and self._gpu.count():
            return stored.whole(reference, self._gpu.name)
        return stored.whole(reference, "cpu")

    def _empty_shard(self, reference: Node, like: Any) -> torch.Tensor | None:
        dtype = dtype_named(reference["dtype"])
        if shards.is_sharded(like) and _is_like(reference, like):
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        if "split" not in reference or (isinstance(like, torch.Tensor) and not shards.is_sharded(like)):
            return None
        # Nothing live has its shape: an optimizer's factored moment, or an average that starts out empty.
        mesh = like.device_mesh if shards.is_sharded(like) else self._meshes.get(len(reference["split"]))
        if mesh is None:
            return None
        # The last dimensions of the two meshes correspond. Along any further ones of this mesh, it is replicated.
        padded = [None] * mesh.ndim + reference["split"]
        dims = padded[-mesh.ndim :]
        return shards.empty_on(mesh, dims, reference["shape"], dtype)


def _is_like(reference: Node, like: Any) -> bool:
    return is_dense(like) and list(like.shape) == reference["shape"]
