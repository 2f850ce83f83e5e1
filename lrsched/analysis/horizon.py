"""How many updates to look at, when the user has not said."""

from lrsched.ir.bounds import bounds
from lrsched.ir.outline import phases, term_edges
from lrsched.ir.schedule import Schedule, lowered
from lrsched.numeric.limits import LAST_POSITION

_CYCLES = 4
_LEAST = 10
_FOR_A_CONSTANT = 1000
_BEYOND_ANY_RUN = 2**40


def horizon(schedule: Schedule) -> int:
    """The total. If open-ended: every phase, a few cycles or stairs, and most of a decay."""
    if schedule.total is not None:
        return max(schedule.total, 1)
    starts = [phase.start for phase in phases(schedule)]
    begin, term = starts[-1], lowered(schedule).pieces.terms[-1]
    if begin > _BEYOND_ANY_RUN and len(starts) > _CYCLES + 1:  # Cycles that grow for ever
        return starts[_CYCLES + 1]
    tail = lowered(schedule).pieces.starts[-1]
    turned = max(term_edges(term, tail, LAST_POSITION, _CYCLES))
    top, bottom = (bounds(term, k, LAST_POSITION)[1] for k in (tail, LAST_POSITION // 2))
    decay = 1  # Doubled until the last part has made three quarters of its fall.
    while tail + decay < LAST_POSITION // 2:
        if bounds(term, tail + decay, LAST_POSITION)[1] <= bottom + (top - bottom) / 4:
            break
        decay *= 2
    updates = max(begin + (begin + 3) // 4, turned, tail + decay)
    return min(max(updates, _LEAST), LAST_POSITION) if updates > 1 else _FOR_A_CONSTANT
