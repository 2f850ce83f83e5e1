"""A twin with Orbax and with Flax's own optimizer."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from torch import optim

import lrsched as lr
from lrsched.backends import optax as lr_optax
from lrsched.port import Twin
from tests.port.test_in_jax import S, assert_as_in_torch, build, gradients, stepper

pytestmark = pytest.mark.usefixtures("x64")


def test_jit_with_donation_and_a_resume_through_orbax(tmp_path):
    twin = build()[2]
    carry, step = twin.to_jax(), jax.jit(stepper(twin.tx), donate_argnums=0)
    for k in range(2):
        carry, _ = step(carry, gradients(k))
    assert step._cache_size() == 1
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", carry)
        checkpointer.wait_until_finished()
        params = jax.tree.map(jnp.zeros_like, carry[0])
        carry = checkpointer.restore(tmp_path / "state", (params, build()[2].tx.init(params)))
    for k in range(2, 4):
        carry, _ = step(carry, gradients(k))
    assert_as_in_torch(*carry)


def test_flax_nnx_optimizer():
    def trained(updates):
        layer = torch.nn.Linear(2, 3, bias=False).double()
        torch.nn.init.ones_(layer.weight)
        optimizer = optim.AdamW(layer.parameters(), lr=S.peak)
        scheduler = lr.to_torch(S, optimizer)
        for _ in range(updates):
            optimizer.zero_grad()
            (layer(torch.arange(2.0).double()) ** 2).sum().backward()
            optimizer.step()
            scheduler.step()
        return layer, optimizer, scheduler

    layer, *steppers = trained(2)
    twin = Twin(
        layer.named_parameters(),
        *steppers,
        to_tree=lambda named: {"kernel": named["weight"].T},
        from_tree=lambda tree: {"weight": tree["kernel"].T},
    )
    params, opt_state = twin.to_jax()
    model = nnx.Linear(2, 3, use_bias=False, param_dtype=float, rngs=nnx.Rngs(0))
    nnx.update(model, params)
    continuing = optax.GradientTransformation(lambda _: opt_state, twin.tx.update)
    optimizer = nnx.Optimizer(model, continuing, wrt=nnx.Param)
    with pytest.warns(lr.ScheduleWarning, match="tx.init starts a new run"):
        assert lr_optax.position(nnx.Optimizer(model, twin.tx, wrt=nnx.Param).opt_state) == 0
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: (m(jnp.arange(2.0)) ** 2).sum())(m)))
    step(model, optimizer)
    twin.to_torch(nnx.state(model, nnx.Param), optimizer.opt_state)
    torch.testing.assert_close(layer.weight, trained(3)[0].weight, rtol=0, atol=1e-12)
