"""The config of a trainer that we do not know is never misread in silence."""

import json

import pytest

from lrsched import ScheduleError, from_config, ramp
from lrsched.dialects import read_config
from lrsched.dialects.trainers import dialects

HF = {"per_device_train_batch_size": 1, "max_steps": 4}
TITAN = {"lr_scheduler.warmup_steps": 1, "training.seed": 0}
SWIFT = "swift sft --per_device_train_batch_size 1 --learning_rate 1 --max_steps 4"
AUTO = {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}
NAMED = {
    "fairseq": "fairseq-train data --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 40",
    "NeMo": {
        "trainer": {"max_steps": 100},
        "model": {"optim": {"lr": 1e-4, "sched": {"name": "CosineAnnealing", "warmup_steps": 5}}},
    },
    "open_clip": "python -m open_clip_train.main --lr 1e-3 --epochs 10",
    "ultralytics": {"lr0": 0.01, "lrf": 0.01, "epochs": 10},
    "lerobot": "lerobot-train --steps=100 --optimizer.lr=1e-4",
    "mmengine": {"optim_wrapper": {"optimizer": {"lr": 1}}, "param_scheduler": [{"begin": 0}]},
}
NAMELESS = [
    "python main.py --lr 1e-3 --epochs 10 --batch-size 8",
    {"learning_rate": 1, "steps": 100, "cosine": True},
    {"optimizer": {"lr": 1}, "scheduler": {"kind": "cosine", "num_warmup_steps": 5}},
    {"learning_rate": 1, "epochs": 3},
    {"solver": {"base_lr": 1, "gamma": 0.1}},
    'OPTIONS="--lr 1e-6 --min-lr 1e-7"\n',
]


@pytest.mark.parametrize(
    ("source", "trainer", "default"),
    [
        (HF | {"learning_rate": 1}, "transformers", "lr_scheduler_type='linear'"),
        (HF | {"lr_scheduler_type": "cosine"}, "transformers", "learning_rate=5e-05"),
        ("python tune.py --lr 1 --train-iters 4", "megatron", "lr_decay_style='linear'"),
        ("main.py --sched cosine --lr 1 --epochs 4", "timm", "warmup_epochs=5"),
        (TITAN | {"optimizer.lr": 1}, "torchtitan", "lr_scheduler.decay_type='linear'"),
        ({"optimizer.min_lr_ratio": 0}, "levanter", "optimizer.learning_rate=0.0006"),
        ({"lr_schedule_type": "cosine"}, "maxtext", "learning_rate=3e-05"),
    ],
)
def test_a_default_under_an_inferred_trainer_needs_trainer(source, trainer, default):
    with pytest.raises(ScheduleError, match=f"{default}.*pass trainer='{trainer}'"):
        from_config(source, total=4)
    key, _, value = default.partition("=")
    assert repr(read_config(source, trainer, total=4).defaults[key]).removesuffix(".0") == value


@pytest.mark.parametrize(
    "source",
    [
        HF | {"learning_rate": 1, "lr_scheduler_type": "linear"},
        "python run_glue.py --learning_rate 1 --per_device_train_batch_size 1 --max_steps 4",
        "torchrun pretrain_gpt.py --lr 1 --train-iters 4",
    ],
)
def test_a_certain_reading_is_quiet(source):
    assert from_config(source) == ramp(1, 0, 4)


@pytest.mark.parametrize(
    ("config", "trainer", "key"),
    [
        ({"policy": {"actor": {"optim": {"lr": 1e-6}}}}, "transformers", "optim.lr"),
        ({"optimizer": {"init_args": {"lr": 2e-4}}}, "transformers", "optimizer.init_args.lr"),
        (HF | {"groups": [{"name": "a"}, {"text-encoder-lr": "1e-5"}]}, None, "text_encoder_lr"),
        (HF | {"solver": '{"lr": 1}'}, None, "solver.lr"),
        ("t.py --per_device_train_batch_size 1 --actor_learning_rate $R", None, "actor_learning"),
        (TITAN | {"lr": 1}, None, "lr"),
        (TITAN | {"training.lr": 1}, None, "training.lr"),
        ({"optimizer.min_lr_ratio": 0, "trainer.learning_rate": 1}, None, "trainer.learning_rate"),
    ],
)
def test_a_default_peak_beside_an_unread_rate_is_an_error(config, trainer, key):
    with pytest.raises(ScheduleError, match=f"{key}.* is not read.* its default"):
        from_config(config, trainer, total=4)


