"""sharded_job.py FOLDER: DDP and FSDP2, whole and resumed from a distributed checkpoint."""

import itertools
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lrsched
from tests.trainers.jobs import report

warnings.simplefilter("error", lrsched.ScheduleWarning)
SCHEDULE = lrsched.warmup_linear(0.1, total=8, warmup=2, start=0.02)


def build(kind, make):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    if kind == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    groups = [{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.01}]
    return (model if kind == "fsdp2" else torch.nn.parallel.DistributedDataParallel(model)), make(
        groups
    )


def train(model, optimizer, scheduler, updates):
    applied = []
    hook = optimizer.register_step_pre_hook(
        lambda o, *_: applied.append([g["lr"] for g in o.param_groups])
    )
    for _ in range(updates):
        model(torch.full((2, 4), 1.0 + dist.get_rank())).square().mean().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    hook.remove()
    return applied


def weights(model):
    return [
        (p.full_tensor() if hasattr(p, "full_tensor") else p).tolist() for p in model.parameters()
    ]


def load(model, optimizer, path, **more):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    state |= more
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


dist.init_process_group("gloo")
results = {}
for kind, make in itertools.product(("ddp", "fsdp2"), (torch.optim.AdamW, torch.optim.SGD)):
    path = f"{sys.argv[1]}/{kind}-{make.__name__}"
    model, optimizer = build(kind, make)
    scheduler = lrsched.to_torch(SCHEDULE, optimizer)
    runs = {"whole": (train(model, optimizer, scheduler, 8), weights(model))}

    model, optimizer = build(kind, make)
    scheduler = lrsched.to_torch(SCHEDULE, optimizer)
    head = train(model, optimizer, scheduler, 5)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved | {"scheduler": scheduler}, checkpoint_id=path)
    runs["went on"] = head + train(model, optimizer, scheduler, 3), weights(model)

    model, optimizer = build(kind, make)
    scheduler = lrsched.to_torch(SCHEDULE, optimizer)
    load(model, optimizer, path, scheduler=scheduler)
    runs["built first"] = head + train(model, optimizer, scheduler, 3), weights(model)

    model, optimizer = build(kind, make)
    load(model, optimizer, path)
    scheduler = lrsched.to_torch(SCHEDULE, optimizer)
    dcp.load({"scheduler": scheduler}, checkpoint_id=path)
    runs["built last"] = head + train(model, optimizer, scheduler, 3), weights(model)

    model, optimizer = build(kind, make)
    stock = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: SCHEDULE(k) / SCHEDULE.peak)
    head, stock_path = train(model, optimizer, stock, 5), f"{path}-stock"
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved | {"scheduler": stock}, checkpoint_id=stock_path)
    for name, position in {"unplaced": None, "misplaced": 3, "taken over": 5}.items():
        model, optimizer = build(kind, make)
        scheduler = lrsched.to_torch(SCHEDULE, optimizer, position=position)
        load(model, optimizer, stock_path)
        try:
            runs[name] = head + train(model, optimizer, scheduler, 3)
        except lrsched.ScheduleError as error:
            runs[name] = str(error)
    results[path] = runs
report(results)
