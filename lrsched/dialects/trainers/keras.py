"""Keras: a serialised schedule, an optimizer's config, or a saved model's `config.json`.

`decay_steps` excludes the warm-up, and a boundary keeps the earlier value. With gradient
accumulation the clock counts micro-batches. It follows the formulas without their float32
rounding, which in Keras can also put a growing restart one update late. There is no run length;
a cyclic PolynomialDecay needs `total`.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from lrsched import scalars
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.calls import invoke
from lrsched.dialects.reading.config import Config
from lrsched.dialects.rules import curves
from lrsched.dialects.rules.ending import held
from lrsched.errors import ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.parts import constant, fractional_ramp, piecewise, ramp, repeat
from lrsched.scalars import Exact, non_negative

_OPTIMIZERS = ("compile_config.optimizer", "optimizer_config", "optimizer")
_OPTIMIZER_KEYS = ("config.learning_rate", "config.inner_optimizer")
_MAX_CYCLES = 20_000


def _exponential(
    initial_learning_rate: object, decay_steps: object, decay_rate: object, staircase: bool = False
) -> Schedule:
    decay = nodes.Exponential(_start(initial_learning_rate), non_negative("decay_rate", decay_rate))
    return curves.stretched(decay, curves.span("decay_steps", decay_steps), stairs=staircase)


def _inverse_time(
    initial_learning_rate: object, decay_steps: object, decay_rate: object, staircase: bool = False
) -> Schedule:
    start, rate = _start(initial_learning_rate), non_negative("decay_rate", decay_rate)
    decay = nodes.PowerLaw(start, 1 / rate, -1) if rate else constant(start)
    return curves.stretched(decay, curves.span("decay_steps", decay_steps), stairs=staircase)


def _piecewise_constant(boundaries: object, values: object) -> Schedule:
    ends = [int(non_negative("boundaries", at)) for at in nodes.items("boundaries", boundaries)]
    rates = [non_negative("values", value) for value in nodes.items("values", values)]
    if len(rates) != len(ends) + 1 or ends != sorted(ends):
        raise ScheduleError(
            f"boundaries={shown(boundaries)} does not fit {len(rates)} values; "
            "give one between each two, in order"
        )
    return piecewise(zip([0, *(end + 1 for end in ends)], map(constant, rates), strict=True))


def _polynomial(
    last_step: Callable[[], int],
    initial_learning_rate: object,
    decay_steps: object,
    end_learning_rate: object = 1e-4,
    power: object = 1.0,
    cycle: bool = False,
) -> Schedule:
    start, end = _start(initial_learning_rate), non_negative("end_learning_rate", end_learning_rate)
    steps, power = curves.span("decay_steps", decay_steps), scalars.between("power", power, 0, 1e3)
    if not cycle:
        return curves.polynomial(start, end, steps, power)
    cycles = last_step() // steps + 1
    if cycles > _MAX_CYCLES:
        raise ScheduleError(
            f"decay_steps={shown(decay_steps)} gives over {_MAX_CYCLES:,} cycles in the run; "
            "tabulate the schedule with from_callable"
        )
    # Each cycle moves the end of the decay further out. The clock does not restart.
    placed: list[tuple[Exact, Schedule]] = [(0, curves.polynomial(start, end, steps, power))]
    for done in range(1, cycles):
        begin = math.floor(done * steps) + 1
        longer = curves.polynomial(start, end, (done + 1) * steps, power)
        placed.append((begin, nodes.Clock(longer, shift=begin)))
    return piecewise(placed)


def _cosine(
    initial_learning_rate: object,
    decay_steps: object,
    alpha: object = 0.0,
    warmup_target: object = None,
    warmup_steps: object = 0,
) -> Schedule:
    start = peak = _start(initial_learning_rate)
    warmup = scalars.exact_position("warmup_steps", warmup_steps)
    if warmup_target is not None:
        peak = non_negative("warmup_target", warmup_target)
    elif warmup:
        warn(f"Keras ignores warmup_steps={shown(warmup_steps)} on its own; set warmup_target")
        warmup = 0
    steps, end = curves.span("decay_steps", decay_steps), peak * non_negative("alpha", alpha)
    fall = fractional_ramp(peak, end, steps, "cosine")
    return piecewise([(0, fractional_ramp(start, peak, warmup)), (warmup, fall)])


def _cosine_restarts(
    initial_learning_rate: object,
    first_decay_steps: object,
    t_mul: object = 2.0,
    m_mul: object = 1.0,
    alpha: object = 0.0,
) -> Schedule:
    start = _start(initial_learning_rate)
    floor = start * scalars.between("alpha", alpha, 0, 1)
    period = curves.span("first_decay_steps", first_decay_steps)
    cycles = repeat(
        ramp(start - floor, 0, period.numerator, "cosine"),
        growth=scalars.between("t_mul", t_mul, 1, 1e3),  # Below 1, Keras ends in NaN.
        gain=non_negative("m_mul", m_mul),
    )
    cycles = curves.stretched(cycles, Fraction(1, period.denominator))
    return cycles + floor if floor else cycles


def _start(initial_learning_rate: object) -> float:
    return non_negative("initial_learning_rate", initial_learning_rate)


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
    arguments = config.section("config")
    arguments.ignore("name")
    if name != "PolynomialDecay":
        return invoke(_CLASSES[name], arguments)

    def last_step() -> int:
        total = query.needed_total("with cycle=true, each cycle has a formula of its own")
        return (total + 1) * accumulation

    return invoke(_polynomial, arguments, last_step=last_step)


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
    total = query.given_total()
    return schedule if total is None else held(schedule, total)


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
        f"with gradient_accumulation_steps={accumulation}, Keras's schedule counts micro-batches "
        f"and so runs {accumulation} times as fast; multiply its lengths if they meant updates"
    )
    return nodes.Clock(schedule, scale=accumulation, shift=accumulation - 1)


def _recognises(config: Config) -> bool:
    for at in ("", *(f"{place}." for place in _OPTIMIZERS)):
        bare = isinstance(config.peek(f"{at}learning_rate.class_name"), str)
        named = isinstance(config.peek(f"{at}class_name"), str)
        if bare or (named and config.has(*(at + key for key in _OPTIMIZER_KEYS))):
            return True
    return config.peek("class_name") in tuple(_CLASSES)


DIALECT = Dialect(version="3.16.0", recognises=_recognises, build=_build)
