"""What the integrations store, and the names that configs hold. Never edit the fixtures."""

import inspect
import json
import pickle
import pydoc
from pathlib import Path

import pytest

import lrsched
from tests.backends.torch_rig import sgd, train

FOLDER = Path(__file__).with_name("trainers")


def test_a_file_with_an_open_total_and_peak():
    optimizer, sizes = sgd(), {"updates_per_epoch": 2}
    file = FOLDER / "open-recipe.yaml"
    scheduler = lrsched.get_scheduler(optimizer, file, num_training_steps=8, sizes=sizes)
    assert train(optimizer, scheduler, 8) == [0, 0.5, 1, 1, 1, 1, 1, 0.5]


def test_a_scheduler_that_reads_lr_scale_and_a_fraction_as_text():
    scheduler, stairs = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    assert train(scheduler.optimizer, scheduler, 2) == [[0.5, 0.25], [0.75, 0.375]]
    assert [stairs(k) for k in (2, 3, 12)] == [0, 0.25, 1]


def test_the_schedule_of_a_saved_keras_model():
    import keras

    from lrsched.backends.keras import KerasSchedule

    saved = json.loads((FOLDER / "keras-schedule.json").read_text())
    schedule = keras.optimizers.schedules.deserialize(saved)
    assert (type(schedule), schedule(1), schedule(6)) == (KerasSchedule, 0.25, 0.5)


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_the_callback_that_a_config_names(package):
    callback = pydoc.locate(f"lrsched.integrations.{package}.ScheduleCallback")
    names = {"schedule", "num_training_steps", "sizes", "scale", "clock", "allow_change"}
    assert names <= set(inspect.signature(callback).parameters)
