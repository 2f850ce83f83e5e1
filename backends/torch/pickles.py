"""A scheduler as plain data, so that its classes are free to change, and its older pickles.

Those of commit 45318d0 hold internal objects. They fill `Clock` and `Assignment` with the
attributes of that time, and name two modules that are gone, for which this one stands in.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lrsched.backends.torch import groups, optimizers
from lrsched.backends.torch.clock import UpdateCounter
from lrsched.backends.torch.driver import Driver
from lrsched.backends.torch.groups import Assignment, Maker
from lrsched.backends.torch.hooks import Hooks
from lrsched.backends.torch.optimizers import Group
from lrsched.run.cooldowns import Edits
from lrsched.run.state import ClockFlags, State, read_state

for _gone in ("request", "binding"):
    sys.modules[f"{__package__}.{_gone}"] = sys.modules[__name__]


class Binding:
    pass


class Request:
    pass


class _Maker:
    def __init__(self, function: None, made: object) -> None:
        pass


def upgraded(data: dict[str, Any]) -> dict[str, Any]:
    """The plain data of a pickle, whichever release made it."""
    if "_binding" not in data:
        return data
    rest = dict(data)
    optimizer, spec = rest.pop("optimizer"), rest.pop("_request")
    current, old = rest.pop("_binding").assignment, rest.pop("_clock")
    mode = "calls" if old.counts_calls else "watching" if old.observed else "blind"
    start = "placed" if old.placed else "restored" if old.restored else "running"
    debt = "due" if old.pending and not old.counts_calls else "none"
    del rest["_ready"], rest["_on_cuda"], rest["_warned"]
    return {
        "optimizer": optimizer,
        "state": State(old.position, current.plan, bases=current.bases).to_data(),
        "groups": [current.built, current.doubt, ()],
        "request": [isinstance(spec.source, _Maker), spec.scales],
        "options": [not old.counts_calls, rest.pop("_allow_change"), rest.pop("_was_restored")],
        "clock": [old.position, mode, debt, start, old.early, old._missed_at],
        "attached": rest.pop("_hooks"),
        "attributes": rest,
    }


def as_data(driver: Driver) -> dict[str, Any]:
    driver.follow_groups()
    ours, clock, maker = driver.assignment, driver.clock, driver.assignment.spec.maker
    edits, steering = Edits.of(ours.cooldowns, ours.unedited.tracks), driver.present_steering()
    state = State(clock.position, ours.unedited, ClockFlags(), ours.bases, steering, edits)
    built = {name: x for record in ours.records for name, x in record.built.items() if x}
    return {
        "version": 2,
        "optimizer": driver.given,
        "state": state.to_data(),
        "plateau": driver.rule and asdict(driver.rule),
        "groups": [built, ours.problem, [i for i, x in enumerate(ours.records) if x.is_added]],
        "request": [maker is not None, ours.spec.scales],
        "lr_scale": bool(maker and maker.reads_lr_scale),
        "options": [not clock.may_count_epochs, driver.allow_change, not ours.is_as_built],
        "clock": _clock_as_data(clock, is_refused=bool(driver.refusal())),
        "attached": driver.status != "detached",
        "replaced": driver.status == "replaced",
        "overwritten": any(hooks.foreign_write() for hooks in driver.hooks),
    }


def driver_from(data: dict[str, Any]) -> Driver:
    """Rebuild the parts, and set the hooks that a copied optimizer has lost."""
    saved, clock = read_state(data["state"]), _clock_from(data["clock"], not data["options"][0])
    driver = Driver(data["optimizer"], clock, data.get("plateau"), data["options"][1])
    driver.set_steering(saved.steering)
    # copy.copy shares the optimizer with the original scheduler, which keeps control of it.
    if data["attached"] and (data.get("replaced") or any(map(Hooks.on, driver.optimizers))):
        driver.status = "replaced"
    elif data["attached"]:
        driver.attach()
    found = list(map(optimizers.rates_of, driver.optimizers))
    driver.use(_assignment_from(data, saved, optimizers.groups_of(driver.optimizers)))
    if data.get("overwritten"):  # The copy must not hide that something else has set the rates.
        for optimizer, rates in zip(driver.optimizers, found, strict=True):
            optimizers.set_rates(optimizer, rates)
    return driver


def _clock_as_data(clock: UpdateCounter, is_refused: bool) -> list[Any]:
    # The restored rates stay behind, so nothing could check calls that fast-forward a refused copy.
    may_advance = not (clock.has_seen_updates or is_refused)
    mode = "calls" if clock.counts_calls else "blind" if may_advance else "watching"
    is_placed = clock.is_placed or clock.is_fast_forwarded
    start = "restored" if is_refused else "placed" if is_placed else "running"
    position = clock.updates + clock.provisional
    debt, missed_at = ("due", position) if clock.awaits_a_call else ("none", None)
    return [position, mode, debt, start, clock.provisional, missed_at]


def _clock_from(data: list[Any], may_count_epochs: bool) -> UpdateCounter:
    """As a state does, a pickle counts an update whose `step()` was still to come."""
    position, mode, debt, start, surplus, missed_at = data
    lagging = missed_at is not None and position <= missed_at + 1
    early, owed = surplus if mode == "blind" else 0, debt == "due"
    clock = UpdateCounter(None, may_count_epochs)
    clock.counts_calls = mode == "calls"
    flags = ClockFlags(mode != "blind", early, owed, lagging)
    clock.load(position + (owed and not lagging) - early, flags)
    clock.is_placed, clock.is_restored = start == "placed", start == "restored"
    return clock


def _assignment_from(data: dict[str, Any], saved: State, live: Sequence[Group]) -> Assignment:
    (built, problem, added), plan = data["groups"], saved.plan
    records = groups.saved_records(saved, built, added)
    is_function, scales = data["request"]
    maker = Maker(None, data.get("lr_scale", False)) if is_function else None
    for i, (record, group) in enumerate(zip(records, live, strict=False)):
        if maker and (schedule := plan.of_group("lr", i)[0]):
            maker.made[maker.peak(record.base, group)] = schedule
    spec = groups.Spec(plan.tracks, maker, scales)
    is_as_built = not data["options"][2]
    return Assignment(spec, records, plan, is_as_built, saved.edits.cooldowns, problem)
