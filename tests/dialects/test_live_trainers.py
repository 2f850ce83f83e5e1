"""Seeded random configs, against the trainers' own schedulers stepped in their loops' order."""

import random
from types import SimpleNamespace

import pytest

from tests.dialects.support import assert_run, quietly

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
CONFIGS = 400


def seeded():
    return (random.Random(seed) for seed in range(CONFIGS))


def some(rng, **options):
    """Each option is left to its default now and then."""
    return {key: value for key, value in options.items() if rng.random() < 0.7}


def adam(*rates):
    import torch

    groups = [{"params": [torch.nn.Parameter(torch.zeros(1))], "lr": rate} for rate in rates]
    return torch.optim.Adam(groups)


def megatron_flags(rng):
    batch = rng.choice([1, 4, 12])
    unit, size = rng.choice([("iters", 1), ("samples", batch)])
    length = rng.randint(4 * size, 80 * size)
    end = rng.choice([length, rng.randint(2, 2 * length)])
    flags = {
        "lr": 1e-3,
        "global_batch_size": batch,
        f"train_{unit}": length,
        f"lr_decay_{unit}": end,
        f"lr_wsd_decay_{unit}": rng.choice([0, end, rng.randint(1, end), 2 * end]),
        "lr_decay_style": rng.choice(
            ["constant", "linear", "cosine", "inverse-square-root", "WSD"]
        ),
        "lr_wsd_decay_style": rng.choice(["exponential", "linear", "cosine", "minus_sqrt"]),
        "min_lr": rng.choice([0.0, 1e-5, 4e-4]),
        "lr_warmup_init": rng.choice([0.0, 2e-5]),
        "weight_decay_incr_style": rng.choice(["linear", "cosine"]),
        "start_weight_decay": 0.01,
        "end_weight_decay": 0.2,
    }
    if rng.random() < 0.4:
        flags["lr_warmup_fraction"] = rng.choice([0.0, 0.001, 0.07, 0.29, 0.5])
    else:
        flags[f"lr_warmup_{unit}"] = rng.choice([0, rng.randrange(end)])
    if unit == "samples" and batch > 1 and rng.random() < 0.5:
        flags["rampup_batch_size"] = [2, rng.choice([1, 2]), rng.randint(1, 2 * length)]
    return flags


def megatron_run(flags):
    """The package has the scheduler and the batch ramp; the flags are converted here."""
    from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    batch = flags["global_batch_size"]
    unit, size = ("iters", batch) if "train_iters" in flags else ("samples", 1)
    samples, end = flags[f"train_{unit}"] * size, flags[f"lr_decay_{unit}"] * size
    batches = []
    if rampup := flags.get("rampup_batch_size"):
        ramp = RampupBatchsizeNumMicroBatchesCalculator(batch, 1, 1, False, 1, *rampup)
        while sum(batches) <= min(rampup[2], samples):
            ramp.update(sum(batches), consistency_check=False)
            batches.append(ramp.get_current_global_batch_size())
    batches += [batch] * ((samples - sum(batches)) // batch)
    group = {}
    scheduler = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[group]),
        init_lr=flags["lr_warmup_init"],
        max_lr=flags["lr"],
        min_lr=flags["min_lr"],
        lr_warmup_steps=flags.get(f"lr_warmup_{unit}", 0) * size
        + flags.get("lr_warmup_fraction", 0) * end,
        lr_decay_steps=end,
        lr_decay_style=flags["lr_decay_style"],
        start_wd=flags["start_weight_decay"],
        end_wd=flags["end_weight_decay"],
        wd_incr_steps=samples,
        wd_incr_style=flags["weight_decay_incr_style"],
        wsd_decay_steps=flags[f"lr_wsd_decay_{unit}"] * size,
        lr_wsd_decay_style=flags["lr_wsd_decay_style"],
    )
    for size in batches:
        yield dict(group)
        scheduler.step(size)


def test_megatron():
    for rng in seeded():
        flags = megatron_flags(rng)
        applied = list(megatron_run(flags))
        total = len(applied) if "rampup_batch_size" in flags else None
        for key in ("lr", "weight_decay"):
            schedule = quietly(flags, total=total, hyperparam=key)
            assert_run(schedule, [g[key] for g in applied], note=flags)


