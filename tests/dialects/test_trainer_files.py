"""The files and commands of verl, OLMo, LitGPT, gpt-neox, LLM Foundry, kohya and big_vision."""

import math

import pytest

from lrsched import ScheduleError, from_config
from lrsched.dialects import read_config
from tests.dialects.support import quietly

KOHYA = {"network_module": "networks.lora", "learning_rate": 1e-4}
NEOX = {"optimizer": {"params": {"lr": 1e-3}}, "train_iters": 100}
OLMO = {"optimizer": {"learning_rate": 1e-3}, "scheduler": {"t_warmup": 10}}
FOUNDRY = {
    "optimizer": {"lr": 1e-3},
    "scheduler": {"name": "cosine_with_warmup", "t_warmup": "10ba"},
    "max_duration": "100ba",
}
BIG_VISION = {"lr": 1e-3, "optax_name": "scale_by_adam", "total_steps": 100}
LITGPT = "litgpt pretrain m --devices 1"
PPO = "python3 -m verl.trainer.main_ppo "
ACTOR = "actor_rollout_ref.actor.optim."
IN_TOKENS = {"scheduler.t_warmup": "16tok", "global_train_batch_size": 2, "max_seq_len": 4}
TRAINERS = ("big_vision", "gpt_neox", "kohya", "litgpt", "llm_foundry", "olmo", "verl")


def test_kohya_gives_the_rate_of_the_unet():
    config = {"learning_rate": 1e-4, "unet_lr": 4e-4, "lr_scheduler": "cosine"}
    with pytest.raises(ScheduleError, match="learning_rate=0.0001 and unet_lr=0.0004.*base_lr"):
        from_config(config)
    schedule = from_config(config | {"max_train_steps": 1000, "network_train_unet_only": True})
    assert (schedule(0), schedule(500)) == pytest.approx((4e-4, 2e-4))
    assert from_config(config, base_lr=1e-4)(800) == pytest.approx(5e-5)  # Of 1,600 by default.


@pytest.mark.parametrize("rate", [4e-4, "0.0004", [4e-4, 4e-4], 0])
def test_kohya_needs_no_choice_where_the_trained_groups_agree(rate):
    assert from_config(KOHYA | {"unet_lr": 4e-4, "text_encoder_lr": rate})(0) == 4e-4


@pytest.mark.parametrize("choice", [{"network_train_text_encoder_only": True}, {"unet_lr": 0.0}])
def test_kohya_gives_the_text_encoders_rate_if_the_unet_is_not_trained(choice):
    assert quietly(KOHYA | {"unet_lr": 4e-4, "text_encoder_lr": 5e-5} | choice)(0) == 5e-5


def test_kohya_reads_a_file_in_sections_under_its_flags(tmp_path):
    (tmp_path / "lora.toml").write_text(
        '[network]\nnetwork_module = "networks.lora"\n'
        '[optimizer]\nlearning_rate = 2e-4\nlr_scheduler = "linear"\nlr_warmup_steps = 0.1\n'
        'lr_scheduler_type = ""\nlr_scheduler_args = []\n[training]\nmax_train_steps = 100\n'
    )
    script = tmp_path / "train.sh"
    script.write_text(
        "accelerate launch --config_file gpus.yaml sdxl_train_network.py "
        "--config_file lora.toml --max_train_steps 200"
    )
    reading = read_config(tmp_path / "lora.toml")
    assert reading.reason == "recognised from network.network_module"
    assert (reading.schedule(5), reading.schedule(55)) == pytest.approx((1e-4, 1e-4))
    assert (from_config(script)(10), from_config(script)(110)) == pytest.approx((1e-4, 1e-4))


def test_kohya_needs_the_gpus_for_a_warmup_in_steps():
    config = KOHYA | {"lr_scheduler": "linear", "lr_warmup_steps": 100}
    with pytest.raises(ScheduleError, match="num_processes"):
        from_config(config)
    assert from_config(config | {"num_processes": 1})(50) == pytest.approx(5e-5)


def test_kohya_follows_an_adafactor_with_a_fixed_rate():
    command = 'train_db.py --optimizer_type Adafactor --optimizer_args "relative_step=False" a=1'
    assert from_config(f"python {command} --learning_rate 4e-7")(9) == 4e-7


