"""Which schedule and scale each parameter group gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from lrsched.backends.torch.optimizers import Group, default_rate, plain
from lrsched.backends.torch.request import Request
from lrsched.backends.torch.writer import read_setting
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule
from lrsched.plan import Plan
from lrsched.state import State

_WAYS_OUT = (
    "Pass scale=[...] with a factor for each group, a list with a schedule for each group, "
    "or a function from a group's base rate to its schedule"
)
_LOAD_FIRST = "Load the scheduler's state before the first update"


@dataclass(frozen=True)
class Assignment:
    """A plan fitted to an optimizer's groups."""

    plan: Plan
    bases: tuple[float, ...]  # The rates that the groups were built with.
    built: Mapping[str, float]  # The same for other settings that follow one shared schedule.
    doubt: str | None = None  # Why the plan cannot be applied unless a state is loaded first.

    @property
    def scales(self) -> tuple[float, ...]:
        return self.plan.scales or ()


def assign(request: Request, groups: Sequence[Group], restored: bool) -> Assignment:
    bases = tuple(map(_base, groups))
    plan = replace(request.plan_for(bases), without_decay=_without_decay(groups))
    built = _checked_settings(plan, groups, {}, range(len(groups)), {})
    scales = request.scales or (1.0,) * len(groups)
    if len(scales) != len(groups):
        raise ScheduleError(
            f"scale={shown(list(scales))} has {len(scales)} factors for {len(groups)} groups; "
            "give one for each"
        )
    shared, doubt = _shared(plan), None
    infer = request.scales is None and shared is not None and len(groups) > 1
    decayed = restored and not all("initial_lr" in group for group in groups)
    if decayed and (request.is_function or (infer and (len(set(bases)) > 1 or bases[0] == 0))):
        doubt = (
            f"the optimizer was restored without initial_lr, so its rates {shown(list(bases))} "
            f"have already decayed and do not tell the groups' base rates. {_LOAD_FIRST}. "
            f"Without one: {_WAYS_OUT}, and set initial_lr in each group"
        )
    elif infer and shared and len(set(bases)) > 1:
        reference = min(bases, key=lambda base: abs(base - shared.peak))
        # Restored rates may belong to another peak, which a minor group can meet by chance.
        trusted = not restored or reference in (bases[0], max(bases))
        if reference and trusted and _is_peak(reference, shared.peak):
            scales = tuple(_ratio(base, reference) for base in bases)
        else:
            doubt = (
                f"the groups have the rates {shown(list(bases))}, and "
                f"{'none is' if trusted else 'the main one is not'} the schedule's peak "
                f"{shared.peak:g}, so their scales are not known. {_WAYS_OUT}"
            )
            if not restored:
                raise ScheduleError(doubt)
    if restored and _decay_is_idle(plan, len(groups)):
        doubt = (
            "the optimizer was restored with weight_decay=0 in every group, which does not tell "
            f"the groups that follow its schedule. {_LOAD_FIRST}, or give a list of schedules"
        )
    return Assignment(replace(plan, scales=scales), bases, built, doubt)


def succeed(
    past: Assignment, request: Request, groups: Sequence[Group], by_hand: bool
) -> Assignment:
    """The assignment after an earlier scheduler's, on the groups as they were before that wrote.

    `by_hand`: the rates have been set anew since, and are the new base rates.
    """
    bases = [plain(group["lr"]) for group in groups] if by_hand else past.bases
    as_built = [
        {**group, **past.built} | {"initial_lr": base}
        for group, base in zip(groups, bases, strict=True)
    ]
    for i in past.plan.without_decay:
        as_built[i]["weight_decay"] = 0
    shared = _shared(request.plan_for(bases)) and _shared(past.plan)
    if shared and not by_hand and request.scales is None:
        request = replace(request, scales=past.scales)
    return assign(request, as_built, restored=False)


