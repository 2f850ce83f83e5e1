"""trainer_job.py FOLDER MODE: `attach` on two processes, under DDP or DeepSpeed.

It makes a whole run, resumes that, and takes over a stock one. Then it reports unlike metrics.
"""

import sys
import warnings

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import lrsched
from tests.trainers.jobs import report
from tests.trainers.tiny_trainer import tiny_arguments, tiny_data, tiny_model

warnings.simplefilter("error", lrsched.ScheduleWarning)
folder, mode = sys.argv[1:]
torch.distributed.init_process_group("gloo")

ADAM = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
SECTIONS = {
    "zero2": {"zero_optimization": {"stage": 2}},
    "zero3": {"zero_optimization": {"stage": 3}},
    "its own optimizer": {"zero_optimization": {"stage": 1}, "optimizer": ADAM},
    "its own scheduler": {
        "zero_optimization": {"stage": 1},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2}},
    },
}
AUTO = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}


def run(name, schedule, resume=None, **settings):
    """The share of the peak in each update, and Adam's count."""
    config = None if mode == "ddp" else AUTO | SECTIONS[mode]
    arguments = tiny_arguments(f"{folder}/{name}", deepspeed=config, ddp_backend="gloo", **settings)
    trainer = transformers.Trainer(tiny_model(), arguments, train_dataset=tiny_data(20))
    if schedule:
        lrsched.attach(trainer, schedule)
    applied, counts = {}, []

    def record(optimizer, *_):
        # ZeRO steps each group by itself.
        rates = applied.setdefault(trainer.state.global_step, set())
        rates.update(group["lr"] / 2**-7 for group in optimizer.param_groups)
        counts.extend(int(state["step"]) for state in optimizer.state.values())

    with register_optimizer_step_post_hook(record):
        trainer.train(resume and f"{folder}/{resume}/checkpoint-4")
    assert trainer.accelerator.num_processes == 2
    assert trainer.is_deepspeed_enabled == (mode != "ddp")
    return [rate for rates in applied.values() for rate in rates], max(counts)


wsd = {"type": "wsd", "warmup": "16 samples", "decay": "1 epoch"}
result = {"whole": run("whole", wsd)[0], "resumed": run("resumed", wsd, "whole")[0]}
run("stock", None, lr_scheduler_type="cosine", warmup_steps=2)
result["taken over"], result["adam's count"] = run(
    "ours", {"type": "warmup_cosine", "warmup": 2}, "stock"
)

# One rank sees its metric fall and the other sees it rise, so their mean stays.
optimizer = torch.optim.SGD([torch.ones(1)], 1)
rule, direction = lrsched.Plateau(factor=0.5, patience=0), 2 * torch.distributed.get_rank() - 1
scheduler = lrsched.to_torch(lrsched.constant(1), optimizer, plateau=rule)
result["cuts"] = [scheduler.report(10 + direction * i) or scheduler.next_rate() for i in range(3)]
report(result)
