"""What each parameter group gets: its schedules, its base rate and its scale.

A group's base rate is its `initial_lr`, and otherwise its `lr`. A saved state goes before both. Its
scale is its factor on a schedule that the groups share, and comes from the ratios of the base
rates. The groups of all of a scheduler's optimizers are numbered as one list.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from lrsched.backends.torch import optimizers
from lrsched.backends.torch.optimizers import Group, default_rate, differs, plain
from lrsched.backends.torch.writer import settings
from lrsched.builders.parts import constant
from lrsched.errors import ScheduleError, choices, shown
from lrsched.ir.nodes import items
from lrsched.ir.schedule import Schedule, check_limits
from lrsched.numeric import scalars
from lrsched.plan import RATE_NAMES, Plan, Track
from lrsched.run.cooldowns import Cooldown, Edits, cooled
from lrsched.run.state import State, StateWriter


@dataclass(frozen=True)
class Maker:
    """Makes a schedule from a base rate. It is often a lambda, so a pickle keeps its results."""

    function: Callable[[float], Schedule] | None
    reads_lr_scale: bool = False
    made: dict[float, Schedule] = field(default_factory=dict)

    def peak(self, base: float, group: Group) -> float:
        return base * _factor(group, "lr_scale") if self.reads_lr_scale else base

    def __call__(self, base: float, group: Group) -> Schedule:
        if (peak := self.peak(base, group)) not in self.made:
            if self.function is None:
                raise ScheduleError(
                    f"a group with lr={peak:g} is new, and the function that makes schedules was "
                    "left out of the pickle; pass it to set_schedule"
                )
            if not isinstance(made := self.function(peak), Schedule):
                raise ScheduleError(
                    f"the function gave {shown(made)} for the base rate {peak:g}, and must give a "
                    "schedule. If it is a function of the step, as an Optax schedule is, tabulate "
                    "it with lrsched.from_callable(function, total)"
                )
            self.made[peak] = made
        return self.made[peak]


class Spec(NamedTuple):
    """The user's `schedule` and `scale`. A `maker` takes the place of the track of the rate."""

    tracks: Mapping[str, Track]
    maker: Maker | None
    scales: tuple[float, ...] | None

    @classmethod
    def of(cls, schedule: Any, scale: Any) -> "Spec":
        if scale is not None:
            scale = tuple(scalars.non_negative("scale", x) for x in items("scale", scale))
        named = {"lr": schedule} if _is_function(schedule) else schedule
        for key in RATE_NAMES if isinstance(named, Mapping) else ():
            if _is_function(function := named.get(key)):
                maker = function if isinstance(function, Maker) else Maker(function)
                return cls(Plan.of({**named, key: constant(0)}).tracks, maker, scale)
        return cls(Plan.of(schedule).tracks, None, scale)

    @property
    def shared(self) -> Schedule | None:
        """The schedule of the rate, if all groups have the same one."""
        track = self.tracks.get("lr")
        return track if isinstance(track, Schedule) and not self.maker else None

    def tracks_for(
        self, bases: Sequence[float], live: Sequence["LiveGroup"]
    ) -> Mapping[str, Track]:
        rates, owners = self.tracks.get("lr"), Counter(id(one.optimizer) for one in live)
        if self.maker:
            return {**self.tracks, "lr": tuple(map(self.maker, bases, (x.group for x in live)))}
        if isinstance(rates, tuple) and 1 < len(rates) == len(owners) < len(live):
            return {**self.tracks, "lr": tuple(self._for_groups(rates, owners.values(), bases))}
        return self.tracks

    def _for_groups(
        self, rates: Sequence[Schedule | None], counts: Iterable[int], bases: Sequence[float]
    ) -> Iterator[Schedule | None]:
        """From one schedule for each optimizer, whose groups keep their ratios."""
        for schedule, count in zip(rates, counts, strict=True):
            own, bases = bases[:count], bases[count:]
            if schedule is None or self.scales:
                yield from [schedule] * count
                continue
            ratios, problem = _ratios(own, schedule.peak, False)
            if problem:
                raise ScheduleError(problem)
            yield from (schedule if ratio == 1 else ratio * schedule for ratio in ratios)


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, Schedule)