def test_a_switch_or_a_floor_is_no_rate():
    config = HF | {"scale_lr": True, "other": {"min_lr": 1, "lr": "auto", "cos_lr": False}}
    assert from_config(config, "transformers") == ramp(5e-5, 0, 4)


def test_the_search_for_a_rate_ends_in_a_config_that_contains_itself():
    config = HF | {"parts": []}
    config["parts"] += [config] * 1000
    assert from_config(config, "transformers") == ramp(5e-5, 0, 4)


def test_naming_the_base_of_a_known_trainer_allows_no_default():
    with pytest.raises(ScheduleError, match="looks like ms_swift's.*lr_scheduler_type='linear'"):
        from_config(SWIFT, "transformers")
    assert from_config(f"{SWIFT} --lr_scheduler_type linear", "transformers") == ramp(1, 0, 4)


def test_naming_an_unrelated_trainer_is_an_error():
    config = {"base_model": "m", "sequence_len": 8, "learning_rate": 1, "lr_scheduler": "cosine"}
    with pytest.raises(ScheduleError, match="looks like axolotl's.*leave trainer"):
        from_config(config, "kohya", total=100)


def test_an_unknown_option_is_not_to_be_removed():
    with pytest.raises(ScheduleError, match="lr_scheduler='cosine'") as error:
        from_config(HF | {"learning_rate": 1, "lr_scheduler": "cosine"})
    assert "remove" not in str(error.value).lower()


@pytest.mark.parametrize("name", NAMED)
def test_some_are_refused_by_their_own_name(name):
    for trainer in (None, *dialects()):
        with pytest.raises(ScheduleError, match=f"config of {name}, which is not supported"):
            from_config(NAMED[name], trainer, total=100)


@pytest.mark.parametrize("source", NAMELESS)
def test_the_rest_need_trainer(source):
    with pytest.raises(ScheduleError, match="pass trainer"):
        from_config(source, total=100)


@pytest.mark.parametrize("trainer", dialects())
def test_a_named_trainer_does_not_drop_a_warm_up(trainer):
    with pytest.raises(ScheduleError):
        from_config({"lr": 1, "scheduler": {"num_warmup_steps": 5}}, trainer, total=1000)


def test_a_reading_gives_its_account():
    reading = read_config(SWIFT)
    assert reading.reason == "recognised from the command 'swift sft'"
    assert reading.read == {"learning_rate": 1, "max_steps": 4}
    assert reading.defaults["lr_scheduler_type"] == "cosine"
    assert read_config(SWIFT, "ms_swift").reason == "named by the caller"


def test_the_account_covers_a_deepspeed_config():
    reading = read_config(
        HF | {"learning_rate": 1, "deepspeed": {"scheduler": {"type": "WarmupLR", "params": AUTO}}}
    )
    assert reading.read["deepspeed.scheduler.type"] == "WarmupLR"
    assert reading.defaults["deepspeed.scheduler.params.warmup_type"] == "log"


def test_show_gives_the_account_too(cli, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("lr_scheduler_type: linear\nlearning_rate: 1e-3\nmax_steps: 4\n")
    run = cli("show", config)
    assert "trainer   transformers, assumed from learning_rate, lr_scheduler_type" in run.out
    assert "read      lr_scheduler_type='linear', learning_rate=0.001, max_steps=4\n" in run.out
    assert "defaults  warmup_steps=0.0" in run.out
    account = json.loads(cli("show", config, "--json").out)["config"]
    assert (account["trainer"], account["read"]["learning_rate"]) == ("transformers", 1e-3)
    assert account["defaults"]["warmup_steps"] == 0
