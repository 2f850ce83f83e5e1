"""The run in PyTorch."""

import problem
import torch
from checkpoint import Checkpoint

import lrsched


def train(schedule, until, resume=None):
    start = resume.weights if resume else problem.initial_weights()
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in start.items()}
    optimizer = torch.optim.AdamW(
        weights.values(),
        lr=schedule.peak,
        betas=(problem.BETA1, problem.BETA2),
        eps=problem.EPS,
        weight_decay=problem.WEIGHT_DECAY,
    )
    scheduler = lrsched.to_torch(schedule, optimizer)
    if resume:
        for name, weight in weights.items():
            optimizer.state[weight] = {
                "step": torch.tensor(float(resume.adam_steps)),
                "exp_avg": torch.tensor(resume.first_moments[name]),
                "exp_avg_sq": torch.tensor(resume.second_moments[name]),
            }
        scheduler.load_state_dict(resume.schedule_state)

    for update in range(scheduler.position, until):
        x, y = map(torch.from_numpy, problem.batch(update))
        optimizer.zero_grad()
        problem.loss(weights, x, y, torch.tanh).backward()
        optimizer.step()
        scheduler.step()

    adam = {name: optimizer.state[weight] for name, weight in weights.items()}
    return Checkpoint(
        weights={name: weight.detach().numpy() for name, weight in weights.items()},
        first_moments={name: state["exp_avg"].numpy() for name, state in adam.items()},
        second_moments={name: state["exp_avg_sq"].numpy() for name, state in adam.items()},
        adam_steps=int(adam["w1"]["step"]),
        schedule_state=scheduler.state_dict(),
    )
