"""New schedules from old ones. A length in percent is a share of the old schedule's total."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar, cast

from lrsched import units
from lrsched.builders.parts import constant, piecewise, ramp, sequence
from lrsched.errors import RunWarning, ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.outline import interrupts_a_ramp, phases
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.plan import RATE_NAMES, Plan, Schedules, map_schedules
from lrsched.shapes import ShapeLike
from lrsched.units import Length, Rate, SizesLike

# Each of these is also a `type` in schedule files.
__all__ = ["cooldown", "extend", "per_epoch", "shift", "switch", "with_warmup"]

# One schedule, a list of them, or a mapping from hyperparameters. An edit keeps the form.
_Form = TypeVar("_Form", Schedule, Sequence[Schedule | None], Mapping[str, Any])


def with_warmup(
    schedule: Schedule,
    steps: Length,
    start: Rate = 0,
    shape: ShapeLike = "linear",
    *,
    sizes: SizesLike = None,
) -> Schedule:
    """Put a warm-up in front of a schedule.

    A ramp leads from `start` to the schedule's first value, and all of the schedule follows. So the
    total grows by `steps`, and everything in the schedule comes that much later. To dampen the
    first updates in place instead, multiply: `schedule * ramp(0, 1, steps)`.

    Args:
        schedule: What follows the warm-up. If it begins at 0, as with a warm-up of its own, the new
            ramp leads to 0.
        steps: The length of the warm-up, in updates or as a share of the schedule's total such as
            `"2%"`.
        start: The rate that the warm-up begins at, or a share of the schedule's peak such as
            `"1%"`. A warm-up from 0 gives update 0 the rate 0.
        shape: `"linear"`, `"cosine"`, `"1-sqrt"`, `"geometric"` or another `Shape`.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [with_warmup(ramp(1, 0, 2), 2)(k) for k in range(5)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    steps = _length("steps", steps, schedule, sizes)
    return sequence(ramp(_rate("start", start, schedule), schedule(0), steps, shape), schedule)


def cooldown(
    schedule: _Form,
    at: Length,
    steps: Length,
    shape: ShapeLike = "linear",
    end: Rate = 0,
    *,
    sizes: SizesLike = None,
) -> _Form:
    """End a schedule with a ramp down from the value that it has at some update.

    The result agrees with the schedule before `at`, so a checkpoint from there can go on with it.
    Its total is `at + steps`, and from there it holds `end`.

    Args:
        schedule: The schedule to cool down. It need not have a total. In a list, each member cools
            down. In a mapping of hyperparameters, only the rate does.
        at: The update at which the cool-down begins, or a share of the schedule's total such as
            `"80%"`. That update still has the rate `schedule(at)`, unless `steps` is 0.
        steps: The length of the cool-down, in updates or as a share of the schedule's total.
        shape: `"linear"`, `"cosine"`, `"1-sqrt"`, `"geometric"` or another `Shape`.
        end: The final rate, or a share such as `"10%"` of the schedule's peak, not of its value at
            `at`. It is reached at `at + steps`, one past the last update.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [cooldown(constant(1), at=2, steps=2)(k) for k in range(6)]
        [1.0, 1.0, 1.0, 0.5, 0.0, 0.0]
    """

    def cooled(one: Schedule) -> Schedule:
        begin, length = _length("at", at, one, sizes), _length("steps", steps, one, sizes)
        return switch(one, begin, ramp(one(begin), _rate("end", end, one), length, shape))

    return _for_rates(cooled, schedule)


def extend(schedule: _Form, at: Length, total: Length, *, sizes: SizesLike = None) -> _Form:
    """Move the end of a schedule, without changing the updates that have been applied.

    The result agrees with the schedule up to `at`. From there it goes on, without a jump, to the
    same final value at the new total. How it gets there depends on where `at` is:

    - Before the last ramp, a plateau just ahead of that ramp takes up the change, as in `wsd`. If
      there is no plateau, or it is used up, the ramp is redrawn to end at `total`.
    - Within the last ramp, a new ramp of the same shape runs from the value at `at`. A cosine
      therefore starts flat again, and differs from one that was planned for `total`.
    - After the last ramp, the final value only lasts longer. If that is 0, you get a warning. To
      train on after a finished decay, `switch` to a new schedule.

    A last ramp that rises keeps its length, unless the new total is too short for it. A ramp that
    an edit or a new batch size has split without a jump counts as one ramp.

    Args:
        schedule: A schedule with a total. Unless it has reached its final value by `at`, it must
            end in a ramp. For any other, use `cooldown` or `switch`. In a list, or a mapping of
            hyperparameters, each member that has a total is extended.
        at: The update that the run has reached, or a share of the old total such as `"80%"`.
        total: The new number of updates in the whole run, counted from update 0, or a share of the
            old total such as `"150%"`. It may be less than the old total, but must be above `at`.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> s = extend(ramp(1, 0, 4), at=2, total=6)
        >>> [s(k) for k in range(7)]
        [1.0, 0.75, 0.5, 0.375, 0.25, 0.125, 0.0]
    """

    def extended(one: Schedule) -> Schedule:
        stays = one.total is None and not isinstance(schedule, Schedule)
        return one if stays else _extended(one, at, total, sizes)

    return cast(_Form, map_schedules(extended, schedule))


def _extended(schedule: Schedule, at: Length, total: Length, sizes: SizesLike) -> Schedule:
    at, total = _length("at", at, schedule, sizes), _length("total", total, schedule, sizes)
    if total <= at:
        raise ScheduleError(f"total={total} does not come after at={at}; use a larger total")
    if schedule.total is None:
        raise ScheduleError(f"schedule={shown(schedule)} has no end to move; use cooldown")
    final = schedule(schedule.total)
    outline = phases(schedule)
    # Drop the phases that only hold the final value, so that the last one left is the decay.
    while outline and outline[-1].name == "constant" and schedule(outline[-1].start) == final:
        outline.pop()
    level_from = (outline[-1].stop or 0) if outline else 0
    rises = bool(outline) and bool(outline[-1].shape) and schedule(outline[-1].start) < final
    if at >= level_from or (rises and total >= level_from):
        # No decay is left, so the final value only lasts longer.
        hold = max(at, level_from)
        if final == 0 and total > schedule.total:
            warn(
                RunWarning,
                f"the rate is 0 from update {level_from} on, so extend at={at} only adds updates "
                "that learn nothing. Extend from an earlier checkpoint, or go on with switch",
            )
        return switch(schedule, hold, constant(final, total - hold))
    decay = outline.pop()
    if (shape := decay.shape) is None:
        raise ScheduleError(
            f"schedule={shown(schedule)} does not end in a ramp that could be redrawn; "
            "use cooldown or switch"
        )
    # A new batch size or an earlier edit splits one decay into several phases. Find its first.
    while outline and outline[-1].shape == shape and interrupts_a_ramp(schedule, decay.start):
        if (schedule(outline[-1].start) < schedule(decay.start)) != rises:
            break
        decay = outline.pop()
    begin = max(at, decay.start)
    height = schedule(begin)
    if at <= decay.start and outline and outline[-1].name == "constant":
        # A plateau comes first. It grows or shrinks, so that the decay can keep its length.
        earliest, wanted = max(at, outline[-1].start), total - (level_from - decay.start)
        begin = max(earliest, wanted)
        if begin == earliest:  # The plateau is used up, so the decay starts from its level.
            height = schedule(begin)
        if begin > decay.start:
            schedule = switch(schedule, decay.start, constant(schedule(earliest)))
    if begin >= total:
        raise ScheduleError(f"total={total} ends before the decay begins at {begin}; use cooldown")
    return switch(schedule, begin, ramp(height, final, total - begin, shape))


def switch(schedule: _Form, at: Length, then: Schedules, *, sizes: SizesLike = None) -> _Form:
    """Follow one schedule up to some update, and another from there on.

    Nothing smooths the change, so the rate jumps to `then(0)`. The total is `at + then.total`, or
    None if `then` never ends.

    Args:
        schedule: The schedule of the updates before `at`. It need not have a total. It may be a
            list of schedules, or a mapping of hyperparameters.
        at: The first update of `then`, or a share of the schedule's total such as `"80%"`.
        then: The schedule that takes over. It counts from its own 0, so update `k` has the rate
            `then(k - at)`. To enter it midway, use `shift(then, at)`. One schedule takes over the
            rate of all groups. For a list it may be a list, and for a mapping a mapping, in which
            None or a missing key switches nothing.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [switch(constant(1), 2, ramp(4, 0, 2))(k) for k in range(5)]
        [1.0, 1.0, 4.0, 2.0, 0.0]
    """

    def switched(one: Schedule) -> Schedule:
        return piecewise([(0, one), (_length("at", at, one, sizes), as_schedule("then", then))])

    if isinstance(schedule, Schedule) or isinstance(then, Schedule):
        return _for_rates(switched, schedule)
    Plan.of(schedule)
    old, new = _members(schedule), _members(then)
    if new.keys() - old.keys() or (nodes.is_list(then) and len(new) != len(old)):
        raise ScheduleError(
            f"then has the members {shown(list(new))}, and schedule has {shown(list(old))}; give "
            "one schedule, or the same members"
        )
    for key, member in new.items():
        if member is not None:
            old[key] = switch(old[key], at, member, sizes=sizes)
    return cast(_Form, old if isinstance(schedule, Mapping) else list(old.values()))


def shift(schedule: Schedule, steps: Length, *, sizes: SizesLike = None) -> Schedule:
    """Leave out the first updates of a schedule, so that update `k` has `schedule(k + steps)`.

    The total shrinks by `steps`. With `shift(schedule, 1)`, a warm-up from 0 already moves the
    weights in its first update.

    Args:
        schedule: The schedule to move earlier.
        steps: How much to leave out, in updates or as a share of the schedule's total. It cannot be
            negative. To delay a schedule, put a part in front of it with `sequence`.
        sizes: A `Sizes`, or a mapping of its keys. With it, a length may be text such as
            `"3 epochs"`, `"1M samples"` or `"2B tokens"`.

    Example:
        >>> [shift(ramp(0, 1, 4), 1)(k) for k in range(4)]
        [0.25, 0.5, 0.75, 1.0]
    """
    return nodes.Clock(schedule, shift=_length("steps", steps, schedule, sizes))


def per_epoch(schedule: Schedule, updates: int) -> Schedule:
    """Turn a schedule in epochs into one in updates, which changes only between epochs.

    Update `k` has the rate `schedule(k // updates)`. Go on stepping the scheduler after every
    update. For a rate that changes at every update, give a recipe lengths such as `"3 epochs"` and
    its `sizes` instead.

    Args:
        schedule: A schedule whose lengths count epochs. Write them as bare numbers, as `total=90`.
            A warm-up from 0 gives all of the first epoch the rate 0.
        updates: The number of updates in an epoch. With gradient accumulation, that is less than
            the number of batches.

    Example:
        >>> [per_epoch(ramp(1, 0, 2), 2)(k) for k in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.0]
    """
    return nodes.Clock(schedule, Fraction(1, units.length("updates", updates, least=1)), stair=1)


def _for_rates(edit: Callable[[Schedule], Schedule], schedules: _Form) -> _Form:
    """The edit of each schedule of the rate. A mapping's other members stay."""
    if "lr" not in Plan.of(schedules).tracks:
        raise ScheduleError("the rate has no schedule that could be edited; give it one")
    if not isinstance(schedules, Mapping):
        return cast(_Form, map_schedules(edit, schedules))
    rates = {key: one for key, one in schedules.items() if key in RATE_NAMES}
    return cast(_Form, {**schedules, **map_schedules(edit, rates)})


def _members(schedules: Any) -> dict[Any, Any]:
    is_named = isinstance(schedules, Mapping)
    return dict(schedules if is_named else enumerate(nodes.items("then", schedules)))


def _length(key: str, value: Length, schedule: Schedule, sizes: SizesLike) -> int:
    return units.length(key, value, as_schedule("schedule", schedule).total, sizes)


def _rate(key: str, value: Rate, schedule: Schedule) -> float:
    return units.rate(key, value, schedule.peak if isinstance(value, str) else 0.0)
