"""The hosts and slots of a PBS, LSF or Grid Engine job, as each of those schedulers lists them."""

from collections import Counter
from pathlib import Path

from ..._base.errors import BadValue
from ..._base.files import read_start
from ..._base.variables import Env, number, shown, text

_GRID_ENGINE = "PE_HOSTFILE"  # a file with lines such as: node1 4 all.q@node1 UNDEFINED
_LSF_COUNTS = "LSB_MCPU_HOSTS"  # node1 4 node2 4
_LSF_FILE = "LSB_DJOB_HOSTFILE"  # a file with a line for each slot
_LSF_SLOTS = "LSB_HOSTS"  # node1 node1 node2 node2
_PBS = "PBS_NODEFILE"  # a file with a line for each MPI process

_SOURCES = _GRID_ENGINE, _LSF_COUNTS, _LSF_FILE, _LSF_SLOTS, _PBS
_LARGEST = 16 << 20


def source(env: Env) -> str | None:
    """The variable that lists this job's hosts. None outside such a job, and in the tasks that pbsdsh starts."""
    if (number(env, "PBS_TASKNUM") or 1) > 1:
        return None
    return next((name for name in _SOURCES if text(env, name)), None)


def slots(env: Env) -> dict[str, int]:
    """How many each host has, in the list's order. Empty outside such a job."""
    name = source(env)
    if name is None:
        return {}
    listing = env[name] if name in (_LSF_COUNTS, _LSF_SLOTS) else _content(env, name)
    try:
        found = _count(name, listing)
    except ValueError:
        found = Counter()
    if not found or min(found.values()) < 1:
        raise BadValue(
            f"{shown(env, name)} does not list hosts as its scheduler does. Unset it to use this machine alone, or "
            "name the hosts with --hosts."
        )
    if name == _PBS:
        # PBS Pro lists a chunk of many CPUs once, unless the job asks for mpiprocs. NCPUS has that chunk's size.
        return {host: max(count, number(env, "NCPUS") or 1) for host, count in found.items()}
    return dict(found)


def _count(name: str, listing: str) -> Counter[str]:
    if name == _GRID_ENGINE:
        pairs = [tuple(line.split()[:2]) for line in listing.splitlines() if line.strip()]
    elif name == _LSF_COUNTS:
        words = listing.split()
        pairs = list(zip(words[::2], words[1::2], strict=True))
    else:
        return Counter(listing.split())
    found: Counter[str] = Counter()
    for host, count in pairs:  # Grid Engine has a line for each of a host's queues.
        found[host] += int(count)
    return found


def _content(env: Env, name: str) -> str:
    try:
        data = read_start(Path(env[name]), _LARGEST + 1)
    except OSError as error:
        raise BadValue(
            f"{shown(env, name)} cannot be read ({error.strerror}), so this job's hosts are not known. In a container, "
            "bind that file. To use this machine alone, unset the variable."
        ) from None
    return data.decode("utf-8-sig", errors="replace") if len(data) <= _LARGEST else ""
