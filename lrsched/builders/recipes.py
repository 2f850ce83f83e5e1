"""The schedules that people ask for by name. Each recipe is a composition of parts.

The docstrings repeat the shared arguments on purpose, so that `help` on one recipe is enough.
"""

import collections
import math
from collections.abc import Iterable
from fractions import Fraction

from lrsched import units
from lrsched.builders.edits import per_epoch
from lrsched.builders.parts import constant, maximum, piecewise, ramp, repeat, sequence
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.shapes import Polynomial, ShapeLike
from lrsched.units import Length, Rate, SizesLike

# Each of these is also a `type` in schedule files.
__all__ = [
    "cosine_restarts",
    "cyclic",
    "exponential",
    "inverse_sqrt",
    "multistep",
    "one_cycle",
    "step_decay",
    "warmup_constant",
    "warmup_cosine",
    "warmup_linear",
    "warmup_polynomial",
    "wsd",
]


def warmup_cosine(
    peak: float,
    total: Length,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    *,
    sizes: SizesLike = None,
) -> Schedule:
    """A linear warm-up, then half a cosine from `peak` to `end`.

    After the warm-up, update `k` has the rate `end + (peak - end) * (1 + cos(pi * p)) / 2`, where
    the progress is `p = (k - warmup) / (total - warmup)`. From `total` on, the rate holds its final
    value.

    Args:
        peak: The rate at update `warmup`, where the warm-up ends.
        total: The number of updates in the run, warm-up included.
        warmup: The length of the warm-up, in updates or as a share of `total` such as `"2%"`. If it
            takes all of `total`, there is no decay, and `peak` holds.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        end: The final rate, or a share of the peak such as `"10%"`; a bare 0.1 is a rate. It is
            reached at `total`, one past the last update.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> s = warmup_cosine(peak=1, total=110, warmup=10)
        >>> s(0), s(10), round(s(60), 12), s(110), s(200)
        (0.0, 1.0, 0.5, 0.0, 0.0)

        A warm-up of `(k + 1) / (warmup + 1)`, as in nanoGPT, starts at `peak / (warmup + 1)`.

        >>> s = warmup_cosine(peak=1, total=100, warmup=3, start=1 / 4)
        >>> [s(k) for k in range(4)]
        [0.25, 0.5, 0.75, 1.0]
    """
    return _up_and_down("linear", "cosine", peak, total, warmup, start, end, sizes)


def warmup_linear(
    peak: float,
    total: Length,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    *,
    sizes: SizesLike = None,
) -> Schedule:
    """A linear warm-up, then a straight line from `peak` to `end`.

    After the warm-up, update `k` has the rate `end + (peak - end) * (1 - p)`, where the progress is
    `p = (k - warmup) / (total - warmup)`. From `total` on, the rate holds its final value.

    Args:
        peak: The rate at update `warmup`, where the warm-up ends.
        total: The number of updates in the run, warm-up included.
        warmup: The length of the warm-up, in updates or as a share of `total` such as `"2%"`. If it
            takes all of `total`, there is no decay, and `peak` holds.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        end: The final rate, or a share of the peak such as `"10%"`; a bare 0.1 is a rate. It is
            reached at `total`, one past the last update.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [warmup_linear(peak=1, total=6, warmup=2)(k) for k in range(7)]
        [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """
    return _up_and_down("linear", "linear", peak, total, warmup, start, end, sizes)


def warmup_polynomial(
    peak: float,
    total: Length,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    power: float = 1.0,
    *,
    sizes: SizesLike = None,
) -> Schedule:
    """A linear warm-up, then a polynomial decay from `peak` to `end`.

    After the warm-up, update `k` has the rate `end + (peak - end) * (1 - p) ** power`, where the
    progress is `p = (k - warmup) / (total - warmup)`. From `total` on, the rate holds its final
    value.

    Args:
        peak: The rate at update `warmup`, where the warm-up ends.
        total: The number of updates in the run, warm-up included.
        warmup: The length of the warm-up, in updates or as a share of `total` such as `"2%"`. If it
            takes all of `total`, there is no decay, and `peak` holds.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        end: The final rate, or a share of the peak such as `"10%"`; a bare 0.1 is a rate. It is
            reached at `total`, one past the last update.
        power: The exponent of the decay. 1 gives a straight line, and a larger one falls sooner.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [warmup_polynomial(peak=1, total=3, warmup=1, power=2)(k) for k in range(5)]
        [0.0, 1.0, 0.25, 0.0, 0.0]
    """
    return _up_and_down("linear", Polynomial(power), peak, total, warmup, start, end, sizes)


