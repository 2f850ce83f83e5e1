"""steered_job.py FOLDER MICRO_BATCHES: resume a steered, sharded run with Orbax, and save it."""

import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import lrsched
from lrsched.backends import optax as backend
from tests.trainers.jobs import report

warnings.simplefilter("error", lrsched.ScheduleWarning)
warnings.filterwarnings("error", ".*donated buffers")
schedule = lrsched.warmup_cosine(0.3, total=9, warmup=2, start=0.1)
rule = lrsched.Plateau(factor=0.3, patience=2)
tx = optax.MultiSteps(backend.steered(optax.adamw, schedule, b2=0.95), 2)
mesh = Mesh(np.array(jax.devices()), ("data",))
run = {"weights": (weights := jnp.linspace(1, 2, 16)), "opt_state": tx.init(weights)}
places = jax.tree.map(lambda x: NamedSharding(mesh, P("data") if x.ndim else P()), run)
run = jax.tree.map(lambda x, place: jax.device_put(np.asarray(x), place), run, places)


@functools.partial(jax.jit, donate_argnums=0, out_shardings=(places, None))
def step(run):
    weights, opt_state = run["weights"], run["opt_state"]
    moves, opt_state = tx.update(jnp.sin(weights), opt_state, weights)
    # The weights fall, so this metric never improves.
    reported = functools.partial(backend.report, rule, metric=-weights.mean() + 9)
    opt_state = jax.lax.cond(tx.has_updated(opt_state), reported, lambda same: same, opt_state)
    run = {"weights": optax.apply_updates(weights, moves), "opt_state": opt_state}
    return run, backend.last_rate(schedule, opt_state)


manager, rates = ocp.CheckpointManager(f"{sys.argv[1]}/orbax"), []
if (latest := manager.latest_step()) is not None:
    template = jax.tree.map(ocp.utils.to_shape_dtype_struct, run)
    items = {"run": ocp.args.StandardRestore(template), "schedule": ocp.args.JsonRestore()}
    saved = manager.restore(latest, args=ocp.args.Composite(**items))
    run = saved.run
    run["opt_state"] = backend.load_state_dict(schedule, run["opt_state"], saved.schedule)
for _ in range(int(sys.argv[2])):
    run, rate = step(run)
    rates.append(float(rate))
state = backend.state_dict(schedule, run["opt_state"])
items = {"run": ocp.args.StandardSave(run), "schedule": ocp.args.JsonSave(state)}
manager.save((latest or 0) + len(rates), args=ocp.args.Composite(**items))
manager.close()
shards = len(run["weights"].addressable_shards)
report({"rates": rates, "weights": run["weights"].tolist(), "shards": shards})
