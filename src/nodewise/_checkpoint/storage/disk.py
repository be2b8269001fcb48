"""Everything that is done to a checkpoint folder on one filesystem, in an order that survives a crash."""

import errno
import os
import sys
from io import FileIO
from pathlib import Path

from ..._base.debug import swallow
from ..._base.files import exists, flush, sync
from ..._base.own_folders import make_own_folder
from ..._base.waiting import polling
from . import freeing
from .catalog import Catalog
from .manifest import DATA_FILE, MANIFEST, UNFINISHED_FILE, FileEntry, Manifest, Name, encode, parse_name
from .runs import MARK, Run, mark_of, series_of
from .store import PIECE, Checksum, Chunks, Store

CHUNK = 4 << 20  # written at a time
SETBACK = ".diverged"  # See `setback`.
_PARTIAL = ".partial"
_TEMPORARY = ".temporary"  # a file in a folder that we made, and may remove when it holds nothing else


class Disk(Store):
    """With a `run`, a survey leaves out the checkpoints of other runs, which are thus never copied or pruned."""

    def __init__(self, folder: Path, run: Run | None = None) -> None:
        self.folder = folder
        self._run = run
        self._address = ""

    def __str__(self) -> str:
        return str(self.folder)

    def address(self) -> str:
        """It is looked up once, so that a mirror's mount that hangs later holds no save up."""
        self._address = self._address or os.path.realpath(self.folder)
        return self._address

    def survey(self, manifests: dict[Name, Manifest] | None = None, known: Catalog | None = None) -> Catalog:
        found = super().survey(manifests, known)
        return self._run.own(found) if self._run else found

    def marks(self) -> set[str]:
        """The series that this folder knows to have reached their mirror."""
        return {found[1] for found in map(MARK.fullmatch, self.names()) if found}

    def mark(self, manifest: Manifest) -> None:
        """In memory, note that the mirror has this one's series. That tells a deleted mirror from one not yet made."""
        run = self._run
        series = series_of(manifest.origin)
        if run and run.in_memory and series and series in run.mirrored:
            os.close(os.open(self.folder / mark_of(series), os.O_RDONLY | os.O_CREAT, 0o666))

    def remove_spent_marks(self) -> None:
        left = {series_of(found.origin) for found in super().survey().values()}
        for series in self.marks() - left:
            self.delete(mark_of(series))

    def make_if_temporary(self) -> None:
        """Make a missing folder in memory that has a mirror, with the proof that a later attempt may remove it."""
        run = self._run
        if run and run.in_memory and run.place.mirror and not os.path.lexists(self.folder):
            with swallow(FileExistsError):  # Another job was as quick.
                self.put(_TEMPORARY, b"", new=True)

    def remove_if_ours(self) -> None:
        """Remove the folder if nothing is left in it, unless it was the user who made it."""
        if set(self.names()) - {SETBACK} == {_TEMPORARY}:
            self.delete(SETBACK)
            self.delete(_TEMPORARY)
            os.rmdir(self.folder)

    def remove_all(self) -> None:
        """Remove every checkpoint's own files, and the folder if nothing else is in it."""
        for name in filter(None, map(parse_name, self.names())):
            self.remove(name)
        self.remove_spent_marks()
        with swallow(OSError):
            os.rmdir(self.folder)

    def may_write(self) -> bool:
        nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        return os.access(nearest, os.W_OK)

    def names(self, folder: str = "") -> list[str]:
        for _ in range(2):  # it may be merely cached as absent
            try:
                return os.listdir(self.folder / folder)
            except FileNotFoundError:
                pass
            except OSError as error:
                # NFS says this of a checkpoint that another node has pruned. Of the whole folder, it is a fault.
                if error.errno != errno.ESTALE or not folder or folder in self.names():
                    raise
            if not exists(self.folder / folder):
                break
        return []

    def sizes(self, name: Name) -> dict[str, int]:
        sizes = {}
        for file in self.names(str(name)):
            path = self.folder / str(name) / file
            with swallow(OSError):
                if os.path.lexists(path) or exists(path):
                    sizes[file] = os.stat(path).st_size
        return sizes

    def open(self, path: str, patience: float = 0) -> FileIO:
        return open_listed(self.folder / path, patience)

    def put(self, path: str, data: bytes, *, new: bool) -> None:
        if new:
            try:
                make_own_folder(self.folder)
            except FileExistsError as error:
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from None
        with open(self.folder / path, "xb" if new else "r+b") as file:
            file.write(data)

    def delete(self, path: str) -> None:
        with swallow(FileNotFoundError):
            os.unlink(self.folder / path)

    def begin(self, name: Name) -> None:
        home = self.folder / str(name)
        freeing.wait()
        make_own_folder(home)
        if not (home / MANIFEST).exists():
            os.close(os.open(home / UNFINISHED_FILE, os.O_WRONLY | os.O_CREAT, 0o666))

    def write(self, name: Name, file: str, chunks: Chunks, expected: FileEntry) -> None:
        write(self.folder / str(name) / file, chunks, expected)

    def commit(self, manifest: Manifest) -> None:
        home = self.folder / str(manifest.name)
        self.mark(manifest)
        _write_synced(home / UNFINISHED_FILE, [encode(manifest)])
        os.replace(home / UNFINISHED_FILE, home / MANIFEST)
        sync(home)

    def remove(self, name: Name) -> None:
        home = self.folder / str(name)
        if home.is_symlink():
            return
        files = self.names(str(name))
        if MANIFEST in files:
            with swallow(FileNotFoundError):
                os.replace(home / MANIFEST, home / UNFINISHED_FILE)
        ours = [file for file in files if DATA_FILE.fullmatch(file.removesuffix(_PARTIAL))]
        with freeing.behind(home / file for file in ours):
            for file in [*ours, UNFINISHED_FILE]:
                self.delete(f"{name}/{file}")
        with swallow(OSError):  # someone may have put a file of their own there
            os.rmdir(home)


def open_listed(path: Path, patience: float = 0) -> FileIO:
    """Open a file that this node may have cached as absent. With `patience`, another node has seen it."""
    with swallow(FileNotFoundError):
        return FileIO(path)
    for _ in polling(patience):
        if exists(path) or os.path.islink(path):
            break
    return FileIO(path)


def write(path: Path, chunks: Chunks, expected: FileEntry | None = None) -> FileEntry:
    """Write and sync a data file. It gets its name only when it is whole, and is what was `expected`."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        checksum = Checksum(chunks)
        _write_synced(partial, checksum)
        entry = checksum.entry(path.name, expected)
        os.replace(partial, path)
    except Exception as error:
        with swallow(OSError):
            os.unlink(partial)
        if type(error) is OSError and error.errno:
            error.filename = str(path)
        raise
    sync(path.parent)
    return entry


def _write_synced(path: Path, chunks: Chunks) -> None:
    size = 0
    with open(path, "wb") as file:
        for chunk in chunks:
            file.write(chunk)
            if sys.platform == "linux" and len(chunk) >= PIECE:
                # On pages still dirty this only starts the disk, which then works while we go on.
                with swallow(OSError):
                    os.posix_fadvise(file.fileno(), size, len(chunk), os.POSIX_FADV_DONTNEED)
            size += len(chunk)
        file.flush()
        flush(file.fileno())
