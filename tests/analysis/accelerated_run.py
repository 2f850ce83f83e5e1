"""One of two Accelerate processes. Each writes a TensorBoard log of each stock schedule."""

import sys

import torch
import transformers
from accelerate import Accelerator
from torch.utils.tensorboard import SummaryWriter

if __name__ == "__main__":
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    for name in ("linear", "cosine"):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        scheduler = transformers.get_scheduler(name, optimizer, 10, 100)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        with SummaryWriter(f"{sys.argv[1]}/{name}/{accelerator.process_index}") as writer:
            for step in range(100):
                accelerator.backward(model(torch.ones(2)).sum())
                writer.add_scalar("train/lr", optimizer.param_groups[0]["lr"], step)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    accelerator.end_training()
