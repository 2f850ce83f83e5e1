"""The normal form that evaluators run: flat pieces over integer positions.

`Pieces` lists terms with the position at which each takes over. A term is a `Call` of a formula on
plain numbers and on other terms, so evaluating it needs no knowledge of nodes. Stairs and equal
cycles may never end, and so cannot be listed. Each is one `Divided` term, which finds its place by
integer division.

`Host` turns terms into nested closures once, so that `s(k)` is a binary search and a few calls.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from lrsched.ir.formulas import Formula, cycles, stairs
from lrsched.numeric.ops import PYTHON, Curve, Ops
from lrsched.shapes import Shape


@dataclass(frozen=True, eq=False, slots=True)
class Label:
    """What a person would call a term. The pieces of one phase share one label object."""

    name: str
    shape: Shape | None = None
    until: int = 0  # Where a ramp would end, if nothing took over before.


@dataclass(slots=True)
class Call:
    """A formula with its arguments.

    One without children is monotonic over the positions where it applies. `bounds` relies on that.
    """

    formula: Formula
    numbers: tuple[int | float, ...]
    children: tuple["Term", ...]
    label: Label = field(compare=False)


class Divided(Call):
    """A term that divides the positions into turns, such as stairs or cycles.

    By position `k`, its clock has ticked `scale * k + shift` times, and a turn is `period` ticks.
    All three are integers, so a turn of a fractional number of updates is still exact.
    """

    __slots__ = ()
    FORMULA: ClassVar[Formula]

    @property
    def clock(self) -> tuple[int, int, int]:
        """The scale, the shift and the period."""
        scale, shift, period = map(int, self.numbers)
        return scale, shift, period

    @property
    def inner(self) -> "Term":
        return self.children[0]

    def turns(self, first: int, last: int) -> tuple[int, int]:
        """The turns in which these two positions fall."""
        scale, shift, period = self.clock
        return (scale * first + shift) // period, (scale * last + shift) // period

    def inner_span(self, first: int, last: int) -> tuple[int, int]:
        """The lowest and highest position at which `inner` is read from `first` to `last`."""
        raise NotImplementedError


class Stairs(Divided):
    """`inner` at the number of whole turns."""

    __slots__ = ()
    FORMULA = stairs
    inner_span = Divided.turns


class Cycles(Divided):
    """`inner` at the ticks since the last whole turn."""

    __slots__ = ()
    FORMULA = cycles

    def inner_span(self, first: int, last: int) -> tuple[int, int]:
        scale, shift, period = self.clock
        (turn, begin), (last_turn, end) = (divmod(scale * k + shift, period) for k in (first, last))
        return (begin, end) if turn == last_turn else (0, period - 1)


@dataclass(slots=True)
class Lookup:
    """`values[k]`."""

    values: tuple[float, ...]


@dataclass(slots=True)
class Pieces:
    """`terms[i]` applies from `starts[i]` on. The first start is 0."""

    starts: tuple[int, ...]
    terms: tuple[Call, ...]

    def at(self, k: int) -> Call:
        return self.terms[bisect_right(self.starts, k) - 1]

    def spans(self, first: int, last: int) -> Iterator[tuple[int, int, Call]]:
        """The first position, last position and term of each piece within `first..last`."""
        stop = bisect_right(self.starts, last)
        for i in range(bisect_right(self.starts, first) - 1, stop):
            end = self.starts[i + 1] - 1 if i + 1 < stop else last
            yield max(self.starts[i], first), end, self.terms[i]


Term: TypeAlias = Call | Lookup | Pieces


@dataclass(frozen=True)
class Host:
    """An evaluator for Python or NumPy, which picks the piece that applies and runs only that."""

    ops: Ops
    lookup: Callable[[tuple[float, ...]], Curve]
    choose: Callable[[tuple[int, ...], Sequence[Curve]], Curve]

    def bind(self, term: Term) -> Curve:
        match term:
            case Call(formula, numbers, children):
                return formula(self.ops, *numbers, *map(self.bind, children))
            case Lookup(values):
                return self.lookup(values)
            case Pieces(starts, terms):
                return self.choose(starts[1:], [self.bind(piece) for piece in terms])


def _choose(boundaries: tuple[int, ...], curves: Sequence[Curve]) -> Curve:
    return lambda k: curves[bisect_right(boundaries, k)](k)


PYTHON_HOST = Host(PYTHON, lambda values: values.__getitem__, _choose)
python_curve = PYTHON_HOST.bind
