"""Every inference about the groups' base rates and scales.

A group's base rate is the `lr` that it was built with, and its scale is its factor on a shared
schedule. The scales come from the ratios of the base rates, but a group's `lr` shows its base rate
only until something writes to it, and `initial_lr` is often missing or copied from another group.
So the base rates have to be worked out, in four cases: a new or restored optimizer (`assign`), one
that had an earlier scheduler (`inherit`), a group that is added later (`read` and `refit`), and a
state that is loaded (`resumed`).

A saved state or an argument always goes before a guess. A rate is judged by its value, and never by
which object holds it. Where two readings remain, the result carries a `doubt`. `advice.py` warns of
a reading's doubt, and an assignment's is an error at the first update unless a state settles it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from lrsched.backends.torch.clock import Clock
from lrsched.backends.torch.groups import Assignment, Request, as_built, check_tracks, shared_rate
from lrsched.backends.torch.optimizers import Group, default_rate, differs, holds, plain, usual_rate
from lrsched.backends.torch.writer import settings
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule
from lrsched.plan import Plan
from lrsched.state import State

_WAYS_OUT = (
    "Pass scale=[...] with a factor for each group, a list with a schedule for each group, "
    "or a function from a group's base rate to its schedule"
)
_LOAD_FIRST = "Load the scheduler's state before the first update"


class Seen(NamedTuple):
    """A group as it is now."""

    group: Group
    optimizer: Any
    origin: int | None = None  # Its number in the assignment so far. None if it is new.
    loaded: bool = False  # Its optimizer has loaded a state since that assignment.


class Reading(NamedTuple):
    """What a group's rate was taken to mean."""

    base: float
    model: int | None = None  # The group of the assignment so far whose scale it takes.
    # Why another reading is possible. `Advice.of_added_groups` explains each to the user, except
    # "loaded": that group came with a checkpoint, and the scheduler's state may know it better.
    doubt: Literal["tie", "initial_lr", "earlier", "tenth", "loaded"] | None = None
    given: float = 0.0  # The `lr` that an added group came with.


def assign(
    request: Request, seen: Sequence[Seen], restored: bool, known: Sequence[float | None] = ()
) -> Assignment:
    """The first assignment. `known` has the scales that an earlier scheduler gave the groups."""
    groups = [one.group for one in seen]
    bases = bases_shown(groups)
    without_decay = tuple(i for i, group in enumerate(groups) if _has_no_decay(group))
    plan = Plan(request.tracks_for(bases, groups), None, without_decay)
    check_tracks(plan.tracks, groups)
    built = as_built(plan, groups)
    scales = request.scales or (1.0,) * len(groups)
    if len(scales) != len(groups):
        raise ScheduleError(
            f"scale={shown(list(scales))} has {len(scales)} factors for {len(groups)} groups; "
            "give one for each"
        )
    doubt = None
    to_scale = None if request.scales else request.shared
    decayed = restored and not all("initial_lr" in group for group in groups)
    in_question = to_scale and len(groups) > 1 and (len(set(bases)) > 1 or bases[0] == 0)
    if decayed and (request.maker or in_question):
        doubt = (
            f"the optimizer was restored without initial_lr, so its rates {shown(list(bases))} "
            f"have already decayed and do not tell the groups' base rates. {_LOAD_FIRST}. "
            f"Without one: {_WAYS_OUT}, and set initial_lr in each group"
        )
    elif to_scale and any(scale is not None for scale in known):
        pairs = [(b, scale) for b, scale in zip(bases, known, strict=True) if scale is not None]
        scales = _completed(known, pairs, to_scale, bases, seen)
    elif to_scale:
        try:
            scales = _ratios(bases, to_scale.peak, restored)
        except ScheduleError as error:
            if not restored:
                raise
            doubt = str(error)
    result = Assignment(replace(plan, scales=scales), bases, built, doubt)
    if restored and result.decay_is_idle:
        doubt = (
            "the optimizer was restored with weight_decay=0 in every group, which does not tell "
            f"the groups that follow its schedule. {_LOAD_FIRST}, or give a list of schedules"
        )
    return replace(result, doubt=doubt)


