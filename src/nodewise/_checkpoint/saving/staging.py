"""The memory that a rank copies its share of the state into, and the files that are written from it."""

import functools
import mmap
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..._base.debug import swallow
from ..state import tensor_file
from ..storage import disk
from .weights import Weights

_ALIGNMENT = 64
# Linux's numbers. A Python that was built for older kernels, as conda's is, lacks some of their names.
_MADV_FREE, _MADV_HUGEPAGE, _MADV_WIPEONFORK = 8, 14, 18


@dataclass
class StagedFile:
    """A file's contents: its tensors' bytes, and the document that refers to them."""

    tensors: dict[str, tuple[torch.dtype, torch.Size]]
    data: memoryview
    document: Any = None
    weights: Weights | None = None

    @functools.cached_property
    def _header(self) -> bytes:
        return tensor_file.header(self.tensors, self.document)

    def size(self) -> int:
        return len(self._header) + len(self.data)

    def divergence(self) -> str | None:
        return self.weights.problem(self.tensors, self.data) if self.weights else None

    def chunks(self) -> Iterator[bytes | memoryview]:
        yield self._header
        for start in range(0, len(self.data), disk.CHUNK):
            yield self.data[start : start + disk.CHUNK]


class Staging:
    """While the shapes stay the same, a save allocates nothing."""

    def __init__(self) -> None:
        self._layout: object = None
        self._memory, self._used = memoryview(b""), 0
        self._pin: _Pin | None = None
        self._slots: list[list[torch.Tensor]] = []
        self._staged: dict[str, StagedFile] = {}

    def reserve(self, size: int) -> None:
        """Get about `size` bytes from the kernel now, which takes several times as long as filling them later."""
        if size and sys.platform == "linux":
            with swallow(OSError), torch.inference_mode(False):
                self._memory = _allocate(4 * size)  # pages that are never touched cost nothing
                torch.frombuffer(self._memory, dtype=torch.uint8)[: size : mmap.PAGESIZE].fill_(1)
                # A job that never saves loses nothing: the kernel takes them back if it runs short.
                self._memory.obj.madvise(_MADV_FREE)  # type: ignore[attr-defined]

    def fill(self, files: Mapping[str, Mapping[str, torch.Tensor]]) -> dict[str, StagedFile]:
        """Copy each file's tensors. The result is valid until the next call."""
        layout = [(file, [(key, t.dtype, t.shape) for key, t in files[file].items()]) for file in files]
        if layout != self._layout:
            self._layout = None
            self._arrange(files)
            self._layout = layout
        on_gpus = []
        with torch.no_grad():
            for slots, tensors in zip(self._slots, files.values(), strict=True):
                for slot, tensor in zip(slots, tensors.values(), strict=True):
                    if tensor.is_cuda:
                        on_gpus.append((slot, tensor))
                    else:
                        slot.copy_(tensor)
            if on_gpus:
                self._pin = self._pin or _Pin(self._memory[: self._used])
                _copy_from_gpus(on_gpus)
        return {file: StagedFile(staged.tensors, staged.data) for file, staged in self._staged.items()}

    def _arrange(self, files: Mapping[str, Mapping[str, torch.Tensor]]) -> None:
        self._slots, self._staged = [], {}
        size = sum(_ALIGNMENT + sum(t.nbytes for t in tensors.values()) for tensors in files.values())
        if not files:  # a small state may leave a rank nothing to write
            return
        self._used = size + size // 64
        if self._pin and size > len(self._pin.memory):
            self._pin = None
        if size > len(self._memory):
            self._memory = memoryview(b"")  # let the old go first
            self._memory = _allocate(self._used)
        end = 0
        with torch.inference_mode(False):  # or a first save under inference_mode would spoil the later ones
            whole = torch.frombuffer(self._memory, dtype=torch.uint8)
            for file, tensors in files.items():
                start = end = end + -end % _ALIGNMENT
                slots = {}
                # The format allows no gaps. Widest first, every tensor is aligned without them.
                for key, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize):
                    slots[key] = whole[end : end + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                    end += tensor.nbytes
                self._slots.append([slots[key] for key in tensors])
                shapes = {key: (slot.dtype, slot.shape) for key, slot in slots.items()}
                self._staged[file] = StagedFile(shapes, self._memory[start:end])


def _allocate(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # Without the first, each loader worker's fork would make the next save copy every page twice.
        for advice in (_MADV_WIPEONFORK, _MADV_HUGEPAGE):
            with swallow(OSError):
                memory.madvise(advice)
    return memoryview(memory)


class _Pin:
    """Keeps memory pinned, so that a GPU copies into it directly. If CUDA refuses, copies are only slower."""

    def __init__(self, memory: memoryview) -> None:
        self.memory, self._runtime, self._pid = memory, torch.cuda.cudart(), os.getpid()
        self._address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        if int(self._runtime.cudaHostRegister(self._address, len(memory), 0)):
            self._address = 0
            with swallow(RuntimeError):  # CUDA reports the refusal again at the next kernel
                torch.zeros(1, device="cuda").add_(1)

    def __del__(self) -> None:
        if getattr(self, "_address", 0) and self._pid == os.getpid() and not sys.is_finalizing():
            self._runtime.cudaHostUnregister(self._address)


_side_stream = functools.cache(torch.cuda.Stream)


def _copy_from_gpus(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """All copies are queued on a side stream, behind the work that makes the tensors, and awaited once."""
    devices = {tensor.device for _, tensor in pairs}
    for device in devices:
        _side_stream(device).wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(_side_stream(device)):
            for slot, tensor in pairs:
                if tensor.device == device:
                    slot.copy_(tensor, non_blocking=True)
    for device in devices:
        _side_stream(device).synchronize()
