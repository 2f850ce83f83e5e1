"""The schedules people ask for by name, each a composition of parts.

`total` includes the warm-up. A warm-up is a line from `start` at update 0 to `peak` at update
`warmup`. `start` and `end` are rates, or shares of the peak such as "10%".
"""

import collections
import math
from collections.abc import Iterable
from fractions import Fraction

from lrsched import scalars, units
from lrsched.edits import per_epoch
from lrsched.errors import ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.parts import constant, maximum, piecewise, ramp, repeat, sequence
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
    """Warm-up, then `end + (peak - end) * (1 + cos(pi p)) / 2`, reaching `end` at `total`.

    >>> s = warmup_cosine(peak=1, total=110, warmup=10)
    >>> s(0), s(10), round(s(60), 12), s(110), s(200)
    (0.0, 1.0, 0.5, 0.0, 0.0)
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
    """Warm-up, then a line that reaches `end` at `total`.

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
    """Warm-up, then `end + (peak - end) * (1 - p) ** power`, reaching `end` at `total`.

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
    """Warm-up, stable, decay: `peak` holds until the last `decay` updates.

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
    return sequence(rise, stable, ramp(peak, _level("end", end, peak), falling, shape))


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
    """Up to `peak` at `warmup` and down to `end` at `total`, both in the same shape.

    >>> s = one_cycle(peak=1, total=100)
    >>> s(0), s(30), s(100)
    (0.04, 1.0, 4e-06)
    """
    return _up_and_down(shape, shape, peak, total, warmup, start, end, sizes)


def inverse_sqrt(
    peak: float,
    warmup: Length = 0,
    start: Rate = 0,
    end: Rate = 0,
    *,
    timescale: Length | None = None,
    sizes: SizesLike = None,
) -> Schedule:
    """Warm-up, then `peak / sqrt(1 + (k - warmup) / timescale)` for ever, but at least `end`.

    The timescale is by default the warm-up, which gives `peak * sqrt(warmup / k)`.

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
    """Warm-up, then `peak * gamma ** ((k - warmup) / every)` for ever, but at least `end`.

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
    """Warm-up, then `peak * gamma ** ((k - warmup) // every)` for ever, but at least `end`.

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
    """Warm-up, then `peak` times `gamma` for each milestone that has been reached.

    Milestones count from the start of the run. With a `total`, they may be shares of it.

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
    """Warm-up, then cosines from `peak` down to `end`, for ever or `times` times.

    Each is `growth` times as long as the one before, and `gain` times as high above `end`.

    >>> s = cosine_restarts(peak=1, period=10, growth=2, gain=0.5)
    >>> s(0), s(10), s(30)
    (1.0, 0.5, 0.25)
    """
    peak, rise = _open_ended(peak, warmup, start, sizes)
    end, period = _level("end", end, peak), units.length("period", period, None, sizes, 1)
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
    """From `start` to `peak` in `up` updates and back in `down`, for ever or `times` times.

    Each cycle rises `gain` times as high above `start` as the one before.

    >>> [cyclic(peak=1, up=2, gain=0.5)(k) for k in range(7)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5]
    """
    peak, gain = scalars.non_negative("peak", peak), scalars.non_negative("gain", gain)
    start, up = _level("start", start, peak), units.length("up", up, None, sizes, least=1)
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
    fall = ramp(peak, _level("end", end, peak), total - rise.steps, down)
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
    peak = scalars.non_negative("peak", peak)
    steps = units.length("warmup", warmup, None, sizes)
    return peak, nodes.Ramp(_level("start", start, peak), peak, steps)


def _level(key: str, value: Rate, peak: float) -> float:
    rate = units.rate(key, value, peak)
    # One floor for all µP groups may lie above a small group's peak, but not this far.
    if rate > 20 * peak > 0 and "%" not in str(value):
        warn(
            f"{key}={rate:g} is a rate, {rate / peak:.0f} times peak={peak:g}; "
            f'for a share of the peak, write "{100 * rate:g}%"'
        )
    return rate


def _span(peak: float, floor: float) -> float:
    """`peak - floor`, such that adding the floor again gives the peak and no more."""
    near = (peak - floor, *(math.nextafter(peak - floor, to) for to in (0, math.inf)))
    return max((span for span in near if span + floor <= peak), key=lambda span: span + floor)


def _floored(decay: Schedule, end: Rate, peak: float) -> Schedule:
    floor = _level("end", end, peak)
    return maximum(decay, floor) if floor else decay


def _floor_of_cycles(key: str, low: float, peak: float, gain: float) -> float:
    """The level that a gain must leave alone. Without a gain it is 0, so edges stay exact."""
    if gain != 1 and low > peak:
        raise ScheduleError(f"{key}={low:g} is above peak={peak:g}; lower it, or use gain=1")
    return 0.0 if gain == 1 else low