class LiveGroup(NamedTuple):
    """A group as it is now."""

    group: Group
    optimizer: Any
    origin: int | None = None  # Its number in the assignment so far. None if it is new.


def live_groups(several: Sequence[Any]) -> list[LiveGroup]:
    """The groups of these optimizers, all taken as new."""
    return [LiveGroup(group, one) for one in several for group in one.param_groups]


class GroupRecord(NamedTuple):
    """What is known of a group, and can no longer be read from it once we have written to it."""

    base: float
    scale: float | None = None
    # Its own value of each other scheduled setting. None if it just follows the other groups.
    built: Mapping[str, float | None] = MappingProxyType({})
    is_added: bool = False


@dataclass(frozen=True)
class Assignment:
    """A `Spec`, fitted to the groups."""

    spec: Spec
    records: tuple[GroupRecord, ...]
    unedited: Plan  # Without the cool-downs.
    is_as_built: bool = True  # The base rates were read before any checkpoint replaced them.
    cooldowns: tuple[Cooldown, ...] = ()
    problem: str | None = None  # Why it cannot be applied, unless a state settles that.
    inherited: Edits = field(default_factory=Edits)  # Cool-downs that `unedited` has already.

    @cached_property
    def edits(self) -> Edits:
        return Edits.of(self.cooldowns, self.unedited.tracks) if self.cooldowns else self.inherited

    @cached_property
    def plan(self) -> Plan:
        return replace(self.unedited, tracks=cooled(self.unedited.tracks, self.cooldowns))

    @cached_property
    def bases(self) -> tuple[float, ...]:
        return tuple(record.base for record in self.records)

    @cached_property
    def rate_schedules(self) -> list[tuple[Schedule | None, float]]:
        """Each group's schedule of the rate, or None if it is left alone, and its scale."""
        return [self.plan.of_group("lr", i) for i in range(len(self.records))]

    @cached_property
    def states(self) -> StateWriter:
        return StateWriter(self.plan, self.bases)


def assign(
    spec: Spec,
    live: Sequence[LiveGroup],
    records: Sequence[GroupRecord],
    past: Assignment | None = None,
) -> Assignment:
    """The assignment that keeps what `records` know, and reads the rest from the groups."""
    groups, bases = [one.group for one in live], [record.base for record in records]
    tracks, offered = spec.tracks_for(bases, live), list(map(settings, groups))
    check_tracks(tracks, groups)
    shared = [
        name for name, track in tracks.items() if name != "lr" and isinstance(track, Schedule)
    ]
    complete = []
    for record, each, one in zip(records, offered, live, strict=True):
        built = {name: plain(each[name]) for name in shared if name in each} | dict(record.built)
        scale = _late_scale(spec, records, record, one) if record.scale is None else record.scale
        complete.append(record._replace(scale=scale, built=built))
    exempt = tuple(
        i
        for i, (record, each) in enumerate(zip(complete, offered, strict=True))
        if record.built.get("weight_decay", each.get("weight_decay")) == 0
    )
    for name in shared:
        values = {record.built.get(name) for record in complete} - {None}
        if len(values - {0} if name == "weight_decay" else values) > 1:
            raise ScheduleError(
                f"the groups differ in {name}: {shown(values)}. One schedule would level them; "
                "give a list with a schedule for each group, or None to leave one alone"
            )
    plan = Plan(tracks, tuple(record.scale or 0.0 for record in complete), exempt)
    if past is None:
        return Assignment(spec, tuple(complete), plan)
    return replace(past, spec=spec, records=tuple(complete), unedited=plan)


