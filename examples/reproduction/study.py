"""One transformer and one schedule file, trained in torch, in JAX, and partly in each.

Run it with: python examples/reproduction/study.py
"""

import sys
from pathlib import Path

import in_flax
import in_torch
import jax
import numpy as np
import torch

import lrsched
from lrsched.backends.optax import seek

jax.config.update("jax_enable_x64", True)
SCHEDULE = lrsched.load(Path(__file__).with_name("schedule.yaml"))
# Each sequence counts up from a random start, in a random stride.
starts, strides = np.random.default_rng(0).integers(in_torch.TOKENS, size=(2, 200, 16, 1))
BATCHES = (starts + strides * np.arange(in_torch.LENGTH + 1)) % in_torch.TOKENS


def weights_after(go, back, off_by=0):
    """The updates from `go` up to `back` are made in JAX, and the rest in torch."""
    torch.manual_seed(0)
    model = in_torch.Transformer().double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=SCHEDULE.peak)
    scheduler = lrsched.to_torch(SCHEDULE, optimizer)
    layout = {"to_tree": in_flax.to_tree, "from_tree": in_flax.from_tree}
    twin = lrsched.port.Twin(
        model.named_parameters(), optimizer, scheduler, max_norm=in_torch.MAX_NORM, **layout
    )
    in_torch.train(model, optimizer, scheduler, BATCHES[:go])
    if go < back:
        params, opt_state = twin.to_jax()
        opt_state = seek(opt_state, go + off_by)
        twin.to_torch(*in_flax.train(twin.tx, params, opt_state, BATCHES[go:back]))
    in_torch.train(model, optimizer, scheduler, BATCHES[back:])
    return torch.nn.utils.parameters_to_vector(model.parameters())


reference = weights_after(0, 0)
runs = {"JAX": (0, 200), "torch, JAX, torch": (70, 130)}
# A comparison that cannot fail shows nothing, so one run has a common porting mistake.
runs["schedule off by one"] = (70, 130, 1)
gaps = [(weights_after(*run) - reference).abs().max().item() for run in runs.values()]
print("Largest gap to the weights of the torch run:")
for name, gap in zip(runs, gaps, strict=True):
    print(f"  {name:<22}{gap:.1e}")
sys.exit(0 if gaps[0] <= 1e-12 and gaps[1] <= 1e-12 < gaps[2] else 1)
