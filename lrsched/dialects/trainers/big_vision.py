"""big_vision: a `ConfigDict`, its dict, or the `config.json` that a run writes.

The rate is `lr` times `schedule`, which is one mapping, or a list that pairs a pattern of
parameters with one. A length is given in `_steps`, `_examples`, `_epochs` or `_percent`, and is
rounded to the nearest step. The cool-down multiplies whatever decay there is.
"""

import math
from collections.abc import Mapping

from lrsched.builders.parts import constant, fractional_ramp, piecewise
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import Config
from lrsched.dialects.rules import curves
from lrsched.dialects.rules.ending import held
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact

_UNITS = ("steps", "examples", "epochs", "percent")
_TYPES = ("linear", "polynomial", "cosine", "rsqrt", "stair")


def _build(config: Config, query: Query) -> Schedule:
    rate, options = query.peak(config, "lr"), _options(config)
    if config.peek("lr_mults") and query.base_lr() is None:
        raise ScheduleError(
            "lr_mults gives the parameters different rates; pass lr, or lr times a multiplier, as "
            "base_lr (--base-lr)"
        )
    if (unit := _unit(config, "total")) in ("steps", "examples"):
        stated = scalars.whole("total_steps", _steps(config, config, "total", 0), least=1)
        total = query.agreed_total(stated, f"total_{unit}")
    else:
        total = query.needed_total("total_steps is not set, so the data decides the length")
    warmup, cooldown = (_steps(config, options, name, total) for name in ("warmup", "cooldown"))
    if warmup >= total:
        raise ScheduleError(f"the warm-up takes all {total} updates of the run; shorten it")
    peak = rate * options.number("mult", 1.0)
    if options.flag("scale_with_batchsize"):
        peak *= _batch(config) / 256

    kind = options.choice("decay_type", _TYPES, "stair")
    if kind == "rsqrt":
        scale = _steps(config, options, "timescale", total, options.number("timescale", 10_000))
        shift = _steps(config, options, "shift", total, options.number("shift", 0))
        decay: Schedule = nodes.PowerLaw(
            peak / math.sqrt(1 + shift / scale), float(scale + shift), -0.5
        )
    elif kind == "cosine":
        decay = fractional_ramp(peak, 0, total - warmup, "cosine")
    elif kind == "stair":
        decay = constant(peak)
    else:
        end = rate * options.number(options.first("end", "linear_end"), 0.0)
        decay = curves.polynomial(peak, end, total - warmup, options.number("power", 1))
    schedule = piecewise([(0, fractional_ramp(0, decay(0), warmup)), (warmup, decay)])
    if kind == "stair" and options.has("steps"):
        steps = options.each("steps", scalars.exact_position)
        mults = options.each("mults", scalars.non_negative)
        if len(steps) != len(mults) or steps != sorted(steps):
            raise ScheduleError(f"{options.name('steps')} must rise, and have one of mults each")
        schedule *= piecewise(zip([0, *steps], map(constant, [1, *mults]), strict=True))
    if cooldown:
        schedule *= piecewise(
            [(0, constant(1)), (total - cooldown, fractional_ramp(1, 0, cooldown))]
        )
    options.refuse_unread()
    return held(schedule, total)


def _options(config: Config) -> Config:
    """The one mapping of all parameters that are not frozen."""
    if not isinstance(config.peek("schedule"), list | tuple):
        return config.section("schedule")
    pairs = config.value("schedule")
    trained = [pair for pair in pairs if not (isinstance(pair, list) and pair[1:] == [None])]
    if not trained or not all(_is_pair(pair) for pair in trained):
        raise ScheduleError(f"schedule={shown(pairs)} pairs no pattern with a mapping; write one")
    (pattern, first), *others = trained
    if any(options != first for _, options in others):
        raise ScheduleError(
            f"schedule differs between the parameters {shown([name for name, _ in trained])}; "
            "keep only the pair that you want"
        )
    return Config(first, f"schedule[{shown(pattern)}]")


def _is_pair(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], Mapping)


def _unit(options: Config, name: str) -> str | None:
    """A negative length counts as absent."""
    units = [u for u in _UNITS if (n := options.signed(f"{name}_{u}", None)) is not None and n >= 0]
    if len(units) > 1:
        raise ScheduleError(f"{options.name(name)} is given in {' and in '.join(units)}; keep one")
    return units[0] if units else None


def _steps(config: Config, options: Config, name: str, total: int, default: float = 0) -> Exact:
    unit = _unit(options, name)
    amount = options.number(f"{name}_{unit}") if unit else default
    if unit in (None, "steps") or not amount:
        return scalars.exact_position(options.name(name), amount)
    if unit == "epochs":
        amount /= config.number("total_epochs")
        # `total` was itself rounded, so it tells an epoch's length only to within half a step.
        if round(amount * (total - 0.501)) != round(amount * (total + 0.501)):
            raise ScheduleError(
                f"{options.name(name)}_epochs may be one update off; give it as {name}_steps"
            )
    return max(1, round(amount / _batch(config) if unit == "examples" else amount * total))


def _batch(config: Config) -> int:
    return config.count(config.first("input.batch_size", "batch_size"), least=1)


DIALECT = Dialect(
    recognises=lambda config: config.has("lr") and config.has("optax_name", "schedule.decay_type"),
    build=_build,
)
