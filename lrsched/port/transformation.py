"""The Optax transformation that applies a list of rules, each to its own weights.

An update maps the gradients to torch's layout, clips them, and applies each group's rule with the
present value of its schedules. It then maps the changes back to the model's pytree. All schedules
read one counter, which has the type of an ordinary schedule's state. That lets `position`, `seek`
and `report` work on a twin as on any other optimizer.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from lrsched.backends.optax import counters, steerable
from lrsched.backends.optax.opt_state import on_host, parts
from lrsched.backends.optax.stateful import SteerableState
from lrsched.builders.parts import constant
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule
from lrsched.port.description import TorchGroup, TorchState
from lrsched.port.layout import Layout, Named, check_shapes, restructured
from lrsched.port.rules import Rule, Slots, rule_of
from lrsched.steering import Steering

_STEERED = steerable(constant(1))  # For its state, which all schedules share.
_CLIP_EPS = 1e-6  # torch adds this to the norm, and optax.clip_by_global_norm does not.
_finfo: Callable[[Any], Any] = jnp.finfo
# The state that holds the position. With steering it is ten arrays in place of one, which slows a
# small model's step, so only a steered twin has that form.
_Clock: TypeAlias = SteerableState | optax.ScaleByScheduleState


class Cohort(NamedTuple):
    """Weights of one group that have had the same number of updates. Usually that is all of them.

    torch keeps a count for each weight. Doing so here would compute each weight's bias correction
    in a tiny kernel of its own, so weights with equal counts share one.
    """

    steps: jax.Array
    slots: dict[str, Slots]


class TwinState(NamedTuple):
    schedule: _Clock
    cohorts: tuple[Cohort, ...]


def _new_clock(steered: bool) -> _Clock:
    return _STEERED.init() if steered else optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))


class Transformation:
    def __init__(
        self, layout: Layout, groups: Sequence[TorchGroup], max_norm: float | None, steered: bool
    ) -> None:
        self.layout, self.groups, self.max_norm, self.steered = layout, groups, max_norm, steered
        self._ruled = [(rule_of(group), group.trained) for group in groups if group.trained]
        self._group_of = {name: group for group in self._ruled for name in group[1]}
        self._compiled = functools.cache(steerable)  # Groups often share a schedule.

    def init(self, params: Any) -> TwinState:
        return self._fresh(self.layout.named(params))

    def _fresh(self, weights: Named) -> TwinState:
        cohorts = (
            Cohort(jnp.zeros((), jnp.int32), {name: rule.fresh(weights[name]) for name in names})
            for rule, names in self._ruled
        )
        return TwinState(_new_clock(self.steered), tuple(cohorts))

    def update(self, updates: Any, state: TwinState, params: Any = None) -> tuple[Any, TwinState]:
        if params is None:
            raise ScheduleError("a twin needs the weights; call tx.update(grads, state, params)")
        weights = self.layout.named(params)
        self._check(state)
        grads = self._clipped(self.layout.gradients(weights, updates))
        changes = {k: jnp.zeros_like(w) for k, w in weights.items() if k not in self._group_of}
        clock, steered = state.schedule, isinstance(state.schedule, SteerableState)

        @functools.cache
        def value_of(schedule: Schedule, is_rate: bool) -> Any:
            compiled = self._compiled(schedule)
            return compiled(clock) if steered and is_rate else compiled.unscaled(clock.count)

        cohorts = []
        for steps, old_slots in state.cohorts:
            (scheduled, names), slots = self._group_of[next(iter(old_slots))], {}
            resolution = float(_finfo(weights[names[0]].dtype).eps)
            for name, old in old_slots.items():
                dtype = jnp.promote_types(weights[name].dtype, jnp.float32)
                rule = replace(_now(scheduled, value_of, dtype), resolution=resolution)
                w, g, t = (x.astype(dtype) for x in (weights[name], grads[name], steps + 1))
                new = dict(old)
                changes[name] = rule.change(w, g, new, t).astype(weights[name].dtype)
                slots[name] = optax.tree.cast_like(new, old)
            cohorts.append(Cohort(steps + rule.counts(), slots))
        if steered:
            new_state = TwinState(_STEERED.update(clock), tuple(cohorts))
        else:
            new_state = TwinState(
                optax.ScaleByScheduleState(optax.safe_increment(clock.count)), tuple(cohorts)
            )
        return restructured(self.layout.updates(weights, changes), like=updates), new_state

    def state_from(
        self, params: Any, states: Mapping[str, TorchState], position: int, steering: Steering
    ) -> TwinState:
        """torch's state as `opt_state`. It has the same keys, so no formula is converted."""
        weights, cohorts = self.layout.named(params), []
        for rule, names in self._ruled:
            by_steps: dict[int, dict[str, Slots]] = {}
            for name in names:
                (steps, kept), slots = states[name], rule.fresh(weights[name])
                slots |= {key: kept[key] for key in slots.keys() & kept}
                by_steps.setdefault(steps, {})[name] = slots
            cohorts += [Cohort(jnp.asarray(n, jnp.int32), slots) for n, slots in by_steps.items()]
        clock = counters.seek(_new_clock(self.steered or steering != Steering()), position)
        return TwinState(counters.with_steering(clock, steering), tuple(cohorts))

    def read_state(self, params: Any, opt_state: Any) -> tuple[Any, int, Steering | None]:
        """Each weight's state for torch, the position, and the steering."""
        kind = TwinState.__name__
        found = [TwinState(**part.fields) for part in parts(opt_state) if part.kind == kind]
        if len(found) != 1:
            raise ScheduleError(
                f"opt_state holds the states of {len(found)} twins; pass that of this twin's tx, "
                "and restore checkpoints into the structure that to_jax gives"
            )
        self._check(state := found[0])
        states = {
            name: TorchState(int(on_host(steps)[0]), slots)
            for steps, each in state.cohorts
            for name, slots in each.items()
        }
        clock = state.schedule
        return states, counters.position(clock), counters.steering_of(parts(clock))

    def _check(self, state: TwinState) -> None:
        """Refuse the state of another model or optimizer."""
        if not isinstance(state, TwinState):
            raise ScheduleError(
                f"opt_state={shown(state)} is no twin's; take it from to_jax or tx.init, and "
                "restore checkpoints into that structure"
            )
        found = {
            name: {key: tuple(slot.shape) for key, slot in slots.items()}
            for cohort in state.cohorts
            for name, slots in cohort.slots.items()
        }
        check_shapes("opt_state", found, self._shapes)
        for cohort in state.cohorts:
            if len({id(self._group_of[name]) for name in cohort.slots}) != 1:
                raise ScheduleError(
                    "opt_state is of an optimizer with other parameter groups; build the twin on "
                    "the same groups"
                )

    @functools.cached_property
    def _shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        like = {k: jax.ShapeDtypeStruct(shape, "f4") for k, shape in self.layout.shapes.items()}
        return {
            name: {key: slot.shape for key, slot in slots.items()}
            for cohort in jax.eval_shape(self._fresh, like).cohorts
            for name, slots in cohort.slots.items()
        }

    def _clipped(self, grads: Named) -> Named:
        if self.max_norm is None:
            return grads
        # A frozen weight has no gradient in torch, so it is no part of the norm.
        wide = {k: grads[k].astype(jnp.promote_types(grads[k].dtype, "f4")) for k in self._group_of}
        factor = jnp.minimum(self.max_norm / (optax.tree.norm(wide) + _CLIP_EPS), 1)
        return {name: g * factor.astype(g.dtype) for name, g in wide.items()}


def _now(rule: Rule, value_of: Callable[[Schedule, bool], jax.Array], dtype: Any) -> Rule:
    """The rule with this update's value in the place of each schedule."""
    values: dict[str, Any] = {
        key: value_of(option, key == "lr").astype(dtype)
        for key, option in vars(rule).items()
        if isinstance(option, Schedule)
    }
    return replace(rule, **values)
