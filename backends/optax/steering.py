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
    """`opt_state` after an evaluation, with the rate cut if the rule says so.

    With several processes, all must call this. They go by the mean of their metrics, so that they
    cut alike. `sync=False` leaves that exchange out.
    """
    rule, steering, value = as_plateau("rule", rule), _steering(opt_state), as_metric(metric)
    if sync and jax.process_count() > 1:
        # As integers, which JAX does not round to float32.
        gathered = multihost_utils.process_allgather(np.array([value]).view(np.uint32))
        value = agreed(np.ravel(gathered).view(np.float64).tolist())
    steering = steering.reported(rule, value, position(opt_state))
    return cast(OptState, with_steering(opt_state, steering))


def rescale(opt_state: OptState, factor: float) -> OptState:
    """`opt_state` with the rate times `factor` from the next update on."""
    return cast(OptState, with_steering(opt_state, _steering(opt_state).rescaled(factor)))


def _steering(opt_state: object) -> Steering:
    found = parts(opt_state)
    if (steering := steering_of(found)) is None:
        raise ScheduleError(
            f"opt_state holds no steerable schedule; build the optimizer as in {HOW_TO_BUILD}"
        )
    advice.of_unsteered_rates(found)
    return steering
