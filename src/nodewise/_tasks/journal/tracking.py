"""What the caller knows of a function: its name, its fingerprint, and the settings that must stay secret."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from ..._base.debug import swallow
from ..._base.redaction import secret_variables, secrets_in, secrets_in_data, values_in, without_secrets
from ..failures import Failure
from ..reads.naming import likely_files
from .keys import argument_names, function_name, unwrap
from .staleness import Fingerprint, Renewed


class Tracker:
    """Tracks a Python function. `nodewise map` has a subclass for shell commands."""

    spelling = 'on_change="{}"'

    def __init__(
        self, fn: Callable[..., Any], setup: Callable[..., Any] | None, fingerprint: Fingerprint
    ) -> None:
        self.fn = fn
        self.setup = setup
        self.fingerprint = fingerprint
        _, args, keywords = unwrap(fn)
        # Each setting has a name and a value. The values are never stored, and serve to be taken out of what is.
        self.settings: list[tuple[str, Any]] = [("", (args, keywords))]
        self.literals: list[str] = []  # These are the pieces of text in the code.
        self.hidden: set[str] = set()  # This text is taken out whatever it looks like.
        self.renewed: Renewed | None = None  # Only a job needs it.
        # It gives a name and a digest for each class and function that an item brings along.
        self.item_code: Callable[[Any], dict[str, str]] = lambda item: {}

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"name": function_name(self.fn), "given": argument_names(self.fn)}
        if self.renewed:
            facts["program"] = self.renewed.program
            facts["settings_files"] = self.renewed.settings_files
        return facts

    def redacted(self, text: str, item: str = "") -> str:
        """A task's error or output, without the secrets that it may quote from the settings, variables or item."""
        return without_secrets(text, self._variables, self.secrets | secrets_in_data(item))

    def redacted_item(self, text: str) -> str:
        """An item is shown as it is, so that the user can find it, but for what is certainly a secret."""
        return without_secrets(text, self._variables, secrets_in_data(text))

    @functools.cached_property
    def _variables(self) -> dict[str, str]:
        return secret_variables(os.environ)

    @functools.cached_property
    def secrets(self) -> set[str]:
        found = set(self.hidden)
        for name, value in self.settings:
            with swallow(Exception):  # A user's object may refuse to be looked into.
                found |= secrets_in(name, value) | values_in(value)
        return found

    def output_of(self, failure: Failure) -> str:
        """What the task printed."""
        return failure.output

    def named_files(self) -> list[str]:
        """The files that the settings and the code name. They count where a task could not be watched."""
        found: list[str] = []
        for value in [*(value for _, value in self.settings), *self.literals]:
            with swallow(Exception):
                found += likely_files(value)
        return found

    def must_make(self, item: Any) -> str | None:
        """The path of an output that is made again if it is missing, whatever `on_change` says."""
        return None

    def released_files(self, names: Iterable[str]) -> dict[str, str]:
        """The present digests of files that a fingerprint of format 2 has, and that ours no longer needs."""
        return {}
