"""`from_callable`: a table for a schedule that is known only as a function.

Calling a JAX function once per update is slow for a long run, so it is vectorised and compiled.
The compiler may round differently, and a function may have hidden state, so that result is kept
only if it agrees with single calls at the updates where a difference is most likely.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from lrsched.dialects.rules.ending import table_length
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

# Below this length, calling a JAX function once per update is quicker than compiling it.
_WORTH_COMPILING = 256
_SPOT_CHECKS = 16
# These XLA passes turn `k / n` into `k * (1 / n)` and merge roundings, which makes stairs late.
_ARITHMETIC_AS_WRITTEN = {"xla_disable_hlo_passes": "algsimp,fusion"}


def from_callable(fn: Callable[[int], Any], total: int) -> Schedule:
    """The rates `fn(0)` to `fn(total - 1)` as a table, which holds the last of them.

    Every rate of a table goes into saved files and checkpoints, and `extend` cannot redraw it, so
    prefer a formula where there is one.

    Args:
        fn: A function from the update, counted from 0, to its rate. It returns the rate itself,
            not a factor as a LambdaLR's lambda does. It is called once per update, in order. For
            all but short runs, a function written in JAX, such as an Optax schedule, is instead
            evaluated in one compiled call and spot-checked against single calls. The table keeps
            its float32 values.
        total: The number of updates in the run, at most 10,000,000.

    Example:
        >>> [from_callable(lambda k: 1 / (k + 1), total=2)(k) for k in range(3)]
        [1.0, 0.5, 0.5]
    """
    if not callable(fn):
        raise ScheduleError(
            f"fn={shown(fn)} cannot be called; give a function from the update to its rate, "
            "or use from_torch for a torch scheduler"
        )
    total = table_length(total)
    first = _call(fn, 0)
    jax = sys.modules.get("jax")
    in_jax = jax is not None and isinstance(first, jax.Array)
    rates = _all_at_once(fn, total) if in_jax and total >= _WORTH_COMPILING else None
    if rates is None:
        rates = [_rate(0, first), *(_rate(k, _call(fn, k)) for k in range(1, total))]
    return nodes.Table(tuple(rates))


def _call(fn: Callable[[int], Any], k: int) -> Any:
    try:
        return fn(k)
    except Exception as error:
        raise ScheduleError(
            f"fn({k}) raised {shown(error)}; fn must give a rate for every update before total"
        ) from error


def _rate(k: int, value: Any) -> float:
    return scalars.non_negative(f"fn({k})", value)


def _all_at_once(fn: Callable[[int], Any], total: int) -> list[float] | None:
    """All rates from one compiled call, or None if that is no substitute for single calls."""
    import jax
    import numpy as np

    batched: Any = jax.vmap(fn)
    try:
        compiled = jax.jit(batched, compiler_options=_ARITHMETIC_AS_WRITTEN)
        rates = np.asarray(compiled(np.arange(total)), dtype=np.float64).reshape(total)
    except Exception:  # It branches in Python, say. Single calls will report any real fault.
        return None
    # Check beside the largest jumps for a misplaced boundary, and at even spacing for hidden state.
    jumps = np.argsort(np.abs(np.diff(rates)))[-_SPOT_CHECKS:]
    spread = np.linspace(0, total - 1, _SPOT_CHECKS, dtype=int)
    unusable = np.flatnonzero(~(rates >= 0))[:1]
    for k in np.unique(np.concatenate([jumps, jumps + 1, spread, unusable])).tolist():
        if not math.isclose(rates[k], _rate(k, _call(fn, k)), rel_tol=1e-6):
            return None
    return list(rates.tolist())
