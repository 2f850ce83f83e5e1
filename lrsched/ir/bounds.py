"""Limits on what a term computes over a span of positions, found without visiting them.

A schedule can have 2**53 positions, so a search for its peak or for a crossing cannot read them
all. The method here is interval arithmetic. A term without children is monotonic, so its two ends
bound it, and the bounds of any other term follow from those of its children.
"""

from lrsched.ir.terms import Call, Divided, Lookup, Pieces, Stairs, Term, python_curve
from lrsched.numeric.ops import PYTHON


def bounds(term: Term, first: int, last: int) -> tuple[float, float]:
    """No value from `first` to `last` lies outside these two."""
    match term:
        case Pieces():
            each = [bounds(piece, a, b) for a, b, piece in term.spans(first, last)]
            return min(low for low, _ in each), max(high for _, high in each)
        case Lookup(values):
            return min(values[first : last + 1]), max(values[first : last + 1])
        case Divided():
            return bounds(term.inner, *term.inner_span(first, last))
        case Call(formula, _, (a, b)):
            # Values are never negative, so every pointwise operation rises with its arguments. Each
            # pair of bounds stands in for a curve, which is the low one at 0 and the high at 1.
            sides = bounds(a, first, last).__getitem__, bounds(b, first, last).__getitem__
            combined = formula(PYTHON, *sides)
            return combined(0), combined(1)
    curve = python_curve(term)
    low, high = sorted((curve(first), curve(last)))
    return low, high


def largest_integer(term: Term, first: int, last: int) -> int:
    """A bound on the size of each integer that the term holds, or computes from `first` to `last`.

    It tells an evaluator whether a narrow integer type is enough.
    """
    match term:
        case Pieces():
            return max(largest_integer(piece, a, b) for a, b, piece in term.spans(first, last))
        case Lookup():
            return last
        case Divided():
            scale, shift, period = term.clock
            # An evaluator holds all pieces of a cycle, also those that are never reached.
            held = term.turns(first, last) if isinstance(term, Stairs) else (0, period - 1)
            own = (last, scale, abs(shift), period, scale * last, scale * last + shift)
            return max(*own, largest_integer(term.inner, *held))
    # The other formulas take distances between the position and their whole numbers.
    marks = [0, *(number for number in term.numbers if isinstance(number, int))]
    inside = (largest_integer(child, first, last) for child in term.children)
    return max(max(last, *marks) - min(first, *marks), *inside, 0)