def test_gpt_neox_is_not_taken_for_deepspeed_or_megatron(tmp_path):
    (tmp_path / "model.yml").write_text(
        '{\n  # A comment, as in its own files.\n  "optimizer": {"params": {"lr": 6.0e-4,}},\n'
        '  "zero_optimization": {"stage": 1}, "lr-decay-style": "cosine", "min_lr": 6.0e-5,\n}'
    )
    (tmp_path / "run.yml").write_text('{"train_iters": 1000, "warmup": 0.01}')
    reading = read_config(f"python deepy.py train.py -d {tmp_path} model.yml run.yml")
    at_750 = 6e-5 + 5.4e-4 * (1 + math.cos(math.pi * 740 / 990)) / 2
    assert reading.trainer == "gpt_neox"
    assert [reading.schedule(k) for k in (0, 1, 10, 750)] == pytest.approx(
        [6e-5, 6e-5, 6e-4, at_750]
    )


def test_gpt_neox_scales_a_mup_groups_floor():
    config = NEOX | {"min_lr": 4e-4, "use_mup": True}
    assert from_config(config, base_lr=5e-4)(99) == pytest.approx(2e-4)


def test_llm_foundry_is_found_in_a_job_file():
    assert from_config({"name": "job", "parameters": FOUNDRY})(6) == pytest.approx(5e-4)


def test_olmo_needs_no_total_where_t_max_ends_the_decay():
    config = OLMO | {"max_duration": "1ep", "scheduler": {"t_warmup": 10, "t_max": 110}}
    assert [from_config(config)(k) for k in (59, 10**6)] == pytest.approx([5.5e-4, 1e-4])


@pytest.mark.parametrize(
    ("flags", "peak"),
    [("", 1e-3), ("--optimizer AdamW", 1e-3), ("--optimizer AdamW --optimizer.lr 5e-3", 5e-3)],
)
def test_litgpt_takes_a_command(flags, peak):
    schedule = from_config(f"litgpt finetune_lora phi-2 --train.epochs 1 {flags}", total=300)
    assert (schedule(50), schedule(200)) == pytest.approx((peak / 2, peak / 2))


def test_verl_needs_no_total_for_a_constant_rate_or_a_decay_with_its_own_length():
    assert from_config(f"{PPO} {ACTOR}lr=2e-6 trainer.total_epochs=15")(10**6) == 2e-6
    schedule = quietly(f"{PPO} {ACTOR}lr_decay_style=linear {ACTOR}lr_decay_steps=10")
    assert [schedule(k) for k in (0, 5, 10, 99)] == pytest.approx([1e-6, 5e-7, 0, 0])


def test_verl_is_not_seen_in_a_folders_name():
    script = f"mkdir -p verl-test/sft_trainer litgpt/finetune\n{PPO} {ACTOR}lr=2e-6"
    assert from_config(script)(0) == 2e-6


