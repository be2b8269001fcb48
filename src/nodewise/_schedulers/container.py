"""What stands between a host and our programs on it: a container, another Python, or options for the step."""

import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from .._base.arguments import is_path, unusable
from .._base.errors import BadValue

Words = str | Sequence[str | os.PathLike[str]]


class Container(NamedTuple):
    prefix: Sequence[str] = ()  # such as apptainer exec image.sif
    python: str = ""  # empty for the path that this process's own Python has
    step_options: Sequence[str] = ()  # in the scheduler's own words
    # Functions are pickled as bytecode, which only the same minor version of Python can run.
    takes_pickles: bool = True

    @property
    def is_given(self) -> bool:
        return bool(self.prefix or self.python or self.step_options)


def container_of(inside: Words | None, python: object, srun: Words | None = None) -> Container:
    """From the arguments of those names, as a user gives them."""
    if python is not None and not is_path(python):
        raise unusable("python", python, "the path of a Python, as the nodes see it")
    path = os.path.expanduser(os.fsdecode(python)) if isinstance(python, str | os.PathLike) else ""
    return Container(_words(inside, "inside"), path, _words(srun, "srun"))


def _words(given: Words | None, name: str) -> list[str]:
    """Text is split as a shell would split it. Only a leading ~ is expanded."""
    if given is None:
        return []
    if isinstance(given, str):
        try:
            words = [os.path.expanduser(word) for word in shlex.split(given)]
        except ValueError as error:
            raise BadValue(
                f"The text for {name} cannot be split into words: {error}. Mend its quotes."
            ) from None
    elif isinstance(given, list | tuple) and all(isinstance(word, str | os.PathLike) for word in given):
        words = [os.fsdecode(word) for word in given]
    else:
        raise unusable(name, given, "a command line, or a list of its words")
    if not words or any("\0" in word for word in words):
        raise BadValue(
            f"The text for {name} is empty or holds a NUL byte. Check any variable in it, or leave the option out."
        )
    return words
