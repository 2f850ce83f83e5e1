"""Changing a run's rate while it runs, by one rule for both frameworks.

The rate is `multiplier * s(k)`. The multiplier is a number in the state and no part of the
schedule, so a cut builds and compiles nothing, and the thousandth costs what the first did.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from lrsched import units
from lrsched.errors import RunWarning, ScheduleError, choices, shown, warn
from lrsched.numeric import scalars
from lrsched.numeric.limits import LAST_COUNT
from lrsched.numeric.ops import Value

Mode = Literal["min", "max"]


@dataclass(frozen=True)
class Plateau:
    """A rule that cuts the rate when a metric stops improving, on top of any schedule.

    A cut lowers the run's multiplier, which starts at 1, and update `k` applies
    `multiplier * s(k)`. Pass the rule as the `plateau` of `to_torch` or `attach`, or to
    `lrsched.backends.optax.report`. In a config, write it as a mapping of these arguments. The rule
    holds only its settings. What it has seen is in the run's state, and is saved with that.

    It cuts at the same evaluation as torch's `ReduceLROnPlateau`, and one later than Optax's
    `reduce_on_plateau`. Unlike torch's, it has no `eps` below which a cut is dropped. A metric that
    is NaN is no improvement.

    Args:
        mode: Whether the metric should fall (`"min"`) or rise (`"max"`).
        factor: What a cut multiplies the rate by. It is above 0 and below 1.
        patience: The number of evaluations in a row without an improvement that are tolerated. The
            next one cuts. It counts reports, and not updates.
        threshold: How much better than the best so far a metric must be to count as an improvement.
        threshold_mode: Whether `threshold` is a share of the best (`"rel"`) or an amount (`"abs"`).
        cooldown: The number of evaluations after a cut that do not count against the patience.
        min_scale: The least multiplier that cuts lead to, from 0 to 1. It is a share of the
            schedule's value, and not a rate like torch's `min_lr`.
        start: The update before which reports are ignored. Set it to the end of the warm-up. It
            counts updates, and not evaluations. `attach` and `get_scheduler` also take text such
            as `"5%"` or `"1 epoch"`.

    Example:
        >>> import lrsched, torch
        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> rule = Plateau(factor=0.5, patience=1)
        >>> scheduler = lrsched.to_torch(lrsched.constant(1.0), optimizer, plateau=rule)
        >>> for loss in (2.0, 2.1, 2.2):
        ...     scheduler.report(loss)
        >>> scheduler.next_rate()
        0.5
    """

    mode: Mode = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: int = 0
    min_scale: float = 0
    start: units.Length = 0

    def __post_init__(self) -> None:
        for key, options in (("mode", ("min", "max")), ("threshold_mode", ("rel", "abs"))):
            if (value := getattr(self, key)) not in options:
                raise ScheduleError(f"{key}={shown(value)} is unknown; {choices(value, options)}")
        vars(self).update(
            factor=scalars.real("factor", self.factor),
            patience=_evaluations("patience", self.patience),
            threshold=scalars.non_negative("threshold", self.threshold),
            cooldown=_evaluations("cooldown", self.cooldown),
            min_scale=scalars.between("min_scale", self.min_scale, 0, 1),
        )
        if not units.needs_a_run(self.start):
            vars(self).update(start=units.length("start", self.start))
        if not 0 < self.factor < 1:
            raise ScheduleError(f"factor={self.factor:g} is no cut; use a number between 0 and 1")
        if self.threshold >= 1 and (self.mode, self.threshold_mode) == ("min", "rel"):
            raise ScheduleError(
                f"threshold={self.threshold:g} is a share of the best value, so nothing would "
                "count as better; use less than 1, or threshold_mode='abs'"
            )


def _evaluations(key: str, value: object) -> int:
    return min(scalars.whole(key, value), LAST_COUNT - 1)  # Optax counts them in int32.


def as_plateau(key: str, rule: object, length: Callable[[str, Any], int] = units.length) -> Plateau:
    """A rule from itself or a mapping of its arguments. `length` turns its start into updates."""
    if isinstance(rule, Mapping):
        options, names = scalars.with_folded_keys(rule), [field.name for field in fields(Plateau)]
        for name in options.keys() - names:
            raise ScheduleError(f"{key} has an unknown key {shown(name)}; {choices(name, names)}")
        rule = Plateau(**options)
    if not isinstance(rule, Plateau):
        raise ScheduleError(f"{key}={shown(rule)} is not a rule; make one with lrsched.Plateau")
    return replace(rule, start=length("start", rule.start))


@dataclass(frozen=True)
class Steering:
    """The multiplier, and what a plateau rule has seen."""

    multiplier: float = 1.0
    last: float = 1.0  # The multiplier that the last update applied.
    mode: Mode | None = None  # The mode under which `best` was found. None before any report.
    best: float = 0.0
    bad: int = 0  # Evaluations in a row without an improvement.
    cooling: int = 0  # Evaluations that are still to be passed over after a cut.

    def rescaled(self, factor: object) -> "Steering":
        product = self.multiplier * as_factor(factor)
        return replace(self, multiplier=scalars.real("the multiplier", product))

    def reported(self, rule: Plateau, metric: float, position: int) -> "Steering":
        """The steering after one more evaluation, which gave `metric` at this position.

        >>> rule, steering = Plateau(patience=1, factor=0.5), Steering()
        >>> [(steering := steering.reported(rule, x, 0)).multiplier for x in (2, 1, 1, 1, 1)]
        [1.0, 1.0, 1.0, 0.5, 0.5]
        """
        new = self.judged(rule, rule.mode, metric, position, lambda c, a, b: a if c else b)
        if self.mode not in (None, new.mode):
            warn(
                RunWarning,
                f"the run's best metric so far, {self.best:g}, is from a rule with "
                f"mode={self.mode!r}, and this one has {rule.mode!r}. The search for a plateau "
                "begins anew, and the cuts so far stay",
            )
        return new

    def judged(
        self,
        rule: Plateau,
        mode: Value,
        metric: Value,
        position: Value,
        where: Callable[..., Value],
    ) -> "Steering":
        """The plateau rule. It has no branches, so the fields may be numbers or traced arrays.

        `mode` is the rule's mode, in the form in which this object holds its own.
        """
        sign, anew = 1 if rule.mode == "max" else -1, self.mode != mode
        best, bad = where(anew, -sign * math.inf, self.best), where(anew, 0, self.bad)
        margin = sign * rule.threshold
        bar = best * (1 + margin) if rule.threshold_mode == "rel" else best + margin
        improved, resting = sign * metric > sign * bar, self.cooling > 0
        bad = where(improved | resting, 0, bad + 1)
        cut, lowered = bad > rule.patience, self.multiplier * rule.factor
        lowered = where(lowered > rule.min_scale, lowered, rule.min_scale)
        new = {
            "multiplier": where(cut & (lowered < self.multiplier), lowered, self.multiplier),
            "mode": mode,
            "best": where(improved, metric, best),
            "bad": where(cut, 0, bad),
            "cooling": where(cut, rule.cooldown, where(resting, self.cooling - 1, 0)),
        }
        begun = position >= min(units.length("start", rule.start), LAST_COUNT)
        return replace(self, **{k: where(begun, v, getattr(self, k)) for k, v in new.items()})


def as_factor(factor: object) -> float:
    if (number := scalars.real("factor", factor)) <= 0:
        raise ScheduleError(f"factor={shown(factor)} could never be undone; use more than 0")
    return number


def as_metric(value: Any) -> float:
    """One number of any library. It may be NaN or infinite."""
    try:
        if not isinstance(value, bool | str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ScheduleError(
        f"metric={shown(value)} is not one number; report the evaluation's mean, outside jit"
    )


def agreed(metrics: Sequence[float]) -> float:
    """The one metric that all processes go by, so that they cut alike."""
    return metrics[0] if len(set(metrics)) == 1 else sum(metrics) / len(metrics)