def assign_first(
    spec: Spec,
    live: Sequence[LiveGroup],
    records: Sequence[GroupRecord],
    restored: bool,
    k: int | None,
) -> Assignment:
    """A new scheduler's assignment. `k` is its position, or None if the groups had an earlier one.

    Where a checkpoint may have replaced what the groups were built with, a refusal has to wait.
    """
    bases, problem = [record.base for record in records], None
    if spec.scales and len(spec.scales) != len(live):
        raise ScheduleError(
            f"scale has {len(spec.scales)} factors for {len(live)} groups; give one for each"
        )
    scales = spec.scales or (None if spec.shared else (1.0,) * len(live))
    if spec.shared and not scales and all(record.scale is None for record in records):
        scales, problem = _ratios(bases, spec.shared.peak, restored)
    if scales:
        records = [record._replace(scale=x) for record, x in zip(records, scales, strict=True)]
    new = assign(spec, live, records)
    scheduled = ["initial_lr" in one.group for one in live]
    by_ratios = spec.shared and not spec.scales and len(live) > 1
    if restored and not (all(scheduled) or _shows_the_default(bases, live)):
        if spec.maker or (by_ratios and (len(set(bases)) > 1 or 0 in bases)):
            problem = (
                f"the optimizer has a past and no initial_lr, so its rates {shown(bases)} may have "
                "already decayed. Load the scheduler's state, or before you build the scheduler, "
                "set each group's 'initial_lr' to its rate at the peak"
            )
    else:
        problem = problem or unused_rate(new, live, None if restored else k)
    problem = problem or _ignored_setting(new, live)
    if problem and not (restored or (k is not None and any(scheduled)) or _may_be_decayed(live)):
        raise ScheduleError(problem)
    return replace(new, is_as_built=not restored, problem=problem)


def reassign(
    past: Assignment, spec: Spec, live: Sequence[LiveGroup], k: int, by: float, allow_change: bool
) -> Assignment:
    """The assignment for a new `spec` or changed groups, at update `k` and the multiplier `by`."""
    records = [
        _added(past, one, live) if one.origin is None else past.records[one.origin] for one in live
    ]
    problem = past.problem
    if not (spec.scales or (spec.shared and past.spec.shared)):
        scales = (1.0,) * len(live)  # A list or a function states the rates in full.
        if spec.shared:  # The groups keep their ratios. Without a match, the highest leads.
            peaks = [
                _own_peak(past, one.origin, e.base) for one, e in zip(live, records, strict=True)
            ]
            peak = next((x for x in peaks if _is_peak(x, spec.shared.peak)), max(peaks))
            scales, problem = _ratios(peaks, peak, allow_change)
        records = [record._replace(scale=x) for record, x in zip(records, scales, strict=True)]
    new = assign(spec, live, records, past)
    for i, one in enumerate(live):
        if one.origin is None and (spec.shared or spec.maker):
            problem = problem or _unclear_rate(past, new, live, i, k, by)
    return replace(new, problem=problem or _ignored_setting(new, live))


def _added(past: Assignment, one: LiveGroup, live: Sequence[LiveGroup]) -> GroupRecord:
    """A new group's record. Of a setting, it may name no value, or the one that the others hold."""
    older = [settings(x.group) for x in live if x.origin is not None]
    usual, own = [settings(getattr(one.optimizer, "defaults", {})), *older], settings(one.group)
    following = {
        name: None
        for name in past.plan.tracks.keys() - {"lr"}
        if name in own and any(own[name] == other.get(name) for other in usual)
        if own[name] or name != "weight_decay"
    }
    source = _copied_group(past, one, live)
    if source and source.origin is not None and not differs(one.group["lr"], source.group["lr"]):
        record, theirs = past.records[source.origin], settings(source.group)
        same = {name: x for name, x in record.built.items() if own.get(name) == theirs.get(name)}
        return record._replace(built=following | same, is_added=True)
    return GroupRecord(base_rate(one.group), None, following, is_added=True)


def _copied_group(past: Assignment, one: LiveGroup, live: Sequence[LiveGroup]) -> LiveGroup | None:
    """The group that a new one has copied. Each group's `initial_lr` is an object of its own."""
    copied = one.group.get("initial_lr")
    return next((x for x in live if x.origin is not None and past.bases[x.origin] is copied), None)


