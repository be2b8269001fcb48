"""The library that watches native code and child programs.

It is compiled on first use, so installing nodewise needs no compiler.
"""

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..._base.debug import debug, swallow

_SOURCE = Path(__file__).with_name("watch.c")
_OWN_ENTRY = re.compile(r":?[^: ]*/nodewise-watch-[^/: ]*\.so")
_BUILD_SECONDS = 60


@functools.cache
def find() -> str | None:
    """Its path, or None if it is not there and cannot be built. Nodes that share a folder share what one has built."""
    from xxhash import xxh3_64_hexdigest

    if sys.platform != "linux" or os.environ.get("NODEWISE_WATCH_NATIVE") == "0":
        return None
    with swallow(OSError, ValueError):  # Only glibc knows this name.
        system = f"{os.uname().machine} {os.confstr('CS_GNU_LIBC_VERSION')}"
        name = f"nodewise-watch-{xxh3_64_hexdigest(system.encode() + _SOURCE.read_bytes())}.so"
        for folder in _folders():
            path = folder / name
            can_be_listed = not re.search(r"[: ]", str(path))  # LD_PRELOAD has no quoting.
            if can_be_listed and (os.access(path, os.R_OK) or _build(path)):
                return str(path)
    return None


def _folders() -> Iterator[Path]:
    from ..._base.home import home

    yield _SOURCE.with_name("__pycache__")
    ours = home()
    if ours:
        yield ours


def _build(path: Path) -> bool:
    import shutil
    import subprocess

    compiler = shutil.which("cc") or shutil.which("gcc")
    if not compiler:
        return False
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    run = functools.partial(
        subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, timeout=_BUILD_SECONDS
    )
    with swallow(OSError, subprocess.SubprocessError):
        path.parent.mkdir(exist_ok=True)
        draft.touch()
        try:
            ended = run([compiler, "-shared", "-fPIC", "-O1", "-w", "-o", draft, _SOURCE, "-ldl"])
            if not ended.returncode:  # A mount may forbid running it, which the loader only warns of.
                ended = run(["/bin/sh", "-c", ":"], env={"LD_PRELOAD": str(draft)})
            if ended.returncode or ended.stderr:
                debug(f"cannot build {path}: {ended.stderr!r}")
                return False
            draft.chmod(0o755)
            draft.replace(path)
            return True
        finally:
            draft.unlink(missing_ok=True)
    return False


def preloading(env: Mapping[str, str]) -> dict[str, str]:
    """What to add to a worker's environment. The library does nothing until the worker asks it to."""
    path = find()
    if not path:
        return {}
    theirs = _OWN_ENTRY.sub("", env.get("LD_PRELOAD", ""))
    return {"LD_PRELOAD": f"{theirs}:{path}" if theirs else path}


def hide() -> str | None:
    """In a worker, give tasks the LD_PRELOAD that they would have had. Returns the value with our library in it."""
    listed = os.environ.get("LD_PRELOAD", "")
    theirs = _OWN_ENTRY.sub("", listed)
    if theirs == listed:
        return None
    if theirs:
        os.environ["LD_PRELOAD"] = theirs
    else:
        del os.environ["LD_PRELOAD"]
    return listed
