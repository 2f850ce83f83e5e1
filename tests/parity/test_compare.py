"""`compare`, on each pair of stock optimizers that the reproduction guide names, and on faults."""

import itertools

import jax
import numpy as np
import optax
import pytest
import torch
from torch import optim

import lrsched as lr
from lrsched.parity import compare
from lrsched.port import Twin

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


def causes(found):
    return {one.cause for one in found.differences}


# torch, Optax, and all the causes.
STOCK = {
    "SGD": (scheduled(optim.SGD, momentum=0.9, nesterov=True), optax.sgd(RATE, 0.9, True), ""),
    "Adam": (scheduled(optim.Adam), optax.adam(RATE), ""),
    "Adamax": (scheduled(optim.Adamax), optax.adamax(RATE), ""),
    "Adadelta": (scheduled(optim.Adadelta), optax.adadelta(RATE), ""),
    "AdamW": (scheduled(optim.AdamW), optax.adamw(RATE), "weight decay"),
    "AMSGrad": (scheduled(optim.Adam, amsgrad=True), optax.amsgrad(RATE), "bias_correction_nu"),
    "RMSprop": (scheduled(optim.RMSprop), optax.rmsprop(RATE), "decay,eps_in_sqrt"),
    "RMSprop with momentum": (
        scheduled(optim.RMSprop, momentum=0.9),
        optax.rmsprop(RATE, 0.99, eps_in_sqrt=False, momentum=0.9),
        "schedule",
    ),
    "Adagrad": (
        scheduled(optim.Adagrad),
        optax.adagrad(RATE),
        "initial_accumulator_value,eps_outside_root,eps",
    ),
    "NAdam": (scheduled(optim.NAdam), optax.nadam(RATE), "momentum_decay"),
    "RAdam": (scheduled(optim.RAdam), optax.radam(RATE), "eps,eps_before_correction"),
    "Adafactor": (scheduled(optim.Adafactor), optax.adafactor(RATE), "rule,clipping,sign"),
    "Muon": (
        scheduled(optim.Muon),
        optax.contrib.muon(RATE),
        "weight decay,eps,iterates_in,lacks_bias_correction",
    ),
    "clipping": (scheduled(optim.SGD), clipped(optax.sgd(RATE)), ""),
}


@pytest.mark.parametrize("name", STOCK)
def test_the_stock_pair_and_the_twin(name):
    make, tx, expected = STOCK[name]
    options = {"weights": MATRICES, "max_norm": 1 if name == "clipping" else None}
    found = compare(make, tx, 30, **options)
    assert causes(found) == set(filter(None, expected.split(",")))
    assert found.same == (found.first is None) == (not expected)
    assert (found.largest > 1e-12) is bool(expected or name == "clipping")
    named = {key: torch.tensor(array, requires_grad=True) for key, array in MATRICES.items()}
    twin = Twin(named, *make(named), max_norm=options["max_norm"])
    found = compare(make, twin.tx, 30, **options)
    assert str(found).startswith("The same: in 30 updates")
    assert (found.largest <= 1e-12, found.unread) == (True, None)


@pytest.mark.parametrize(
    ("make", "tx"),
    [
        (scheduled(optim.NAdam, momentum_decay=1e9), optax.nadam(RATE)),
        (scheduled(optim.RAdam, eps=0), optax.radam(RATE, eps=0)),
        (
            scheduled(optim.Adagrad, initial_accumulator_value=0.1 + 1e-7, eps=0),
            optax.adagrad(RATE),
        ),
        (
            lambda params: optim.RMSprop(params, 1e-2, 0.9, momentum=0.9),
            optax.rmsprop(1e-2, eps_in_sqrt=False, momentum=0.9),
        ),
        (
            scheduled(optim.SGD, S * 2, momentum=0.9),
            optax.chain(optax.scale(2), optax.sgd(RATE, 0.9)),
        ),
        (scheduled(optim.Adam), optax.MultiSteps(optax.adam(RATE), 4)),
    ],
    ids=["NAdam", "RAdam", "Adagrad", "RMSprop at a constant rate", "a factor", "MultiSteps"],
)
def test_other_ways_to_write_the_same(make, tx, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)  # Or NAdam keeps a product in float32.
    found = compare(make, tx, 30)
    assert (found.same, found.unread) == (True, None)


def moved(n):
    return lambda k: lr.to_optax(FROM_ZERO)(k + n)


FLOAT32 = optax.warmup_cosine_decay_schedule(0, 1e-2, 5, 30)
LATE_START = lr.to_optax(lr.sequence(lr.constant(1e-3, 1), lr.shift(FROM_ZERO, 1)))
ADAMW = scheduled(optim.AdamW, FROM_ZERO)
NORM = optax.clip_by_global_norm(1)


def adamw(rate=FLOAT32, clip=NORM, **options):
    rule = optax.adamw(rate, **{"weight_decay": 0.01} | options)
    return optax.chain(clip, rule) if clip else rule


