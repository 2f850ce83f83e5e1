"""Rates recorded from each trainer's own code. Each file in `curves` says how."""

import json
from pathlib import Path

import pytest

from lrsched import from_config, from_dict, to_dict
from lrsched.dialects.importing import _matching_trainers
from lrsched.dialects.reading.sources import read_source
from tests.dialects.support import assert_rates, assert_run, quietly


def recorded(pattern):
    recordings = (json.loads(file.read_text()) for file in Path(__file__).parent.glob(pattern))
    return {
        f"{recording['trainer']}-{case['name']}": {"trainer": recording["trainer"], **case}
        for recording in sorted(recordings, key=lambda recording: recording["trainer"])
        for case in recording["cases"]
    }


CASES = recorded("curves/*.json")
EDGES = recorded("curves/edges/*.json")
EVERY = CASES | EDGES
QUIRKS = {
    "deepspeed-decay_log_default_max_ignores_optimizer": "replaces the optimizer's rate 5e-05",
    "levanter-warmup_one_means_whole_run": "warmup=1 as the whole cycle",
    "nanotron-delayed_decay_default_steps": "ends at update 90 of 100; set lr_decay_steps=40",
    "nanotron-delayed_decay_negative_default_steps": "ends at update 95 of 100",
    "nanotron-mup_wsd_floor_omitted": "min_decay_lr is not set",
    "torchtitan-default_warmup_exceeds_total": "cuts lr_scheduler.warmup_steps=200",
    "torchtune-warmup_equals_total": "never reaches its peak",
    "torchtune-warmup_exceeds_total": "never reaches its peak",
}


def having(key):
    return pytest.mark.parametrize("name", [name for name, case in EVERY.items() if key in case])


def arguments(case):
    """The recorded config, with what the recording knew and the config does not say."""
    config, total = dict(case["config"]), None
    if sizes := case.get("batch_tokens"):
        changes = {k: size for k, size in enumerate(sizes) if k == 0 or size != sizes[k - 1]}
        config["data_loader"] = {"global_batch_size": changes}
    if case["trainer"] == "deepspeed" and "total_num_steps" not in config["scheduler"]["params"]:
        total = len(case["lr"])
    if "rampup_batch_size" in config:
        total = len(case["lr"])
    return config, case["trainer"], total


def first_group(case):
    """The recordings are of the first group, which must be chosen where DeepSpeed lists several."""
    options = case["config"]["scheduler"]["params"] if case["trainer"] == "deepspeed" else {}
    peaks = options.get("warmup_max_lr", options.get("cycle_max_lr"))
    return {"base_lr": peaks[0]} if isinstance(peaks, list) else {}


def tolerance(case):
    return 1e-6 if case["trainer"] in ("levanter", "maxtext") else 1e-12  # Those run in float32.


def test_all_recordings_are_here():
    assert len(CASES) == 75
    assert set(QUIRKS) <= set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_the_rate_matches_and_only_quirks_warn(name):
    case = EVERY[name]
    if name in QUIRKS:
        with pytest.warns(UserWarning, match=QUIRKS[name]):
            schedule = from_config(*arguments(case))
    else:
        schedule = from_config(*arguments(case), **first_group(case))
    assert_run(schedule, case["lr"], tolerance(case))
    assert_rates(from_dict(to_dict(schedule)), case["lr"], tolerance(case))


@pytest.mark.parametrize("name", EDGES)
def test_the_rate_matches_in_rarer_branches(name):
    case = EDGES[name]
    assert_run(quietly(*arguments(case), **first_group(case)), case["lr"], tolerance(case))


# That config has only `learning_rate` and `steps`, which could be anyone's.
@pytest.mark.parametrize("name", [name for name in CASES if name != "maxtext-cosine_defaults"])
def test_the_trainer_is_detected(name):
    runs = read_source(CASES[name]["config"])
    assert {one for run in runs for one in _matching_trainers(run.config())} == {
        CASES[name]["trainer"]
    }


@having("group_lrs")
def test_each_group_matches(name):
    case = EVERY[name]
    config = case["config"]
    if case["trainer"] == "megatron":
        bases = [config["lr"], config["decoupled_lr"]]
    elif name == "deepspeed-decay_per_group_lists":
        bases = config["scheduler"]["params"]["warmup_max_lr"]
    else:
        bases = case["group_base_lrs"]
    for base, rates in zip(bases, case["group_lrs"], strict=True):
        assert_run(quietly(*arguments(case), base_lr=base), rates)


@having("weight_decay")
def test_the_weight_decay_matches(name):
    case = EVERY[name]
    assert_run(quietly(*arguments(case), hyperparam="weight_decay"), case["weight_decay"])


@having("betas")
def test_the_betas_match(name):
    case = EVERY[name]
    for hyperparam, values in zip(
        ("beta1", "beta2"), zip(*case["betas"], strict=True), strict=True
    ):
        assert_run(quietly(*arguments(case), hyperparam=hyperparam, **first_group(case)), values)


@pytest.mark.parametrize("trainer", ["levanter", "megatron", "nanotron", "torchtune"])
def test_a_plain_cosine_reads_as_two_ramps(trainer):
    schedule = from_config(CASES[f"{trainer}-cosine_w10_t100"]["config"])
    assert repr(schedule) == "sequence(ramp(0.0, 0.001, 10), ramp(0.001, 0.0, 90, 'cosine'))"
