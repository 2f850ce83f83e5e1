"""`to_optax`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, overload

import jax
import numpy as np

from lrsched import scalars
from lrsched.backends.optax import rates
from lrsched.backends.optax.evaluator import Evaluator
from lrsched.backends.optax.one_kernel import OneKernel
from lrsched.backends.optax.platforms import by_platform
from lrsched.errors import ScheduleError, choices, shown
from lrsched.ir.outline import settles_at
from lrsched.ir.schedule import Schedule, lowered
from lrsched.limits import MAX_AUTO_TABLE, MAX_TABLE
from lrsched.plan import PerGroup, Schedules, map_schedules

Precision = Literal["auto", "double", "single", "table"]
_OLDEST_JAX = (0, 8, 0)


@overload
def to_optax(schedule: Schedule, *, precision: Precision = "auto") -> "OptaxSchedule": ...
@overload
def to_optax(
    schedule: Sequence[Schedule], *, precision: Precision = "auto"
) -> list["OptaxSchedule"]: ...
@overload
def to_optax(
    schedule: Mapping[str, PerGroup], *, precision: Precision = "auto"
) -> dict[str, Any]: ...
def to_optax(schedule: Schedules, *, precision: Precision = "auto") -> Any:
    """An `optax.Schedule` that returns `float32(s(count))`, or float64 with JAX's x64 flag on.

    A list or mapping of schedules gives a list or mapping of results.

    Args:
        precision: "double" computes in float64 inside the schedule only, and "single" in
            float32. "table" looks up precomputed values, and is exact on any device. "auto" is
            double on CPU and GPU. On a TPU it is a table if the schedule ends within 1,048,576
            updates, and otherwise single, which is a few ulp off.
    """
    return map_schedules(lambda one: OptaxSchedule(one, precision), schedule)


@dataclass(frozen=True)
class OptaxSchedule:
    """A picklable `count -> rate`. Building it touches no device."""

    schedule: Schedule
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        if jax.__version_info__ < _OLDEST_JAX:
            raise ScheduleError(
                f"jax {jax.__version__} cannot compute in float64 inside one function, which exact "
                "rates need; upgrade to jax 0.8.0 or newer"
            )
        if self.precision not in get_args(Precision):
            raise ScheduleError(
                f"precision={shown(self.precision)} is unknown; "
                f"{choices(self.precision, get_args(Precision))}"
            )
        if self.precision == "table":
            end = settles_at(self.schedule)
            if end is None or end > MAX_TABLE:
                length = "never ends" if end is None else f"has {end:,} updates"
                raise ScheduleError(
                    f"precision='table' holds up to {MAX_TABLE:,} updates, and "
                    f"{shown(self.schedule)} {length}; end it with cooldown or switch, or use "
                    "'auto'"
                )
        elif lowered(self.schedule).array_last < 0:
            raise ScheduleError(
                f"a clock of {shown(self.schedule)} does not fit 64-bit integers; round its scales "
                "and periods to simpler fractions, or use precision='table'"
            )

    def __call__(self, count: jax.typing.ArrayLike) -> jax.Array:
        """The rate for `count` updates already applied. An array of counts gives an array."""
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        if isinstance(count, int | float):
            count = np.int64(scalars.position(max(count, 0)))  # join_schedules passes negatives.
        elif isinstance(count, list | tuple | range):
            count = np.asarray(count)
        with jax.enable_x64(True):
            return self._jitted(count, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.schedule, self.precision)

    @functools.cached_property
    def _jitted(self) -> Callable[..., jax.Array]:
        return jax.jit(self._rates, static_argnums=1)

    def _rates(self, count: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
        computed = functools.partial(rates.computed, self.schedule, dtype)
        ways = {
            "double": computed(Evaluator, np.float64),
            "single": computed(Evaluator, np.float32),
            "table": rates.looked_up(self.schedule, dtype),
        }
        if self.precision != "auto":
            return ways[self.precision](count)
        end = settles_at(self.schedule)
        return by_platform(
            count,
            dtype,
            cpu=ways["double"],
            gpu=computed(OneKernel, np.float64),
            elsewhere=ways["table" if end is not None and end <= MAX_AUTO_TABLE else "single"],
        )
