"""What the recordings do not show: other layouts, defaults, refusals and warnings.

Expected rates are worked out from each trainer's formula, on numbers that make that easy.
"""

import pytest

from lrsched import ScheduleError, ScheduleWarning, constant, from_config, to_dict
from tests.dialects.support import assert_rates, assert_run, quietly

COSINE = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
STEP_BATCHES = {"step_batch_size_schedule": "0:1 2:2", "seq_length": 1, "global_batch_size": None}


def nanotron(**options):
    options = {"learning_rate": 4, "lr_warmup_style": "linear", "min_decay_lr": 0} | options
    return {"optimizer": {"learning_rate_scheduler": options}, "tokens": {"train_steps": 4}}


def megatron(**flags):
    return {"lr": 4, "train_iters": 4, "global_batch_size": 2, "lr_decay_style": "linear"} | flags


def by_samples(**flags):
    return megatron(**{"train_iters": None, "train_samples": 8} | flags)


def torchtune(**settings):
    scheduler = {"_component_": COSINE, "num_warmup_steps": 0}
    optimizer = {"_component_": "torch.optim.AdamW", "lr": 4}
    usual = {"optimizer": optimizer, "lr_scheduler": scheduler, "epochs": 1}
    return usual | {"max_steps_per_epoch": 4} | settings


def deepspeed(name, optimizer=None, **params):
    optimizer = {"type": "AdamW", "params": {"lr": 4}} | (optimizer or {})
    scheduler = {"type": name, "params": params}
    return {"train_batch_size": "auto", "optimizer": optimizer, "scheduler": scheduler}


def one_cycle(optimizer=None, **params):
    usual = {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2}
    return deepspeed("OneCycle", optimizer, **usual | params)


def warmup_lr(optimizer=None, name="WarmupLR", **params):
    return deepspeed(name, optimizer, **{"warmup_num_steps": 2, "warmup_type": "linear"} | params)


def torchtitan(**options):
    options = {"warmup_steps": 0} | options
    return {"optimizer": {"lr": 4}, "lr_scheduler": options, "training": {"steps": 4}}


def maxtext(**keys):
    return {"learning_rate": 4, "steps": 3, "learning_rate_final_fraction": 0} | keys


def levanter(steps=4, **options):
    usual = {"learning_rate": 4, "lr_schedule": "linear", "min_lr_ratio": 0}
    return {"optimizer": usual | options, "trainer": {"num_train_steps": steps}}


def olmo(kind="linear_with_warmup", batch=None, trainer=None, **options):
    usual = {"warmup": 0, "alpha_f": 0} if kind == "linear_with_warmup" else {}
    return {
        "train_module": {"optim": {"lr": 4}, "scheduler": {"type": kind} | usual | options},
        "data_loader": {"global_batch_size": batch},
        "trainer": {"max_duration": steps(4)} | (trainer or {}),
    }


def steps(value):
    return {"value": value, "unit": "steps"}


def tokens(value):
    return {"value": value, "unit": "tokens"}


def power(**options):
    return levanter(lr_schedule={"type": "power", "batch_size": 1, "b": -1} | options)


def past_the_decay(**trainer):
    """Batches of 3 tokens overshoot a decay that ends at 8."""
    trainer = {"max_duration": tokens(8)} | trainer
    return olmo("wsd", 3, trainer, units="tokens", warmup=0, decay=4)


AUTO = warmup_lr(
    {"params": {"lr": "auto"}},
    "WarmupDecayLR",
    warmup_min_lr="auto",
    warmup_max_lr="auto",
    total_num_steps="auto",
)
TITAN_OPTIM = {"lr_scheduler": {"warmup_steps": 0}, "optimizer": {"optimizers": [{"lr": 4}]}}
UNCYCLED = {"cycle_momentum": False}
STAGE = {"duration": 2, "end_lr": 0}


