"""`reduce`: metrics combined over ranks. It needs no torch group, and no torch for plain numbers."""

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any, Literal

from .._base.errors import BadValue
from .._collective import session
from .._collective.protocol.call import count_call
from .._collective.protocol.rounds import to_all

_OPS = ("mean", "sum", "min", "max")
_UNPICKLABLE = ("torch.uint16", "torch.uint32", "torch.uint64", "torch.float8")


def reduce(values: Any, op: Literal["mean", "sum", "min", "max"]) -> Any:
    """Combine a number, a tensor or a dict of them over the ranks. Every rank must call it.

    `op` is "mean", "sum", "min" or "max".

    All get the same result, in a new object; a tensor comes back detached, on its own device. Integer sums
    are exact. If the ranks' values do not fit together, all raise. Raises `RankLost` if a rank is gone.
    """
    ranks = session.current()

    def portable() -> Any:
        try:
            if op not in _OPS:
                raise BadValue(f"reduce() got op={op!r}. Use one of: {', '.join(_OPS)}.")
            return _portable(values, "values")
        except BadValue as error:
            raise BadValue(f"On rank {ranks.rank}: {error}" if ranks.tree else str(error)) from None

    result = ranks.together(f"reduce({op!r})", portable, to_all(functools.partial(combine, op=op)))
    count_call()
    return placed(result, values)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _portable(value: Any, where: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _portable(item, f"{where}[{key!r}]") for key, item in value.items()}
    if _is_tensor(value):
        if str(value.dtype).startswith(_UNPICKLABLE):
            raise BadValue(f"reduce() cannot take {where}, a tensor of {value.dtype}. Convert it with .to().")
        return value.detach().to("cpu", copy=True)  # A view would be pickled with all of its storage.
    if getattr(value, "shape", None) == ():  # NumPy's scalars
        value = value.item()
    if isinstance(value, int | float):
        return value
    raise BadValue(
        f"reduce() takes a number, a tensor or a dict of them, but {where} is a {type(value).__name__}: "
        f"{value!r:.80}. Convert it, or collect it with nw.all_gather()."
    )


def placed(result: Any, like: Any) -> Any:
    """With each tensor on the device of its counterpart in `like`."""
    if isinstance(like, Mapping):
        return {key: placed(result[key], item) for key, item in like.items()}
    return result.to(like.device) if _is_tensor(like) else result


def combine(values: list[Any], op: str, where: str = "values") -> Any:
    """Reduce one value per rank. They are taken in rank order, so that a rerun rounds alike."""
    first = values[0]
    for rank, value in enumerate(values):
        if _form(value) != _form(first):
            raise BadValue(
                f"reduce() cannot combine {where}: it is {_describe(first)} on rank 0, but "
                f"{_describe(value)} on rank {rank}. Give the same keys and shapes on every rank."
            )
    if isinstance(first, dict):
        return {key: combine([value[key] for value in values], op, f"{where}[{key!r}]") for key in first}
    try:
        if any(map(_is_tensor, values)):
            return _tensors(values, op)
        return _numbers(values, op)
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise BadValue(f"reduce() cannot take the {op} of {where}: {error}") from None


def _form(value: Any) -> object:
    # A number fits a tensor with no dimensions: on a rank with no batches, `total = 0` never became one.
    return set(value) if isinstance(value, dict) else tuple(getattr(value, "shape", ()))


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with keys {list(value)!r:.300}"
    return f"a tensor of shape {tuple(value.shape)}" if _is_tensor(value) else "a number"


def _numbers(values: list[float], op: str) -> float:
    if op == "sum":
        return sum(values)
    if op == "mean":
        return sum(values) / len(values)
    if any(value != value for value in values):  # min and max would hide a NaN, unless it came first.
        return math.nan
    return min(values) if op == "min" else max(values)


def _tensors(values: list[Any], op: str) -> Any:
    torch = sys.modules["torch"]
    dtype = _result_type(torch, values, op)
    # The work is done in the widest type of its kind, so that the result is rounded only once.
    if dtype.is_complex:
        wide = torch.complex128
    elif dtype.is_floating_point:
        wide = torch.float64
    else:
        wide = torch.int64
    pair = {"min": torch.minimum, "max": torch.maximum}.get(op, torch.add)
    result = functools.reduce(pair, (torch.as_tensor(value, dtype=wide, device="cpu") for value in values))
    if wide == torch.int64 and op == "sum":
        # A sum that has wrapped around is 2**64 away from the same sum in floats.
        rough = sum(torch.as_tensor(value, dtype=torch.float64, device="cpu") for value in values)
        if ((rough - result).abs() > 2.0**62).any():
            raise OverflowError("it does not fit in int64. Give Python integers, which have no limit.")
    if op == "mean":
        result = result / len(values)
    return result.to(dtype)


def _result_type(torch: Any, values: list[Any], op: str) -> Any:
    dtype = functools.reduce(torch.promote_types, [value.dtype for value in values if _is_tensor(value)])
    if dtype.is_floating_point or dtype.is_complex:
        return dtype
    if op == "mean" or any(isinstance(value, float) for value in values):
        return torch.get_default_dtype()
    return torch.int64 if op == "sum" else dtype
