"""Follows a function to all that it carries or reaches, and gives each part a name and a digest."""

import dataclasses
import dis
import enum
import functools
import inspect
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..._base.debug import swallow
from ..journal.staleness import Fingerprint
from . import source
from .renewed import Origin
from .values import Hasher, cell_values, is_users, is_users_code, unordered

Namespace = dict[str, Any]

_VARIABLE_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_GLOBALS"}
_DESCRIPTORS = FunctionType, staticmethod, classmethod, property
_HYDRAS_IMPORTS = {"instantiate", "get_class", "get_method", "get_object"}
_BOOKKEEPING = {"_abc_impl", "_is_protocol", "_generate_next_value_"}


def single_digests(parts: dict[str, list[str]]) -> dict[str, str]:
    """Of a part's digests, the one that fewest things change: that of the syntax, or that without a dict's order."""
    return {name: digests[0 if name.startswith("the code of ") else -1] for name, digests in parts.items()}


class Walk:
    """Names and digests are stored in journals, so a change to either makes recorded results stale."""

    def __init__(self, fn: Callable[..., Any], setup: Callable[..., Any] | None, skim: bool) -> None:
        self.fingerprint = Fingerprint({}, {})
        self.unknown: list[str] = []
        self.settings: list[tuple[str, Any]] = []
        self.origins: dict[str, Origin | None] = {}  # It has the name of each part that is a value.
        self._skim = skim
        self._hash = Hasher(self._refer, skim)
        self._read = functools.cache(lambda path: None if skim else source.read(path))
        self._waiting: deque[tuple[str, Any]] = deque()
        self._names: dict[int, str] = {}  # It has the name of each piece of code that was met, by id.
        self._met: list[Any] = []  # It holds that code, so that each id stays its own.
        self._taken: Counter[str] = Counter()
        self._variables: set[tuple[int, tuple[str, ...]]] = set()
        self._imported: set[str] = set()
        self._functions: list[FunctionType] = []
        self._module_namespaces: list[Namespace] = []
        self._docs: list[Any] = []
        self._reads_docs = False

        self._callable("the function", fn)
        self._callable("setup", setup)
        self._look_into_waiting()
        if self._reads_docs:
            self._value("a docstring", self._docs)
        if not skim:
            self._add_indirect_parts()

    def literals(self) -> list[str]:
        """The text in all the functions that were met, without their docstrings."""
        codes = [code for fn in self._functions for code in source.nested(fn.__code__)]
        constants = [each for code in codes for each in code.co_consts]
        in_tuples = [each for row in constants if type(row) is tuple for each in row]
        texts = {each for each in constants + in_tuples if isinstance(each, str)}
        return sorted(texts - {fn.__doc__ for fn in self._functions})

    def _look_into_waiting(self) -> None:
        while self._waiting:
            name, code = self._waiting.popleft()
            if isinstance(code, ModuleType):
                self._module(vars(code))
            elif isinstance(code, type):
                self._class(name, code)
            else:
                self._function(name, code)

    def _add_indirect_parts(self) -> None:
        """Code that is found at run time. Released journals lack these parts, so they are optional."""
        required = dict(self.fingerprint.parts)
        with_subclasses: set[int] = set()
        count = -1
        while count < len(self.fingerprint.parts):
            count = len(self.fingerprint.parts)
            names = {name for fn in self._functions for name in source.names_in(fn.__code__)}
            if "__subclasses__" in names:
                self._subclasses(with_subclasses)
            if names & (source.IMPORTS_BY_NAME | _HYDRAS_IMPORTS):
                self._all_modules(names)
            for namespace in list(self._module_namespaces):
                self._global(namespace, ("__getattr__",))
            for fn in list(self._functions):
                self._values_of_imports(fn)
            self._look_into_waiting()
        indirect = {name: digests for name, digests in self.fingerprint.parts.items() if name not in required}
        self.fingerprint = Fingerprint(required, self.fingerprint.files | single_digests(indirect))

    def _subclasses(self, done: set[int]) -> None:
        for kind in [code for code in self._met if isinstance(code, type) and id(code) not in done]:
            done.add(id(kind))
            self._value(f"the subclasses of {kind.__qualname__}", type.__subclasses__(kind))

    def _all_modules(self, names: set[str]) -> None:
        """Workers get these from the caller, so nobody sees a task open the one that it imports by name."""
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and _is_imported(vars(module)):
                text = self._read(module.__file__)
                if text:
                    self.fingerprint.files[f"the file of {name}"] = text.whole()
                if names & source.IMPORTS_BY_NAME:
                    for variable in sorted(vars(module).keys() if "getattr" in names else names):
                        if not variable.startswith("__"):
                            self._global(vars(module), (variable,))

    def _values_of_imports(self, fn: FunctionType) -> None:
        """A module that the function imports may be one that the caller has imported too, and has changed."""
        for name in source.imports_in(fn.__code__, fn.__globals__.get("__package__") or ""):
            namespace = getattr(sys.modules.get(name), "__dict__", {})
            if _is_imported(namespace):
                for variable in sorted(source.names_in(fn.__code__) & namespace.keys()):
                    if not isinstance(namespace[variable], ModuleType):
                        self._global(namespace, (variable,))

    def _unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name} (number {self._taken[name]})"

    def _refer(self, code: Any) -> str:
        """The name of one of the user's modules, classes or functions, which is looked into later."""
        if id(code) not in self._names:
            if isinstance(code, ModuleType):
                name = code.__name__
            elif isinstance(code, type):
                name = f"the class {_within(code.__module__, code.__qualname__)}"
            else:
                name = f"the code of {_within(code.__globals__.get('__name__'), code.__code__.co_qualname)}"
            name = self._unique(name)
            self._names[id(code)] = name
            self._met.append(code)
            self._waiting.append((name, code))
        return self._names[id(code)]

    def _value(self, name: str, value: Any, origin: Origin | None = None) -> list[str]:
        """Returns the part's digests, to which the caller may add."""
        name = self._unique(name)
        # As a setting it goes by its own name, without that of its function or module.
        own_name = name.partition(" in ")[0].rpartition(".")[2]
        self.settings.append((own_name, value))
        self.origins[name] = origin
        digests = [self._digest(value)]
        self.fingerprint.parts[name] = digests
        if self._hash.unknown:
            self.unknown.append(f"{name} (it is or holds a {self._hash.unknown[0]})")
            self._hash.unknown.clear()
        return digests

    def _digest(self, value: Any) -> str:
        return self._hash(value).hex()[:16]

    def _callable(self, role: str, fn: Any) -> None:
        """Takes apart what `map` was given, so that each piece is reported by its own name."""
        args: tuple[Any, ...] = ()
        keywords: Namespace = {}
        while type(fn) is functools.partial:
            args = fn.args + args
            keywords = fn.keywords | keywords
            fn = fn.func
        if args:
            for name, value in zip(_positional_names(fn, len(args)), args, strict=True):
                self._value(f"{role}'s argument {name}", value)
        for name in sorted(keywords):
            self._value(f"{role}'s argument {name}", keywords[name])
        owner = fn
        method = None
        if isinstance(fn, MethodType):
            owner = fn.__self__
            method = fn.__func__
        if _is_simple_object(owner):
            for name, value in sorted(vars(owner).items()):
                self._value(f"{type(owner).__name__}.{name}", value)
            fn = type(owner), method
        self._value(role, fn)

    def _function(self, name: str, fn: FunctionType) -> None:
        code = fn.__code__
        namespace = fn.__globals__
        self._docs.append(fn.__doc__)
        self._functions.append(fn)
        self._code(name, code)
        short = name.removeprefix("the code of ")
        for parameter, value in _defaults(fn):
            self._value(f"the default of {parameter} in {short}", value)
        for attribute, value in sorted(vars(fn).items()):
            self._value(f"{short}.{attribute}", value)

        cells = dict(cell_values(fn))
        for is_cell, path in dict.fromkeys(self._uses(code)):
            if not is_cell:
                self._global(namespace, path)
            elif path[0] in cells:
                self._variable(f"{{}} in {short}", cells, path)
        if "__class__" in cells:  # `super()` reads it without a load.
            self._refer(cells["__class__"])

    def _code(self, name: str, code: CodeType) -> None:
        text = self._read(code.co_filename)
        syntax = text.function(code) if text else None
        # Either digest is proof that the code is the same. The first needs the source, which may be gone.
        bytecode = source.bytecode_digest(code)
        self.fingerprint.parts[name] = [syntax, bytecode] if syntax else [bytecode]

    def _uses(self, code: CodeType) -> Iterator[tuple[bool, tuple[str, ...]]]:
        """Each variable that the code reads: whether it is in a closure, and its name with the attributes that follow.

        On its way it notes the code's imports, and whether it reads docstrings.
        """
        for inner in source.nested(code):
            steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
            for at, step in enumerate(steps):
                if step.opname in _VARIABLE_LOADS:
                    end = at + 1
                    while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                        end += 1
                    yield "DEREF" in step.opname, tuple(each.argval for each in steps[at:end])
                elif step.opname == "IMPORT_NAME" and not self._skim:
                    # The two steps before it load the level of the import, and the names that it takes.
                    level = steps[at - 2].argval
                    members = steps[at - 1].argval or ()
                    self._import(step.argval, level, members, inner.co_filename)
            names = set(inner.co_names)
            if names & {"__doc__", "getdoc"}:
                self._reads_docs = True

    def _import(self, name: str, level: int, members: Sequence[str], importer: str) -> None:
        for module, text in source.imported_files(name, level, members, importer, self._imported):
            self.fingerprint.parts[self._unique(f"the module {module}")] = [text.whole()]

    def _global(self, namespace: Namespace, path: tuple[str, ...]) -> None:
        if path[0] in ("globals", "eval", "exec") and _is_imported(namespace):
            self._module(namespace)
        known = path[0] in namespace and path[0] not in ("__file__", "__name__", "__builtins__")
        if known and (id(namespace), path) not in self._variables:
            self._variables.add((id(namespace), path))
            self._variable(_within(namespace.get("__name__"), "{}"), namespace, path)

    def _variable(self, pattern: str, holder: Namespace, path: tuple[str, ...]) -> None:
        """Of `args.size` only that attribute counts, and not the rest of `args`."""
        value = holder[path[0]]
        home = holder
        name_at_home = path[0]
        followed = [path[0]]
        for attribute in path[1:]:
            attributes = _own_attributes(value, attribute)
            if attribute not in attributes:
                break
            holder = attributes
            value = attributes[attribute]
            followed.append(attribute)
            if _is_imported(holder):
                home = holder
                name_at_home = attribute
        name = pattern.replace("{}", ".".join(followed))
        if self._taken[name] and (id(holder), (name,)) in self._variables:
            return
        self._variables.add((id(holder), (name,)))
        unknown = len(self.unknown)
        digests = self._value(name, value, Origin(home, name_at_home))
        if len(self.unknown) > unknown:
            self._on_disk(home, name_at_home)
        if type(value) is dict and holder.get("__file__"):
            digests += self._digests_without_order(value, followed[-1], holder["__file__"])

    def _digests_without_order(self, value: dict[Any, Any], name: str, file: str) -> list[str]:
        """A dict that was filled from a set is in the hash seed's order. In any other, the order may matter."""
        text = self._read(file)
        if not text or not text.uses_sets:
            return []
        members = unordered(value.items())
        if not members:
            return []
        return [self._digest((members, text.definition(name)))]

    def _on_disk(self, namespace: Namespace, name: str) -> None:
        """A value that cannot be read cannot be sent either. Workers make it by the statements that define it."""
        if not _is_imported(namespace):
            return
        text = self._read(namespace["__file__"])
        if text:
            self.fingerprint.files[f"{namespace['__name__']}.{name}"] = text.definition(name)

    def _module(self, namespace: Namespace) -> None:
        self._module_namespaces.append(namespace)
        for name in sorted(namespace):
            if not name.startswith("__"):
                self._global(namespace, (name,))

    def _class(self, name: str, kind: type) -> None:
        self._docs.append(kind.__doc__)
        members = dict(vars(kind))
        extra: list[Any] = [kind.__bases__, type(kind), members.get("__slots__")]
        if issubclass(kind, enum.Enum):
            extra.append([(key, member.value) for key, member in kind.__members__.items()])
            members = {key: value for key, value in members.items() if isinstance(value, _DESCRIPTORS)}
        if "__dataclass_fields__" in members and dataclasses.is_dataclass(kind):
            for field in dataclasses.fields(kind):
                extra.append((field.name, field.default, field.default_factory, field.init, field.compare))
        for key, field in members.get("__pydantic_fields__", {}).items():
            extra.append((key, field.default, field.default_factory, field.alias, field.metadata))
        self._value(f"{name}'s definition", extra)
        for key, value in sorted(members.items()):
            if key not in _BOOKKEEPING and (not key.startswith("__") or _is_written_by_user(key, value)):
                self._value(f"{name.removeprefix('the class ')}.{key}", value)


