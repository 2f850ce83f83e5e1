"""`steerable`: a schedule whose multiplier lives in `opt_state`.

JAX holds no float64 unless its x64 flag is on, and a TPU holds none at all. So the state keeps
each float as its 64 bits in two integers, and the schedule puts them together where it can.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lrsched.backends.optax.opt_state import Part, filled, is_traced, on_host
from lrsched.backends.optax.schedule import OptaxSchedule, Precision, to_optax
from lrsched.errors import ScheduleError
from lrsched.plan import RATE_NAMES, Schedules, map_schedules
from lrsched.steering import Mode, Steering

HOW_TO_BUILD = "optax.inject_hyperparams(optax.adamw)(learning_rate=steerable(schedule))"
_MODES: tuple[Mode | None, ...] = (None, "min", "max")
_FLOATS = ("multiplier", "last", "best")


class Bits(NamedTuple):
    """The upper and lower 32 bits of a float64."""

    high: Any
    low: Any


class SteerableState(NamedTuple):
    """The count, and the fields of a `Steering`. Every leaf is a scalar, as Optax's counts are."""

    count: Any
    multiplier: Bits
    last: Bits
    mode: Any
    best: Bits
    bad: Any
    cooling: Any


def steerable(schedule: Schedules, *, precision: Precision = "auto") -> Any:
    """Make an Optax schedule whose rate `report` and `rescale` can change during the run.

    Update `k` applies `float32(multiplier * schedule(k))`. The multiplier starts at 1 and lives in
    `opt_state`, so a cut compiles nothing anew. The result has a state of its own, and works only
    through `optax.inject_hyperparams`. That takes every function among the optimizer's arguments
    for a schedule, so if your `mask` is a function, pass it `static_args="mask"`.

    If you build the optimizer anew and keep its state, make the new schedule steerable too. Optax
    would accept a plain one, and drop the cuts without a word.

    Args:
        schedule: One schedule, a list of them, or a mapping. In a mapping, only the rate, under
            `"learning_rate"` or `"lr"`, becomes steerable, and the rest is as from `to_optax`.
        precision: As in `to_optax`. With `"single"` or `"table"`, and with `"auto"` on a TPU, the
            rate and the multiplier are each rounded before they are multiplied. A rate from a
            table is then up to 3 ulp off, unless the multiplier is a power of two.

    Returns:
        A stateful schedule for `optax.inject_hyperparams`, or a list or dict in the form of
        `schedule`.

    Example:
        >>> from lrsched import constant
        >>> from lrsched.backends.optax import next_rate, rescale
        >>> tx = optax.inject_hyperparams(optax.sgd)(learning_rate=steerable(constant(0.5)))
        >>> next_rate(constant(0.5), rescale(tx.init(jnp.ones(1)), 0.1))
        0.05
    """
    if not isinstance(schedule, Mapping):
        return map_schedules(lambda one: Steerable(OptaxSchedule(one, precision)), schedule)
    rates = {key: schedule[key] for key in schedule.keys() & RATE_NAMES}
    return to_optax(schedule, precision=precision) | {
        key: steerable(rate, precision=precision) for key, rate in rates.items()
    }


@dataclass(frozen=True)
class Steerable:
    """An `optax.StatefulSchedule`."""

    unscaled: OptaxSchedule

    def init(self) -> SteerableState:
        def leaf(value: int, dtype: type) -> jax.Array:
            return jnp.full((), value, dtype)

        # No two leaves share an array, because jit cannot donate one buffer twice.
        fields: dict[str, Any] = {
            name: Bits(*(leaf(word, jnp.uint32) for word in value))
            if isinstance(value, Bits)
            else leaf(value, jnp.int32)
            for name, value in _as_integers(Steering()).items()
        }
        return SteerableState(leaf(0, jnp.int32), **fields)

    def update(self, state: SteerableState, **extra_args: object) -> SteerableState:
        last = jax.tree.map(jnp.copy, state.multiplier)
        return state._replace(count=optax.safe_increment(state.count), last=last)

    def __call__(self, state: SteerableState, **extra_args: object) -> jax.Array:
        if not isinstance(state, SteerableState):
            raise ScheduleError(
                "a steerable schedule was called with a count, and keeps a state of its own; give "
                f"it to {HOW_TO_BUILD}"
            )
        return self.unscaled._rates(state.count, multiplier=state.multiplier)


def _as_integers(steering: Steering) -> dict[str, Any]:
    floats = {n: Bits(*struct.unpack(">II", struct.pack(">d", vars(steering)[n]))) for n in _FLOATS}
    return vars(steering) | floats | {"mode": _MODES.index(steering.mode)}


def words(part: Part, name: str) -> Bits:
    """A float's two arrays, whether the state has kept its classes or has become mappings."""
    return Bits(*jax.tree.leaves(part.fields[name]))


def read(part: Part) -> Steering:
    if is_traced(part.fields):
        raise ScheduleError(
            "a run is steered between steps, and this was called inside jit or vmap; call it on "
            "the returned state"
        )

    def integer(field: object) -> int:
        value, *others = on_host(field).tolist()
        if others:
            raise ScheduleError(
                "the members of this stacked opt_state have been steered apart; pass one at a time"
            )
        return int(value)

    values: dict[str, Any] = {name: integer(part.fields[name]) for name in ("bad", "cooling")}
    for name in _FLOATS:
        [values[name]] = struct.unpack(">d", struct.pack(">II", *map(integer, words(part, name))))
    return Steering(mode=_MODES[integer(part.fields["mode"])], **values)


def written(part: Part, steering: Steering) -> dict[str, Any]:
    """The part's fields for this steering."""
    fields = {}
    for name, value in _as_integers(steering).items():
        old, structure = jax.tree.flatten(part.fields[name])
        fields[name] = jax.tree.unflatten(structure, map(filled, old, jax.tree.leaves(value)))
    return fields
