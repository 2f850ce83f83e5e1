"""DeepSpeed: the `scheduler` and `optimizer` of its JSON config.

Its warm-up classes lag by one, so updates 0 and 1 get the same rate, and their default warm-up is
logarithmic. The config has no run length: the run is taken to last `total_num_steps` unless
`total` says otherwise, and without either the schedule goes on for ever. Where rates are listed
per group, `base_lr` picks a group by its peak. OneCycle also drives `beta1` and `beta2`.
"""

from collections.abc import Callable
from fractions import Fraction

from lrsched import scalars
from lrsched.dialects.dialect import Dialect, Query, first_group
from lrsched.dialects.reading.config import Config
from lrsched.dialects.rules.ending import held
from lrsched.dialects.rules.placement import not_before
from lrsched.dialects.trainers import torch
from lrsched.errors import MissingTotalError, ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.parts import constant, piecewise, ramp
from lrsched.scalars import Exact
from lrsched.shapes import Logarithmic

_OPTIMIZER_RATE = "optimizer.params.lr"
# What transformers' Trainer writes in place of "auto", and how to say the same here.
_AUTO = {
    "lr": "learning_rate; write that number, or pass base_lr (--base-lr)",
    "warmup_max_lr": "learning_rate; write that number, or pass base_lr (--base-lr)",
    "total_num_steps": "the run's number of updates; write that number, or pass total (--total)",
    "warmup_num_steps": "its number of warm-up steps, but at least 1; write that number",
    "betas": "adam_beta1 and adam_beta2; write those numbers",
}


class _Group:
    """One parameter group's view of the scheduler's options, which may be lists over groups."""

    def __init__(self, config: Config, query: Query) -> None:
        self.config, self.query = config, query
        self.options = config.section("scheduler.params")
        self._index: int | None = 0  # The group's place in those lists; None if it is unknown.
        self._groups = 1

    def base(self) -> float:
        """The rate that the optimizer was built with."""
        if self.query.base_lr() is None:
            _refuse_auto(self.config, _OPTIMIZER_RATE)
        self._index = 0 if self.query.base_lr() is None else None
        return self.query.peak(self.config, _OPTIMIZER_RATE)

    def peak(self, key: str, default: float | None = None) -> float:
        """The rate under `key`, which replaces the optimizer's and so identifies the group."""
        wanted = self.query.base_lr()
        if wanted is not None and self.options.peek(key) == "auto":
            self.options.ignore(key)
            return self.base()
        rates = self._listed(key, default)
        self._groups = len(rates)
        if len(rates) == 1:
            self._index = 0 if wanted is None else None
            self._warn_if_replaced(key, rates[0])
            return rates[0]
        if wanted is None:
            return first_group(self.options.name(key), rates)
        if wanted not in rates:
            raise ScheduleError(
                f"base_lr={wanted:g} is not in {self.options.name(key)}={shown(rates)}; "
                "pass one of those"
            )
        self._index = rates.index(wanted) if rates.count(wanted) == 1 else None
        return wanted

    def number(self, key: str, default: float | None = None) -> float:
        values = self._listed(key, default)
        if len(set(values)) == 1:
            return values[0]
        if self._index is None or self._groups not in (1, len(values)):
            raise ScheduleError(
                f"{self.options.name(key)}={shown(values)} does not tell one value for this "
                "group; write only that group's value"
            )
        if self._groups == 1:
            return first_group(self.options.name(key), values)
        return values[self._index]

    def _listed(self, key: str, default: float | None) -> list[float]:
        _refuse_auto(self.options, key)
        if default is not None and not self.options.has(key):
            return [self.options.number(key, default)]
        values = self.options.each(key, scalars.non_negative)
        if not values:
            raise ScheduleError(f"{self.options.name(key)} is empty; give a number")
        return values

    def _warn_if_replaced(self, key: str, peak: float) -> None:
        base = self.query.base_lr()
        self.config.ignore(_OPTIMIZER_RATE)
        if base is None and not self.options.has(key) and self.config.has(_OPTIMIZER_RATE):
            base = self.base()
        if base not in (None, peak):
            warn(
                f"DeepSpeed replaces the optimizer's rate {base:g} with "
                f"{self.options.name(key)}={peak:g}; set that to the rate you want"
            )


