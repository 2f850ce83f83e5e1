"""Optax: a function of `optax.schedules` by name, with its keyword arguments.

The count starts at 0, and `decay_steps` includes the warm-up. There is no run length, so the
schedule is exact for ever unless `total` is given. It follows Optax's formulas without their
float32 rounding. `base_lr` replaces the function's peak; `lr` or `optimizer.lr` fills it in.
"""

import inspect
import itertools
import operator
from collections.abc import Callable, Mapping

from lrsched.builders.parts import constant, fractional_ramp, maximum, minimum, piecewise
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.calls import Library, invoke, rate_keys, stated_rate
from lrsched.dialects.reading.config import Config, one_of
from lrsched.dialects.reading.limits import MAX_PHASES
from lrsched.dialects.rules import curves
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact, exact, non_negative

# The functions below carry Optax's names, arguments and defaults: `invoke` reads their signatures.


def constant_schedule(value: object) -> Schedule:
    return constant(non_negative("value", value))


def polynomial_schedule(
    init_value: object,
    end_value: object,
    power: object,
    transition_steps: object,
    transition_begin: object = 0,
) -> Schedule:
    start, end = non_negative("init_value", init_value), non_negative("end_value", end_value)
    steps = exact("transition_steps", transition_steps)
    if steps <= 0:
        return _stuck("transition_steps", transition_steps, start)
    fall = curves.polynomial(start, end, steps, scalars.between("power", power, 0, 1e3))
    return _delayed(start, transition_begin, fall)


def linear_schedule(
    init_value: object, end_value: object, transition_steps: object, transition_begin: object = 0
) -> Schedule:
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


def piecewise_constant_schedule(
    init_value: object, boundaries_and_scales: object = None
) -> Schedule:
    knots = _knots(init_value, boundaries_and_scales)
    return piecewise((max(at, 0), constant(value)) for at, value in knots)


def piecewise_interpolate_schedule(
    interpolate_type: object, init_value: object, boundaries_and_scales: object = None
) -> Schedule:
    shape = one_of("interpolate_type", interpolate_type, ("linear", "cosine"))
    knots = _knots(init_value, boundaries_and_scales)
    scalars.exact_position("a key of boundaries_and_scales", min(at for at, _ in knots))
    ramps = [
        (begin, fractional_ramp(start, end, max(stop - begin, 1), shape))
        for (begin, start), (stop, end) in itertools.pairwise(knots)
    ]
    last, final = knots[-1]
    return piecewise([*ramps, (last, constant(final, 0))])


def exponential_decay(
    init_value: object,
    transition_steps: object,
    decay_rate: object,
    transition_begin: object = 0,
    staircase: bool = False,
    end_value: object = None,
) -> Schedule:
    start, rate = non_negative("init_value", init_value), non_negative("decay_rate", decay_rate)
    if exact("transition_steps", transition_steps) <= 0:
        return _stuck("transition_steps", transition_steps, start)
    if rate == 0:
        return _stuck("decay_rate", decay_rate, start)
    every = curves.span("transition_steps", transition_steps)
    decay = curves.stretched(nodes.Exponential(start, rate), every, stairs=staircase)
    schedule = _delayed(start, transition_begin, decay)
    if end_value is None:
        return schedule
    return (maximum if rate < 1 else minimum)(schedule, non_negative("end_value", end_value))


def cosine_decay_schedule(
    init_value: object, decay_steps: object, alpha: object = 0.0, exponent: object = 1.0
) -> Schedule:
    start, steps = non_negative("init_value", init_value), curves.span("decay_steps", decay_steps)
    return _cosine(start, start * non_negative("alpha", alpha), steps, exponent)


def linear_onecycle_schedule(
    transition_steps: object,
    peak_value: object,
    pct_start: object = 0.3,
    pct_final: object = 0.85,
    div_factor: object = 25.0,
    final_div_factor: object = 1e4,
) -> Schedule:
    steps = float(curves.span("transition_steps", transition_steps))
    div, final_div = _divisors(div_factor, final_div_factor)
    scales = [
        (int(non_negative("pct_start", pct_start) * steps), div),
        (int(non_negative("pct_final", pct_final) * steps), 1 / div),
        (steps, 1 / final_div),
    ]
    return _one_cycle("linear", non_negative("peak_value", peak_value) / div, scales)


