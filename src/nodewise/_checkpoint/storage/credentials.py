"""Keeps the passwords and tokens of a URL out of everything that is shown or stored."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

# A password may hold a slash or an @, so after `user:` it reaches to the last @. `host:22/a@b` has a port instead.
_LOGIN = re.compile(r"(?<=://)([^/:@]*:(?![0-9]*/).*|[^/]*)@")
_URL = re.compile(r"[\w+-]+://\S+")
_SECRET_NAME = re.compile(r"secret|token|pass|key|credential|connection|auth", re.IGNORECASE)
_SHORTEST = 6  # a setting such as `true` is no secret, and hiding it would garble the text


def has_login(url: str) -> bool:
    return bool(_LOGIN.search(url))


def shown(url: str) -> str:
    """Without a user, a password or a query, which may hold a signature."""
    return _LOGIN.sub("", url).partition("?")[0]


def hidden(text: str, url: str, options: Mapping[str, object]) -> str:
    """What a library said, without the secrets of a URL, of its storage options and of the environment."""
    settings = [*_named_secrets(options), *_named_secrets(os.environ)]
    secrets = {*_secrets_in(url), *(value for value in settings if len(value) >= _SHORTEST)}
    text = _URL.sub(lambda found: shown(found[0]), text.replace(url, shown(url)))
    for secret in sorted(filter(None, secrets | set(map(unquote, secrets))), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _secrets_in(url: str) -> Iterator[str]:
    for login in _LOGIN.findall(url):
        password = login.partition(":")[2] or login  # a user with no password may be a token
        yield password
        yield from re.split(r"[/?#@]", password)  # a parser may cut it at these, and quote a piece
    for pair in _LOGIN.sub("", url).partition("?")[2].split("&"):
        if len(value := pair.split("=", 1)[-1]) >= _SHORTEST:
            yield value


def _named_secrets(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _named_secrets(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield value
