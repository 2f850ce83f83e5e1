"""An Optax run that goes to torch and comes back, beside one that stays in JAX."""

import copy
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lrsched as lr
from lrsched import ScheduleError
from lrsched.backends.optax import position, report, rescale, steered
from lrsched.port import Twin, steps
from tests.port.optax_rig import (
    LAYOUT,
    in_torch,
    new_weights,
    start,
    there_and_back,
    trainer,
)
from tests.port.random_optax import BRANCHES, OPTIONS, drawn, is_matrix

pytestmark = pytest.mark.usefixtures("x64")

S = lr.warmup_cosine(3e-3, 200, 20)
RATE = lr.to_optax(S)
SHORT = (7, 13, 20)
EXACT = 1e-11
# Optax computes Adafactor's decay and its own schedules in float32, even with x64 on, and its
# MultiSteps adds gradients up in float32. That is 6e-8 of each update, over a distance of up to 1.
FLOAT32 = 1e-6


@pytest.mark.parametrize("name", OPTIONS)
def test_200_updates_with_random_options(name, seed):
    _, found = there_and_back(drawn(name, seed))
    assert found <= (FLOAT32 if name == "adafactor" else EXACT)


def test_weights_that_go_through_the_chain_in_several_batches(monkeypatch):
    monkeypatch.setattr("lrsched.port.optimizer._CPU_BATCH", 10)
    tx = optax.chain(CLIP, optax.nadamw(RATE), optax.clip_by_global_norm(1e-3))
    assert there_and_back(tx, SHORT)[1] <= EXACT


def test_on_the_device(device):
    tx = optax.chain(optax.clip_by_global_norm(0.3), optax.lamb(RATE, weight_decay=0.1))
    assert there_and_back(tx, SHORT, device="cuda" if device == "gpu" else "cpu")[1] <= EXACT


def labels(params):
    return {"gate": 0, "value": 0, "blocks": 1, "head": {"kernel": 2, "bias": 1}}


def doubled(learning_rate, wd):
    return optax.chain(optax.scale(2.0), optax.adamw(learning_rate / 2, weight_decay=3 * wd))


