"""Muon for the hidden matrix and AdamW for the rest, under one scheduler. It resumes if stopped.

python examples/train_muon.py FOLDER
"""

import sys
from pathlib import Path

import torch
from torch.nn import Linear, Sequential, Tanh

import lrsched

TOTAL = 300
checkpoint = Path(sys.argv[1]) / "checkpoint.pt"
checkpoint.parent.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
model = Sequential(Linear(1, 32), Tanh(), Linear(32, 32), Tanh(), Linear(32, 1))
hidden = model[2].weight
muon = torch.optim.Muon([hidden], lr=0.02, weight_decay=0.1)
adamw = torch.optim.AdamW([p for p in model.parameters() if p is not hidden], 5e-3, weight_decay=0)

plan = {
    "lr": lambda peak: lrsched.wsd(peak, TOTAL, warmup=15, decay=60, shape="1-sqrt"),
    "momentum": lrsched.ramp(0.85, 0.95, 100),  # Only Muon has this setting.
    "weight_decay": lrsched.ramp(0.1, 0, TOTAL),  # AdamW was built with 0, and keeps it.
}
scheduler = lrsched.to_torch(plan, [muon, adamw])

parts = {"model": model, "muon": muon, "adamw": adamw, "scheduler": scheduler}
if checkpoint.exists():
    for name, state in torch.load(checkpoint, weights_only=True).items():
        parts[name].load_state_dict(state)

for k in range(scheduler.position, TOTAL):
    x = torch.randn(64, 1, generator=torch.Generator().manual_seed(k))
    loss = (model(x) - x.sin()).square().mean()
    loss.backward()
    muon.step()
    adamw.step()
    scheduler.step()
    model.zero_grad()
    if k % 10 == 0:
        print(f"update {k}: rate {scheduler.last_rate():.6g}, loss {loss.item():.2g}")
    if scheduler.position % 50 == 0:
        partial = checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(checkpoint)
