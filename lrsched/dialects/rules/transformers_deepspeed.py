"""The DeepSpeed config behind transformers' `deepspeed` argument.

Its scheduler replaces the Trainer's. The Trainer fills in the "auto" values, and refuses a number
in their place that disagrees with its arguments.
"""

from collections.abc import Mapping

from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.folder import Folder
from lrsched.dialects.reading.sources import data_file
from lrsched.dialects.reading.values import Unresolved, Words, nested
from lrsched.errors import ScheduleError, shown
from lrsched.numeric import scalars

_RATE = "optimizer.params.lr"
_LENGTH = "scheduler.params.total_num_steps"


def named_by(arguments: Config, folder: Folder) -> Config:
    """A run's DeepSpeed config. It is empty if the run has none."""
    given, data = arguments.peek("deepspeed"), {}
    given = given[0] if isinstance(given, Words) else given
    if isinstance(given, Mapping | Unresolved):
        data = arguments.value("deepspeed")
    elif given:
        try:
            data = nested(data_file(folder.file(str(given)), ".json"))
        except ScheduleError as error:
            raise ScheduleError(
                f"a scheduler in {shown(given)} would replace lr_scheduler_type, and that file "
                f"{error}; supply it, or leave deepspeed out if it has no scheduler"
            ) from None
    config = Config(data, "deepspeed")
    config.usage = arguments.usage
    config.section("scheduler")  # So that a misspelling of it is refused.
    config.refuse_misspelt()
    return config


def stated_total(config: Config) -> int | None:
    """`total_num_steps`, if it is a number. The Trainer runs only if it is the run's length."""
    written = config.peek(_LENGTH)
    return None if written in (None, "auto") else scalars.whole(config.name(_LENGTH), written, 1)


def fill_in(config: Config, rate: float, warmup: int, total: int | None) -> None:
    """Put the Trainer's values in place of "auto". A number there must equal them."""
    if config.has("optimizer") and not config.has(_RATE):
        raise ScheduleError(
            f"{config.name(_RATE)} is missing, so the optimizer's own default replaces "
            f'learning_rate={rate:g}; set it to "auto"'
        )
    for key, value, origin in (
        (_RATE, rate, "learning_rate"),
        ("scheduler.params.warmup_max_lr", rate, "learning_rate"),
        ("scheduler.params.warmup_num_steps", max(warmup, 1), "warmup_steps (at least 1)"),
        (_LENGTH, total, "the run's number of updates"),
    ):
        name, written = config.name(key), config.peek(key)
        if value is not None and written == "auto":
            config.override(key, value)
        elif None not in (value, written) and scalars.real(name, written) != value:
            raise ScheduleError(
                f"{name}={written} differs from {origin}, which is {value:.15g}, and "
                'transformers refuses that; set it to "auto", or make them equal'
            )
    config.override("optimizer", {"params": {"lr": rate}})