def read(past: Assignment, seen: Sequence[Seen], clock: Clock, last: float) -> list[Reading]:
    """Each group's base rate. `last` is the multiplier that the last update applied."""
    return [
        _added(past, one, clock, last)._replace(given=plain(one.group.get("lr")))
        if one.origin is None
        else Reading(past.bases[one.origin], one.origin)
        for one in seen
    ]


def _added(past: Assignment, seen: Seen, clock: Clock, last_multiplier: float) -> Reading:
    """Read the `lr` of a group that was added during the run.

    If it equals the present rate of another group, the new group follows that one. Any other `lr`
    is the rate that the new group is to have at the schedule's peak.
    """
    group = seen.group
    if seen.loaded:
        return Reading(_base(group), doubt="loaded")
    rate, default = plain(group.get("lr")), default_rate(seen.optimizer)
    is_round = math.isclose(rate, float(f"{rate:.2g}"))  # Two digits suggest a typed number.
    twins = _groups_at(past, group, clock.position) or _groups_at(past, group, clock.updates)
    if "initial_lr" in group:
        # It was either typed, or copied from another group along with the other settings.
        initial = _base(group)
        if copied := [i for i in twins if past.bases[i] == initial]:
            return Reading(initial, copied[0], "tie" if _are_unlike(past, copied) else None)
        if initial == rate or initial not in past.bases:
            return Reading(initial)
        if rate in (0, default):
            return Reading(initial, doubt="initial_lr")
    then = replace(past, multiplier=last_multiplier)
    last = _groups_at(then, group, clock.updates - 1) if clock.updates else []
    if models := twins or (not is_round and last):
        model = models[0]
        # Where the schedule is level, a typed number can easily equal a group's rate by chance.
        level = past.rate(model, clock.updates + 1) == past.rate(model, clock.updates)
        typed = rate in (0, default, *past.bases) or (level and is_round)
        tie = (typed and not _peaks_at(past, model, rate)) or _are_unlike(past, models)
        return Reading(past.bases[model], model, "tie" if tie else None)
    if (last and not _peaks_at(past, last[0], rate)) or ("initial_lr" in group and not is_round):
        return Reading(rate, doubt="earlier")
    now = past.rate(0, clock.position) or 0
    tenth = math.isclose(10 * rate, now) and not _peaks_at(past, 0, now)
    return Reading(rate, doubt="tenth" if tenth and shared_rate(past.plan.tracks) else None)


def _groups_at(past: Assignment, added: Group, k: int) -> list[int]:
    """The groups whose rate at `k` is the added one's `lr`."""
    rates = ((i, past.rate(i, k)) for i in range(len(past.bases)))
    return [i for i, rate in rates if rate is not None and holds(added.get("lr"), rate)]


def refit(
    past: Assignment,
    request: Request,
    seen: Sequence[Seen],
    readings: Sequence[Reading],
    allow_change: bool = False,
) -> Assignment:
    """The assignment for a new request, or for groups that were added, removed or replaced."""
    groups, bases = [one.group for one in seen], tuple(reading.base for reading in readings)
    added = {
        i: getattr(one.optimizer, "defaults", {})
        for i, one in enumerate(seen)
        if one.origin is None
    }
    without_decay = tuple(
        i
        for i, one in enumerate(seen)
        if (_has_no_decay(one.group) if i in added else one.origin in past.plan.without_decay)
    )
    plan = Plan(request.tracks_for(bases, groups), None, without_decay)
    check_tracks(plan.tracks, groups)
    built = as_built(plan, groups, past, added)
    shared = request.shared
    if shared and not request.scales and not shared_rate(past.plan.tracks):
        scales = _ratios_in_use(past, readings, shared.peak, allow_change)
    elif shared or request.scales:
        known = [None if one.model is None else past.scales[one.model] for one in readings]
        pairs = list(zip(past.bases, past.scales, strict=True))
        scales = _completed(known, pairs, shared, bases, seen)
    else:
        scales = (1.0,) * len(groups)  # A list or a function states the rates in full.
    unsure = tuple(
        i
        for i, (one, reading) in enumerate(zip(seen, readings, strict=True))
        if reading.doubt in ("tie", "loaded") or one.origin in past.unsure
    )
    return Assignment(replace(plan, scales=scales), bases, built, past.doubt, unsure)


