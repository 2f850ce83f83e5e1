"""nanotron: `optimizer.learning_rate_scheduler` and `tokens.train_steps`.

Warm-up, an optional plateau, a decay, then the floor. The floor is absolute and shared by all
groups, and by default it is `learning_rate` itself. `base_lr` gives a µP group's schedule.
"""

from lrsched.builders.parts import constant, piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import Config
from lrsched.dialects.rules.curves import not_before
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, warn
from lrsched.ir.schedule import Schedule

_SECTIONS = ("optimizer.learning_rate_scheduler", "learning_rate_scheduler")


def _build(config: Config, query: Query) -> Schedule:
    options = config.section(config.first(*_SECTIONS)) if config.has(*_SECTIONS) else config
    total = query.total(config, "tokens.train_steps")
    peak = query.peak(options, "learning_rate")
    warmup = options.count("lr_warmup_steps", 0)
    warmup_style = options.choice("lr_warmup_style", ("linear", "constant"))
    shape = options.choice("lr_decay_style", ("linear", "cosine", "1-sqrt"), "linear")
    delay = options.count("lr_decay_starting_step", None)
    length = options.count("lr_decay_steps", total - warmup - (delay or 0))
    floor = options.number("min_decay_lr", None)
    options.refuse_unread()

    if warmup == 0 and length == 0:
        warn(
            QuirkWarning,
            "with no warm-up and no decay steps, nanotron applies the square of the rate, "
            f"{peak * peak:g}; set lr_decay_steps above 0",
        )
        return constant(peak * peak, total)
    if floor is None:
        floor = options.number("learning_rate")
        if options.has("lr_decay_style", "lr_decay_steps", "lr_decay_starting_step"):
            warn(
                QuirkWarning,
                "min_decay_lr is not set, so nanotron takes learning_rate as the floor and "
                "the rate does not decay; set min_decay_lr",
            )
    elif delay is not None and warmup and floor != peak and not options.has("lr_decay_steps"):
        warn(
            QuirkWarning,
            f"nanotron takes lr_warmup_steps={warmup} off a delayed decay, so the decay ends at "
            f"update {max(total - warmup, delay)} of {total}; set "
            f"lr_decay_steps={max(total - delay, 0)}",
        )

    begin = warmup if delay is None else delay
    decay = ramp(peak, floor, max(length, 0), shape)
    if warmup_style == "linear":
        rise = ramp(0, peak, max(warmup, 1))
    else:
        rise = constant(options.number("learning_rate"))
    after = piecewise([(0, constant(peak)), (begin, decay)])
    # Update `warmup` still belongs to the warm-up, which shows only where the two disagree on it.
    handover = warmup if rise(warmup) == after(warmup) else warmup + 1
    placed = [(0, rise), (handover, constant(peak)), not_before(handover, begin, decay)]
    return held(piecewise(placed), total)


DIALECT = Dialect(
    recognises=lambda config: config.has(*_SECTIONS, "min_decay_lr"),
    build=_build,
)
