"""One line in a trainer. Each trainer's module is imported only when it is met."""

import importlib
from typing import TYPE_CHECKING, Any

from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule

if TYPE_CHECKING:
    from lrsched.backends.keras import KerasSchedule
    from lrsched.backends.optax.schedule import Precision
    from lrsched.backends.torch.from_recipe import ScheduleLike

# Each is a package with a class called Trainer, and a module here.
_TRAINERS = ("transformers", "lightning", "pytorch_lightning")


def attach(trainer: Any, schedule: "ScheduleLike", **arguments: Any) -> None:
    """Have a trainer follow this schedule, one step per update. Call it before `train` or `fit`.

    The trainer builds the optimizer as usual. It also supplies the run's length and sizes, so a
    recipe needs no `total`, and "1 epoch" is a length. Without a `peak`, each group peaks at its
    own rate. A checkpoint that was saved with a stock scheduler is taken over at the trainer's
    count of updates, unless the rate would jump there.

    Args:
        trainer: transformers' Trainer, one that is built on it such as TRL's, or Lightning's.
        schedule: A recipe's name, a mapping, a file or a schedule, as for `get_scheduler`.
        arguments: The recipe's; `scale`, `clock`, `allow_change` and `plateau` as in `to_torch`;
            `metric`, the name of the evaluations' value that `plateau` watches; and
            `num_training_steps`, which replaces the trainer's length.
    """
    for kind in type(trainer).__mro__:
        package = kind.__module__.partition(".")[0]
        if kind.__name__ == "Trainer" and package in _TRAINERS:
            importlib.import_module(f"{__name__}.{package}").attach(trainer, schedule, arguments)
            return
    raise ScheduleError(
        f"trainer={shown(trainer)} is not a Trainer of transformers or Lightning; call "
        "attach(trainer, schedule) with one. For your own loop, use get_scheduler"
    )


# Here and not in its back end, because importing Keras fixes the framework that Keras runs on.
def to_keras(schedule: Schedule, *, precision: "Precision" = "auto") -> "KerasSchedule":
    """A Keras 3 `LearningRateSchedule` under which update `k` applies `schedule(k)`.

    It runs on Keras' JAX and torch back ends, and is saved with the model. Unlike Keras' own
    schedules, it counts updates and not batches under `gradient_accumulation_steps`.

    Args:
        precision: As in `to_optax`. Only the JAX back end uses it.
    """
    from lrsched.backends.keras import KerasSchedule

    return KerasSchedule(schedule, precision)
