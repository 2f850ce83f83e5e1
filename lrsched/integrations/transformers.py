"""`attach` for transformers' Trainer, and those that are built on it.

With `model_init`, FSDP or DeepSpeed, the final optimizer does not exist until `train()` runs. In
every case, Trainer then calls its own `create_scheduler`, so that method is replaced on the one
instance. It is told only the run's length, so `set_initial_training_values` is wrapped too, to read
the sizes of an epoch and a batch. A callback places the scheduler when training begins, and reports
the evaluations to a plateau rule.
"""

from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from lrsched.backends.torch.from_recipe import Order
from lrsched.errors import ScheduleError, warn
from lrsched.integrations.attached import (
    LENGTH_REPAIR,
    AttachedScheduler,
    missing_metric,
    order_of,
    warn_of_a_lost_evaluation,
    warn_of_no_evaluation,
)
from lrsched.open_recipe import Run
from lrsched.state import is_state
from lrsched.units import Sizes


def attach(trainer: Any, schedule: object, arguments: Mapping[str, Any]) -> None:
    order, metric = order_of(schedule, arguments)
    if trainer.is_deepspeed_enabled:
        if "scheduler" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
            raise ScheduleError(
                'the DeepSpeed config has a "scheduler" of its own, which would set the rate in '
                "place of this schedule; remove that section"
            )
    elif trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
        raise ScheduleError(
            f"the trainer has a scheduler already, a {type(trainer.lr_scheduler).__name__}; pass "
            "optimizers=(optimizer, None), or set trainer.lr_scheduler = None before attach"
        )
    trainer.remove_callback(_Attachment)
    attachment = _Attachment(trainer, order, metric)
    trainer.create_scheduler = attachment.create_scheduler
    trainer.set_initial_training_values = attachment.set_initial_training_values
    # First, so that the other callbacks find the rates of a resumed run in place.
    trainer.callback_handler.callbacks.insert(0, attachment)


class _Scheduler(AttachedScheduler):
    """Keeps a loaded state until training begins, when Trainer knows the update it has reached."""

    loaded: Mapping[str, Any] | None = None
    has_begun = False

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, allow_change: bool | None = None
    ) -> None:
        # DeepSpeed loads the best checkpoint at the end, which may be from before a take-over.
        if self.has_begun and is_state(state_dict):
            super().load_state_dict(state_dict, allow_change=allow_change)
        else:
            self.loaded = state_dict


class _Attachment(TrainerCallback):
    def __init__(self, trainer: Any, order: Order, metric: str | None) -> None:
        self._trainer, self._order, self._metric = trainer, order, metric
        self._reported_at = 0  # The global step whose evaluation the plateau rule has last had.
        self._others: set[str] = set()  # The metrics of this step, while ours is not among them.
        self._sizes = Sizes()
        self._scheduler: _Scheduler | None = None

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        trainer = self._trainer
        values = type(trainer).set_initial_training_values(trainer, args, dataloader, *rest)
        self._sizes = Sizes(
            updates_per_epoch=values[1] if has_length(dataloader) else None,
            samples_per_update=trainer.get_total_train_batch_size(args),
        )
        return values

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        trainer = self._trainer
        optimizer = trainer.optimizer if optimizer is None else optimizer
        # Where DeepSpeed builds the optimizer, both are stand-ins until it calls with the real one.
        stand_in = type(trainer.lr_scheduler).__name__ == "DummyScheduler"
        if trainer.lr_scheduler is None or (stand_in and hasattr(optimizer, "param_groups")):
            run = Run(num_training_steps, self._sizes)
            self._scheduler = self._order.scheduler(_Scheduler, optimizer, run)
            self._order.check_length(self._scheduler, run, LENGTH_REPAIR)
            _check_warmup(self._scheduler, trainer.args.get_warmup_steps(num_training_steps))
            # The flag has Trainer ask for a new scheduler in the next train().
            trainer.lr_scheduler, trainer._created_lr_scheduler = self._scheduler, True
        return trainer.lr_scheduler

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ours, used = self._scheduler, self._trainer.lr_scheduler
        if ours is None or ours not in (used, getattr(used, "scheduler", None)):
            raise ScheduleError(
                f"the trainer has made a scheduler of its own, a {type(used).__name__}, without "
                "create_scheduler; remove that, or build it there with lrsched.get_scheduler"
            )
        ours.begin(_applied_updates(state.global_step, ours.loaded or {}), ours.loaded)
        ours.has_begun = True
        self._reported_at, self._others = state.global_step, set()
        if self._metric and args.eval_strategy == "no":
            warn_of_no_evaluation(self._metric, "set eval_strategy")
        if self._metric and self._was_saved_before_its_evaluation(args, state.global_step):
            self._reported_at = -1
            if not args.eval_on_start:
                warn_of_a_lost_evaluation(state.global_step, "resume with eval_on_start=True")

    def _was_saved_before_its_evaluation(self, args: Any, step: int) -> bool:
        """An epoch's last step is saved as a step, and evaluated only when the epoch has ended."""
        epoch = self._sizes.updates_per_epoch
        ends_an_epoch = bool(step and epoch and step % epoch == 0)
        return ends_an_epoch and (args.eval_strategy, args.save_strategy) == ("epoch", "steps")

    def on_evaluate(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        """Report the metric. With several data sets, Trainer calls this once for each."""
        metrics = details["metrics"]
        is_new = self._trainer.is_in_train and state.global_step != self._reported_at
        if not (self._metric and self._scheduler and is_new):
            return
        name = self._metric if self._metric in metrics else f"eval_{self._metric}"
        if name in metrics:
            self._scheduler.report(metrics[name])
            self._reported_at, self._others = state.global_step, set()
        else:
            self._others |= set(metrics)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._metric and self._others:
            raise missing_metric(self._metric, self._others)


def _applied_updates(global_step: int, stock_state: Mapping[str, Any]) -> int:
    """The position at which to take over from a stock scheduler.

    `global_step` also counts the updates that float16 skipped, and the scheduler's `last_epoch`
    does not. But that may count a call for each process, so the smaller of the two is taken.
    """
    calls = stock_state.get("last_epoch")
    # ReduceLROnPlateau, whose state has "best", counts evaluations and not updates.
    per_update = isinstance(calls, int) and "best" not in stock_state
    return min(calls, global_step) if per_update and calls else global_step


def _check_warmup(scheduler: AttachedScheduler, asked: int) -> None:
    """Warn if Trainer's arguments ask for a warm-up, and the schedule does not rise."""
    share = scheduler.lr_lambdas[0]
    if asked and share(0) >= max(share(1), share(asked)):
        warn(
            f"the trainer's arguments ask for a warm-up of {asked} updates, which is not used, and "
            f"the schedule has none. Give it one, as in warmup={asked}, or remove that argument"
        )
