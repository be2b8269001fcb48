"""An executor's tasks, as a worker runs them: each brings its own function."""

import pickle
from typing import Any

from ..parcel import Parcel
from ..payloads import cannot_load
from ..program import unpacking
from .worker import importing_user_code

_results: list[Any] = []  # The results of the futures among the arguments that are being loaded.


def call(*state_and_task: Any) -> Any:
    """`setup`'s value comes first, if there is one. The task has a parcel, the pickles of results, and a key.

    All are loaded afresh for each call, since a callable may hold state that the call changes.
    """
    *state, (parcel, results, key) = state_and_task
    program = unpacking.current()
    namespaces = len(program.namespaces)
    classes = len(program.classes)
    try:
        try:
            fn, args, kwargs = _load(program, parcel, results)
        except unpacking.ValuesDiffer as error:
            return unpacking.Lacking(error.addresses)
        if parcel.draws:
            program.seeds.use(parcel.draws)
            program.seeds.begin_task(key)
        traces = program.traces(parcel)
        try:
            return fn(*state, *args, **kwargs)
        finally:
            traces.remove()
    finally:
        program.seeds.is_active = False  # Each call is seeded here, once its parcel is known.
        del program.namespaces[namespaces:], program.classes[classes:]


def _load(program: unpacking.Program, parcel: Parcel, results: list[bytes]) -> Any:
    try:
        with importing_user_code():
            # Loading a script's class sets its attributes. The results were pickled after the call was submitted,
            # so they go first, and the values of the moment of submission prevail.
            program.use_code(parcel)
            _results[:] = map(pickle.loads, results)
            return program.open(parcel)
    except unpacking.ValuesDiffer:
        raise
    except Exception as error:
        raise cannot_load("function or its arguments", error) from error
    finally:
        _results.clear()


def result_of(number: int) -> Any:
    """What stands in a pickle in the place of a future."""
    return _results[number]
