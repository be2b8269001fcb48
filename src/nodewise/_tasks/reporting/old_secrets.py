"""Takes secrets out of the notes of a journal that was written with no care for them.

Such a journal is known by the field `shown` in its header, which holds the values of its function's arguments.
"""

import re
from typing import Any

from ..._base.redaction import secrets_in, without_secrets
from ..journal.records import FAILURE, SLOW, WORKING

HYDRA_FUNCTION = "hydra_plugins.nodewise_launcher._run"

_HYDRA_ITEM = "a run of the sweep"
_ITEM_COLUMN = 2  # The rows of both kinds of note have the item there.


class OldSecrets:
    def __init__(self, function: dict[str, Any]) -> None:
        self._secrets = secrets_in("", function["shown"])
        # The items of a sweep were labelled with all their overrides.
        self._hides_items = function.get("name") == HYDRA_FUNCTION

    def remove_from(self, kind: int, facts: dict[str, Any]) -> None:
        if kind == FAILURE:
            _remove(self._secrets, facts)
        if not self._hides_items:
            return
        if kind == FAILURE:
            _remove(secrets_in("", facts["item"]), facts)
            facts["item"] = _HYDRA_ITEM
            facts["output"] = re.sub("(?<=with overrides: ).*", "***", facts["output"] or "")
        elif kind in (SLOW, WORKING):
            for row in [*facts["tasks"], *(facts["largest"] or ())]:
                row[_ITEM_COLUMN] = _HYDRA_ITEM


def _remove(secrets: set[str], failure: dict[str, Any]) -> None:
    for name in "error", "trace", "output":
        if failure[name]:
            failure[name] = without_secrets(failure[name], {}, secrets)
