"""Other tools' weights as a source for `load`: a safetensors file, a Hugging Face folder, or a DCP folder."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..._base.debug import swallow
from ..._base.errors import BadValue, NodewiseError
from ..._base.files import read_start
from ..._base.text import error_line, listed, printable
from ..state import codec, shards
from ..state.codec import Kept, Node
from ..state.items import StateItem
from ..state.shards import Box
from ..state.tensor_file import MAX_HEADER_BYTES, dtype_name
from ..state.tensors import is_dense, view
from ..storage.manifest import parse_name
from . import dcp
from .reader import Chunk, TensorSource

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"
_SHAPED_LIKE_PARAMETER = "exp_avg", "momentum_buffer"
# What other tools call their checkpoints. A run's folder may well hold other files, such as data or an export.
_THEIRS = re.compile(
    r"\.metadata|trainer_state\.json|latest_checkpointed_iteration\.txt|global_step[0-9]+|.+\.ckpt"
    r"|(checkpoint|ckpt|last|latest|(model|step|epoch|iter)[-_=]?[0-9]+)([-_=.0-9].*)?\.(pt|pth|pth\.tar)"
)
_MOST_LOOKED_AT = 200  # names in each folder


class _Tensor(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    chunks: list[tuple[Box, Callable[[Box], torch.Tensor]]]  # Each function reads a part of its chunk.


def sign_of_another_tool(folder: Path) -> str | None:
    """A file that shows another tool's checkpoints in this folder, or one level down."""
    for name in _names_in(folder):
        if _THEIRS.fullmatch(name):
            return name
        for inner in filter(_THEIRS.fullmatch, _names_in(folder / name)):
            return f"{name}/{inner}"
    return None


def _names_in(folder: Path) -> list[str]:
    with swallow(OSError), os.scandir(folder) as entries:
        return sorted(entry.name for entry in itertools.islice(entries, _MOST_LOOKED_AT))
    return []


def is_foreign(path: Path) -> bool:
    if path.is_file():
        return True
    with swallow(OSError):
        names = os.listdir(path)
        is_theirs = any(name == dcp.METADATA or name.endswith((".safetensors", *_PICKLES)) for name in names)
        return is_theirs and not any(map(parse_name, names)) and not parse_name(path.name)
    return False