def deepspeed_scheduler(rng):
    warmup = {
        "warmup_num_steps": rng.choice([1, 2, 3, rng.randint(1, 70)]),
        **some(rng, warmup_type=rng.choice(["log", "linear"])),
    }
    ends = some(
        rng,
        warmup_min_lr=rng.choice([1e-5, 5e-3]),
        warmup_max_lr=rng.choice([2e-3, [1e-3, 4e-3]]),
    )
    length = {"total_num_steps": rng.randint(1, 70)}
    cycle = {
        "cycle_min_lr": 1e-4,
        "cycle_max_lr": rng.choice([2e-3, [1e-3, 4e-3]]),
        "cycle_first_step_size": rng.randint(1, 25),
    }
    cycle |= some(
        rng,
        cycle_second_step_size=rng.randint(0, 25),
        cycle_first_stair_count=rng.choice([0, 1, 3, 7, 40]),
        cycle_second_stair_count=rng.choice([0, 1, 4, 40]),
        decay_step_size=rng.choice([0, 1, 7]),
        decay_lr_rate=rng.choice([0.0, 0.3]),
        decay_mom_rate=rng.choice([0.0, 0.001]),
        cycle_momentum=rng.random() < 0.8,
        cycle_min_mom=0.7,
        cycle_max_mom=0.95,
    )
    range_test = some(
        rng,
        lr_range_test_min_lr=rng.choice([2e-3, [1e-3, 4e-3]]),
        lr_range_test_step_size=rng.randint(1, 20),
        lr_range_test_step_rate=rng.choice([0.0, 0.5, 3.0]),
        lr_range_test_staircase=True,
    )
    ratios = some(rng, warmup_min_ratio=0.1, cos_min_ratio=rng.choice([0.0, 0.2]))
    return rng.choice(
        [
            ("WarmupLR", warmup | ends),
            ("WarmupDecayLR", warmup | ends | length),
            ("WarmupCosineLR", warmup | length | ratios),
            ("OneCycle", cycle),
            ("OneCycle", cycle),
            ("LRRangeTest", range_test),
        ]
    )


def test_deepspeed():
    from deepspeed.runtime import lr_schedules

    for rng in seeded():
        name, params = deepspeed_scheduler(rng)
        config = {"scheduler": {"type": name, "params": params}}
        optimizer, total = adam(1e-3, 4e-3), rng.randint(3, 80)
        scheduler = getattr(lr_schedules, name)(optimizer, **params)
        applied = []
        for _ in range(total):
            applied.append([(group["lr"], *group["betas"]) for group in optimizer.param_groups])
            scheduler.step()
        for group, base in enumerate([1e-3, 4e-3]):
            for i, key in enumerate(["lr", "beta1", "beta2"] if name == "OneCycle" else ["lr"]):
                schedule = quietly(config, total=total, base_lr=base, hyperparam=key)
                assert_run(schedule, [row[group][i] for row in applied], note=(config, key))


def test_torchtitan():
    from torchtitan.components.optim import LRSchedulersContainer

    for rng in seeded():
        total, optimizer = rng.randint(1, 80), adam(3e-4)
        options = some(
            rng,
            warmup_steps=rng.choice([0, 1, 2, rng.randint(0, 90)]),
            total_steps=rng.randint(1, 100),
            decay_ratio=rng.choice([0.0, 0.125, 0.25, 0.5, 1.0, rng.random()]),
            decay_type=rng.choice(["linear", "sqrt", "cosine"]),
            min_lr_factor=rng.choice([0.1, 1.0]),
        )
        recipe = LRSchedulersContainer.Config(**options)
        scheduler = recipe.build(optimizers=[optimizer], training_steps=total)
        applied = []
        for _ in range(total):
            applied.append(optimizer.param_groups[0]["lr"])
            scheduler.step()
        config = {"optimizer": {"lr": 3e-4}, "lr_scheduler": options, "training": {"steps": total}}
        assert_run(quietly(config), applied, note=config)


