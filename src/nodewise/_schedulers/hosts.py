"""`Hosts`: machines to work on, with no scheduler."""

import os
from collections.abc import Sequence

from .._base.arguments import unusable
from .._placement.hostlist import expand_hosts
from . import current
from .container import Words, container_of
from .protocols import Allocation


class Hosts:
    """Machines that your own `ssh` reaches. Give it to `nw.map` as `engine=`.

    `hosts` is a list of names, or text such as `"gpu[1-3],big"`. Each machine works in the caller's folder,
    with the caller's variables. `inside` is a prefix that starts a container there, such as
    `"apptainer exec --nv image.sif"`, and `python` is the path of Python if it differs from the caller's.
    """

    __module__ = "nodewise"

    def __init__(
        self,
        hosts: str | Sequence[str],
        *,
        inside: Words | None = None,
        python: str | os.PathLike[str] | None = None,
    ) -> None:
        self._allocation = current.machines(host_names(hosts)).inside(container_of(inside, python))

    def __repr__(self) -> str:
        return f"Hosts({self._allocation.hosts!r})"


def allocation_of(hosts: Hosts) -> Allocation:
    return hosts._allocation


def host_names(hosts: object) -> list[str]:
    """From a list of names, or from text with commas and ranges."""
    names = []
    if isinstance(hosts, str):
        names = expand_hosts(hosts, "hosts")
    elif isinstance(hosts, list | tuple) and all(isinstance(host, str) for host in hosts):
        names = [host.strip() for host in hosts]
    if not names:
        raise unusable("hosts", hosts, 'a list of machines, such as ["gpu1", "gpu2"] or "gpu[1-2]"')
    return names
