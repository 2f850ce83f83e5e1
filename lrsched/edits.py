"""New schedules from old ones. A length in percent is a share of the old schedule's total."""

from fractions import Fraction

from lrsched import units
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.outline import interrupts_a_ramp, phases
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.parts import constant, piecewise, ramp, sequence
from lrsched.shapes import ShapeLike
from lrsched.units import Length, Rate, SizesLike

# Each of these is also a `type` in schedule files.
__all__ = ["cooldown", "extend", "per_epoch", "shift", "switch", "with_warmup"]


def with_warmup(
    schedule: Schedule,
    steps: Length,
    start: Rate = 0,
    shape: ShapeLike = "linear",
    *,
    sizes: SizesLike = None,
) -> Schedule:
    """A ramp from `start` to the schedule's first value, then all of the schedule.

    The total grows by `steps`. To dampen the first updates in place instead, multiply:
    `schedule * ramp(0, 1, steps)`.

    >>> [with_warmup(ramp(1, 0, 2), 2)(k) for k in range(5)]
    [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    steps = _length("steps", steps, schedule, sizes)
    return sequence(ramp(_rate("start", start, schedule), schedule(0), steps, shape), schedule)


def cooldown(
    schedule: Schedule,
    at: Length,
    steps: Length,
    shape: ShapeLike = "linear",
    end: Rate = 0,
    *,
    sizes: SizesLike = None,
) -> Schedule:
    """The schedule until `at`, then a ramp from its value there to `end`.

    >>> [cooldown(constant(1), at=2, steps=2)(k) for k in range(6)]
    [1.0, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    at, steps = _length("at", at, schedule, sizes), _length("steps", steps, schedule, sizes)
    return switch(schedule, at, ramp(schedule(at), _rate("end", end, schedule), steps, shape))


def extend(schedule: Schedule, at: Length, total: Length, *, sizes: SizesLike = None) -> Schedule:
    """The schedule until `at`, then on to its final value at a new `total`, without a jump.

    Once the last decay has begun, a new one of the same shape runs from the value at `at`.
    Before that, a plateau ahead of the decay takes up the change; without one, the decay does.

    >>> s = extend(ramp(1, 0, 4), at=2, total=6)
    >>> [s(k) for k in range(7)]
    [1.0, 0.75, 0.5, 0.375, 0.25, 0.125, 0.0]
    """
    at, total = _length("at", at, schedule, sizes), _length("total", total, schedule, sizes)
    if total <= at:
        raise ScheduleError(f"total={total} does not come after at={at}; use a larger total")
    if schedule.total is None:
        raise ScheduleError(f"schedule={shown(schedule)} has no end to move; use cooldown")
    final = schedule(schedule.total)
    outline = phases(schedule)
    while outline and outline[-1].name == "constant" and schedule(outline[-1].start) == final:
        outline.pop()
    level_from = (outline[-1].stop or 0) if outline else 0
    rises = bool(outline) and bool(outline[-1].shape) and schedule(outline[-1].start) < final
    if at >= level_from or (rises and total >= level_from):
        # No decay is left, so the final value only lasts longer.
        hold = max(at, level_from)
        return switch(schedule, hold, constant(final, total - hold))
    decay = outline.pop()
    if (shape := decay.shape) is None:
        raise ScheduleError(
            f"schedule={shown(schedule)} does not end in a ramp that could be redrawn; "
            "use cooldown or switch"
        )
    # A new batch size or an earlier edit leaves one decay in several parts.
    while outline and outline[-1].shape == shape and interrupts_a_ramp(schedule, decay.start):
        if (schedule(outline[-1].start) < schedule(decay.start)) != rises:
            break
        decay = outline.pop()
    begin = max(at, decay.start)
    height = schedule(begin)
    if at <= decay.start and outline and outline[-1].name == "constant":
        earliest, wanted = max(at, outline[-1].start), total - (level_from - decay.start)
        begin = max(earliest, wanted)
        if begin == earliest:  # The plateau is used up, so the decay starts from its level.
            height = schedule(begin)
        if begin > decay.start:
            schedule = switch(schedule, decay.start, constant(schedule(earliest)))
    if begin >= total:
        raise ScheduleError(f"total={total} ends before the decay begins at {begin}; use cooldown")
    return switch(schedule, begin, ramp(height, final, total - begin, shape))


def switch(schedule: Schedule, at: Length, then: Schedule, *, sizes: SizesLike = None) -> Schedule:
    """The schedule until `at`, and from there `then`, counting from its own 0.

    >>> [switch(constant(1), 2, ramp(4, 0, 2))(k) for k in range(5)]
    [1.0, 1.0, 4.0, 2.0, 0.0]
    """
    at = _length("at", at, schedule, sizes)
    return piecewise([(0, schedule), (at, as_schedule("then", then))])


def shift(schedule: Schedule, steps: Length, *, sizes: SizesLike = None) -> Schedule:
    """The schedule without its first `steps` updates: `s(k + steps)`.

    >>> [shift(ramp(0, 1, 4), 1)(k) for k in range(4)]
    [0.25, 0.5, 0.75, 1.0]
    """
    return nodes.Clock(schedule, shift=_length("steps", steps, schedule, sizes))


def per_epoch(schedule: Schedule, updates: int) -> Schedule:
    """A schedule written in epochs, as a staircase in updates: `s(k // updates)`.

    >>> [per_epoch(ramp(1, 0, 2), 2)(k) for k in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.0]
    """
    return nodes.Clock(schedule, Fraction(1, units.length("updates", updates, least=1)), stair=1)


def _length(key: str, value: Length, schedule: Schedule, sizes: SizesLike) -> int:
    return units.length(key, value, as_schedule("schedule", schedule).total, sizes)


def _rate(key: str, value: Rate, schedule: Schedule) -> float:
    return units.rate(key, value, schedule.peak if isinstance(value, str) else 0.0)