def _positional_names(fn: Any, count: int) -> list[str]:
    """The names of its first parameters. One whose name is not known has its number."""
    names = []
    with swallow(TypeError, ValueError):
        names = list(inspect.signature(fn).parameters)[:count]
    return names + [str(place + 1) for place in range(len(names), count)]


def _defaults(fn: FunctionType) -> list[tuple[str, Any]]:
    """Each parameter that has a default, with that value."""
    positional = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    # The defaults belong to the last parameters, so the two are paired from the end.
    pairs = list(zip(reversed(positional), reversed(fn.__defaults__ or ()), strict=False))
    return pairs + list((fn.__kwdefaults__ or {}).items())


def _within(module: object, name: str) -> str:
    name = name.replace(".<locals>", "")
    return name if module in (None, "__main__") else f"{module}.{name}"


def _is_imported(namespace: Namespace) -> bool:
    """Whether these are the globals of a module of the user's, and not those of the script."""
    return namespace.get("__name__") != "__main__" and bool(namespace.get("__file__")) and is_users(namespace)


def _is_simple_object(value: object) -> bool:
    """Whether it is an instance of the user's class whose whole state is its attributes."""
    kind = type(value)
    hooks = {"__getstate__", "__reduce__", "__reduce_ex__", "__slots__"}
    return kind.__bases__ == (object,) and is_users_code(kind) and hooks.isdisjoint(vars(kind))


def _own_attributes(value: Any, wanted: str) -> Namespace:
    """Where `value.wanted` is looked up, if it is plain data in an object or in a module of the user's."""
    if isinstance(value, ModuleType):
        return vars(value) if is_users_code(value) else {}
    shadowed = inspect.isdatadescriptor(getattr(type(value), wanted, None))
    has_dict = type(value).__dictoffset__ and not isinstance(value, type | FunctionType)
    return vars(value) if has_dict and not shadowed else {}


def _is_written_by_user(name: str, member: Any) -> bool:
    """Special methods that Python generates, as for a dataclass, vary with its release."""
    if not isinstance(member, _DESCRIPTORS):
        return False
    inner = inspect.unwrap(member) if callable(member) else getattr(member, "__func__", member)
    generated = "__create_fn__" in getattr(getattr(inner, "__code__", None), "co_qualname", "")
    return not generated and not name.startswith("__annotate")
