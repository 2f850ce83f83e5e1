"""The run in JAX."""

import jax
import jax.numpy as jnp
import optax
import problem
from checkpoint import Checkpoint

import lrsched
from lrsched.backends.optax import load_state_dict, position, state_dict

jax.config.update("jax_enable_x64", True)


def train(schedule, until, resume=None):
    weights = jax.device_put(resume.weights if resume else problem.initial_weights())
    optimizer = optax.adamw(
        lrsched.to_optax(schedule),
        b1=problem.BETA1,
        b2=problem.BETA2,
        eps=problem.EPS,
        weight_decay=problem.WEIGHT_DECAY,
    )
    opt_state = optimizer.init(weights)
    if resume:
        # Adam has a counter of its own, for its bias correction. The schedule's state leaves it be.
        adam = optax.ScaleByAdamState(
            jnp.int32(resume.adam_steps), resume.first_moments, resume.second_moments
        )
        opt_state = load_state_dict(schedule, (adam, *opt_state[1:]), resume.schedule_state)

    @jax.jit
    def step(weights, opt_state, x, y):
        gradients = jax.grad(problem.loss)(weights, x, y, jnp.tanh)
        updates, opt_state = optimizer.update(gradients, opt_state, weights)
        return optax.apply_updates(weights, updates), opt_state

    for update in range(position(opt_state), until):
        weights, opt_state = step(weights, opt_state, *problem.batch(update))

    adam = opt_state[0]
    return Checkpoint(
        weights=jax.device_get(weights),
        first_moments=jax.device_get(adam.mu),
        second_moments=jax.device_get(adam.nu),
        adam_steps=int(adam.count),
        schedule_state=state_dict(schedule, opt_state),
    )
