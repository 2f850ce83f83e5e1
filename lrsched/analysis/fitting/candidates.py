"""The round recipes that fit a log, and the reasons to doubt one.

A short or coarse log fits many recipes, and naming one of them would be silently wrong. So the
simplest fit is put to a test: each length is moved by 5% and the rest refitted, and other families
are compared where the log has no rows. `doubts` withholds the answer if the log leaves it open.
`assumptions` lists the milder gaps, which become notes under the answer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lrsched.analysis.fitting.families import CONSTANT, FAMILIES, LENGTHS, Family, Parameters
from lrsched.analysis.fitting.rounding import complexity, digits, rounded
from lrsched.analysis.fitting.solver import Points, Solver
from lrsched.analysis.logs.log import Floats

# A length or power counts as determined if no value this much larger or smaller fits.
_LEEWAY = 0.05
# A peak over this many times the highest logged rate is extrapolated, and gets a note.
_PEAK_GAP = 1.01


class Candidate(NamedTuple):
    """`lags` says how many updates were skipped before each of the solver's points, if any."""

    solver: Solver
    values: Parameters
    first_step: int
    lags: Floats | None = None

    @property
    def lag(self) -> float:
        return 0.0 if self.lags is None else float(self.lags[-1])

    @property
    def family(self) -> Family:
        return self.solver.family


class Attempt(NamedTuple):
    """A family's largest gap, and whether it fits if its lengths need not be whole."""

    gap: float
    family: Family
    fits: bool = False


def search(
    points: Points, first_steps: tuple[int, ...], total: int | None
) -> tuple[list[Candidate], list[Attempt]]:
    """The recipes that fit, the simplest first, and how close each family came."""
    found: list[Candidate] = []
    gaps = []
    for family in FAMILIES:
        if any(other.family == CONSTANT or other.family.name == family.simpler for other in found):
            continue
        held = {"total": float(total)} if total and "total" in family.keys else {}
        for first in first_steps:
            solver = Solver(family, points._replace(k=np.maximum(points.k - first, 0)))
            gap, values = solver.closest(held)
            if is_disguised(family, values):
                break
            gaps.append(Attempt(gap, family))
            # Another numbering moves the curve by one update, which cannot close a wide gap.
            steepest = points.rates.max() / max(min(values["warmup"], points.k[-1] / 20), 1)
            if gap > 4 * (points.tolerances.max() + steepest):
                break
            if fitted := solver.solve(values, held):
                gaps[-1] = Attempt(gap, family, fits=True)
                kept = (v for v in _roundings(solver, fitted, held) if not is_disguised(family, v))
                found += (Candidate(solver, v, first) for v in kept)
    return sorted(found, key=_rank), gaps


def is_disguised(family: Family, values: Parameters) -> bool:
    """Whether the values make the family into another curve, which should not bear its name.

    A decay that rises is part of a cycle, a level warm-up is WSD's plateau, and a warm-up that
    falls to a constant is a decay.
    """
    peak, start = values["peak"], values["start"]
    if family == CONSTANT:
        return start > peak
    return values["end"] > peak or (start == peak and values["warmup"] > 0)


def doubts(best: Candidate, others: list[Candidate], total: int | None) -> Iterator[str]:
    """The reasons why the log does not determine `best`. Any one withholds the answer."""
    k, values = best.solver.points.k, best.values
    past_warmup = int(np.count_nonzero(k > values["warmup"]))
    if best.family == CONSTANT and (past_warmup < 3 or k[-1] < 1.25 * values["warmup"]):
        yield "the log ends during the warm-up or just after it, and shows nothing of a decay"
        return
    plateau = best.solver.points.take(k >= min(values["warmup"] + 1, k[-1]))
    if best.family == CONSTANT and np.ptp(plateau.rates) > plateau.tolerances.max():
        yield "its last digit moves, as it would at the start of a decay"
    if past_warmup < 4 and best.family != CONSTANT:
        yield f"only {past_warmup} of the rows come after the warm-up"
        return
    held = {key for key in ("start",) if not values[key]}
    if total or ends_with_log(best):
        held.add("total")
    loose = [key for key in (*LENGTHS, "power") if key in values and _is_loose(best, key, held)]
    if loose:
        yield f"other values of {' and '.join(loose)} fit as well"
    horizon = np.linspace(0, max(values.get("total", 2 * k[-1]), k[-1]), 200)
    curve = best.family.curve(horizon, values)
    rivals = {
        other.family.name
        for other in others
        if other.family != best.family
        and np.abs(other.family.curve(horizon, other.values) - curve).max() > 0.02 * values["peak"]
    }
    if rivals:
        yield f"so does {', '.join(sorted(rivals))}, with other rates where the log has none"


