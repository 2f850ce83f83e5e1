"""Recipes that fit a log if some of the run's updates were skipped.

When fp16 gradients overflow, a trainer counts the step but holds its scheduler back. The position
then lags behind the step by a whole number that only grows. No solver handles such an unknown in
every row, but a given recipe is easily tested: give each row the least lag that makes it fit, and
see whether the lags stay within reason. So a rough fit that ignores the lag suggests values, and
their combinations are tested, the roundest first.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from lrsched.analysis.fitting.candidates import Candidate, ends_with_log, is_disguised
from lrsched.analysis.fitting.families import CONSTANT, LENGTHS, Family, Parameters
from lrsched.analysis.fitting.rounding import digits, to_digits
from lrsched.analysis.fitting.solver import Points, Solver
from lrsched.analysis.logs.log import Floats

# A loss scale falls from up to 2**32 at the start, and then overflows at most once in about 1,000
# updates. A larger lag is not believed, as it would let a rounded log fit almost any length.
_SKIPS_AT_THE_START, _SKIPPED_SHARE = 25, 0.0025
# A recipe that needs a lag has to be this many digits rounder than luck would make one.
_CONVINCING_DIGITS = 1.5
# Shares of the peak: floors to try, and how far from the rough fit's or the last rate.
_USUAL_FLOORS, _FLOOR_REACH = (0, 0.01, 0.1), 0.05
# These bound the time: the combinations tried, and the rows that ever fewer of them are tested on.
_MOST_OPTIONS, _MOST_RECIPES, _MOST_ROUNDS = 300, 20_000, 30
_SIEVES = ((2, _MOST_RECIPES), (5, 2000), (30, 200), (300, 12))

_Columns: TypeAlias = dict[str, Floats]


def search(
    points: Points, first_steps: tuple[int, ...], total: int | None, families: Iterable[Family]
) -> list[Candidate]:
    """The recipes that fit with a lag, the likeliest first. Their points are the positions."""
    found: list[Candidate] = []
    for family in families:
        if any(other.family == CONSTANT or other.family.name == family.simpler for other in found):
            continue
        unlagged = _from(points, first_steps[0])
        for values in _sieved(family, unlagged, _recipes(family, unlagged, total)):
            # A lag of 1 looks like counting from 1, which is the commoner.
            for first in reversed(first_steps):
                steps = _from(points, first)
                positions, fits = _positions(family, values, steps)
                if fits and not is_disguised(family, values):
                    solver = Solver(family, steps._replace(k=positions))
                    found.append(Candidate(solver, values, first, steps.k - positions))
                    break
    return sorted(found, key=_rank)


def is_likelier(lagging: Candidate, plain: Candidate) -> bool:
    """Whether 14,000 updates with 2 skipped, say, explain a log better than 14,002 with none."""
    # A lag that changes often can mimic any nearby length.
    changes = np.log10(len(np.unique(np.asarray(lagging.lags))))
    return bool(_cost(lagging) + changes + _CONVINCING_DIGITS <= _cost(plain))


def _rank(candidate: Candidate) -> tuple[bool, float]:
    """A run stops at its total. So the last step is a likely total, and an earlier one is not."""
    last = candidate.solver.points.k[-1] + candidate.lag
    total, cost = candidate.values.get("total", np.inf), _cost(candidate)
    if total == last + candidate.first_step:
        cost -= digits(total) - 1
    if candidate.values.get("end") and ends_with_log(candidate):
        cost -= digits(candidate.values["end"])
    return total < last, cost


def _cost(candidate: Candidate) -> float:
    lag = np.log10(max(candidate.lag, 1))
    return float(sum(map(digits, candidate.values.values())) + lag)


def _from(points: Points, first_step: int) -> Points:
    return points._replace(k=np.maximum(points.k - first_step, 0))


def _most_lag(k: Any) -> Any:
    return np.minimum(k, np.floor(_SKIPS_AT_THE_START + _SKIPPED_SHARE * k))


def _recipes(family: Family, points: Points, total: int | None) -> _Columns:
    """Combinations of round values near a rough fit, the roundest first."""
    options: dict[str, dict[float, float]] = {key: {} for key in CONSTANT.keys + family.keys}
    for rough in _rough_fits(family, points, total):
        for key in family.keys:
            is_given = key == "start" or (key == "total" and total)
            for value in [rough[key]] if is_given else _options(key, rough, points):
                # Among equally round values, the nearest comes first.
                distance = abs(value - rough[key]) / (value + rough[key] + 1e-300)
                options[key].setdefault(value, digits(value) + distance)
    if "total" in options and options["total"] and not total:
        # The last row of a whole run is at its total, however odd that is.
        options["total"] |= {points.k[-1] + first_step: 1.0 for first_step in (0, 1)}
    recipes, costs = _Columns(), np.zeros(1)
    for key, costed in options.items():
        values = sorted(costed, key=costed.__getitem__)[:_MOST_OPTIONS]
        sums = (costs[:, None] + np.array([costed[value] for value in values])).ravel()
        kept = np.arange(len(sums))
        if len(sums) > _MOST_RECIPES:
            kept = np.argpartition(sums, _MOST_RECIPES)[:_MOST_RECIPES]
        kept = kept[np.argsort(sums[kept], kind="stable")]
        earlier, new = np.divmod(kept, max(len(values), 1))
        recipes = {name: column[earlier] for name, column in recipes.items()}
        recipes[key], costs = np.array(values)[new], sums[kept]
        if key == CONSTANT.keys[-1] and (rising := int(points.rates.argmax()) - 1) > 0:
            # The warm-up's rows rule out most of its values, before the others multiply them.
            columns = {name: column[:, None] for name, column in recipes.items()}
            _, fits = _positions(CONSTANT, columns, _some(points, rising, _SIEVES[1][0]))
            recipes, costs = {name: column[fits] for name, column in recipes.items()}, costs[fits]
    return recipes


def _rough_fits(family: Family, points: Points, total: int | None) -> Iterator[Parameters]:
    """Fits that ignore the lag, if a lag could explain their gaps. A floor may hide in the lag."""
    held = {"start": 0.0} | ({"total": float(total)} if total and "total" in family.keys else {})
    solver = Solver(family, points)
    for floor in ({}, {"end": 0.0})[: 1 + ("end" in family.keys)]:
        gap, values = solver.closest(held | floor)
        lagged = family.curve(points.k - _most_lag(points.k), values)
        if gap > np.abs(lagged - family.curve(points.k, values)).max() + points.tolerances.max():
            return
        yield values


def _options(key: str, rough: Parameters, points: Points) -> Iterator[float]:
    value, top = rough[key], points.rates.max()
    if key in LENGTHS:
        reach = 2 * _most_lag(points.k[-1] if key != "warmup" else value) + 2
        yield from np.arange(max(round(value - reach), 0), round(value + reach) + 1)[:10_000]
        yield from (round(to_digits(value, places)) for places in (1, 2, 3))
        if key == "warmup" and points.rates[0] == top:  # It may have ended anywhere before.
            yield from range(int(min(points.k[0], _MOST_OPTIONS * 10)) + 1)
    elif key == "end":
        peaks = {to_digits(rough["peak"], places) for places in (1, 2, 3)}
        shares = {*_USUAL_FLOORS, *(to_digits(value / top, places) for places in (1, 2))}
        seen = np.array([value, points.rates[-1]]) / top
        near = (share for share in shares if np.abs(seen - share).min() < _FLOOR_REACH)
        yield from (to_digits(share * peak, 14) for share in near for peak in peaks)
        yield from (to_digits(value, places) for places in (1, 2))
    else:
        guesses = (value, top) if key == "peak" else (value,)
        yield from (to_digits(x, places) for x in guesses for places in (1, 2, 3))


def _sieved(family: Family, points: Points, recipes: _Columns) -> Iterator[Parameters]:
    """The first few recipes that fit ever more of the rows."""
    for rows, most in _SIEVES:
        columns = {key: column[:most, None] for key, column in recipes.items()}
        _, fits = _positions(family, columns, _some(points, len(points.k), rows))
        recipes = {key: column[fits, 0] for key, column in columns.items()}
    for row in zip(*recipes.values(), strict=True):
        yield dict(zip(recipes, map(float, row), strict=True))


def _some(points: Points, stop: int, count: int) -> Points:
    """Rows from all over the first `stop`."""
    return points.take(np.unique(((np.arange(count) + 0.7) / count * stop).astype(int)))


def _positions(family: Family, values: Mapping[str, Any], points: Points) -> tuple[Floats, Any]:
    """The latest positions that fit the rows, and whether there are any, for one recipe or many."""
    k, rates, tolerances = points
    earliest = k - _most_lag(k)

    def excess(at: Floats) -> Any:
        return (family.curve(at, values) - rates) / tolerances

    positions = k + np.zeros_like(values["peak"])
    for _ in range(_MOST_ROUNDS):
        # Going back, the curve climbs its decay, and falls again only in its warm-up.
        moved = _latest(
            lambda at: (excess(at) >= -1) | (at <= values["warmup"]), positions, earliest
        )
        moved = _latest(lambda at: excess(at) <= 1, moved, earliest)
        fits = (np.abs(excess(moved)) <= 1).all(axis=-1, keepdims=True)
        # The lag never shrinks, and the position never goes back.
        moved = k - np.maximum.accumulate(k - moved, axis=-1)
        moved = np.minimum.accumulate(moved[..., ::-1], axis=-1)[..., ::-1]
        is_open = fits & (moved != positions)
        positions = moved
        if not is_open.any():
            break
    return positions, (np.abs(excess(positions)) <= 1).all(axis=-1)


def _latest(holds: Callable[[Floats], Any], start: Floats, earliest: Floats) -> Floats:
    """By bisection, the latest position up to `start` where it holds, or else `earliest`."""
    low, high = np.where(holds(start), start, np.minimum(earliest, start)), start
    while (high - low > 1).any():
        middle = np.floor((low + high) / 2)
        is_early = holds(middle)
        low, high = np.where(is_early, middle, low), np.where(is_early, high, middle)
    return low
