"""restart_job.py FOLDER BLOCKED: goes on from twins' files, with one framework blocked."""

import pickle
import sys
import warnings
from pathlib import Path

folder, blocked = Path(sys.argv[1]), sys.argv[2]
sys.modules[blocked] = None

import lrsched  # noqa: E402

warnings.simplefilter("error", lrsched.ScheduleWarning)
for file in sorted(folder.glob("*.json")):
    if blocked == "torch":
        import jax
        import optax

        jax.config.update("jax_enable_x64", True)
        params, leaves = pickle.loads(file.with_suffix(".jax").read_bytes())
        tx = lrsched.port.load_tx(file)
        opt_state = jax.tree.unflatten(jax.tree.structure(tx.init(params)), leaves)
        for _ in range(3):
            updates, opt_state = jax.jit(tx.update)(params, opt_state, params)
            params = optax.apply_updates(params, updates)
    else:
        import torch

        params, *states = torch.load(file.with_suffix(".pt"))
        steppers = lrsched.port.load_optimizer(file, params)
        for one, state in zip(steppers, states, strict=True):
            one.load_state_dict(state)
        for _ in range(3):
            for weight in params.values():
                weight.grad = weight.detach().clone()
            for one in steppers:
                one.step()
    result = {name: weight.tolist() for name, weight in params.items()}
    file.with_suffix(".result").write_bytes(pickle.dumps(result))
