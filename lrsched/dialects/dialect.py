"""What a file in `trainers` defines, and what it is asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrsched import scalars, units
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.reading.values import Unresolved
from lrsched.errors import MissingTotalError, ScheduleError, shown, warn
from lrsched.ir.schedule import Schedule

_PASS_TOTAL = "pass total (--total), the run's number of updates"


class TotalConflictError(ScheduleError):
    """The caller's `total` is not the config's."""


class Request:
    """The caller's arguments to `from_config`. One that the dialect never asks for is an error."""

    def __init__(
        self, total: object, base_lr: object, hyperparam: str, folder: Path = Path()
    ) -> None:
        self.folder = folder  # The source's, in which the files that it names may be.
        self.hyperparam = hyperparam
        self._total = None if total is None else units.count("total", total, least=1)
        self._base_lr = None if base_lr is None else scalars.non_negative("base_lr", base_lr)
        self._asked: set[str] = set()

    def base_lr(self) -> float | None:
        """The base rate of the group that the caller wants, if one was given."""
        self._asked.add("base_lr")
        return self._base_lr

    def peak(self, config: Config, key: str, default: float = REQUIRED) -> float:
        """`base_lr` if it was given, or else the rate under `key`."""
        rate = self.base_lr()
        if rate is not None:
            config.ignore(key)
            return rate
        if config.has(key) or config.default(key, default) is REQUIRED:
            _require(config, key, "pass base_lr (--base-lr)")
        return config.number(key, default)

    def given_total(self) -> int | None:
        """`total`, if it was given: for a config that never states the run's length."""
        self._asked.add("total")
        return self._total

    def total(self, config: Config, key: str, default: int = REQUIRED) -> int:
        """The run's number of updates: under `key`, or else the caller's, or else the default."""
        given, value = self.given_total(), config.peek(key)
        if given is not None and (value is None or isinstance(value, Unresolved)):
            config.ignore(key)
            return given
        if value is not None or config.default(key, default) is REQUIRED:
            _require(config, key, _PASS_TOTAL, MissingTotalError)
        return self.agreed_total(config.count(key, default, least=1), config.name(key))

    def agreed_total(self, stated: int, origin: str) -> int:
        """The number of updates that follows from the keys in `origin`, if `total` agrees."""
        given = self.given_total()
        if given not in (None, stated):
            raise TotalConflictError(
                f"total={given} conflicts with the {stated} updates that follow from {origin}; "
                "leave total out, or change the config"
            )
        return stated

    def needed_total(self, why: str) -> int:
        """`total`, for a config that cannot tell it. `why` names the keys that fall short."""
        given = self.given_total()
        if given is None:
            raise MissingTotalError(f"{why}; {_PASS_TOTAL}")
        return given

    def refuse_unasked(self, trainer: str) -> None:
        for name, value in (("total", self._total), ("base_lr", self._base_lr)):
            if value is not None and name not in self._asked:
                raise ScheduleError(
                    f"{name}={value} has no meaning for the {self.hyperparam} of this {trainer} "
                    "config; leave it out"
                )


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One trainer's reading of its configs."""

    version: str
    """The release or commit whose behaviour `build` follows."""
    recognises: Callable[[Config], object]
    """Whether a config's keys, or the command that it `runs`, point to this trainer."""
    build: Callable[[Config, Request], Schedule]
    is_certain: Callable[[Config], object] = lambda _: True
    """Whether a recognised config can be no other trainer's. If not, defaults get a warning."""
    wins_over: tuple[str, ...] = ()
    """The trainers that recognise this one's configs too: its base, and any look-alike."""
    hyperparams: tuple[str, ...] = ("lr",)
    default_file: str | None = None
    """A config that a command may name without its being at hand, as `build` knows its values."""


def derived(
    base: Callable[[Config, Request], Schedule],
    *,
    defaults: Mapping[str, Any] | None = None,
    aliases: Mapping[str, Sequence[str]] | None = None,
    ignored: Sequence[str] = (),
) -> Callable[[Config, Request], Schedule]:
    """The `build` of a trainer that hands its settings to another one's, `base`.

    Both mappings go by the base's keys. A default may be `REQUIRED`, or a function of the config.
    An alias lists the trainer's own keys, of which the first that is filled counts. `ignored` are
    keys that look like schedule options and leave the main group's rate alone.
    """

    def build(config: Config, request: Request) -> Schedule:
        config.ignore(*ignored)
        for key, places in (aliases or {}).items():
            config.alias(key, *places)
        for key, default in (defaults or {}).items():
            config.set_default(key, default)
        return base(config, request)

    return build


def not_replayed(cause: str) -> ScheduleError:
    """The error for something that changes the rates in a way that the dialect does not follow."""
    return ScheduleError(
        f"{cause}, which is not replayed; find the schedule in the run's log with `lrsched "
        "recover`, or tabulate its rates with from_callable"
    )


def refuse_switch(config: Config, *keys: str) -> None:
    """For such options, unless they are off."""
    for key in keys:
        value = config.peek(key)
        if shown(value).strip("'").lower() not in ("none", "false", "0", "", "[]"):
            raise not_replayed(f"{config.name(key)}={shown(value)} shapes the rates in its own way")


def first_group(key: str, values: Sequence[float]) -> float:
    """The first group's entry of a list over groups, with a warning if the others differ."""
    if len(set(values)) > 1:
        warn(
            f"{key} differs between the groups ({shown(values)}), and this is the first one's "
            "schedule; pass base_lr (--base-lr) to choose"
        )
    return values[0]


def _require(
    config: Config, key: str, repair: str, error: type[ScheduleError] = ScheduleError
) -> None:
    value = config.peek(key)
    if value is None or isinstance(value, Unresolved):
        reason = "is missing" if value is None else value.reason
        raise error(f"{config.name(key)} {reason}; write its value in the config, or {repair}")
