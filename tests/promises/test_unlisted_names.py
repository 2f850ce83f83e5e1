"""Public names that `names.txt` cannot list, as no `__all__` or signature shows them."""

import inspect
import json
import pydoc

import optax
import pytest
import torch

import lrsched
from lrsched.backends.optax import sweep
from lrsched.dialects import read_config
from tests.promises.test_public_names import signature

CONFIG = {"learning_rate": 0.5, "lr_scheduler_type": "linear", "max_steps": 4}
ACCOUNT = ["trainer", "reason", "read", "defaults"]


def test_the_fields_of_a_reading():
    assert list(read_config(CONFIG)._fields[:5]) == ["schedule", *ACCOUNT]


def test_the_json_of_show_and_diff(cli, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert set(ACCOUNT) <= set(json.loads(cli("show", path, "--json").out)["config"])
    assert "within_float32" in json.loads(cli("diff", path, path, "--json").out)


def test_the_tx_of_a_twin():
    weight = torch.ones(1, requires_grad=True)
    twin = lrsched.port.Twin({"w": weight}, torch.optim.SGD([weight]))
    assert isinstance(twin.tx, optax.GradientTransformation)


def test_a_sweep_has_a_length_and_members():
    member = sweep([lrsched.constant(1), lrsched.constant(2)])
    assert (len(member), member(1)(0)) == (2, 2)


def test_the_keras_schedule():
    from lrsched.backends.keras import KerasSchedule

    assert signature(KerasSchedule).startswith("(schedule, precision='auto'")


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_the_callback_takes_a_plateau_rule(package):
    callback = pydoc.locate(f"lrsched.integrations.{package}.ScheduleCallback")
    assert {"plateau", "metric"} <= set(inspect.signature(callback).parameters)