def _unclear_rate(
    past: Assignment, new: Assignment, live: Sequence[LiveGroup], i: int, k: int, multiplier: float
) -> str | None:
    """An added group's `lr` could be its rate now or its rate at the peak, unless those agree."""
    one, (schedule, _) = live[i], new.rate_schedules[i]
    rate, source = plain(one.group["lr"]), _copied_group(past, one, live)
    share = multiplier * schedule(k) / schedule.peak if schedule and schedule.peak else 1
    if source:  # A copied `initial_lr` does not overrule an `lr` that says something else.
        is_clear = rate == new.bases[i] or not differs(one.group["lr"], source.group["lr"])
    else:
        is_clear = "initial_lr" in one.group or not differs(share, 1) or bool(share and not rate)
    if is_clear or rate == default_rate(one.optimizer):
        return None
    beside = " and another group's initial_lr" if source else ""
    now = f", or initial_lr={rate / share:.9g} if that is its rate now" if share else ""
    return (
        f"group {i} was added with lr={rate:g}{beside} at update {k}, where the schedule is at "
        f"{100 * share:.3g}% of its peak. Give it initial_lr={rate:.9g} if that is its rate at the "
        f"peak{now}. To follow a group, add {{**that_group, 'params': new}}"
    )


def assign_from_state(
    current: Assignment, live: Sequence[LiveGroup], saved: State, allowed: bool
) -> Assignment:
    """The assignment under a saved state, which goes before what was only read from the groups.

    What the user has built anew stays, to be compared with the state like a new schedule.
    """
    spec, plan = current.spec, saved.plan
    if saved.bases is None or plan.scales is None or len(saved.bases) != len(live):
        return current
    pairs = zip(current.records, saved.bases, strict=True)
    bases = tuple(base if record.is_added else record.base for record, base in pairs)
    then = (plan.rate(i, saved.reached, saved.steering.multiplier) for i in range(len(live)))
    decayed = _may_be_decayed(live, bases) and not any(map(differs, bases, then))
    # One rate in all groups says nothing about their ratios, so the saved ones can be used.
    placeholders = len(set(bases)) == 1 and not (spec.maker or allowed)
    has_scales = bool(spec.shared and isinstance(plan.tracks.get("lr"), Schedule))
    if current.is_as_built and not (decayed or placeholders or bases == saved.bases):
        return current
    if current.problem and spec.shared and not (has_scales or spec.scales):
        return current
    records = []
    for i, record in enumerate(current.records):
        takes_scale = record.is_added if spec.scales else has_scales
        built = dict(record.built)
        if i not in plan.without_decay and (record.is_added or _is_decay_idle(current)):
            built["weight_decay"] = None  # If it shows 0, that is where its schedule stood.
        scale = plan.scales[i] if takes_scale else record.scale
        records.append(GroupRecord(saved.bases[i], scale, built, record.is_added))
    new = assign(spec, live, records, current)
    return replace(new, problem=_ignored_setting(new, live))


def saved_records(
    saved: State, built: Mapping[str, float], added: Collection[int]
) -> tuple[GroupRecord, ...]:
    """The records as a state has them, with the settings that its groups were `built` with."""
    plan = saved.plan
    shared = (name for name, one in plan.tracks.items() if isinstance(one, Schedule))
    following = {name: built.get(name) for name in shared if name != "lr"}
    exempt = following | {"weight_decay": 0.0} if "weight_decay" in following else following
    return tuple(
        GroupRecord(base, scale, exempt if i in plan.without_decay else following, i in added)
        for i, (base, scale) in enumerate(zip(saved.bases or (), plan.scales or (), strict=True))
    )


