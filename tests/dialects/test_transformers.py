import json
import random
import warnings
from types import SimpleNamespace

import pytest
from transformers import TrainingArguments
from transformers.optimization import get_scheduler

import lrsched
from lrsched import ScheduleError, ScheduleWarning, from_config
from lrsched.dialects import read_config
from tests.dialects.real_torch import applied, optimizer, quietly
from tests.dialects.support import assert_rates

RUN = {"learning_rate": 1e-3, "max_steps": 100, "warmup_steps": 10, "lr_scheduler_type": "cosine"}
SHAPES = ["linear", "cosine", "1-sqrt"]


def live(config, base_lr=None):
    total, rate = config["max_steps"], config["learning_rate"]
    warmup = TrainingArguments.get_warmup_steps(SimpleNamespace(**config), total)
    kind, options = config["lr_scheduler_type"], config.get("lr_scheduler_kwargs")
    with warnings.catch_warnings(action="ignore"):
        scheduler = get_scheduler(kind, optimizer(rate, base_lr or rate), warmup, total, options)
    return applied(scheduler, total, group=1)


def random_options(rng, total):
    cycles = {"num_cycles": rng.choice([0.5, 0.5, 0, 0.3, 1, 2.5, 7, rng.uniform(0, 3)])}
    floor = rng.choice([{"min_lr": 1e-4}, {"min_lr_rate": rng.random()}])
    return {
        "linear": {},
        "cosine": cycles,
        "cosine_with_restarts": rng.choice([cycles, {"num_cycles": rng.randint(1, total)}]),
        "polynomial": {"power": rng.choice([0, 0.5, 1, 3]), "lr_end": rng.choice([0, 1e-4])},
        "constant": {},
        "constant_with_warmup": {},
        "inverse_sqrt": rng.choice([{}, {"timescale": rng.randint(1, 50)}]),
        "cosine_with_min_lr": {**cycles, **floor},
        "cosine_warmup_with_min_lr": {**cycles, **floor, "warmup_lr_rate": rng.choice([None, 0.2])},
        "warmup_stable_decay": {
            "num_decay_steps": rng.choice([rng.randint(0, total), total / 3]),
            "num_stable_steps": rng.choice([None, None, rng.randint(0, total)]),
            "warmup_type": rng.choice(SHAPES),
            "decay_type": rng.choice(SHAPES),
            "min_lr_ratio": rng.choice([0, 0.1]),
            **cycles,
        },
    }


@pytest.mark.parametrize("seed", range(5))
def test_random_configs_match_transformers(seed):
    rng = random.Random(seed)
    for _ in range(10):
        total = rng.choice([1, 2, rng.randint(3, 90), rng.randint(3, 90)])
        for kind, options in random_options(rng, total).items():
            config = {
                "learning_rate": 1e-3,
                "max_steps": total,
                "warmup_steps": rng.choice([0, 1, 0.07, 10.9, total, rng.randint(0, total)]),
                "lr_scheduler_type": kind,
                "lr_scheduler_kwargs": options,
            }
            base_lr = rng.choice([None, 4e-3])
            schedule = quietly(from_config, config, base_lr=base_lr)
            assert_rates(schedule, live(config, base_lr), note=config)
            assert schedule(total) == schedule(10 * total) <= schedule(total - 1)


def test_an_ordinary_cosine_is_the_plain_recipe():
    assert from_config(RUN) == lrsched.warmup_cosine(1e-3, 100, 10)


def test_saved_training_arguments(tmp_path):
    arguments = TrainingArguments(output_dir=tmp_path, use_cpu=True, **RUN)
    (tmp_path / "args.json").write_text(json.dumps(arguments.to_dict(), default=str))
    assert_rates(from_config(tmp_path / "args.json"), live(RUN))


def test_flags_and_a_section():
    config = {
        **RUN,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr": 1e-4},
    }
    flags = (
        "python run_clm.py --learning_rate 1e-3 --max_steps 100 --warmup_steps 10 --bf16 "
        """--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{"min_lr": 1e-4}'"""
    )
    for source in (flags, {"model": "m", "training_args": config}):
        assert read_config(source).trainer == "transformers"
        assert_rates(from_config(source), live(config))


def test_defaults_are_a_linear_decay_from_5e_5():
    assert_rates(from_config({"max_steps": 2}, "transformers"), [5e-5, 2.5e-5, 0])


@pytest.mark.parametrize(("ratio", "steps"), [(0.07, 8), (0.125, 13), (1.0, 100), (0, 0)])
def test_warmup_ratio_is_rounded_up(ratio, steps):
    config = {"learning_rate": 1e-3, "num_train_epochs": 3, "warmup_ratio": ratio}
    expected = live({**RUN, "lr_scheduler_type": "linear", "warmup_steps": steps})
    assert_rates(from_config(config, "transformers", total=100), expected)


def test_types_that_never_look_at_the_total_need_none():
    config = {**RUN, "max_steps": -1, "lr_scheduler_type": "inverse_sqrt"}
    assert from_config(config)(10**7) == pytest.approx(1e-6)


def test_total_stands_in_for_an_unresolved_max_steps():
    assert_rates(from_config({**RUN, "max_steps": "${steps}"}, total=100), live(RUN))


def of_type(kind, **options):
    return {"lr_scheduler_type": kind, "lr_scheduler_kwargs": options}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (of_type("constant"), "ignores the warm-up"),
        (of_type("constant_with_warmup", min_lr=0), "ignores lr_scheduler_kwargs"),
        (of_type("warmup_stable_decay", num_decay_steps=95), "overlap"),
        ({**of_type("cosine_with_restarts", num_cycles=22), "max_steps": 32}, "update 25"),
        ({"warmup_ratio": 0.5}, "overrides warmup_ratio"),
        ({"warmup_steps": 200}, "outlasts the run"),
    ],
)
def test_quirks_are_kept_and_reported(changes, message):
    with pytest.warns(ScheduleWarning, match=message):
        assert_rates(from_config({**RUN, **changes}), live({**RUN, **changes}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (of_type("reduce_lr_on_plateau"), "driven by a metric"),
        (of_type("greedy"), "driven by a metric"),
        (of_type("cosin"), "did you mean 'cosine'"),
        (of_type("cosine", min_lr_rate=0.1), "lr_scheduler_kwargs.min_lr_rate=0.1"),
        (of_type("linear", total=5), "lr_scheduler_kwargs.total=5"),
        (of_type("cosine_with_min_lr"), "exactly one of"),
        (of_type("polynomial", lr_end=1e-3), "lr_end=0.001"),
        (of_type("warmup_stable_decay"), "num_decay_steps is missing"),
        (of_type("warmup_stable_decay", num_decay_steps=5, decay_type="sqrt"), "'1-sqrt'"),
        ({"max_steps": -1}, "max_steps is not set.*pass total"),
        ({"warmup_steps": -1}, "warmup_steps=-1"),
        ({"lr_scheduler": "cosine"}, "lr_scheduler='cosine'"),
        ({"cosine_min_lr_ratio": 0.1}, "cosine_min_lr_ratio"),
        ({"deepspeed": {"schedular": {"type": "WarmupLR"}}}, "did you mean 'scheduler'"),
        ({"deepspeed": {"optimizer": {"type": "Adam"}}}, "optimizer.params.lr is missing"),
    ],
)
def test_what_cannot_be_imported_is_an_error(changes, message):
    with pytest.raises(ScheduleError, match=message):
        from_config({**RUN, **changes}, "transformers")
