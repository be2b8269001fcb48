"""Reads a command: which small files it names, and whether they reach a Python that a snapshot can speak to."""

import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ..._base.debug import swallow
from .hook import CODE, DATA, SETTINGS, SETTINGS_ENDINGS, bytes_in

# Larger files, and longer lists of them, are the job's data.
LARGEST_FILE = 4 << 20
_MOST_OF_A_KIND = 16
_MOST_WORDS = 2000  # of one simple command that are looked at

_PYTHON = re.compile(r"python[\d.]*t?|nodewise|torchrun")
_SHELLS = {"bash", "sh", "dash", "zsh"}
_EDITORS = {"sed", "perl", "cp", "mv", "ln", "rm", "tee", "patch", "git", "rsync", "install"}
_GIT_UPDATES = {"pull", "checkout", "switch", "reset", "restore", "merge", "rebase", "apply"}
_OUTPUT_OPTION = re.compile(r">.*|&>>?|tee|touch|-o|--(out|output|log|save)([-_](file|path|to))?")
# Behind these, a Python may not get our PYTHONPATH, or may not see the folder that it names.
_ISOLATING = re.compile(
    r"docker|podman|apptainer|singularity|enroot|shifter|ssh|--container-image(=.*)?"
    r"|--export=(?!ALL).*|--ignore-environment"
)
_SHELL_LINE = re.compile(r"#! ?(?:/usr/bin/env )?(\S*\b(?:ba)?sh(?: -\w+)?)\n")


class NamedFile(NamedTuple):
    kind: str
    has_stand_in: bool  # Only a Python is known to read it, so a copy can take its place.


class ShellScript(NamedTuple):
    """A script that is the whole command."""

    shell: list[str]
    name: str
    arguments: list[str]
    text: str  # It refers to itself only as $0, which can name the original while a copy runs.