def wsd(
    peak: float,
    total: Length,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    *,
    decay: Length,
    shape: ShapeLike = "linear",
    sizes: SizesLike = None,
) -> Schedule:
    """Warm-up, stable, decay: a linear warm-up, a plateau at `peak`, then a decay to `end`.

    The decay begins at update `total - decay`. From `total` on, the rate holds its final value.

    Args:
        peak: The rate of the plateau, which is reached at update `warmup`.
        total: The number of updates in the run, warm-up and decay included.
        warmup: The length of the warm-up, in updates or as a share of `total` such as `"2%"`.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        end: The final rate, or a share of the peak such as `"10%"`; a bare 0.1 is a rate. It is
            reached at `total`, one past the last update.
        decay: The length of the decay, in updates or as a share of `total` such as `"10%"`. With 0,
            `peak` holds and `end` is not used.
        shape: The shape of the decay: `"linear"`, `"cosine"`, `"1-sqrt"` or another `Shape`.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [wsd(peak=1, total=6, warmup=2, decay=2)(k) for k in range(7)]
        [0.0, 0.5, 1.0, 1.0, 1.0, 0.5, 0.0]
    """
    peak, total, rise = _opening(peak, total, warmup, start, sizes)
    falling = units.length("decay", decay, total, sizes)
    if rise.steps + falling > total:
        raise ScheduleError(
            f"warmup={shown(warmup)} and decay={shown(decay)} take {rise.steps + falling} updates, "
            f"more than total={total}; shorten one of them, or raise total"
        )
    stable = constant(peak, total - rise.steps - falling)
    return sequence(rise, stable, ramp(peak, units.level("end", end, peak), falling, shape))


def one_cycle(
    peak: float,
    total: Length,
    warmup: Length = "30%",
    start: Rate = "4%",
    end: Rate = "0.0004%",
    shape: ShapeLike = "cosine",
    *,
    sizes: SizesLike = None,
) -> Schedule:
    """One rise from `start` to `peak` and one fall to `end`, both in the same shape.

    From `total` on, the rate holds its final value. The defaults are those of torch's `OneCycleLR`,
    but that reaches its peak and its end one update earlier, and also cycles the momentum.

    Args:
        peak: The rate at update `warmup`, where the rise ends.
        total: The number of updates in the run, rise included.
        warmup: The length of the rise, in updates or as a share of `total` such as `"30%"`. If it
            takes all of `total`, there is no fall, and `peak` holds.
        start: The rate that the rise begins at, or a share of the peak such as `"4%"`. A rise from
            0 gives update 0 the rate 0.
        end: The final rate, or a share of the peak such as `"10%"`; a bare 0.1 is a rate. It is
            reached at `total`, one past the last update.
        shape: The shape of both the rise and the fall: `"cosine"`, `"linear"` or another `Shape`.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> s = one_cycle(peak=1, total=100)
        >>> s(0), s(30), s(100)
        (0.04, 1.0, 4e-06)
    """
    return _up_and_down(shape, shape, peak, total, warmup, start, end, sizes)


def warmup_constant(
    peak: float, warmup: Length, start: Rate = 0, *, sizes: SizesLike = None
) -> Schedule:
    """A linear warm-up, then `peak` for ever. To end such a run, use `cooldown`.

    Args:
        peak: The rate from update `warmup` on.
        warmup: The number of updates in the warm-up.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [warmup_constant(peak=1, warmup=2)(k) for k in range(4)]
        [0.0, 0.5, 1.0, 1.0]
    """
    peak, rise = _open_ended(peak, warmup, start, sizes)
    return sequence(rise, constant(peak))


