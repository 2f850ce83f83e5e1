"""A key that was meant for the schedule never gives way to a default in silence."""

import dataclasses

import pytest

from lrsched import ScheduleError, constant, from_config, ramp
from lrsched.dialects.reading.spelling import meant_by

HF = {"lr_scheduler_type": "linear", "max_steps": 4}
MEGATRON = {"lr": 1, "train_iters": 4}
LINEAR = MEGATRON | {"lr_decay_style": "linear"}
TITAN = {"lr_scheduler.warmup_steps": 1, "model.flavor": "8B", "training.seed": 0}
LEVANTER = {"optimizer.min_lr_ratio": 0, "trainer.mp": "f32"}
TUNE = {"optimizer.lr": 1, "optimizer._component_": "torch.optim.AdamW"}
MAXTEXT = {"base_config": "base.yml"}


@pytest.mark.parametrize(
    ("trainer", "config", "written", "meant"),
    [
        ("transformers", HF, "learning_rat", "learning_rate"),
        ("transformers", HF, "learnig_rtae", "learning_rate"),
        ("transformers", HF, "LearningRate", "learning_rate"),
        ("transformers", HF, "wamrup_steps", "warmup_steps"),
        ("transformers", {"max_steps": 4}, "scheduler", "lr_scheduler_type"),
        ("torchtitan", TITAN, "optimizer.learning_rate", "lr"),
        ("torchtitan", TITAN, "training.max_steps", "steps"),
        ("torchtitan", TITAN, "optimiser", "optimizer"),
        ("megatron", MEGATRON, "minlr", "min_lr"),
        ("megatron", MEGATRON, "decay_style", "lr_decay_style"),
        ("levanter", LEVANTER, "optimizer.lr", "learning_rate"),
        ("levanter", LEVANTER, "trainer.train_steps", "num_train_steps"),
        ("maxtext", MAXTEXT, "min_lr", "learning_rate_final_fraction"),
        ("torchtune", TUNE, "lr_schedular", "lr_scheduler"),
        ("timm", {"lr": 1, "epochs": 9, "updates_per_epoch": 2}, "shed", "sched"),
    ],
)
def test_a_near_miss_or_synonym_of_a_defaulted_key_is_an_error(trainer, config, written, meant):
    from_config(config, trainer)
    from_config(config | {written: None}, trainer)
    with pytest.raises(ScheduleError, match=f"{written}=1 is not read.*did you mean '{meant}'"):
        from_config(config | {written: 1}, trainer)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (HF | {"learning_rate": 1, "base_lr": 3}, {}),
        (HF | {"peak_lr": 1}, {"base_lr": 1}),
        (HF | {"reward": {"learning_rat": 1}}, {"trainer": "transformers"}),
        ({"lr_scheduler_type": "linear", "train_steps": 4, "learning_rate": 1}, {"total": 4}),
        (LINEAR | {"eval_iters": 1, "decoupled_min_lr": 0, "head_lr_mult": 1}, {}),
        (MEGATRON | {"lr_warmup_fraction": 0.5, "min_lr": 0}, {"hyperparam": "weight_decay"}),
        (LEVANTER | {"optimizer.type": "muon", "optimizer.lr": 1, "optimizer.adam_lr": 1}, {}),
        (MAXTEXT | {"eval_steps": 1, "dump_step": 1, "diloco_outer_lr": 1}, {}),
    ],
)
def test_other_keys_stay_silent(config, options):
    from_config(config, **options)


@pytest.mark.parametrize(
    ("trainer", "config", "written", "meant"),
    [
        ("torchtitan", TITAN, "optimizer.steps", "training.steps"),
        ("torchtitan", TITAN, "training.decay_ratio", "lr_scheduler.decay_ratio"),
        ("levanter", LEVANTER, "warmup", "optimizer.warmup"),
        ("levanter", LEVANTER, "num_train_steps", "trainer.num_train_steps"),
        ("torchtune", TUNE, "optimizer.lr_scheduler", "lr_scheduler"),
    ],
)
def test_a_key_in_the_wrong_section_is_an_error(trainer, config, written, meant):
    with pytest.raises(ScheduleError, match=f"^{written}=1 is not read.*did you mean '{meant}'"):
        from_config(config | {written: 1}, trainer)


@pytest.mark.parametrize(
    "config",
    [
        TITAN | {"lr": 1, "optimizer.lr": "${lr}"},
        TITAN | {"profiling.steps": 1},
        LEVANTER | {"trainer.type": "other"},
    ],
)
def test_the_same_name_elsewhere_can_be_right(config):
    from_config(config)


def test_no_training_argument_is_taken_for_a_misspelling():
    from transformers import Seq2SeqTrainingArguments

    ours = {"learning_rate", "max_steps", "warmup_steps", "warmup_ratio", "deepspeed"}
    ours |= {"lr_scheduler_type", "lr_scheduler_kwargs"}
    others = {field.name for field in dataclasses.fields(Seq2SeqTrainingArguments)} - ours
    assert len(others) > 100
    assert [name for name in others if meant_by(name, ours)] == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            HF | {"lr": 1},
            r"here; did you mean 'learning_rate'\? The options, each .* are: learning_",
        ),
        (HF | {"lr_scheduler_kwargs": {"a": 1}}, "here; this schedule takes no"),
        (
            {"training": {"warmup_steps": 2, "steps": 9}},
            r"older torchtitan.*follows 0\.4\.0.*\[lr_scheduler\] warmup_steps",
        ),
    ],
)
def test_an_unknown_option_names_its_repair(config, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(config)


@pytest.mark.parametrize(
    "source",
    [
        HF | {"lr_scheduler_type": "None", "per_device_train_batch_size": 1},
        HF | {"lr_scheduler": "none"},
        "train.py --lr 1 --train-iters 4 --lr-decay-style none data",
        LEVANTER | {"optimizer.warmup": "none"},
        LEVANTER | {"optimizer.lr_schedule": "${kind}", "kind": "none"},
        TITAN | {"lr_scheduler.decay_type": "none"},
        MAXTEXT | {"warmup_steps_fraction": "none"},
    ],
)
def test_the_word_none_does_not_stand_for_a_default(source):
    with pytest.raises(ScheduleError, match=r"='[Nn]one' (does not switch|is not a schedule)"):
        from_config(source)


def test_none_is_read_where_it_can_mean_nothing_else():
    assert from_config(LINEAR | {"min_lr": "none", "lr_decay_iters": "None"}) == ramp(1, 0, 4)
    assert from_config({"sched": "none", "lr": 1, "epochs": 4}, "timm", total=4) == constant(1, 4)


@pytest.mark.parametrize("entry", ["base", {"optimizer": "adam"}, {"override /trainer": "long"}])
def test_hydra_defaults_that_may_hold_schedule_keys_are_refused(entry):
    harmless = ["_self_", {"override hydra/launcher": "slurm"}, {"debug": None}]
    from_config(HF | {"defaults": harmless}, "transformers")
    with pytest.raises(ScheduleError, match="Hydra defaults.*pass the composed config"):
        from_config(HF | {"defaults": [entry, *harmless]}, "transformers")
