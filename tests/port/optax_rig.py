"""A network whose JAX layout has transposed kernels, a split weight and two stacked layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from lrsched.port import Twin
from tests.port.rig import X, Y

SHAPES = {"first": (8, 5), "a": (4, 4), "b": (4, 4), "shift": (4,), "last": (3, 4), "bias": (3,)}


def new_weights(dtype=torch.float64, device="cpu"):
    random = np.random.default_rng(0)
    return {
        name: torch.nn.Parameter(torch.tensor(random.normal(0, 0.5, shape)).to(device, dtype))
        for name, shape in SHAPES.items()
    }


def to_tree(named):
    gate, value = jnp.split(named["first"], 2)
    return {
        "gate": gate.T,
        "value": value.T,
        "blocks": {"kernel": jnp.stack([named["a"].T, named["b"].T]), "shift": named["shift"]},
        "head": {"kernel": named["last"].T, "bias": named["bias"]},
    }


def from_tree(tree):
    blocks, head = tree["blocks"], tree["head"]
    return {
        "first": jnp.concatenate([tree["gate"].T, tree["value"].T]),
        "a": blocks["kernel"][0].T,
        "b": blocks["kernel"][1].T,
        "shift": blocks["shift"],
        "last": head["kernel"].T,
        "bias": head["bias"],
    }


LAYOUT = {"to_tree": to_tree, "from_tree": from_tree}


def loss(named, x, y, tanh):
    both = x @ named["first"].T
    hidden = tanh(both[:, :4]) * both[:, 4:]
    hidden = tanh(tanh(hidden @ named["a"].T) @ named["b"].T + named["shift"]) + hidden
    return ((hidden @ named["last"].T + named["bias"] - y) ** 2).mean()


def start():
    return to_tree({name: jnp.asarray(w.detach().numpy()) for name, w in new_weights().items()})


def trainer(tx, micro_batches=1):
    """A function that takes `params, opt_state` from update `first` to `stop`."""

    def call(i, carry):
        params, opt_state = carry
        x, y = (
            jnp.asarray(data).reshape(len(X) * micro_batches, -1, data.shape[-1]) for data in (X, Y)
        )
        grads = jax.grad(lambda p: loss(from_tree(p), x[i], y[i], jnp.tanh))(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def train(params, opt_state, first, stop):
        calls = first * micro_batches, stop * micro_batches
        return jax.lax.fori_loop(*calls, call, (params, opt_state))

    # XLA would otherwise leave out some roundings of a 16-bit momentum.
    options = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
    return jax.jit(train, compiler_options=options)


def in_torch(weights, optimizer, scheduler, first, stop, max_norm=None):
    for k in range(first, stop):
        for weight in weights.values():
            weight.grad = None
        x, y = (torch.tensor(data[k]).to(weights["bias"]) for data in (X, Y))
        loss(weights, x, y, torch.tanh).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(weights.values(), max_norm)
        optimizer.step()
        scheduler.step()


def gap(a, b):
    return np.max(jax.tree.leaves(jax.tree.map(lambda x, y: abs(x - y).max(), a, b)))


def there_and_back(tx, legs=(70, 130, 200), micro_batches=1, device="cpu", **options):
    """The twin, and the gap from a run that stays in JAX to one that is in torch in the middle."""
    leave, back, stop = legs
    train, params, weights = trainer(tx, micro_batches), start(), new_weights(device=device)
    expected, _ = train(params, tx.init(params), 0, stop)
    assert gap(expected, params) > 1e-4  # It has moved.
    twin = Twin.from_optax(weights, tx, **LAYOUT, **options)
    twin.to_torch(*train(params, tx.init(params), 0, leave))
    in_torch(weights, twin.optimizer, twin.scheduler, leave, back)
    return twin, gap(train(*twin.to_jax(), back, stop)[0], expected)
