"""What a worker gets with a function, so that it runs the program that the caller had at the call."""

import importlib
import sys
from typing import Any, NamedTuple

# A module's name, and then the steps to a value in it. Text is an attribute, and a tuple of one is a dict's key.
Address = tuple[Any, ...]

MISSING: Any = object()


class ModuleCode(NamedTuple):
    path: str
    code: bytes  # as `marshal` writes it
    folders: list[str] | None  # A package's own modules lie in these.


class Value(NamedTuple):
    """One object of the caller's, which takes the place of the worker's own where the two differ."""

    addresses: list[Address]
    digest: bytes | None  # Without one, it always takes that place.
    data: bytes | None  # This is its pickle, unless that is too large to send, or cannot be made.
    # The type of one that cannot be pickled, and that the script has put in the place of the module's own.
    replaced_kind: str = ""


class Draws(NamedTuple):
    """What the seeds of tasks are made of, apart from their items."""

    salt: bytes
    libraries: dict[str, bytes]  # It has a digest of the caller's global generator of each library.
    tasks: int = 0  # How many items there are, if that is known.


class Parcel(NamedTuple):
    content: bytes  # the pickle of what was sent
    modules: dict[str, ModuleCode]
    values: list[Value]
    holders: list[Address]  # the user's modules and classes that the content can reach
    draws: Draws | None  # None if it can reach no random generator
    may_start_processes: bool
    subclasses: bytes  # the pickle of those that the code looks for, or nothing
    settings: dict[str, Any]  # what `library_settings.chosen` gave
    # The variables that the caller has changed since it made its executor. One that it has removed has None.
    variables: tuple[tuple[bytes, bytes | None], ...] = ()
    python: tuple[int, int] = sys.version_info[:2]  # Compiled code runs in no other.


def step_into(holder: Any, step: Any) -> Any:
    """A class gives its members as they are stored, and none that it inherits."""
    if isinstance(step, tuple):
        return holder.get(step[0], MISSING) if isinstance(holder, dict) else MISSING
    if step in ("__defaults__", "__kwdefaults__"):
        return getattr(holder, step, MISSING)
    return getattr(holder, "__dict__", {}).get(step, MISSING)


def put_into(holder: Any, step: Any, value: Any) -> None:
    if holder is MISSING or step_into(holder, step) is value:
        return
    if isinstance(step, tuple):
        holder[step[0]] = value
    elif isinstance(holder, type) or step in ("__defaults__", "__kwdefaults__"):
        setattr(holder, step, value)
    else:
        vars(holder)[step] = value  # This passes by `__setattr__`, which a frozen object has.


def find(address: Address) -> Any:
    """It imports the module."""
    module, *steps = address
    found = importlib.import_module(module)
    for step in steps:
        found = step_into(found, step)
    return found


def put(address: Address, value: Any) -> None:
    put_into(find(address[:-1]), address[-1], value)


def spelled(address: Address) -> str:
    module, *steps = address
    return str(module) + "".join(
        f"[{step[0]!r}]" if isinstance(step, tuple) else f".{step}" for step in steps
    )