CLIP = optax.clip_by_global_norm(0.3)
CHAINS = {
    "adam": (optax.adam(RATE), "Adam"),
    "adamw with a mask": (optax.adamw(RATE, weight_decay=0.1, mask=is_matrix), "AdamW"),
    "sgd": (optax.sgd(1e-2, 0.9, nesterov=True), "SGD"),
    "sgd without any state": (optax.sgd(1e-2), "SGD"),
    "adamax": (optax.adamax(1e-3), "Adamax"),
    "adadelta": (optax.adadelta(RATE, eps=1e-3, weight_decay=0.1), "Adadelta"),
    "rmsprop": (optax.rmsprop(RATE, eps_in_sqrt=False, centered=True), "RMSprop"),
    "coupled decay": (optax.chain(optax.add_decayed_weights(0.1), optax.adam(RATE)), "Adam"),
    "a scheduled decay": (optax.adamw(RATE, weight_decay=lr.to_optax(S * 50)), "AdamW"),
    "scheduled betas": (steered(optax.adamw, S, b1=lr.ramp(0.95, 0.8, 15)), "AdamW"),
    "a momentum from 0": (steered(optax.sgd, S, momentum=lr.ramp(0, 0.9, 15)), "ChainOptimizer"),
    "by hand": (
        optax.chain(optax.scale_by_adam(), optax.scale_by_schedule(RATE), optax.scale(-2)),
        "Adam",
    ),
    "named": (optax.named_chain(("clip", CLIP), ("rule", optax.adam(RATE))), "ChainOptimizer"),
    "two moments of one name": (
        optax.chain(optax.scale_by_adam(), optax.scale_by_lion(0.5), optax.scale(-1e-3)),
        "ChainOptimizer",
    ),
    "a partition": (
        optax.partition({0: optax.adam(RATE), 1: optax.adam(1e-3), 2: optax.set_to_zero()}, labels),
        "Adam",
    ),
    "a norm for each part": (
        optax.partition({i: optax.chain(CLIP, optax.sgd(RATE)) for i in range(3)}, labels),
        "ChainOptimizer",
    ),
    "a frozen weight in the norm": (
        optax.chain(
            CLIP,
            optax.partition(
                {0: optax.lion(RATE), 1: optax.sgd(RATE), 2: optax.set_to_zero()}, labels
            ),
        ),
        "ChainOptimizer",
    ),
    "a factory of one's own": (optax.inject_hyperparams(doubled)(RATE, 0.1), "ChainOptimizer"),
    "a decay on a moment itself": (
        optax.chain(optax.ema(0.5, debias=False), optax.add_decayed_weights(0.1), optax.sgd(RATE)),
        "ChainOptimizer",
    ),
    "frozen first": (optax.chain(optax.freeze(BRANCHES), CLIP, optax.adam(RATE)), "ChainOptimizer"),
    "whole numbers": (
        optax.inject_hyperparams(optax.contrib.muon)(RATE, ns_steps=3, weight_decay=0),
        "ChainOptimizer",
    ),
    "a rate that waits": (
        optax.nadam(lr.to_optax(lr.sequence(lr.constant(0, 10), S))),
        "ChainOptimizer",
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_and_its_class_in_torch(name):
    tx, kind = CHAINS[name]
    twin, found = there_and_back(tx, SHORT)
    assert found <= EXACT
    assert type(twin.optimizer).__name__ == kind


SCHEDULES = [
    optax.constant_schedule(1e-2),
    optax.polynomial_schedule(1e-2, 1e-3, 2, 50, 10),
    optax.piecewise_constant_schedule(1e-2, {10: 0.5, 30: 0.1}),
    optax.exponential_decay(1e-2, 7, 0.5, 3, staircase=True, end_value=1e-4),
    optax.warmup_cosine_decay_schedule(0, 1e-2, 5, 40, 1e-4, exponent=2),
    optax.warmup_exponential_decay_schedule(0, 1e-2, 5, 9, 0.9),
    optax.cosine_onecycle_schedule(40, 1e-2),
    optax.linear_onecycle_schedule(40, 1e-2),
    optax.sgdr_schedule(
        [{"init_value": 0, "peak_value": 1e-2, "warmup_steps": 3, "decay_steps": 15}] * 3
    ),
    optax.join_schedules([optax.linear_schedule(0, 1e-2, 5), RATE], [5]),
]


@pytest.mark.parametrize("function", SCHEDULES)
def test_optaxs_schedules_become_formulas(function):
    [schedule] = Twin.from_optax(new_weights(), optax.sgd(function)).scheduler.schedule
    assert "table" not in repr(schedule)
    expected = jax.vmap(function)(jnp.arange(300))
    np.testing.assert_allclose(schedule.values(range(300)), expected, rtol=1e-12, atol=1e-17)


def test_a_run_under_optaxs_schedule_and_multi_steps():
    tx = optax.MultiSteps(optax.chain(CLIP, optax.adamw(SCHEDULES[4])), 2)
    twin, found = there_and_back(tx, SHORT, micro_batches=2)
    assert found <= FLOAT32
    assert twin.to_jax()[1].gradient_step == twin.scheduler.position == 13


def test_a_function_of_ones_own_is_tabulated():
    tx = optax.chain(optax.trace(0.9), optax.scale_by_schedule(lambda k: -0.1 / (k + 10.0)))
    with pytest.raises(ScheduleError, match="no formula is known.*total="):
        Twin.from_optax(new_weights(), tx)
    twin, found = there_and_back(tx, SHORT, total=20)
    assert found <= FLOAT32
    assert twin.scheduler.next_rate() == pytest.approx(0.1 / 23, rel=1e-15)
    twin.scheduler.seek(21)
    with pytest.raises(ScheduleError, match="update 21.*total=20"):
        twin.to_jax()
    with pytest.raises(ScheduleError, match="update 21.*total=20"):
        twin.to_torch(*trainer(tx)(start(), tx.init(start()), 0, 21))


def test_cuts_and_the_plateau_rule_go_both_ways():
    tx, rule = steered(optax.lion, S), lr.Plateau(patience=1, factor=0.5)
    params, opt_state = trainer(tx)(start(), tx.init(start()), 0, 30)
    twin = Twin.from_optax(new_weights(), tx, plateau=rule, **LAYOUT)
    twin.to_torch(params, report(rule, report(rule, rescale(opt_state, 0.1), 1.0), 2.0))
    twin.scheduler.report(2.0)
    assert twin.scheduler.next_rate() == 0.05 * S(30)
    _, opt_state = trainer(tx)(*twin.to_jax(), 30, 31)
    assert (position(opt_state), opt_state.hyperparams["learning_rate"]) == (31, 0.05 * S(30))


def test_a_cut_that_tx_cannot_hold():
    twin = Twin.from_optax(new_weights(), optax.adam(RATE))
    twin.scheduler.rescale(0.5)
    with pytest.raises(ScheduleError, match="rescaled by 0.5.*steered"):
        twin.to_jax()


def mine(updates, state, params=None):
    return updates, state


def inject(factory, **options):
    return optax.inject_hyperparams(factory)(**options)


ADAM = optax.adam(1e-3)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.adam, "no Optax transformation"),
        (optax.adabelief(1e-3), "the step scale_by_belief"),
        (optax.chain(optax.GradientTransformation(ADAM.init, mine), ADAM), "the step mine"),
        (optax.GradientTransformation(lambda p: ADAM.init(p), ADAM.update), "init of your own"),
        (optax.apply_if_finite(ADAM, 3), "the step apply_if_finite"),
        (optax.scale_by_lion(mode="smooth"), "scale_by_lion with mode='smooth'"),
        (optax.scale_by_factored_rms(decay_rate_fn=min), "with decay_rate_fn"),
        (optax.chain(CLIP, optax.MultiSteps(ADAM, 2).gradient_transformation()), "micro-batches"),
        (optax.MultiSteps(ADAM, lambda k: 2), "function as every_k_schedule"),
        (optax.MultiSteps(ADAM, 2, should_skip_update_fn=optax.skip_not_finite), "should_skip"),
        (inject(lambda x: optax.adam(1e-3, b1=1 - x), x=0.1), r"multiple of the injected \['x'\]"),
        (inject(lambda x: inject(optax.sgd, learning_rate=x), x=0.1), "inside another"),
        (inject(lambda x: optax.sgd(jnp.minimum(x, 1)), x=2.0), "no plain multiple"),
        (inject(lambda x: optax.sgd(jnp.maximum(x, 1e-4)), x=SCHEDULES[4]), "no plain multiple"),
        (optax.masked(ADAM, lambda p: jax.tree.map(jnp.any, p)), "depends on the weights' values"),
        (optax.partition({0: ADAM, 1: ADAM}, labels), "nothing for the label 2"),
        (optax.adamw(1, mask={"gate": 1, "value": 0, "blocks": 1, "head": 1}), "'first' is split"),
        (optax.set_to_zero(), "trains none of the weights"),
    ],
)
def test_what_is_refused(tx, message):
    with pytest.raises(ScheduleError, match=message):
        Twin.from_optax(new_weights(), tx, **LAYOUT)


