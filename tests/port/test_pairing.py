"""A torch run in the user's own stock Optax optimizer, and the call that a twin prints for it."""

import jax
import numpy as np
import optax
import pytest
import torch
from torch import optim

import lrsched as lr
from lrsched import ScheduleError
from lrsched.backends.optax import position, steered
from lrsched.port import Twin
from tests.port.optax_rig import LAYOUT, in_torch, new_weights, start, trainer
from tests.port.random_optax import is_matrix

pytestmark = pytest.mark.usefixtures("x64")

S = lr.warmup_cosine(1e-2, 30, 5)
RATE = lr.to_optax(S)


def build(kind, schedule=S, vectors=None, frozen=(), plateau=None, **options):
    weights = new_weights()
    for name in frozen:
        weights[name].requires_grad_(False)
    groups = [{"params": [w for w in weights.values() if w.ndim == n]} for n in (2, 1)]
    groups[1] |= vectors or {}
    optimizer = kind(groups, lr=1e-2, **options)
    return weights, optimizer, lr.to_torch(schedule, optimizer, plateau=plateau)


def handed_over(make, tx, max_norm=None):
    """The gap from a torch run to one whose middle is in `tx`."""
    in_torch(*(stays := make()), 0, 24, max_norm)
    in_torch(*(goes := make()), 0, 8, max_norm)
    twin = Twin(*goes, tx=tx, max_norm=max_norm, **LAYOUT)
    params, opt_state = twin.to_jax()
    assert jax.tree.structure(opt_state) == jax.tree.structure(tx.init(start()))
    twin.to_torch(*trainer(tx)(params, opt_state, 8, 16))
    in_torch(*goes, 16, 24, max_norm)
    return np.max(
        [(stays[0][name] - weight).abs().max().item() for name, weight in goes[0].items()]
    )


NO_DECAY = {"weight_decay": 0}
PRINTED = {
    "optax.adamw(learning_rate=lrsched.to_optax(": lambda: build(optim.AdamW, vectors=NO_DECAY),
    "optax.chain(optax.add_decayed_weights(": lambda: build(
        optim.Adam, vectors=NO_DECAY, weight_decay=0.1
    ),
    "optax.sgd(learning_rate=0.01": lambda: build(optim.SGD, lr.constant(1e-2), momentum=0.9),
    "optax.partition({0: optax.adamax(": lambda: build(optim.Adamax, vectors={"lr": 1e-3}),
    "optax.adadelta(": lambda: build(optim.Adadelta),
    "optax.adagrad(": lambda: build(optim.Adagrad, eps=0, initial_accumulator_value=0.1),
    "optax.rmsprop(": lambda: build(optim.RMSprop, centered=True),
    "steered(optax.adamw, ": lambda: build(optim.AdamW, plateau=lr.Plateau()),
    "steered(optax.adam, ": lambda: build(optim.Adam, {"lr": S, "beta1": lr.ramp(0.95, 0.8, 20)}),
}


def evaluated(call):
    return eval(call, {"optax": optax, "lrsched": lr, "steered": steered})


@pytest.mark.parametrize("beginning", PRINTED)
def test_the_printed_call_carries_the_run_on(beginning):
    call = Twin(*PRINTED[beginning](), **LAYOUT).stock_call()
    assert call.startswith(beginning)
    assert handed_over(PRINTED[beginning], evaluated(call)) <= 1e-12


@pytest.mark.parametrize("frozen", [(), ("bias",)])
def test_clipping_differs_by_torchs_millionth(frozen):
    def make():
        return build(optim.SGD, frozen=frozen)

    call = Twin(*make(), max_norm=0.1, **LAYOUT).stock_call()
    # Eight steps of at most 0.01 * 0.1, each off by 1e-6 over a norm above 0.1.
    assert handed_over(make, evaluated(call), 0.1) <= 8 * 1e-3 * 1e-5


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
        (optim.SGD, {"maximize": True}),
        (optim.Adam, {"amsgrad": True}),
        (optim.RMSprop, {"momentum": 0.9}),
        *((kind, {}) for kind in (optim.NAdam, optim.RAdam, optim.Adagrad, optim.Adafactor)),
    ],
)
def test_optimizers_that_stock_optax_lacks(kind, options):
    assert Twin(*build(kind, **options)).stock_call() is None


def test_the_state_has_the_models_layout():
    in_torch(*(run := build(optim.AdamW, vectors=NO_DECAY)), 0, 3)
    tx = optax.adamw(
        optax.warmup_cosine_decay_schedule(0, 1e-2, 5, 30), weight_decay=0.01, mask=is_matrix
    )
    _, opt_state = Twin(*run, tx=tx, **LAYOUT).to_jax()
    stacked = [run[1].state[run[0][name]]["exp_avg"].T for name in "ab"]
    np.testing.assert_array_equal(opt_state[0].mu["blocks"]["kernel"], stacked)
    assert opt_state[0].count == position(opt_state) == 3