class CommandFiles:
    def __init__(
        self, command: Sequence[str], folder: Path, *, is_dependent: bool, exports_all: bool
    ) -> None:
        """A job that `is_dependent` waits for others, and its data may be what they are to make."""
        self.named: dict[Path, NamedFile] = {}
        self.outputs: set[Path] = set()
        self.obstacle = ""  # why its Pythons may not use a snapshot
        self.fetches_code = False  # It then means to run other code than is here now.
        self.script = _shell_script(command, folder)
        self.folder = folder
        self._is_dependent = is_dependent
        self._exports_all = exports_all
        self._scripts_read: set[Path] = set()
        self._made: set[str] = set()  # patterns for the settings that other programs than Python may write
        self._read_simple(list(command), in_script=False, is_argv=True)
        self._leave_out_data()

    def may_make(self, path: Path) -> bool:
        """Whether the job's shell, or a job that it waits for, may write these settings, which it does not name."""
        is_a_result = path.suffix == ".json" or path.parent == self.folder
        if path in self.outputs or (self._is_dependent and is_a_result):
            return True
        return any(fnmatchcase(str(path), pattern) for pattern in self._made)

    def _read_text(self, text: str, in_script: bool) -> None:
        for words in _simple_commands(text):
            self._read_simple(words, in_script, is_argv=False)

    def _read_simple(self, words: list[str], in_script: bool, is_argv: bool) -> None:
        words = words[:_MOST_WORDS]
        self.obstacle = self.obstacle or _obstacle_in(words, is_argv)
        if "srun" in words and not self._exports_all:
            self.obstacle = self.obstacle or "--export keeps srun from passing PYTHONPATH on"
        if words[:1] == ["git"] and _GIT_UPDATES.intersection(words):
            self.fetches_code = True
        python_from = self._start_of_python(words)
        is_map = any(pair == ("nodewise", "map") for pair in _pairs(words))
        names_a_shell = any(os.path.basename(word) in _SHELLS for word in words)
        is_editor = bool(words) and os.path.basename(words[0]) in _EDITORS
        for place, (before, word) in enumerate(_pairs(words)):
            is_shell_text = (names_a_shell and re.fullmatch(r"-\w*c", before)) or (is_map and " " in word)
            if is_shell_text:
                self._read_text(word, in_script)
            is_for_python = place >= python_from and before != "<" and not is_map
            for option, name in (before, word), word.partition("=")[::2]:
                is_output = bool(_OUTPUT_OPTION.fullmatch(option))
                if is_output or not is_for_python:
                    self._note_made(name, is_written=is_output or is_editor)
                if is_output:
                    self.outputs.add(self._path(name))
                else:
                    self._note(name, is_for_python, is_editor, in_script)

    def _note_made(self, name: str, *, is_written: bool) -> None:
        """As in `sed -i s/a/b/ conf/$MODEL.yaml`, or `cp -r new/. conf`."""
        pattern = re.sub(r"\$\{[^}]*\}|\$\w*", "*", name)
        if name.endswith(SETTINGS_ENDINGS):
            self._made.add(pattern if pattern.startswith("*") else str(self._path(pattern)))
        elif is_written and self._path(name) != self.folder:
            self._made.add(f"{self._path(name)}/*")

    def _start_of_python(self, words: list[str]) -> int:
        """The place of the first word that is a Python program. Wrappers such as `srun` and `time` come before."""
        for place, word in enumerate(words):
            if _PYTHON.fullmatch(os.path.basename(word)):
                return place
            if self._is_shell_file(word):
                break
            with swallow(ValueError):
                program = shutil.which(self.folder / word if "/" in word else word)
                if program and _has_python_line(bytes_in(program, 300) or b""):
                    return place
        return len(words)

    def _is_shell_file(self, word: str) -> bool:
        content = self._small_file(self._path(word))
        return content is not None and _is_shell(word, content)

    def _note(self, name: str, is_for_python: bool, is_for_editor: bool, in_script: bool) -> None:
        path = self._path(name)
        content = self._small_file(path)
        # A program may differ from node to node, and a database is there for other jobs to change.
        if content is None or content.startswith((b"\x7fELF", b"SQLite format 3\0")):
            return
        if name.endswith(".py") or _has_python_line(content):
            named = NamedFile(CODE, not is_for_editor)
        elif _is_shell(name, content):
            named = NamedFile(CODE, False)
            self._read_script(path, content)
        elif name.endswith(SETTINGS_ENDINGS) and not (self._is_dependent and name.endswith(".json")):
            named = NamedFile(SETTINGS, is_for_python)
        elif self._is_dependent or (in_script and not is_for_python) or _is_private(path):
            self.outputs.add(path)
            return
        else:
            named = NamedFile(DATA, is_for_python and b"\0" not in content)
        if path not in self.named or not named.has_stand_in:
            self.named[path] = named

    def _read_script(self, path: Path, content: bytes) -> None:
        is_own = path.is_relative_to(self.folder) or not self._scripts_read
        if is_own and path not in self._scripts_read and len(self._scripts_read) < _MOST_OF_A_KIND:
            self._scripts_read.add(path)
            self._read_text(os.fsdecode(content), in_script=True)

    def _leave_out_data(self) -> None:
        for kind in SETTINGS, DATA:
            paths = [path for path, named in self.named.items() if named.kind == kind]
            if len(paths) > _MOST_OF_A_KIND:
                self.outputs.update(paths)
        self.named = {path: named for path, named in self.named.items() if path not in self.outputs}

    def _path(self, name: str) -> Path:
        path = self.folder / name
        if ".." in path.parts and "\0" not in name:  # A link may come before the dots.
            return Path(os.path.realpath(path.parent), path.name)
        return path

    def _small_file(self, path: Path) -> bytes | None:
        with swallow(OSError, ValueError):
            facts = path.stat()
            is_of_the_system = path.parts[1:2] in (("proc",), ("sys",), ("etc",), ("usr",), ("bin",))
            is_in_project = path.is_relative_to(self.folder)
            is_small = stat.S_ISREG(facts.st_mode) and facts.st_size <= LARGEST_FILE
            if is_small and (is_in_project or not is_of_the_system):
                return bytes_in(str(path))
        return None


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each word, after the one before it."""
    return zip(["", *words], words, strict=False)


def _simple_commands(text: str) -> Iterator[list[str]]:
    """As far as they can be told without running a shell. Redirections stay among the words."""
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words: list[str] = []
        with swallow(ValueError):  # A quote may go on in the next line.
            for word in lexer:
                if re.fullmatch(r"[;&|()]+|then|do|else|\{", word):
                    yield words
                    words = []
                else:
                    words.append(word)
        yield words


def _obstacle_in(words: list[str], is_argv: bool) -> str:
    """An assignment to PYTHONPATH that is a word of the job's own command is none, because `taking` extends it."""
    for before, word in _pairs(words):
        is_replaced = word.startswith("PYTHONPATH=") and not re.search(r"\$\{?PYTHONPATH", word)
        if (is_replaced and not is_argv) or (word == "PYTHONPATH" and before in ("unset", "-u")):
            return "the command replaces PYTHONPATH"
        if _ISOLATING.fullmatch(word) or (before, word) == ("env", "-i"):
            return f"the command uses {word.partition('=')[0]}"
    for place, word in enumerate(words):
        if os.path.basename(word).startswith("python"):
            for flag in words[place + 1 :]:
                if not re.fullmatch(r"-[bBdEiIOPqsSuv]+", flag):
                    break
                if set(flag) & set("EIS"):
                    return f"the command uses python {flag}"
    return ""


def _has_python_line(content: bytes) -> bool:
    """pip writes the second form where the interpreter's path is long."""
    return bool(re.match(rb"#!.*python|#!/bin/sh\n'''exec' .*python", content))


def _is_shell(name: str, content: bytes) -> bool:
    return name.endswith(".sh") or bool(re.match(rb"#!.*\b(ba|da|z)?sh\b", content[:200]))


def _is_private(path: Path) -> bool:
    """Keys and tokens are kept like this. They are not to be copied, and a job needs the latest."""
    with swallow(OSError):
        return not path.stat().st_mode & 0o077
    return False


def _shell_script(command: Sequence[str], folder: Path) -> ShellScript | None:
    if not command:
        return None
    names_shell = os.path.basename(command[0]) in ("bash", "sh") and len(command) > 1
    name, *arguments = command[1:] if names_shell else command
    if not (names_shell or "/" in name) or not os.path.isfile(folder / name):
        return None
    content = bytes_in(str(folder / name), LARGEST_FILE + 1)
    if content is None or len(content) > LARGEST_FILE:
        return None
    text = re.sub(r"(\$\{?)BASH_SOURCE\b(?:\[0\])?(?!\[)", r"\g<1>0", os.fsdecode(content))
    first_line = _SHELL_LINE.match(text)
    if "BASH_SOURCE" in text or _has_python_line(content):
        return None
    if names_shell:
        return ShellScript([command[0]], name, arguments, text)
    return ShellScript(first_line[1].split(), name, arguments, text) if first_line else None
