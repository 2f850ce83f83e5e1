"""transformers' `deepspeed` argument."""

import json
from types import SimpleNamespace

import pytest

from lrsched import ScheduleError, ScheduleWarning, from_config

RUN = {"learning_rate": 1e-3, "max_steps": 50, "warmup_steps": 5, "lr_scheduler_type": "linear"}
AUTO = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")


def decay(**changes):
    params = {**AUTO, "total_num_steps": "auto", **changes}
    return {"scheduler": {"type": "WarmupDecayLR", "params": params}}


FILLED = decay(warmup_max_lr=1e-3, warmup_num_steps=5, total_num_steps=50)


def filled_by_transformers(config, run):
    from transformers import TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    class Arguments(SimpleNamespace):
        get_warmup_steps = TrainingArguments.get_warmup_steps

        def __getattr__(self, name):
            return 0  # The batch sizes, precisions and so on.

    theirs = HfTrainerDeepSpeedConfig(config)
    theirs.trainer_config_process(Arguments(**run))
    theirs.trainer_config_finalize(Arguments(**run), None, run["max_steps"])
    return {"optimizer": {"params": {"lr": run["learning_rate"]}}, **theirs.config}


@pytest.mark.peers
@pytest.mark.parametrize("warmup", [0, 0.07, 5])
@pytest.mark.parametrize(
    "scheduler",
    [
        decay()["scheduler"],
        {"type": "WarmupLR", "params": AUTO},
        {"type": "WarmupCosineLR", "params": {"warmup_num_steps": "auto", "total_num_steps": 50}},
    ],
)
def test_auto_is_filled_as_transformers_fills_it(scheduler, warmup):
    run, config = RUN | {"warmup_steps": warmup}, {"scheduler": scheduler}
    expected = from_config(filled_by_transformers(config, run), "deepspeed", total=50)
    assert from_config(run | {"deepspeed": config}) == expected


def test_the_file_is_found_here_or_beside_the_source(tmp_path, monkeypatch):
    flags = "train.py --deepspeed ds.json " + " ".join(f"--{k} {v}" for k, v in RUN.items())
    (tmp_path / "ds.json").write_text(json.dumps(decay()))
    (tmp_path / "run.sh").write_text(flags)
    (tmp_path / "run.json").write_text(json.dumps(RUN | {"deepspeed": "ds.json"}))
    assert from_config(tmp_path / "run.sh") == from_config(FILLED)
    assert from_config(tmp_path / "run.json") == from_config(FILLED)
    monkeypatch.chdir(tmp_path)
    assert from_config(flags) == from_config(FILLED)
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    assert from_config(flags) == from_config(RUN)
    (tmp_path / "ds.json").write_text("{")
    with pytest.raises(ScheduleError, match=r"ds\.json.* is not valid JSON"):
        from_config(flags)


def test_a_run_in_epochs_takes_its_length_from_either_side():
    run = RUN | {"max_steps": -1, "warmup_steps": 0.1}
    assert from_config(run | {"deepspeed": FILLED}) == from_config(FILLED)
    assert from_config(run | {"deepspeed": decay()}, total=50) == from_config(FILLED)
    with pytest.raises(ScheduleError, match="pass total"):
        from_config(RUN | {"max_steps": -1, "deepspeed": decay()})


def test_a_type_that_the_scheduler_replaces_is_reported():
    with pytest.warns(ScheduleWarning, match="replaces lr_scheduler_type='cosine'"):
        schedule = from_config(RUN | {"lr_scheduler_type": "cosine", "deepspeed": decay()})
    assert schedule == from_config(FILLED)


each_mismatch = pytest.mark.parametrize(
    "config",
    [
        decay(warmup_max_lr=1),
        decay(warmup_num_steps=6),
        decay(total_num_steps=51),
        {"optimizer": {"params": {"lr": 1}}},
    ],
)


@pytest.mark.peers
@each_mismatch
def test_transformers_refuses_a_number_that_differs(config):
    with pytest.raises(ValueError, match="mismatch"):
        filled_by_transformers(config, RUN)


@each_mismatch
def test_a_number_that_differs_is_refused(config):
    with pytest.raises(ScheduleError, match=r"differs from .* transformers refuses"):
        from_config(RUN | {"deepspeed": config})
