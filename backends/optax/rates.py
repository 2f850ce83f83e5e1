"""The two ways from an array of counts to its rates: computing them, and looking them up."""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from lrsched.backends.optax.evaluator import Evaluator, gather
from lrsched.ir.bounds import largest_integer
from lrsched.ir.outline import settles_at
from lrsched.ir.schedule import Schedule, lowered
from lrsched.ir.terms import Pieces
from lrsched.limits import LAST_COUNT

# Works element by element. It does nothing until it is traced, under `jax.enable_x64`.
Rates: TypeAlias = Callable[[jax.Array], jax.Array]
_Integer: TypeAlias = type[np.signedinteger[Any]]

# NumPy's functions and Python's differ by far less than this share of a rate.
_DOUBT = 1e-11


def computed(
    schedule: Schedule,
    dtype: np.dtype[Any],
    evaluator: type[Evaluator],
    arithmetic: type[np.floating[Any]],
) -> Rates:
    """Rates that are computed in the type `arithmetic`, and then rounded to `dtype`."""

    def rate(count: jax.Array) -> jax.Array:
        pieces, last = lowered(schedule).array_pieces, lowered(schedule).array_last
        integer = _holder(count)
        if integer is np.int32:
            # A TPU emulates 64-bit integers, and takes 1,700 instructions for one division.
            starts, _, terms = zip(*pieces.spans(0, LAST_COUNT), strict=True)
            pieces, last = Pieces(starts, terms), LAST_COUNT
            if largest_integer(pieces, 0, last) > LAST_COUNT:
                integer = np.int64
        return evaluator(arithmetic, integer).rate(pieces, _clamped(count, last, integer), dtype)

    return _for_each(rate)


def looked_up(schedule: Schedule, dtype: np.dtype[Any]) -> Rates:
    """Rates from a table that the host computes. The schedule must settle."""

    def rate(count: jax.Array) -> jax.Array:
        end = cast(int, settles_at(schedule))
        return gather(_table(schedule, end, dtype), _clamped(count, end, np.int32))

    return _for_each(rate)


def _table(schedule: Schedule, end: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    rates = schedule.values(range(end + 1))
    below, above = ((rates * (1 + side)).astype(np.float32) for side in (-_DOUBT, _DOUBT))
    # Near a float32 rounding boundary NumPy's last digit matters, so `s(k)` itself decides.
    for k in np.flatnonzero(below != above).tolist():
        rates[k] = schedule(k)
    return rates.astype(dtype)


def _for_each(rate: Rates) -> Rates:
    def rates(count: jax.Array) -> jax.Array:
        mapped = rate
        for _ in count.shape:
            mapped = jax.vmap(mapped)
        return mapped(count)

    return rates


def _holder(count: jax.Array) -> _Integer:
    return np.int32 if np.can_cast(count.dtype, np.int32) else np.int64


def _clamped(count: jax.Array, last: int, integer: _Integer) -> jax.Array:
    holder = _holder(count)
    k = lax.clamp(holder(0), lax.convert_element_type(count, holder), holder(last))
    return lax.convert_element_type(k, integer)
