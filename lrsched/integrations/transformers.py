"""`attach` for transformers' Trainer, and those that are built on it.

With `model_init`, FSDP or DeepSpeed, the final optimizer does not exist until `train()` runs. In
every case, Trainer then calls its own `create_scheduler`, so that method is replaced on the one
instance. It is told only the run's length, so `set_initial_training_values` is wrapped too, to read
the sizes of an epoch and a batch. A callback places the scheduler when training begins, reports
the evaluations to a plateau rule, and ends a cool-down.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from lrsched.dialects import checkpoints
from lrsched.errors import ScheduleError, within
from lrsched.integrations import transformers_arguments as arguments_of
from lrsched.integrations.attached import (
    AttachedScheduler,
    Attachment,
    is_far,
    missing_metric,
    wrong_length,
)
from lrsched.integrations.branching import OpenEdit
from lrsched.run.open_recipe import Run
from lrsched.run.state import is_state, read_state
from lrsched.units import Sizes

_WRAPPED = ("_inner_training_loop", "set_initial_training_values", "create_scheduler", "_run_epoch")
_ONLY_A_CEILING = (
    "this trainer stops by a count of prompts, and its max_steps is only a ceiling. Set max_steps "
    "yourself, or pass attach num_training_steps"
)


def attach(trainer: Any, schedule: object, arguments: Mapping[str, Any]) -> None:
    attachment = Attachment.of(schedule, arguments)
    attachment.refuse_counting_calls()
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
    trainer.remove_callback(_Callback)
    callback = _Callback(trainer, attachment)
    for name in _WRAPPED:
        setattr(trainer, name, getattr(callback, name))
    # First, so that the other callbacks find the rates of a resumed run in place.
    trainer.callback_handler.callbacks.insert(0, callback)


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


class _Callback(TrainerCallback):
    def __init__(self, trainer: Any, attachment: Attachment) -> None:
        self._trainer, self._attachment, self._metric = trainer, attachment, attachment.metric
        # The global step whose evaluation the plateau rule has last had. None if one is overdue.
        self._reported_at: int | None = 0
        self._saved_at = 0
        self._others: set[str] = set()  # The metrics of this step, while ours is not among them.
        self._sizes, self._run, self._checkpoint = Sizes(), Run(), Path()
        self._planned = attachment  # With the warm-up that the trainer's arguments ask for.
        self._scheduler: _Scheduler | None = None

    def _inner_training_loop(self, batch_size: Any = None, *, args: Any, **rest: Any) -> Any:
        trainer, checkpoint = self._trainer, rest["resume_from_checkpoint"]
        if self._attachment.edit and checkpoint is None:
            raise self._attachment.edit.no_checkpoint()
        if self._metric and args.eval_strategy == "no":
            raise ScheduleError(
                f"the plateau rule waits for {self._metric!r}, and the trainer never evaluates, so "
                "the rate would never be cut. Set eval_strategy, or remove plateau and metric. If "
                "a callback evaluates, set eval_strategy='steps' with eval_steps beyond the run"
            )
        self._checkpoint, self._scheduler, self._saved_at = Path(checkpoint or ""), None, 0
        trainer.args = arguments_of.with_schedule_named(args, self._scheduler_in_use)
        return type(trainer)._inner_training_loop(trainer, batch_size, args=trainer.args, **rest)

    def _scheduler_in_use(self) -> _Scheduler | None:
        return self._scheduler if self._scheduler and self._scheduler.has_begun else None

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        trainer, edit = self._trainer, self._attachment.edit
        values = type(trainer).set_initial_training_values(trainer, args, dataloader, *rest)
        self._sizes = Sizes(
            updates_per_epoch=values[1] if has_length(dataloader) else None,
            samples_per_update=trainer.get_total_train_batch_size(args),
        )
        self._run = self._run_of(values[-1])
        if not (edit and self._attachment.is_a_cooldown):
            return values
        # The cool-down's end replaces the trainer's. One more epoch makes up for skipped updates.
        reached = checkpoints.progress(self._checkpoint)["global_step"]
        lifted = copy.copy(args)
        cooldown = edit.cooldown(reached, self._attachment.wanted.stated(self._run))
        lifted.max_steps = max(cooldown.at, reached) + cooldown.steps
        values = type(trainer).set_initial_training_values(trainer, lifted, dataloader, *rest)
        return values[0] + 1, *values[1:]

    def _run_of(self, max_steps: int) -> Run:
        kinds = [type(one).__name__ for one in self._trainer.callback_handler.callbacks]
        if "_EpochStopCallback" in kinds:  # TRL's asynchronous trainers.
            return Run(None, replace(self._sizes, updates_per_epoch=None), repair=_ONLY_A_CEILING)
        return Run(max_steps, self._sizes)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        trainer, attachment = self._trainer, self._attachment
        optimizer = trainer.optimizer if optimizer is None else optimizer
        # Where DeepSpeed builds the optimizer, both are stand-ins until it calls with the real one.
        stand_in = type(trainer.lr_scheduler).__name__ == "DummyScheduler"
        if trainer.lr_scheduler is None or (stand_in and hasattr(optimizer, "param_groups")):
            if not attachment.is_a_cooldown:
                self._run = self._run_of(num_training_steps)
            wanted = arguments_of.with_warmup(attachment.wanted, trainer.args, self._run)
            self._planned = replace(attachment, wanted=wanted)
            self._scheduler = self._planned.scheduler(_Scheduler, optimizer, self._run)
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
        if self._attachment.edit:
            self._edit(self._attachment.edit, ours, args, state)
        else:
            arguments_of.warm_up_once(ours, args, self._attachment.wanted.stated(self._run))
        ours.begin(_applied_updates(state.global_step, ours.loaded or {}), ours.loaded)
        ours.has_begun = True
        self._reported_at, self._others = state.global_step, set()
        if ours.cooldown_left is not None:
            state.max_steps = state.global_step + ours.cooldown_left
        if self._was_saved_before_its_evaluation(args, state):
            self._reported_at = None

    def _edit(self, edit: OpenEdit, ours: _Scheduler, args: Any, state: Any) -> None:
        source, output, loaded = self._checkpoint.resolve(), Path(args.output_dir), ours.loaded
        if loaded is None:
            raise edit.no_checkpoint()
        with within(self._checkpoint):
            is_ours = is_state(loaded)
            saved = read_state(loaded) if is_ours else checkpoints.stock_state(source, loaded)
            if not self._attachment.make_edit(edit, ours, saved, self._run):
                return
        steps = (path.name.removeprefix("checkpoint-") for path in output.glob("checkpoint-*"))
        has_later = any(step.isdecimal() and int(step) > state.global_step for step in steps)
        rotates = self._attachment.is_a_cooldown and args.save_total_limit
        if has_later or (rotates and source.parent == output.resolve()):
            raise ScheduleError(
                "output_dir holds checkpoints that this branch could overwrite or delete; give the "
                "branch an output_dir of its own, or resume from the last of them to go on with it"
            )
        if self._attachment.is_a_cooldown:  # Or Trainer could end on the trunk's best weights.
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def _run_epoch(self, **given: Any) -> None:
        """Make up for a lost evaluation, end a cool-down, and notice an epoch that ends early."""
        trainer, state, ours = self._trainer, self._trainer.state, self._scheduler
        if ours and ours.cooldown_left == 0:
            trainer.control.should_training_stop = True
            return
        if self._reported_at is None:
            trainer._evaluate(given["trial"], given["ignore_keys_for_eval"], skip_scheduler=True)
        type(trainer)._run_epoch(trainer, **given)
        error = None if trainer.control.should_training_stop else self._shortfall(given)
        if (error or (ours and ours.cooldown_left == 0)) and self._saved_at != state.global_step:
            trainer._save_checkpoint(given["model"], given["trial"])
        if error:
            raise error

    def _shortfall(self, given: Mapping[str, Any]) -> ScheduleError | None:
        state, planned = self._trainer.state, self._run.total
        epochs_left = state.num_train_epochs - given["epoch"] - 1
        most = state.global_step + epochs_left * given["num_update_steps_per_epoch"]
        if not (planned and most < planned and is_far(planned, most)):
            return None
        matters = self._planned.differs_between(self._run, replace(self._run, total=most))
        return wrong_length(planned, most) if matters else None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._scheduler and (left := self._scheduler.cooldown_left) is not None:
            state.max_steps = state.global_step + left  # Trainer stops there.

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_at = state.global_step

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._scheduler:
            self._scheduler.warn_of_an_unfinished_cooldown()

    def _was_saved_before_its_evaluation(self, args: Any, state: Any) -> bool:
        """An epoch's last step is saved as a step, and evaluated only when the epoch has ended."""
        step, epoch = state.global_step, self._sizes.updates_per_epoch
        if not (self._metric and args.eval_strategy == "epoch" and step and epoch):
            return False
        logged = {key for row in state.log_history if row.get("step") == step for key in row}
        was_due = step % epoch == 0 and args.eval_delay <= step // epoch
        return was_due and logged.isdisjoint((self._metric, f"eval_{self._metric}"))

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
            self._others |= {key for key in metrics if key.startswith("eval_")}  # Trainer's own.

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
