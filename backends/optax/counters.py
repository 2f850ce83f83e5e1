"""The schedule's counters inside an `opt_state`: reading, moving, saving and loading them."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import jax
import numpy as np

from lrsched import scalars
from lrsched.errors import ScheduleError, warn
from lrsched.limits import LAST_COUNT
from lrsched.plan import Plan, Schedules, announce, check_change, map_schedules
from lrsched.state import State, read_state

OptState = TypeVar("OptState")

# By name, because Optax does not export all of these, and older releases lack some.
_COUNTERS = {
    "ScaleByScheduleState",
    "WrappedScheduleState",
    "WeightDecaySchedule",
    "InjectHyperparamsState",
}
_GATES = {"MultiStepsState": "optax.MultiSteps", "ApplyIfFiniteState": "optax.apply_if_finite"}


def position(opt_state: object) -> int:
    """How many updates the schedules in `opt_state` have applied."""
    counts = {
        int(count)
        for counter in _counters(opt_state)
        for leaf in jax.tree.leaves(counter.count)
        for count in _local(leaf)
    }
    if len(counts) > 1:
        raise ScheduleError(
            f"the schedule counters in opt_state disagree: {sorted(counts)}. Put all schedules "
            "inside the same MultiSteps and apply_if_finite, or pass only the part of opt_state "
            "meant"
        )
    _warn_if_outside_a_gate(opt_state)
    return counts.pop()


def seek(opt_state: OptState, k: int) -> OptState:
    """`opt_state` with its schedules at position `k`. Other counters, such as Adam's, stay."""
    k = scalars.whole("position", k)
    if k > LAST_COUNT:
        raise ScheduleError(f"position={k} is past Optax's int32 counter; use {LAST_COUNT} or less")
    _counters(opt_state)

    def moved(node: Any) -> Any:
        if not _is_counter(node):
            return node
        # Arithmetic on the old count keeps its type, shape and sharding.
        return node._replace(count=jax.tree.map(lambda count: count * 0 + k, node.count))

    return cast(OptState, jax.tree.map(moved, opt_state, is_leaf=_is_counter))


def next_rate(schedule: Schedules, opt_state: object) -> Any:
    """The rate that the next update will apply, as a float, or a list or mapping of them."""
    k = position(opt_state)
    return map_schedules(lambda one: one(k), schedule)


def last_rate(schedule: Schedules, opt_state: object) -> Any:
    """The rate that the last update applied, like `next_rate`. None before the first."""
    k = position(opt_state)
    return map_schedules(lambda one: one(k - 1), schedule) if k else None


def state_dict(schedule: Schedules, opt_state: object) -> dict[str, Any]:
    """The position and the schedule as plain data, which either framework can load."""
    return State(position(opt_state), Plan.of(schedule)).to_data()


def load_state_dict(
    schedule: Schedules, opt_state: OptState, state: Mapping[str, Any], allow_change: bool = False
) -> OptState:
    """`opt_state` at the saved position, once `schedule` is found to continue the saved one."""
    saved = read_state(state)
    notice = check_change(saved.plan, Plan.of(schedule), saved.reached, allow_change)
    moved = seek(opt_state, saved.position)
    if saved.clock.early:
        warn(
            f"the torch scheduler that saved this state had {saved.clock.early} calls of step() "
            f"and saw no update, so the position is {saved.position}. If those were updates, use "
            "seek"
        )
    elif saved.clock.lagging or (saved.position and not saved.clock.observed):
        warn(
            f"the position {saved.position} in this state is not known to be a count of updates: "
            "the torch scheduler counted its calls of step(), or was put there by hand. Optax "
            "takes it as updates. If there were several to a call, as when stepping per epoch, "
            "use per_epoch(schedule, n), and seek to the number of updates"
        )
    announce(notice)
    return moved


def _is_counter(node: object) -> bool:
    return type(node).__name__ in _COUNTERS


def _find(tree: object, names: Any) -> list[Any]:
    def wanted(node: object) -> bool:
        return type(node).__name__ in names

    return [node for node in jax.tree.leaves(tree, is_leaf=wanted) if wanted(node)]


def _counters(opt_state: object) -> list[Any]:
    counters = _find(opt_state, _COUNTERS)
    if not counters:
        raise ScheduleError(
            f"opt_state (a {type(opt_state).__name__}) holds no schedule counter. Give the "
            "optimizer to_optax(schedule) as its learning rate, under optax.inject_hyperparams "
            "if it keeps no such counter, and restore checkpoints into the structure of "
            "tx.init(params)"
        )
    return counters


def _local(count: Any) -> Any:
    """The values of a counter that this process can read. Under pmap there is one per device."""
    if isinstance(count, jax.core.Tracer):
        raise ScheduleError(
            "the position cannot be read inside jit; read it from the returned state"
        )
    if isinstance(count, jax.Array):
        count = [np.asarray(shard.data) for shard in count.addressable_shards]
    return np.unique(count)


def _warn_if_outside_a_gate(opt_state: object) -> None:
    for name, gate in _GATES.items():
        gates = _find(opt_state, {name})
        if gates and not _find(gates, _COUNTERS):
            warn(
                f"the schedule sits outside {gate}, so it also counts micro-batches or skipped "
                f"updates; wrap the whole optimizer, as in {gate}(optax.adamw(schedule), ...)"
            )
            return
