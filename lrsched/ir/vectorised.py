"""The NumPy evaluator, behind `Schedule.values`.

It works through the positions in chunks. Each chunk is grouped by piece, so that a formula runs
only on the positions where it applies.
"""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lrsched.errors import ScheduleError, shown
from lrsched.ir.terms import Host
from lrsched.numeric import scalars
from lrsched.numeric.limits import LAST_POSITION
from lrsched.numeric.ops import Curve, Ops, Value

# Temporaries of this length stay in the processor's cache, and bound the extra memory.
_CHUNK = 8192

NUMPY = Ops(
    real=lambda n: n.astype(np.float64),
    sin=np.sin,
    sqrt=np.sqrt,
    exp=np.exp,
    expm1=np.expm1,
    log1p=np.log1p,
    # Unlike np.power, this calls the C library on every processor, as Python and XLA do.
    power=np.float_power,
    compound=lambda base, _, exponent: np.float_power(base, exponent),
    minimum=np.minimum,
    maximum=np.maximum,
    quotient=np.floor_divide,
    remainder=np.remainder,
)


def _choose(boundaries: tuple[int, ...], curves: Sequence[Curve]) -> Curve:
    edges = np.array(boundaries, dtype=np.int64)

    def curve(k: Value) -> Value:
        piece = bisect_right(boundaries, int(k.min()))
        if piece == bisect_right(boundaries, int(k.max())):
            return curves[piece](k)
        pieces: Value = np.searchsorted(edges, k, side="right")
        order = np.argsort(pieces, kind="stable")
        result = np.empty(len(k))
        cuts = np.flatnonzero(np.diff(pieces[order])) + 1
        for first, stop in itertools.pairwise((0, *cuts, len(k))):
            members = order[first:stop]
            result[members] = curves[pieces[members[0]]](k[members])
        return result

    return curve


numpy_curve = Host(NUMPY, lambda values: np.array(values).take, _choose).bind


def values(updates: Any, of_array: Curve, last: int, of_one: Curve) -> NDArray[np.float64]:
    """The values at `updates`, by `of_array` up to position `last` and by `of_one` beyond."""
    if isinstance(updates, range):
        shape: tuple[int, ...] = (len(updates),)
    else:
        try:
            updates = np.asarray(list(updates) if hasattr(updates, "__next__") else updates)
        except ValueError:
            raise ScheduleError(f"updates={shown(updates)} is ragged; give an array") from None
        shape, updates = updates.shape, updates.reshape(-1)
    result = np.empty(len(updates))
    with np.errstate(under="ignore"):
        for at in range(0, len(updates), _CHUNK):
            k = _positions(updates[at : at + _CHUNK])
            if k.max() <= last:
                result[at : at + _CHUNK] = of_array(k)
            else:  # Only Python's integers are wide enough for this clock.
                result[at : at + _CHUNK] = [of_one(one) for one in k.tolist()]
    return result.reshape(shape)


def _positions(chunk: Any) -> NDArray[np.int64]:
    if isinstance(chunk, range):
        chunk = np.arange(chunk.start, chunk.stop, chunk.step)
    if chunk.dtype.kind not in "iufO":
        raise ScheduleError(f"updates holds {shown(chunk[0].item())}; give whole numbers")
    whole = chunk.dtype.kind in "iu" or (
        chunk.dtype.kind == "f" and (np.floor(chunk) == chunk).all()
    )
    if whole and chunk.min() >= 0 and chunk.max().item() <= LAST_POSITION:
        return np.asarray(chunk, dtype=np.int64)
    return np.array([scalars.position(k) for k in chunk.tolist()], dtype=np.int64)
