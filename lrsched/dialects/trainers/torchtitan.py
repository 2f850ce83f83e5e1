"""torchtitan: `lr_scheduler`, `optimizer.lr` and `training.steps`, or the same under `optim`.

The warm-up is one update ahead, so two updates get the peak. The floor is a share of each
group's rate. A schedule whose `total_steps` ends before the run holds its last value.
"""

from lrsched.builders.parts import constant, piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.calls import agreed_rate
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn
from lrsched.ir.schedule import Schedule

_FORMER_WARMUP = "training.warmup_steps"
_LISTED_RATES = (
    ("optimizer.optimizers", "lr"),
    ("optim.optimizer.optimizers", "lr"),
    ("optimizer.param_groups", "optimizer_kwargs.lr"),  # Version 0.3's.
)
_SHAPES = {"linear": "linear", "sqrt": "1-sqrt", "cosine": "cosine"}
_OWN_KEYS = ("decay_ratio", "decay_type", "min_lr_factor", "lr_min")


def _build(config: Config, query: Query) -> Schedule:
    if config.has(_FORMER_WARMUP):
        raise ScheduleError(
            f"{_FORMER_WARMUP}={shown(config.peek(_FORMER_WARMUP))} belongs to an older "
            "torchtitan, whose formula differs, and the import follows 0.4.0; to get that "
            "version's schedule, move it to [lr_scheduler] warmup_steps"
        )
    options = config.section(config.first("lr_scheduler", "optim.lr_scheduler"))
    peak = _peak(config, query)
    total = query.total(config, "training.steps", 10_000 if config.has("training") else REQUIRED)
    length = options.count("total_steps", total, least=1)
    warmup = options.count("warmup_steps", 200)
    ratio = options.share("decay_ratio", None)
    shape = _SHAPES[options.choice("decay_type", _SHAPES, "linear")]
    floor = peak * options.share(options.first("min_lr_factor", "lr_min"), 0.0)
    options.refuse_unread()
    config.section("training").refuse_unread("warmup")

    if warmup > length:
        warn(
            QuirkWarning,
            f"torchtitan cuts {options.name('warmup_steps')}={warmup} to the schedule's {length} "
            "updates, so the rate never decays; shorten the warm-up",
        )
        warmup = length
    decay = length - warmup if ratio is None else min(round(length * ratio), length - warmup)
    rise = ramp(peak / max(warmup, 1), peak, max(warmup - 1, 0))
    fall = ramp(peak, floor, decay, shape) if decay else constant(peak)
    return held(
        piecewise([(0, rise), (rise.total or 0, constant(peak)), (length - decay, fall)]), total
    )


def _peak(config: Config, query: Query) -> float:
    for key, name in _LISTED_RATES if query.base_lr() is None else ():
        groups = config.sections(key) if config.has(key) else []
        if (rate := agreed_rate({one.name(name): one.number(name) for one in groups})) is not None:
            return rate
    return query.peak(config, "optimizer.lr", REQUIRED if config.has("optim") else 8e-4)


def _recognises(config: Config) -> bool:
    return (
        config.has("optim.lr_scheduler", *(f"lr_scheduler.{key}" for key in _OWN_KEYS))
        or (config.has("lr_scheduler.warmup_steps") and config.has("training"))
        or (config.mentions("lr_scheduler", "job") and config.has("training.steps"))
        or (config.has(_FORMER_WARMUP) and config.has("training.steps", "model.flavor"))
    )


def _is_certain(config: Config) -> bool:
    own = (f"lr_scheduler.{key}" for key in _OWN_KEYS)
    return config.has("optim.lr_scheduler", *own, "model.flavor", "training.steps")


DIALECT = Dialect(recognises=_recognises, build=_build, is_certain=_is_certain)
