"""sbatch's options: just enough parsing to pass them on whole, and the few that `nodewise submit` adds."""

import math
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._base.errors import BadValue
from ..._base.redaction import secrets_in, without_secrets

_LONGEST_LEAD = 120  # seconds
# The short options that we look at, and those that take no value as a word of its own.
_LONG_NAMES = {
    "a": "array",
    "c": "cpus-per-task",
    "D": "chdir",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "k": "no-kill",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "t": "time",
    "W": "wait",
    "x": "exclude",
}
_SHORT_FLAGS = "HkOQsvVW"
_LONG_FLAGS = (
    "contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit oversubscribe "
    "propagate reboot requeue spread-job test-only use-min-nodes verbose"
)
# Each of these is an option itself, and so is never short for a longer one that begins with it.
_WHOLE_NAMES = frozenset({"container", "export", "gpus", "gres", "mem", "ntasks", "time", "wait"})
_WHOLE_NODE = 128  # CPUs, as a guess


@dataclass(frozen=True)
class Option:
    words: tuple[str, ...]  # as sbatch gets them
    name: str  # the long name, where we know it
    value: str = ""

    @property
    def without_value(self) -> str:
        """For the debug log."""
        if self == NEXT_COMPONENT:
            return ":"
        flag = f"--{self.name}" if len(self.name) > 1 else f"-{self.name}"
        return f"{flag}=***" if self.value else flag


NEXT_COMPONENT = Option((":",), ":")  # of a heterogeneous job


def parse(words: Sequence[str]) -> list[Option]:
    """Pair options with their values. A stray word is refused: sbatch would take it for the script."""
    options = []
    rest = deque(words)
    while rest:
        options.append(_take_option(rest))
    for option in options:
        if option.name == "wrap":
            raise BadValue(
                f"--wrap={names_only(option.value)!r} is not needed here. Give the command after `--` instead."
            )
        if re.search(r"[\r\n]", option.value + option.name):
            raise BadValue(
                f"{names_only(' '.join(option.words))!r} has a line break, which a script cannot hold. Remove it."
            )
    return options


def _take_option(rest: deque[str]) -> Option:
    """Takes the first word, and the next one too if that is its value."""
    word = rest.popleft()
    if word == ":":
        return NEXT_COMPONENT
    if not word.startswith("-") or word == "-":
        raise BadValue(
            f"{names_only(word)!r} is not an option of sbatch. The command goes after `--`, as in: "
            "nodewise submit -N2 --time=1:00:00 -- nodewise run train.py"
        )
    is_long = word.startswith("--")
    if is_long:
        name, equals, value = word[2:].partition("=")
        wants_value = not equals and name not in _LONG_FLAGS.split()
    else:
        # Flags may be run together before the letter that counts, as in -vp. What follows -k is its value.
        tail = word[1:].lstrip(_SHORT_FLAGS.replace("k", "")) or word[-1]
        letter = tail[0]
        name = _LONG_NAMES.get(letter, letter)
        value = tail[1:]
        wants_value = not value and letter not in _SHORT_FLAGS
    if not wants_value or not rest or rest[0] == ":" or rest[0].startswith("-"):
        return Option((word,), name, value)
    value = rest.popleft()
    return Option((f"{word}={value}",) if is_long else (word, value), name, value)


def names_only(word: str) -> str:
    """For showing a word such as `--export=ALL,A=1` or `A=1`: without any variable's value, whatever its name."""
    plain = re.sub(r"(?<![\w-])([A-Za-z_]\w*)=[^,]*", r"\1=***", word)
    return without_secrets(plain, os.environ, secrets_in("", plain))


def given(options: Sequence[Option], name: str) -> str | None:
    """The last value given for this option, or None. sbatch lets a long name be cut short."""
    for option in reversed(options):
        may_be_cut_short = len(option.name) > 2 and option.name not in _WHOLE_NAMES
        if option.name == name or (may_be_cut_short and name.startswith(option.name)):
            return option.value
    return None


def is_chosen(options: Sequence[Option], name: str, env: Mapping[str, str]) -> bool:
    """Whether the user has given this option, or has set sbatch's variable for it."""
    return given(options, name) is not None or f"SBATCH_{name.upper().replace('-', '_')}" in env


class JobCpus(NamedTuple):
    """How many CPUs one job will have on all its nodes together, as far as its options tell."""

    least: int
    most: int  # with the most nodes that it may get, and a guess of their size if it gets them whole


def job_cpus(options: Sequence[Option]) -> JobCpus:
    def counts(name: str) -> list[int]:
        """The numbers in a value such as 4 or 2-8."""
        numbers = re.findall(r"[0-9]{1,9}", given(options, name) or "")
        return [int(number) for number in numbers if int(number) > 0]

    def cpus_on(nodes: int) -> int:
        # Beside --ntasks, sbatch takes --ntasks-per-node only as a limit.
        tasks_per_node = max(counts("ntasks-per-node"), default=1)
        tasks = max(counts("ntasks"), default=nodes * tasks_per_node)
        return tasks * max(counts("cpus-per-task"), default=1)

    nodes = counts("nodes") or [1]
    most = cpus_on(max(nodes))
    if given(options, "exclusive") is not None:
        most = max(most, max(nodes) * _WHOLE_NODE)
    return JobCpus(cpus_on(min(nodes)), most)


def time_limit(options: Sequence[Option], env: Mapping[str, str]) -> int | None:
    """The least time that the job may be given, in seconds, if we can tell."""
    texts = [option.value for option in options if option.name == "time-min"]
    texts = texts or [given(options, "time") or env.get("SBATCH_TIMELIMIT", "")]
    minutes = math.ceil((parse_time(texts[-1]) or 0) / 60)  # Slurm rounds up too, and 0 is no limit
    return 60 * minutes or None


def parse_time(text: str) -> int | None:
    """The seconds in one of Slurm's lengths of time, such as 90, 1:30:00 or 2-12."""
    found = re.fullmatch(r"(?:(?P<days>\d{1,9})-)?(?P<rest>\d{1,9}(?::\d{1,9}){0,2})", text)
    if not found:
        return None
    parts = [int(part) for part in found["rest"].split(":")]
    begins_with_hours = found["days"] or len(parts) == 3
    units = (3600, 60, 1) if begins_with_hours else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 86400 * int(found["days"] or 0) + seconds


class TimeWarning(NamedTuple):
    signal: str  # its name without SIG, or its number
    lead: int  # seconds before the time limit


def own_warning(options: Sequence[Option], env: Mapping[str, str]) -> TimeWarning | None:
    """The warning that the user asked for."""
    text = given(options, "signal") or env.get("SBATCH_SIGNAL", "")
    found = re.fullmatch(r"(?:[BR]{1,2}:)?(?:SIG)?(?P<signal>[A-Z0-9]+)(?:@(?P<lead>\d{1,9}))?", text.upper())
    return TimeWarning(found["signal"], int(found["lead"] or 60)) if found else None


def defaults(options: Sequence[Option], env: Mapping[str, str], job_name: str) -> list[Option]:
    """What we add, where the user has not spoken. None of it asks for a resource."""
    # A warning that is due at once would end every attempt before it had done anything.
    lead = min(_LONGEST_LEAD, (time_limit(options, env) or 4 * _LONGEST_LEAD) // 4)
    wanted = [
        f"--job-name={job_name}",
        "--requeue",
        "--no-kill",
        "--open-mode=append",
        f"--signal=B:USR1@{lead}",
    ]
    if is_chosen(options, "no-requeue", env):
        wanted.remove("--requeue")
    return [option for option in parse(wanted) if not is_chosen(options, option.name, env)]
