"""Turning fitted parameters into the round ones that a person would have written.

Rounding each value by itself would break the fit, because the values trade off against each other.
So the search is greedy: it fixes one value at a round number, has the solver refit the others, and
keeps that number if every row still fits. All values are tried with one digit, then two, and so on.
"""

import math
from collections.abc import Collection, Iterator

from lrsched.analysis.fitting.families import LENGTHS, RATES, Parameters
from lrsched.analysis.fitting.solver import Solver

_ORDER = ("start", "peak", "power", "warmup", "total", "decay", "timescale", "end")
# A value that is rounded last waits until the others have been tried with this many digits.
_WAIT = 3


def rounded(solver: Solver, values: Parameters, held: Collection[str]) -> Parameters | None:
    """The simplest values that fit, or None if no whole lengths do. Those in `held` do not move.

    The order of rounding matters where two values trade off: the floor against the total, and a
    warm-up that has no rows against the peak. So the floor and the warm-up are also tried last.
    """
    late = [None, *(["end"] if "end" in values else [])]
    k, rates, _ = solver.points
    late += ["warmup"] if k[0] > 1 and rates[0] == rates.max() else []
    found = (_one_by_one(solver, values, held, key) for key in late)
    return min(filter(None, found), key=complexity, default=None)


def _one_by_one(
    solver: Solver, values: Parameters, held: Collection[str], late: str | None
) -> Parameters | None:
    """Fix one value at a time, each at the fewest digits that still let the others fit."""
    fixed = set(held)
    for level in range(18 + _WAIT):
        for key in (key for key in _ORDER if key in values and key not in fixed):
            places = level - _WAIT * (key == late)
            tried = list(_candidates(key, values, places, "peak" in fixed))
            if key == "peak" and late == "warmup":
                tried += _other_peaks(values[key], places)
            for candidate in dict.fromkeys(tried):
                if found := solver.solve(values | {key: candidate}, fixed | {key}):
                    values, fixed = found, fixed | {key}
                    break
            else:
                if key in LENGTHS and 10**places > values[key] + 1:
                    return None  # No whole number of updates fits.
    return values


def with_all_digits(solver: Solver, values: Parameters) -> Parameters:
    """Give a rate that is not round, such as peak / 21, all the digits that the log determines.

    The tolerance allows for a trainer's arithmetic, so most logs are far more exact than that.
    """
    points = solver.points
    coarsest = 100 * points.tolerances.min()
    cut = [key for key in RATES if digits(values.get(key, 0)) > 3]
    cut = [key for key in cut if values[key] * 10.0 ** -digits(values[key]) < coarsest]
    if not cut:
        return values
    best = solver.refit(values, cut)
    least = points.misses(solver.family, best).max()
    if points.misses(solver.family, values).max() <= 4 * least:
        return values
    for key in cut:
        trials = (best | {key: to_digits(best[key], places)} for places in range(1, 18))
        best = next(t for t in trials if points.misses(solver.family, t).max() <= 2 * least)
    return best


def digits(value: float) -> int:
    """The significant digits of a number, and none for 0."""
    return len(f"{value:.14e}".partition("e")[0].replace(".", "").strip("0"))


def complexity(values: Parameters) -> int:
    """A cost of 1 for each value other than 0, and 1 per digit, or 2 from the fourth digit on."""
    lengths = [digits(value) for value in values.values() if value]
    return sum(1 + length + max(length - 3, 0) for length in lengths)


def _candidates(key: str, values: Parameters, places: int, has_peak: bool) -> Iterator[float]:
    """Values of `key` to try at `places` digits. A floor may also be a round share of the peak."""
    value, peak = values[key], values["peak"]
    if places <= 0:
        if places == 0 and key in ("start", "end", "warmup"):
            yield 0.0
        return
    near = to_digits(value, places)
    if key in LENGTHS:
        yield round(near)
        if 10**places > value:  # A fit on the edge of the tolerance may round the wrong way.
            yield from (int(value), int(value) + 1)
        return
    if has_peak and key in ("start", "end") and peak and places < 3:
        share = to_digits(value / peak, places)
        yield to_digits(share * peak, 14)
    yield near


def _other_peaks(peak: float, places: int) -> Iterator[float]:
    """Round peaks on either side. Where no row is in the warm-up, the fit may be far from it."""
    if 0 < places <= 2 and peak > 0:
        unit = 10.0 ** (math.floor(math.log10(peak)) + 1 - places)
        others = (to_digits(peak, places) + units * unit for units in (-1, 1, -2, 2, -3, 3))
        yield from (to_digits(other, places) for other in others if other > unit / 2)


def to_digits(value: float, places: int) -> float:
    return float(f"{value:.{places - 1}e}")
