"""Copies a project's code for a job, so that later edits do not reach it.

The job still runs in its own folder, and every `__file__` is still the original's, so no data path changes its
meaning. Only where Python reads code from changes: see `snapshot_site.py`.
"""

import hashlib
import os
import re
import secrets
import shutil
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from .._base.debug import swallow
from .._base.errors import BadValue
from .._base.files import make_folder
from .._base.home import home
from .._base.text import warn

MOST_BYTES = 64 << 20
_LARGEST_SCRIPT = 100_000  # bytes. Its text becomes one argument, which Linux limits to 128 KiB.
_MOST_NAMES = 200_000  # looked at, outside a git checkout
_DATA_FOLDER = 1000  # a folder with this many names, and no Python among them, holds data
_SKIPPED = re.compile(r"\.|site-packages$|node_modules$")
_DRAFT = ".nodewise-draft-"
_NOT_OURS = {"pyvenv.cfg", "conda-meta"}  # in an environment's folder


def take(command: Sequence[str], folder: Path) -> dict[str, str]:
    """Copy the projects of `folder` and of the command's scripts. Returns the variables that make a job use that."""
    scripts = [folder / word for word in command if word.endswith(".py")]
    starts = {folder, *(script.resolve().parent for script in scripts if os.path.isfile(script))}
    sources: dict[Path, bytes] = {}
    size = 0
    for path in sorted({path.resolve() for start in starts for path in _project(start) if path.is_file()}):
        size += path.stat().st_size
        if size > MOST_BYTES:
            raise BadValue(
                f"The Python files under {folder} come to more than {MOST_BYTES >> 20} MiB, which is the limit for "
                f"a snapshot ({path} went over). List what is not the project's code in .gitignore, or move it."
            )
        sources[path] = path.read_bytes()
    root = home()
    if not root:
        raise BadValue(
            "A snapshot is kept in NODEWISE_HOME, which cannot be written. Set it to a shared folder."
        )
    hook = Path(__file__).with_name("snapshot_site.py").read_bytes()
    digest = hashlib.sha256(hook)
    for path, source in sources.items():
        digest.update(b"%b\0%d\0%b" % (bytes(path), len(source), source))
    # Named for its contents, so that the jobs of a sweep share one.
    place = root / "snapshots" / digest.hexdigest()[:24]
    if not place.is_dir():
        copies = {Path(f"files{path}"): source for path, source in sources.items()}
        _write(place, {Path("sitecustomize.py"): hook, **copies})
    place.touch()  # pruning goes by this
    return {"PYTHONPATH": str(place)}


def is_ours(place: Path) -> bool:
    """Whether a folder in `snapshots` is a snapshot or the draft of one, and not a user's."""
    if place.is_symlink():
        return False
    is_named = re.fullmatch("[0-9a-f]{24}", place.name)
    return place.name.startswith(_DRAFT) or bool(is_named and os.path.isfile(place / "sitecustomize.py"))


def holds(variables: dict[str, str], path: Path) -> bool:
    return "PYTHONPATH" in variables and os.path.isfile(f"{variables['PYTHONPATH']}/files{path.resolve()}")


def with_script_inline(command: Sequence[str], folder: Path) -> list[str]:
    """A command that is a shell script carries its text along. `$0` stays, for those that look beside it."""
    names_shell = os.path.basename(command[0]) in ("bash", "sh") and len(command) > 1
    script, *arguments = command[1:] if names_shell else command
    path = folder / script
    is_file = (names_shell or "/" in script) and os.path.isfile(path)
    if not is_file or path.stat().st_size >= _LARGEST_SCRIPT:
        return list(command)
    # BASH_SOURCE is empty under `bash -c`, and $0 means the same outside a sourced file.
    text = re.sub(r"(\$\{?)BASH_SOURCE\b(?:\[0\])?(?!\[)", r"\g<1>0", os.fsdecode(path.read_bytes()))
    if "BASH_SOURCE" in text:
        warn(f"{script!r} is left out of the snapshot, because it uses BASH_SOURCE as an array.")
        return list(command)
    if names_shell:
        return [command[0], "-c", text, script, *arguments]
    shebang = re.match(r"#! ?(?:/usr/bin/env )?(\S*\b(?:ba)?sh(?: -\w+)?)\n", text)
    if shebang:
        return [*shebang[1].split(), "-c", text, script, *arguments]
    return list(command)


def _project(folder: Path) -> Iterator[Path]:
    """The Python files of the git checkout that this is in, or else those below it."""
    top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), None)
    names = _listed_by_git(top, folder) if top else None
    if top is None or names is None:
        yield from _walk(folder)
        return
    yield from (top / name for name in names if name.endswith(".py") and "site-packages/" not in name)
    # Submodules and other checkouts are listed as one name each.
    for name in names:
        if name and "." not in os.path.basename(name) and os.path.exists(top / name / ".git"):
            yield from _project(top / name)


def _listed_by_git(top: Path, folder: Path) -> list[str] | None:
    """The checkout's files, committed or not. None if git cannot tell, or if it ignores `folder` itself."""
    if not shutil.which("git"):
        return None
    listing = subprocess.run(["git", "ls-files", "-coz", "--exclude-standard"], cwd=top, capture_output=True)
    check = subprocess.run(["git", "check-ignore", "-q", "."], cwd=folder, capture_output=True)
    is_ignored = check.returncode == 0
    if listing.returncode or is_ignored:
        return None
    return [os.fsdecode(name) for name in listing.stdout.split(b"\0")]


def _walk(top: Path) -> Iterator[Path]:
    state_folder = str(home())
    seen = 0
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        entries = _entries(folder, is_top=folder == top)
        seen += len(entries)
        if seen > _MOST_NAMES:
            raise BadValue(
                f"{top} holds more than {_MOST_NAMES:,} files, too many to search for the code of a snapshot. Make "
                "it a git checkout that ignores the data, or submit from the folder that holds the code."
            )
        if folder != top and any(entry.name in _NOT_OURS for entry in entries):
            continue
        for entry in entries:
            is_skipped = _SKIPPED.match(entry.name) or entry.path == state_folder
            if entry.name.endswith(".py"):
                yield Path(entry.path)
            elif entry.is_dir(follow_symlinks=False) and not is_skipped:
                waiting.append(Path(entry.path))


def _entries(folder: Path, is_top: bool) -> list[os.DirEntry[str]]:
    """None are listed of a folder that holds data, or that cannot be read."""
    with swallow(OSError), os.scandir(folder) as listing:
        entries = list(islice(listing, _DATA_FOLDER))
        if len(entries) < _DATA_FOLDER:
            return entries
        if is_top or any(entry.name.endswith(".py") for entry in entries):
            return [*entries, *islice(listing, _MOST_NAMES)]
    return []


def _write(place: Path, files: dict[Path, bytes]) -> None:
    draft = place.with_name(_DRAFT + secrets.token_hex(8))
    try:
        make_folder(draft, 0o700)
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        draft.rename(place)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if not place.is_dir():  # otherwise another process has made the same
            raise BadValue(
                f"Cannot write a snapshot in {place.parent}: {error.strerror}. Make room there."
            ) from None
