"""The check that keeps an unknown trainer's config from being read as a known one's.

Many trainers borrow another's keys. Such a config imports without a fault, and the known trainer's
defaults fill in whatever it spells differently, so the schedule is plausible and wrong. So after
the schedule is built, what was assumed is compared with what went unread.
"""

import re

from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.other_inputs import WITHOUT_A_DIALECT
from lrsched.dialects.reading.spelling import is_rate_key, may_be_rate_key, synonyms
from lrsched.errors import ScheduleError, shown

# Settings that are part of the shape, unless they are 0.
_SHAPING = re.compile(
    r"(lr_)?warmup(?!_type)|min_lr|learning_rate_final|(decay_)?(epochs|milestones)|lr_cycle_decay"
)
_FLOORS_AND_WARMUPS = ("lr_end", *synonyms("min_lr"), *synonyms("warmup"), *synonyms("warmup_pct"))
_NO_AMOUNT = re.compile(r"'?([A-Za-z_]*|0|0\.0)'?")  # As in `scale_lr: true` and `lr: auto`.


def refuse_doubts(config: Config, trainer: str, is_certain: bool, is_named: bool) -> None:
    """Raise for an unread rate, floor or warm-up, and for defaults that may be another's."""
    read = [key.rpartition(".") for key in config.ledger.read]
    sections = {section for section, _, _ in read}
    has_shape = any(name in synonyms("scheduler") for _, _, name in read)
    peaks, shapes = [], []
    for key, value in config.ledger.assumed.items():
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
