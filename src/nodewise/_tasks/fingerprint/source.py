"""Digests of code, in which comments, docstrings, layout and line numbers do not count."""

import __future__

import ast
import dis
import functools
import importlib.util
import inspect
import io
import itertools
import linecache
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base.debug import swallow
from ..._base.libraries import is_library_file
from ..journal.keys import encode

IMPORTS_BY_NAME = {"import_module", "__import__"}

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_MEANINGLESS = {"annotation", "returns", "kind", "type_comment", "type_ignores", "ctx"}
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
# These flags of a function's code say whether it has *args or **kwargs, yields, or is async.
_KIND_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ITERABLE_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of all the functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and the attributes that it names, also in the functions within it."""
    return frozenset(name for inner in nested(code) for name in inner.co_names)


@functools.lru_cache(4096)
def imports_in(code: CodeType, package: str) -> tuple[str, ...]:
    """What its import statements may import, with the packages on the way. Some are no modules, but names in one."""
    found: dict[str, None] = {}
    for inner in nested(code):
        if dis.opmap["IMPORT_NAME"] not in inner.co_code[::2]:
            continue
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            with swallow(ImportError):  # A relative import may have no package.
                parts = importlib.util.resolve_name("." * level.argval + step.argval, package).split(".")
                names = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
                names += [f"{names[-1]}.{member}" for member in members.argval or ()]
                found |= dict.fromkeys(names)
    return tuple(found)


def bytecode_digest(code: CodeType) -> str:
    """It needs no source, but it can vary with the layout and with Python's release."""

    def fields(part: Any) -> Any:
        if not isinstance(part, CodeType):
            return repr(part)
        names = part.co_names, part.co_varnames, part.co_freevars, part.co_cellvars
        signature = part.co_argcount, part.co_kwonlyargcount, part.co_flags & _KIND_FLAGS
        return part.co_code, part.co_exceptiontable, part.co_consts, names, signature

    return xxh3_64_hexdigest(encode(code, fields))


def _tree_digest(tree: Any) -> str:
    """Unlike `ast.dump`, it leaves out empty fields, which newer releases of Python add."""
    words = []
    stack = [tree]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            kept = [part for part in node if not _is_remark(part)]
            words.append(f"[{len(kept)}")
            stack += kept
        elif isinstance(node, ast.Constant):
            words.append(hex(node.value) if type(node.value) is int else ascii(node.value))
        elif isinstance(node, ast.AST):
            fields = [name for name in node._fields if name not in _MEANINGLESS and getattr(node, name, None)]
            words.append(f"{type(node).__name__}{fields}")
            stack += [getattr(node, name) for name in fields]
        else:
            words.append(ascii(node))
    return xxh3_64_hexdigest("\n".join(words).encode())


