"""How the files beside this one were made, with commit 45318d0 on the path. Never run it again."""

import json
import pickle
import warnings
from pathlib import Path

import torch

import lrsched

FOLDER = Path(__file__).parent
S = lrsched.warmup_linear(1, 100, 20)


def run(events, schedule=S, rates=(1.0, 0.25), **options):
    """In `events`, "u" is an update and "c" a call of the scheduler."""
    groups = [
        {"params": [torch.zeros(1, dtype=torch.float64, requires_grad=True)], "lr": rate}
        for rate in rates
    ]
    groups[0]["weight_decay"] = 0.5
    optimizer = torch.optim.SGD(groups)
    scheduler = lrsched.to_torch(schedule, optimizer, **options)
    for event in events:
        (optimizer if event == "u" else scheduler).step()
    return optimizer, scheduler


def detached():
    optimizer, scheduler = run("uc" * 10)
    scheduler.detach()
    return optimizer, scheduler


def restored_alone():
    optimizer, scheduler = run("")
    optimizer.load_state_dict(run("uc" * 10)[0].state_dict())
    return optimizer, scheduler


warnings.simplefilter("ignore", lrsched.ScheduleWarning)
RUNS = {
    "running": run("uc" * 10),
    "mid-update": run("uc" * 10 + "u"),
    "fresh": run(""),
    "before the first update": run("ccc"),
    "lagging": run("uuc" * 10 + "uu"),
    "counting calls": run("uuc" * 10, clock="calls"),
    "scale": run("uc" * 10, rates=(1.0, 1.0), scale=[1, 0.25]),
    "list": run("uc" * 10, [S, 0.25 * S]),
    "function": run("uc" * 10, lambda base: base * S),
    "mapping": run("uc" * 10, {"lr": S, "weight_decay": lrsched.ramp(0.5, 0, 40)}),
    "tensor": run("uc" * 10, rates=[torch.tensor(x, dtype=torch.float64) for x in (1, 0.25)]),
    "detached": detached(),
    "restored alone": restored_alone(),
}
states = {name: scheduler.state_dict() for name, (_, scheduler) in RUNS.items()}
(FOLDER / "states.json").write_text(json.dumps(states, indent=2) + "\n")
(FOLDER / "schedulers.pickle").write_bytes(pickle.dumps(RUNS))

files = ("nodes.json", "shapes.yaml", "recipe.yaml")
schedules = {name: lrsched.load(FOLDER.parent / "version-1" / name) for name in files}
(FOLDER / "schedules.pickle").write_bytes(pickle.dumps(schedules))
(FOLDER / "optax.pickle").write_bytes(pickle.dumps(lrsched.to_optax(S, precision="table")))