COUPLED = optax.chain(NORM, optax.add_decayed_weights(0.01), optax.adam(FLOAT32))
# The faulty port, then each cause with torch's value and Optax's, and words of the explanation.
FAULTS = {
    "ahead": (adamw(moved(1)), [("shifted", 0, 0.002)], "runs 1 ahead"),
    "behind": (adamw(lambda k: FLOAT32(k - 2)), [("shifted", 0.002, 0)], "runs 2 behind"),
    "scaled": (adamw(lr.to_optax(FROM_ZERO * 2)), [("scaled", 0.002, 0.004)], "is 2 times"),
    "linear": (
        adamw(lr.to_optax(lr.warmup_linear(1e-2, 30, 5))),
        [("shaped", FROM_ZERO(6), 0.0096)],
        "update 6 it is 0.0096,",
    ),
    "start": (adamw(LATE_START), [("first update", 0, 0.001)], "only at first"),
    "decay": (
        adamw(weight_decay=1e-4),
        [("weight decay", 0.01, 1e-4)],
        "by 0.01 times the rate, and Optax by 0.0001 times it",
    ),
    "mask": (adamw(mask=[True, False, True]), [("weight decay", 0.01, 0)], "for weights[1]."),
    "coupled decay": (
        COUPLED,
        [("weight decay", *itertools.permutations(["scale_by_adam", "add_decayed_weights"]))],
        "scale_by_adam comes before add_decayed_weights in torch",
    ),
    "eps": (adamw(eps=1e-6), [("eps", 1e-8, 1e-6)], "1e-08 in torch and 1e-06 in Optax"),
    "eps_root": (adamw(eps_root=1e-8), [("eps_root", None, 1e-8)], "eps_root of scale_by_adam"),
    "b1": (adamw(b1=0.95), [("b1", 0.9, 0.95)], "b1 of"),
    "b2": (adamw(b2=0.95), [("b2", 0.999, 0.95)], "b2 of"),
    "Nesterov": (adamw(nesterov=True), [("nesterov", None, True)], "nesterov of"),
    "bf16": (adamw(mu_dtype="bfloat16"), [("mu_dtype", None, "bfloat16")], "mu_dtype of"),
    "no clipping": (
        adamw(clip=None),
        [("clipping", "clip_by_global_norm(max_norm=1.0)", None)],
        "Only torch has",
    ),
    "another norm": (adamw(clip=optax.clip_by_global_norm(2)), [("clipping", 1, 2)], "max_norm"),
    "clipping by value": (
        adamw(clip=optax.clip(1)),
        [("clipping", "clip_by_global_norm(max_norm=1.0)", "clip(max_delta=1)")],
        "only Optax clip(max_delta=1)",
    ),
    "clipping too late": (
        optax.chain(
            optax.scale_by_adam(), NORM, optax.add_decayed_weights(0.01), optax.sgd(FLOAT32)
        ),
        [("clipping", *itertools.permutations(["clip_by_global_norm", "scale_by_adam"]))],
        "clip_by_global_norm comes before scale_by_adam in torch",
    ),
    "a norm for each part": (
        optax.partition({0: adamw(), 1: adamw()}, [0, 1, 0]),
        [("clipping", ["weights[1]"], []), ("clipping", ["weights[0]", "weights[2]"], [])],
        "also_covers",
    ),
    "frozen": (
        adamw(clip=optax.chain(NORM, optax.masked(optax.set_to_zero(), [False, True, False]))),
        [("rule", None, "set_to_zero()")],
        "for weights[1].",
    ),
    "three at once": (
        adamw(lambda k: 3 * FLOAT32(k + 1), b2=0.95, weight_decay=0.1),
        [
            ("scaled", 0, 0.006),
            ("shifted", 0, 0.006),
            ("weight decay", 0.01, 0.1),
            ("b2", 0.999, 0.95),
        ],
        "is 3 times",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults(name):
    tx, expected, words = FAULTS[name]
    found = compare(ADAMW, tx, 30, max_norm=1)
    assert len(found.differences) == len(expected), found
    for one, (cause, *values) in zip(found.differences, expected, strict=True):
        close = [pytest.approx(x) if isinstance(x, float) else x for x in values]
        assert [one.cause, one.in_torch, one.in_optax] == [cause, *close]
    assert words in str(found)
    assert (found.same, found.cause, found.largest > 1e-9) == (False, expected[0][0], True)
    assert not jax.config.jax_enable_x64


def test_a_correct_port_passes_and_no_tolerance_hides_a_fault():
    assert compare(ADAMW, adamw(), 30, max_norm=1).same
    assert compare(ADAMW, adamw(clip=None), 30).largest <= 1e-12
    assert compare(ADAMW, adamw(lambda k: FLOAT32(k).astype("float32")), 30, max_norm=1).same
    assert compare(ADAMW, adamw(eps=1e-6), 30, max_norm=1, tolerance=0.1).cause == "eps"


def test_frozen_weights_and_their_order_come_from_the_model():
    def make(params):
        assert list(params) == ["weight", "bias"]
        return optim.Adam(params.values(), 1e-2)

    layer = torch.nn.Linear(3, 2)
    layer.bias.requires_grad_(False)
    weights, adam = dict(layer.named_parameters()), optax.adam(1e-2, mu_dtype="float32")
    assert causes(compare(make, adam, 9, weights=weights)) == {"frozen"}
    frozen = optax.selective_transform(adam, freeze_mask={"weight": False, "bias": True})
    assert compare(make, frozen, 9, weights=weights).same


def test_torchs_millionth_in_the_norm_is_no_difference():
    assert compare(scheduled(OwnAdamW, FROM_ZERO), adamw(), 30, max_norm=1).same
    assert compare(ADAMW, adamw(weight_decay=0.01001), 30, max_norm=1).cause == "weight decay"
    tx = clipped(optax.rmsprop(1e-2, eps_in_sqrt=False, momentum=0.9))
    assert compare(lambda p: optim.RMSprop(p, 1e-2, 0.9, momentum=0.9), tx, 30, max_norm=1).same


def test_a_stock_scheduler_is_read():
    def make(params):
        optimizer = optim.Adam(params, lr=1e-2)
        return optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)

    assert compare(make, optax.adam(optax.cosine_decay_schedule(1e-2, 30)), 30).same
    assert compare(make, optax.adam(optax.cosine_decay_schedule(1e-2, 29)), 30).cause == "shaped"


def test_muon_in_the_layout_of_flax():
    layout = {
        "to_tree": lambda named: {name: array.T for name, array in named.items()},
        "from_tree": lambda tree: {name: array.T for name, array in tree.items()},
    }
    named = {key: torch.tensor(array, requires_grad=True) for key, array in MATRICES.items()}
    make = scheduled(optim.Muon)
    assert compare(make, Twin(named, *make(named), **layout).tx, 30, weights=named, **layout).same


def test_an_optimizer_from_optax_is_read():
    def make(params):
        twin = Twin.from_optax(params, optax.lion(RATE))
        return twin.optimizer, twin.scheduler

    assert compare(make, optax.lion(RATE), 30, weights=MATRICES).same
    assert causes(compare(make, optax.lion(RATE, b1=0.95), 30, weights=MATRICES)) == {"b1"}


class OwnAdamW(optim.AdamW):
    """No subclass is read."""


@pytest.mark.parametrize(
    ("tx", "expected", "words"),
    [
        (adamw(clip=None), set(), "The same"),
        (adamw(moved(1), None), {"shifted"}, "runs 1 ahead"),
        (adamw(lr.to_optax(FROM_ZERO * 2), None), {"scaled"}, "is 2 times"),
        (adamw(lr.to_optax(lr.warmup_linear(1e-2, 30, 5)), None), {"shaped"}, "another curve"),
        (adamw(clip=None, mask=[True, False, True]), {"weight decay"}, "Optax by 0 times"),
        (adamw(clip=None, b2=0.9, weight_decay=0.1), {"weight decay"}, "Optax by 0.1 times"),
        (adamw(clip=None, b2=0.95), set(), "not known.\nThe two were only run, and not read"),
        (adamw(), set(), "because there is no twin of tests.parity.test_compare.OwnAdamW."),
        (adamw(lambda k: np.nan * k), set(), "gap is nan"),
    ],
)
def test_what_running_shows_of_an_optimizer_that_cannot_be_read(tx, expected, words):
    found = compare(scheduled(OwnAdamW, FROM_ZERO), tx, 30)
    assert (causes(found), found.same) == (expected, words == "The same")
    assert words in str(found)


def test_the_gap_and_the_tolerance():
    """torch stands still, and Optax takes a tenth off the weight at each update."""
    tx = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.1))
    found = compare(lambda p: optim.SGD(p, lr=0), tx, 3, weights=[np.ones(1)], tolerance=0.15)
    assert (found.first, found.largest) == (1, pytest.approx(1 - 0.9**3))


@pytest.mark.parametrize(
    ("make", "tx", "weights"),
    [
        (scheduled(optim.Adam, FROM_ZERO), optax.lamb(FLOAT32, eps=1e-8), None),
        (scheduled(optim.SGD, momentum=0.9), optax.sgd(RATE, 0.8), [np.ones((1, 8)), np.ones(1)]),
        (
            scheduled(optim.Adagrad, weight_decay=1e-4),
            optax.chain(optax.add_decayed_weights(1e-4), optax.adagrad(RATE)),
            None,
        ),
        (scheduled(optim.SGD), clipped(optax.sgd(RATE)), None),
    ],
    ids=["not the same", "not the rate", "not the decay", "clipping is no rate"],
)
def test_look_alikes_where_optax_cannot_be_read(make, tx, weights):
    found = compare(make, optax.chain(optax.zero_nans(), tx), 30, weights=weights)
    assert (found.same, found.cause) == (False, None)
    assert "the step zero_nans" in found.unread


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