def _is_remark(node: object) -> bool:
    """A docstring, or another statement that does nothing."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


class Source:
    """A file, or a notebook's cell, as it is now."""

    def __init__(self, text: str) -> None:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
        self._all = tree.body
        # A module that is imported never runs its `__main__` block.
        self._imported = [node for node in tree.body if not _is_main_block(node)]
        self._compiled: dict[tuple[int, int, int], list[CodeType]] = {}

    def function(self, code: CodeType) -> str | None:
        """The digest of a function's syntax, or None if this text does not compile to that code any more."""
        wanted = bytecode_digest(code)
        flags = code.co_flags & _LAZY_ANNOTATIONS
        whole = 0, len(self._all)
        # A notebook compiles each statement alone, which can give other bytecode.
        single_statements = [(at, at + 1) for at in range(len(self._all))]
        for start, stop in [whole, *single_statements]:
            for candidate in self._compile(start, stop, flags):
                if candidate.co_name == code.co_name and bytecode_digest(candidate) == wanted:
                    return self._syntax(candidate)
        return None

    def _compile(self, start: int, stop: int, flags: int) -> list[CodeType]:
        """All the code that these statements give. There is none if they do not compile."""
        key = start, stop, flags
        if key not in self._compiled:
            self._compiled[key] = []
            module = ast.Module(self._all[start:stop], [])
            with warnings.catch_warnings(action="ignore"), swallow(SyntaxError, RecursionError):
                code = compile(module, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
                self._compiled[key] = list(nested(code))
        return self._compiled[key]

    def _syntax(self, code: CodeType) -> str | None:
        line = code.co_firstlineno
        statements = [node for node in self._all if _first_line(node) <= line <= (node.end_lineno or 0)]
        found = []
        for node in ast.walk(ast.Module(statements, [])):
            if not isinstance(node, _FUNCTIONS):
                continue
            if _first_line(node) == line and getattr(node, "name", "<lambda>") == code.co_name:
                found.append([type(node).__name__, node.args, node.body])
        if len(found) > 1:  # Lambdas that share a line are told apart by their bytecode.
            found.append([bytecode_digest(code)])
        return _tree_digest(found) if found else None

    def definition(self, name: str) -> str:
        """The digest of the top-level statements that give this name its value."""
        return _tree_digest([node for node, names in self._bindings if name in names])

    def words_behind(self, name: str) -> set[str]:
        """The names, attributes and texts in the top-level statements that give this name its value."""
        return words_in([node for node, names in self._bindings if name in names])

    def words(self) -> set[str]:
        return words_in(self._all)

    def nodes(self) -> Iterator[ast.AST]:
        return ast.walk(ast.Module(self._all, []))

    @functools.cached_property
    def _bindings(self) -> list[tuple[ast.stmt, set[str]]]:
        def bound(node: ast.AST) -> Iterator[str]:
            if isinstance(node, _DEFINITIONS):
                yield node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
            else:
                for child in ast.iter_child_nodes(node):
                    yield from bound(child)

        return [(node, set(bound(node))) for node in self._imported]

    def whole(self, as_script: bool = False) -> str:
        return _tree_digest(self._all if as_script else self._imported)

    def imports(self) -> Iterator[tuple[str, int, Sequence[str]]]:
        """The name, level and imported names of each import statement."""
        for node in self.nodes():
            if isinstance(node, ast.Import):
                yield from ((alias.name, 0, ()) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module or "", node.level, [alias.name for alias in node.names]

    @functools.cached_property
    def uses_sets(self) -> bool:
        return any(
            isinstance(node, ast.Set | ast.SetComp) or getattr(node, "id", None) in ("set", "frozenset")
            for node in self.nodes()
        )


def words_in(trees: Sequence[ast.AST]) -> set[str]:
    words = set()
    for node in itertools.chain.from_iterable(map(ast.walk, trees)):
        word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
        if isinstance(word, str):
            words.add(word)
    return words


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "'__main__'" in ast.dump(node.test)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def read(path: str) -> Source | None:
    try:
        with io.open_code(os.path.abspath(path)) as file:  # Under a snapshot, this gives the code that runs.
            return _parsed(importlib.util.decode_source(file.read()))
    except (OSError, SyntaxError, ValueError):
        return _parsed("".join(linecache.getlines(path)))  # A notebook keeps its cells there.


@functools.lru_cache(64)
def _parsed(text: str) -> Source | None:
    try:
        return Source(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def imported_files(
    name: str, level: int, members: Sequence[str], importer: str, seen: set[str], roots: Sequence[str] = ()
) -> Iterator[tuple[str, Source]]:
    """The user's modules that this import in the file `importer` would run, and those that they import.

    Nothing is imported, because a module that is imported inside a task may be too heavy for the caller.
    `roots` are the folders that a script has on its path, and we do not.
    """
    folder = os.path.normpath(os.path.join(importer, *[".."] * max(1, level)))
    folders = [folder] if level else [*roots, folder]
    # Each imported name may be a module too.
    for member in ["", *members]:
        parts = [part for part in [*name.split("."), member] if part]
        for module, path in _users_files(parts, folders, is_relative=bool(level)):
            source = None if path in seen else read(path)
            if source:
                seen.add(path)
                yield module, source
                for statement in source.imports():
                    yield from imported_files(*statement, path, seen, roots)


def _users_files(parts: list[str], folders: list[str], is_relative: bool) -> Iterator[tuple[str, str]]:
    """The name and the file of each package along a dotted name, and of its module, as far as they are the user's."""
    for depth, part in enumerate(parts):
        spec = find_spec(part, folders, is_top_level=depth == 0 and not is_relative)
        if not spec or (spec.origin and is_library_file(spec.origin)):
            return
        if spec.origin:
            yield ".".join(parts[: depth + 1]), spec.origin
        folders = list(spec.submodule_search_locations or ())


def find_spec(name: str, folders: list[str], is_top_level: bool) -> ModuleSpec | None:
    with swallow(ImportError, ValueError):
        if is_top_level and name not in sys.stdlib_module_names:
            spec = importlib.util.find_spec(name)
            if spec:
                return spec
        return PathFinder.find_spec(name, folders)
    return None
