"""Inputs that invite a plausible and wrong import. Expected rates are arithmetic, or argparse's."""

import argparse
import json
import math
from pathlib import Path

import pytest

from lrsched import ScheduleError, ScheduleWarning, from_config, ramp
from lrsched.dialects.trainers import dialects
from tests.dialects.support import assert_rates, assert_run, quietly

RUN = "python pretrain_gpt.py --train-iters 4"
HF = {"learning_rate": 1e-4, "lr_scheduler_type": "linear", "max_steps": 4}
KOHYA = "python train_network.py --learning_rate 1 --lr_scheduler linear"
PPO = "python -m verl.trainer.main_ppo trainer.total_training_steps=20"
ACTOR = "actor_rollout_ref.actor.optim"

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


@pytest.mark.parametrize(
    ("change", "peak"),
    [
        ('export "LR=5e-4"', 5e-4),
        ("time LR=5e-4", 5e-4),
        ("source .env", 5e-4),
        ("LR=5e-4 | cat", 1e-4),
        ("true | LR=5e-4", 1e-4),
        ("LR=5e-4 &", 1e-4),
        ("{ LR=5e-4; } &", 1e-4),
    ],
)
def test_an_assignment_lasts_where_it_does_in_bash(change, peak):
    write(".env", "LR=5e-4\n")
    assert from_config(f"LR=1e-4\n{change}\n{RUN} --lr $LR") == ramp(peak, 0, 4)


@pytest.mark.parametrize(
    "change",
    [
        "export $(cat .env)",
        'eval "$(cat .env)"',
        "declare -n RATE=LR; RATE=5e-4",
        "f() { LR=5e-4; }; time f",
        "source missing.sh",
        "source missing.sh; LR=1e-4; set_up",
        "$SET_UP",
        "echo LR=5e-4 > .env; source .env",
        "readonly LR; LR=5e-4",
        "declare -i LR; LR=2+3",
        "LR=${LR/1/5}",
        "A=1e-4; B=1e-4; for i in 1 2 3; do LR=$A; A=$B; B=5e-4; done",
    ],
)
def test_what_may_change_a_variable_makes_it_unknown(change):
    write(".env", "")
    with pytest.raises(ScheduleError, match=r"\$(LR|A|B)\b"):
        from_config(f"LR=1e-4\n{change}\n{RUN} --lr $LR")


def test_a_default_does_not_hold_after_a_file_that_was_not_read():
    with pytest.raises(ScheduleError, match="missing.sh"):
        from_config(f"source missing.sh\n{RUN} --lr ${{LR:-1e-4}}")


def test_the_error_names_the_file_although_other_commands_follow():
    with pytest.raises(ScheduleError, match="missing.sh"):
        from_config(f"source missing.sh; ARGS=(--lr 1); ray start; {RUN} ${{ARGS[@]}}")


def test_a_variable_that_is_not_exported_is_unknown_in_another_shell():
    with pytest.raises(ScheduleError, match=r"\$LR in another shell"):
        from_config(f"LR=1e-4; bash -c '{RUN} --lr ${{LR:-3e-4}}'")


@pytest.mark.parametrize(
    ("before", "peak"),
    [("cd exp2;", 2), ("cd exp2 &&", 2), ("(cd exp2);", 1), ("cd exp2; cd ..;", 1)],
)
def test_a_config_is_read_in_the_commands_folder(before, peak):
    write("cfg.yaml", HF | {"learning_rate": 1})
    write("exp2/cfg.yaml", HF | {"learning_rate": 2})
    assert from_config(f"{before} python train.py --config cfg.yaml") == ramp(peak, 0, 4)


def test_a_deepspeed_config_is_too():
    write("ds.json", {})
    params = {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}
    write("exp2/ds.json", {"scheduler": {"type": "WarmupLR", "params": params}})
    command = "python run_clm.py --max_steps 4 --learning_rate 1 --per_device_train_batch_size 1"
    assert from_config(f"cd exp2; {command} --deepspeed ds.json")(3) == 1


