"""What can be saved, and what comes back, in one process."""

import collections
import json
import math
import mmap
import pathlib
import random
import threading

import numpy as np
import pytest
import torch
from checkpoint.toys import bits, carry, home, same
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as schedules

import nodewise as nw
from nodewise._checkpoint.state import codec
from nodewise._checkpoint.state.tensor_file import STORABLE


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_type_of_tensor_keeps_its_bits_and_opens_with_safetensors(tmp_path):
    torch.manual_seed(0)
    tensors = {
        str(dtype): torch.randint(2 if dtype is torch.bool else 256, [3, 16 * 101], dtype=torch.uint8).view(
            dtype
        )
        for dtype in STORABLE
    }
    assert same(carry(tmp_path, {"t": tensors}, {"t": {}})["t"], tensors)
    opened = {}
    for path in home(tmp_path, 1).glob("*.safetensors"):
        opened |= load_file(path)
    assert all(bits(opened[f"t/{name}"])[2] == bits(tensor)[2] for name, tensor in tensors.items())
    assert opened["t/torch.bfloat16"].dtype is torch.bfloat16


def awkward(seed):
    torch.manual_seed(seed)
    return {
        "transposed": torch.randn(50, 60).T,
        "strided": torch.randn(100, 100)[1::2, ::3],
        "expanded": torch.randn(1, 7).expand(5, 7),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(9, dtype=torch.complex64).conj(),
        "negated": torch.randn(9, dtype=torch.complex64).conj().imag,
        "empty": torch.zeros(0, 3),
        "scalar": torch.randn(()),
        "learned": torch.randn(4, requires_grad=True),
        "__metadata__": torch.randn(2),
    }


def test_awkward_tensors_are_restored_in_place(tmp_path):
    saved, fresh = awkward(1), awkward(2)
    carry(tmp_path, saved, fresh)
    assert same(fresh, saved) and same(nw.Checkpoints.read(tmp_path), saved)
    assert same(carry(tmp_path / "dict", {"all": saved}, {"all": awkward(3)})["all"], saved)


def test_plain_data_keeps_its_types_and_the_scripts_references(tmp_path):
    saved = {
        "numbers": [1, 2**70, -0.0, math.nan, -math.inf, 1 + 2j, True, None],
        "text": ["é\ud800\0", b"\xff", pathlib.Path("/a b")],
        "keys": {
            1: "int",
            "1": "str",
            (1, 2): "tuple",
            None: 0,
            "a/b": torch.ones(1),
            "a": {"b": torch.zeros(1)},
        },
        "kinds": [
            {1},
            frozenset("a"),
            collections.Counter("aab"),
            collections.deque([1], 3),
            torch.Size([2]),
        ],
        "numpy": [np.arange(6).reshape(2, 3).T, np.float32(0.1), np.bool_(True), np.zeros((0, 2))],
        "torch": [torch.float16, torch.device("cpu"), torch.eye(3).to_sparse()],
        "default": collections.defaultdict(list, a=[1]),
        "history": [1.5, 2.5],
        "total": torch.tensor([3.0]),
    }
    history, total = [], torch.zeros(1)
    fresh = {"history": history, "total": total, "stale": 1}
    carry(tmp_path, {"notes": saved}, {"notes": fresh})
    assert same(fresh, saved) and fresh["history"] is history and fresh["total"] is total


def test_arrays_sets_and_deques_in_a_dict_are_restored_in_place(tmp_path):
    saved = {"array": np.arange(3.0), "set": {1}, "deque": collections.deque([1], 3)}
    fresh = {"array": np.zeros(3), "set": {2}, "deque": collections.deque([2], 3)}
    carry(tmp_path, {"notes": saved}, {"notes": dict(fresh)})
    assert same(fresh, saved)
    other = {"array": np.zeros(3, int), "set": None, "deque": collections.deque(maxlen=1)}
    assert same(carry(tmp_path, {"notes": saved}, {"notes": other})["notes"], saved)