class Heritage(NamedTuple):
    """What a new scheduler finds on one optimizer."""

    seen: Sequence[Seen]  # The groups as they were before any scheduler wrote to them.
    restored: bool
    past: Assignment | None = None  # An earlier scheduler's.
    share: int = 0  # How many of that one's groups were this optimizer's.
    readings: Sequence[Reading] = ()
    as_built: bool = False  # That scheduler saw the groups before they were restored.


def inherit(
    past: Assignment, seen: Sequence[Seen], clock: Clock
) -> tuple[list[Seen], list[Reading]]:
    """The groups as they were before an earlier scheduler wrote to them, by that one's clock."""
    readings, position = read(past, seen, clock, past.multiplier), clock.position
    written = ((one, past.rate(one.origin, position)) for one in seen if one.origin is not None)
    if any(rate is not None and differs(one.group["lr"], rate) for one, rate in written):
        # The rates have been set by hand since, and are the new base rates.
        readings = [Reading(plain(one.group["lr"])) for one in seen]
    groups = []
    for one, reading in zip(seen, readings, strict=True):
        group = {**one.group, "initial_lr": reading.base}
        if one.origin is not None:
            group |= {name: past.built[name] for name in past.built.keys() & settings(one.group)}
        if one.origin in past.plan.without_decay:
            group["weight_decay"] = 0
        groups.append(Seen(group, one.optimizer))
    return groups, readings


def known_scales(heirs: Sequence[Heritage]) -> list[float | None]:
    """The scales that carry over. They only have a meaning among all of one scheduler's groups."""
    past = next((heir.past for heir in heirs if heir.past), None)
    if not (past and shared_rate(past.plan.tracks)):
        return []
    if any(heir.past and heir.past is not past for heir in heirs):
        return []
    if sum(heir.share for heir in heirs) != len(past.bases):
        return []
    scales: list[float | None] = []
    for heir in heirs:
        models = [reading.model for reading in heir.readings] or [None] * len(heir.seen)
        scales += [None if model is None else past.scales[model] for model in models]
    return scales


def resumed(
    current: Assignment,
    request: Request,
    seen: Sequence[Seen],
    saved: State,
    restored: bool,
    allow_change: bool,
) -> Assignment:
    """The assignment to go on with: what was guessed from the groups gives way to the state."""
    if saved.bases is None or len(saved.bases) != len(current.bases):
        return current
    bases = _with(current.bases, saved.bases, current.unsure)
    restored = restored or _show_the_saved_rates(bases, seen, saved)
    # One rate in all groups says nothing about their ratios, so the saved ones can be used.
    placeholders = len(set(bases)) == 1 and not (request.maker or allow_change)
    if not (restored or placeholders or bases == saved.bases):
        return current  # New base rates are meant, and are compared like a new schedule.
    scales = current.scales
    if request.shared and shared_rate(saved.plan.tracks) and saved.plan.scales:
        scales = saved.plan.scales
        if request.scales:
            scales = _with(current.scales, scales, current.unsure)
    elif request.shared and not request.scales and current.doubt:
        return current
    without_decay = (saved if restored else current).plan.without_decay
    tracks = request.tracks_for(saved.bases, [one.group for one in seen])
    return Assignment(Plan(tracks, scales, without_decay), saved.bases, current.built)


