"""The JAX evaluator, arranged so that a short schedule is one kernel.

A schedule has little arithmetic, so what counts is the number of kernels, which a GPU must launch
and a CPU must compile. The plain evaluator first finds the piece and then gathers its numbers,
which takes two, because XLA will not repeat the search for each gather. Here all pieces are
computed instead, with the same arithmetic, and the one that applies is kept.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from lrsched.backends.optax.evaluator import Evaluator, Index
from lrsched.ir.terms import Pieces

_WARP = 32  # XLA gives a shorter sum to one thread, in a second kernel.
_MOST_PIECES = 128  # Past this, the unused pieces are no longer free, above all under vmap.
_FEW_PIECES = 8  # Enough for a warm-up, a level stretch and a decay, and the points between them.


class OneExpression(Evaluator):
    """For a CPU: each piece is written out with its own numbers, and comparisons pick one."""

    def rate(
        self, schedules: Sequence[Pieces], which: Index, k: jax.Array, dtype: np.dtype[Any]
    ) -> jax.Array:
        pieces = schedules[0]
        if len(schedules) > 1 or len(pieces.terms) > _FEW_PIECES:
            return super().rate(schedules, which, k, dtype)
        rate, *later = (self.value([term], None, k) for term in pieces.terms)
        for start, value in zip(pieces.starts[1:], later, strict=True):
            rate = lax.select(lax.lt(k, self._integer(start)), rate, value)
        return lax.convert_element_type(rate, dtype)


class OneKernel(Evaluator):
    """For a GPU: each piece gets a thread, and a sum with zeros, which is exact, picks one."""

    def rate(
        self, schedules: Sequence[Pieces], which: Index, k: jax.Array, dtype: np.dtype[Any]
    ) -> jax.Array:
        pieces = schedules[0]
        count = len(pieces.terms)
        if len(schedules) > 1 or not 1 < count <= _MOST_PIECES:
            return Evaluator(self._dtype, self._integer).rate(schedules, which, k, dtype)
        threads = np.arange(max(count, _WARP), dtype=np.int32)
        values = jax.vmap(lambda i: self.value(pieces.terms, i, k))(threads % count)
        # Threads that only pad the warp keep the empty span from 1 to 0, so they never apply.
        firsts, lasts = np.ones_like(threads, self._integer), np.zeros_like(threads, self._integer)
        spans = pieces.spans(0, np.iinfo(self._integer).max)
        firsts[:count], lasts[:count], _ = zip(*spans, strict=True)
        applies = lax.bitwise_and(lax.ge(k, firsts), lax.le(k, lasts))
        rates = lax.convert_element_type(values, dtype)
        return lax.reduce_sum(lax.select(applies, rates, np.zeros_like(threads, dtype)), [0])

    def _count(self, reached: Callable[..., jax.Array], starts: Any, owners: Any) -> jax.Array:
        # A kernel holds one sum at most, so the pieces inside cycles are counted one by one.
        if len(starts) > _MOST_PIECES:
            return super()._count(reached, starts, owners)
        return functools.reduce(lax.add, map(reached, starts, owners))
