"""The schedule's counters inside an `opt_state`: reading, moving, saving and loading them.

Optax has no scheduler object. Each transformation that reads a schedule keeps a count of its own
somewhere in `opt_state`, beside counts that mean other things, and nothing there says which
schedule it counts. These functions give that state the verbs of the torch scheduler. They take the
position to be the one value on which all schedule counters agree, and they save the schedule beside
it, so that a resume notices a change. `opt_state.py` finds the counters.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from lrsched.backends.optax import refusals, stateful
from lrsched.backends.optax.opt_state import (
    STEERABLE,
    Part,
    filled,
    is_traced,
    on_host,
    parts,
    replaced,
)
from lrsched.backends.optax.refusals import checked_parts
from lrsched.backends.optax.schedule import OptaxSchedule, map_named
from lrsched.backends.optax.stateful import Stateful
from lrsched.backends.optax.sweeps import Member
from lrsched.errors import ScheduleError
from lrsched.ir.schedule import as_schedule
from lrsched.numeric import scalars
from lrsched.numeric.limits import LAST_COUNT
from lrsched.plan import RATE_NAMES, Plan
from lrsched.run.state import State, read_state
from lrsched.steering import Steering

OptState = TypeVar("OptState")


def position(opt_state: object) -> Any:
    """The number of updates that the schedules in `opt_state` have applied.

    Under `optax.MultiSteps` this counts updates, whereas Flax's `TrainState.step` counts
    micro-batches.

    Args:
        opt_state: The optimizer's state, or a part of it. For Flax's `nnx.Optimizer`, pass
            `optimizer.opt_state` or `nnx.state(optimizer)`.

    Returns:
        An int. Inside jit it is an array, which is -1 if the counters disagree.

    Raises:
        ScheduleError: `opt_state` holds no schedule counter, as when Adam's rate is a plain number,
            or the schedule is placed so that it counts micro-batches or skipped updates too.
            Outside jit, it is also an error if several counters disagree.

    Example:
        >>> import lrsched, optax
        >>> tx = optax.sgd(lrsched.to_optax(lrsched.warmup_linear(peak=1, total=10, warmup=4)))
        >>> _, opt_state = tx.update(jnp.ones(1), tx.init(jnp.ones(1)))
        >>> position(opt_state), position(seek(opt_state, 7))
        (1, 7)
    """
    return _position(checked_parts(opt_state))


def seek(opt_state: OptState, k: int) -> OptState:
    """Move every schedule in `opt_state`, so that the next update applies `schedule(k)`.

    The count of `optax.MultiSteps`, at which it reads its `every_k_schedule`, moves along. Other
    counters, such as Adam's, stay as they are. Prodigy, D-Adaptation, MADGRAD, MoMo and
    schedule-free optimizers read the schedule at their own count, so that count moves, and their
    bias correction with it. Under `optax.inject_hyperparams` the schedule has a separate one.

    Args:
        opt_state: The optimizer's state. It is not changed.
        k: The number of updates already applied, at most `2**31 - 1`. It cannot be traced.

    Returns:
        A new `opt_state` with the same types and sharding, so a jitted step is not compiled anew.
    """
    k = scalars.whole("position", k)
    if k > LAST_COUNT:
        raise ScheduleError(f"position={k} is past Optax's int32 counter; use {LAST_COUNT} or less")
    found = checked_parts(opt_state)
    refusals.refuse_lost_count(found, k)

    def moved(part: Part) -> dict[str, Any]:
        if part.kind == "MultiStepsState":
            return _windows_moved(part, k)
        if (counter := part.counter) is None:
            return {}
        count = min(k + counter.first, LAST_COUNT)
        return {counter.field: filled(part.fields[counter.field], count)}

    return cast(OptState, replaced(opt_state, moved))


def _windows_moved(accumulation: Part, k: int) -> dict[str, Any]:
    """A count of windows that fits position `k`, if the schedule is inside this `MultiSteps`.

    After skipped updates it is rightly ahead, so it stays if the position does.
    """
    inside, windows = parts(accumulation.fields), accumulation.fields["gradient_step"]
    if is_traced(counts := _counts(inside)):
        kept = jnp.where(_position(inside) == k, jax.tree.leaves(windows)[0], k)
        return {"gradient_step": filled(windows, kept)}
    return {} if _positions(counts) <= {k} else {"gradient_step": filled(windows, k)}


def next_rate(schedule: Any, opt_state: object) -> Any:
    """The rate that the next update will apply.

    At position `k` it is `schedule(k)`, times the multiplier of a steerable schedule.

    Args:
        schedule: The schedule that the optimizer was built with, or a list or mapping of them.
            What `to_optax` or `steerable` made of it works too, and so does a member of a sweep.
            `opt_state` does not record its schedule, so a wrong one is not noticed.
        opt_state: The optimizer's state.

    Returns:
        A float, or a list or dict of them in the form of `schedule`. Inside jit a rate is an
        array with the value that Optax gets, or NaN if the counters disagree.
    """
    return _rates(schedule, checked_parts(opt_state), back=0)


def last_rate(schedule: Any, opt_state: object) -> Any:
    """The rate that the last update applied, which is the one to log beside its loss.

    At position `k` it is `schedule(k - 1)`, times the multiplier that a steerable schedule had in
    that update.

    Args:
        schedule: The schedule that the optimizer was built with, in any form that `next_rate`
            takes. `opt_state` does not record its schedule, so a wrong one is not noticed.
        opt_state: The optimizer's state, as the update returned it.

    Returns:
        A float, or a list or dict of them in the form of `schedule`, or None at position 0. Inside
        jit a rate is an array, which is 0 at position 0, and NaN if the counters disagree.
    """
    return _rates(schedule, checked_parts(opt_state), back=1)


def state_dict(schedule: Any, opt_state: object) -> dict[str, Any]:
    """The position, the schedule and any steering, as plain data that either framework loads.

    `opt_state` does not record which schedule it counts. Save this beside it, so that
    `load_state_dict` notices a changed schedule. Call it outside jit.

    Args:
        schedule: The schedule that the optimizer was built with, or a list or mapping of them.
            What `to_optax` or `steerable` made of it works too.
        opt_state: The optimizer's state.

    Returns:
        A dict of numbers and text with the keys `version`, `position` and `plan`. It can be
        written as JSON.
    """
    found = checked_parts(opt_state)
    if is_traced(k := _position(found)) or is_traced(opt_state):
        raise ScheduleError("a state cannot be saved inside jit; save it from the returned one")
    refusals.refuse_reduce_on_plateau(found)
    return State(k, _plan(schedule), steering=steering_of(found) or Steering()).to_data()


def load_state_dict(
    schedule: Any, opt_state: OptState, state: Mapping[str, Any], allow_change: bool = False
) -> OptState:
    """Move the schedules in `opt_state` to a saved position, and restore any steering.

    The saved schedule is compared with `schedule`. If they part only after the saved position, the
    run goes on with `schedule`. The optimizer's moments and its own count are not in the state, so
    restore `opt_state` from your checkpoint first.

    Args:
        schedule: The schedule that the optimizer was built with, in any form that `state_dict`
            takes. If a torch run began a cool-down with `scheduler.cooldown`, build the optimizer
            from `lrsched.from_state(state)`, and pass that.
        opt_state: The optimizer's state. It is not changed. If the saved rate was cut or rescaled,
            the optimizer must be `steered`.
        state: What `state_dict` returned, here or in torch. Optax has no groups. So if torch scaled
            its groups' rates, `schedule` must be a list with each group's factor in its schedule.
        allow_change: Whether to accept any schedule, and to take the saved position for a count of
            updates even where it may be a count of something else.

    Returns:
        A new `opt_state`.

    Raises:
        ScheduleError: The two schedules differ at or before the saved position.
            `lrsched.from_state` returns the saved one.
    """
    saved, plan = read_state(state).usable(allow_change), _plan(schedule)
    if saved.edits.were_made_to(plan.tracks):
        raise ScheduleError(
            f"the run began a cool-down at update {saved.edits.cooldowns[-1].at}, which an Optax "
            "schedule cannot take in once it is built. Build the optimizer from "
            "lrsched.from_state(state), and load the state with that"
        )
    found, rescaled = checked_parts(opt_state), saved.steering.multiplier != 1
    is_steerable = any(part.kind == STEERABLE for part in found)
    if rescaled and not is_steerable:
        raise ScheduleError(
            f"the run's rate has been rescaled by {saved.steering.multiplier:g}, which opt_state "
            f"has no place for; build the optimizer as in {stateful.HOW_TO_BUILD}"
        )
    if rescaled:
        refusals.refuse_unsteered_rates(found)
    if not allow_change:
        _check_clock(saved)
        _check_scales(saved.plan, plan)
    saved.check_resumes_as(plan, allow_change)
    if any(jnp.ndim(count) for count, _ in _counts(found)) and not is_traced(opt_state):
        steering_of(found)  # One state must not overwrite members that were steered apart.
    moved = seek(opt_state, saved.position)
    return cast(OptState, with_steering(moved, saved.steering))


def _check_scales(saved: Plan, plan: Plan) -> None:
    """Refuse the saved schedule without its groups' scales, even where both are still at 0."""
    if set(saved.scales or ()) - {1} and saved.tracks.get("lr", ()) == plan.tracks.get("lr"):
        raise ScheduleError(
            f"torch scaled its groups' rates by {saved.scales}, which Optax does not do. Build the "
            "optimizer with one schedule for each group, scale * schedule, and pass their list"
        )


