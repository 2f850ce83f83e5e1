"""chain_job.py FOLDER: the saved optimizers in it, under DDP and FSDP2 and with a resume."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lrsched
from tests.trainers.jobs import report


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 3)).double()


def build(file, kind):
    model = new_model()
    if kind == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    steppers = lrsched.port.load_optimizer(file, model.named_parameters())
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model, *steppers


def train(model, optimizer, scheduler, rows):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.arange(8.0).double().view(2, 4)[rows]).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return torch.cat([getattr(w, "full_tensor", w.detach)().ravel() for w in model.parameters()])


def state_of(model, optimizer, scheduler):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "scheduler": scheduler}


def gap(file, kind):
    """From a run on one process to a parallel one that is resumed halfway."""
    alone, own, folder = build(file, None), [dist.get_rank()], file.with_suffix(f".{kind}")
    expected = [train(*alone, [0, 1]) for _ in range(2)][-1]
    try:
        train(*(run := build(file, kind)), own)
    except lrsched.ScheduleError as error:
        return str(error)
    dcp.save(state_of(*run), checkpoint_id=folder)
    dcp.load(state := state_of(*(run := build(file, kind))), checkpoint_id=folder)
    set_state_dict(*run[:2], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return (train(*run, own) - expected).abs().max().item()


if __name__ == "__main__":
    warnings.simplefilter("error", lrsched.ScheduleWarning)
    dist.init_process_group("gloo")
    files = sorted(Path(sys.argv[1]).glob("*.optimizer"))
    report({f"{file.stem} {kind}": gap(file, kind) for file in files for kind in ("ddp", "fsdp2")})
