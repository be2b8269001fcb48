import json
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import nodewise as nw
from nodewise._checkpoint.loading import export, export_dcp
from nodewise._checkpoint.storage.disk import Disk

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is .*unavailable or uninitialized", "ignore:TypedStorage is deprecated"
)


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (seed + 1))
    model(torch.randn(4, 6)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def states(items):
    return {name: item.state_dict() for name, item in items.items()}


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["file", "folder", "shards", "flat dcp"])
def test_weights_load_from_other_tools_with_their_ties(tmp_path, form):
    weights = build(0)["model"].state_dict()
    untied = {key: value for key, value in weights.items() if key != "2.weight"}
    source = tmp_path / "source"
    source.mkdir()
    if form == "shards":
        files = {key: f"model-{number % 2}.safetensors" for number, key in enumerate(untied)}
        for file in set(files.values()):
            save_file({key: untied[key] for key in untied if files[key] == file}, source / file)
        (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    elif form == "flat dcp":
        dcp.save(weights, checkpoint_id=source)
    else:
        save_file(untied, source / "model.safetensors")
    fresh = build(1)
    assert (
        nw.Checkpoints(tmp_path / "run", fresh).load(
            source / "model.safetensors" if form == "file" else source
        )
        == []
    )
    assert_same(fresh["model"].state_dict(), weights)


@pytest.mark.parametrize("by_name", [False, True])
def test_an_optimizer_and_plain_values_load_from_dcp(tmp_path, by_name):
    old = build(0)
    saved = dict(zip(old, get_state_dict(*old.values()), strict=True)) if by_name else states(old)
    notes = {"epoch": 3, "losses": [1.0, 0.5], "seen": {7: [torch.ones(2)]}}
    dcp.save({"app": saved | {"notes": notes}}, checkpoint_id=tmp_path / "theirs")
    fresh, got = build(1), {"seen": {7: None}}
    nw.Checkpoints(tmp_path / "run", fresh | {"notes": got}).load(tmp_path / "theirs")
    assert_same(states(fresh), states(old))
    assert_same(got, notes)


def test_the_export_has_all_items_and_torch_loads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_BLOCK", 50)
    monkeypatch.setattr(export_dcp, "_FILE", 300)
    old, notes = build(0), {"epoch": 3, "none": torch.ones(0, 2), "history": [torch.ones(2), 4]}
    checkpoints = nw.Checkpoints(tmp_path / "run", old | {"notes": notes})
    checkpoints.save(1)
    checkpoints.wait()
    export_dcp.export(Disk(tmp_path / "run"), tmp_path / "out", None, None)
    got = states(build(1)) | {"notes": {"epoch": 0, "none": torch.ones(0, 2), "history": [torch.zeros(2), 0]}}
    dcp.load(got, checkpoint_id=tmp_path / "out")
    assert_same(got, states(old) | {"notes": notes})
    fresh = build(2)
    nw.Checkpoints(tmp_path / "next", fresh).load(tmp_path / "out")
    assert_same(states(fresh), states(old))
    with pytest.raises(nw.NodewiseError, match="which exists"):
        export_dcp.export(Disk(tmp_path / "run"), tmp_path / "out", None, None)
    assert not list(tmp_path.glob(".*.partial"))


def test_a_source_that_is_not_what_it_claims_loads_nothing_and_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    weights = build(0)["model"].state_dict()
    for name in "cut", "index", "value":
        dcp.save({"model": weights, "notes": {"x": Maker()}}, checkpoint_id=tmp_path / name)
    data = next((tmp_path / "cut").glob("*.distcp"))
    os.truncate(data, data.stat().st_size - 100)
    (tmp_path / "index/.metadata").write_bytes(pickle.dumps(Maker()))
    (tmp_path / "old").mkdir()
    for name in "old/pytorch_model.bin", "renamed.safetensors":
        torch.save(Maker(), tmp_path / name)
    (tmp_path / "pointer.safetensors").write_text("version 1\noid sha256:0\n")
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    fresh = build(1)
    checkpoints = nw.Checkpoints(tmp_path / "run", {"model": fresh["model"], "notes": {}})
    for source, words in {
        "cut": "cut short",
        "index": "would call posix.mkdir",
        "value": "pickled object",
        "old": "is a pickle",
        "renamed.safetensors": "is a pickle",
        "pointer.safetensors": "Cannot load",
        "other.safetensors": "has none of the tensors",
    }.items():
        with pytest.raises(nw.NodewiseError, match=words):
            checkpoints.load(tmp_path / source, only=["model"] if source == "cut" else None, strict=False)
    assert not (tmp_path / "ran").exists()
    assert_same(states(fresh), states(build(1)))


@pytest.mark.parametrize(
    ("file", "is_theirs"),
    [
        *((file, True) for file in (".metadata", "step-5/.metadata", "checkpoint-50/trainer_state.json")),
        *((file, True) for file in ("checkpoints/last.ckpt", "checkpoint_12.pt", "ckpt.pt")),
        *((file, False) for file in ("tokens.pt", "config.json", "model.safetensors", "logs/steps.txt")),
    ],
)
def test_resume_does_not_start_afresh_among_another_tools_checkpoints(tmp_path, file, is_theirs):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    checkpoints = nw.Checkpoints(tmp_path, {"notes": {}})
    if is_theirs:
        with pytest.raises(nw.NodewiseError, match="another tool's checkpoints"):
            checkpoints.resume()
    else:
        assert checkpoints.resume() == 0
