"""The names of a job's logs, with fields such as %j or %4a. The notation is sbatch's, and receipts store it."""

import glob
import re
from collections.abc import Mapping

_FIELD = re.compile(r"%(\d*)([A-Za-z%])")
_WIDEST = 10  # Slurm pads a number to no more digits than this.


def fill(pattern: str, values: Mapping[str, str]) -> str:
    """The log's name, given the value for each letter. A field with no value stays as it is."""

    def replace(field: re.Match[str]) -> str:
        value = _value(field, values)
        return field[0] if value is None else value

    return _FIELD.sub(replace, pattern)


def matching(pattern: str, values: Mapping[str, str]) -> list[str]:
    """The files that may be such a log. A field whose value is missing or empty matches anything."""

    def replace(field: re.Match[str]) -> str:
        value = _value(field, values)
        return glob.escape(value) if value else "*"

    return sorted(glob.glob(_FIELD.sub(replace, glob.escape(pattern))))


def has_job_number(pattern: str) -> bool:
    return any(field[2] in "jJA" for field in _FIELD.finditer(pattern))


def _value(field: re.Match[str], values: Mapping[str, str]) -> str | None:
    width, letter = field.groups()
    if letter == "%":
        return "%"
    # %J adds the step to the job's number, and a batch script is in none.
    value = values.get("j" if letter == "J" else letter)
    if value and value.isdecimal():
        return value.zfill(min(int(width or 0), _WIDEST))
    return value
