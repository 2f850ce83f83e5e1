"""Fit a sine with Optax. Stop it at any moment and run it again: it resumes.

python examples/train_jax.py FOLDER
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lrsched
from lrsched.backends.optax import last_rate, load_state_dict, position, state_dict

checkpoint = Path(sys.argv[1]) / "checkpoint.npz"
checkpoint.parent.mkdir(parents=True, exist_ok=True)
schedule = lrsched.load(Path(__file__).with_name("schedule.yaml"))

inner, outer = jax.random.normal(jax.random.key(0), (2, 1, 32))
params = {"inner": inner, "bias": jnp.zeros(32), "outer": outer.T / 32}
tx = optax.adamw(lrsched.to_optax(schedule))
opt_state = tx.init(params)

if checkpoint.exists():
    with np.load(checkpoint) as saved:
        structure = jax.tree.structure((params, opt_state))
        params, opt_state = structure.unflatten(
            saved[f"arr_{i}"] for i in range(structure.num_leaves)
        )
        opt_state = load_state_dict(schedule, opt_state, json.loads(str(saved["schedule"])))


def loss_of(params, x):
    return jnp.mean(
        (jnp.tanh(x @ params["inner"] + params["bias"]) @ params["outer"] - jnp.sin(x)) ** 2
    )


@jax.jit
def update(params, opt_state, k):
    loss, grads = jax.value_and_grad(loss_of)(params, jax.random.normal(jax.random.key(k), (64, 1)))
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


for k in range(position(opt_state), schedule.total):
    params, opt_state, loss = update(params, opt_state, k)
    if k % 10 == 0:
        print(f"update {k}: rate {last_rate(schedule, opt_state):.6g}, loss {loss:.2g}")
    if (k + 1) % 50 == 0:
        partial = checkpoint.with_suffix(".partial.npz")
        state = json.dumps(state_dict(schedule, opt_state))
        np.savez(partial, *jax.tree.leaves((params, opt_state)), schedule=state)
        partial.replace(checkpoint)
