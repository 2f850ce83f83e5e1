"""A bounded number of updates that stand for all those of a long run, each with a weight.

`diff` sums rates over runs that are too long to read in full. An even grid would miss a short
warm-up and alias with cycles. But a schedule is smooth between its edges, so the run is cut at the
edges of both schedules, and each span is summed by Gauss quadrature on whole updates.

Where there are too many cycles or stairs to cut at each, the sum is taken in two dimensions: over
the places within one period, and over the periods. The error is estimated by comparing the result
with the midpoint rule's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lrsched.ir.compare import EXACT_UPDATES, shared_spans
from lrsched.ir.outline import term_edges
from lrsched.ir.schedule import Schedule
from lrsched.ir.terms import Call, Cycles, Divided, Lookup, Pieces, Stairs, Term

Positions: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Spans: TypeAlias = list[tuple[int, int]]  # start <= k < stop

_POINTS_PER_EDGE = 16
# About this many positions are read in all, and at least this many in a span of cycles or stairs.
_BUDGET, _LEAST_BUDGET = EXACT_UPDATES // 2, 256
_APERIODIC = 2**64


class Sample(NamedTuple):
    """A quadrature rule: positions with weights, grouped in panels of neighbouring updates.

    `excess` is the weights minus those of the midpoint rule, and gives the error estimate.
    """

    positions: Positions
    weights: Floats
    excess: Floats
    panels: Positions  # Each is named by its first position.

    def sum(self, values: Floats) -> float:
        """The sum over the whole run of what has these values at the positions."""
        return float((self.weights * values).sum())

    def error(self, values: Floats) -> float:
        """The rough size of the error in `sum`, from how far the two rules part in each panel."""
        panel = np.unique(self.panels, return_inverse=True)[1]
        return 2 * float(np.linalg.norm(np.bincount(panel, self.excess * values)))


def sample(a: Schedule, b: Schedule, updates: int) -> Sample:
    """Every update of a short run, or else rising positions with at least a few in every part."""
    if updates <= EXACT_UPDATES:
        return _singles(np.arange(updates))
    spans = list(shared_spans(a, b, updates - 1))
    stepped = sum(any(term.children for term in terms) for _, _, terms in spans)
    share = max(_BUDGET // max(stepped, 1), _LEAST_BUDGET)
    smooth: Spans = []
    samples = []
    for first, last, terms in spans:
        period = shared_period(terms, first, last)
        cycles = (last + 1 - first) // period
        if cycles > 1 and _turns(terms, first, last) > share // _POINTS_PER_EDGE:
            # At one place in the cycle, the value is smooth from each cycle to the next.
            across = _smooth_sample([(0, cycles)], math.isqrt(share) // 4)
            room = share // len(across.positions)
            along = _smooth_sample(_between_edges(terms, first, first + period - 1, share), room)
            samples.append(_repeated(along, across, period))
            first += cycles * period
        if first <= last:
            smooth += _between_edges(terms, first, last, share)
    if smooth:
        samples.append(_smooth_sample(smooth, _BUDGET))
    return _merged(samples)


def shared_period(terms: Sequence[Term], first: int, last: int) -> int:
    """After how many updates all stairs and cycles that turn within the span line up again."""
    return math.lcm(*(_period(term, first, last) for term in terms))


def _period(term: Term, first: int, last: int) -> int:
    """The term's period in updates: 1 for a single stair, `_APERIODIC` if it has none."""
    match term:
        case Divided():
            scale, _, period = term.clock
            if isinstance(term, Stairs):
                low, high = term.turns(first, last)
                period = 1 if low == high else period * _period(term.inner, low, high)
            return period // math.gcd(scale, period)
        case Call(_, _, children):
            return shared_period(children, first, last)
    return _APERIODIC


