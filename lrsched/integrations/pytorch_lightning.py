"""The callback for the package `pytorch_lightning`, which has a `Callback` class of its own."""

from pytorch_lightning import Callback

from lrsched.integrations.lightning_hooks import Hooks

__all__ = ["ScheduleCallback"]


class ScheduleCallback(Hooks, Callback):
    """The callback that `attach` adds to a trainer of the package `pytorch_lightning`.

    Name it in a LightningCLI config, or pass it in `callbacks`. `lrsched.attach` describes the
    arguments in full. Have `configure_optimizers` return only the optimizers.

    Args:
        schedule: A recipe's name, a mapping, a schedule file, or anything that `to_torch` takes.
        num_training_steps: The number of updates in the run, in place of the trainer's estimate.
        sizes: The sizes for lengths in epochs, samples or tokens, in place of the trainer's.
        scale: A factor on the rate for each group.
        clock: Whether the position counts real `"updates"`, or all `"calls"` of `step()`.
        allow_change: Whether to resume from a checkpoint that disagrees with the schedule.
        plateau: A rule that cuts the rate, or a mapping of its arguments. It needs `metric`.
        metric: The name under which validation logs the value that `plateau` watches.
        **arguments: The recipe's arguments. In a LightningCLI config, write them inside the
            mapping `schedule`, or under `dict_kwargs`.
    """


attach = ScheduleCallback._attach
