"""Cuts, rescales and cool-downs, in both frameworks and from one into the other."""

import copy
import json
import math
import pickle
import random
from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax import lax
from torch._dynamo import lookup_backend

import lrsched
from lrsched import Plateau, ScheduleError, to_torch
from lrsched.backends import optax as in_optax
from lrsched.backends.optax import report, rescale, steerable, steered
from tests.backends.optax_rig import ulps
from tests.backends.test_torch_clock import one_warning
from tests.backends.torch_rig import adam, refused, sgd, train, update, weight

S = lrsched.warmup_cosine(1, total=60, warmup=8, end=0.01)
ONE = lrsched.constant(1)
RULE = Plateau(factor=0.3, patience=2, start=8)


class InTorch:
    rounded = staticmethod(float)

    def __init__(self, s=S, rule=RULE, base=1.0):
        self.optimizer = sgd(base)
        self.scheduler = to_torch(s, self.optimizer, plateau=rule)
        self.report, self.rescale = self.scheduler.report, self.scheduler.rescale
        self.save, self.load = self.scheduler.state_dict, self.scheduler.load_state_dict

    def step(self):
        return train(self.optimizer, self.scheduler, 1)[0]

    def rates(self):
        return self.scheduler.last_rate(), self.scheduler.next_rate()


class InOptax:
    rounded = staticmethod(lambda rate: float(np.float32(rate)))

    def __init__(self, s=S, rule=RULE):
        self.s, self.rule, self.traces = s, rule, 0
        tx = steered(optax.sgd, s)
        self.state = tx.init(jnp.zeros(()))

        def traced(state):
            self.traces += 1
            return tx.update(jnp.float32(-1), state, jnp.zeros(()))

        self.update = jax.jit(traced, donate_argnums=0)

    def step(self):
        move, self.state = self.update(self.state)
        return float(move)

    def report(self, metric):
        self.state = report(self.rule, self.state, metric)

    def rescale(self, factor):
        self.state = rescale(self.state, factor)

    def save(self):
        return in_optax.state_dict(self.s, self.state)

    def load(self, state, **options):
        self.state = in_optax.load_state_dict(self.s, self.state, state, **options)

    def rates(self):
        return in_optax.last_rate(self.s, self.state), in_optax.next_rate(self.s, self.state)


class InATrace(InOptax):
    def report(self, metric):
        with jax.enable_x64(True):
            self.state = jax.jit(report, static_argnums=0)(self.rule, self.state, float(metric))

    def rescale(self, factor):
        self.state = jax.jit(rescale, static_argnums=1)(self.state, factor)


every = pytest.mark.parametrize("kind", [InTorch, InOptax, InATrace])
both = pytest.mark.parametrize("kind", [InTorch, InOptax])


def random_case(seed):
    draw = random.Random(seed)
    rule = Plateau(
        mode=draw.choice(["min", "max"]),
        factor=draw.choice([0.1, 0.5, draw.uniform(0.05, 0.99)]),
        patience=draw.randint(0, 4),
        threshold=draw.choice([0, 1e-4, 0.05, 0.5]),
        threshold_mode=draw.choice(["rel", "abs"]),
        cooldown=draw.choice([0, 0, 1, 3]),
        min_scale=draw.choice([0, 0, 0.02]),
    )
    level, drift, metrics = draw.uniform(-2, 5), draw.uniform(-0.2, 0.2), []
    for _ in range(40):
        level += drift + draw.gauss(0, 0.3)
        odd = [math.nan, math.inf, -math.inf] if draw.random() < 0.2 else []
        metrics.append(draw.choice([level, round(level)] * 8 + odd))
    return rule, metrics


def torchs_own_multipliers(rule, metrics):
    options, optimizer = asdict(rule), sgd()
    del options["start"]
    options["min_lr"] = options.pop("min_scale")
    stock = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, eps=0, **options)
    return [stock.step(metric) or optimizer.param_groups[0]["lr"] for metric in metrics]


@pytest.mark.parametrize(("kind", "seeds"), [(InTorch, 500), (InOptax, 30), (InATrace, 30)])
@pytest.mark.slow
def test_the_cuts_are_those_of_torchs_own_scheduler(kind, seeds):
    cut = 0
    for seed in range(seeds):
        rule, metrics = random_case(seed)
        run, expected = kind(ONE, rule), torchs_own_multipliers(rule, metrics)
        assert [run.report(metric) or run.rates()[1] for metric in metrics] == expected, seed
        cut += expected[-1] < 1
    assert cut > seeds * 0.8


