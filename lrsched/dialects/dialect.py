"""`Dialect`, which each file in `trainers` defines, and the `Query` that it answers.

Trainers differ in their keys, defaults and formulas, but `total` and `base_lr` should mean the same
for all of them. So a dialect only says which configs are its own and how a schedule follows from
one. It takes the run's length and the peak from a `Query`, which settles them between the config
and the caller's arguments in one place. The query remembers what was asked of it, so that an
argument which the dialect never used is an error and cannot be silently dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lrsched import units
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.reading.folder import Folder
from lrsched.dialects.reading.values import Unresolved
from lrsched.errors import MissingTotalError, ScheduleError, shown
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.steering import Steering

_PASS_TOTAL = "pass total (--total), the run's number of updates"


class TotalConflictError(ScheduleError):
    """The caller's `total` is not the config's."""


class Query:
    """The caller's arguments to `from_config`. One that the dialect never asks for is an error."""

    def __init__(
        self, total: object, base_lr: object, hyperparam: str, folder: Folder | None = None
    ) -> None:
        self.folder = folder or Folder()  # Where to look for the files that the source names.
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

    def group_entry(self, config: Config, key: str, by: str, default: float = REQUIRED) -> float:
        """An option that may list a value per group. `base_lr` is the group's entry of `by`."""
        if not config.has(key):
            return config.number(key, default)
        values = ours = config.each(key, scalars.non_negative)
        if len(set(values)) > 1:
            rates = config.each(by, scalars.non_negative, list[float]())
            pairs = zip(values, rates, strict=True) if len(rates) == len(values) else []
            ours = [value for value, rate in pairs if rate == self.base_lr()]
        if len(set(ours)) != 1:
            raise ScheduleError(
                f"{config.name(key)}={shown(values)} does not tell one value for the group; pass "
                f"its entry of {by} as base_lr (--base-lr), or write only that group's values"
            )
        return ours[0]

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
        """Raise for an argument that the caller gave and the dialect never asked for."""
        for name, value in (("total", self._total), ("base_lr", self._base_lr)):
            if value is not None and name not in self._asked:
                raise ScheduleError(
                    f"{name}={value} has no meaning for the {self.hyperparam} of this {trainer} "
                    "config; leave it out"
                )


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How to recognise one trainer's configs, and how to build a schedule from one."""

    recognises: Callable[[Config], object]
    """Whether a config's keys, or the command that it `runs`, point to this trainer."""
    build: Callable[[Config, Query], Schedule]
    """Composes the schedule that the trainer applies for a config."""
    is_certain: Callable[[Config], object] = lambda _: True
    """Whether a recognised config can be no other trainer's. If not, defaults are refused."""
    wins_over: tuple[str, ...] = ()
    """The trainers that recognise this one's configs too: its base, and any look-alike."""
    hyperparams: tuple[str, ...] = ("lr",)
    """The values of `hyperparam` that `build` understands."""
    stock_files: str = "(?!)"
    """Matches the configs whose values `build` knows, so that they need not be read."""
    flags: Sequence[str] = ()
    """If argparse reads its flags: those of the schedule, and others that begin alike."""


def not_replayed(cause: str) -> ScheduleError:
    """The error for something that changes the rates in a way that the dialect does not follow."""
    return ScheduleError(
        f"{cause}, which is not replayed; find the schedule in the run's log with `lrsched "
        "recover`, or tabulate its rates with from_callable"
    )


def refuse_switch(config: Config, *keys: str) -> None:
    """Raise `not_replayed` for any of these options that is switched on."""
    for key in keys:
        value = config.peek(key)
        if shown(value).strip("'").lower() not in ("none", "false", "0", "", "[]"):
            raise not_replayed(f"{config.name(key)}={shown(value)} shapes the rates in its own way")


def refuse_resume(config: Config, key: str, at_the_start: int) -> None:
    """Raise for an option that starts the run in the middle of its schedule."""
    if (value := config.signed(key, at_the_start)) != at_the_start:
        raise ScheduleError(
            f"{config.name(key)}={value:.15g} resumes a run, and an import begins at update 0; "
            "remove it, and seek when you resume"
        )


def refuse_rescaled(steering: Steering) -> None:
    """Raise for a run whose rate was cut. Its state holds only the product of the cuts."""
    for multiplier in {steering.multiplier, steering.last} - {1}:
        raise ScheduleError(
            f"the run's rate has been rescaled by {multiplier:g}, and its state does not say at "
            "which updates. For the schedule without the cuts, give the scheduler's state to "
            "lrsched.from_state, or import a checkpoint from before them"
        )


def _require(
    config: Config, key: str, repair: str, error: type[ScheduleError] = ScheduleError
) -> None:
    value = config.peek(key)
    if value is None or isinstance(value, Unresolved):
        reason = "is missing" if value is None else value.reason
        raise error(f"{config.name(key)} {reason}; write its value in the config, or {repair}")
