"""Copies a project's code and a command's small files, and writes the part of the batch script that uses them.

A snapshot is a few files, however many it holds, because homes have quotas on their number.
"""

import hashlib
import marshal
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._base.debug import swallow
from ..._base.files import make_folder, names_in
from ..._base.home import home
from ..._base.processes import entry_command, quote
from . import hook, start
from .command import LARGEST_FILE, CommandFiles, NamedFile, ShellScript
from .project import ProjectSearch, own_libraries
from .settings import settings_in

MOST_BYTES, MOST_FILES = 64 << 20, 5000
_DRAFT = ".nodewise-draft-"
_SCRIPT = "script"
_HOOK = "nodewise_snapshot"
# Every Python runs this, also one that is too old for the hook.
_SITECUSTOMIZE = f"import sys\nif sys.version_info >= (3, 8):\n    import {_HOOK}\n    {_HOOK}.install()\n"

_CHECK = """
# The job runs its files as they were submitted. It stops if one was edited and no copy can take its place.
{condition}{found}=$({program} <<'FILES'
{files}FILES
)
(($? != {stop})) || work() {{ exit 1; }}
export {found}
"""


class Snapshot(NamedTuple):
    place: str  # empty if none could be stored
    command: list[str]  # the one to run
    prelude: str  # for the batch script, which has defined `work` as that command


class _Copy(NamedTuple):
    content: bytes
    named: NamedFile


def take(command: Sequence[str], folder: Path, *, is_dependent: bool, exports_all: bool) -> Snapshot:
    """It never refuses. What cannot be copied is checked when the job starts."""
    folder = Path(os.path.realpath(folder))
    named = CommandFiles(command, folder, is_dependent=is_dependent, exports_all=exports_all)
    if named.fetches_code:
        return Snapshot("", list(command), "")
    search = _search(folder, named)
    copies = _read(named, search)
    submitter = os.environ.get("NODEWISE_RUN_BATCH", "")
    place, marks, obstacle = "", {}, named.obstacle
    taken_at = time.time()
    try:
        store = _store()
        marks = _marks(store, copies, named)
        place = _write(store, _contents(copies, search, marks, submitter, named.script))
        taken_at = os.path.getmtime(place)
    except OSError as error:
        obstacle = f"no snapshot could be kept in NODEWISE_HOME ({error.strerror})"

    own_script = folder / named.script.name if named.script else None
    files = []
    for path, (content, (kind, has_stand_in)) in copies.items():
        if path.suffix == ".json" and path not in named.named:
            continue  # Another run may well write its settings there, which must not stop a job that has no copy.
        has_copy = has_stand_in or path == own_script
        files.append(
            start.SubmittedFile(str(path), start.digest(content), kind, has_copy, marks.get(path, ""))
        )
    submitted = start.Submitted(files, place, obstacle, taken_at, submitter, _links(command, named))
    prelude = ""
    if place and named.script and own_script in copies:
        prelude += _use_copy_if_edited(named.script, copies[own_script].content, place)
    prelude += _check(submitted, search.is_partial)
    if place:
        prelude += f"export PYTHONPATH={quote(place)}${{PYTHONPATH:+:$PYTHONPATH}}\n"
    return Snapshot(place, _with_place_kept(command, place), prelude)


def _search(folder: Path, named: CommandFiles) -> ProjectSearch:
    search = ProjectSearch()
    search.add_project(folder)
    for path in named.named:
        if path.suffix == ".py":
            search.add_project(Path(os.path.realpath(path)).parent)
    for library in own_libraries():
        search.add_library(library)
    return search


def _read(named: CommandFiles, search: ProjectSearch) -> dict[Path, _Copy]:
    """In a job that has a snapshot itself, this reads the files as that job sees them."""
    wanted = dict(named.named)
    own_hook = sys.modules.get(_HOOK)
    inherited = map(Path, own_hook.code_paths()) if own_hook else ()
    for path in [*search.files, *inherited]:
        if path not in named.outputs:
            wanted.setdefault(path, NamedFile(hook.CODE, True))
    for path in settings_in([named.folder, *search.roots, *(path.parent for path in search.files)]):
        if not named.may_make(path):
            wanted.setdefault(path, NamedFile(hook.SETTINGS, True))
    copies: dict[Path, _Copy] = {}
    room = MOST_BYTES
    for path, named_file in wanted.items():
        if len(copies) == MOST_FILES:
            search.is_partial = True
            break
        if os.path.exists(path) and not os.path.isfile(path):  # Opening a pipe would wait for ever.
            continue
        with swallow(OSError), open(path, "rb") as file:
            content = file.read(LARGEST_FILE + 1)
            if len(content) > min(LARGEST_FILE, room):
                search.is_partial = True
            else:
                room -= len(content)
                copies[path] = _Copy(content, named_file)
    return copies


def _store() -> Path:
    root = home()
    if not root:
        raise OSError(0, "it cannot be written")
    store = root / "snapshots"
    make_folder(store / hook.WRITTEN, 0o700, synced=False)
    return _link_to(store) if os.pathsep in str(store) else store


def _link_to(store: Path) -> Path:
    """PYTHONPATH cannot hold a colon, so a job reaches such a folder through a link in the default home."""
    usual = home(default=True)
    if not usual or os.pathsep in str(usual):
        raise OSError(0, "its path has a colon, which PYTHONPATH cannot hold")
    link = usual / f"snapshots-{hook.key_of(str(store))}"
    with swallow(FileExistsError):
        link.symlink_to(store)
    return link


