"""Checks that catch an unknown trainer's config being read as a known one's.

Many trainers borrow another's keys. Such a config imports without a fault, and the known trainer's
defaults fill in whatever it spells differently, so the schedule is plausible and wrong. These
checks run after the schedule is built, and compare what was assumed with what went unread. A
default is trusted only as far as the trainer is certain, and a default peak is never trusted while
the config holds a rate that nothing read.
"""

import re
from collections.abc import Mapping

from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.other_inputs import WITHOUT_A_DIALECT, unsupported_trainer
from lrsched.dialects.reading.spelling import (
    is_floor_or_warmup_key,
    is_rate_key,
    is_schedule_key,
    is_shape_key,
    may_be_rate_key,
)
from lrsched.dialects.reading.values import Unresolved
from lrsched.errors import ScheduleError, shown, warn

_OTHERWISE = f"For any other trainer, {WITHOUT_A_DIALECT}"
# Settings that are part of the shape, unless they are 0.
_SHAPING = re.compile(
    r"(lr_)?warmup(?!_type)|min_lr|learning_rate_final|(decay_)?(epochs|milestones)|lr_cycle_decay"
)


def refuse_unread_rate(config: Config, trainer: str) -> None:
    """Raise if the peak is a default while a rate stands unread anywhere in the config."""
    peaks = {key: value for key, value in _defaults(config).items() if is_rate_key(_last(key))}
    for key, value in config.unread_values() if peaks else ():
        if may_be_rate_key(_last(key)) and _is_amount(value):
            written = "" if isinstance(value, Unresolved) else f"={shown(value)}"
            raise ScheduleError(
                f"{key[-200:]}{written} is not read by {trainer}, which would take its default "
                f"{_listed(peaks)}. If the run is {trainer}'s, write its rate in "
                f"{next(iter(peaks))}. {_OTHERWISE}"
            )


def warn_of_inferred(config: Config, trainer: str) -> None:
    """Warn of a default peak or shape, for a trainer inferred from keys that others have too."""
    if defaults := _defaults(config):
        warn(
            f"the trainer is assumed to be {trainer}, from keys that others use too, so the run "
            f"gets its default {_listed(defaults)}. Another trainer's defaults may differ: write "
            f"the run's values in the config, or, if it is plain {trainer}, pass "
            f"trainer={trainer!r} (--trainer)"
        )


def warn_of_unread_shape(config: Config, trainer: str) -> None:
    """Warn of an unread floor or warm-up, which a trainer built on this one may have added."""
    beside = {key.rpartition(".")[0] for key in config.ledger.read}
    for key, value in config.unread_values():
        section, _, name = key.rpartition(".")
        if (
            section in beside
            and is_floor_or_warmup_key(name)
            and _is_amount(value)
            and value not in (0, "0")
        ):
            warn(
                f"{key}={shown(value)} is not read by {trainer}, so the result holds only if the "
                f"run ignored it too. {_OTHERWISE}"
            )


def warn_of_unsupported(config: Config, trainer: str) -> None:
    if name := unsupported_trainer(config):
        warn(
            f"this looks like a config of {name}, which is not supported, and is read as "
            f"{trainer}'s; check the result against the run's log"
        )


def warn_of_rival(trainer: str, rival: str) -> None:
    """Warn that the caller named one trainer, although the config is plainly another's."""
    warn(
        f"the config looks like {rival}'s, and has no key that is particular to {trainer}; "
        f"leave trainer (--trainer) out, unless the run is {trainer}'s"
    )


def warn_of_named(config: Config, trainer: str, closer: str | None) -> None:
    """Warn of unread keys and defaults, where the caller named a trainer that fits badly.

    `closer` is a more specific trainer that recognises the config, if there is one.
    """
    unread = [key for key, _ in config.unread_values()]
    related = [key[-80:] for key in unread if is_schedule_key(_last(key))]
    doubts = [f"{', '.join(related[:5])} went unread"] if related else []
    if unread and (defaults := _defaults(config)):
        doubts.append(f"it gets {trainer}'s default {_listed(defaults)}")
    elif unread and all(is_rate_key(_last(key)) for key in config.ledger.read):
        doubts.append("nothing was read but its rate")
    if not doubts:
        return
    sign = f"looks like {closer}'s" if closer else f"has no key that is particular to {trainer}"
    repair = "Otherwise leave trainer (--trainer) out" if closer else _OTHERWISE
    warn(
        f"the config {sign}, and {' and '.join(doubts)}; the result holds only if the run is "
        f"plain {trainer}. {repair}"
    )


def _defaults(config: Config) -> dict[str, object]:
    """The defaults that set the peak or the shape."""
    chosen = any(is_shape_key(_last(key)) for key in config.ledger.read)
    return {
        key: value
        for key, value in config.ledger.assumed.items()
        if is_rate_key(_last(key))
        or (is_shape_key(_last(key)) and not chosen)
        or (value and _SHAPING.match(_last(key)))
    }


def _last(path: str) -> str:
    return path.rpartition(".")[2]


def _listed(values: Mapping[str, object]) -> str:
    return " and ".join(f"{key}={shown(value)}" for key, value in values.items())


def _is_amount(value: object) -> bool:
    """Whether the value could be a number, unlike those of `scale_lr: true` or `lr: auto`."""
    return not re.fullmatch(r"'?[A-Za-z_]*'?", shown(value))
