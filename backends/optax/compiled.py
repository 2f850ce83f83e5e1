"""The one jitted function behind a schedule, a steerable one and a sweep.

To give the same float32 as Python does, a rate must be computed in float64 and rounded once. But
JAX keeps float64 off unless a global flag is set, and that flag would change the user's model too.
So `Rates` turns 64-bit types on around its own jitted function only, and hands back the float type
that the caller uses. That function also settles `precision`. It is written for one count, and
`_for_each` maps it over arrays of any shape and sharding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrsched.backends.optax import rates
from lrsched.backends.optax.bits import as_float
from lrsched.backends.optax.evaluator import Evaluator
from lrsched.backends.optax.one_kernel import OneExpression, OneKernel
from lrsched.backends.optax.platforms import by_platform
from lrsched.errors import ScheduleError, choices, shown
from lrsched.ir.outline import settles_at
from lrsched.ir.schedule import Schedule, lowered
from lrsched.numeric import scalars
from lrsched.numeric.limits import MAX_AUTO_TABLE, MAX_TABLE

Precision = Literal["auto", "double", "single", "table"]
_OLDEST_JAX = (0, 8, 0)
_DOUBLE = np.dtype(np.float64)


class Rates:
    """The rates of one or more schedules as a jitted function. Building it touches no device."""

    def __init__(self, schedules: Sequence[Schedule], precision: Precision) -> None:
        if jax.__version_info__ < _OLDEST_JAX:
            raise ScheduleError(
                f"jax {jax.__version__} cannot compute in float64 inside one function, which exact "
                "rates need; upgrade to jax 0.8.0 or newer"
            )
        if precision not in get_args(Precision):
            raise ScheduleError(
                f"precision={shown(precision)} is unknown; "
                f"{choices(precision, get_args(Precision))}"
            )
        self._schedules, self._precision = schedules, precision
        if precision == "table":
            if (length := self._table_length()) is None or length > MAX_TABLE:
                has = "never ends" if length is None else f"has {length:,} updates"
                which = shown(schedules[0]) if len(schedules) == 1 else "the sweep, in all,"
                raise ScheduleError(
                    f"precision='table' holds up to {MAX_TABLE:,} updates, and {which} {has}; end "
                    "it with cooldown or switch, or use 'auto'"
                )
        elif unfit := [one for one in schedules if lowered(one).array_last < 0]:
            raise ScheduleError(
                f"a clock of {shown(unfit[0])} does not fit 64-bit integers; round its scales "
                "and periods to simpler fractions, or use precision='table'"
            )
        self._jitted = jax.jit(self._rates, static_argnums=0)

    def __call__(self, count: Any, index: Any = None, multiplier: Sequence[Any] = ()) -> jax.Array:
        """`index` picks a schedule. `multiplier` is a float64's high and low bits."""
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        if isinstance(count, int | float):
            count = np.int64(scalars.position(max(count, 0)))  # join_schedules passes negatives.
        elif isinstance(count, list | tuple | range):
            count = np.asarray(count)
        # Outside jit, a tracer of vmap may claim a 32-bit type and hold a 64-bit NumPy array.
        # Adding 0 narrows the array, and must happen before 64-bit types are turned on.
        count, index = (x + 0 if isinstance(x, jax.core.Tracer) else x for x in (count, index))
        with jax.enable_x64(True):
            return cast(jax.Array, self._jitted(dtype, count, index, tuple(multiplier)))

    def _table_length(self) -> int | None:
        ends = list(map(settles_at, self._schedules))
        return None if None in ends else sum(cast(list[int], ends))

    def _rates(
        self, dtype: np.dtype[Any], count: jax.Array, index: Any, multiplier: tuple[Any, ...]
    ) -> jax.Array:
        way = functools.partial(_for_each, dtype, len(self._schedules), index is not None)
        computed = functools.partial(rates.computed, self._schedules)
        ways = {
            "double": way(computed(Evaluator, np.float64), _DOUBLE),
            "single": way(computed(Evaluator, np.float32), dtype),
            "table": way(rates.looked_up(self._schedules), dtype),
        }
        operands = _alike(count, *([] if index is None else [index]), *multiplier)
        if self._precision != "auto":
            return ways[self._precision](*operands)
        length = self._table_length()
        fits = length is not None and length <= MAX_AUTO_TABLE
        return by_platform(
            operands,
            dtype,
            cpu=way(computed(OneExpression, np.float64), _DOUBLE),
            gpu=way(computed(OneKernel, np.float64), _DOUBLE),
            elsewhere=ways["table" if fits else "single"],
        )


def _alike(*operands: jax.Array) -> Sequence[jax.Array]:
    """The operands with one shape and sharding, and the same mapped axes.

    Each gets a zero added that was computed from all of them, so JAX does the broadcasting.
    """
    if len(operands) == 1:
        return operands
    zero = functools.reduce(jnp.logical_or, (operand < operand for operand in operands))
    return [operand + zero.astype(operand.dtype) for operand in operands]


def _for_each(
    dtype: np.dtype[Any], members: int, indexed: bool, rate: rates.Rate, product: np.dtype[Any]
) -> Callable[..., jax.Array]:
    """Turn `rate`, which takes one count, into a function of arrays that `_alike` has matched.

    Its operands are the counts, the indices if `indexed`, and the multiplier's two words if there
    is one. The rate and the multiplier are multiplied in the type `product`.
    """

    def one(count: jax.Array, *rest: jax.Array) -> jax.Array:
        index, multiplier = (rest[0], rest[1:]) if indexed else (None, rest)
        which = None if index is None else jnp.clip(index.astype(np.int32), 0, members - 1)
        value = rate(count, which, product if multiplier else dtype)
        if multiplier:
            value = lax.mul(value, as_float(multiplier[0], multiplier[1], product))
        value = lax.convert_element_type(value, dtype)
        return value if index is None else jnp.where(which == index, value, dtype.type(np.nan))

    def each(*operands: jax.Array) -> jax.Array:
        mapped: Callable[..., jax.Array] = one
        for _ in operands[0].shape:
            mapped = jax.vmap(mapped)
        # A gather refuses indices that are sharded explicitly, so the compiler is left to do it.
        sharding = jax.typeof(operands[0]).sharding
        if sharding.mesh.explicit_axes:
            with jax.sharding.use_abstract_mesh(sharding.mesh):
                return cast(
                    jax.Array, jax.sharding.auto_axes(mapped, out_sharding=sharding)(*operands)
                )
        return mapped(*operands)

    return each
