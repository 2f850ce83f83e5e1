"""`attach` and `to_keras`. A trainer's module is imported only when that trainer is met."""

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
    """Have a trainer follow a schedule, one step per update. Call it before `train` or `fit`.

    The trainer builds the optimizer, saves and resumes as usual. A checkpoint that was saved with
    a stock scheduler is taken over at the trainer's count of updates. If the rate would jump there,
    that is an error, unless you pass `allow_change=True`. So is a resume that restores neither a
    scheduler nor the optimizer's rates.

    The recipe may leave out two arguments. One that is None counts as left out, and a recipe that
    is nested in another can leave out neither.

    - Without a `total`, the recipe takes the length of the trainer's run. In a recipe that has no
      such argument, as `inverse_sqrt` has none, a length such as `"3%"` is a share of the run.
    - Without a `peak`, each group peaks at its own rate, such as Trainer's `learning_rate`.
      `end="10%"` is then a floor for each group, and `end=1e-5` is one for all. `get_scheduler`
      has the rules for such floors and for timm's `lr_scale`, which hold here too.

    In place of a recipe, name an edit of the checkpoint that the trainer resumes from. The same
    call on a later checkpoint of that branch goes on with the edit.

    - `attach(trainer, "cooldown", steps=500)` cools down from there, and then the trainer stops and
      saves. It also takes `shape`, `end` and a later `at`.
    - `attach(trainer, "extend")` moves the schedule's end to the trainer's new length.

    Args:
        trainer: transformers' `Trainer`, a subclass such as TRL's, or Lightning's `Trainer`. It
            must have no scheduler of yours, so have `configure_optimizers` return only the
            optimizers, and leave the `scheduler` section out of a DeepSpeed config. In
            transformers, the schedule replaces `lr_scheduler_type`, and a recipe without a `warmup`
            takes `warmup_steps`.
        schedule: What the groups follow, as for `get_scheduler`. It is a recipe's name such as
            `"wsd"`, a mapping with the recipe's `type` and arguments, the path of a schedule file,
            or anything that `to_torch` takes, with those in place of schedules.
        **arguments: The recipe's arguments, such as `warmup="1 epoch"`, which replace those of a
            mapping or file. They need `schedule` to be one recipe. There is no `position` or
            `last_epoch`, as the trainer knows where the run is. These options go with any form of
            `schedule`:

            - `num_training_steps` is the number of updates in the run, warm-up included, and
              replaces the trainer's length. A schedule whose total is not the run's length gets a
              warning. A run that turns out to have another length is saved, and raises an error.
            - `sizes` is a `Sizes`, or a mapping with its keys. What it gives replaces the
              trainer's own sizes. The trainer knows an epoch if the data has a length, and the
              samples in an update if it has a batch size. Lengths in tokens always need `sizes`.
            - `plateau` is a `Plateau`, or a mapping of its arguments, and `metric` names the value
              that it watches. That is a key of Trainer's evaluation, such as `"eval_loss"`, or a
              name that Lightning logs in validation or in `training_step`. Give both or neither.
              Trainer must then have an `eval_strategy`.
            - `scale`, `clock` and `allow_change` are as in `to_torch`. Without a `peak`, `scale`
              multiplies each group's own schedule, in place of `lr_scale`. `clock="calls"` is only
              for Lightning's manual optimization.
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
    """Make a Keras 3 `LearningRateSchedule` under which update `k` applies `float32(schedule(k))`.

    Pass the result as an optimizer's `learning_rate`. It runs on Keras' JAX and torch back ends,
    and is saved with the model. Import `lrsched.backends.keras` before you load such a model.

    Args:
        schedule: One schedule, with its lengths in updates. Under `gradient_accumulation_steps`,
            Keras' own schedules count batches and this one does not, so do not multiply the
            lengths.
        precision: As in `to_optax`. Only the JAX back end uses it.

    Returns:
        A `KerasSchedule`.

    Raises:
        ScheduleError: Keras runs on another back end, such as TensorFlow. Set `KERAS_BACKEND` to
            `jax` or `torch` before Keras is imported.
    """
    from lrsched.backends.keras import KerasSchedule

    return KerasSchedule(schedule, precision)