class ForeignReader(TensorSource):
    """It makes an entry for each live item, as if nodewise had saved it."""

    def __init__(self, path: Path) -> None:
        self.home = self.path = str(path)
        self._tensors: dict[str, _Tensor] = {}
        self._tree: dict[Any, Any] = {}  # Its leaves are tensors' keys, and functions that read other values.
        with self._reading():
            if (path / dcp.METADATA).is_file():
                self._add_dcp(path)
            else:
                for file in _safetensors_files(path):
                    self._add_safetensors(file)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (NodewiseError, MemoryError):
            raise
        except Exception as error:  # The libraries raise all kinds.
            raise BadValue(
                printable(
                    f"Cannot load {self.home}: {error_line(error)[:300].rstrip('.')}. Give a nodewise folder, or a "
                    "whole safetensors file, Hugging Face folder or torch.distributed.checkpoint folder."
                )
            ) from None

    def _add_safetensors(self, path: Path) -> None:
        from safetensors import safe_open

        file = safe_open(path, "pt")
        for key in file.keys():  # noqa: SIM118
            stored = file.get_slice(key)
            shape = stored.get_shape()

            def read(box: Box, key: str = key, whole: Box = shards.whole(shape)) -> torch.Tensor:  # noqa: B008
                part: torch.Tensor = (
                    file.get_tensor(key) if box == whole else file.get_slice(key)[box.within(whole)]
                )
                return part

            corner = Box((0,) * len(shape), tuple(min(1, size) for size in shape))
            if key in self._tensors:
                raise ValueError(f"{key!r} is in two of its files")
            self._tensors[key] = _Tensor(read(corner).dtype, shape, [(shards.whole(shape), read)])
            self._tree[key] = key

    def _add_dcp(self, folder: Path) -> None:
        for entry in dcp.entries(folder):
            branch = self._tree
            for part in entry.path[:-1]:
                branch = branch.setdefault(part, {})
            if entry.dtype is None:
                branch[entry.path[-1]] = partial(dcp.read, entry.chunks[0][1])
                continue
            branch[entry.path[-1]] = entry.key
            chunks = [(box, partial(dcp.read_part, span, box)) for box, span in entry.chunks]
            self._tensors[entry.key] = _Tensor(entry.dtype, entry.shape, list(chunks))

    def has(self, name: str) -> bool:
        return self._branch(name) is not None

    def _branch(self, name: str) -> Any:
        """torch's own tutorial puts the items one level down, under "app"."""
        if name in self._tree:
            return self._tree[name]
        inner = [each[name] for each in self._tree.values() if isinstance(each, dict) and name in each]
        return inner[0] if len(inner) == 1 else None

    def entry(self, live: StateItem, names: Mapping[int, str]) -> Node:
        """An item that the source does not name is a model, whose tensors lie at the top."""
        branch = self._branch(live.name)
        with self._reading():
            if branch is None or (live.is_module and not isinstance(branch, dict)):
                branch = self._tree
            if live.is_optimizer:
                return self._optimizer(live, branch, names)
            if live.is_module:
                branch = _with_ties(branch, live.state)
                if branch.keys().isdisjoint(live.state):
                    theirs = listed([*map(str, branch)], 3)
                    facts = (
                        f"It has {theirs}, and the model has {listed([*live.state], 3)}. Nothing was loaded."
                    )
                    raise BadValue(
                        printable(f"{self.home} has none of the tensors of {live.name!r}. {facts}")
                    )
            return {"value": self._node(branch, live.state)}

    def _node(self, branch: Any, like: Any) -> Node:
        if isinstance(branch, str):
            tensor = self._tensors[branch]
            return {"type": "tensor", "key": branch, "dtype": dtype_name(tensor.dtype), "shape": tensor.shape}
        if not isinstance(branch, dict):
            return codec.encode(branch(), self.home, lambda _, tensor, __: Kept(tensor))
        # DCP makes a dict's keys text, but not a list's.
        if branch and all(type(key) is int for key in branch):
            return [self._node(branch[index], None) for index in range(len(branch))]
        like = like if isinstance(like, dict) else {}
        keys = {str(key): key for key in like if isinstance(key, int)}
        own = {keys.get(text, text): inner for text, inner in branch.items()}
        return codec.mapping({key: self._node(inner, like.get(key)) for key, inner in own.items()})

    def _optimizer(self, live: StateItem, branch: Any, names: Mapping[int, str]) -> Node:
        """Its parameters go by their numbers, or by their names as torch's get_state_dict gives them."""
        saved = branch.get("state", {})
        groups = [codec.entries(group) for group in self._node(branch["param_groups"], None)]
        model_of = {path.partition("/")[2]: path.partition("/")[0] for path in names.values()}
        default = next(iter(model_of.values()), "")
        numbers = itertools.count()
        states = {}
        paths: list[list[str | None]] = []
        shapes: list[list[Any]] = []
        for group in groups:
            labels = group["params"]
            group["params"] = [next(numbers) for _ in labels]
            paths.append(
                [f"{model_of.get(key, default)}/{key}" if isinstance(key, str) else None for key in labels]
            )
            shapes.append([])
            for number, label in zip(group["params"], labels, strict=True):
                state = saved.get(str(label), {})
                known = (self._tensors[state[key]].shape for key in _SHAPED_LIKE_PARAMETER if key in state)
                shapes[-1].append(next(known, None))
                if state:
                    states[number] = self._node(state, None)
        value = codec.mapping({"state": codec.mapping(states), "param_groups": [*map(codec.mapping, groups)]})
        return {"value": value, "parameters": shapes, "names": paths}

    def chunks(self, reference: Node, box: Box) -> list[Chunk]:
        return []  # Every rank reads the source itself.

    def check(self, reference: Node, box: Box) -> None:
        """It reads all that will be needed, so that a damaged source leaves the model as it was."""
        covered = sum(part.volume for part, _ in self._parts(reference, box))
        if covered != box.volume:
            raise BadValue(
                printable(f"{self.home} lacks a part of {reference['key']!r}. Nothing was loaded.")
            )

    def read_box(self, reference: Node, box: Box, target: torch.Tensor) -> None:
        for part, values in self._parts(reference, box):
            target[part.within(box)].copy_(values)

    def _parts(self, reference: Node, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        for stored, read in self._tensors[reference["key"]].chunks if box.volume else ():
            part = stored.overlap(box)
            if part.volume:
                with self._reading():
                    values = read(part)
                yield part, values


def _safetensors_files(path: Path) -> list[Path]:
    if path.is_file():
        files = [path]
    elif (path / _WEIGHTS).is_file():
        files = [path / _WEIGHTS]
    elif (path / _INDEX).is_file():
        names = set(json.loads(read_start(path / _INDEX, MAX_HEADER_BYTES))["weight_map"].values())
        if any(os.path.basename(name) != name for name in names):
            raise ValueError(f"{_INDEX} names a file in another folder")
        files = [path / name for name in sorted(names)]
    else:
        files = sorted(path.glob("*.safetensors"))
        if len(files) > 1:
            raise ValueError(f"it has several safetensors files, and no {_INDEX}")
        if not files:  # A pickle is taken only so that the error below names it.
            files = [file for file in sorted(path.iterdir()) if file.suffix in _PICKLES]
    for file in files:
        if file.suffix in _PICKLES or read_start(file, 4) == b"PK\3\4":
            raise BadValue(
                printable(
                    f"{file} is a pickle, which can run code, so nodewise does not load it. If you trust it, call "
                    "model.load_state_dict(torch.load(path)), or convert it to safetensors."
                )
            )
    return files


def _with_ties(branch: dict[Any, Any], state: Mapping[str, Any]) -> dict[Any, Any]:
    """A safetensors file has tied weights under only one of their names."""
    dense = {
        key: shards.identity(t) if shards.is_sharded(t) else view(t)
        for key, t in state.items()
        if is_dense(t)
    }
    stored = {identity: branch[key] for key, identity in dense.items() if key in branch}
    return {key: stored[identity] for key, identity in dense.items() if identity in stored} | branch
