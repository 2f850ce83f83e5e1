"""The two ways from a count to its rate: computing it, and looking it up.

Each takes several schedules, of which an index picks one, and gives the rate before its rounding.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from lrsched.backends.optax.evaluator import Evaluator, Index, gather
from lrsched.ir.bounds import largest_integer
from lrsched.ir.outline import settles_at
from lrsched.ir.schedule import Schedule, lowered
from lrsched.ir.terms import Pieces
from lrsched.numeric.limits import LAST_COUNT

# A function from one count, a member's index and a float type to the rate. No work is done until it
# is traced, which must happen under `jax.enable_x64`.
Rate: TypeAlias = Callable[[jax.Array, Index, np.dtype[Any]], jax.Array]
_Integer: TypeAlias = type[np.signedinteger[Any]]

# NumPy's functions and Python's differ by far less than this share of a rate.
_NUMPY_ERROR = 1e-11


def computed(
    schedules: Sequence[Schedule], evaluator: type[Evaluator], arithmetic: type[np.floating[Any]]
) -> Rate:
    """A rate that is computed in the type `arithmetic`."""

    def rate(count: jax.Array, which: Index, dtype: np.dtype[Any]) -> jax.Array:
        members = [lowered(schedule).array_pieces for schedule in schedules]
        last = min(lowered(schedule).array_last for schedule in schedules)
        integer = _holder(count)
        if integer is np.int32:
            # A TPU emulates 64-bit integers, and takes 1,700 instructions for one division.
            members, last = list(map(_within_int32, members)), LAST_COUNT
            if any(largest_integer(pieces, 0, last) > LAST_COUNT for pieces in members):
                integer = np.int64
        k = _clamped(count, last, integer)
        return evaluator(arithmetic, integer).rate(members, which, k, dtype)

    return rate


def _within_int32(pieces: Pieces) -> Pieces:
    starts, _, terms = zip(*pieces.spans(0, LAST_COUNT), strict=True)
    return Pieces(starts, terms)


def looked_up(schedules: Sequence[Schedule]) -> Rate:
    """A rate from a table that the host computes. The schedules must settle."""

    def rate(count: jax.Array, which: Index, dtype: np.dtype[Any]) -> jax.Array:
        tables = [_table(schedule, dtype) for schedule in schedules]
        k = _clamped(count, max(map(len, tables)) - 1, np.int32)
        if which is not None:
            edges = np.array([0, *itertools.accumulate(map(len, tables))], np.int32)
            k = lax.min(lax.add(k, gather(edges[:-1], which)), gather(edges[1:] - 1, which))
        return gather(np.concatenate(tables), k)

    return rate


def _table(schedule: Schedule, dtype: np.dtype[Any]) -> NDArray[Any]:
    rates = schedule.values(range(cast(int, settles_at(schedule)) + 1))
    below, above = ((rates * (1 + side * _NUMPY_ERROR)).astype(np.float32) for side in (-1, 1))
    # Near a float32 rounding boundary NumPy's last digit matters, so `s(k)` itself decides.
    for k in np.flatnonzero(below != above).tolist():
        rates[k] = schedule(k)
    return rates.astype(dtype)


def _holder(count: jax.Array) -> _Integer:
    return np.int32 if np.can_cast(count.dtype, np.int32) else np.int64


def _clamped(count: jax.Array, last: int, integer: _Integer) -> jax.Array:
    holder = _holder(count)
    k = lax.clamp(holder(0), lax.convert_element_type(count, holder), holder(last))
    return lax.convert_element_type(k, integer)
