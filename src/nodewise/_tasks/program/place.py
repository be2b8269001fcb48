"""Which of a module's values say where its process runs, as `DEVICE = "cuda" if ... else "cpu"` does.

The caller's would be wrong in a worker, which therefore keeps the one from its own import.
"""

import functools
import linecache
import os
import re
import sys

from ..fingerprint import source
from .user_modules import UserModule, loaded, script_text

_CALLS = re.compile(
    "is_available|device_count|current_(device|accelerator)|is_bf16_supported|get_device_(name|capability)|"
    "gethostname|getfqdn|uname|getpid|(process_)?cpu_count|sched_getaffinity|get_num_threads|gettempdir"
)
_VARIABLES = re.compile(
    r"(SLURM|PBS|LSB)_\w+|\w+_VISIBLE_DEVICES|\w+_NUM_THREADS|TMPDIR|HOSTNAME|(LOCAL_)?RANK"
)
_SIMPLE = str, int, float, tuple, os.PathLike, type(None)


def describes_the_place(module: UserModule, name: str, value: object) -> bool:
    """Only a value that cannot change, and that no other code assigns, is known to be what the import made it."""
    is_simple = isinstance(value, _SIMPLE) or type(value).__name__ in ("device", "dtype")
    return is_simple and _is_computed_from_place(module, name) and not _is_assigned_elsewhere(name)


@functools.lru_cache(4096)
def _is_computed_from_place(module: UserModule, name: str) -> bool:
    waiting = [(module, name)]
    seen = set(waiting)
    while waiting:
        module, name = waiting.pop()
        text = _source_of(module)
        words = text.words_behind(name) if text else set()
        if any(map(_CALLS.fullmatch, words)) or any(map(_VARIABLES.fullmatch, words)):
            return True
        following = {(module, word) for word in words} | _in_other_modules(module, words | {name})
        waiting += following - seen
        seen |= following
    return False


def _in_other_modules(module: UserModule, words: set[str]) -> set[tuple[UserModule, str]]:
    """Where these names come from, if the module has them from another of the user's."""
    namespace = vars(sys.modules[module.spec.name])
    found = set()
    for name, other in loaded().items():
        theirs = vars(sys.modules[name])
        is_named = any(namespace.get(word) is sys.modules[name] for word in words)
        for word in words & theirs.keys():
            if is_named or (word in namespace and namespace[word] is theirs[word]):
                found.add((other, word))
    return found


@functools.lru_cache(256)
def _source_of(module: UserModule) -> source.Source | None:
    return source.read(module.sent.path)


def _is_assigned_elsewhere(name: str) -> bool:
    paths = [module.sent.path for module in loaded().values() if name in source.names_in(module.code)]
    texts = ["".join(linecache.getlines(path)) for path in paths]
    texts.append(script_text())
    word = re.escape(name)
    assignment = re.compile(rf"""\.{word}\s*[-+*/]?=(?!=)|\bglobal\b.*\b{word}\b|setattr\(.*['"]{word}['"]""")
    return any(map(assignment.search, texts))
