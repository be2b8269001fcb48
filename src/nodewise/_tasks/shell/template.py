"""A command's template: which braces stand for an item's values, and how those reach the shell as data."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._base.errors import BadValue
from ..._base.processes import quote
from ..._base.text import clip, listed, printable, warn

# One value, or the values by their names: a column's, a `:::` list's number, ONLY, and NUMBER.
Item = str | dict[str, str]
ONLY, NUMBER, OUT = "", "#", "{out}"

_BRACES = re.compile(r"\{([^{}\n]*)\}")
_MODIFIERS: dict[str, Callable[[str], str]] = {
    "": lambda path: path,
    "/.": lambda path: _MODIFIERS["."](_MODIFIERS["/"](path)),
    "//": lambda path: os.path.dirname(path.rstrip("/") or path) or ".",
    "/": lambda path: path.rpartition("/")[2],
    ".": lambda path: re.sub(r"\.[^/.]*\Z", "", path),
}
_CLOSER = {"'": "'", "$'": "'", '"': '"', "`": "`", "$(": ")", "(": ")", "((": ")", "#": "\n"}
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*['"\\]?(\w+)""")
_MOST_SLOTS = 1000  # with a few times as many, the script would be longer than an argument may be
_LIKE_A_COLUMN = re.compile(r"(?!printf? )[^\W\d](?:[\w -]|\.(?!\.))*(?<! )(?:/\.|//|/)?")
_OUT_AS_A_VARIABLE = re.compile(r"(?<![-\w])out\s*=(?!['\"]*\{out\})|\b(?:as|for) out\b")
_COMPARISON = r"-(?:eq|ne|lt|le|gt|ge)"
_INNER_SHELL = re.compile(r"(?:\b(?:ba|da|k|z)?sh\s+(?:-\w+\s+(?:pipefail\s+)?)*-\w*c|\beval)\s+\Z")
# Where the shell would read a value as code, only these values are let through.
_WHOLE_NUMBER = r"\s*[-+]?[0-9]\w*\s*"
_PLAIN_WORD, _PLAIN_TEXT = r"[^\s`$;&|<>(){}*?\['\"\\#]*", r"[^`$'\"\\]*"


class Slot(NamedTuple):
    """The place of one value in a template."""

    source: str
    modifier: str = ""
    quote: str = ""  # in which it stands
    pattern: str = ""  # that its value must match

    def value(self, item: Item) -> str:
        return _MODIFIERS[self.modifier](item if isinstance(item, str) else item[self.source])


Template = list[str | Slot]


def values_of(item: Item) -> Iterable[str]:
    return [item] if isinstance(item, str) else item.values()


def column_key(name: str) -> str:
    """Letter case does not count in a column's name, nor whether a space or an underscore parts its words."""
    return "_".join(name.casefold().replace("_", " ").split())


def column_keys_in(template: str) -> set[str]:
    """The columns that it may mean."""
    return {column_key(name) for text in _BRACES.findall(template) for name, _ in _readings(text)} - {""}


def _readings(text: str) -> list[tuple[str, str]]:
    return [(text.removesuffix(modifier), modifier) for modifier in _MODIFIERS if text.endswith(modifier)]


class Names(NamedTuple):
    """What may stand in braces."""

    sources: Sequence[str] = (ONLY,)
    columns: Sequence[str] = ()  # as a sheet spells them
    has_output: bool = False

    def slots(self, text: str) -> list[Slot]:
        """For these contents of braces. `{}` gives each of an item's values."""
        if text == NUMBER or (text == "out" and self.has_output):
            return [Slot(NUMBER if text == NUMBER else OUT)]
        for name, modifier in _readings(text):
            if not name:
                return [Slot(source, modifier) for source in self.sources]
            # `{ name }` is the shell's or jq's.
            if name == name.strip() and (key := column_key(name)) and key in self.sources:
                return [Slot(key, modifier)]
        return []

    def check_unknown(self, text: str, quote: str) -> None:
        if self.columns and quote not in ("'", "$'") and _LIKE_A_COLUMN.fullmatch(text):
            raise BadValue(
                printable(
                    f"The sheet has no column {{{text}}}. Its columns are: {listed(self.columns, 100)}. "
                )
                + "If those braces are not meant as a column, put them in single quotes or a \\ before them."
            )
        if not quote and text.isdecimal() and "1" in self.sources:
            warn(f"{{{text}}} is left as it is, because it needs that many ::: lists.")


