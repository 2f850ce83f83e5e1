"""Where a Lightning run without a state of ours stands, and what its stock scheduler followed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lrsched.backends.torch.groups import base_rate
from lrsched.builders.edits import per_epoch
from lrsched.dialects.live.live_torch import tracks
from lrsched.errors import MissingTotalError, ScheduleError
from lrsched.integrations.attached import Attachment
from lrsched.integrations.lightning_length import batches_so_far
from lrsched.plan import Plan
from lrsched.run.open_recipe import Run
from lrsched.run.state import State


def position(trainer: Any, stock: Mapping[str, Any] | None, attachment: Attachment) -> int:
    """The updates so far. `global_step` counts the steps of each optimizer separately."""
    if trainer.strategy.handles_gradient_accumulation:
        return int(trainer.strategy.model.global_steps)  # DeepSpeed's own count.
    steps, optimizers = trainer.global_step, len(trainer.optimizers)
    batches = batches_so_far(trainer)
    calls = (stock or {}).get("last_epoch")
    if optimizers > 1 and steps and calls == batches:
        return batches
    is_clear = optimizers == 1 or steps in (0, optimizers * batches, optimizers * (calls or 0))
    if not (is_clear or attachment.wanted.options.get("allow_change")):
        raise ScheduleError(
            f"the run's {optimizers} optimizers have made {steps} steps in {batches} batches, so "
            f"its position is not known. To go on from update {steps // optimizers}, pass "
            "allow_change=True, and for another, call the scheduler's seek in on_train_start"
        )
    return int(steps // optimizers)


def as_state(
    trainer: Any,
    configs: Sequence[Any],
    stock: Mapping[str, Any] | None,
    k: int,
    run: Run,
    attachment: Attachment,
) -> State:
    """The state of the module's scheduler, as ours would have been."""
    if not (stock and len(configs) == 1 and trainer.lightning_module.automatic_optimization):
        raise ScheduleError(
            "the checkpoint was not saved with lrsched, so its schedule must come from the module. "
            "Have configure_optimizers return the one scheduler that the run had, under automatic "
            "optimization. Or make the edit yourself, as in "
            f"attach(trainer, lrsched.cooldown(schedule, at={k}, steps=...))"
        )
    [config] = configs
    config.scheduler.load_state_dict(dict(stock))
    pace = config.frequency
    if config.interval == "epoch":
        pace *= int(run.sizes.updates_in("epoch"))
    try:
        groups = tracks(config.scheduler, _end(config.scheduler))
    except MissingTotalError:  # A function of the user's becomes a table, as far as the run goes.
        if not attachment.is_a_cooldown:
            raise ScheduleError(
                "the module's scheduler has no formula whose end could be moved; write its "
                "schedule with lrsched, and give attach that, edited with lrsched.extend"
            ) from None
        groups = tracks(config.scheduler, math.ceil(max(run.total or 0, k + 1) / pace))
    paced = {
        name: tuple(per_epoch(one[name], pace) if pace > 1 else one[name] for one in groups)
        for name in groups[0]
    }
    bases = tuple(map(base_rate, config.scheduler.optimizer.param_groups))
    return State(k, Plan(paced, (1.0,) * len(bases)), bases=bases)


def _end(scheduler: Any) -> int | None:
    """Where a cosine was meant to end. The stock ones climb back from there."""
    if milestones := getattr(scheduler, "_milestones", None):
        last = _end(scheduler._schedulers[-1])
        return last and milestones[-1] + last
    if chained := getattr(scheduler, "_schedulers", None):
        return max(filter(None, map(_end, chained)), default=None)
    of_transformers = getattr(getattr(scheduler, "lr_lambdas", [None])[0], "keywords", {})
    return getattr(scheduler, "T_max", of_transformers.get("num_training_steps"))