def _build(config: Config, query: Query) -> Schedule:
    if not config.has("scheduler"):
        raise ScheduleError(
            "scheduler is missing, so the training script sets the rate; import its config instead"
        )
    group = _Group(config, query)
    name = config.choice("scheduler.type", (*_RULES, *torch.CLASSES))
    config.section("scheduler").refuse_unread()
    total = query.given_total()
    if name not in _RULES:
        rate = group.base() if config.has(_OPTIMIZER_RATE) else query.base_lr()
        wanted = (query.hyperparam, query.base_lr())
        return torch.class_schedule(name, group.options, rate, total, *wanted)
    if query.hyperparam != "lr" and name != "OneCycle":
        raise ScheduleError(
            f"hyperparam={query.hyperparam!r} is not scheduled by {name}; only OneCycle drives it"
        )
    if group.options.signed("last_batch_iteration", -1) != -1:
        raise ScheduleError(
            "scheduler.params.last_batch_iteration resumes a run, and an import begins at "
            "update 0; remove it, and seek when you resume"
        )
    schedule = _RULES[name](group)
    group.options.refuse_unread()
    if total is None and group.options.has("total_num_steps"):
        total = _length(group)
    return schedule if total is None else held(schedule, total)


def _refuse_auto(config: Config, key: str, error: type[ScheduleError] = ScheduleError) -> None:
    if config.peek(key) == "auto":
        filled = _AUTO.get(key.rpartition(".")[2], "one of its arguments; write that number")
        raise error(
            f"{config.name(key)}='auto' is filled in by transformers' Trainer with {filled}"
        )


def _length(group: _Group) -> int:
    options, total = group.options, group.query.given_total()
    if total is not None and options.peek("total_num_steps") == "auto":
        options.ignore("total_num_steps")
        return total
    _refuse_auto(options, "total_num_steps", MissingTotalError)
    return options.count("total_num_steps", least=1)


def _warmup(group: _Group, start: float, peak: float) -> tuple[int, Schedule]:
    """The warm-up's length as DeepSpeed counts it, and its ramp, which begins at update 1."""
    _refuse_auto(group.options, "warmup_num_steps")
    steps = max(group.options.count("warmup_num_steps", 1000, least=1), 2)
    if group.options.choice("warmup_type", ("log", "linear"), "log") == "log":
        return steps, ramp(start, peak, steps - 1, Logarithmic(steps))
    return steps, ramp(start, peak, steps)


def _floor(group: _Group) -> float:
    if group.options.peek("warmup_min_lr") == "auto":
        group.options.ignore("warmup_min_lr")
        return 0.0  # What transformers always fills in.
    return group.number("warmup_min_lr", 0.0)


def _warmup_lr(group: _Group) -> Schedule:
    peak = group.peak("warmup_max_lr") if group.options.has("warmup_max_lr") else group.base()
    floor = _floor(group)
    _, rise = _warmup(group, floor, peak)
    return piecewise([(0, constant(floor, 1)), (1, rise), (1 + (rise.total or 0), constant(peak))])


def _warmup_decay_lr(group: _Group) -> Schedule:
    peak, floor = group.peak("warmup_max_lr", 1e-3), _floor(group)
    steps, rise = _warmup(group, floor, peak)
    fall = ramp(peak, floor, max(_length(group) - steps, 0))
    top = 1 + (rise.total or 0)
    return piecewise([(0, constant(floor)), (1, rise), (top, constant(peak)), (steps + 1, fall)])


def _warmup_cosine_lr(group: _Group) -> Schedule:
    peak, options = group.base(), group.options
    steps, rise = _warmup(group, peak * options.number("warmup_min_ratio", 0.0), peak)
    floor = peak * options.number("cos_min_ratio", 1e-4)
    fall = ramp(peak, floor, max(_length(group) - steps, 1), "cosine")
    return piecewise([(0, constant(0)), (1, rise), not_before(1 + (rise.total or 0), steps, fall)])


