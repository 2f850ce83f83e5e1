"""torch's CyclicLR and OneCycleLR, which drive the momentum as well as the rate.

Each function takes one parameter group's arguments, under torch's names.
"""

import math
from typing import NamedTuple

from lrsched.builders.parts import constant, fractional_ramp, piecewise, ramp
from lrsched.dialects.reading.config import one_of
from lrsched.dialects.rules import curves
from lrsched.errors import ScheduleError
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact
from lrsched.shapes import Exponential

# Beside 1, a smaller factor is lost in float64.
_NEGLIGIBLE = 1e-20
_SHAPES = {"cos": "cosine", "linear": "linear"}


class Levels(NamedTuple):
    """The two values that a hyperparameter moves between, and where a one-cycle run leaves it."""

    home: float
    away: float
    final: float


def momentum_levels(base_momentum: object, max_momentum: object) -> Levels:
    high = scalars.non_negative("max_momentum", max_momentum)
    return Levels(high, scalars.non_negative("base_momentum", base_momentum), high)


def cyclic(levels: Levels, up: Exact, down: Exact, mode: object, gamma: object) -> Schedule:
    """Triangles from `home` towards `away`, whose height the mode may shrink."""
    one_of("mode", mode, ("triangular", "triangular2", "exp_range"))
    home, away, _ = levels
    every: Exact
    if mode == "exp_range":
        ratio, every = scalars.non_negative("gamma", gamma), 1
    else:
        ratio, every = (0.5 if mode == "triangular2" else 1.0), curves.round_trip(up, down)
    if ratio == 1:
        return curves.there_and_back(home, away, up, down)

    def paced(schedule: Schedule) -> Schedule:
        return curves.stretched(schedule, every, stairs=mode == "triangular2")

    triangles = curves.there_and_back(0, abs(away - home), up, down)
    if away >= home:
        return triangles * paced(nodes.Exponential(1.0, ratio)) + home
    # Schedules cannot be subtracted, so shrinking dips are full dips plus the part that has faded.
    return curves.there_and_back(home, away, up, down) + triangles * paced(_faded(ratio))


def one_cycle(levels: Levels, total: int, ends: list[float], strategy: object) -> Schedule:
    """Phases that end at `ends` and at the last update. That value holds where torch raises."""
    shape = _SHAPES[one_of("anneal_strategy", strategy, _SHAPES)]
    if ends[0] == 0:
        raise ScheduleError(
            f"pct_start makes the rise 1 step of total_steps={total}, and OneCycleLR then "
            "divides by zero; change pct_start"
        )
    values = [*(levels.home, levels.away, levels.home)[: len(ends) + 1], levels.final]
    knots: list[Exact] = [0, *(scalars.exact("pct_start", end) for end in ends), total - 1]
    phases = piecewise(
        (begin, fractional_ramp(start, end, stop - begin, shape))
        for begin, stop, start, end in zip(knots, knots[1:], values, values[1:], strict=False)
        if stop > begin
    )
    return piecewise([(0, phases), (total - 1, constant(phases(total - 1), 1))])


def _faded(gamma: float) -> Schedule:
    """`1 - gamma ** k`."""
    if gamma > 1:
        raise ScheduleError(
            f"gamma={gamma:g} makes the dips grow until the value is negative; use 1 or less"
        )
    if gamma < _NEGLIGIBLE**0.5:
        return piecewise([(0, ramp(0, 1 - gamma, 1)), (2, constant(1))])
    steps = math.ceil(math.log(_NEGLIGIBLE) / math.log(gamma))
    return ramp(0, 1, steps, Exponential(gamma**steps))
