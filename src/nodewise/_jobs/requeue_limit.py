"""How often a job may be requeued. It is checked when the job is submitted, and applied when an attempt ends."""

from .._base.variables import Env, number

_DEFAULT = 100


def max_requeues(env: Env) -> int:
    limit = number(env, "NODEWISE_MAX_REQUEUES")
    return _DEFAULT if limit is None else limit
