"""A damaged source of `load` gives one of our errors and leaves the model as it was, or it loads."""

import contextlib
import dataclasses
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from checkpoint.conftest import jobs, process_is_left_as_it_was  # noqa: F401
from checkpoint.test_format import mutate
from checkpoint.toys import home
from fuzz.damage import chances, damaged, little_memory, replaced
from safetensors.torch import save_file
from torch import nn

import nodewise as nw
from nodewise._checkpoint.storage import manifest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(0),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def build(value, names="ab"):
    model = nn.ModuleDict({name: nn.Linear(3, 2) for name in names})
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    for parameter in model.parameters():
        parameter.grad = nn.init.constant_(parameter, value).detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def weights(state):
    return set(nn.utils.parameters_to_vector(state["model"].parameters()).tolist())


def load(source, folder):
    """The weights that it gives a model, or None if it is refused."""
    state = build(2)
    try:
        with little_memory():
            nw.Checkpoints(folder, state).load(source)
    except Exception as error:
        notes = "".join(getattr(error, "__notes__", []))
        if not isinstance(error, nw.NodewiseError) and "load_state_dict() of" not in notes:
            raise
        assert "MemoryError" not in str(error) and weights(state) == {2}
        return None
    return weights(state)


@pytest.mark.parametrize("target", ["*-0.safetensors", "*.index.json", ".metadata", "*.distcp"])
def test_another_tools_files(tmp_path, target):
    source = tmp_path / "source"
    source.mkdir()
    saved = {name: item.state_dict() for name, item in build(1).items()}
    if target in (".metadata", "*.distcp"):
        dcp.save(saved, checkpoint_id=source, no_dist=True)
    else:
        files = {key: f"model-{number}.safetensors" for number, key in enumerate(saved["model"])}
        for key, file in files.items():
            save_file({key: saved["model"][key]}, source / file)
        (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert load(source, tmp_path / "run") == {1}
    (path,) = source.glob(target)
    outcomes = []
    for chance in chances(60):
        data = damaged(path.read_bytes(), chance)
        with contextlib.suppress(ValueError, IndexError):
            if target == "*.index.json" and chance.random() < 0.5:
                data = json.dumps(mutate(json.loads(path.read_bytes()), chance)).encode()
        with replaced(path, data):
            outcomes.append(load(source, tmp_path / "run"))
    assert None in outcomes
    # A safetensors file has no checksum, so nothing shows damage to its numbers.
    assert target.endswith(".safetensors") or all(outcome in (None, {1}) for outcome in outcomes)


@pytest.mark.parametrize(
    "index", [b"Nr\xff\xff\xff\x7f.", b"\x96" + bytes(4) + b"\1\0\0\0."], ids=["memo", "size"]
)
def test_a_tiny_index_cannot_ask_for_gigabytes(tmp_path, index):
    (tmp_path / ".metadata").write_bytes(index)
    assert load(tmp_path, tmp_path / "run") is None


def test_dcp_files_without_checksums_load(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        dcp.save(build(1)["model"].state_dict(), checkpoint_id=tmp_path / "source", no_dist=True)
    assert load(tmp_path / "source", tmp_path / "run") == {1}


def test_the_variants_of_format_2_with_right_checksums(jobs, tmp_path):  # noqa: F811
    def save(rank):
        checkpoints = nw.Checkpoints(tmp_path / "stages", build(1, "ab"[rank]) | {"notes": {"rank": rank}})
        checkpoints.save(1)
        checkpoints.wait()

    jobs.values(save, 2)
    path = home(tmp_path / "stages", 1) / manifest.MAIN
    right = manifest.decode(path.with_name(manifest.MANIFEST).read_bytes())
    assert right.version == 2 and load(tmp_path / "stages", tmp_path / "run") == {1}
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    outcomes = []
    for chance in chances(60):
        header = json.loads(whole[8:end])
        document = json.loads(header["__metadata__"]["nodewise"])
        entry = chance.choice([entry for entry in document["items"].values() if "variants" in entry])
        mutate(entry, chance)
        header["__metadata__"]["nodewise"] = json.dumps(document)
        text = json.dumps(header).encode()
        path.write_bytes(data := len(text).to_bytes(8, "little") + text + whole[end:])
        files = right.files | {path.name: manifest.FileEntry(len(data), xxhash.xxh3_128_hexdigest(data))}
        path.with_name(manifest.MANIFEST).write_bytes(
            manifest.encode(dataclasses.replace(right, files=files))
        )
        with contextlib.suppress(nw.NodewiseError), little_memory():
            nw.Checkpoints.read(tmp_path / "stages")
        outcomes.append(load(tmp_path / "stages", tmp_path / "run"))
    assert None in outcomes and {1} in outcomes