def _with(ours: Sequence[float], saved: Sequence[float], at: Collection[int]) -> tuple[float, ...]:
    """`ours`, with the saved values at these indices."""
    return tuple(saved[i] if i in at else value for i, value in enumerate(ours))


def _show_the_saved_rates(bases: Sequence[float], seen: Sequence[Seen], saved: State) -> bool:
    """Whether the apparent base rates are really the rates at which the state was saved.

    For an optimizer that keeps no state, such as plain SGD, that is the only sign of a restore.
    """
    assert saved.bases is not None
    then, shown_by_one = Assignment.of(saved), False
    for i, (base, one) in enumerate(zip(bases, seen, strict=True)):
        unchanged = base == saved.bases[i]
        # A group that still has its optimizer's default was built so, whatever the state says.
        rebuilt = not unchanged and base == default_rate(one.optimizer) and _has_float_rate(one)
        if not rebuilt and not differs(base, then.rate(i, saved.position)):
            shown_by_one = True
        elif not unchanged:
            return False
    return shown_by_one


def was_rebuilt(current: Assignment, seen: Sequence[Seen]) -> bool:
    """Whether a restored optimizer shows that it was built with another rate than it has loaded."""
    first = seen[0]
    explained = (None, current.bases[0], plain(first.group["lr"]), usual_rate(first.optimizer))
    return len(set(current.bases)) == 1 and default_rate(first.optimizer) not in explained


def may_be_rebuilt(new: Assignment, request: Request, seen: Sequence[Seen], saved: State) -> bool:
    """Whether `allow_change` may have been passed for new base rates that a load has overwritten.

    That happens if the optimizer loads its state before the scheduler is built.
    """
    # If the one schedule has changed, that is the change which was meant.
    ratios = request.shared == saved.plan.tracks.get("lr") and not request.scales and len(seen) > 1
    # A default that was typed, and is every group's base rate, shows that nothing was changed.
    unchanged = all(
        base == default_rate(one.optimizer) != usual_rate(one.optimizer)
        for base, one in zip(new.bases, seen, strict=True)
    )
    return bool(request.maker or (request.shared and ratios)) and not unchanged


def unused_rate(current: Assignment, seen: Sequence[Seen], position: int) -> int | None:
    """A group whose `lr` the schedule overrides, though it was probably meant to count."""
    for i, (schedule, scale) in enumerate(current.rate_schedules):
        base = current.bases[i]
        # 0 and 1 are what people write when the scheduler is to supply the rate.
        if schedule is None or base in (0, 1):
            continue
        meant = (x * y for x in (1, scale) for y in (schedule.peak, schedule(position)))
        if any(_is_peak(base, rate) for rate in meant):
            continue
        # The class's default rate may just have been left there, so it needs no warning. But a
        # schedule that peaks at ten times the base rate was probably written as a factor on it.
        if scale * schedule.peak >= 9.999 * base or base != usual_rate(seen[i].optimizer):
            return i
    return None


def _ratios(bases: Sequence[float], peak: float, restored: bool) -> tuple[float, ...]:
    """The scales that keep the groups' ratios. One group must be at the schedule's peak."""
    if len(set(bases)) == 1:
        return (1.0,) * len(bases)
    reference = min(bases, key=lambda base: abs(base - peak))
    # A checkpoint may be from a run with another peak, and one of its lesser groups may equal the
    # new peak by chance. So after a restore, only the first or the highest group is trusted.
    trusted = not restored or reference in (bases[0], max(bases))
    if not (reference and trusted and _is_peak(reference, peak)):
        raise ScheduleError(
            f"the groups have the rates {shown(list(bases))}, and "
            f"{'none is' if trusted else 'the main one is not'} the schedule's peak "
            f"{peak:g}, so their scales are not known. {_WAYS_OUT}"
        )
    return tuple(_ratio(base, reference) for base in bases)