def _marks(store: Path, copies: Mapping[Path, _Copy], named: CommandFiles) -> dict[Path, str]:
    """An empty mark asks the jobs that do not name a file to say so too if they write it."""
    folder = store / hook.WRITTEN
    for path, named_file in named.named.items():
        if named_file.kind == hook.SETTINGS:
            (folder / hook.key_of(os.path.realpath(path))).touch()
    keys = set(names_in(folder))
    marks = {}
    for path in copies:
        real = os.path.realpath(path)
        if hook.key_of(real) in keys:
            marks[path] = hook.mark_of(str(folder), real)
    return marks


def _contents(
    copies: Mapping[Path, _Copy],
    search: ProjectSearch,
    marks: Mapping[Path, str],
    submitter: str,
    script: ShellScript | None,
) -> dict[str, bytes]:
    """The files of a snapshot's folder. `hook.Copies` reads the index."""
    entries = {}
    joined = bytearray()
    for path, (content, named) in sorted(copies.items()):
        if named.has_stand_in:
            real = os.path.realpath(path)
            entries[str(path)] = entries[real] = real, named.kind, len(joined), len(content)
            joined += content
    index = {
        "files": entries,
        "names": sorted({name for path in entries for name in path.split(os.sep)}),
        "roots": list(map(str, search.roots)),
        "is_partial": search.is_partial,
        "marks": {os.path.realpath(path): mark for path, mark in marks.items() if mark},
        "submitter": submitter,
    }
    return {
        "sitecustomize.py": _SITECUSTOMIZE.encode(),
        f"{_HOOK}.py": Path(hook.__file__).read_bytes(),
        hook.INDEX: marshal.dumps(index, 2),  # All Pythons read this version, and need no import for it.
        hook.CONTENTS: bytes(joined),
        _SCRIPT: os.fsencode(script.text) if script else b"",
    }


def _write(store: Path, files: Mapping[str, bytes]) -> str:
    """The folder is named for its contents, so that the jobs of a sweep share one."""
    digest = hashlib.sha256()
    for content in files.values():
        digest.update(b"%d\0%b" % (len(content), content))
    place = store / digest.hexdigest()[:24]
    if not place.is_dir():
        draft = store / (_DRAFT + secrets.token_hex(8))
        try:
            make_folder(draft, 0o700, synced=False)
            for name, content in files.items():
                (draft / name).write_bytes(content)
            draft.rename(place)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not place.is_dir():  # Otherwise another process has made the same.
                raise
    place.touch()  # Pruning goes by this.
    return str(place)


def _links(command: Sequence[str], named: CommandFiles) -> dict[str, str]:
    """`nodewise run` looks for a script's modules where its link leads at that time."""
    if "nodewise" not in map(os.path.basename, command):
        return {}
    targets = {str(path): os.path.realpath(path) for path in named.named if path.suffix == ".py"}
    return {link: target for link, target in targets.items() if link != target}


def _use_copy_if_edited(script: ShellScript, content: bytes, place: str) -> str:
    """$0 stays the original, for a script that looks beside itself."""
    words = [*script.shell, "-c", f". {quote(os.path.join(place, _SCRIPT))}", script.name, *script.arguments]
    unchanged = f"$(sha256sum 2>/dev/null <{quote(script.name)}) == {start.digest(content)}*"
    return f"[[ {unchanged} ]] 2>/dev/null || work() {{\n  exec {' '.join(map(quote, words))}\n}}\n"


def _check(submitted: start.Submitted, is_partial: bool) -> str:
    """Most jobs have a copy of everything. They need the check only if they cannot see it."""
    has_all = all(file.has_stand_in and file.kind != hook.DATA for file in submitted.files)
    condition = ""
    if has_all and not (submitted.obstacle or submitted.links or is_partial):
        condition = f"[[ -e {quote(os.path.join(submitted.place, hook.INDEX))} ]] || "
    program = " ".join(map(quote, entry_command("as-submitted")))
    return _CHECK.format(
        condition=condition,
        found=hook.FOUND_AT_START,
        program=program,
        files=submitted.packed(),
        stop=start.STOP,
    )


def _with_place_kept(command: Sequence[str], place: str) -> list[str]:
    """As in `env PYTHONPATH=src python train.py`, which would otherwise drop the snapshot."""
    if not place:
        return list(command)
    return [re.sub("^PYTHONPATH=", lambda found: f"{found[0]}{place}:", word) for word in command]


def without_snapshots(env: Mapping[str, str]) -> dict[str, str]:
    """A job that submits another must not hand its own snapshot on."""
    kept = dict(env)
    folders = env.get("PYTHONPATH", "").split(os.pathsep)
    others = [folder for folder in folders if not is_ours(Path(folder))]
    if not others:
        del kept["PYTHONPATH"]
    elif others != folders:
        kept["PYTHONPATH"] = os.pathsep.join(others)
    return kept


def is_ours(place: Path) -> bool:
    """Whether a folder is a snapshot or the draft of one, and not a user's."""
    if os.path.islink(place):
        return False
    is_named = re.fullmatch("[0-9a-f]{24}", place.name)
    return place.name.startswith(_DRAFT) or bool(is_named and os.path.isfile(place / "sitecustomize.py"))
