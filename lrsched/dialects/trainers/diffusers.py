"""diffusers: a training script's flags (`lr_scheduler`, ...), or the arguments of `get_scheduler`.

The formulas are transformers'. Only `cosine_with_restarts` reads the cycles, and only
`polynomial` the power; its floor is 1e-7. The scripts' defaults differ, so none is assumed.
Accelerate steps the scheduler once per process, and the scripts multiply their lengths to match,
so lengths count updates; `step_rules` are not multiplied, and follow `num_processes` if given.
"""

from lrsched.builders.parts import constant, piecewise
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.limits import MAX_PHASES
from lrsched.dialects.rules import transformers_rules as rules
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

_OPEN_ENDED = ("constant", "constant_with_warmup", "piecewise_constant")
_TYPES = (*_OPEN_ENDED, "linear", "cosine", "cosine_with_restarts", "polynomial")
_FLAGS = (
    "learning_rate lr lr_scheduler lr_warmup_steps lr_num_cycles lr_power scale_lr max_train_steps "
    "max_train_samples"
)
_SCHEDULE_KEYS = r"^lr_(sched|decay|warm|num|power|end)|^(num_)?warm_?up|min_lr|^f_(min|max)$"


def _build(config: Config, query: Query) -> Schedule:
    kind = config.choice(config.first("lr_scheduler", "name"), _TYPES)
    base = _base_rate(config, query)
    total_key = config.first("max_train_steps", "num_training_steps")
    known = config.has(total_key) or query.given_total()
    total = query.total(config, total_key) if known or kind not in _OPEN_ENDED else None
    warmup_key = config.first("lr_warmup_steps", "num_warmup_steps")
    if kind in ("constant", "piecewise_constant"):
        warmup = config.count(warmup_key, 0)
    else:
        warmup = config.count(warmup_key)
    cycles = _option(config, kind, "cosine_with_restarts", "lr_num_cycles", "num_cycles")
    power = _option(config, kind, "polynomial", "lr_power", "power")
    config.refuse_unread(_SCHEDULE_KEYS)

    if kind in ("constant", "piecewise_constant"):
        if warmup:
            other = "use 'constant_with_warmup', or " if kind == "constant" else ""
            warn(QuirkWarning, f"{kind!r} ignores {warmup_key}={warmup}; {other}set it to 0")
        schedule = constant(base) if kind == "constant" else _step_rules(config, base)
    elif kind == "constant_with_warmup" or total is None:
        schedule = rules.constant_with_warmup(base, warmup)
    elif kind == "polynomial":
        scaled = config.flag("scale_lr")
        lr_init = base if scaled else config.number(config.first("learning_rate", "lr"), base)
        schedule = rules.polynomial(base, warmup, total, lr_init, power=power)
    elif kind == "cosine_with_restarts":
        schedule = rules.cosine_with_restarts(base, warmup, total, cycles)
    else:
        schedule = (rules.linear if kind == "linear" else rules.cosine)(base, warmup, total)
    if total and warmup > total and kind not in ("constant", "piecewise_constant"):
        warn(
            QuirkWarning, f"the warm-up of {warmup} updates outlasts the run of {total}; shorten it"
        )
    return held(schedule, total)


def _base_rate(config: Config, query: Query) -> float:
    if config.flag("scale_lr") and query.base_lr() is None:
        raise ScheduleError(
            "scale_lr multiplies learning_rate by the batch size, the accumulation steps and the "
            "number of processes; pass that product as base_lr (--base-lr)"
        )
    return query.peak(config, config.first("learning_rate", "lr"))


def _option(config: Config, kind: str, reader: str, *keys: str) -> float:
    """An option that defaults to 1, and that only the type `reader` is given."""
    key = config.first(*keys)
    value = config.number(key, 1.0)
    if value != 1 and kind != reader:
        warn(QuirkWarning, f"{kind!r} ignores {key}={value:g}; remove it, or use {reader!r}")
    return value


def _step_rules(config: Config, base: float) -> Schedule:
    """From "multiplier:until,...,last". The multipliers do not accumulate."""
    text = config.read("step_rules", lambda _, value: value if type(value) is str else shown(value))
    *steps, last = text.split(",")
    if len(steps) > MAX_PHASES or any(step.count(":") != 1 for step in steps):
        raise ScheduleError(
            f"step_rules={shown(text)} is not understood; write it as '1:10,0.1:20,0.01'"
        )
    multipliers = {
        scalars.whole("a step in step_rules", until): multiplier
        for multiplier, until in (step.split(":") for step in steps)
    }
    ends = sorted(multipliers)
    schedule = piecewise(
        (begin, constant(base * scalars.non_negative("a multiplier in step_rules", multiplier)))
        for begin, multiplier in zip([0, *ends], [*map(multipliers.get, ends), last], strict=True)
    )
    processes = config.count("num_processes", 1, least=1)
    return schedule if processes == 1 else nodes.Clock(schedule, scale=processes)


def _recognises(config: Config) -> bool:
    if config.has("lr_scheduler_type"):
        return False
    flags = config.has("lr_warmup_steps", "max_train_steps", "lr_num_cycles", "step_rules")
    arguments = config.has("num_warmup_steps", "num_training_steps", "step_rules")
    return (flags and isinstance(config.peek("lr_scheduler"), str)) or (
        arguments and config.peek("name") in _TYPES
    )


DIALECT = Dialect(recognises=_recognises, build=_build, flags=_FLAGS.split())