def _ratios(
    rates: Sequence[float], peak: float, may_be_old: bool
) -> tuple[tuple[float, ...], str | None]:
    """The scales that keep the ratios of these rates, and the problem if none is the peak.

    If they `may_be_old`, a lesser group's can equal a new peak by chance, and is not trusted.
    """
    reference, ones = min(rates, key=lambda rate: abs(rate - peak)), (1.0,) * len(rates)
    trusted = not may_be_old or reference in (rates[0], max(rates))
    if len(set(rates)) == 1:
        return ones, None
    if reference and trusted and _is_peak(reference, peak):
        return tuple(_ratio(rate, reference) for rate in rates), None
    return ones, (
        f"the groups have the rates {shown(list(rates))}, and "
        f"{'none is' if trusted else 'the main one is not'} the schedule's peak {peak:g}, so their "
        "scales are not known. Give one group that peak, or pass a function from a group's base "
        "rate to its schedule. Or build all with lr=1, and pass scale=[...] or a list of schedules"
    )


def _late_scale(
    spec: Spec, records: Sequence[GroupRecord], new: GroupRecord, one: LiveGroup
) -> float:
    """The scale of a new group, which gives it its base rate at the schedule's peak."""
    if not spec.shared or _is_peak(new.base, peak := spec.shared.peak) or not peak:
        return 1.0
    known = {record.base: record.scale for record in reversed(records) if record.scale is not None}
    reference = next((base for base in known if _is_peak(base, peak)), None)
    if new.base == default_rate(one.optimizer) and (new.base in known or not reference):
        return known.get(new.base, 1.0)  # The default is then no rate, but what the others have.
    return _ratio(new.base, reference or peak)


def unused_rate(new: Assignment, live: Sequence[LiveGroup], k: int | None) -> str | None:
    """The problem with an `lr` that the schedule would override, though it was meant to count.

    A schedule that peaks at ten times the `lr` is likely a factor on it. Only that is refused for
    the class's default, and if `k` is None, as the `lr` then served an earlier schedule.
    """
    for one, (schedule, scale) in zip(live, new.rate_schedules, strict=True):
        base, default = base_rate(one.group), default_rate(one.optimizer) or 0
        may_be_decayed = k is None and "initial_lr" not in one.group and base != default
        if schedule is None or new.spec.maker or may_be_decayed:
            continue
        peak = scale * schedule.peak
        meant = [x * y for x in (1, scale) for y in (schedule.peak, schedule(k or 0))]
        given = [base] if k is not None else [base, default]
        may_differ = k is None or optimizers.is_placeholder(base, one.optimizer)
        is_idle = base in (0, 1) or (may_differ and peak < 9.999 * base)
        if not (is_idle or any(_is_peak(rate, x) for rate in given for x in meant)):
            return (
                f"the optimizer was built with lr={base:g}, which would not be used: a schedule "
                f"gives rates, not factors, and this one peaks at {peak:g}. Build it with "
                f"lr={peak:g} (in Trainer, learning_rate; once it has trained, each group's "
                f"initial_lr), or give the schedule the peak {base:g}"
            )
    return None


def _ignored_setting(new: Assignment, live: Sequence[LiveGroup]) -> str | None:
    """The problem with a setting by which the groups ask for other values than they would get."""
    spec, driven = new.spec, [i for i, (one, _) in enumerate(new.rate_schedules) if one]
    if _is_decay_idle(new):
        return (
            "every group has weight_decay=0 and would keep it. Build the groups that are to follow "
            "its schedule with any other value, or on resume, load the scheduler's state"
        )
    if any(live[i].group.get("relative_step") for i in driven):
        return (
            "with relative_step=True, Adafactor sets its own rate and ignores the schedule; "
            "build it with relative_step=False, warmup_init=False and lr=schedule.peak"
        )
    for key in () if spec.scales else ("lr_scale", "lr_mult"):  # timm's and Megatron's.
        factors = [_factor(live[i].group, key) for i in driven]
        if set(factors) <= {1}:
            continue
        if key == "lr_scale" and spec.maker and spec.maker.reads_lr_scale:
            # This applies the factors, and mmengine's groups have them in their `lr` already.
            is_right = len(set(new.bases)) == 1 or not are_proportional(new.bases, factors)
        else:
            peaks = [_own_peak(new, i, 0) for i in driven]
            unit = spec.shared.peak if spec.shared else None
            is_right = are_proportional(peaks, factors, unit)
        if not is_right:
            return (
                f"the groups have {key} {shown(factors)}, which may or may not be in their rates "
                f"already. To apply it, pass scale=[g.get({key!r}, 1) for g in "
                "optimizer.param_groups]; to go without, pass the scale that you mean"
            )
    return None


