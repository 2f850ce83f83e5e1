import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from lrsched import ScheduleError, from_callable


def test_each_update_is_asked_once_and_the_last_rate_holds():
    asked = []
    schedule = from_callable(lambda k: asked.append(k) or k / 10, total=3)
    assert asked == [0, 1, 2]
    assert [schedule(k) for k in range(5)] == [0, 0.1, 0.2, 0.2, 0.2]
    assert schedule.total == 3


@pytest.mark.parametrize("kind", [np.float32, torch.tensor, jnp.asarray])
def test_any_library_may_give_the_number(kind):
    assert from_callable(lambda k: kind(k / 4), total=3)(2) == 0.5


@pytest.mark.parametrize(
    "function",
    [
        # Compiled in the ordinary way, these stairs come one update late.
        optax.exponential_decay(1e-3, 41, 0.9, staircase=True),
        optax.warmup_cosine_decay_schedule(0, 1e-3, 50, 400, 1e-5),
        optax.polynomial_schedule(1e-3, 0, 0.5, 300),
    ],
)
def test_an_optax_schedule_keeps_every_bit(function):
    schedule = from_callable(function, total=500)
    assert [schedule(k) for k in range(500)] == [float(function(k)) for k in range(500)]


def test_a_long_optax_schedule_takes_few_calls():
    cosine, calls = optax.cosine_decay_schedule(1e-3, 200_000), itertools.count()

    def counted(k):
        next(calls)
        return cosine(k)

    assert from_callable(counted, total=200_000)(100_000) == pytest.approx(5e-4)
    assert next(calls) < 100


def test_jax_code_that_cannot_be_compiled_is_called_for_each_update():
    branching = from_callable(lambda k: jnp.asarray(1.0 if k < 200 else 0.5), total=300)
    assert (branching(199), branching(200)) == (1.0, 0.5)
    eager_only = from_callable(lambda k: jnp.asarray(float(type(k) is int)), total=300)
    assert eager_only(299) == 1.0


@pytest.mark.parametrize(
    ("function", "total", "message"),
    [
        (3, 5, "cannot be called"),
        (abs, 0, "total=0"),
        (abs, 10**9, "over the limit"),
        (lambda k: 1 / (2 - k), 5, r"fn\(2\) raised ZeroDivisionError"),
        (lambda k: 2 - k, 5, r"fn\(3\)=-1 is negative"),
        (lambda k: float("nan"), 5, r"fn\(0\)=nan"),
        (lambda k: [0.1, 0.2], 5, "not a number"),
        (lambda k: jnp.sqrt(280.0 - k), 300, r"fn\(281\)=.*nan"),
    ],
)
def test_refusals(function, total, message):
    with pytest.raises(ScheduleError, match=message):
        from_callable(function, total)
