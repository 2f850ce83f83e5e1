"""Building an optimizer that can be steered, and steering it with `report` and `rescale`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

from lrsched.backends.optax import refusals
from lrsched.backends.optax.bits import Bits
from lrsched.backends.optax.counters import OptState, position, steering_of, with_steering
from lrsched.backends.optax.opt_state import STEERABLE, Part, is_traced, replaced
from lrsched.backends.optax.schedule import Precision, map_named, to_optax
from lrsched.backends.optax.stateful import HOW_TO_BUILD, Stateful, Steerable, state_of, written
from lrsched.backends.optax.traced_steering import edited, traced_number
from lrsched.errors import ScheduleError, within
from lrsched.ir.nodes import is_list
from lrsched.ir.schedule import Schedule
from lrsched.plan import RATE_NAMES
from lrsched.steering import Plateau, Steering, agreed, as_factor, as_metric, as_plateau


def steered(
    factory: Callable[..., optax.GradientTransformation], schedule: Any, /, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Build an Optax optimizer whose rate `report` and `rescale` can change during the run.

    Update `k` applies `float32(multiplier * schedule(k))`. The multiplier starts at 1 and lives in
    `opt_state`, so a cut compiles nothing anew. Until the first cut, the updates are those of
    `factory(learning_rate=to_optax(schedule), **options)`. The exception is a schedule-free
    optimizer, which weighs its average by this update's rate here, and by the next one's there.

    Args:
        factory: A function that takes `learning_rate` and builds an optimizer, as `optax.adamw`.
            Put `optax.MultiSteps` and `optax.apply_if_finite` around the result, not in here.
        schedule: The rate's schedule, or a mapping from the factory's arguments to schedules. Each
            may also be a member of a sweep, or what `to_optax` made with another precision.
        **options: The factory's other arguments. A schedule among them is followed, and is steered
            only if it is a learning rate. The rest, such as a `mask`, are passed on as they are.

    Returns:
        The optimizer. Its state is that of `optax.inject_hyperparams`, with only the scheduled
        values under `hyperparams`.

    Example:
        >>> from lrsched import constant
        >>> from lrsched.backends.optax import next_rate
        >>> tx = steered(optax.adamw, constant(0.5), b2=0.95)
        >>> next_rate(constant(0.5), rescale(tx.init(jnp.ones(1)), 0.1))
        0.05
    """
    named = schedule if isinstance(schedule, Mapping) else {"learning_rate": schedule}
    try:
        inspect.signature(factory).bind(**named, **options)
    except TypeError as error:
        raise ScheduleError(
            f"the factory cannot be called with {', '.join([*named, *options])} ({error}); pass a "
            "function that takes these and builds the optimizer, such as optax.adamw itself"
        ) from None
    more = {key: one for key, one in options.items() if isinstance(one, Schedule | Stateful)}
    schedules = {}
    for key, one in {**named, **more}.items():
        with within(key):  # Muon has a second rate, adam_learning_rate, which a cut must reach too.
            is_rate = key.endswith("learning_rate")
            schedules[key] = steerable(one) if is_rate else steerable({key: one})[key]
    has_rate = any(isinstance(one, Steerable) for one in schedules.values())
    if not has_rate or any(map(is_list, schedules.values())):
        raise ScheduleError(
            "steered needs one schedule for learning_rate; for several, build an optimizer for "
            "each and join them with optax.partition"
        )

    def build(**values: jax.Array) -> optax.GradientTransformation:
        # Weakly typed, as Python's numbers are, so that updates keep the type of the gradients.
        return factory(**options | {key: jnp.full_like(0.0, values[key]) for key in schedules})

    # Optax would take every argument that it sees for a number to inject or for a schedule.
    only = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in schedules]
    vars(build)["__signature__"] = inspect.Signature(only)
    injected = optax.inject_hyperparams(build, hyperparam_dtype=float)(**schedules)

    def init(params: optax.Params) -> optax.OptState:
        refusals.checked_parts(state := injected.init(params))  # The factory may accumulate.
        return state

    return optax.GradientTransformationExtraArgs(init, injected.update)


