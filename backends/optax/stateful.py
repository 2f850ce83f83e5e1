"""The state that a schedule keeps under `optax.inject_hyperparams`.

A plain schedule keeps a count, and a steerable one keeps a `Steering` beside it. Either kind
applies the multiplier that it finds in the state, so a rebuilt optimizer keeps the cuts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax

from lrsched.backends.optax.bits import Bits as Bits  # Pickled states name it here.
from lrsched.backends.optax.bits import bits_of, float_of
from lrsched.backends.optax.opt_state import Part, filled, on_host
from lrsched.errors import ScheduleError
from lrsched.steering import Mode, Steering

HOW_TO_BUILD = "steered(optax.adamw, schedule)"
MODES: tuple[Mode | None, ...] = (None, "min", "max")
FLOATS = ("multiplier", "last", "best")


class SteerableState(NamedTuple):
    """The count, and the fields of a `Steering`. Every leaf is a scalar, as Optax's counts are."""

    count: Any
    multiplier: Bits
    last: Bits
    mode: Any
    best: Bits
    bad: Any
    cooling: Any


class Stateful:
    """A function of the count that is also an `optax.StatefulSchedule`."""

    _rates: Any  # A function of a count, and of a multiplier if there is one.

    def __call__(self, count: Any, **extra_args: object) -> jax.Array:
        """The rate for `count` updates already applied. An array of counts gives an array."""
        multiplier = count.multiplier if isinstance(count, SteerableState) else ()
        count = count.count if hasattr(count, "_fields") else count  # Optax passes the state.
        return cast(jax.Array, self._rates(count, multiplier=multiplier))

    def init(self) -> Any:
        """The state that Optax keeps for any function. `inject_hyperparams` calls this."""
        return optax.schedules.WrappedSchedule(self).init()

    def update(self, state: Any, **extra_args: object) -> Any:
        """The state after one more update. `inject_hyperparams` calls this."""
        if isinstance(state, SteerableState):
            state = state._replace(last=jax.tree.map(jnp.copy, state.multiplier))
        return state._replace(count=optax.safe_increment(state.count))


@dataclass(frozen=True)
class Steerable(Stateful):
    """A schedule whose state begins with a place for the steering."""

    unscaled: Stateful

    def init(self) -> SteerableState:
        # No two leaves share an array, because jit cannot donate one buffer twice.
        fields = {
            name: jax.tree.map(
                lambda n, name=name: jnp.full((), n, "uint32" if name in FLOATS else "int32"), value
            )
            for name, value in as_integers(Steering()).items()
        }
        return SteerableState(jnp.zeros((), jnp.int32), **fields)

    def __call__(self, count: Any, **extra_args: object) -> jax.Array:
        if not hasattr(count, "_fields"):
            raise ScheduleError(
                "a steerable schedule was called with a count, and keeps a state of its own; build "
                f"the optimizer as in {HOW_TO_BUILD}"
            )
        return self.unscaled(count)


def as_integers(steering: Steering) -> dict[str, Any]:
    floats = {name: bits_of(getattr(steering, name)) for name in FLOATS}
    return vars(steering) | floats | {"mode": MODES.index(steering.mode)}


def state_of(part: Part) -> SteerableState:
    """A part's arrays, even if it has become a mapping or Flax has wrapped them in variables."""
    leaves = {name: jax.tree.leaves(part.fields[name]) for name in SteerableState._fields}
    return SteerableState(**{k: Bits(*v) if k in FLOATS else v[0] for k, v in leaves.items()})


def read(part: Part) -> Steering:
    """A part's steering, on the host."""

    def integer(leaf: object) -> int:
        value, *others = on_host(leaf).tolist()
        if others:
            raise ScheduleError(
                "the members of this stacked opt_state have been steered apart. Pass one at a "
                "time, as jax.tree.map(lambda x: x[i], opt_state), or to steer them or read their "
                "rates, use jax.vmap"
            )
        return int(value)

    state = jax.tree.map(integer, state_of(part)._replace(count=None))
    multiplier, last, best = (float_of(getattr(state, name)) for name in FLOATS)
    if not multiplier < float("inf"):
        raise ScheduleError(
            f"the run's multiplier is {multiplier}, as rescale got a traced factor that was not a "
            "finite number above 0; go back to a state from before that call"
        )
    return Steering(multiplier, last, MODES[state.mode], best, state.bad, state.cooling)


def written(part: Part, integers: Mapping[str, Any]) -> dict[str, Any]:
    """Fields with these values, in the form that the part has."""
    fields = {}
    for name, value in integers.items():
        old, structure = jax.tree.flatten(part.fields[name])
        fields[name] = jax.tree.unflatten(structure, map(filled, old, jax.tree.leaves(value)))
    return fields
