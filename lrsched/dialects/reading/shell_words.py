"""A script's words, expanded as they are read: quotes, variables, arithmetic and substitutions."""

import ast
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from lrsched.dialects.reading.limits import Budget
from lrsched.dialects.reading.shell_variables import MARK, Elements, Variables, doubted, mark
from lrsched.errors import ScheduleError, shown

# An expanded word holds these where it may be split, and where it was quoted.
_BREAK, _QUOTED = "\1", "\2"
# Runs of literal characters in a bare word, double quotes, a here-document, `${}` and `$(())`.
_PLAIN = {
    "": r"""[^ \t\n;&|()<>'"\\$`]*""",
    '"': r'[^"\\$`]*',
    "document": r"[^\\$`]*",
    "}": r"""[^}'"\\$`]*""",
    ")": r"""[^()"\\$`]*""",
}
_SPECIAL = r"""\\\n?|\$\(\(|[$<>]\(|\$\{|[$`']"""
_PARAMETER = r"([#!]?)(\w+|[@*#?$!-])(?:\[([^]\n]{0,80})\])?(:?[-=+?])?"
_BRACE_EXPANSION = r"""[^\s;&|()<>'"\\$`{]*+\{(?>[^\s;&|()<>'"\\$`{}]*?(,|\.\.))[^\s{}]*+\}"""
_ASSIGNED = r"\b(\w++)(?:\[\w*\])?\s*+(?:[-+*/%&|^]?=(?!=)|<<=|>>=|\+\+|--)|[-+]{2} *(\w+)"
_OPERATIONS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: base ** min(exponent, 64),
}


