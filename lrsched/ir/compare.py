"""The first update at which two schedules differ, at a cost that follows their parts.

Each resume compares the saved schedule with the new one, and reading every update of a long run
would take too long. So the pieces of both are laid side by side. Equal pieces need no reading.
Unequal ones are smooth between their edges, so they are sampled at the edges and on a grid, and a
bisection then finds where a difference begins.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lrsched.ir.outline import term_edges
from lrsched.ir.schedule import Schedule, lowered
from lrsched.ir.terms import Call, Term
from lrsched.numeric.limits import LAST_POSITION
from lrsched.numeric.ops import Value

# Two ways of writing one curve round differently, by far less than this.
TOLERANCE = 1e-12
# So many updates can be read one by one within a second.
EXACT_UPDATES = 1_000_000
_SAMPLES = 16
_REPEATS = 16


def apart(x: Value, y: Value, tolerance: float = TOLERANCE, floor: float = 0) -> Value:
    """Whether two rates differ by over `tolerance` of the larger, and by over `floor`.

    Arrays give an array.
    """
    gap = abs(x - y)
    return (gap > tolerance * x) & (gap > tolerance * y) & (gap > max(floor, 1e-300))


def first_difference(
    a: Schedule,
    b: Schedule,
    last: int = LAST_POSITION,
    tolerance: float = TOLERANCE,
    floor: float = 0,
) -> int | None:
    """The first position up to `last` where the values are `apart`, as far as sampling shows."""
    ours, theirs = lowered(a).curve, lowered(b).curve

    def differ(k: int) -> bool:
        return bool(apart(ours(k), theirs(k), tolerance, floor))

    def look(terms: Sequence[Term], begin: int, end: int) -> int | None:
        return next(filter(differ, probes(terms, begin, end, _REPEATS)), None)

    if a is b:
        return None
    for begin, end, terms in shared_spans(a, b, min(last, LAST_POSITION)):
        if terms[0] == terms[1] or (found := look(terms, begin, end)) is None:
            continue
        # Bisect. A difference may come and go, so the whole earlier half is sampled again, and not
        # just the midpoint.
        while begin < found:
            middle = (begin + found - 1) // 2
            earlier = look(terms, begin, middle)
            begin, found = (middle + 1, found) if earlier is None else (begin, earlier)
        return found
    return None


class Comparison(NamedTuple):
    first: int | None
    sampled_from: int | None  # From here on, a difference before `first` may have been missed.


def compare(a: Schedule, b: Schedule) -> Comparison:
    """`first_difference`, with a full reading of the pieces where sampling could miss something.

    Sampling can pass by a difference in a few of many cycles. So unequal pieces that hold cycles,
    stairs or arithmetic are also read at every update, up to `EXACT_UPDATES` in all.
    """
    first, budget = first_difference(a, b), EXACT_UPDATES
    for begin, end, terms in shared_spans(a, b, LAST_POSITION if first is None else first):
        if terms[0] == terms[1] or not any(term.children for term in terms):
            continue
        read = range(begin, min(end + 1, begin + budget))
        if read and (differs := apart(a.values(read), b.values(read))).any():
            return Comparison(begin + int(differs.argmax()), None)
        if read.stop <= end:
            return Comparison(first, read.stop)
        budget -= len(read)
    return Comparison(first, None)


def shared_spans(
    a: Schedule, b: Schedule, last: int
) -> Iterator[tuple[int, int, tuple[Call, Call]]]:
    """The first position, last position and two terms of each span in which neither changes."""
    for first, end, ours in lowered(a).pieces.spans(0, last):
        for begin, stop, theirs in lowered(b).pieces.spans(first, end):
            yield begin, stop, (ours, theirs)


def probes(terms: Sequence[Term], first: int, last: int, repeats: int) -> Iterator[int]:
    """Rising positions that show what the terms do: both sides of each edge, and a grid between."""
    edges = {k for term in terms for k in term_edges(term, first, last, repeats, tables=True)}
    for begin, stop in itertools.pairwise([*sorted(edges), last + 1]):
        length = stop - begin
        if length <= 2 * _SAMPLES:
            yield from range(begin, stop)
        else:
            # Doubling distances catch curves that part early and both decay to 0.
            doubling = (2**i for i in range((length - 1).bit_length()))
            even = ((length - 1) * i // _SAMPLES for i in range(_SAMPLES + 1))
            yield from sorted({begin + offset for offset in (*doubling, *even)})
