"""Trainers that are built on transformers or Megatron get their own defaults and rules."""

import json
import math
import re

import pytest

from lrsched import ScheduleError, ScheduleWarning, from_config
from lrsched.dialects import read_config
from tests.dialects.support import assert_run

SWIFT = "swift sft --per_device_train_batch_size 1 --learning_rate 1e-4 --warmup_ratio 0.05"
AXOLOTL = {"base_model": "m", "pretraining_dataset": "d", "learning_rate": 1, "max_steps": 100}
NOT_STREAMED = {"pretraining_dataset": None, "datasets": ["d"]}
FACTORY = {"stage": "sft", "finetuning_type": "lora", "learning_rate": 1, "max_steps": 100}
FACTORY_V1 = {"model": "m", "train_dataset": "d.yaml", "cutoff_len": 8, "max_steps": 100}


def cosine(peak, warmup, total, floor=0.0, end=None, rise=1):
    def rate(k):
        if k < warmup:
            return peak * (k / warmup) ** rise
        done = min((k - warmup) / ((end or total) - warmup), 1)
        return floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2

    return [rate(k) for k in range(total)]


def linear(peak, total):
    return [peak * (1 - k / total) for k in range(total)]


def test_swift_decays_by_a_cosine():
    schedule = from_config(SWIFT, total=1000)
    assert schedule(750) == pytest.approx(1.61e-5, rel=3e-3)
    assert_run(schedule, cosine(1e-4, 50, 1000))


def test_swift_over_megatron_does_too():
    schedule = from_config(
        "megatron pt --train_iters 10000 --global_batch_size 16 --lr 1e-5 --lr_warmup_iters 300 "
        "--min_lr 1e-6"
    )
    assert schedule(2725) == pytest.approx(8.68e-6, rel=1e-3)
    assert_run(schedule, cosine(1e-5, 300, 10_000, 1e-6))


@pytest.mark.parametrize(
    ("source", "peak"),
    [
        ("swift sft --model m --deepspeed zero2", 1e-4),
        ("swift rlhf --rlhf_type dpo --tuner_type full --vit_lr 1e-6", 1e-5),
        ("torchrun --nproc_per_node 2 swift/cli/sft.py --train_type full", 1e-5),
        ("megatron sft --model m", 1e-5),
        ("megatron sft --tuner_type lora --num_train_epochs 1 --train_iters 7", 1e-4),
        ("swift sft --learning_rate 3\nswift infer --tuner_type lora --stream true", 3),
        ({"tuner_type": "lora", "lr": 2, "micro_batch_size": 1}, 2),
    ],
)
def test_swifts_rate_follows_the_tuner(source, peak):
    reading = read_config(source, total=100)
    assert reading.trainer == "ms_swift"
    assert_run(reading.schedule, cosine(peak, 0, 100))


@pytest.mark.parametrize(
    ("command", "peak"),
    [
        ("python trl/scripts/sft.py", 2e-5),
        ("python -m trl.scripts.dpo", 1e-6),
        ("trl grpo", 1e-6),
        ("trl kto", 1e-6),
        ("trl reward", 1e-4),
        ("accelerate launch --config_file zero3.yaml examples/scripts/online_dpo.py", 5e-7),
    ],
)
def test_trls_rate_follows_the_method(command, peak):
    assert_run(from_config(f"{command} --dataset_name d --max_steps 100"), linear(peak, 100))


def test_a_script_that_only_has_trls_name_needs_trainer():
    with pytest.raises(ScheduleError, match="learning_rate=2e-05.*trainer='trl'"):
        from_config("python sft.py --dataset_name d --max_steps 100")
    assert from_config("python sft.py --dataset_name d --max_steps 100", "trl")(0) == 2e-5


def test_axolotl_decays_by_a_cosine():
    config = {"base_model": "m", "learning_rate": 2e-4, "warmup_steps": 100, "max_steps": 1000}
    schedule = from_config(config, "axolotl")
    assert schedule(325) == pytest.approx(1.707e-4, rel=1e-3)
    assert from_config(config | {"sequence_len": 8}) == schedule


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, cosine(1, 3, 100)),
        (NOT_STREAMED | {"streaming": True}, cosine(1, 3, 100)),
        (NOT_STREAMED | {"max_steps": 30}, cosine(1, 0, 30)),
        ({"max_steps": 4000}, cosine(1, 100, 4000)),
        ({"warmup_ratio": 0.079}, cosine(1, 7, 100)),
        ({"warmup_ratio": 0.071, "rl": "grpo"}, cosine(1, 8, 100)),
        ({"warmup_ratio": 0.01}, cosine(1, 2, 100)),
        ({"warmup_steps": 0, "warmup_ratio": 0.1, "lr_scheduler": "linear"}, linear(1, 100)),
        ({"cosine_min_lr_ratio": 0.2}, cosine(1, 3, 100, 0.2)),
        ({"cosine_min_lr_ratio": 0.2, "cosine_constant_lr_ratio": 0.8}, cosine(1, 3, 100, 0.2, 80)),
        ({"cosine_constant_lr_ratio": 0.8}, cosine(1, 3, 100)),
        ({"lr_quadratic_warmup": True, "cosine_min_lr_ratio": 0.2}, cosine(1, 3, 100, rise=2)),
    ],
)
def test_axolotls_warm_up_and_cosines(options, rates):
    assert_run(from_config(AXOLOTL | options), rates)


