"""The arithmetic of reduce, and its use in a single process."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nodewise as nw
from nodewise._training.reduce import combine


@given(st.lists(st.integers(-(2**59), 2**59), min_size=1, max_size=8))
def test_integers_are_exact(values):
    for op, expected in {"sum": sum(values), "min": min(values), "max": max(values)}.items():
        assert combine(values, op) == expected and type(combine(values, op)) is int
        assert combine([torch.tensor(value) for value in values], op).item() == expected


@pytest.mark.parametrize(
    ("values", "op", "expected"),
    [
        ([torch.tensor(200, dtype=torch.uint8)] * 2, "sum", torch.tensor(400)),
        ([torch.tensor(True)] * 3, "sum", torch.tensor(3)),
        ([torch.tensor([1, 4]), torch.tensor([2, 4])], "mean", torch.tensor([1.5, 4.0])),
        ([torch.tensor(6e4).half()] * 4, "mean", torch.tensor(6e4).half()),
        ([0, torch.tensor(2.5)], "sum", torch.tensor(2.5)),
        ([0.5, torch.tensor(2)], "sum", torch.tensor(2.5)),
        ([torch.tensor([1.0, 5.0]), torch.tensor([3.0, 2.0])], "min", torch.tensor([1.0, 2.0])),
        ([torch.tensor(1j), torch.tensor(3j)], "mean", torch.tensor(2j)),
    ],
)
def test_tensors_neither_overflow_nor_truncate(values, op, expected):
    torch.testing.assert_close(combine(values, op), expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", ["mean", "sum", "min", "max"])
def test_a_nan_on_any_rank_shows(op):
    assert math.isnan(combine([1.0, math.nan, 2.0], op))
    assert combine([torch.tensor(1.0), torch.tensor(math.nan)], op).isnan()


def test_a_single_process_gets_a_detached_copy():
    loss = torch.ones(2, requires_grad=True)
    result = nw.reduce({"loss": loss, "more": {"n": np.int64(3)}}, "sum")
    assert result["more"] == {"n": 3} and result["loss"].tolist() == [1, 1]
    assert not result["loss"].requires_grad and result["loss"].data_ptr() != loss.data_ptr()


def test_bad_input_is_named():
    with pytest.raises(nw.NodewiseError, match=r"op='avg'.*mean, sum, min, max"):
        nw.reduce(1, "avg")
    with pytest.raises(nw.NodewiseError, match=r"values\['a'\] is a str"):
        nw.reduce({"a": "1"}, "sum")
    with pytest.raises(nw.NodewiseError, match=r"torch\.uint32"):
        nw.reduce(torch.tensor(1, dtype=torch.uint32), "sum")
    with pytest.raises(nw.NodewiseError, match="does not fit in int64"):
        combine([torch.tensor([1, 2**62])] * 2, "sum")
    with pytest.raises(nw.NodewiseError, match=r"values\['a'\].*\(2,\) on rank 0.*\(1,\) on rank 1"):
        combine([{"a": torch.ones(2)}, {"a": torch.ones(1)}], "sum")
