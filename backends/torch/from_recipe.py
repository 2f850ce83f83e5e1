"""`get_scheduler`: a scheduler from what a config can hold, with the optimizer first."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from lrsched import units
from lrsched.backends.torch import optimizers
from lrsched.backends.torch.groups import Maker, base_rate
from lrsched.backends.torch.scheduler import Optimizers, TorchScheduler
from lrsched.errors import RunWarning, ScheduleError, shown, warn
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.run.open_recipe import OpenRecipe, Run, read_recipes, resolve
from lrsched.steering import as_plateau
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
    """Make a torch scheduler from a recipe's name and arguments, as a config system holds them.

    This is `to_torch` with the optimizer first and everything else by name, so that Hydra and
    torchtune can call it. In LightningCLI, name `ScheduleCallback` instead, as Lightning would step
    this scheduler once per epoch.

    The recipe may leave out two arguments. One that is None counts as left out, and a recipe that
    is nested in another can leave out neither.

    - Without a `total`, the recipe takes `num_training_steps`. In a recipe that has no such
      argument, as `inverse_sqrt` has none, a length such as `"3%"` is a share of the run.
    - Without a `peak`, each group gets a schedule of its own, which peaks at the group's `lr`,
      times timm's `lr_scale` if the group has one. `end="10%"` is then a floor for each group.
      `end=1e-5` is one floor for all, which `lr_scale` does not scale as it does in timm. It must
      not lie above a group's peak. Only the recipe for the rate of all groups can
      leave out `peak`; one in a list, or for another hyperparameter, cannot.

    Args:
        optimizer: One optimizer, a list of them, or a container, as for `to_torch`.
        schedule: What the groups follow. It is one of these:

            - A recipe's name, with its arguments beside it, as in `"wsd", decay="20%"`.
            - A mapping with the recipe's `type` and arguments, such as
              `{"type": "wsd", "decay": "20%"}`, or the path of a schedule file, such as
              `"wsd.yaml"`.
            - Anything that `to_torch` takes, with the above in place of schedules, such as
              `{"lr": {"type": "wsd", "decay": 100}, "beta1": s}`.
        num_training_steps: The number of updates in the whole run, warm-up included. Do not
            multiply it by the number of processes. A schedule with another total gets a warning.
        last_epoch: The number of updates already applied, minus one, as in torch. The position is
            `last_epoch + 1`. If the optimizer was restored with another rate than the schedule's
            there, that is an error, unless you pass `allow_change=True`.
        **arguments: The recipe's arguments, which replace those of a mapping or file. They need
            `schedule` to be one recipe. These options go with any form of `schedule`:

            - `sizes` is a `Sizes`, or a mapping with its keys, for lengths in epochs, samples or
              tokens. What it gives replaces the same size in a mapping or file.
            - `scale` is as in `to_torch`. Without a `peak`, it multiplies each group's own
              schedule, floor included, and `lr_scale` is not read.
            - `position` is as in `to_torch`. Give either it or `last_epoch`.
            - `clock`, `allow_change` and `plateau` are as in `to_torch`.

    Returns:
        A `TorchScheduler`, whose first rate is written already.

    Example:
        >>> import torch
        >>> optimizer = torch.optim.SGD([torch.ones(1)], lr=0.5)
        >>> get_scheduler(optimizer, "warmup_linear", num_training_steps=100, warmup="10%").schedule
        [sequence(ramp(0.0, 0.5, 10), ramp(0.5, 0.0, 90))]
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
    wanted = OpenScheduler.of(schedule, num_training_steps, arguments)
    scheduler = wanted.build(TorchScheduler, _with_torchtunes_others(optimizer), Run())
    wanted.check_length(scheduler, Run())
    return scheduler


