"""The parts that schedules are made of, and the ways to join them."""

from collections.abc import Iterable, Mapping
from fractions import Fraction

from lrsched import scalars, units
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.scalars import Exact
from lrsched.shapes import ShapeLike, as_shape
from lrsched.units import Length, SizesLike

# Each of these is also a `type` in schedule files.
__all__ = ["constant", "maximum", "minimum", "paced", "ramp", "repeat", "sequence"]


def constant(value: float, steps: Length | None = None, *, sizes: SizesLike = None) -> Schedule:
    """`value` at every update. `steps` gives it a length, which `sequence` needs.

    >>> constant(0.1)(10**9)
    0.1
    """
    return nodes.Constant(
        value, None if steps is None else units.length("steps", steps, None, sizes)
    )


def ramp(
    start: float, end: float, steps: Length, shape: ShapeLike = "linear", *, sizes: SizesLike = None
) -> Schedule:
    """Exactly `start` at update 0, and exactly `end` from update `steps` on.

    >>> [ramp(0, 1, 4)(k) for k in range(6)]
    [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]
    """
    return nodes.Ramp(start, end, units.length("steps", steps, None, sizes), as_shape(shape))


def sequence(*parts: Schedule) -> Schedule:
    """Each part in turn, counting from its own 0. A boundary belongs to the later part.

    >>> [sequence(constant(1, 2), constant(5, 0), ramp(2, 0, 2))(k) for k in range(6)]
    [1.0, 1.0, 2.0, 1.0, 0.0, 0.0]
    """
    parts = tuple(
        as_schedule(f"parts[{i}]", part) for i, part in enumerate(nodes.items("parts", parts))
    )
    placed: list[tuple[Exact, Schedule]] = []
    begin = 0
    for i, part in enumerate(parts):
        total = part.total
        if total is None and i < len(parts) - 1:
            raise ScheduleError(
                f"parts[{i}]={shown(part)} never ends, so the next part would never start; "
                "give it steps, or use switch"
            )
        if total != 0:
            placed.append((begin, part))
        begin += total or 0
    return piecewise(placed) if placed else parts[-1]


def repeat(
    schedule: Schedule,
    times: int | None = None,
    *,
    period: Length | None = None,
    growth: float = 1,
    gain: float = 1.0,
    sizes: SizesLike = None,
) -> Schedule:
    """`schedule` again and again, for ever or `times` times.

    Each cycle is `growth` times as long as the one before, and `gain` times as high. The first
    lasts `period` updates, by default the schedule's total.

    >>> [repeat(ramp(1, 0, 2), growth=2, gain=0.5)(k) for k in range(7)]
    [1.0, 0.5, 0.5, 0.375, 0.25, 0.125, 0.25]
    """
    total = as_schedule("schedule", schedule).total
    if period is None and not total:
        raise ScheduleError(f"schedule={shown(schedule)} has no length to repeat; give period")
    steps = units.length("period", total if period is None else period, total, sizes, least=1)
    return nodes.Repeat(schedule, steps, times, scalars.exact("growth", growth), gain)


def minimum(*parts: Schedule | float) -> Schedule:
    """The smallest of the schedules and numbers at each update: a ceiling.

    >>> [minimum(ramp(0, 4, 4), 2)(k) for k in range(4)]
    [0.0, 1.0, 2.0, 2.0]
    """
    return nodes.Pointwise("minimum", parts)  # type: ignore[arg-type]


def maximum(*parts: Schedule | float) -> Schedule:
    """The largest of the schedules and numbers at each update: a floor.

    >>> [maximum(ramp(4, 0, 4), 2)(k) for k in range(4)]
    [4.0, 3.0, 2.0, 2.0]
    """
    return nodes.Pointwise("maximum", parts)  # type: ignore[arg-type]


def paced(schedule: Schedule, batches: Mapping[int, int]) -> Schedule:
    """A schedule written in tokens or samples, as a schedule in updates.

    `batches` maps an update to what each update consumes from that one on. Update `k` gets the
    value at the amount consumed before it.

    >>> s = paced(ramp(0, 1, 800), {0: 100, 2: 200})
    >>> [s(k) for k in range(6)], s.total
    ([0.0, 0.125, 0.25, 0.5, 0.75, 1.0], 5)
    """
    return nodes.Paced(schedule, batches)  # type: ignore[arg-type]


def piecewise(placed: Iterable[tuple[Exact, Schedule]]) -> Schedule:
    """Parts with the position at which each takes over. The first is at 0.

    A part cuts off whatever was placed at or after its position, and one placed before 0 is
    entered midway. Nested sequences are flattened.
    """
    flat: list[tuple[Exact, Schedule]] = []
    for begin, part in placed:
        if begin < 0:
            begin, part = 0, nodes.Clock(part, shift=-begin)
        while flat and flat[-1][0] >= begin:
            flat.pop()
        if isinstance(part, nodes.Piecewise):
            flat += zip((begin + at for at in (0, *part.boundaries)), part.parts, strict=True)
        else:
            flat.append((begin, part))
    starts, parts = zip(*flat, strict=True)
    if starts[0] != 0:
        raise ScheduleError(f"the first part begins at {starts[0]}; add one from 0")
    return nodes.Piecewise(parts, starts[1:]) if len(parts) > 1 else flat[0][1]


def fractional_ramp(
    start: float, end: float, steps: Exact, shape: ShapeLike = "linear"
) -> Schedule:
    """A ramp whose end may fall between two updates."""
    if steps.denominator == 1:
        return nodes.Ramp(start, end, int(steps), as_shape(shape))
    return nodes.Clock(nodes.Ramp(start, end, 1, as_shape(shape)), scale=1 / Fraction(steps))
