"""`sweep`: a schedule that is chosen by a traced index.

The evaluator traces each formula once and gathers its numbers, so a further member adds a row to
those arrays and nothing to the graph.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from lrsched.backends.optax.compiled import Precision, Rates
from lrsched.backends.optax.schedule import OptaxSchedule
from lrsched.backends.optax.stateful import Stateful
from lrsched.errors import ScheduleError, shown
from lrsched.ir.nodes import items
from lrsched.ir.schedule import Schedule, as_schedule


def sweep(schedules: Iterable[Schedule], *, precision: Precision = "auto") -> "Sweep":
    """Join schedules so that a traced index picks one, to train with all of them under `jax.vmap`.

    A schedule's own arguments cannot be traced, so build each one and pick among them here.

    Args:
        schedules: The members, which may differ in anything.
        precision: As in `to_optax`. The bounds on the length of a table apply to the sum of the
            members' lengths.

    Returns:
        A function from one integer index to that member's Optax schedule. Its `len()` is the number
        of members. An index outside the sweep is an error, or if it is traced, gives rates of NaN.

    Example:
        >>> import lrsched
        >>> member = sweep(lrsched.warmup_linear(peak, total=4) for peak in (1, 2, 4))
        >>> jax.vmap(lambda i: member(i)(3))(np.arange(3)).tolist()
        [0.25, 0.5, 1.0]
    """
    members = enumerate(items("schedules", schedules))
    return Sweep(tuple(as_schedule(f"schedules[{i}]", one) for i, one in members), precision)


@dataclass(frozen=True)
class Sweep:
    schedules: tuple[Schedule, ...]
    precision: Precision

    def __post_init__(self) -> None:
        self.rates  # noqa: B018 (so that a member that cannot be computed is refused now)

    def __len__(self) -> int:
        return len(self.schedules)

    def __call__(self, index: Any) -> "OptaxSchedule | Member":
        if np.shape(index) or not np.issubdtype(jax.numpy.result_type(index), np.integer):
            raise ScheduleError(
                f"index={shown(index)} is not one integer; to run all members, map over "
                f"jnp.arange({len(self)}) with jax.vmap"
            )
        if isinstance(index, jax.core.Tracer):
            return Member(self, index)
        if not 0 <= int(index) < len(self):
            raise ScheduleError(f"index={index} is outside the sweep; use 0 to {len(self) - 1}")
        return OptaxSchedule(self.schedules[int(index)], self.precision)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.schedules, self.precision)

    @functools.cached_property
    def rates(self) -> Rates:
        return Rates(self.schedules, self.precision)


@dataclass(frozen=True, eq=False)
class Member(Stateful):
    """The Optax schedule of the member that a traced index picks."""

    sweep: Sweep
    index: Any

    def _rates(self, count: jax.typing.ArrayLike, multiplier: tuple[Any, ...] = ()) -> jax.Array:
        return self.sweep.rates(count, self.index, multiplier)
