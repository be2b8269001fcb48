"""A command's template: which braces stand for an item's values, and how those reach the shell as data."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._base.errors import BadValue
from ..._base.processes import quote
from ..._base.text import clip, listed, printable, warn

# An item is one value, or its values by their sources. A source is a column, a `:::` list's number, ONLY or NUMBER.
Item = str | dict[str, str]
ONLY = ""
NUMBER = "#"
# These sources are no part of an item. Each output has its own, which `out` gives.
OUT = "{out}"
CPUS = "{cpus}"
_OUT = re.compile(r"\{out([1-9][0-9]{0,3})?\}")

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
_MOST_SLOTS = 1000  # With a few times as many, the script would be longer than an argument may be.
_LIKE_A_COLUMN = re.compile(r"(?!printf? )[^\W\d](?:[\w -]|\.(?!\.))*(?<! )(?:/\.|//|/)?")
_COMPARISON = r"-(?:eq|ne|lt|le|gt|ge)"
_INNER_SHELL = re.compile(r"(?:\b(?:ba|da|k|z)?sh\s+(?:-\w+\s+(?:pipefail\s+)?)*-\w*c|\beval)\s+\Z")
# Where the shell would read a value as code, only these values are let through.
_WHOLE_NUMBER = r"\s*[-+]?[0-9]\w*\s*"
_PLAIN_WORD = r"[^\s`$;&|<>(){}*?\['\"\\#]*"
_PLAIN_TEXT = r"[^`$'\"\\]*"


class Slot(NamedTuple):
    """The place of one value in a template."""

    source: str
    modifier: str = ""
    quote: str = ""  # It stands inside this kind of quotation.
    pattern: str = ""  # Its value must match this.

    @property
    def is_of_item(self) -> bool:
        return self.source != CPUS and not _OUT.fullmatch(self.source)

    def value(self, item: Item) -> str:
        return _MODIFIERS[self.modifier](item if isinstance(item, str) else item[self.source])


Template = list[str | Slot]


def out(number: int) -> str:
    """The source of the output with this number, from 0 up."""
    return f"{{out{number + 1}}}"


def values_of(item: Item) -> Iterable[str]:
    return [item] if isinstance(item, str) else item.values()


def column_key(name: str) -> str:
    """Letter case does not count in a column's name, nor whether a space or an underscore parts its words."""
    return "_".join(name.casefold().replace("_", " ").split())


def column_keys_in(template: str) -> set[str]:
    """The columns that it may mean."""
    return {column_key(name) for text in _BRACES.findall(template) for name, _ in _readings(text)} - {""}


def _readings(text: str) -> list[tuple[str, str]]:
    """Each way to part the contents of braces into a name and a modifier."""
    return [(text.removesuffix(modifier), modifier) for modifier in _MODIFIERS if text.endswith(modifier)]


class Names(NamedTuple):
    """What may stand in braces."""

    sources: Sequence[str] = (ONLY,)
    columns: Sequence[str] = ()  # They are spelled as in the sheet.
    outputs: int = 0
    has_cpus: bool = False

    def slots(self, text: str) -> list[Slot]:
        """For these contents of braces. `{}` gives each of an item's values."""
        if text == NUMBER:
            return [Slot(NUMBER)]
        output = _OUT.fullmatch(f"{{{text}}}")
        # With one output, a column that is named out1 comes first.
        is_column = text != "out" and self.outputs == 1 and text in self.sources
        if output and int(output[1] or 1) <= self.outputs and not is_column:
            return [Slot(out(int(output[1] or 1) - 1))]
        for name, modifier in _readings(text):
            if not name or (name == "1" and ONLY in self.sources):
                return [Slot(source, modifier) for source in self.sources]
            # `{ name }` is the shell's or jq's.
            key = column_key(name)
            if name == name.strip() and key and key in self.sources:
                return [Slot(key, modifier)]
        return [Slot(CPUS)] if text == "cpus" and self.has_cpus else []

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


