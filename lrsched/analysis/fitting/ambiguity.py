"""Whether a log determines the recipe that fits it best.

A short or coarse log fits many recipes, and naming one of them would be silently wrong. So an
alternative is sought: the log gets one more row, a little off the best curve at a place where it
has none, and each family is fitted to that. If any fits, the log leaves that place open, and there
is no answer.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lrsched.analysis.fitting.candidates import Candidate
from lrsched.analysis.fitting.families import CONSTANT, FAMILIES, LENGTHS, Family, Parameters
from lrsched.analysis.fitting.solver import Points, Solver
from lrsched.analysis.logs.log import Floats, Log

MORE_ROWS = "a log with more rows or more digits would settle it"
_GIVE_WARMUP = "a log with rows in the warm-up would settle it"
_GIVE_TOTAL = "give the run's number of updates with --total (total= in Python), or a longer log"
# Of the peak. It is below the 2% that `recover` promises, as only a few places are tried. Where
# even the run's end has to be inferred, a small gap stands for many updates, so less is allowed.
_OTHER_GAP, _OTHER_GAP_BEFORE_THE_END = 0.015, 0.005
# Of the peak. Under a tighter tolerance the solver cannot move far, and would miss alternatives.
_LEAST_TOLERANCE = 1e-7
_ROWS_PAST_WARMUP = 4
_DECAY_FACTORS = (0.8, 0.98, 1.05, 2, 10, 100)


class Extent(NamedTuple):
    """What a log covers: its usual `interval`, and the longest run that would have no more rows."""

    total: int | None
    interval: float
    reach: float


class Ambiguity(NamedTuple):
    reason: str
    repair: str


def extent(log: Log, total: int | None) -> Extent:
    moves = np.diff(np.sort(log.steps).astype(np.float64))
    interval = float(np.median(moves[moves > 0]))
    return Extent(total, interval, log.steps.max() + interval * (2 if log.unfinished else 1) + 1)


def find(best: Candidate, extent: Extent) -> Ambiguity | None:
    """Why the log does not determine `best`, if it does not."""
    k, values, total = best.solver.points.k, best.values, extent.total
    if np.count_nonzero(k > values["warmup"]) < _ROWS_PAST_WARMUP:
        return Ambiguity("the log ends during the warm-up or just after it", MORE_ROWS)
    if _hides_warmup(best, extent):
        return Ambiguity("so does another warm-up", _GIVE_WARMUP)
    # A decay to 0 shows where the run ends. A floor could be a place on the way further down.
    ending = total or (np.inf if values.get("end") else values.get("total", np.inf))
    is_whole = ending <= extent.reach
    repair = MORE_ROWS if total or is_whole else _GIVE_TOTAL
    if best.family == CONSTANT and not is_whole:
        return Ambiguity("a decay may follow", repair)
    is_cut_short = not total and values.get("total", 0) > extent.reach
    gap = values["peak"] * (_OTHER_GAP_BEFORE_THE_END if is_cut_short else _OTHER_GAP)
    places = _places(best, total, is_whole)
    ours = best.family.curve(places, values)
    for family, fitted in _alternatives(best, total, places, gap):
        theirs = family.curve(places, fitted)
        at = np.abs(theirs - ours).argmax()
        if abs(theirs[at] - ours[at]) > gap:
            rates = f"{theirs[at]:.3g} and not {ours[at]:.3g} at update {places[at]:.0f}"
            return Ambiguity(f"so does a curve like {family.name} that has {rates}", repair)
    return None


def assumptions(best: Candidate, total: int | None) -> Iterator[str]:
    """What was taken for granted, and would not show in the log if it were otherwise."""
    k, values, steps = best.solver.points.k, best.values, best.steps
    if best.family.recipe == "inverse_sqrt" and not values["end"]:
        yield f"an inverse root has no end; a floor after step {steps[-1]:.0f} cannot be seen"
    if k[0] > 1 and not values["warmup"]:
        yield f"a warm-up that ended before step {steps[0]:.0f} may not show"
    elif values["warmup"] and k[0] >= values["warmup"]:
        yield "no row falls in the warm-up; its length and the peak are the roundest that fit"
    elif np.count_nonzero(k < values["warmup"]) < 2 and values["warmup"]:
        yield "under two rows fall in the warm-up, so it is taken to be a line from 0"
    held = [key for key in values if key not in (*LENGTHS, "end")] + ["total"] * bool(total)
    near = [key for key in LENGTHS if values.get(key) and key not in held]
    if near := [key for key in near if _can_move(best, key, 1, held)]:
        yield f"nearby values of {' and '.join(near)} fit too; the roundest are given"


def _hides_warmup(best: Candidate, extent: Extent) -> bool:
    """Whether the log lacks its first rows, and they would tell the warm-up.

    An inverse root needs such a row in any case, as its peak and its warm-up trade off exactly.
    """
    first, warmup = best.solver.points.k[0], best.values["warmup"]
    is_needed = first > extent.interval + 1 or best.family.recipe == "inverse_sqrt"
    held = ["start", *best.family.held(extent.total)]
    return is_needed and first >= warmup and _can_move(best, "warmup", 2 + warmup / 20, held)


def _can_move(best: Candidate, key: str, by: float, held: list[str]) -> bool:
    """Whether a value this much larger or smaller fits too, once the rest is refitted."""
    moved = (value for value in (best.values[key] - by, best.values[key] + by) if value >= 0)
    return any(best.solver.solve(best.values | {key: value}, [*held, key]) for value in moved)


def _places(best: Candidate, total: int | None, is_whole: bool) -> Floats:
    """Where another curve would show: after the log, and in its steepest gaps after the warm-up."""
    k, rates, _ = best.solver.points.take(best.solver.points.k >= best.values["warmup"])
    steepest = np.argsort(np.diff(rates))[:2]
    inside = [k[-1], *(k[steepest] + k[steepest + 1]) // 2]
    if is_whole:
        return np.array(inside)
    end = max(total or best.values.get("total", 2 * k[-1]), k[-1])
    return np.array([*([] if total else [2 * end]), *np.linspace(end, k[-1], 5)[:-1], *inside])


def _alternatives(
    best: Candidate, total: int | None, places: Floats, gap: float
) -> Iterator[tuple[Family, Parameters]]:
    """Each family's fit to the log, and its fits that leave `best` at one of the places."""
    k, rates, tolerances = best.solver.points
    points = Points(k, rates, np.maximum(tolerances, _LEAST_TOLERANCE * rates.max()))
    for family in dict.fromkeys((best.family, *FAMILIES)):
        solver, held = Solver(family, points), family.held(total)
        if family.recipe == "inverse_sqrt" and not best.values.get("end"):
            held["end"] = 0.0  # A floor could come at any time, so `assumptions` names it.
        start = best.values if family == best.family else solver.closest(held)[1]
        if not (fitted := solver.solve(start, held)):
            continue
        yield family, fitted
        if "decay" in fitted and not total:
            # A 1-sqrt decay begins alike at any length, with an infinite slope that stalls the
            # solver. So it is stretched from there, and only the rates are fitted.
            for more in (round(fitted["decay"] * (factor - 1)) for factor in _DECAY_FACTORS):
                longer = {key: fitted[key] + more for key in ("total", "decay")}
                if found := solver.solve(fitted | longer, LENGTHS):
                    yield family, found
        for place, side in itertools.product(places, (1, -1)):
            row = place, best.family.curve(place, best.values) + 1.1 * side * gap, 0.09 * gap
            pinned = Solver(family, Points(*map(np.append, points, row)))
            if found := pinned.solve(fitted, held):
                yield family, found