def test_tensors_in_a_dict_are_tied_only_if_they_were(tmp_path):
    one, zero, start = torch.ones(2), torch.zeros(2), torch.zeros(2)
    saved = {"tied": [one, one], "apart": [torch.ones(2), torch.ones(2)]}
    fresh = carry(tmp_path, {"t": saved}, {"t": {"tied": [zero, zero], "apart": [start, start]}})["t"]
    assert same(fresh, saved) and fresh["tied"][0] is fresh["tied"][1] is zero
    assert fresh["apart"][0] is not fresh["apart"][1]


def test_a_modules_state_dict_loads_the_module_and_an_optimizers_must_be_given_to_it(tmp_path, said):
    saved, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    carry(tmp_path, {"model": saved.state_dict()}, {"model": fresh.state_dict()})
    assert torch.equal(fresh.weight, saved.weight) and not said()
    nw.Checkpoints(tmp_path, {"adam": trained(saved).state_dict()}).save(2)
    assert nw.Checkpoints.read(tmp_path)["adam"]["state"]
    optimizer = torch.optim.Adam(fresh.parameters())
    state = {"adam": optimizer.state_dict()}
    checkpoints = nw.Checkpoints(tmp_path, state)
    checkpoints.resume()
    with pytest.raises(nw.NodewiseError, match="List the optimizer itself"):
        optimizer.step()
    optimizer.load_state_dict(state["adam"])
    optimizer.step()


@pytest.mark.parametrize(
    ("saved", "fresh", "words"),
    [
        (lambda: nn.Linear(2, 2).state_dict(), lambda: nn.Linear(3, 2).state_dict(), "'weight' has shape"),
        (dict, lambda: {"heads": [nn.Parameter(torch.ones(1))]}, "not in the checkpoint: 'item/heads/0'"),
        (
            lambda: schedules.StepLR(trained(nn.Linear(1, 1)), 2),
            lambda: schedules.CosineAnnealingLR(trained(nn.Linear(1, 1)), 2),
            "another kind of scheduler.*T_max",
        ),
    ],
)
def test_what_would_load_without_reaching_the_run_is_refused(tmp_path, saved, fresh, words):
    with pytest.raises(nw.NodewiseError, match=words):
        carry(tmp_path, {"item": saved()}, {"item": fresh()})


def test_buffers_that_their_module_resizes_come_back(tmp_path):
    from torch.ao.quantization import PerChannelMinMaxObserver

    saved, fresh = (nn.Sequential(nn.Linear(2, 2), PerChannelMinMaxObserver()) for _ in range(2))
    saved(torch.randn(4, 2))
    carry(tmp_path, {"model": saved}, {"model": nn.DataParallel(fresh)})
    assert same(fresh.state_dict(), saved.state_dict())


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
)


@settings(max_examples=60)
@given(values)
def test_any_plain_value_survives_json(value):
    text = json.dumps(codec.encode(value, "x", None), allow_nan=False)
    assert same(codec.decode(json.loads(text), None, None), value)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.norm = nn.Embedding(100, 64), nn.Linear(64, 100), nn.BatchNorm1d(64)
        self.head.weight = self.embed.weight
        self.norm(torch.randn(4, 64))


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    saved = Tied().bfloat16()
    fresh = carry(tmp_path, {"model": saved}, {"model": Tied().bfloat16()})["model"]
    assert same(fresh.state_dict(), saved.state_dict()) and fresh.head.weight is fresh.embed.weight
    assert (home(tmp_path, 1) / "state-00000.safetensors").stat().st_size < 1.1 * saved.head.weight.nbytes
    Tied().bfloat16().load_state_dict(nw.Checkpoints.read(tmp_path)["model"])


def test_keys_carry_no_wrappers_prefix_but_keep_a_layer_named_module(tmp_path):
    def build():
        return nn.ModuleDict({"module": nn.Linear(2, 2), "inner": nn.Linear(2, 2)})

    plain, wrapped = build(), build()
    wrapped["inner"] = torch.compile(wrapped["inner"], backend="eager")
    carry(tmp_path, {"model": nn.DataParallel(wrapped)}, {"model": plain})
    assert list(nw.Checkpoints.read(tmp_path)["model"]) == list(plain.state_dict())
    assert torch.equal(plain["inner"].weight, wrapped["inner"].weight)


class Halved(nn.Linear):
    """Its state is not its own tensors, so reading straight into that would load nothing."""

    def state_dict(self, **options):
        return {key: value / 2 for key, value in super().state_dict(**options).items()}

    def load_state_dict(self, state):
        return super().load_state_dict({key: value * 2 for key, value in state.items()})


