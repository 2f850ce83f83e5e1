"""The few points that draw a schedule without hiding anything, however long it is."""

import itertools
from collections.abc import Iterator

from lrsched.ir.compare import probes
from lrsched.ir.schedule import Schedule, lowered


def plot_points(schedule: Schedule, last: int, columns: int) -> dict[int, float]:
    """The rates at rising positions from 0 to `last`, for a picture `columns` wide.

    Each column keeps its first, lowest, highest and last rate. So a one-update spike keeps its
    height, and cycles narrower than a column fill their band instead of aliasing.
    """
    points = {}
    cuts = sorted({(last + 1) * i // columns for i in range(columns + 1)})
    for first, stop in itertools.pairwise(cuts):
        rates = {k: schedule(k) for k in _candidates(schedule, first, stop - 1)}
        extremes = min(rates, key=rates.__getitem__), max(rates, key=rates.__getitem__)
        points.update({k: rates[k] for k in sorted({first, *extremes, stop - 1})})
    return points


def _candidates(schedule: Schedule, first: int, last: int) -> Iterator[int]:
    for begin, end, term in lowered(schedule).pieces.spans(first, last):
        # A term without children is monotonic, so its ends are its extremes.
        yield from probes([term], begin, end, repeats=1) if term.children else (begin, end)
