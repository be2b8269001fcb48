"""Digests of code, in which comments, docstrings, layout and line numbers do not count."""

import __future__

import ast
import functools
import importlib.util
import linecache
import os
import sys
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from types import CodeType
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base.debug import swallow
from ..journal.keys import encode

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_MEANINGLESS = {"annotation", "returns", "kind", "type_comment", "type_ignores", "ctx"}
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_LIBRARIES = os.path.dirname(os.__file__) + os.sep, os.path.abspath(f"{__file__}/../../..") + os.sep


def is_library_file(path: str) -> bool:
    """Whether it belongs to Python, to an installed package or to nodewise. An editable install is the user's."""
    return path.startswith(_LIBRARIES) or not {"site-packages", "dist-packages"}.isdisjoint(
        path.split(os.sep)
    )


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of all the functions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def bytecode_digest(code: CodeType) -> str:
    """It needs no source, but it can vary with the layout and with Python's release."""

    def fields(part: Any) -> Any:
        if not isinstance(part, CodeType):
            return repr(part)
        names = part.co_names, part.co_varnames, part.co_freevars, part.co_cellvars
        signature = part.co_argcount, part.co_kwonlyargcount, part.co_flags & 0x3AC  # stars, yield and async
        return part.co_code, part.co_exceptiontable, part.co_consts, names, signature

    return xxh3_64_hexdigest(encode(code, fields))


def _tree_digest(tree: Any) -> str:
    """Unlike `ast.dump`, it leaves out empty fields, which newer releases of Python add."""
    words, stack = [], [tree]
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
        self._imported = [
            node
            for node in tree.body
            if not (isinstance(node, ast.If) and "'__main__'" in ast.dump(node.test))
        ]
        self._compiled: dict[tuple[int, int, int], list[CodeType]] = {}

    def function(self, code: CodeType) -> str | None:
        """The digest of a function's syntax, or None if this text does not compile to that code any more."""
        wanted, flags = bytecode_digest(code), code.co_flags & _LAZY_ANNOTATIONS
        # A notebook compiles each statement alone, which can give other bytecode.
        for start, stop in [(0, len(self._all)), *((at, at + 1) for at in range(len(self._all)))]:
            for candidate in self._compile(start, stop, flags):
                if candidate.co_name == code.co_name and bytecode_digest(candidate) == wanted:
                    return self._syntax(candidate)
        return None

    def _compile(self, start: int, stop: int, flags: int) -> list[CodeType]:
        if (start, stop, flags) not in self._compiled:
            codes = self._compiled[start, stop, flags] = []
            with warnings.catch_warnings(action="ignore"), swallow(SyntaxError, RecursionError):
                module = ast.Module(self._all[start:stop], [])
                codes += nested(compile(module, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True))
        return self._compiled[start, stop, flags]

    def _syntax(self, code: CodeType) -> str | None:
        line, found = code.co_firstlineno, []
        statement = [node for node in self._all if (node.end_lineno or 0) >= line >= _first_line(node)]
        for node in ast.walk(ast.Module(statement, [])):
            if isinstance(node, _FUNCTIONS) and (_first_line(node), getattr(node, "name", "<lambda>")) == (
                line,
                code.co_name,
            ):
                found.append([type(node).__name__, node.args, node.body])
        if len(found) > 1:  # lambdas that share a line
            found.append([bytecode_digest(code)])
        return _tree_digest(found) if found else None

    def definition(self, name: str) -> str:
        """The digest of the top-level statements that give this name its value."""
        return _tree_digest([node for node, names in self._bindings if name in names])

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
        for node in ast.walk(ast.Module(self._all, [])):
            if isinstance(node, ast.Import):
                yield from ((alias.name, 0, ()) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module or "", node.level, [alias.name for alias in node.names]

    @functools.cached_property
    def uses_sets(self) -> bool:
        return any(
            isinstance(node, ast.Set | ast.SetComp) or getattr(node, "id", None) in ("set", "frozenset")
            for node in ast.walk(ast.Module(self._all, []))
        )


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def read(path: str) -> Source | None:
    try:
        with tokenize.open(path) as file:
            return _parsed(file.read())
    except (OSError, SyntaxError, ValueError):
        return _parsed("".join(linecache.getlines(path)))  # where a notebook keeps its cells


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
    for member in ["", *members]:
        parts, where = list(filter(None, [*name.split("."), member])), [folder] if level else [*roots, folder]
        for depth, part in enumerate(parts):
            spec = None
            with swallow(ImportError, ValueError):
                if not depth and not level and part not in sys.stdlib_module_names:
                    spec = importlib.util.find_spec(part)
                spec = spec or PathFinder.find_spec(part, where)
            if not spec or (spec.origin and is_library_file(spec.origin)):
                break
            if (path := spec.origin) and path not in seen and (source := read(path)):
                seen.add(path)
                yield ".".join(parts[: depth + 1]), source
                for statement in source.imports():
                    yield from imported_files(*statement, path, seen, roots)
            where = list(spec.submodule_search_locations or ())
