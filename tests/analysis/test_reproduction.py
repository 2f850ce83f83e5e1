"""The reproduction study, and each trap that its guide states."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import lrsched as lr
from lrsched.backends import optax as lr_optax
from tests.conftest import ROOT

TENTHS = lr.ramp(0.1, 1, 9)  # (k + 1) / 10


def applied(optimizer, gradients, dtype=jnp.float32):
    """The step that each gradient causes in one weight."""
    weight = jnp.ones((), dtype)
    state, steps = optimizer.init(weight), []
    for gradient in gradients:
        update, state = optimizer.update(jnp.asarray(gradient, dtype), state, weight)
        steps.append(-float(update))
    return steps


def test_the_study_agrees_to_1e_12(python, tmp_path):
    report = python(ROOT / "examples/reproduction/study.py", cwd=tmp_path).stdout
    *gaps, mistake = (float(line.split()[-1]) for line in report.splitlines()[1:])
    assert len(gaps) == 2
    assert max(gaps) <= 1e-12 < 1e-4 < mistake


def test_optax_rounds_the_rate_to_the_dtype_of_the_updates():
    sgd = optax.sgd(lr.to_optax(lr.constant(1.0039)))
    assert applied(sgd, [1], jnp.bfloat16) == [1]
    assert applied(sgd, [1], jnp.float32) == [np.float32(1.0039)]


def test_injected_adamw_on_bfloat16_gives_nan():
    rate = lr.to_optax(TENTHS)
    broken = optax.inject_hyperparams(optax.adamw)(rate)
    repaired = optax.inject_hyperparams(optax.adamw, hyperparam_dtype=jnp.float32)(rate)
    assert broken.init(jnp.ones((), jnp.bfloat16)).hyperparams["b2"] == 1
    assert np.isnan(applied(broken, [1], jnp.bfloat16)).all()
    assert applied(repaired, [1], jnp.bfloat16) == pytest.approx([0.1], rel=2**-6)


@pytest.mark.parametrize(
    ("gate", "gradients", "inside", "outside"),
    [
        (lambda tx: optax.MultiSteps(tx, 2), [1, 1, 1, 1], [0, 0.1, 0, 0.2], [0, 0.2, 0, 0.4]),
        (lambda tx: optax.apply_if_finite(tx, 5), [1, np.inf, 1], [0.1, 0, 0.2], [0.1, 0, 0.3]),
    ],
)
def test_a_schedule_outside_a_gate_counts_calls(gate, gradients, inside, outside):
    sgd = optax.sgd(lr.to_optax(TENTHS))
    assert applied(gate(sgd), gradients) == pytest.approx(inside)
    assert applied(optax.chain(gate(optax.identity()), sgd), gradients) == pytest.approx(outside)


def test_an_injected_schedule_has_a_counter_of_its_own():
    sgd, one = optax.inject_hyperparams(optax.sgd)(lr.to_optax(TENTHS)), jnp.ones(())
    state = sgd.init(one)
    assert -sgd.update(one, state._replace(count=jnp.int32(4)))[0] == np.float32(0.1)
    assert -sgd.update(one, lr_optax.seek(state, 4))[0] == np.float32(0.5)


def test_an_orbax_template_needs_its_scalars_replicated(tmp_path):
    import orbax.checkpoint as ocp

    mesh = Mesh(jax.devices("cpu")[:2], "data")
    weights = jax.device_put(np.ones(4, np.float32), NamedSharding(mesh, PartitionSpec("data")))
    optimizer = optax.adam(lr.to_optax(TENTHS))
    step, fresh = jax.jit(optimizer.update), optimizer.init(weights)
    everywhere = NamedSharding(mesh, PartitionSpec())
    template = jax.tree.map(lambda x: x if x.ndim else jax.device_put(x, everywhere), fresh)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", step(weights, fresh)[1])
        checkpointer.wait_until_finished()
        naive, restored = (checkpointer.restore(tmp_path / "state", t) for t in (fresh, template))
    with pytest.raises(ValueError, match="incompatible devices"):
        step(weights, naive)
    assert lr_optax.position(step(weights, restored)[1]) == 2
