"""The DeepSpeed config behind transformers' `deepspeed` argument.

Its scheduler replaces the Trainer's. The Trainer fills in the "auto" values, and refuses a number
in their place that disagrees with its arguments.
"""

from collections.abc import Mapping
from typing import Any

from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.folder import Folder
from lrsched.dialects.reading.sources import data_file
from lrsched.dialects.reading.values import Unresolved, Words, nested
from lrsched.errors import ScheduleError, shown, warn, within
from lrsched.ir.schedule import Schedule

_RATE = "optimizer.params.lr"
_LENGTH = "scheduler.params.total_num_steps"
_COUNTERPARTS = {"cosine": "WarmupCosineLR", "constant_with_warmup": "WarmupLR"}


class DeepSpeedConfig:
    """A run's DeepSpeed config. It is empty if the run has none."""

    def __init__(self, arguments: Config, folder: Folder) -> None:
        self._usage = arguments.usage
        given = arguments.peek("deepspeed")
        given = given[0] if isinstance(given, Words) else given
        self._place = given if isinstance(given, str) else arguments.name("deepspeed")
        self._config = Config({})
        if isinstance(given, Mapping | Unresolved):
            self._config = Config(arguments.value("deepspeed"))
        elif given:
            try:
                self._config = Config(nested(data_file(folder.file(str(given)), ".json")))
            except ScheduleError as error:
                raise ScheduleError(
                    f"a scheduler in {shown(given)} would replace lr_scheduler_type, and that file "
                    f"{error}; supply it, or leave deepspeed out if it has no scheduler"
                ) from None
        with within(self._place):
            self.has_scheduler = bool(self._config.section("scheduler").names())
            self._config.refuse_misspelt()

    def stated_total(self) -> int | None:
        """`total_num_steps`, if it is a number. The Trainer runs only if it is the run's length."""
        with within(self._place):
            return None if self._is_auto(_LENGTH) else self._config.count(_LENGTH, None, least=1)

    def check_rate(self, rate: float) -> None:
        with within(self._place):
            if self._config.has("optimizer") and not self._config.has(_RATE):
                raise ScheduleError(
                    f"{_RATE} is missing, so the optimizer's own default replaces "
                    f'learning_rate={rate:g}; set it to "auto"'
                )
            self._match(_RATE, rate, "learning_rate")

    def schedule(
        self,
        deepspeed: Dialect,
        kind: str,
        rate: float,
        warmup: int,
        total: int | None,
        base_lr: float | None,
    ) -> Schedule:
        with within(self._place):
            scheduler: dict[str, Any] = self._config.value("scheduler")
            self._config.section("scheduler.params")  # Raises unless it is a mapping.
            params = self._config.value("scheduler.params", {})
            for key, value, origin in (
                ("warmup_max_lr", rate, "learning_rate"),
                ("warmup_num_steps", max(warmup, 1), "warmup_steps (at least 1)"),
                ("total_num_steps", total, "the run's number of updates"),
            ):
                if value is not None and self._match(f"scheduler.params.{key}", value, origin):
                    params[key] = value
            filled = Config(
                {
                    "scheduler": {**scheduler, "params": params},
                    "optimizer": {"params": {"lr": rate}},
                }
            )
            schedule = deepspeed.build(filled, Query(total, base_lr, "lr"))
        self._usage.include("deepspeed", filled.usage)
        # Saved arguments say "linear" whether or not anyone chose it.
        if kind != "linear" and _COUNTERPARTS.get(kind) != scheduler["type"]:
            warn(
                f"the {scheduler['type']} of {self._place} replaces lr_scheduler_type={kind!r}; "
                "remove the one that you do not mean"
            )
        return schedule

    def _is_auto(self, key: str) -> bool:
        return bool(self._config.peek(key) == "auto")

    def _match(self, key: str, value: float, origin: str) -> bool:
        """Whether the key is to be filled in with `value`. A number there must equal it."""
        if self._is_auto(key):
            return True
        if (written := self._config.number(key, value)) != value:
            raise ScheduleError(
                f"{key}={written:.15g} differs from {origin}, which is {value:.15g}, and "
                'transformers refuses that; set it to "auto", or make them equal'
            )
        return False
