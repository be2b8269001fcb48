"""The stored format: an old checkpoint still opens, and no bytes make the parsers do anything but refuse."""

import contextlib
import dataclasses
import json
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
import xxhash
from checkpoint.toys import home
from safetensors.torch import load_file

import nodewise as nw
from nodewise._base import live_objects
from nodewise._checkpoint.state.tensor_file import TensorFile
from nodewise._checkpoint.storage import manifest
from nodewise._checkpoint.storage.disk import Disk
from nodewise._checkpoint.storage.manifest import Damaged, FileEntry, NewerFormat
from nodewise._checkpoint.storage.opened import OpenCheckpoint

# Written once by two ranks, with format version 1. Never write it again: a new version gets a new folder.
STORED = Path(__file__).parent / "version-1"
MANIFEST = (home(STORED, 12) / "manifest.json").read_bytes()
WEIGHT = torch.arange(1200.0).reshape(30, 40)
NOTES = {"epoch": 2, "losses": [0.5, float("inf")], 7: (b"x", None), "big": 2**70}
ODD = [
    None,
    True,
    -1,
    0,
    3,
    2**40,
    2**70,
    0.5,
    "",
    "../x",
    "tensor",
    "int8",
    [],
    [[]],
    [-1, 4],
    {},
    {"type": "x"},
]


def fresh():
    model = torch.nn.Linear(40, 30)
    optimizer = torch.optim.SGD([model.bias], lr=1.0, momentum=0.5)
    return {"model": model, "optimizer": optimizer, "sharded": torch.zeros(5, 2), "notes": {}}


def test_the_stored_checkpoint_can_be_read():
    state = nw.Checkpoints.read(STORED, "best")
    assert torch.equal(state["model"]["weight"], WEIGHT) and state["notes"] == NOTES
    assert torch.equal(state["sharded"], torch.arange(10.0).reshape(5, 2))
    assert torch.equal(load_file(home(STORED, 12) / "state-00000.safetensors")["model/weight"], WEIGHT)


def test_the_stored_checkpoint_can_be_resumed(jobs, tmp_path):
    shutil.copytree(STORED, tmp_path / "run")

    def job(rank):
        state, own = fresh(), {}
        step = nw.Checkpoints(tmp_path / "run", state, per_rank={"own": own}).resume()
        assert torch.equal(state["model"].weight, WEIGHT) and state["notes"] == NOTES
        assert state["optimizer"].state[state["model"].bias]["momentum_buffer"].tolist() == [1] * 30
        assert random.random() == random.Random(rank).random()
        assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(rank)))
        return step, own, state["sharded"].sum().item()

    assert jobs.values(job, 2) == [(12, {"rank": 0}, 45), (12, {"rank": 1}, 45)]


def test_the_stored_checkpoint_of_version_2_gives_each_rank_its_own_and_a_reader_all_stages(jobs, tmp_path):
    # Written once by two ranks, each with one stage, a loss of its own and gradients that no step had used.
    folder = shutil.copytree(STORED.with_name("version-2"), tmp_path / "run")
    assert json.loads((home(folder, 7) / "manifest.json").read_bytes())["version"] == 2
    weights = nw.Checkpoints.read(folder, only=["model"])["model"]
    assert {key: weight.tolist() for key, weight in weights.items()} == {
        "0.weight": [[1, 1]],
        "1.weight": [[2, 2]],
    }

    def job(rank):
        model = torch.nn.ModuleDict({str(rank): torch.nn.Linear(2, 1, bias=False)})
        weight = model[str(rank)].weight
        optimizer = torch.optim.SGD([weight], lr=1.0, momentum=0.5)
        state = {"model": model, "optimizer": optimizer, "notes": {}}
        step = nw.Checkpoints(folder, state).resume()
        tensors = weight, optimizer.state[weight]["momentum_buffer"], weight.grad
        return step, state["notes"], [tensor.sum().item() for tensor in tensors]

    assert jobs.values(job, 2) == [(7, {"loss": 0.5}, [2, 20, 200]), (7, {"loss": 1.5}, [4, 40, 400])]


def test_every_flipped_bit_and_every_cut_of_a_manifest_is_damage():
    assert manifest.encode(manifest.decode(MANIFEST)) == MANIFEST
    for position in range(len(MANIFEST)):
        flips = [bytes([MANIFEST[position] ^ 1 << bit]) + MANIFEST[position + 1 :] for bit in range(8)]
        for rest in [b"", *flips]:
            with pytest.raises(Damaged):
                manifest.decode(MANIFEST[:position] + rest)


