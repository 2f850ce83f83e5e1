"""`from_torch`: the schedule of a live torch scheduler, which is only ever read or copied.

A formula that is read from a scheduler's attributes can be wrong: another torch release may compute
something else, or other code may have set the rate. So the formula is checked against the next
steps of a copy. If there is no formula, or a new scheduler disagrees with it, the copy is stepped
through the whole run to fill a table. If a mid-run scheduler disagrees, its past rates are
unknown, which is an error.
"""

import math
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

from lrsched import units
from lrsched.dialects.dialect import refuse_rescaled
from lrsched.dialects.live import torch_objects
from lrsched.dialects.live.torch_replay import Replay, initial_lr, members, position
from lrsched.dialects.reading.config import one_of
from lrsched.dialects.rules.ending import held, table_length
from lrsched.dialects.rules.torch_timeline import continued, timeline
from lrsched.errors import MissingTotalError, QuirkWarning, ScheduleError, require, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.plan import Plan

_CHECKED_STEPS = 64
# Relative tolerances. torch's recurrences accumulate rounding errors, and far larger ones if the
# rate is a float32 tensor.
_DRIFT, _TENSOR_DRIFT = 1e-6, 1e-4
_NEGLIGIBLE_RATE = 1e-9


class _PastUnknownError(ScheduleError):
    """A mid-run scheduler has left its formula, so a table would not give its past either."""


def from_torch(
    scheduler: Any, *, group: int | None = None, hyperparam: str = "lr", total: int | None = None
) -> Schedule:
    """The schedule that a torch scheduler applies from update 0, stepped once per update.

    The result is a formula for torch's own classes, nested or not, and for the LambdaLR schedulers
    of transformers and diffusers. For a scheduler from `to_torch`, it is that one's schedule times
    the group's scale. Anything else is tabulated by stepping a copy, which needs `total`.

    Args:
        scheduler: A torch `LRScheduler`, new or in the middle of a run. It and its optimizer are
            left untouched. A lambda in it is called, not copied, so it must depend on its argument
            alone. Accelerate's wrapper gives the schedule of the scheduler inside; if N processes
            each step that one, the result runs N times as fast, with a warning.
        group: The index of a parameter group. It is needed if the groups' schedules differ.
        hyperparam: Which scheduled value to read. "momentum" or "beta1" gives what CyclicLR or
            OneCycleLR does to that value. For a scheduler from `to_torch`, it may be any
            hyperparameter that the scheduler sets.
        total: The number of updates in the run, after which the result holds its rate. It is
            needed for a scheduler without a known formula. Without it, a formula goes on for ever,
            so a cosine climbs back after its end.

    Raises:
        ScheduleError: If the scheduler is driven by a metric, or needs a table and `total` is
            missing. Also if a mid-run scheduler's past cannot be known: it was rescaled, something
            else wrote its rate, or it needs a table and a copy cannot be rewound to update 0.
    """
    inner, _ = unwrapped(scheduler)
    schedules = _each(scheduler, _chosen_groups(inner, group), hyperparam, total)
    for i, schedule in enumerate(schedules):
        if schedule != schedules[0]:
            raise ScheduleError(
                f"parameter groups 0 and {i} follow different schedules; "
                f"pass group=, from 0 to {len(schedules) - 1}"
            )
    if is_ours(inner) and hyperparam == "lr":
        refuse_rescaled(inner._driver.steering)
    return schedules[0]


def tracks(scheduler: Any, total: int | None = None) -> list[dict[str, Schedule]]:
    """For each parameter group, the schedule of everything that the scheduler sets in it."""
    inner, _ = unwrapped(scheduler)
    groups = _chosen_groups(inner, None)
    if is_ours(inner):
        plan = _plan(inner)
        return [
            {name: one for name in plan.tracks if (one := plan.scaled(name, i)) is not None}
            for i in groups
        ]
    names = ["lr"]
    if _cycles_momentum(inner):
        names.append("beta1" if "betas" in inner.optimizer.defaults else "momentum")
    found = {name: _each(scheduler, groups, name, total) for name in names}
    return [{name: found[name][i] for name in names} for i in groups]


