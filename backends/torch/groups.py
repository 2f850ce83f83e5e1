"""What the user asked for, what each parameter group gets, and whether the two fit.

The groups of all of a scheduler's optimizers are numbered as one list. Nothing here is inferred;
that is left to `guesses.py`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from lrsched import scalars
from lrsched.backends.torch.optimizers import Group, plain
from lrsched.backends.torch.writer import settings
from lrsched.errors import ScheduleError, choices, shown
from lrsched.ir.nodes import items
from lrsched.ir.schedule import Schedule, as_schedule, check_limits
from lrsched.live_edits import Cooldown, cooled
from lrsched.parts import constant
from lrsched.plan import RATE_NAMES, Plan, Track
from lrsched.state import State, StateWriter


class Maker:
    """Makes a schedule from a base rate. It is often a lambda, so a pickle keeps its results."""

    def __init__(
        self, function: Callable[[float], Schedule] | None, reads_lr_scale: bool = False
    ) -> None:
        self._function, self.reads_lr_scale = function, reads_lr_scale
        self._made: dict[float, Schedule] = {}

    @classmethod
    def of(cls, past: "Assignment", groups: Sequence[Group], reads_lr_scale: bool) -> "Maker":
        """A maker for an unpickled scheduler. It has no function, only these groups' results."""
        maker = cls(None, reads_lr_scale)
        pairs = zip(maker.arguments(past.bases, groups), past.rate_schedules, strict=True)
        maker._made = {argument: schedule for argument, (schedule, _) in pairs if schedule}
        return maker

    def arguments(self, bases: Sequence[float], groups: Sequence[Group]) -> Sequence[float]:
        """What the function is given for each group."""
        if not self.reads_lr_scale:
            return bases
        factors = (1 if g.get("lr_scale") is None else plain(g["lr_scale"]) for g in groups)
        return [base * factor for base, factor in zip(bases, factors, strict=True)]

    def __call__(self, base: float) -> Schedule:
        if base not in self._made:
            if self._function is None:
                raise ScheduleError(
                    f"a group with lr={base:g} is new, and the function that makes schedules was "
                    "left out of the pickle; pass it to set_schedule"
                )
            self._made[base] = as_schedule(
                f"the function's result for {base:g}", self._function(base)
            )
        return self._made[base]


@dataclass(frozen=True)
class Request:
    """The user's `schedule` and `scale`. A `maker` takes the place of the track of the rate."""

    tracks: Mapping[str, Track]
    maker: Maker | None
    scales: tuple[float, ...] | None
    cooldowns: tuple[Cooldown, ...] = ()

    @classmethod
    def of(cls, schedule: Any, scale: Any) -> "Request":
        scales = None
        if scale is not None:
            scales = tuple(scalars.non_negative("scale", x) for x in items("scale", scale))
        named = {"lr": schedule} if _is_function(schedule) else schedule
        for key in RATE_NAMES if isinstance(named, Mapping) else ():
            if _is_function(named.get(key)):
                tracks = Plan.of({**named, key: constant(0)}).tracks
                maker = named[key] if isinstance(named[key], Maker) else Maker(named[key])
                return cls(tracks, maker, scales)
        return cls(Plan.of(schedule).tracks, None, scales)

    @property
    def shared(self) -> Schedule | None:
        """The schedule of the rate, if all groups have the same one."""
        return None if self.maker else shared_rate(self.tracks)

    def tracks_for(self, bases: Sequence[float], groups: Sequence[Group]) -> Mapping[str, Track]:
        return cooled(self.unedited(bases, groups), self.cooldowns)

    def unedited(self, bases: Sequence[float], groups: Sequence[Group]) -> Mapping[str, Track]:
        if not self.maker:
            return self.tracks
        return {**self.tracks, "lr": tuple(map(self.maker, self.maker.arguments(bases, groups)))}


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, Schedule)


def shared_rate(tracks: Mapping[str, Track]) -> Schedule | None:
    track = tracks.get("lr")
    return track if isinstance(track, Schedule) else None


