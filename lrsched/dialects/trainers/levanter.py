"""Levanter: the `optimizer` section and `trainer.num_train_steps`.

The run is one or more cycles of warm-up, plateau and decay. A length up to 1 is a share of its
cycle, truncated. The floor is a share of the rate, and `base_lr` gives the curve of `adam_lr`.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lrsched.builders.edits import shift
from lrsched.builders.parts import constant, maximum, minimum, piecewise, ramp, repeat
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.reading.limits import MAX_PHASES
from lrsched.dialects.rules import curves
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn
from lrsched.ir.nodes import PowerLaw
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

_RATE_OPTIONS = r"warm|cool|cycle|stable|haps|schedule|^decay|^lr_|^min_lr|^learning_rate"


class _Decay(NamedTuple):
    peak: float
    floor: float
    steps: int
    warmup: int


def _build(config: Config, query: Query) -> Schedule:
    options = config.section("optimizer")
    usual = 400_000 if config.has("trainer") else REQUIRED
    total = query.total(config, "trainer.num_train_steps", usual)
    peak = query.peak(options, "learning_rate", 6e-4)
    floor = peak * options.number("min_lr_ratio", 0.1)
    first_warmup = options.read("warmup", _length, 0.01)
    rewarmup = options.read("rewarmup", _length, 0.0)
    decay = options.read("decay", _length, 1.0)
    cooldown = _steps(options.read("cooldown", _length, 0.0), total)
    if cooldown >= total:
        raise ScheduleError(
            f"optimizer.cooldown={options.value('cooldown')} takes the whole run; shorten it"
        )
    cycles = _cycles(options, total - cooldown)
    shape, parameters = _shape(options)
    if options.peek("type") in ("muon", "scion", "mini"):
        options.ignore("lr")  # These accept it, and never use it.
    options.ignore("adam_lr")
    options.refuse_unread(_RATE_OPTIONS)
    for key, value in (("warmup", first_warmup), ("rewarmup", rewarmup)):
        if value == 1:
            warn(
                QuirkWarning,
                f"Levanter reads optimizer.{key}=1 as the whole cycle, and not as one step; "
                "write 2, or a share below 1",
            )

    placed: list[tuple[int, Schedule]] = []
    begin, level = 0, 0.0
    for index, (length, times) in enumerate(cycles):
        warmup = min(_steps(rewarmup if index else first_warmup, length), length)
        falling = min(_steps(decay, length), length - warmup)
        fall = shape(parameters, _Decay(peak, floor, max(falling, 1), warmup))
        fall = fall if falling else constant(peak)
        cycle = piecewise(
            [(0, ramp(level, peak, warmup)), (warmup, constant(peak)), (length - falling, fall)]
        )
        placed.append((begin, cycle if times == 1 else repeat(cycle, times, period=length)))
        begin, level = begin + length * times, fall(falling)
    parameters.refuse_unread()
    if shape is _power:
        _refuse_overflow(parameters, max(min(_steps(decay, n), n) for n, _ in cycles))
    if cooldown:
        placed.append((begin, ramp(level, floor, cooldown)))
    return held(piecewise(placed), total)


def _length(key: str, value: object) -> float:
    number = scalars.non_negative(key, value)
    return number if number <= 1 else scalars.whole(key, value)


def _steps(length: float, of: int) -> int:
    return int(length * of if length <= 1 else length)


def _cycles(options: Config, total: int) -> list[tuple[int, int]]:
    """The lengths of the cycles, each with the number of identical cycles in a row."""
    keys = ("cycle_length", "haps", "cycles")
    key = options.first(*keys)
    if key == "cycle_length" and options.has(key) and options.has(*keys[1:]):
        raise ScheduleError("optimizer.cycle_length does not go with cycles or haps; keep one")
    options.ignore(*keys)
    value = options.value(key, [])
    if isinstance(value, list | tuple):
        ends = options.each(key, scalars.whole, [])
        ends = list(itertools.accumulate(ends)) if key == "cycle_length" else ends
    elif key == "cycle_length":
        return _equal_cycles(options, total)
    else:
        count = min(options.count(key), MAX_PHASES + 1)
        ends = [int(total / count * i) for i in range(1, count)]
    points = [0, *ends] if ends[-1:] == [total] else [0, *ends, total]
    if points != sorted(points) or len(points) > MAX_PHASES + 1:
        raise ScheduleError(
            f"{options.name(key)}={shown(value)} does not divide {total} updates into cycles, up "
            f"to the limit of {MAX_PHASES:,}; use fewer, with their ends in order and in the run"
        )
    return [(end - begin, 1) for begin, end in itertools.pairwise(points)]


def _equal_cycles(options: Config, total: int) -> list[tuple[int, int]]:
    length = _steps(options.read("cycle_length", _length), total)
    if not length:
        raise ScheduleError(
            f"optimizer.cycle_length={options.value('cycle_length')} is under one step; raise it"
        )
    equal = max(total // length - 1, 0)
    last = total - equal * length
    if last > length:
        warn(
            QuirkWarning,
            f"optimizer.cycle_length does not divide the {total} updates, so Levanter makes the "
            f"last cycle {last} long and not {length}; use a length that does",
        )
    # The first has its own warm-up, and the second starts from where the first ends.
    counts = (min(equal, 1), min(equal - 1, 1), equal - 2)
    return [*((length, times) for times in counts if times > 0), (last, 1)]


def _shape(options: Config) -> tuple[Callable[[Config, _Decay], Schedule], Config]:
    if isinstance(options.peek("lr_schedule"), Mapping):
        parameters = options.section("lr_schedule")
        return _SHAPES[parameters.choice("type", _SHAPES)], parameters
    name = options.choice("lr_schedule", _SHAPES, "cosine")
    return _SHAPES[name], Config({}, options.name("lr_schedule"))


def _cosine(parameters: Config, decay: _Decay) -> Schedule:
    return curves.cosine(decay.peak, decay.floor, decay.steps, parameters.number("exponent", 1.0))


def _polynomial(parameters: Config, decay: _Decay) -> Schedule:
    return curves.polynomial(decay.peak, decay.floor, decay.steps, parameters.number("power", 2.0))


def _inverse_sqrt(parameters: Config, decay: _Decay) -> Schedule:
    since = max(decay.warmup, 1)
    start = decay.peak * math.sqrt(parameters.number("timescale", 10_000) / since)
    law = piecewise([(0, constant(start)), (since - decay.warmup, PowerLaw(start, since, -0.5))])
    return maximum(minimum(law, decay.peak), decay.floor)


def _inverse(parameters: Config, decay: _Decay) -> Schedule:
    if not decay.floor:
        raise ScheduleError(
            "lr_schedule='inv' divides by the floor; set optimizer.min_lr_ratio above 0"
        )
    if decay.floor >= decay.peak:
        return constant(decay.floor)
    law = shift(PowerLaw(decay.peak, decay.steps / (decay.peak / decay.floor - 1), -1), 1)
    return maximum(piecewise([(0, constant(law(0))), (1, law)]), decay.floor)


def _inverse_sqrt_decay(parameters: Config, decay: _Decay) -> Schedule:
    speed = parameters.number("decay_constant", 28.6)
    law = PowerLaw(decay.peak, decay.steps / speed, -0.5) if speed else constant(decay.peak)
    return maximum(law, decay.floor)


def _power(parameters: Config, decay: _Decay) -> Schedule:
    batch, tokens = parameters.count("batch_size", least=1), _tokens_per_step(parameters)
    scale, exponent = parameters.number("a", 4.6), parameters.signed("b", -0.51)
    if not scale or exponent >= 0:
        raise ScheduleError(
            f"{parameters.path} has a={scale:g} and b={exponent:g}; use a above 0 and b below 0"
        )
    law = PowerLaw(batch * scale * tokens**exponent, 1, exponent)
    return piecewise([(0, constant(decay.peak)), (1, minimum(law, decay.peak))])


def _tokens_per_step(parameters: Config) -> int:
    return parameters.count("batch_size", least=1) * parameters.count("seq_length", least=1)


def _refuse_overflow(parameters: Config, longest_decay: int) -> None:
    steps = -(-(2**31) // _tokens_per_step(parameters))
    if steps < longest_decay:
        raise ScheduleError(
            f"Levanter counts the tokens of lr_schedule='power' in int32, so {steps} updates into "
            "a decay its rate turns NaN or wraps. For the same formula without that, multiply a by "
            "batch_size * (batch_size * seq_length) ** b, and set both sizes to 1"
        )


_SHAPES: dict[str, Callable[[Config, _Decay], Schedule]] = {
    "constant": lambda _, decay: constant(decay.peak),
    "cosine": _cosine,
    "linear": lambda _, decay: ramp(decay.peak, decay.floor, decay.steps),
    "polynomial": _polynomial,
    "inv_sqrt": _inverse_sqrt,
    "inv": _inverse,
    "inv_sqrt_decay": _inverse_sqrt_decay,
    "power": _power,
}
_OWN_KEYS = (
    "trainer.num_train_steps",
    "optimizer.min_lr_ratio",
    "optimizer.lr_schedule",
    "optimizer.rewarmup",
    "optimizer.cycle_length",
)

DIALECT = Dialect(
    recognises=lambda config: (
        config.has(*_OWN_KEYS)
        or (config.has("optimizer.learning_rate") and config.has("trainer.mp", "trainer.tracker"))
    ),
    build=_build,
    is_certain=lambda config: config.has(
        "trainer.num_train_steps", "trainer.mp", "trainer.tracker"
    ),
)
