"""LLM Foundry: `optimizer.lr`, `max_duration`, and one of its four Composer schedulers.

Composer steps the scheduler before it moves its clock, so update `k` gets the value at `k - 1`,
and updates 0 and 1 get the same rate. A time is a number with a unit: batches (`ba`), epochs
(`ep`), samples (`sp`), tokens (`tok`), or a share of the run (`dur`), which is truncated.
"""

import re
from collections.abc import Callable

from lrsched.builders.parts import constant, piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query, not_replayed
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.rules.ending import held
from lrsched.errors import ScheduleError, shown
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

_SHAPES = {"cosine_with_warmup": "cosine", "linear_decay_with_warmup": "linear"}
_NAMES = (*_SHAPES, "constant_with_warmup", "inv_sqrt_with_warmup")
_OVERRIDE = r"\s(max_duration|optimizer\.lr|scheduler\.\w+)="
_PADDING = "Composer does not count padding as tokens"
_TIME = re.compile(rf"({scalars.DECIMAL})(ba|ep|sp|tok|dur)")


def _build(config: Config, query: Query) -> Schedule:
    if config.has("parameters.scheduler"):  # A job file for MosaicML's platform.
        if re.search(_OVERRIDE, str(config.peek("command"))):
            raise ScheduleError("command overrides the schedule; write its values in parameters")
        config = config.section("parameters")
    if config.has("callbacks.global_lr_scaling"):
        raise not_replayed("callbacks.global_lr_scaling scales the rate again at each restart")
    peak, options = query.peak(config, "optimizer.lr"), config.section("scheduler")
    name = options.choice("name", _NAMES)
    run, run_unit = config.read("max_duration", _time)
    if run_unit == "ep":
        total = query.needed_total(f"{config.name('max_duration')} is in epochs of the data")
    else:
        total = query.agreed_total(-int(-run // _per_batch(config, run_unit)), "max_duration")
    # All of a scheduler's times share one unit, once epochs have become batches.
    unit = options.read("t_warmup", _time)[1].replace("dur", run_unit).replace("ep", "ba")
    tick = _per_batch(config, unit)
    # Padding would make the run longer, so a total that agrees shows that there was none.
    if run_unit == "tok":
        query.needed_total(f"{_PADDING}, so the run has {total} updates only if there is none")
    elif unit == "tok":
        raise ScheduleError(f"{_PADDING}; write the scheduler's times in batches, such as 100ba")

    def time(key: str, default: str = REQUIRED) -> int:
        amount, own = _time(options.name(key), options.value(key, default))
        if run_unit == "ep" and own in ("ep", "dur"):
            amount, own = amount * (total / run) * (run if own == "dur" else 1), "ba"
        elif own == "dur":
            amount, own = amount * run, run_unit
        if own != unit:
            raise ScheduleError(
                f"{options.name(key)} counts {own!r}, and the schedule {unit!r}; "
                "write max_duration and the scheduler's times in one unit"
            )
        return int(amount)

    curve = _curve(name, options, peak, time)
    options.ignore("scale_warmup")  # It needs a scale_schedule_ratio, which LLM Foundry lacks.
    options.refuse_unread()
    curve = curve if tick == 1 else nodes.Clock(curve, scale=tick)
    return held(piecewise([(0, constant(curve(0))), (1, curve)]), total)


def _curve(name: str, options: Config, peak: float, time: Callable[..., int]) -> Schedule:
    warmup, end = time("t_warmup"), time("t_max", "1dur")
    if name == "inv_sqrt_with_warmup":
        floor, cooldown = peak * options.share("alpha_f_decay", 0.0), time("t_cooldown")
        decay = nodes.PowerLaw(peak - floor, time("t_scale"), -0.5) + floor
        at, last = max(end - cooldown - warmup, 0), peak * options.share("alpha_f_cooldown", 0.0)
        fall = ramp(decay(at), last, cooldown) if cooldown else constant(decay(at))
        return piecewise([(0, ramp(0, peak, warmup)), (warmup, decay), (warmup + at, fall)])
    if name == "constant_with_warmup":
        top = peak * options.number("alpha", 1.0)
        return piecewise([(0, ramp(0, top, warmup)), (warmup, constant(top))])
    top = peak * options.number("alpha_i", 1.0) if _SHAPES[name] == "linear" else peak
    floor = peak * options.number("alpha_f", 0.0)
    decay = ramp(top, floor, end - warmup, _SHAPES[name]) if end > warmup else constant(top)
    return piecewise([(0, ramp(0, top, warmup)), (warmup, decay)])


def _time(key: str, value: object) -> tuple[float, str]:
    text = f"{value}ep" if type(value) is int and key.endswith("max_duration") else value
    if not (match := isinstance(text, str) and _TIME.fullmatch(text)):
        raise ScheduleError(f"{key}={shown(value)} is not a time; write one such as 100ba")
    check = scalars.non_negative if match[2] == "dur" else scalars.whole
    return check(key, match[1]), match[2]


def _per_batch(config: Config, unit: str) -> int:
    if unit not in ("sp", "tok"):
        return 1
    size = config.count("global_train_batch_size", least=1)
    return size * config.count("max_seq_len", least=1) if unit == "tok" else size


def _recognises(config: Config) -> bool:
    return any(
        config.has(f"{at}optimizer.lr") and config.has(f"{at}scheduler.t_warmup")
        for at in ("", "parameters.")
    )


DIALECT = Dialect(recognises=_recognises, build=_build)
