"""`compare`, on each pair of stock optimizers that the reproduction guide names, and on faults."""

import re

import jax
import numpy as np
import optax
import pytest
import torch
from torch import optim

import lrsched as lr
from lrsched.parity import compare
from lrsched.port import Twin
from tests.conftest import ROOT

S = lr.warmup_cosine(1e-2, 30, 5, start=1e-3)
FROM_ZERO = lr.warmup_cosine(1e-2, 30, 5)
RATE = lr.to_optax(S)
MATRICES = {"tall": np.random.default_rng(0).normal(size=(6, 4)), "wide": np.ones((3, 5))}


def scheduled(kind, schedule=S, **options):
    def make(params):
        optimizer = kind(jax.tree.leaves(params), lr=schedule.peak, **options)
        return optimizer, lr.to_torch(schedule, optimizer)

    return make


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(1), tx)


# torch, Optax, and the cause. "same" where they do not differ.
STOCK = {
    "SGD": (scheduled(optim.SGD, momentum=0.9, nesterov=True), optax.sgd(RATE, 0.9, True), "same"),
    "Adam": (scheduled(optim.Adam), optax.adam(RATE), "same"),
    "Adamax": (scheduled(optim.Adamax), optax.adamax(RATE), "same"),
    "Adadelta": (scheduled(optim.Adadelta), optax.adadelta(RATE), "same"),
    "AdamW": (scheduled(optim.AdamW), optax.adamw(RATE), "weight decay"),
    "AMSGrad": (scheduled(optim.Adam, amsgrad=True), optax.amsgrad(RATE), None),
    "RMSprop": (scheduled(optim.RMSprop), optax.rmsprop(RATE), "first update"),
    "RMSprop with momentum": (
        scheduled(optim.RMSprop, momentum=0.9),
        optax.rmsprop(RATE, 0.99, eps_in_sqrt=False, momentum=0.9),
        "schedule",
    ),
    "Adagrad": (scheduled(optim.Adagrad), optax.adagrad(RATE), "first update"),
    "NAdam": (scheduled(optim.NAdam), optax.nadam(RATE), "first update"),
    "RAdam": (scheduled(optim.RAdam), optax.radam(RATE), None),
    "Adafactor": (scheduled(optim.Adafactor), optax.adafactor(RATE), "first update"),
    "Muon": (scheduled(optim.Muon), optax.contrib.muon(RATE), "weight decay"),
    "clipping": (scheduled(optim.SGD), clipped(optax.sgd(RATE)), None),
}


@pytest.mark.parametrize("name", STOCK)
def test_the_stock_pair_and_the_twin(name):
    make, tx, cause = STOCK[name]
    options = {"weights": MATRICES, "max_norm": 1 if name == "clipping" else None}
    found = compare(make, tx, 30, **options)
    assert ("same" if found.same else found.cause) == cause
    assert (found.largest > 1e-12) is not found.same
    assert ("not known" in str(found)) is (cause is None)
    named = {key: torch.tensor(array, requires_grad=True) for key, array in MATRICES.items()}
    twin = Twin(named, *make(named), max_norm=options["max_norm"])
    assert str(compare(make, twin.tx, 30, **options)).startswith("The same: in 30 updates")


def documented_matches():
    table = (ROOT / "docs/how-to/reproduction.md").read_text().partition("that matches it |")[2]
    return re.findall(r"^\| `(\w+)\((.*?)\)` \|.*\| `(\w+)\((.*?)\)`[^|]*\|$", table, re.MULTILINE)