def _check_clock(saved: State) -> None:
    """Refuse a torch state whose position is not known to be a count of updates."""
    if saved.clock.early:
        raise ScheduleError(
            f"the torch scheduler that saved this state had {saved.clock.early} calls of step() "
            f"and saw no update. Pass allow_change=True to go on from update {saved.position}, and "
            f"if those calls did follow updates, then seek to {saved.reached}"
        )
    if saved.clock.lagging or (saved.position and not saved.clock.observed):
        raise ScheduleError(
            f"the position {saved.position} in this state is not known to be a count of updates: "
            "the torch scheduler counted its calls of step(), or was put there by hand. If it is "
            "one, pass allow_change=True. If there were n updates to a call, as when stepping per "
            "epoch, use per_epoch(schedule, n), and seek to the number of updates"
        )


def steering_of(found: Sequence[Part]) -> Steering | None:
    """What all steerable schedules have in common. None if there is none."""
    each = {stateful.read(part) for part in found if part.kind == STEERABLE}
    if len(each) > 1:
        raise ScheduleError(
            "the steerable schedules in opt_state have been steered apart; pass only the part of "
            "opt_state that is meant"
        )
    return each.pop() if each else None


def with_steering(opt_state: object, steering: Steering) -> Any:
    integers = stateful.as_integers(steering)
    return replaced(
        opt_state, lambda part: stateful.written(part, integers) if part.kind == STEERABLE else {}
    )


