"""An executor's tasks, as a worker runs them: each brings its own function."""

import pickle
from typing import Any

from ..payloads import cannot_load
from .worker import importing_user_code

_results: list[Any] = []  # The results of the futures among the arguments that are being loaded.


def call(*state_and_task: Any) -> Any:
    """`setup`'s value comes first, if there is one. The task has the pickles of a function, arguments and results.

    All are loaded afresh for each call, since a callable may hold state that the call changes.
    """
    *state, (function, arguments, results) = state_and_task
    try:
        with importing_user_code():
            # Loading a script's class sets its attributes. The results were pickled after the call was submitted,
            # so they go first, and the values of the moment of submission prevail.
            _results[:] = map(pickle.loads, results)
            fn = pickle.loads(function)
            args, kwargs = pickle.loads(arguments)
    except Exception as error:
        raise cannot_load("function or its arguments", error) from error
    finally:
        _results.clear()
    return fn(*state, *args, **kwargs)


def result_of(number: int) -> Any:
    """What stands in a pickle in the place of a future."""
    return _results[number]