@pytest.mark.parametrize(
    ("config", "options", "rates"),
    [
        (nanotron()["optimizer"]["learning_rate_scheduler"], {"total": 4}, [0, 3, 2, 1]),
        ({"MODEL_ARGS": {"--lr": 4, "--train-iters": 4}}, {}, [4, 3, 2, 1]),
        (megatron(min_lr=2, use_mup=True), {"base_lr": 2}, [2, 1.75, 1.5, 1.25]),
        (megatron(min_lr=2, decoupled_lr=6), {"base_lr": 6}, [6, 5, 4, 3]),
        (megatron(weight_decay=3), {"hyperparam": "weight_decay"}, [3, 3, 3, 3]),
        (by_samples(train_samples=9, lr=9), {}, [9, 7, 5, 3]),
        (torchtune(), {"total": 2}, [4, 2]),
        (torchtune(max_steps_per_epoch=None), {"total": 2}, [4, 2]),
        (torchtune(epochs="${missing}"), {"total": 2}, [4, 2]),
        (torchtune(lr_scheduler=None), {}, [4, 4, 4, 4]),
        (AUTO, {"total": 6, "base_lr": 4}, [0, 0, 2, 4, 3, 2]),
        (warmup_lr(name="WarmupCosineLR", total_num_steps=4), {"total": 3}, [0, 0, 2]),
        (deepspeed("StepLR", step_size=2, gamma=0.5), {"total": 4}, [4, 4, 2, 2]),
        (one_cycle(**UNCYCLED), {"total": 2, "hyperparam": "beta2"}, [0.999, 0.999]),
        (one_cycle({"type": "Lion"}, **UNCYCLED), {"total": 1, "hyperparam": "beta2"}, [0.99]),
        ({"optim": TITAN_OPTIM, "training": {"steps": 4}}, {}, [4, 3, 2, 1]),
        (torchtitan(lr_min=0.5), {}, [4, 3.5, 3, 2.5]),
        (maxtext(steps=-1, learning_rate_schedule_steps=3), {}, [4, 2, 0]),
        (maxtext(steps=None, cosine_learning_rate_final_fraction=None), {"total": 3}, [4, 2, 0]),
        (
            {"learning_rate": 4, "steps": 2, "cosine_learning_rate_final_fraction": 0},
            {},
            [4, 2],
        ),
        ("python -m maxtext.train configs/base.yml steps=3 learning_rate=10", {}, [10, 5.5, 1]),
        (levanter(8, cycle_length=2), {"base_lr": 2}, [2, 1, 2, 1, 2, 1, 2, 1]),
        (olmo(trainer={"max_duration": None}), {"total": 4}, [3, 2, 1, 0]),
        (olmo(trainer={"max_duration": tokens(40)}), {"total": 4}, [3, 2, 1, 0]),
        (olmo(trainer={"hard_stop": steps(2)}), {}, [3, 2]),
        (olmo(batch=10, trainer={"hard_stop": tokens(25)}), {}, [3, 2, 1]),
        (past_the_decay(hard_stop=steps(2)), {}, [4, 2]),
        (power(seq_length=1, a=1), {}, [4, 1, 1 / 2, 1 / 3]),
        (olmo(warmup=None, warmup_steps=2), {}, [2, 4, 2, 0]),
        (
            olmo(trainer={"callbacks": {"b": {"batch_sizes": [1], "enabled": False}}}),
            {},
            [3, 2, 1, 0],
        ),
        ({"train_module": {"_CLASS_": "Module", "optim": {"lr": 4}}}, {"total": 2}, [4, 4]),
    ],
)
def test_other_layouts_and_arguments(config, options, rates):
    assert_run(from_config(config, **options), rates)