class Labelled(nn.Linear):
    label = None

    def get_extra_state(self):
        return {"label": self.label}

    def set_extra_state(self, state):
        self.label = state["label"]


def test_modules_with_their_own_way_of_loading_get_it(tmp_path):
    def build():
        hooked, spectral = nn.Linear(3, 3), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        hooked.register_load_state_dict_post_hook(lambda module, _: setattr(module, "loaded", True))
        return {
            "halved": Halved(3, 3),
            "labelled": Labelled(3, 3),
            "hooked": hooked,
            "spectral": spectral.eval(),
        }

    saved, fresh = build() | {"lazy": nn.LazyLinear(3)}, build() | {"lazy": nn.LazyLinear(3)}
    saved["labelled"].label = "cat"
    saved["lazy"](torch.zeros(1, 5))
    carry(tmp_path, saved, fresh)
    assert all(torch.equal(saved[name].weight, fresh[name].weight) for name in saved)
    assert fresh["labelled"].label == "cat" and fresh["hooked"].loaded


def test_a_module_with_its_own_way_of_loading_is_put_back_if_a_later_item_refuses(tmp_path):
    saved, fresh = Labelled(3, 3), Labelled(3, 3)
    saved.label, weight, refuser = "cat", fresh.weight.clone(), Labelled(1, 1)
    refuser.set_extra_state = lambda state: 1 / 0
    with pytest.raises(ZeroDivisionError):
        carry(tmp_path, {"a": saved, "b": Labelled(1, 1)}, {"a": fresh, "b": refuser})
    assert torch.equal(fresh.weight, weight) and fresh.label is None


RECIPES = {
    "adamw-onecycle": (
        lambda p: torch.optim.AdamW(p, amsgrad=True),
        lambda o: schedules.OneCycleLR(o, 0.1, 9),
    ),
    "sgd-multistep": (lambda p: torch.optim.SGD(p, 0.1, 0.9), lambda o: schedules.MultiStepLR(o, [2, 5])),
    "fused-lambda": (
        lambda p: torch.optim.Adam(p, fused=True),
        lambda o: schedules.LambdaLR(o, lambda n: 0.9**n),
    ),
    "adafactor-cyclic": (
        torch.optim.Adafactor,
        lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2, cycle_momentum=False),
    ),
    "nadam-sequence": (
        # Given a tensor, torch 2.6's schedulers overwrite their own base rates, checkpoint or not.
        lambda p: torch.optim.NAdam(p, torch.tensor(0.01) if torch.__version__ >= "2.7" else 0.01),
        lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.ExponentialLR(o, 0.5)], [4]),
    ),
    "adagrad-swa": (torch.optim.Adagrad, lambda o: torch.optim.swa_utils.SWALR(o, 0.05)),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("recipe", RECIPES)
def test_fresh_optimizers_schedules_scalers_and_generators_carry_on_exactly(tmp_path, recipe):
    def run(seed, stop):
        for seeder in (torch.manual_seed, random.seed, np.random.seed):
            seeder(seed)
        model, scaler = (
            nn.Sequential(nn.Linear(40, 40), nn.Dropout()),
            torch.amp.GradScaler("cpu", growth_interval=2),
        )
        average, optimizer = (
            torch.optim.swa_utils.AveragedModel(model),
            RECIPES[recipe][0](model.parameters()),
        )
        state = {"model": model, "average": average, "optimizer": optimizer, "scaler": scaler}
        state["schedule"] = RECIPES[recipe][1](optimizer)
        checkpoints = nw.Checkpoints(tmp_path, state)
        for step in range(checkpoints.resume(), 7):
            optimizer.zero_grad()
            noise = random.gauss(0, 1) + np.random.normal()
            scaler.scale(model(torch.randn(2, 40) + noise).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            state["schedule"].step()
            average.update_parameters(model)
            if step + 1 == stop:
                checkpoints.save(stop)
        checkpoints.wait()
        return [item.state_dict() for item in state.values()]

    assert same(run(1, stop=3), run(2, stop=None))


def test_an_optimizers_float32_state_for_bf16_weights_is_not_rounded(tmp_path):
    saved, fresh = (trained(nn.Linear(3, 3).bfloat16(), torch.optim.NAdam) for _ in range(2))
    saved.step()
    carry(tmp_path, {"optimizer": saved}, {"optimizer": fresh})
    assert saved.state_dict()["state"][0]["mu_product"].dtype is torch.float32
    assert same(fresh.state_dict(), saved.state_dict())


def contains_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (threading.Lock, "_thread.lock"),
        (lambda: print, "builtin_function"),
        (lambda: np.array(["a"]), "numpy.ndarray"),
        (lambda: collections.namedtuple("Point", "x")(1), "Point"),
        (lambda: collections.defaultdict(lambda: 1), "made by code"),
        (lambda: torch.zeros(2, device="meta"), "meta device"),
        (lambda: torch.eye(2).to_sparse_csr(), "to_dense"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "qint8"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (nn.UninitializedParameter, "Run the model once"),
        (contains_itself, "contains itself"),
    ],
)
def test_a_value_that_cannot_be_saved_is_named(tmp_path, make, words):
    with pytest.raises(nw.NodewiseError, match=f"Cannot save 'notes/odd.*{words}"):
        nw.Checkpoints(tmp_path, {"notes": {"odd": make()}}).save(1)
    assert not list(tmp_path.iterdir())


