"""Which of a function's values are new at each start of the program, as a time or a random name is.

A requeued job would never finish if these made the results of its earlier attempts stale. A value is taken for one
only if the code that makes it names the clock, chance or the job, and only while the program and its
settings files stay as they are.
"""

import re
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from ..journal.staleness import Renewed
from . import settings_files
from .source import Source
from .values import is_users

_NEW_EACH_TIME = re.compile(
    r"time(_ns)?|monotonic|perf_counter|strftime|ctime|(utc)?now|today|uuid[147]|token_\w+|urandom|generate_id|"
    r"random|Random|RandomState|default_rng|rand(n|int|perm|range|bytes)?|getrandbits|choices?|"
    r"mk[ds]temp|gettempdir|(Named)?Temporary\w+|getpid|gethostname|getfqdn|uname|"
    r"(SLURMD?|PBS|LSB)_\w+|TMPDIR|HOSTNAME|restart_count"
)


class Origin(NamedTuple):
    """A global variable."""

    namespace: dict[str, Any]
    name: str


def renewed(values: dict[str, Origin | None], read: Callable[[str], Source | None]) -> Renewed:
    """`values` has the names of a fingerprint's values. One with no origin may have been made anywhere."""
    frames = [frame.f_globals for frame, _ in traceback.walk_stack(None)]
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    paths = {each.get("__file__") or "" for each in [*frames, *modules] if is_users(each)}
    texts = {path: text for path in sorted(paths) if path.endswith(".py") and (text := read(path))}
    program = " ".join(sorted(text.whole(as_script=True) for text in texts.values()))
    is_anywhere = any(_has_such_word(text.words()) for text in texts.values())
    names = []
    for name, origin in values.items():
        text = read(origin.namespace.get("__file__") or "") if origin else None
        words = _behind(text, origin.name) if text and origin else set()
        if _has_such_word(words) or (is_anywhere and not words):
            names.append(name)
    return Renewed(names, xxh3_64_hexdigest(program.encode()), settings_files.digests(texts))


def _has_such_word(words: set[str]) -> bool:
    return any(map(_NEW_EACH_TIME.fullmatch, words))


def _behind(text: Source, name: str) -> set[str]:
    """The words in the statements that make this variable, and in those that make what they name."""
    words: set[str] = set()
    waiting = {name}
    while waiting:
        new = text.words_behind(waiting.pop()) - words
        words |= new
        waiting |= new
    return words