def cosine_onecycle_schedule(
    transition_steps: object,
    peak_value: object,
    pct_start: object = 0.3,
    div_factor: object = 25.0,
    final_div_factor: object = 1e4,
) -> Schedule:
    steps = float(curves.span("transition_steps", transition_steps))
    div, final_div = _divisors(div_factor, final_div_factor)
    scales: list[tuple[float, float]] = [
        (int(non_negative("pct_start", pct_start) * steps), div),
        (int(steps), 1 / (div * final_div)),
    ]
    return _one_cycle("cosine", non_negative("peak_value", peak_value) / div, scales)


def warmup_constant_schedule(
    init_value: object, peak_value: object, warmup_steps: object
) -> Schedule:
    start, peak = non_negative("init_value", init_value), non_negative("peak_value", peak_value)
    steps = exact("warmup_steps", warmup_steps)
    if steps <= 0 and start != peak:
        return _stuck("warmup_steps", warmup_steps, start)
    return fractional_ramp(start, peak, max(steps, 0))


def warmup_cosine_decay_schedule(
    init_value: object,
    peak_value: object,
    warmup_steps: object,
    decay_steps: object,
    end_value: object = 0.0,
    exponent: object = 1.0,
) -> Schedule:
    peak, end = non_negative("peak_value", peak_value), non_negative("end_value", end_value)
    warmup = scalars.exact_position("warmup_steps", warmup_steps)
    steps = scalars.exact_position("decay_steps", decay_steps) - warmup
    if steps <= 0:
        raise ScheduleError(
            f"decay_steps={shown(decay_steps)} includes warmup_steps={shown(warmup_steps)} and "
            "leaves nothing to decay over; raise it"
        )
    return _warmed(init_value, peak, warmup, _cosine(peak, end if peak else 0, steps, exponent))


