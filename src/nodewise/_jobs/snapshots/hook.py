"""Makes Python use a snapshot's copy of a file that has been edited. Each snapshot holds this as `nodewise_snapshot`.

A file that is unchanged is read as if there were no snapshot, and so is one that a job has written itself. Paths
stay the original's in either case, in `__file__`, in code objects and in open files.

Every Python of the job imports this at start-up. So it must run on Python 3.8, and at that point import only what
Python has loaded anyway: the project may have modules of its own under the standard library's names.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import io
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The kinds of file. Data is often written by programs that we cannot see. So its copy is used only if the file had
# changed before the job began, which `start` finds out.
CODE, SETTINGS, DATA = "code", "settings", "data"
SETTINGS_ENDINGS = ".yaml", ".yml", ".toml", ".json", ".jsonnet", ".ini", ".cfg", ".conf", ".gin", ".env"

INDEX, CONTENTS = "index", "contents"  # in a snapshot's folder
WRITTEN = ".nodewise-written"  # beside all snapshots. It has a mark for each file that a job has written.
FOUND_AT_START = "NODEWISE_RUN_SNAPSHOT"  # the times of submission and start, and the keys of edited data

_Loader = importlib.machinery.SourceFileLoader
_PathFinder = importlib.machinery.PathFinder
_open = io.open
_EVENTS = frozenset(["open", "os.rename", "os.remove", "subprocess.Popen", "os.system"])


def key_of(path: str) -> str:
    """A short name for a path. The divisor is a prime."""
    return format(int.from_bytes(os.fsencode(path), "big") % (2**64 - 59), "016x")


def bytes_in(path: str, most: int = -1) -> bytes | None:
    """What the file itself holds, also in a process whose `open` is diverted."""
    try:
        with io.BufferedReader(io.FileIO(path)) as file:
            return file.read(most)
    except OSError:
        return None


def mark_of(marks: str, path: str) -> str:
    """The job that last wrote this file, and a random word. It is empty if none has."""
    return (bytes_in(os.path.join(marks, key_of(path))) or b"").decode(errors="replace")


def is_by_a_job(mark: str, mark_at_submission: str, submitter: str) -> bool:
    """Whether a job has written the file since. One that submits others edits their settings as a user would."""
    writer = mark.partition(" ")[0]
    return bool(mark) and mark != mark_at_submission and writer != submitter


class Copies:
    """A snapshot, as one process sees it."""

    def __init__(self, place: str, *, is_quiet: bool = False) -> None:
        self._place = place
        self._is_quiet = is_quiet
        self._marks = os.path.join(os.path.dirname(place), WRITTEN)
        self._index = marshal.loads(bytes_in(os.path.join(place, INDEX)) or b"")
        # For each path: its real path, its kind, and its offset and size in CONTENTS.
        self.files: dict[str, tuple[str, str, int, int]] = self._index["files"]
        self._names: set[str] = set(self._index["names"])  # of the files, and of the folders above them
        self._found_at_start = os.environ.get(FOUND_AT_START, "").split()
        # These hold real paths.
        self._live: set[str] = set()  # Their copies are not used in this process.
        self._written: set[str] = set()
        self._read_as_copies: set[str] = set()
        self._mentioned: set[str] = set()

    def entry(self, path: str) -> tuple[str, str, int, int] | None:
        if os.path.basename(path) not in self._names:
            return None
        for known in self._other_names(path):
            if known in self.files:
                return self.files[known]
        return None

    def _other_names(self, path: str) -> Any:
        """A link may lead elsewhere by now, and this node may have mounted the project under another name."""
        try:
            if ".." not in path.split(os.sep):
                yield os.path.abspath(path)
            real = os.path.realpath(path)
        except (OSError, ValueError):  # The working folder is gone, or this is no path.
            return
        yield real
        for root in self._index["roots"]:
            here = os.path.realpath(root)
            if real.startswith(here + os.sep):
                yield root + real[len(here) :]

    def submitted(self, path: str) -> bytes | None:
        """The bytes that stand in for this file, or None if the file itself is to be read."""
        entry = self.entry(path)
        if not entry or entry[0] in self._live:
            return None
        real, kind, offset, size = entry
        if kind == DATA and key_of(real) not in self._found_at_start:
            return None
        with _open(os.path.join(self._place, CONTENTS), "rb") as file:
            file.seek(offset)
            copy = file.read(size)
        if bytes_in(path, size + 1) == copy:
            if kind != CODE:  # A program that comes back to a file is looking for changes.
                self._live.add(real)
            return None
        if self._is_by_a_job(real):
            return None
        sys.dont_write_bytecode = True  # A cache would pair the old code with the new file's time.
        self._mention(real)
        return copy

    def _is_by_a_job(self, real: str) -> bool:
        before = self._index["marks"].get(real, "")
        return is_by_a_job(mark_of(self._marks, real), before, self._index["submitter"])

    def _mention(self, real: str) -> None:
        """Once, and only in the processes that are likely to have the job's log to themselves."""
        is_one_of_many = os.environ.get("RANK", "0") != "0" or "NODEWISE_TASK" in os.environ
        if real not in self._mentioned and not is_one_of_many and not self._is_quiet and sys.stderr:
            self._mentioned.add(real)
            print(f"nodewise: {real!r} was edited, and this job uses it as submitted.", file=sys.stderr)

    def open_copy(self, path: str) -> int | None:
        """A descriptor from which the stand-in for this file can be read, if it has one."""
        copy = self.submitted(path)
        entry = self.entry(path) if copy is not None else None
        if copy is None or entry is None:
            return None
        import tempfile

        self._read_as_copies.add(entry[0])
        with tempfile.TemporaryFile() as file:
            file.write(copy)
            file.seek(0)
            return os.dup(file.fileno())

    def refuse_if_left_out_and_edited(self, path: str) -> None:
        """For a module of a project that was too large to copy whole."""
        if not self._index["is_partial"] or not self._found_at_start or "site-packages" in path:
            return
        roots = tuple(os.path.realpath(root) + os.sep for root in self._index["roots"])
        if self.entry(path) or not os.path.realpath(path).startswith(roots):
            return
        submitted_at, started_at = map(float, self._found_at_start[:2])
        if submitted_at < os.path.getmtime(path) < started_at:
            raise SystemExit(
                f"nodewise: {path!r} has changed since this job was submitted, and its project is too large for "
                "the snapshot to hold it. Submit the job again, or with --no-snapshot to run files as they are."
            )

    # What the job changes itself.

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._note_write(arguments[0])
        elif event == "os.rename" and arguments[3] == -1:  # Otherwise the name is within another folder.
            self._note_write(arguments[1])
        elif event == "os.remove" and arguments[1] == -1:
            self._note_write(arguments[0])
        elif event == "subprocess.Popen":
            self._note_program(arguments[1])
        elif event == "os.system":
            self._note_program(arguments[:1])

    def _note_write(self, name: Any) -> None:
        if not isinstance(name, (str, bytes, os.PathLike)):
            return
        path = os.fsdecode(name)
        entry = self.entry(path)
        if not entry and not (path.endswith(SETTINGS_ENDINGS) and os.path.isfile(path)):
            return
        real = entry[0] if entry else os.path.realpath(path)
        if real in self._written:
            return
        if real in self._read_as_copies:
            raise PermissionError(
                f"{path!r} has changed since this job was submitted. The job has read it as it was then, so writing "
                "it would undo that change. Submit the job again, or with --no-snapshot to use files as they are."
            )
        mark = os.path.join(self._marks, key_of(real))
        if entry or os.path.exists(mark):  # Another job's snapshot may hold it.
            self._written.add(real)
            self._live.add(real)
            try:
                with _open(mark, "w") as file:
                    file.write(f"{os.environ.get('NODEWISE_RUN_BATCH') or '-'} {os.urandom(8).hex()}")
            except OSError:
                return  # The home is read-only here, so only this process knows.

    def _note_program(self, arguments: Any) -> None:
        """Another program may write the files that it is given, unseen. A Python has this hook too."""
        words = [word.strip("'\"<>;") for argument in arguments for word in os.fsdecode(argument).split()]
        if any(os.path.basename(word).startswith(("python", "nodewise", "torchrun")) for word in words):
            return
        for word in words:
            path = word.rpartition("=")[2]
            entry = self.entry(path)
            if entry and self.submitted(path) is None:
                self._live.add(entry[0])

    # As a finder of modules.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Finds a module that has been deleted or moved, or that a new package hides."""
        last = name.rpartition(".")[2]
        if last not in self._names and f"{last}.py" not in self._names:
            return None
        folders = [folder for folder in (sys.path if path is None else path) if isinstance(folder, str)]
        for place, folder in enumerate(folders):
            origin = None if "site-packages" in folder else self._origin(os.path.join(folder, last))
            if origin:
                return self._spec_unless_in_place(name, os.path.abspath(origin), folders[:place])
        return self._deleted_namespace(name, folders)

    def _origin(self, base: str) -> str | None:
        for origin in f"{base}/__init__.py", f"{base}.py":
            if self.entry(origin):
                return origin
        return None

    def _spec_unless_in_place(self, name: str, origin: str, earlier_folders: list[str]) -> Any:
        package = f"{origin[:-3]}/__init__.py"
        if os.path.isfile(origin):
            if not os.path.isfile(package):
                return None
        elif self.submitted(origin) is None:  # The job has removed it itself.
            return None
        earlier = _PathFinder.find_spec(name, earlier_folders)
        if earlier and earlier.loader:
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, origin)

    def _deleted_namespace(self, name: str, folders: list[str]) -> Any:
        if _PathFinder.find_spec(name, folders):
            return None
        for folder in folders:
            base = os.path.abspath(os.path.join(folder, name.rpartition(".")[2]))
            if any(path.startswith(base + os.sep) for path in self.files):
                spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [base]
                return spec
        return None