def inverse_sqrt(
    peak: float,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    *,
    timescale: Length | None = None,
    sizes: SizesLike = None,
) -> Schedule:
    """A linear warm-up, then a decay by the inverse square root, which goes on for ever.

    After the warm-up, update `k` has the rate `peak / sqrt(1 + (k - warmup) / timescale)`, but at
    least `end`. With the default timescale, that is `peak * sqrt(warmup / k)`. The schedule has no
    total, so no length can be a share such as `"2%"`.

    Args:
        peak: The rate at update `warmup`, where the warm-up ends.
        warmup: The number of updates in the warm-up. Without one, you must give `timescale`.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        end: The lowest rate after the warm-up, or a share of the peak such as `"10%"`; a bare 0.1
            is a rate.
        timescale: The number of updates after the warm-up in which the rate falls to
            `peak / sqrt(2)`. The default is `warmup`.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> s = inverse_sqrt(peak=1, warmup=4)
        >>> s(2), s(4), s(16)
        (0.5, 1.0, 0.5)
    """
    peak, rise = _open_ended(peak, warmup, start, sizes)
    if timescale is None and not rise.steps:
        raise ScheduleError("warmup=0 gives inverse_sqrt no timescale; give warmup or timescale")
    scale = units.length(
        "timescale", rise.steps if timescale is None else timescale, None, sizes, 1
    )
    return sequence(rise, _floored(nodes.PowerLaw(peak, scale, -0.5), end, peak))


def exponential(
    peak: float,
    gamma: float,
    every: Length = 1,
    *,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    sizes: SizesLike = None,
) -> Schedule:
    """A linear warm-up, then a smooth exponential decay, which goes on for ever.

    After the warm-up, update `k` has the rate `peak * gamma ** ((k - warmup) / every)`, but at
    least `end`. For the same decay in stairs, use `step_decay`. The schedule has no total, so no
    length can be a share such as `"2%"`.

    Args:
        peak: The rate at update `warmup`, where the warm-up ends.
        gamma: The factor by which the rate changes in `every` updates. Above 1, the rate grows, and
            stops near 1e30.
        every: The number of updates that one factor of `gamma` takes. The default is one update,
            and not one epoch.
        warmup: The number of updates in the warm-up.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        end: The lowest rate after the warm-up, or a share of the peak such as `"10%"`; a bare 0.1
            is a rate.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [exponential(peak=1, gamma=0.5)(k) for k in range(4)]
        [1.0, 0.5, 0.25, 0.125]
    """
    peak, rise = _open_ended(peak, warmup, start, sizes)
    every = units.length("every", every, None, sizes, least=1)
    decay: Schedule = nodes.Exponential(peak, gamma)
    if every > 1:
        decay = nodes.Clock(decay, scale=Fraction(1, every))
    return sequence(rise, _floored(decay, end, peak))


