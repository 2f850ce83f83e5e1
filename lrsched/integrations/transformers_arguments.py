"""Trainer's arguments under `attach`: the warm-up that they ask for, and what they say has run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lrsched.backends.torch.from_recipe import OpenScheduler
from lrsched.backends.torch.scheduler import TorchScheduler
from lrsched.dialects.trainers.transformers import OUR_TYPE, warms_up_itself
from lrsched.errors import ScheduleError, shown
from lrsched.files.decode import checked_type
from lrsched.plan import RATE_NAMES
from lrsched.run.cooldowns import rate_schedules
from lrsched.run.open_recipe import OpenRecipe, Run
from lrsched.run.state import State

_TYPE = "lr_scheduler_type"


def with_warmup(wanted: OpenScheduler, args: Any, run: Run) -> OpenScheduler:
    """Put `warmup_steps` into a recipe of the rate that was given no warm-up."""

    def filled(recipes: Any) -> Any:
        if isinstance(recipes, dict):
            return {key: filled(one) if key in RATE_NAMES else one for key, one in recipes.items()}
        if isinstance(recipes, OpenRecipe) and "warmup" in checked_type(recipes.data)[1]:
            data = recipes.data
            if "warmup" not in data:
                return replace(recipes, data={**data, "warmup": _warmup(args, wanted.stated(run))})
        return recipes

    return replace(wanted, recipes=filled(wanted.recipes)) if args.warmup_steps else wanted


def _warmup(args: Any, run: Run) -> int:
    need = f"warmup_steps={args.warmup_steps} is a share of the run"
    return int(args.get_warmup_steps(run.length(need) if args.warmup_steps < 1 else 0))


def warm_up_once(scheduler: TorchScheduler, args: Any, run: Run) -> None:
    """See that the warm-up of the arguments is neither dropped nor applied twice."""
    if not args.warmup_steps:
        return
    rates = rate_schedules(scheduler._driver.assignment.plan.tracks)
    rises = any(one(0) < one.peak for one in rates)
    own = [group for group in scheduler._driver.param_groups() if "warmup_steps" in group]
    if own and warms_up_itself(args.optim):
        for group in own:
            group["warmup_steps"] = 0 if rises else _warmup(args, run)
    elif not rises:
        raise ScheduleError(
            f"the trainer's arguments ask for warmup_steps={args.warmup_steps}, and the schedule "
            "has no warm-up; give it one, or remove that argument"
        )


class _StockType(str):
    """Equal to the stock scheduler's type, while the model card reads its `value`."""

    value: str


def with_schedule_named(args: Any, scheduler: Callable[[], TorchScheduler | None]) -> Any:
    """A view of the arguments that names the scheduler's schedule, in place of a stock one.

    The model card, the loggers and training_args.bin all read `trainer.args`. The view shares its
    values with the user's object, which may serve a stock trainer too and so must not change.
    """

    def scheduler_type(view: Any) -> _StockType:
        stock = vars(view)[_TYPE]
        found = _StockType(getattr(stock, "value", stock))
        found.value = _names(scheduler()).get(_TYPE, str(found))
        return found

    def plain(view: Any) -> Any:
        named = object.__new__(kind)
        vars(named).update(vars(view) | _names(scheduler()))
        return named

    kind = args.__class__
    members = {
        _TYPE: property(scheduler_type, lambda view, value: vars(view).update({_TYPE: value})),
        "to_dict": lambda view: plain(view).to_dict(),
        "__reduce_ex__": lambda view, protocol: plain(view).__reduce_ex__(protocol),
        "__class__": kind,
    }
    view: Any = object.__new__(type(kind.__name__, (kind,), members))
    view.__dict__ = vars(args)
    return view


def _names(scheduler: TorchScheduler | None) -> dict[str, Any]:
    if scheduler is None:
        return {}
    ours = scheduler._driver.assignment
    return {
        _TYPE: f"{OUR_TYPE} {shown(next(iter(rate_schedules(ours.plan.tracks)), None))}",
        # The position is left out, as some loggers refuse a config that changes on resume.
        "lr_scheduler_kwargs": State(0, ours.plan, bases=ours.bases).to_data(),
    }
