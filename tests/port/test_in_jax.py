"""A twin's `tx` is an ordinary Optax transformation. torch gives the expected weights."""

import jax
import numpy as np
import optax
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from torch import optim

import lrsched as lr
from lrsched.backends import optax as lr_optax
from lrsched.port import Twin

pytestmark = pytest.mark.usefixtures("x64")

S = lr.warmup_cosine(1e-2, 20, 2, start=1e-3)
KINDS = (optim.Muon, optim.Adafactor, optim.AdamW, optim.NAdam, optim.SGD)
NAMES = [f"layer.{kind.__name__}" for kind in KINDS]
GRADS = {name: np.random.default_rng(i).normal(size=(4, 8, 4)) for i, name in enumerate(NAMES)}


def build():
    named = {name: torch.tensor(GRADS[name][0] + 1, requires_grad=True) for name in NAMES}
    optimizers = [kind([w], lr=S.peak) for kind, w in zip(KINDS, named.values(), strict=True)]
    scheduler = lr.to_torch(S, optimizers)
    return named, [*optimizers, scheduler], Twin(named, optimizers, scheduler, max_norm=1)


def gradients(k):
    return {name: each[k] for name, each in GRADS.items()}


def assert_as_in_torch(params, opt_state):
    named, steppers, _ = build()
    for k in range(4):
        for name, grad in gradients(k).items():
            named[name].grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(named.values(), 1)
        for one in steppers:
            one.step()
    handed, (*_, scheduler), twin = build()
    twin.to_torch(params, opt_state)
    torch.testing.assert_close(handed, named, rtol=0, atol=1e-12)
    assert lr_optax.position(opt_state) == scheduler.position == 4
    assert lr_optax.last_rate(S, opt_state) == S(3)


def stepper(tx):
    def step(carry, grads):
        params, opt_state = carry
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    return step


def test_scan_and_multisteps():
    twin = build()[2]
    tx, (params, _) = optax.MultiSteps(twin.tx, 2), twin.to_jax()
    halves = {name: np.stack([0 * g, 2 * g], 1).reshape(8, 8, 4) for name, g in GRADS.items()}
    assert_as_in_torch(*jax.lax.scan(stepper(tx), (params, tx.init(params)), halves)[0])


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
def test_sharding(axes):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (axes, axes), devices=jax.devices("cpu")[:4])
    sharding, twin = NamedSharding(mesh, PartitionSpec("rows", "columns")), build()[2]
    with jax.set_mesh(mesh):
        params = jax.device_put(twin.to_jax()[0], sharding)
        carry, step = (params, twin.tx.init(params)), jax.jit(stepper(twin.tx))
        for k in range(4):
            carry, _ = step(carry, jax.device_put(gradients(k), sharding))
    assert carry[1].cohorts[2].slots["layer.AdamW"]["exp_avg"].sharding == sharding
    assert_as_in_torch(*carry)
