"""A script's variables, and what its words expand to.

Some text cannot be known without running the script, such as an environment variable or a command's
output. It is replaced by a mark: the variable's name between two NULs, which no script can hold.
Marks travel through assignments like any other text, so only the words that depend on one are lost,
and the error can name the variable. A word that may or may not be there, as after a branch, is
"doubted": it keeps its text and gains a mark.
"""

import ast
import itertools
import operator
import re
from collections.abc import Callable, Sequence

from lrsched.dialects.reading.shell_syntax import (
    Arithmetic,
    Assignment,
    Budget,
    Literal,
    Variable,
    Word,
)

MARK = re.compile("\0([^\0]*)\0")

_INTEGER = re.compile(r"\s*-?(0|[1-9][0-9]{0,18})\s*")
_ASSIGNED = re.compile(r"\b([A-Za-z_]\w*+)\s*+(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)")


def mark(name: str = "") -> str:
    """Stands for a variable's unknown value, or without a name, for a command's output."""
    return f"\0{name}\0"


class Variables:
    def __init__(self, budget: Budget, values: dict[str, tuple[str, ...]]) -> None:
        self._budget = budget
        self.values = values  # As in bash, a plain variable is an array of one.

    def copy(self) -> "Variables":
        self._budget.spend(1 + len(self.values) // 4)
        return Variables(self._budget, dict(self.values))

    def assign(self, assignment: Assignment) -> None:
        name, before = assignment.name, self.values.get(assignment.name, ())
        if assignment.is_array:
            kept = before if assignment.operator == "+=" else ()
            value = (*kept, *(field for word in assignment.words for field in self.fields(word)))
        else:
            text = self.text(assignment.words[0]).replace(mark(), mark(name))
            kept = before[:1] if assignment.operator == "+=" else ()
            value = ("".join((*kept, mark(name) if MARK.fullmatch(text) else text)), *before[1:])
        if assignment.operator.startswith("["):
            value = tuple(self._doubted(name, element) for element in (*before, value[0]))
        self._budget.spend(len(value), sum(map(len, value)))
        self.values[name] = value

    def forget(self, name: str) -> None:
        self.values[name] = (mark(name),)

    def forget_assigned(self, expression: str) -> None:
        """Forget the variables that an arithmetic expression changes."""
        for before, after in _ASSIGNED.findall(expression):
            self.forget(before or after)

    def merge(self, outcomes: "Sequence[Variables]") -> None:
        """Take on what the outcomes of a branch agree on, and doubt the rest."""
        for name in {name: None for outcome in outcomes for name in outcome.values}:
            values = list(dict.fromkeys(outcome.values.get(name, ()) for outcome in outcomes))
            if len(values) == 1:
                self.values[name] = values[0]
            elif all(len(value) <= 1 for value in values):
                words = [tuple("".join(value).split()) for value in values]
                self.values[name] = (" ".join(self._shared(name, words)),)
            else:
                self.values[name] = self._shared(name, values)

    def fields(self, word: Word) -> list[str]:
        """The arguments that a word becomes: an unquoted variable is split at blanks."""
        fields: list[list[str]] = [[]]
        for piece in word:
            for i, element in enumerate(self._elements(piece)):
                unquoted = isinstance(piece, Variable) and not piece.quoted
                parts = re.split(r"\s+", element) if unquoted else [element]
                self._budget.spend(len(parts), len(element))
                for j, part in enumerate(parts):
                    if i or j:
                        fields.append([])
                    if part or not unquoted:
                        fields[-1].append(part)
        return ["".join(field) for field in fields if field]

    def text(self, word: Word) -> str:
        texts = []
        for piece in word:
            texts.append(" ".join(self._elements(piece)))
            self._budget.spend(characters=len(texts[-1]))
        return "".join(texts)

    def _elements(self, piece: object) -> Sequence[str]:
        match piece:
            case Literal(text):
                return [text]
            case Variable():
                return self._variable(piece)
            case Arithmetic(expression):
                return [self._arithmetic(self.text(expression))]
        return [mark()]

    def _variable(self, variable: Variable) -> Sequence[str]:
        """The elements that a parameter expands to, after an operator such as `:-` or `:+`."""
        name, _, subscript, kind, operand = variable
        if name in ("@", "*"):
            name, subscript = "@", "@"
        elif re.fullmatch("[1-9]", name):
            name, subscript = "@", str(int(name) - 1)
        value = self.values.get(name)
        if value is not None and subscript not in ("@", "*"):
            # An unknown element may stand for any number of words, which moves those after it.
            known = re.fullmatch("[0-9]", subscript) and (
                len(value) == 1 or not any(map(MARK.search, value[: int(subscript)]))
            )
            value = (value[int(subscript) :][:1] or None) if known else (mark(name),)
        text = " ".join(value or ())
        name = variable.name
        if kind in ("", "?", ":?"):
            return [mark(name)] if value is None else value
        if kind == "edit":
            return [self._doubted(name, text) or mark(name)]
        is_set = bool(text) if kind.startswith(":") else value is not None
        if MARK.search(text) or (value is None and kind.endswith("+")):
            either = self._doubted(name, self.text(operand))
            return [either if kind.endswith("+") else f"{text} {either}".strip()]
        if kind.endswith("+"):
            return [self.text(operand) if is_set else ""]
        if is_set:
            return value or ()
        default = self.text(operand)
        if kind.endswith("="):
            self.values[name] = (default,)
        return [default]

    def _arithmetic(self, expression: str) -> str:
        """The value of `$((expression))` as text, or a mark if it is not plain arithmetic."""
        self.forget_assigned(expression)
        if unknown := MARK.search(expression):
            return unknown[0]
        for name in re.findall(r"\b[A-Za-z_]\w*", expression[:400]):
            if not _INTEGER.fullmatch(" ".join(self.values.get(name, ()))):
                return mark(name)
        if not re.fullmatch(r"[-+*/%()\w\s]{1,400}", expression, re.ASCII):
            return mark()
        digits = re.sub(r"\b[A-Za-z_]\w*", lambda m: f"({self.values[m[0]][0]})", expression)
        if re.search(r"[0-9][A-Za-z_]", digits):
            return mark()
        try:
            return str(_integer(ast.parse(" ".join(digits.split()), mode="eval").body))
        except (SyntaxError, ArithmeticError, MemoryError, RecursionError):
            return mark()

    def _shared(self, name: str, outcomes: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
        """Keep the words that all outcomes begin or end with, and doubt those in between.

        A branch often appends a few flags to a long list, and the others should stay known.
        """
        head = _common_start(outcomes)
        rests = [outcome[len(head) :] for outcome in outcomes]
        tail = _common_start([rest[::-1] for rest in rests])[::-1]
        between = [word for rest in rests for word in rest[: len(rest) - len(tail)]]
        self._budget.spend(len(outcomes), sum(len(word) for words in outcomes for word in words))
        return (*head, *(self._doubted(name, word) for word in between), *tail)

    def _doubted(self, name: str, text: str) -> str:
        words = text.split()
        self._budget.spend(len(words), len(text) + len(words) * len(name))
        return " ".join(word if word.endswith("\0") else word + mark(name) for word in words)


def _common_start(outcomes: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    columns = zip(*outcomes, strict=False)
    return tuple(same[0] for same in itertools.takewhile(lambda c: len(set(c)) == 1, columns))


def _quotient(a: int, b: int) -> int:
    """The shell rounds towards 0."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
}


def _integer(node: ast.expr) -> int:
    """The value of an expression on which Python's grammar and the shell's agree."""
    match node:
        case ast.Constant(int(value)):
            pass
        case ast.UnaryOp(ast.USub(), ast.Constant() as operand):
            value = -_integer(operand)
        case ast.BinOp(left, ast.Pow(), right) if 0 <= (exponent := _integer(right)) < 64:
            value = _integer(left) ** exponent
        case ast.BinOp(left, kind, right) if type(kind) in _OPERATIONS:
            value = _OPERATIONS[type(kind)](_integer(left), _integer(right))
        case _:
            raise ArithmeticError
    if abs(value) >= 2**63:
        raise OverflowError
    return value
