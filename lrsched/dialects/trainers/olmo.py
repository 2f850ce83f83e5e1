"""OLMo, the trainer before OLMo-core: `optimizer.learning_rate`, `scheduler` and `max_duration`.

The clock, in steps or tokens, moves before each update, so update `k` gets the value at step
`k + 1`. The warm-up starts from a tenth of the peak by default. `total` is the length of
`max_duration`, and the import ends there or at `stop_at`.
"""

from lrsched.builders.parts import constant, maximum, piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query, not_replayed
from lrsched.dialects.reading.config import Config
from lrsched.dialects.rules.ending import held
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

_DECAYS = ("cosine_with_warmup", "linear_with_warmup", "cosine_linear_envelope", "max_scheduler")
_NAMES = (*_DECAYS, "inverse_sqrt_with_warmup", "constant_with_warmup", "constant")
_OWN_KEYS = ("scheduler.t_warmup", "scheduler.alpha_f", "global_train_batch_size")


def _build(config: Config, query: Query) -> Schedule:
    peak = query.peak(config, "optimizer.learning_rate")
    options = config.section("scheduler")
    name = options.choice("name", _NAMES, "cosine_with_warmup")
    in_tokens = options.choice("units", ("steps", "tokens"), "steps") == "tokens"
    warmup, end = int(options.number("t_warmup", 100)), options.number("t_max", None)
    start, floor = options.number("warmup_min_lr", 0.1 * peak), options.share("alpha_f", 0.1) * peak
    options.ignore("grad_clip_warmup_steps", "grad_clip_warmup_factor")
    options.refuse_unread()
    resets = config.flag("reset_optimizer_state") and not config.flag("reset_trainer_state")
    if resets and warmup and config.has("load_path"):
        raise not_replayed("reset_optimizer_state adds a warm-up at the step of load_path")

    tick = _batch_tokens(config) if in_tokens else 1
    steps, tokens = _duration(config, query, needed=end is None and name in _DECAYS)
    if end is None:
        end = tokens if in_tokens and tokens else (steps or 0) * tick
    decay = _decay(name, peak, floor, warmup, max(int(end) - warmup, 0))
    curve = piecewise([(0, ramp(start, peak, warmup)), (warmup, decay)])
    curve = constant(peak) if name == "constant" else nodes.Clock(curve, scale=tick, shift=tick)
    return held(curve, config.count("stop_at", steps, least=1))


def _decay(name: str, peak: float, floor: float, warmup: int, length: int) -> Schedule:
    if name.startswith("constant"):
        return constant(peak)
    if name == "linear_with_warmup":
        return ramp(peak, floor, length)
    if name == "cosine_linear_envelope":
        return ramp(peak - floor, 0, length, "cosine") * ramp(1, 0, length) + floor
    cosine = ramp(peak, floor, length, "cosine")
    root = nodes.PowerLaw(peak, warmup, -0.5) if warmup else constant(0)
    return {"cosine_with_warmup": cosine, "max_scheduler": maximum(cosine, root)}.get(name, root)


def _duration(config: Config, query: Query, needed: bool) -> tuple[int | None, int | None]:
    """`max_duration` in updates, if that is known, and in tokens, if it is given so."""
    text = str(config.value("max_duration", 10_000))
    if text.endswith("ep"):
        why = f"max_duration={text!r} depends on the data (count all of it, whatever stop_at is)"
        return query.needed_total(why) if needed else query.given_total(), None
    amount = scalars.whole("max_duration", text.removesuffix("T"), least=1)
    if not text.endswith("T"):
        return query.agreed_total(amount, "max_duration"), None
    return query.agreed_total(-(-amount // _batch_tokens(config)), "max_duration"), amount


def _batch_tokens(config: Config) -> int:
    sequences = config.count("global_train_batch_size", 512, least=1)
    return sequences * config.count("model.max_sequence_length", 1024, least=1)


DIALECT = Dialect(
    recognises=lambda config: config.has("optimizer.learning_rate") and config.has(*_OWN_KEYS),
    build=_build,
    is_certain=lambda config: config.has(*_OWN_KEYS[:2], "max_duration"),
)