@pytest.mark.parametrize(
    "before",
    [
        "cd $WORK;",
        "cd /no/such/folder;",
        "[ $X ] && cd exp2;",
        "source missing.sh;",
        "srun --chdir exp2",
        "sed -i s/1/2/ cfg.yaml;",
        "cp exp2/cfg.yaml cfg.yaml;",
    ],
)
def test_a_config_that_may_be_another_is_refused(before):
    write("cfg.yaml", HF), write("exp2/cfg.yaml", HF)
    with pytest.raises(ScheduleError, match="takes settings from cfg.yaml"):
        from_config(f"{before} python train.py --config cfg.yaml")


def test_a_config_both_here_and_beside_the_script_must_be_the_same():
    write("cfg.yaml", HF), write("exp2/cfg.yaml", HF)
    script = write("exp2/run.sh", "python train.py --config cfg.yaml")
    assert from_config(script) == ramp(1e-4, 0, 4)
    write("cfg.yaml", HF | {"learning_rate": 1})
    with pytest.raises(ScheduleError, match="cfg.yaml or exp2/cfg.yaml"):
        from_config(script)


@pytest.mark.parametrize(
    "folder",
    [
        '$(dirname "$0")/..',
        '$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." &>/dev/null && pwd)',
        "$(dirname $(dirname $(readlink -f $0)))",
        "`pwd`/project",
        "/no/such/folder/project",
    ],
)
def test_a_script_finds_the_files_of_its_project(folder):
    write("project/pyproject.toml", ""), write("project/rates.sh", "ARGS=(--lr 2)")
    script = write("project/jobs/run.sh", f'. "{folder}/rates.sh"\n{RUN} "${{ARGS[@]}}"')
    assert from_config(script) == ramp(2, 0, 4)


def test_one_generic_flag_does_not_tell_axolotl():
    command = "python train.py --base_model x --max_steps 250 --learning_rate 5e-5"
    for source in (command, f"{command} --lr_scheduler cosine"):
        with pytest.raises(ScheduleError, match="pass trainer"):
            from_config(source)
    assert from_config(command, "transformers") == ramp(5e-5, 0, 250)


@pytest.mark.parametrize(
    ("source", "unread"),
    [
        (HF | {"deepspeed": "zero3.json"}, "zero3.json"),
        ({"base_config": "gpu.yml", "warmup_steps_fraction": 0.1, "steps": 9}, "gpu.yml"),
        (HF | {"_base_": ["../base.yaml"]}, "base.yaml"),
        (f"{RUN} --lr 1 --cfg more.yaml", "more.yaml"),
        (HF | {"defaults": [{"optimizer": "adam"}, "_self_"]}, "optimizer"),
        (f"{RUN} --lr 1 --config-name big", "big.yaml"),
        (f"{RUN} --lr 1 -cn big -cp conf", "conf/big.yaml"),
    ],
)
def test_a_base_config_that_was_not_read_is_refused(source, unread):
    with pytest.raises(ScheduleError, match=unread):
        from_config(source)


def test_hydras_config_lies_beside_the_program():
    write("app/conf/big.yaml", HF)
    command = "python app/train.py --config-path conf --config-name big max_steps=8"
    assert from_config(command) == ramp(1e-4, 0, 8)


def test_hydra_defaults_may_be_verls_own_if_they_come_first(tmp_path):
    command = f"{PPO} --config-path={tmp_path} --config-name=mine"
    write("mine.yaml", f"defaults: [ppo_trainer, _self_]\n{ACTOR}.lr: 2")
    assert from_config(command)(0) == 2
    write("ppo_trainer.yaml", "")
    with pytest.raises(ScheduleError, match="Hydra defaults"):
        from_config(command)
    Path("ppo_trainer.yaml").unlink()
    write("mine.yaml", f"defaults: [_self_, ppo_trainer]\n{ACTOR}.lr: 2")
    with pytest.raises(ScheduleError, match="Hydra defaults"):
        from_config(command)