def test_the_documented_torch_arguments_match(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    matches = documented_matches()
    assert len(matches) == 8
    for theirs, their_options, ours, options in matches:
        make = scheduled(getattr(optim, ours), **eval(f"dict({options})"))
        tx = getattr(optax, theirs)(RATE, **eval(f"dict({their_options})"))
        assert compare(make, tx, 30).same, theirs


def moved(n):
    return lambda k: lr.to_optax(FROM_ZERO)(k + n)


FLOAT32 = optax.warmup_cosine_decay_schedule(0, 1e-2, 5, 30)
LATE_START = lr.to_optax(lr.sequence(lr.constant(1e-3, 1), lr.shift(FROM_ZERO, 1)))
FAULTS = {
    "ahead": (moved(1), {}, 0, "shifted", "runs 1 ahead"),
    "behind, in float32": (lambda k: FLOAT32(k - 2), {}, 1, "shifted", "runs 2 behind"),
    "scaled": (lr.to_optax(FROM_ZERO * 2), {"weight_decay": 0}, 1, "scaled", "is 2 times"),
    "linear": (lr.to_optax(lr.warmup_linear(1e-2, 30, 5)), {}, 6, "shaped", "6 it is 0.0096,"),
    "start": (LATE_START, {}, 0, "first update", "at update 0 it is not 0"),
    "float32": (FLOAT32, {}, 1, "rounding", "float32"),
    "decay behind float32": (FLOAT32, {"weight_decay": 0.1}, 1, "weight decay", "Optax by 0.1 "),
    "decay and beta": (moved(0), {"b2": 0.9, "weight_decay": 1e-4}, 1, "weight decay", "by 0.01 "),
    "mask": (moved(0), {"mask": [True, False, True]}, 1, "weight decay", "weights[1] by 0.01 "),
    "beta": (moved(0), {"b2": 0.95}, 1, None, "not known"),
    "beta and scale": (lr.to_optax(FROM_ZERO * 3), {"b2": 0.95}, 1, None, "not known"),
    "NaN": (lambda k: np.nan * k, {}, 0, None, "not finite"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults(name):
    rate, options, first, cause, words = FAULTS[name]
    tx = optax.adamw(rate, **{"weight_decay": 0.01} | options)
    found = compare(scheduled(optim.AdamW, FROM_ZERO), tx, 30)
    assert (found.first, found.cause) == (first, cause)
    assert words in str(found)
    assert not jax.config.jax_enable_x64


def test_the_gap_and_the_tolerance():
    """torch stands still, and Optax takes a tenth off the weight at each update."""
    tx = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.1))
    found = compare(lambda p: optim.SGD(p, lr=0), tx, 3, weights=[np.ones(1)], tolerance=0.15)
    assert (found.first, found.largest) == (1, pytest.approx(1 - 0.9**3))


HEAD = [np.ones((1, 8)), np.ones(1)]
DECAYED_ADAGRAD = optax.chain(optax.add_decayed_weights(1e-4), optax.adagrad(RATE))


@pytest.mark.parametrize(
    ("make", "tx", "weights", "cause"),
    [
        (scheduled(optim.Adam, FROM_ZERO), optax.lamb(FLOAT32, eps=1e-8), None, None),
        (scheduled(optim.SGD, momentum=0.9), optax.sgd(RATE, 0.8), HEAD, None),
        (scheduled(optim.Adagrad, weight_decay=1e-4), DECAYED_ADAGRAD, None, "first update"),
        (scheduled(optim.Adam), optax.chain(optax.clip(50), optax.adam(RATE)), None, None),
    ],
    ids=["not rounding", "not the rate", "not the decay", "not the same"],
)
def test_look_alikes(make, tx, weights, cause):
    found = compare(make, tx, 30, weights=weights)
    assert (found.same, found.cause) == (False, cause)


def test_clipping_on_one_side_is_not_taken_for_a_rate():
    assert compare(scheduled(optim.SGD), optax.sgd(RATE), 30, max_norm=1).cause == "first update"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((optim.SGD([torch.ones(1)]), optax.sgd(1)), "(?s)make_torch=SGD.*cannot be called"),
        ((lambda params: optim.SGD([torch.ones(1)]), optax.sgd(1)), "parameters that it is given"),
        ((lambda params: None, optax.sgd(1)), "must return a new optimizer"),
        ((optim.SGD, optax.sgd), "tx=.*no Optax transformation"),
        ((optim.SGD, optax.sgd(1), 0), "updates=0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(lr.ScheduleError, match=message):
        compare(*arguments)
