"""sbatch's options: just enough parsing to pass them on whole, and the few that `nodewise submit` adds."""

import math
import os
import re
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
    options, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        if word == ":":
            options.append(NEXT_COMPONENT)
            continue
        if not word.startswith("-") or word == "-":
            raise BadValue(
                f"{names_only(word)!r} is not an option of sbatch. The command goes after `--`, as in: "
                "nodewise submit -N2 --time=1:00:00 -- nodewise run train.py"
            )
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            wants_value = not equals and name not in _LONG_FLAGS.split()
        else:
            tail = word[1:].lstrip(_SHORT_FLAGS.replace("k", "")) or word[-1]  # flags may be run together
            name, value = _LONG_NAMES.get(tail[0], tail[0]), tail[1:]
            wants_value = not value and tail[0] not in _SHORT_FLAGS
        spelled: tuple[str, ...] = (word,)
        if wants_value and rest and rest[0] != ":" and not rest[0].startswith("-"):
            value = rest.pop(0)
            spelled = (f"{word}={value}",) if word.startswith("--") else (word, value)
        options.append(Option(spelled, name, value))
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
    if not (found := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text)):
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def own_warning(options: Sequence[Option], env: Mapping[str, str]) -> tuple[str, int] | None:
    """The signal that the user asked for, and its lead in seconds."""
    text = given(options, "signal") or env.get("SBATCH_SIGNAL", "")
    found = re.fullmatch(r"(?:[BR]{1,2}:)?(?:SIG)?([A-Z0-9]+)(?:@(\d{1,9}))?", text.upper())
    return (found[1], int(found[2] or 60)) if found else None


def defaults(options: Sequence[Option], env: Mapping[str, str], job_name: str) -> list[Option]:
    """What we add, where the user has not spoken. None of it asks for a resource."""
    # A warning that is due at once would end every attempt before it had done anything.
    lead = min(_LONGEST_LEAD, (time_limit(options, env) or 4 * _LONGEST_LEAD) // 4)
    wanted = [
        ("job-name", job_name, ["job-name"]),
        ("requeue", "", ["requeue", "no-requeue"]),
        ("no-kill", "", ["no-kill"]),
        ("open-mode", "append", ["open-mode"]),
        ("signal", f"B:USR1@{lead}", ["signal"]),
    ]
    return [
        Option((f"--{name}={value}" if value else f"--{name}",), name, value)
        for name, value, rivals in wanted
        if not any(is_chosen(options, rival, env) for rival in rivals)
    ]