@every
def test_nan_is_no_improvement_and_is_never_the_best(kind):
    run = kind(ONE, Plateau(factor=0.5, patience=1))
    metrics = (math.nan, math.nan, 3, math.nan, 2, math.nan, math.nan)
    assert [run.report(x) or run.rates()[1] for x in metrics] == [1, *[0.5] * 5, 0.25]


def evaluated(run, first, stop):
    """An evaluation follows every second update, and its metric never improves."""
    applied = []
    for k in range(first, stop):
        applied.append(run.step())
        if k % 2:
            run.report(1.0)
    return applied


def expected_rates(first, stop):
    """The evaluation at update 8 is the first to count. Cuts follow at 14, 20, 26 and so on."""
    return [math.prod([0.3] * max((k - 8) // 6, 0)) * S(k) for k in range(first, stop)]


@every
def test_warm_up_cosine_and_plateau_together(kind):
    assert evaluated(kind(), 0, 64) == list(map(kind.rounded, expected_rates(0, 64)))


@pytest.mark.parametrize("source", [InTorch, InOptax])
@pytest.mark.parametrize("target", [InTorch, InOptax])
def test_a_run_resumes_at_any_update(source, target):
    before, after = source(), target()
    for k in range(22):
        after.load(json.loads(json.dumps(before.save())))
        assert after.rates() == before.rates()
        assert evaluated(after, k, 30) == list(map(target.rounded, expected_rates(k, 30)))
        evaluated(before, k, k + 1)


@every
def test_the_last_rate_is_the_one_that_was_applied(kind):
    run = kind(ONE)
    run.step(), run.rescale(0.5), run.rescale(0.5)
    assert run.rates() == (1, 0.25)
    assert (run.step(), *run.rates()) == (0.25, 0.25, 0.25)


@both
def test_the_state_does_not_grow_with_the_rescales(kind):
    run = kind(ONE)
    first = run.save()
    run.rescale(0.5)
    once = run.save()
    for factor in [2, 0.5] * 500:
        run.rescale(factor)
    assert (first["version"], once["version"], run.save(), run.step()) == (1, 2, once, 0.5)
    run.load(first)
    assert (run.save(), run.step()) == (first, 1)


def test_a_cut_compiles_nothing_in_jax(caplog):
    run = InOptax()
    evaluated(run, 0, 2)
    with jax.log_compiles():
        assert evaluated(run, 2, 21)[-1] == np.float32(0.3 * 0.3 * S(20))
        run.rescale(2), run.load(run.save()), run.step()
    assert (run.traces, caplog.messages) == (1, [])


def test_a_cut_compiles_nothing_in_torch():
    torch.compiler.reset()
    optimizer, graphs = adam(torch.tensor(1.0, dtype=torch.float64)), []

    def counting(graph, inputs):
        graphs.append(lookup_backend("aot_eager")(graph, inputs))
        return graphs[-1]

    scheduler = to_torch(ONE, optimizer, plateau=Plateau(factor=0.5, patience=0))

    @torch.compile(backend=counting)
    def step():
        optimizer.step()
        scheduler.step()

    applied = []
    for steer in (scheduler.report, scheduler.report, scheduler.rescale, scheduler.cooldown) * 2:
        steer(8)
        applied.append(update(optimizer, step))
    assert applied == pytest.approx([1, 0.5, 4, 4, 1.75, 0.75, 5, 4], rel=1e-15)
    assert len(graphs) == 1


def test_a_tpu_multiplies_in_float32():
    """Three roundings to float32, of the rate, the multiplier and their product, are 3 ulp."""
    schedule, draw = steerable(S), np.random.default_rng(0)
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    state = schedule.init()._replace(count=jnp.arange(60))
    module = jax.export.export(jax.jit(schedule), platforms=["tpu"], disabled_checks=anywhere)
    for kind in (type(state), type(state.best)):
        jax.export.register_namedtuple_serialization(kind, serialized_name=kind.__name__)
    exported = module(state)
    assert "f64" not in exported.mlir_module()
    worst = 0
    for factor in [1, 0.5, 2**-20, *np.exp(draw.uniform(-20, 3, 200))]:
        error = ulps(exported.call(rescale(state, factor)), factor * S.values(range(60)))
        assert error <= (0 if math.log2(factor).is_integer() else 3)
        worst = max(worst, error)
    assert worst > 0


@pytest.mark.parametrize("x64", [False, True])
def test_exact_products_under_scan_and_accumulation(device, x64):
    with jax.enable_x64(x64), jax.default_device(jax.devices(device)[0]):
        inner = optax.inject_hyperparams(optax.sgd)(learning_rate=steerable(S))
        tx, zero = optax.apply_if_finite(optax.MultiSteps(inner, 2), 1), jnp.zeros(())
        state = rescale(tx.init(zero), 0.3)
        _, moves = lax.scan(lambda state, g: tx.update(g, state, zero)[::-1], state, -jnp.ones(120))
    expected = np.array([0.3 * S(k) for k in range(60)], moves.dtype)
    assert moves.dtype == (np.float64 if x64 else np.float32)
    np.testing.assert_allclose(moves[1::2], expected, rtol=1e-14)


def test_every_group_is_cut_in_optax():
    plan = {"learning_rate": ONE, "momentum": lrsched.constant(0.5)}
    body = optax.inject_hyperparams(optax.sgd)(**steerable(plan))
    head = optax.inject_hyperparams(optax.sgd)(steerable(0.5 * ONE))
    weights = {"a": jnp.ones(()), "b": jnp.ones(())}
    tx = optax.partition({"a": body, "b": head}, {"a": "a", "b": "b"})
    moves, state = tx.update(weights, rescale(tx.init(weights), 0.25), weights)
    assert moves == {"a": -0.25, "b": -0.125}
    assert in_optax.next_rate(plan, state) == {"learning_rate": 0.25, "momentum": 0.5}
    for plain in (optax.sgd, optax.inject_hyperparams(optax.sgd)):
        mixed = optax.partition(
            {"a": body, "b": plain(lrsched.to_optax(ONE))}, {"a": "a", "b": "b"}
        )
        with refused("not steerable, and that one would not be cut"):
            rescale(mixed.init(weights), 0.5)


def test_every_group_is_cut_in_torch_and_an_added_one_joins_in():
    optimizer = sgd(1.0, 0.5, 0.25, momentum=0.5)
    plan = {"lr": [ONE, 0.5 * ONE, None], "dampening": lrsched.constant(0.125)}
    scheduler = to_torch(plan, optimizer)
    scheduler.rescale(0.5)
    assert scheduler.get_last_lr() == scheduler.get_lr() == [0.5, 0.25, 0.25]
    assert optimizer.param_groups[0]["dampening"] == 0.125

    optimizer = sgd(1.0, 0.5)
    scheduler = to_torch(lrsched.ramp(1, 0, 8), optimizer, position=1)
    scheduler.rescale(0.5)
    optimizer.add_param_group({**optimizer.param_groups[1], "params": [weight()]})
    optimizer.add_param_group({"params": [weight()], "initial_lr": 2})
    assert train(optimizer, scheduler, 2)[1] == [0.375, 0.1875, 0.1875, 0.75]
    with pytest.raises(ScheduleError, match="rescaled by 0.5.*from_state"):
        lrsched.from_torch(scheduler, group=0)


def cooled_down(schedule=S):
    optimizer = sgd(1.0, 0.5)
    scheduler = to_torch(schedule, optimizer, plateau=RULE)
    train(optimizer, scheduler, 8)
    scheduler.rescale(0.5)
    scheduler.cooldown(4, end="50%")
    return optimizer, scheduler


COOLING = [[x / 2, x / 4] for x in (1, 0.875, 0.75, 0.625, 0.5, 0.5)]


@pytest.mark.parametrize("schedule", [S, [S, 0.5 * S], lambda base: base * S])
@pytest.mark.parametrize("updates", [0, 2])
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_restart_with_the_original_config_goes_on_as_edited(schedule, updates, optimizer_first):
    optimizer, scheduler = cooled_down(schedule)
    assert train(optimizer, scheduler, updates) == COOLING[:updates]
    state = json.loads(json.dumps(scheduler.state_dict()))
    for config in (schedule, lrsched.from_state(state)):
        fresh = sgd(1.0, 0.5)
        if optimizer_first:
            fresh.load_state_dict(optimizer.state_dict())
        resumed = to_torch(config, fresh)
        resumed.load_state_dict(state)
        fresh.load_state_dict(optimizer.state_dict())
        assert resumed.state_dict() == state
        assert train(fresh, resumed, 6 - updates) == COOLING[updates:]
    for twin in (copy.deepcopy(scheduler), pickle.loads(pickle.dumps(scheduler))):
        assert twin.state_dict() == state
        assert train(twin.optimizer, twin, 6 - updates) == COOLING[updates:]
        twin.report(1.0)


def test_another_config_is_compared_with_the_edited_schedule():
    optimizer, scheduler = cooled_down()
    longer = lrsched.warmup_cosine(1, total=90, warmup=8)
    branch = to_torch(longer, sgd(1.0, 0.5))
    with pytest.raises(ScheduleError, match="cool down from update 8.*from_state.*allow_change"):
        branch.load_state_dict(scheduler.state_dict())
    branch.load_state_dict(scheduler.state_dict(), allow_change=True)
    assert branch.schedule == longer
    train(optimizer, scheduler, 2)
    with pytest.raises(ScheduleError, match="has changed, first at update 9"):
        branch.load_state_dict(scheduler.state_dict())


def test_a_cool_down_that_has_just_begun_is_not_lost_to_the_schedule_in_another_form():
    state, each = cooled_down()[1].state_dict(), [S, 0.5 * S]
    with pytest.raises(ScheduleError, match="is to cool down from update 8"):
        to_torch(each, sgd(1.0, 0.5)).load_state_dict(state)
    with pytest.raises(ScheduleError, match="is to cool down from update 8"):
        in_optax.load_state_dict(each, InOptax().state, state)


@pytest.mark.parametrize("clock", ["updates", "calls"])
def test_a_cool_down_that_is_ordered_before_the_call_of_step(clock):
    scheduler = to_torch(ONE, optimizer := sgd(), clock=clock)
    update(optimizer)
    scheduler.cooldown(4)
    scheduler.step()
    assert train(optimizer, scheduler, 4) == [1, 0.75, 0.5, 0.25]


def test_a_share_without_its_sign_is_not_taken_for_the_end_of_a_cool_down():
    scheduler = to_torch(lrsched.constant(1e-3), sgd(1e-3))
    with pytest.raises(ScheduleError, match='end=0.1 is a rate.*write "10%"'):
        scheduler.cooldown(4, end=0.1)
    assert scheduler.schedule.total is None


def test_an_earlier_state_mends_a_multiplier_of_nan():
    run = InOptax(ONE)
    run.rescale(0.5)
    state, run.state = run.save(), jax.jit(rescale)(run.state, -1.0)
    run.load(state)
    assert run.step() == 0.5


def test_one_state_does_not_overwrite_the_members_of_a_stack():
    stack = jax.vmap(lambda factor: rescale(InOptax().state, factor))(jnp.array([0.5, 2.0]))
    first = jax.tree.map(lambda x: x[0], stack)
    state = in_optax.state_dict(S, first)
    with pytest.raises(ScheduleError, match="steered apart. Pass one at a time"):
        in_optax.load_state_dict(S, stack, state)
    assert in_optax.state_dict(S, in_optax.load_state_dict(S, first, state)) == state


def test_a_cool_down_is_undone_by_an_earlier_state_and_replaced_by_a_later_one():
    optimizer = sgd()
    scheduler = to_torch(lrsched.constant(1, 40), optimizer)
    start = scheduler.state_dict()
    for _ in range(100):
        scheduler.cooldown("10%")
    assert train(optimizer, scheduler, 2) == [1, 0.75]
    assert len(json.loads(scheduler.state_dict()["plan"])["steering"]["cooldowns"]) == 1
    scheduler.cooldown(2, "1-sqrt", end=0.25)
    optimizer.add_param_group({"params": [weight()], "initial_lr": 0.25})
    assert train(optimizer, scheduler, 3)[::2] == [[0.5, 0.125], [0.25, 0.0625]]
    del optimizer.param_groups[1]
    scheduler.load_state_dict(start)
    assert train(optimizer, scheduler, 6) == [1] * 6


def test_a_new_scheduler_does_not_drop_the_edits_of_the_last():
    optimizer, old = cooled_down()
    new = to_torch(S, optimizer, position=8)
    with refused(r"rescale\(\) cannot reach the optimizer"):
        old.rescale(0.5)
    with refused("jumps from 0.5 to 1.*any cuts"):
        update(optimizer)
    new.load_state_dict(old.state_dict())
    assert train(optimizer, new, 2) == COOLING[:2]
    new.cooldown(1)
    with one_warning("has ended at rate 0 after 11 updates"):
        assert train(optimizer, new, 2) == [COOLING[2], [0, 0]]


def test_a_state_that_optax_cannot_honour():
    state = cooled_down()[1].state_dict()
    for allow_change in (False, True):
        with pytest.raises(ScheduleError, match="cool-down at update 8.*from_state"):
            InOptax().load(state, allow_change=allow_change)
    edited = lrsched.from_state(state)
    plain = optax.sgd(lrsched.to_optax(edited)).init(jnp.zeros(()))
    with pytest.raises(ScheduleError, match="rescaled by 0.5.*steered"):
        in_optax.load_state_dict(edited, plain, state, allow_change=True)
    rebuilt = InOptax(edited)
    rebuilt.state = in_optax.load_state_dict([edited, 0.5 * edited], rebuilt.state, state)
    assert [rebuilt.step() for _ in COOLING] == [first for first, _ in COOLING]


@both
def test_a_rule_of_the_other_mode_begins_anew(kind):
    before, after = kind(ONE, Plateau()), kind(ONE, Plateau("max", 0.5, patience=0))
    before.report(5)
    after.load(before.save())
    with one_warning("best metric so far, 5, is from a rule with mode='min'"):
        after.report(1)
    assert after.rates()[1] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "minimum"}, "mode='minimum' is unknown; did you mean 'min'"),
        ({"factor": 1}, "factor=1 is no cut"),
        ({"factor": 0}, "factor=0 is no cut"),
        ({"patience": 1.5}, "patience=1.5 is not a whole number"),
        ({"patience": -1}, "patience=-1 is negative"),
        ({"threshold": 1}, "threshold=1 is a share"),
        ({"threshold": math.nan}, "threshold=nan"),
        ({"threshold_mode": "relative"}, "threshold_mode='relative'"),
        ({"cooldown": True}, "cooldown=True is not a number"),
        ({"min_scale": 2}, "min_scale=2 is out of range"),
        ({"start": "10%"}, "start='10%' is a share of a total"),
        ({"min_lr": 0}, "unknown key 'min_lr'.*min_scale"),
        (5, "plateau=5 is not a rule"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ScheduleError, match=message):
        to_torch(S, sgd(), plateau=options)


@both
def test_bad_steering_changes_nothing(kind):
    run = kind(ONE)
    before = run.save()
    for factor in (0, -1, math.inf, None):
        with pytest.raises(ScheduleError, match="factor="):
            run.rescale(factor)
    for metric in (None, "1", np.ones(2), torch.ones(2), {"loss": 1}):
        with pytest.raises(ScheduleError, match="is not one number"):
            run.report(metric)
    assert run.save() == before


def test_steering_what_cannot_be_steered():
    with pytest.raises(ScheduleError, match="no rule to go by; pass plateau="):
        to_torch(S, sgd()).report(1)
    only_momentum = to_torch({"momentum": lrsched.constant(0.5)}, sgd(momentum=0.5))
    for steer in (only_momentum.rescale, only_momentum.cooldown):
        with pytest.raises(ScheduleError, match="the rate has no schedule"):
            steer(2)
    zero = jnp.zeros(())
    with pytest.raises(ScheduleError, match="holds no steerable schedule"):
        rescale(optax.sgd(lrsched.to_optax(S)).init(zero), 0.5)
    tx = optax.sgd(steerable(S))
    with pytest.raises(ScheduleError, match="build the optimizer as in steered"):
        tx.update(zero, tx.init(zero))
    with pytest.raises(ScheduleError, match="steered apart"):
        rescale((InOptax().state, rescale(InOptax().state, 2)), 2)


@pytest.mark.parametrize(
    "damage",
    [{"best": None}, {"multiplier": -1}, {"mode": "up"}, {"cooldowns": [[1]]}, {"more": 1}],
)
def test_a_damaged_state(damage):
    scheduler = cooled_down()[1]
    state = scheduler.state_dict()
    plan = json.loads(state["plan"])
    plan["steering"] |= damage
    with pytest.raises(ScheduleError, match="cannot be loaded"):
        scheduler.load_state_dict({**state, "plan": json.dumps(plan)})
    assert scheduler.state_dict() == state


def test_a_mask_that_is_taken_for_a_schedule_is_refused():
    params = {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)}

    def decay(**static):
        tx = optax.inject_hyperparams(optax.adamw, **static)(
            steerable(ONE), weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
        )
        updates, opt_state = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
        report(RULE, opt_state, 1.0)
        return updates["kernel"].item(), updates["bias"].item()

    assert decay(static_args="mask") == (-0.5, 0)
    with refused("taken the function mask for a schedule.*static_args='mask'"):
        decay()