def assumptions(best: Candidate, total: int | None) -> Iterator[str]:
    """What was taken for granted, and would not show in the log if it were otherwise."""
    k, values, first = best.solver.points.k, best.values, best.first_step
    if best.family == CONSTANT or "total" not in values:
        last = k[-1] + best.lag + first
        yield f"the log shows no end up to step {last:.0f}; a later decay cannot be seen"
    elif not total and ends_with_log(best) and values["end"] and _is_loose(best, "total", set()):
        yield "the run is taken to end with the log; if it went on, give its total"
    if k[0] > 1 and not values["warmup"]:
        step = k[0] + first + (0 if best.lags is None else best.lags[0])
        yield f"a warm-up that ended before step {step:.0f} may not show"
        if values["peak"] > _PEAK_GAP * best.solver.points.rates.max():
            yield "no row comes near the peak, which would be lower after such a warm-up"
    elif values["warmup"] and k[0] >= values["warmup"]:
        yield "no row falls in the warm-up; its length and the peak are the roundest that fit"
    elif np.count_nonzero(k < values["warmup"]) < 2 and values["warmup"]:
        yield "under two rows fall in the warm-up, so it is taken to be a line from 0"
    lengths = [key for key in LENGTHS if values.get(key) and not (key == "total" and total)]
    held = [key for key in values if key not in (*LENGTHS, "end")]
    near = [
        key
        for key in lengths
        if any(best.solver.solve(values | {key: values[key] + by}, [*held, key]) for by in (-1, 1))
    ]
    if near:
        yield f"nearby values of {' and '.join(near)} fit too; the roundest are given"


def _roundings(solver: Solver, values: Parameters, held: Parameters) -> Iterator[Parameters]:
    """The roundest values, and also those for a run that ends where the log does."""
    if plain := rounded(solver, values, held):
        yield plain
    if "total" not in values or held or (plain and plain["total"] <= _reach(solver.points)):
        return
    # A line gives only its slope: its floor is known only if the run ended with the log.
    last, reach = solver.points.k[-1], _reach(solver.points)
    whole = (np.ceil(last / 10**n) * 10**n for n in range(15, -1, -1))
    for total in sorted({next(t for t in whole if t <= reach), last + 1}, key=digits):
        pinned = solver.solve(values | {"total": float(total)}, ["total"])
        if pinned and (ending := rounded(solver, pinned, ["total"])):
            yield ending


def _rank(candidate: Candidate) -> tuple[int, int]:
    values = candidate.values
    # A floor costs nothing if it is what makes the total both round and the log's end.
    free = 2 if values.get("end") and ends_with_log(candidate) else 0
    return complexity(values) - free, bool(values.get("end"))


def _reach(points: Points) -> float:
    """The largest total for which the log would have no further row."""
    return float(points.k[-1] + np.diff(points.k, prepend=0)[-3:].max() + 1)


def ends_with_log(candidate: Candidate) -> bool:
    """Whether the total is at the log's end, with a floor that is 0 or else low and round."""
    values, points = candidate.values, candidate.solver.points
    if not points.k[-1] - 1 <= values.get("total", -2) <= _reach(points) + candidate.lag:
        return False
    share = values["end"] / max(values["peak"], 1e-300)
    return share <= 0.2 and min(digits(values["end"]), digits(share)) <= 2


def _is_loose(best: Candidate, key: str, held: set[str]) -> bool:
    """Whether a clearly larger or smaller value of `key` fits too, once the rest is refitted."""
    values, k = best.values, best.solver.points.k
    # A warm-up that ends before the first row only gets a note. An inverse root is the exception:
    # its peak and its warm-up trade off exactly, so neither is known.
    is_unseen = key == "warmup" and k[0] >= values[key] and best.family.recipe != "inverse_sqrt"
    if key in held or is_unseen:
        return False
    least = 0.0 if key == "power" else max(2.0, 0.002 * k[-1])
    by = max(_LEEWAY * values[key], least)
    return any(
        moved >= 0 and best.solver.solve(values | {key: moved}, held | {key})
        for moved in (values[key] - by, values[key] + by)
    )