def resumed(
    current: Assignment, request: Request, saved: State, restored: bool, allow_change: bool
) -> Assignment:
    """The assignment to go on with: what was guessed from the groups gives way to the state."""
    bases = current.bases
    if saved.bases is None or len(saved.bases) != len(bases):
        return current
    restored = restored or _hold_the_saved_rates(bases, saved)
    placeholders = len(set(bases)) == 1 and not (request.is_function or allow_change)
    if not (restored or placeholders or bases == saved.bases):
        return current  # New base rates are meant, and are compared like a new schedule.
    plan, scales = request.plan_for(saved.bases), current.plan.scales
    if _shared(plan) and request.scales is None:
        if _shared(saved.plan):
            scales = saved.plan.scales
        elif current.doubt:
            return current
    without_decay = (saved if restored else current).plan.without_decay
    plan = replace(plan, scales=scales, without_decay=without_decay)
    return Assignment(plan, saved.bases, current.built)


def refit(
    current: Assignment, request: Request, optimizer: Any, origins: Sequence[int | None]
) -> tuple[Assignment, list[str]]:
    """The assignment for a new request or new groups, and what to warn of.

    `origins` has each present group's index in `current`, or None for one that was added.
    """
    groups = optimizer.param_groups
    rates = {id(groups[i]["lr"]): old for i, old in enumerate(origins) if old is not None}
    # A group that was given another's very rate, or the shared default tensor, has that one's base.
    models = [
        rates.get(id(g["lr"])) if old is None else old
        for g, old in zip(groups, origins, strict=True)
    ]
    bases = tuple(
        _base(g) if old is None else current.bases[old]
        for g, old in zip(groups, models, strict=True)
    )
    without_decay = tuple(
        i
        for i, old in enumerate(origins)
        if (_without_decay([groups[i]]) if old is None else old in current.plan.without_decay)
    )
    plan = replace(request.plan_for(bases), without_decay=without_decay)
    added = [i for i, old in enumerate(origins) if old is None]
    defaults = getattr(optimizer, "defaults", {})
    built = _checked_settings(plan, groups, current.built, added, defaults, current.plan)
    shared, scales, notices = _shared(plan), [], []
    for i, (base, old) in enumerate(zip(bases, models, strict=True)):
        by_default = i in added and groups[i]["lr"] is defaults.get("lr")
        if old is not None and not by_default:
            # A list or function states the rates in full, so inferred scales would apply twice.
            scales.append(current.scales[old] if shared or request.scales else 1.0)
        elif shared:
            scales.append(_late_scale(current, shared.peak, base, by_default))
            now = plain(groups[0]["lr"])
            if math.isclose(10 * base, now) and not _is_peak(now, current.scales[0] * shared.peak):
                notices.append(
                    f"a group was added with lr={base:g}, a tenth of the present rate, as "
                    "Lightning's finetuning does. A group's lr is its rate at the schedule's peak, "
                    "so this one gets less now; give it the rate that it should have at the peak"
                )
        else:
            scales.append(1.0)
    return Assignment(replace(plan, scales=tuple(scales)), bases, built, current.doubt), notices


def surprises(current: Assignment, optimizer: Any, position: int) -> list[str]:
    """Settings of a new optimizer that the plan overrides or leaves idle, probably unmeant."""
    notices = []
    plan, bases = current.plan, current.bases
    if _decay_is_idle(plan, len(bases)):
        notices.append(
            "every group was built with weight_decay=0 and keeps it, so that schedule does "
            "nothing; build the groups that should follow it with any other weight_decay"
        )
    # 0 and 1 are what people write when the scheduler is to supply the rate.
    placeholders = (0, 1, default_rate(optimizer))
    for i, base in enumerate(bases if "lr" in plan.tracks else ()):
        schedule, scale = plan.of_group("lr", i)
        meant = (x * y for x in (1, scale) for y in (schedule.peak, schedule(position)))
        if base not in placeholders and not any(_is_peak(base, rate) for rate in meant):
            notices.append(
                f"the optimizer was built with lr={base:g}, which is not used: a schedule gives "
                f"rates, not factors, and this one peaks at {scale * schedule.peak:g}. Build the "
                "optimizer with lr=schedule.peak, or change the schedule's peak"
            )
            break
    return notices


