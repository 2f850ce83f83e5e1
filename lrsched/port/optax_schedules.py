"""Optax's schedules as ours: by their formulas where those can be read, or else as tables."""

import contextlib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lrsched.backends.optax import OptaxSchedule
from lrsched.builders.parts import constant, piecewise
from lrsched.dialects import from_callable
from lrsched.dialects.trainers import optax as formulas
from lrsched.errors import ScheduleError, shown
from lrsched.ir.outline import edges
from lrsched.ir.schedule import Schedule
from lrsched.numeric.limits import LAST_COUNT
from lrsched.port.groups import plain

_DOUBLING = [0, *(2**n for n in range(31))]


def maker(function: Any) -> str | None:
    """The name of the function of Optax's that made this one."""
    is_optaxs = str(getattr(function, "__module__", "")).startswith("optax.")
    return getattr(function, "__qualname__", "").partition(".")[0] if is_optaxs else None


def closure(function: Any) -> dict[str, Any]:
    """The arguments that a function has kept from its maker, also through the maker's helpers."""
    kept: dict[str, Any] = {}
    cells = getattr(function, "__closure__", None) or ()
    for name, cell in zip(function.__code__.co_freevars if cells else (), cells, strict=True):
        with contextlib.suppress(ValueError):  # A variable that was never set.
            kept[name] = cell.cell_contents
    helpers = [one for name, one in kept.items() if name.startswith("_") and maker(one)]
    return {k: v for one in helpers for k, v in closure(one).items()} | kept


def read_schedule(function: Any, total: int | None) -> tuple[int, Schedule]:
    """The sign of a function of the count, and its size."""
    if isinstance(function, OptaxSchedule):
        return 1, function.schedule
    if maker(function) == "scale_by_learning_rate":
        sign, schedule = read_schedule(closure(function)["learning_rate"], total)
        return sign * closure(function)["m"], schedule
    # With a wider count, Optax computes in float64 what it would otherwise round to float32.
    with jax.enable_x64(True):
        with contextlib.suppress(ScheduleError, KeyError):
            schedule = _formula(function)
            near = (k + n for k in edges(schedule, LAST_COUNT - 1)[:64] for n in (0, 1))
            counts = sorted({*_DOUBLING, *near})
            ours, theirs = schedule.values(counts), [function(jnp.int64(k)) for k in counts]
            if np.allclose(ours, np.array(theirs), rtol=1e-9, atol=1e-12 * ours.max()):
                return 1, schedule
        if total is None:
            raise ScheduleError(
                f"no formula is known for the schedule {shown(function)}. To tabulate it, pass "
                "total=, the number of updates in the run"
            )
        early = from_callable(
            lambda i: bool(function(jnp.int64(2**i - 1)) < 0) + 0, total.bit_length()
        )
        sign = -1 if early.peak else 1
        return sign, from_callable(lambda k: sign * function(jnp.int64(k)), total)


def _formula(function: Any) -> Schedule:
    if isinstance(function, OptaxSchedule):
        return function.schedule
    name, kept = maker(function), closure(function)
    if name not in ("join_schedules", *formulas._FUNCTIONS):
        raise KeyError(name)
    if function.__name__ == "<lambda>":  # Optax returns one only for a constant.
        return constant(plain(function(0)))
    if name == "join_schedules":
        parts = map(_formula, kept["schedules"])
        return piecewise(zip([0, *plain(kept["boundaries"])], parts, strict=False))
    if name == "piecewise_interpolate_schedule":
        kept["interpolate_type"] = kept["interpolate_fn"].__name__.split("_")[1]
        kept["boundaries_and_scales"] = dict(zip(kept["boundaries"], kept["scales"], strict=True))
    formula = formulas._FUNCTIONS[name]
    return formula(**{key: plain(kept[key]) for key in inspect.signature(formula).parameters})
