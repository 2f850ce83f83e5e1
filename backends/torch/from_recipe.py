"""`get_scheduler`: a scheduler from what a config can hold, with the optimizer first."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from lrsched import scalars, units
from lrsched.backends.torch import guesses, optimizers, stock
from lrsched.backends.torch.groups import Maker
from lrsched.backends.torch.link import Link
from lrsched.backends.torch.scheduler import Optimizers, TorchScheduler
from lrsched.errors import ScheduleError, shown, warn
from lrsched.ir.schedule import Schedule
from lrsched.open_recipe import OpenRecipe, Run, read_recipes, resolve
from lrsched.units import Sizes

# Text comes first: LightningCLI reads a value as the first of these that it fits.
ScheduleLike: TypeAlias = (
    str | Mapping[str, Any] | Sequence[Any] | os.PathLike[str] | Callable[..., Schedule] | Schedule
)
_OfPeak: TypeAlias = Callable[[float], Schedule]
_Scheduler = TypeVar("_Scheduler", bound=TorchScheduler)
_OPTIONS = ("position", "scale", "clock", "allow_change", "plateau")


def get_scheduler(
    optimizer: Optimizers,
    schedule: ScheduleLike,
    *,
    num_training_steps: int | None = None,
    last_epoch: int = -1,
    **arguments: Any,
) -> TorchScheduler:
    """`to_torch`, as Hydra, torchtune and LightningCLI can call it.

    A recipe may leave out `total`, which is then `num_training_steps`, and `peak`, which is then
    each group's own `lr` times its `lr_scale`. So `end="10%"` is a floor for each group, and
    `end=1e-5` one for all.

    >>> import torch
    >>> optimizer = torch.optim.SGD([torch.ones(1)], lr=0.5)
    >>> get_scheduler(optimizer, "warmup_linear", num_training_steps=100, warmup="10%").schedule
    [sequence(ramp(0.0, 0.5, 10), ramp(0.5, 0.0, 90))]

    Args:
        schedule: A recipe's name, a mapping with its `type` and arguments, or a schedule file. It
            may also be anything that `to_torch` takes, with these in the place of schedules.
        num_training_steps: The number of updates in the whole run, warm-up included. Do not
            multiply it by the number of processes.
        last_epoch: As in torch, the number of updates already applied, minus one.
        arguments: The recipe's, which replace those of a mapping or file, and `to_torch`'s options.
    """
    if isinstance(optimizer, str):
        raise ScheduleError(
            f"optimizer={shown(optimizer)} is text; the optimizer comes first, as in "
            "get_scheduler(optimizer, 'warmup_cosine', num_training_steps=1000, warmup=100)"
        )
    if last_epoch != -1:
        if "position" in arguments:
            raise ScheduleError("last_epoch and position both say where the run is; keep one")
        arguments["position"] = scalars.whole("last_epoch", last_epoch) + 1
    order = Order.of(schedule, num_training_steps, arguments)
    # torchtune saves no scheduler, so the optimizer's rates are all that shows a changed schedule.
    checked = order.options.get("position") and not order.options.get("allow_change")
    restored = _restored_rates(optimizer) if checked else []
    scheduler = order.scheduler(TorchScheduler, optimizer, Run())
    order.check_length(scheduler, Run(), "Give the two the same length")
    position = scheduler.position
    if restored and position and (found := stock.jump(restored, scheduler._assignment, position)):
        warn(
            f"the optimizer was restored with another rate than the schedule's, so {found}. Check "
            "the position and the schedule, or pass allow_change=True"
        )
    return scheduler


def _restored_rates(optimizer: Any) -> list[Any]:
    """The groups' rates, if they are those that the scheduler of an earlier job had set."""
    opened = optimizers.opened(optimizer)
    groups = optimizers.groups_of(opened)
    if any(map(Link.on, opened)) or not all("initial_lr" in group for group in groups):
        return []
    if not any(map(optimizers.looks_restored, opened)):
        return []
    return [optimizers.copied(group["lr"]) for group in groups]


@dataclass(frozen=True)
class Order:
    """What the user has asked for, before there is an optimizer or a run."""

    recipes: Any
    total: int | None
    sizes: Sizes
    options: Mapping[str, Any]

    @classmethod
    def of(cls, schedule: object, total: object, arguments: Mapping[str, Any]) -> "Order":
        rest = dict(arguments)
        options = {key: value for key in _OPTIONS if (value := rest.pop(key, None)) is not None}
        sizes = units.as_sizes(rest.pop("sizes", None))
        length = None if total is None else units.count("num_training_steps", total, least=1)
        return cls(read_recipes(schedule, rest), length, sizes, options)

    def schedules(self, run: Run) -> Any:
        """What `to_torch` takes. The user's own word on the run goes before the trainer's."""
        stated = replace(run, total=self.total or run.total, stated_sizes=self.sizes)
        return resolve(self.recipes, stated)

    def probe(self, run: Run) -> object:
        """The schedules with 1 for an open peak, which can be compared with another run's."""
        return _for_open_peaks(self.schedules(run), self.recipes, lambda of_peak: of_peak(1.0))

    def scheduler(self, build: Callable[..., _Scheduler], optimizer: Any, run: Run) -> _Scheduler:
        def maker(of_peak: _OfPeak) -> Maker:
            _require_a_rate(optimizer)
            # `scale` is how to_torch's users apply lr_scale, so it takes the place of that.
            return Maker(of_peak, reads_lr_scale="scale" not in self.options)

        schedules = _for_open_peaks(self.schedules(run), self.recipes, maker)
        return build(schedules, optimizer, **self.options)

    def check_length(self, scheduler: TorchScheduler, run: Run, repair: str) -> None:
        length = self.total or run.total
        totals = {s.total for s, _ in scheduler._assignment.rate_schedules if s and s.total}
        if length and totals and length not in totals:
            total = max(totals)
            result = "holds its last rate from there" if total < length else "is cut short"
            warn(
                f"the run has {length} updates and the schedule has {total}, so it {result}. A "
                f"recipe without a total fits the run. {repair}"
            )


def _for_open_peaks(schedules: Any, recipes: Any, convert: Callable[[_OfPeak], object]) -> Any:
    if isinstance(schedules, dict):
        return {key: _for_open_peaks(schedules[key], recipes[key], convert) for key in schedules}
    is_open = isinstance(recipes, OpenRecipe) and not isinstance(schedules, Schedule)
    return convert(schedules) if is_open else schedules


def _require_a_rate(optimizer: Any) -> None:
    opened = optimizers.opened(optimizer)
    groups = optimizers.groups_of(opened)
    if not any(guesses.bases_shown(groups)) and not any(map(optimizers.looks_restored, opened)):
        raise ScheduleError(
            "the recipe was given no peak, and every group of the optimizer has lr=0; give the "
            "recipe a peak, or the optimizer the rate to reach"
        )
