"""`recover`: which schedule did a run use?"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lrsched import units
from lrsched.analysis.fitting import candidates
from lrsched.analysis.fitting.rounding import sharpened
from lrsched.analysis.fitting.solver import Points
from lrsched.analysis.logs.log import Log, numberings
from lrsched.analysis.logs.reading import as_log
from lrsched.errors import ScheduleError
from lrsched.files.decode import from_dict
from lrsched.files.disk import PathLike
from lrsched.ir.encode import FORMAT_VERSION
from lrsched.ir.schedule import Schedule

# Among many rounded rows, some are at the very edge of their tolerance. The search needs room.
_MARGIN = 1.1
_FEWEST_STEPS = 5

TRY_AUDIT = (
    "a restart or another fault in the run has this effect, and `lrsched audit LOG SCHEDULE` "
    "names it, given the schedule or config that was meant"
)


@dataclass(frozen=True)
class Recovery:
    """What a log tells of its schedule.

    `recipe` is the content of a schedule file, and `notes` say what it takes for granted. If the
    log does not determine the schedule, `recipe` is None and `notes` say why. `residual` is the
    largest gap between a logged rate and the recipe, or else the closest curve, if any was fitted.
    `first_step` is the log's number for the first update, if that is known.
    """

    recipe: dict[str, Any] | None
    residual: float | None
    first_step: int | None
    notes: tuple[str, ...]

    @property
    def schedule(self) -> Schedule | None:
        return None if self.recipe is None else from_dict(self.recipe)


def recover(
    log: Log | PathLike, *, first_step: int | None = None, total: int | str | None = None
) -> Recovery:
    """Find the recipe and its round parameters from logged rates alone.

    It knows a linear warm-up followed by a constant, a linear, cosine, polynomial or inverse root
    decay, or WSD. `total` is the run's length, which the first part of a log may not tell.

    >>> steps = range(0, 1001, 20)
    >>> recover(Log(steps, [3e-4 * min(k / 100, (1000 - k) / 900) for k in steps])).recipe
    {'lrsched': 1, 'type': 'warmup_linear', 'peak': 0.0003, 'total': 1000, 'warmup': 100}
    """
    total = None if total is None else units.count("total", total, least=1)
    log = as_log(log)
    first_steps = numberings(log, first_step)
    if log.rates.max() < 1e-30:
        return Recovery(None, None, None, ("no rate is above 0",))
    if len(np.unique(log.steps)) < _FEWEST_STEPS:
        return Recovery(None, None, None, (f"it has fewer than {_FEWEST_STEPS} steps",))
    points = Points(log.steps.astype(np.float64), log.rates, _MARGIN * log.tolerances)
    points = points.take(np.argsort(log.steps, kind="stable"))
    with np.errstate(all="ignore"):  # Wild trial values are part of the search.
        found, attempts = candidates.search(points, first_steps, total)
        fits = [fit for candidate in found if (fit := _verified(candidate, log))]
        if not fits:
            return _without_a_fit(attempts)
        best, recipe, residual = fits[0]
        doubts = list(candidates.doubts(best, [fit[0] for fit in fits], total))
        if doubts:
            example = ", ".join(f"{key}={value:g}" for key, value in best.values.items() if value)
            note = f"{best.family.name} ({example}) fits, but {doubts[0]}"
            return Recovery(None, residual, None, (note, *doubts[1:]))
        notes = tuple(candidates.assumptions(best, total))
        firsts = {fit[0].first_step for fit in fits if fit[1] == recipe}
        sharper = best._replace(values=sharpened(best.solver, best.values))
        _, recipe, residual = _verified(sharper, log) or fits[0]
    return Recovery(recipe, residual, firsts.pop() if len(firsts) == 1 else None, notes)


def _without_a_fit(attempts: list[candidates.Attempt]) -> Recovery:
    if near := next((attempt for attempt in attempts if attempt.fits), None):
        note = f"a curve like {near.family.name} fits, but no whole lengths were found for it"
        return Recovery(None, near.gap, None, (note,))
    gap, closest, _ = min(attempts, key=lambda attempt: attempt.gap)
    note = f"no known recipe fits; the closest, {closest.name}, is off by {gap:.3g}"
    return Recovery(None, gap, None, (note, TRY_AUDIT))


def _verified(
    candidate: candidates.Candidate, log: Log
) -> tuple[candidates.Candidate, dict[str, Any], float] | None:
    """The fit worked on a model of the recipe. What counts is the schedule that the file gives."""
    recipe = {"lrsched": FORMAT_VERSION, **candidate.family.data(candidate.values)}
    try:
        schedule = from_dict(recipe)
    except ScheduleError:  # Such as a decay that begins inside the warm-up.
        return None
    gaps = np.abs(schedule.values(np.maximum(log.steps - candidate.first_step, 0)) - log.rates)
    fits = (gaps <= 1.001 * _MARGIN * log.tolerances).all()
    return (candidate, recipe, float(gaps.max())) if fits else None