def test_big_vision_refuses_a_total_that_leaves_an_epoch_in_doubt():
    config = BIG_VISION | {"total_steps": None, "total_epochs": 2, "schedule.warmup_epochs": 1}
    with pytest.raises(ScheduleError, match="warmup_epochs may be one update off"):
        from_config(config, total=101)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (NEOX | {"optimizer.type": "OneBitAdam"}, "OneBitAdam"),
        (NEOX | {"scheduler": {"type": "WarmupLR"}}, "scheduler section"),
        (NEOX | {"use_checkpoint_lr_scheduler": True}, "keeps its checkpoint's"),
        (BIG_VISION | {"lr_mults": [["head/.*", 10]]}, "lr_mults.*base_lr"),
        (KOHYA | {"text_encoder_lr": [1e-4, 2e-4]}, "text_encoder_lr=0.0002.*base_lr"),
        (KOHYA | {"block_lr": "1e-4,0,2e-4"}, "block_lr=0.0002.*base_lr"),
        (NEOX | {"warmup_iters": 5}, "warmup_iters"),
        (OLMO | {"load_path": "step5", "reset_optimizer_state": True}, "reset_optimizer_state"),
        (OLMO | {"max_duration": "2ep"}, "max_duration='2ep' depends on the data"),
        (OLMO | {"scheduler.t_decay": 5}, "t_decay"),
        (FOUNDRY | {"callbacks": {"global_lr_scaling": {"lr_scale": 2}}}, "global_lr_scaling"),
        (FOUNDRY | {"scheduler.t_warmup": "1ep"}, "t_warmup counts 'ep'"),
        (FOUNDRY | IN_TOKENS | {"max_duration": "80tok"}, "10 updates only if .*pass total"),
        (FOUNDRY | IN_TOKENS, "padding.*times in batches"),
        (FOUNDRY | {"scheduler.t_warmup": 10}, "t_warmup=10 is not a time"),
        ({"parameters": FOUNDRY, "command": "composer train.py max_duration=5ba"}, "command over"),
        (FOUNDRY | {"scheduler.alpha_i": 0.5}, "alpha_i"),
        (KOHYA | {"optimizer_type": "Adafactor"}, "Adafactor"),
        (KOHYA | {"optimizer_type": "RAdamScheduleFree"}, "RAdamScheduleFree"),
        (KOHYA | {"lr_scheduler_type": "CosineAnnealingLR"}, "lr_scheduler_type"),
        (KOHYA | {"lr_scheduler_args": ["num_cycles=2"]}, "lr_scheduler_args"),
        (KOHYA | {"lr_warmup_steps": 0.1}, "refuses lr_warmup_steps"),
        (KOHYA | {"optimizer": {"lr_warmup": 10}}, "lr_warmup=10"),
        ({"network_module": "m", "optimizer": {"learning_rat": 1e-4}}, "learning_rat="),
        ({"network_module": "m", "optimizer": {"lr": 1e-4}}, "lr=0.0001 is not read"),
        (KOHYA | {"lr_scheduler": "cosine", "max_train_epochs": 3}, "max_train_epochs"),
        ("litgpt pretrain m --train.max_seq_length 8", "number in devices"),
        ("litgpt finetune m --train.max_steps 8", "pass total"),
        (f"{LITGPT} --train.global_batch_size 8", "train.max_seq_length"),
        (f"{LITGPT} --train.max_seq_length 8 --train.lr_warmup_fraction .1", "fraction"),
        (f"{LITGPT} --train.max_seq_length 8 --train.global_batch_size 1", "micro-batch"),
        ("litgpt finetune m --optimizer.class_path Lion", "optimizer.lr is missing"),
        ({"pretrained_model_name_or_path": "m", "dataset_config": "d"}, "trainer='kohya'"),
        (f"python -m recipe.mine.main {ACTOR}lr=1e-6", "trainer='verl'"),
        (f"{PPO} --config-path=here --config-name=mine {ACTOR}lr=1e-6", "here/mine.yaml"),
        (f"{PPO} --config-path=/mine --config-name=ppo_trainer", "/mine/ppo_trainer.yaml"),
        (f"{PPO} trainer.v1.trainer_mode=separate_async", "separate_async"),
        ("python -m verl.trainer.sft_trainer optim=automodel", "automodel"),
        (f"{PPO} {ACTOR}lr_warmup_steps_ratio=0.1 rollout.total_rollout_steps=9", "total_rollout"),
        (f"{PPO} +{ACTOR}override_optimizer_config.lr=1e-3", "override_optimizer_config.lr"),
        ("python -m verl.trainer.sft_trainer optim=veomni optim.lr=1e-5", "veomni"),
        (BIG_VISION | {"total_epochs": 3}, "in steps and in epochs"),
        (BIG_VISION | {"schedule": {"warmup_epochs": 1}}, "total_epochs"),
        (BIG_VISION | {"schedule": {"warmup_steps": 100}}, "takes all 100 updates"),
        (BIG_VISION | {"schedule": [[".*", None]]}, "pairs no pattern"),
        (BIG_VISION | {"schedule": {"steps": [5, 9], "mults": [0.1]}}, "one of mults each"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(source, named):
    with pytest.raises(ScheduleError, match=named):
        quietly(source)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    "source",
    [
        "fairseq-train data --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000",
        "python -m open_clip_train.main --lr 1e-3 --warmup 2000 --epochs 32",
        {"model": {"optim": {"lr": 2e-4, "sched": {"name": "CosineAnnealing"}}}},
        {"optim": {"lr": 2e-4, "sched": {"name": "CosineAnnealing"}}},
        {"optimizer": {"learning_rate": 6e-4, "warmup": 0.01}, "trainer": {"num_train_steps": 9}},
        {"learning_rate": 1e-4, "warmup_steps": 3, "per_device_train_batch_size": 1},
    ],
)
def test_another_trainers_config_is_refused(trainer, source):
    with pytest.raises(ScheduleError):
        from_config(source, trainer, total=1000)