def mutate(value, chance):
    """Replace, drop or repeat one part of some JSON data."""
    places, stack = [], [value]
    while stack:
        if isinstance(parent := stack.pop(), dict | list):
            keys = list(parent) if isinstance(parent, dict) else range(len(parent))
            places += [(parent, key) for key in keys]
            stack += [parent[key] for key in keys]
    (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
    if chance.random() < 0.2:
        del parent[key]
    else:
        parent[key] = json.loads(json.dumps(chance.choice([*ODD, other[other_key]])))
    return value


def test_fuzzed_manifests_with_right_checksums_are_refused_or_name_only_our_files():
    chance, accepted = random.Random(0), 0
    for _ in range(3000):
        fields = json.loads(MANIFEST)
        del fields["xxh3_128"]
        if chance.random() < 0.1:
            fields["files"][chance.choice(["../main.safetensors", "/etc/x", "main.safetensors\n"])] = fields[
                "files"
            ]["main.safetensors"]
        rest = json.dumps(mutate(fields, chance)).encode()[1:]
        with contextlib.suppress(Damaged, NewerFormat):
            found = manifest.decode(
                b'{"xxh3_128": "%b",\n%b' % (xxhash.xxh3_128_hexdigest(rest).encode(), rest)
            )
            assert set(found.files) <= {path.name for path in home(STORED, 12).iterdir()}
            accepted += 1
    assert 0 < accepted < 1000
    for data in (b"[" * 10**6, b"1" * 10**6, b" " * (manifest.MAX_MANIFEST_BYTES + 1)):
        with pytest.raises(Damaged):
            manifest.decode(data)


@pytest.mark.slow
def test_fuzzed_bytes_in_a_tensor_file_are_refused_or_read_within_it(tmp_path):
    chance, stored, outcomes = random.Random(0), manifest.decode(MANIFEST), set()
    (path := tmp_path / str(stored.name) / "file").parent.mkdir()
    original = (home(STORED, 12) / "state-00000.safetensors").read_bytes()
    for _ in range(1500):
        data = bytearray(original[: chance.choice([None, None, chance.randrange(len(original))])])
        for _ in range(chance.randint(0, 2) if data else 0):
            data[chance.randrange(min(130, len(data)))] = chance.choice(
                [*b'0159-[]{}",e.', chance.randrange(256)]
            )
        path.write_bytes(data)
        try:
            with contextlib.closing(OpenCheckpoint(Disk(tmp_path), stored)) as files:
                file, weight = TensorFile(files, path.name), torch.empty(30, 40)
                file.read_into(file.span("model/weight", torch.float32, [30, 40]), weight, torch.float32)
            assert weight.numpy().tobytes() in data
            outcomes.add("read")
        except Damaged:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_fuzzed_headers_with_right_checksums_get_our_errors_and_run_no_code(jobs, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")

    def job(rank):
        chance, right, outcomes, events = random.Random(0), manifest.decode(MANIFEST), set(), set()
        live_objects.freeze()  # Each resume looks through the live objects, and would spend its time on torch's.
        sys.addaudithook(lambda event, _: events.add(event))
        for _ in range(400):
            path = home(folder, 12) / chance.choice(["main.safetensors"] * 4 + ["shard-00001.safetensors"])
            original = path.read_bytes()
            end = 8 + int.from_bytes(original[:8], "little")
            header = json.loads(original[8:end])
            if "nodewise" in (metadata := header["__metadata__"]) and chance.random() < 0.85:
                metadata["nodewise"] = json.dumps(mutate(json.loads(metadata["nodewise"]), chance))
            else:
                mutate(header, chance)
            text = json.dumps(header).encode()
            path.write_bytes(data := len(text).to_bytes(8, "little") + text + original[end:])
            files = right.files | {path.name: FileEntry(len(data), xxhash.xxh3_128_hexdigest(data))}
            path.with_name("manifest.json").write_bytes(
                manifest.encode(dataclasses.replace(right, files=files))
            )
            state = fresh()
            before = state["model"].weight.clone()
            with contextlib.suppress(nw.NodewiseError):
                nw.Checkpoints.read(folder)
            try:
                outcomes.add(nw.Checkpoints(folder, state).resume(drop_per_rank=True))
            except Exception as error:
                notes = "".join(getattr(error, "__notes__", []))
                assert isinstance(error, nw.NodewiseError) or "load_state_dict() of" in notes, header
                assert torch.equal(state["model"].weight, before)
                outcomes.add("refused")
            path.write_bytes(original)
        return outcomes, events & {"pickle.find_class", "os.system", "subprocess.Popen", "ctypes.dlopen"}

    assert jobs.values(job, 1) == [({12, "refused"}, set())]
