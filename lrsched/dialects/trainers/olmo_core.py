"""OLMo-core: a saved `config.json`, or just its `optim`, `scheduler` and `max_duration`.

The trainer counts an update before it sets the rate, so the curves here are read at `k + 1`, or
at the tokens up to and including the current batch. `data_loader.global_batch_size` may also be
a table like that of `paced`, for a batch size that changed.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from lrsched.builders.edits import cooldown, shift, switch
from lrsched.builders.parts import constant, piecewise, ramp, sequence
from lrsched.dialects.dialect import Dialect, Query, not_replayed
from lrsched.dialects.reading.config import Config, one_of
from lrsched.dialects.reading.limits import MAX_PHASES
from lrsched.dialects.rules.curves import Batches, consumed, not_before, updates_for
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn, within
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact

_BATCH = "data_loader.global_batch_size"
_SCHEDULERS = ("train_module.scheduler", "scheduler", "trainer.callbacks.lr_scheduler.scheduler")
_OWN_KEYS = ("train_module.optim", "scheduler._CLASS_", "max_duration.unit")

_Placed: TypeAlias = list[tuple[Exact, Schedule]]


class _Span(NamedTuple):
    """What the trainer tells a scheduler."""

    peak: float
    t_max: int
    overshoot: int = 0  # How far the last batch of tokens goes past `t_max`.


def _build(config: Config, query: Query) -> Schedule:
    _refuse_other_clocks(config.section("trainer"))
    peak = query.peak(config, config.first("train_module.optim.lr", "optim.lr"))
    options = config.section(config.first(*_SCHEDULERS))
    if not options.names() and config.has("train_module._CLASS_"):
        options = Config({"type": "constant"})
    duration = config.section(config.first("trainer.max_duration", "max_duration"))
    unit = duration.choice("unit", ("steps", "tokens", "epochs"), "epochs")
    planned = _planned_updates(config, query, duration, unit)
    total = min(planned, _hard_stop(config) or planned)
    if unit == "steps" or (unit == "tokens" and config.has(_BATCH)):
        query.agreed_total(total, duration.path)

    in_tokens = options.choice("units", ("steps", "tokens"), "steps") == "tokens"
    if in_tokens != (unit == "tokens") and isinstance(config.peek(_BATCH), Mapping):
        raise ScheduleError(
            f"a table in {_BATCH} moves the end of a schedule unless both {options.name('units')} "
            f"and {duration.name('unit')} are 'tokens'; give one batch size"
        )
    if not in_tokens:
        return held(shift(_scheduler(options, _Span(peak, planned)), 1), total)
    batches = _batches(config)
    t_max = duration.count("value") if unit == "tokens" else planned * batches[0][1]
    curve = _scheduler(options, _Span(peak, t_max, max(consumed(batches, total) - t_max, 0)))
    return held(shift(nodes.Paced(curve, batches), 1), total)


def _refuse_other_clocks(trainer: Config) -> None:
    callbacks = trainer.section("callbacks")
    keys = [f"callbacks.{name}.batch_sizes" for name in callbacks.names()]
    for key in ("steps_to_skip", *keys):
        if trainer.peek(key) and trainer.flag(key.rpartition(".")[0] + ".enabled", True):
            raise not_replayed(f"{trainer.name(key)} changes the rate or its clock")


def _planned_updates(config: Config, query: Query, duration: Config, unit: str) -> int:
    if unit == "steps":
        return duration.count("value", least=1)
    if unit == "epochs":
        return query.needed_total(
            f"{duration.path} is in epochs or missing, so its length depends on the data set"
        )
    if not config.has(_BATCH):
        return query.needed_total(f"{duration.path} is in tokens, and {_BATCH} is missing")
    return updates_for(_batches(config), duration.count("value", least=1))


def _hard_stop(config: Config) -> int | None:
    """The update at which `hard_stop` ends the run, if known. It changes no earlier rate."""
    stop = config.section("trainer.hard_stop")
    unit = stop.choice("unit", ("steps", "tokens", "epochs"), None)
    if unit == "tokens" and config.has(_BATCH):
        return updates_for(_batches(config), stop.count("value", least=1))
    return stop.count("value", least=1) if unit == "steps" else None


def _batches(config: Config) -> Batches:
    table = config.value(_BATCH)
    if not isinstance(table, Mapping):
        return ((0, config.count(_BATCH, least=1)),)
    with within(_BATCH):
        return nodes.Paced(constant(0), tuple(table.items())).batches


def _scheduler(options: Config, span: _Span) -> Schedule:
    if options.has("_CLASS_") and not options.has("type"):
        name = options.text("_CLASS_").rpartition(".")[2]
        rule = _BY_CLASS[one_of(options.name("_CLASS_"), name, _BY_CLASS)]
    else:
        rule = _BY_TYPE[options.choice("type", _BY_TYPE)]
    options.choice("lr_field", ("lr",), "lr")
    options.ignore("units", "initial_lr_field")
    curve = rule(options, span)
    options.refuse_unread("^(?!_)")
    return curve


def _length(options: Config, name: str, of: int, usual_share: float | None = None) -> int:
    """A length that is given as such, under its former name, or as a share."""
    options.ignore(f"{name}_steps")
    steps = options.count(options.first(name, f"{name}_steps"), None)
    key = f"{name}_fraction"
    share = options.share(key, None)
    if steps is None and (share := usual_share if share is None else share) is not None:
        return round(of * share)
    if steps is None or share is not None:
        raise ScheduleError(f"{options.path} needs exactly one of {name} and {key}; keep one")
    return steps


def _warmup(options: Config, peak: float, of: int) -> tuple[int, _Placed]:
    steps = _length(options, "warmup", of)
    rise = ramp(options.number("warmup_min_lr", 0.0), peak, steps)
    return steps, [(0, rise), (steps, constant(peak))]


def _tail(options: Config, span: _Span, height: float, steps: int, first: int) -> _Placed:
    """The line to `decay_min_lr` that ends at `t_max`, and is not stopped there."""
    floor = options.number("decay_min_lr", 0.0)
    if not steps:
        warn(
            QuirkWarning,
            f"{options.name('decay')} is 0, so the rate stays level, and OLMo-core divides by "
            "zero if the run reaches the decay's end; use constant_with_warmup, or a decay above 0",
        )
        return []
    begin = span.t_max - steps
    tail = ramp(height, floor, steps)
    if span.overshoot:
        last = floor - (height - floor) * span.overshoot / steps
        if last < 0:
            raise ScheduleError(
                f"the last batch goes {span.overshoot} tokens past the end of the decay, where "
                f"OLMo-core applies the negative rate {last:.3g}. For the updates before it, set "
                "trainer.hard_stop one step sooner. For a new run, make max_duration whole batches"
            )
        tail = switch(tail, steps + span.overshoot, constant(last, 0))
    return [not_before(first, begin, tail)]


def _constant_with_warmup(options: Config, span: _Span) -> Schedule:
    return piecewise(_warmup(options, span.peak, span.t_max)[1])


def _to_alpha_f(shape: str) -> Callable[[Config, _Span], Schedule]:
    def rule(options: Config, span: _Span) -> Schedule:
        t_max, floor = options.count("t_max", span.t_max), _floor(options, span)
        warmup, placed = _warmup(options, span.peak, t_max)
        return piecewise([*placed, (warmup, ramp(span.peak, floor, max(t_max - warmup, 0), shape))])

    return rule


def _floor(options: Config, span: _Span) -> float:
    return span.peak * options.number("alpha_f", 0.1)


def _half_cosine(options: Config, span: _Span) -> Schedule:
    t_max, floor = options.count("t_max", span.t_max), _floor(options, span)
    warmup, placed = _warmup(options, floor + (span.peak - floor) / 2, t_max)
    half = max(t_max - warmup, 0)
    return piecewise([*placed, (warmup, shift(ramp(span.peak, floor, 2 * half, "cosine"), half))])


def _inverse_sqrt(options: Config, span: _Span) -> Schedule:
    floor = span.peak * options.share("alpha_f", 0.1)
    warmup, placed = _warmup(options, span.peak, span.t_max)
    if not warmup:
        warn(
            QuirkWarning,
            f"without a warm-up, {options.path} stays at its floor; set warmup above 0",
        )
        return constant(floor)
    return piecewise([*placed, (warmup, nodes.PowerLaw(span.peak - floor, warmup, -0.5) + floor)])


def _wsd(options: Config, span: _Span) -> Schedule:
    warmup, placed = _warmup(options, span.peak, span.t_max)
    decay = _length(options, "decay", span.t_max, 0.1)
    first = warmup + (span.t_max - decay < warmup)
    return piecewise(placed + _tail(options, span, span.peak, decay, first))


def _power_law(options: Config, span: _Span) -> Schedule:
    warmup, placed = _warmup(options, span.peak, span.t_max)
    decay, exponent = _length(options, "decay", span.t_max, 0.1), options.signed("b", -0.51)
    if not warmup or decay >= span.t_max or exponent >= 0:
        raise ScheduleError(
            f"{options.path} has warmup={warmup}, decay={decay} and b={exponent:g}; use a warm-up "
            "above 0, a decay that is shorter than the run, and b below 0"
        )
    placed.append((warmup, nodes.PowerLaw(span.peak, warmup, exponent)))
    height = span.peak * ((span.t_max - decay) / warmup) ** exponent
    return piecewise(placed + _tail(options, span, height, decay, warmup + 1))


def _cosine_then_linear(options: Config, span: _Span) -> Schedule:
    cosine = _to_alpha_f("cosine")(options, span)
    decay = _length(options, "decay", span.t_max, 0.1)
    if decay > span.t_max:
        raise ScheduleError(f"{options.name('decay')}={decay} is longer than the run; shorten it")
    return piecewise([(0, cosine), *_tail(options, span, cosine(span.t_max - decay), decay, 0)])


def _wsd_periods(options: Config, span: _Span) -> Schedule:
    lengths = options.each("period_lengths", lambda key, n: scalars.whole(key, n, least=1))
    gains = options.each("period_lr_multipliers", scalars.non_negative, [1.0] * len(lengths))
    if not 0 < len(lengths) == len(gains) <= MAX_PHASES:
        raise ScheduleError(
            f"{options.name('period_lengths')}={shown(lengths)} needs 1 to {MAX_PHASES:,} lengths, "
            "and as many period_lr_multipliers; correct one of them"
        )
    first, placed = _warmup(options, span.peak * gains[0], lengths[0])
    stable_from = first
    for length, end, gain in zip(lengths, itertools.accumulate(lengths), gains, strict=True):
        decay = _length(options, "decay", length)
        if end - decay < stable_from:
            raise ScheduleError(
                f"{options.name('decay')}={decay} does not fit the period of {length}; shorten it"
            )
        placed.append((first, constant(span.peak * gain)))
        placed += _tail(options, _Span(span.peak, end), span.peak * gain, decay, first)
        stable_from, first = end, end + 1  # A boundary belongs to the period that ends.
    return piecewise([*placed, (stable_from, constant(options.number("decay_min_lr", 0.0)))])


def _exponential(options: Config, span: _Span) -> Schedule:
    with within(options.name("lr_min")):
        return ramp(options.number("lr_min", 1e-9), span.peak, span.t_max, "geometric")


def _composable(options: Config, span: _Span) -> Schedule:
    stages: list[Schedule] = []
    end = span.peak
    for stage in options.sections("stages"):
        start = _level(stage, "start", span) if stage.has("start_lr", "start_lr_fraction") else end
        end = _level(stage, "end", span)
        stages.append(ramp(start, end, stage.count("duration", least=1), _stage_shape(stage)))
        stage.refuse_unread("^(?!_)")
    if not stages:
        raise ScheduleError(f"{options.name('stages')} is missing or empty; add a stage")
    return _overridden(options, span, sequence(*stages))


def _sequential(options: Config, span: _Span) -> Schedule:
    children = options.sections("schedulers")
    key = options.first("schedulers_max", "schedulers_max_steps")
    lengths = options.each(key, lambda key, n: scalars.whole(key, n, least=1))
    if not children or len(children) - len(lengths) not in (0, 1):
        raise ScheduleError(
            f"{options.name(key)}={shown(lengths)} does not fit {len(children)} schedulers; "
            "give a length for each but the last"
        )
    placed: _Placed = []
    begin, peak = 0, span.peak
    for child, length in zip(children, [*lengths[: len(children) - 1], span.t_max], strict=True):
        length = min(length, span.t_max - begin)
        curve = _scheduler(child, _Span(peak, length))
        # A boundary belongs to the scheduler that ends, and its last rate is the next one's peak.
        placed.append(not_before(begin + bool(begin), begin, curve))
        begin, peak = begin + length, curve(length)
        if begin == span.t_max:
            break
    return _overridden(options, span, piecewise(placed))


def _overridden(options: Config, span: _Span, curve: Schedule) -> Schedule:
    override = options.section("override_decay")
    if not override.names():
        return curve
    start, steps = override.count("start"), override.count("duration", least=1)
    curve = cooldown(curve, start, steps, _stage_shape(override), _level(override, "end", span))
    override.refuse_unread("^(?!_)")
    return curve


def _stage_shape(stage: Config) -> str:
    return stage.choice("shape", ("linear", "cosine"), "linear")


def _level(stage: Config, edge: str, span: _Span) -> float:
    rate, share = f"{edge}_lr", f"{edge}_lr_fraction"
    if stage.has(rate) == stage.has(share):
        raise ScheduleError(f"{stage.path} needs exactly one of {rate} and {share}; keep one")
    return stage.number(rate) if stage.has(rate) else span.peak * stage.number(share)


_RULES: list[tuple[str, str, Callable[[Config, _Span], Schedule]]] = [
    ("constant", "ConstantScheduler", lambda _, span: constant(span.peak)),
    ("constant_with_warmup", "ConstantWithWarmup", _constant_with_warmup),
    ("linear_with_warmup", "LinearWithWarmup", _to_alpha_f("linear")),
    ("cos_with_warmup", "CosWithWarmup", _to_alpha_f("cosine")),
    ("half_cos_with_warmup", "HalfCosWithWarmup", _half_cosine),
    ("inv_sqrt_with_warmup", "InvSqrtWithWarmup", _inverse_sqrt),
    ("wsd", "WSD", _wsd),
    ("power_lr", "PowerLR", _power_law),
    ("cos_with_warmup_and_linear_decay", "CosWithWarmupAndLinearDecay", _cosine_then_linear),
    ("wsds", "WSDS", _wsd_periods),
    ("exponential", "ExponentialScheduler", _exponential),
    ("composable", "ComposableScheduler", _composable),
    ("sequential", "SequentialScheduler", _sequential),
]
_BY_TYPE = {name: rule for name, _, rule in _RULES}
_BY_CLASS = {name: rule for _, name, rule in _RULES}

DIALECT = Dialect(
    recognises=lambda config: config.has(*_OWN_KEYS, "trainer.max_duration.unit"),
    build=_build,
)
