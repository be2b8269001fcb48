"""What runs on a host before our own program does, and the lines in which it reports."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..._base.debug import swallow
from ..._base.files import checksums
from ..._base.import_path import CALLERS_INSTALLATION, installation
from ..protocols import SNAPSHOT
from .plan import Carrier, RelayPlan

MARK = b"\x1enodewise-start "

# What a report can be about.
SHELL = "shell"  # The login is over.
NO_FOLDER = "no-folder"
HELLO = "hello"
ENDED = "ended"  # with the status
UNSEEN = "unseen"  # with the names in our working folder that the host lacks, or has another version of

# A container's prefix decides which of the user's variables get in. These must, whatever it does.
_OURS = re.compile(r"NODEWISE_.*|SLURM.*|PYTHONUNBUFFERED")
_MOST_NAMES = 200
_COMPARED = ".py", ".sh", ".R", ".pl", ".yaml", ".yml", ".toml"  # Other files may be growing as we look.
_LARGEST_COMPARED = 1 << 20

# Any Python can run this, so that even a very old one can say which it is. It reads its orders byte by byte, or in
# pieces of a known size, because the rest of the input is for the program that it becomes.
_STUB = r"""
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json, os, signal, zlib
def say(what, detail):
    os.write(1, ("\x1enodewise-start %s %s %s\n" % (sys.argv[1], what, json.dumps(detail))).encode())
def differs(name, checksum):
    return os.path.isfile(name) and os.access(name, os.R_OK) and zlib.crc32(open(name, "rb").read()) != checksum
def read(count):
    data = b""
    while len(data) < count:
        data += os.read(0, count - len(data)) or sys.exit(0)
    return data.decode()
try:
    os.chdir(sys.argv[2])
except OSError:
    say("no-folder", "inside")
    sys.exit(1)
hello = {"python": "%d.%d" % sys.version_info[:2], "sees_snapshot": os.path.isdir(sys.argv[3])}
for name, checksum in json.loads(sys.argv[4]).items():
    if differs(name, checksum):
        hello.setdefault("differs", name)
try:
    import nodewise
    hello["nodewise"] = nodewise.__version__
except Exception as error:
    hello["error"] = repr(error)[:300]
say("hello", hello)
orders = json.loads(read(int(read(12))))
for name, value in [word.split("=", 1) for word in sys.argv[5:]] + list(orders["variables"].items()):
    os.environ.setdefault(name, value)
path = os.environ.get("PYTHONPATH", "")
if hello["sees_snapshot"] and sys.argv[3] not in path.split(":"):
    os.environ["PYTHONPATH"] = sys.argv[3] + (":" + path if path else "")
unseen = ["this version of " + name for name, checksum in orders["checksums"].items() if differs(name, checksum)]
unseen += [name for name in orders["names"] if not os.path.lexists(name)]
if unseen:
    say("unseen", [name[:60] for name in unseen[:5]])
for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, signal.SIG_DFL)
os.execv(sys.executable, [sys.executable] + orders["arguments"])
"""


class StartReport(NamedTuple):
    number: int  # the node's
    what: str
    detail: Any


class FolderListing(NamedTuple):
    """What a pool's host is to find in the working folder, if it shares our disk."""

    names: Sequence[str] = ()
    checksums: Mapping[str, int] = {}  # of the scripts and settings among them


def parse(line: bytes) -> StartReport | None:
    """`line` is what follows the mark."""
    with swallow(ValueError):
        number, what, detail = line.split(b" ", 2)
        return StartReport(int(number), what.decode(), json.loads(detail))
    return None


def script(plan: RelayPlan, carrier: Carrier, folder: str) -> str:
    """For `sh`. It holds a login's variables, so a login must get it on standard input.

    The shell stays, to report how the prefix has ended. The stop signals are ignored, because they would kill the
    prefix, and with it ranks that are about to save.
    """
    number = f'"${carrier.number_variable}"' if carrier.number_variable else str(carrier.first)
    exports = [f"command export {shlex.quote(f'{name}={value}')}" for name, value in _exported(plan, carrier)]
    start = shlex.join([*plan.container.prefix, plan.python, "-c", _STUB])
    arguments = shlex.join([folder, os.environ.get(SNAPSHOT, ""), plan.checksums])
    own_values = " ".join(f'${{{name}+"{name}=${name}"}}' for name in plan.host_variables)
    lines = [
        "{",  # The shell reads all of a block before it runs any, so nothing of it is left on the input.
        "trap '' TERM USR1 USR2",
        f'say() {{ printf \'\\036nodewise-start %s %s %s\\n\' {number} "$1" "$2"; }}',
        f"say {SHELL} null",
        *(f"{line} 2>/dev/null" for line in exports),
        '[ -d "${TMPDIR-/}" ] || unset TMPDIR',
        f"cd {shlex.quote(folder)} 2>/dev/null || {{ say {NO_FOLDER} null; exit 1; }}",
        f"{start} {number} {arguments} {own_values}",
        "ended=$?",
        f"say {ENDED} $ended",
        "exit $ended",
        "}",
    ]
    return "\n".join(lines) + "\n"


def orders(plan: RelayPlan, carrier: Carrier, here: FolderListing) -> bytes:
    """What the copies of a carrier get once all are fit."""
    variables = {name: value for name, value in os.environ.items() if _OURS.fullmatch(name)}
    if carrier.number_variable or carrier.is_login:
        variables = {name: value for name, value in variables.items() if name not in plan.host_variables}
    variables |= carrier.variables
    if plan.container.is_given:
        variables[CALLERS_INSTALLATION] = installation()
    compared = here if carrier.is_login else FolderListing()
    message = {"variables": variables, "arguments": plan.command[1:], **compared._asdict()}
    data = json.dumps(message).encode()
    return b"%12d%s" % (len(data), data)


def _exported(plan: RelayPlan, carrier: Carrier) -> list[tuple[str, str]]:
    variables = dict(carrier.variables)
    if carrier.is_login:
        for name, value in os.environ.items():
            if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not re.fullmatch(plan.staying, name):
                variables.setdefault(name, value)
    return list(variables.items())


def list_folder() -> FolderListing:
    with swallow(OSError), os.scandir() as entries:
        names = [entry.name for entry in itertools.islice(entries, _MOST_NAMES)]
        names = sorted(name for name in names if not name.startswith((".", "__pycache__")))
        return FolderListing(names, checksums(filter(_is_compared, map(Path, names))))
    return FolderListing()


def _is_compared(path: Path) -> bool:
    with swallow(OSError):
        return path.suffix in _COMPARED and path.is_file() and path.stat().st_size <= _LARGEST_COMPARED
    return False
