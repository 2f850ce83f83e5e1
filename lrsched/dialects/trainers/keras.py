"""Keras: a serialised schedule, an optimizer's config, or a saved model's `config.json`.

`decay_steps` excludes the warm-up, and a boundary keeps the earlier value. With gradient
accumulation the clock counts micro-batches. It follows the formulas without their float32
rounding, which in Keras can also put a growing restart one update late. There is no run length;
a cyclic PolynomialDecay needs `total`.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from lrsched.builders.parts import constant, fractional_ramp, piecewise, ramp, repeat
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import Config
from lrsched.dialects.rules import curves
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact, non_negative

_OPTIMIZERS = ("compile_config.optimizer", "optimizer_config", "optimizer")
_OPTIMIZER_KEYS = ("config.learning_rate", "config.inner_optimizer")
_START = "initial_learning_rate"
_MAX_CYCLES = 20_000


def _exponential(options: Config) -> Schedule:
    return _paced(options, nodes.Exponential(options.number(_START), options.number("decay_rate")))


def _inverse_time(options: Config) -> Schedule:
    start, rate = options.number(_START), options.number("decay_rate")
    return _paced(options, nodes.PowerLaw(start, 1 / rate, -1) if rate else constant(start))


def _paced(options: Config, decay: Schedule) -> Schedule:
    steps = options.read("decay_steps", curves.span)
    return curves.stretched(decay, steps, stairs=options.flag("staircase"))


def _piecewise_constant(options: Config) -> Schedule:
    ends = list(map(int, options.each("boundaries", non_negative)))
    rates = options.each("values", non_negative)
    if len(rates) != len(ends) + 1 or ends != sorted(ends):
        raise ScheduleError(
            f"{options.name('boundaries')}={shown(ends)} does not fit {len(rates)} values; "
            "give one between each two, in order"
        )
    return piecewise(zip([0, *(end + 1 for end in ends)], map(constant, rates), strict=True))


def _polynomial(options: Config, query: Query, accumulation: int) -> Schedule:
    start, end = options.number(_START), options.number("end_learning_rate", 1e-4)
    steps, power = options.read("decay_steps", curves.span), options.between("power", 0, 1e3, 1.0)
    if not options.flag("cycle"):
        return curves.polynomial(start, end, steps, power)
    total = query.needed_total("with cycle=true, each cycle has a formula of its own")
    cycles = (total + 1) * accumulation // steps + 1
    if cycles > _MAX_CYCLES:
        raise ScheduleError(
            f"{options.name('decay_steps')}={steps} gives over {_MAX_CYCLES:,} cycles in the run; "
            "tabulate the schedule with from_callable"
        )
    # Each cycle moves the end of the decay further out. The clock does not restart.
    placed: list[tuple[Exact, Schedule]] = [(0, curves.polynomial(start, end, steps, power))]
    for done in range(1, cycles):
        begin = math.floor(done * steps) + 1
        longer = curves.polynomial(start, end, (done + 1) * steps, power)
        placed.append((begin, nodes.Clock(longer, shift=begin)))
    return piecewise(placed)


def _cosine(options: Config) -> Schedule:
    start, target = options.number(_START), options.number("warmup_target", None)
    warmup = options.read("warmup_steps", scalars.exact_position, 0)
    if target is None and warmup:
        warn(QuirkWarning, f"Keras ignores warmup_steps={warmup} on its own; set warmup_target")
        warmup = 0
    peak, steps = start if target is None else target, options.read("decay_steps", curves.span)
    fall = fractional_ramp(peak, peak * options.number("alpha", 0.0), steps, "cosine")
    return piecewise([(0, fractional_ramp(start, peak, warmup)), (warmup, fall)])


def _cosine_restarts(options: Config) -> Schedule:
    start, period = options.number(_START), options.read("first_decay_steps", curves.span)
    floor = start * options.share("alpha", 0.0)
    cycles = repeat(
        ramp(start - floor, 0, period.numerator, "cosine"),
        growth=options.between("t_mul", 1, 1e3, 2.0),  # Below 1, Keras ends in NaN.
        gain=options.number("m_mul", 1.0),
    )
    cycles = curves.stretched(cycles, Fraction(1, period.denominator))
    return cycles + floor if floor else cycles


_CLASSES: dict[str, Callable[..., Schedule]] = {
    "CosineDecay": _cosine,
    "CosineDecayRestarts": _cosine_restarts,
    "ExponentialDecay": _exponential,
    "InverseTimeDecay": _inverse_time,
    "PiecewiseConstantDecay": _piecewise_constant,
    "PolynomialDecay": _polynomial,
}


def _serialised(config: Config, query: Query, accumulation: int) -> Schedule:
    name, module = config.choice("class_name", _CLASSES), config.text("module", "keras")
    if "keras" not in module:
        raise ScheduleError(
            f"{config.name('module')}={shown(module)} holds a {name} that is not Keras's; "
            "tabulate the schedule with from_callable"
        )
    options, build = config.section("config"), _CLASSES[name]
    schedule = build(options, query, accumulation) if build is _polynomial else build(options)
    options.ignore("name")
    options.refuse_unread()
    return schedule


def _optimizer_settings(config: Config) -> Config:
    """The mapping that holds `learning_rate`, however deeply the optimizer is wrapped."""
    if config.has(*_OPTIMIZERS):
        config = config.section(config.first(*_OPTIMIZERS))
    while config.has("config.inner_optimizer"):
        config = config.section("config.inner_optimizer")
    return config.section("config") if config.has("class_name") else config


def _build(config: Config, query: Query) -> Schedule:
    if not config.has("class_name") or config.has(*_OPTIMIZERS, *_OPTIMIZER_KEYS):
        schedule = _of_optimizer(_optimizer_settings(config), query)
    else:
        schedule = _serialised(config, query, 1)
    return held(schedule, query.given_total())


def _of_optimizer(settings: Config, query: Query) -> Schedule:
    if settings.number("decay", 0.0):
        raise ScheduleError(
            f"{settings.name('decay')} belongs to the optimizers of Keras 2; "
            "write it as an InverseTimeDecay with decay_steps=1"
        )
    if not isinstance(settings.peek("learning_rate"), Mapping):
        return constant(settings.number("learning_rate"))
    accumulation = settings.count("gradient_accumulation_steps", 1, least=1)
    schedule = _serialised(settings.section("learning_rate"), query, accumulation)
    if accumulation == 1:
        return schedule
    warn(
        QuirkWarning,
        f"with gradient_accumulation_steps={accumulation}, Keras's schedule counts micro-batches "
        f"and so runs {accumulation} times as fast; multiply its lengths if they meant updates",
    )
    return nodes.Clock(schedule, scale=accumulation, shift=accumulation - 1)


def _recognises(config: Config) -> bool:
    for at in ("", *(f"{place}." for place in _OPTIMIZERS)):
        bare = isinstance(config.peek(f"{at}learning_rate.class_name"), str)
        named = isinstance(config.peek(f"{at}class_name"), str)
        if bare or (named and config.has(*(at + key for key in _OPTIMIZER_KEYS))):
            return True
    return config.peek("class_name") in tuple(_CLASSES)


DIALECT = Dialect(recognises=_recognises, build=_build)
