"""Train one model for each of 48 schedules at once, and print the best.

python examples/sweep_jax.py
"""

import itertools

import jax
import jax.numpy as jnp
import optax

import lrsched
from lrsched.backends.optax import sweep

UPDATES = 300
grid = list(
    itertools.product(
        (1e-3, 3e-3, 1e-2, 3e-2), ("0%", "10%"), ("10%", "50%"), ("linear", "cosine", "1-sqrt")
    )
)
member = sweep(
    lrsched.wsd(peak, UPDATES, warmup, decay=decay, shape=shape)
    for peak, warmup, decay, shape in grid
)


def loss_of(params, x):
    hidden = jnp.tanh(x @ params["inner"] + params["bias"])
    return jnp.mean((hidden @ params["outer"] - jnp.sin(x)) ** 2)


def final_loss(i):
    inner, outer = jax.random.normal(jax.random.key(0), (2, 1, 32))
    params = {"inner": inner, "bias": jnp.zeros(32), "outer": outer.T / 32}
    tx = optax.adamw(member(i))

    def update(carry, key):
        params, opt_state = carry
        grads = jax.grad(loss_of)(params, jax.random.normal(key, (64, 1)))
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    keys = jax.random.split(jax.random.key(1), UPDATES)
    (params, _), _ = jax.lax.scan(update, (params, tx.init(params)), keys)
    return loss_of(params, jnp.linspace(-2, 2, 256)[:, None])


losses = jax.jit(jax.vmap(final_loss))(jnp.arange(len(member)))
for i in jnp.argsort(losses)[:3].tolist():
    print("loss {:.2g}: peak {}, warm-up {}, decay {}, {}".format(losses[i], *grid[i]))