def _each(given: Any, groups: Sequence[int], hyperparam: str, total: int | None) -> list[Schedule]:
    """Each group's schedule: a formula if one is known, or else a table."""
    total = None if total is None else units.count("total", total, least=1)
    scheduler, pace = unwrapped(given)
    if is_ours(scheduler) and not scheduler._driver.clock.counts_calls:
        pace = 1
    if pace > 1:
        warn(
            QuirkWarning,
            f"Accelerate steps this scheduler {pace} times per update, once for each process, and "
            "so does the result; for the scheduler's own pace, pass its .scheduler",
        )
    if is_ours(scheduler):
        found = [_our_own(scheduler, i, hyperparam) for i in groups]
    else:
        _check_hyperparam(scheduler, hyperparam)
        try:
            found = _formulas(scheduler, groups, hyperparam, total and total * pace)
        except _PastUnknownError:
            raise
        except ScheduleError as reason:
            if total is not None:
                return _tables(scheduler, groups, hyperparam, total, pace)
            if isinstance(reason, MissingTotalError):
                raise
            raise MissingTotalError(
                f"no formula is known for this scheduler: {reason}. To tabulate it, pass total=, "
                "the number of updates in the run"
            ) from None
    return [held(one if pace == 1 else nodes.Clock(one, scale=pace), total) for one in found]


def unwrapped(scheduler: Any) -> tuple[Any, int]:
    """The scheduler inside Accelerate's wrapper, and how often that steps it for one update."""
    if type(scheduler).__name__ != "AcceleratedScheduler":
        return scheduler, 1
    if scheduler.split_batches or not scheduler.step_with_optimizer:
        return scheduler.scheduler, 1
    # Building a PartialState would set up a process group if there is none.
    state = sys.modules["accelerate.state"].PartialState._shared_state
    return scheduler.scheduler, state.get("num_processes", 1)


def is_ours(scheduler: Any) -> bool:
    """Whether it comes from lrsched's torch back end, found without importing torch."""
    return any(
        kind.__module__.startswith("lrsched.backends.torch") for kind in type(scheduler).__mro__
    )


def _check_kind(scheduler: Any) -> None:
    torch_schedulers = require("torch.optim.lr_scheduler", "torch")
    name = type(scheduler).__name__
    if isinstance(scheduler, torch_schedulers.ReduceLROnPlateau) or name == "GreedyLR":
        raise ScheduleError(
            f"{name} is driven by a metric, so it has no schedule; "
            "tabulate the rates that the run logged with from_callable"
        )
    built = hasattr(scheduler, "last_epoch") or hasattr(scheduler, "_schedulers")
    if not (isinstance(scheduler, torch_schedulers.LRScheduler) and built):
        raise ScheduleError(
            f"scheduler={shown(scheduler)} is not a torch LRScheduler with a count of steps; "
            "use from_callable for a function, or from_config for a trainer's config"
        )


def _chosen_groups(scheduler: Any, group: object) -> Sequence[int]:
    _check_kind(scheduler)
    # One of ours may drive the groups of several optimizers.
    count = len(scheduler.base_lrs if is_ours(scheduler) else scheduler.optimizer.param_groups)
    known = min(len(getattr(member, "base_lrs", range(count))) for member in members(scheduler))
    if known < count:
        raise ScheduleError(
            f"the scheduler was built for {known} of the optimizer's {count} groups; "
            "build it after the last add_param_group"
        )
    if group is None:
        return range(count)
    index = scalars.whole("group", group)
    if index >= count:
        raise ScheduleError(f"group={index} is not in the optimizer; use 0 to {count - 1}")
    return [index]


def _cycles_momentum(scheduler: Any) -> bool:
    return any(getattr(member, "cycle_momentum", False) for member in members(scheduler))


