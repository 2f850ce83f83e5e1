"""The arguments of `from_config`, detection, and what a run's end means."""

import re
from fractions import Fraction

import pytest

from lrsched import (
    ScheduleError,
    constant,
    exponential,
    from_config,
    ramp,
    sequence,
)
from lrsched.builders.parts import fractional_ramp, piecewise
from lrsched.dialects import read_config
from lrsched.dialects.rules.ending import held
from lrsched.dialects.trainers import dialects
from tests.conftest import ROOT

MEGATRON = {"lr": 1.0, "lr_decay_style": "linear", "train_iters": 4}


def test_importing_every_dialect_loads_no_framework(python):
    done = python(
        "-c",
        "import sys; from lrsched.dialects.trainers import dialects; "
        "print('timm' in dialects(), {'numpy', 'torch', 'jax'} & set(sys.modules))",
    )
    assert done.stdout == "True set()\n"


def test_the_manual_states_the_version_of_every_dialect():
    page = (ROOT / "docs/reference/dialects.md").read_text()
    assert set(re.findall(r"(?m)^\| \[`(\w+)`\]\S+ \| [^|]*\d", page)) == set(dialects())


def test_the_trainer_comes_with_the_schedule():
    assert read_config(MEGATRON)[:2] == (ramp(1, 0, 4), "megatron")


def test_keys_of_two_trainers_need_a_choice():
    both = MEGATRON | {"warmup_steps_fraction": 0.1}
    with pytest.raises(ScheduleError, match="keys of maxtext and of megatron; pass trainer"):
        from_config(both)
    assert from_config(both | {"warmup_steps_fraction": None}, "megatron") == ramp(1, 0, 4)


def test_a_named_trainer_takes_the_command_with_the_most_options():
    script = "mkdir --parents out\npython train.py --lr 1 --seed 0"
    assert from_config(script, "megatron", total=4) == ramp(1, 0, 4)


def test_total_and_base_lr_fill_gaps_and_may_repeat_the_config():
    assert from_config(MEGATRON, total=4) == ramp(1, 0, 4)
    assert from_config({}, "megatron", total="2k", base_lr="3e-4") == ramp(3e-4, 0, 2000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainer": "megatron-lm"}, "trainer='megatron-lm' is unknown; did you mean 'megatron'"),
        ({"trainer": ["megatron"]}, "is unknown"),
        ({"total": 5}, "total=5 conflicts with the 4 updates that follow from train_iters"),
        ({"total": 0}, "total=0 is too small"),
        ({"base_lr": -1}, "base_lr=-1 is negative"),
        ({"hyperparam": "beta1"}, "'beta1' is not scheduled by megatron.*lr, weight_decay"),
        ({"hyperparam": "weight_decay", "base_lr": 2}, "base_lr=2.0 has no meaning for the weight"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_an_error(options, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(MEGATRON, **options)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (ramp(4, 0, 4), [4, 3, 2, 1, 0, 0]),
        (ramp(8, 0, 8), [8, 7, 6, 5, 4, 4]),
        (ramp(2, 0, 2), [2, 1, 0, 0, 0, 0]),
        (ramp(0, 4, 4), [0, 1, 2, 3, 3, 3]),
        (exponential(16, 0.5), [16, 8, 4, 2, 1, 1]),
        (sequence(constant(1, 4), constant(9)), [1, 1, 1, 1, 1, 1]),
        (sequence(constant(1, 4), constant(0)), [1, 1, 1, 1, 0, 0]),
        (fractional_ramp(5, 0, Fraction(5, 2)), [5, 3, 1, 0, 0, 0]),
        (piecewise([(0, constant(2)), (Fraction(3, 2), constant(1))]), [2, 2, 1, 1, 1, 1]),
    ],
)
def test_after_the_run_an_import_holds_and_never_climbs(schedule, rates):
    run = held(schedule, 4)
    assert [run(k) for k in (0, 1, 2, 3, 4, 10**9)] == pytest.approx(rates, abs=1e-12)
    assert run.total == 4