@pytest.mark.parametrize(
    ("config", "total", "peak"),
    [
        ({"base_config": "base.yml"}, 150_001, 3e-5),
        ({"optimizer": {"min_lr_ratio": 0.5}, "trainer": {"mp": "f32"}}, 400_000, 6e-4),
        ({"lr_scheduler": {"decay_ratio": 0.5}, "training": {"seed": 0}}, 10_000, 8e-4),
        (warmup_lr(), None, 4),
        (torchtune(lr_scheduler=None, max_steps_per_epoch=None), None, 4),
    ],
)
def test_the_trainers_defaults(config, total, peak):
    schedule = from_config(config)
    assert (schedule.total, schedule.peak) == (total, peak)


@pytest.mark.parametrize(
    ("config", "options", "warning", "rates"),
    [
        (nanotron(lr_decay_steps=0), {}, "square of the rate", [16, 16]),
        (megatron(rampup_batch_size=[1, 1, 4]), {}, "has no effect", [4, 3, 2, 1]),
        (
            megatron(**STEP_BATCHES, micro_batch_size=1, data_parallel_size=1),
            {},
            "an iteration in the length flags as 1 samples",
            [4, 3, 2, 0],
        ),
        (warmup_lr(warmup_max_lr=2), {"base_lr": 8}, "replaces the optimizer's", [0, 0, 1, 2]),
        (levanter(5, cycle_length=2), {}, "last cycle 3 long", [4, 2, 4, 8 / 3, 4 / 3]),
        (olmo("inv_sqrt_with_warmup", warmup=0, alpha_f=0.5), {}, "stays at its floor", [2, 2]),
        (olmo("wsd", warmup=0, decay=0), {}, "divides by zero", [4, 4, 4, 4]),
    ],
)
def test_a_quirk_is_replayed_with_a_warning(config, options, warning, rates):
    with pytest.warns(ScheduleWarning, match=warning):
        assert_rates(from_config(config, **options), rates)


