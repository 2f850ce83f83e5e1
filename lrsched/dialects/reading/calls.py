"""Calls written as data: a mapping that names a class or function, and holds its arguments.

The name is only ever looked up in a dialect's own table. Nothing it names is imported.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from lrsched.dialects.reading.config import REQUIRED, Config, one_of
from lrsched.errors import ScheduleError, within

T = TypeVar("T")

_NAME_KEYS = ("_target_", "class_path", "_component_", "type", "name")
_ARGUMENT_KEYS = ("init_args", "params", "kwargs", "args")
_HYDRA_KEYS = ("_partial_", "_convert_", "_recursive_")
_SECTIONS = ("scheduler", "lr_scheduler", "schedule", "lr_schedule")


class Library(NamedTuple):
    """The names that a dialect knows, and where in a config to look for them."""

    modules: tuple[str, ...]
    names: Collection[str]
    plateau: str  # The name of its rule for metrics, which is recognised in order to be refused.
    more_places: tuple[str, ...] = ()

    def recognises(self, config: Config) -> bool:
        return bool(self._places_naming_us(config))

    def find(self, config: Config) -> Config:
        """The one mapping of a whole config that names the schedule."""
        places = self._places_naming_us(config) or self._named_places(config)[:1]
        if not places:
            raise ScheduleError(
                f"the config names no schedule; add a key such as type: {next(iter(self.names))}, "
                f"at the top or under {' or '.join(_SECTIONS)}"
            )
        if len(places) > 1:
            raise ScheduleError(
                f"{' and '.join(place or 'the top level' for place in places)} each name a "
                "schedule; keep one"
            )
        return config.section(places[0]) if places[0] else config

    def call(self, holder: Config) -> tuple[str, Config]:
        """The name in `holder`, and the arguments, which may be in it or under it."""
        key = holder.first(*_NAME_KEYS)
        if not holder.has(key):
            raise ScheduleError(f"{holder.name('type')} is missing; name the schedule there")
        written = holder.text(key)
        name = one_of(holder.name(key), self._short(written), self.names)
        holder.ignore("name", *_HYDRA_KEYS)
        nested = holder.first(*_ARGUMENT_KEYS)
        return name, holder.section(nested) if holder.has(nested) else holder

    def _short(self, written: str) -> str:
        """The name without this library's module. Another package's namesake keeps its path."""
        module, _, name = written.rpartition(".")
        return name if module in self.modules else written

    def _named_places(self, config: Config) -> list[str]:
        inside = [f"{outer}.{key}" for outer in ("model", "optimizer") for key in _SECTIONS]
        places = (*_SECTIONS, "lr_scheduler.scheduler", *inside, *self.more_places, "")
        return [place for place in places if _written_name(config, place)]

    def _places_naming_us(self, config: Config) -> list[str]:
        places, names = self._named_places(config), (*self.names, self.plateau)
        return [at for at in places if self._short(_written_name(config, at)) in names]


def invoke(function: Callable[..., T], arguments: Config, **given: object) -> T:
    """Call one of our own functions with the rest of its arguments from a config.

    Its signature says which are understood and which are required; any other is an error.
    """
    parameters = inspect.signature(function).parameters
    wanted = [parameter for name, parameter in parameters.items() if name not in given]
    # A misspelt key is reported as such, and not as the missing one that it was meant to be.
    arguments.ignore(*(parameter.name for parameter in wanted))
    arguments.refuse_unread()
    for parameter in wanted:
        name, default = parameter.name, parameter.default
        if isinstance(default, bool):
            given[name] = arguments.flag(name, default)
        else:
            given[name] = arguments.value(name, REQUIRED if default is parameter.empty else default)
    with within(arguments.path or None):
        return function(**given)


def stated_rate(config: Config, keys: Collection[str]) -> float | None:
    """The base rate, from whichever of the keys the config has."""
    return agreed_rate({config.name(key): config.number(key) for key in keys if config.has(key)})


def agreed_rate(rates: Mapping[str, float]) -> float | None:
    """The one rate that all of these keys hold. Where groups differ, the caller must choose."""
    keys = {rate: key for key, rate in rates.items()}
    if len(keys) > 1:
        listed = " and ".join(f"{keys[rate]}={rate!r}" for rate in list(keys)[:4])
        raise ScheduleError(
            f"{listed} disagree on the base rate; pass the rate of the group that you want as "
            "base_lr (--base-lr)"
        )
    return next(iter(keys), None)


def rate_keys(*names: str) -> list[str]:
    """Where an optimizer's rate is written, if it goes by one of these names."""
    optimizers = ("optimizer.", "model.optimizer.")
    nested = [f"{optimizer}{key}." for optimizer in optimizers for key in _ARGUMENT_KEYS]
    return [f"{prefix}{name}" for prefix in ("", *optimizers, *nested) for name in names]


def _written_name(config: Config, place: str) -> str:
    names = (config.peek(f"{place}.{key}" if place else key) for key in _NAME_KEYS)
    return next((name for name in names if isinstance(name, str)), "")