def _ratios_in_use(
    past: Assignment, readings: Sequence[Reading], peak: float, allow_change: bool
) -> tuple[float, ...]:
    """The scales that keep the groups' ratios, where each had a schedule of its own.

    The group that has the new peak gets the schedule as it is, and otherwise the highest does.
    """
    peaks = []
    for base, model, *_ in readings:
        schedule, scale = (None, 1.0) if model is None else past.rate_schedules[model]
        own = scale * schedule.peak if schedule else base
        peaks.append(base if _is_peak(base, own) else own)
    # Under allow_change the peak may have changed, and a lesser group may equal it by chance.
    candidates = peaks[:1] if allow_change else peaks
    reference = next((own for own in candidates if _is_peak(own, peak)), max(peaks))
    return tuple(_ratio(own, reference) if reference else 1.0 for own in peaks)


def passed_over(past: Assignment, new: Assignment) -> int | None:
    """A group whose own schedule had the peak of the new, shared one, and that now gets less."""
    shared = shared_rate(new.plan.tracks)
    if shared is None or shared_rate(past.plan.tracks) or len(past.bases) != len(new.bases):
        return None
    matches = [i for i in range(len(new.bases)) if _peaks_at(past, i, shared.peak)]
    return matches[0] if matches and all(new.scales[i] != 1 for i in matches) else None


def _completed(
    known: Sequence[float | None],
    pairs: Sequence[tuple[float, float]],
    shared: Schedule | None,
    bases: Sequence[float],
    seen: Sequence[Seen],
) -> tuple[float, ...]:
    """The `known` scales, with the gaps filled in from `pairs` of a base rate and its scale."""
    scales = []
    for scale, base, one in zip(known, bases, seen, strict=True):
        if scale is None:
            scale = _late_scale(pairs, shared.peak, base, one) if shared else 1.0
        scales.append(scale)
    return tuple(scales)


def _late_scale(
    known: Sequence[tuple[float, float]], peak: float, base: float, seen: Seen
) -> float:
    """The scale that a group would have had, had it been there with the `known` ones."""
    if _is_peak(base, peak):
        return 1.0
    for other, scale in known:
        if other == base:
            return scale
    for other, scale in known:
        if other and (_is_peak(other, peak) or _is_peak(other, scale * peak)):
            return _ratio(base, other) * (1 if _is_peak(other, peak) else scale)
    if base == default_rate(seen.optimizer):
        return 1.0
    raise ScheduleError(
        f"a group was added with lr={base:g}, and no group was built at the schedule's peak "
        f"{peak:g}, so its scale is not known. Build the optimizer with lr=schedule.peak, "
        "or pass set_schedule a list with a schedule for each group"
    )


def bases_shown(groups: Sequence[Group]) -> tuple[float, ...]:
    return tuple(map(_base, groups))


def _base(group: Group) -> float:
    return plain(group.get("initial_lr", group.get("lr")))


def _has_float_rate(seen: Seen) -> bool:
    """A tensor proves nothing: a distributed checkpoint fills it, and so the default, in place."""
    return isinstance(seen.group["lr"], float)


def _has_no_decay(group: Group) -> bool:
    return bool(group.get("weight_decay", 1) == 0)


def _are_unlike(past: Assignment, groups: Sequence[int]) -> bool:
    return any(past.rate_schedules[i] != past.rate_schedules[groups[0]] for i in groups[1:])


def _peaks_at(past: Assignment, group: int, rate: float) -> bool:
    schedule, scale = past.rate_schedules[group]
    return schedule is not None and _is_peak(rate, scale * schedule.peak)


def _is_peak(rate: float, peak: float) -> bool:
    # In a schedule that is paced by tokens, no update need fall on the top of the curve. Its peak
    # is then a little below the rate that the user typed, so 1% is allowed on that side.
    return peak * (1 - 1e-6) <= rate <= peak * 1.01


def _ratio(a: float, b: float) -> float:
    """`a / b` of the decimals as typed, so that 1e-4 over 1e-3 is exactly 0.1, as in `scale`."""
    return float(Fraction(repr(a)) / Fraction(repr(b)))
