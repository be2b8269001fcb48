"""A shell command as a task. The item reaches the shell as a variable, so it is never read as code."""

import os
import re
import shutil
import subprocess
import sys
import tempfile

from .._errors import BadValue, NodewiseError

# One word, whether or not it stands inside double quotes.
_ITEM = '${nodewise_item+"$nodewise_item"}'
_CLOSER = {"'": "'", '"': '"', "`": "`", "$(": ")", "(": ")"}
_ERROR_TAIL = 1000


class CommandFailed(NodewiseError):
    output = b""


def script(template: str) -> str:
    """Puts the item in the place of each `{}`, or at the end if there is none."""
    if not template.strip():
        raise BadValue("The command is empty. Give one such as 'gzip -k {}'.")
    parts, closers, found = [], [""], False
    for token in re.findall(r"\{\}|\$\(|.", template, flags=re.DOTALL):
        inside = closers[-1]
        if inside == "\\":
            closers.pop()
        elif token == "{}":
            token, found = f"'{_ITEM}'" if inside == "'" else _ITEM, True
        elif token == inside:
            closers.pop()
        elif inside == "'" or (inside == '"' and token in ("'", "(")):
            pass
        elif token == "\\" or token in _CLOSER:
            closers.append(_CLOSER.get(token, token))
        parts.append(token)
    body = "".join(parts) if found else f"{template.rstrip()} {_ITEM}"
    return f"nodewise_item=$1; shift; {body}"


def run_command(template: str, item: str) -> bytes:
    """Returns its standard output. Its standard error is passed on as it comes."""
    argv: list[str | bytes] = [
        shutil.which("bash") or "/bin/sh",
        "-c",
        script(template),
        "nodewise map",
        _argument(item),
    ]
    tail = b""
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(argv, stdout=output, stderr=subprocess.PIPE) as process:
            assert process.stderr
            while data := os.read(process.stderr.fileno(), 1 << 16):
                sys.stderr.buffer.write(data)
                sys.stderr.flush()
                tail = (tail + data)[-_ERROR_TAIL:]
        output.seek(0)
        printed = output.read()
    if not (status := process.returncode):
        return printed
    how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
    said = tail.decode(errors="replace").strip()
    error = CommandFailed(f"the command {how}" + (f": {said}" if said else "."))
    error.output = printed
    raise error


def _argument(item: str) -> bytes:
    try:
        return os.fsencode(item)
    except UnicodeError:  # a batch job's locale may be plain ASCII
        return item.encode("utf-8", "surrogateescape")