def _range_test(group: _Group) -> Schedule:
    start, options = group.peak("lr_range_test_min_lr", 1e-3), group.options
    size = options.count("lr_range_test_step_size", 2000, least=1)
    line = _drift(start, options.number("lr_range_test_step_rate", 1.0), size, 1)
    return nodes.Clock(line, stair=size) if options.flag("lr_range_test_staircase") else line


def _drift(start: float, rate: float, size: float, exponent: int) -> Schedule:
    """`start * (1 + rate * k / size) ** exponent`, where a size of 0 switches it off."""
    return nodes.PowerLaw(start, size / rate, exponent) if rate and size else constant(start)


def _one_cycle(group: _Group) -> Schedule:
    options, hyperparam = group.options, group.query.hyperparam
    peak, low = group.peak("cycle_max_lr"), group.number("cycle_min_lr")
    up = options.count("cycle_first_step_size", 2000, least=1)
    down = options.count("cycle_second_step_size", up)
    stairs_up = options.count("cycle_first_stair_count", 0)
    stairs_down = options.count("cycle_second_stair_count", stairs_up)
    size = options.number("decay_step_size", 0.0)
    options.ignore("cycle_momentum", "cycle_min_mom", "cycle_max_mom")
    options.ignore("decay_lr_rate", "decay_mom_rate")

    def cycle(home: float, away: float, after: Schedule) -> list[tuple[Exact, Schedule]]:
        rise, fall = ramp(home, away, stairs_up or up), ramp(away, home, stairs_down or down)
        if stairs_up:
            rise = nodes.Clock(rise, Fraction(stairs_up, up), stair=1)
        if stairs_down and down:  # On the way back, each stair is taken as early as it can be.
            fall = nodes.Clock(fall, Fraction(stairs_down, down), Fraction(down - 1, down), 1)
        return [(0, rise), (up, fall), (up + down, after)]

    if hyperparam == "lr":
        after = _drift(low, options.number("decay_lr_rate", 0.0), size, -1)
        return piecewise(cycle(low, peak, after))
    optimizer = group.config.text("optimizer.type", "Adam").lower()
    if not any(name in optimizer for name in ("adam", "lamb", "lion")):
        raise ScheduleError(
            f"hyperparam={hyperparam!r} is not scheduled, as optimizer.type={shown(optimizer)} "
            "has no betas; it keeps the optimizer's value"
        )
    if not options.flag("cycle_momentum", True):
        _refuse_auto(group.config, "optimizer.params.betas")
        usual = [0.9, 0.99 if "lion" in optimizer else 0.999]
        betas = group.config.each("optimizer.params.betas", scalars.non_negative, None) or usual
        return constant(betas[-1 if hyperparam == "beta2" else 0])
    if hyperparam == "beta2":
        return constant(0.99)
    least, most = group.number("cycle_min_mom", 0.8), group.number("cycle_max_mom", 0.9)
    after = _drift(most, options.number("decay_mom_rate", 0.0), size, 1)
    # DeepSpeed starts momentum at the wrong end of its range, for one update.
    return piecewise([(0, constant(least)), not_before(1, 0, piecewise(cycle(most, least, after)))])


_RULES: dict[str, Callable[[_Group], Schedule]] = {
    "WarmupLR": _warmup_lr,
    "WarmupDecayLR": _warmup_decay_lr,
    "WarmupCosineLR": _warmup_cosine_lr,
    "OneCycle": _one_cycle,
    "LRRangeTest": _range_test,
}


def _recognises(config: Config) -> bool:
    return (
        config.peek("scheduler.type") in tuple(_RULES)
        or torch.is_under_deepspeed(config)
        or config.has("zero_optimization")
    )


DIALECT = Dialect(
    version="0.20.3",
    recognises=_recognises,
    build=_build,
    hyperparams=("lr", "momentum", "beta1", "beta2"),
)
