"""The JAX evaluator, which turns a schedule's pieces into a graph of `lax` operations.

A traced position cannot pick a piece in Python, and a branch for each piece would make the graph,
and the time to compile it, grow with the schedule. But pieces use few distinct formulas. So each
formula is traced once, with its numbers gathered from arrays by the index of the piece. All the
formulas are computed, and a select keeps the one that applies. A further piece, or a further member
of a sweep, then only adds a row to those arrays.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import lax

from lrsched.backends.optax.arithmetic import Scalar, operations
from lrsched.ir.terms import Call, Lookup, Pieces, Term

Index = jax.Array | None  # None where there is only one to choose from.


class Evaluator:
    """Traces terms in one float type, on positions of one integer type.

    64-bit types need `jax.enable_x64` around it.
    """

    def __init__(self, dtype: type[np.floating[Any]], integer: type[np.signedinteger[Any]]) -> None:
        self._dtype, self._integer = dtype, integer
        self._ops = operations(dtype)

    def rate(
        self, schedules: Sequence[Pieces], which: Index, k: jax.Array, dtype: np.dtype[Any]
    ) -> jax.Array:
        """The value of the whole of `schedules[which]` at `k`, rounded to `dtype`."""
        return lax.convert_element_type(self.value(schedules, which, k), dtype)

    def value(self, terms: Sequence[Term], which: Index, k: jax.Array) -> jax.Array:
        """The value of `terms[which]` at `k`."""
        kinds: dict[object, list[int]] = {}
        for i, term in enumerate(terms):
            kinds.setdefault(term.formula if isinstance(term, Call) else type(term), []).append(i)
        if len(kinds) == 1:
            return self._alike(terms, which, k)
        kind_of, results = np.zeros(len(terms), np.int32), []
        for kind, members in enumerate(kinds.values()):
            # For another kind's term the first member is computed, and the result is not used.
            places = np.zeros_like(kind_of)
            kind_of[members], places[members] = kind, range(len(members))
            results.append(self._alike([terms[i] for i in members], gather(places, which), k))
        return lax.select_n(gather(kind_of, which), *results)

    def _alike(self, terms: Sequence[Term], which: Index, k: jax.Array) -> jax.Array:
        """The value of `terms[which]` at `k`, where all the terms are of one kind."""
        which = which if len(terms) > 1 else None
        match terms[0]:
            case Pieces():
                return self._pieces(cast(Sequence[Pieces], terms), which, k)
            case Lookup():
                return self._lookup(cast(Sequence[Lookup], terms), which, k)
        return self._call(cast(Sequence[Call], terms), which, k)

    def _pieces(self, terms: Sequence[Pieces], which: Index, k: jax.Array) -> jax.Array:
        """Find the piece of `terms[which]` that holds `k`, and return its value.

        The pieces of all the terms form one list. A piece's index there is the number of pieces
        after the first that have been reached: all of an earlier term, and those of this term that
        start at or before `k`.
        """
        pieces = [piece for term in terms for piece in term.terms]
        if len(pieces) == 1:
            return self.value(pieces, None, k)
        starts = np.array([start for term in terms for start in term.starts][1:], self._integer)
        owners = np.repeat(np.arange(len(terms), dtype=np.int32), [len(t.terms) for t in terms])

        def reached(start: Any, owner: Any) -> jax.Array:
            past = lax.ge(k, start)
            if which is not None:
                past = lax.select(lax.eq(which, owner), past, lax.gt(which, owner))
            return lax.convert_element_type(past, np.int32)

        return self.value(pieces, self._count(reached, starts, owners[1:]), k)

    def _count(self, reached: Callable[..., jax.Array], starts: Any, owners: Any) -> jax.Array:
        # Comparing with every start is one fused loop; a binary search would be a chain of them.
        return lax.reduce_sum(reached(starts, owners), [0])

    def _lookup(self, terms: Sequence[Lookup], which: Index, k: jax.Array) -> jax.Array:
        tables = {id(term.values): term.values for term in terms}  # Cycles can share one table.
        offsets = dict(
            zip(tables, itertools.accumulate(map(len, tables.values()), initial=0), strict=False)
        )
        offset = gather(
            np.array([offsets[id(term.values)] for term in terms], self._integer), which
        )
        values = np.concatenate([np.array(table, self._dtype) for table in tables.values()])
        # This also runs where another piece applies, and `k` is then past the table. A gather would
        # clamp the index itself, but JAX's checkify would report that as an error.
        first, last = self._integer(0), self._integer(len(values) - 1)
        return gather(values, lax.clamp(first, lax.add(k, offset), last))

    def _call(self, terms: Sequence[Call], which: Index, k: jax.Array) -> jax.Array:
        with np.errstate(over="ignore"):  # Far-off lengths may exceed float32; they act as endless.
            columns = [
                np.array(column, self._integer if isinstance(column[0], int) else self._dtype)
                for column in zip(*(term.numbers for term in terms), strict=True)
            ]
        numbers = [gather(column, which) for column in columns]
        children = [
            lambda at, alike=alike: Scalar(self.value(alike, which, at.array))
            for alike in zip(*(term.children for term in terms), strict=True)
        ]
        curve = terms[0].formula(self._ops, *map(Scalar, numbers), *children)
        return cast(jax.Array, curve(Scalar(k)).array)


def gather(column: Any, which: Index) -> jax.Array:
    """`column[which]` for a traced index, or the only entry if there is no index."""
    if which is None:
        return cast(jax.Array, column[0])
    entry = lax.dynamic_index_in_dim(column, which, keepdims=False, allow_negative_indices=False)
    return cast(jax.Array, entry)
