"""Recipes that fit a log if some of the run's updates were skipped.

When fp16 gradients overflow, a trainer counts the step but holds its scheduler back. The position
then lags behind the step by a whole number that only grows. No solver handles such an unknown in
every row, but `lags` can test any given recipe. So a rough fit that ignores the lag suggests
values, and their combinations are tested, the roundest first.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from lrsched.analysis.fitting.candidates import Candidate, is_another_curve
from lrsched.analysis.fitting.families import CONSTANT, FAMILIES, LENGTHS, Family, Parameters
from lrsched.analysis.fitting.lags import lagged_positions, most_lag
from lrsched.analysis.fitting.rounding import digits, to_digits
from lrsched.analysis.fitting.solver import Points, Solver
from lrsched.analysis.logs.log import Floats

# A recipe with skips is preferred to one without only if its cost is this many digits lower.
_CONVINCING_DIGITS = 1.5
# As shares of the peak: the floors to try, if within this reach of the fitted floor or last rate.
_USUAL_FLOORS, _FLOOR_REACH = (0, 0.01, 0.1), 0.05
# These bound the time: the lengths looked at, the values kept for each key, and their combinations.
_MOST_LENGTHS, _MOST_OPTIONS, _MOST_RECIPES = 3000, 300, 20_000
# Each filter tests this many rows, on at most this many of the recipes that are left.
_FILTERS = ((2, _MOST_RECIPES), (5, 2000), (30, 200), (300, 12))
_WARMUP_ROWS = 5

_Columns: TypeAlias = dict[str, Floats]


def search(
    points: Points, first_steps: tuple[int, ...], total: int | None, plain: Candidate | None
) -> list[Candidate]:
    """The recipes that fit with a lag, the likeliest first. Their `k` has the lag taken off.

    If a `plain` recipe fits without a lag, only rounder ones of its family are sought.
    """
    found: list[Candidate] = []
    for family in [plain.family] if plain else FAMILIES:
        if any(other.family == CONSTANT or other.family.name == family.simpler for other in found):
            continue
        unlagged = points.counted_from(first_steps[0])
        for values in _fitting(family, unlagged, _recipes(family, unlagged, total)):
            if plain and sum(map(digits, values.values())) >= _cost(plain):
                continue
            # A lag of 1 looks like counting from 1, which is the commoner.
            for first in reversed(first_steps):
                steps = points.counted_from(first)
                positions, fits = lagged_positions(family, values, steps)
                if fits and not is_another_curve(family, values):
                    solver = Solver(family, steps._replace(k=positions))
                    found.append(Candidate(solver, values, first, steps.k - positions))
                    break
    return sorted(found, key=_rank)


def is_likelier(lagging: Candidate, plain: Candidate) -> bool:
    """Whether 14,000 updates with 2 skipped, say, explain a log better than 14,002 with none."""
    # A lag that changes often can mimic any nearby length.
    changes = np.log10(len(np.unique(np.asarray(lagging.lags))))
    is_rounder = _cost(lagging) + changes + _CONVINCING_DIGITS <= _cost(plain)
    return bool(is_rounder) and not outlasts_total(lagging)


def outlasts_total(candidate: Candidate) -> bool:
    """Whether the log goes on past the recipe's total, where a run would have stopped."""
    return bool(candidate.values.get("total", np.inf) < candidate.steps[-1] - candidate.first_step)


def _rank(candidate: Candidate) -> tuple[bool, float]:
    """The last step is a likely total, however many digits it has."""
    last = candidate.steps[-1]
    spared = digits(last) - 1 if candidate.values.get("total") == last else 0
    return outlasts_total(candidate), _cost(candidate) - spared


def _cost(candidate: Candidate) -> float:
    """The digits that it takes to write the recipe and its lag."""
    lag = np.log10(max(candidate.lag, 1))
    return float(sum(map(digits, candidate.values.values())) + lag)


def _recipes(family: Family, points: Points, total: int | None) -> _Columns:
    """Combinations of round values near a rough fit, the roundest first.

    This is a beam search: it adds one key at a time, and keeps the cheapest combinations.
    """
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
            _, fits = lagged_positions(CONSTANT, columns, _some(points, rising, _WARMUP_ROWS))
            recipes, costs = {name: column[fits] for name, column in recipes.items()}, costs[fits]
    return recipes


def _rough_fits(family: Family, points: Points, total: int | None) -> Iterator[Parameters]:
    """Fits that ignore the lag, if a lag could explain their gaps.

    A lagging decay to 0 ends above 0, which looks like a floor. So a floor of 0 is tried too.
    """
    held = {"start": 0.0} | family.held(total)
    solver = Solver(family, points)
    for floor in ({}, {"end": 0.0})[: 1 + ("end" in family.keys)]:
        gap, values = solver.closest(held | floor)
        lagged = family.curve(points.k - most_lag(points.k), values)
        if gap > np.abs(lagged - family.curve(points.k, values)).max() + points.tolerances.max():
            return
        yield values


def _options(key: str, rough: Parameters, points: Points) -> Iterator[float]:
    value, top = rough[key], points.rates.max()
    if key in LENGTHS:
        reach = min(2 * most_lag(value if key == "warmup" else points.k[-1]) + 2, _MOST_LENGTHS)
        yield from range(max(round(value - reach), 0), round(value + reach) + 1)
        yield from (round(to_digits(value, places)) for places in (1, 2, 3))
        if key == "warmup" and points.rates[0] == top:  # It may have ended anywhere before.
            yield from range(int(min(points.k[0], _MOST_LENGTHS)) + 1)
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


def _fitting(family: Family, points: Points, recipes: _Columns) -> Iterator[Parameters]:
    """The first few recipes that fit. Cheap tests on a few rows come before those on many."""
    for rows, most in _FILTERS:
        columns = {key: column[:most, None] for key, column in recipes.items()}
        _, fits = lagged_positions(family, columns, _some(points, len(points.k), rows))
        recipes = {key: column[fits, 0] for key, column in columns.items()}
    for row in zip(*recipes.values(), strict=True):
        yield dict(zip(recipes, map(float, row), strict=True))


def _some(points: Points, stop: int, count: int) -> Points:
    """A row from late in each of `count` equal parts of the first `stop`, where decays show."""
    return points.take(np.unique(((np.arange(count) + 0.7) / count * stop).astype(int)))
