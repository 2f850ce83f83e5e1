"""kohya's sd-scripts: flags, or a TOML file whose sections are only headings.

The formulas are transformers', and the rate is the U-Net's. Accelerate steps the scheduler once per
process. The scripts multiply the run's length to match, but not a warm-up or a decay that is given
in steps, so those shrink with `num_processes`.
"""

import re
from collections.abc import Callable, Mapping

from lrsched.dialects.dialect import Dialect, Query, refuse_switch
from lrsched.dialects.reading.calls import agreed_rate
from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.flags import BASE_FILE
from lrsched.dialects.reading.values import Unresolved
from lrsched.dialects.rules import transformers_rules as rules
from lrsched.dialects.rules.ending import held
from lrsched.errors import ScheduleError
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

_OPEN_ENDED = ("constant", "constant_with_warmup", "inverse_sqrt")
_DECAYS = ("linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "polynomial")
_TYPES = (*_OPEN_ENDED, *_DECAYS, "warmup_stable_decay")
_STEPS = "max_train_steps"
_OWN_KEYS = ("network_module", "save_model_as", "lr_scheduler_num_cycles", "unet_lr")
_SCRIPTS = r"(train_network|train_db|\b(sdxl|flux|sd3|lumina|anima)_train\w*)\.py"
_FLAGS = (
    "learning_rate unet_lr text_encoder_lr max_train_steps max_train_epochs optimizer_type "
    "optimizer_args lr_scheduler lr_scheduler_type lr_scheduler_args lr_scheduler_num_cycles "
    "lr_scheduler_power lr_scheduler_timescale lr_scheduler_min_lr_ratio lr_warmup_steps "
    "lr_decay_steps network_train_unet_only network_train_text_encoder_only text_encoder"
)
_MOST_OPTIONS = 500  # More than sd-scripts has, and few enough to search in anyone's config.
_TEXT_ENCODER_RATES = ("text_encoder_lr", "learning_rate_te", "learning_rate_te1")
_GROUP_RATES = re.compile(r"learning_rate(_te\d?)?|(text_encoder|block|control_net|llm_adapter)_lr")


def _flattened(config: Config) -> Config:
    """Merge the sections into one mapping. Flags win over the file, and sections over its top."""
    top = {name: config.peek(name) for name in config.names()}
    sections = [top.pop(name) for name in list(top) if isinstance(top[name], Mapping)]
    inner: dict[str, object] = {}
    for key, value in (item for section in sections for item in section.items()):
        # sd-scripts takes the last, but such a file is more likely another tool's list of choices.
        agrees = inner.get(key, value) == value
        inner[key] = value if agrees else Unresolved("differs between the sections, so keep one")
    flat = Config(inner | top if config.has(BASE_FILE) else top | inner)
    flat.usage = config.usage
    return flat


def _build(source: Config, query: Query) -> Schedule:
    config = _flattened(source)
    _refuse_other_schedulers(config)
    if source.runs(_SCRIPTS) and not source.runs("train_network"):
        config.override("unet_lr", None)  # Only the scripts that train a network read it.
    base = _base_rate(config, query)
    kind = config.choice("lr_scheduler", _TYPES, "constant")
    processes = config.count("num_processes", 1, least=1)
    total = query.given_total()
    if not config.has("max_train_epochs") and (config.has(_STEPS) or _is_certain(source)):
        total = query.total(config, _STEPS, 1600)

    def run_length() -> int:
        why = f"{_STEPS} is missing, or overridden by max_train_epochs"
        return processes * (total or query.needed_total(why))

    schedule = _curve(config, kind, base, run_length)
    config.ignore("lr_decay_steps", "lr_scheduler_power", "lr_scheduler_timescale")
    config.refuse_unread("^lr_|^warmup|^min_lr")
    config.refuse_misspelt()
    schedule = schedule if processes == 1 else nodes.Clock(schedule, scale=processes)
    return held(schedule, total)


def _curve(config: Config, kind: str, base: float, run_length: Callable[[], int]) -> Schedule:
    warmup = _steps(config, "lr_warmup_steps", run_length)
    cycles = config.count("lr_scheduler_num_cycles", 1)
    floor = config.number("lr_scheduler_min_lr_ratio", 0.0)
    if kind == "constant" and warmup:
        raise ScheduleError(
            "sd-scripts refuses lr_warmup_steps with lr_scheduler='constant'; "
            "use 'constant_with_warmup'"
        )
    if kind == "inverse_sqrt":
        return rules.inverse_sqrt(base, warmup, config.count("lr_scheduler_timescale", None))
    if kind in _OPEN_ENDED:
        return rules.constant_with_warmup(base, warmup)
    total = run_length()
    if kind == "polynomial":
        rate, power = config.number("learning_rate", 2e-6), config.number("lr_scheduler_power", 1)
        return rules.polynomial(base, warmup, total, rate, power=power)
    if kind == "cosine_with_restarts":
        return rules.cosine_with_restarts(base, warmup, total, cycles)
    if kind == "cosine_with_min_lr":
        return rules.cosine(base, warmup, total, cycles / 2, floor)
    if kind == "warmup_stable_decay":
        decay = _steps(config, "lr_decay_steps", run_length)
        return rules.warmup_stable_decay(
            base, warmup, total - warmup - decay, decay, min_lr_ratio=floor, num_cycles=cycles / 2
        )
    return (rules.linear if kind == "linear" else rules.cosine)(base, warmup, total)


def _steps(config: Config, key: str, run_length: Callable[[], int]) -> int:
    """A float in the file is a share of the run, and so is a flag below 1 or with a `%`."""
    value = config.read(key, lambda _, value: value, 0)
    if isinstance(value, str) and value.endswith("%"):
        value = scalars.real(key, value[:-1]) / 100
    if (amount := scalars.non_negative(key, value)) < 1 or isinstance(value, float):
        return int(amount * run_length()) if amount else 0
    if not config.has("num_processes"):
        raise ScheduleError(
            f"{key}={amount:g} is shared out among the GPUs; write their number in num_processes"
        )
    return scalars.whole(key, value)


def _base_rate(config: Config, query: Query) -> float:
    groups = list(filter(_GROUP_RATES.fullmatch, config.names()))
    config.ignore("unet_lr", *groups)
    key = "unet_lr" if config.has("unet_lr") else "learning_rate"
    if config.flag("network_train_text_encoder_only") or config.peek(key) in (0, "0"):
        key = config.first(*_TEXT_ENCODER_RATES, "learning_rate")
    peak = query.peak(config, key, 2e-6)
    if query.base_lr() is None and not config.flag("network_train_unet_only"):
        # Where both parts have a rate of their own, no group falls back on `learning_rate`.
        unused = "learning_rate" if config.has("text_encoder_lr") else None
        for name in filter(config.has, sorted(set(groups) - {unused})):
            for text in ",".join(config.each(name, lambda _, value: str(value))).split(","):
                if rate := scalars.non_negative(name, text):  # A group at 0 is not trained.
                    agreed_rate({name: rate, key: peak})
    return peak


def _refuse_other_schedulers(config: Config) -> None:
    optimizer = config.text("optimizer_type", "AdamW")
    options = config.each("optimizer_args", lambda _, text: str(text).replace(" ", ""), [])
    # Adafactor makes its own rates, unless it is told not to.
    fixed = "relative_step=False" in options and "warmup_init=True" not in options
    refuse_switch(config, "lr_scheduler_type", "lr_scheduler_args")
    if re.search("schedulefree$" if fixed else "schedulefree$|^adafactor$", optimizer.lower()):
        refuse_switch(config, "optimizer_type")
    config.ignore("lr_scheduler_type", "lr_scheduler_args")


def _has(config: Config, *keys: str) -> bool:
    headings = ("", *(f"{name}." for name in config.headings()[:_MOST_OPTIONS]))
    return config.has(*(heading + key for heading in headings for key in keys))


def _is_certain(config: Config) -> object:
    own_optimizer = _has(config, "optimizer_type") and _has(config, "optimizer_args")
    return config.runs(_SCRIPTS) or _has(config, *_OWN_KEYS) or own_optimizer


def _recognises(config: Config) -> object:
    return _is_certain(config) or (
        _has(config, "pretrained_model_name_or_path", "optimizer_args")
        and _has(config, "dataset_config", "in_json", "max_train_epochs", "optimizer_type")
        and not config.has("per_device_train_batch_size", "max_steps", "num_train_epochs")
    )


DIALECT = Dialect(
    recognises=_recognises,
    build=_build,
    is_certain=_is_certain,
    wins_over=("diffusers", "transformers"),
    flags=_FLAGS.split(),
)
