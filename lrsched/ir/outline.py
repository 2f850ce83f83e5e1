"""Where a schedule changes course, read from its normal form.

There are two views. Phases are what a person would name, such as a warm-up or a decay, and serve
summaries and `extend`. One phase may be several pieces, which lowering marks with one shared
`Label`. Edges are all the positions where the formula changes, inside stairs and cycles too. An
error by one update shows there, so comparisons and the parity checks read around them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from lrsched.ir import formulas
from lrsched.ir.bounds import bounds
from lrsched.ir.schedule import Schedule, lowered
from lrsched.ir.terms import Call, Divided, Lookup, Pieces, Stairs, Term, python_curve
from lrsched.numeric.limits import LAST_POSITION
from lrsched.shapes import Shape

_MAX_SPLITS = 400


class Phase(NamedTuple):
    """The updates `start <= k < stop`. The last phase has no stop."""

    start: int
    stop: int | None
    name: str
    shape: Shape | None


def phases(schedule: Schedule) -> list[Phase]:
    """The stretches that a person would name: a ramp, a constant, a power law, cycles."""
    pieces = lowered(schedule).pieces
    heads = [(0, pieces.terms[0])]
    for start, before, term in zip(pieces.starts[1:], pieces.terms, pieces.terms[1:], strict=False):
        # A new label begins a phase. All constants share one label, so there a new value does.
        level = term.label.name == "constant"
        if (
            term != before
            if level and before.label is term.label
            else before.label is not term.label
        ):
            heads.append((start, term))
    stops = [*(start for start, _ in heads[1:]), None]
    return [
        Phase(start, stop, term.label.name, term.label.shape)
        for (start, term), stop in zip(heads, stops, strict=True)
    ]


def interrupts_a_ramp(schedule: Schedule, k: int) -> bool:
    """Whether a ramp is still under way at `k`, and what takes over starts from its value."""
    before = lowered(schedule).pieces.at(k - 1)
    just_begun = before.formula is formulas.constant  # A ramp's first update is a piece of its own.
    return k < before.label.until and (
        just_begun or math.isclose(python_curve(before)(k), schedule(k))
    )


def settles_at(schedule: Schedule) -> int | None:
    """The position from which the value no longer changes, if there is one."""
    pieces = lowered(schedule).pieces
    if schedule.total is not None:
        return min(schedule.total, pieces.starts[-1]) if _is_level(pieces) else schedule.total
    return pieces.starts[-1] if _is_level(pieces) else None


def edges(schedule: Schedule, last: int = LAST_POSITION, repeats: int = 4) -> list[int]:
    """The positions up to `last` at which a new piece begins, with 0.

    Of endless stairs and cycles, each piece contributes its first `repeats`.
    """
    return sorted(set(term_edges(lowered(schedule).pieces, 0, last, repeats)))


def term_edges(
    term: Term, first: int, last: int, repeats: int, tables: bool = False
) -> Iterator[int]:
    """The edges of one term, unsorted.

    `tables` adds the fine ones, which a comparison needs: every entry of a table, the last
    stairs and cycles as well as the first, and the places where a floor or ceiling takes over.
    """
    yield first
    match term:
        case Pieces():
            for begin, end, piece in term.spans(first, last):
                yield from term_edges(piece, begin, end, repeats, tables)
        case Lookup() if tables:
            yield from range(first, last + 1)
        case Divided():
            scale, shift, period = term.clock
            low, high = term.turns(first, last)
            turns = list(range(low, min(low + repeats, high) + 1))
            if tables:  # Two clocks of nearly one speed are furthest apart at the end.
                turns += range(max(high - repeats, turns[-1] + 1), high + 1)
            seen = term.inner_span(first, last)
            if isinstance(term, Stairs):
                inside = term_edges(term.inner, *seen, repeats, tables)
                ticks = [stair * period for stair in (*turns, *inside)]
            else:
                # Nested cycles get fewer repeats, or their edges would multiply.
                offsets = set(term_edges(term.inner, *seen, repeats // 4, tables))
                ticks = [cycle * period + offset for cycle in turns for offset in offsets]
            # A division that rounds up gives the first position that has reached each tick.
            positions = (-((shift - tick) // scale) for tick in ticks)
            yield from (k for k in positions if first <= k <= last)
        case Call(formula, _, children):
            for child in children:
                yield from term_edges(child, first, last, repeats, tables)
            if tables and formula in (formulas.minimum, formulas.maximum):
                yield from _crossings(children[0], children[1], first, last)


def _crossings(a: Term, b: Term, first: int, last: int) -> Iterator[int]:
    """The first positions at which the other term becomes the larger, found by bisection."""
    above, spans = None, [] if a == b else [(first, last)]
    for _ in range(_MAX_SPLITS):
        if not spans:
            return
        begin, end = spans.pop()
        (low, high), (other_low, other_high) = bounds(a, begin, end), bounds(b, begin, end)
        if low < other_high and high > other_low:
            middle = (begin + end) // 2
            spans += [(middle + 1, end), (begin, middle)]
        elif above != (low >= other_high):
            above = low >= other_high
            yield begin
    # The search slows down where the two run close, which is the place to look.
    yield from (begin for begin, _ in spans)


def _is_level(pieces: Pieces) -> bool:
    return pieces.terms[-1].formula is formulas.constant