def _with_torchtunes_others(optimizer: Any) -> Any:
    """torchtune's `optimizer_in_bwd` has an optimizer for each weight, and shows only the first.

    It copies the rate to the others after each step, which is too late for the first update.
    """
    weight = next(iter(optimizers.opened(optimizer)[0].param_groups[0].get("params", ())), None)
    for hook in (getattr(weight, "_post_accumulate_grad_hooks", None) or {}).values():
        if inspect.isfunction(hook) and hook.__module__.startswith("torchtune."):
            each = inspect.getclosurevars(hook).nonlocals["optim_dict"].values()
            return [optimizer, *(one for one in each if one is not optimizer)]
    return optimizer


@dataclass(frozen=True)
class OpenScheduler:
    """A scheduler's recipes and options, which wait for an optimizer and a run."""

    recipes: Any
    total: int | None
    sizes: Sizes
    options: Mapping[str, Any]

    @classmethod
    def of(cls, schedule: object, total: object, arguments: Mapping[str, Any]) -> "OpenScheduler":
        rest = dict(arguments)
        options = {key: value for key in _OPTIONS if (value := rest.pop(key, None)) is not None}
        sizes = units.as_sizes(rest.pop("sizes", None))
        length = None if total is None else units.count("num_training_steps", total, least=1)
        return cls(read_recipes(schedule, rest), length, sizes, options)

    def stated(self, run: Run) -> Run:
        """The run, in which a length or size from the user replaces the trainer's."""
        return replace(run, total=self.total or run.total, stated_sizes=self.sizes)

    def probe(self, run: Run) -> object:
        """The schedules with 1 for an open peak, which can be compared with another run's."""
        return self._schedules(run, lambda of_peak: of_peak(1.0))

    def build(self, kind: Callable[..., _Scheduler], optimizer: Any, run: Run) -> _Scheduler:
        def maker(of_peak: _OfPeak) -> Maker:
            _require_a_rate(optimizer)
            # `scale` is how to_torch's users apply lr_scale, so it takes the place of that.
            return Maker(of_peak, reads_lr_scale="scale" not in self.options)

        schedules, options = self._schedules(run, maker), dict(self.options)
        if "plateau" in options:
            options["plateau"] = as_plateau("plateau", options["plateau"], self.stated(run).updates)
        return kind(schedules, optimizer, **options)

    def _schedules(self, run: Run, convert: Callable[[_OfPeak], object]) -> Any:
        return _for_open_peaks(resolve(self.recipes, self.stated(run)), self.recipes, convert)

    def check_length(self, scheduler: TorchScheduler, run: Run) -> None:
        """Warn if no schedule of the rate has the run's length as its total."""
        length = self.total or run.total
        totals = {s.total for s, _ in scheduler._driver.assignment.rate_schedules if s and s.total}
        if length and totals and length not in totals:
            total = max(totals)
            result = "holds its last rate from there" if total < length else "is cut short"
            warn(
                RunWarning,
                f"the run has {length} updates and the schedule has {total}, so it {result}. "
                "Change the run's length, or leave the recipe's total out. If this is meant, or "
                f"the run's length is misjudged, pass num_training_steps={total}",
            )


def _for_open_peaks(schedules: Any, recipes: Any, convert: Callable[[_OfPeak], object]) -> Any:
    """`schedules`, with `convert` applied to each recipe that is still a function of its peak."""
    if isinstance(schedules, dict):
        return {key: _for_open_peaks(schedules[key], recipes[key], convert) for key in schedules}
    is_open = isinstance(recipes, OpenRecipe) and not isinstance(schedules, Schedule)
    return convert(schedules) if is_open else schedules


def _require_a_rate(optimizer: Any) -> None:
    opened = optimizers.opened(optimizer)
    groups = optimizers.groups_of(opened)
    if not any(map(base_rate, groups)) and not any(map(optimizers.has_a_past, opened)):
        raise ScheduleError(
            "the recipe was given no peak, and every group of the optimizer has lr=0; give the "
            "recipe a peak, or the optimizer the rate to reach"
        )