def _base(group: Group) -> float:
    return plain(group.get("initial_lr", group.get("lr")))


def _shared(plan: Plan) -> Schedule | None:
    track = plan.tracks.get("lr")
    return track if isinstance(track, Schedule) else None


def _without_decay(groups: Sequence[Group]) -> tuple[int, ...]:
    return tuple(i for i, group in enumerate(groups) if group.get("weight_decay", 1) == 0)


def _decay_is_idle(plan: Plan, groups: int) -> bool:
    shared = isinstance(plan.tracks.get("weight_decay"), Schedule)
    return shared and len(plan.without_decay) == groups


def _hold_the_saved_rates(rates: Sequence[float], saved: State) -> bool:
    """An optimizer without a state shows only by this that it was restored."""
    if "lr" not in saved.plan.tracks:
        return False
    each = (saved.plan.of_group("lr", i) for i in range(len(rates)))
    return all(
        math.isclose(rate, scale * schedule(saved.position), rel_tol=1e-6)
        for rate, (schedule, scale) in zip(rates, each, strict=True)
    )


def _checked_settings(
    plan: Plan,
    groups: Sequence[Group],
    built: Mapping[str, float],
    added: Sequence[int],
    defaults: Group,
    before: Plan | None = None,
) -> dict[str, float]:
    """Refuse a plan that does not fit the groups, or would level a difference between them."""
    found = dict(built)
    for name, track in plan.tracks.items():
        settings = [plain(read_setting(group, name)) for group in groups]
        if isinstance(track, tuple) and len(track) != len(groups):
            raise ScheduleError(
                f"{name} has {len(track)} schedules for {len(groups)} groups; give one for each "
                "(after add_param_group, with set_schedule)"
            )
        for schedule in track if isinstance(track, tuple) else [track]:
            schedule(0)  # Unfolds it, so that a limit is met now.
            if name in ("beta1", "beta2") and schedule.peak >= 1:
                raise ScheduleError(f"{name} reaches {schedule.peak:g}; keep it below 1")
        if name == "lr" or isinstance(track, tuple):
            continue
        exempt = plan.without_decay if name == "weight_decay" else ()
        if before and name in before.tracks:
            # The older groups hold scheduled values by now, so only the added ones can differ.
            older = (settings[i] for i in range(len(groups)) if i not in added)
            usual = {*older, plain(read_setting(defaults or groups[0], name))}
            values = {settings[i] for i in added if i not in exempt} - usual
            values |= {built[name]} if name in built else set()
        else:
            values = {value for i, value in enumerate(settings) if i not in exempt}
        if len(values) > 1:
            raise ScheduleError(
                f"the groups differ in {name}: {shown(sorted(values))}. One schedule would level "
                "them; give a list with a schedule for each group"
            )
        if values:
            found[name] = values.pop()
    return found


def _late_scale(current: Assignment, peak: float, base: float, by_default: bool) -> float:
    """The scale that a group would have had, had it been there from the start."""
    known = list(zip(current.bases, current.scales, strict=True))
    if _is_peak(base, peak):
        return 1.0
    for other, scale in known:
        if other == base:
            return scale
    for other, scale in known:
        if other and (_is_peak(other, peak) or _is_peak(other, scale * peak)):
            return _ratio(base, other) * (1 if _is_peak(other, peak) else scale)
    if by_default:
        return 1.0
    raise ScheduleError(
        f"a group was added with lr={base:g}, and no group was built at the schedule's peak "
        f"{peak:g}, so its scale is not known. Build the optimizer with lr=schedule.peak, "
        "or pass set_schedule a list with a schedule for each group"
    )


def _is_peak(rate: float, peak: float) -> bool:
    # On a token clock no update need fall on the top of the curve, which then peaks a little low.
    return peak * (1 - 1e-6) <= rate <= peak * 1.01


def _ratio(a: float, b: float) -> float:
    """Of the decimals, so that 1e-4 to 1e-3 is exactly the 0.1 that `scale` would give."""
    return float(Fraction(repr(a)) / Fraction(repr(b)))