def step_decay(
    peak: float,
    every: Length,
    gamma: float = 0.1,
    *,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    sizes: SizesLike = None,
) -> Schedule:
    """A linear warm-up, then a drop by the factor `gamma` at fixed intervals, for ever.

    After the warm-up, update `k` has the rate `peak * gamma ** ((k - warmup) // every)`, but at
    least `end`. The schedule has no total, so no length can be a share such as `"2%"`.

    Args:
        peak: The rate at update `warmup`, where the warm-up ends.
        every: The number of updates, not epochs, between two drops. They count from the end of the
            warm-up, so the first drop is at update `warmup + every`.
        gamma: The factor by which each drop multiplies the rate.
        warmup: The number of updates in the warm-up.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        end: The lowest rate after the warm-up, or a share of the peak such as `"10%"`; a bare 0.1
            is a rate.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [step_decay(peak=1, every=2, gamma=0.5)(k) for k in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    peak, rise = _open_ended(peak, warmup, start, sizes)
    stairs = per_epoch(nodes.Exponential(peak, gamma), units.length("every", every, None, sizes, 1))
    return sequence(rise, _floored(stairs, end, peak))


def multistep(
    peak: float,
    milestones: Iterable[Length],
    gamma: float = 0.1,
    *,
    total: Length | None = None,
    warmup: Length = 0,
    start: Rate = 0,
    sizes: SizesLike = None,
) -> Schedule:
    """A linear warm-up, then a drop by the factor `gamma` at each milestone.

    After the warm-up, update `k` has the rate `peak * gamma ** n`, where `n` counts the milestones
    up to and including `k`. After the last milestone, the rate holds for ever.

    Args:
        peak: The rate from the end of the warm-up to the first milestone.
        milestones: The updates, not epochs, at which the rate drops. They count from update 0, and
            must lie from `warmup` to `total`. One that is given twice drops the rate twice.
        gamma: The factor by which each drop multiplies the rate.
        total: The number of updates in the run, warm-up included, or None for no end. With it, the
            milestones and the warm-up may be shares such as `"50%"`.
        warmup: The number of updates in the warm-up.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [multistep(peak=1, milestones=[1, 3], gamma=0.5)(k) for k in range(5)]
        [1.0, 0.5, 0.5, 0.25, 0.25]
    """
    if total is None:
        peak, rise = _open_ended(peak, warmup, start, sizes)
    else:
        peak, total, rise = _opening(peak, total, warmup, start, sizes)
    drops = collections.Counter(
        units.length(f"milestones[{i}]", at, total, sizes)
        for i, at in enumerate(nodes.items("milestones", milestones))
    )
    if min(drops) < rise.steps or (total is not None and max(drops) > total):
        raise ScheduleError(
            f"milestones={shown(sorted(drops))} reach into warmup={rise.steps} or past "
            f"total={total}; keep them between the two"
        )
    level, reached = nodes.Exponential(peak, gamma), 0
    starts = sorted({rise.steps, *drops})
    placed: list[tuple[int, Schedule]] = [(0, rise)]
    for at, stop in zip(starts, [*starts[1:], total], strict=True):
        reached += drops[at]
        placed.append((at, constant(level(reached), None if stop is None else stop - at)))
    return piecewise(placed)


def cosine_restarts(
    peak: float,
    period: Length,
    growth: float = 1,
    gain: float = 1.0,
    *,
    times: int | None = None,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    sizes: SizesLike = None,
) -> Schedule:
    """A linear warm-up, then cosine decays that each restart from the top (SGDR).

    Cycle `i`, counted from 0, lasts `period * growth ** i` updates. At the progress `p` within it,
    the rate is `end + (peak - end) * gain ** i * (1 + cos(pi * p)) / 2`. No length can be a share
    such as `"2%"`, because the recipe takes no total.

    Args:
        peak: The rate at update `warmup`, where the first cycle begins.
        period: The number of updates in the first cycle. It does not include the warm-up.
        growth: The factor by which each cycle is longer than the one before. Below 1, it needs
            `times`.
        gain: The factor by which each cycle starts higher above `end` than the one before.
        times: The number of cycles, after which the rate holds `end`. With None, they go on for
            ever.
        warmup: The number of updates in the warm-up. It happens once, and not in each cycle.
        start: The rate that the warm-up begins at, or a share of the peak such as `"1%"`. A warm-up
            from 0 gives update 0 the rate 0.
        end: The rate that each cycle falls towards, or a share of the peak such as `"10%"`; a bare
            0.1 is a rate. The next cycle begins at the update that would have reached it.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> s = cosine_restarts(peak=1, period=10, growth=2, gain=0.5)
        >>> s(0), s(10), s(30)
        (1.0, 0.5, 0.25)
    """
    peak, rise = _open_ended(peak, warmup, start, sizes)
    end, period = units.level("end", end, peak), units.length("period", period, None, sizes, 1)
    gain = scalars.non_negative("gain", gain)
    floor = _floor_of_cycles("end", end, peak, gain)
    cycle = ramp(_span(peak, floor), end - floor, period, "cosine")
    cycles = repeat(cycle, times, growth=growth, gain=gain)
    return sequence(rise, cycles + floor if floor else cycles)


def cyclic(
    peak: float,
    up: Length,
    down: Length | None = None,
    start: Rate = 0,
    *,
    gain: float = 1.0,
    times: int | None = None,
    shape: ShapeLike = "linear",
    sizes: SizesLike = None,
) -> Schedule:
    """Cycles that rise from `start` to `peak` and fall back to `start`.

    There is no separate warm-up. No length can be a share such as `"2%"`, because the recipe takes
    no total.

    Args:
        peak: The rate at update `up`, the top of the first cycle.
        up: The number of updates in each rise.
        down: The number of updates in each fall. The default is `up`. With 0, the next cycle begins
            at the update that would have reached the top.
        start: The rate at the bottom of each cycle, or a share of the peak such as `"10%"`; a bare
            0.1 is a rate. With 0, the first update of each cycle has the rate 0.
        gain: The factor by which each cycle rises higher above `start` than the one before.
        times: The number of cycles, after which the rate holds where the last one ended. With None,
            they go on for ever.
        shape: The shape of both the rise and the fall: `"linear"`, `"cosine"` or another `Shape`.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [cyclic(peak=1, up=2, gain=0.5)(k) for k in range(7)]
        [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5]
    """
    peak, gain = scalars.non_negative("peak", peak), scalars.non_negative("gain", gain)
    start, up = units.level("start", start, peak), units.length("up", up, None, sizes, least=1)
    down = up if down is None else units.length("down", down, None, sizes)
    floor = _floor_of_cycles("start", start, peak, gain)
    low, high = start - floor, _span(peak, floor)
    cycles = repeat(
        sequence(ramp(low, high, up, shape), ramp(high, low, down, shape)), times, gain=gain
    )
    return cycles + floor if floor else cycles


def _up_and_down(
    up: ShapeLike,
    down: ShapeLike,
    peak: float,
    total: Length,
    warmup: Length,
    start: Rate,
    end: Rate,
    sizes: SizesLike,
) -> Schedule:
    peak, total, rise = _opening(peak, total, warmup, start, sizes)
    fall = ramp(peak, units.level("end", end, peak), total - rise.steps, down)
    return sequence(ramp(rise.start, peak, rise.steps, up), fall)


def _opening(
    peak: float, total: Length, warmup: Length, start: Rate, sizes: SizesLike
) -> tuple[float, int, nodes.Ramp]:
    """The checked peak and total, and the warm-up."""
    total = units.length("total", total, None, sizes, least=1)
    steps = units.length("warmup", warmup, total, sizes)
    if steps > total:
        resolved = f" ({steps} updates)" if isinstance(warmup, str) else ""
        raise ScheduleError(
            f"warmup={shown(warmup)}{resolved} is longer than total={total}; "
            "total includes the warm-up, so shorten warmup or raise total"
        )
    peak, rise = _open_ended(peak, steps, start, sizes)
    return peak, total, rise


def _open_ended(
    peak: float, warmup: Length, start: Rate, sizes: SizesLike
) -> tuple[float, nodes.Ramp]:
    """The checked peak, and the warm-up."""
    peak = scalars.non_negative("peak", peak)
    steps = units.length("warmup", warmup, None, sizes)
    return peak, nodes.Ramp(units.level("start", start, peak), peak, steps)


def _span(peak: float, floor: float) -> float:
    """`peak - floor`, rounded so that adding the floor again never overshoots the peak."""
    near = (peak - floor, *(math.nextafter(peak - floor, to) for to in (0, math.inf)))
    return max((span for span in near if span + floor <= peak), key=lambda span: span + floor)


def _floored(decay: Schedule, end: Rate, peak: float) -> Schedule:
    floor = units.level("end", end, peak)
    return maximum(decay, floor) if floor else decay


def _floor_of_cycles(key: str, low: float, peak: float, gain: float) -> float:
    """The level to take off the cycles before a gain scales them, and to add again afterwards.

    Without a gain it is 0, so that no rounding touches the cycles' first and last values.
    """
    if gain != 1 and low > peak:
        raise ScheduleError(f"{key}={low:g} is above peak={peak:g}; lower it, or use gain=1")
    return 0.0 if gain == 1 else low
