"""`to_optax`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args, overload

import jax
import numpy as np
from jax import lax

from lrsched import scalars
from lrsched.backends.optax.evaluator import Evaluator, gather
from lrsched.errors import ScheduleError, choices, shown
from lrsched.ir.outline import settles_at
from lrsched.ir.schedule import Schedule
from lrsched.limits import MAX_TABLE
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
            double on CPU and GPU, and single elsewhere.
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
        elif self.schedule._array_form[1] < 0:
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
        def schedule(count: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
            rate = functools.partial(self._rate, dtype=dtype)
            for _ in count.shape:
                rate = jax.vmap(rate)
            return rate(count)

        return jax.jit(schedule, static_argnums=1)

    def _rate(self, count: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
        k = lax.convert_element_type(count, np.int64)
        if self.precision == "table":
            end = cast(int, settles_at(self.schedule))
            table = self.schedule.values(range(end + 1)).astype(dtype)
            return gather(table, lax.clamp(np.int64(0), k, np.int64(end)))
        pieces, last = self.schedule._array_form
        k = lax.clamp(np.int64(0), k, np.int64(last))

        def computed_in(inner: type[np.floating[Any]]) -> Callable[[jax.Array], jax.Array]:
            return lambda k: lax.convert_element_type(
                Evaluator(inner).value([pieces], None, k), dtype
            )

        double, single = computed_in(np.float64), computed_in(np.float32)
        if self.precision == "auto":
            rate = lax.platform_dependent(k, cpu=double, cuda=double, rocm=double, default=single)
            return cast(jax.Array, rate)
        return double(k) if self.precision == "double" else single(k)
