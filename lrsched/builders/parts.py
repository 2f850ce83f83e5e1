"""The parts that schedules are made of, and the ways to join them."""

from collections.abc import Iterable, Mapping
from fractions import Fraction

from lrsched import units
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact
from lrsched.shapes import ShapeLike, as_shape
from lrsched.units import Length, SizesLike

# Each of these is also a `type` in schedule files.
__all__ = ["constant", "maximum", "minimum", "paced", "ramp", "repeat", "sequence"]


def constant(value: float, steps: Length | None = None, *, sizes: SizesLike = None) -> Schedule:
    """The same value at every update.

    Args:
        value: The rate, which is 0 or more.
        steps: A length in updates, which `sequence` needs of every part but the last. The value
            also holds past it. With None, the schedule has no total.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> constant(0.1)(10**9)
        0.1
    """
    return nodes.Constant(
        value, None if steps is None else units.length("steps", steps, None, sizes)
    )


def ramp(
    start: float, end: float, steps: Length, shape: ShapeLike = "linear", *, sizes: SizesLike = None
) -> Schedule:
    """A rise or a fall from one value to another, which then holds.

    Update `k` has the rate `end + (start - end) * f(k / steps)`, where `f` is the shape's function.

    Args:
        start: The exact rate of update 0. It is a number, as a ramp has no peak to take a share of.
        end: The exact rate from update `steps` on, which is one past the ramp's last update.
        steps: The number of updates in the ramp, which is its total.
        shape: `"linear"`, `"cosine"`, `"1-sqrt"`, `"geometric"` or another `Shape`.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [ramp(0, 1, 4)(k) for k in range(6)]
        [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]
    """
    return nodes.Ramp(start, end, units.length("steps", steps, None, sizes), as_shape(shape))


def sequence(*parts: Schedule) -> Schedule:
    """Several schedules, one after the other.

    Each part runs for its own total, and counts its updates from its own 0. The update at a
    boundary belongs to the later part. The total is the sum of the parts' totals, or None if the
    last part never ends.

    Args:
        *parts: The schedules, in order. Each but the last must have a total, so give a `constant`
            its `steps`, or use `switch`. A part of length 0 is skipped.

    Example:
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
    """A schedule that starts again after each period.

    Cycle `i`, counted from 0, is the first `period` updates of `schedule`, stretched to
    `growth ** i` times their length and multiplied by `gain ** i`.

    Args:
        schedule: One cycle.
        times: The number of cycles, after which the rate holds where the last one ended. With None,
            they go on for ever.
        period: The length of the first cycle, in updates or as a share of the schedule's total. The
            default is that total, so a schedule without one needs a period.
        growth: The factor by which each cycle is longer than the one before. Below 1, it needs
            `times`.
        gain: The factor by which each cycle is higher than the one before. It scales the whole
            cycle, so add a floor afterwards if that should stay level.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [repeat(ramp(1, 0, 2), growth=2, gain=0.5)(k) for k in range(7)]
        [1.0, 0.5, 0.5, 0.375, 0.25, 0.125, 0.25]
    """
    total = as_schedule("schedule", schedule).total
    if period is None and not total:
        raise ScheduleError(f"schedule={shown(schedule)} has no length to repeat; give period")
    steps = units.length("period", total if period is None else period, total, sizes, least=1)
    return nodes.Repeat(schedule, steps, times, scalars.exact("growth", growth), gain)


def minimum(*parts: Schedule | float) -> Schedule:
    """The smallest of several values at each update, which puts a ceiling on a schedule.

    The result ends when its longest schedule does, and has no total if one of them never ends.

    Args:
        *parts: Schedules and numbers. A number is a rate, and not a share of the peak.

    Example:
        >>> [minimum(ramp(0, 4, 4), 2)(k) for k in range(4)]
        [0.0, 1.0, 2.0, 2.0]
    """
    return nodes.Pointwise("minimum", parts)  # type: ignore[arg-type]


def maximum(*parts: Schedule | float) -> Schedule:
    """The largest of several values at each update, which puts a floor under a schedule.

    The result ends when its longest schedule does, and has no total if one of them never ends.

    Args:
        *parts: Schedules and numbers. A number is a rate, and not a share of the peak. A floor also
            lifts the first updates of a warm-up.

    Example:
        >>> [maximum(ramp(4, 0, 4), 2)(k) for k in range(4)]
        [4.0, 3.0, 2.0, 2.0]
    """
    return nodes.Pointwise("maximum", parts)  # type: ignore[arg-type]


def paced(schedule: Schedule, batches: Mapping[int, int]) -> Schedule:
    """Turn a schedule in tokens or samples into one in updates, for a batch size that changes.

    Update `k` gets the schedule's value at the amount that the updates before it consumed. If the
    batch size never changes, a recipe's `sizes` is simpler.

    Args:
        schedule: A schedule whose lengths count tokens or samples. Write them without a unit, as
            `"2B"` and not `"2B tokens"`.
        batches: A mapping from an update to the amount that each update consumes from there on,
            over all ranks and micro-batches. It must have an entry for update 0.

    Example:
        >>> s = paced(ramp(0, 1, 800), {0: 100, 2: 200})
        >>> [s(k) for k in range(6)], s.total
        ([0.0, 0.125, 0.25, 0.5, 0.75, 1.0], 5)

        This run takes 2T tokens, and doubles its batch at update 400.

        >>> import lrsched
        >>> in_tokens = lrsched.warmup_cosine(peak=3e-4, total="2T", warmup="4B")
        >>> s = paced(in_tokens, {0: 1_000_000, 400: 2_000_000})
        >>> s(500) == in_tokens(400 * 1_000_000 + 100 * 2_000_000), s.total
        (True, 1000200)
    """
    return nodes.Paced(schedule, batches)  # type: ignore[arg-type]


def piecewise(placed: Iterable[tuple[Exact, Schedule]]) -> Schedule:
    """Join parts, each of which is given with the position at which it takes over.

    The first must be at 0. A part cuts off whatever was placed at or after its position, and one
    placed before 0 is entered midway. Nested sequences are flattened.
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
