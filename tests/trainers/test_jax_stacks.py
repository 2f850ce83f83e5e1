"""Flax, Orbax and several JAX processes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import lrsched
from lrsched.backends.optax import (
    load_state_dict,
    next_rate,
    position,
    report,
    rescale,
    seek,
    state_dict,
    steerable,
    steered,
)
from tests.trainers.jobs import launch

TENTHS = lrsched.ramp(0.1, 1.1, 10)
COSINE = np.float32(
    [0.1, 0.2, *(0.15 * (1 + math.cos(math.pi * k / 7)) for k in range(7))]
).tolist()


def test_train_state_counts_micro_batches_and_the_schedule_does_not():
    def fresh():
        tx = optax.MultiSteps(optax.sgd(lrsched.to_optax(TENTHS)), 4)
        return TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)

    def feed(state, micro_batches):
        state = state.replace(params={"w": jnp.zeros(())})
        for _ in range(micro_batches):
            state = step(state)
        return state

    step = jax.jit(lambda state: state.apply_gradients(grads={"w": jnp.float32(-1)}))
    state = feed(fresh(), 8)
    assert (state.step, position(state), state.params["w"]) == (8, 2, pytest.approx(0.3))
    restored = serialization.from_bytes(fresh(), serialization.to_bytes(feed(state, 2)))
    restored = load_state_dict(TENTHS, restored, state_dict(TENTHS, state))
    assert feed(restored, 2).params["w"] == np.float32(0.3)


def test_nnx_optimizer():
    def fresh():
        model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.sgd(lrsched.to_optax(TENTHS)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        model.kernel[...] = jnp.zeros((1, 1))
        optimizer.update(model, nnx.grad(lambda m: -m(jnp.ones(1)).sum())(model))
        return model.kernel[0, 0]

    model, optimizer = fresh()
    assert [step(model, optimizer) for _ in range(3)] == list(np.float32([0.1, 0.2, 0.3]))
    saved = state_dict(TENTHS, optimizer.opt_state)
    model, optimizer = fresh()
    optimizer.opt_state = load_state_dict(TENTHS, optimizer.opt_state, saved)
    assert (step(model, optimizer), position(optimizer.opt_state)) == (np.float32(0.4), 4)
    optimizer.opt_state = seek(optimizer.opt_state, 0)
    assert step(model, optimizer) == np.float32(0.1)


@pytest.mark.parametrize("tx", ["plain", "steerable", "schedule-free"])
def test_the_state_of_an_nnx_optimizer(tx):
    rate = lrsched.to_optax(TENTHS)
    txs = {
        "plain": optax.adamw(rate),
        "steerable": optax.inject_hyperparams(optax.adam)(steerable(TENTHS)),
        "schedule-free": optax.contrib.schedule_free_adamw(0.1),
    }
    optimizer = nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), txs[tx], wrt=nnx.Param)
    state = seek(nnx.state(optimizer), 4)
    nnx.update(optimizer, rescale(state, 0.5) if tx == "steerable" else state)
    for view in (nnx.state(optimizer), optimizer.opt_state):
        assert (position(view), next_rate(TENTHS, view)) == (4, 0.25 if tx == "steerable" else 0.5)
    assert optimizer.step[...] == 0


def test_a_report_inside_nnx_jit():
    model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, steered(optax.sgd, lrsched.constant(1)), wrt=nnx.Param)
    rule = lrsched.Plateau(factor=0.5, patience=0)

    @nnx.jit
    def step(model, optimizer, metric):
        model.kernel[...] = jnp.zeros((1, 1))
        optimizer.update(model, nnx.grad(lambda m: -m(jnp.ones(1)).sum())(model))
        optimizer.opt_state = report(rule, optimizer.opt_state, metric)
        return model.kernel[0, 0]

    assert [step(model, optimizer, x) for x in (2.0, 2.0, 1.0, 1.0, 1.0)] == [1, 1, 0.5, 0.5, 0.25]


def test_a_steered_run_on_eight_devices_resumes_within_a_window(tmp_path):
    def leg(name, micro_batches):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        return launch("steered_job.py", folder, micro_batches, env={"JAX_NUM_CPU_DEVICES": "8"})[0]

    whole, first, second = leg("whole", 18), leg("parts", 11), leg("parts", 7)
    assert (second["weights"], second["shards"]) == (whole["weights"], 8)
    exact = [0.1, 0.2, *(0.15 * (1 + math.cos(math.pi * k / 7)) for k in range(7))]
    shares = [1] * 4 + [0.3] * 3 + [0.3 * 0.3] * 2
    assert (first["rates"] + second["rates"])[1::2] == np.float32(
        np.multiply(shares, exact)
    ).tolist()


def test_processes_cut_alike_and_orbax_keeps_the_cut(tmp_path):
    options = {"processes": 2, "env": {"JAX_NUM_CPU_DEVICES": "1"}}
    for mode, shares in (("start", [1, 1, 1]), ("resume", [0.3, 0.3, 0.3 * 0.3])):
        first = 3 * (mode == "resume")
        exact = [0.1, 0.2, *(0.15 * (1 + math.cos(math.pi * k / 7)) for k in range(7))][first:]
        expected = np.float32(np.multiply(shares, exact[:3])).tolist()
        ranks = launch("jax_job.py", tmp_path, mode, "steered", **options)
        assert [rank["applied"] for rank in ranks] == [expected] * 2


def test_orbax_from_four_devices_to_one_and_back(tmp_path):
    legs = [
        launch("jax_job.py", tmp_path, mode, env={"JAX_NUM_CPU_DEVICES": devices})[0]
        for mode, devices in (("start", "4"), ("resume", "1"), ("resume", "4"))
    ]
    assert [leg["devices"] for leg in legs] == [4, 1, 4]
    assert [rate for leg in legs for rate in leg["applied"]] == COSINE
    assert legs[-1]["weight"] == sum(np.float32(COSINE))


def test_two_processes(tmp_path):
    for mode, expected in (("start", COSINE[:3]), ("resume", COSINE[3:6])):
        ranks = launch("jax_job.py", tmp_path, mode, processes=2, env={"JAX_NUM_CPU_DEVICES": "1"})
        assert [(rank["devices"], rank["applied"]) for rank in ranks] == [(2, expected)] * 2
