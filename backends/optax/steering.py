"""`report` and `rescale`. They run on the host, between steps."""

from typing import cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from lrsched.backends.optax import advice
from lrsched.backends.optax.counters import OptState, position, steering_of, with_steering
from lrsched.backends.optax.opt_state import parts
from lrsched.backends.optax.stateful import HOW_TO_BUILD
from lrsched.errors import ScheduleError
from lrsched.steering import Plateau, Steering, agreed, as_metric, as_plateau


def report(rule: Plateau, opt_state: OptState, metric: object, *, sync: bool = True) -> OptState:
    """Give an evaluation's result to a plateau rule, which may cut the rate.

    A cut holds from the next update on. Call this between steps, outside jit.

    Args:
        rule: A `Plateau`, or a mapping of its arguments. `opt_state` keeps what the rule has seen
            but not the rule, so pass the same one each time.
        opt_state: The state of an optimizer with a `steerable` schedule. It is not changed.
        metric: One number, or an array that holds one. NaN counts as no improvement.
        sync: Whether JAX's processes go by the mean of their metrics, so that they cut alike. All
            processes must then call this. Pass False if each has a run of its own.

    Returns:
        A new `opt_state`. Go on with it even if there was no cut, as it has the rule's counts.
    """
    rule, steering, value = as_plateau("rule", rule), _steering(opt_state), as_metric(metric)
    if sync and jax.process_count() > 1:
        # The metric travels as its bits, because JAX would round a float64 to float32.
        gathered = multihost_utils.process_allgather(np.array([value]).view(np.uint32))
        value = agreed(np.ravel(gathered).view(np.float64).tolist())
    steering = steering.reported(rule, value, position(opt_state))
    return cast(OptState, with_steering(opt_state, steering))


def rescale(opt_state: OptState, factor: float) -> OptState:
    """Multiply the rate of every steerable schedule from the next update on.

    Call this between steps, outside jit, and on every process.

    Args:
        opt_state: The state of an optimizer with a `steerable` schedule. It is not changed.
        factor: A number above 0. It comes on top of earlier factors and cuts, so two calls with 0.5
            leave a quarter of the rate.

    Returns:
        A new `opt_state`.
    """
    return cast(OptState, with_steering(opt_state, _steering(opt_state).rescaled(factor)))


def _steering(opt_state: object) -> Steering:
    found = parts(opt_state)
    if (steering := steering_of(found)) is None:
        raise ScheduleError(
            f"opt_state holds no steerable schedule; build the optimizer as in {HOW_TO_BUILD}"
        )
    advice.of_unsteered_rates(found)
    return steering
