"""The forms in which `to_torch` takes its schedules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lrsched import scalars
from lrsched.errors import ScheduleError
from lrsched.ir.nodes import items
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.plan import Plan


class _Maker:
    """Makes a schedule from a base rate. Often a lambda, so a pickle keeps its results."""

    def __init__(
        self, function: Callable[[float], Schedule] | None, made: dict[float, Schedule]
    ) -> None:
        self._function, self._made = function, made

    def __call__(self, base: float) -> Schedule:
        if base not in self._made:
            if self._function is None:
                raise ScheduleError(
                    f"a group with lr={base:g} is new, and the function that makes schedules was "
                    "left out of the pickle; pass it to set_schedule"
                )
            self._made[base] = as_schedule(
                f"the function's result for {base:g}", self._function(base)
            )
        return self._made[base]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Maker, (None, self._made)

    def __deepcopy__(self, memo: object) -> "_Maker":
        return self


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    source: Plan | _Maker
    scales: tuple[float, ...] | None

    @classmethod
    def of(cls, schedule: Any, scale: Any) -> "Request":
        scales = None
        if scale is not None:
            scales = tuple(scalars.non_negative("scale", x) for x in items("scale", scale))
        function = callable(schedule) and not isinstance(schedule, Schedule)
        return cls(_Maker(schedule, {}) if function else Plan.of(schedule), scales)

    @property
    def is_function(self) -> bool:
        return isinstance(self.source, _Maker)

    def plan_for(self, bases: Sequence[float]) -> Plan:
        if isinstance(self.source, Plan):
            return self.source
        return Plan({"lr": tuple(map(self.source, bases))})
