"""The secret that a rank must prove to enter its job. Whoever enters can have a pickle loaded."""

import os

from ..._base.errors import NodewiseError
from ..._base.home import default_secret

REMEDY = (
    "Where nodes share no home, set NODEWISE_SECRET to one random value on every rank, as with "
    "`export NODEWISE_SECRET=$(openssl rand -hex 32)` before the launch. `nodewise submit` and `nodewise run` "
    "do that for you."
)


def job_secret() -> bytes:
    secret = os.fsencode(os.environ.get("NODEWISE_SECRET", "")) or default_secret()
    if not secret:
        raise NodewiseError(f"This rank has no secret, and no private folder in which to keep one. {REMEDY}")
    return secret