def check_tracks(tracks: Mapping[str, Track], groups: Sequence[Group]) -> None:
    """Refuse schedules that the groups cannot follow."""
    offered = list(map(settings, groups))
    for name, track in tracks.items():
        if name not in (names := {key for each in offered for key in each}):
            raise ScheduleError(
                f"the optimizer has no number called {name!r}; {choices(name, names)}"
            )
        schedules = track if isinstance(track, tuple) else [track] * len(groups)
        if len(schedules) != len(groups):
            raise ScheduleError(
                f"{name} has {len(schedules)} schedules for {len(groups)} groups; give one for "
                "each (after add_param_group, with set_schedule)"
            )
        for i, (schedule, each) in enumerate(zip(schedules, offered, strict=True)):
            if schedule is None:
                continue
            check_limits(schedule)
            if isinstance(track, tuple) and name not in each:
                raise ScheduleError(f"group {i} has no {name}; give it None in the list")
            if name in ("beta1", "beta2") and schedule.peak >= 1:
                raise ScheduleError(f"{name} reaches {schedule.peak:g}; keep it below 1")
            if torch.is_tensor(value := each.get(name)) and not value.is_floating_point():
                raise ScheduleError(f"{name}={value} is a tensor of integers; use a float tensor")


def base_rate(group: Group) -> float:
    return plain(group.get("initial_lr", group.get("lr")))


def _own_peak(past: Assignment, group: int | None, base: float) -> float:
    schedule, scale = (None, 1.0) if group is None else past.rate_schedules[group]
    return base if not schedule or _is_peak(base, scale * schedule.peak) else scale * schedule.peak


def _shows_the_default(bases: Sequence[float], live: Sequence[LiveGroup]) -> bool:
    """Whether a group still has the rate that its optimizer was built with.

    A tensor proves nothing: a distributed checkpoint fills it, and so the default, in place.
    """
    floats = (one.optimizer for one in live if not torch.is_tensor(one.group["lr"]))
    return any(default_rate(optimizer) in bases for optimizer in floats)


def _may_be_decayed(live: Sequence[LiveGroup], bases: Sequence[float] = ()) -> bool:
    """A distributed checkpoint drops `initial_lr`, and plain SGD has no other sign of a past."""
    bases = bases or [base_rate(one.group) for one in live]
    return optimizers.is_stateless(live[0].optimizer) and not _shows_the_default(bases, live)


def _is_decay_idle(assignment: Assignment) -> bool:
    shared = isinstance(assignment.plan.tracks.get("weight_decay"), Schedule)
    return shared and len(assignment.plan.without_decay) == len(assignment.bases)


def _factor(group: Group, key: str) -> float:
    return 1.0 if group.get(key) is None else plain(group[key])


def are_proportional(
    values: Sequence[float], factors: Sequence[float], unit: float | None = None
) -> bool:
    """Whether each value is its factor times `unit`. Without a `unit`, any one number will do."""
    unit = unit or max(values) / (max(factors) or 1)
    return not any(differs(x, unit * factor) for x, factor in zip(values, factors, strict=True))


def _is_peak(rate: float, peak: float) -> bool:
    # In a schedule that is paced by tokens, no update need fall on the top of the curve. Its peak
    # is then a little below the rate that the user typed, so 1% is allowed on that side.
    return peak * (1 - 1e-6) <= rate <= peak * 1.01


def _ratio(a: float, b: float) -> float:
    """`a / b` of the decimals as typed, so that 1e-4 over 1e-3 is exactly 0.1, as in `scale`."""
    return float(Fraction(repr(a)) / Fraction(repr(b)))
