"""How far the weights of torch's and Optax's optimizers part, each with its own defaults."""

import numpy as np
import optax
import torch
from torch import optim

import lrsched
from lrsched.parity import compare
from lrsched.port import Twin

SCHEDULE = lrsched.warmup_cosine(1e-2, total=200, warmup=20, start=1e-3)
RATE = lrsched.to_optax(SCHEDULE)
MATRICES = list(map(np.random.default_rng(0).standard_normal, [(12, 8), (6, 10)]))


def row(kind, tx, max_norm=None, **options):
    def make(params):
        optimizer = kind(params, lr=SCHEDULE.peak, **options)
        return optimizer, lrsched.to_torch(SCHEDULE, optimizer)

    gap = compare(make, tx, weights=MATRICES, max_norm=max_norm).largest
    named = {str(i): torch.tensor(one, requires_grad=True) for i, one in enumerate(MATRICES)}
    return f"{gap:.1e} | {type(Twin.from_optax(named, tx).optimizer).__name__}"


def main():
    clipped = optax.chain(optax.clip_by_global_norm(1), optax.sgd(RATE))
    rows = {
        "SGD": row(optim.SGD, optax.sgd(RATE, 0.9, nesterov=True), momentum=0.9, nesterov=True),
        "Adam": row(optim.Adam, optax.adam(RATE)),
        "Adamax": row(optim.Adamax, optax.adamax(RATE)),
        "Adadelta": row(optim.Adadelta, optax.adadelta(RATE)),
        "AdamW": row(optim.AdamW, optax.adamw(RATE)),
        "AMSGrad": row(optim.Adam, optax.amsgrad(RATE), amsgrad=True),
        "NAdam": row(optim.NAdam, optax.nadam(RATE)),
        "RAdam": row(optim.RAdam, optax.radam(RATE)),
        "RMSprop": row(optim.RMSprop, optax.rmsprop(RATE)),
        "RMSprop with momentum": row(
            optim.RMSprop, optax.rmsprop(RATE, momentum=0.9), momentum=0.9
        ),
        "Adagrad": row(optim.Adagrad, optax.adagrad(RATE)),
        "Adafactor": row(optim.Adafactor, optax.adafactor(RATE)),
        "Muon": row(optim.Muon, optax.contrib.muon(RATE)),
        "Clipping by norm": row(optim.SGD, clipped, max_norm=1),
    }
    print("| Optimizer | Largest gap | From Twin.from_optax |\n|---|---|---|")
    for name, cells in rows.items():
        print(f"| {name} | {cells} |")
