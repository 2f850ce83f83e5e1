"""The length of a Lightning run. It can only be estimated, so it is checked as the run goes."""

import math
from dataclasses import replace
from typing import Any

from lrsched.backends.torch.from_recipe import Order
from lrsched.errors import ScheduleError, warn
from lrsched.open_recipe import Run
from lrsched.units import Sizes

_NO_LENGTH = "set the trainer's max_steps, or give the recipe a total"


class Forecast:
    """The run's estimated length and sizes.

    The estimate assumes that all epochs are alike, and that each optimizer steps once per update.
    """

    def __init__(self, trainer: Any, order: Order, gave_the_position: bool) -> None:
        self._order, self._gave_the_position = order, gave_the_position
        self._optimizers = len(trainer.optimizers)
        self.run = _run(trainer, self._optimizers, trainer.num_training_batches)
        self._checked: set[tuple[float, ...]] = set()
        self._told = False

    def check(self, trainer: Any, steps: int, batches: float) -> None:
        """Warn if the real pace gives another schedule or position than the estimate did.

        The pace is `steps` optimizer steps per update, and `batches` batches per epoch.
        """
        pace = (steps, batches, trainer.accumulate_grad_batches)
        if self._told or pace in self._checked:
            return
        self._checked.add(pace)
        found = _run(trainer, steps, batches) if steps else Run()
        miscounted = self._gave_the_position and steps != self._optimizers
        if miscounted or self._schedules(found) != self._schedules(self.run):
            self._told = True
            cause = (
                f"a batch has made {steps} optimizer steps, where one for each of the "
                f"{self._optimizers} optimizers was assumed"
                if steps != self._optimizers
                else f"an epoch now has {found.sizes.updates_per_epoch} updates"
            )
            if miscounted:
                warn(
                    f"{cause}, so the schedule's position may be wrong. It was taken from "
                    "global_step, which counts each optimizer's steps; correct it with the "
                    "scheduler's seek(k)"
                )
            else:
                warn(
                    f"{cause}, so the schedule's length of {self.run.total} updates may be wrong. "
                    "Pass attach num_training_steps, and for lengths in epochs, "
                    "sizes={'updates_per_epoch': ...}"
                )

    def _schedules(self, run: Run) -> object:
        try:
            return self._order.probe(run)
        except ScheduleError:
            return None


def _run(trainer: Any, steps_per_update: int, batches: float) -> Run:
    """The run's length and sizes at this pace.

    Lightning's `estimated_stepping_batches` will not do: it overlooks that `max_steps` counts the
    steps of each optimizer separately.
    """
    limits, sizes = [], Sizes(samples_per_update=_samples_per_update(trainer))
    if trainer.max_steps > 0:
        limits.append(math.ceil(trainer.max_steps / steps_per_update))
    if 0 < batches < math.inf:
        per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        sizes = replace(sizes, updates_per_epoch=per_epoch)
        if trainer.max_epochs != -1:
            limits.append(per_epoch * max(trainer.max_epochs, 1))
    return Run(min(limits, default=None), sizes, repair=_NO_LENGTH)


def _samples_per_update(trainer: Any) -> int | None:
    batch_size = getattr(trainer.train_dataloader, "batch_size", None)
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    return batch_size * trainer.accumulate_grad_batches * replicas if batch_size else None
