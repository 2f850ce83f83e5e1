"""How far the weights of torch's and Optax's optimizers part, each with its own defaults."""

import numpy as np
import optax
from torch import optim

import lrsched
from lrsched.parity import compare

SCHEDULE = lrsched.warmup_cosine(1e-2, total=200, warmup=20, start=1e-3)
RATE = lrsched.to_optax(SCHEDULE)
MATRICES = list(map(np.random.default_rng(0).standard_normal, [(12, 8), (6, 10)]))


def gap(kind, tx, max_norm=None, **options):
    def make(params):
        optimizer = kind(params, lr=SCHEDULE.peak, **options)
        return optimizer, lrsched.to_torch(SCHEDULE, optimizer)

    return compare(make, tx, weights=MATRICES, max_norm=max_norm).largest


def main():
    clipped = optax.chain(optax.clip_by_global_norm(1), optax.sgd(RATE))
    gaps = {
        "SGD": gap(optim.SGD, optax.sgd(RATE, 0.9, nesterov=True), momentum=0.9, nesterov=True),
        "Adam": gap(optim.Adam, optax.adam(RATE)),
        "Adamax": gap(optim.Adamax, optax.adamax(RATE)),
        "Adadelta": gap(optim.Adadelta, optax.adadelta(RATE)),
        "AdamW": gap(optim.AdamW, optax.adamw(RATE)),
        "AMSGrad": gap(optim.Adam, optax.amsgrad(RATE), amsgrad=True),
        "NAdam": gap(optim.NAdam, optax.nadam(RATE)),
        "RAdam": gap(optim.RAdam, optax.radam(RATE)),
        "RMSprop": gap(optim.RMSprop, optax.rmsprop(RATE)),
        "RMSprop with momentum": gap(
            optim.RMSprop, optax.rmsprop(RATE, momentum=0.9), momentum=0.9
        ),
        "Adagrad": gap(optim.Adagrad, optax.adagrad(RATE)),
        "Adafactor": gap(optim.Adafactor, optax.adafactor(RATE)),
        "Muon": gap(optim.Muon, optax.contrib.muon(RATE)),
        "Clipping by norm": gap(optim.SGD, clipped, max_norm=1),
    }
    print("| Optimizer | Largest gap |\n|---|---|")
    for name, largest in gaps.items():
        print(f"| {name} | {largest:.1e} |")
