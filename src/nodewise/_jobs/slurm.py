"""`Slurm`: a description of jobs to submit, in sbatch's own words."""

import datetime
import math
import numbers
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._base.arguments import unusable, whole_number
from .._schedulers.container import Container, Words, container_of
from .._schedulers.slurm import sbatch_options
from .._schedulers.slurm.sbatch_options import JobCpus, names_only

if TYPE_CHECKING:
    from .submission import Submission

_MOST_JOBS = 10_000


class Slurm:
    """Jobs to submit. A keyword is any long option of sbatch, with underscores. `True` is a bare flag.

    Give it to `nw.map` as `engine=`, which keeps up to `jobs` of them at work, or call `submit`. They run the
    project's code as it is when they are submitted, unless `snapshot` is False. `inside` is a prefix that
    starts a container for the workers, the ranks or the function, and `python` is the path of Python there.
    """

    __module__ = "nodewise"

    def __init__(
        self,
        *,
        jobs: int = 1,
        snapshot: bool = True,
        inside: Words | None = None,
        python: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self.container = container_of(inside, python)
        self.jobs = whole_number(jobs, "jobs", 1, _MOST_JOBS)
        if not isinstance(snapshot, bool):
            raise unusable("snapshot", snapshot, "True or False")
        self.snapshot = snapshot
        self.words = [
            _word(name, value) for name, value in options.items() if value is not None and value is not False
        ]
        sbatch_options.parse(self.words)

    @classmethod
    def from_words(cls, words: Sequence[str], jobs: int = 1) -> "Slurm":
        """From options as they are typed after `sbatch`. `--no-snapshot` may be among them."""
        slurm = cls(jobs=jobs, snapshot="--no-snapshot" not in words)
        words = [word for word in words if word != "--no-snapshot"]
        slurm.words = [word for option in sbatch_options.parse(words) for word in option.words]
        return slurm

    def submit(self, fn: Callable[..., Any] | Sequence[str], /, *args: Any, **kwargs: Any) -> "Submission":
        """Submit one job, which calls `fn(*args, **kwargs)` once, on its first node. A list of strings is a command.

        The job gets all that `nodewise submit` adds. `submit(nw.spawn, train, per_node=4)` gives it ranks.
        """
        from .submission import submit

        return submit(self.words, fn, args, kwargs, snapshot=self.snapshot, container=self.container)

    def __getstate__(self) -> dict[str, Any]:
        """A map's task may refer to this. With the defaults, its fingerprint must stay the one that 0.2.0 recorded."""
        state = vars(self) | {"snapshot": False}
        if not self.container.is_given:
            del state["container"]
        return state if self.snapshot else state | {"no_snapshot": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.container = Container()
        vars(self).update(state)
        self.snapshot = not vars(self).pop("no_snapshot", False)

    def __repr__(self) -> str:
        words = [
            names_only(word) if word.startswith(("--export", "--comment")) else word for word in self.words
        ]
        return f"<Slurm: {self.jobs} x sbatch {' '.join(words)}>"


def job_cpus(slurm: Slurm) -> JobCpus:
    """The CPUs of one of these jobs."""
    return sbatch_options.job_cpus(sbatch_options.parse(slurm.words))


def job_options(slurm: Slurm) -> list[tuple[str, str]]:
    """The name and value of each, however it was spelled."""
    return [(option.name, option.value) for option in sbatch_options.parse(slurm.words)]


def _word(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, datetime.timedelta):
        value = "{}:{:02}".format(*divmod(math.ceil(value.total_seconds()), 60))
    parts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(part, str | numbers.Real | os.PathLike) for part in parts):
        shown = list(value) if isinstance(value, dict) else value  # its values may be secret
        raise unusable(
            name, shown, f"text or a number, as sbatch takes it for {flag}, or True for a bare flag"
        )
    text = ",".join(os.fsdecode(part) if isinstance(part, os.PathLike) else str(part) for part in parts)
    if "\0" in flag + text:
        raise unusable(name, names_only(text), "text without a NUL byte")
    return flag if value is True else f"{flag}={text}"
