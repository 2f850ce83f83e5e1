"""Logs that hold the mean rate since the row before, as Flax's examples write them.

On a line such a mean is a lag of half the window, but on a curve or across a corner no track fits
it. A healthy run would get a series of findings. So the rows are also compared with the schedule's
own means over the same windows, and one finding replaces the others if that explains more.
"""

import numpy as np

from lrsched.analysis.faults.findings import Finding, departure
from lrsched.analysis.faults.tracks import ON_SCHEDULE, Trace

# These bound the time and the memory that the means take.
_MOST_UPDATES, _BATCH = 10**8, 2**20
# Fewer rows could match a mean by chance.
_FEWEST_ROWS = 3


def read_as_means(traces: list[Trace], findings: list[Finding]) -> tuple[list[Finding], int] | None:
    """The findings and the numbering, if window means explain the log better than `findings`."""
    width = _interval(traces[0])
    if not 1 < width <= _BATCH or width * len(traces[0]) > _MOST_UPDATES:
        return None
    stop, trace = max(((_means_fit(t, width), t) for t in traces[::-1]), key=lambda fit: fit[0])
    lagging = np.flatnonzero(~trace.fitting_rows(ON_SCHEDULE, slice(0, stop)))
    if len(lagging) < _FEWEST_ROWS:
        return None
    # On a straight line, a mean is also a plain lag. If that reading got as far, it stands.
    if stop < len(trace) and not any(
        finding.kind == "mismatch" and finding.step < trace.step(stop - 1) for finding in findings
    ):
        return None
    row, lag = int(lagging[0]), (width - 1) / 2
    averaged = Finding(
        kind="offset",
        step=trace.step(row),
        amount=-lag,
        logged=float(trace.rates[row]),
        expected=trace.schedule(trace.update(row)),
        message=f"each rate is the schedule's mean over {width} updates, a lag of about {lag:g}",
        cause=f"window averaging, most likely: the logger writes the mean of the last {width} "
        "rates, which does the run no harm; log the last rate to be sure",
    )
    return [averaged, *([departure(trace, stop)] if stop < len(trace) else [])], trace.first_step


def _interval(trace: Trace) -> int:
    """The commonest number of updates from one row to the next."""
    moves = np.diff(trace.updates)
    widths, counts = np.unique(moves[moves > 0], return_counts=True)
    return int(widths[counts.argmax()]) if len(widths) else 1


def _means_fit(trace: Trace, width: int) -> int:
    """The first row that is not the mean of its window."""
    # The first and the last window of a run may have another length.
    gaps = np.diff(trace.updates, prepend=-1)
    lengths = np.where((gaps > 0) & (gaps <= width + 1), gaps, width)
    back, size = np.arange(lengths.max()), _BATCH // width
    for start in range(0, len(trace), size):
        rows = slice(start, start + size)
        updates = trace.updates[rows, None] - back
        rates = trace.schedule.values(np.maximum(updates, 0).ravel()).reshape(updates.shape)
        means = rates.mean(axis=1, where=(back < lengths[rows, None]) & (updates >= 0))
        missed = np.abs(means - trace.rates[rows]) > trace.tolerances[rows]
        if missed.any():
            return start + int(missed.argmax())
    return len(trace)