REFUSALS = [
    (nanotron(lr_warmup_style=None), "lr_warmup_style is missing"),
    (nanotron(lr_decay_step=3), "lr_decay_step=3 is not a schedule option.*'lr_decay_steps'"),
    (nanotron(lr_warmup_steps=2.5), "lr_warmup_steps=2.5 is not a whole number"),
    ({"learning_rate_scheduler": 3}, "learning_rate_scheduler=3 is not a mapping"),
    (megatron(use_checkpoint_opt_param_scheduler="true"), "checkpoint's schedule.*remove the flag"),
    (megatron(use_checkpoint_lr_scheduler=True), "with use_checkpoint_lr_"),
    (warmup_lr(warmup_min_lr=[2, 0]), "warmup_min_lr=.* write only that group's"),
    (warmup_lr(warmup_max_lr=[2, 1]), "its entry of warmup_max_lr as base_lr"),
    (
        {"optim": TITAN_OPTIM | {"optimizer": {"optimizers": [{"lr": 4}, {"lr": 2}]}}},
        "lr=4.0 and .*lr=2.0 disagree.*base_lr",
    ),
    (power(seq_length=2**30, a=2**30), "int32, so 2 updates into a decay.*set both sizes to 1"),
    (past_the_decay(), "negative rate -1.*hard_stop"),
    (megatron(lr_decay_tokens=9), "lr_decay_tokens=9 is not a schedule option"),
    (megatron(lr_decay_style="wsd"), "did you mean 'WSD'"),
    (megatron(lr_decay_style="WSD"), "lr_wsd_decay_iters is missing"),
    (megatron(lr_warmup_samples=2), "lr_warmup_samples=2 does not go with train_iters"),
    (megatron(lr_warmup_iters=1, lr_warmup_fraction=0.5), "both set the warm-up"),
    (megatron(lr_warmup_iters=4), "lr_warmup_iters=4 does not end before the decay"),
    (megatron(min_lr=5), "min_lr=5 is above lr=4"),
    (megatron(decrease_batch_size_if_needed=True), "depend on the number of GPUs"),
    (megatron(decrease_batch_size_if_needed="maybe"), "'maybe' is not a switch"),
    (by_samples(train_samples=1), "less than one batch"),
    (by_samples(global_batch_size=None), "add data_parallel_size"),
    (by_samples(rampup_batch_size=[1, 2, 4]), "does not lead to global_batch_size=2"),
    (by_samples(rampup_batch_size=[1, "${x}", 4]), "rampup_batch_size refers to"),
    (by_samples(**STEP_BATCHES | {"global_batch_size": 2}), "refuses global_batch_size beside"),
    (by_samples(**STEP_BATCHES | {"step_batch_size_schedule": "5:1"}), "from 0"),
    (by_samples(**STEP_BATCHES, iterations_to_skip=[1]), "iterations_to_skip moves"),
    (torchtune(max_steps_per_epoch=None), "depends on the data set; pass total"),
    (torchtune(lr_scheduler={"_component_": "my.Plateau"}), "driven by a metric"),
    ({"zero_optimization": {"stage": 2}}, "scheduler is missing"),
    (deepspeed("ReduceLROnPlateau"), "scheduler.type='ReduceLROnPlateau' is driven by a metric"),
    (AUTO, "warmup_max_lr is 'auto'.*transformers.*pass base_lr"),
    (
        warmup_lr(warmup_num_steps="auto"),
        "warmup_num_steps is 'auto'.*warm-up steps, but at least 1",
    ),
    (warmup_lr(name="WarmupCosineLR", total_num_steps="auto"), "'auto'.*pass total"),
    (warmup_lr(total_num_steps=9), "total_num_steps=9 is not a schedule option"),
    (warmup_lr(warmup_max_lr=[]), r"warmup_max_lr=\[\] does not tell"),
    (warmup_lr(warmup_max_lr=[1, 1], warmup_min_lr=[0, 0, 1]), "does not tell one value"),
    (warmup_lr(last_batch_iteration=5), "resumes a run"),
    (torchtitan(decay_ratio=2), "decay_ratio=2 is out of range"),
    (
        torchtitan() | {"training": {"warmup_steps": 2}},
        "training.warmup_steps=2 belongs to an older",
    ),
    ({"optim": TITAN_OPTIM | {"optimizer": {"optimizers": 3}}}, "optimizers=3 is not a list"),
    ({"optim": TITAN_OPTIM | {"optimizer": {"optimizers": "???"}}}, "optimizers is left open"),
    (maxtext(steps=None), "steps is missing.*pass total"),
    (maxtext(steps=None, base_config="base.yml", num_batches="???"), "not all of num_batches"),
    (maxtext(warmup_steps=2), "warmup_steps=2 is not a schedule option"),
    (maxtext(lr_schedule_type="wsd", warmup_steps_fraction=1), "add up to more than 1"),
    (levanter(warmup=1.5), "optimizer.warmup=1.5 is not a whole number"),
    (levanter(stable=0.5), "optimizer.stable=0.5 is not a schedule option"),
    (levanter(cooldown=1), "takes the whole run"),
    (levanter(cycles=2, cycle_length=2), "does not go with cycles"),
    (levanter(cycles=[3, 9]), "does not divide 4 updates"),
    (levanter(cycle_length=0.1), "under one step"),
    (levanter(lr_schedule="inv"), "divides by the floor"),
    (levanter(lr_schedule={"type": "linear", "power": 2}), "lr_schedule.power=2 is not"),
    (levanter(lr_schedule={"type": "power", "batch_size": 1, "seq_length": 1, "b": 1}), "b below"),
    (olmo(trainer={"max_duration": {"value": 1, "unit": "epochs"}}), "data set; pass total"),
    (olmo(units="tokens"), "data_loader.global_batch_size is missing"),
    (
        olmo(batch={0: 1, 2: 2}, units="tokens"),
        "a table in data_loader.global_batch_size moves the end",
    ),
    (olmo(trainer={"callbacks": {"b": {"batch_sizes": [1, 2]}}}), "callbacks.b.batch_sizes"),
    (olmo(trainer={"steps_to_skip": [{"start": 1, "stop": 2}]}), "steps_to_skip changes"),
    (olmo(warmup_fraction=0.5), "exactly one of warmup and warmup_fraction"),
    (olmo(lr_field="momentum"), "lr_field='momentum' is unknown"),
    (olmo(type=None, _CLASS_=3), "_CLASS_=3 is not text"),
    (olmo("power_lr", warmup=0), "use a warm-up above 0"),
    (olmo("cos_with_warmup_and_linear_decay", warmup=0, decay=5), "longer than the run"),
    (olmo("wsds", period_lengths=[2], period_lr_multipliers=[1, 1]), "as many"),
    (olmo("wsds", period_lengths=[2], warmup=1, decay=2), "does not fit the period of 2"),
    (olmo("composable"), "stages is missing or empty"),
    (olmo("composable", stages=[STAGE | {"end_lr_fraction": 1}]), "exactly one of end_lr and"),
    (olmo("sequential", schedulers_max=[1]), "does not fit 0 schedulers"),
]


