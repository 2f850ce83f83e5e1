"""What each of torch's schedulers does to a group's rate, other than the two that combine them.

Most of torch's schedulers are recurrences: they change the rate that they find in the optimizer.
Alone, each has a closed form, but that is wrong once several share the rate. So a `Leaf` describes
its scheduler twice: `step` is torch's recurrence, and `onward` is the closed form that continues
from any given rate. `torch_timeline` combines them. Schedulers that ignore the rate they find are
all `Overwriting`.

Each class takes the group's base rate, and then its class's own arguments. `j` is the scheduler's
own count of steps, its `last_epoch`.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from lrsched.builders.edits import shift
from lrsched.builders.parts import constant, piecewise, ramp, repeat, sequence
from lrsched.dialects.rules import curves
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact


class Leaf(ABC):
    """One scheduler's effect on one parameter group."""

    base: float
    # From this step on, it leaves the rate alone.
    finished: int | None = None
    # Past this step, a decay turns round.
    climbs_after: Exact | None = None
    # What to tell the user if the scheduler ever acts.
    quirk: str | None = None

    @abstractmethod
    def step(self, rate: float, j: int) -> float:
        """The rate after step `j`, given the `rate` before it."""

    @abstractmethod
    def onward(self, rate: float, j: int) -> Schedule:
        """The rates from step `j` on, if the rate there is `rate` and no other scheduler acts."""

    def build(self, rate: float) -> float:
        """The rate that the constructor leaves."""
        return self.step(rate, 0)

    def restart(self) -> float:
        """The rate when SequentialLR hands over to this scheduler."""
        return self.build(self.base)

    def _unscaled(self, rate: float, factor: float) -> float:
        """`rate / factor`, which is the base rate to the last bit if nothing else has acted."""
        return self.base if rate == self.base * factor else rate / factor


@dataclass
class Overwriting(Leaf):
    """Any scheduler that ignores the rate it finds."""

    curve: Schedule
    climbs_after: Exact | None = None

    def step(self, rate: float, j: int) -> float:
        return self.curve(j)

    def onward(self, rate: float, j: int) -> Schedule:
        return _from(self.curve, j)

    def restart(self) -> float:
        return self.curve(0)


class StepLR(Leaf):
    def __init__(self, base: float, step_size: object, gamma: object = 0.1) -> None:
        self.base, self.gamma = base, scalars.non_negative("gamma", gamma)
        self.every = scalars.whole("step_size", step_size, least=1)

    def step(self, rate: float, j: int) -> float:
        return rate * self.gamma if j and j % self.every == 0 else rate

    def onward(self, rate: float, j: int) -> Schedule:
        stairs = curves.stretched(nodes.Exponential(rate, self.gamma), self.every, stairs=True)
        return _from(stairs, j % self.every)


class MultiStepLR(Leaf):
    def __init__(self, base: float, milestones: object, gamma: object = 0.1) -> None:
        self.base, self.cuts = base, nodes.Exponential(1.0, scalars.non_negative("gamma", gamma))
        written = _positions("milestones", milestones)
        self.milestones = Counter(at for at in written if isinstance(at, int))
        if self.milestones.total() < len(written):
            self.quirk = (
                f"MultiStepLR never reaches those of milestones={shown(milestones)} that are not "
                "whole numbers; round them"
            )
        self.finished = max(self.milestones, default=0) + 1

    def step(self, rate: float, j: int) -> float:
        return rate * self.cuts(self.milestones[j])

    def onward(self, rate: float, j: int) -> Schedule:
        placed = [(0, constant(rate))]
        for at in sorted(at for at in self.milestones if at > j):
            rate = self.step(rate, at)
            placed.append((at - j, constant(rate)))
        return piecewise(placed)


class ConstantLR(Leaf):
    def __init__(self, base: float, factor: object = 1 / 3, total_iters: object = 5) -> None:
        self.base, self.factor = base, scalars.between("factor", factor, 0, 1)
        self.steps = scalars.whole("total_iters", total_iters)
        self.finished = self.steps + 1
        if self.steps == 0 and self.factor != 1:
            self.quirk = _never_ends("ConstantLR", "factor", self.factor)

    def step(self, rate: float, j: int) -> float:
        if j == 0:
            return rate * self.factor
        if j != self.steps:
            return rate
        # For a factor of 0 torch raises here, unless a SequentialLR has moved on.
        return self._unscaled(rate, self.factor) if self.factor else self.base

    def onward(self, rate: float, j: int) -> Schedule:
        if j >= self.steps:
            return constant(rate)
        return sequence(constant(rate, self.steps - j), constant(self.step(rate, self.steps)))

    def restart(self) -> float:
        self.quirk = None
        return self.base * self.factor if self.steps else self.base


