"""deepspeed_job.py FOLDER: the real engine, two groups, accumulation 2, at each ZeRO stage."""

import sys
import warnings

import deepspeed
import torch

import lrsched
from tests.trainers.jobs import report

warnings.simplefilter("error", lrsched.ScheduleWarning)
SCHEDULE = lrsched.warmup_linear(0.5, total=8, warmup=2, start=0.125)


def build(stage):
    model = torch.nn.Linear(1, 1)
    groups = [{"params": [model.weight], "lr": 0.5}, {"params": [model.bias], "lr": 0.125}]
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD(groups)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    scheduler = lrsched.to_torch(SCHEDULE, optimizer)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )[0]


def weights(engine):
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return [p.item() for p in engine.parameters()]


def train(engine, updates):
    moves = []
    for _ in range(updates):
        before = weights(engine)
        for _ in range(2):
            engine.backward(-engine(torch.ones(1, 1)).sum())
            engine.step()
        moves.append([new - old for new, old in zip(weights(engine), before, strict=True)])
    return moves


deepspeed.init_distributed("gloo")
results = {}
for stage in range(4):
    engine, path = build(stage), f"{sys.argv[1]}/stage-{stage}"
    head = train(engine, 3)
    engine.save_checkpoint(path)
    results[f"{stage} whole"] = head + train(engine, 4)
    engine = build(stage)
    engine.load_checkpoint(path)
    results[f"{stage} resumed"] = head + train(engine, 4)
report(results)