class WordReader(ABC):
    def __init__(self, values: Mapping[str, Elements]) -> None:
        self.budget = Budget()
        self.variables = Variables(self.budget, values)
        self.text, self.at, self.line = "", 0, 1
        self.next_line = 0  # Where it begins, if here-documents lie before it.

    @abstractmethod
    def output(self, closer: str) -> str | None:
        """Follow a substitution's commands, and return what they print if that can be known."""

    @contextmanager
    def reading(self, text: str, line: int) -> Iterator[None]:
        """Read another text, and then go on with this one."""
        self.budget.spend(characters=len(text))
        outer = self.text, self.at, self.line, self.next_line
        self.text, self.at, self.line, self.next_line = text, 0, line, 0
        try:
            yield
        finally:
            self.text, self.at, self.line, self.next_line = outer

    def sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := self.sees(pattern):
            self.at, self.line = match.end(), self.line + match[0].count("\n")
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        rest = self.text[self.at : self.at + 40].partition("\n")[0]
        raise ScheduleError(
            f"line {self.line}: cannot be read as a shell script at "
            f"{shown(rest) if rest else 'its end'}; check its quotes, brackets and blocks"
        )

    def fields(self) -> list[str]:
        """The arguments that the next word becomes."""
        begin, has_braces = self.at, self.sees(_BRACE_EXPANSION)
        fields = [part for part in self._word("", False).split(_BREAK) if part.strip(" \t\n")]
        self.budget.spend(len(fields))
        return [mark(self.text[begin : self.at])] if has_braces else list(map(_unsplit, fields))

    def whole_word(self, closer: str = "") -> str:
        """The next word where it is not split, or the text up to the `closer`."""
        return _unsplit(self._word(closer, quoted=bool(closer)))

    def _word(self, closer: str, quoted: bool) -> str:
        pieces = []
        with self.budget.deeper():
            while True:
                plain = self.expect(_PLAIN[closer])[0]
                pieces.append(self._expanded((plain,), quoted) if plain and closer else plain)
                if not (opener := self.take(_SPECIAL if closer == '"' else f'{_SPECIAL}|"')):
                    return "".join(pieces)
                pieces.append(self._special(opener, closer, quoted))
                self.budget.spend(characters=len(pieces[-1]))

    def _special(self, opener: re.Match[str], closer: str, quoted: bool) -> str:
        """What an escape, a quotation or an expansion gives."""
        known = None
        match opener[0]:
            case "\\\n":
                return ""
            case "\\":
                escaped, escapable = self.expect(".?")[0], "$`\\" + '"' * (closer != "document")
                return _QUOTED + ("\\" if quoted and escaped not in escapable else "") + escaped
            case "'":
                return "'" if quoted else _QUOTED + self.expect("([^']*)'")[1]
            case '"':
                text = _QUOTED if self.sees('"') else self._word('"', quoted=True)
                self.expect('"')
                return text
            case "${":
                return self._parameter(quoted)
            case "$" if name := self.take(r"[A-Za-z_]\w*|[\d@*#?$!]"):
                return self._expanded(self._value(name[0]), quoted, name[0])
            case "$" if quoted or not self.take(r"(?s)'(?:[^'\\]*+\\.)++[^'\\]*+'"):
                return "" if not quoted and self.sees("['\"]") else "$"  # Only escapes differ.
            case "$((":
                known = self.arithmetic()
            case "`":
                with self.reading(self.expect(r"(?s)((?:[^`\\]|\\.)*+)`")[1], self.line):
                    known = self.output("")
            case "$(" | "<(" | ">(":
                known = self.output(")")
        return self._expanded((known or mark(self.text[opener.start() : self.at]),), quoted)

    def _expanded(self, value: Elements | None, quoted: bool, name: str = "") -> str:
        """A value as a part of a word. Outside quotes, it is split at blanks."""
        value = (mark(f"${name}"),) if value is None else value
        if quoted:
            return f"{_BREAK} {_BREAK}".join(_QUOTED + element for element in value)
        text = (
            doubted(" ".join(value), "$IFS") if "IFS" in self.variables.values else " ".join(value)
        )
        return re.sub(r"[ \t\n]+", rf"{_BREAK}\g<0>{_BREAK}", text)

    def _value(self, name: str, subscript: str = "0") -> Elements | None:
        if re.fullmatch("[1-9@*]", name):
            name, subscript = "@", str(int(name) - 1) if name.isdigit() else name
        value = self.variables.get(name)
        if subscript in ("@", "*"):  # The environment holds no arrays.
            return (value or ()) if subscript == "@" else (" ".join(value or ()),)
        # An unknown element may stand for any number of words, which moves those after it.
        if re.fullmatch("[0-9]", subscript) and not MARK.search(
            "".join((value or ())[: int(subscript)])
        ):
            return (value or ())[int(subscript) :][:1] or None
        return (mark(f"${name}"),)

    def _parameter(self, quoted: bool) -> str:
        """What follows `${`. A variable that the script has not set takes its default."""
        prefix, name, subscript, kind = self.expect(_PARAMETER).groups("")
        value = self._value(name, subscript or "0")
        with self.variables.maybe():
            operand = self._word("}", quoted)
        self.expect(r"\}")
        text = " ".join(value or ())
        if prefix or (operand and not kind and value != ()):  # A length, a pattern or a slice.
            return self._expanded(None, quoted, name)
        # After a branch, an empty variable may also be one that is not set.
        is_unsure = MARK.search(text) or (":" not in kind and not text and value is not None)
        if kind in ("", "?", ":?") or (text and not is_unsure and "+" not in kind):
            return self._expanded(value, quoted, name)
        if is_unsure or ("+" in kind and not text):
            either = f"{'' if '+' in kind else text} {doubted(_unsplit(operand), f'${name}')}"
            operand = self._expanded((either.strip(),), quoted)
        if "=" in kind:
            self.variables.set(name, (_unsplit(operand),))
        return operand or self._expanded(("",), quoted)

    def arithmetic(self) -> str | None:
        """The value of what follows `((`, if it is plain arithmetic on whole numbers."""
        text = self.whole_word(")")
        while text.count("(") > text.count(")") or not self.take(r"\)\)"):
            text += self.expect("[()]")[0] + self.whole_word(")")
            self.budget.spend(characters=len(text))
        self.variables.forget(*map("".join, re.findall(_ASSIGNED, text)))
        digits = re.sub(r"\b[A-Za-z_]\w*+", self._whole_number, text)
        if not re.fullmatch(r"[-+*/%()0-9\s]{1,400}", digits):
            return None
        try:
            return str(_integer(ast.parse(" ".join(digits.split()), mode="eval").body))
        except (SyntaxError, ArithmeticError, MemoryError, RecursionError):
            return None

    def _whole_number(self, name: re.Match[str]) -> str:
        text = "".join(self._value(name[0]) or ())
        return text if re.fullmatch("[0-9]{1,19}", text) else "?"


def _unsplit(word: str) -> str:
    return word.replace(_BREAK, "").replace(_QUOTED, "")


def _integer(node: ast.expr) -> int:
    """The value of an expression on which Python and the shell agree: nothing in it is negative."""
    match node:
        case ast.Constant(int(value)):
            pass
        case ast.BinOp(left, kind, right) if type(kind) in _OPERATIONS:
            value = _OPERATIONS[type(kind)](_integer(left), _integer(right))
        case _:
            raise ArithmeticError
    if not 0 <= value < 2**63:
        raise OverflowError
    return value
