"""Why a host cannot run our program, and what the user can do about it. Pure."""

import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from ... import __version__
from ..._base.text import clip, printable
from .plan import RelayPlan

_GIVE_PYTHON = "name another with --python, or python= in a script"
_OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# What ssh says, and the next step.
_SSH_ADVICE = [
    (
        r"Could not resolve hostname",
        "Check the name's spelling, or give it a HostName in ~/.ssh/config.",
    ),
    (
        r"IDENTIFICATION HAS CHANGED",
        "Its host key has changed. Find out why, and only then remove the old one with `ssh-keygen -R`.",
    ),
    (
        r"Host key verification failed",
        "Its host key is not known yet. Run `ssh {host} true` once, and check the key that it shows.",
    ),
    (
        r"Permission denied|Too many authentication failures",
        "It has refused your keys, and no password can be typed here. Run `ssh-copy-id {host}`, and `ssh-add` if the "
        "key has a passphrase.",
    ),
    (
        r"timed out|No route to host|unreachable|Connection refused",
        "It is unreachable. Check that it is on and runs sshd, or leave it out.",
    ),
]


def of_login(host: str, status: int, said: str) -> str:
    """The carrier has ended before our shell began."""
    advice = "Check that `ssh {host} true` works, and asks for nothing."
    for pattern, particular in _SSH_ADVICE:
        if re.search(pattern, said):
            advice = particular
            break
    return (
        f"ssh cannot start anything on {host}{_words(said, status)} {advice.format(host=shlex.quote(host))}"
    )


def is_passing(said: str) -> bool:
    """Whether a login was only turned away for now, as a jump host does when many come at once."""
    return bool(re.search(r"(kex|ssh)_exchange_identification", said)) and not any(
        re.search(pattern, said) for pattern, _ in _SSH_ADVICE
    )


def of_printing(host: str, printed: str) -> str:
    return (
        f"A login script on {host} prints {clip(printed.strip(), 200)!r} to standard output, where programs that "
        "run over ssh send their data. Put `case $- in *i*) ;; *) return ;; esac` at the top of its ~/.bashrc, or "
        "send that text to standard error."
    )


def of_folder(host: str, folder: str, *, is_inside: bool) -> str:
    if is_inside:
        return f"The container on {host} has no folder {printable(folder)}. Bind it there at the same path."
    return (
        f"{host} has no folder {printable(folder)}. Every host works in the same folder as this machine: mount or "
        "copy it there, or start from one that all have."
    )


def of_ending(plan: RelayPlan, host: str, status: int, said: str) -> str:
    """The prefix or the Python has ended without a greeting."""
    python = printable(plan.python)
    if not plan.container.prefix:
        return (
            f"{host} cannot run the Python {python}{_words(said, status)} Install it there at the same path, or "
            f"{_GIVE_PYTHON}."
        )
    program = printable(plan.container.prefix[0])
    return (
        f"The prefix `{program} ...` did not start Python on {host}{_words(said, status)} Try the prefix there by "
        f"itself. It must run the command that follows it, and pass its input on. If the container has no {python}, "
        f"{_GIVE_PYTHON}."
    )


def of_hello(plan: RelayPlan, host: str, hello: Mapping[str, Any], others: Mapping[str, str]) -> str | None:
    """`others` has the version of Python of each host that has greeted before."""
    where = f"{printable(plan.python)} on {host}"
    version = hello["python"]
    must_be_ours = plan.container.takes_pickles or not plan.container.python
    if must_be_ours and version != _OWN_PYTHON:
        return (
            f"{where} is Python {version}, and this is Python {_OWN_PYTHON}. They must be the same version: "
            f"install {_OWN_PYTHON} there, or {_GIVE_PYTHON}."
        )
    for other, other_version in others.items():
        if other_version != version:
            return (
                f"{where} is Python {version}, but on {other} it is {other_version}. Install the same version on "
                "all hosts."
            )
    if "error" in hello:
        return (
            f"{where} (Python {version}) cannot import nodewise: {printable(hello['error'])}. Install nodewise "
            f"{__version__} for it, or {_GIVE_PYTHON}."
        )
    if hello["nodewise"] != __version__:
        return (
            f"{where} has nodewise {printable(str(hello['nodewise']))}, and this is nodewise {__version__}. Install "
            "the same version everywhere."
        )
    if "differs" in hello:
        return (
            f"{host} has another version of {printable(hello['differs'])} than this machine, so it would run "
            "other code. Copy your code there, as with rsync, or start from a folder that all hosts share."
        )
    return None


def of_snapshot(host: str, snapshot: str, edited: str) -> str:
    return (
        f"{printable(edited)} has changed since this job was submitted, and the container on {host} cannot see the "
        f"snapshot in {printable(snapshot)}. Bind NODEWISE_HOME into the container, and submit the job again."
    )


def of_silence(hosts: str, seconds: float, said: str) -> str:
    return (
        f"Python has not started on {hosts} within {seconds:.0f} s (NODEWISE_CONNECT_TIMEOUT){_words(said)} Check that "
        "no login script or prefix there waits for something."
    )


def _words(said: str, status: int | None = None) -> str:
    """The end of a sentence, with the last lines of a program's standard error."""
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    if lines:
        return f': "{printable(clip(" ".join(lines[-3:]), 600))}".'
    return "." if status is None else f": it ended with status {status}."
