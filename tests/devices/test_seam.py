"""What ruff's list of banned names cannot see: a torch that came from `sys.modules`, and attributes of its objects."""

import ast

import pytest
from harness import ROOT

SOURCE = ROOT / "src/nodewise"
VENDOR_ATTRIBUTES = {"cuda", "mps", "xpu", "hip", "nccl", "is_cuda", "is_mps", "is_nccl_available"}
VENDOR_TEXTS = {"cuda", "mps", "nccl", "nvidia-smi", "rocm-smi", "libcuda.so.1"}
# These are values of `nw.init(device=...)`, and no questions to a vendor.
USERS_WORDS = {"_training/init.py": {"mps"}, "compat/qadence.py": {"cuda"}}
HOMES = {
    "torch": "_devices/torch_private.py",
    "datasets": "_training/data/datasets_private.py",
    "Lightning": "compat/_lightning_private.py",
}
# These hold the objects of those libraries, so any private name that we did not make is suspect there.
USERS = (
    "_devices/",
    "_training/",
    "_checkpoint/state/",
    "_checkpoint/saving/",
    "_checkpoint/loading/",
    "compat/light",
    "compat/_light",
)
NAMED_TUPLES = {"_replace", "_asdict", "_make", "_fields"}


@pytest.fixture(scope="module")
def nodes():
    return {
        str(path.relative_to(SOURCE)): list(ast.walk(ast.parse(path.read_text())))
        for path in SOURCE.rglob("*.py")
    }


def attributes(nodes):
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def private(names):
    return {name for name in names if name.startswith("_") and not name.endswith("__")} - NAMED_TUPLES


def defined(nodes):
    """The functions, classes and attributes that a module makes."""
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            names.add(node.attr)
    return names


def test_only_the_devices_layer_asks_a_vendor(nodes):
    for file, found in nodes.items():
        if not file.startswith("_devices/"):
            assert not attributes(found) & VENDOR_ATTRIBUTES, file
            texts = {node.value for node in found if isinstance(node, ast.Constant)}
            assert texts & VENDOR_TEXTS <= USERS_WORDS.get(file, set()), file


def test_private_names_of_other_libraries_stay_in_their_modules(nodes):
    others = {file: found for file, found in nodes.items() if file not in HOMES.values()}
    ours = set().union(*map(defined, others.values()))
    theirs = set().union(*(private(attributes(nodes[home])) for home in HOMES.values()))
    for file, found in others.items():
        foreign = private(attributes(found)) - ours
        if file.startswith(USERS):
            assert not foreign, file
        assert not foreign & theirs, file
