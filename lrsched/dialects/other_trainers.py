"""The checks that keep an unknown trainer's config from being read as a known one's.

Many trainers borrow another's keys. Such a config imports without a fault, and the known trainer's
defaults fill in whatever it spells differently, so the schedule is plausible and wrong. So after
the schedule is built, what was assumed is compared with what went unread.
"""

import re

from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.spelling import is_rate_key, may_be_rate_key, synonyms
from lrsched.errors import ScheduleError, shown

# Trainers that are known not to be supported, with the keys and the commands that tell them.
_UNSUPPORTED = {
    "NeMo": (("model.optim.sched", "optim.sched", "exp_manager"), None),
    "fairseq": (("optimization.max_update", "max_update"), r"\bfairseq-(hydra-)?train"),
    "open_clip": ((), r"\bopen_clip_train\b"),
    "ultralytics": (("lr0", "lrf"), None),
    "lerobot": (("policy.optimizer_lr",), r"\blerobot[-./]"),
    "SimpleTuner": (("data_backend_config",), None),  # diffusers' keys, with other curves.
    "mmengine": (("param_scheduler", "optim_wrapper"), None),
}
WITHOUT_A_DIALECT = (
    "write its schedule with a recipe such as warmup_cosine, or find it in a log by "
    "`lrsched recover LOG`"
)
# Settings that are part of the shape, unless they are 0.
_SHAPING = re.compile(
    r"(lr_)?warmup(?!_type)|min_lr|learning_rate_final|(decay_)?(epochs|milestones)|lr_cycle_decay"
)
_FLOORS_AND_WARMUPS = ("lr_end", *synonyms("min_lr"), *synonyms("warmup"), *synonyms("warmup_pct"))
_NO_AMOUNT = re.compile(r"'?([A-Za-z_]*|0|0\.0)'?")  # As in `scale_lr: true` and `lr: auto`.


def refuse_unsupported(config: Config) -> None:
    for name, (keys, command) in _UNSUPPORTED.items():
        if config.has(*keys) or (command and config.runs(command)):
            raise ScheduleError(
                f"this is a config of {name}, which is not supported; {WITHOUT_A_DIALECT}"
            )


def refuse_guesses(config: Config, trainer: str, is_certain: bool, is_named: bool) -> None:
    """Raise for an unread rate, floor or warm-up, and for defaults that may be another's."""
    read = [key.rpartition(".") for key in config.usage.read]
    sections = {section for section, _, _ in read}
    has_shape = any(name in synonyms("scheduler") for _, _, name in read)
    peaks, shapes = [], []
    for key, value in config.usage.assumed.items():
        if is_rate_key(name := key.rpartition(".")[2]):
            peaks.append(f"{key}={shown(value)}")
        elif (value and _SHAPING.match(name)) or (name in synonyms("scheduler") and not has_shape):
            shapes.append(f"{key}={shown(value)}")
    for key, value in config.unread_values() if peaks or not is_certain else ():
        section, _, name = key.rpartition(".")
        is_near = section in sections or re.search("sched|optim", section)
        is_shaping = not is_certain and is_near and name in _FLOORS_AND_WARMUPS
        is_rate = peaks and may_be_rate_key(name)
        if (is_shaping or is_rate) and not _NO_AMOUNT.fullmatch(shown(value)):
            instead = f", which would take its default {peaks[0]}" if peaks else ""
            raise ScheduleError(
                f"{key[-200:]}={shown(value)} is not read by {trainer}{instead}. If the run is "
                f"{trainer}'s, give what it applied under {trainer}'s own keys only. For any "
                f"other trainer, {WITHOUT_A_DIALECT}"
            )
    if (peaks or shapes) and not (is_certain or is_named):
        raise ScheduleError(
            f"these could be {trainer}'s keys, but other trainers use them too, and may not share "
            f"its default {' and '.join(peaks + shapes)}; write the run's values in the config, "
            f"or, if it is plain {trainer}, pass trainer={trainer!r} (--trainer)"
        )
