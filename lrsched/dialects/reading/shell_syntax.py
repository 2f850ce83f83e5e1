"""A shell script as a tree: enough of bash to tell which words each command gets.

Splitting a script at blanks fails on quotes, arrays, substitutions and here-documents, so this is a
recursive-descent parser. It keeps only what can change a command's arguments. `if`, `case`, `&&`
and `||` all become `Branches`, since no condition is ever decided, and a command substitution
becomes an `Output` of unknown text. A few lines can expand without bound, so all work on a script
is charged to one `Budget`.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from lrsched.dialects.reading.limits import MAX_EXPANDED_CHARACTERS, MAX_NESTING, MAX_SCRIPT_STEPS
from lrsched.errors import ScheduleError, shown


class Literal(NamedTuple):
    text: str


class Variable(NamedTuple):
    """`${name[subscript]<operator>operand}`"""

    name: str
    quoted: bool
    subscript: str = "0"
    operator: str = ""
    operand: "Word" = ()


class Arithmetic(NamedTuple):
    expression: "Word"


class Output(NamedTuple):
    """What a command would print, which reading cannot tell."""


Piece: TypeAlias = Literal | Variable | Arithmetic | Output
Word: TypeAlias = tuple[Piece, ...]


class Assignment(NamedTuple):
    name: str
    operator: str  # "=", "+=", or either of them after a subscript
    words: list[Word]
    is_array: bool


class Command(NamedTuple):
    line: int
    assignments: list[Assignment]
    words: list[Word]
    here_documents: list[Word]


class Branches(NamedTuple):
    """Exactly one of the bodies runs. Where none may, one of them is empty."""

    bodies: "list[list[Statement]]"


class Loop(NamedTuple):
    variable: str | None
    body: "list[Statement]"


class Subshell(NamedTuple):
    body: "list[Statement]"


class Function(NamedTuple):
    name: str
    body: "list[Statement]"


Statement: TypeAlias = Command | Branches | Loop | Subshell | Function


class Budget:
    """Holds all the work on one script, nested commands included, to the limits."""

    def __init__(self) -> None:
        self._steps = self._characters = self._depth = self._deepest = 0

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self._steps, self._characters = self._steps + steps, self._characters + characters
        if self._deepest > MAX_NESTING:
            raise ScheduleError(f"nests deeper than the limit of {MAX_NESTING} levels; flatten it")
        if self._steps > MAX_SCRIPT_STEPS or self._characters > MAX_EXPANDED_CHARACTERS:
            raise ScheduleError(
                f"expands past the limit of {MAX_SCRIPT_STEPS:,} words or "
                f"{MAX_EXPANDED_CHARACTERS // 2**20} MiB; keep the command that starts the run"
            )

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self._depth += 1
        self._deepest = max(self._deepest, self._depth)
        try:
            self.spend()
            yield
        finally:
            self._depth -= 1


_END = r"(?=[\s;&|()<>]|\Z)"
_BLANK = re.compile(r"(?:[^\S\n]|\\\n)*+(?:#.*)?")
_KEYWORD = re.compile(rf"(?:if|case|for|select|while|until|\{{|\[\[){_END}|\(\(?")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|;;&?|;&|\)|\Z")
_FUNCTION = re.compile(r"function +([\w:-]++)(?: *+\(\))?|([\w:-]++) *+\(\)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)((?:\[[^]\n]{0,80}\])?\+?=)(\()?")
_REDIRECTION = re.compile(r"\d{0,4}(?:<<<|(<<-?)|[<>]&|>>|>\||[<>](?!\())|&>>?")
_PARAMETER = re.compile(r"([#!]?)(\w+|[@*#?$!-])(?:\[([^]\n]{0,80})\])?(:?[-=+?])?")
_DECLARERS = [(Literal(name),) for name in ("export", "local", "declare", "readonly", "typeset")]
# Runs of literal characters in each context: a bare word, double quotes, a here-document, `${...}`
# and `$((...))`.
_PLAIN = {
    "": re.compile(r"""[^\s;&|()<>'"\\$`]+"""),
    '"': re.compile(r'[^"\\$`]+'),
    "document": re.compile(r"[^\\$`]+"),
    "}": re.compile(r"""[^}'"\\$`]+"""),
    ")": re.compile(r"""[^()'"\\$`]+"""),
}
# In these contexts a backslash escapes only the listed characters, and is otherwise kept.
_ESCAPABLE = {'"': '$`"\\', "document": "$`\\"}
_compiled: Callable[[str], re.Pattern[str]] = functools.cache(re.compile)


