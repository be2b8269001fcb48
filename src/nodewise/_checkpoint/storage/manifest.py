"""The names in a checkpoint folder, and the manifest whose presence commits a checkpoint.

docs/developers/checkpoint-format.md describes both. Every later release must open what this one writes.
"""

import itertools
import json
import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import xxhash

from ..._base.errors import NodewiseError

FORMAT = "nodewise-checkpoint"
VERSION = 2
PLAIN_VERSION = 1  # of a checkpoint without variants, which earlier releases open too
MANIFEST = "manifest.json"
UNFINISHED_FILE = "unfinished"  # made before any data, and renamed to MANIFEST by the commit
MAIN = "main.safetensors"
GENERATORS = "generators.safetensors"
MAX_MANIFEST_BYTES = 64 << 20  # room for several hundred thousand ranks

DATA_FILE = re.compile(r"(main|generators|(state|shard|rank)-[0-9]{5,9})\.safetensors")
_NAME = re.compile(r"([0-9]{6,18})-step-([0-9]{1,19})-([0-9a-f]{8})")


class Damaged(NodewiseError):
    """Stored bytes are not what was written."""


class NewerFormat(NodewiseError):
    """A later release wrote this checkpoint."""


class Name(NamedTuple):
    """A checkpoint's own folder. Names sort in the order of saving, even when a manifest is lost."""

    sequence: int
    step: int
    token: str  # random, so that two runs that never saw each other's disks cannot mix their files

    def __str__(self) -> str:
        return f"{self.sequence:06d}-step-{self.step}-{self.token}"


def parse_name(text: str) -> Name | None:
    match = _NAME.fullmatch(text)
    name = match and Name(int(match[1]), int(match[2]), match[3])
    return name if name and str(name) == text else None


def data_file(kind: str, number: int) -> str:
    return f"{kind}-{number:05d}.safetensors"


def is_replicated(file: str) -> bool:
    """Whether every filesystem gets this file, and not only `copies` of them."""
    return file in (MAIN, GENERATORS) or file.startswith("state-")


def writer_of(file: str) -> int | None:
    """The rank that wrote a file which is not replicated."""
    return None if is_replicated(file) else int(file.partition("-")[2].partition(".")[0])


def is_per_rank(file: str) -> bool:
    return file.startswith("rank-")


class FileEntry(NamedTuple):
    """What a data file must be."""

    size: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    name: Name
    saved_at: str  # for people only: nothing is ordered by it
    world_size: int
    state: tuple[str, ...]
    per_rank: tuple[str, ...]
    metrics: dict[str, float]
    best: tuple[str, str] | None
    files: dict[str, FileEntry]
    keep_every: int | None = None
    origin: dict[str, str | None] | None = None  # which attempt of which job saved it, and how that began
    version: int = PLAIN_VERSION


def plain_metrics(metrics: dict[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def encode(manifest: Manifest) -> bytes:
    fields = {
        "format": FORMAT,
        "version": manifest.version,
        **manifest.name._asdict(),
        "saved_at": manifest.saved_at,
        "world_size": manifest.world_size,
        "state": manifest.state,
        "per_rank": manifest.per_rank,
        "metrics": plain_metrics(manifest.metrics),
        "best": manifest.best,
        **({"keep_every": manifest.keep_every} if manifest.keep_every else {}),
        **({"origin": manifest.origin} if manifest.origin else {}),
        "files": {
            file: {"size": entry.size, "xxh3_128": entry.checksum}
            for file, entry in sorted(manifest.files.items())
        },
    }
    rest = json.dumps(fields, indent=1).removeprefix("{\n").encode() + b"\n"
    return _first_line(rest) + b"\n" + rest


def _first_line(rest: bytes) -> bytes:
    return b'{"xxh3_128": "%s",' % xxhash.xxh3_128_hexdigest(rest).encode()


def _is_intact(data: bytes) -> bool:
    first, _, rest = data.partition(b"\n")
    return first == _first_line(rest)


def _is_flipped(data: bytes, version: int) -> bool:
    """Whether this is a manifest of ours, in which one flipped bit has raised the version."""
    for known in PLAIN_VERSION, VERSION:
        mended = data.replace(b'"version": %d,' % version, b'"version": %d,' % known, 1)
        if (version ^ known).bit_count() == 1 and _is_intact(mended):
            return True
    return False


def decode(data: bytes) -> Manifest:
    """Raises Damaged or NewerFormat, and nothing else, whatever the bytes are."""
    if len(data) > MAX_MANIFEST_BYTES:
        raise Damaged(f"{MANIFEST} is larger than {MAX_MANIFEST_BYTES} bytes")
    try:
        fields = json.loads(data)
        version = msgspec.convert(fields, _Header).version
        # The version comes first, because a later one may have another kind of checksum.
        if fields["format"] == FORMAT and version > VERSION and not _is_flipped(data, version):
            raise NewerFormat(f"it has format version {version}, and this nodewise reads up to {VERSION}")
        if not _is_intact(data):
            raise Damaged(f"{MANIFEST} has the wrong checksum")
        if fields["format"] != FORMAT or version not in (PLAIN_VERSION, VERSION):
            raise ValueError("unknown format")
        return _manifest(msgspec.convert(fields, _StoredManifest))
    except (ValueError, msgspec.ValidationError, OverflowError, RecursionError) as error:
        raise Damaged(f"{MANIFEST} is malformed ({type(error).__name__}: {str(error)[:80]})") from None


class _StoredFile(msgspec.Struct):
    size: Annotated[int, msgspec.Meta(ge=0)]
    xxh3_128: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class _Header(msgspec.Struct):
    format: Any
    version: int


class _StoredManifest(msgspec.Struct):
    version: int
    sequence: int
    step: int
    token: str
    saved_at: str
    world_size: Annotated[int, msgspec.Meta(ge=1)]
    state: tuple[str, ...]
    per_rank: tuple[str, ...]
    metrics: dict[str, float | str]
    best: tuple[str, Literal["min", "max"]] | None
    files: dict[str, _StoredFile]
    keep_every: Annotated[int, msgspec.Meta(ge=1)] | None = None
    origin: dict[str, str | None] | None = None


def _manifest(stored: _StoredManifest) -> Manifest:
    name = Name(stored.sequence, stored.step, stored.token)
    files = {file: FileEntry(entry.size, entry.xxh3_128) for file, entry in stored.files.items()}
    own = (data_file("rank", rank) for rank in range(stored.world_size if stored.per_rank else 0))
    if any(file not in files for file in itertools.chain([MAIN, GENERATORS], own)):
        raise ValueError(f"the files are not those of {stored.world_size} ranks")
    if parse_name(str(name)) != name or not all(map(DATA_FILE.fullmatch, files)):
        raise ValueError("bad name")
    metrics = {metric: float(value) for metric, value in stored.metrics.items()}
    plain = ("saved_at", "world_size", "state", "per_rank", "best", "keep_every", "origin", "version")
    return Manifest(name, metrics=metrics, files=files, **{field: getattr(stored, field) for field in plain})
