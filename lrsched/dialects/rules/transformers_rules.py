"""The formulas behind transformers' scheduler types, several of which diffusers shares.

Each takes the group's base rate, the warm-up, the number of training steps, and then the type's
own options. Each is exact for ever, so a cosine climbs back after the run.
"""

import math
from fractions import Fraction

from lrsched.builders.parts import constant, fractional_ramp, piecewise, ramp, repeat
from lrsched.dialects.reading.config import one_of
from lrsched.dialects.rules import curves
from lrsched.errors import QuirkWarning, ScheduleError, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact
from lrsched.shapes import Polynomial, ShapeLike

_MAX_CYCLES = 10_000
_WARMUP_SHAPES: dict[str, ShapeLike] = {
    "linear": "linear",
    "cosine": "cosine",
    "1-sqrt": Polynomial(0.5),
}


def constant_with_warmup(base: float, warmup: Exact) -> Schedule:
    return _after_warmup(base, warmup, constant(base))


def linear(base: float, warmup: Exact, total: Exact) -> Schedule:
    left = max(total - warmup, 0)
    start = base * float(min(left, 1))
    return _after_warmup(base, warmup, fractional_ramp(start, 0, left))


def cosine(
    base: float, warmup: Exact, total: Exact, num_cycles: object = 0.5, min_lr_rate: object = 0.0
) -> Schedule:
    floor = base * scalars.non_negative("min_lr_rate", min_lr_rate)
    return _after_warmup(base, warmup, _wave(base, floor, max(total - warmup, 1), num_cycles))


def cosine_one_ahead(
    base: float,
    warmup: Exact,
    total: Exact,
    num_cycles: object = 0.5,
    min_lr_rate: object = 0.0,
    warmup_lr_rate: object = None,
) -> Schedule:
    """`cosine` read at `k + 1`, so that the last update gets the floor."""
    floor = base * scalars.non_negative("min_lr_rate", min_lr_rate)
    if warmup_lr_rate is None:
        start = base / max(warmup, 1)
    else:
        start = base * scalars.non_negative("warmup_lr_rate", warmup_lr_rate)
    rise = ramp(start, base, max(scalars.whole("num_warmup_steps", warmup) - 1, 1))
    wave = _wave(base, floor, max(total - warmup, 1), num_cycles)
    return piecewise([(0, rise), (warmup, piecewise([(-1, wave)]))])


def cosine_with_restarts(
    base: float, warmup: Exact, total: Exact, num_cycles: object = 1
) -> Schedule:
    steps = max(total - warmup, 1)
    cycles = scalars.between("num_cycles", num_cycles, 0, _MAX_CYCLES)
    if cycles == 0:
        return _after_warmup(base, warmup, piecewise([(0, constant(base)), (steps, constant(0))]))
    period = Fraction(steps) / curves.simplest(cycles)
    fall = fractional_ramp(base, 0, period, "cosine")
    if cycles > 1:
        fall = curves.stretched(repeat(ramp(base, 0, 1, "cosine")), period)
    placed: list[tuple[Exact, Schedule]] = [(0, fall)]
    # The library finds a restart with a float remainder, which can fall just short of 1.
    restarts = (int(i * period) for i in range(1, math.ceil(cycles)) if i * period % 1 == 0)
    missed = [at for at in restarts if cycles * (at / float(steps)) % 1.0 > 0.5]
    for at in missed:
        placed += [(at, constant(0)), (at + 1, nodes.Clock(fall, shift=at + 1))]
    if missed:
        warn(
            QuirkWarning,
            f"with num_cycles={cycles:g}, rounding makes the library miss the restart at update "
            f"{warmup + missed[0]}, which gets 0 and not the peak; change the run's length",
        )
    return _after_warmup(base, warmup, piecewise([*placed, (steps, constant(0, 0))]))


def polynomial(
    base: float,
    warmup: Exact,
    total: Exact,
    lr_init: float,
    lr_end: object = 1e-7,
    power: object = 1.0,
) -> Schedule:
    """`lr_end` is a share of the optimizer's default rate `lr_init`, and scales with the group."""
    end, power = scalars.non_negative("lr_end", lr_end), scalars.between("power", power, 0, 1e3)
    if end >= lr_init:
        raise ScheduleError(
            f"lr_end={end:g} is not below the learning rate {lr_init:g}, which the library "
            "refuses; lower lr_end or raise the learning rate"
        )
    end *= base / lr_init
    decay = curves.polynomial(base, end, max(total - warmup, 0), power)
    if power == 0:
        decay = piecewise([(0, decay), (max(math.floor(total) + 1 - warmup, 0), constant(end))])
    return _after_warmup(base, warmup, decay)


def inverse_sqrt(base: float, warmup: Exact, timescale: object = None) -> Schedule:
    scale = scalars.real("timescale", (warmup or 10_000) if timescale is None else timescale)
    return _after_warmup(base, warmup, nodes.PowerLaw(base, scale, -0.5))


def warmup_stable_decay(
    base: float,
    warmup: Exact,
    stable: Exact,
    decay: Exact,
    warmup_type: object = "linear",
    decay_type: object = "cosine",
    min_lr_ratio: object = 0,
    num_cycles: object = 0.5,
) -> Schedule:
    """A negative `stable` enters the decay midway, as the warm-up ends."""
    floor = base * scalars.non_negative("min_lr_ratio", min_lr_ratio)
    shape = _WARMUP_SHAPES[one_of("warmup_type", warmup_type, _WARMUP_SHAPES)]
    rise = fractional_ramp(floor, base, max(warmup, 1), shape)
    if one_of("decay_type", decay_type, _WARMUP_SHAPES) == "cosine":
        fall = _wave(base, floor, max(decay, 1), num_cycles)
    else:
        fall = fractional_ramp(base, floor, max(decay, 1), str(decay_type))
    rest = piecewise([(0, constant(base)), (stable, fall), (stable + decay, constant(floor, 0))])
    return piecewise([(0, rise), (warmup, rest)])


def _wave(base: float, floor: float, steps: Exact, num_cycles: object) -> Schedule:
    cycles = curves.simplest(scalars.between("num_cycles", num_cycles, 0, _MAX_CYCLES))
    if cycles == 0:
        return constant(base)
    return curves.cosine_wave(base, floor, Fraction(steps) / (2 * cycles))


def _after_warmup(base: float, warmup: Exact, rest: Schedule) -> Schedule:
    return piecewise([(0, fractional_ramp(0, base, max(warmup, 1))), (warmup, rest)])