def olmo_scheduler(rng, length, nested=False):
    from olmo_core.optim import scheduler as olmo

    def steps():
        return rng.randint(1, max(length * 2 // 3, 1))

    def end():
        return rng.choice([{"end_lr": 2e-5}, {"end_lr_fraction": rng.choice([0.3, 1.0])}])

    def shape():
        return olmo.ComposableSchedulerStageType(rng.choice(["linear", "cosine"]))

    def stage():
        start = rng.choice([{}, {"start_lr": 0.0}, {"start_lr_fraction": 0.5}])
        return olmo.ComposableSchedulerStage(duration=steps(), shape=shape(), **start, **end())

    def override():
        decay = olmo.OverrideDecay(start=steps(), duration=steps(), shape=shape(), **end())
        return rng.choice([None, decay])

    def periods():
        lengths = [length // 3 + 4, rng.randint(3, 9), steps() + 2]
        own = some(rng, period_lr_multipliers=[1.0, 0.5, 2.0], decay_min_lr=1e-9)
        fall = rng.choice([{"decay": 3}, {"decay_fraction": 0.4}])
        return olmo.WSDS(period_lengths=lengths, warmup=rng.randint(0, 1), **fall, **own)

    warmup = rng.choice([{"warmup": steps()}, {"warmup_fraction": rng.choice([0.25, 0.5])}])
    warmup |= some(rng, warmup_min_lr=1e-10)
    decay = rng.choice([{"decay": steps(), "decay_fraction": None}, {"decay_fraction": 0.25}])
    decay |= {"decay_min_lr": 1e-9}
    floor = some(rng, alpha_f=0.3)
    horizon = floor | some(rng, t_max=rng.randint(1, 2 * length))
    kinds = [
        olmo.ConstantScheduler,
        lambda: olmo.ConstantWithWarmup(**warmup),
        lambda: olmo.LinearWithWarmup(**warmup, **horizon),
        lambda: olmo.CosWithWarmup(**warmup, **horizon),
        lambda: olmo.CosWithWarmup(warmup=0, **horizon),
        lambda: olmo.HalfCosWithWarmup(**warmup, **horizon),
        lambda: olmo.InvSqrtWithWarmup(**warmup, **floor),
        lambda: olmo.WSD(**warmup, **decay),
        lambda: olmo.PowerLR(**warmup, **decay, **some(rng, b=-0.3)),
        lambda: olmo.CosWithWarmupAndLinearDecay(**warmup, **decay, **horizon),
        lambda: olmo.ExponentialScheduler(**some(rng, lr_min=1e-6)),
        lambda: olmo.ComposableScheduler(stages=[stage(), stage()], override_decay=override()),
        periods,
    ]
    if nested or rng.random() < 0.8:
        return rng.choice(kinds)()
    first = rng.randint(8, length - 8)
    children = [olmo.CosWithWarmup(**warmup), olmo_scheduler(rng, length - first, nested=True)]
    return olmo.SequentialScheduler(
        schedulers=children, schedulers_max=[first], override_decay=override()
    )


def test_olmo_core():
    from olmo_core.optim.scheduler import SchedulerUnits

    for rng in seeded():
        total, batch = rng.randint(16, 80), 64
        units, unit = (rng.choice(["steps", "tokens"]) for _ in range(2))
        scheduler = olmo_scheduler(rng, total * batch if units == "tokens" else total)
        scheduler.units = SchedulerUnits(units)
        duration = {"value": total * batch if unit == "tokens" else total, "unit": unit}
        config = {
            "data_loader": {"global_batch_size": batch},
            "train_module": {"optim": {"lr": 1e-3}, "scheduler": scheduler.as_config_dict()},
            "trainer": {"max_duration": duration},
        }
        group, applied = {"lr": 1e-3}, []
        trainer = SimpleNamespace(max_steps=total, max_tokens=total * batch)
        for step in range(1, total + 1):
            trainer.global_step, trainer.global_train_tokens_seen = step, step * batch
            applied.append(scheduler.set_lr(group, trainer))
        assert_run(quietly(config), applied, note=config)
