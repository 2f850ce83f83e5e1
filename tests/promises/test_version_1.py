"""Files and states of format version 1 open in every later release. Never edit the fixtures."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lrsched
from lrsched.backends.optax import load_state_dict
from tests.backends.torch_rig import sgd, train

FOLDER = Path(__file__).with_name("version-1")
RATES = json.loads((FOLDER / "rates.json").read_text())  # From mpmath.
POSITIONS = RATES.pop("positions")
SAVED_WITH = lrsched.warmup_linear(1, 100, 20)  # Both states were saved after 60 updates.


@pytest.mark.parametrize("name", RATES)
def test_schedule_files(name):
    s = lrsched.load(FOLDER / name)
    np.testing.assert_allclose([s(k) for k in POSITIONS], RATES[name]["rates"], rtol=1e-13)
    assert (s.total, s.fingerprint) == (RATES[name]["total"], RATES[name]["fingerprint"])


@pytest.mark.parametrize(("name", "scale"), [("torch-state.json", 0.25), ("optax-state.json", 1)])
def test_states_load_in_both_frameworks(name, scale):
    state = json.loads((FOLDER / name).read_text())
    assert lrsched.from_state(state) == SAVED_WITH

    optimizer = sgd(1.0, 1.0)
    scheduler = lrsched.to_torch(SAVED_WITH, optimizer)
    scheduler.load_state_dict(state)
    assert train(optimizer, scheduler, 2) == [[rate, scale * rate] for rate in (40 / 80, 39 / 80)]
    assert list(scheduler.state_dict()) == list(state) == ["version", "position", "plan"]

    tx = optax.sgd(lrsched.to_optax(SAVED_WITH))
    opt_state = load_state_dict([SAVED_WITH, scale * SAVED_WITH], tx.init(jnp.zeros(())), state)
    assert tx.update(-jnp.ones(()), opt_state)[0] == 0.5
