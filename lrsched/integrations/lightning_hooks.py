"""`attach` for Lightning, under both of its package names.

The scheduler is built at `on_fit_start`, when the optimizers exist and still show the rates that
they were built with. It joins Lightning's own list, so Lightning saves and loads it. Under
automatic optimization Lightning also steps it, and under manual optimization these hooks do.
"""

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrsched.backends.torch import stock
from lrsched.backends.torch.from_recipe import ScheduleLike
from lrsched.errors import ScheduleError, warn
from lrsched.integrations.attached import LENGTH_REPAIR, AttachedScheduler, order_of
from lrsched.open_recipe import Run
from lrsched.units import Sizes

_NO_LENGTH = "set the trainer's max_steps, or give the recipe a total"
# fast_dev_run hides the real lengths, and one update is too short for any warm-up.
_LONG_RUN = Run(10**12, Sizes(updates_per_epoch=10**6, samples_per_update=1))


class Hooks:
    # The options are spelt out, because LightningCLI accepts only those that it can see.
    def __init__(
        self,
        schedule: ScheduleLike,
        *,
        num_training_steps: int | None = None,
        sizes: Mapping[str, Any] | None = None,
        scale: Sequence[float] | None = None,
        clock: str = "updates",
        allow_change: bool = False,
        **arguments: Any,
    ) -> None:
        arguments.update(num_training_steps=num_training_steps, sizes=sizes)
        arguments.update(scale=scale, clock=clock, allow_change=allow_change)
        self._order = order_of(schedule, arguments)
        self._reset()

    @classmethod
    def _attach(cls, trainer: Any, schedule: ScheduleLike, arguments: Mapping[str, Any]) -> None:
        ours, checkpoint = cls(schedule, **arguments), _module(trainer, "callbacks").Checkpoint
        others = [callback for callback in trainer.callbacks if not isinstance(callback, Hooks)]
        # Lightning keeps these last, so that they save what the others have done.
        trainer.callbacks = sorted([*others, ours], key=lambda one: isinstance(one, checkpoint))

    def _reset(self) -> None:
        self._scheduler: AttachedScheduler | None = None
        self._saved_rates: list[Any] | None = None
        self._averaging = False
        self._run: Run | None = None  # As it was foreseen, until that is found wrong.
        self._pace: tuple[Any, ...] = ()
        self._took_over = False
        self._steps_before = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._reset()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("optimizer_states", ())
        groups = [group for state in saved for group in state.get("param_groups", ())]
        # A sharded checkpoint keeps its optimizers elsewhere.
        states = [stock.rates_in(state) or () for state in checkpoint.get("lr_schedulers", ())]
        self._saved_rates = [g["lr"] for g in groups] or [rate for some in states for rate in some]
        self._averaging = any("swa_lr" in group for group in groups)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.lr_scheduler_configs:
            name = type(trainer.lr_scheduler_configs[0].scheduler).__name__
            raise ScheduleError(
                f"the module has a scheduler already, a {name}, and two would fight over the rate; "
                "have configure_optimizers return only the optimizers"
            )
        if self._averaging:
            return  # StochasticWeightAveraging has taken over, and restores its own scheduler.
        run = _LONG_RUN if trainer.fast_dev_run else _foresee(trainer)
        self._scheduler = self._order.scheduler(AttachedScheduler, trainer.optimizers, run)
        if not trainer.fast_dev_run:
            self._run = run
            self._order.check_length(self._scheduler, run, LENGTH_REPAIR)
        config = _module(trainer, "utilities.types").LRSchedulerConfig
        trainer.lr_scheduler_configs.append(config(self._scheduler, interval="step"))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if scheduler := self._scheduler:
            self._took_over = bool(trainer.global_step) and not scheduler.has_own_state
            scheduler.begin(trainer.global_step // len(trainer.optimizers), self._saved_rates)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        self._steps_before = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        configs, scheduler = trainer.lr_scheduler_configs, self._scheduler
        if not (scheduler and configs and configs[0].scheduler is scheduler):
            return
        steps = len(trainer.optimizers)  # What global_step gains in an update.
        if not pl_module.automatic_optimization:
            made = trainer.global_step - self._steps_before
            updated = bool(made) or scheduler.owes_a_step
            if updated:
                scheduler.step()
            steps = made or (steps if updated else 0)
        pace = (steps, trainer.num_training_batches, trainer.accumulate_grad_batches)
        if pace != self._pace:
            self._pace = pace
            self._check_pace(trainer, steps)

    def _check_pace(self, trainer: Any, steps: int) -> None:
        """Lightning only estimates a run's length, so the estimate is held against the run."""
        if self._run is None:
            return
        optimizers = len(trainer.optimizers)
        now = _run_of(trainer, steps) if steps else Run()
        miscounted = self._took_over and steps != optimizers
        if miscounted or self._schedules(now) != self._schedules(self._run):
            found = (
                f"a batch has made {steps} optimizer steps, where one update of all {optimizers} "
                "optimizers in each batch was assumed"
                if steps != optimizers
                else "the number of batches or their accumulation has changed"
            )
            wrong = "position" if miscounted else f"length of {self._run.total} updates"
            warn(
                f"{found}, so the schedule's {wrong} may be wrong. Pass attach num_training_steps, "
                "and for lengths in epochs, sizes={'updates_per_epoch': ...}"
            )
            self._run = None

    def _schedules(self, run: Run) -> object:
        """Equal for two runs that get the same schedules."""
        try:
            return self._order.probe(run)
        except ScheduleError:
            return None


def _foresee(trainer: Any) -> Run:
    trainer.fit_loop.setup_data()
    run = _run_of(trainer, len(trainer.optimizers))
    if trainer.ckpt_path:
        # Only a loader that is set up after the loops are restored gets its own state back.
        trainer.fit_loop._combined_loader = None
    return run


def _run_of(trainer: Any, steps_per_update: int) -> Run:
    """`estimated_stepping_batches` forgets that `max_steps` counts each optimizer's own steps."""
    limits, sizes = [], Sizes(samples_per_update=_samples_per_update(trainer))
    if trainer.max_steps > 0:
        limits.append(math.ceil(trainer.max_steps / steps_per_update))
    if 0 < trainer.num_training_batches < math.inf:
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        sizes = replace(sizes, updates_per_epoch=per_epoch)
        if trainer.max_epochs != -1:
            limits.append(per_epoch * max(trainer.max_epochs, 1))
    return Run(min(limits, default=None), sizes, _NO_LENGTH)


def _samples_per_update(trainer: Any) -> int | None:
    batch_size = getattr(trainer.train_dataloader, "batch_size", None)
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    return batch_size * trainer.accumulate_grad_batches * replicas if batch_size else None


def _module(trainer: Any, name: str) -> Any:
    """A module of the Lightning package that this trainer is from."""
    package = type(trainer.fit_loop).__module__.partition(".loops.")[0]
    return importlib.import_module(f"{package}.{name}")