def test_llama_factory_keeps_a_third_of_its_wsd_stable():
    config = FACTORY | {"lr_scheduler_type": "warmup_stable_decay", "warmup_steps": 10}
    assert_run(from_config(config), cosine(1, 10, 11)[:10] + [1] * 30 + cosine(1, 0, 60))
    assert_run(from_config(FACTORY), linear(1, 100))


def test_llama_factory_v1_is_constant():
    assert_run(from_config(FACTORY_V1), [1e-4] * 100)
    assert_run(from_config(FACTORY_V1 | {"learning_rate": 1}), [1] * 100)


@pytest.mark.parametrize(
    ("command", "config", "rates"),
    [
        ("llamafactory-cli train run.json max_steps=50", FACTORY, linear(1, 50)),
        ("axolotl train run.json --learning-rate 2", AXOLOTL, cosine(2, 3, 100)),
        ("swift pt run.json --external_plugins p.py", {"max_steps": 9}, cosine(1e-4, 0, 9)),
        ("trl sft --config run.json", {"max_steps": 9}, linear(2e-5, 9)),
    ],
)
def test_a_command_brings_in_its_config(tmp_path, command, config, rates):
    (tmp_path / "run.json").write_text(json.dumps(config))
    (tmp_path / "run.sh").write_text(command)
    assert_run(from_config(tmp_path / "run.sh"), rates)


@pytest.mark.parametrize(
    "source",
    [
        "swift rlhf --rlhf_type ppo --max_steps 7",
        "python examples/scripts/ppo/ppo.py --dataset_name d --max_steps 7",
        FACTORY | {"stage": "ppo", "lr_scheduler_kwargs": {"num_cycles": 3}},
    ],
)
def test_ppo_says_what_its_clock_counts(source):
    with pytest.warns(ScheduleWarning, match="once per batch of episodes"):
        assert from_config(source, total=100).total == 100


@pytest.mark.parametrize("config", ["$CONFIG_PATH", "configs/$1"])
def test_a_config_from_the_environment_is_refused(config):
    with pytest.raises(ScheduleError, match=f"takes settings from {re.escape(config)}"):
        from_config(f"llamafactory-cli train {config} max_steps=4")


@pytest.mark.parametrize(
    ("source", "trainer", "message"),
    [
        (f"{SWIFT} --galore_optim_per_parameter true", None, "galore.* not replayed"),
        ({"rlhf_type": "grpo", "lr": 1, "train": {"lr": 2}}, None, "train.lr=2 is not"),
        (AXOLOTL | {"jagged_restart_steps": 10}, None, "jagged_restart_steps=10 .* not replayed"),
        (AXOLOTL | {"lr_scheduler": "rex"}, None, "lr_scheduler='rex' .* not replayed"),
        (AXOLOTL | {"rl": "dpo"}, None, "share of the data's updates.*warmup_steps"),
        (AXOLOTL | NOT_STREAMED, None, "warmup_steps, which is 3 if they reach max_steps"),
        (AXOLOTL | {"lr_scheduler_type": "linear"}, "axolotl", "did you mean 'lr_scheduler'"),
        (AXOLOTL | {"cosine_min_lr_ratio": 0.1, "cosine_constant_lr_ratio": 0.02}, None, "within"),
        (FACTORY | {"tensor_model_parallel_size": 2}, None, "Megatron back end.* not replayed"),
        (FACTORY_V1 | {"lr_scheduler_config": {"name": "mine"}}, None, "not replayed"),
        (FACTORY_V1 | {"warmup_ratio": 0.1}, None, "warmup_ratio=0.1 is not"),
        ({"dataset_name": "d", "max_steps": 100}, "trl", "learning_rate is missing"),
    ],
)
def test_what_is_not_replayed_is_refused(source, trainer, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(source, trainer, total=100)
