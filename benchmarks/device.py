"""python -m benchmarks.device cpu|gpu: what our schedule costs in a step on that device."""

import functools
import math
import sys

import jax
import jax.numpy as jnp
import optax
import torch
from torch.optim.lr_scheduler import LambdaLR

import lrsched
from benchmarks.timing import HEADER, compare, interleaved
from lrsched.backends.optax import report, steered
from lrsched.parity.devices import find_devices

PEAK, TOTAL, WARMUP = 3e-4, 10_000_000, 100


def ours():
    return lrsched.warmup_cosine(PEAK, TOTAL, WARMUP)


def optaxs():
    return optax.warmup_cosine_decay_schedule(0, PEAK, WARMUP, TOTAL)


def factor(k):
    """The same curve, as people write it for LambdaLR."""
    if k < WARMUP:
        return k / WARMUP
    return (1 + math.cos(math.pi * (k - WARMUP) / (TOTAL - WARMUP))) / 2


def updating(tx, after=lambda state, loss: state):
    x, weights = jnp.ones((32, 64)), [jnp.eye(64) / 2 for _ in range(3)]
    state = tx.init(weights)

    def loss_of(w):
        return (jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2]).mean()

    @jax.jit
    def update(weights, state):
        loss, grads = jax.value_and_grad(loss_of)(weights)
        updates, state = tx.update(grads, state, weights, value=loss)
        return optax.apply_updates(weights, updates), after(state, loss)

    for _ in range(2 * WARMUP):
        weights, state = update(weights, state)
    return lambda: jax.block_until_ready(update(weights, state))


def adamw_update(device):
    with jax.default_device(find_devices(device).jax):
        rivals = {
            "ours": updating(optax.adamw(lrsched.to_optax(ours()))),
            "Optax": updating(optax.adamw(optaxs())),
        }
        compare("A jitted AdamW update of a 12,288-weight MLP", interleaved(rivals, 401, 50))
        reporting = functools.partial(report, lrsched.Plateau(min_scale=0.01))
        theirs = optax.chain(optax.adamw(optaxs()), optax.contrib.reduce_on_plateau(min_scale=0.01))
        rivals = {
            "ours": updating(steered(optax.adamw, ours()), reporting),
            "`reduce_on_plateau`": updating(theirs),
        }
        compare("The same, steered, with a report in the step", interleaved(rivals, 401, 50))


def fused_adamw_step(device, tensor_rate):
    place = find_devices(device).torch

    def stepping(make):
        weights = [torch.zeros(64, 64, device=place) for _ in range(3)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        rate = torch.tensor(PEAK, device=place) if tensor_rate else PEAK
        optimizer = torch.optim.AdamW(weights, rate, fused=True)
        scheduler = make(optimizer)

        def step():
            optimizer.step()
            scheduler.step()
            if device == "gpu":
                torch.cuda.synchronize()

        return step

    rivals = {
        "ours": stepping(lambda optimizer: lrsched.to_torch(ours(), optimizer)),
        "LambdaLR": stepping(lambda optimizer: LambdaLR(optimizer, factor)),
    }
    work = f"Fused AdamW and `scheduler.step()`, {'tensor' if tensor_rate else 'float'} rate"
    compare(work, interleaved(rivals, 101, 100))


def main(device="cpu"):
    print(HEADER)
    adamw_update(device)
    for tensor_rate in (False, True):
        fused_adamw_step(device, tensor_rate)


if __name__ == "__main__":
    main(*sys.argv[1:])
