"""What `attach` does alike in every trainer."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from lrsched.backends.torch import groups, optimizers
from lrsched.backends.torch.from_recipe import OpenScheduler
from lrsched.backends.torch.scheduler import TorchScheduler
from lrsched.builders.parts import constant
from lrsched.errors import RunWarning, ScheduleError, choices, shown, warn
from lrsched.integrations.branching import OpenEdit
from lrsched.run.cooldowns import Edits
from lrsched.run.open_recipe import Run
from lrsched.run.state import State, is_state, read_state
from lrsched.shapes import ShapeLike
from lrsched.steering import as_plateau
from lrsched.units import Length, Rate

_Scheduler = TypeVar("_Scheduler", bound="AttachedScheduler")


@dataclass(frozen=True)
class Attachment:
    """What `attach` was asked for."""

    wanted: OpenScheduler
    metric: str | None  # What the plateau rule watches.
    edit: OpenEdit | None

    @classmethod
    def of(cls, schedule: object, arguments: Mapping[str, Any]) -> "Attachment":
        rest = dict(arguments)
        if key := next((key for key in ("position", "last_epoch") if key in rest), None):
            raise ScheduleError(
                f"attach takes no {key}, as the trainer knows where the run is; to begin further "
                "on in a schedule, use lrsched.shift"
            )
        metric, plateau = rest.pop("metric", None), rest.get("plateau")
        if (metric is None) != (plateau is None) or not isinstance(metric, str | None):
            raise ScheduleError(
                "plateau and metric go together; give the rule and the name of the value that it "
                "watches, as in plateau=lrsched.Plateau(patience=2), metric='eval_loss'"
            )
        if plateau is not None:
            as_plateau("plateau", plateau, lambda key, start: 0)  # Checked now, and resolved later.
        wanted = OpenScheduler.of(schedule, rest.pop("num_training_steps", None), rest)
        if (edit := OpenEdit.of(wanted.recipes)) and "scale" in wanted.options:
            raise ScheduleError(f"{edit.name!r} keeps the checkpoint's scales; remove scale")
        return cls(wanted, metric, edit)

    @property
    def is_a_cooldown(self) -> bool:
        return self.edit is not None and self.edit.name == "cooldown"

    def refuse_counting_calls(self) -> None:
        if self.wanted.options.get("clock") == "calls":
            raise ScheduleError(
                "clock='calls' would count updates here, and not epochs, as the trainer steps the "
                "scheduler after each. Remove it, and write lengths in epochs, as in '30 epochs'"
            )

    def scheduler(self, build: Callable[..., _Scheduler], optimizer: Any, run: Run) -> _Scheduler:
        """The scheduler. For an edit, each group keeps its own rate until the state is known."""
        wanted = self.wanted
        if self.edit:
            ones = [1] * len(optimizers.groups_of(optimizers.opened(optimizer)))
            wanted = replace(wanted, recipes=constant, options={**wanted.options, "scale": ones})
        scheduler = wanted.build(build, optimizer, run)
        scheduler.last_position = wanted.stated(run).total or math.inf
        wanted.check_length(scheduler, run)
        return scheduler

    def make_edit(
        self, edit: OpenEdit, scheduler: "AttachedScheduler", saved: State, run: Run
    ) -> bool:
        """Give the scheduler the saved schedule with the edit. Returns whether the edit is new."""
        edited = edit.applied(saved, self.wanted.stated(run))
        scheduler.adopt(edited)
        if self.is_a_cooldown:
            scheduler.last_position = edited.edits.cooldowns[-1].stop
        else:
            self.wanted.check_length(scheduler, run)
        scheduler.has_a_new_edit = edited is not saved
        return scheduler.has_a_new_edit

    def differs_between(self, planned: Run, found: Run) -> bool:
        """Whether the run as it was found would have been given another schedule."""
        if self.edit:
            has_an_end = self.is_a_cooldown or self.wanted.total or "total" in self.edit.arguments
            return not has_an_end and planned.total != found.total
        try:
            return self.wanted.probe(planned) != self.wanted.probe(found)
        except ScheduleError:
            return True


def is_far(planned: int, found: int) -> bool:
    """A length that is off by under 1% is not worth stopping a run for."""
    return abs(found - planned) > planned / 100


def wrong_length(planned: int, found: int) -> ScheduleError:
    return ScheduleError(
        f"the schedule was made for {planned} updates, and the run is already off by "
        f"{found - planned:+d}, as its epochs or batches make other numbers of updates than were "
        "foreseen. Pass attach the true num_training_steps. The run has been saved, and "
        "attach(trainer, 'extend', num_training_steps=...) goes on from there"
    )


def missing_metric(metric: str, names: Iterable[str]) -> ScheduleError:
    return ScheduleError(
        f"no metric={metric!r} has come from an evaluation or a training step; "
        + choices(metric, names)
    )


class AttachedScheduler(TorchScheduler):
    last_position: float = math.inf  # Where the trainer will stop.
    has_a_new_edit = False

    @property
    def cooldown_left(self) -> int | None:
        """The updates until a cool-down ends, if one was ordered."""
        cooldowns = self._driver.assignment.edits.cooldowns
        return max(cooldowns[-1].stop - self._driver.clock.updates, 0) if cooldowns else None

    def cooldown(
        self, steps: Length, shape: ShapeLike = "linear", end: Rate = 0, *, sync: bool = True
    ) -> None:
        before = self._driver.assignment
        super().cooldown(steps, shape, end, sync=sync)
        if error := self._cooldown_outlasts_the_run():
            self._driver.use(before)
            raise error

    def _cooldown_outlasts_the_run(self) -> ScheduleError | None:
        room = max(self.last_position - self._driver.clock.updates, 0)
        if (self.cooldown_left or 0) <= room:
            return None
        return ScheduleError(
            f"the trainer stops after {room} more updates, and the run's cool-down has "
            f"{self.cooldown_left} to go. To go past the trainer's end, resume from a checkpoint "
            f"with {self._driver.assignment.edits.cooldowns[-1].as_attach()}"
        )

    def warn_of_an_unfinished_cooldown(self) -> None:
        if self.cooldown_left:
            warn(
                RunWarning,
                f"the trainer has stopped {self.cooldown_left} updates before the end of the "
                "cool-down, so the weights are not annealed. Resume from its last checkpoint, "
                "without the early stopping or time limit that stopped it",
            )

    def adopt(self, saved: State) -> None:
        """Follow the state's schedules, in place of those that this was built with."""
        driver, plan, bases = self._driver, saved.plan, saved.bases or ()
        built = driver.assignment.records
        added = [i for i, record in enumerate(built) if record.is_added]
        pairs = ((x.base, y) for x, y in zip(built, bases, strict=False) if not x.is_added)
        is_alike = driver.allow_change or not any(optimizers.differs(*pair) for pair in pairs)
        if len(built) != len(bases) or not is_alike:
            raise ScheduleError(
                f"the checkpoint's groups were built with the rates {shown(list(bases))}, and "
                f"these with {shown(list(driver.assignment.bases))}. An edit goes on with the "
                "checkpoint's rates, so build the optimizer as that run did"
            )
        spec, rates = groups.Spec(plan.tracks, None, None), plan.tracks.get("lr")
        if isinstance(rates, tuple):
            made, first = {x: one for x, one in zip(bases, rates, strict=True) if one}, rates[0]
            if set(plan.scales or ()) != {1}:
                spec = spec._replace(scales=plan.scales)
            elif first and first.peak and tuple(map(made.get, bases)) == rates:
                # So that a group can still be added, as under the recipe.
                maker = groups.Maker(lambda base: base / first.peak * first, made=made)
                spec = spec._replace(maker=maker)
        new = groups.assign(spec, driver.live(), groups.saved_records(saved, {}, added))
        driver.use(replace(new, inherited=saved.edits))

    def begin(
        self, updates: int, state: Mapping[str, Any] | None, rates: Sequence[Any] | None = None
    ) -> None:
        """Go on from a saved state of our own, or else after the trainer's count of `updates`.

        `rates` are the restored optimizers' own, where the trainer lets them be seen.
        """
        if state is not None and is_state(state):
            if self.has_a_new_edit:  # It replaces a cool-down that the state is yet to begin.
                state = replace(read_state(state), edits=Edits()).to_data()
            super().load_state_dict(state)
            if error := self._cooldown_outlasts_the_run():
                raise error
            return
        if updates and state is None and not (rates or self._driver.allow_change):
            raise ScheduleError(
                f"the trainer has made {updates} updates, and has restored no scheduler, so the "
                f"run could go on or start anew. To go on from update {updates}, unchecked and "
                "without earlier cuts, pass allow_change=True. To start the schedule anew, load "
                "only the weights into a new trainer"
            )
        self.seek(updates)
        if state is not None or (updates and rates):
            stock = {"last_epoch": updates, **(state or {})}
            super().load_state_dict(stock | {"_last_lr": rates} if rates else stock)
