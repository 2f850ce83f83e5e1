"""accelerate_job.py FOLDER start|resume: accumulation 2, saved after 3 updates, 7 in all."""

import sys
import warnings

import torch
from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler

import lrsched
from tests.trainers.jobs import record_rates, report

warnings.simplefilter("error", lrsched.ScheduleWarning)
folder, mode = sys.argv[1:]
schedule = lrsched.warmup_polynomial(1, total=5, warmup=2, end=0.01, power=0.95)

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.AdamW(model.parameters(), schedule.peak)
applied = record_rates(optimizer)
ours = lrsched.to_torch(schedule, optimizer)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, ours)
if mode == "resume":
    accelerator.load_state(f"{folder}/checkpoint")
while ours.position < 7:
    with accelerator.accumulate(model):
        accelerator.backward(model(torch.ones(1)).sum())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if mode == "start" and ours.position == 3 and accelerator.sync_gradients:
        accelerator.save_state(f"{folder}/checkpoint")
report(
    {
        "applied": applied,
        "processes": accelerator.num_processes,
        "wrapped": isinstance(scheduler, AcceleratedScheduler),
    }
)
