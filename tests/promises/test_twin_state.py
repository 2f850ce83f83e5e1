"""A twin's state, its file, and the optimizer that it builds. Never edit the fixtures."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import lrsched
from lrsched.backends.optax import seek
from lrsched.port import Twin, load_optimizer, load_tx

FOLDER = Path(__file__).with_name("twin")


def test_the_paths_of_a_twins_state():
    weight = torch.ones(2, requires_grad=True)
    _, state = Twin({"w": weight}, torch.optim.AdamW([weight])).to_jax()
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)] == [
        ".schedule.count",
        ".cohorts[0].steps",
        ".cohorts[0].slots['w']['exp_avg']",
        ".cohorts[0].slots['w']['exp_avg_sq']",
    ]


def test_a_state_of_d8b67fe():
    """It has made one update on a gradient of 1, under a cut to a half."""
    params, opt_state = pickle.loads((FOLDER / "d8b67fe-opt-state.pickle").read_bytes())
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25, momentum=0.5)
    scheduler = lrsched.to_torch(lrsched.ramp(0.25, 0, 4), optimizer)
    twin = Twin({"w": weight}, optimizer, scheduler)
    step = 0.5 * 0.1875 * 1.5
    assert twin.tx.update({"w": jnp.ones(2)}, opt_state, params)[0]["w"].tolist() == [-step] * 2
    twin.to_torch(params, opt_state)
    weight.grad = torch.ones(2)
    optimizer.step()
    assert weight.tolist() == [1 - 0.125 - step] * 2


def test_the_file_of_a_torch_run():
    """AdamW with a decay of 0.5, in a cool-down from 0.25 over four updates."""
    params = {"w": jnp.ones((2, 3)), "b": jnp.ones(2)}
    tx = load_tx(FOLDER / "from-torch.json")
    updates, _ = tx.update(params, seek(tx.init(params), 2), params)
    np.testing.assert_allclose(updates["b"], -0.125 * (1 + 0.5), rtol=1e-6)
    named = {name: torch.ones(array.shape, requires_grad=True) for name, array in params.items()}
    optimizer, scheduler = load_optimizer(FOLDER / "from-torch.json", named)
    scheduler.seek(2)
    assert (type(optimizer), scheduler.next_rate()) == (torch.optim.AdamW, 0.125)


def test_the_file_the_state_and_the_pickle_of_an_optax_run():
    def two_updates(tx):
        params = {"kernel": jnp.arange(6.0).reshape(2, 3).T, "bias": jnp.ones(2)}
        grads = {"kernel": params["kernel"] + 1, "bias": jnp.arange(1.0, 3)}
        opt_state = tx.init(params)
        for _ in range(2):
            updates, opt_state = tx.update(grads, opt_state, params)
            params = optax.apply_updates(params, updates)
        return np.append(params["kernel"].T, params["bias"])

    rate = optax.linear_schedule(0.125, 0, 4)
    parts = {0: optax.adafactor(rate, 2), 1: optax.lion(rate, weight_decay=0.5)}
    stock = optax.partition(parts, {"kernel": 0, "bias": 1})
    expected = two_updates(optax.chain(optax.clip_by_global_norm(1.0), stock))
    np.testing.assert_allclose(two_updates(load_tx(FOLDER / "from-optax.json")), expected, 1e-6)
    named, *states = torch.load(FOLDER / "from-optax.pt")
    loaded = load_optimizer(FOLDER / "from-optax.json", named)
    for one, state in zip(loaded, states, strict=True):
        one.load_state_dict(state)
    pickled = pickle.loads((FOLDER / "from-optax.pickle").read_bytes())
    for weights, optimizer, _ in ((named, *loaded), pickled):
        for weight in weights.values():
            weight.grad = torch.arange(1.0, weight.numel() + 1).view(weight.shape)
        optimizer.step()
        found = torch.cat([weight.detach().ravel() for weight in weights.values()])
        np.testing.assert_allclose(found, expected, 1e-6)