def test_kohya_completes_a_flag():
    command = f"{KOHYA} --max_train_steps 400 --max_train_epoch 50"
    with pytest.raises(ScheduleError, match="max_train_epochs; pass total"):
        from_config(command)
    assert from_config(command, total=1000) == ramp(1, 0, 1000)
    with pytest.raises(ScheduleError, match="--max_train may stand for"):
        from_config(f"{KOHYA} --max_train 50")


def test_megatron_completes_none():
    with pytest.raises(ScheduleError, match="lr_warmup_it="):
        from_config(f"{RUN} --lr 1 --lr-warmup-it 2")


@pytest.mark.parametrize(
    "flags",
    [
        "--learning_r 2 --max_st=8",
        "--learning_rate 3 --learning_ 2 --max_st 5 --max_steps 6 --max_st 8",
    ],
)
def test_transformers_completes_flags_as_its_parser_does(flags):
    from transformers import HfArgumentParser, TrainingArguments

    theirs = HfArgumentParser(TrainingArguments).parse_args(flags.split())
    expected = ramp(theirs.learning_rate, 0, theirs.max_steps)
    assert from_config(f"python train.py {flags}", "transformers") == expected


def test_no_training_argument_is_taken_for_the_start_of_another():
    from transformers import HfArgumentParser, Seq2SeqTrainingArguments

    names = set(vars(HfArgumentParser(Seq2SeqTrainingArguments).parse_args([])))
    flags = dialects()["transformers"].flags
    assert {name for name in names for flag in flags if flag.startswith(name)} <= set(flags)


def test_a_key_in_a_file_or_a_mapping_is_not_completed():
    assert from_config(argparse.Namespace(**HF, max=9, opt="x")) == ramp(1e-4, 0, 4)


def test_alternative_sections_are_refused():
    section = '[{0}]\nnetwork_module = "lora"\nlearning_rate = {1}\n'
    rates = {"small": 1e-4, "medium": 2e-4, "large": 3e-4, "huge": 4e-4}
    write("presets.toml", "".join(section.format(*pair) for pair in rates.items()))
    with pytest.raises(ScheduleError, match="learning_rate differs between the sections"):
        from_config("presets.toml")


@pytest.mark.parametrize("more", ["", "  desc: null\n"])
def test_wandbs_config(more):
    entries = HF | {"_wandb": {"lr": 9}, "lr_scheduler_kwargs": {}}
    text = "".join(f"{key}:\n{more}  value: {json.dumps(entries[key])}\n" for key in entries)
    write("config.yaml", "wandb_version: 1\n" * bool(more) + text)
    assert from_config("config.yaml") == ramp(1e-4, 0, 4)


def cosine(k, warmup):
    done = (k - warmup) / (20 - warmup)
    return k / warmup if k < warmup else (1 + math.cos(math.pi * done)) / 2


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ("lr_warmup_steps=0 lr_warmup_steps_ratio=0.2", lambda k: min(k / 4, 1)),
        ("lr_warmup_steps=4 warmup_style=cosine", lambda k: cosine(k, 4)),
        ("lr_warmup_steps=4 zero_indexed_step=False", lambda k: min(k / 4, 1)),
        (
            "lr_warmup_steps=4 lr_scheduler_type=cosine zero_indexed_step=False",
            lambda k: cosine(k + 1, 4),
        ),
    ],
)
def test_verls_fsdp_engine(options, rate):
    overrides = " ".join(f"{ACTOR}.{option}" for option in ("lr=1", *options.split()))
    assert_run(quietly(f"{PPO} {overrides}"), list(map(rate, range(20))))


def test_verls_torchtitan_engine_decays_over_torchtitans_default_length():
    command = f"python -m verl.trainer.main_ppo model_engine=torchtitan {ACTOR}.lr=1"
    assert quietly(command, total=10_000) == ramp(1, 0, 10_000)
    with pytest.warns(ScheduleWarning) as caught:
        schedule = from_config(f"{command} {ACTOR}.lr_warmup_steps=2", total=20)
    assert "step 10,000" in str(caught[0].message)
    assert_rates(schedule, [0.5, 1, *(1 - k / 9998 for k in range(18))])