def test_every_difference_is_named():
    with pytest.raises(ScheduleError, match="torch optimizer and tx differ") as error:
        Twin(*build(optim.AdamW), tx=optax.adamw(lr.to_optax(2 * S), b2=0.95), max_norm=1)
    for words in ("2 times", "by 0.0001", "0.999 in torch and 0.95", "Only torch has clip_by"):
        assert words in str(error.value)


def test_a_cool_down_needs_a_tx_that_has_it():
    twin = Twin.from_optax(weights := new_weights(), optax.lion(RATE), **LAYOUT)
    in_torch(*(run := (weights, twin.optimizer, twin.scheduler)), 0, 10)
    twin.scheduler.cooldown(5)
    with pytest.raises(ScheduleError, match="build a new Twin"):
        twin.to_jax()
    with pytest.raises(ScheduleError, match="pass that as tx="):
        Twin(*run, **LAYOUT)
    with pytest.raises(ScheduleError, match="another curve. At update 11"):
        Twin(*run, tx=twin.tx, **LAYOUT)
    cooled = optax.lion(lr.to_optax(twin.scheduler.schedule[0]))
    assert position(Twin(*run, tx=cooled, **LAYOUT).to_jax()[1]) == 10


def test_pairs_that_are_refused():
    with pytest.raises(ScheduleError, match="RAdam keeps other numbers"):
        Twin(*build(optim.RAdam, eps=0), tx=optax.radam(RATE, eps=0))
    with pytest.raises(ScheduleError, match="steerable=True needs"):
        Twin(*build(optim.Adam), tx=optax.adam(RATE), steerable=True)
    twin = Twin.from_optax(weights := new_weights(), optax.lamb(RATE), **LAYOUT)
    with pytest.raises(ScheduleError, match="another layout"):
        Twin(weights, twin.optimizer, twin.scheduler, tx=twin.tx)
    in_torch(*(run := build(optim.Adam, frozen=["bias"])), 0, 2)
    run[0]["bias"].requires_grad_()
    in_torch(*run, 2, 3)
    with pytest.raises(ScheduleError, match="one count for both"), pytest.warns(match="fewer"):
        Twin(*run, tx=optax.adam(RATE)).to_jax()


def test_a_cut_spares_the_group_that_is_left_alone():
    def make():
        run = build(optim.Adam, [S, None], plateau=lr.Plateau())
        run[2].rescale(0.5)
        return run

    assert handed_over(make, evaluated(Twin(*make(), **LAYOUT).stock_call())) <= 1e-12
    both = {True: steered(optax.adam, S), False: steered(optax.adam, lr.constant(1e-2))}
    with pytest.raises(ScheduleError, match="does not steer just those"):
        Twin(*make(), tx=optax.partition(both, is_matrix)).to_jax()


def test_an_idle_weight_would_count_in_torchs_norm():
    weights = new_weights()
    clipped = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1))
    tx = optax.partition(
        {True: clipped, False: optax.set_to_zero()}, {k: k == "a" for k in weights}
    )
    with pytest.raises(ScheduleError, match="are in no optimizer"):
        Twin(weights, optim.SGD([weights["a"]], 0.1), tx=tx, max_norm=1)


def by_hand(weights, optimizer, first, stop):
    class Loop:
        def step(self):
            pass

    for k in range(first, stop):
        optimizer.param_groups[0]["lr"] = S(k)
        in_torch(weights, optimizer, Loop(), k, k + 1)


@pytest.mark.parametrize("tx", [None, optax.adam(RATE)])
def test_a_loop_that_sets_the_rate_by_hand(tx):
    stays, goes = ((one := new_weights(), optim.Adam(one.values())) for _ in range(2))
    by_hand(*stays, 0, 24)
    by_hand(*goes, 0, 8)
    with pytest.raises(ScheduleError, match="after 8 updates the optimizer holds lr="):
        Twin(*goes, 2 * S).to_jax()
    twin = Twin(*goes, S, tx=tx, **LAYOUT)
    twin.to_torch(*trainer(twin.tx)(*twin.to_jax(), 8, 16))
    assert goes[1].param_groups[0]["lr"] == S(16)
    by_hand(*goes, 16, 24)
    torch.testing.assert_close(goes[0], stays[0], rtol=0, atol=1e-12)


def test_a_rate_by_hand_needs_a_count():
    with pytest.raises(ScheduleError, match="keeps no count.*position="):
        Twin(weights := new_weights(), optim.SGD(weights.values()), S)