def _refuse_out(command: str, quote: str) -> None:
    """In quoted code that has a variable named `out`, the braces are that program's own, as in an f-string."""
    if quote not in ("'", "$'", '"') or not _OUT_AS_A_VARIABLE.search(command):
        raise BadValue(
            "The command has {out}, but there is no --output, so every item would write to one file of that name. "
            "Add one, such as --output 'results/{/}'. If those braces are the command's own, write \\{out}."
        )


def parse_command(text: str, names: Names) -> Template:
    """With no braces that stand for anything, the item goes at the end."""
    if not (text := text.rstrip()):
        raise BadValue("The command is empty. Give one such as 'gzip -k {}'.")
    here, here_begins = _here_document(text)
    parts: Template = [""]
    used = 0
    opened, at = [("", 0)], 0  # each open quotation or nested command, and where its text begins
    while at < len(text):
        inside, before = opened[-1][0], parts[-1]
        braces = _BRACES.match(text, at) if inside != "#" and before != "$" else None
        slots = names.slots(braces[1]) if braces else []
        token = braces[0] if braces and slots else "$(" if text.startswith("$(", at) else text[at]
        is_ours = slots or (braces and (braces[0] == OUT or (names.columns and inside == '"')))
        if before == "\\" and is_ours:
            parts[-1] = token
        elif before == "\\" and inside not in ("'", "#"):
            parts[-1] = f"\\{token}"
        elif slots:
            used += 1
            _check_slot(token, used, here if at >= here_begins else "")
            pattern = _pattern(text, at, at + len(token), opened)
            parts += _spaced([slot._replace(quote=inside, pattern=pattern) for slot in slots])
        else:
            if braces and at < here_begins:
                if braces[0] == OUT:
                    _refuse_out(text, inside)
                names.check_unknown(braces[1], inside)
            if token == _CLOSER.get(inside):
                opened.pop()
            elif kind := _opens(token, inside, before):
                opened.append((kind, at + len(token)))
            parts.append(token)
        at += len(token)
    if not any(isinstance(part, Slot) for part in parts):
        if here or opened[-1][0] == "#" or parts[-1] in (";", "&", "|"):
            raise BadValue(
                f"The command {text!r} has no {{}}, and an item at its end would not be an argument. Put {{}} "
                "where the item belongs."
            )
        parts += [" ", *_spaced(names.slots(""))]
    return parts


def _check_slot(braces: str, number: int, here_document: str) -> None:
    if number > _MOST_SLOTS:
        raise BadValue(
            f"The command has more than {_MOST_SLOTS:,} braces that stand for the item. Put it in a script, and "
            "give 'bash SCRIPT {}'."
        )
    if here_document:
        raise BadValue(
            f"The command has a {braces} in or after the here-document {here_document}, where it cannot stand for "
            "the item. Put the command in a script, and give 'bash SCRIPT {}'."
        )


def _here_document(text: str) -> tuple[str, int]:
    """The word that ends the first one, and where its text begins. With none, that is the command's end."""
    last_alone = {line[1]: line.start() for line in re.finditer(r"^\t*(\w+)$", text, re.MULTILINE)}
    for found in _HERE_DOCUMENT.finditer(text):
        if last_alone.get(found[1], -1) > found.end():
            return found[1], text.index("\n", found.end())
    return "", len(text)