def _refuse_out(braces: str, command: str, quote: str) -> None:
    """In quoted code that has a variable of that name, the braces are that program's own, as in an f-string."""
    name = braces[1:-1]
    as_a_variable = rf"(?<![-\w]){name}\s*=(?!['\"]*\{{{name}\}})|\b(?:as|for) {name}\b"
    if quote not in ("'", "$'", '"') or not re.search(as_a_variable, command):
        lack = "there is no --output" if braces == OUT else "there is no --output of that number"
        raise BadValue(
            f"The command has {braces}, but {lack}, so every item would write to one file of that name. "
            f"Add one, such as --output 'results/{{/}}'. If those braces are the command's own, write \\{braces}."
        )


def parse_command(text: str, names: Names) -> Template:
    """With no braces that stand for anything, the item goes at the end."""
    text = text.rstrip()
    if not text:
        raise BadValue("The command is empty. Give one such as 'gzip -k {}'.")
    return _CommandScanner(text, names._replace(has_cpus=True)).scan()


class _Opening(NamedTuple):
    """A quotation, a nested command, arithmetic or a comment that has begun and not yet ended."""

    kind: str
    begins: int  # Its text begins here.


class _CommandScanner:
    """Goes through a command a token at a time. A token is one character, `$(`, or braces that stand for a value."""

    def __init__(self, text: str, names: Names) -> None:
        self._text = text
        self._names = names
        self._here_word, self._here_begins = _here_document(text)
        self._parts: Template = [""]
        self._opened = [_Opening("", 0)]
        self._at = 0
        self._braces_used = 0

    @property
    def _inside(self) -> str:
        return self._opened[-1].kind

    def scan(self) -> Template:
        while self._at < len(self._text):
            token = self._read_token()
            self._at += len(token)
        if not any(isinstance(part, Slot) and part.source != CPUS for part in self._parts):
            self._add_item_at_end()
        return self._parts

    def _read_token(self) -> str:
        before = self._parts[-1]
        braces = ""
        if self._inside != "#" and before != "$":
            found = _BRACES.match(self._text, self._at)
            braces = found[0] if found else ""
        slots = self._names.slots(braces[1:-1]) if braces and not self._is_programs_own(braces) else []
        if slots:
            token = braces
        elif self._text.startswith("$(", self._at):
            token = "$("
        else:
            token = self._text[self._at]

        if before == "\\" and (slots or self._would_be_refused(braces)):
            self._parts[-1] = token  # The backslash is meant for us, so the shell does not get it.
        elif before == "\\" and self._inside not in ("'", "#"):
            self._parts[-1] = f"\\{token}"
        elif slots:
            self._add_slots(braces, slots)
        else:
            self._check_unknown(braces)
            self._add_text(token)
        return token

    def _is_programs_own(self, braces: str) -> bool:
        """With no `:::`, a quoted {1} may be a count in a pattern, as in '[0-9]{1}', or a field of a format."""
        if braces != "{1}" or ONLY not in self._names.sources or self._inside not in ("'", "$'", '"'):
            return False
        return "{0" in self._text or bool(re.search(r"([]).]|\\\w)\Z", self._text[: self._at]))

    def _would_be_refused(self, braces: str) -> bool:
        """Whether braces that stand for no value need a backslash here, which the shell would not take away."""
        if not braces:
            return False
        return bool(_OUT.fullmatch(braces)) or (bool(self._names.columns) and self._inside == '"')

    def _add_slots(self, braces: str, slots: list[Slot]) -> None:
        self._braces_used += 1
        here_word = self._here_word if self._at >= self._here_begins else ""
        _check_slot(braces, self._braces_used, here_word)
        pattern = _pattern(self._text, self._at, self._at + len(braces), self._opened)
        self._parts += _spaced([slot._replace(quote=self._inside, pattern=pattern) for slot in slots])

    def _check_unknown(self, braces: str) -> None:
        if not braces or self._at >= self._here_begins:
            return
        if _OUT.fullmatch(braces):
            _refuse_out(braces, self._text, self._inside)
        self._names.check_unknown(braces[1:-1], self._inside)

    def _add_text(self, token: str) -> None:
        if token == _CLOSER.get(self._inside):
            self._opened.pop()
        else:
            kind = _opens(token, self._inside, self._parts[-1])
            if kind:
                self._opened.append(_Opening(kind, self._at + len(token)))
        self._parts.append(token)

    def _add_item_at_end(self) -> None:
        if self._here_word or self._inside == "#" or self._parts[-1] in (";", "&", "|"):
            raise BadValue(
                f"The command {self._text!r} has no {{}}, and an item at its end would not be an argument. Put {{}} "
                "where the item belongs."
            )
        self._parts += [" ", *_spaced(self._names.slots(""))]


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
    # Plain text and braces alternate. Braces come with the backslash before them, if there is one.
    pieces = re.split(r"(\\?\{[^{}\n]*\})", os.path.expanduser(text))
    for place, piece in enumerate(pieces):
        if place % 2 == 0:
            parts.append(piece)
        else:
            parts += _braces_in_path(piece, names)
    return parts


