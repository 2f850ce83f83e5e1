"""Faults that the check of steering must find. It runs updates 45 to 54, and hands over at 52."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from lrsched.backends.optax import compiled
from lrsched.parity import check, steered
from lrsched.run import state
from lrsched.steering import Steering
from tests.parity.support import S, first_differences

RUNS = [f"{source} to {target}" for source in ("torch", "optax") for target in ("torch", "optax")]
RUNS += ["torch to traced optax", "traced optax to torch"]


def found(device):
    differences = first_differences(check(S, device=device))
    assert {name for name, _ in differences} == {"steering"}
    return {run: update for (_, run), update in differences.items()}


@pytest.fixture
def fresh_traces():
    """A compiled report would hide a planted fault, or keep it for later tests."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_a_traced_report_that_is_lost(device, monkeypatch):
    monkeypatch.setattr(steered, "_traced_report", lambda opt_state, metric: opt_state)
    assert found(device) == {"torch to traced optax": 53, "traced optax to torch": 48}


@pytest.mark.usefixtures("fresh_traces")
def test_a_cut_that_comes_one_evaluation_early_as_optaxs_own_does(device, monkeypatch):
    right = Steering.judged

    def hasty(self, rule, *rest):
        return right(self, replace(rule, patience=rule.patience - 1), *rest)

    monkeypatch.setattr(Steering, "judged", hasty)
    assert found(device) == dict.fromkeys(RUNS, 47)


@pytest.mark.parametrize(("lost", "update"), [({"bad": 0}, 53), ({"multiplier": 1.0}, 52)])
def test_a_state_that_loses_something(device, monkeypatch, lost, update):
    right = state._steering

    def forgetful(data):
        steering, edits = right(data)
        return replace(steering, **lost), edits

    monkeypatch.setattr(state, "_steering", forgetful)
    assert found(device) == dict.fromkeys(RUNS, update)


def test_a_multiplier_that_is_kept_in_float32(device, monkeypatch):
    right = compiled.as_float

    def rounded(high, low, dtype):
        return right(high, low, jnp.dtype("float32")).astype(dtype)

    monkeypatch.setattr(compiled, "as_float", rounded)
    assert set(found(device)) == set(RUNS) - {"torch to torch"}
