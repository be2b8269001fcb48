"""Keeps the passwords and tokens of a URL out of everything that is shown or stored."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from ..._base.redaction import secrets_in, without_secrets

# A password may hold a slash or an @, so after `user:` it reaches to the last @. `host:22/a@b` has a port instead.
_LOGIN = re.compile(r"(?<=://)([^/:@]*:(?![0-9]*/).*|[^/]*)@")
_URL = re.compile(r"[\w+-]+://\S+")
_SHORTEST = 6  # a setting such as `true` is no secret, and hiding it would garble the text


def has_login(url: str) -> bool:
    return bool(_LOGIN.search(url))


def shown(url: str) -> str:
    """Without a user, a password or a query, which may hold a signature."""
    return _LOGIN.sub("", url).partition("?")[0]


def hidden(text: str, url: str, options: Mapping[str, object]) -> str:
    """What a library said, without the secrets of a URL, of its storage options and of the environment."""
    secrets = {*filter(None, _secrets_of(url)), *secrets_in("options", options)}
    text = _URL.sub(lambda found: shown(found[0]), text.replace(url, shown(url)))
    return without_secrets(text, os.environ, secrets | set(map(unquote, secrets)))


def _secrets_of(url: str) -> Iterator[str]:
    for login in _LOGIN.findall(url):
        password = login.partition(":")[2] or login  # a user with no password may be a token
        yield password
        yield from re.split(r"[/?#@]", password)  # a parser may cut it at these, and quote a piece
    for pair in _LOGIN.sub("", url).partition("?")[2].split("&"):
        if len(value := pair.split("=", 1)[-1]) >= _SHORTEST:
            yield value