def _check_hyperparam(scheduler: Any, hyperparam: str) -> None:
    one_of("hyperparam", hyperparam, ("lr", "momentum", "beta1"))
    if hyperparam != "lr" and not _cycles_momentum(scheduler):
        raise ScheduleError(
            f"hyperparam={hyperparam!r} is not scheduled by this {type(scheduler).__name__}; "
            "only CyclicLR and OneCycleLR drive it, with cycle_momentum=True"
        )


def _our_own(scheduler: Any, group: int, hyperparam: str) -> Schedule:
    plan = _plan(scheduler)
    schedule = plan.scaled(one_of("hyperparam", hyperparam, plan.tracks), group)
    if schedule is None:
        raise ScheduleError(
            f"the scheduler leaves {hyperparam} alone in group {group}; pass another as group="
        )
    return schedule


def _plan(scheduler: Any) -> Plan:
    if scheduler._driver.assignment.problem:
        raise ScheduleError(scheduler._driver.assignment.problem)
    plan: Plan = scheduler._driver.assignment.plan
    return plan


def _formulas(
    scheduler: Any, groups: Sequence[int], hyperparam: str, steps: int | None
) -> list[Schedule]:
    """Each group's formula, checked against the next steps of a copy."""
    if len({id(member) for member in members(scheduler)}) < len(list(members(scheduler))):
        raise ScheduleError("one scheduler is listed twice")
    try:
        rules = [torch_objects.read(scheduler, i, hyperparam) for i in groups]
    except (AttributeError, KeyError, TypeError, ArithmeticError) as error:
        raise ScheduleError(f"its attributes are not the known ones ({shown(error)})") from None
    at, replay = position(scheduler), Replay(scheduler, hyperparam)
    ahead = _CHECKED_STEPS if steps is None else min(_CHECKED_STEPS, steps - at)
    rows = replay.run(ahead) if ahead > 0 else []
    found = []
    for i, rule in zip(groups, rules, strict=True):
        base = initial_lr(scheduler, i)
        # A new scheduler shows the rate that its constructors left. Mid-run, that is worked out.
        schedule = timeline(rule, base, steps) if at else continued(rule, rows[0][i], steps)
        in_floats = isinstance(scheduler.optimizer.param_groups[i]["lr"], float | int)
        drift = _DRIFT if in_floats else _TENSOR_DRIFT
        slack = drift * max(base, _NEGLIGIBLE_RATE, *(row[i] for row in rows))
        for k, row in enumerate(rows, at):
            if abs(schedule(k) - row[i]) <= slack:
                continue
            gap = f"at its step {k} the scheduler gives {row[i]:g}, and its formula {schedule(k):g}"
            if not at:
                raise ScheduleError(gap)
            raise _PastUnknownError(
                f"{gap}, so something else wrote the rate, or the run was not resumed exactly. "
                "Restore both the optimizer and the scheduler, or pass a new scheduler for the "
                "schedule as it was planned"
            )
        found.append(schedule)
    return found


def _tables(
    scheduler: Any, groups: Sequence[int], hyperparam: str, total: int, pace: int
) -> list[Schedule]:
    replay, at = Replay(scheduler, hyperparam), position(scheduler)
    table_length(max(total, at))
    if at:
        # Only a replay that arrives where the original stands shows that rewinding was enough.
        expected = replay.run(1)
        replay.rewind()
        arrived = replay.run(2, every=at)[1:]
        pairs = zip(chain(*expected), chain(*arrived), strict=False)
        if not all(math.isclose(live, again, rel_tol=_DRIFT) for live, again in pairs):
            raise ScheduleError(
                f"this {type(scheduler).__name__} is at step {at}, and a rewound copy does not "
                "arrive at the same rate; pass one that has not been stepped"
            )
        replay = Replay(scheduler, hyperparam)
        replay.rewind()
    rows = replay.run(total, every=pace)
    return [nodes.Table(tuple(row[i] for row in rows)) for i in groups]
