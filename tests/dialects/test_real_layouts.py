"""Ways in which MaxText, torchtitan and timm are really started, beyond one plain config."""

import math

import optax
import pytest

from lrsched import ScheduleError, from_config
from tests.dialects.support import assert_rates

MAXTEXT = "python3 -m maxtext.trainers"
TIMM = "./distributed_train.sh 4 data --lr 1 --warmup-epochs 0"


@pytest.mark.parametrize("file", ["", "configs/base.yml"])
def test_maxtexts_conversion_is_not_the_run(file):
    script = f"""
        python3 -m maxtext.checkpoint_conversion.to_maxtext configs/base.yml model_name=m
        {MAXTEXT}.pre_train.train {file} learning_rate=1 steps=100
        python3 MaxText/decode.py configs/base.yml prompt=a
    """
    schedule = from_config(script)
    assert (schedule.total, schedule(10), schedule(99)) == (100, 1, pytest.approx(0.1))


@pytest.mark.parametrize(
    ("command", "peak", "floor"),
    [
        ("rl.train_rl num_batches=25 num_epoch=2 rl.num_iterations=2", 3e-6, 0),
        ("distillation.train_distill steps=100 learning_rate_schedule_steps=9", 2e-4, 2e-5),
    ],
)
def test_maxtexts_other_programs_use_optaxs_cosine(command, peak, floor):
    theirs = optax.warmup_cosine_decay_schedule(0, peak, 10, 100, floor)
    schedule = from_config(f"{MAXTEXT}.post_train.{command}")
    assert schedule.total == 100
    assert_rates(schedule, [float(theirs(k)) for k in range(100)], tolerance=1e-6)


def test_maxtexts_fine_tuning_has_its_own_default_rate():
    assert from_config(f"{MAXTEXT}.post_train.sft.train_sft steps=100")(10) == 2e-5


def test_torchtitans_rate_in_a_parameter_group():
    config = {
        "optimizer": {"param_groups": [{"pattern": ".*", "optimizer_kwargs": {"lr": 3e-4}}]},
        "lr_scheduler": {"warmup_steps": 2},
        "training": {"steps": 10},
    }
    assert from_config(config)(1) == 3e-4


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ("--sched step --dr .97 --decay-epochs 2", lambda epoch: 0.97 ** (epoch // 2)),
        ("--sched step", lambda epoch: 0.1 ** (epoch // 90)),
        # timm moves each milestone one epoch ahead.
        ("--sched multistep", lambda epoch: 0.1 ** ((epoch + 1) // 90)),
        (
            "--sched cosine --epochs 150 --lr-cycle-limit 2",
            lambda epoch: 0.5 ** (epoch // 150) * (1 + math.cos(math.pi * (epoch % 150) / 150)) / 2,
        ),
    ],
)
def test_timms_script_has_defaults_and_short_flags(flags, rate):
    assert_rates(from_config(f"{TIMM} {flags}", total=300), list(map(rate, range(300))))


def test_timms_short_flag_for_a_config(tmp_path):
    (tmp_path / "base.yaml").write_text("sched: step\ndecay_epochs: 2\ndecay_rate: 0.5\n")
    (tmp_path / "run.sh").write_text(f"srun -c 8 {TIMM} -c base.yaml")
    assert from_config(tmp_path / "run.sh", total=300)(4) == 0.25
    (tmp_path / "run.sh").write_text(f"{TIMM} -c base.yaml --dr 0.25")
    assert from_config(tmp_path / "run.sh", total=300)(2) == 0.25


def test_timms_start_epoch_is_refused():
    with pytest.raises(ScheduleError, match="start_epoch=50 resumes a run.*seek"):
        from_config(f"{TIMM} --sched cosine --start-epoch 50", total=600)
