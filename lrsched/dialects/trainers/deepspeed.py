"""DeepSpeed: the `scheduler` and `optimizer` of its JSON config.

Its warm-up classes lag by one, so updates 0 and 1 get the same rate, and their default warm-up is
logarithmic. The config has no run length: the run is taken to last `total_num_steps` unless
`total` says otherwise, and without either the schedule goes on for ever. Where rates are listed
per group, `base_lr` picks a group by its peak. OneCycle also drives `beta1` and `beta2`.
"""

from collections.abc import Callable
from fractions import Fraction

from lrsched.builders.parts import constant, piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query, refuse_resume
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.reading.values import Unresolved
from lrsched.dialects.rules.curves import not_before
from lrsched.dialects.rules.ending import held
from lrsched.dialects.trainers import torch
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact
from lrsched.shapes import Logarithmic

_OPTIMIZER_RATE = "optimizer.params.lr"
_AUTO = "is 'auto', which transformers' Trainer fills in with"


def _build(config: Config, query: Query) -> Schedule:
    if not config.has("scheduler"):
        raise ScheduleError(
            "scheduler is missing, so the training script sets the rate; import its config instead"
        )
    options = config.section("scheduler.params")
    name = config.choice("scheduler.type", (*_RULES, *torch.CLASSES))
    config.section("scheduler").refuse_unread()
    _fill_in_auto(config, options, query)
    total = query.given_total()
    if name not in _RULES:
        lr = query.peak(config, _OPTIMIZER_RATE) if config.has(_OPTIMIZER_RATE) else query.base_lr()
        return torch.class_schedule(name, options, lr, total, query)
    if query.hyperparam != "lr" and name != "OneCycle":
        raise ScheduleError(
            f"hyperparam={query.hyperparam!r} is not scheduled by {name}; only OneCycle drives it"
        )
    refuse_resume(options, "last_batch_iteration", -1)
    schedule = _RULES[name](config, options, query)
    options.refuse_unread()
    return held(schedule, total or options.count("total_num_steps", None, least=1))


def _fill_in_auto(config: Config, options: Config, query: Query) -> None:
    """The caller's `base_lr` and `total` stand in for the arguments of transformers' Trainer."""
    rate = query.base_lr()
    if rate is None and options.peek("warmup_max_lr") == "auto":
        raise ScheduleError(
            f"{options.name('warmup_max_lr')} {_AUTO} learning_rate; write that number, or pass "
            "base_lr (--base-lr)"
        )
    if options.peek("total_num_steps") == "auto":
        why = f"{options.name('total_num_steps')} {_AUTO} the run's length"
        options.override("total_num_steps", query.needed_total(why))
    for section, key, value in (
        (options, "warmup_max_lr", rate),
        (options, "warmup_min_lr", 0.0),
        (options, "warmup_num_steps", Unresolved(f"{_AUTO} its warm-up steps, but at least 1")),
        (config, _OPTIMIZER_RATE, Unresolved(f"{_AUTO} learning_rate")),
        (config, "optimizer.params.betas", Unresolved(f"{_AUTO} adam_beta1 and adam_beta2")),
    ):
        if section.peek(key) == "auto":
            section.override(key, value)


def _peak(
    config: Config, options: Config, query: Query, key: str, default: float = REQUIRED
) -> float:
    """The rate under `key`, which replaces the optimizer's and so identifies the group."""
    peak = query.group_entry(options, key, key, default)
    base = query.base_lr()
    config.ignore(_OPTIMIZER_RATE)
    if not options.has(key) and config.has(_OPTIMIZER_RATE):
        base = query.peak(config, _OPTIMIZER_RATE)
    if base not in (None, peak):
        warn(
            QuirkWarning,
            f"DeepSpeed replaces the optimizer's rate {base:g} with {options.name(key)}={peak:g}; "
            "set that to the rate you want",
        )
    return peak


def _warmup(options: Config, start: float, peak: float) -> tuple[int, Schedule]:
    """The warm-up's length as DeepSpeed counts it, and its ramp, which begins at update 1."""
    steps = max(options.count("warmup_num_steps", 1000, least=1), 2)
    if options.choice("warmup_type", ("log", "linear"), "log") == "log":
        return steps, ramp(start, peak, steps - 1, Logarithmic(steps))
    return steps, ramp(start, peak, steps)


