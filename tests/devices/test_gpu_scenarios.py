"""The program behind `make test-gpu`."""

import inspect
import runpy
import sys

from harness import ROOT


def test_without_a_gpu_it_says_so_and_fails(shell):
    result = shell.run(f"CUDA_VISIBLE_DEVICES=-1 python {ROOT}/tools/gpu_scenarios.py", status=1)
    assert "finds no GPU" in result.err and "Nothing was tested" in result.err


def test_it_finds_all_eight_scenarios_and_none_needs_pytest(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    found = runpy.run_path(str(ROOT / "tools/gpu_scenarios.py"))["scenarios"]([])
    assert {label[0] for label in found} == set("12345678")
    for scenario in found.values():
        assert list(inspect.signature(scenario).parameters) == ["run"]
        assert "pytest" not in scenario.__globals__
