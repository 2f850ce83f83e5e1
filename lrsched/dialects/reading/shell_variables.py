"""A script's variables, as far as reading can tell them.

Text that only a run could give, such as a command's output, is replaced by a mark: its origin
between two NULs, which no script can hold. Marks travel through assignments like any other text,
so only the words that depend on one are lost, and the error can name the origin. A word that may
or may not be there, as after a branch, is "doubted": it keeps its text and gains a mark.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias
from urllib.parse import quote, unquote

from lrsched.dialects.reading.limits import Budget

Elements: TypeAlias = tuple[str, ...]  # As in bash, a plain variable is an array of one.
Changes: TypeAlias = dict[str, list[Elements | None]]  # Each variable's values, in order.

MARK = re.compile("\0([^\0]*)\0")
# The shell's other state is kept under keys that no variable can have, and so follows branches too.
FOLDER = "(folder)"
_UNSET_UNKNOWN, _ALL_UNKNOWN = "(unset unknown)", "(all unknown)"  # Each holds its cause.


def mark(origin: str) -> str:
    """Stands for unknown text. It is quoted, so that splitting or `eval` cannot take it apart."""
    return f"\0{quote(unmarked(origin)[:160], safe='', errors='replace')}\0"


def unmarked(text: str) -> str:
    """The text for a message, with each mark's origin in its place."""
    return MARK.sub(lambda found: unquote(found[1]), text)


def doubted(text: str, origin: str) -> str:
    return re.sub(r"(?<=[^\s\0])(?!\S)", mark(origin), text)


class Variables:
    def __init__(self, budget: Budget, values: Mapping[str, Elements]) -> None:
        self._budget, self.values = budget, dict(values)
        self._changes: Changes = {}

    def get(self, name: str) -> Elements | None:
        """None if nothing has set the variable."""
        value = self.values.get(name)
        cause = self.values.get(_ALL_UNKNOWN if value is not None else _UNSET_UNKNOWN)
        return (mark(f"${name} after {MARK.sub('', cause[0])}"),) if cause else value

    def set(self, name: str, value: Elements) -> None:
        self._budget.spend(1 + len(value) // 8, sum(map(len, value)))
        self._changes.setdefault(name, [self.values.get(name)]).append(value)
        self.values[name] = value

    def forget(self, *names: str) -> None:
        for name in names:
            self.set(name, self._either(name, [(mark(f"${name}"),), self.get(name)]))

    def forget_all(self, cause: str, for_good: bool = False) -> None:
        """Make every variable and the folder unknown; `for_good`, even those assigned later."""
        cause = MARK.sub("", self.values.get(_UNSET_UNKNOWN, (cause,))[0])  # The first tells most.
        for name, value in list(self.values.items()):
            if name.isidentifier() or name == FOLDER or (name == "@" and value):
                self.set(name, self._either(name, [(mark(f"${name} after {cause}"),), value]))
        for key in (_UNSET_UNKNOWN, _ALL_UNKNOWN)[: 1 + for_good]:
            self.set(key, (cause,))

    @contextmanager
    def apart(self) -> Iterator[Changes]:
        """Collect the changes that a block makes, and take them back afterwards."""
        outer, self._changes = self._changes, {}
        try:
            yield self._changes
        finally:
            for name, (before, *_) in self._changes.items():
                if before is None:
                    del self.values[name]
                else:
                    self.values[name] = before
            self._changes = outer

    def keep(self, changes: Changes) -> None:
        for name, (_, *values) in changes.items():
            for value in values:
                self.set(name, value or ())

    @contextmanager
    def maybe(self) -> Iterator[Changes]:
        """A block that may not run, or may be left at any point."""
        with self.apart() as changes:
            yield changes
        for name, (before, *values) in changes.items():
            before = self.get(name) if name.isidentifier() else before
            self.set(name, self._either(name, [before, *values]))

    def _either(self, name: str, outcomes: Sequence[Elements | None]) -> Elements:
        """Keep the words that all outcomes begin or end with, and doubt those in between.

        A branch often appends a few flags to a long list, and the others should stay known.
        """
        values = list(dict.fromkeys(outcome or () for outcome in outcomes))
        if len(values) == 1:
            return values[0]
        if is_text := all(len(value) <= 1 for value in values):
            values = [tuple(re.findall(r"\s+|\S+", "".join(value))) for value in values]
        self._budget.spend(sum(map(len, values)) // 8)
        head = _common_start(values)
        tail = _common_start([value[len(head) :][::-1] for value in values])[::-1]
        middles = [value[len(head) : len(value) - len(tail)] for value in values]
        if is_text:
            texts = dict.fromkeys(doubted("".join(words), f"${name}") for words in middles if words)
            return ("".join((*head, " ".join(texts), *tail)),)
        return (*head, *(doubted(word, f"${name}") for word in itertools.chain(*middles)), *tail)


def _common_start(values: Sequence[Elements]) -> Elements:
    columns = zip(*values, strict=False)
    return tuple(same[0] for same in itertools.takewhile(lambda c: len(set(c)) == 1, columns))
