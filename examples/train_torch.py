"""Fit a sine with torch. Stop it at any moment and run it again: it resumes.

python examples/train_torch.py FOLDER
"""

import sys
from pathlib import Path

import torch

import lrsched

checkpoint = Path(sys.argv[1]) / "checkpoint.pt"
checkpoint.parent.mkdir(parents=True, exist_ok=True)
schedule = lrsched.load(Path(__file__).with_name("schedule.yaml"))

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=schedule.peak)
scheduler = lrsched.to_torch(schedule, optimizer)

parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
if checkpoint.exists():
    for name, state in torch.load(checkpoint, weights_only=True).items():
        parts[name].load_state_dict(state)

for k in range(scheduler.position, schedule.total):
    x = torch.randn(64, 1, generator=torch.Generator().manual_seed(k))
    loss = (model(x) - x.sin()).square().mean()
    loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if k % 10 == 0:
        print(f"update {k}: rate {scheduler.last_rate():.6g}, loss {loss.item():.2g}")
    if scheduler.position % 50 == 0:
        partial = checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(checkpoint)
