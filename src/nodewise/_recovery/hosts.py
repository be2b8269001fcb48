"""Which of an allocation's hosts live. The scheduler takes minutes to notice a loss, so we look and remember too."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from .._base import sockets
from .._base.debug import debug
from .._base.sockets import Answer
from .._jobs import record
from .._schedulers import current
from .._schedulers.protocols import Allocation
from . import notes

_PROBES_AT_ONCE = 64

# The losses that this process has seen. Its note has them too, unless the job's folder cannot be written.
_seen_lost: set[str] = set()


def answer_of(host: str) -> Answer:
    """Probe the port of the scheduler's daemon. A refusal shows life too, since a site may use another port."""
    return sockets.probe(current.address(host), current.daemon_port())


def unreachable(allocation: Allocation, hosts: Sequence[str]) -> set[str]:
    """Those that answer less well than another does. Where all are silent, a firewall is the likelier cause."""
    return _below_the_best(_answers(allocation, hosts))


def remember_lost(hosts: Collection[str]) -> None:
    """Keep these out of the later steps of this run of the job, for as long as they do not answer."""
    if _seen_lost.issuperset(hosts):
        return
    debug(f"lost: {', '.join(hosts)}")
    _seen_lost.update(hosts)

    def write() -> None:
        notes.leave(notes.LOST, " ".join([str(record.requeues()), *sorted(_known_lost())]))

    notes.write_soon(write)


def remember_to_avoid(hosts: Collection[str]) -> None:
    """These have broken the job, so its later runs should have others."""
    if hosts and current.own_job():
        notes.write_soon(lambda: notes.leave(notes.AVOID, " ".join(sorted({*hosts, *to_avoid()}))))


def to_avoid() -> list[str]:
    return (notes.find(notes.AVOID) or "").split()


def living_hosts(allocation: Allocation) -> list[str]:
    """The hosts for a new step, which would fail if it included a lost one."""
    held = allocation.living_hosts()
    doubtful = _known_lost().intersection(held)
    if not doubtful:
        return held
    answers = _answers(allocation, held)
    silent = {host for host, answer in answers.items() if answer is Answer.SILENT}
    still_lost = doubtful & (silent | _below_the_best(answers))
    return [host for host in held if host not in still_lost]


def _known_lost() -> set[str]:
    words = (notes.find(notes.LOST) or "").split()
    if words and words[0] == str(record.requeues()):
        return _seen_lost.union(words[1:])
    return set(_seen_lost)


def _answers(allocation: Allocation, hosts: Sequence[str]) -> dict[str, Answer]:
    with ThreadPoolExecutor(_PROBES_AT_ONCE, "nodewise-probe") as pool:
        return dict(zip(hosts, pool.map(allocation.probe, hosts), strict=True))


def _below_the_best(answers: dict[str, Answer]) -> set[str]:
    best = max(answers.values(), default=Answer.SILENT)
    return {host for host, answer in answers.items() if answer < best}
