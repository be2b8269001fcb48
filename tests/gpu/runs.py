"""How a scenario starts its programs."""

import os
import shlex
import sys

from harness import HOME, ROOT
from pretend_device import ENVIRONMENT

from nodewise._jobs import record

# Each rank claims a host of its own, so NCCL would join them through the network. It gets loopback for that.
_ONE_CARD = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
_LIMIT = 200  # seconds for one command


class Run:
    """Runs shell commands in which `python` and `nodewise` are this Python's, with the checkout's source."""

    def __init__(self, shell, is_real):
        self.is_real = is_real
        self.shell = shell
        self.folder = shell.folder
        self.script = shell.write
        self.reports = shell.reports
        self.notes = []
        python = shlex.quote(sys.executable)
        for name, command in ("python", python), ("nodewise", f"{python} -m nodewise"):
            shell.write(f"bin/{name}", f'#!/bin/sh\nexec {command} "$@"\n').chmod(0o755)
        shell.env["PATH"] = f"{shell.folder / 'bin'}:{shell.env['PATH']}"
        paths = shell.folder, ROOT / "src", ROOT / "tests", os.environ.get("PYTHONPATH")
        shell.env["PYTHONPATH"] = ":".join(str(path) for path in paths if path)
        shell.env |= _ONE_CARD if is_real else ENVIRONMENT

    def __call__(self, command, status=0, env=None):
        return self.shell.run(command, status, _LIMIT, env=env)

    def note(self, text):
        """A figure for the report."""
        self.notes.append(text)

    def attempts(self):
        [folder] = self.folder.glob(f"{HOME}/jobs/*")
        return record.read(folder)