def parse_path(text: str, names: Names) -> Template:
    """A template that no shell reads."""
    parts: Template = []
    for place, piece in enumerate(re.split(r"(\\?\{[^{}\n]*\})", os.path.expanduser(text))):
        slots = names.slots(piece.lstrip("\\")[1:-1]) if place % 2 else []
        if place % 2 and not slots and piece[0] != "\\":
            if piece == OUT:
                raise BadValue(
                    "--output cannot hold {out}, which stands for it. Give one such as 'results/{/}'."
                )
            names.check_unknown(piece[1:-1], "")
        parts += (
            _spaced(slots) if slots and piece[0] != "\\" else [piece.lstrip("\\") if place % 2 else piece]
        )
    return parts


def _spaced(slots: list[Slot]) -> Template:
    parts: Template = []
    for slot in slots:
        parts += [" ", slot]
    return parts[1:]


def _opens(token: str, inside: str, before: object) -> str:
    """The quotation, nested command, arithmetic or comment that this token begins, if any."""
    if inside in ("'", "$'", "#") or (inside == '"' and token not in ("`", "$(")):
        return ""
    if token == "#":
        return token if inside != "`" and before in ("", " ", "\t", "\n", ";", "&", "|") else ""
    if (before, token) in (("$", "'"), ("(", "("), ("$(", "(")):
        return "$'" if token == "'" else "(("
    return token if token in _CLOSER else ""


def _pattern(text: str, start: int, end: int, opened: list[tuple[str, int]]) -> str:
    """What a value must look like to be harmless here, if the shell reads this place a second time."""
    kinds = [kind for kind, _ in opened if kind not in ("(", '"')]
    compared = re.search(rf"{_COMPARISON}\s+\"?\Z", text[:start]) or re.match(
        rf"\"?\s+{_COMPARISON}\s", text[end:]
    )
    if kinds[-1] == "((" or (
        compared and kinds[-1] != "'" and text.rfind("[[", 0, start) > text.rfind("]]", 0, start)
    ):
        return _WHOLE_NUMBER
    quote, begins = opened[-1]
    is_all = begins == start and text[end : end + 1] == quote  # the items are commands, on purpose
    if quote in ("'", '"') and not is_all and _INNER_SHELL.search(text[: begins - 1]):
        is_quoted = any(text.count(mark, begins, start) % 2 for mark in "'\"")
        return _PLAIN_TEXT if is_quoted else _PLAIN_WORD
    return ""


def checked(slot: Slot, value: str) -> str:
    if slot.pattern and not re.fullmatch(slot.pattern, value):
        advice = "It needs a whole number there."
        if slot.pattern != _WHOLE_NUMBER:
            advice = "Give it to the inner shell as an argument: bash -c 'wc \"$1\"' - {}"
        raise BadValue(
            f"the shell would read {clip(value, 200)!r} as code where the command has it. {advice}"
        )
    return value


def script(template: Template) -> tuple[str, list[Slot]]:
    """Shell code, and the values that it takes as arguments. They stay in variables, and so are never code."""
    slots, body = [part for part in template if isinstance(part, Slot)], []
    names = [f"nodewise_{number}" for number in range(len(slots))]
    waiting = iter(names)
    for part in template:
        if isinstance(part, Slot):
            name = next(waiting)
            word = f'${{{name}+"${name}"}}'  # one word, whether or not it stands inside double quotes
            body.append(f"'{word}{part.quote}" if part.quote in ("'", "$'") else word)
        else:
            body.append(part)
    assignments = " ".join(f"{name}=${{{number}}}" for number, name in enumerate(names, 1))
    return f"{assignments}; set --; {''.join(body)}", slots


def filled(template: Template, item: Item) -> str:
    return "".join(part if isinstance(part, str) else part.value(item) for part in template)


def spelled_out(template: Template, item: Item, others: Mapping[str, str]) -> str:
    """A command that does the same when it is pasted into bash."""

    def word(slot: Slot) -> str:
        value = checked(slot, others.get(slot.source) or slot.value(item))
        if (quoted := quote(value)) == value:
            return value
        return f"{slot.quote[-1]}{quoted}{slot.quote}" if slot.quote in ("'", "$'", '"') else quoted

    return "".join(part if isinstance(part, str) else word(part) for part in template)