def _counts(found: Sequence[Part]) -> list[tuple[Any, int]]:
    """Each counter, and its value before the first update."""
    return [
        (count, part.counter.first)
        for part in found
        if part.counter
        for count in jax.tree.leaves(part.fields[part.counter.field])
    ]


def _position(found: Sequence[Part]) -> Any:
    if is_traced(counts := _counts(found)):
        k, *others = (count - first for count, first in counts)
        for other in others:
            k = jnp.where(k == other, k, -1)
        return k
    if len(positions := _positions(counts)) > 1:
        raise ScheduleError(
            f"the schedule counters in opt_state disagree: {sorted(positions)}. Put all schedules "
            "inside the same MultiSteps and apply_if_finite, or pass only the part of opt_state "
            "meant. To bring them together, use seek"
        )
    return positions.pop()


def _positions(counts: Sequence[tuple[Any, int]]) -> set[int]:
    return {int(one) - first for count, first in counts for one in on_host(count)}


def _rates(schedules: Any, found: Sequence[Part], back: int) -> Any:
    """The rates `back` updates before the next one, in the form in which `schedules` was given."""
    k, name = _position(found), "last" if back else "multiplier"
    traced = is_traced([k, *(part.fields for part in found if part.kind == STEERABLE)])
    refusals.refuse_reduce_on_plateau(found)

    def each(given: Any, key: object) -> Any:
        steered, given = _steered_parts(given, key, found), _unscaled(given)
        if not (traced or isinstance(given, Member)):
            return getattr(steering_of(steered) or Steering(), name) * _schedule(given)(k - back)
        compiled = given if isinstance(given, Stateful) else OptaxSchedule(_schedule(given))
        multiplier, *others = [getattr(stateful.state_of(part), name) for part in steered] or [()]
        rate = compiled._rates(k - back, multiplier=multiplier)
        for other in others:  # As on the host, there is no answer if they were steered apart.
            same = (multiplier[0] == other[0]) & (multiplier[1] == other[1])
            rate = jnp.where(same, rate, jnp.nan)
        return jnp.where(k < 0, jnp.nan, jnp.where(k < back, 0, rate))

    return map_named(each, schedules) if traced or k >= back else None


def _steered_parts(given: object, key: object, found: Sequence[Part]) -> list[Part]:
    """The steerable states, if their multiplier applies to the schedule that is given."""
    steered = [part for part in found if part.kind == STEERABLE]
    plain = [part for part in found if part.counter and part.kind != STEERABLE]
    if isinstance(given, stateful.Steerable) or not steered:
        return steered
    is_rate = key in (None, *RATE_NAMES)
    if not plain:  # A twin's one nameless state counts for all its schedules, and cuts the rate.
        return steered if is_rate or steered[0].name else []
    names = RATE_NAMES if is_rate else (key,)
    is_steered = any(part.name in names for part in steered)
    is_plain = any(refusals.is_plain_rate(part) if is_rate else part.name == key for part in plain)
    # What to_optax made may schedule another number, or be the rate of a rebuilt optimizer.
    if is_steered == is_plain or (key is None and isinstance(given, Stateful)):
        raise ScheduleError(
            "opt_state holds steerable schedules and plain ones, and this one could be either. If "
            "it is steered, pass steerable(schedule). If not, put it in a mapping under its "
            "argument's name, or pass only the part of opt_state that holds it"
        )
    return steered if is_steered else []


def _unscaled(given: Any) -> Any:
    return given.unscaled if isinstance(given, stateful.Steerable) else given


def _schedule(given: Any) -> Any:
    given = _unscaled(given)
    return given.schedule if isinstance(given, OptaxSchedule) else as_schedule("schedule", given)


def _plan(schedules: Any) -> Plan:
    def plain(given: Any, key: object) -> Any:
        return _schedule(given) if isinstance(given, Stateful) else given

    return Plan.of(map_named(plain, schedules))
