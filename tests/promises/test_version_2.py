"""A state of version 2, and a scheduler that was pickled as plain data. Never edit the fixtures."""

import json
import pickle
from pathlib import Path

import lrsched
from tests.backends.torch_rig import sgd, train

FOLDER = Path(__file__).with_name("version-2")
S = lrsched.warmup_linear(1, 100, 20)


def test_a_state_with_a_group_that_is_left_alone():
    state = json.loads((FOLDER / "torch-state.json").read_text())
    optimizer = sgd(1.0, 0.25)
    scheduler = lrsched.to_torch([S, None], optimizer)
    scheduler.load_state_dict(state)
    assert (state["version"], lrsched.from_state(state)) == (2, [S, None])
    assert train(optimizer, scheduler, 2) == [[40 / 80, 0.25], [39 / 80, 0.25]]


def test_a_pickled_scheduler_of_two_optimizers():
    first, second, scheduler = pickle.loads((FOLDER / "scheduler.pickle").read_bytes())
    assert train(second, scheduler, 10)[::5] == [0.25 * 10 / 20, 0.25 * 15 / 20]
    assert [first.param_groups[0][key] for key in ("lr", "momentum")] == [1, 0.25]
    assert second.param_groups[0]["momentum"] == 0