class LinearLR(Leaf):
    def __init__(
        self,
        base: float,
        start_factor: object = 1 / 3,
        end_factor: object = 1.0,
        total_iters: object = 5,
    ) -> None:
        self.base, self.start = base, scalars.between("start_factor", start_factor, 1e-100, 1)
        self.end = scalars.between("end_factor", end_factor, 0, 1)
        self.steps = scalars.whole("total_iters", total_iters)
        self.finished = self.steps + 1
        self.factor = ramp(self.start, self.end, self.steps)
        if self.steps == 0 and self.start != self.end:
            self.quirk = _never_ends("LinearLR", "start_factor", self.start)

    def step(self, rate: float, j: int) -> float:
        if j == 0:
            return rate * self.start
        if j > self.steps:
            return rate
        return self._unscaled(rate, self.factor(j - 1)) * self.factor(j)

    def onward(self, rate: float, j: int) -> Schedule:
        if j >= self.steps:
            return constant(rate)
        return ramp(rate, self._unscaled(rate, self.factor(j)) * self.end, self.steps - j)


class ExponentialLR(Leaf):
    def __init__(self, base: float, gamma: object) -> None:
        self.base, self.gamma = base, scalars.non_negative("gamma", gamma)

    def step(self, rate: float, j: int) -> float:
        return rate * self.gamma

    def onward(self, rate: float, j: int) -> Schedule:
        return nodes.Exponential(rate, self.gamma)

    def build(self, rate: float) -> float:
        return rate


class PolynomialLR(Leaf):
    def __init__(self, base: float, total_iters: object = 5, power: object = 1.0) -> None:
        self.base, self.power = base, scalars.between("power", power, 0, 1e3)
        self.steps = scalars.whole("total_iters", total_iters, least=1)
        self.finished = self.steps + 1

    def step(self, rate: float, j: int) -> float:
        left = self.steps - j
        return rate if left < 0 else rate * math.pow(left / (left + 1), self.power)

    def onward(self, rate: float, j: int) -> Schedule:
        if j >= self.steps:
            return constant(rate)
        return curves.polynomial(rate, 0, self.steps - j, self.power)

    def build(self, rate: float) -> float:
        return rate


class CosineAnnealingLR(Leaf):
    """Each step scales the rate's height above the floor.

    At a trough that height is 0, so the next step adds a share of `base - floor` instead. The rise
    therefore depends on the base rate, and not on what other schedulers did to the wave before.
    """

    def __init__(self, base: float, T_max: object, eta_min: object = 0.0) -> None:
        self.base, self.floor = base, scalars.non_negative("eta_min", eta_min)
        self.half = curves.span("T_max", T_max)
        self.height = curves.cosine_wave(1, 0, self.half)
        self.alone = curves.cosine_wave(base, self.floor, self.half)
        self.climbs_after = self.half if base > self.floor else None

    def step(self, rate: float, j: int) -> float:
        before = self.height(abs(j - 1))
        if before == 0:
            return rate + (self.base - self.floor) * self.height(j)
        return self.floor + (rate - self.floor) * self.height(j) / before

    def onward(self, rate: float, j: int) -> Schedule:
        """This is right up to the next rise, and beyond it only if the rate is `on_course`."""
        if self.on_course(rate, j):
            return _from(self.alone, j)
        if self.height(j) == 0:
            return constant(rate)
        crest = self.floor + (rate - self.floor) / self.height(j)
        return _from(curves.cosine_wave(crest, self.floor, self.half), j)

    def build(self, rate: float) -> float:
        return rate

    def on_course(self, rate: float, j: int) -> bool:
        """Whether `rate` is what this scheduler would give at step `j` on its own."""
        return math.isclose(rate, self.alone(j), rel_tol=1e-14)

    def until_rise(self, j: int) -> int | None:
        """The steps from `j` to the next rise from a trough; None for a fractional `T_max`."""
        return (self.half - j) % (2 * self.half) + 1 if isinstance(self.half, int) else None


def warm_restarts(base: float, T_0: object, T_mult: object = 1, eta_min: object = 0.0) -> Leaf:
    floor, period = scalars.non_negative("eta_min", eta_min), scalars.whole("T_0", T_0, least=1)
    growth = scalars.whole("T_mult", T_mult, least=1)
    return Overwriting(repeat(ramp(base, floor, period, "cosine"), growth=growth))


BY_CLASS: dict[str, Callable[..., Leaf]] = {
    "CosineAnnealingLR": CosineAnnealingLR,
    "CosineAnnealingWarmRestarts": warm_restarts,
    "ConstantLR": ConstantLR,
    "ExponentialLR": ExponentialLR,
    "LinearLR": LinearLR,
    "MultiStepLR": MultiStepLR,
    "PolynomialLR": PolynomialLR,
    "StepLR": StepLR,
}


def _positions(key: str, values: object) -> list[Exact]:
    if not isinstance(values, list | tuple | range):
        raise ScheduleError(f"{key}={shown(values)} is not a list; write one such as [30, 60]")
    return [scalars.exact_position(f"{key}[{i}]", value) for i, value in enumerate(values)]


def _from(schedule: Schedule, j: int) -> Schedule:
    return shift(schedule, j) if j else schedule


def _never_ends(name: str, key: str, factor: float) -> str:
    return (
        f"{name} with total_iters=0 applies {key}={factor:g} and never takes it back; "
        "remove that scheduler if there is to be no warm-up"
    )