def test_a_formula_that_optax_has_changed_is_noticed(monkeypatch):
    def other(at, u, b1, b2, mu_dtype, mode="hard"):
        return steps.scale_by_lion(at, u, b2, b1, mu_dtype)

    monkeypatch.setitem(steps.STEPS, "scale_by_lion", other)
    with pytest.raises(ScheduleError, match="does not do what it was read to do"):
        Twin.from_optax(new_weights(), optax.lion(RATE))


@pytest.mark.parametrize(
    ("to_tree", "from_tree", "message"),
    [
        (lambda named: named["w"] - 1, lambda tree: {"w": tree + 1}, "scales or offsets 'w'"),
        (lambda named: [named["w"]] * 2, lambda tree: {"w": tree[0]}, "copies"),
        (lambda named: named["w"][::-1], lambda tree: {"w": tree[::-1]}, "flips or shuffles 'w'"),
    ],
)
def test_layouts_that_are_refused(to_tree, from_tree, message):
    named = {"w": torch.ones(3, 2, requires_grad=True)}
    with pytest.raises(ScheduleError, match=message):
        Twin.from_optax(named, optax.adafactor(1e-3), to_tree=to_tree, from_tree=from_tree)


def test_a_weight_that_is_frozen_in_torch_alone():
    weights = new_weights()
    twin = Twin.from_optax(weights, optax.lion(RATE))
    weights["a"].requires_grad_(False)
    with pytest.raises(ScheduleError, match="'a' is frozen in torch"):
        Twin.from_optax(weights, ADAM)
    with pytest.raises(ScheduleError, match="a weight has been frozen"):
        in_torch(weights, twin.optimizer, twin.scheduler, 0, 1)
    with pytest.raises(ScheduleError, match="build it anew"):
        twin.optimizer.add_param_group({"params": [torch.ones(1)]})


def test_states_that_are_refused():
    tx = inject(optax.adam, learning_rate=1e-3)
    twin, params = Twin.from_optax(new_weights(), tx, **LAYOUT), start()
    with pytest.raises(ScheduleError, match="opt_state lacks '/count'"):
        twin.to_torch(params, ADAM.init(params))
    (opt_state := tx.init(params)).hyperparams["learning_rate"] = jnp.array(1e-4)
    with pytest.raises(
        ScheduleError, match="holds learning_rate=0.0001, and tx was built with 0.001"
    ):
        twin.to_torch(params, opt_state)


