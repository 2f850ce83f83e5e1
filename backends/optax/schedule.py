"""`to_optax`, and the callable that it returns."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

from lrsched.backends.optax.compiled import Precision as Precision
from lrsched.backends.optax.compiled import Rates
from lrsched.backends.optax.stateful import Stateful
from lrsched.ir.nodes import is_list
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
    """Make an Optax schedule under which update `k` applies `float32(schedule(k))`.

    Pass the result wherever Optax takes a schedule, as in `optax.adamw(to_optax(schedule))`. Put
    `optax.MultiSteps` and `optax.apply_if_finite` around that whole optimizer, or the schedule also
    counts micro-batches and skipped updates. With JAX's x64 flag on, the rates are float64.

    Args:
        schedule: One schedule, a list of them, or a mapping to either. Give
            `optax.inject_hyperparams` a mapping with its own names, such as
            `{"learning_rate": s, "b1": m}`.
        precision: How the rate is computed. It is one of these:

            - `"auto"` chooses when compiling. A CPU or GPU gets double. A TPU gets a table if the
              schedule ends within 1,048,576 updates, and otherwise single.
            - `"double"` computes in float64 inside the schedule only, and leaves the x64 flag as
              it is. It is exact, but for 1 ulp at a rare tie in the rounding to float32.
            - `"single"` computes in float32. It is a few ulp off, and more far down an exponential
              decay.
            - `"table"` looks up precomputed rates, and is exact on any device. The schedule must
              end within 10,000,000 updates, and each takes 4 bytes in every compiled program.

    Returns:
        An `OptaxSchedule`, or a list or dict of them in the form of `schedule`.

    Example:
        >>> import lrsched, optax
        >>> rate = to_optax(lrsched.warmup_linear(peak=1, total=10, warmup=4))
        >>> tx = optax.adamw(rate)
        >>> float(rate(3))
        0.75
    """
    return map_schedules(lambda one: OptaxSchedule(one, precision), schedule)


def map_named(function: Callable[[Any, Any], Any], given: Any, key: object = None) -> Any:
    """`function(schedule, its key)` of each schedule, in the form in which they were given."""
    if isinstance(given, Mapping):
        return {name: map_named(function, one, name) for name, one in given.items()}
    if is_list(given):
        return [None if one is None else map_named(function, one, key) for one in given]
    return function(given, key)


@dataclass(frozen=True)
class OptaxSchedule(Stateful):
    """A function from the count of updates already applied to the rate, as `to_optax` returns it.

    The count may be traced, and an array of counts gives an array of rates. A float array is
    rounded down, and a negative count reads as 0. On the host, `schedule(k)` is far cheaper.

    Under `optax.inject_hyperparams` it applies any cuts that it finds in the state, so an optimizer
    that is built anew keeps them.

    It is picklable. Building it touches no device, so it may come before
    `jax.distributed.initialize()`.

    Args:
        schedule: One schedule. It stays available as the attribute `schedule`.
        precision: `"auto"`, `"double"`, `"single"` or `"table"`, as in `to_optax`.
    """

    schedule: Schedule
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        self._rates  # noqa: B018 (so that a schedule that cannot be computed is refused now)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.schedule, self.precision)

    @functools.cached_property
    def _rates(self) -> Rates:
        return Rates((self.schedule,), self.precision)
