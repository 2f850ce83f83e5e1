"""swapped_job.py FOLDER STAGE start|resume: the optimizer that steps is not the scheduler's own.

With a ZeRO stage, Accelerate swaps in DeepSpeed's CPU Adam to offload. With "none", the job makes
the same swap itself. It saves after 3 updates, of 7 in all.
"""

import sys
import warnings

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch.optim.optimizer import register_optimizer_step_post_hook

import lrsched
from tests.trainers.jobs import report

warnings.simplefilter("error", lrsched.ScheduleWarning)
folder, stage, mode = sys.argv[1:]

model = torch.nn.Linear(4, 4)
groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 0.5}]
optimizer = torch.optim.AdamW(groups)
ours = lrsched.to_torch(lrsched.warmup_linear(1, 8), optimizer)
if stage == "none":
    accelerator = Accelerator(cpu=True)
    optimizer = torch.optim.Adam(optimizer.param_groups)
else:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": int(stage), "offload_optimizer": {"device": "cpu"}},
    }
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config),
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")],
    )
model, optimizer, scheduler = accelerator.prepare(model, optimizer, ours)
assert accelerator.num_processes == 2

applied, stepping = [[], []], set()


def record(inner, *_):
    stepping.add(type(inner).__name__)
    for group in inner.param_groups:
        if group["params"]:
            base = group["initial_lr"]
            applied[base != 1].append(group["lr"] / base)


register_optimizer_step_post_hook(record)
if mode == "resume":
    accelerator.load_state(f"{folder}/checkpoint")
for k in range(ours.position, 7):
    accelerator.backward(model(torch.ones(1, 4)).sum())
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if k == 2:
        accelerator.save_state(f"{folder}/checkpoint")
report({"applied": applied, "by": "".join(stepping), "saved": ours.state_dict()["position"]})
