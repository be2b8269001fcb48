"""The names in a checkpoint folder, and the manifest whose presence commits a checkpoint.

docs/checkpoint-format.md describes both. Every later release must open what this one writes.
"""

import itertools
import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import xxhash

from .._errors import NodewiseError

T = TypeVar("T")

FORMAT = "nodewise-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished"  # made before any data, and renamed to MANIFEST by the commit
MAIN = "main.safetensors"
GENERATORS = "generators.safetensors"
MAX_MANIFEST_BYTES = 64 << 20  # room for several hundred thousand ranks
MAX_STEP = 2**63 - 1

DATA_FILE = re.compile(r"(main|generators|(state|shard|rank)-[0-9]{5,9})\.safetensors")
_NAME = re.compile(r"([0-9]{6,18})-step-([0-9]{1,19})-([0-9a-f]{8})")
_CHECKSUM = re.compile(r"[0-9a-f]{32}")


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


def is_per_rank(file: str) -> bool:
    return file.startswith("rank-")


class Entry(NamedTuple):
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
    files: dict[str, Entry]


def plain_metrics(metrics: dict[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def encode(manifest: Manifest) -> bytes:
    fields = {
        "format": FORMAT,
        "version": VERSION,
        **manifest.name._asdict(),
        "saved_at": manifest.saved_at,
        "world_size": manifest.world_size,
        "state": manifest.state,
        "per_rank": manifest.per_rank,
        "metrics": plain_metrics(manifest.metrics),
        "best": manifest.best,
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
    mended = data.replace(b'"version": %d,' % version, b'"version": %d,' % VERSION, 1)
    return (version ^ VERSION).bit_count() == 1 and _is_intact(mended)


def decode(data: bytes) -> Manifest:
    """Raises Damaged or NewerFormat, and nothing else, whatever the bytes are."""
    if len(data) > MAX_MANIFEST_BYTES:
        raise Damaged(f"{MANIFEST} is larger than {MAX_MANIFEST_BYTES} bytes")
    try:
        fields = _typed(json.loads(data), dict)
        version = _typed(fields["version"], int)
        # The version comes first, because a later one may have another kind of checksum.
        if fields["format"] == FORMAT and version > VERSION and not _is_flipped(data, version):
            raise NewerFormat(f"it has format version {version}, and this nodewise reads up to {VERSION}")
        if not _is_intact(data):
            raise Damaged(f"{MANIFEST} has the wrong checksum")
        if (fields["format"], version) != (FORMAT, VERSION):
            raise ValueError("unknown format")
        return _manifest(fields)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise Damaged(f"{MANIFEST} is malformed ({type(error).__name__}: {str(error)[:80]})") from None


def _manifest(fields: dict[str, Any]) -> Manifest:
    name = Name(_typed(fields["sequence"], int), _typed(fields["step"], int), _typed(fields["token"], str))
    files = {
        file: Entry(_typed(entry["size"], int), _typed(entry["xxh3_128"], str))
        for file, entry in _typed(fields["files"], dict).items()
    }
    for file, entry in files.items():
        if not DATA_FILE.fullmatch(file) or entry.size < 0 or not _CHECKSUM.fullmatch(entry.checksum):
            raise ValueError(f"bad entry for {file!r}")
    world_size, per_rank = _typed(fields["world_size"], int), _texts(fields["per_rank"])
    own = (data_file("rank", rank) for rank in range(world_size if per_rank else 0))
    if world_size < 1 or any(file not in files for file in itertools.chain([MAIN, GENERATORS], own)):
        raise ValueError(f"the files are not those of {world_size} ranks")
    if parse_name(str(name)) != name:
        raise ValueError("bad name")
    best = None
    if fields["best"] is not None:
        metric, mode = _texts(fields["best"])
        if mode not in ("min", "max"):
            raise ValueError(f"bad mode {mode!r}")
        best = (metric, mode)
    return Manifest(
        name=name,
        saved_at=_typed(fields["saved_at"], str),
        world_size=world_size,
        state=_texts(fields["state"]),
        per_rank=per_rank,
        metrics={metric: float(value) for metric, value in _typed(fields["metrics"], dict).items()},
        best=best,
        files=files,
    )


def _texts(values: object) -> tuple[str, ...]:
    return tuple(_typed(value, str) for value in _typed(values, list))


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} where a {kind.__name__} belongs")
    return value
