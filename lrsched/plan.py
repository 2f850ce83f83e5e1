"""A plan: which schedule drives which hyperparameter of which group, and how two plans differ.

Users give one schedule, a list with one for each group, or a mapping of hyperparameters. A `Plan`
is the one form for all three, which both back ends and the checkpoint state share. What it holds
for one hyperparameter is called a track.

A run that resumes with an edited config could jump to another rate without a sign. So each load
goes through `check_change`, which compares the two plans by their values and not by how they are
written. A change to the updates already applied is an error, and a later one is as meant.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lrsched.errors import RunWarning, ScheduleError, shown, warn
from lrsched.ir.compare import compare
from lrsched.ir.nodes import is_list, items
from lrsched.ir.schedule import Schedule, as_schedule

PerGroup: TypeAlias = Schedule | Sequence[Schedule | None]
Schedules: TypeAlias = PerGroup | Mapping[str, PerGroup]
Track: TypeAlias = Schedule | tuple[Schedule | None, ...]

RATE_NAMES = ("lr", "learning_rate")
_OPTAX_NAMES = {"learning_rate": "lr", "b1": "beta1", "b2": "beta2"}


@dataclass(frozen=True)
class Plan:
    """For each hyperparameter, one schedule for all groups or one for each.

    None in place of a group's schedule leaves that group alone.

    The last two fields are used only in torch. `scales` multiply the groups' rates. `without_decay`
    lists the groups whose weight decay stays 0 when all groups share one schedule of it.
    """

    tracks: Mapping[str, Track]
    scales: tuple[float, ...] | None = None
    without_decay: tuple[int, ...] = ()

    @classmethod
    def of(cls, schedules: object) -> "Plan":
        """From a schedule, a list of them, or a mapping from hyperparameters to either."""
        named = schedules if isinstance(schedules, Mapping) else {"lr": schedules}
        tracks: dict[str, Track] = {}
        for key in items("schedule", list(named)):
            name = _OPTAX_NAMES.get(key, key)
            if not isinstance(name, str) or name in tracks:
                raise ScheduleError(f"{shown(key)} is not a new hyperparameter's name; remove it")
            place = key if named is schedules else "schedule"
            if is_list(named[key]):
                tracks[name] = _one_for_each(place, named[key])
            else:
                tracks[name] = as_schedule(place, named[key])
        return cls(tracks)

    def as_given(self) -> Schedules:
        """The schedules in the plainest form that the back ends take."""
        form = {k: list(v) if isinstance(v, tuple) else v for k, v in self.tracks.items()}
        return form["lr"] if list(form) == ["lr"] else form

    def of_group(self, name: str, group: int) -> tuple[Schedule | None, float]:
        """A group's schedule for this hyperparameter, and the factor that multiplies it."""
        track = self.tracks.get(name)
        scale = self.scales[group] if self.scales and name == "lr" else 1.0
        if isinstance(track, tuple):
            return track[group], scale
        return track, 0.0 if name == "weight_decay" and group in self.without_decay else scale

    def scaled(self, name: str, group: int) -> Schedule | None:
        """A group's schedule with its factor in it, or None if it is left alone."""
        schedule, scale = self.of_group(name, group)
        return schedule if schedule is None or scale == 1 else scale * schedule

    def rate(self, group: int, k: int, multiplier: float) -> float | None:
        """A group's rate at update `k`, or None if it is left alone."""
        schedule, scale = self.of_group("lr", group)
        return None if schedule is None else scale * multiplier * schedule(k)

    def only(self, groups: Iterable[int]) -> "Plan":
        """The plan for some of its groups."""
        kept = list(groups)

        def some(each: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(each[i] for i in kept)

        tracks = {k: some(v) if isinstance(v, tuple) else v for k, v in self.tracks.items()}
        exempt = tuple(i for i, group in enumerate(kept) if group in self.without_decay)
        return Plan(tracks, self.scales and some(self.scales), exempt)

    def groups(self, name: str) -> int | None:
        """How many groups the plan tells apart for this hyperparameter."""
        track = self.tracks[name]
        if isinstance(track, tuple):
            return len(track)
        return len(self.scales) if self.scales and name == "lr" else None


def _one_for_each(place: str, schedules: object) -> Track:
    members = items(place, schedules)
    if all(member is None for member in members):
        raise ScheduleError(f"{place} holds only None; give at least one group a schedule")
    return tuple(
        None if member is None else as_schedule(f"{place}[{i}]", member)
        for i, member in enumerate(members)
    )


def map_schedules(function: Callable[[Schedule], Any], schedules: Schedules) -> Any:
    """`function` of each schedule, in the form and under the keys in which they were given."""
    Plan.of(schedules)
    if isinstance(schedules, Mapping):
        return {key: map_schedules(function, value) for key, value in schedules.items()}
    if isinstance(schedules, Schedule):
        return function(schedules)
    distinct = {id(one): one for one in schedules if one is not None}
    results = {key: function(one) for key, one in distinct.items()}
    return [results.get(id(one)) for one in schedules]  # What was shared stays shared.


class _Pair(NamedTuple):
    place: str
    old: Schedule
    new: Schedule


_WAYS_OUT = (
    "Pass allow_change=True to go on with the new one, "
    "or use lrsched.from_state(state) to get a saved schedule back"
)


def check_change(
    old: Plan, new: Plan, position: int, allow_change: bool, *, deliberate: bool = False
) -> None:
    """Refuse a new plan that rewrites updates 0 to `position`.

    A `deliberate` change is one that the user asked for, as with `set_schedule`. It may differ from
    `position` on.
    """
    last = position - 1 if deliberate else position
    if allow_change:
        return
    if old.tracks.keys() != new.tracks.keys():
        raise ScheduleError(
            f"the run so far scheduled {sorted(old.tracks)}, "
            f"and the new plan schedules {sorted(new.tracks)}. {_WAYS_OUT}"
        )
    found = [(compare(pair.old, pair.new), pair) for pair in _pairs(old, new)]
    if partings := [(k, pair) for (k, _), pair in found if k is not None and k <= last]:
        k, (place, before, after) = min(partings, key=lambda parting: parting[0])
        was, now = f"{before(position):.6g}", f"{after(position):.6g}"
        there = f"both give {now}" if was == now else f"it would jump from {was} to {now}"
        raise ScheduleError(
            f"the schedule of {place} has changed, first at update {k}, and the run is at "
            f"update {position}, where {there}.\n  so far: {before}\n  new:    {after}\n"
            f"{_WAYS_OUT}. If the run's length has changed, use lrsched.extend, or in a trainer, "
            "attach(trainer, 'extend')"
        )
    if sampled := [(k, pair.place) for (_, k), pair in found if k is not None and k <= last]:
        k, place = min(sampled)
        warn(
            RunWarning,
            f"the schedule of {place} is written differently, and from update {k} on, only a "
            "sample of its rates was compared with the earlier ones. None of them differs",
        )


def _pairs(old: Plan, new: Plan) -> Iterator[_Pair]:
    """The old and new schedules to compare. Plans whose groups do not match are refused."""
    for name, track in old.tracks.items():
        counts = old.groups(name), new.groups(name)
        other = new.tracks[name]
        if isinstance(track, Schedule) and isinstance(other, Schedule) and not any(counts):
            yield _Pair(name, track, other)
            continue
        if None not in counts and counts[0] != counts[1]:
            raise ScheduleError(
                f"the run so far had {counts[0]} groups, and the new plan has {counts[1]}; "
                "give the optimizer the same groups first, or pass allow_change=True"
            )
        seen = set()
        for group in range(counts[0] or counts[1] or 0):
            (a, a_scale), (b, b_scale) = old.of_group(name, group), new.of_group(name, group)
            if a is None or b is None:
                if a is b:
                    continue
                was, now = (
                    ("left alone", "schedules it") if a is None else ("scheduled", "does not")
                )
                raise ScheduleError(
                    f"the run so far {was} {name} in group {group}, and the new plan {now}. "
                    f"{_WAYS_OUT}"
                )
            if a_scale != b_scale:
                a, b = (a if a_scale == 1 else a_scale * a), (b if b_scale == 1 else b_scale * b)
            elif (id(a), id(b)) in seen:
                continue
            else:
                seen.add((id(a), id(b)))
            yield _Pair(
                name if max(filter(None, counts)) == 1 else f"{name} in group {group}", a, b
            )