@pytest.mark.parametrize(("shape", "offset"), [((8, 8, 3, 3), 0), ((3, 3, 8, 8), 0), ((8, 8), 5)])
def test_adafactor_on_equal_sides_and_after_an_offset(shape, offset):
    tx = optax.adafactor(1e-2, 4, decay_offset=offset)
    first, grad, last = np.random.default_rng(0).lognormal(size=(3, *shape))
    params = {"w": jnp.asarray(first)}
    state = optax.tree.set(tx.init(params), count=jnp.int32(offset))
    _, state = tx.update({"w": grad}, state, params)
    weight = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    twin = Twin.from_optax({"w": weight}, tx)
    twin.to_torch(params, state)
    weight.grad = torch.tensor(last)
    twin.optimizer.step()
    expected, _ = tx.update({"w": last}, state, params)
    np.testing.assert_allclose(weight.detach().numpy() - first, expected["w"], rtol=FLOAT32)


def test_a_momentum_in_the_weights_own_type_and_an_empty_weight():
    weights = new_weights(torch.float32) | {"none": torch.ones(0, 3, requires_grad=True)}
    twin = Twin.from_optax(weights, optax.adamw(RATE, mu_dtype=jnp.float32))
    assert type(twin.optimizer) is torch.optim.AdamW


def test_a_schedule_that_cannot_be_traced():
    with pytest.raises(ScheduleError, match="must run under jit"):
        Twin.from_optax(new_weights(), optax.sgd(lambda k: 1.0 if k < 3 else 0.5), total=9)


def test_fused():
    assert Twin.from_optax(new_weights(), optax.adamw(RATE), fused=True).optimizer.defaults["fused"]
    assert there_and_back(optax.adamw(RATE), SHORT, fused=True)[1] <= EXACT
    with pytest.raises(ScheduleError, match="no fused kernel"):
        Twin.from_optax(new_weights(), optax.lion(RATE), fused=True)


def test_a_weight_without_a_gradient_has_one_of_zero():
    weights = {name: torch.ones(1, requires_grad=True) for name in "ab"}
    twin = Twin.from_optax(weights, optax.lion(0.5, weight_decay=0.5))
    twin.optimizer.step()
    twin.scheduler.step()
    weights["a"].grad = torch.ones(1)
    assert twin.optimizer.step(lambda: 7) == 7
    assert [weight.item() for weight in weights.values()] == [0.25, 0.75]


EVERYTHING = optax.chain(
    CLIP,
    optax.partition(
        {
            0: optax.adafactor(RATE, 2, momentum=0.9),
            1: optax.chain(optax.lamb(RATE), optax.trace(0.5, accumulator_dtype=jnp.bfloat16)),
            2: optax.contrib.muon(RATE),
        },
        labels,
    ),
)


def fresh(dtype=torch.float32):
    twin = Twin.from_optax(weights := new_weights(dtype), EVERYTHING, **LAYOUT)
    return weights, twin.optimizer, twin.scheduler


def test_our_optimizer_resumes_from_its_state_a_copy_and_a_pickle():
    in_torch(*(run := fresh()), 0, 5)
    torch.save([run[0], run[1].state_dict(), run[2].state_dict()], file := io.BytesIO())
    others = [copy.deepcopy(run), pickle.loads(pickle.dumps(run)), loaded := fresh()]
    weights, *states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for name, weight in loaded[0].items():
        weight.data.copy_(weights[name])
    for one, state in zip(loaded[1:], states, strict=True):
        one.load_state_dict(state)
    for one in (run, *others):
        in_torch(*one, 5, 10)
        torch.testing.assert_close(one[0], run[0], rtol=0, atol=0)


def test_our_optimizer_under_a_grad_scaler():
    (weights, optimizer, scheduler), plain = fresh(), fresh()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for overflows in (False, True, False, False):
        optimizer.zero_grad()
        total = sum((weight**2).sum() for weight in weights.values())
        scaler.scale(total * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    for _ in range(3):
        for weight in plain[0].values():
            weight.grad = 2 * weight.detach()
        plain[1].step()
        plain[2].step()
    assert scheduler.position == 3
    torch.testing.assert_close(weights, plain[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_reads_no_tensor_and_leaves_the_gradients(name):
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    tx = optax.chain(optax.add_decayed_weights(0.1), drawn(name, 0), optax.clip_by_block_rms(1))
    optimizer = Twin.from_optax(weights := new_weights(), tx, **LAYOUT).optimizer
    for weight in weights.values():
        weight.grad = torch.ones_like(weight)
    with NoReading():
        type(optimizer).step.__wrapped__(optimizer)
    assert all((weight.grad == 1).all() for weight in weights.values())
