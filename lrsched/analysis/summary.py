"""What a schedule does, phase by phase."""

from dataclasses import dataclass, fields

from lrsched.ir import outline
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.shapes import Shape


@dataclass(frozen=True)
class Phase:
    """One phase of a schedule. The docstring of `summarize` describes the fields."""

    name: str
    start: int
    updates: int | None
    first_rate: float
    last_rate: float | None


@dataclass(frozen=True)
class Summary:
    total: int | None
    peak: float
    fingerprint: str
    phases: tuple[Phase, ...]


def summarize(schedule: Schedule) -> Summary:
    """List a schedule's phases, with their resolved lengths and the rates at their edges.

    Args:
        schedule: The schedule to describe.

    Returns:
        A summary with these fields.

        - `total`: The number of updates, or None if the schedule is open-ended.
        - `peak`, `fingerprint`: The schedule's properties of those names.
        - `phases`: The phases in order. Each has a `name`, its first update `start` (counted from
          0), its number of `updates`, and the `first_rate` and `last_rate` of those updates. The
          final phase goes on for ever, so its `updates` and `last_rate` are None. If there is a
          total, that phase starts there and is named "hold".

    Example:
        >>> from lrsched import warmup_linear
        >>> [(p.name, p.start, p.updates) for p in summarize(warmup_linear(1, 10, "20%")).phases]
        [('linear warm-up', 0, 2), ('linear decay', 2, 8), ('hold', 10, None)]
    """
    total = as_schedule("schedule", schedule).total
    names = {
        phase.start: _name(schedule, phase)
        for phase in outline.phases(schedule)
        if total is None or phase.start < total
    }
    if total is not None:
        names[total] = "hold"
    *starts, final = names
    phases = [
        Phase(names[start], start, stop - start, schedule(start), schedule(stop - 1))
        for start, stop in zip(starts, [*starts[1:], final], strict=False)
    ]
    phases.append(Phase(names[final], final, None, schedule(final), None))
    return Summary(total, schedule.peak, schedule.fingerprint, tuple(phases))


def _name(schedule: Schedule, phase: outline.Phase) -> str:
    if phase.shape is None or phase.stop is None:
        return _POINTWISE.get(phase.name, phase.name)
    first, last = schedule(phase.start), schedule(phase.stop - 1)
    if first == last:  # One update, or a ramp that a floor or a factor of 0 has flattened
        return _shape_name(phase.shape) if phase.stop - phase.start == 1 else "constant"
    rise = "rise" if phase.start else "warm-up"
    return f"{_shape_name(phase.shape)} {rise if last > first else 'decay'}"


def _shape_name(shape: Shape) -> str:
    values = (getattr(shape, field.name) for field in fields(shape))
    options = ", ".join(_shape_name(v) if isinstance(v, Shape) else f"{v:g}" for v in values)
    return f"{shape.name}({options})" if options else shape.name


_POINTWISE = {"add": "sum", "multiply": "product"}