def parse_script(text: str, budget: Budget, line: int = 1) -> list[Statement]:
    budget.spend(characters=len(text))
    return _Parser(text, budget, line).until("")[0]


class _Parser:
    def __init__(self, text: str, budget: Budget, line: int) -> None:
        self._text, self._budget = text, budget
        self._at = 0
        self._counted = (0, line)  # A position and its line, so that counting stays linear.
        self._opened: list[tuple[str, Command]] = []  # Here-documents, which follow this line.

    def until(self, *closers: str) -> tuple[list[Statement], str]:
        """Statements up to one of the closing words, and that word. "" is the end of the text."""
        body: list[Statement] = []
        with self._budget.deeper():
            while True:
                self._skip_lines()
                if closer := self._take(_CLOSER):
                    if closer[0] not in closers:
                        raise self._unexpected(closer[0])
                    return body, closer[0]
                body += self._chain()
                if not _CLOSER.match(self._text, self._at):
                    self._take(r";|\|&?|&")

    def _chain(self) -> list[Statement]:
        """`a && b || c`: whatever follows the first command may not run."""
        chain = self._statement()
        guarded: list[Statement] | None = None
        while self._skip_blanks() and (operator := self._take(r"&&|\|\|")):
            self._skip_lines()
            if guarded is None or operator[0] == "||":
                guarded = []
                chain.append(Branches([guarded, []]))
            guarded += self._statement()
            if operator[0] == "||":
                guarded = None
        return chain

    def _statement(self) -> list[Statement]:
        self._take(r"! +")
        if header := self._take(_FUNCTION):
            self._skip_lines()
            with self._budget.deeper():
                return [Function(header[1] or header[2], self._statement())]
        keyword = self._take(_KEYWORD)
        match keyword and keyword[0]:
            case None:
                return [self._command()]
            case "if":
                return self._if()
            case "case":
                return [self._case()]
            case "{":
                return self.until("}")[0]
            case "(":
                return [Subshell(self.until(")")[0])]
            case "((":
                return [Command(self._line(), [], [(Literal("let"),), self._expression()], [])]
            case "[[":
                self._expect(r"(?s).*?\s\]\]")
                return []
            case "for" | "select":
                self._skip_blanks()
                variable = self._take(r"\w+")
                header_and_body = self.until("do")[0] + self.until("done")[0]
                return [Loop(variable[0] if variable else None, header_and_body)]
        return [Loop(None, self.until("do")[0] + self.until("done")[0])]

    def _if(self) -> list[Statement]:
        conditions: list[Statement] = []
        bodies, closer = [], "elif"
        while closer == "elif":
            conditions += self.until("then")[0]
            body, closer = self.until("elif", "else", "fi")
            bodies.append(body)
        bodies.append(self.until("fi")[0] if closer == "else" else [])
        return [Branches([conditions, []]), Branches(bodies)]

    def _case(self) -> Statement:
        self._skip_blanks()
        self._word()
        self._skip_lines()
        self._expect("in")
        bodies: list[list[Statement]] = [[]]
        closer = ""
        while closer != "esac" and self._skip_lines() and not self._take(f"esac{_END}"):
            self._expect(r"""(?:[^)"'\n]|"[^"]*+"|'[^']*+')++\)""")
            body, closer = self.until(";;", ";&", ";;&", "esac")
            bodies.append(body)
        return Branches(bodies)

    def _command(self) -> Command:
        command, begin = Command(self._line(), [], [], []), self._at
        while self._skip_blanks():
            declares = not command.words or command.words[0] in _DECLARERS
            if redirection := self._take(_REDIRECTION):
                self._skip_blanks()
                target = self._at
                self._word()
                if redirection[1]:
                    self._opened.append((self._text[target : self._at], command))
            elif declares and (head := self._take(_ASSIGNMENT)):
                words = self._array() if head[3] else [self._word()]
                command.assignments.append(Assignment(head[1], head[2], words, bool(head[3])))
            elif word := self._word():
                command.words.append(word)
            else:
                break
        if self._at == begin:
            raise self._unexpected()
        return command

    def _array(self) -> list[Word]:
        words = []
        while self._skip_lines() and (word := self._word()):
            words.append(word)
        self._expect(r"\)")
        return words

    def _word(self, closer: str = "", quoted: bool = False) -> Word:
        """One word, which ends at a blank or an operator, or at the `closer` if there is one."""
        pieces: list[Piece] = []
        while True:
            self._budget.spend()
            if plain := self._take(_PLAIN[closer]):
                pieces.append(Literal(plain[0]))
            character = self._text[self._at : self._at + 1]
            if character == "\\":
                escaped = self._expect(r"(?s)\\(.?)")[1]
                kept = "" if escaped in _ESCAPABLE.get(closer, escaped) else "\\"
                pieces += [] if escaped in "\n" else [Literal(kept + escaped)]
            elif character == "`":
                self._expect(r"(?s)`(?:[^`\\]|\\.)*+`")
                pieces.append(Output())
            elif character == "$":
                pieces.append(self._dollar(quoted))
            elif character == "'":
                pieces.append(Literal(self._expect("'([^']*)'")[1]))
            elif character == '"' and closer != '"':
                self._at += 1
                pieces += self._word('"', quoted=True) or [Literal("")]
                self._expect('"')
            elif character in "<>" and self._take(r"[<>]\("):
                self.until(")")
                pieces.append(Output())
            else:
                return tuple(pieces)

    def _dollar(self, quoted: bool) -> Piece:
        if self._take(r"\$\(\("):
            return Arithmetic(self._expression())
        if self._take(r"\$\("):
            self.until(")")
            return Output()
        if self._take(r"\$\{"):
            prefix, name, subscript, operator = self._expect(_PARAMETER).groups()
            with self._budget.deeper():
                operand = self._word("}", quoted)
            self._expect(r"\}")
            if prefix or (operand and not operator):
                operator = "edit"  # A length, an indirection, a pattern or a slice.
            return Variable(name, quoted, subscript or "0", operator or "", operand)
        if variable := self._take(r"\$([A-Za-z_]\w*|[\d@*#?$!])"):
            return Variable(variable[1], quoted)
        if not quoted and (escaped := self._take(r"(?s)\$'((?:[^'\\]|\\.)*+)'")):
            return Literal(escaped[1])
        self._at += 1
        return Literal("$")

    def _expression(self) -> Word:
        """What follows `((`, up to the matching `))`."""
        pieces: list[Piece] = []
        opened = 0
        with self._budget.deeper():
            while True:
                pieces += self._word(")", quoted=True)
                if not opened and self._take(r"\)\)"):
                    return tuple(pieces)
                bracket = self._expect(r"[()]")[0]
                opened += 1 if bracket == "(" else -1
                pieces.append(Literal(bracket))

    def _skip_blanks(self) -> bool:
        """Skip blanks and a comment, and tell whether any text is left."""
        self._take(_BLANK)
        return self._at < len(self._text)

    def _skip_lines(self) -> bool:
        while self._skip_blanks() and self._take("\n"):
            self._budget.spend()
            for delimiter, command in self._opened:
                command.here_documents.append(self._here_document(delimiter))
            self._opened.clear()
        return self._at < len(self._text)

    def _here_document(self, delimiter: str) -> Word:
        """The lines up to the delimiter. As in bash, a quoted delimiter turns expansion off."""
        name, lines = re.sub(r"""["'\\]""", "", delimiter), []
        first = self._line()
        while (line := self._take(r".*\n|.+")) and line[0].strip() != name:
            self._budget.spend()
            lines.append(line[0])
        if name != delimiter:
            return (Literal("".join(lines)),)
        with self._budget.deeper():
            return _Parser("".join(lines), self._budget, first)._word("document", quoted=True)

    def _take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        match = (_compiled(pattern) if isinstance(pattern, str) else pattern).match(
            self._text, self._at
        )
        if match:
            self._at = match.end()
        return match

    def _expect(self, pattern: str | re.Pattern[str]) -> re.Match[str]:
        if match := self._take(pattern):
            return match
        raise self._unexpected()

    def _line(self) -> int:
        at, line = self._counted
        self._counted = (self._at, line + self._text.count("\n", at, self._at))
        return self._counted[1]

    def _unexpected(self, taken: str = "") -> ScheduleError:
        rest = taken + self._text[self._at : self._at + 40].partition("\n")[0]
        return ScheduleError(
            f"line {self._line()}: cannot be read as a shell script at "
            f"{shown(rest) if rest else 'its end'}; check its quotes, brackets and blocks"
        )
