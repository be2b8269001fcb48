"""Takes what may be a secret out of text that is stored or shown, such as an error that quotes a URL.

Nobody can tell every secret from other text. So this is a second defence, for text that must be kept because it
explains a failure. Values that need not be kept are never stored in the first place.
"""

import dataclasses
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import ModuleType

_SECRET_NAME = re.compile(
    "SECRET|TOKEN(?!IZ)|PASSW|CREDENTIAL|JWT|(?<![A-Z])KEY|APIKEY|AUTH(?!OR(?!IZ))", re.IGNORECASE
)
_SHORTEST = 6  # shorter values are switches, such as USE_TOKEN=false
_SHORTEST_VALUE = 12  # shorter settings are mostly labels, such as a model's name
_PATH = re.compile(r"^(?:/|~/|\.\.?/)|^[^\s:]*\.[a-z][a-z0-9]{0,10}$")
_SHORTEST_CODE, _LONGEST = 10, 10_000
_WORD = re.compile(r"""[^\s=,;:|&?<>()\[\]{}`'"@]+""")
# Such as `token=abc`, `--password abc` and `Authorization: Bearer abc`.
_NAMED_WORD = re.compile(
    r"""(?<![\w-])(?=(--?[\w-]+ +|[\w-]+['"]?[=:] *)['"]?(?:Bearer |Basic )?([^\s&;,'"]+))"""
)
# In data, a name such as `key` or `tokens` is innocent. A name must end in one of these to mark a secret there.
_SURE_NAMES = "password", "passwd", "secret", "token", "signature", "authorization", "key"
_SURELY_NAMED = re.compile(
    r"""(password|passwd|secret|token|signature|authorization|(?:api|access|secret|private)[_-]?key)"""
    r"""(?:['"]?[=:] *| +|', ')(?:b?['"](?:bearer |basic )?([^'"\n]+)|(?:bearer |basic )?([^\s&;,'"]+))"""
)
_MOST_PARTS, _MOST_MEMBERS = 1000, 200


def without_secrets(text: str, env: Mapping[str, str], secrets: Iterable[str] = ()) -> str:
    """With `***` for each of `secrets`, for the values of secret variables, and for the user and password in a URL."""
    for secret in sorted({*secret_variables(env).values(), *secrets}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"(?<=://)[^\s/]{0,1000}@", "***@", text)


def secret_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if _is_named_secret(name, value)}


def secrets_in(name: str, setting: object) -> set[str]:
    """The text in a setting that has a secret's name, and the words in it that look like a generated code."""
    found: set[str] = set()
    for own_name, text in _texts(name, setting):
        if _is_named_secret(own_name, text):
            found.add(text)
        found.update(word for before, word in _NAMED_WORD.findall(text) if _is_named_secret(before, word))
        found.update(filter(_is_code, _WORD.findall(text)))
    return {text for text in found if not os.path.exists(text)}


def secrets_in_data(text: str) -> set[str]:
    """The values in such as `{'api_key': 'abc'}`, `Login(password='abc')` and `https://host/?token=abc`."""
    lower = text.lower() if text.isascii() else text.encode("ascii", "replace").decode().lower()
    if not any(name in lower for name in _SURE_NAMES):
        return set()
    found = set()
    for match in _SURELY_NAMED.finditer(lower):
        value = text[slice(*match.span(2 if match[2] else 3))]
        is_password = match[1].startswith("passw") and text[match.end(1)] != " " and len(value) >= _SHORTEST
        if (is_password or _looks_generated(value)) and not _PATH.search(value):
            found.add(value)
    return found


def _looks_generated(value: str) -> bool:
    is_mixed = re.search("[0-9]", value) or len(re.findall("[a-z][A-Z]", value)) > 2
    return bool(is_mixed and len(value) >= _SHORTEST_CODE and " " not in value and not value.isdecimal())


def values_in(setting: object) -> set[str]:
    """The text in a setting that is long enough to be a secret under any name. Paths are left, to explain errors."""
    texts = {text.strip() for _, text in _texts("", setting)}
    long = {text for text in texts if len(text) >= _SHORTEST_VALUE}
    return {text for text in long if not _PATH.search(text) and not os.path.exists(text)}


def _is_named_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST and bool(_SECRET_NAME.search(name))


def _is_code(word: str) -> bool:
    """Whether it mixes letters and digits, and is neither a path nor a file's name."""
    if len(word) < _SHORTEST_CODE or "/" in word or re.search(r"\.\w{1,8}$", word):
        return False
    return bool(re.search("[0-9]", word) and re.search("[A-Za-z]{2}|[A-DF-Za-df-z]", word))


def _texts(name: str, setting: object) -> Iterator[tuple[str, str]]:
    """Each piece of text near the top of a value, with the nearest name. Large containers are taken for data."""
    waiting = deque([(name, setting)])
    for _ in range(_MOST_PARTS):
        if not waiting:
            return
        name, part = waiting.popleft()
        if isinstance(part, bytes) and len(part) <= _LONGEST:
            part = part.decode(errors="replace")
        if isinstance(part, str):
            if len(part) <= _LONGEST:
                yield name, part
        elif isinstance(part, dict):
            waiting.extend((str(key), value) for key, value in islice(part.items(), _MOST_MEMBERS))
        elif isinstance(part, list | tuple):
            if len(part) <= _MOST_MEMBERS:
                waiting.extend((name, member) for member in part)
        elif dataclasses.is_dataclass(part):
            waiting.extend(
                (field.name, getattr(part, field.name, None)) for field in dataclasses.fields(part)
            )
        elif type(part).__dictoffset__ and not callable(part) and not isinstance(part, ModuleType):
            waiting.append((name, vars(part)))
