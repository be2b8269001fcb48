"""The keys under which a run's results are recorded, from its items and its `key=` function."""

from collections.abc import Callable
from typing import Any

from xxhash import xxh3_128_digest

from ..._base.errors import BadValue
from ..._base.pickling import TooLarge
from ..._base.text import label, printable
from ..fingerprint.reach import item_digest
from ..journal.keys import Keys, NoEncoding, distinct_keys, encode
from ..payloads import TOO_LARGE


class ItemKeys:
    """Gives each item the bytes by which a later run knows it.

    With `key=`, those cover the item too, so that two items never share a result. The key that `key=` alone gives
    follows as an alias, by which an item that has moved is still found, unless several items have that key.
    """

    def __init__(self, key: Callable[[Any], Any] | None) -> None:
        self._key = key
        self._keys = Keys()
        self._aliases = Keys()
        self._owners: dict[bytes, bytes | None] = {}  # of each value of `key`: one item, or None for several

    def __call__(self, index: int, item: Any) -> bytes:
        return self._with_alias(*self._parts(index, item))

    def of_all(self, items: list[Any]) -> list[bytes]:
        if not self._key:
            return distinct_keys(items) or [self(index, item) for index, item in enumerate(items)]
        parts = [self._parts(index, item) for index, item in enumerate(items)]
        return [self._with_alias(*each) for each in parts]

    def _with_alias(self, key: bytes, alias: bytes, value: bytes) -> bytes:
        has_one_owner = bool(alias) and self._owners[value] is not None
        return key + alias if has_one_owner else key

    def _parts(self, index: int, item: Any) -> tuple[bytes, bytes, bytes]:
        """Its key, its alias, and the digest of what `key=` gives for it. The last two are empty without `key=`."""
        value = self._key(item) if self._key else item
        try:
            alias = self._aliases(value)
        except TooLarge:
            raise BadValue(f"Item {index} is {TOO_LARGE}") from None
        except (NoEncoding, RecursionError) as error:
            part = f"a {error}" if isinstance(error, NoEncoding) else "a value that contains itself"
            what = f"The key of item {index}" if self._key else f"Item {index}"
            raise BadValue(
                f"{what} ({printable(label(value))}) is or holds {printable(part)}, which a later run could not "
                "recognise. Give key= a function that returns a string, a number, a path or a tuple of them."
            ) from None
        if value is item:
            return alias, b"", b""
        shared = xxh3_128_digest(encode(value))
        try:
            own = xxh3_128_digest(encode(item))
        except Exception:  # also from the item's own code: a lazy mapping may refuse to show its values
            own = item_digest(item)
        if self._owners.setdefault(shared, own) != own:
            self._owners[shared] = None
        return self._keys((shared, own)), alias, shared
