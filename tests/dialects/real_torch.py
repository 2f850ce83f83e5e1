"""Real torch optimizers and schedulers, and random configs for them."""

import warnings

import torch
from torch.optim import lr_scheduler

from lrsched import ScheduleWarning


def optimizer(*rates, kind=torch.optim.SGD, **options):
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in rates]
    return kind(groups, lr=rates[0], **options)


def build(config, optimizer):
    options = {key: value for key, value in config.items() if key != "type"}
    if "schedulers" in options:
        options["schedulers"] = [build(member, optimizer) for member in options["schedulers"]]
    return getattr(lr_scheduler, config["type"])(optimizer=optimizer, **options)


def applied(scheduler, updates, group=0, key="lr"):
    """The setting that each update finds in the optimizer."""
    optimizer, values = scheduler.optimizer, []
    for k in range(updates):
        if k:
            optimizer.step()
            scheduler.step()
        value = optimizer.param_groups[group][key]
        values.append(float(value[0] if key == "betas" else value))
    return values


def quietly(function, *args, **kwargs):
    """For random configs, where quirks are expected. Each warning has a test of its own."""
    with warnings.catch_warnings(action="ignore", category=ScheduleWarning):
        return function(*args, **kwargs)


def random_leaf(rng):
    steps, gamma, floor = rng.randint(1, 25), rng.uniform(0.5, 1), rng.choice([0, 0, 1e-3])
    options = {
        "StepLR": {"step_size": steps, "gamma": gamma},
        "MultiStepLR": {"milestones": rng.choices(range(30), k=rng.randint(0, 4)), "gamma": gamma},
        "ConstantLR": {"factor": gamma, "total_iters": steps - 1},
        "LinearLR": {
            "start_factor": rng.uniform(0.01, 1),
            "end_factor": rng.choice([1.0, 0.0, gamma]),
            "total_iters": steps,
        },
        "ExponentialLR": {"gamma": gamma},
        "PolynomialLR": {"total_iters": steps, "power": rng.choice([0, 0.5, 1.0, 2.0])},
        "CosineAnnealingLR": {"T_max": steps, "eta_min": floor},
        "CosineAnnealingWarmRestarts": {
            "T_0": steps,
            "T_mult": rng.randint(1, 3),
            "eta_min": floor,
        },
    }
    name = rng.choice([*options, "CosineAnnealingLR"])
    return {"type": name, **options[name]}


def random_tree(rng, depth=2):
    if depth == 0 or rng.random() < 0.25:
        return random_leaf(rng)
    count = rng.randint(1, 3)
    if rng.random() < 0.5:
        members = [random_tree(rng, depth - 1) for _ in range(count)]
        return {"type": "ChainedScheduler", "schedulers": members}
    # torch can only start with a nested scheduler; it cannot hand over to one.
    members = [random_tree(rng, depth - 1), *(random_leaf(rng) for _ in range(count - 1))]
    milestones = sorted(rng.choice([0, 1, 2, *range(40)]) for _ in range(count - 1))
    return {"type": "SequentialLR", "schedulers": members, "milestones": milestones}


def random_cycle(rng):
    momentum = {"base_momentum": rng.uniform(0.5, 0.8), "max_momentum": rng.uniform(0.7, 0.99)}
    if rng.random() < 0.5:
        return {
            "type": "CyclicLR",
            "base_lr": rng.choice([0, 0.01, 0.2]),
            "max_lr": 0.1,
            "step_size_up": rng.choice([rng.randint(1, 12), 2.5, 10 / 3]),
            "step_size_down": rng.choice([None, rng.randint(1, 12), 4.25]),
            **rng.choice(
                [
                    {},
                    {"mode": "triangular2"},
                    {"mode": "exp_range", "gamma": rng.choice([0.97, 0.5, 0.0])},
                ]
            ),
            **momentum,
        }
    return {
        "type": "OneCycleLR",
        "max_lr": 0.1,
        "total_steps": rng.randint(2, 80),
        "pct_start": rng.choice([0.3, 0.0, 1.0, 0.011, 0.29, rng.random()]),
        "anneal_strategy": rng.choice(["cos", "linear"]),
        "div_factor": rng.choice([25.0, 3]),
        "final_div_factor": rng.choice([1e4, 2]),
        "three_phase": rng.random() < 0.5,
        **momentum,
    }
