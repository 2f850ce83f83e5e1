"""Compile every case for the target named, and print the optimised programs as JSON.

It needs that target's compiler on the path. test_compilers.py starts it without a network.
"""

import json
import os
import sys
from pathlib import Path

# Before libtpu can load: without the first, it would ask a cloud's metadata server for the others.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    JAX_PLATFORMS="cpu",
)

import jax
import numpy as np
import optax
import torch
from jax.experimental.topologies import get_topology_desc

import lrsched
from tests.compilers.cases import cases


def topology(target):
    if target == "v5e":
        return get_topology_desc("v5e:2x2", "tpu")
    card = Path(__file__).with_name("h100.txtpb").read_text()
    return get_topology_desc("", "cuda", target_config=card, topology="1x1x1")


def main(target):
    sharding = jax.sharding.SingleDeviceSharding(topology(target).devices[0])

    def compiled(function, *arguments):
        def placed(x):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.jit(function).lower(*jax.tree.map(placed, arguments)).compile().as_text()

    weights = {str(i): np.zeros((1024, 1024 + i), np.float32) for i in range(4)}

    def step(tx):
        return compiled(tx.update, weights, jax.eval_shape(tx.init, weights), weights)

    found = {
        group: {name: compiled(lrsched.to_optax(s), np.int32(0)) for name, s in schedules.items()}
        for group, schedules in cases().items()
    }
    cosine = lrsched.warmup_cosine(3e-4, 100_000, 2_000)
    theirs = optax.warmup_cosine_decay_schedule(0, 3e-4, 2_000, 100_000)
    found["Optax's own warm-up and cosine"] = {"optax": compiled(theirs, np.int32(0))}
    named = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    optimizer = torch.optim.AdamW(named.values(), lr=cosine.peak)
    adamw = {
        "ours": optax.adamw(lrsched.to_optax(cosine)),
        "Optax": optax.adamw(theirs),
        "twin": lrsched.port.Twin(named, optimizer, lrsched.to_torch(cosine, optimizer)).tx,
    }
    print(json.dumps([found, {name: step(tx) for name, tx in adamw.items()}]))


if __name__ == "__main__":
    main(sys.argv[1])
