import math
import random

import pytest

from lrsched import ScheduleError, ScheduleWarning, from_config
from lrsched.dialects import read_config
from tests.dialects.real_torch import quietly
from tests.dialects.support import assert_rates


def serialised(name, /, **config):
    if name != "PiecewiseConstantDecay":
        config = {"initial_learning_rate": 1.0, **config}
    return {"module": "keras.optimizers.schedules", "class_name": name, "config": config}


def half_cosine(progress):
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


def adam(learning_rate, **config):
    return {"class_name": "Adam", "config": {"learning_rate": learning_rate, **config}}


HALVING = serialised("ExponentialDecay", decay_steps=1, decay_rate=0.5, name="ExponentialDecay")


@pytest.fixture
def keras():
    import keras

    return keras


def random_schedules(rng, schedules):
    start, steps, rate = rng.uniform(0.01, 1), rng.randint(1, 30), rng.uniform(0.3, 1)
    stairs, alpha = rng.random() < 0.5, rng.choice([0.0, 0.1])
    boundaries = sorted(rng.sample(range(50), 3))
    return [
        schedules.ExponentialDecay(start, steps, rate, stairs),
        schedules.InverseTimeDecay(start, steps, rate, stairs),
        schedules.PiecewiseConstantDecay(boundaries, [rng.random() for _ in range(4)]),
        schedules.PolynomialDecay(start, steps, 1e-3, rng.choice([0.5, 1, 2]), cycle=stairs),
        schedules.CosineDecay(start, steps, alpha, "c", rng.choice([None, 0.5]), rng.randint(0, 9)),
        schedules.CosineDecayRestarts(start, steps, rng.choice([1.0, 2.0]), rate, alpha),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_random_configs_match_keras(keras, seed):
    import jax

    # Left to itself, the compiler turns `k / n` into `k * (1 / n)`, which makes stairs late.
    as_written = {"xla_disable_hlo_passes": "algsimp"}
    for schedule in random_schedules(random.Random(seed), keras.optimizers.schedules):
        config = keras.optimizers.schedules.serialize(schedule)
        rates = jax.jit(jax.vmap(schedule), compiler_options=as_written)(jax.numpy.arange(90))
        assert_rates(
            quietly(from_config, config, total=90), rates.tolist(), note=config, tolerance=1e-6
        )


@pytest.mark.parametrize("accumulation", [None, 3])
def test_the_rate_that_a_real_optimizer_applies(keras, accumulation):
    schedule = keras.optimizers.schedules.PolynomialDecay(0.1, 10, power=2)
    sgd = keras.optimizers.SGD(schedule, gradient_accumulation_steps=accumulation)
    weight, expected = keras.Variable(0.0), []
    for _ in range(5):
        weight.assign(0.0)
        for _ in range(accumulation or 1):
            sgd.apply([keras.ops.array(-1.0)], [weight])
        expected.append(float(weight.numpy()))
    assert_rates(quietly(from_config, keras.optimizers.serialize(sgd)), expected, tolerance=1e-6)


def test_a_saved_model(keras):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    decay = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(decay)), "mse")
    assert_rates(from_config(keras.saving.serialize_keras_object(model)), [1, 0.5, 0.25])


@pytest.mark.parametrize(
    ("config", "formula"),
    [
        (serialised("ExponentialDecay", decay_steps=4, decay_rate=0.5), lambda k: 0.5 ** (k / 4)),
        (
            serialised("InverseTimeDecay", decay_steps=4, decay_rate=0.5, staircase=True),
            lambda k: 1 / (1 + 0.5 * (k // 4)),
        ),
        (serialised("InverseTimeDecay", decay_steps=4, decay_rate=0), lambda k: 1),
        (
            serialised("PiecewiseConstantDecay", boundaries=[10, 20], values=[3, 2, 1]),
            lambda k: 3 if k <= 10 else 2 if k <= 20 else 1,
        ),
        (
            serialised("PolynomialDecay", decay_steps=10, power=2),
            lambda k: 1e-4 + (1 - 1e-4) * max(1 - k / 10, 0) ** 2,
        ),
        (
            serialised("PolynomialDecay", decay_steps=10, end_learning_rate=0, cycle=True),
            lambda k: 1 - k / (10 * max(math.ceil(k / 10), 1)),
        ),
        (
            serialised("CosineDecay", decay_steps=20, alpha=0.1, warmup_target=2, warmup_steps=5),
            lambda k: 1 + k / 5 if k < 5 else 0.2 + 1.8 * half_cosine((k - 5) / 20),
        ),
        (serialised("CosineDecay", decay_steps=20), lambda k: half_cosine(k / 20)),
        (
            serialised("CosineDecayRestarts", first_decay_steps=15, m_mul=0.5, alpha=0.1),
            lambda k: (
                0.1 + (0.9 * half_cosine(k / 15) if k < 15 else 0.45 * half_cosine(k / 30 - 0.5))
            ),
        ),
        (
            serialised("CosineDecayRestarts", first_decay_steps=2.5, t_mul=1),
            lambda k: half_cosine(k % 2.5 / 2.5),
        ),
    ],
)
def test_each_class_against_its_formula(config, formula):
    assert_rates(from_config(config, total=40), [formula(k) for k in range(40)])


@pytest.mark.parametrize(
    "source",
    [
        HALVING,
        adam(HALVING),
        adam(HALVING)["config"],
        {"class_name": "Functional", "config": {}, "compile_config": {"optimizer": adam(HALVING)}},
        {"class_name": "LossScaleOptimizer", "config": {"inner_optimizer": adam(HALVING)}},
    ],
)
def test_the_forms_that_keras_saves(source):
    assert read_config(source).trainer == "keras"
    assert from_config(source)(30) == 0.5**30


def test_a_plain_rate_is_constant():
    assert_rates(from_config(adam(0.001)), [0.001] * 3)


def test_accumulation_counts_micro_batches():
    with pytest.warns(ScheduleWarning, match="4 times as fast"):
        schedule = from_config(adam(HALVING, gradient_accumulation_steps=4))
    assert_rates(schedule, [0.5**3, 0.5**7, 0.5**11])


def test_warmup_steps_alone_does_nothing():
    with pytest.warns(ScheduleWarning, match="set warmup_target"):
        schedule = from_config(serialised("CosineDecay", decay_steps=2, warmup_steps=5))
    assert_rates(schedule, [1, 0.5, 0, 0])


@pytest.mark.parametrize(
    ("config", "total", "message"),
    [
        (serialised("PolynomialDecay", decay_steps=10, cycle=True), None, "pass total"),
        (serialised("PolynomialDecay", decay_steps=1, cycle=True), 10**9, "over 20,000 cycles"),
        (serialised("PiecewiseConstantDecay", boundaries=[2, 1], values=[1] * 3), None, "in order"),
        (serialised("CosineDecayRestarts", first_decay_steps=5, t_mul=0.5), None, "t_mul=0.5"),
        (serialised("CosineDecay", decay_steps=5, warmup=2), None, "config.warmup=2"),
        (serialised("CosineDecay"), None, "config.decay_steps is missing"),
        (adam(serialised("Noam")), None, "'Noam' is unknown"),
        ({**HALVING, "module": "mine"}, None, "not Keras's"),
        (adam(0.1, decay=1e-4), None, "Keras 2"),
    ],
)
def test_what_cannot_be_imported_is_an_error(config, total, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(config, total=total)
