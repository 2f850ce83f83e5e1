"""Public JAX recipes on a small transformer, continued in torch from an Orbax checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch

from lrsched.port import Twin
from tests.conftest import ROOT
from tests.port.optax_rig import gap

pytestmark = [pytest.mark.usefixtures("x64")]

TOTAL, HANDED_OVER = 60, 30


def algoperf():
    """The NAdamW baseline: a warm-up over 2% of the run from 0, then a cosine to 0."""
    peak, warmup = 1.7e-3, 2
    parts = (
        optax.linear_schedule(0, peak, warmup),
        optax.cosine_decay_schedule(peak, TOTAL - warmup),
    )
    rate = optax.join_schedules(parts, [warmup])
    return optax.nadamw(rate, b1=0.933, b2=0.9955, eps=1e-8, weight_decay=0.081)


def maxtext():
    """AdamW after clipping, with no decay of norms and biases, and its own cosine to a tenth."""
    peak, warmup = 3e-3, 6

    def cosine(step):
        share = 0.5 * (jnp.cos(jnp.pi * step / (TOTAL - warmup)) + 1)
        return peak * share + 0.1 * peak * (1 - share)

    def decays(params):
        return jax.tree.map_with_path(lambda path, _: path[-1].key not in ("bias", "scale"), params)

    rate = optax.join_schedules([optax.linear_schedule(0, peak, warmup), cosine], [warmup])
    adamw = optax.adamw(rate, b1=0.9, b2=0.95, eps=1e-8, weight_decay=0.1, mask=decays)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def t5():
    """Adafactor at 1 / sqrt(max(step, warm-up)), factored from the size of this model."""
    return optax.adafactor(lambda step: 0.1 / jnp.sqrt(jnp.maximum(step, 10)), 16)


@pytest.mark.parametrize("recipe", [algoperf, maxtext, t5])
def test_a_recipe_goes_on_in_torch(recipe, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/reproduction")
    import in_flax
    import in_torch

    monkeypatch.setattr(in_torch, "MAX_NORM", np.inf)  # Any clipping is the optimizer's.
    batches = np.random.default_rng(0).integers(
        in_torch.TOKENS, size=(TOTAL, 4, in_torch.LENGTH + 1)
    )
    layout, tx = {"to_tree": in_flax.to_tree, "from_tree": in_flax.from_tree}, recipe()
    train = jax.jit(lambda carry, some: in_flax.train(tx, *carry, some))
    torch.manual_seed(0)
    first = in_torch.Transformer().double().state_dict()
    params = in_flax.to_tree({name: jnp.asarray(weight.numpy()) for name, weight in first.items()})
    saved = train(template := (params, tx.init(params)), batches[:HANDED_OVER])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)

    model = in_torch.Transformer().double()
    twin = Twin.from_optax(model.named_parameters(), recipe(), total=TOTAL, **layout)
    twin.to_torch(*ocp.StandardCheckpointer().restore(tmp_path / "run", template))
    in_torch.train(model, twin.optimizer, twin.scheduler, batches[HANDED_OVER:])

    expected, _ = train(saved, batches[HANDED_OVER:])
    # These schedules, and Adafactor's decay, are in float32 in Optax.
    assert gap(twin.to_jax()[0], expected) <= 1e-6 * gap(saved[0], expected)
