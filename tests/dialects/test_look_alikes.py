"""Configs that resemble another trainer's. Expected rates are arithmetic."""

import pytest

from lrsched import ScheduleError, ScheduleWarning, from_config
from lrsched.dialects import read_config

LINEAR = {
    "learning_rate": 1e-4,
    "lr_scheduler_type": "linear",
    "max_steps": 100,
    "per_device_train_batch_size": 1,
}
DIFFUSERS = {
    "learning_rate": 1e-4,
    "lr_scheduler": "linear",
    "lr_warmup_steps": 0,
    "max_train_steps": 100,
}
FLAGS = "--learning_rate 1e-4 --lr_scheduler_type linear --max_steps 100"
KOHYA_KEYS = {"pretrained_model_name_or_path": "m", "dataset_config": "d"}
DEEPSPEED = {
    "optimizer": {"params": {"lr": 1e-4}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 5e-5, "warmup_num_steps": 2}},
}


@pytest.mark.parametrize(
    ("source", "trainer"),
    [
        (DIFFUSERS | KOHYA_KEYS, "diffusers"),
        (DIFFUSERS | {"base_model": "m"}, "diffusers"),
        (LINEAR | KOHYA_KEYS, "transformers"),
        (LINEAR | {"model": "m", "train_dataset": "d", "cutoff_len": 9}, "transformers"),
        (DEEPSPEED | {"train_epochs": 3}, "deepspeed"),
        (f"python sft.py --dataset_name d {FLAGS}\npython train.py {FLAGS}", "trl"),
    ],
)
def test_a_borrowed_key_does_not_change_the_trainer(source, trainer):
    reading = read_config(source)
    assert (reading.trainer, reading.schedule(50)) == (trainer, pytest.approx(5e-5))


@pytest.mark.parametrize("program", ["train_decoder.py", "-m conversational.train"])
def test_a_maxtext_run_whose_name_is_like_a_tools(program):
    command = f"python {program} base.yml learning_rate=1e-3 steps=100 warmup_steps_fraction=0.1"
    assert from_config(command, "maxtext")(5) == pytest.approx(5e-4)
    assert read_config(command).trainer == "maxtext"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (LINEAR | {"final_lr_ratio": 0.1}, "final_lr_ratio=0.1 is not read"),
        (DIFFUSERS | {"data_backend_config": "d"}, "SimpleTuner"),
        (f"python train.py {FLAGS} --config_file bert.json", "from bert.json, which is not found"),
        ({"optimizer": {"learning_rate": 1}, "global_train_batch_size": 8}, "trainer='olmo'"),
    ],
)
def test_what_is_in_doubt_is_refused(source, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(source)


def test_a_warm_up_that_outlasts_the_run_is_told():
    with pytest.warns(ScheduleWarning, match="outlasts the run"):
        from_config(DIFFUSERS | {"lr_warmup_steps": 400})


@pytest.mark.parametrize("key", ["lr_init", "lr_actor", "learning_rate_unet"])
def test_an_unread_rate_with_a_suffix(key):
    config = LINEAR | {"learning_rate": None, "optim": {key: 1e-3}}
    with pytest.raises(ScheduleError, match=f"optim.{key}=0.001 is not read"):
        from_config(config, "transformers")


def test_no_advice_leads_to_another_unit_or_trainer():
    with pytest.raises(ScheduleError, match="lr_decay_tokens") as error:
        from_config(
            "pretrain_gpt.py --lr 1 --train-iters 9 --global-batch-size 1 --lr-decay-tokens 9"
        )
    assert "did you mean" not in str(error.value)
    axolotl = {"base_model": "m", "learning_rate": 1, "lr_scheduler": "cosine", "warmup_steps": 2}
    with pytest.raises(ScheduleError, match="looks like axolotl's config, so leave trainer out"):
        from_config(axolotl | {"max_steps": 9, "sequence_len": 8}, "transformers")


@pytest.mark.parametrize(("script", "peak"), [("sdxl_train", 1e-5), ("sdxl_train_network", 1e-4)])
def test_only_some_of_kohyas_scripts_read_unet_lr(script, peak):
    command = f"python {script}.py --learning_rate 1e-5 --unet_lr 1e-4 --network_train_unet_only"
    assert from_config(command).peak == peak