def trained(model, kind=torch.optim.Adam):
    optimizer = kind(model.parameters(), lr=0.1)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop("notes"), "in the checkpoint only: 'notes'"),
        (lambda state: state.update(more={}), "not in the checkpoint: 'more'"),
        (lambda state: state["model"].append(nn.Linear(1, 1)), "not in the checkpoint: '2.weight', '2.bias'"),
        (
            lambda state: state["model"].__setitem__(1, nn.Linear(3, 5)),
            r"'1.weight' has shape \[5, 3\], and was",
        ),
        (lambda state: state["model"][1].double(), "'1.weight' has type float64, and was saved with float32"),
        (lambda state: state.update(optimizer=trained(nn.Linear(2, 3))), r"'optimizer'.*\[2\] parameters"),
        (
            lambda state: state.update(optimizer=trained(state["model"], torch.optim.SGD)),
            "another kind of optimizer",
        ),
        (lambda state: state.update(notes=torch.zeros(1)), "'notes'.*saved as something else"),
    ],
)
def test_a_state_that_does_not_match_is_named_and_nothing_is_loaded(tmp_path, change, words):
    def build(number):
        model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
        return {"first": torch.tensor(number), "model": model, "optimizer": trained(model), "notes": {}}

    nw.Checkpoints(tmp_path, build(1)).save(1)
    change(fresh := build(2))
    weight = fresh["model"][0].weight.clone()
    with pytest.raises(nw.NodewiseError, match=words):
        nw.Checkpoints(tmp_path, fresh).resume()
    assert fresh["first"] == 2 and torch.equal(fresh["model"][0].weight, weight)


def test_the_buffer_is_reused_and_follows_a_state_that_changes(tmp_path, monkeypatch):
    notes, sizes, allocate = {"x": torch.ones(50000)}, [], mmap.mmap
    checkpoints = nw.Checkpoints(tmp_path, {"notes": notes}, keep=9)
    with torch.inference_mode():
        checkpoints.save(1)
    notes["x"] += 1
    with monkeypatch.context() as patch:
        patch.setattr(
            mmap,
            "mmap",
            lambda *arguments, **options: sizes.append(arguments[1]) or allocate(*arguments, **options),
        )
        checkpoints.save(2)
    assert notes["x"].nbytes > max(sizes, default=0)
    notes["y"] = torch.full([90000], 3, dtype=torch.int8)
    checkpoints.save(3)
    sums = [[t.sum() for t in nw.Checkpoints.read(tmp_path, step)["notes"].values()] for step in (1, 2, 3)]
    assert sums == [[50000], [100000], [100000, 270000]]


def test_an_object_put_under_a_name_later_is_the_one_saved(tmp_path):
    state = {"average": torch.zeros(1)}
    checkpoints = nw.Checkpoints(tmp_path, state)
    state["average"] = state["average"] + 1
    checkpoints.save(1)
    assert nw.Checkpoints.read(tmp_path)["average"] == 1
