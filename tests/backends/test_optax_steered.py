"""`steered`, optimizers that are built anew, and steering inside jit, scan and vmap."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lrsched
from lrsched import Plateau, to_optax
from lrsched.backends.optax import (
    last_rate,
    next_rate,
    position,
    report,
    rescale,
    state_dict,
    steerable,
    steered,
    sweep,
)
from lrsched.backends.optax.bits import as_bits, as_float
from lrsched.port import Twin
from tests.backends.optax_rig import ulps
from tests.backends.test_steering import ONE, InTorch, S, random_case
from tests.backends.torch_rig import refused

ZERO = jnp.zeros(())
HALVING = Plateau(factor=0.5, patience=0)


def is_matrix(params):
    return jax.tree.map(lambda w: w.ndim > 1, params)


def applied(tx, state):
    return float(tx.update(jnp.float32(-1), state, ZERO)[0])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (optax.adamw, {"mask": is_matrix, "weight_decay": 0.5, "eps": 1e-3}),
        (optax.lion, {"mask": is_matrix}),
        (optax.rmsprop, {"momentum": 0.9, "eps": 1e-3}),
        (optax.adafactor, {"min_dim_size_to_factor": 2, "eps": 1e-3}),
    ],
)
@pytest.mark.slow
def test_a_steered_optimizer_is_the_plain_one_on_the_cut_schedule(factory, options, dtype, x64):
    def trained(tx, steer):
        params = {"kernel": jnp.ones((2, 3), dtype), "bias": jnp.arange(1, 4).astype(dtype)}
        state, all_updates = steer(tx.init(params)), []
        for _ in range(3):  # Not under jit, where the two programs may fuse differently.
            updates, state = tx.update(params, state, params)
            all_updates += jax.tree.leaves(updates)
        return [(x.dtype, x.tolist()) for x in all_updates]

    s = lrsched.ramp(0.1, 0.01, 7)
    with jax.enable_x64(x64):
        ours = trained(steered(factory, s, **options), lambda state: rescale(state, 0.25))
        assert ours == trained(factory(to_optax(0.25 * s), **options), lambda state: state)
    assert all(0 < np.abs(values).min() < math.inf for _, values in ours)


def test_other_schedules_are_followed_and_not_cut():
    decay = lrsched.ramp(0.5, 0.25, 1)
    plan = {"learning_rate": ONE, "weight_decay": decay}
    for tx in (steered(optax.adamw, plan), steered(optax.adamw, ONE, weight_decay=decay)):
        state, moves = rescale(tx.init(ZERO), 0.5), []
        for _ in range(2):
            move, state = tx.update(ZERO, state, ZERO + 1)
            moves.append(move)
        assert moves == [-0.25, -0.125]
        assert next_rate(plan, state) == {"learning_rate": 0.5, "weight_decay": 0.25}


def test_a_second_rate_is_cut_too():
    def two_rates(learning_rate, adam_learning_rate):
        rules = {"kernel": optax.sgd(learning_rate), "bias": optax.sgd(adam_learning_rate)}
        return optax.partition(rules, {name: name for name in rules})

    tx = steered(two_rates, ONE, adam_learning_rate=0.5 * ONE)
    ones = {"kernel": ZERO + 1, "bias": ZERO + 1}
    assert tx.update(ones, rescale(tx.init(ones), 0.25))[0] == {"kernel": -0.25, "bias": -0.125}


def test_a_rebuilt_optimizer_follows_its_new_options():
    state = rescale(steered(optax.adamw, ONE, weight_decay=0.5 * ONE).init(ZERO), 0.5)
    assert steered(optax.adamw, ONE, weight_decay=0.25).update(ZERO, state, ZERO + 1)[0] == -0.125


def test_a_trace_gives_no_rate_for_branches_that_were_steered_apart():
    state = steered(optax.sgd, ONE).init(ZERO)
    rate = jax.jit(functools.partial(next_rate, ONE))
    assert rate((rescale(state, 0.5),) * 2) == 0.5
    assert np.isnan(rate((rescale(state, 0.5), state)))


def test_a_twins_cuts_are_not_in_its_other_schedules():
    plan, weight = {"lr": ONE, "weight_decay": 0.5 * ONE}, torch.ones(1, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], lr=1.0, weight_decay=0.5)
    twin = Twin({"w": weight}, optimizer, lrsched.to_torch(plan, optimizer), steerable=True)
    state = jax.jit(rescale)(twin.to_jax()[1], 0.25)
    assert next_rate(plan, state) == {"lr": 0.25, "weight_decay": 0.5}


def test_what_steered_cannot_build():
    def accumulating(learning_rate):
        return optax.MultiSteps(optax.sgd(learning_rate), 2)

    for arguments, options, message in (
        ((optax.adamw(0.1), S), {}, "such as optax.adamw itself"),
        ((optax.adamw, S), {"beta2": 0.9}, "unexpected keyword argument 'beta2'"),
        ((optax.adamw, S), {"learning_rate": 0.1}, "multiple values"),
        ((functools.partial(optax.rprop, eta_plus=1.1), S), {}, "only when it starts"),
        ((accumulating, S), {}, "outside optax.MultiSteps"),
        ((optax.adamw, {"learning_rate": S, "b1": 0.9}), {}, "b1: schedule=0.9"),
        ((optax.adamw, 0.1), {}, "is not a schedule"),
        ((optax.adamw, optax.constant_schedule(0.1)), {}, "from_callable"),
        ((optax.adamw, [S, S]), {}, "optax.partition"),
        ((optax.adamw, {"b1": S}), {"learning_rate": 0.1}, "one schedule for learning_rate"),
    ):
        with refused(message):
            steered(*arguments, **options).init(ZERO)


@pytest.mark.parametrize("compiled", [to_optax, steerable, lambda s: sweep([s])(0)])
def test_a_rebuilt_optimizer_keeps_the_cuts(compiled):
    s = lrsched.constant(1e-3)
    state = rescale(optax.inject_hyperparams(optax.sgd)(steerable(s)).init(ZERO), 0.01)
    rate = compiled(lrsched.cooldown(s, 0, 4))
    rebuilt = optax.inject_hyperparams(optax.sgd)(rate)
    for share in (1, 0.75, 0.25):
        said = next_rate(rate, state)
        move, state = jax.jit(rebuilt.update)(jnp.float32(-1), state, ZERO)
        assert said == last_rate(rate, state) == pytest.approx(1e-5 * share, rel=1e-15)
        assert move == np.float32(said)
        state = rescale(state, 0.5) if share == 0.75 else state


def test_a_plain_schedule_has_the_state_that_optax_gives_any_function():
    ours, theirs = (
        optax.inject_hyperparams(optax.sgd)(rate).init(ZERO)
        for rate in (to_optax(S), optax.constant_schedule(0.0))
    )
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


@pytest.mark.parametrize("x64", [False, True])
def test_48_members_in_one_trace_apply_what_torch_applies(device, x64):
    rule = Plateau(factor=0.3, patience=1, cooldown=1, threshold=0.01, min_scale=0.002, start=3)
    recipes = lrsched.warmup_cosine, lrsched.warmup_linear
    schedules = [recipes[i % 2](1e-3 * (i + 1), 50 + i, i % 7) for i in range(48)]
    metrics = np.array([random_case(i)[1] for i in range(48)], "f8" if x64 else "f4")
    factors = np.linspace(0.3, 3, 48, dtype=metrics.dtype)
    member, traces = sweep(schedules), []

    def train(i, factor, metrics):
        tx, zero = steered(optax.sgd, member(i)), jnp.float32(0)

        def step(state, metric):
            traces.append(i)
            move, state = tx.update(zero - 1, state, zero)
            state = report(rule, state, metric)
            return state, (move, last_rate(member(i), state))

        return lax.scan(step, rescale(tx.init(zero), factor), metrics)

    with jax.enable_x64(x64), jax.default_device(jax.devices(device)[0]):
        states, (moves, logged) = jax.jit(jax.vmap(train))(np.arange(48), factors, metrics)
    assert len(traces) == 1
    assert (np.float32(logged) == moves).all()
    cuts = set()
    for i, s in enumerate(schedules):
        run = InTorch(s, rule, s.peak)
        run.rescale(factors[i].item())
        expected = [(run.step(), run.report(metric))[0] for metric in metrics[i]]
        assert moves[i].tolist() == np.float32(expected).tolist(), i
        own = jax.tree.map(lambda x, i=i: np.asarray(x)[i], states)
        assert next_rate(s, own) == run.rates()[1]
        cuts.add(round(math.log(run.rates()[1] / s(40) / factors[i], 0.3)))
    assert len(cuts) > 3


def test_a_python_number_keeps_its_digits_in_a_trace():
    rule, state = Plateau(factor=0.5, patience=0, threshold=0), steered(optax.sgd, ONE).init(ZERO)

    def steer(state):
        state = rescale(rescale(state, 0.1), 0.7)
        return report(rule, report(rule, state, 1 + 2e-12), 1 + 1e-12)

    assert state_dict(ONE, jax.jit(steer)(state)) == state_dict(ONE, steer(state))
    assert next_rate(ONE, steer(state)) == 0.1 * 0.7


def test_a_report_at_some_steps_under_cond_and_grad():
    tx = steered(optax.sgd, ONE)

    def travelled(scale):
        def step(state, _):
            move, state = tx.update(-scale, state, ZERO)
            reported = functools.partial(report, HALVING, metric=scale)
            return lax.cond(position(state) % 2 == 0, reported, lambda same: same, state), move

        return lax.scan(step, tx.init(ZERO), length=8)[1].sum()

    assert jax.jit(jax.value_and_grad(travelled))(2.0) == (11, 4 + 2 * 0.5 + 2 * 0.25)


def test_a_traced_report_keeps_the_states_types_and_can_be_donated():
    state = steered(optax.adamw, S).init(ZERO)
    types = jax.tree.map(jax.typeof, state)
    reporting = jax.jit(functools.partial(report, HALVING), donate_argnums=0)
    for metric in (jnp.bfloat16(3), jnp.int32(2), jnp.ones((1, 1)) * 2, 1.0, -np.inf, np.nan):
        with jax.numpy_dtype_promotion("strict"):
            state = reporting(state, metric)
    assert jax.tree.map(jax.typeof, state) == types
    assert next_rate(ONE, state) == 0.25


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_members_that_are_sharded_over_devices(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    tx = steered(optax.sgd, ONE)

    def second_rate(metric):
        state = report(HALVING, report(HALVING, tx.init(metric), 2.0), metric)
        return tx.update(metric * 0 - 1, state)[0]

    with jax.set_mesh(mesh):
        metrics = jax.device_put(np.float32([1, 3, 3, 1]), NamedSharding(mesh, P("x")))
        mapped = jax.vmap(second_rate)
        for run in (
            mapped,
            jax.jit(mapped),
            jax.shard_map(mapped, in_specs=P("x"), out_specs=P("x")),
        ):
            assert run(metrics).tolist() == [1, 0.5, 0.5, 1]


def test_bad_steering_in_a_trace():
    tx = steered(optax.sgd, ONE)
    state = tx.init(ZERO)
    for metric in (jnp.ones(2), jnp.bool(True), {"loss": ZERO}):
        with refused("is not one number"):
            jax.jit(report, static_argnums=0)(HALVING, state, metric)
    with refused("factor=0 could never be undone"):
        jax.jit(rescale, static_argnums=1)(state, 0)
    for factor in (0.0, -1.0, math.nan, math.inf):
        spoilt = jax.jit(rescale)(state, factor)
        assert math.isnan(applied(tx, spoilt))
        with refused("traced factor"):
            state_dict(ONE, spoilt)
    with refused("steered apart.*read their rates, use jax.vmap"):
        next_rate(ONE, jax.vmap(rescale, (None, 0))(state, jnp.array([1.0, 2.0])))


@pytest.mark.parametrize("factor", [0.5, 0.3, 0.1, 0.77, 0.9])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_tpu_cuts_in_float32(factor, mode):
    """Each cut rounds the factor and the product, which adds 2 ulp to a steered rate's 3."""
    rule, tx = Plateau(mode, factor, patience=0), steered(optax.sgd, S)

    def train(metrics):
        def step(state, metric):
            move, state = tx.update(jnp.float32(-1), state, ZERO)
            return report(rule, state, metric), move

        return lax.scan(step, tx.init(ZERO), metrics)[1]

    sign = 1 if mode == "min" else -1
    metrics = sign * np.float32([5, 0, -1, np.nan, -1, -2, np.inf, *[-1.5] * 23])
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(train), platforms=["tpu"], disabled_checks=anywhere)(
        metrics
    )
    assert "f64" not in exported.mlir_module()
    run = InTorch(S, rule)
    for k, (move, metric) in enumerate(zip(exported.call(metrics), metrics, strict=True)):
        right = run.step()
        cuts = round(math.log(right / S(k), factor)) if k else 0
        assert ulps(move, right) <= (0 if factor == 0.5 else 3 + 2 * cuts)
        run.report(metric)
    assert cuts > 20


def test_floats_and_their_bits():
    sizes = [0, 1e-300, 1 - 2.0**-30, 1e30, 1e39, 1e300, np.inf, *np.exp(np.linspace(-80, 60, 999))]
    numbers = np.array([np.nan, *sizes, *np.negative(sizes)])
    with np.errstate(over="ignore"):
        singles = numbers.astype(np.float32)
    low, high = jnp.asarray(numbers.view(np.uint32).reshape(-1, 2).T)
    np.testing.assert_array_equal(as_float(high, low, np.dtype("float32")), singles)
    words = np.stack(as_bits(jnp.asarray(singles))[::-1], axis=1)
    np.testing.assert_array_equal(words.view(np.float64).ravel(), singles)
