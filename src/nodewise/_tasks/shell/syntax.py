"""Finds the lists, pipelines and commands in bash code. It reads only as much as tells where each begins and ends."""

import re
from dataclasses import dataclass, field

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_PLAIN = re.compile(r"[^ \t\n;&|<>()'\"`$\\]+")
_KEYWORD = re.compile(r"(?:[a-z]+|[{}!]|\[\[|\]\])(?=[\s;&|<>()`]|\Z)")
_REDIRECTION = re.compile(r"(?:\d+|\{\w+\})?(<<<|<<-?|&>>?|[<>]&|>>|>\||<>|[<>](?!\())")
_SINGLE_QUOTED = re.compile(r"'[^']*'|\$'(?:[^'\\]|\\.)*'", re.DOTALL)
_END_OF_CASE = re.compile(r";;&?|;&")
_NO_PARAMETERS = re.compile(r"\([ \t]*\)")
_CLOSERS = {"then", "elif", "else", "fi", "do", "done", "esac", "}"}


class UnknownSyntax(Exception):
    """The code is wrong, or has a form that is not known here."""


@dataclass
class Stage:
    """One command. A compound one has `bodies`, and its first keyword or bracket as its only word."""

    start: int
    end: int = 0
    words: list[str] = field(default_factory=list)
    conditions: list["Block"] = field(default_factory=list)
    bodies: list["Block"] = field(default_factory=list)
    substitutions: list["Block"] = field(default_factory=list)


@dataclass
class Pipeline:
    start: int
    stages: list[Stage]
    is_negated: bool
    operator: str = ""  # It is followed by `&&`, `||`, `&` or nothing.


Statement = list[Pipeline]  # They are joined by `&&` and `||`.


@dataclass
class Block:
    start: int
    statements: list[Statement]
    opener: str = ""  # Only a substitution has one.


def parse(code: str) -> Block:
    parser = _Parser(code)
    try:
        block = parser.block()
    except RecursionError:
        raise UnknownSyntax from None
    if parser.at < len(code):
        raise UnknownSyntax
    return block


