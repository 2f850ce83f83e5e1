"""`to_optax`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import jax

from lrsched.backends.optax.compiled import Precision as Precision
from lrsched.backends.optax.compiled import Rates
from lrsched.ir.schedule import Schedule
from lrsched.plan import PerGroup, Schedules, map_schedules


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
        self._rates  # noqa: B018 (so that a schedule that cannot be computed is refused now)

    def __call__(self, count: jax.typing.ArrayLike) -> jax.Array:
        """The rate for `count` updates already applied. An array of counts gives an array."""
        return self._rates(count)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.schedule, self.precision)

    @functools.cached_property
    def _rates(self) -> Rates:
        return Rates((self.schedule,), self.precision)