@dataclass(frozen=True)
class Assignment:
    """A plan fitted to the groups: the schedules, base rate and scale that each one has."""

    plan: Plan
    bases: tuple[float, ...]  # The rates that the groups were built with.
    built: Mapping[str, float]  # The same for other settings that follow one shared schedule.
    doubt: str | None = None  # Why the plan cannot be applied unless a state is loaded first.
    unsure: tuple[int, ...] = ()  # Added groups whose base and scale a state may know better.
    multiplier: float = 1.0
    cooled: bool = False  # A cool-down that was ordered during the run is in the plan.

    @classmethod
    def of(cls, saved: State) -> "Assignment":
        return cls(saved.plan, saved.bases or (), {}, multiplier=saved.steering.multiplier)

    @property
    def scales(self) -> tuple[float, ...]:
        return self.plan.scales or ()

    @cached_property
    def rate_schedules(self) -> list[tuple[Schedule | None, float]]:
        """Each group's schedule of the rate, or None if it is left alone, and its scale."""
        if "lr" not in self.plan.tracks:
            return [(None, 1.0)] * len(self.bases)
        return [self.plan.of_group("lr", i) for i in range(len(self.bases))]

    def rate(self, group: int, k: int) -> float | None:
        schedule, scale = self.rate_schedules[group]
        return None if schedule is None else scale * self.multiplier * schedule(k)

    @cached_property
    def spent_from(self) -> int | None:
        """The position by which every schedule of the rate has ended at 0, if there is one."""
        schedules = {id(s): s for s, _ in self.rate_schedules if s is not None}.values()
        ends = [s.total for s in schedules if s.total is not None and s(s.total) == 0]
        return max(ends) if ends and len(ends) == len(schedules) else None

    @property
    def decay_is_idle(self) -> bool:
        """Whether the weight decay has a schedule that no group follows."""
        shared = isinstance(self.plan.tracks.get("weight_decay"), Schedule)
        return shared and len(self.plan.without_decay) == len(self.bases)

    @cached_property
    def states(self) -> StateWriter:
        # While in doubt, a state is only the template that a distributed checkpoint loads into,
        # so the guessed base rates and scales stay out of it.
        if self.doubt:
            return StateWriter(Plan(self.plan.tracks), None)
        return StateWriter(self.plan, self.bases)


def check_tracks(tracks: Mapping[str, Track], groups: Sequence[Group]) -> None:
    """Refuse schedules that the groups cannot follow."""
    offered = list(map(settings, groups))
    for name, track in tracks.items():
        if not any(name in each for each in offered):
            names = {key for each in offered for key in each}
            raise ScheduleError(
                f"the optimizer has no number called {name!r}; {choices(name, names)}"
            )
        if isinstance(track, tuple) and len(track) != len(groups):
            raise ScheduleError(
                f"{name} has {len(track)} schedules for {len(groups)} groups; give one for each "
                "(after add_param_group, with set_schedule)"
            )
        for i, each in enumerate(offered):
            if not isinstance(track, tuple):
                _check_setting(name, each.get(name), track)
            elif (schedule := track[i]) is not None:
                if name not in each:
                    raise ScheduleError(f"group {i} has no {name}; give it None in the list")
                _check_setting(name, each[name], schedule)


def _check_setting(name: str, value: object, schedule: Schedule) -> None:
    check_limits(schedule)
    if name in ("beta1", "beta2") and schedule.peak >= 1:
        raise ScheduleError(f"{name} reaches {schedule.peak:g}; keep it below 1")
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        raise ScheduleError(f"{name}={value} is a tensor of integers; make it a float tensor")


def as_built(
    plan: Plan,
    groups: Sequence[Group],
    before: Assignment | None = None,
    added: Mapping[int, Group] | None = None,
) -> dict[str, float]:
    """The value that the groups were built with, for each setting that shares one schedule.

    If they differ in it, that is refused, as the schedule would level them. `added` gives the
    optimizer's defaults for each group that has come since the assignment `before`.
    """
    built, added = dict(before.built if before else {}), added or {}
    for name, track in plan.tracks.items():
        if name == "lr" or isinstance(track, tuple):
            continue
        present = _values(name, dict(enumerate(groups)))
        exempt = plan.without_decay if name == "weight_decay" else ()
        if before and name in before.plan.tracks:
            # The older groups hold scheduled values by now, so only the added ones can differ.
            usual = _among(present, present.keys() - added) | {*_values(name, added).values()}
            values = _among(present, added.keys() - exempt) - usual
            values |= {built[name]} if name in built else set()
        else:
            values = _among(present, present.keys() - exempt)
        if len(values) > 1:
            raise ScheduleError(
                f"the groups differ in {name}: {shown(sorted(values))}. One schedule would level "
                "them; give a list with a schedule for each group, or None to leave one alone"
            )
        if values:
            built[name] = values.pop()
    return built


def _values(name: str, groups: Mapping[int, Group]) -> dict[int, float]:
    offered = {i: settings(group) for i, group in groups.items()}
    return {i: plain(each[name]) for i, each in offered.items() if name in each}


def _among(values: Mapping[int, float], groups: Collection[int]) -> set[float]:
    return {value for i, value in values.items() if i in groups}
