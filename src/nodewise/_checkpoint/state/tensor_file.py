"""safetensors files, written from one reused buffer and read straight into live tensors.

The safetensors library would copy every tensor again on the way out, and map whole files on the way in.
The tests open what we write with that library.
"""

import contextlib
import ctypes
import json
import math
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._base.errors import BadValue, NodewiseError
from ..storage.manifest import Damaged
from ..storage.opened import OpenCheckpoint

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_DOCUMENT = "nodewise"
# torch raises a bare RuntimeError for a lack of main memory, and in its older releases for a device's fault.
_OF_THE_MACHINE = re.compile(
    r"\b(CUDA|HIP|XPU|MPS|NCCL|NVIDIA|DefaultCPUAllocator|bad_alloc|out of memory)\b"
)

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"complex{bits}": f"F{bits // 2}" for bits in (32, 64, 128)},  # with a last dimension of 2
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), "U8"),
}
_DTYPES = {str(t).removeprefix("torch."): t for t in vars(torch).values() if isinstance(t, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
STORABLE = frozenset(dtype for name, dtype in _DTYPES.items() if name in _CODES)


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES[dtype]


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[name]


def _description(dtype: torch.dtype, shape: Sequence[int], start: int, end: int) -> dict[str, Any]:
    stored = [*shape, 2] if dtype.is_complex else list(shape)
    return {"dtype": _CODES[_NAMES[dtype]], "shape": stored, "data_offsets": [start, end]}


def header(tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], document: Any = None) -> bytes:
    """What comes before the bytes of these tensors."""
    metadata = {"format": "pt"}
    if document is not None:
        metadata[_DOCUMENT] = json.dumps(document, separators=(",", ":"))
    fields: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, (dtype, shape) in tensors.items():
        start = end
        end += math.prod(shape) * dtype.itemsize
        fields[key] = _description(dtype, shape, start, end)
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise BadValue(
            f"The checkpoint's plain data comes to {len(text):,} bytes of text, and the limit is "
            f"{MAX_HEADER_BYTES:,}. Keep long lists of numbers in tensors or NumPy arrays."
        )
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which must outlive it."""
    # numpy() would bar the tensor's storage from being resized, which FSDP does.
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


@contextlib.contextmanager
def parsing(path: object) -> Iterator[None]:
    """Whatever a file's text makes go wrong in this block is raised as Damaged.

    A fault of a device or an allocator passes through, or the user might delete a good checkpoint.
    """
    try:
        yield
    except NodewiseError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        if _is_of_the_machine(error):
            raise
        raise Damaged(f"{path} is malformed ({type(error).__name__}: {str(error)[:200]})") from error


def _is_of_the_machine(error: Exception) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", ()))):
        return True
    return isinstance(error, RuntimeError) and bool(_OF_THE_MACHINE.search(str(error)))


class TensorFile:
    """A stored file. It raises Damaged for what makes no sense."""

    def __init__(self, files: OpenCheckpoint, name: str) -> None:
        self._files = files
        self._name = name
        self._path = f"{files}/{name}"
        with parsing(self._path):
            self._size = files.file(name).seek(0, os.SEEK_END)
            head = bytearray(8)
            self._read(0, memoryview(head))
            length = int.from_bytes(head, "little")
            if length > min(MAX_HEADER_BYTES, self._size - 8):
                raise Damaged(f"{self._path} is not a safetensors file")
            text = bytearray(length)
            self._read(8, memoryview(text))
            self.tensors: dict[str, Any] = {**json.loads(text)}
        self._start = 8 + length
        self._metadata = self.tensors.pop("__metadata__", {})

    def _read(self, start: int, rest: memoryview) -> None:
        file = self._files.file(self._name)
        file.seek(start)
        while rest:
            count = file.readinto(rest)
            if not count:
                raise Damaged(f"{self._path} ends too soon")
            rest = rest[count:]

    def document(self) -> dict[str, Any]:
        with parsing(self._path):
            return {**json.loads(self._metadata[_DOCUMENT])}

    def read_into(self, start: int, target: torch.Tensor, dtype: torch.dtype) -> None:
        """Fill a detached tensor from the elements of type `dtype` that begin at byte `start`."""
        self._files.check(self._name)
        is_plain = target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg())
        if not is_plain or target.dtype != dtype:
            stored = torch.empty(target.shape, dtype=dtype, device="cpu")
            self.read_into(start, stored, dtype)
            # An expanded dimension has one element in memory, which torch lets us write only once.
            once = tuple(slice(1) if stride == 0 else slice(None) for stride in target.stride())
            target[once].copy_(stored[once])
        elif target.nbytes:
            self._read(start, bytes_of(target))

    def pieces(self, key: str, size: int) -> Iterator[torch.Tensor]:
        """A tensor's bytes, at most `size` at a time. Each piece is valid until the next is asked for."""
        start, end = self.tensors[key]["data_offsets"]
        buffer = torch.empty(min(size, end - start), dtype=torch.uint8, device="cpu")
        for offset in range(start, end, size):
            piece = buffer[: end - offset]
            self.read_into(self._start + offset, piece, torch.uint8)
            yield piece

    def span(self, key: str, dtype: torch.dtype, shape: Sequence[int]) -> int:
        """Where a tensor begins, if the file holds it with this type and shape."""
        with parsing(self._path):
            start, end = map(operator.index, self.tensors[key]["data_offsets"])
            has_its_size = end - start == math.prod(shape) * dtype.itemsize
            is_inside = 0 <= start <= end <= self._size - self._start
            if not (has_its_size and is_inside) or self.tensors[key] != _description(
                dtype, shape, start, end
            ):
                raise Damaged(f"{key!r} in {self._path} does not have the type and shape that it should")
        return self._start + start