def steerable(schedule: Any, *, precision: Precision = "auto") -> Any:
    """Make a schedule for `optax.inject_hyperparams` whose rate can be steered.

    `steered` is the simpler way. With this one, pass `inject_hyperparams` the options
    `static_args="mask"` if your mask is a function, and `hyperparam_dtype=jnp.float32` if your
    weights have 16 bits.

    Args:
        schedule: One schedule or member of a sweep, a list of them, or a mapping. In a mapping,
            only the rate, under `"learning_rate"` or `"lr"`, becomes steerable, and the rest is as
            from `to_optax`.
        precision: As in `to_optax`. With `"single"` or `"table"`, and with `"auto"` on a TPU, the
            rate and the multiplier are each rounded before they are multiplied. A rate from a
            table is then up to 3 ulp off, unless the multiplier is a power of two. A member of a
            sweep has the sweep's precision.

    Returns:
        A stateful schedule, or a list or dict in the form of `schedule`.
    """

    def compiled(given: Any, key: object) -> Stateful:
        plain = given if isinstance(given, Stateful) else to_optax(given, precision=precision)
        is_rate = key in (None, *RATE_NAMES)
        return Steerable(plain) if is_rate and not isinstance(plain, Steerable) else plain

    return map_named(compiled, schedule)


def report(rule: Plateau, opt_state: OptState, metric: object, *, sync: bool = True) -> OptState:
    """Give an evaluation's result to a plateau rule, which may cut the rate.

    A cut holds from the next update on. Call this between steps, or inside `jit`, `scan` or `vmap`.
    Under `vmap`, each member has its own multiplier and history.

    Args:
        rule: A `Plateau`, or a mapping of its arguments. `opt_state` keeps what the rule has seen
            but not the rule, so pass the same one each time.
        opt_state: The state of a `steered` optimizer. It is not changed.
        metric: One number, or an array that holds one. NaN counts as no improvement.
        sync: Whether JAX's processes go by the mean of their metrics, so that they cut alike. All
            processes must then call this. Pass False if each has a run of its own. Inside `jit`
            nothing is exchanged, as a global array is the same for all.

    Returns:
        A new `opt_state`. Go on with it even if there was no cut, as it has the rule's counts.
    """
    rule, found = as_plateau("rule", rule), _parts(opt_state)
    if is_traced((opt_state, metric)):
        return _in_a_trace(rule, opt_state, traced_number("metric", metric, as_metric))
    steering, value = cast(Steering, steering_of(found)), as_metric(metric)
    if sync and jax.process_count() > 1:
        # The metric travels as its bits, because JAX would round a float64 to float32.
        gathered = multihost_utils.process_allgather(np.array([value]).view(np.uint32))
        value = agreed(np.ravel(gathered).view(np.float64).tolist())
    steering = steering.reported(rule, value, position(opt_state))
    return cast(OptState, with_steering(opt_state, steering))


def rescale(opt_state: OptState, factor: Any) -> OptState:
    """Multiply the rate of every steered optimizer in `opt_state` from the next update on.

    Call this on every process, between steps or inside `jit`, `scan` or `vmap`.

    Args:
        opt_state: The state of a `steered` optimizer. It is not changed.
        factor: A number above 0. It comes on top of earlier factors and cuts, so two calls with 0.5
            leave a quarter of the rate. It may be traced, and then any other value gives NaN. No
            gradient flows through it.

    Returns:
        A new `opt_state`.
    """
    found = _parts(opt_state)
    if is_traced((opt_state, factor)):
        return _in_a_trace(None, opt_state, traced_number("factor", factor, as_factor))
    steering = cast(Steering, steering_of(found))
    return cast(OptState, with_steering(opt_state, steering.rescaled(factor)))


def _in_a_trace(rule: Plateau | None, opt_state: OptState, number: Bits) -> OptState:
    def changes(part: Part) -> Mapping[str, Any]:
        return written(part, edited(rule, state_of(part), number)) if part.kind == STEERABLE else {}

    return cast(OptState, replaced(opt_state, changes))


def _parts(opt_state: object) -> Sequence[Part]:
    found = refusals.checked_parts(opt_state)
    if not any(part.kind == STEERABLE for part in found):
        raise ScheduleError(
            f"opt_state holds no steerable schedule; build the optimizer as in {HOW_TO_BUILD}, or "
            "a Twin with steerable=True"
        )
    refusals.refuse_unsteered_rates(found)
    return found