def warmup_exponential_decay_schedule(
    init_value: object,
    peak_value: object,
    warmup_steps: object,
    transition_steps: object,
    decay_rate: object,
    transition_begin: object = 0,
    staircase: bool = False,
    end_value: object = None,
) -> Schedule:
    peak = non_negative("peak_value", peak_value)
    warmup = scalars.exact_position("warmup_steps", warmup_steps)
    decay = exponential_decay(
        peak, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return _warmed(init_value, peak, warmup, decay)


def _stuck(key: str, value: object, start: float) -> Schedule:
    warn(
        QuirkWarning,
        f"with {key}={shown(value)}, Optax stays at init_value={start:g} for ever; raise {key}",
    )
    return constant(start)


def _delayed(start: float, transition_begin: object, schedule: Schedule) -> Schedule:
    begin = max(exact("transition_begin", transition_begin), 0)
    return piecewise([(0, constant(start)), (begin, schedule)])


def _warmed(init_value: object, peak: float, warmup: Exact, then: Schedule) -> Schedule:
    rise = fractional_ramp(non_negative("init_value", init_value), peak, warmup)
    return piecewise([(0, rise), (warmup, then)])


def _cosine(start: float, end: float, steps: Exact, exponent: object) -> Schedule:
    return curves.cosine(start, end, steps, scalars.between("exponent", exponent, 0, 1e3))


def _knots(init_value: object, scales: object) -> list[tuple[Exact, float]]:
    """0 and each boundary, with the product of the scales up to it."""
    key = "boundaries_and_scales"
    scales = {} if scales is None else scales
    if not isinstance(scales, Mapping) or len(scales) > MAX_PHASES:
        raise ScheduleError(
            f"{key}={shown(scales)} is not a mapping of up to {MAX_PHASES:,} boundaries; "
            "write one such as {1000: 0.1}"
        )
    factors = {
        exact(f"a key of {key}", at): non_negative(f"{key}[{shown(at)}]", scale)
        for at, scale in scales.items()
    }
    boundaries = sorted(factors)
    values = itertools.accumulate(
        map(factors.get, boundaries), operator.mul, initial=non_negative("init_value", init_value)
    )
    return list(zip([0, *boundaries], values, strict=True))


def _divisors(div_factor: object, final_div_factor: object) -> tuple[float, float]:
    return (
        scalars.between("div_factor", div_factor, 1e-15, 1e15),
        scalars.between("final_div_factor", final_div_factor, 1e-15, 1e15),
    )


def _one_cycle(shape: str, start: float, scales: list[tuple[float, float]]) -> Schedule:
    if len(dict(scales)) < len(scales):
        warn(
            QuirkWarning,
            "two phases of the cycle end on the same update, so Optax drops the earlier one's "
            "scale and misses peak_value or the final rate; change pct_start or pct_final",
        )
    return piecewise_interpolate_schedule(shape, start, dict(scales))


_FUNCTIONS: dict[str, Callable[..., Schedule]] = {
    function.__name__: function
    for function in (
        warmup_cosine_decay_schedule,
        warmup_constant_schedule,
        warmup_exponential_decay_schedule,
        constant_schedule,
        cosine_decay_schedule,
        cosine_onecycle_schedule,
        exponential_decay,
        linear_onecycle_schedule,
        linear_schedule,
        piecewise_constant_schedule,
        piecewise_interpolate_schedule,
        polynomial_schedule,
    )
}
_OPTAX = Library(
    ("optax", "optax.schedules", "optax.contrib"),
    (*_FUNCTIONS, "join_schedules", "sgdr_schedule"),
    "reduce_on_plateau",
    tuple(rate_keys("learning_rate", "lr")),
)


def _join(arguments: Config) -> Schedule:
    parts = [_called(holder) for holder in arguments.sections("schedules")]
    boundaries = arguments.each("boundaries", exact)
    arguments.refuse_unread()
    if not parts:
        raise ScheduleError(f"{arguments.name('schedules')} is missing; list one or more")
    if len(boundaries) != len(parts) - 1:
        warn(
            QuirkWarning,
            f"{len(parts)} schedules have {len(boundaries)} boundaries, and Optax drops the "
            "surplus; give one boundary between each two",
        )
    return piecewise(zip([0, *boundaries], parts, strict=False))


def _sgdr(arguments: Config) -> Schedule:
    placed: list[tuple[Exact, Schedule]] = []
    begin: Exact = 0
    for cycle in arguments.sections("cosine_kwargs"):
        placed.append((begin, invoke(warmup_cosine_decay_schedule, cycle)))
        begin += cycle.read("decay_steps", exact)
    arguments.refuse_unread()
    if not placed:
        raise ScheduleError(f"{arguments.name('cosine_kwargs')} is missing; list one or more")
    return piecewise(placed)


def _called(holder: Config, **given: object) -> Schedule:
    name, arguments = _OPTAX.call(holder)
    if name == "join_schedules":
        schedule = _join(arguments)
    elif name == "sgdr_schedule":
        schedule = _sgdr(arguments)
    else:
        arguments.ignore(*given)
        schedule = invoke(_FUNCTIONS[name], arguments, **given)
    holder.refuse_unread()
    return schedule


def _peak(config: Config, holder: Config, query: Query) -> dict[str, float]:
    """The argument that sets the function's height, if the base rate is to supply it."""
    name, arguments = _OPTAX.call(holder)
    if name not in _FUNCTIONS:
        return {}
    parameters = inspect.signature(_FUNCTIONS[name]).parameters
    key = next(key for key in ("peak_value", "init_value", "value") if key in parameters)
    rate = query.base_lr()
    if rate is None and not arguments.has(key):
        rate = stated_rate(config, [at for at in _OPTAX.more_places if at != holder.path])
    return {} if rate is None else {key: rate}


def _build(config: Config, query: Query) -> Schedule:
    holder = _OPTAX.find(config)
    config.ignore(*(place.partition(".")[0] for place in _OPTAX.more_places))
    schedule = _called(holder, **_peak(config, holder, query))
    return held(schedule, query.given_total())


DIALECT = Dialect(recognises=_OPTAX.recognises, build=_build)
