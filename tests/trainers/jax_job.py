"""jax_job.py FOLDER start|resume [steered]: 3 updates on sharded weights, and Orbax."""

import os
import sys
import warnings

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import lrsched
from lrsched.backends import optax as backend
from tests.trainers.jobs import report

warnings.simplefilter("error", lrsched.ScheduleWarning)
schedule = lrsched.warmup_cosine(0.3, total=9, warmup=2, start=0.1)
tx = optax.sgd(lrsched.to_optax(schedule))  # Before JAX starts, on purpose.
if steered := "steered" in sys.argv:
    tx = backend.steered(optax.sgd, schedule)

if (processes := int(os.environ["WORLD_SIZE"])) > 1:
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address,
        processes,
        int(os.environ["RANK"]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
mesh = Mesh(np.array(jax.devices()), ("data",))
zeros = jax.jit(lambda: jax.numpy.zeros(4), out_shardings=NamedSharding(mesh, P("data")))()
opt_state = jax.jit(tx.init, out_shardings=NamedSharding(mesh, P()))(zeros)


@jax.jit
def update(weights, opt_state):
    moves, opt_state = tx.update(weights * 0 - 1, opt_state, weights)
    return optax.apply_updates(weights, moves), opt_state, moves.max()


manager = ocp.CheckpointManager(f"{sys.argv[1]}/orbax")
weights, applied = zeros, []
if sys.argv[2] == "resume":
    template = jax.tree.map(
        ocp.utils.to_shape_dtype_struct, {"weights": weights, "opt_state": opt_state}
    )
    items = ocp.args.Composite(
        arrays=ocp.args.StandardRestore(template), schedule=ocp.args.JsonRestore()
    )
    saved = manager.restore(manager.latest_step(), args=items)
    weights = saved.arrays["weights"]
    opt_state = backend.load_state_dict(schedule, saved.arrays["opt_state"], saved.schedule)
for _ in range(3):
    weights, opt_state, rate = update(weights, opt_state)
    applied.append(float(rate))
    if steered:
        # One process sees its metric fall and the other sees it rise, so their mean stays.
        metric = 10 + backend.position(opt_state) * (1 if jax.process_index() else -1)
        opt_state = backend.report(lrsched.Plateau(factor=0.3, patience=1), opt_state, metric)
items = ocp.args.Composite(
    arrays=ocp.args.StandardSave({"weights": weights, "opt_state": opt_state}),
    schedule=ocp.args.JsonSave(backend.state_dict(schedule, opt_state)),
)
manager.save(backend.position(opt_state), args=items)
manager.close()
report(
    {
        "applied": applied,
        "devices": jax.device_count(),
        "weight": float(jax.jit(jax.numpy.max)(weights)),
    }
)
