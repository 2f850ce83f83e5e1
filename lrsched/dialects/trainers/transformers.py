"""transformers: `TrainingArguments`, as JSON, YAML or flags.

The warm-up rises from 0 and is part of `max_steps`; a run given in epochs needs `total`. A
`warmup_steps` below 1, or version 4's `warmup_ratio`, is a share of the run, rounded up. Floors
are applied as ratios, so they scale with `base_lr`. `constant` has no warm-up. A scheduler in
the `deepspeed` config replaces all of that. `schedule_free_adamw` and `schedule_free_sgd` also
take `warmup_steps` for a warm-up of their own, which multiplies the scheduler's rate.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from lrsched.builders.parts import constant, ramp, sequence
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.calls import invoke
from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.values import Unresolved
from lrsched.dialects.rules import transformers_deepspeed
from lrsched.dialects.rules import transformers_rules as rules
from lrsched.dialects.rules.ending import held
from lrsched.dialects.trainers.deepspeed import DIALECT as DEEPSPEED
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

# Under `attach`, `lr_scheduler_type` begins with this, and `lr_scheduler_kwargs` is our state.
OUR_TYPE = "lrsched"

_TYPES = (
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "warmup_stable_decay",
)
FLAGS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
    *("max_steps", "max_grad_norm", "optim", "optim_args", "deepspeed", "debug"),
)
_SECTIONS = ("training_args", "training_arguments")
_OWN_KEYS = ("lr_scheduler_type", "lr_scheduler_kwargs", "per_device_train_batch_size")
# Trainers built on this one add options of their own, such as `lr_scheduler` and `min_lr_ratio`.
_SCHEDULE_KEYS = r"^lr$|^lr_(sched|decay|warm)|^(num_)?warm_?up|min_lr|^max_train_steps$"
_DEFAULT_RATE = 5e-5
_IN_DEEPSPEED = {"cosine": "WarmupCosineLR", "constant_with_warmup": "WarmupLR"}
_OWN_SCRIPTS = (
    r"\brun_(clm|mlm|plm|fim|mae|mim|glue|xnli|ner|swag|clip|(seq2seq_)?qa(_beam_search)?"
    r"|summarization|translation|((audio|image)_)?classification|object_detection"
    r"|(semantic|instance)_segmentation|speech_recognition_(ctc(_adapter)?|seq2seq))\.py"
)


class CurveInputs(NamedTuple):
    """The settings that the arguments resolve to, from which `curve` builds the schedule."""

    kind: str
    base: float
    warmup: int
    length: Callable[[], int]  # It raises where the length is unknown, so ask only if need be.


def curve(config: Config, run: CurveInputs) -> Schedule:
    kind, base, warmup, run_length = run
    options = config.section("lr_scheduler_kwargs")
    if kind.startswith("constant"):
        return _constant(kind, options, base, warmup)
    if kind == "inverse_sqrt":
        return invoke(rules.inverse_sqrt, options, base=base, warmup=warmup)
    if kind == "warmup_stable_decay":
        return _stable_then_decay(options, base, warmup, run_length)
    return _decay(kind, config, base=base, warmup=warmup, total=run_length())


def _warmup(config: Config, run_length: Callable[[], int]) -> int:
    steps = config.number("warmup_steps", 0.0)
    ratio = config.share("warmup_ratio", 0.0)
    if steps and ratio and steps != ratio:
        warn(
            QuirkWarning,
            f"warmup_steps={steps:g} overrides warmup_ratio={ratio:g}; keep the one you mean",
        )
    if steps >= 1:
        return int(steps)
    share = steps or ratio
    return math.ceil(run_length() * share) if share else 0


def build(
    config: Config,
    query: Query,
    warmup_of: Callable[[Config, Callable[[], int]], int] = _warmup,
    curve: Callable[[Config, CurveInputs], Schedule] = curve,
    kind_key: str = "lr_scheduler_type",
) -> Schedule:
    """The schedule. A trainer that is built on this one may pass its own parts of it."""
    if config.has(*_SECTIONS) and not config.has(kind_key, *_OWN_KEYS):
        config = config.section(config.first(*_SECTIONS))
    deepspeed = transformers_deepspeed.named_by(config, query.folder)
    is_replaced = bool(deepspeed.section("scheduler").names())
    is_open = is_replaced and not config.has(kind_key)
    kind = "linear" if is_open else config.choice(kind_key, _TYPES, "linear")
    config.section("lr_scheduler_kwargs")  # Raises unless it is a mapping.
    base = query.peak(config, "learning_rate", _DEFAULT_RATE)
    total = stated_total(config, query) or transformers_deepspeed.stated_total(deepspeed)

    def run_length() -> int:
        return total or query.needed_total(
            f"{config.name('max_steps')} is not set, so the run's length depends on its data"
        )

    warmup = warmup_of(config, run_length)
    config.refuse_unread(_SCHEDULE_KEYS)
    has_rate = not isinstance(config.peek("learning_rate"), Unresolved | None)
    rate = config.number("learning_rate") if has_rate else base
    transformers_deepspeed.fill_in(deepspeed, rate, warmup, total)
    if is_replaced:
        schedule = DEEPSPEED.build(deepspeed, Query(total, query.base_lr(), "lr"))
        theirs = deepspeed.text("scheduler.type")
        # Saved arguments say "linear" whether or not anyone chose it.
        if kind != "linear" and _IN_DEEPSPEED.get(kind) != theirs:
            warn(
                QuirkWarning,
                f"DeepSpeed's {theirs} replaces lr_scheduler_type={kind!r}; remove the one that "
                "you do not mean",
            )
        return schedule
    own = config.number("warmup_steps", 0.0) if warms_up_itself(config.peek("optim")) else 0
    warmup = 0 if own and kind == "constant" else warmup
    schedule = curve(config, CurveInputs(kind, base, warmup, run_length))
    if own:
        schedule *= _optimizers_warmup(own, kind)
    if total and warmup > total and kind != "constant":
        warn(
            QuirkWarning, f"the warm-up of {warmup} updates outlasts the run of {total}; shorten it"
        )
    return held(schedule, total)


def warms_up_itself(optim: object) -> bool:
    return optim in ("schedule_free_adamw", "schedule_free_sgd")


def _optimizers_warmup(steps: float, kind: str) -> Schedule:
    """Update `k` gets the factor `(k + 1) / steps` while `k < steps`, even for a share."""
    if kind != "constant" or steps < 1:
        warn(
            QuirkWarning,
            f"the schedule-free optimizer takes warmup_steps={steps:g} as updates, for a warm-up "
            "on top of the scheduler's; use lr_scheduler_type='constant' and a whole number",
        )
    updates = math.ceil(steps)
    return sequence(ramp(1 / steps, (updates + 1) / steps, updates), constant(1))


def stated_total(config: Config, query: Query) -> int | None:
    stated = config.peek("max_steps")
    if isinstance(stated, Unresolved) or (stated is None and query.given_total()):
        return query.total(config, "max_steps")
    if config.signed("max_steps", -1) > 0:
        return query.agreed_total(config.count("max_steps"), config.name("max_steps"))
    return query.given_total()


def _constant(kind: str, options: Config, base: float, warmup: int) -> Schedule:
    if options.names():
        warn(
            QuirkWarning,
            f"{kind!r} ignores lr_scheduler_kwargs {shown(options.names())}; remove them",
        )
    if kind == "constant_with_warmup":
        return rules.constant_with_warmup(base, warmup)
    if warmup:
        warn(
            QuirkWarning,
            f"'constant' ignores the warm-up of {warmup} updates; use 'constant_with_warmup'",
        )
    return constant(base)


def _decay(kind: str, config: Config, **run: float) -> Schedule:
    options = config.section("lr_scheduler_kwargs")
    if kind == "linear":
        return invoke(rules.linear, options, **run)
    if kind == "cosine":
        return invoke(rules.cosine, options, **run, min_lr_rate=0.0)
    if kind == "cosine_with_restarts":
        return invoke(rules.cosine_with_restarts, options, **run)
    if kind == "polynomial":
        lr_init = config.number("learning_rate", run["base"])
        return invoke(rules.polynomial, options, **run, lr_init=lr_init)
    rule = rules.cosine if kind == "cosine_with_min_lr" else rules.cosine_one_ahead
    return invoke(rule, options, **run, min_lr_rate=_floor_ratio(config, options, run["base"]))


def _floor_ratio(config: Config, options: Config, base: float) -> float:
    floor, ratio = options.number("min_lr", None), options.number("min_lr_rate", None)
    if floor is None and ratio is not None:
        return ratio
    if floor is not None and ratio is None:
        return floor / config.number("learning_rate", base)
    raise ScheduleError(
        f"this type takes exactly one of {options.name('min_lr')} and "
        f"{options.name('min_lr_rate')}; set one"
    )


def _stable_then_decay(
    options: Config, base: float, warmup: int, run_length: Callable[[], int]
) -> Schedule:
    decay = options.read("num_decay_steps", scalars.exact_position)
    stable = options.read("num_stable_steps", scalars.exact, None)
    if stable is None:
        stable = run_length() - warmup - decay
    if stable < 0:
        warn(
            QuirkWarning,
            "the warm-up and num_decay_steps overlap, so the rate drops into the middle of the "
            "decay; shorten one of them",
        )
    return invoke(
        rules.warmup_stable_decay, options, base=base, warmup=warmup, stable=stable, decay=decay
    )


def _recognises(config: Config) -> bool:
    nested = [f"{section}.{key}" for section in _SECTIONS for key in _OWN_KEYS]
    if config.has("lr_warmup_steps"):  # diffusers' scripts borrow these names.
        return config.has("lr_scheduler_type")
    shared = config.has("learning_rate") and config.has("warmup_ratio", "warmup_steps")
    return config.has(*_OWN_KEYS, *nested) or (
        shared and config.has("max_steps", "num_train_epochs")
    )


DIALECT = Dialect(
    recognises=_recognises,
    build=build,
    # Every trainer that is built on this one has its keys, so only its own scripts tell.
    is_certain=lambda config: config.runs(_OWN_SCRIPTS),
    flags=FLAGS,
)
