"""Steering inside jit, scan and vmap.

An edit is the host's own code, run on arrays. It gets float64 on a CPU or GPU, and so gives the
host's digits. Elsewhere it gets float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lrsched.backends.optax.bits import Bits, as_bits, as_float, bits_of
from lrsched.backends.optax.stateful import FLOATS, MODES, SteerableState
from lrsched.errors import ScheduleError, shown
from lrsched.steering import Plateau, Steering


def traced_number(key: str, value: Any, check: Callable[[Any], float]) -> Bits:
    """One number as bits. If it is not traced, `check` reads it and it keeps all its digits."""
    if not isinstance(value, jax.core.Tracer):
        return Bits(*map(np.uint32, bits_of(check(value))))
    number: Any = value
    if number.size != 1 or not jnp.isdtype(number.dtype, ("integral", "real floating")):
        raise ScheduleError(
            f"{key}={shown(value)} is not one number; take the mean, or for one number for each "
            "member, call this under jax.vmap"
        )
    return as_bits(number.reshape(()).astype(np.float64 if number.itemsize == 8 else np.float32))


@functools.partial(jax.jit, static_argnums=0)
def edited(rule: Plateau | None, state: SteerableState, number: Bits) -> dict[str, Any]:
    """The state's fields after `rule` has judged a metric, or without a rule, after a rescale."""

    def edit(dtype: np.dtype[Any], state: SteerableState, bits: Bits) -> dict[str, Any]:
        with jax.enable_x64(dtype == np.float64):
            number, fields = as_float(bits.high, bits.low, dtype), state._asdict()
            count = fields.pop("count")
            for name in FLOATS:
                fields[name] = as_float(fields[name].high, fields[name].low, dtype)
            if rule is None:
                # A trace cannot raise, so a factor that the host would refuse gives rates of NaN.
                product = fields["multiplier"] * number
                valid = (number > 0) & jnp.isfinite(product)
                return {"multiplier": as_bits(jnp.where(valid, product, jnp.nan))}
            new = Steering(**fields).judged(rule, MODES.index(rule.mode), number, count, _where)
            return {
                name: as_bits(value) if name in FLOATS else value.astype(np.int32)
                for name, value in vars(new).items()
                if name != "last"
            }

    double, single = (functools.partial(edit, np.dtype(name)) for name in ("float64", "float32"))
    ways = {"cpu": double, "cuda": double, "rocm": double, "default": single}
    return dict(jax.lax.platform_dependent(state, number, **ways))


def _where(condition: Any, a: Any, b: Any) -> jax.Array:
    # Under vmap, JAX 0.8 cannot choose between two scalars by a condition with explicit sharding.
    return jnp.where(condition, jnp.expand_dims(a, 0), b)[0]