@pytest.mark.parametrize(("config", "message"), REFUSALS, ids=[m for _, m in REFUSALS])
def test_a_config_that_cannot_be_replayed_is_refused(config, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(config)


DECAY = {"hyperparam": "weight_decay"}
FALLING = {"start_weight_decay": 2, "end_weight_decay": 1}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (megatron(**FALLING), DECAY, "start_weight_decay=2 needs weight_decay_incr_style"),
        (megatron(**FALLING, weight_decay_incr_style="linear"), DECAY, "is below start"),
        (megatron(lr=0, use_mup=True), {"base_lr": 1}, "cannot be computed from these values"),
        (torchtune(), {"total": 5}, "total=5 conflicts with the 4 updates"),
        (warmup_lr(), {"hyperparam": "beta1"}, "only OneCycle drives it"),
        (one_cycle({"type": "SGD"}), {"hyperparam": "momentum"}, "has no betas"),
        (warmup_lr(warmup_max_lr=[1, 2]), {"base_lr": 3}, "its entry of warmup_max_lr"),
        (warmup_lr(warmup_min_lr=[0, 1]), {"base_lr": 3}, "does not tell one value"),
    ],
)
def test_an_argument_that_the_config_cannot_honour_is_refused(config, options, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(config, **options)


def test_a_ramp_of_batches_needs_the_total_that_confirms_it():
    # 10**12 samples go in batches of 1, then as many in batches of 2, and the rest in batches of 3.
    config = by_samples(
        train_samples=5 * 10**12, global_batch_size=3, rampup_batch_size=[1, 1, 2 * 10**12]
    )
    total = 10**12 + 10**12 // 2 + 10**12
    with pytest.raises(ScheduleError, match=f"remove it.* has {total} updates; pass total"):
        from_config(config)
    with pytest.raises(ScheduleError, match="conflicts"):
        from_config(config, total=5 * 10**12 // 3)  # The length of a run that ignored the ramp.
    schedule = from_config(config, total=total)
    assert schedule(10**12 + 10**12 // 2) == pytest.approx(4 * (1 - 2 / 5), rel=1e-12)
    assert len(str(to_dict(schedule))) < 2000


def test_a_constant_weight_decay_is_one_part():
    assert from_config(megatron(), **DECAY) == constant(0.01, 4)


LONG_RUNS = {
    "megatron": by_samples(**STEP_BATCHES, train_samples=10**13),
    "levanter": levanter(10**12, cycle_length=100),
    "deepspeed": one_cycle(cycle_first_step_size=10**12, cycle_first_stair_count=10**9),
    "olmo_core": olmo(batch=4, trainer={"max_duration": tokens(10**13)}, units="tokens"),
}


@pytest.mark.parametrize("name", LONG_RUNS)
def test_the_size_does_not_grow_with_the_run(name):
    assert len(str(to_dict(quietly(LONG_RUNS[name])))) < 2000
