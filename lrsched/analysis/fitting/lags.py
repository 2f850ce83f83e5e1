"""Whether a given recipe fits a log if its position may lag behind the step.

Each row gets the least lag that makes it fit, and passes that on to the rows after it, as a lag
never shrinks. This is repeated until nothing moves. If the least lags do not fit, none do.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lrsched.analysis.fitting.families import Family
from lrsched.analysis.fitting.solver import Points
from lrsched.analysis.logs.log import Floats

# Dynamic loss scaling skips an update each time that it halves its scale: in a burst at the start,
# from a scale of up to 2**32, and then at most once in about 1,000 updates. A larger lag is not
# believed, as it would let a rounded log fit almost any length.
_SKIPS_AT_THE_START, _SKIPPED_SHARE = 25, 0.0025
_MOST_ROUNDS = 30


def most_lag(k: Any) -> Any:
    return np.minimum(k, np.floor(_SKIPS_AT_THE_START + _SKIPPED_SHARE * k))


def lagged_positions(
    family: Family, values: Mapping[str, Any], points: Points
) -> tuple[Floats, Any]:
    """The latest positions that fit the rows, and whether there are any, for one recipe or many."""
    k, rates, tolerances = points
    earliest = k - most_lag(k)

    def excess(at: Floats) -> Any:
        return (family.curve(at, values) - rates) / tolerances

    positions = k + np.zeros_like(values["peak"])
    for _ in range(_MOST_ROUNDS):
        # Bisection needs a monotonic curve, so there are two searches. In the decay, go back until
        # the curve is high enough for the row; in the warm-up, until it is low enough.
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
