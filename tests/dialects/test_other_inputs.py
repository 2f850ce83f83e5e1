"""What is no trainer's config is named for what it is, with or without `trainer`."""

import json

import pytest

from lrsched import ScheduleError, constant, from_config
from lrsched.plan import Plan
from lrsched.run.state import State

LOG = "is a log.*lrsched audit LOG SCHEDULE.*lrsched recover LOG"
OURS = "type: warmup_cosine\npeak: 1\ntotal: 9\n"


@pytest.mark.parametrize("trainer", [None, "transformers"])
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", OURS, "the key 'lrsched' is missing; begin it with lrsched: 1"),
        ("a.yaml", "lrsched: 1\n" + OURS, "is a schedule file.*lrsched.load"),
        ("a.json", json.dumps(State(3, Plan.of(constant(1))).to_data()), "lrsched.from_state"),
        ("a.csv", "", LOG),
        ("a.txt", '"Step","run - lr"\n"0","0.1"\n', LOG),
        ("a.json", '{"step": 0, "lr": 1}\n{"step": 1, "lr": 1}\n', LOG),
        ("a.json", '{"max_steps": 9, "log_history": []}', LOG),
    ],
)
def test_the_real_cause_is_named(tmp_path, trainer, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ScheduleError, match=message):
        from_config(tmp_path / name, trainer)
