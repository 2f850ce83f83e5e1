"""`attach` for Lightning, under both of its package names.

A recipe needs the run's length, which is known only once the data is set up. Asking for it early
would set up the data ahead of the module's own hooks, and cost a resumed loader its state. So this
callback builds the scheduler late, at `on_train_start`. By then Lightning has restored the
optimizers and found no scheduler to restore. The callback therefore keeps two things from earlier
hooks: the groups as they were built, and the checkpoint's scheduler state.

The scheduler then joins Lightning's own list, so Lightning saves it, and under automatic
optimization also steps it. Under manual optimization, the callback does that.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from lrsched.backends.torch import groups
from lrsched.backends.torch.from_recipe import ScheduleLike
from lrsched.backends.torch.groups import Assignment, GroupRecord, LiveGroup, Spec
from lrsched.backends.torch.optimizers import Group, copied, groups_of, opened
from lrsched.builders.parts import constant
from lrsched.errors import ScheduleError
from lrsched.integrations import lightning_stock as stock
from lrsched.integrations.attached import AttachedScheduler, Attachment, missing_metric
from lrsched.integrations.lightning_length import LengthEstimate, callback_of, module_of
from lrsched.run.state import is_state, read_state
from lrsched.steering import Plateau
from lrsched.units import Sizes


# The body and the docstring of both `ScheduleCallback` classes, which add their own `Callback`.
class CallbackMixin:
    """The callback that `attach` adds to a Lightning trainer. Use your own package's.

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
        metric: The name under which the module logs the value that `plateau` watches.
        **arguments: The recipe's arguments. In a LightningCLI config, write them inside the
            mapping `schedule`, or under `dict_kwargs`.
    """

    # The options are spelt out, because LightningCLI accepts only those that it can see.
    def __init__(
        self,
        schedule: ScheduleLike,
        *,
        num_training_steps: int | None = None,
        sizes: Mapping[str, Any] | Sizes | None = None,
        scale: Sequence[float] | None = None,
        clock: str = "updates",
        allow_change: bool = False,
        plateau: Mapping[str, Any] | Plateau | None = None,
        metric: str | None = None,
        **arguments: Any,
    ) -> None:
        arguments.update(num_training_steps=num_training_steps, sizes=sizes)
        arguments.update(scale=scale, clock=clock, allow_change=allow_change)
        arguments.update(plateau=plateau, metric=metric)
        self._attachment, self._metric = Attachment.of(schedule, arguments), metric
        self._reset()

    @classmethod
    def _attach(cls, trainer: Any, schedule: ScheduleLike, arguments: Mapping[str, Any]) -> None:
        ours, checkpoint = cls(schedule, **arguments), module_of(trainer, "callbacks").Checkpoint
        others = [one for one in trainer.callbacks if not isinstance(one, CallbackMixin)]
        # Lightning keeps checkpoint callbacks last, so that they save what the others have done.
        trainer.callbacks = sorted([*others, ours], key=lambda one: isinstance(one, checkpoint))

    def _reset(self) -> None:
        self._built: list[list[Group]] = []  # Each optimizer's groups before a checkpoint's.
        self._saved: list[Any] | None = None  # That checkpoint's states of schedulers.
        self._last_fit: Any = None  # The config of our scheduler in an earlier fit.
        self._scheduler: _Scheduler | None = None
        self._length: LengthEstimate | None = None
        self._stock: list[Any] = []  # The configs of the module's schedulers, under an edit.
        self._limits: tuple[int, int] | None = None  # The trainer's own, while they are lifted.
        self._reached = 0, 0  # The last global step and epoch at which the run may resume.
        self._before = 0, 0  # The global step and the position before this batch.
        self._has_trained = False  # In this epoch.
        self._has_cooled_down = False
        self._reported_at = 0  # The global step whose validation the plateau rule has last had.
        self._due_at = 0  # The global step after which a validation was last to come.

    def state_dict(self) -> dict[str, Any]:
        return {"reported_at": self._reported_at, "due_at": self._due_at} if self._metric else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._metric:
            self._reported_at, self._due_at = state_dict["reported_at"], state_dict["due_at"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._reset()
        for config in trainer.lr_scheduler_configs if trainer.global_step else ():
            if isinstance(config.scheduler, _Scheduler):  # A second fit goes on from the first.
                self._last_fit = config

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved, self._last_fit = list(checkpoint.get("lr_schedulers", ())), None
        # The checkpoint may be from an epoch's end, and Lightning may drop the next epoch.
        self._reached = checkpoint.get("global_step", 0), checkpoint.get("epoch", 0) + 2
        self._raise_limits(trainer, *self._reached)  # Some strategies load after on_fit_start.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # If a resumed run saves before our scheduler is built, pass the loaded state on.
        if self._saved and not trainer.lr_scheduler_configs:
            checkpoint["lr_schedulers"] = self._saved

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._attachment.edit:  # It goes on from the module's scheduler, and replaces that.
            self._stock = list(trainer.lr_scheduler_configs)
            trainer.lr_scheduler_configs.clear()
        _refuse_another_scheduler(trainer)
        if pl_module.automatic_optimization:
            self._attachment.refuse_counting_calls()
        if callback_of(trainer, "BackboneFinetuning"):
            raise ScheduleError(
                "BackboneFinetuning writes the backbone's rate in every epoch, and would fight "
                "with the schedule; use a BaseFinetuning callback that only adds the group"
            )
        self._built = [_copies(one.param_groups) for one in opened(trainer.optimizers)]
        if self._attachment.is_a_cooldown:
            if callback_of(trainer, "StochasticWeightAveraging"):
                raise ScheduleError(
                    "StochasticWeightAveraging would take the rate over from the cool-down; "
                    "remove it"
                )
            self._limits = trainer.max_steps, trainer.max_epochs
            self._raise_limits(trainer, *self._reached)

    def _raise_limits(self, trainer: Any, step: int, epoch: int) -> None:
        """Keep the trainer's limits just beyond this step and epoch, while a branch cools down."""
        if self._limits:
            steps, epochs = self._limits
            steps = max(steps, step + 1) if steps > 0 else steps
            _set_limits(trainer, steps, max(epochs, epoch + 1) if epochs >= 0 else epochs)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._limits:
            _set_limits(trainer, *self._limits)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _refuse_another_scheduler(trainer)
        found = _copies(groups_of(opened(trainer.optimizers)))
        if "swa_lr" in found[0] and callback_of(trainer, "StochasticWeightAveraging"):
            return  # Weight averaging has taken over the rate, and restores its own scheduler.
        attachment, restored = self._attachment, self._saved is not None
        if trainer.fast_dev_run:  # It hides the real lengths, and is too short for a warm-up.
            attachment = Attachment.of(constant, {"scale": [1] * len(found)})
        if attachment.edit and not restored:
            raise attachment.edit.no_checkpoint()
        self._length = LengthEstimate(trainer, attachment, self._limits)
        earlier = self._last_fit and self._last_fit.scheduler.state_dict()
        state, run = self._saved[0] if self._saved else earlier, self._length.run
        position = 0 if is_state(state) else stock.position(trainer, state, attachment)
        saved = read_state(state) if is_state(state) else None
        if attachment.edit and not saved:
            saved = stock.as_state(trainer, self._stock, state, position, run, attachment)
        build = functools.partial(_Scheduler, built=self._built if restored else None)
        scheduler = attachment.scheduler(build, trainer.optimizers, run)
        is_new = (
            attachment.edit
            and saved
            and attachment.make_edit(attachment.edit, scheduler, saved, run)
        )
        if is_new and attachment.is_a_cooldown:
            _refuse_the_trunks_folder(trainer)
        scheduler.begin(position, state, [group["lr"] for group in found] if restored else None)
        config = module_of(trainer, "utilities.types").LRSchedulerConfig
        trainer.lr_scheduler_configs.append(config(scheduler, interval="step"))
        self._scheduler = scheduler
        if scheduler.cooldown_left == 0:
            _stop(trainer)

    def _in_use(self, trainer: Any) -> "_Scheduler | None":
        """Ours, unless Lightning has set it aside to find a rate or to average weights."""
        used = [config.scheduler for config in trainer.lr_scheduler_configs]
        return self._scheduler if self._scheduler in used else None

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._scheduler:
            return
        self._before = trainer.global_step, self._scheduler.position
        if not self._in_use(trainer):
            if not callback_of(trainer, "StochasticWeightAveraging"):
                raise ScheduleError(
                    "the trainer's optimizers or schedulers were replaced during the run, so the "
                    "schedule no longer reaches them; start a new fit for the new ones"
                )
            self._scheduler.detach()
        elif batch_idx == 0 and callback_of(trainer, "BaseFinetuning"):
            self._scheduler.take_new_rates_as_present()
        if self._reported_at < self._due_at == self._reached[0] == trainer.global_step:
            self._due_at = 0  # The run was saved just before a validation, which Lightning skips.
            _validate(trainer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not ((scheduler := self._in_use(trainer)) and self._length):
            return
        self._has_trained, (global_step, position) = True, self._before
        has_stepped = trainer.global_step != global_step
        # DeepSpeed, and optimizers without Lightning's wrapper, update apart from global_step.
        if scheduler.has_uncounted_update or (has_stepped and not pl_module.automatic_optimization):
            scheduler.step()
        if self._metric:
            self._before_a_checkpoint(trainer)
        updates = max(scheduler.position - position, has_stepped)  # Even if float16 skipped one.
        if scheduler.cooldown_left is None:
            _save_and_raise(trainer, self._length.after_batch(trainer, updates, batch_idx + 1))
        elif scheduler.cooldown_left:
            epoch = trainer.fit_loop.epoch_progress.current.processed + trainer.is_last_batch
            self._raise_limits(trainer, trainer.global_step, epoch)
        else:
            self._has_cooled_down = True
            _stop(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._metric and not self._watches_epochs(trainer):
            self._report(trainer, trainer.callback_metrics)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        has_trained, self._has_trained = self._has_trained, False
        if not (has_trained and self._length and (scheduler := self._in_use(trainer))):
            return
        if self._metric and self._watches_epochs(trainer):
            self._report(trainer, trainer.callback_metrics)
        stopped = trainer.should_stop or 0 < trainer.max_steps <= trainer.global_step
        if scheduler.cooldown_left is None and not stopped:
            _save_and_raise(trainer, self._length.after_epoch(trainer))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._has_cooled_down:
            _save(trainer, "cooldown")
        elif scheduler := self._in_use(trainer):
            scheduler.warn_of_an_unfinished_cooldown()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """A fit that has no update left to make never reaches `on_train_start`."""
        if self._last_fit and not trainer.lr_scheduler_configs:
            trainer.lr_scheduler_configs.append(self._last_fit)
        if self._attachment.edit and self._saved is None and not trainer.fast_dev_run:
            raise self._attachment.edit.no_checkpoint()

    def _per_epoch(self, trainer: Any) -> Any:
        """Lightning's record of the metric, if training logs it with `on_epoch=True`."""
        for one in trainer.fit_loop.epoch_loop._results.result_metrics:
            if one.meta.on_epoch and self._metric in (one.meta.name, one.meta.forked_name(False)):
                return one
        return None

    def _watches_epochs(self, trainer: Any) -> bool:
        """Whether the metric is due at an epoch's end, and not at a validation's."""
        return not trainer.enable_validation or self._per_epoch(trainer) is not None

    def _before_a_checkpoint(self, trainer: Any) -> None:
        """A resume from this batch's end skips what was to follow it, so no report may be lost."""
        loop, logged = trainer.fit_loop.epoch_loop, self._per_epoch(trainer)
        if logged is None:
            if loop._should_check_val_fx(trainer.fit_loop._data_fetcher):
                self._due_at = trainer.global_step
        elif trainer.is_last_batch and logged.meta.fx == "training_step" and not logged.has_reset:
            self._report(trainer, {self._metric: loop._results._get_cache(logged, on_step=False)})

    def _report(self, trainer: Any, metrics: Mapping[Any, Any]) -> None:
        """Report the metric once per step, as Lightning may repeat a validation after a resume."""
        is_new = trainer.global_step != self._reported_at and not trainer.fast_dev_run
        if self._metric and is_new and (scheduler := self._in_use(trainer)):
            if self._metric not in metrics:
                raise missing_metric(self._metric, metrics)
            scheduler.report(metrics[self._metric])
            self._reported_at = trainer.global_step


class _Scheduler(AttachedScheduler):
    """A scheduler that reads the base rates from `built`, the groups before a checkpoint's load."""

    def __init__(self, *arguments: Any, built: list[list[Group]] | None, **options: Any) -> None:
        self._built = built
        super().__init__(*arguments, **options)
        del self._built

    def _first_assignment(self, spec: Spec) -> Assignment:
        if self._built is None:
            return super()._first_assignment(spec)
        live = [
            LiveGroup(group, optimizer)
            for optimizer, built in zip(self._driver.optimizers, self._built, strict=True)
            # A finetuning callback may have added groups since.
            for group in (*built, *optimizer.param_groups[len(built) :])
        ]
        # Its record of a group that it added is from before we gave that an `initial_lr`.
        was_recorded = "initial_lr" in live[0].group
        records = [
            GroupRecord(
                groups.base_rate(group), is_added=was_recorded and "initial_lr" not in group
            )
            for group, _, _ in live
        ]
        return groups.assign_first(spec, live, records, False, 0)

    def take_new_rates_as_present(self) -> None:
        """A finetuning callback gives a new group the rate that it is to have now."""
        schedule, _ = self._driver.assignment.rate_schedules[0]
        if schedule and (
            now := self._driver.steering.multiplier * schedule(self._driver.clock.updates)
        ):
            for group in (one.group for one in self._driver.live() if one.origin is None):
                group.setdefault("initial_lr", float(group["lr"]) * schedule.peak / now)

    @property
    def has_uncounted_update(self) -> bool:
        return bool(self._driver.clock.uncounted)


def _validate(trainer: Any) -> None:
    """Run the fit's validation as its loop does, but save no checkpoint, as a batch has begun."""
    callbacks, connector = trainer.callbacks, trainer._logger_connector
    first_loop_iter = connector._first_loop_iter
    trainer.callbacks = [one for one in callbacks if one not in trainer.checkpoint_callbacks]
    trainer.validating = True
    try:
        trainer.fit_loop.epoch_loop.val_loop.run()
    finally:
        trainer.callbacks, trainer.training = callbacks, True
        connector._first_loop_iter = first_loop_iter


def _copies(several: Sequence[Group]) -> list[Group]:
    return [{key: copied(value) for key, value in group.items()} for group in several]


def _refuse_another_scheduler(trainer: Any) -> None:
    for config in trainer.lr_scheduler_configs:
        raise ScheduleError(
            f"the module has a scheduler already, a {type(config.scheduler).__name__}, and two "
            "would fight over the rate; have configure_optimizers return only the optimizers"
        )


def _refuse_the_trunks_folder(trainer: Any) -> None:
    trunk = os.path.realpath(os.path.dirname(trainer.ckpt_path))
    for folder in (getattr(one, "dirpath", None) for one in trainer.checkpoint_callbacks):
        if folder and os.path.realpath(folder) == trunk:
            raise ScheduleError(
                f"ModelCheckpoint saves into {folder}, where this branch could replace or delete "
                "the checkpoint that it starts from; give the branch a dirpath of its own"
            )


def _set_limits(trainer: Any, max_steps: int, max_epochs: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps, trainer.fit_loop.max_epochs = max_steps, max_epochs


def _stop(trainer: Any) -> None:
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def _save(trainer: Any, name: str) -> None:
    """Save beside the trainer's other checkpoints. `ModelCheckpoint` overwrites no file."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    kind = module_of(trainer, "callbacks").ModelCheckpoint
    saver = kind(folder, name + "-{step}", save_on_train_epoch_end=True)
    saver.on_train_epoch_end(trainer, trainer.lightning_module)


def _save_and_raise(trainer: Any, error: ScheduleError | None) -> None:
    if error:
        _save(trainer, "stopped")
        raise error
