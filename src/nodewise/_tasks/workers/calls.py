"""An executor's tasks, as a worker runs them: each brings its own function."""

import functools
import pickle
from typing import Any

from ..payloads import cannot_load
from .worker import importing_user_code

_results: list[bytes] = []  # of the futures among the arguments that are being loaded


def call(*state_and_task: Any) -> Any:
    """`setup`'s value comes first, if there is one. The task has pickles: a function, arguments, and `_results`."""
    *state, (function, arguments, _results[:]) = state_and_task
    try:
        fn, (args, kwargs) = _load_function(function), pickle.loads(arguments)
    except Exception as error:
        raise cannot_load("function or its arguments", error) from error
    finally:
        _results.clear()
    return fn(*state, *args, **kwargs)


def result_of(number: int) -> Any:
    """What stands in a pickle in the place of a future."""
    return pickle.loads(_results[number])


@functools.lru_cache(8)
def _load_function(data: bytes) -> Any:
    with importing_user_code():
        return pickle.loads(data)
