"""What a twin's update costs beside the stock optimizers of Optax, torch and timm."""

import functools
import math

import jax
import jax.numpy as jnp
import optax
import torch

import lrsched
from benchmarks.peers import from_timm
from benchmarks.timing import HEADER, compare, interleaved
from lrsched.port import Twin


def shapes(layers, width):
    """Those of a transformer's blocks."""
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*matrices, *((rows,) for rows, _ in matrices), *[(width,)] * 4]
    return block * layers


SCHEDULE = lrsched.warmup_cosine(3e-4, 10_000_000, 100)
RATE = lrsched.to_optax(SCHEDULE)


def new_weights(layers, width):
    each = enumerate(shapes(layers, width))
    return {f"w{i}": torch.randn(shape, requires_grad=True) for i, shape in each}


def updating(tx, params, opt_state):
    grads, carry = jax.tree.map(jnp.ones_like, params), [params, opt_state]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step():
        carry[:] = jax.block_until_ready(update(*carry, grads))

    return step


def adamw_update(layers, width, stacked=False):
    named, options = new_weights(layers, width), {}
    optimizer = torch.optim.AdamW(named.values(), lr=SCHEDULE.peak)
    stock = optax.adamw(RATE, weight_decay=0.01)
    if stacked:
        names, n = list(named), len(named) // layers
        options = {
            "tx": stock,
            "to_tree": lambda w: [jnp.stack([w[k].T for k in names[i::n]]) for i in range(n)],
            "from_tree": lambda tree: {k: tree[i % n][i // n].T for i, k in enumerate(names)},
        }
    twin = Twin(named, optimizer, lrsched.to_torch(SCHEDULE, optimizer), **options)
    params, _ = twin.to_jax()
    rivals = {
        "ours": updating(twin.tx, *twin.to_jax()),
        "`optax.adamw`": updating(stock, params, stock.init(params)),
    }
    size = sum(weight.numel() for weight in named.values())
    kind = f"paired by `tx=` on {layers} stacked layers" if stacked else "twin alone"
    work = f"A jitted AdamW {kind}, {size:,} weights in {len(params)} arrays"
    compare(work, interleaved(rivals, 201, max(2_000_000 // size, 1)))


def torch_step(name, tx, peer, peers_name, layers, width):
    def stepping(make):
        named = new_weights(layers, width)
        for weight in named.values():
            weight.grad = torch.randn_like(weight)
        optimizer, scheduler = make(named)
        return lambda: (optimizer.step(), scheduler.step())

    def ours(named):
        twin = Twin.from_optax(named, tx)
        kinds.append(type(twin.optimizer))
        return twin.optimizer, twin.scheduler

    def theirs(named):
        optimizer = peer(list(named.values()), lr=SCHEDULE.peak, weight_decay=0.01)
        return optimizer, lrsched.to_torch(SCHEDULE, optimizer)

    kinds, size = [], sum(map(math.prod, shapes(layers, width)))
    rivals = {"ours": stepping(ours), peers_name: stepping(theirs)}
    whose = "torch's own" if kinds[0] is torch.optim.AdamW else "our"
    work = f"A step of {whose} {name} from `from_optax`, {size:,} weights"
    compare(work, interleaved(rivals, 61, max(500_000 // size, 1)))


def main():
    print(HEADER)
    adamw_update(2, 64)
    adamw_update(12, 256)
    adamw_update(24, 128, stacked=True)
    decay = {"weight_decay": 0.01}
    lamb = functools.partial(from_timm("optim.lamb").Lamb, max_grad_norm=None)  # As in Optax.
    lion = from_timm("optim.lion").Lion
    for size in ((2, 64), (12, 256)):
        torch_step("AdamW", optax.adamw(RATE, **decay), torch.optim.AdamW, "`AdamW`", *size)
        torch_step("Lion", optax.lion(RATE, **decay), lion, "timm's", *size)
        torch_step("LAMB", optax.lamb(RATE, **decay), lamb, "timm's", *size)
