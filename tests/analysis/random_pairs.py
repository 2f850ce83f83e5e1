"""Seeded pairs of schedules, most of them nearly equal, and what a look at every update finds."""

import random
from fractions import Fraction

import numpy as np

import lrsched as lr
from lrsched import shapes
from lrsched.ir import nodes

SHAPES = ["linear", "cosine", "1-sqrt", shapes.Polynomial(2.5), shapes.Tanh(-6, 3)]


def random_schedule(rng, length, depth=2):
    def steps(least=2):
        return round(least * max(length / least, 1) ** rng.random())

    def inner():
        return random_schedule(rng, length, depth - 1)

    def level():
        return rng.choice([0.0, 1.0, rng.random(), rng.random()])

    leaves = [
        lambda: lr.ramp(level(), rng.random(), rng.randint(1, length), rng.choice(SHAPES)),
        lambda: lr.wsd(1, length, steps() // 2, decay=steps() // 2, shape=rng.choice(SHAPES)),
        lambda: lr.warmup_cosine(rng.random(), length, steps(), end="10%"),
        lambda: lr.inverse_sqrt(1, steps()),
        lambda: lr.exponential(1, 0.5, steps(length // 50)),
        lambda: lr.step_decay(1, every := steps(), 0.5 ** (every / length)),
        lambda: lr.cyclic(1, steps(), steps(), level(), gain=rng.choice([1, 0.999])),
        lambda: lr.cosine_restarts(1, steps(), rng.choice([1, 1, 2]), end=level() / 2),
        lambda: lr.repeat(nodes.Table([level() for _ in range(rng.randint(2, 9))])),
    ]
    joins = [
        lambda: inner() * inner(),
        lambda: inner() + inner(),
        lambda: lr.minimum(inner(), inner()),
        lambda: lr.maximum(inner(), rng.random() / 2),
        lambda: lr.switch(inner(), rng.randrange(length), inner()),
        lambda: lr.repeat(inner(), period=steps()),
        lambda: nodes.Clock(inner(), Fraction(rng.randint(5, 20), 10), stair=steps()),
    ]
    return rng.choice(joins if depth and rng.random() < 0.6 else leaves)()


def random_pair(seed, length):
    rng = random.Random(seed)
    a = random_schedule(rng, length)
    rates, at = a.values(range(length)), rng.randrange(length)
    drift = 1 + Fraction(rng.choice([-1, 1]), rng.randint(length // 4, length))
    return rng.choice(
        [
            lambda: (a, random_schedule(rng, length)),
            lambda: (a, lr.minimum(a, float(np.quantile(rates, 0.999)))),
            lambda: (a, lr.maximum(a, float(np.quantile(rates, 0.001)))),
            lambda: (a, lr.cooldown(a, at, length - at)),
            lambda: (a, lr.switch(a, at, lr.sequence(lr.constant(2, 1), lr.shift(a, at + 1)))),
            lambda: (a, lr.shift(a, rng.randint(1, 3))),
            lambda: (a, a * 0.5 + a * 0.5),
            lambda: (nodes.Clock(a, stair=10), nodes.Clock(a, drift, stair=10)),
        ]
    )()


def first_by_brute_force(ours, theirs, tolerance=1e-12):
    differs = abs(ours - theirs) > np.maximum(tolerance * np.maximum(ours, theirs), 1e-300)
    return int(differs.argmax()) if differs.any() else None
