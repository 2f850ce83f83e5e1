"""Schedules for Optax, and the position and checkpoint state of an `opt_state`."""

from lrsched.errors import require

require("jax", "jax")
require("optax", "jax")

from lrsched.backends.optax.counters import (  # noqa: E402
    last_rate,
    load_state_dict,
    next_rate,
    position,
    seek,
    state_dict,
)
from lrsched.backends.optax.schedule import OptaxSchedule, to_optax  # noqa: E402
from lrsched.backends.optax.steering import report, rescale, steerable, steered  # noqa: E402
from lrsched.backends.optax.sweeps import sweep  # noqa: E402

__all__ = [
    "OptaxSchedule",
    "last_rate",
    "load_state_dict",
    "next_rate",
    "position",
    "report",
    "rescale",
    "seek",
    "state_dict",
    "steerable",
    "steered",
    "sweep",
    "to_optax",
]
