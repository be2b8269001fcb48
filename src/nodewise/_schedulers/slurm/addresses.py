"""Where a node that Slurm knows by a name can be reached."""

import re
import socket

from ..._base.debug import swallow
from .controller import SlurmError, ask

SLURMD_PORT = 6818


def address(host: str) -> str:
    with swallow(OSError, UnicodeError):
        socket.getaddrinfo(host, None)
        return host
    with swallow(SlurmError):
        found = re.search(r"^ +NodeAddr=(\S+)", ask("scontrol", "show", "node", host), re.MULTILINE)
        if found:
            return found[1]
    return host