class _Open:
    """Takes the place of `open`. Like a built-in function, and unlike one of Python, it never becomes a method."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        for name in "__name__", "__qualname__", "__doc__":
            setattr(self, name, getattr(_open, name))
        self.__module__ = "io"  # Pickles look for it there.
        self.__wrapped__ = _open

    def __call__(self, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        is_plain_read = mode in ("r", "rb", "rt", "br", "tr") and len(args) < 6 and not kwargs.get("opener")
        if is_plain_read and isinstance(file, (str, bytes, os.PathLike)):
            copy = self._copies.open_copy(os.fsdecode(file))
            if copy is not None:
                kwargs["opener"] = lambda *_: copy
        try:
            return _open(file, mode, *args, **kwargs)
        except OSError as error:
            error.__traceback__ = None  # This frame would only puzzle the reader.
            raise

    def __reduce__(self) -> str:
        return "open"

    def __repr__(self) -> str:
        return repr(_open)


_installed: list[Copies] = []


def submitted(path: str) -> bytes | None:
    """For the rest of nodewise: the bytes that stand in for a file in this process, if any do."""
    return _installed[0].submitted(path)


def code_paths() -> list[str]:
    """For a job that submits another, whose snapshot must also have the files that are gone."""
    return [path for path, entry in _installed[0].files.items() if entry[1] == CODE]


def install() -> None:
    place = os.path.dirname(os.path.abspath(__file__))
    copies = Copies(place)
    _installed.append(copies)
    _divert_imports(copies)
    _divert_files(copies)
    # The program sees the path that it would have had. Its children find us through PYTHONPATH.
    sys.path[:] = [folder for folder in sys.path if os.path.dirname(folder) != os.path.dirname(place)]
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    entry = copies.entry(script)
    if entry and (os.path.realpath(entry[0]) != os.path.realpath(script) or _is_edited(copies, script)):
        _start_again()
    _run_other_sitecustomize()


def _is_edited(copies: Copies, script: str) -> bool:
    """This process is about to be replaced, and the next one says what there is to say."""
    stream, sys.stderr = sys.stderr, None
    try:
        return copies.submitted(script) is not None
    finally:
        sys.stderr = stream


def _divert_imports(copies: Copies) -> None:
    usual_code, usual_source = _Loader.get_code, _Loader.get_source

    def get_code(loader: Any, fullname: str) -> Any:
        copy = copies.submitted(loader.path)
        if copy is not None:
            return loader.source_to_code(copy, loader.path)
        copies.refuse_if_left_out_and_edited(loader.path)
        return usual_code(loader, fullname)

    def get_source(loader: Any, fullname: str) -> Any:
        from importlib.util import decode_source

        copy = copies.submitted(loader.path)
        return usual_source(loader, fullname) if copy is None else decode_source(copy)

    _Loader.get_code = get_code  # type: ignore[method-assign, assignment]
    _Loader.get_source = get_source  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(sys.meta_path.index(_PathFinder), copies)


def _divert_files(copies: Copies) -> None:
    usual_open_code = io.open_code

    def open_code(path: str) -> Any:
        """runpy reads scripts with this, as multiprocessing does to start a child."""
        copy = copies.submitted(path)
        return usual_open_code(path) if copy is None else io.BytesIO(copy)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            copies.audit(event, arguments)

    io.open_code = open_code
    builtins.open = io.open = _Open(copies)
    # `inspect.getsource` reads through this module, which a .pth file may have imported before us.
    if "tokenize" in sys.modules:
        vars(sys.modules["tokenize"])["_builtin_open"] = builtins.open
    sys.addaudithook(audit)


def _run_other_sitecustomize() -> None:
    """The site or the user may have one, which ours has hidden."""
    spec = _PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


_RUN_SCRIPT = "import nodewise_snapshot; nodewise_snapshot.run_script()"


def _start_again() -> None:
    """The interpreter reads its script by itself, so it must be given another program."""
    flags = getattr(sys, "orig_argv", [])[1 : -len(sys.argv)]
    os.execv(sys.executable, [sys.executable, *flags, "-c", _RUN_SCRIPT, *sys.argv])


def run_script() -> None:
    """Run the submitted script as the interpreter would have run the file."""
    del sys.argv[0]
    script = sys.argv[0]
    if hasattr(sys, "orig_argv"):
        end_of_flags = sys.orig_argv.index(_RUN_SCRIPT) - 1
        del sys.orig_argv[end_of_flags : end_of_flags + 2]
    entry = _installed[0].entry(script)
    if entry and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(entry[0])
    path = os.path.abspath(script)
    names = vars(sys.modules["__main__"])
    del names["nodewise_snapshot"]
    names.update(__file__=path, __cached__=None, __loader__=_Loader("__main__", path))
    with io.open_code(script) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, names)
