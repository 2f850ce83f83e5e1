"""`recover`: which schedule did a run use?"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lrsched import units
from lrsched.analysis.fitting import ambiguity, candidates, skips
from lrsched.analysis.fitting.candidates import Candidate
from lrsched.analysis.fitting.rounding import with_all_digits
from lrsched.analysis.fitting.solver import Points
from lrsched.analysis.logs.columns import is_epoch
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


@dataclass(frozen=True)
class Recovery:
    """The result of `recover`, whose docstring describes the fields."""

    recipe: dict[str, Any] | None
    residual: float | None
    first_step: int | None
    notes: tuple[str, ...]

    @property
    def schedule(self) -> Schedule | None:
        return None if self.recipe is None else from_dict(self.recipe)


class _Fit(NamedTuple):
    candidate: Candidate
    recipe: dict[str, Any]
    residual: float


def recover(
    log: Log | PathLike, *, first_step: int | None = None, total: int | str | None = None
) -> Recovery:
    """Find the recipe that a run used, from its logged rates alone.

    It knows a linear warm-up followed by a constant, by a linear, cosine, polynomial or inverse
    root decay, or by WSD with a linear, cosine or 1-sqrt decay. It gives the values with the fewest
    digits that put every row within 1.1 times its tolerance. It allows for skipped updates, as
    under fp16.

    It answers only if no other of these recipes fits the log and differs from the answer by over
    2% of the peak later in the run. The one exception is a floor that an inverse root has not
    reached yet.

    Args:
        log: A `Log`, or a path for `read_log`. If it counts epochs, so do the recipe's lengths.
        first_step: The log's number for the first update, 0 or 1. By default both are tried,
            unless the log has a step 0.
        total: The number of updates in the run, warm-up included. A log that ends on a plateau
            or on a line above 0 needs it, as it does not show whether the run went on. By default,
            the `max_steps` of a trainer_state.json is tried first, and is dropped if it gives no
            recipe.

    Returns:
        A result with these fields. A log that does not determine its schedule raises no error, so
        check `schedule`.

        - `schedule`: The schedule, or None if the log does not determine it.
        - `recipe`: The same as the content of a schedule file, or None.
        - `notes`: What the recipe takes for granted, or why there is none and what would help.
        - `residual`: The largest gap between a logged rate and the recipe. Without a recipe, it is
          that of the closest curve, or None if no curve was fitted.
        - `first_step`: The log's number for the first update, or None if it is not known.

    Example:
        >>> steps = range(0, 1001, 20)
        >>> recover(Log(steps, [3e-4 * min(k / 100, (1000 - k) / 900) for k in steps])).recipe
        {'lrsched': 1, 'type': 'warmup_linear', 'peak': 0.0003, 'total': 1000, 'warmup': 100}
    """
    total = None if total is None else units.count("total", total, least=1)
    log = as_log(log)
    first_steps = numberings(log, first_step)
    if log.rates.max() < 1e-30:
        return Recovery(None, None, None, ("no rate is above 0",))
    points = Points(log.steps.astype(np.float64), log.rates, _MARGIN * log.tolerances)
    points = points.take(np.argsort(log.steps, kind="stable"))
    if np.count_nonzero(np.diff(points.k)) + 1 < _FEWEST_STEPS:
        return Recovery(None, None, None, (f"it has fewer than {_FEWEST_STEPS} steps",))
    notes = []
    with np.errstate(all="ignore"):  # Wild trial values are part of the search.
        found = _recover(points, first_steps, ambiguity.extent(log, total or log.total))
        if log.total and not total:
            if found.recipe:
                notes.append(f"the total is the run's max_steps, {log.total}")
            # A scheduler may have been given another length than the run's.
            elif (other := _recover(points, first_steps, ambiguity.extent(log, None))).recipe:
                found = other
                notes.append(f"no recipe was found with the run's max_steps, {log.total}")
    if found.recipe and is_epoch(log.step_column):
        notes.append("the log counts epochs, so the lengths are epochs and not updates")
    if log.unfinished:
        notes.append("the last line has no line end, and is left out")
    return replace(found, notes=(*found.notes, *notes))


def _recover(points: Points, first_steps: tuple[int, ...], extent: ambiguity.Extent) -> Recovery:
    """Search without and with skipped updates, and answer only if the best fit is unambiguous."""
    found, attempts = candidates.search(points, first_steps, extent.total)
    plain = list(filter(None, map(_verified, found)))
    found = skips.search(points, first_steps, extent.total, plain[0].candidate if plain else None)
    lagging = [fit for fit in map(_verified, found) if fit and fit.candidate.lag]
    if not plain and not lagging:
        return _without_a_fit(attempts)
    lags = not plain or (lagging and skips.is_likelier(lagging[0].candidate, plain[0].candidate))
    fits = [*lagging, *plain] if lags else plain
    best, recipe, residual = fits[0]
    if unclear := ambiguity.find(best, extent):
        reason = f"{best} fits, but {unclear.reason}"
        return Recovery(None, residual, None, (reason, unclear.repair))
    notes = (*ambiguity.assumptions(best, extent.total), *_notes_on_skips(best, plain))
    firsts = {fit.candidate.first_step for fit in fits if fit.recipe == recipe}
    if lags:  # Counting from 0 fits whenever counting from 1 does, with one more skip.
        firsts.add(first_steps[0])
    precise = best._replace(values=with_all_digits(best.solver, best.values))
    _, recipe, residual = _verified(precise) or fits[0]
    return Recovery(recipe, residual, firsts.pop() if len(firsts) == 1 else None, notes)


def _notes_on_skips(best: Candidate, plain: list[_Fit]) -> Iterator[str]:
    if best.lags is None:
        return
    row = int(np.argmax(best.lags > 0))
    lag, step = best.lags[row], best.steps[row]
    grown = f", and {best.lag:.0f} by the end" if best.lag > lag else ""
    yield (
        f"updates are taken to have been skipped, as under fp16: counting from "
        f"{best.first_step}, the rates lag by {lag:.0f} at step {step:.0f}{grown}"
    )
    if plain:
        yield f"{plain[0].candidate} fits too, with no update skipped"


def _without_a_fit(attempts: list[candidates.Attempt]) -> Recovery:
    if near := next((attempt for attempt in attempts if attempt.fits), None):
        note = f"a curve like {near.family.name} fits, but no whole lengths were found for it"
        return Recovery(None, near.gap, None, (note, ambiguity.MORE_ROWS))
    gap, closest, _ = min(attempts, key=lambda attempt: attempt.gap)
    notes = (
        f"no known recipe fits; the closest, {closest.name}, is off by {gap:.3g}",
        "a restart or another fault in the run has this effect, and `lrsched audit LOG SCHEDULE` "
        "names it, given the schedule or config that was meant",
    )
    return Recovery(None, gap, None, notes)


def _verified(candidate: Candidate) -> _Fit | None:
    """Check a fit against the real schedule of its recipe, as the solver used only a model."""
    recipe = {"lrsched": FORMAT_VERSION, **candidate.family.data(candidate.values)}
    try:
        with warnings.catch_warnings(action="ignore"):  # It is only a trial, not the user's.
            schedule = from_dict(recipe)
    except ScheduleError:  # Such as a decay that begins inside the warm-up.
        return None
    k, rates, tolerances = candidate.solver.points
    gaps = np.abs(schedule.values(k.astype(np.int64)) - rates)
    fits = (gaps <= 1.001 * tolerances).all()
    return _Fit(candidate, recipe, float(gaps.max())) if fits else None
