"""The formulas of timm's schedulers, on timm's own clock: epochs, or updates if it is asked to."""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import TypeAlias

from lrsched.builders.parts import constant, fractional_ramp, maximum, piecewise
from lrsched.dialects.reading.limits import MAX_PHASES
from lrsched.dialects.rules import curves
from lrsched.errors import QuirkWarning, ScheduleError, require, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric.scalars import Exact
from lrsched.shapes import Composed, Exponential, Polynomial, Power, ShapeLike, Tanh

# One cycle, from its height, the floor and its length.
Cycle: TypeAlias = Callable[[float, float, Exact], Schedule]

COOLDOWN_SHAPES: dict[str, ShapeLike] = {
    "linear": "linear",
    "1-sqrt": "1-sqrt",
    "cosine": "cosine",
    "power": Power(0.5),
    "exp": Exponential(0.1),
}
_TANH = Tanh(-7.0, 3.0)


def cosine(k_decay: float) -> Cycle:
    shape = _bent("cosine", k_decay)
    return lambda height, floor, steps: fractional_ramp(height, floor, steps, shape)


def poly(power: float, k_decay: float) -> Cycle:
    if power == 0:
        return lambda height, floor, steps: constant(height)
    shape = _bent(Polynomial(power), k_decay)
    return lambda height, floor, steps: fractional_ramp(height, floor, steps, shape)


def tanh(height: float, floor: float, steps: Exact) -> Schedule:
    """timm's tanh cycle, which starts just below the height and ends just above the floor."""
    start, end = (
        floor + (height - floor) * (1 - math.tanh(z)) / 2 for z in (_TANH.lower, _TANH.upper)
    )
    return fractional_ramp(start, end, steps, _TANH)


def cycles_length(first: int, growth: float, limit: int) -> int:
    if growth == 1:
        return first * limit
    return math.floor(-first * (growth**limit - 1) / (1 - growth))


def cycles(
    cycle: Cycle, base: float, floor: float, first: int, growth: float, gain: float, limit: int
) -> Schedule:
    """`limit` cycles and then the floor. The gain scales each height, and not the floor."""
    if limit > MAX_PHASES:
        raise ScheduleError(f"a cycle limit of {limit} is over {MAX_PHASES:,}; use fewer cycles")
    placed: list[tuple[Exact, Schedule]] = []
    for i in range(limit + 1):
        if growth == 1:
            begin: Exact = i * first
            takes_over, steps = i * first, Fraction(first)
        else:
            begin = Fraction((1 - growth**i) / (1 - growth) * first)
            takes_over, steps = _first_step(i, begin, first, growth), Fraction(growth**i * first)
        if i == limit:
            part = constant(floor)
        else:
            part = cycle(base * gain**i, floor, max(steps, Fraction(1, 10**9)))
        if takes_over > begin:
            part = nodes.Clock(part, shift=takes_over - begin)
        placed.append((takes_over, part))
    return piecewise(placed)


def step(base: float, every: float, rate: float) -> Schedule:
    period = curves.span("decay_epochs", every)
    stairs = curves.stretched(nodes.Exponential(base, rate), period, stairs=True)
    if Fraction(every) <= period:
        return stairs
    # The float is slightly above the fraction that it stands for, so timm's `//` takes each stair
    # just after the exact multiple. A small delay does the same here.
    return piecewise([(0, constant(base)), (Fraction(1, 16 * period.denominator), stairs)])


def multistep(base: float, milestones: list[Exact], rate: float) -> Schedule:
    """Each drop comes one step before its milestone."""
    level = nodes.Exponential(base, rate)
    starts = [0, *(max(milestone - 1, 0) for milestone in milestones)]
    return piecewise((start, constant(level(drops))) for drops, start in enumerate(starts))


def stable_then_cooldown(
    base: float, floor: float, timescale: float | None, begin: Exact, steps: int, shape: ShapeLike
) -> Schedule:
    """The cool-down scales the stable part's height above the floor, as that goes on falling."""
    if timescale is None:
        height = max(base, floor)
        return piecewise(
            [(0, constant(height)), (begin, fractional_ramp(height, floor, steps, shape))]
        )

    def cooling(start: float, end: float) -> Schedule:
        return piecewise([(0, constant(start)), (begin, fractional_ramp(start, end, steps, shape))])

    stable = nodes.PowerLaw(base, timescale, -0.5)
    if floor == 0:
        return stable * cooling(1, 0)
    return maximum(stable, floor) * cooling(1, 0) + cooling(0, floor)


def noise(steps: range, limit: float, deviation: float, seed: int) -> Schedule:
    """The factor `1 + noise` on these steps, and 1 on the others. Only torch can draw it."""
    torch = require("torch", "torch")
    generator = torch.Generator()

    def factor(t: int) -> float:
        generator.manual_seed(seed + t)
        draws = (torch.randn(1, generator=generator).item() * deviation for _ in itertools.count())
        return float(1 + next(draw for draw in draws if abs(draw) < limit))

    noisy = nodes.Table((*map(factor, steps), 1.0))
    return piecewise([(0, constant(1)), (steps.start, noisy)])


def _bent(shape: ShapeLike, k_decay: float) -> ShapeLike:
    return shape if k_decay == 1 else Composed(shape, Power(k_decay))


def _first_step(i: int, begin: Exact, first: int, growth: float) -> int:
    """Where timm enters cycle `i`. It finds the cycle with a float logarithm, which can be off."""

    def entered(t: int) -> bool:
        left = 1 - t / first * (1 - growth)
        return left <= 0 or math.log(left, growth) >= i

    due = math.ceil(begin)
    found = next((t for t in (due - 1, due) if t >= 0 and entered(t)), due + 1)
    if found > due:
        warn(
            QuirkWarning,
            f"rounding makes timm start cycle {i} at its step {found} and not {due}; to "
            "avoid that, change the epochs or the factor by which the cycles grow",
        )
    return found