class _Parser:
    def __init__(self, code: str) -> None:
        self.code = code
        self.at = 0
        # These are the closing words of the here-documents whose text begins on the next line.
        self._here_documents: list[str] = []
        self._in_backticks = False

    def block(self, opener: str = "") -> Block:
        block = Block(self.at, [], opener)
        while True:
            self._skip_lines()
            if self._is_at_end() or self._keyword() in _CLOSERS or _END_OF_CASE.match(self.code, self.at):
                return block
            block.statements.append(self._statement())

    def _statement(self) -> Statement:
        pipelines = [self._pipeline()]
        while operator := self._take("&&", "||"):
            pipelines[-1].operator = operator
            self._skip_lines()
            pipelines.append(self._pipeline())
        if self._take("&"):
            pipelines[-1].operator = "&"
        elif not _END_OF_CASE.match(self.code, self.at):
            self._take(";")
        return pipelines

    def _pipeline(self) -> Pipeline:
        start = self.at
        is_negated = False
        while self._keyword() in ("!", "time"):
            if self._take("!", "time") == "!":
                is_negated = True
            self._take("-p ")
        stages = [self._stage()]
        while not self._sees("||") and self._take("|&", "|"):
            self._skip_lines()
            stages.append(self._stage())
        return Pipeline(start, stages, is_negated)

    def _stage(self) -> Stage:
        keyword = self._keyword()
        stage = Stage(self.at)
        is_compound = self._compound(stage, keyword)
        while True:
            stage.end = self.at
            self._match(_BLANKS)
            if self._redirection(stage):
                continue
            if len(stage.words) == 1 and self._match(_NO_PARAMETERS):
                self._function_body(stage)
                return stage
            if is_compound:
                break
            word = self._word(stage)
            if not word:
                break
            stage.words.append(word)
        if stage.end == stage.start:
            raise UnknownSyntax
        return stage

    def _compound(self, stage: Stage, keyword: str) -> bool:
        readers = {
            "if": self._if,
            "while": self._while,
            "until": self._while,
            "for": self._for,
            "select": self._for,
            "case": self._case,
            "function": self._function,
            "[[": self._test,
        }
        if keyword in readers:
            stage.words = [self._take(keyword)]
            readers[keyword](stage)
        elif self._sees("(("):
            stage.words = ["(("]
            self._brackets(stage, "(", ")")
        elif keyword == "{" or self._sees("("):
            stage.words = [self._take("{", "(")]
            stage.bodies.append(self.block())
            self._expect("}" if keyword else ")")
        elif keyword == "coproc":
            raise UnknownSyntax
        return bool(stage.words)

    def _if(self, stage: Stage) -> None:
        keyword = "if"
        while keyword != "fi":
            if keyword != "else":
                stage.conditions.append(self.block())
                self._expect("then")
            stage.bodies.append(self.block())
            keyword = self._expect("elif", "else", "fi")

    def _while(self, stage: Stage) -> None:
        stage.conditions.append(self.block())
        self._loop_body(stage)

    def _for(self, stage: Stage) -> None:
        if self._sees("(("):
            self._brackets(stage, "(", ")")
        else:
            self._word(stage)
            self._skip_lines()
            while self._keyword() != "do" and self._word(stage):
                pass
        self._take(";")
        self._skip_lines()
        self._loop_body(stage)

    def _loop_body(self, stage: Stage) -> None:
        self._expect("do")
        stage.bodies.append(self.block())
        self._expect("done")

    def _case(self, stage: Stage) -> None:
        self._match(_BLANKS)
        self._word(stage)
        self._skip_lines()
        self._expect("in")
        self._skip_lines()
        while self._keyword() != "esac":
            self._take("(")
            while not self._take(")"):
                if not self._take("|") and not self._word(stage):
                    raise UnknownSyntax
            stage.bodies.append(self.block())
            self._match(_END_OF_CASE)
            self._skip_lines()
        self._expect("esac")

    def _function(self, stage: Stage) -> None:
        self._match(_BLANKS)
        self._match(_PLAIN)
        self._match(_BLANKS)
        self._match(_NO_PARAMETERS)
        self._function_body(stage)

    def _function_body(self, stage: Stage) -> None:
        self._skip_lines()
        body = self._stage()
        stage.words = ["function"]
        stage.end = body.end
        stage.conditions = body.conditions
        stage.bodies = body.bodies

    def _test(self, stage: Stage) -> None:
        while self._keyword() != "]]":
            if not self._word(stage):
                self._skip_character()
        self._expect("]]")

    def _redirection(self, stage: Stage) -> bool:
        found = self._match(_REDIRECTION)
        if not found:
            return False
        self._match(_BLANKS)
        target = self._word(stage)
        if found[1] in ("<<", "<<-"):
            self._here_documents.append(re.sub(r"""['"\\]""", "", target))
        return True

    def _word(self, stage: Stage) -> str:
        start = self.at
        while self._match(_PLAIN) or self._quoted(stage) or self._substitution(stage, "<(", ">("):
            # These are an array, as in `names=(a b)`, and a pattern, as in `@(a|b)`.
            if self.code.startswith("(", self.at) and self.code[self.at - 1] in "=@?*+!":
                self._brackets(stage, "(", ")")
        return self.code[start : self.at]

    def _quoted(self, stage: Stage) -> bool:
        if self._match(_SINGLE_QUOTED):
            return True
        if not self.code.startswith('"', self.at):
            return self._expansion(stage)
        self.at += 1
        while not self.code.startswith('"', self.at):
            if not self._expansion(stage):
                self._skip_character()
        self.at += 1
        return True

    def _expansion(self, stage: Stage) -> bool:
        """Reads one of the things that keep their meaning inside double quotes."""
        ahead = self.code[self.at : self.at + 3]
        if ahead.startswith("\\"):
            self.at += 2
        elif ahead == "$((":
            self.at += 1
            self._brackets(stage, "(", ")")
        elif ahead.startswith(("${", "$[")):
            self.at += 1
            self._brackets(stage, ahead[1], "}" if ahead[1] == "{" else "]")
        elif ahead.startswith("$") and ahead[:2] != "$(":
            self.at += 1
        elif ahead.startswith("`") and not self._in_backticks:
            self._backticks(stage)
        else:
            return self._substitution(stage, "$(")
        return True

    def _substitution(self, stage: Stage, *openers: str) -> bool:
        if not self.code.startswith(openers, self.at):
            return False
        stage.substitutions.append(self.block(self._take(*openers)))
        self._expect(")")
        return True

    def _backticks(self, stage: Stage) -> None:
        self.at += 1
        self._in_backticks = True
        stage.substitutions.append(self.block("`"))
        self._in_backticks = False
        self._expect("`")

    def _brackets(self, stage: Stage, opening: str, closing: str) -> None:
        self.at += 1
        while not self.code.startswith(closing, self.at):
            if opening != "{" and self.code.startswith(opening, self.at):
                self._brackets(stage, opening, closing)
            elif not self._quoted(stage):
                self._skip_character()
        self.at += 1

    def _skip_lines(self) -> None:
        while self._take("\n"):
            for last_line in self._here_documents:
                end = re.compile(rf"^\t*{re.escape(last_line)}$\n?", re.MULTILINE).search(self.code, self.at)
                if not end:
                    raise UnknownSyntax
                self.at = end.end()
            self._here_documents.clear()

    def _skip_character(self) -> None:
        if self.at >= len(self.code):
            raise UnknownSyntax
        self.at += 1

    def _is_at_end(self) -> bool:
        return self.at >= len(self.code) or self._sees(")") or (self._in_backticks and self._sees("`"))

    def _keyword(self) -> str:
        self._match(_BLANKS)
        found = _KEYWORD.match(self.code, self.at)
        return found[0] if found else ""

    def _sees(self, token: str) -> bool:
        self._match(_BLANKS)
        return self.code.startswith(token, self.at)

    def _take(self, *tokens: str) -> str:
        for token in tokens:
            if self._sees(token):
                self.at += len(token)
                return token
        return ""

    def _expect(self, *tokens: str) -> str:
        token = self._take(*tokens)
        if not token:
            raise UnknownSyntax
        return token

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.code, self.at)
        if found:
            self.at = found.end()
        return found