def _braces_in_path(braces: str, names: Names) -> Template:
    if braces.startswith("\\"):
        return [braces[1:]]
    slots = names.slots(braces[1:-1])
    if slots:
        return _spaced(slots)
    if _OUT.fullmatch(braces):
        raise BadValue(
            f"--output cannot hold {braces}, which stands for it. Give one such as 'results/{{/}}'."
        )
    names.check_unknown(braces[1:-1], "")
    return [braces]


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
    if before == "$" and token == "'":
        return "$'"
    if before in ("(", "$(") and token == "(":
        return "(("
    return token if token in _CLOSER else ""


def _pattern(text: str, start: int, end: int, opened: list[_Opening]) -> str:
    """What a value must look like to be harmless here, if the shell reads this place a second time."""
    # Double quotes and subshells do not change how what lies within them is read.
    context = next(each.kind for each in reversed(opened) if each.kind not in ("(", '"'))
    if context == "((" or (context != "'" and _is_compared_as_number(text, start, end)):
        return _WHOLE_NUMBER
    quote, begins = opened[-1]
    is_all = begins == start and text[end : end + 1] == quote  # The items are then commands, on purpose.
    if quote in ("'", '"') and not is_all and _INNER_SHELL.search(text[: begins - 1]):
        is_quoted = any(text.count(mark, begins, start) % 2 for mark in "'\"")
        return _PLAIN_TEXT if is_quoted else _PLAIN_WORD
    return ""


def _is_compared_as_number(text: str, start: int, end: int) -> bool:
    """As in `[[ {} -gt 1 ]]`, where bash takes the value for arithmetic."""
    is_in_test = text.rfind("[[", 0, start) > text.rfind("]]", 0, start)
    follows_operator = re.search(rf"{_COMPARISON}\s+\"?\Z", text[:start])
    precedes_operator = re.match(rf"\"?\s+{_COMPARISON}\s", text[end:])
    return is_in_test and bool(follows_operator or precedes_operator)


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
    slots: list[Slot] = []
    assignments = []
    body = []
    for part in template:
        if isinstance(part, str):
            body.append(part)
            continue
        name = f"nodewise_{len(slots)}"
        slots.append(part)
        assignments.append(f"{name}=${{{len(slots)}}}")
        word = f'${{{name}+"${name}"}}'  # It is one word, whether or not it stands inside double quotes.
        if part.quote in ("'", "$'"):
            word = f"'{word}{part.quote}"  # The quotation is closed before it, and opened again after it.
        body.append(word)
    return f"{' '.join(assignments)}; set --; {''.join(body)}", slots


def filled(template: Template, item: Item) -> str:
    return "".join(part if isinstance(part, str) else part.value(item) for part in template)


def spelled_out(template: Template, item: Item, others: Mapping[str, str]) -> str:
    """A command that does the same when it is pasted into bash."""

    def word(slot: Slot) -> str:
        value = checked(slot, others.get(slot.source) or slot.value(item))
        quoted = quote(value)
        if quoted != value and slot.quote in ("'", "$'", '"'):
            closing = slot.quote[-1]
            return f"{closing}{quoted}{slot.quote}"
        return quoted

    return "".join(part if isinstance(part, str) else word(part) for part in template)
