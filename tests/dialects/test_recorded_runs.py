"""Short runs recorded from each trainer's own code. Each file in `curves/runs` says how."""

import json
import warnings
from pathlib import Path

import pytest

from lrsched import ScheduleError, from_dict, to_dict
from lrsched.dialects import read_config
from tests.dialects.support import assert_rates, assert_run

CASES = {
    f"{file.stem}-{case['name']}": case
    for file in sorted(Path(__file__).parent.glob("curves/runs/*.json"))
    for case in json.loads(file.read_text())["cases"]
}


def test_all_recordings_are_here():
    assert len(CASES) == 54


@pytest.mark.parametrize("name", CASES)
def test_the_trainer_the_rates_and_the_warnings(name):
    case = CASES[name]
    if "refused" in case:  # Its groups differ, and the recording is of the first.
        with pytest.raises(ScheduleError, match=case["refused"]):
            read_config(case["config"])
        case = case | {"config": case["config"] | {"schedule": case["config"]["schedule"][:1]}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reading = read_config(case["config"], **case.get("arguments", {}))
    assert reading.trainer == name.partition("-")[0]
    assert_run(reading.schedule, case["lr"])
    assert_rates(from_dict(to_dict(reading.schedule)), case["lr"])
    for warning, expected in zip(caught, case.get("warns", []), strict=True):
        assert expected in str(warning.message)
