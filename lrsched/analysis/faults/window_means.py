"""Logs that hold the mean rate since the row before, as Flax's examples write them.

On a line such a mean is a lag of half the window, but on a curve or across a corner no variant fits
it. A healthy run would get a series of findings. So the rows are also compared with the schedule's
own means over the same windows, and one finding replaces the others if that explains more.
"""

import numpy as np

from lrsched.analysis.faults.findings import Finding, departure
from lrsched.analysis.faults.variants import ON_SCHEDULE, Matcher

# These bound the time and the memory that the means take.
_MOST_UPDATES, _BATCH = 10**8, 2**20
# Fewer rows could match a mean by chance.
_FEWEST_ROWS = 3


def read_as_means(
    matchers: list[Matcher], findings: list[Finding]
) -> tuple[list[Finding], int] | None:
    """The findings and the numbering, if window means explain the log better than `findings`."""
    width = _interval(matchers[0])
    if not 1 < width <= _BATCH or width * len(matchers[0]) > _MOST_UPDATES:
        return None
    stop, matcher = max(((_means_fit(t, width), t) for t in matchers[::-1]), key=lambda fit: fit[0])
    lagging = np.flatnonzero(~matcher.fitting_rows(ON_SCHEDULE, slice(0, stop)))
    if len(lagging) < _FEWEST_ROWS:
        return None
    # On a straight line, a mean is also a plain lag. If that explanation got as far, it stands.
    if stop < len(matcher) and not any(
        finding.kind == "mismatch" and finding.step < matcher.step(stop - 1) for finding in findings
    ):
        return None
    row, lag = int(lagging[0]), (width - 1) / 2
    averaged = Finding(
        kind="offset",
        step=matcher.step(row),
        amount=-lag,
        logged=float(matcher.rates[row]),
        expected=matcher.schedule(matcher.update(row)),
        message=f"each rate is the schedule's mean over {width} updates, a lag of about {lag:g}",
        cause=f"window averaging, most likely: the logger writes the mean of the last {width} "
        "rates, which does the run no harm; log the last rate to be sure",
    )
    return [
        averaged,
        *([departure(matcher, stop)] if stop < len(matcher) else []),
    ], matcher.first_step


def _interval(matcher: Matcher) -> int:
    """The commonest number of updates from one row to the next."""
    moves = np.diff(matcher.updates)
    widths, counts = np.unique(moves[moves > 0], return_counts=True)
    return int(widths[counts.argmax()]) if len(widths) else 1


def _means_fit(matcher: Matcher, width: int) -> int:
    """The first row that is not the mean of its window."""
    # The first and the last window of a run may have another length.
    gaps = np.diff(matcher.updates, prepend=-1)
    lengths = np.where((gaps > 0) & (gaps <= width + 1), gaps, width)
    back, size = np.arange(lengths.max()), _BATCH // width
    for start in range(0, len(matcher), size):
        rows = slice(start, start + size)
        updates = matcher.updates[rows, None] - back
        rates = matcher.schedule.values(np.maximum(updates, 0).ravel()).reshape(updates.shape)
        means = rates.mean(axis=1, where=(back < lengths[rows, None]) & (updates >= 0))
        missed = np.abs(means - matcher.rates[rows]) > matcher.tolerances[rows]
        if missed.any():
            return start + int(missed.argmax())
    return len(matcher)
