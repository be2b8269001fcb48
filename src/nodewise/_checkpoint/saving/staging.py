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
from ..._devices import accelerators
from ..._devices.protocol import Accelerator, HostCopy
from ..state import tensor_file
from ..storage import disk
from .weights import Weights

_ALIGNMENT = 64
# These are Linux's numbers. A Python that was built for older kernels, as conda's is, lacks their names.
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18

Files = Mapping[str, Mapping[str, torch.Tensor]]  # each file's tensors, by key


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
        self._arranged_for: object = None  # the names, types and shapes that the slots fit
        self._memory = memoryview(b"")
        self._pin: _Pin | None = None
        self._slots: list[list[torch.Tensor]] = []  # for each file, a view of the memory for each tensor
        self._staged: dict[str, StagedFile] = {}

    def fill(self, files: Files) -> dict[str, StagedFile]:
        """Copy each file's tensors. The result is valid until the next call."""
        layout = [(file, [(key, t.dtype, t.shape) for key, t in files[file].items()]) for file in files]
        if layout != self._arranged_for:
            self._arranged_for = None  # If arranging fails, the slots fit nothing.
            self._arrange(files)
            self._arranged_for = layout
        with torch.no_grad():
            self._copy(files)
        return {file: StagedFile(staged.tensors, staged.data) for file, staged in self._staged.items()}

    def _copy(self, files: Files) -> None:
        """The copies from GPUs are queued together, and awaited once.

        The host's own tensors come after that, because a queued copy may still be on its way into one.
        """
        gpu = accelerators.gpu()
        from_gpus: list[HostCopy] = []
        from_host: list[HostCopy] = []
        for slots, tensors in zip(self._slots, files.values(), strict=True):
            for slot, tensor in zip(slots, tensors.values(), strict=True):
                copies = from_gpus if gpu.holds(tensor) else from_host
                copies.append(HostCopy(source=tensor, target=slot))
        if from_gpus:
            if self._pin is None:
                self._pin = _Pin(gpu, self._memory)
            wait = gpu.copy_out(from_gpus)
            wait()
        for source, target in from_host:
            target.copy_(source)

    def _arrange(self, files: Files) -> None:
        self._slots = []
        self._staged = {}
        if not files:  # A small state may leave a rank nothing to write.
            return
        size = sum(_ALIGNMENT + sum(t.nbytes for t in tensors.values()) for tensors in files.values())
        if size > len(self._memory):
            # The old memory goes first, so that the two are never held together.
            self._pin = None
            self._memory = memoryview(b"")
            self._memory = _allocate(size + size // 64)  # Plain data may grow a little with each save.
        end = 0
        # Slots that a first save made under inference_mode could not be filled by the later ones.
        with torch.inference_mode(False):
            whole = torch.frombuffer(self._memory, dtype=torch.uint8)
            for file, tensors in files.items():
                end += -end % _ALIGNMENT
                start = end
                slots = {}
                # The format allows no gaps. With the widest type first, every tensor is aligned without them.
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
    """Keeps memory pinned while it lives. It holds the memory, which must not be freed before it is unpinned."""

    _is_pinned = False

    def __init__(self, gpu: Accelerator, memory: memoryview) -> None:
        self._gpu = gpu
        self._memory = memory
        self._pid = os.getpid()
        self._address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        self._is_pinned = gpu.pin(self._address, len(memory))

    def __del__(self) -> None:
        # A forked child cannot call the driver, and at exit the driver may be gone.
        if self._is_pinned and self._pid == os.getpid() and not sys.is_finalizing():
            self._gpu.unpin(self._address)
