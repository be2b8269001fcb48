"""The one check of a time, and of a count."""

import math
from fractions import Fraction

import numpy as np
import pytest

import nodewise as nw
from nodewise._base import arguments, variables


@pytest.mark.parametrize("value", [5, 5.0, np.int64(5), np.float32(5), Fraction(5)], ids=repr)
def test_any_real_number_is_a_time(value):
    length = arguments.seconds(value, "limit", positive=True)
    assert (length, type(length)) == (5, float)
    nw.barrier(timeout=value)
    assert nw.once(lambda: "ran", timeout=value)() == "ran"


@pytest.mark.parametrize("value", [True, False, np.True_, "5", -1, math.nan, math.inf, 5j, [5]], ids=repr)
def test_what_is_no_time_is_refused_by_name(value):
    for call in nw.barrier, lambda timeout: nw.once(print, timeout=timeout):
        with pytest.raises(ValueError, match=r"timeout=.* cannot be used. Give a number of seconds"):
            call(timeout=value)


def test_zero_infinity_and_none_pass_only_where_they_mean_something():
    assert arguments.seconds(0, "limit") == 0
    assert arguments.optional_seconds(None, "limit") is None
    for huge in math.inf, 1e300, 10**400:
        assert arguments.seconds(huge, "limit", endless=True) == arguments.LONGEST_TIME
    for value in 0, None:
        with pytest.raises(ValueError, match="a positive number of seconds"):
            arguments.seconds(value, "limit", positive=True)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "True", "soon"])
def test_a_variable_is_held_to_the_same_rule(monkeypatch, value):
    monkeypatch.setenv("LIMIT", value)
    with pytest.raises(ValueError, match=f"LIMIT={value} is not a positive number of seconds"):
        variables.seconds("LIMIT", 20)