def _warmup_lr(config: Config, options: Config, query: Query) -> Schedule:
    if options.has("warmup_max_lr"):
        peak = _peak(config, options, query, "warmup_max_lr")
    else:
        peak = query.peak(config, _OPTIMIZER_RATE)
    floor = query.group_entry(options, "warmup_min_lr", "warmup_max_lr", 0.0)
    _, rise = _warmup(options, floor, peak)
    return piecewise([(0, constant(floor, 1)), (1, rise), (1 + (rise.total or 0), constant(peak))])


def _warmup_decay_lr(config: Config, options: Config, query: Query) -> Schedule:
    peak = _peak(config, options, query, "warmup_max_lr", 1e-3)
    floor = query.group_entry(options, "warmup_min_lr", "warmup_max_lr", 0.0)
    steps, rise = _warmup(options, floor, peak)
    fall = ramp(peak, floor, max(options.count("total_num_steps", least=1) - steps, 0))
    top = 1 + (rise.total or 0)
    return piecewise([(0, constant(floor)), (1, rise), (top, constant(peak)), (steps + 1, fall)])


def _warmup_cosine_lr(config: Config, options: Config, query: Query) -> Schedule:
    peak = query.peak(config, _OPTIMIZER_RATE)
    steps, rise = _warmup(options, peak * options.number("warmup_min_ratio", 0.0), peak)
    floor = peak * options.number("cos_min_ratio", 1e-4)
    fall = ramp(peak, floor, max(options.count("total_num_steps", least=1) - steps, 1), "cosine")
    return piecewise([(0, constant(0)), (1, rise), not_before(1 + (rise.total or 0), steps, fall)])


def _range_test(config: Config, options: Config, query: Query) -> Schedule:
    start = _peak(config, options, query, "lr_range_test_min_lr", 1e-3)
    size = options.count("lr_range_test_step_size", 2000, least=1)
    line = _drift(start, options.number("lr_range_test_step_rate", 1.0), size, 1)
    return nodes.Clock(line, stair=size) if options.flag("lr_range_test_staircase") else line


def _drift(start: float, rate: float, size: float, exponent: int) -> Schedule:
    """`start * (1 + rate * k / size) ** exponent`, where a size of 0 switches it off."""
    return nodes.PowerLaw(start, size / rate, exponent) if rate and size else constant(start)


def _one_cycle(config: Config, options: Config, query: Query) -> Schedule:
    hyperparam, peak = query.hyperparam, _peak(config, options, query, "cycle_max_lr")
    low = query.group_entry(options, "cycle_min_lr", "cycle_max_lr")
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
    optimizer = config.text("optimizer.type", "Adam").lower()
    if not any(name in optimizer for name in ("adam", "lamb", "lion")):
        raise ScheduleError(
            f"hyperparam={hyperparam!r} is not scheduled, as optimizer.type={shown(optimizer)} "
            "has no betas; it keeps the optimizer's value"
        )
    if not options.flag("cycle_momentum", True):
        usual = [0.9, 0.99 if "lion" in optimizer else 0.999]
        betas = config.each("optimizer.params.betas", scalars.non_negative, None) or usual
        return constant(betas[-1 if hyperparam == "beta2" else 0])
    if hyperparam == "beta2":
        return constant(0.99)
    least = query.group_entry(options, "cycle_min_mom", "cycle_max_lr", 0.8)
    most = query.group_entry(options, "cycle_max_mom", "cycle_max_lr", 0.9)
    after = _drift(most, options.number("decay_mom_rate", 0.0), size, 1)
    # DeepSpeed starts momentum at the wrong end of its range, for one update.
    return piecewise([(0, constant(least)), not_before(1, 0, piecewise(cycle(most, least, after)))])


_RULES: dict[str, Callable[[Config, Config, Query], Schedule]] = {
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
    recognises=_recognises, build=_build, hyperparams=("lr", "momentum", "beta1", "beta2")
)