def _turns(terms: Sequence[Term], first: int, last: int) -> int:
    """At most how many edges the span holds, counted without listing them."""
    count = 0
    for term in terms:
        match term:
            case Pieces():
                count += sum(1 + _turns([piece], a, b) for a, b, piece in term.spans(first, last))
            case Lookup():
                count += last - first
            case Stairs():
                low, high = term.turns(first, last)
                count += high - low + _turns([term.inner], low, high)
            case Cycles():
                (low, high), (_, _, period) = term.turns(first, last), term.clock
                count += (high - low + 1) * _turns([term.inner], 0, period - 1)
            case Call(_, _, children):
                count += _turns(children, first, last)
    return count


def _between_edges(terms: Sequence[Call], first: int, last: int, budget: int) -> Spans:
    """The span, cut at every edge if the budget allows, and else at the outermost ones."""
    if not any(term.children for term in terms):
        return [(first, last + 1)]
    affordable = _turns(terms, first, last) <= budget // _POINTS_PER_EDGE
    repeats = budget**2 if affordable else 2
    edges = sorted({k for term in terms for k in term_edges(term, first, last, repeats, True)})
    return list(zip(edges, [*edges[1:], last + 1], strict=True))


def _smooth_sample(spans: Spans, budget: int) -> Sample:
    """Three-point Gauss sums on panels that narrow towards both ends of each span.

    The ends are where roots are steep, exponentials are large and jumps have their extremes.
    """
    starts, stops = np.array(spans, dtype=np.int64).T
    lengths = stops - starts
    # Half of the budget goes by length, for a long span whose stairs or cycles were not listed.
    counts = np.maximum(budget / 12 * (1 / len(spans) + lengths / lengths.sum(dtype=float)), 8)
    counts = np.minimum(counts, 2 * lengths).astype(np.int64)
    # For all spans at once: each cut's span, and its number within that span.
    owner = np.repeat(np.arange(len(spans)), counts)
    rank = np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)
    progress, half = rank / (counts[owner] - 1), (lengths[owner] + 1) // 2
    # A panel's distance from the span's end is the geometric mean of an exponential and a cubic
    # spacing. It grows from one update to half the span.
    reach = np.rint(np.sqrt(half**progress * (1 + (half - 1) * progress**3))).astype(np.int64)
    lows = np.sort(np.concatenate([starts, stops, starts[owner] + reach, stops[owner] - reach]))
    widths = np.diff(lows)
    # Spans need not touch, so the stretches between them are no panels.
    inside = (widths > 0) & (lows[:-1] < stops[np.searchsorted(starts, lows[:-1], "right") - 1])
    lows, widths = lows[:-1][inside], widths[inside]

    few = np.concatenate([lows[widths < 3], lows[widths == 2] + 1])
    lows, widths = lows[widths >= 3], widths[widths >= 3]
    inset = (widths * (1 - math.sqrt(3 / 5)) / 2).astype(np.int64)
    offsets = np.stack([inset, widths // 2, widths - 1 - inset])
    # The nodes were rounded to whole updates, so the usual weights do not apply. These are the sums
    # of the Lagrange polynomials over the panel, which makes the rule exact for any parabola.
    x = offsets - (widths - 1) / 2
    y, z = np.roll(x, 1, axis=0), np.roll(x, 2, axis=0)
    weights = widths * ((widths.astype(float) ** 2 - 1) / 12 + y * z) / ((x - y) * (x - z))
    excess = weights - np.outer([0, 1, 0], widths)
    panels = Sample((lows + offsets).ravel(), weights.ravel(), excess.ravel(), np.tile(lows, 3))
    return _merged([_singles(few), panels])


def _singles(positions: Positions) -> Sample:
    return Sample(positions, np.ones(len(positions)), np.zeros(len(positions)), positions)


def _repeated(along: Sample, across: Sample, period: int) -> Sample:
    """A sample of the first cycle, in each of a sample of cycles."""
    excess = np.outer(across.weights, along.excess) + np.outer(across.excess, along.weights)
    return Sample(
        np.add.outer(across.positions * period, along.positions).ravel(),
        np.outer(across.weights, along.weights).ravel(),
        excess.ravel(),
        np.tile(along.panels, len(across.positions)),
    )


def _merged(samples: Sequence[Sample]) -> Sample:
    columns = [np.concatenate(column) for column in zip(*samples, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return Sample(*(column[order] for column in columns))
