"""States and a pickle of a run with one cut and one bad evaluation. Never edit the fixtures."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import lrsched
from lrsched.backends.optax import load_state_dict, next_rate, report, steerable, steered
from tests.backends.torch_rig import sgd, train

FOLDER = Path(__file__).with_name("version-2")
S, RULE = lrsched.constant(1, 100), lrsched.Plateau(factor=0.5, patience=1)


def state(name):
    return json.loads((FOLDER / f"{name}-state.json").read_text())


def test_a_steered_state_in_optax():
    fresh = optax.inject_hyperparams(optax.sgd)(steerable(S)).init(jnp.zeros(()))
    loaded = load_state_dict(S, fresh, state("steered"))
    assert (next_rate(S, loaded), next_rate(S, report(RULE, loaded, 3))) == (0.5, 0.25)


def test_a_stored_opt_state_goes_on():
    """It is from d8b67fe, after four updates with the same metric."""
    stored = pickle.loads((FOLDER / "steerable-opt-state.pickle").read_bytes())
    zero, old_form = jnp.zeros(()), optax.inject_hyperparams(optax.sgd)(steerable(S))
    for tx in (old_form, steered(optax.sgd, S)):
        assert jax.tree.structure(stored) == jax.tree.structure(tx.init(zero))
        move, opt_state = tx.update(zero - 1, stored, zero)
        for reporting in (report, jax.jit(report, static_argnums=0)):
            assert (move, tx.update(zero - 1, reporting(RULE, opt_state, 3), zero)[0]) == (
                0.5,
                0.25,
            )


def test_the_fields_that_a_checkpoint_of_opt_state_holds():
    fields = steerable(S).init()._asdict()
    assert list(fields) == ["count", "multiplier", "last", "mode", "best", "bad", "cooling"]
    assert fields["multiplier"]._asdict() == {"high": 0x3FF00000, "low": 0}


def test_a_cool_down_in_a_state_and_in_a_pickle():
    loaded = lrsched.to_torch(S, sgd(), plateau=RULE)
    loaded.load_state_dict(state("cooled"))
    for scheduler in (loaded, pickle.loads((FOLDER / "steered.pickle").read_bytes())):
        assert train(scheduler.optimizer, scheduler, 2) == [0.5 * 0.875, 0.5 * 0.75]
        scheduler.report(3)
        assert train(scheduler.optimizer, scheduler, 2) == [0.25 * 0.625, 0.25 * 0.5]
