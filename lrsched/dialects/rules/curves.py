"""Curves that several libraries share, with lengths that need not be whole numbers."""

import math
from fractions import Fraction
from typing import TypeAlias

from lrsched.builders.parts import constant, fractional_ramp, piecewise, repeat
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact
from lrsched.shapes import Composed, Polynomial, ShapeLike

# Each batch size, after the update from which it applies.
Batches: TypeAlias = tuple[tuple[int, int], ...]


def simplest(number: float | Exact) -> Exact:
    """A fraction with a small denominator that is within a few roundings of this number.

    A float's exact denominator is huge, and would take a clock's integer arithmetic past int64.

    >>> simplest(100 / 3), simplest(4.0)
    (Fraction(100, 3), 4)
    """
    exact = Fraction(number)
    nearby = (exact.limit_denominator(10**digits) for digits in range(18))
    found = next((near for near in nearby if math.isclose(near, exact, rel_tol=5e-16)), exact)
    return found.numerator if found.denominator == 1 else found


def span(key: str, value: object) -> Exact:
    """A number of steps above 0, which the library does not round."""
    steps = scalars.exact_position(key, value)
    if steps < 1e-6:
        raise ScheduleError(f"{key}={shown(value)} is too small; use a number of steps above 0")
    return simplest(steps)


def stretched(schedule: Schedule, factor: Exact, *, stairs: bool = False) -> Schedule:
    """`schedule(k / factor)`, or with stairs `schedule(k // factor)`."""
    if factor == 1 and not stairs:
        return schedule
    return nodes.Clock(schedule, 1 / Fraction(factor), stair=1 if stairs else None)


def polynomial(start: float, end: float, steps: Exact, power: float) -> Schedule:
    """`end + (start - end) * (1 - p) ** power`, where `0 ** 0` is 1."""
    if power == 0:
        return constant(start)
    return fractional_ramp(start, end, steps, "linear" if power == 1 else Polynomial(power))


def cosine(start: float, end: float, steps: Exact, power: float) -> Schedule:
    """`end + (start - end) * cos(pi * p / 2) ** (2 * power)`, where `0 ** 0` is 1."""
    if power == 0:
        return constant(start)
    shape: ShapeLike = "cosine" if power == 1 else Composed(Polynomial(power), "cosine")
    return fractional_ramp(start, end, steps, shape)


def round_trip(there: Exact, back: Exact) -> Exact:
    """The sum of two lengths, simplified, since adding fractions multiplies their denominators."""
    return 2 * there if there == back else simplest(there + back)


def there_and_back(
    home: float, away: float, there: Exact, back: Exact, shape: ShapeLike = "linear"
) -> Schedule:
    """From `home` to `away` and back again, for ever."""
    period = round_trip(there, back)
    # `repeat` needs a whole period, so the cycle is built on a finer clock and then sped up.
    turn = min(there, period) * period.denominator
    out = fractional_ramp(home, away, turn, shape)
    cycle = piecewise(
        [(0, out), (turn, fractional_ramp(away, home, period.numerator - turn, shape))]
    )
    return stretched(repeat(cycle, period=period.numerator), Fraction(1, period.denominator))


def cosine_wave(start: float, end: float, half: Exact) -> Schedule:
    """A cosine that reaches `end` after `half` steps, and is not stopped there.

    The first fall is a part of its own, so a run that ends within it is left with a plain ramp.
    """
    half = simplest(half)
    later = there_and_back(end, start, half, half, "cosine")
    return piecewise([(0, fractional_ramp(start, end, half, "cosine")), (half, later)])


def not_before(first: Exact, begin: Exact, part: Schedule) -> tuple[Exact, Schedule]:
    """A place for `piecewise`: the part counts from `begin`, but applies only from `first` on.

    >>> from lrsched import ramp
    >>> at, part = not_before(3, 2, ramp(4, 0, 4))
    >>> at, part(0)
    (3, 3.0)
    """
    return (begin, part) if begin >= first else (first, nodes.Clock(part, shift=first - begin))


def consumed(batches: Batches, updates: int) -> int:
    """The samples or tokens in the first `updates` updates."""
    stretches = nodes.Paced(constant(0), batches).stretches()
    since, before, size = max(stretch for stretch in stretches if stretch[0] <= updates)
    return before + (updates - since) * size


def updates_for(batches: Batches, amount: int) -> int:
    """The updates that it takes to consume at least so many samples or tokens."""
    return nodes.Paced(constant(0, amount), batches).total or 0
