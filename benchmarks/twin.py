"""What a twin's update costs beside Optax's own AdamW."""

import functools

import jax
import jax.numpy as jnp
import optax
import torch

import lrsched
from benchmarks.timing import HEADER, compare, interleaved
from lrsched.port import Twin


def shapes(layers, width):
    """Those of a transformer's blocks."""
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*matrices, *((rows,) for rows, _ in matrices), *[(width,)] * 4]
    return block * layers


def adamw_update(layers, width):
    named = {
        f"w{i}": torch.ones(s, requires_grad=True) for i, s in enumerate(shapes(layers, width))
    }
    schedule = lrsched.warmup_cosine(3e-4, 10_000_000, 100)
    optimizer = torch.optim.AdamW(named.values(), lr=schedule.peak)
    twin = Twin(named, optimizer, lrsched.to_torch(schedule, optimizer))

    def updating(tx):
        params, _ = twin.to_jax()
        grads, carry = jax.tree.map(jnp.ones_like, params), [params, tx.init(params)]

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def update(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        def step():
            carry[:] = jax.block_until_ready(update(*carry, grads))

        return step

    stock = optax.adamw(lrsched.to_optax(schedule), weight_decay=0.01)
    rivals = {"ours": updating(twin.tx), "`optax.adamw`": updating(stock)}
    size = sum(weight.numel() for weight in named.values())
    work = f"A jitted AdamW twin alone, {size:,} weights in {len(named)} arrays"
    compare(work, interleaved(rivals, 201, max(2_000_000 // size, 1)))


def main():
    print(HEADER)
    adamw_update(2, 64)
    adamw_update(12, 256)
