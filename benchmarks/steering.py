"""What a steered update with a report in it costs beside Optax's own plateau rule."""

import functools

import jax
import jax.numpy as jnp
import optax

import lrsched
from benchmarks.device import optaxs, ours
from benchmarks.timing import HEADER, compare, interleaved
from benchmarks.twin import shapes
from lrsched.backends.optax import report, steered


def adamw_update(layers, width):
    grads, loss = [jnp.ones(shape) for shape in shapes(layers, width)], jnp.float32(1)

    def updating(tx, after):
        params = jax.tree.map(jnp.copy, grads)
        carry = [params, tx.init(params)]

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def update(params, state, grads, loss):
            updates, state = tx.update(grads, state, params, value=loss)
            return optax.apply_updates(params, updates), after(state, loss)

        def step():
            carry[:] = jax.block_until_ready(update(*carry, grads, loss))

        return step

    # The loss never improves, so without a floor both rates would sink to subnormal numbers.
    reporting = functools.partial(report, lrsched.Plateau(min_scale=0.01))
    theirs = optax.chain(optax.adamw(optaxs()), optax.contrib.reduce_on_plateau(min_scale=0.01))
    rivals = {
        "ours": updating(steered(optax.adamw, ours()), reporting),
        "`reduce_on_plateau`": updating(theirs, lambda state, loss: state),
    }
    size = sum(grad.size for grad in grads)
    work = f"A steered AdamW update with a report, {size:,} weights in {len(grads)} arrays"
    compare(work, interleaved(rivals, 201, max(2_000_000 // size, 1)))


def main():
    print(HEADER)
    adamw_update(2, 64)
    adamw_update(12, 256)
